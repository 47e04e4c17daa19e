"""Reading the cache in plain XLA. `model.decoding` names the shapes."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from model.decoding.softmax import Reading, Softmax
from model.ops.matmul import matmul

BLOCK = 64  # positions that `looped` reads at once


def _with_places(
    how: Reading, ring: int, softmax: Softmax, q_RKME: Array, k_RKSE: Array, v_RKSE: Array, last_R: Array, start: Array
) -> Softmax:
    """Adds S places of the ring, from `start`. Each holds the latest position that was written to it."""
    last = last_R[:, None, None, None]
    keys = last - (last - start - jnp.arange(k_RKSE.shape[2])) % ring
    scores = how.scores(matmul("rkme,rkse->rkms", q_RKME, k_RKSE), last, jnp.arange(q_RKME.shape[2])[:, None], keys)
    return softmax.with_block(scores, lambda odds: matmul("rkms,rkse->rkme", odds.astype(v_RKSE.dtype), v_RKSE))


def looped(
    how: Reading, q_RKME: Array, k_BKCE: Array, v_BKCE: Array, slots_R: Array | None, last_R: Array
) -> tuple[Array, Array]:
    """The CPU's kernel. It stops after the last block in use, and a block is copied no further than the CPU's cache."""
    ring = k_BKCE.shape[2]

    def block_of(cache_BKCE: Array, start: Array) -> Array:
        def of_slots(first: Array | int, count: int) -> Array:
            return lax.dynamic_slice(cache_BKCE, (first, 0, start, 0), (count, q_RKME.shape[1], BLOCK, q_RKME.shape[3]))

        return of_slots(0, len(last_R)) if slots_R is None else jax.vmap(lambda slot: of_slots(slot, 1)[0])(slots_R)

    def one_block(index: Array, softmax: Softmax) -> Softmax:
        start = index * BLOCK
        return _with_places(how, ring, softmax, q_RKME, block_of(k_BKCE, start), block_of(v_BKCE, start), last_R, start)

    blocks = jnp.minimum(last_R.max(), ring - 1) // BLOCK + 1
    return lax.fori_loop(0, blocks, one_block, Softmax.empty(q_RKME.shape)).result()


def dense(
    how: Reading, q_RKME: Array, k_BKCE: Array, v_BKCE: Array, slots_R: Array | None, last_R: Array
) -> tuple[Array, Array]:
    """An accelerator's last resort. It reads whole slots, however little of them is in use."""

    def whole(q: Array, k: Array, v: Array, last: Array) -> tuple[Array, Array]:
        return _with_places(how, k.shape[2], Softmax.empty(q.shape), q, k, v, last, jnp.int32(0)).result()

    if slots_R is None:
        return whole(q_RKME, k_BKCE[: len(last_R)], v_BKCE[: len(last_R)], last_R)

    def one_run(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        """All at once, the runs would each hold a copy of their slot."""
        q_KME, slot, last = given
        of_slot = functools.partial(lax.dynamic_index_in_dim, index=slot)
        out, log_total = whole(q_KME[None], of_slot(k_BKCE), of_slot(v_BKCE), last[None])
        return out[0], log_total[0]

    return lax.map(one_run, (q_RKME, slots_R, last_R))
