"""The grouped matmul: consecutive rows share an expert's matrix, and work follows the rows that are in use.

Shapes: M rows, E experts, I inputs, O outputs. The rows past the last group are 0 in every result.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from model.grouped import looped, megablox, triton
from model.kernel_checks import disagreement

KERNELS: dict[str, Any] = {"looped": looped, "megablox": megablox, "triton": triton}


class Grouping(NamedTuple):
    kernel: str
    tile: int  # rows at once

    def buffer_rows(self, most: int) -> int:
        """A buffer's size for `most` rows. A kernel may read past the last group by as much as it takes at once."""
        return most + -most % self.tile + self.tile * (looped.SPAN if self.kernel == "looped" else 1)


def grouping(kernel: str, usual_rows: float) -> Grouping:
    """Choose a kernel's tile size.

    A group wastes half a tile on average, so a tile is at most a quarter of the `usual_rows` of a group.
    """
    tiles = KERNELS[kernel].TILES
    return Grouping(kernel, max(tile for tile in tiles if tile <= max(usual_rows / 4, min(tiles))))


def _product(how: Grouping, x: Array, weight_EOI: Array, sizes_E: Array, first: Array | None, backward: bool) -> Array:
    kernel, weight_EOI = KERNELS[how.kernel], weight_EOI.astype(x.dtype)
    found = kernel.product(x, weight_EOI, sizes_E, 0 if first is None else first, how.tile, backward)
    return jnp.where(jnp.arange(len(x))[:, None] < sizes_E.sum(), found, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@jax.named_scope("experts")
def grouped_project(how: Grouping, x_MI: Array, weight_EOI: Array, sizes_E: Array, first: Array | None = None) -> Array:
    """Apply `project` to each group. With `first`, the weight is frozen, and the groups' matrices start there in it."""
    return _product(how, x_MI, weight_EOI, sizes_E, first, backward=False)


@jax.named_scope("experts")
def _backward(how: Grouping, saved: tuple[Any, ...], d_MO: Array) -> tuple[Array | None, ...]:
    x_MI, weight_EOI, sizes_E, first = saved
    d_x_MI = _product(how, d_MO, weight_EOI, sizes_E, first, backward=True)
    if first is not None:
        return d_x_MI, None, None, None
    return (
        d_x_MI,
        KERNELS[how.kernel].weight_gradient(d_MO, x_MI, sizes_E, how.tile).astype(weight_EOI.dtype),
        None,
        None,
    )


grouped_project.defvjp(lambda how, *inputs: (grouped_project.fun(how, *inputs), inputs), _backward)


def grouped_problem(how: Grouping, inputs: int, outputs: int, dtype: Any) -> str | None:
    """Compare its output and gradients with NumPy's, on this host's first device. Returns what is wrong, or None."""
    random, sizes_E = np.random.default_rng(0), np.array([0, 2 * how.tile + 3, 1, 0, how.tile - 2], np.int32)
    rows = how.buffer_rows(int(sizes_E.sum()) + how.tile)
    shapes = (rows, inputs), (len(sizes_E), outputs, inputs), (rows, outputs)
    x_MI, weight_EOI, d_MO = (random.standard_normal(shape, "f").astype(dtype).astype("f") for shape in shapes)
    expected = [np.zeros_like(each) for each in (d_MO, x_MI, weight_EOI)]
    for expert, end in enumerate(sizes_E.cumsum()):
        own = slice(end - sizes_E[expert], end)
        expected[0][own], expected[1][own] = x_MI[own] @ weight_EOI[expert].T, d_MO[own] @ weight_EOI[expert]
        expected[2][expert] = d_MO[own].T @ x_MI[own]

    @jax.jit
    def results(x: Array, weight: Array, d: Array, sizes: Array) -> list[Array]:
        out, vjp = jax.vjp(lambda x, weight: grouped_project(how, x, weight, sizes), x.astype(dtype), weight)
        in_stack = grouped_project(
            how, x.astype(dtype), jnp.concatenate([-weight, weight]), sizes, jnp.int32(len(sizes))
        )
        return [each.astype(jnp.float32) for each in (out, *vjp(d.astype(dtype)), in_stack)]

    names = ("output", "input gradient", "weight gradient", "output from a stack")
    tolerance = 1e-4 if np.dtype(dtype) == np.float32 else 0.01
    return disagreement(lambda: results(x_MI, weight_EOI, d_MO, sizes_E), [*expected, expected[0]], names, tolerance)
