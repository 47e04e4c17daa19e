"""An accelerator's last resort for reading the cache, in plain XLA. It reads whole slots, however little is in use.

`model.decoding` names the shapes.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from model.decoding.softmax import Reading, Softmax, positions_in_ring
from model.ops.matmul import matmul


def _attend(how: Reading, q_RKME: Array, k_RKCE: Array, v_RKCE: Array, last_R: Array) -> tuple[Array, Array]:
    last, ring = last_R[:, None, None, None], k_RKCE.shape[2]
    rows_M1, keys = jnp.arange(q_RKME.shape[2])[:, None], positions_in_ring(last, jnp.arange(ring), ring)
    scores = how.scores(matmul("rkme,rkce->rkmc", q_RKME, k_RKCE), last, rows_M1, keys)
    empty = Softmax.empty(q_RKME.shape)
    softmax = empty.with_block(scores, lambda probs: matmul("rkmc,rkce->rkme", probs.astype(v_RKCE.dtype), v_RKCE))
    return softmax.result()


def attend(
    how: Reading, q_RKME: Array, k_BKCE: Array, v_BKCE: Array, slots_R: Array | None, last_R: Array
) -> tuple[Array, Array]:
    if slots_R is None:
        return _attend(how, q_RKME, k_BKCE[: len(last_R)], v_BKCE[: len(last_R)], last_R)

    def one_run(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        """Attend for one run. All at once, the runs would each hold a copy of their slot."""
        q_KME, slot, last = given
        of_slot = functools.partial(lax.dynamic_index_in_dim, index=slot)
        out, log_total = _attend(how, q_KME[None], of_slot(k_BKCE), of_slot(v_BKCE), last[None])
        return out[0], log_total[0]

    return lax.map(one_run, (q_RKME, slots_R, last_R))
