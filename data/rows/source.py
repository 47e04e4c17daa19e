"""One source's tokens, from the cache or made now, and what to tell of them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from data.errors import DataError
from data.rows.cache import SUMMARY, VERSION, Entry, cached, write_entry
from data.rows.encode import REVISION, Encoder
from data.rows.scan import REPORTED_FAULTS
from data.rows.survey import system_prompts
from data.rows.tally import Tally
from data.settings import DataSettings, Source
from data.sources.files import File
from data.sources.folders import find_files
from data.sources.readers import read_records
from data.sources.records import UNREAD, UNREAD_COLUMN, UNREAD_KEY, UNREAD_PART, RecordReader
from data.text.tokenizer import Tokenizer
from data.values import counted

RULES = ("max_length", "too_long", "loss_on", "on_error", "check_tools", "pairs")
UNREAD_HEADINGS = {
    UNREAD_COLUMN: ("columns that are not used", "example"),
    UNREAD_KEY: ("keys on turns that are not used, unless the chat template prints them", "example"),
    UNREAD_PART: ("beside the examples, and not used", "file"),
}


@dataclass(frozen=True)
class Listing:
    source: Source
    files: list[File]
    warnings: list[str]  # on the choice of files


def list_source(source: Source) -> Listing:
    return Listing(source, *find_files(source.path, source.documents))


def own_system_prompts(files: list[File], source: Source, settings: DataSettings) -> set[str | None]:
    return system_prompts(files, RecordReader(source, settings.use), source.documents)


def original_records(
    listing: Listing, settings: DataSettings, entry: Entry, wanted: np.ndarray
) -> Iterator[tuple[str, Any]]:
    """The records from which the `wanted` sequences of an entry were made, each after its file and line."""
    numbers = np.delete(np.arange(entry.tally.records), entry.tally.left_out)[np.unique(entry.records[wanted])]
    source, chosen = listing.source, set(numbers.tolist())
    reader = RecordReader(source, settings.use)
    records = (
        (file, *each) for file in listing.files for each in read_records(file, reader.is_header, source.documents)
    )
    yield from ((f"{file.name}:{line}", record) for n, (file, line, record) in enumerate(records) if n in chosen)


def token_rules(source: Source, settings: DataSettings, tokenizer: Tokenizer) -> list[Any]:
    """All that decides a file's tokens, but for its content and `REVISION`. It is part of stored keys."""
    rules = {name: getattr(settings, name) for name in RULES}
    # Only when set, so that the keys of earlier entries stay.
    rules |= {"format": sorted(source.format.items())} if source.format else {}
    rules |= {"documents": True} if source.documents else {}
    rules |= {name: value for name in ("labelled", "answer_room", "tools") if (value := getattr(settings, name))}
    return [sorted(source.fields.items()), rules, tokenizer.fingerprint]


def _key(revision: int, inputs: list[Any]) -> str:
    versions = [VERSION, revision] if revision > 1 else [VERSION]
    return hashlib.sha256(json.dumps(versions + inputs).encode()).hexdigest()[:32]


def cached_tokens(
    source: Source,
    files: list[File],
    settings: DataSettings,
    tokenizer: Tokenizer,
    cache: Path,
    mirror: epath.Path | None,
    publish: bool,
    most_bytes: int | None,
) -> Entry:
    contents = [file.identity() for file in files]
    inputs = [contents, *token_rules(source, settings, tokenizer)]
    key = _key(settings.revision or REVISION, inputs)
    if key != _key(REVISION, inputs) and not any(
        (folder / key / SUMMARY).exists() for folder in (cache, mirror) if folder
    ):
        key = _key(REVISION, inputs)  # earlier rules cannot be applied, only found in the cache

    def build(folder: Path) -> None:
        if most_bytes and sum(file.system.size(file.path) for file in files) > most_bytes:
            raise DataError(f"{source.path} has not been tokenised yet. Run `podtune preview` first.")
        encoder = Encoder(settings, source, tokenizer)
        write_entry(folder, encoder.encode(files), encoder.tally, list(tokenizer.added))
        if [file.identity() for file in files] != contents:
            raise DataError(f"{source.path} changed while it was being read. Run again once it is complete.")

    try:
        return cached(cache / key, build, None if mirror is None else mirror / key, publish)
    except OSError as error:
        raise DataError(f"The token cache cannot be kept ({error}). Set `cache` to a folder with room.") from None


def check_losses(tally: Tally, path: str, names: list[str], settings: DataSettings) -> None:
    if not tally.records:
        raise DataError(f"{path}: holds no examples.")
    wanted = tally.records - tally.marked_bad
    share = (tally.lost - tally.marked_bad) / wanted if wanted else 1
    if share < 1 and share <= settings.max_dropped:
        return
    losses = ", ".join(tally.describe_losses(settings.max_length))
    lines = [f"{path}: {tally.lost:,} of {counted(tally.records, 'example')} would be dropped: {losses}."]
    lines += tally.describe_faults(names, REPORTED_FAULTS)
    lines += [_length_advice(tally, settings)] if tally.too_long else []
    if share < 1:
        lines.append(f"That is {share:.1%}; raise data.max_dropped from {settings.max_dropped:g} to accept it.")
    raise DataError("\n".join(lines))


def _length_advice(tally: Tally, settings: DataSettings) -> str:
    other = "; or set data.too_long" * (not settings.labelled)
    if settings.answer_room:
        other = f"; or lower max_new_tokens, whose {settings.answer_room:,} count toward each prompt's length"
    if limit := tally.limit_for_99_percent():
        return f"A data.max_length (and batch.length) of {limit} would keep 99%{other}."
    return f"It keeps 99% already; a data.max_length (and batch.length) of {max(tally.too_long)} would keep all."


def tally_warnings(tally: Tally, path: str, names: list[str], settings: DataSettings) -> list[str]:
    """`names` are those of the source's files."""
    warnings = []
    if tally.too_long:
        dropped = counted(tally.too_long.total(), "example")
        warnings.append(f"{path}: the length limit drops {dropped}. {_length_advice(tally, settings)}")
    if tally.faults:
        warnings.append(
            f"Skipped {counted(len(tally.faults), 'bad example')}, first {tally.describe_faults(names, 1)[0]}"
        )
    for kind, (count, (file, line), detail) in tally.notes.items():
        if not kind.startswith(UNREAD):
            warnings.append(f"{counted(count, 'example')} with {kind} (first: {names[file]}:{line}, {detail}).")
    for prefix, (heading, noun) in UNREAD_HEADINGS.items():
        if unread := [
            f"{kind.removeprefix(prefix)} ({counted(count, noun)}{advice and '; '}{advice})"
            for kind, (count, _, advice) in tally.notes.items()
            if kind.startswith(prefix)
        ]:
            warnings.append(f"{path}: {heading}: {', '.join(unread)}.")
    return warnings
