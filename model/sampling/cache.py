"""What the layers remember of each sequence that is being sampled, and how new tokens read it.

A sequence has a slot of the cache to itself. Shapes: N layers, B slots, C blocks of a slot, R runs of T new tokens,
H query heads, K key/value heads, G query heads of each, E head size, S positions of a block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from model.architecture import Architecture
from model.attention.visibility import HIDDEN_SCORE
from model.layer_scan import place_in
from model.layers.basics import Context
from model.layers.delta_net import empty_state
from model.ops.matmul import matmul
from model.ops.softcap import softcapped
from model.switches import Mixer

BLOCK = 64  # positions that attention reads at once. It stops after the last block that is in use.
# By mixer, stacked over the layers that keep any: keys and values, each (N, B, K, C, S, E), or a delta net's state.
Cache = dict[str, Any]


class CacheSize(NamedTuple):
    slots: int  # on each shard of the rows
    length: int  # of a prompt and its answer, in whole blocks
    prompt_chunk: int  # the prompt tokens that a shard reads at once


def whole_blocks(length: int) -> int:
    return length + -length % BLOCK


def _keepers(architecture: Architecture, mixer: Mixer) -> tuple[int, ...]:
    return architecture.layers_where(lambda kind: kind.mixer == mixer and not kind.borrows_kv)


def empty_cache(architecture: Architecture, size: CacheSize, shards: int, dtype: Any) -> Cache:
    cache: Cache = {}
    for mixer in architecture.attention_mixers:
        # Under a window a slot is a ring. A whole chunk is written to it before the chunk's first token reads it.
        ring = whole_blocks((architecture.window(mixer) or size.length) + size.prompt_chunk)
        heads, head_dim = architecture.kv_shape(mixer)
        count, blocks = len(_keepers(architecture, mixer)), min(size.length, ring) // BLOCK
        shape = (count, shards * size.slots, heads, blocks, BLOCK, head_dim)
        cache[mixer] = (jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
    if sizes := architecture.delta_net:
        count, state = len(_keepers(architecture, "delta")), empty_state(sizes, shards * size.slots, dtype)
        cache["delta"] = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), state)
    return cache


class Cached(NamedTuple):
    """The `Memory` of sampling. The layers see all runs as one row, which `tensor` can split even if T is 1.

    A token at a negative position is padding, which comes before its run's real tokens and leaves no trace.
    """

    architecture: Architecture
    slots_R: Array | None = None  # of each run, in the order of reading. With None, run n is one token of slot n.

    def _by_run(self, x: Array) -> Array:
        return x.reshape(x.shape[1] if self.slots_R is None else len(self.slots_R), -1, *x.shape[2:])

    def attend(self, context: Context, q: Array, k: Any, v: Any, sinks_H: Any, cache: Cache) -> tuple[Array, Cache]:
        mixer, positions_RT = context.kind.mixer, self._by_run(context.positions_BL)
        keepers, held = _keepers(self.architecture, mixer), cache[mixer]
        place = len(keepers) - 1 if context.kind.borrows_kv else place_in(keepers, context.layer)
        if not context.kind.borrows_kv:
            heads, blocks = held[0].shape[2:4]
            slots_R = jnp.arange(len(positions_RT)) if self.slots_R is None else self.slots_R
            at_RT1 = positions_RT[..., None]
            # With an index for every axis but the last, XLA need not transpose the cache to scatter into it.
            index = (
                place,
                slots_R[:, None, None],
                jnp.arange(heads),
                jnp.where(at_RT1 < 0, blocks, at_RT1 // BLOCK % blocks),
                at_RT1 % BLOCK,
            )
            held = tuple(
                old.at[index].set(self._by_run(new), mode="drop") for old, new in zip(held, (k, v), strict=True)
            )
        out = self._attend(self._by_run(q), held, place, positions_RT, self.architecture.window(mixer), sinks_H)
        return out.reshape(q.shape).astype(q.dtype), cache | {mixer: held}

    def _attend(
        self, q_RTHE: Array, held: Any, place: Any, positions_RT: Array, window: int | None, sinks_H: Array | None
    ) -> Array:
        """The softmax is kept up to date block by block, as in flash attention."""
        (runs, count, _, head_dim), heads, ring = q_RTHE.shape, held[0].shape[2], held[0].shape[3] * BLOCK
        q_RKTGE = q_RTHE.reshape(runs, count, heads, -1, head_dim).swapaxes(1, 2)
        positions = positions_RT[:, None, :, None, None]

        def block_of(stack: Array, index: Array) -> Array:
            def of_slots(first: Any, slots: int) -> Array:
                start, sizes = (place, first, 0, index, 0, 0), (1, slots, heads, 1, *stack.shape[4:])
                return lax.dynamic_slice(stack, start, sizes)[0, :, :, 0]

            return of_slots(0, runs) if self.slots_R is None else jax.vmap(lambda n: of_slots(n, 1)[0])(self.slots_R)

        def one_block(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            (old_peak, total, out), (k_RKSE, v_RKSE) = state, (block_of(stack, index) for stack in held)
            scores = matmul("rktge,rkse->rktgs", q_RKTGE, k_RKSE) * head_dim**-0.5
            distance = (positions - index * BLOCK - jnp.arange(BLOCK)) % ring
            is_visible = (distance <= positions) & (distance < (window or ring))
            scores = jnp.where(is_visible, softcapped(scores, self.architecture.attention_softcap), HIDDEN_SCORE)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            odds, kept = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            added = matmul("rktgs,rkse->rktge", odds.astype(v_RKSE.dtype), v_RKSE)
            return peak, total * kept + odds.sum(-1, keepdims=True), out * kept + added

        # A sink is a key that comes before all others, with a value of 0.
        ones = jnp.ones((*q_RKTGE.shape[:-1], 1))
        peak = ones * (HIDDEN_SCORE if sinks_H is None else sinks_H.reshape(heads, 1, -1, 1))
        blocks = jnp.minimum(positions_RT.max(), ring - 1) // BLOCK + 1
        _, total, out_RKTGE = lax.fori_loop(0, blocks, one_block, (peak, ones, jnp.zeros(q_RKTGE.shape)))
        return (out_RKTGE / total).swapaxes(1, 2)

    def recur(self, context: Context, step: Callable[..., Any], inputs: Any, cache: Cache) -> tuple[Array, Cache]:
        place = place_in(_keepers(self.architecture, "delta"), context.layer)
        inputs, positions_RT = jax.tree.map(self._by_run, (inputs, context.positions_BL))

        def advance(states: Any, given: tuple[Any, Array, Any]) -> tuple[Any, Array]:
            inputs, positions, slots = given
            out, new = step(inputs, positions, jax.tree.map(lambda held: held[place, slots], states))
            return jax.tree.map(lambda held, x: held.at[place, slots].set(x, mode="drop"), states, new), out

        if self.slots_R is None:
            states, out = advance(cache["delta"], (inputs, positions_RT, slice(len(positions_RT))))
        else:  # a run may go on from the one before it
            one_by_one = jax.tree.map(lambda x: x[:, None], (inputs, positions_RT, self.slots_R))
            states, out = lax.scan(advance, cache["delta"], one_by_one)
        return out.reshape(1, -1, *out.shape[-2:]), cache | {"delta": states}

    def routed(self, context: Context, choices_NK: Array, shares_NE: Array, cache: Cache) -> Cache:
        return cache
