"""A model's starting weights, each created or loaded already sharded."""

import dataclasses
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from model.architecture import Architecture, WeightSpec
from model.sharding import abstract_weight

Reader = Callable[[str, tuple[slice, ...]], np.ndarray]
INITIAL_SCALE = 0.02
# A line this much shorter than the typical one has only ever met weight decay.
UNTRAINED_SHARE = 0.01
SAMPLED_LINES = 4096


def _seed(seed: int, name: str, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode()), *place])


def random_weight(name: str, spec: WeightSpec, mesh: Mesh, dtype: Any, seed: int) -> Array:
    """Normal matrices, unit norms and zero biases. The values do not depend on the mesh."""
    target = abstract_weight(spec, mesh, dtype)

    def create(key_data: Array) -> Array:
        if not spec.is_matrix:
            return jnp.full(target.shape, float(name.endswith("_norm")), dtype)
        values = INITIAL_SCALE * jax.random.normal(jax.random.wrap_key_data(key_data), target.shape)
        is_real = jnp.arange(target.shape[-2])[:, None] < spec.shape[-2]
        return jnp.where(is_real, values, 0).astype(dtype)

    return jax.jit(create, out_shardings=target.sharding)(_seed(seed, name).integers(2**32, size=2, dtype=np.uint32))


def load_weight(read: Reader, name: str, spec: WeightSpec, mesh: Mesh, dtype: Any) -> Array:
    """Each host reads only the slices that its devices hold, and has one of them in memory at a time."""
    target = abstract_weight(spec, mesh, dtype)
    holders: dict[tuple[range, ...], list[Any]] = {}
    for device, index in target.sharding.addressable_devices_indices_map(target.shape).items():
        spans = tuple(range(size)[part] for size, part in zip(target.shape, index, strict=True))
        holders.setdefault(spans, []).append(device)
    shards = []
    for (lines, *rest), devices in holders.items():
        shard = np.zeros([len(span) for span in (lines, *rest)], dtype)
        stop = min(lines.stop, spec.shape[0])  # what lies beyond pads the vocabulary
        step = 1 if spec.stacked else SAMPLED_LINES
        for start in range(lines.start, stop, step):
            end = min(start + step, stop)
            index = (slice(start, end), *(slice(span.start, span.stop) for span in rest))
            shard[start - lines.start : end - lines.start] = read(name, index)
        shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    return jax.make_array_from_single_device_arrays(target.shape, target.sharding, shards)


@dataclasses.dataclass
class FreshTokens:
    """Reads a stored model, giving a usable start to tokens that it lacks or never trained.

    They start near the mean of the trained lines, so a new token is as likely as an average one and its
    embedding is not so short that the first norm blows its gradient up.
    """

    stored_read: Reader
    stored: Architecture
    used_special_ids: Sequence[int]
    seed: int

    def __post_init__(self) -> None:
        self.untrained: dict[str, list[int]] = {}
        self._mean_and_spread: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        known = [token for token in self.used_special_ids if token < self.stored.vocab_size]
        for name in sorted({"embedding", "head"} & self.stored.weights.keys()):
            stride = max(SAMPLED_LINES, self.stored.vocab_size) // 16
            run = SAMPLED_LINES // 16
            sample = np.concatenate(
                [self._lines(name, start, run) for start in range(0, self.stored.vocab_size, stride)]
            )
            norms = np.linalg.norm(sample, axis=1)
            floor = UNTRAINED_SHARE * np.median(norms)
            self.untrained[name] = [token for token in known if np.linalg.norm(self._lines(name, token, 1)) < floor]
            self._mean_and_spread[name] = sample[norms >= floor].mean(0), sample[norms >= floor].std(0)

    def _lines(self, name: str, start: int, count: int) -> np.ndarray:
        stop = min(start + count, self.stored.vocab_size)
        return self.stored_read(name, (slice(start, stop), slice(0, self.stored.hidden_size))).astype(np.float32)

    @property
    def untrained_ids(self) -> list[int]:
        return sorted({token for tokens in self.untrained.values() for token in tokens})

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        if name not in self.untrained:
            return self.stored_read(name, index)
        start, stop = index[0].start, index[0].stop
        lines = np.zeros((stop - start, self.stored.hidden_size), np.float32)
        if start < self.stored.vocab_size:
            held = self._lines(name, start, stop - start)
            lines[: len(held)] = held
        mean, spread = self._mean_and_spread[name]
        for token in (*self.untrained[name], *range(max(start, self.stored.vocab_size), stop)):
            if start <= token < stop:
                lines[token - start] = mean + 0.1 * spread * _seed(self.seed, name, token).standard_normal(len(mean))
        return lines
