"""The GPU kernel: flash attention in Pallas on Triton, which other platforms can only interpret.

It visits only the tiles in which some query sees some key, so work follows the examples' lengths, and it masks only
those in which some query misses some key. It needs no workspace, and the backward pass uses no atomic adds, so it is
repeatable. cuDNN's own layout for packed rows multiplies its workspace by the most examples that a row may hold.

Each program holds one tile of T tokens and streams tiles of S tokens past it. G is the query heads of a key head.
Scores are in base 2, whose exponential is one instruction.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from model import platforms
from model.attention.sinks import sink_gradients, with_sinks
from model.attention.visibility import HIDDEN_SCORE, first_keys
from model.ops.matmul import tile_dot
from model.ops.softcap import slope, softcapped

LOG2_E = math.log2(math.e)
# For bfloat16. With two stages, such tiles fit the 99 KiB of shared memory that the smallest supported cards have.
HELD_TILE_VALUES, LARGEST_TILE, SMALLEST_TILE = 128 * 128, 128, 16
LONG_ROW = 4096  # tokens, from which larger tiles gain more than they waste on the diagonal


class BlockSizes(NamedTuple):
    held: int  # T
    step: int  # S
    warps: int
    stages: int


# For bfloat16 on Hopper, by head size: the tilings that tokamax's autotuning measured to be the fastest on an H100.
SHORT_FORWARD = {64: BlockSizes(64, 64, 4, 3), 128: BlockSizes(64, 64, 4, 3), 256: BlockSizes(64, 32, 4, 2)}
LONG_FORWARD = {64: BlockSizes(128, 64, 4, 3), 128: BlockSizes(128, 128, 8, 3), 256: BlockSizes(128, 64, 8, 2)}
BACKWARD = {64: BlockSizes(64, 64, 4, 2), 128: BlockSizes(64, 64, 4, 2), 256: BlockSizes(64, 32, 4, 2)}


class ScoreMod(NamedTuple):
    scale: float
    cap: float | None  # in base 2, as the scores are


def attend(
    q_BLHE: Array,
    k_BLKE: Array,
    v_BLKE: Array,
    segments_BL: Array,
    window: int | None,
    sinks_H: Array | None,
    softcap: float | None,
) -> Array:
    _, length, _, head_dim = q_BLHE.shape
    width = max(SMALLEST_TILE, pl.next_power_of_2(head_dim))  # Triton's arrays have sizes that are powers of two
    padding = (0, -length % LARGEST_TILE)
    q, k, v = (jnp.pad(x, ((0, 0), padding, (0, 0), (0, width - head_dim))) for x in (q_BLHE, k_BLKE, v_BLKE))
    first_key_BL = first_keys(jnp.pad(segments_BL, ((0, 0), padding)), window)
    scoring = ScoreMod(head_dim**-0.5, softcap and softcap * LOG2_E)
    return _attend(scoring, q, k, v, first_key_BL, sinks_H)[:, :length, :, :head_dim]


def tiling(q_BLHE: Array, backward: bool) -> BlockSizes:
    _, length, _, width = q_BLHE.shape
    if platforms.has_large_tiles() and q_BLHE.dtype != jnp.float32 and width in BACKWARD:
        return (BACKWARD if backward else LONG_FORWARD if length >= LONG_ROW else SHORT_FORWARD)[width]
    held = min(LARGEST_TILE, HELD_TILE_VALUES // width)
    # Float32 takes twice the bytes, and without tensor cores the scores go through shared memory too.
    held = max(SMALLEST_TILE, held // 4 if q_BLHE.dtype == jnp.float32 else held)
    step = max(SMALLEST_TILE, held // (4 if backward else 2))  # the backward kernels hold two tiles, so stream less
    # Hopper has miscompiled 8 warps on 64 rows: openxla/xla, issues 17356 and 19780.
    return BlockSizes(held, step, warps=8 if width > 64 and held != 64 else 4, stages=2)


def _tile(index: Array, size: int) -> tuple[Any, Array]:
    """A tile's slice of its row, and its tokens' positions."""
    return pl.ds(index * size, size), index * size + jnp.arange(size)


def _scores(scoring: ScoreMod, products: Array) -> Array:
    return softcapped(products * (scoring.scale * LOG2_E), scoring.cap)


def _masked(scores: Array, queries: Array, first_keys: Array, keys: Array) -> Array:
    return jnp.where((keys >= first_keys) & (keys <= queries), scores, HIDDEN_SCORE)


def _over_tiles(start: Array, whole: tuple[Array, Array], end: Array, one_tile: Callable[..., Any], total: Any) -> Any:
    """Fold `one_tile(needs a mask, index, total)`. In the range `whole`, every query sees every key."""
    whole_start = jnp.clip(whole[0], start, end)
    whole_end = jnp.clip(whole[1], whole_start, end)
    for first, stop, needs_mask in [
        (start, whole_start, True),
        (whole_start, whole_end, False),
        (whole_end, end, True),
    ]:
        total = lax.fori_loop(first, stop, functools.partial(one_tile, needs_mask), total)
    return total


def _over_keys(
    scoring: ScoreMod, step: int, q_TE: Array, k: Any, first_key: Any, add: Callable[..., Any], start: Any
) -> Any:
    """Fold `add(slice of keys, their vectors, scores, total)` over the tiles that this program's queries see."""
    tile, held = pl.program_id(0), len(q_TE)
    first_keys_T1, queries_T1 = first_key[...][:, None], _tile(tile, held)[1][:, None]

    def one_tile(needs_mask: bool, index: Array, total: Any) -> Any:
        span, keys_S = _tile(index, step)
        k_SE = k[span, :]
        scores_TS = _scores(scoring, tile_dot(q_TE, k_SE.T))
        scores_TS = _masked(scores_TS, queries_T1, first_keys_T1, keys_S[None]) if needs_mask else scores_TS
        return add(span, k_SE, scores_TS, total)

    whole = lax.div(first_key[held - 1] + step - 1, step), tile * (held // step)
    return _over_tiles(lax.div(first_key[0], step), whole, (tile + 1) * (held // step), one_tile, start)


def _output_kernel(
    scoring: ScoreMod, step: int, q: Any, k: Any, v: Any, first_key: Any, out: Any, log_total: Any
) -> None:
    def add(span: Any, _: Array, scores_TS: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
        peak_T, total_T, out_TE = running
        new_peak_T = jnp.maximum(peak_T, scores_TS.max(1))
        shares_TS, fade_T = jnp.exp2(scores_TS - new_peak_T[:, None]), jnp.exp2(peak_T - new_peak_T)
        out_TE = out_TE * fade_T[:, None] + tile_dot(shares_TS.astype(v.dtype), v[span, :])
        return new_peak_T, total_T * fade_T + shares_TS.sum(1), out_TE

    start = (jnp.full(q.shape[0], HIDDEN_SCORE, jnp.float32), jnp.zeros(q.shape[0]), jnp.zeros(q.shape))
    peak_T, total_T, out_TE = _over_keys(scoring, step, q[...], k, first_key, add, start)
    out[...] = (out_TE / total_T[:, None]).astype(out.dtype)
    log_total[...] = peak_T + jnp.log2(total_T)


def _query_gradient_kernel(scoring: ScoreMod, step: int, *refs: Any) -> None:
    """Write the queries' gradients, and each query's mean gradient of a share, which the next kernel reads."""
    q, k, v, first_key, out, log_total, d_out, d_q, mean_d_share = refs
    d_out_TE, log_total_T = d_out[...], log_total[...]
    mean_d_share_T = (out[...].astype(jnp.float32) * d_out_TE.astype(jnp.float32)).sum(1)

    def add(span: Any, k_SE: Array, scores_TS: Array, d_q_TE: Array) -> Array:
        d_shares_TS = tile_dot(d_out_TE, v[span, :].T)
        d_scores_TS = jnp.exp2(scores_TS - log_total_T[:, None]) * (d_shares_TS - mean_d_share_T[:, None])
        return d_q_TE + tile_dot((d_scores_TS * slope(scores_TS, scoring.cap)).astype(k.dtype), k_SE)

    d_q[...] = (_over_keys(scoring, step, q[...], k, first_key, add, jnp.zeros(q.shape)) * scoring.scale).astype(
        d_q.dtype
    )
    mean_d_share[...] = mean_d_share_T


def _key_gradient_kernel(scoring: ScoreMod, step: int, *refs: Any) -> None:
    q, k, v, first_key, whole_end, query_end, log_total, mean_d_share, d_out, d_k, d_v = refs
    tile, held, k_TE, v_TE = pl.program_id(0), k.shape[0], k[...], v[...]
    keys_T1 = _tile(tile, held)[1][:, None]

    def one_tile(head: Array, needs_mask: bool, index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        span, queries_S = _tile(index, step)
        q_SE, d_out_SE = q[span, head, :], d_out[span, head, :]
        scores_TS = _scores(scoring, tile_dot(k_TE, q_SE.T))
        scores_TS = _masked(scores_TS, queries_S[None], first_key[span][None], keys_T1) if needs_mask else scores_TS
        shares_TS = jnp.exp2(scores_TS - log_total[head, span][None])
        d_scores_TS = (
            shares_TS * (tile_dot(v_TE, d_out_SE.T) - mean_d_share[head, span][None]) * slope(scores_TS, scoring.cap)
        )
        return sums[0] + tile_dot(d_scores_TS.astype(q.dtype), q_SE), sums[1] + tile_dot(
            shares_TS.astype(q.dtype), d_out_SE
        )

    def one_head(head: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        whole = (tile + 1) * (held // step), whole_end[tile]
        return _over_tiles(tile * (held // step), whole, query_end[tile], functools.partial(one_tile, head), sums)

    d_k_TE, d_v_TE = lax.fori_loop(0, q.shape[1], one_head, (jnp.zeros(k.shape), jnp.zeros(v.shape)))
    d_k[...], d_v[...] = (d_k_TE * scoring.scale).astype(d_k.dtype), d_v_TE.astype(d_v.dtype)


def _call(
    kernel: Callable[..., None], tiles: BlockSizes, held_BLHE: Array, inputs: list[Any], outputs: list[Any]
) -> list[Array]:
    """One program for each tile, row and head of `held`. Inputs and outputs are (array, the part that it sees)."""
    rows, length, heads, _ = held_BLHE.shape
    return pl.pallas_call(
        kernel,
        grid=(length // tiles.held, heads, rows),
        in_specs=[part for _, part in inputs],
        out_specs=[part for _, part in outputs],
        out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in outputs],
        compiler_params=triton.CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages),
        interpret=platforms.target() != "gpu",
    )(*(array for array, _ in inputs))


def _query_parts(held: int, q: Array, k: Array, v: Array, first_key: Array) -> tuple[list[Any], Any, Any]:
    """For a program that holds queries: its first inputs, its tile of vectors, and its tile of (B, H, L) numbers."""
    _, length, heads, width = q.shape
    vectors = pl.BlockSpec((None, held, None, width), lambda tile, head, row: (row, tile, head, 0))
    group = heads // k.shape[2]
    keys = pl.BlockSpec((None, length, None, width), lambda _, head, row: (row, 0, lax.div(head, group), 0))
    firsts = pl.BlockSpec((None, held), lambda tile, _, row: (row, tile))
    numbers = pl.BlockSpec((None, None, held), lambda tile, head, row: (row, head, tile))
    return [(q, vectors), (k, keys), (v, keys), (first_key, firsts)], vectors, numbers


def _forward(
    scoring: ScoreMod, q: Array, k: Array, v: Array, first_key_BL: Array, sinks_H: Array | None
) -> tuple[Array, tuple[Any, ...]]:
    (rows, length, heads, _), tiles = q.shape, tiling(q, backward=False)
    inputs, vectors, numbers = _query_parts(tiles.held, q, k, v, first_key_BL)
    kernel = functools.partial(_output_kernel, scoring, tiles.step)
    outputs = [(q, vectors), (jax.ShapeDtypeStruct((rows, heads, length), jnp.float32), numbers)]
    out, log_total_BHL = _call(kernel, tiles, q, inputs, outputs)
    if sinks_H is not None:
        kept_BHL, whole_BHL = with_sinks(log_total_BHL / LOG2_E, sinks_H[:, None])
        out, log_total_BHL = (out * kept_BHL.mT[..., None]).astype(out.dtype), whole_BHL * LOG2_E
    out, log_total_BHL = (checkpoint_name(x, "context") for x in (out, log_total_BHL))
    return out, (q, k, v, first_key_BL, sinks_H, out, log_total_BHL)


def _backward(scoring: ScoreMod, saved: tuple[Any, ...], d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, first_key_BL, sinks_H, out, log_total_BHL = saved
    (_, length, heads, width), tiles = q.shape, tiling(q, backward=True)
    held, step, group = tiles.held, tiles.step, heads // k.shape[2]
    inputs, vectors, numbers = _query_parts(held, q, k, v, first_key_BL)
    inputs += [(out, vectors), (log_total_BHL, numbers), (d_out, vectors)]
    kernel = functools.partial(_query_gradient_kernel, scoring, step)
    d_q, mean_d_share_BHL = _call(kernel, tiles, q, inputs, [(q, vectors), (log_total_BHL, numbers)])

    # For each tile of keys, how many of the row's tiles of queries all look as far back as its start, and how many
    # have a query that looks before its end.
    starts_N1 = jnp.arange(0, length, held)[:, None]
    whole_end_BN = (first_key_BL[:, None, step - 1 :: step] <= starts_N1).sum(-1)
    query_end_BN = (first_key_BL[:, None, ::step] < starts_N1 + held).sum(-1)
    queries = pl.BlockSpec((None, length, group, width), lambda _, head, row: (row, 0, head, 0))
    group_numbers = pl.BlockSpec((None, group, length), lambda _, head, row: (row, head, 0))
    inputs = [(q, queries), (k, vectors), (v, vectors)]
    of_rows = (first_key_BL, whole_end_BN, query_end_BN)
    inputs += [(x, pl.BlockSpec((None, x.shape[1]), lambda _, __, row: (row, 0))) for x in of_rows]
    inputs += [(log_total_BHL, group_numbers), (mean_d_share_BHL, group_numbers), (d_out, queries)]
    kernel = functools.partial(_key_gradient_kernel, scoring, step)
    d_k, d_v = _call(kernel, tiles, k, inputs, [(k, vectors), (v, vectors)])
    if sinks_H is None:
        return d_q, d_k, d_v, None, None
    return d_q, d_k, d_v, None, sink_gradients(log_total_BHL / LOG2_E, sinks_H[:, None], mean_d_share_BHL).sum((0, 2))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scoring: ScoreMod, *inputs: Any) -> Array:
    return _forward(scoring, *inputs)[0]


_attend.defvjp(_forward, _backward)
