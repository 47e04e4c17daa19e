"""The CPU's kernel for reading the cache: a loop over blocks of S places, which ends after the last that is in use.

It keeps keys as (B, K, N blocks, E, S), since XLA's matmul library is slow to transpose them. Runs go in small teams,
so that a team's blocks stay in the processor's cache and no team goes on for another's longer sequence.
It computes in float32, which for such small matmuls is twice as fast as bfloat16.
`model.decoding` names the other shapes.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from model.decoding.softmax import Reading, Softmax, positions_in_ring
from model.ops.bits import as_float32
from model.ops.matmul import matmul

BLOCK, LARGEST_TEAM = 64, 8


def attend(
    how: Reading, q_RKME: Array, k_BKNES: Array, v_BKCE: Array, slots_R: Array | None, last_R: Array
) -> tuple[Array, Array]:
    (runs, heads, count, head_dim), ring = q_RKME.shape, v_BKCE.shape[2]
    team = max(size for size in range(1, LARGEST_TEAM + 1) if runs % size == 0)
    v_BKNSE, own_slots_R = v_BKCE.reshape(len(v_BKCE), heads, -1, BLOCK, head_dim), jnp.arange(runs)

    def one_team(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        q_RKME, slots, last = given[0].astype(jnp.float32), given[1], given[2][:, None, None, None]

        def block_of(cache: Array, index: Array) -> Array:
            def of_slots(first: Array, number: int) -> Array:
                start, sizes = (first, 0, index, 0, 0), (number, heads, 1, *cache.shape[3:])
                return lax.dynamic_slice(cache, start, sizes, allow_negative_indices=False)[:, :, 0]

            bits = of_slots(slots[0], team) if slots_R is None else jax.vmap(lambda slot: of_slots(slot, 1)[0])(slots)
            return as_float32(bits)

        def one_block(index: Array, softmax: Softmax) -> Softmax:
            k_RKES, v_RKSE = block_of(k_BKNES, index), block_of(v_BKNSE, index)
            keys = positions_in_ring(last, index * BLOCK + jnp.arange(BLOCK), ring)
            scores = how.scores(matmul("rkme,rkes->rkms", q_RKME, k_RKES), last, jnp.arange(count)[:, None], keys)
            return softmax.with_block(scores, lambda odds: matmul("rkms,rkse->rkme", odds, v_RKSE))

        blocks = jnp.minimum(last.max(), ring - 1) // BLOCK + 1
        return lax.fori_loop(0, blocks, one_block, Softmax.empty(q_RKME.shape)).result()

    of_runs = (q_RKME, own_slots_R if slots_R is None else slots_R, last_R)
    out, log_total = lax.map(one_team, tuple(x.reshape(-1, team, *x.shape[1:]) for x in of_runs))
    return out.reshape(q_RKME.shape), log_total.reshape(runs, heads, count, 1)
