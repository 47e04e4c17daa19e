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
from model.layers import Layer, LowRank, RMSNorm, Weights
from model.lora import NOTHING_TRAINED, TABLES, Adapter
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

    def __init__(
        self, architecture: Architecture, adapter: Adapter | None, execution: Execution, weights: Weights
    ) -> None:
        self.architecture, self.adapter, self.execution = architecture, adapter or NOTHING_TRAINED, execution
        self.weights = nnx.Dict({name: nnx.Param(weight) for name, weight in weights.items()})

    def layers(self) -> tuple[Array, Weights]:
        """What to scan over: each layer's number and weights."""
        names = [name for name in self.weights if not name.startswith((*TABLES, "final_norm"))]
        return jnp.arange(self.architecture.layers), {name: self.weights[name][...] for name in names}

    def _table(self, name: str, sums: Sums) -> tuple[vocabulary.Table, Sums]:
        held, sums = tap({key: self.weights[key][...] for key in self.weights if key.startswith(name)}, sums)
        rows_TD = held.get(f"{name}_rows", jnp.zeros((0, self.architecture.hidden_size)))
        token_ids_T = jnp.array(self.adapter.token_ids[: len(rows_TD)], jnp.int32)
        return vocabulary.Table(held[name], token_ids_T, rows_TD), sums

    def embed(self, tokens_BL: Array, sums: Sums) -> tuple[Array, Sums]:
        tokens_BS = own_part(tokens_BL, RULES["length"], axis=1)
        table, sums = self._table("embedding", sums)
        x_ND = vocabulary.embed(table, tokens_BS.reshape(-1), self.execution.dtype)
        return x_ND.reshape(*tokens_BS.shape, -1), sums

    def head(self, x_ND: Array, sums: Sums) -> tuple[Array, vocabulary.Table, Sums]:
        """The last layer's output normalised, and the table that turns it into logits."""
        held, sums = tap({"final_norm": self.weights["final_norm"][...]}, sums)
        table, sums = self._table("embedding" if self.architecture.tied_head else "head", sums)
        return RMSNorm(held["final_norm"], self.architecture.norm_eps)(x_ND), table, sums

    def through_layers(
        self, x_BSD: Array, positions_BL: Array, segments_BL: Array, keys_B: Array | None, sums: Sums
    ) -> tuple[Array, Sums]:
        architecture, adapter, execution = self.architecture, self.adapter, self.execution
        cos_sin = rotation(architecture, positions_BL)
        attend_in_row = functools.partial(attend, execution.attention, architecture.sliding_window, segments_BL)

        @functools.partial(jax.checkpoint, policy=execution.remat_policy(), prevent_cse=False)
        def run_layer(carry: tuple[Array, Sums], layer: tuple[Array, Weights]) -> tuple[tuple[Array, Sums], None]:
            (x_BSD, sums), (index, weights) = carry, layer
            weights, sums = tap(weights, sums, index)
            block = Layer(architecture, weights, LowRank(adapter, index, keys_B))
            return (block(checkpoint_name(x_BSD, "layer_input"), cos_sin, attend_in_row), sums), None

        return lax.scan(run_layer, (x_BSD, sums), self.layers())[0]

    def log_probs(
        self,
        tokens_BL: Array,
        positions_BL: Array,
        segments_BL: Array,
        targets_BL: Array,
        sums: Sums,
        dropout_keys_B: Array | None = None,
    ) -> tuple[Array, Sums]:
        """Each target token's log-probability given the tokens before it, and 0 elsewhere, as (B, L)."""
        x_BSD, sums = self.embed(tokens_BL, sums)
        x_BSD, sums = self.through_layers(x_BSD, positions_BL, segments_BL, dropout_keys_B, sums)
        hidden_ND, table, sums = self.head(x_BSD.reshape(-1, x_BSD.shape[-1]), sums)
        # A row's first token is never a target, so rolling it to the end is harmless.
        labels_N, wanted_N = (
            own_part(jnp.roll(x, -1, axis=1), RULES["length"], axis=1).reshape(-1) for x in (tokens_BL, targets_BL)
        )
        found_N = vocabulary.label_log_probs(
            hidden_ND, table, labels_N, wanted_N, self.architecture.vocab_size, self.execution.head_chunk
        )
        return jnp.roll(gather(found_N.reshape(len(tokens_BL), -1), RULES["length"], axis=1), 1, axis=1), sums
