"""Context parallelism: each device holds a sequence shard of a row, and trades it for some heads of the whole row.

Only attention and the delta net need other tokens, and their heads are independent. So every kernel runs unchanged,
with its windows and sinks, and all devices do the same causal work however the row is packed. This is the method of
DeepSpeed's Ulysses, extended to any number of heads.

Shapes: B rows, L length, T this device's sequence shard of it, H query heads, K key/value heads, E head size.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from model.sharding import RULES, own_part

AXES = RULES["context_parallel"]


def to_heads(x_BTH: Array) -> Array:
    """Exchange a sequence shard of all heads for the whole length of this device's heads."""
    return x_BTH if lax.axis_size(AXES) == 1 else lax.all_to_all(x_BTH, AXES, split_axis=2, concat_axis=1, tiled=True)


def to_sequence_shard(x_BLH: Array) -> Array:
    return x_BLH if lax.axis_size(AXES) == 1 else lax.all_to_all(x_BLH, AXES, split_axis=1, concat_axis=2, tiled=True)


def _padded(x: Array, axis: int, size: int) -> Array:
    return jnp.pad(x, [(0, (size - x.shape[axis]) * (each == axis)) for each in range(x.ndim)])


class HeadSplit(NamedTuple):
    """How heads are divided among devices.

    Heads are dealt out in groups: a key/value head, and `group_size` of the query heads that read it.

    Where there are too few key/value heads to go round, each is copied into several groups. Heads of zeros fill gaps.
    """

    heads: int
    kv_heads: int
    devices: int
    group_size: int

    @property
    def copies(self) -> int:
        return math.ceil(self.heads // self.kv_heads / self.group_size)

    @property
    def own_kv_heads(self) -> int:
        return math.ceil(self.kv_heads * self.copies / self.devices)

    @property
    def own_heads(self) -> int:
        return self.own_kv_heads * self.group_size

    def _in_groups(self, x_BTHE: Array) -> Array:
        rows, tokens, _, size = x_BTHE.shape
        by_key = _padded(x_BTHE.reshape(rows, tokens, self.kv_heads, -1, size), 3, self.copies * self.group_size)
        return _padded(by_key.reshape(rows, tokens, -1, size), 2, self.devices * self.own_heads)

    def queries(self, q_BTHE: Array) -> Array:
        return to_heads(self._in_groups(q_BTHE))

    def keys(self, k_BTKE: Array) -> Array:
        """This device's keys, or values, over the whole length."""
        return to_heads(_padded(jnp.repeat(k_BTKE, self.copies, axis=2), 2, self.devices * self.own_kv_heads))

    def sinks(self, sinks_H: Array) -> Array:
        return own_part(self._in_groups(sinks_H.reshape(1, 1, -1, 1)).ravel(), AXES)

    def outputs(self, out_BLHE: Array) -> Array:
        """The inverse of `queries`."""
        in_groups = to_sequence_shard(out_BLHE)[:, :, : self.kv_heads * self.copies * self.group_size]
        rows, tokens, _, size = in_groups.shape
        by_key = in_groups.reshape(rows, tokens, self.kv_heads, -1, size)
        return by_key[:, :, :, : self.heads // self.kv_heads].reshape(rows, tokens, self.heads, size)


def split_heads(heads: int, kv_heads: int, devices: int) -> HeadSplit:
    """The split that gives a device the least work, and then the fewest keys."""
    splits = (HeadSplit(heads, kv_heads, devices, size) for size in range(1, heads // kv_heads + 1))
    return min(splits, key=lambda split: (split.own_heads, split.own_kv_heads))
