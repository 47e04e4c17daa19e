"""Causal attention within each example of a packed row: one function, and a kernel for each platform.

Shapes: B rows, L length, H query heads, K key/value heads, E head size. Segment 0 is padding, where the
output is finite and otherwise unspecified.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from model import platforms
from model.attention import blockwise, dense, flash, splash
from model.kernel_checks import disagreement

KERNELS = {
    "reference": dense.reference,
    "blockwise": blockwise.attend,
    "splash": splash.attend,
    "flash": flash.attend,
    "cudnn": dense.cudnn,
    "cudnn_unpacked": dense.cudnn_unpacked,
}
# Rows of these lengths span three of the largest blocks that the platform's kernels use, and end inside one.
CHECKED_LENGTH = {"cpu": 300, "gpu": 1200, "tpu": 3000}
LONGEST_TILING = {"gpu": flash.LONG_ROW, "tpu": (splash.MOST_FUSED_BLOCKS + 1) * splash.LARGEST_BLOCK}


def checked_length(kernel: str, length: int) -> int:
    """The length of row at which to check a kernel.

    An accelerator's kernels have tiles that depend on the rows' length. Rows of the result's get the same ones.
    """
    target = platforms.target()
    return CHECKED_LENGTH[target] if target == "cpu" or kernel == "blockwise" else min(length, LONGEST_TILING[target])


@jax.named_scope("attention")
def attend(
    kernel: str,
    window: int | None,
    segments_BL: Array,
    q_BLHE: Array,
    k_BLKE: Array,
    v_BLKE: Array,
    sinks_H: Array | None = None,
    softcap: float | None = None,
) -> Array:
    return KERNELS[kernel](q_BLHE, k_BLKE, v_BLKE, segments_BL, window, sinks_H, softcap)


def kernel_problem(
    kernel: str,
    heads: int,
    kv_heads: int,
    head_dim: int,
    windowed: bool,
    dtype: Any,
    softcap: float | None = None,
    has_sinks: bool = False,
    length: int | None = None,
) -> str | None:
    """Compare a kernel's output and gradients with the reference's on this host's first device.

    Returns what is wrong, or None. The rows are packed and padded, and cross the kernels' block edges.
    """
    random, length = np.random.default_rng(0), length or CHECKED_LENGTH[platforms.target()]
    index = np.arange(length)
    first_row = np.select([index < 5, index < 0.7 * length, index < 0.9 * length], [1, 2, 3])
    segments_BL = np.stack([first_row, 1 + (index > 128)])
    if kernel == "cudnn_unpacked":
        segments_BL = np.minimum(segments_BL, 1)
    # Further groups of heads would only make the reference larger.
    heads, kv_heads = heads // kv_heads * min(kv_heads, 2), min(kv_heads, 2)
    real = (segments_BL > 0)[..., None, None]
    q, k, v, d_out = (
        random.standard_normal((*segments_BL.shape, count, head_dim)).astype(dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )

    @functools.partial(jax.jit, static_argnums=0)
    def results(name: str, segments: Array, d_out: Array, *inputs: Array) -> list[Array]:
        window, cap = length // 3 + 1 if windowed else None, softcap and 1.0  # a cap that these scores reach
        out, vjp = jax.vjp(functools.partial(attend, name, window, segments, softcap=cap), *inputs)
        return [
            jnp.where(real, x, 0).astype(jnp.float32) if x.ndim > 1 else x
            for x in (out, *vjp(jnp.where(real, d_out, 0)))
        ]

    sink_logits_H = 2 + random.standard_normal(heads, "f")
    inputs = (segments_BL.astype(np.int32), d_out, q, k, v, *([sink_logits_H] if has_sinks else []))
    # The reference's scores for longer rows might not fit.
    expected = jax.device_get(results("reference" if length <= CHECKED_LENGTH["tpu"] else "blockwise", *inputs))
    names = ("output", *(f"{name} gradient" for name in ("query", "key", "value", "sink")))
    # bfloat16 rounding gives about 0.005; a wrong mask gives over 0.3.
    return disagreement(lambda: results(kernel, *inputs), expected, names, tolerance=0.03)
