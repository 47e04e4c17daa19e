"""The TPU kernel: Pallas' megablox, which other platforms can only interpret."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

from model import platforms

TILES = (128, 256, 512)
BLOCK = 512  # features. Float32 blocks of this size, doubly buffered, take half of the smallest vector memory.
VECTOR_BYTES = 11 << 20  # of the 16 MiB that a kernel may use on every generation. The compiler needs the rest.


def blocks(tile: int, summed: int, width: int, item: int) -> tuple[int, int]:
    """How much of the summed axis, and of the result's, a step of the product takes.

    A block that spans the summed axis is fetched once for all of its expert's tiles, and not once for each.
    """

    def fits(part: int, columns: int) -> bool:
        doubly_buffered = 2 * item * (tile * part + part * columns + tile * columns)
        return doubly_buffered + 4 * tile * columns <= VECTOR_BYTES

    for columns in (min(width, size) for size in (2 * BLOCK, BLOCK, BLOCK // 2)):
        if fits(summed, columns):
            return summed, columns
    parts = (part for part in range(BLOCK, summed, 128) if fits(part, min(width, BLOCK)))
    return min(parts, key=lambda part: (-summed % part, -part)), min(width, BLOCK)


def _precision(x: Array) -> str:
    return "highest" if x.dtype == jnp.float32 else "default"


def product(x: Array, weight_EOI: Array, sizes_E: Array, first: Array | int, tile: int, backward: bool) -> Array:
    tiling = (tile, *blocks(tile, x.shape[1], weight_EOI.shape[1 + backward], x.dtype.itemsize))
    # The kernel skips empty groups, and so the matrices of the stack's other layers.
    sizes_E = lax.dynamic_update_slice_in_dim(jnp.zeros(len(weight_EOI), sizes_E.dtype), sizes_E, first, 0)
    with jax.default_matmul_precision(_precision(x)):
        return gmm(
            x, weight_EOI, sizes_E, x.dtype, tiling, transpose_rhs=not backward, interpret=platforms.target() != "tpu"
        )


def weight_gradient(d_MO: Array, x_MI: Array, sizes_E: Array, tile: int) -> Array:
    tiling = (tile, min(BLOCK, d_MO.shape[1]), min(BLOCK, x_MI.shape[1]))
    with jax.default_matmul_precision(_precision(x_MI)):
        return tgmm(d_MO.T, x_MI, sizes_E, jnp.float32, tiling, interpret=platforms.target() != "tpu")
