"""The CPU's kernel for reading the cache: a loop over blocks of S places, which ends after the last that is in use.

Runs go in small groups, so that a group's blocks stay in the processor's cache and no group goes on for another's
longer sequence.
It computes in float32, which for such small matmuls is twice as fast as bfloat16.
`model.decoding` names the other shapes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from model.decoding.softmax import Reading, Softmax, positions_in_ring
from model.ops.bits import as_bits, as_float32
from model.ops.matmul import matmul

BLOCK, LARGEST_GROUP = 64, 8


class BlockedCache:
    """Keys are held as (B, K, N blocks, E, S), since XLA is slow to transpose them. Both arrays are held `as_bits`."""

    def empty(self, slots: int, kv_heads: int, positions: int, head_dim: int, dtype: Any) -> tuple[Array, Array]:
        blocks = (positions + BLOCK - 1) // BLOCK
        k_BKNES = jnp.zeros((slots, kv_heads, blocks, head_dim, BLOCK), dtype)
        v_BKCE = jnp.zeros((slots, kv_heads, blocks * BLOCK, head_dim), dtype)
        return as_bits(k_BKNES), as_bits(v_BKCE)

    def write(
        self, k_BKNES: Array, v_BKCE: Array, index: tuple[Array, ...], k_RTKE: Array, v_RTKE: Array
    ) -> tuple[Array, Array]:
        """`index` has each new vector's slot, head and place."""
        v_BKCE = v_BKCE.at[index].set(as_bits(v_RTKE), mode="drop")
        slots, kv_heads, places = (x[..., None] for x in index)
        of_keys = (slots, kv_heads, places // BLOCK, jnp.arange(k_RTKE.shape[3]), places % BLOCK)
        return k_BKNES.at[of_keys].set(as_bits(k_RTKE), mode="drop"), v_BKCE

    def read(self, k_KNES: Array, v_KCE: Array, dtype: Any) -> tuple[Array, Array]:
        """One slot's keys and values, both as (K, C, E)."""
        return as_float32(k_KNES.mT.reshape(v_KCE.shape)).astype(dtype), as_float32(v_KCE).astype(dtype)


def attend(
    how: Reading, q_RKME: Array, k_BKNES: Array, v_BKCE: Array, slots_R: Array | None, last_R: Array
) -> tuple[Array, Array]:
    (runs, heads, count, head_dim), ring = q_RKME.shape, v_BKCE.shape[2]
    group = max(size for size in range(1, LARGEST_GROUP + 1) if runs % size == 0)
    v_BKNSE, own_slots_R = v_BKCE.reshape(len(v_BKCE), heads, -1, BLOCK, head_dim), jnp.arange(runs)

    def one_group(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        q_RKME, slots, last = given[0].astype(jnp.float32), given[1], given[2][:, None, None, None]

        def block_of(cache: Array, index: Array) -> Array:
            def of_slots(first: Array, number: int) -> Array:
                start, sizes = (first, 0, index, 0, 0), (number, heads, 1, *cache.shape[3:])
                return lax.dynamic_slice(cache, start, sizes, allow_negative_indices=False)[:, :, 0]

            bits = of_slots(slots[0], group) if slots_R is None else jax.vmap(lambda slot: of_slots(slot, 1)[0])(slots)
            return as_float32(bits)

        def one_block(index: Array, softmax: Softmax) -> Softmax:
            k_RKES, v_RKSE = block_of(k_BKNES, index), block_of(v_BKNSE, index)
            keys = positions_in_ring(last, index * BLOCK + jnp.arange(BLOCK), ring)
            scores = how.scores(matmul("rkme,rkes->rkms", q_RKME, k_RKES), last, jnp.arange(count)[:, None], keys)
            return softmax.with_block(scores, lambda probs: matmul("rkms,rkse->rkme", probs, v_RKSE))

        blocks = jnp.minimum(last.max(), ring - 1) // BLOCK + 1
        return lax.fori_loop(0, blocks, one_block, Softmax.empty(q_RKME.shape)).result()

    of_runs = (q_RKME, own_slots_R if slots_R is None else slots_R, last_R)
    out, log_total = lax.map(one_group, tuple(x.reshape(-1, group, *x.shape[1:]) for x in of_runs))
    return out.reshape(q_RKME.shape), log_total.reshape(runs, heads, count, 1)
