"""The few file operations that differ between a disk and a bucket."""

import os
from pathlib import Path

import fsspec.config
from etils import epath

from model.formats.files import file_names, is_remote

# gcsfs would answer from its first listing of a folder for ever, and so miss what other hosts write.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def write_whole(path: epath.Path, content: str | bytes) -> None:
    """A reader sees the old content or the new. An object in a bucket is always replaced at once."""
    staged = path if is_remote(path) else path.with_name(f".{path.name}.{os.getpid()}")
    staged.write_bytes(content.encode() if isinstance(content, str) else content)
    if staged != path:
        os.replace(staged, path)


def move_folder(source: epath.Path, destination: epath.Path) -> None:
    """In a bucket this copies and then deletes, so an interruption may leave both."""
    fsspec.url_to_fs(str(source))[0].mv(str(source), str(destination), recursive=True)


def copy_missing(source: epath.Path | Path, destination: epath.Path | Path, wanted: list[str] | None = None) -> None:
    """Copy a folder's files, which never change once written."""
    source, destination = epath.Path(source), epath.Path(destination)
    for name in set(file_names(source) if wanted is None else wanted) - set(file_names(destination)):
        destination.mkdir(parents=True, exist_ok=True)
        write_whole(destination / name, (source / name).read_bytes())
