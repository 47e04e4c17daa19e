"""How orbax reads a checkpoint's arrays. Its own reader takes an s3:// address for a path on the disk."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from jax import Array

from model.formats import chunks

ARRAYS_IN_FLIGHT = 4  # each holds this host's part of one array in memory


class ArrayReader(ocp.type_handlers.NumpyHandler):
    """Reads arrays onto any mesh. A host reads only its own devices' parts, and each of them once."""

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        read = functools.partial(_read, chunks.context(infos[0].ts_context.spec))
        with ThreadPoolExecutor(ARRAYS_IN_FLIGHT) as pool:
            return list(pool.map(read, infos, args))


def _read(context: ts.Context, info: Any, wanted: ocp.ArrayRestoreArgs) -> Array:
    shape, sharding = tuple(wanted.global_shape), wanted.sharding
    stored = chunks.open_array(info.parent_dir, info.name, False, shape, context)
    if (stored.shape, stored.dtype.name) != (shape, np.dtype(wanted.dtype).name):
        raise ValueError(f"{info.name} has another shape or type")
    indices = sharding.addressable_devices_indices_map(shape)
    parts = {str(index): index for index in indices.values()}  # before Python 3.12, a slice cannot be a key
    reads = {name: stored[index].read() for name, index in parts.items()}
    arrays = [
        jax.device_put(
            reads[str(index)].result(), jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        )
        for device, index in indices.items()
    ]
    return jax.block_until_ready(jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=wanted.dtype))
