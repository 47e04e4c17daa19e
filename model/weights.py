"""A model's starting weights, each created or loaded already sharded."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from model.architecture import Architecture
from model.lora import Adapter
from model.ops.quantize import stored_codes, stored_scales
from model.ops.rounding import rounded
from model.sharding import abstract_weight
from model.specs import ROLES, WeightSpec
from model.variables import Unstacked

Reader = Callable[[str, tuple[slice, ...]], np.ndarray]
INITIAL_SCALE = 0.02
ROWS_AT_ONCE = 4096
READERS = 4


def generator(seed: int, name: str, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode()), *place])


def load_weights(
    read: Reader | None,
    specs: Mapping[str, WeightSpec],
    dtypes: Mapping[str, Any],
    mesh: Mesh,
    seed: int = 0,
    dither_seeds: Mapping[str, int] = MappingProxyType({}),
    unstacked: Container[str] = (),
) -> dict[str, Any]:
    """The weights that `dtypes` names. Without `read`, they are random."""

    def as_held(name: str, index: tuple[slice, ...]) -> np.ndarray:
        assert read
        return rounded(read(name, index), dtypes[name], dither_seeds.get(name), name, index)

    def one_weight(name: str) -> Array | Unstacked:
        wanted = (name, specs[name], mesh, dtypes[name])
        if read:
            return load_weight(as_held, *wanted, is_unstacked=name in unstacked)
        weight = random_weight(*wanted, seed)
        return jax.jit(Unstacked.of, out_shardings=weight.sharding)(weight) if name in unstacked else weight

    return {name: one_weight(name) for name in dtypes}


def random_weight(name: str, spec: WeightSpec, mesh: Mesh, dtype: Any, seed: int) -> Array:
    """A weight's starting values, which do not depend on the mesh."""
    target, value = abstract_weight(spec, mesh, dtype), ROLES[spec.role].initial_value
    if value is not None:
        return jnp.full(target.shape, 0 if spec.is_offset else value, dtype, device=target.sharding)
    key_data = generator(seed, name).integers(2**32, size=2, dtype=np.uint32)
    # Weights of one shape share a compiled program.
    draw = jax.jit(_normal, static_argnums=(1, 2, 3), out_shardings=target.sharding)
    return draw(key_data, target.shape, spec.shape[-2], target.dtype)


def _normal(key_data: Array, shape: tuple[int, ...], real_rows: int, dtype: Any) -> Array:
    values = INITIAL_SCALE * jax.random.normal(jax.random.wrap_key_data(key_data), shape)
    return jnp.where(jnp.arange(shape[-2])[:, None] < real_rows, values, 0).astype(dtype)


def load_weight(read: Reader, name: str, spec: WeightSpec, mesh: Mesh, dtype: Any, is_unstacked: bool = False) -> Any:
    """Load one weight onto the devices.

    Each host reads only the slices that its devices hold, and has one of them in memory at a time.
    """
    target = abstract_weight(spec, mesh, dtype)
    holders: dict[tuple[range, ...], list[Any]] = {}
    for device, index in target.sharding.addressable_devices_indices_map(target.shape).items():
        spans = tuple(range(size)[part] for size, part in zip(target.shape, index, strict=True))
        holders.setdefault(spans, []).append(device)
    stride = 1 if spec.stacked else ROWS_AT_ONCE

    def fill(shard: np.ndarray, spans: tuple[range, ...], start: int) -> None:
        end = min(start + stride, spans[0].stop, spec.shape[0])  # what lies beyond pads the vocabulary
        index = (slice(start, end), *(slice(span.start, span.stop) for span in spans[1:]))
        shard[start - spans[0].start : end - spans[0].start] = read(name, index)

    parts = [slice(place, place + 1) for place in range(len(spec.layers))] if is_unstacked else [slice(None)]
    shards: list[list[Array]] = [[] for _ in parts]
    for spans, devices in holders.items():
        shard = np.zeros([len(span) for span in spans], dtype)
        with ThreadPoolExecutor(READERS) as readers:
            starts = range(spans[0].start, min(spans[0].stop, spec.shape[0]), stride)
            list(readers.map(functools.partial(fill, shard, spans), starts))
        for part, placed in zip(parts, shards, strict=True):
            placed += jax.block_until_ready([jax.device_put(shard[part], device) for device in devices])
    shape = (1, *target.shape[1:]) if is_unstacked else target.shape
    arrays = [jax.make_array_from_single_device_arrays(shape, target.sharding, placed) for placed in shards]
    return Unstacked(tuple(arrays)) if is_unstacked else arrays[0]


@dataclasses.dataclass
class Adapted:
    """Reads the arrays of a model under an adapter: new low-rank weights, token rows, and quantised projections."""

    base: Reader
    architecture: Architecture
    adapter: Adapter
    seed: int
    earlier: tuple[Adapter, Reader] | None = None  # an adapter to continue

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        whole, _, part = name.rpartition("_")
        if part == "rows":
            return np.concatenate([self._row(whole, token) for token in self.adapter.token_ids[index[0]]])
        if self.earlier and name in self.earlier[0].weights(self.architecture):
            return self.earlier[1](name, index)
        if part in ("codes", "scales"):
            assert self.adapter.quantize
            encode = functools.partial(stored_codes, kind=self.adapter.quantize) if part == "codes" else stored_scales
            end = index[2].stop  # a layer of experts has too many rows to quantise at once
            spans = (slice(row, min(row + ROWS_AT_ONCE, end)) for row in range(index[2].start, end, ROWS_AT_ONCE))
            return np.hstack([encode(self.base(whole, (index[0], span, slice(None)))[0]) for span in spans])[
                None, index[1]
            ]
        if whole.endswith("_lora"):
            # As in PEFT: A is uniform and B is zero, so that training starts from the base model.
            spec = self.adapter.weights(self.architecture)[name]
            shape, layer = spec.shape[1:], spec.layers[index[0].start]
            bound = shape[1] ** -0.5 if part == "a" else 0
            return generator(self.seed, name, layer).uniform(-bound, bound, shape)[None, index[1], index[2]]
        values = self.base(name, index)
        if self.earlier and f"{name}_rows" in self.earlier[0].weights(self.architecture):
            values = values.astype(np.float32)
            for token in set(self.earlier[0].token_ids).intersection(range(index[0].start, index[0].stop)):
                values[token - index[0].start] = self._row(name, token)
        return values

    def _row(self, table: str, token: int) -> np.ndarray:
        if self.earlier and token in self.earlier[0].token_ids:
            table, token, read = f"{table}_rows", self.earlier[0].token_ids.index(token), self.earlier[1]
        else:
            read = self.base
        return read(table, (slice(token, token + 1), slice(0, self.architecture.hidden_size))).astype(np.float32)


def with_score(read: Reader, stored: Architecture, labels: tuple[str, ...]) -> Reader:
    """Reads a stored model as a classifier of these labels. A label that its own head lacks starts from zeros."""

    def read_weight(name: str, index: tuple[slice, ...]) -> np.ndarray:
        if name != "score":
            return read(name, index)
        score_CD = np.zeros((len(labels), stored.hidden_size), np.float32)
        if stored.labels:
            own = dict(zip(stored.labels, read(name, (slice(None), slice(None))), strict=True))
            for row, label in enumerate(labels):
                score_CD[row] = own.get(label, 0)
        return score_CD[index]

    return read_weight
