"""Find data files, and read each as a stream of numbered records."""

import csv
import glob
import hashlib
import io
import itertools
import json
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec
import pyarrow as pa

from data.errors import BadExample, DataError
from data.values import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, check_text, parse_json

# A line number (a row number in Parquet and Arrow), and the record or what is wrong with it.
Records = Iterator[tuple[int, Any]]
IsHeader = Callable[[Sequence[str]], bool]

FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".csv", ".tsv", ".txt")
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# What the `datasets` library writes beside the data.
METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
NOTES = re.compile(r"(README|LICENSE)[-_A-Z]*(\.|$)|(?i:readme|license)(\.|$)")
HEADER_LINES = 20
BLOCK = 1 << 20


@dataclass(frozen=True)
class File:
    name: str
    system: fsspec.AbstractFileSystem
    path: str

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.system.open(self.path, "rb") as stream:
                yield stream
        except DataError:
            raise
        except Exception as error:  # Storage clients, decompressors and Arrow each have errors of their own.
            raise DataError(
                f"{self.name}: cannot be read as {''.join(suffixes(self.path))} ({error}). "
                "Check that the file is complete and that its ending matches its content."
            ) from None

    def identity(self) -> list[str]:
        """All that decides which records the file gives."""
        digest = hashlib.sha256()
        with self.open() as stream:
            while block := stream.read(BLOCK):
                digest.update(block)
        return [*suffixes(self.path), digest.hexdigest()]


def suffixes(path: str) -> tuple[str, str]:
    """The endings that give a file's format and its compression."""
    name = PurePosixPath(path.lower().partition("?")[0] if "://" in path else path.lower())
    if name.suffix in COMPRESSIONS:
        return name.with_suffix("").suffix, name.suffix
    return name.suffix, ""


def find_files(location: str, left_out: list[str] | None = None) -> list[File]:
    """The data files of a file, folder, glob or URL, in order of name. `left_out` gains those of other formats."""
    try:
        system, path = fsspec.core.url_to_fs(location, use_listings_cache=False)
        if system.isfile(path):
            if suffixes(path)[0] not in FORMATS:
                raise DataError(f"{location}: unknown format. Its name must end in {', '.join(FORMATS)}.")
            return [File(location, system, path)]
        is_glob = glob.has_magic(path) and not system.isdir(path)
        named = re.split(r"[*?[]", path)[0] if is_glob else path  # a hidden folder that is spelled out is meant
        found = (each for match in (system.glob(path) if is_glob else [path]) for each in system.find(match))
        wanted = {each for each in found if "/." not in each[len(named) - 1 :] and not _is_note(each)}
    except DataError:
        raise
    except Exception as error:  # Each storage client has its own errors for access and network faults.
        raise DataError(f"{location}: cannot be listed ({error}). Check the path and your access.") from None
    paths = {path for path in wanted if suffixes(path)[0] in FORMATS}
    if left_out is not None:
        left_out += sorted(wanted - paths)
    if not paths:
        raise DataError(
            f"{location}: no data file is there. A relative path starts at the working folder, "
            f"and names must end in {', '.join(FORMATS)}."
        )
    remote = "://" in location
    return [File(system.unstrip_protocol(path) if remote else path, system, path) for path in sorted(paths)]


def _is_note(path: str) -> bool:
    name = PurePosixPath(path).name
    return name in METADATA or bool(NOTES.match(name))


def read_records(file: File, is_header: IsHeader) -> Records:
    """`is_header` says whether the cells of a line in a table name columns that we can train on."""
    kind, compression = suffixes(file.path)
    with file.open() as stored:
        stream: Any = stored
        if compression:
            stream = pa.CompressedInputStream(stored, COMPRESSIONS[compression])
        if kind in (".parquet", ".arrow", ".feather"):
            yield from _columnar(io.BytesIO(stream.read()) if compression else stream, kind)
            return
        # Bad bytes are let through so that `check_text` can name their line.
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        if kind in (".csv", ".tsv"):
            yield from _table(text, file.name, "\t,;|" if kind == ".tsv" else ",;\t|", is_header)
        elif kind == ".txt":
            yield from _by_line(enumerate(_lines(text), 1), lambda line: {"text": line.removesuffix("\n")})
        else:
            yield from _json(text, file.name)


def _lines(text: IO[str], start: str = "") -> Iterator[str]:
    """Lines, of which an endless one is cut just past the limit rather than held in memory."""
    while line := start + text.readline(MAX_CHARACTERS + 1):
        if line.startswith(("\udcff\udcfe", "\udcfe\udcff")):  # its later lines would pass for UTF-8
            raise ValueError("it is UTF-16; save the file as UTF-8")
        yield line
        start = ""
        while line and not line.endswith("\n"):
            line = text.readline(BLOCK)


def _by_line(lines: Iterator[tuple[int, str]], parse: Callable[[str], Any]) -> Records:
    for number, line in lines:
        if not line.isspace():
            try:
                check_text(line)
                yield number, parse(line)
            except BadExample as problem:
                yield number, problem


def _json(text: IO[str], name: str) -> Records:
    """JSON Lines or one array: both are saved under both endings."""
    line = 1
    while (first := text.read(1)).isspace():
        line += first == "\n"
    if first == "[":
        return _json_array(text, name, line)
    return _by_line(enumerate(_lines(text, first), line), _json_line)


def _json_line(line: str) -> Any:
    if line.strip() == "{":
        raise BadExample("an object is spread over several lines; write one array of examples, or an object a line")
    return parse_json(line, "the line")


def _json_array(text: IO[str], name: str, line: int) -> Records:
    """Items one at a time from a window that always holds a whole example, so memory stays flat."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    window, position, expect_item, closed = "", 0, True, False
    while True:
        if len(window) - position <= MAX_CHARACTERS and (more := text.read(2 * MAX_CHARACTERS)):
            window, position = window[position:] + more, 0
        start, following = position, window[position : position + 1]
        if following.isspace():
            position = space.match(window, start).end()  # type: ignore[union-attr]
        elif closed and not following:
            return
        elif following == "]" and not closed:
            position, closed = start + 1, True
        elif following == "," and not expect_item and not closed:
            position, expect_item = start + 1, True
        elif following and expect_item and not closed:
            try:
                record, position = decoder.raw_decode(window, start)
                check_text(window[start:position])
            except BadExample as problem:
                record = problem
            except json.JSONDecodeError as error:
                cut_short = error.pos >= len(window) - 8 or error.msg.startswith("Unterminated")
                if cut_short and len(window) - start > MAX_CHARACTERS:
                    raise DataError(f"{name}:{line}: {TOO_LARGE}") from None
                line += window.count("\n", start, error.pos)
                raise DataError(f"{name}:{line}: not valid JSON ({error.msg}). Mend the array.") from None
            except (RecursionError, ValueError):
                raise DataError(f"{name}:{line}: {TOO_DEEP}, or a number has too many digits") from None
            expect_item = False
            yield line, record
        else:
            cause = "text follows the array" if closed else "a comma or the closing bracket is missing"
            raise DataError(f"{name}:{line}: not valid JSON ({cause}). Write one array, or an object a line.")
        line += window.count("\n", start, position)


def _table(text: IO[str], name: str, separators: str, is_header: IsHeader) -> Records:
    csv.field_size_limit(2 * MAX_CHARACTERS)
    lines = _lines(text)
    top = list(itertools.islice(lines, HEADER_LINES))
    if not (found := _find_header(top, separators, is_header)):
        return
    above, separator, header = found
    try:
        check_text("".join(header))
    except BadExample as problem:
        raise DataError(f"{name}:{above}: {problem}") from None
    named = [column.strip().lower() for column in header if column.strip()]
    if len(set(named)) < len(named):
        raise DataError(f"{name}:{above}: two columns have the same name. Rename one.")
    # Only a header written as `a, b` shows that the space after a separator is not part of the cell.
    is_spaced = len(header) > 1 and all(column.startswith(" ") for column in header[1:])
    if is_spaced:
        header = next(csv.reader([top[above - 1]], delimiter=separator, skipinitialspace=True))
    rows = csv.reader(itertools.chain(top[above:], lines), delimiter=separator, strict=True, skipinitialspace=is_spaced)
    while True:
        number = above + rows.line_num + 1
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:  # Where the next row starts is unknown, so this cannot be skipped.
            raise DataError(
                f'{name}:{number}: {error}. Put a cell that holds a quote in quotes, and write its own as "".'
            ) from None
        if "".join(cells).strip() and cells != header:
            yield number, _table_record(header, cells, separator)


def _find_header(lines: list[str], separators: str, is_header: IsHeader) -> tuple[int, str, list[str]] | None:
    """The line, separator and cells that name known columns, with only titles above them.

    Without known columns the first line of the usual width stands in, so that the error can list what it holds.
    """
    seen, widths = [], []
    for number, line in enumerate(lines, 1):
        separator = max(separators, key=re.sub(r'"[^"]*"', "", line).count)
        cells = next(csv.reader([line], delimiter=separator), [])
        filled, above = sum(bool(cell.strip()) for cell in cells), max(widths, default=0)
        # A title may hold a separator. But under a line as wide, a lone `text` is more likely a cell than a name.
        if is_header(cells) and (filled > above or above == 1 or not any(is_header([cell]) for cell in cells)):
            return number, separator, cells
        if filled:
            seen.append((number, separator, cells))
            widths.append(filled)
    return seen[widths.index(max(statistics.multimode(widths)))] if seen else None


def _table_record(header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadExample:
    try:
        check_text("".join(cells))
    except BadExample as problem:
        return problem
    width = max(number for number, name in enumerate(header, 1) if name.strip())
    if len(cells) < width or any(cells[width:]):
        return BadExample(
            f"the row has {len(cells)} cells and the header {width}; "
            f"put cells that hold {separator!r} or a line break in quotes"
        )
    return dict(zip(header, cells, strict=False))


def _columnar(stream: IO[bytes], kind: str) -> Records:
    if kind == ".parquet":
        from pyarrow import parquet

        batches = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=BLOCK).iter_batches(256)
    else:
        # Arrow's file form is its stream form after eight bytes of magic; `datasets` saves the latter.
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)
        batches = pa.ipc.open_stream(stream)
    slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
    rows = (row for part in slices for row in part.to_pylist(maps_as_pydicts="lossy"))
    for number, row in enumerate(rows, 1):
        yield number, {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each row's objects carry every other row's keys, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
