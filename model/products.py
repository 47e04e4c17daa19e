"""Matrix products in the compute dtype, summed in float32."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def product(subscripts: str, a: Array, b: Array, result: Any = jnp.float32) -> Array:
    # Accelerators round float32 operands to fewer bits unless told not to.
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=result)


def _rounded_product(subscripts: str, a: Array, b: Array) -> Array:
    """In the operands' type. A CPU is fast only when asked for float32; a TPU would then keep that in memory."""
    if a.dtype == jnp.float32:
        return product(subscripts, a, b)
    return jax.lax.platform_dependent(
        a,
        b,
        cpu=lambda a, b: product(subscripts, a, b).astype(a.dtype),
        default=lambda a, b: product(subscripts, a, b, a.dtype),
    )


@jax.custom_vjp
def project(x_NI: Array, weight_OI: Array) -> Array:
    """x times the weight's transpose. The derived gradient would multiply in float32, hence our own."""
    return _rounded_product("ni,oi->no", x_NI, weight_OI)


def _project_backward(saved: tuple[Array, Array], d_NO: Array) -> tuple[Array, Array]:
    x_NI, weight_OI = saved
    return _rounded_product("no,oi->ni", d_NO, weight_OI), _rounded_product("no,ni->oi", d_NO, x_NI)


project.defvjp(lambda x, weight: (project.fun(x, weight), (x, weight)), _project_backward)
