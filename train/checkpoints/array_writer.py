"""How orbax writes a checkpoint's arrays. Its own writer has no checksums, and makes an object of every chunk."""

import asyncio
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from jax import Array

from model.formats import chunks
from train.hosts.watchdog import note_bytes_sent

WRITES_IN_FLIGHT = 8  # for each of a checkpoint's two trees. Each holds a copy of one object.


def metadata(array: Any) -> dict[str, Any]:
    objects = chunks.object_shape(array.sharding.shard_shape(array.shape), array.dtype.itemsize)
    return chunks.metadata(array.shape, array.dtype, objects)


class ArrayWriter(ocp.type_handlers.NumpyHandler):
    """Writes arrays that orbax restores as NumPy arrays, or onto any mesh."""

    async def serialize(self, values: Sequence[Array], infos: Sequence[Any], args: Any = None) -> list[Any]:
        own = [[shard for shard in array.addressable_shards if shard.replica_id == 0] for array in values]
        on_host = jax.device_get([[shard.data for shard in shards] for shards in own])
        arrays = [
            (info, metadata(array), [(shard.index, part) for shard, part in zip(shards, parts, strict=True)])
            for info, array, shards, parts in zip(infos, values, own, on_host, strict=True)
        ]
        return [ocp.future.CommitFutureAwaitingContractedSignals(_write(arrays))]


async def _write(arrays: list[tuple[Any, dict[str, Any], list[tuple[Any, np.ndarray]]]]) -> None:
    room = asyncio.Semaphore(WRITES_IN_FLIGHT)

    async def write_object(target: ts.TensorStore, values: np.ndarray) -> None:
        async with room:
            await target.write(values, can_reference_source_data_indefinitely=True)
        note_bytes_sent(values.nbytes)

    objects, context = [], chunks.context(arrays[0][0].ts_context.spec)
    for info, layout, parts in arrays:
        await info.await_path_creation()
        how: dict[str, Any] = {"create": True} if jax.process_index() == 0 else {"assume_metadata": True}
        spec = chunks.spec(info.parent_dir, info.name) | {"metadata": layout}
        stored = await ts.open(spec, open=True, context=context, **how)
        leading = layout["chunk_grid"]["configuration"]["chunk_shape"][:1]
        for index, part in parts:
            target = stored[index][ts.d[:].translate_to[0]] if leading else stored
            spans: list[Any] = [
                slice(at, min(at + step, len(part))) for step in leading for at in range(0, len(part), step)
            ]
            objects += [(target[span], part[span]) for span in spans or [...]]
    # All writes end before a failure is told, so that none appears after the run has given up its folder.
    for outcome in await asyncio.gather(*(write_object(*each) for each in objects), return_exceptions=True):
        if outcome:
            raise outcome
