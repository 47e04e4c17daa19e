"""One decoder layer. Its modules' calls run inside `jax.shard_map`, and see one device's part of each array.

Shapes: B rows, L length, S this device's part of the length, D hidden size.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from model.layers.attention import Attention
from model.layers.basics import Context, Linear, Parts, maybe_norm
from model.layers.delta_net import DeltaNet
from model.layers.experts import MixtureOfExperts
from model.layers.mlp import GatedMLP, gated
from model.sharding import RULES, gather, own_part

LAYER_INPUTS = "layer_inputs"  # each layer's part of the second embedding travels beside its weights, under this name


class PerLayerEmbedding(nnx.Module):
    """Lets the layer's own embedding of each token in, through a gate."""

    def __init__(self, parts: Parts) -> None:
        self.activation, self.norm = parts.architecture.activation, parts.norm("layer_norm")
        self.gate, self.output = Linear("layer_gate", parts), Linear("layer_output", parts, row_parallel=True)

    def __call__(self, x_BSD: Array, context: Context) -> Array:
        x_BLD, own = (gather(x, RULES["sequence_parallel"], axis=1) for x in (x_BSD, context.arrays[LAYER_INPUTS]))
        let_in = gated(self.activation, self.gate(x_BLD, context), own_part(own, RULES["mlp"], axis=2))
        return maybe_norm(self.norm, self.output(let_in, context))


class Layer(nnx.Module):
    """One decoder layer. A Llama's is `x += attention(norm(x))` and then `x += mlp(norm(x))`.

    The rest is for other families, and is None where a model lacks it.
    In a `Decoder`, each of its arrays is stacked over the layers that have it. It is called with one layer's.
    """

    def __init__(self, parts: Parts) -> None:
        self.architecture = architecture = parts.architecture
        self.attention_norm, self.attention_post_norm = parts.norm("attention_norm"), parts.norm("attention_post_norm")
        self.attention = Attention(parts) if "query" in architecture.weights else None
        self.global_attention = Attention(parts, "global_") if "global_query" in architecture.weights else None
        self.delta_net = DeltaNet(parts, architecture.delta_net) if architecture.delta_net else None
        self.mlp_norm, self.mlp_post_norm = parts.norm("mlp_norm"), parts.norm("mlp_post_norm")
        self.mlp = GatedMLP(parts) if "gate" in architecture.weights else None
        self.mixture = MixtureOfExperts(parts, architecture.mixture) if architecture.mixture else None
        self.wide_mlp = GatedMLP(parts, "wide_") if "wide_gate" in architecture.weights else None
        self.layer_input = PerLayerEmbedding(parts) if architecture.layer_embedding_size else None
        self.multiplier = parts.variables.get("layers_multiplier")

    def _added(self, x: Array, branch: Array) -> Array:
        scale = self.architecture.residual_scale
        return x + branch if scale == 1 else (x + scale * branch.astype(jnp.float32)).astype(x.dtype)

    def __call__(self, x_BSD: Array, cache: Any, context: Context) -> tuple[Array, Any]:
        architecture, kind = self.architecture, context.kind
        mixer: Any = {"global": self.global_attention, "delta": self.delta_net}.get(kind.mixer) or self.attention
        mixed_BSD, cache = mixer(maybe_norm(self.attention_norm, x_BSD), cache, context)
        residual_BSD = self._added(x_BSD, maybe_norm(self.attention_post_norm, mixed_BSD))
        if self.attention_post_norm is None:  # the backward pass then needs only the sum, which is saved instead
            residual_BSD = checkpoint_name(residual_BSD, "output")

        mlp: Any = self.wide_mlp if self.wide_mlp and kind.borrows_kv else self.mlp
        mlp_norm = self.attention_norm if architecture.shared_norm else self.mlp_norm
        mlp_input_BSD = x_BSD if architecture.parallel_residual else residual_BSD
        normed_BSD = maybe_norm(mlp_norm, mlp_input_BSD)
        if self.mixture and kind.has_experts:
            mlp_output_BSD, cache = self.mixture(mlp_input_BSD, normed_BSD, cache, context)
        else:
            mlp_output_BSD = mlp(normed_BSD, context)
        x_BSD = self._added(residual_BSD, maybe_norm(self.mlp_post_norm, mlp_output_BSD))
        if self.layer_input:
            x_BSD += self.layer_input(x_BSD, context)
        return x_BSD if self.multiplier is None else (x_BSD * self.multiplier[...]).astype(x_BSD.dtype), cache
