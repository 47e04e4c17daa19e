"""One decoder layer, as one device sees it.

Shapes: B rows, L length, S this device's part of the length, D hidden size, H query heads, K key/value
heads, E head size. `checkpoint_name` marks the activations that a rematerialisation policy may keep.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from model.architecture import Architecture
from model.products import project
from model.rope import rotate
from model.sharding import RULES, gather, scatter

Weights = Mapping[str, Array]
Attend = Callable[[Array, Array, Array], Array]


class RMSNorm(nnx.Module):
    def __init__(self, scale: Array, eps: float) -> None:
        self.scale = nnx.Param(scale)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (normed * self.scale[...]).astype(x.dtype)


class Linear(nnx.Module):
    """A projection. One that `closes` a block adds up the parts that the tensor shards computed."""

    def __init__(self, weights: Weights, name: str, closes: bool = False) -> None:
        self.weight = nnx.Param(weights[name])
        self.bias = nnx.Param(weights[f"{name}_bias"]) if f"{name}_bias" in weights else None
        self.closes = closes

    def __call__(self, x_BLI: Array) -> Array:
        weight_OI = gather(self.weight[...].astype(x_BLI.dtype), RULES["stored"])
        y = project(x_BLI.reshape(-1, x_BLI.shape[-1]), weight_OI).reshape(*x_BLI.shape[:-1], -1)
        if self.closes:
            y = scatter(y, RULES["length"], axis=1)
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


class Attention(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.architecture = architecture
        self.query, self.key, self.value = (Linear(weights, name) for name in ("query", "key", "value"))
        self.output = Linear(weights, "output", closes=True)
        if architecture.qk_norm:
            self.query_norm = RMSNorm(weights["query_norm"], architecture.norm_eps)
            self.key_norm = RMSNorm(weights["key_norm"], architecture.norm_eps)

    def __call__(self, x_BSD: Array, cos_sin: tuple[Array, Array], attend: Attend) -> Array:
        x_BLD = gather(x_BSD, RULES["length"], axis=1)
        rows, length, _ = x_BLD.shape
        q_BLHE, k_BLKE, v_BLKE = (
            checkpoint_name(linear(x_BLD), "qkv").reshape(rows, length, -1, self.architecture.head_dim)
            for linear in (self.query, self.key, self.value)
        )
        if self.architecture.qk_norm:
            q_BLHE, k_BLKE = self.query_norm(q_BLHE), self.key_norm(k_BLKE)
        q_BLHE, k_BLKE = (rotate(x, cos_sin, self.architecture.rope_interleaved) for x in (q_BLHE, k_BLKE))
        context_BLHE = attend(q_BLHE, k_BLKE, v_BLKE)
        return checkpoint_name(self.output(context_BLHE.reshape(rows, length, -1)), "attended")


class SwiGLU(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.gate, self.up = Linear(weights, "gate"), Linear(weights, "up")
        self.down = Linear(weights, "down", closes=True)

    def __call__(self, x_BSD: Array) -> Array:
        x_BLD = gather(x_BSD, RULES["length"], axis=1)
        gate, up = checkpoint_name(self.gate(x_BLD), "gate"), checkpoint_name(self.up(x_BLD), "up")
        return self.down((jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype))


class Layer(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self.parallel_residual = architecture.parallel_residual
        self.attention_norm = RMSNorm(weights["attention_norm"], architecture.norm_eps)
        self.attention = Attention(architecture, weights)
        mlp_norm = "attention_norm" if architecture.shared_norm else "mlp_norm"
        self.mlp_norm = RMSNorm(weights[mlp_norm], architecture.norm_eps)
        self.mlp = SwiGLU(weights)

    def __call__(self, x_BSD: Array, cos_sin: tuple[Array, Array], attend: Attend) -> Array:
        attended = x_BSD + self.attention(self.attention_norm(x_BSD), cos_sin, attend)
        return attended + self.mlp(self.mlp_norm(x_BSD if self.parallel_residual else attended))
