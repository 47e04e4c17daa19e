"""A data file, and what its ending says of it."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from data.errors import DataError

RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".csv", ".tsv", ".xlsx")
FORMATS = (*RECORD_FORMATS, ".txt")
DOCUMENTS = (
    ".txt .text .md .markdown .mdx .rst .adoc .org .tex .html .htm .xml .yaml .yml .toml .ini .css .scss .sql "
    ".py .pyi .js .mjs .jsx .ts .tsx .vue .java .kt .scala .c .h .cc .cpp .cxx .hpp .cu .cs .go .rs .swift .m .rb "
    ".php .pl .lua .r .jl .hs .ml .ex .exs .erl .clj .lisp .dart .zig .f90 .v .sv .vhd .sol .proto .tf .sh .bash .ps1"
)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
BLOCK, PROBED_BYTES = 1 << 20, 1 << 16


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
                f"{self.name}: cannot be read as {''.join(suffixes(self.path)) or 'text'} ({error}). "
                "Check that the file is complete and that its ending matches its content."
            ) from None

    def probe(self) -> str:
        """A digest of its size and both its ends. It is the same for a copy, and quick however large the file."""
        with self.open() as stream:
            start, size = stream.read(PROBED_BYTES), stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - PROBED_BYTES))
            return hashlib.sha256(str(size).encode() + start + stream.read()).hexdigest()[:24]

    def is_public(self) -> bool:
        """Whether every user of this machine may read it. Of a file in a bucket that is unknown."""
        if not isinstance(self.system, LocalFileSystem):
            return False
        path = Path(self.path).resolve()
        return bool(path.stat().st_mode & stat.S_IROTH) and all(x.stat().st_mode & stat.S_IXOTH for x in path.parents)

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
