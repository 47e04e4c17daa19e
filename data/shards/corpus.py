"""A corpus that is read from token shards. Opening it reads their manifests, and no training file."""

import glob
import itertools
import os
from collections import Counter

from data.errors import DataError
from data.prepare import Prepared, all_held_out, counts_of, describe_share, repeated_warning
from data.rows.examples import Examples, Part
from data.rows.source import list_source
from data.settings import DataSettings, Source
from data.shards.store import MANIFEST, Folder, Manifest, Packing, digest_of, location_of, source_key
from data.shards.stream import RowStream, ShardedExamples, ShardedRows
from data.text.tokenizer import Tokenizer


def held_out_files(evaluation: list[Prepared]) -> Examples | None:
    return Examples([Part.whole(each.entry) for each in evaluation]) if evaluation else None


def check_origin(manifest: Manifest, source: Source, settings: DataSettings, root: Folder) -> None:
    """Refuse shards that were made from other files.

    A relative path may mean other files in another project. They are looked at only if it is in another place.
    """
    origin, location = manifest.origin, location_of(source)
    if not origin or origin.location == location or "://" in location:
        return
    is_here = os.path.exists(location) or glob.glob(location, recursive=True)
    if is_here and list_source(source, settings, "train").files[0].probe() != origin.probe:
        raise DataError(
            f"{root.location} has the shards of {origin.location}, which is not the same as {location}. "
            "Name another folder as shards, or this data by its absolute path, and run `podtune prepare`."
        )


class ShardedCorpus:
    """The part of a `Corpus` that training reads, from shards. The files of `data.eval` come from the token cache."""

    def __init__(
        self, root: Folder, settings: DataSettings, tokenizer: Tokenizer, packing: Packing, evaluation: list[Prepared]
    ) -> None:
        self._root, self.settings, self._tokenizer, self._evaluation = root, settings, tokenizer, evaluation
        files = held_out_files(evaluation)
        if files and files.is_weighted:
            raise DataError("data.eval has weights other than 1, which a run on shards cannot apply. Remove them.")
        compared = files.fingerprint if files else None
        folders = [root / source_key(source, settings, tokenizer, packing, compared) for source in settings.train]
        self._manifests = manifests = list(map(self._manifest, settings.train, folders))
        both = list(zip(folders, manifests, strict=True))
        # A source may have lost all of its examples to the held-out side.
        self._trained = [index for index, each in enumerate(manifests) if each.train.shards]
        self.train = ShardedExamples(
            [ShardedRows(folders[n], manifests[n].train, packing.length) for n in self._trained]
        )
        held = [ShardedRows(folder, each.held_out, packing.length) for folder, each in both if each.held_out.shards]
        if settings.held_out_share and not held:
            raise DataError("data.eval: that fraction of these examples is none. Raise it, or name a file.")
        self.eval = ShardedExamples(held) if held else files
        self.labels: tuple[str, ...] = ()
        self.held_out_parts = all_held_out(evaluation)
        self.rows = RowStream(self.train, self._shares(), shuffle=packing.shuffle, seed=settings.seed)
        self.fingerprint = digest_of([self.train.fingerprint, self.rows.draws, self.eval and self.eval.fingerprint])
        self.special_ids = sorted({token for each in manifests for token in each.special_ids})
        held_ids = (token for each in evaluation for token in each.entry.tally.special_ids)
        self.last_special_id = max([0, *self.special_ids, *held_ids])
        stops = sum((each.stops for each in manifests), Counter[int]())
        self.stop_ids = sorted(stops, key=lambda token: (-stops[token], token))
        self.systems = {system for each in manifests for system in each.systems}
        self.skipped = [line for each in evaluation for line in each.skipped()]
        self.has_split = any(each.has_split for each in manifests)
        self.has_dropped = any(each.has_dropped for each in manifests)
        are_public = (file.is_public() for each in evaluation for file in each.listing.files)
        self.is_private = any(each.is_private for each in manifests) or not all(are_public)
        # Version 1 was only searched for the files of `data.eval`, and kept what it found.
        self._repeated = len(set().union(*(each.repeated for each in manifests))) if settings.is_lenient else 0
        self.may_train_on_held_out = bool(files) and (
            self._repeated > 0 or any(each.compared_with != compared for each in manifests)
        )

    def _manifest(self, source: Source, folder: Folder) -> Manifest:
        if manifest := folder.load(MANIFEST, Manifest):
            check_origin(manifest, source, self.settings, self._root)
            return manifest
        if folder.sizes():
            raise DataError(
                f"{source.path} is only partly prepared in {self._root.location}. "
                "Let every part of `podtune prepare` finish, or run it again."
            )
        raise DataError(
            f"{self._root.location} has no shards of {source.path} for this tokenizer, this data.eval "
            "and these data and batch settings. Run `podtune prepare` with this configuration. "
            "To train from the files themselves, move that folder away."
        )

    def _shares(self) -> list[float] | None:
        if all(source.weight is None for source in self.settings.train):
            return None
        by_tokens = self.settings.mix_by == "tokens"
        return [
            (source.weight or 1) * each.train.rows / (each.train.tokens if by_tokens else each.train.lengths.total())
            for source, each in zip(self.settings.train, self._manifests, strict=True)
            if each.train.shards
        ]

    def summary(self) -> list[str]:
        lines = [each.summary for each in self._manifests]
        passes = [draws / len(each) for draws, each in zip(self.rows.draws, self.train.sources, strict=True)]
        if self._shares():
            sizes = [(each.split.lengths.total(), each.split.tokens) for each in self.train.sources]
            for place, index in enumerate(self._trained):
                lines[index] += f"; {describe_share(place, passes, sizes, self.settings)}"
        return [
            f"read from the shards in {self._root.location}. If the files have changed, run `podtune prepare` again",
            *lines,
            *(each.summary(self.settings) for each in self._evaluation),
            *(note for each in self._manifests for note in each.notes),
            *(note for each in self._evaluation for note in each.notes(self.settings)),
            *counts_of({"train": self.train, "eval": self.eval}, self.settings),
        ]

    def warnings(self) -> list[str]:
        warnings = [*self._tokenizer.warnings, *itertools.chain(*(each.warnings for each in self._manifests))]
        warnings += itertools.chain(*(each.warnings(self.settings) for each in self._evaluation))
        if self.may_train_on_held_out and not self._repeated:
            return [*warnings, "The shards were made without this data.eval, so it may hold training examples."]
        return warnings + repeated_warning(self._repeated)
