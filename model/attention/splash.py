"""The TPU kernel: Pallas' splash attention, which other platforms can only interpret."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from model import platforms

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
    """Splash looks at every block of a mask as it is traced. Blocks repeat, and long rows have too many to compute."""

    def __init__(self, length: int, window: int | None) -> None:
        super().__init__((length, length), (window - 1 if window else None, 0), 0)
        self._window, self._blocks = window, dict[tuple[int, int, int], np.ndarray]()

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        queries, keys = (range(self.shape[0])[each] for each in index)
        lag = min(max(queries.start - keys.start, -len(queries)), (self._window or 0) + len(keys))
        if (block := (lag, len(queries), len(keys))) not in self._blocks:
            self._blocks[block] = super().__getitem__(index)
        return self._blocks[block]


def attend(
    q_BLHE: Array,
    k_BLKE: Array,
    v_BLKE: Array,
    segments_BL: Array,
    window: int | None,
    sinks_H: Array | None,
    softcap: float | None,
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
    out_BHLE = jax.vmap(functools.partial(kernel, sinks=sinks_H))(q, k, v, splash.SegmentIds(segments, segments))
    return out_BHLE.swapaxes(1, 2)[:, :given_length]
