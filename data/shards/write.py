"""Tokenise a corpus into shards, in units that any number of machines can share without talking to each other."""

import functools
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel

from data.errors import DataError
from data.prepare import ALL_HELD_OUT, describe_source
from data.rows.cache import TARGET, Entry
from data.rows.encode import Encoder
from data.rows.examples import Examples, Part
from data.rows.overlap import record_digest, record_digests
from data.rows.packing import Rows
from data.rows.source import Listing, list_source
from data.rows.survey import first_records
from data.rows.tally import DataStats
from data.rows.verdicts import check_columns, check_fields, check_losses, tally_notes, tally_warnings
from data.settings import DataSettings
from data.shards.corpus import check_origin
from data.shards.store import (
    MANIFEST,
    Folder,
    Manifest,
    Origin,
    Packing,
    Split,
    content_digest,
    digest_of,
    encode_rows,
    location_of,
    row_bytes,
    source_key,
)
from data.sources.files import File
from data.text.tokenizer import Tokenizer
from data.values import counted

SHARD_BYTES = 128 << 20  # a shard is packed in memory
UNIT_BYTES, FEWEST_UNITS = 16 << 20, 64  # smaller files share a unit, unless that would leave few to hand out
REQUESTS_IN_FLIGHT = 32
STAMPS = ("crc32c", "blob_id", "ETag", "mtime")  # what buckets, the Hub, web servers and disks know of a file's content


class Result(BaseModel):
    stamps: str  # of the source files, and of the rules that read them
    train: Split
    held_out: Split
    tally: dict[str, Any]
    systems: list[str | None]
    compared_with: str | None
    repeated: list[int]
    probes: str | None = None  # of the source files. Unlike their stamps, it is the same for a copy of them.


@dataclass(frozen=True)
class Unit:
    name: str  # from its files' names and sizes, so that it is the same on each machine
    files: list[File]


def _facts(files: list[File]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
        return list(pool.map(lambda file: file.system.info(file.path), files))


def _stamps(files: list[File], settings: DataSettings) -> str:
    stamps = [[str(facts.get(name)) for name in ("size", *STAMPS)] for facts in _facts(files)]
    return digest_of([settings.applied_revision, stamps])


def _probes(files: list[File]) -> str:
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
        return digest_of(list(pool.map(File.probe, files)))


def _units(files: list[File]) -> list[Unit]:
    sizes = [facts["size"] or 0 for facts in _facts(files)]
    shared = len(os.path.commonprefix([file.path for file in files]).rpartition("/")[0])  # noqa: RUF071
    enough, units, first, size = min(UNIT_BYTES, sum(sizes) / FEWEST_UNITS), [], 0, 0
    for end in range(1, len(files) + 1):
        size += sizes[end - 1]
        if size >= enough or end == len(files):
            name = digest_of([[file.path[shared:] for file in files[first:end]], sizes[first:end]])
            units.append(Unit(name, files[first:end]))
            first, size = end, 0
    return units


class _ShardWriter:
    """Gathers sequences until they fill a shard, and packs them."""

    def __init__(self, folder: Folder, prefix: str, packing: Packing, special_ids: list[int]) -> None:
        self.split, self.seen = Split(), set[int]()
        self._folder, self._prefix, self._packing, self._special_ids = folder, prefix, packing, special_ids
        self._sequences: list[np.ndarray] = []
        self._bytes = 0

    def add(self, sequences: list[np.ndarray]) -> None:
        self._sequences += sequences
        # An array of a few tokens costs far more memory than its tokens.
        self._bytes += sum(max(128, x.nbytes) if self._packing.packing else 4 * self._packing.length for x in sequences)
        if self._bytes >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        sequences, self._sequences, self._bytes = self._sequences, [], 0
        if not sequences:
            return
        lengths = np.array([len(each) for each in sequences])
        # The packer needs only the lengths.
        nothing = np.empty(0)
        entry = Entry(nothing, lengths, lengths, np.arange(len(lengths)), "", DataStats(), nothing, nothing, nothing)
        examples = Examples([Part.whole(entry)])
        rows = Rows(examples, **self._packing._asdict(), seed=0)
        members = ([sequences[index] for index in rows.members(row)] for row in range(rows.per_epoch))
        content = encode_rows(members, rows.per_epoch, rows.length)
        name = f"{self._prefix}.{len(self.split.shards)}.{content_digest(content)}.bin"
        self._folder.write(name, content)
        is_used, targets = np.zeros(max(self._special_ids, default=0) + 2, bool), 0
        for first in range(0, len(sequences), 256):
            tokens = np.concatenate(sequences[first : first + 256])
            targets += int(np.count_nonzero(tokens >= TARGET))
            is_used[np.minimum(tokens & ~TARGET, len(is_used) - 1)] = True
        self.seen.update(token for token in self._special_ids if is_used[token])
        counts = Counter(sorted(lengths.tolist()))
        self.split.extend(Split(shards=[(name, rows.per_epoch)], lengths=counts, targets=targets))


def _is_private(listing: Listing) -> bool:
    return not all(file.is_public() for file in listing.files)


def _add(total: DataStats, tally: DataStats, first_file: int) -> None:
    for name, value in vars(tally).items():
        if isinstance(value, int | Counter):
            setattr(total, name, getattr(total, name) + value)
    total.special_ids = sorted({*total.special_ids, *tally.special_ids})
    total.faults += [((first_file + file, line), cause) for (file, line), cause in tally.faults]
    for kind, (count, (file, line), detail) in tally.notes.items():
        earlier, place, detail = total.notes.get(kind, (0, (first_file + file, line), detail))
        total.notes[kind] = (earlier + count, place, detail)


class Preparation:
    """The work of writing a corpus as shards.

    `evaluation` are the examples of the files in `data.eval`, which are left out of the shards.
    """

    def __init__(
        self, root: Folder, settings: DataSettings, tokenizer: Tokenizer, packing: Packing, evaluation: Examples | None
    ) -> None:
        self._root, self._settings, self._tokenizer, self._packing = root, settings, tokenizer, packing
        self._compared_with = evaluation.fingerprint if evaluation else None
        self._evaluation = [x for part in evaluation.parts for x in record_digests(part.entry)] if evaluation else []
        self._sources = []
        keyed = {source_key(each, settings, tokenizer, packing, self._compared_with): each for each in settings.train}
        for key, source in keyed.items():
            listing = list_source(source, settings, "train")
            check_columns(first_records(listing.files, source, settings), [x.name for x in listing.files], settings)
            folder = (root.kept_private() if _is_private(listing) else root) / key
            if earlier := folder.load(MANIFEST, Manifest):
                check_origin(earlier, source, settings, root)
            self._sources.append((folder, listing, _units(listing.files)))

    def work(self, part: int, parts: int) -> Iterator[str]:
        """Do what is left of this part's units, and tell of each."""
        units = [(folder, listing, unit) for folder, listing, some in self._sources for unit in some][part::parts]
        sizes = {folder: folder.sizes() for folder, _, _ in self._sources}
        left = [each for each in units if not self._is_done(each[0], each[2], sizes[each[0]])]
        total = sum(len(unit.files) for _, _, unit in units)
        done = total - sum(len(unit.files) for _, _, unit in left)
        yield f"{counted(total, 'file')} to prepare here, {done:,} of them done before."
        for folder in {folder for folder, _, _ in left if MANIFEST in sizes[folder]}:
            folder.remove(MANIFEST)  # or training would take the earlier corpus for the whole one
        for folder, listing, unit in left:
            result = self._tokenise(folder, listing, unit)
            done += len(unit.files)
            tally = DataStats.from_json(dict(result.tally))
            kept = f"kept {tally.records - tally.lost:,} of {counted(tally.records, 'example')}"
            yield f"{done:,}/{total:,} {unit.files[-1].name}: {kept}, {result.train.tokens:,} tokens to train on"

    def _result(self, folder: Folder, unit: Unit, sizes: dict[str, int]) -> Result | None:
        """The unit's result, if it has one and all of its shards are there."""
        if not (result := folder.load(f"{unit.name}.json", Result) if f"{unit.name}.json" in sizes else None):
            return None
        shards = result.train.shards + result.held_out.shards
        return (
            result if all(sizes.get(name) == rows * row_bytes(self._packing.length) for name, rows in shards) else None
        )

    def _is_done(self, folder: Folder, unit: Unit, sizes: dict[str, int]) -> bool:
        """Whether one of this part's own units is done. Its shards are read to be sure of them."""
        result = self._result(folder, unit, sizes)
        if not result or result.stamps != _stamps(unit.files, self._settings):
            return False
        return all(folder.is_intact(name) for name, _ in result.train.shards + result.held_out.shards)

    def _is_written(self, folder: Folder, unit: Unit, sizes: dict[str, int]) -> bool:
        """Whether a unit of any part is written.

        That part may have read its own copy of the files, with other times of change.
        """
        if not (result := self._result(folder, unit, sizes)):
            return False
        return result.stamps == _stamps(unit.files, self._settings) or result.probes == _probes(unit.files)

    def _tokenise(self, folder: Folder, listing: Listing, unit: Unit) -> Result:
        stamps, share = _stamps(unit.files, self._settings), self._settings.held_out_share
        wanted, found = set(self._evaluation), set()
        train, held_out = (
            _ShardWriter(folder, unit.name + kind, self._packing, list(self._tokenizer.added)) for kind in ("", ".eval")
        )
        encoder = Encoder(self._settings, listing.source, self._tokenizer)
        without_shards = f"Move {self._root.location} away and train from the files themselves"
        for _, sequences, weights in encoder.encode(unit.files):
            if encoder.tally.with_images:
                raise DataError(f"{listing.source.path} has images, which shards cannot hold. {without_shards}.")
            if weights:
                raise DataError(
                    f"{listing.source.path} has weights other than 1, which shards cannot hold. "
                    f"{without_shards}, or set data.ignore: [weight] if that is a column."
                )
            # A record is held out by its content, so all copies of it are on one side.
            digest = record_digest(sequences) if share or wanted else 0
            if digest in wanted:
                found.add(digest)
            if digest not in wanted or self._settings.is_lenient:
                (held_out if digest < share * 2**64 else train).add(sequences)
        train.flush()
        held_out.flush()
        encoder.tally.special_ids = sorted(train.seen | held_out.seen)
        if _stamps(unit.files, self._settings) != stamps:
            raise DataError(f"{unit.files[0].name} changed while it was being read. Run again once it is complete.")
        result = Result(
            stamps=stamps,
            train=train.split,
            held_out=held_out.split,
            tally=vars(encoder.tally),
            systems=encoder.tally.systems,
            compared_with=self._compared_with,
            repeated=[index for index, digest in enumerate(self._evaluation) if digest in found],
            probes=_probes(unit.files),
        )
        folder.save(f"{unit.name}.json", result)
        return result

    def finish(self) -> int:
        """Write the manifests, once all is prepared. Returns the files that other parts have yet to do."""
        waiting, manifests, tallies = 0, {}, []
        for folder, listing, units in self._sources:
            with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
                are_done = pool.map(functools.partial(self._is_written, folder, sizes=folder.sizes()), units)
                missing = sum(len(unit.files) for unit, is_done in zip(units, are_done, strict=True) if not is_done)
            if not missing:
                manifests[folder], tally = self._manifest(folder, listing, units)
                tallies.append((listing.source, tally))
            waiting += missing
        if not waiting:
            check_fields(tallies, self._settings)
            if not any(manifest.train.shards for manifest in manifests.values()):
                raise DataError(ALL_HELD_OUT)
            for folder, manifest in manifests.items():
                folder.save(MANIFEST, manifest)
        return waiting

    def _manifest(self, folder: Folder, listing: Listing, units: list[Unit]) -> tuple[Manifest, DataStats]:
        train, held_out, tally, systems, repeated = Split(), Split(), DataStats(), set[str | None](), set[int]()
        compared, first_file = set(), 0
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            results = pool.map(lambda unit: folder.load(f"{unit.name}.json", Result), units)
            for unit, result in zip(units, results, strict=True):
                assert result, "it was listed"
                train.extend(result.train)
                held_out.extend(result.held_out)
                _add(tally, DataStats.from_json(result.tally), first_file)
                systems.update(result.systems)
                repeated.update(result.repeated)
                compared.add(result.compared_with)
                first_file += len(unit.files)
        path, names = listing.source.path, [file.name for file in listing.files]
        check_columns(tally, names, self._settings)
        check_losses(tally, path, names, self._settings)
        notes = listing.notes + tally_notes(tally, path, names, self._settings)
        if repeated and not self._settings.is_lenient:
            notes.append(f"{path}: the copies of {counted(len(repeated), 'example')} of data.eval are left out.")
        warnings = listing.warnings + tally_warnings(tally, path, names, self._settings)
        if tally.faults:
            lines = "".join(f"{names[file]}:{line}: {cause}\n" for (file, line), cause in tally.faults)
            folder.write("skipped.txt", lines.encode(errors="backslashreplace"))
            notes.append(f"The skipped examples of {path} are listed in skipped.txt, beside its manifest.")
        examples = train.lengths.total() + held_out.lengths.total()
        manifest = Manifest(
            train=train,
            held_out=held_out,
            stops=tally.stops,
            special_ids=tally.special_ids,
            systems=sorted(systems, key=repr)[:3],  # enough to tell that they differ
            has_split=bool(tally.split),
            has_dropped=bool(tally.too_long),
            summary=describe_source(path, len(names), tally, examples, self._settings),
            warnings=warnings,
            compared_with=compared.pop() if len(compared) == 1 else None,
            repeated=sorted(repeated),
            notes=notes,
            origin=Origin(location=location_of(listing.source), probe=listing.files[0].probe()),
            is_private=_is_private(listing),
        )
        return manifest, tally
