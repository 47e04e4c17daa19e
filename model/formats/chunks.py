"""Arrays in zarr3, through tensorstore, which is orbax's own storage layer.

An array is stored as few large objects, since a bucket limits writes a second. Each object is a series of small
chunks that are read alone, and each chunk has a CRC, so every reader verifies just what it reads.
"""

import math
from typing import Any

import numpy as np
import tensorstore as ts
from etils import epath

from data.storage.files import array_store

OBJECT_BYTES, CHUNK_BYTES = 128 << 20, 1 << 20
SMALL_ARRAY_BYTES = 32 << 20  # up to this, an object is one chunk, which a reader fetches once and keeps
Shape = tuple[int, ...]
_ROOT = ts.Context()


def context(settings: Any = None) -> ts.Context:
    """A context with these settings. All share their credentials, which each would otherwise search for and fetch."""
    return ts.Context(settings or {}, parent=_ROOT)


def _largest_divisor(size: int, limit: float) -> int:
    return next(part for part in range(max(1, min(size, int(limit))), 0, -1) if size % part == 0)


def object_shape(shard: Shape, itemsize: int) -> Shape:
    """The shape of an array's stored objects.

    Objects tile one device's shard, so that no two hosts write the same one. No mesh splits the layers.
    """
    if (count := math.ceil(math.prod(shard) * itemsize / OBJECT_BYTES)) == 1:
        return shard
    leading = math.ceil(shard[0] / count) if len(shard) > 2 else _largest_divisor(shard[0], shard[0] / count)
    return (leading, *shard[1:])


def _chunk_shape(whole: Shape, itemsize: int) -> Shape:
    """Some whole rows of one layer."""
    axis = max(0, len(whole) - 2)
    rows = _largest_divisor(whole[axis], CHUNK_BYTES / itemsize / math.prod(whole[axis + 1 :]))
    return (*[1] * axis, rows, *whole[axis + 1 :])


def is_small(shape: Shape, dtype: Any) -> bool:
    return math.prod(shape) * np.dtype(dtype).itemsize <= SMALL_ARRAY_BYTES


def metadata(shape: Shape, dtype: Any, objects: Shape) -> dict[str, Any]:
    codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
    if not is_small(shape, dtype):
        inner = {"chunk_shape": _chunk_shape(objects, np.dtype(dtype).itemsize), "codecs": codecs}
        codecs = [
            {"name": "sharding_indexed", "configuration": inner | {"index_codecs": codecs, "index_location": "start"}}
        ]
    grid = {"name": "regular", "configuration": {"chunk_shape": objects}}
    return {"shape": shape, "data_type": np.dtype(dtype).name, "chunk_grid": grid, "codecs": codecs}


def spec(folder: epath.Path, name: str, ocdbt: bool = False) -> dict[str, Any]:
    root = array_store(folder)
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "ocdbt", "base": root} if ocdbt else root,
        "path": name,
        # Every chunk is stored, so that a lost one is an error instead of zeros.
        "store_data_equal_to_fill_value": True,
        "fill_missing_data_reads": False,
    }


def open_array(folder: epath.Path, name: str, ocdbt: bool, shape: Shape, within: ts.Context = _ROOT) -> ts.TensorStore:
    cache = {"cache_pool": {"total_bytes_limit": 2 * SMALL_ARRAY_BYTES * is_small(shape, np.float32)}}
    return ts.open(spec(folder, name, ocdbt) | cache, read=True, context=within, recheck_cached_data="open").result()


def is_checked(array: ts.TensorStore) -> bool:
    """Whether its chunks have CRCs, which those of a version 1 checkpoint lack."""
    codecs = array.codec.to_json()["codecs"]  # type: ignore[union-attr]
    return codecs[0].get("configuration", {}).get("codecs", codecs)[-1]["name"] == "crc32c"


def sum_of_bits(array: ts.TensorStore) -> int:
    """The sum of an array's bits, as `train.checkpoints.checkpoint.checksums` adds them on the devices."""
    step: Any = array.chunk_layout.read_chunk.shape[0]  # type: ignore[index]
    parts = (
        array[start : min(start + step, array.shape[0])].read().result() for start in range(0, array.shape[0], step)
    )
    return sum(int(part.view(np.uint32).sum(dtype=np.uint32)) for part in parts)
