"""Adds each weight's gradient to a running sum in place, as the backward pass reaches it.

`sum + jax.grad(...)` over scanned layers would hold a second whole gradient. Instead the sums ride through
the forward pass untouched, and the backward pass is started with the running sums as their cotangent. At
each `tap` it adds that layer's gradient to them. So

    _, pull = jax.vjp(lambda sums: (loss, sums_out), sums);  (new_sums,) = pull((1.0, sums))

A weight that has no sum is frozen: no gradient is computed for it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

Sums = dict[str, Array]


def tap(weights: Mapping[str, Array], sums: Sums, layer: Array | None = None) -> tuple[dict[str, Array], Sums]:
    """Return the weights to compute with. With `layer`, they are that layer of stacked sums."""
    weights, sums = dict(weights), dict(sums)
    for name in sorted(weights.keys() & sums.keys()):
        weights[name], sums[name] = _tap(weights[name].astype(jnp.float32), sums[name], layer)
    return weights, sums


@jax.custom_vjp
def _tap(weight: Array, total: Array, layer: Array | None) -> tuple[Array, Array]:
    return weight, total


def _add_gradient(layer: Array | None, cotangents: tuple[Array, Array]) -> tuple[None, Array, None]:
    gradient, total = cotangents
    if layer is None:
        return None, total + gradient, None
    added = lax.dynamic_index_in_dim(total, layer, axis=1) + gradient
    return None, lax.dynamic_update_index_in_dim(total, added, layer, axis=1), None


_tap.defvjp(lambda weight, total, layer: ((weight, total), layer), _add_gradient)
