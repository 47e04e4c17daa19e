"""One decoder layer, as one device sees it.

Shapes: B rows, L length, S this device's part of the length, D hidden size, H query heads, K key/value
heads, E head size, I inputs, O outputs, N tokens, R rank.
`checkpoint_name` marks the activations that a rematerialisation policy may keep.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from model.architecture import Architecture
from model.lora import PROJECTIONS, Adapter
from model.products import project
from model.quantize import expand
from model.rope import rotate
from model.sharding import RULES, gather, own_part, scatter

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


class LowRank(NamedTuple):
    """What a layer's adapters need beside their weights."""

    adapter: Adapter
    layer: Array
    keys_B: Array | None  # of each row's dropout, which is off without them

    def dropped(self, x_BLI: Array, name: str, is_split: bool) -> Array:
        """The mask follows from the row, layer and projection alone, so it is the same under every layout."""
        if self.keys_B is None or not self.adapter.dropout:
            return x_BLI
        axes, share = RULES["heads"] if is_split else (), 1 - self.adapter.dropout

        def mask(key: Array) -> Array:
            key = jax.random.fold_in(key, self.layer * len(PROJECTIONS) + PROJECTIONS.index(name))
            return jax.random.bernoulli(key, share, (x_BLI.shape[1], x_BLI.shape[2] * jax.lax.axis_size(axes)))

        return jnp.where(own_part(jax.vmap(mask)(self.keys_B), axes, axis=2), x_BLI / share, 0)


class Linear(nnx.Module):
    """A projection. One that `closes` a block adds up the parts that the tensor shards computed."""

    def __init__(self, weights: Weights, name: str, low_rank: LowRank, closes: bool = False) -> None:
        parts = ("", "_codes", "_scales", "_bias", "_lora_a", "_lora_b")
        self.parts = nnx.Dict(
            {f"weight{part}": nnx.Param(weights[name + part]) for part in parts if name + part in weights}
        )
        self.dropped = functools.partial(low_rank.dropped, name=name, is_split=closes)
        self.scale, self.closes = low_rank.adapter.scale, closes

    def __call__(self, x_BLI: Array) -> Array:
        parts, dtype = {name: part[...] for name, part in self.parts.items()}, x_BLI.dtype
        if "weight" in parts:
            weight_OI = gather(parts["weight"].astype(dtype), RULES["stored"])
        else:
            codes, scales = (gather(parts[name], RULES["stored"], axis=1) for name in ("weight_codes", "weight_scales"))
            weight_OI = expand(codes, scales, dtype)
        y_NO = project(x_BLI.reshape(-1, x_BLI.shape[-1]), weight_OI)
        if "weight_lora_a" in parts:
            low_NR = project(self.dropped(x_BLI).reshape(-1, x_BLI.shape[-1]), parts["weight_lora_a"].astype(dtype))
            y_NO += project(low_NR, (parts["weight_lora_b"] * self.scale).astype(dtype))
        y = y_NO.reshape(*x_BLI.shape[:-1], -1)
        if self.closes:
            y = scatter(y, RULES["length"], axis=1)
        return (y + parts["weight_bias"]).astype(dtype) if "weight_bias" in parts else y


class Attention(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Weights, low_rank: LowRank) -> None:
        self.architecture = architecture
        self.query, self.key, self.value = (Linear(weights, name, low_rank) for name in ("query", "key", "value"))
        self.output = Linear(weights, "output", low_rank, closes=True)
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
    def __init__(self, weights: Weights, low_rank: LowRank) -> None:
        self.gate, self.up = Linear(weights, "gate", low_rank), Linear(weights, "up", low_rank)
        self.down = Linear(weights, "down", low_rank, closes=True)

    def __call__(self, x_BSD: Array) -> Array:
        x_BLD = gather(x_BSD, RULES["length"], axis=1)
        gate, up = checkpoint_name(self.gate(x_BLD), "gate"), checkpoint_name(self.up(x_BLD), "up")
        return self.down((jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype))


class Layer(nnx.Module):
    def __init__(self, architecture: Architecture, weights: Weights, low_rank: LowRank) -> None:
        self.parallel_residual = architecture.parallel_residual
        self.attention_norm = RMSNorm(weights["attention_norm"], architecture.norm_eps)
        self.attention = Attention(architecture, weights, low_rank)
        mlp_norm = "attention_norm" if architecture.shared_norm else "mlp_norm"
        self.mlp_norm = RMSNorm(weights[mlp_norm], architecture.norm_eps)
        self.mlp = SwiGLU(weights, low_rank)

    def __call__(self, x_BSD: Array, cos_sin: tuple[Array, Array], attend: Attend) -> Array:
        attended = x_BSD + self.attention(self.attention_norm(x_BSD), cos_sin, attend)
        return attended + self.mlp(self.mlp_norm(x_BSD if self.parallel_residual else attended))
