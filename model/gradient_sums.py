"""Adds each weight's gradient to a running sum in place, as the backward pass reaches it.

`sum + jax.grad(...)` over scanned layers would hold a second whole gradient. Instead the sums pass through
the forward pass unchanged, and the backward pass is started with the running sums as their cotangent. Each
`accumulate_into`, and each iteration of `model.layer_scan`, adds a gradient to them, as PyTorch does to `param.grad`:

    def forward(grad_acc):
        used, grad_acc = accumulate_into(weights, grad_acc)
        return loss(used), grad_acc

    _, backward = jax.vjp(forward, grad_acc)
    (grad_acc,) = backward((1.0, grad_acc))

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
def _accumulating(weight: Array, grad_sum: Array) -> tuple[Array, Array]:
    return weight, grad_sum


def _forward(weight: Array, grad_sum: Array) -> tuple[tuple[Array, Array], None]:
    return (weight, grad_sum), None


def _backward(_: None, cotangents: tuple[Array, Array]) -> tuple[None, Array]:
    d_weight, grad_sum = cotangents
    return None, grad_sum + d_weight


_accumulating.defvjp(_forward, _backward)


def add_to_layer(layer: Array | int, grad_sum: Array, gradient: Array) -> Array:
    added = lax.dynamic_index_in_dim(grad_sum, layer, axis=1) + gradient
    return lax.dynamic_update_index_in_dim(grad_sum, added, layer, axis=1)
