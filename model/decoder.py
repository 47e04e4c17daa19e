"""The decoder: embedding, scanned layers, final norm and head. It runs inside `jax.shard_map`.

Shapes: B this device's rows, L length, S this device's part of the length, D hidden size.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from model import vocabulary
from model.architecture import Architecture
from model.attention import attend
from model.gradient_sums import Sums, tap
from model.layers import Layer, RMSNorm, Weights
from model.rope import rotation
from model.sharding import RULES, gather, own_part

# The activations that each policy keeps for the backward pass, beside a layer's input. Even `none` redoes
# norms and other cheap steps, and gathers the weights again rather than hold all of them.
REMAT_POLICIES = {
    "none": ("context", "qkv", "attended", "gate", "up"),
    "keep_gate": ("context", "qkv", "attended", "gate"),
    "keep_attention": ("context", "qkv", "attended"),
    "keep_context": ("context",),
    "full": (),
}


@dataclass(frozen=True)
class Execution:
    """How the decoder computes. Beyond rounding, none of it changes the result."""

    dtype: str = "float32"
    attention: str = "reference"
    remat: str = "none"
    offload_activations: bool = False
    head_chunk: int = 128  # tokens of each device whose logits exist at once

    def remat_policy(self) -> Callable[..., bool]:
        kept = REMAT_POLICIES[self.remat]
        if not self.offload_activations:
            return jax.checkpoint_policies.save_only_these_names(*kept)
        return jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[name for name in kept if name == "context"],
            names_which_can_be_offloaded=["layer_input", *(name for name in kept if name != "context")],
            offload_src="device",
            offload_dst="pinned_host",
        )


class Decoder(nnx.Module):
    """A view of a flat table of weights, which is what is sharded, optimised and stored.

    `sums` is passed through for `model.gradient_sums`; it is empty when no gradient is wanted.
    """

    def __init__(self, architecture: Architecture, execution: Execution, weights: Weights) -> None:
        self.architecture, self.execution = architecture, execution
        self.head_name = "embedding" if architecture.tied_head else "head"
        self.weights = nnx.Dict({name: nnx.Param(weight) for name, weight in weights.items()})

    def _tapped(self, name: str, sums: Sums) -> tuple[Array, Sums]:
        weights, sums = tap({name: self.weights[name][...]}, sums)
        return weights[name], sums

    def hidden(self, tokens_BL: Array, positions_BL: Array, segments_BL: Array, sums: Sums) -> tuple[Array, Sums]:
        """The final, normalised hidden state of this device's part of each row."""
        architecture, execution = self.architecture, self.execution
        cos_sin = rotation(architecture, positions_BL)
        attend_in_row = functools.partial(attend, execution.attention, architecture.sliding_window, segments_BL)

        @functools.partial(jax.checkpoint, policy=execution.remat_policy(), prevent_cse=False)
        def run_layer(carry: tuple[Array, Sums], layer: tuple[Array, Weights]) -> tuple[tuple[Array, Sums], None]:
            (x_BSD, sums), (index, weights) = carry, layer
            weights, sums = tap(weights, sums, index)
            x_BSD = Layer(architecture, weights)(checkpoint_name(x_BSD, "layer_input"), cos_sin, attend_in_row)
            return (x_BSD, sums), None

        tokens_BS = own_part(tokens_BL, RULES["length"], axis=1)
        embedding, sums = self._tapped("embedding", sums)
        x_ND = vocabulary.embed(embedding, tokens_BS.reshape(-1), execution.dtype, execution.head_chunk)
        stacked = {name: self.weights[name][...] for name, spec in architecture.weights.items() if spec.stacked}
        start = (x_ND.reshape(*tokens_BS.shape, -1), sums)
        (x_BSD, sums), _ = lax.scan(run_layer, start, (jnp.arange(architecture.layers), stacked))
        scale, sums = self._tapped("final_norm", sums)
        return RMSNorm(scale, architecture.norm_eps)(x_BSD), sums

    def log_probs(
        self, tokens_BL: Array, positions_BL: Array, segments_BL: Array, targets_BL: Array, sums: Sums
    ) -> tuple[Array, Sums]:
        """Each target token's log-probability given the tokens before it, and 0 elsewhere, as (B, L)."""
        hidden_BSD, sums = self.hidden(tokens_BL, positions_BL, segments_BL, sums)
        # A row's first token is never a target, so rolling it to the end is harmless.
        labels_N, wanted_N = (
            own_part(jnp.roll(x, -1, axis=1), RULES["length"], axis=1).reshape(-1) for x in (tokens_BL, targets_BL)
        )
        head, sums = self._tapped(self.head_name, sums)
        hidden_ND = hidden_BSD.reshape(len(labels_N), -1)
        found_N = vocabulary.label_log_probs(
            hidden_ND, head, labels_N, wanted_N, self.architecture.vocab_size, self.execution.head_chunk
        )
        return jnp.roll(gather(found_N.reshape(len(tokens_BL), -1), RULES["length"], axis=1), 1, axis=1), sums
