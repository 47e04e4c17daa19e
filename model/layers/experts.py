"""A mixture of experts, which takes the MLP's place.

No token is dropped, and a token's result depends on no other's, so the layout cannot change it. Devices that hold
different experts gather each other's tokens, run their own experts, and scatter the sums.

Shapes: B rows, S this device's part of the length, N its tokens, G those of all such devices, D hidden size, E experts,
K those that a token chooses, M rows of a buffer with room for every choice, I inputs, O outputs.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from model.config import MoEConfig
from model.grouped import Grouping, grouped_project, grouping
from model.layers.basics import Context, Linear, Parts, maybe_norm, normalised
from model.layers.mlp import ACTIVATIONS, GatedMLP
from model.ops.matmul import matmul, project
from model.sharding import RULES, gather, own_part, scatter
from model.variables import InStack, value_of

CLAMPED_SLOPE = 1.702  # of the sigmoid that approximates GELU


class Router(nnx.Module):
    """Chooses each token's experts. It computes in float32."""

    def __init__(self, parts: Parts, mixture: MoEConfig) -> None:
        self.mixture, self.eps, variables = mixture, parts.architecture.norm_eps, parts.variables
        self.weight, self.bias = variables["router"], variables.get("router_bias")
        self.selection_bias = variables.get("router_selection_bias")
        self.input_scale, self.output_scale = (variables.get(f"router_{side}_scale") for side in ("input", "output"))

    def __call__(self, x_ND: Array) -> tuple[Array, Array, Array]:
        """Each token's experts, their weights, and its probability of every expert."""
        mixture, x_ND = self.mixture, x_ND.astype(jnp.float32)
        if self.input_scale is not None:
            x_ND = normalised(x_ND, self.eps) * self.input_scale[...] * x_ND.shape[1] ** -0.5
        logits_NE = matmul("nd,ed->ne", x_ND, self.weight[...]) + (0 if self.bias is None else self.bias[...])
        log_scores_NE = (jax.nn.log_sigmoid if mixture.scoring == "sigmoid" else jax.nn.log_softmax)(logits_NE)
        ranked_NE = logits_NE if self.selection_bias is None else jax.nn.sigmoid(logits_NE) + self.selection_bias[...]
        # Saved under every remat policy, since computing them again could break a tie the other way.
        choices_NK = checkpoint_name(lax.top_k(lax.stop_gradient(ranked_NE), mixture.active)[1], "routing")
        is_chosen_NKE = choices_NK[..., None] == jnp.arange(mixture.experts)
        chosen_NK = jnp.where(is_chosen_NKE, log_scores_NE[:, None], 0).sum(-1)
        weights_NK = mixture.scale * (jax.nn.softmax(chosen_NK) if mixture.renormalise else jnp.exp(chosen_NK))
        if self.output_scale is not None:
            weights_NK *= jnp.where(is_chosen_NKE, self.output_scale[...], 0).sum(-1)
        return choices_NK, weights_NK, jax.nn.softmax(log_scores_NE)


class Sorting(NamedTuple):
    """The mapping between tokens and the buffer, whose rows are sorted by expert. Other devices' choices come last."""

    token_M: Array
    row_GK: Array


@jax.custom_vjp
def _dispatch(x_GD: Array, sorting: Sorting) -> Array:
    """Copy each token to its rows of the buffer.

    This and `_combine` are each other's gradient. Derived ones would scatter, and add in no fixed order.
    """
    return x_GD[sorting.token_M]


@jax.custom_vjp
def _combine(x_MD: Array, sorting: Sorting) -> Array:
    return sum(x_MD[row_G].astype(jnp.float32) for row_G in sorting.row_GK.T).astype(x_MD.dtype)  # type: ignore[union-attr]


_dispatch.defvjp(lambda x, sorting: (_dispatch(x, sorting), sorting), lambda sorting, d: (_combine(d, sorting), None))
_combine.defvjp(lambda x, sorting: (_combine(x, sorting), sorting), lambda sorting, d: (_dispatch(d, sorting), None))


class ExpertLinear(Linear):
    """A projection of every expert. Its weight and its adapter's factors hold one expert's rows after another's."""

    def of_groups(self, how: Grouping, x_MI: Array, sizes_E: Array) -> Array:
        def times(x: Array, weight: Array | InStack) -> Array:
            if isinstance(weight, InStack):
                of_all_layers = weight.stack.reshape(len(weight.stack) * len(sizes_E), -1, x.shape[1])
                return grouped_project(how, x, of_all_layers, sizes_E, weight.place * len(sizes_E))
            return grouped_project(how, x, weight.reshape(len(sizes_E), -1, x.shape[1]), sizes_E)

        y_MO = times(x_MI, self.matrix(x_MI.dtype))
        if (b := value_of(self.lora_b)) is None:
            return y_MO
        return y_MO + times(times(x_MI, value_of(self.lora_a)), b * self.lora_scale)


class Experts(nnx.Module):
    def __init__(self, parts: Parts, mixture: MoEConfig) -> None:
        self.mixture, self.activation = mixture, parts.architecture.activation
        self.gate_up, self.down = ExpertLinear("expert_gate_up", parts), ExpertLinear("expert_down", parts)

    def _activated(self, y_MO: Array) -> Array:
        if (limit := self.mixture.clamp) is None:
            gate, up = jnp.split(y_MO.astype(jnp.float32), 2, axis=1)
            return ACTIVATIONS[self.activation](gate) * up
        gate, up = jnp.unstack(y_MO.astype(jnp.float32).reshape(len(y_MO), -1, 2), axis=2)
        # As in torch, a value that equals the limit has its whole gradient.
        gate, up = jnp.where(gate > limit, limit, gate), jnp.where(abs(up) > limit, limit * jnp.sign(up), up)
        return gate * jax.nn.sigmoid(CLAMPED_SLOPE * gate) * (up + 1)

    def __call__(self, x_ND: Array, choices_NK: Array, weights_NK: Array, context: Context) -> Array:
        """The weighted sum of each token's experts. A choice of -1 is routed nowhere."""
        x_GD, choices_GK, weights_GK = (gather(x, RULES["experts"]) for x in (x_ND, choices_NK, weights_NK))
        own = self.mixture.experts // lax.axis_size(RULES["experts"])
        how = grouping(context.execution.kernels.experts, choices_GK.size / self.mixture.experts)
        local_GK = choices_GK - own * lax.axis_index(RULES["experts"])
        local_GK = jnp.where((local_GK >= 0) & (local_GK < own), local_GK, own)
        spare = how.buffer_rows(local_GK.size) - local_GK.size
        expert_M, choice_M = lax.sort_key_val(
            jnp.pad(local_GK.ravel(), (0, spare), constant_values=own), jnp.arange(local_GK.size + spare)
        )
        choice_M, row_M = (checkpoint_name(x, "routing") for x in (choice_M, jnp.argsort(choice_M)))
        choice_M = jnp.minimum(choice_M, local_GK.size - 1)
        row_GK = row_M[: local_GK.size].reshape(local_GK.shape)
        sorting = Sorting(choice_M // self.mixture.active, row_GK)
        is_local_GKE = local_GK[..., None] == jnp.arange(own)
        sizes_E = is_local_GKE.sum((0, 1))

        y_MO = self.gate_up.of_groups(how, _dispatch(x_GD, sorting), sizes_E)
        if (bias_EO := value_of(self.gate_up.bias)) is not None:
            y_MO += project(jax.nn.one_hot(expert_M, own, dtype=y_MO.dtype), bias_EO.T)
        # Weighting before the last projection spares the backward pass that projection's output.
        weights_M1 = _dispatch(weights_GK.reshape(-1, 1), Sorting(choice_M, row_GK.reshape(-1, 1)))
        hidden_MI = (self._activated(checkpoint_name(y_MO, "up")) * weights_M1).astype(x_GD.dtype)
        out_GD = _combine(self.down.of_groups(how, hidden_MI, sizes_E), sorting)
        if (bias_ED := value_of(self.down.bias)) is not None:
            out_GD += project((is_local_GKE * weights_GK[..., None]).sum(1).astype(x_GD.dtype), bias_ED.T)
        return checkpoint_name(scatter(out_GD, RULES["experts"]), "down")


class SharedMLP(GatedMLP):
    """The expert that every token has."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, "shared_")
        self.weighting = parts.variables.get("shared_weighting")

    def __call__(self, x_BSD: Array, context: Context) -> Array:
        y_BSD = super().__call__(x_BSD, context)
        if self.weighting is None:
            return y_BSD
        return (y_BSD * jax.nn.sigmoid((x_BSD * self.weighting[...]).sum(-1, keepdims=True))).astype(y_BSD.dtype)


class MixtureOfExperts(nnx.Module):
    def __init__(self, parts: Parts, mixture: MoEConfig) -> None:
        self.router, self.experts = Router(parts, mixture), Experts(parts, mixture)
        self.shared_mlp = SharedMLP(parts) if mixture.shared_size else None
        self.expert_norm, self.expert_post_norm = parts.norm("expert_norm"), parts.norm("expert_post_norm")
        self.shared_post_norm = parts.norm("shared_post_norm")

    def __call__(self, residual_BSD: Array, x_BSD: Array, cache: Any, context: Context) -> tuple[Array, Any]:
        """The mixture's output.

        `x` is the residual after the MLP's norm. Experts with norms of their own read the residual instead.
        """
        read_ND = (x_BSD if self.expert_norm is None else residual_BSD).reshape(-1, x_BSD.shape[-1])
        choices_NK, weights_NK, shares_NE = self.router(read_ND)
        is_token_N1 = own_part(context.positions_BL, RULES["sequence_parallel"], axis=1).reshape(-1, 1) >= 0
        choices_NK = jnp.where(is_token_N1, choices_NK, -1)
        cache = context.backend.routed(context, choices_NK, shares_NE, cache)
        y_ND = self.experts(maybe_norm(self.expert_norm, read_ND), choices_NK, weights_NK, context)
        y_BSD = maybe_norm(self.expert_post_norm, y_ND).reshape(x_BSD.shape)
        if self.shared_mlp:
            y_BSD += maybe_norm(self.shared_post_norm, self.shared_mlp(x_BSD, context))
        return y_BSD, cache
