"""Adds each weight's gradient to a running sum in place, as the backward pass reaches it.

`sum + jax.grad(...)` over scanned layers would hold a second whole gradient. Instead the sums pass through
the forward pass unchanged, and the backward pass is started with the running sums as their cotangent. Each
`accumulate_into`, and each iteration of `model.layer_scan`, adds a gradient to them. So

    _, pull = jax.vjp(lambda sums: (loss, sums_out), sums);  (new_sums,) = pull((1.0, sums))

A weight that has no sum is frozen: no gradient is computed for it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

GradAcc = dict[str, Array]


def accumulate_into(weights: Mapping[str, Array], grad_acc: GradAcc) -> tuple[dict[str, Array], GradAcc]:
    """Return the weights to compute with."""
    weights, grad_acc = dict(weights), dict(grad_acc)
    for name in sorted(weights.keys() & grad_acc.keys()):
        weights[name], grad_acc[name] = _accumulating(weights[name].astype(jnp.float32), grad_acc[name])
    return weights, grad_acc


@jax.custom_vjp
def _accumulating(weight: Array, total: Array) -> tuple[Array, Array]:
    return weight, total


_accumulating.defvjp(lambda weight, total: ((weight, total), None), lambda _, d: (None, d[1] + d[0]))


def add_to_layer(layer: Array | int, total: Array, gradient: Array) -> Array:
    added = lax.dynamic_index_in_dim(total, layer, axis=1) + gradient
    return lax.dynamic_update_index_in_dim(total, added, layer, axis=1)
