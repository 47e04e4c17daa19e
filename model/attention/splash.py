"""The TPU kernel: Pallas' splash attention, which other platforms can only interpret."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from model import platforms
from model.attention.visibility import first_keys

LANES = 128
SMALLEST_FAST_BLOCK = 512
LARGEST_BLOCK = 1024  # what fits the default vector memory of every generation since v4, with heads of 128
# The fused backward kernel is faster, but holds a query gradient for each key block.
MOST_FUSED_BLOCKS = 8


def block_size(length: int, head_dim: int = LANES) -> int:
    """The block that needs the least padding, and the largest of those. Padding costs less than small blocks do."""
    largest = LARGEST_BLOCK if head_dim <= LANES else SMALLEST_FAST_BLOCK
    sizes = range(min(SMALLEST_FAST_BLOCK, length + -length % LANES), largest + 1, LANES)
    return min(sizes, key=lambda size: (-length % size, -size))


class _Causal(splash.LocalMask):
    """A causal mask that computes each distinct block once.

    Splash looks at every block of a mask as it is traced. Blocks repeat, and long rows have too many to compute.
    """

    def __init__(self, length: int, window: int | None) -> None:
        super().__init__((length, length), (window - 1 if window else None, 0), 0)
        self._window, self._blocks = window, dict[tuple[int, int, int], np.ndarray]()

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        queries, keys = (range(self.shape[0])[each] for each in index)
        lag = min(max(queries.start - keys.start, -len(queries)), (self._window or 0) + len(keys))
        if (block := (lag, len(queries), len(keys))) not in self._blocks:
            self._blocks[block] = super().__getitem__(index)
        return self._blocks[block]


def _skipping(kernel: Any, first_block_N: Array) -> Any:
    """The kernel, without the blocks of keys that come before the first that a block of queries sees.

    Splash's tables say, for each step of a grid, whether to compute it and which block to fetch.
    """
    blocks_N = jnp.arange(len(first_block_N))

    def pruned(table: Any, holds_keys: bool) -> Any:
        if table is None or table.block_mask is None:
            return table
        fetched = table.data_next.astype(jnp.int32)
        queries, keys = (fetched, blocks_N) if holds_keys else (blocks_N[:, None], fetched)
        return table._replace(block_mask=jnp.where(keys >= first_block_N[queries], table.block_mask, 0))

    tables = pruned(kernel.fwd_mask_info, False), pruned(kernel.dq_mask_info, False), pruned(kernel.dkv_mask_info, True)
    return type(kernel)(*tables, **kernel.kwargs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_full_precision(function: Callable[..., Array], *inputs: Any) -> Array:
    """Call `function` at the highest matmul precision.

    Splash states no precision, so a TPU would round float32 operands to bfloat16 in both passes.
    """
    with jax.default_matmul_precision("highest"):
        return function(*inputs)


def _vjp_in_full_precision(_: Any, vjp: Callable[..., Any], d_out: Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return vjp(d_out)


def _forward_in_full_precision(function: Callable[..., Array], *inputs: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return jax.vjp(function, *inputs)


_in_full_precision.defvjp(_forward_in_full_precision, _vjp_in_full_precision)


def attend(
    q_BLHE: Array,
    k_BLKE: Array,
    v_BLKE: Array,
    segments_BL: Array,
    window: int | None,
    sinks_H: Array | None,
    softcap: float | None,
) -> Array:
    function, inputs = functools.partial(_attend, window, softcap), (q_BLHE, k_BLKE, v_BLKE, segments_BL, sinks_H)
    return _in_full_precision(function, *inputs) if q_BLHE.dtype == jnp.float32 else function(*inputs)


def _attend(
    window: int | None,
    softcap: float | None,
    q_BLHE: Array,
    k_BLKE: Array,
    v_BLKE: Array,
    segments_BL: Array,
    sinks_H: Array | None,
) -> Array:
    _, given_length, heads, head_dim = q_BLHE.shape
    block = block_size(given_length, head_dim)
    padding = -given_length % block
    length = given_length + padding
    fused = length <= MOST_FUSED_BLOCKS * block
    blocks = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=None if fused else block,
        block_kv_dq=None if fused else block,
        use_fused_bwd_kernel=fused,
    )
    q, k, v = (
        jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2)
        for x in ((q_BLHE.astype(jnp.float32) * head_dim**-0.5).astype(q_BLHE.dtype), k_BLKE, v_BLKE)
    )
    segments = jnp.pad(segments_BL, ((0, 0), (0, padding)))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([_Causal(length, window)] * heads),
        block_sizes=blocks,
        attn_logits_soft_cap=softcap,
        residual_checkpoint_name="context",
        interpret=platforms.target() != "tpu",
    )
    if length > block:  # the rows share the tables, so a block is skipped only if no row needs it
        kernel = _skipping(kernel, first_keys(segments, window)[:, ::block].min(0) // block)
    out_BHLE = jax.vmap(functools.partial(kernel, sinks=sinks_H))(q, k, v, splash.SegmentIds(segments, segments))
    return out_BHLE.swapaxes(1, 2)[:, :given_length]
