"""The GPU's kernel for reading the cache, in Pallas on Triton, which other platforms can only interpret.

Each program holds a tile of one run's queries for one key/value head, and streams that head's part of the slot past
it. Where so few runs would leave the chip idle, P programs share the slot. `model.decoding` names the other shapes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from model import platforms
from model.decoding.softmax import Reading, Softmax
from model.ops.matmul import tile_dot

SMALLEST_TILE, LARGEST_TILE = 16, 64
TILE_BYTES = 16 << 10  # two stages of keys and of values then fit the smallest cards' shared memory
BUSY_PROGRAMS = 128  # about one for each multiprocessor
SHORTEST_PART = 512  # positions. Reading fewer takes less time than the kernel that joins the parts.


def _kernel(how: Reading, tile: int, step: int, width: int, *refs: Any) -> None:
    slots, lasts, q, k, v, out, log_total = refs
    run, head, parts, (count, head_dim) = pl.program_id(0), pl.program_id(1), out.shape[0], q.shape[2:]
    part, first_row = lax.rem(pl.program_id(2), parts), lax.div(pl.program_id(2), parts) * tile
    slot, last, rows, features = slots[run], lasts[run], pl.ds(first_row, tile), pl.ds(0, width)
    # Triton's arrays have sizes that are powers of two. Masks make up the difference, since padding would copy.
    rows_M1, is_feature_1E = first_row + jnp.arange(tile)[:, None], jnp.arange(width)[None] < head_dim
    is_query_ME = (rows_M1 < count) & is_feature_1E
    q_ME = triton.load(q.at[run, head, rows, features], mask=is_query_ME, other=0)

    def one_block(index: Array, softmax: Softmax) -> Softmax:
        places = pl.ds(lax.rem(index, k.shape[2] // step) * step, step)
        mask = jnp.broadcast_to(is_feature_1E, (step, width))
        k_SE, v_SE = (triton.load(x.at[slot, head, places, features], mask=mask, other=0) for x in (k, v))
        scores_MS = how.scores(tile_dot(q_ME, k_SE.T), last, rows_M1, index * step + jnp.arange(step)[None])
        return softmax.with_block(scores_MS, lambda probs_MS: tile_dot(probs_MS.astype(v.dtype), v_SE))

    first, end = how.blocks(last, step)
    share = lax.div(end - first + parts - 1, parts)
    start = first + part * share
    softmax = lax.fori_loop(start, jnp.minimum(start + share, end), one_block, Softmax.empty((tile, width)))
    out_ME, log_total_M1 = softmax.result()
    triton.store(out.at[part, run, head, rows, features], out_ME.astype(out.dtype), mask=is_query_ME)
    triton.store(log_total.at[part, run, head, rows, :], log_total_M1, mask=rows_M1 < count)


def attend(
    how: Reading, q_RKME: Array, k_BKCE: Array, v_BKCE: Array, slots_R: Array | None, last_R: Array
) -> tuple[Array, Array]:
    runs, heads, count, head_dim = q_RKME.shape
    width = max(SMALLEST_TILE, pl.next_power_of_2(head_dim))
    step = min(LARGEST_TILE, max(SMALLEST_TILE, TILE_BYTES // (width * k_BKCE.dtype.itemsize)))
    tile = min(step, max(SMALLEST_TILE, pl.next_power_of_2(count)))
    tiles = pl.cdiv(count, tile)
    parts = max(1, min(BUSY_PROGRAMS // (runs * heads * tiles), k_BKCE.shape[2] // SHORTEST_PART))
    out_PRKME, log_total_PRKM1 = pl.pallas_call(
        functools.partial(_kernel, how, tile, step, width),
        [
            jax.ShapeDtypeStruct((parts, *q_RKME.shape), q_RKME.dtype if parts == 1 else jnp.float32),
            jax.ShapeDtypeStruct((parts, runs, heads, count, 1), jnp.float32),
        ],
        grid=(runs, heads, tiles * parts),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=platforms.target() != "gpu",
        name="decoding",
    )(jnp.arange(runs) if slots_R is None else slots_R, last_R, q_RKME, k_BKCE, v_BKCE)
    if parts == 1:
        return out_PRKME[0], log_total_PRKM1[0]
    log_total_RKM1 = jax.nn.logsumexp(log_total_PRKM1, axis=0)
    return (jnp.exp(log_total_PRKM1 - log_total_RKM1) * out_PRKME).sum(0), log_total_RKM1
