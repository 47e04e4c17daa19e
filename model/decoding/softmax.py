"""What the kernels that read the cache share: which keys a query sees, and a softmax that grows a block at a time.

A run's queries are the M = T x G rows of one matrix for each key/value head: row m belongs to token m // G. The
run's tokens have consecutive positions, which end at `last`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from model.attention.visibility import HIDDEN_SCORE
from model.ops.softcap import softcapped


class Reading(NamedTuple):
    tokens: int  # T
    group: int  # G
    scale: float
    window: int | None
    softcap: float | None

    def blocks(self, last: Array, size: int) -> tuple[Any, Array]:
        """The first block of positions that the run sees, and the one after its last. Padding has no blocks."""
        first = jnp.maximum(last - self.tokens + 2 - self.window, 0) if self.window else jnp.int32(0)
        return lax.div(first, size), lax.div(last + size, size)

    def scores(self, products: Array, last: Array, rows: Array, keys: Array) -> Array:
        """The scaled and masked scores.

        `rows` number the queries, and `keys` are positions. A TPU has no quick division, so this multiplies.
        """
        first_row = (keys - (last - self.tokens + 1)) * self.group  # that sees the key
        is_visible = (keys >= 0) & (rows >= first_row)
        if self.window:
            is_visible &= rows < first_row + self.window * self.group
        return jnp.where(is_visible, softcapped(products * self.scale, self.softcap), HIDDEN_SCORE)


def positions_in_ring(last: Array, places: Array, ring: int) -> Array:
    """The position at each place of a ring.

    Each place holds the latest position that was written to it. If there was none, the result is negative.
    """
    return last - (last - places) % ring


class Softmax(NamedTuple):
    """A running softmax over the keys so far. `total` and `out` are relative to `row_max`, the largest score."""

    row_max_M1: Array
    total_M1: Array
    out_ME: Array

    @staticmethod
    def empty(shape: tuple[int, ...]) -> "Softmax":
        """The softmax over no keys.

        Its total is 1 so that a query which sees no key gets 0. The first real score makes that fade to nothing.
        """
        column = (*shape[:-1], 1)
        return Softmax(jnp.full(column, HIDDEN_SCORE, jnp.float32), jnp.ones(column), jnp.zeros(shape))

    def with_block(self, scores_MS: Array, times_values: Callable[[Array], Array]) -> "Softmax":
        row_max_M1 = jnp.maximum(self.row_max_M1, scores_MS.max(-1, keepdims=True))
        probs_MS, kept_M1 = jnp.exp(scores_MS - row_max_M1), jnp.exp(self.row_max_M1 - row_max_M1)
        total_M1 = self.total_M1 * kept_M1 + probs_MS.sum(-1, keepdims=True)
        return Softmax(row_max_M1, total_M1, self.out_ME * kept_M1 + times_values(probs_MS))

    def result(self) -> tuple[Array, Array]:
        """The output, and the log of each query's sum of exponentiated scores."""
        return self.out_ME / self.total_M1, self.row_max_M1 + jnp.log(self.total_M1)
