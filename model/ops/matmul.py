"""Matmuls in the compute dtype, summed in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def matmul(subscripts: str, a: Array, b: Array, result: Any = jnp.float32) -> Array:
    """An einsum that sums over one of a's last two axes. Its result has shared axes first, then a's, then b's."""
    if a.dtype == jnp.float32:
        return jnp.einsum(subscripts, a, b, precision="highest")  # or accelerators would round the operands
    return jax.lax.platform_dependent(
        a,
        b,
        cpu=lambda a, b: _on_a_cpu(subscripts, a, b).astype(result),
        default=functools.partial(jnp.einsum, subscripts, preferred_element_type=result),
    )


def as_laid_out(x: Array) -> Array:
    """Stops XLA from folding a transpose into a matmul."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _on_a_cpu(subscripts: str, a: Array, b: Array) -> Array:
    """`matmul` on a CPU.

    XLA's bfloat16 kernel gives float32 and sums over a's last axis. Other forms are half as fast, or fail.
    """
    axes, rest = subscripts.split(",")
    if axes[-1] in rest.partition("->")[2]:
        axes, a = axes[:-2] + axes[-1] + axes[-2], as_laid_out(a.mT)
    if a.shape[:-1] == (1,):  # XLA multiplies a single row without that kernel, and takes ten times as long as for two
        return _on_a_cpu(f"{axes},{rest}", as_laid_out(jnp.pad(a, ((0, 1), (0, 0)))), b)[:1]
    return jnp.einsum(f"{axes},{rest}", a, b, preferred_element_type=jnp.float32)


def tile_dot(a: Array, b: Array) -> Array:
    """A matmul inside a Pallas kernel."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_vjp
def project(x_NI: Array, weight_OI: Array) -> Array:
    """x times the weight's transpose, in x's dtype. The weight's gradient is not rounded to that."""
    return matmul("ni,oi->no", x_NI, weight_OI.astype(x_NI.dtype), x_NI.dtype)


def _project_backward(saved: tuple[Array, Array], d_NO: Array) -> tuple[Array, Array]:
    """The gradients of `project`. The derived gradient would multiply in float32."""
    x_NI, weight_OI = saved
    d_x_NI = matmul("no,oi->ni", d_NO, weight_OI.astype(d_NO.dtype), d_NO.dtype)
    return d_x_NI, matmul("no,ni->oi", d_NO, x_NI, weight_OI.dtype)


project.defvjp(lambda x, weight: (project.fun(x, weight), (x, weight)), _project_backward)


@jax.custom_vjp
def project_several(x_NI: Array, weights_OI: tuple[Array, ...]) -> tuple[Array, ...]:
    """`project` by each weight. x's gradient is added up in their order, so the smallest should come first."""
    return tuple(project(x_NI, weight_OI) for weight_OI in weights_OI)


def _several_backward(saved: tuple[Array, tuple[Array, ...]], d_NO: tuple[Array, ...]) -> tuple[Array, Any]:
    x_NI, weights_OI = saved
    parts, d_weights_OI = zip(*map(_project_backward, [(x_NI, each) for each in weights_OI], d_NO), strict=True)
    # With the new term on the left, a GPU adds the sum so far while it does that term's matmul, at no cost.
    return functools.reduce(lambda total, part: part + total, parts), d_weights_OI


project_several.defvjp(lambda x, weights: (project_several.fun(x, weights), (x, weights)), _several_backward)
