"""Matrix products in the compute dtype, summed in float32."""

import jax
import jax.numpy as jnp
from jax import Array


def product(subscripts: str, a: Array, b: Array) -> Array:
    # Accelerators round float32 operands to fewer bits unless told not to.
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_vjp
def project(x_NI: Array, weight_OI: Array) -> Array:
    """x times the weight's transpose. The derived gradient would multiply in float32, hence our own."""
    return product("ni,oi->no", x_NI, weight_OI).astype(x_NI.dtype)


def _project_backward(saved: tuple[Array, Array], d_NO: Array) -> tuple[Array, Array]:
    x_NI, weight_OI = saved
    d_x, d_weight = product("no,oi->ni", d_NO, weight_OI), product("no,ni->oi", d_NO, x_NI)
    return d_x.astype(x_NI.dtype), d_weight.astype(weight_OI.dtype)


project.defvjp(lambda x, weight: (project.fun(x, weight), (x, weight)), _project_backward)
