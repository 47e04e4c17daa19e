"""How the tokens of packed rows reach each other in training, and what is counted of their routing.

Shapes: B rows, L their whole length, S this device's part of it, N = B x S, E experts, K those that a token chooses.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from model.architecture import Architecture
from model.attention import attend, blockwise
from model.attention.visibility import first_keys
from model.context_parallel import split_heads, to_heads, to_sequence_shard
from model.layers.basics import Context
from model.sharding import RULES, TOKEN_AXES, gather, own_part
from model.vision.config import ahead_in


class Routing(NamedTuple):
    load: Array  # as (layers, E): the tokens that chose each expert
    # Its mean over an example is that example's balancing loss, summed over the layers: E times the sum, over the
    # experts, of their share of its tokens times their mean probability. Perfect balance gives K.
    balance_BS: Array


def example_ends(segments_BL: Array) -> Array:
    """For each token, the index after its example's last."""
    length, is_last_BL = segments_BL.shape[1], segments_BL != jnp.roll(segments_BL, -1, axis=1)
    return lax.cummin(jnp.where(is_last_BL, jnp.arange(length) + 1, length), axis=1, reverse=True)


def starting_cache(architecture: Architecture, rows: int, length: int, dtype: Any) -> dict[str, Any]:
    """The empty cache that passes from layer to layer.

    It holds, by mixer, the keys and values that later layers borrow, and any `Routing`.

    `length` is that of this device's sequence shard.
    """
    cache: dict[str, Any] = {}
    for mixer in (kind.mixer for kind in architecture.kinds if kind.lends_kv):
        heads, head_dim = architecture.kv_shape(mixer)
        cache[mixer] = (jnp.zeros((rows, length, heads // lax.axis_size(RULES["kv_heads"]), head_dim), dtype),) * 2
    if mixture := architecture.mixture:
        shapes = (architecture.layers, mixture.experts), (rows, length // lax.axis_size(RULES["sequence_parallel"]))
        cache["routing"] = Routing(*map(jnp.zeros, shapes))
    return cache


class PackedRows(NamedTuple):
    """The `AttentionBackend` of training."""

    architecture: Architecture
    segments_BL: Array
    positions_BL: Array
    ahead: Array | None = None  # as in `ImageTokens`, which only the blockwise kernel can do

    def _attend_whole_rows(self, context: Context, q: Array, k: Array, v: Array, sinks_H: Any) -> Array:
        window, softcap = self.architecture.window(context.kind.mixer), self.architecture.attention_softcap
        if (ahead_BL := ahead_in(context.kind.mixer, self.ahead)) is not None:
            return blockwise.attend(q, k, v, self.segments_BL, window, sinks_H, softcap, ahead_BL=ahead_BL)
        return attend(context.execution.kernels.attention, window, self.segments_BL, q, k, v, sinks_H, softcap)

    def attend(self, context: Context, q: Array, k: Any, v: Any, sinks_H: Any, cache: Any) -> tuple[Array, Any]:
        kind = context.kind
        k, v = cache[kind.mixer] if kind.borrows_kv else (k, v)
        split = split_heads(q.shape[2], k.shape[2], lax.axis_size(RULES["context_parallel"]))
        own_sinks = None if sinks_H is None else split.sinks(sinks_H)
        attended = self._attend_whole_rows(context, split.queries(q), split.keys(k), split.keys(v), own_sinks)
        return split.outputs(attended), cache | {kind.mixer: (k, v)} if kind.lends_kv else cache

    def recur(self, context: Context, step: Callable[..., Any], inputs: Any, cache: Any) -> tuple[Array, Any]:
        out_BLH = step(jax.tree.map(to_heads, inputs), self.positions_BL, None, RULES["context_parallel"])[0]
        return to_sequence_shard(out_BLH), cache

    def routed(self, context: Context, choices_NK: Array, shares_NE: Array, cache: Any) -> Any:
        (rows, length), experts = self.segments_BL.shape, shares_NE.shape[1]
        choices_BLK = gather(choices_NK.reshape(rows, -1, choices_NK.shape[1]), TOKEN_AXES, axis=1)
        chosen_BLE = (choices_BLK[..., None] == jnp.arange(experts)).sum(2)
        so_far_BLE = jnp.pad(chosen_BLE.cumsum(1), ((0, 0), (1, 0), (0, 0)))
        start_BS1, end_BS1 = (
            own_part(x, TOKEN_AXES, axis=1)[..., None]
            for x in (jnp.arange(length) - self.positions_BL.clip(0), example_ends(self.segments_BL))
        )
        before_BSE, after_BSE = (jnp.take_along_axis(so_far_BLE, x, axis=1) for x in (start_BS1, end_BS1))
        usage_BSE = (after_BSE - before_BSE) / (end_BS1 - start_BS1)
        load, balance_BS = cache["routing"]
        load += (jnp.arange(len(load)) == context.layer)[:, None] * so_far_BLE[:, -1].sum(0)
        balance_BS += experts * (usage_BSE * shares_NE.reshape(usage_BSE.shape)).sum(-1)
        return cache | {"routing": Routing(load, balance_BS)}


def can_share_prefix(architecture: Architecture, kernel: str) -> bool:
    """Whether `SharedPrefixRows` serves. Anything but plain attention takes a segment to be a whole example."""
    return kernel == "blockwise" and architecture.keeps_prefixes and not architecture.mixture


class SharedPrefixRows(PackedRows):
    """Packed rows in which answers share a prompt.

    A segment whose positions do not start at 0 goes on from the last one whose do, as answers from their prompt.
    """

    @jax.named_scope("attention")
    def _attend_whole_rows(self, context: Context, q: Array, k: Array, v: Array, sinks_H: Any) -> Array:
        trees_BL = jnp.cumsum(self.positions_BL == 0, axis=1) * (self.segments_BL > 0)
        is_stem_BL = first_keys(self.segments_BL, None) == first_keys(trees_BL, None)
        last_queries_BL = jnp.where(is_stem_BL, example_ends(trees_BL), example_ends(self.segments_BL)) - 1
        return blockwise.attend(
            q,
            k,
            v,
            trees_BL,
            None,
            sinks_H,
            self.architecture.attention_softcap,
            last_queries_BL,
            ahead_in(context.kind.mixer, self.ahead),
        )
