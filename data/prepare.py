"""From settings to a corpus: find the files, tokenise what is not cached, hold out, and report."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from etils import epath

from data.errors import DataError
from data.rows.cache import Entry
from data.rows.encode import REVISION
from data.rows.examples import Examples, Part, shuffled
from data.rows.overlap import count_repeated
from data.rows.source import (
    Listing,
    cached_tokens,
    check_losses,
    list_source,
    original_records,
    own_system_prompts,
    tally_warnings,
)
from data.rows.tally import Tally
from data.settings import DataSettings
from data.text.tokenizer import Tokenizer
from data.values import counted

LARGE_SOURCE_BYTES = 5 * 10**9

log = logging.getLogger(__name__)


class Counted(Protocol):
    pairs: bool
    tokens: int
    target_tokens: int

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Prepared:
    listing: Listing
    entry: Entry

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.listing.files]

    def summary(self, settings: DataSettings) -> str:
        path, files = self.listing.source.path, len(self.listing.files)
        return describe_source(path, files, self.entry.tally, len(self.entry.lengths), settings)

    def warnings(self, settings: DataSettings) -> list[str]:
        return self.listing.warnings + tally_warnings(self.entry.tally, self.listing.source.path, self.names, settings)

    def skipped(self) -> list[str]:
        return [f"{self.listing.files[file].name}:{line}: {cause}" for (file, line), cause in self.entry.tally.faults]


def all_held_out(evaluation: list[Prepared]) -> list[tuple[Prepared, np.ndarray]]:
    return [(each, np.ones(len(each.entry.lengths), bool)) for each in evaluation]


class Corpus:
    def __init__(
        self, settings: DataSettings, tokenizer: Tokenizer, train: list[Prepared], evaluation: list[Prepared]
    ) -> None:
        self.settings, self._tokenizer, self._train, self._evaluation = settings, tokenizer, train, evaluation
        self.sources = train + evaluation
        kept, self.held_out_parts = [], all_held_out(evaluation)
        self.trained_parts: list[tuple[Prepared, np.ndarray]] = []  # each with a mask of its sequences
        is_weighted = any(source.weight is not None for source in settings.train)
        for source, each in zip(settings.train, train, strict=True):
            is_held, weight = _held_out(each.entry, settings.held_out_share, settings.seed), source.weight
            if is_weighted and settings.mix_by == "tokens":
                weight = (weight or 1) / float(each.entry.lengths[~is_held].mean())
            kept.append(Part(each.entry, np.flatnonzero(~is_held), weight))
            self.trained_parts.append((each, ~is_held))
            self.held_out_parts += [(each, is_held)] if is_held.any() else []
        held = [Part(each.entry, np.flatnonzero(is_held)) for each, is_held in self.held_out_parts]
        if settings.held_out_share and not held:
            raise DataError("data.eval: one example is too few to hold any out. Add data, or set it to null.")
        self.train = Examples(kept, pairs=settings.pairs)
        self.eval = Examples(held, pairs=settings.pairs) if held else None
        both = self.train.fingerprint + (self.eval.fingerprint if self.eval else "")
        self.fingerprint = hashlib.sha256(both.encode()).hexdigest()
        self.special_ids = sorted({token for each in train for token in each.entry.tally.special_ids})
        self.last_special_id = max(max(each.entry.tally.special_ids, default=0) for each in self.sources)
        stops = sum((each.entry.tally.stops for each in train), Counter[int]())
        self.stop_ids = sorted(stops, key=lambda token: (-stops[token], token))
        self.systems = {
            system for each in train for system in own_system_prompts(each.listing.files, each.listing.source, settings)
        }
        self.skipped = [line for each in self.sources for line in each.skipped()]
        self.has_split = any(each.entry.tally.split for each in self.sources)
        self.has_dropped = any(each.entry.tally.too_long for each in self.sources)

    def held_out_records(self) -> dict[int, Iterator[tuple[str, Any]]]:
        """By the source's number, the records that a fraction holds out. They are read only when iterated."""
        if self.settings.revision not in (None, REVISION):  # the tokens may be from before records were numbered
            return {}
        return {
            number: original_records(each.listing, self.settings, each.entry, is_held)
            for number, each in enumerate(self._train)
            if (is_held := _held_out(each.entry, self.settings.held_out_share, self.settings.seed)).any()
        }

    def summary(self) -> list[str]:
        lines, train = [each.summary(self.settings) for each in self.sources], self.train
        if train.draws != train.sizes:
            passes = [draws / size for draws, size in zip(train.draws, train.sizes, strict=True)]
            tokens = [int(part.entry.lengths[part.chosen].sum()) for part in train.parts]
            for index in range(len(passes)):
                share = describe_share(index, passes, list(zip(train.sizes, tokens, strict=True)), self.settings)
                lines[index] += f"; {share}"
        if not self.settings.answer_room:
            return lines + counts_of(train, self.eval)
        return lines + [
            f"{name}: {counted(len(x), 'prompt')}" for name, x in (("train", train), ("eval", self.eval)) if x
        ]

    def warnings(self, trains: bool = True) -> list[str]:
        """Without `trains`, it is no fault that held-out examples are among the others."""
        warnings = self._tokenizer.warnings + [
            warning for each in self.sources for warning in each.warnings(self.settings)
        ]
        if not (self.eval and trains):
            return warnings
        trained = {file.path for each in self._train for file in each.listing.files}
        both = [file.name for each in self._evaluation for file in each.listing.files if file.path in trained]
        warnings += [f"data.train includes {counted(len(both), 'file')} of data.eval, first {x}." for x in both[:1]]
        return warnings + repeated_warning(count_repeated(self.eval, self.train), self.eval)


def describe_source(path: str, files: int, tally: Tally, examples: int, settings: DataSettings) -> str:
    facts = [f"kept {tally.records - tally.lost:,} of {counted(tally.records, 'example')}"]
    facts += [f"dropped {', '.join(tally.describe_losses(settings.max_length))}"] if tally.lost else []
    facts += [f"{tally.truncated:,} truncated"] if tally.truncated else []
    facts += [f"{tally.split:,} split, making {examples:,} in all"] if tally.split else []
    return f"{path}{f' ({files:,} files)' * (files > 1)}: {'; '.join(facts)}"


def describe_share(index: int, passes: list[float], sizes: list[tuple[int, int]], settings: DataSettings) -> str:
    """Of one source. Each has its passes in an epoch, and its examples and tokens."""
    by_tokens = settings.mix_by == "tokens"
    drawn = [times * size[by_tokens] for times, size in zip(passes, sizes, strict=True)]
    share = f"{drawn[index] / sum(drawn):.1%} of the {'tokens' if by_tokens else 'mix'}"
    return f"{share}, seen {round(passes[index], 2):,g} times an epoch"


def counts_of(train: Counted, held_out: Counted | None) -> list[str]:
    return [
        f"{name}: {counted(len(each), 'pair' if each.pairs else 'example')}, "
        f"{each.tokens:,} tokens, {each.target_tokens:,} of them targets"
        for name, each in (("train", train), ("eval", held_out))
        if each
    ]


def repeated_warning(count: int, held_out: Examples) -> list[str]:
    total = sum(len(np.unique(part.entry.records[part.chosen])) for part in held_out.parts)
    said = f"Training includes {count:,} of the {counted(total, 'held-out example')}"
    return [f"{said}, so the held-out loss flatters the model. Remove them from one side."] if count else []


def prepare(
    settings: DataSettings,
    tokenizer: Tokenizer,
    cache: Path,
    mirror: epath.Path | None = None,
    *,
    publish: bool = False,
    most_bytes: int | None = None,
) -> Corpus:
    """`cache` is a local folder. `mirror` is a remote one that is read, and with `publish` also written.

    A source of more than `most_bytes` must be in one of them already.
    """
    check_settings(settings)
    # A wrong path fails before long work.
    listings = [list_source(source) for source in settings.train + settings.eval_sources]
    for listing in listings:
        size = sum(file.system.size(file.path) or 0 for file in listing.files)
        if size > LARGE_SOURCE_BYTES and not (most_bytes or settings.pairs):
            log.warning(
                "%s has %.0f GB, which every host reads at every start. `podtune prepare` would do that once.",
                *(listing.source.path, size / 1e9),
            )
    prepared = [_prepared(each, settings, tokenizer, cache, mirror, publish, most_bytes) for each in listings]
    return Corpus(settings, tokenizer, prepared[: len(settings.train)], prepared[len(settings.train) :])


def prepare_evaluation(settings: DataSettings, tokenizer: Tokenizer, cache: Path) -> list[Prepared]:
    return [_prepared(list_source(source), settings, tokenizer, cache) for source in settings.eval_sources]


def _prepared(
    listing: Listing,
    settings: DataSettings,
    tokenizer: Tokenizer,
    cache: Path,
    mirror: epath.Path | None = None,
    publish: bool = False,
    most_bytes: int | None = None,
) -> Prepared:
    entry = cached_tokens(listing.source, listing.files, settings, tokenizer, Path(cache), mirror, publish, most_bytes)
    prepared = Prepared(listing, entry)
    check_losses(entry.tally, listing.source.path, prepared.names, settings)
    return prepared


def check_settings(settings: DataSettings) -> None:
    if not settings.train:
        raise DataError("data.train names no data. Set it to a file, a folder, a glob or a URL.")
    if settings.max_length < 2:
        raise DataError("data.max_length must be at least 2.")
    if isinstance(settings.eval, float) and not 0 <= settings.eval < 1:
        raise DataError("data.eval must be a fraction below 1, or name a file.")
    if settings.pairs and (settings.too_long == "split" or settings.loss_on == "all"):
        raise DataError("objective: dpo compares final answers, so remove data.too_long: split and data.loss_on: all.")
    if (settings.labelled or settings.answer_room) and (
        settings.too_long in ("split", "truncate") or settings.loss_on == "all"
    ):
        raise DataError(
            "This objective takes examples whole and judges their answers. Remove data.too_long and data.loss_on."
        )
    for source in settings.train:
        if source.weight is not None and not 0 < source.weight < math.inf:
            raise DataError(f"{source.path}: its weight must be above 0. To leave a source out, remove it.")


def _held_out(entry: Entry, fraction: float, seed: int) -> np.ndarray:
    """Whole records are held out, so that no document is on both sides."""
    count = int(entry.records[-1]) + 1
    is_held = np.zeros(count, bool)
    if fraction:
        is_held[shuffled(count, seed, "eval")[: min(max(round(count * fraction), 1), count - 1)]] = True
    return is_held[entry.records]
