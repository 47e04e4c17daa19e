"""The choice of each next token from its logits, on the device. Shapes: B sequences, C positions, V vocabulary."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

DRAW_BLOCK = 256  # stored runs' sampled answers depend on it
ONE_AS_BITS = 0x3F800000


def _top(probs_BV: Array, weights_BV: Array, wanted_B1: Array | int) -> Array:
    """The fewest of the largest probabilities whose weights add up to `wanted`, with any ties, and 0 for the others.

    Positive floats are ordered as their bits are, so the cut is found a bit at a time. A sort would be far slower.
    """
    bits_BV = probs_BV.view(jnp.int32)

    def try_bit(index: Array, cut_B1: Array) -> Array:
        higher_B1 = cut_B1 | 1 << (ONE_AS_BITS.bit_length() - 1 - index)
        is_enough_B1 = jnp.where(bits_BV >= higher_B1, weights_BV, 0).sum(1, keepdims=True) >= wanted_B1
        return jnp.where(is_enough_B1, higher_B1, cut_B1)

    cut_B1 = lax.fori_loop(0, ONE_AS_BITS.bit_length(), try_bit, jnp.zeros((len(probs_BV), 1), jnp.int32))
    return jnp.where(bits_BV >= cut_B1, probs_BV, 0)


def _draw(key: Array, probs_V: Array) -> Array:
    """Gumbel-max, which rounding seldom changes: over blocks and then within one, so that it needs little noise."""
    blocks = jnp.pad(probs_V, (0, -len(probs_V) % DRAW_BLOCK)).reshape(-1, DRAW_BLOCK)
    of_block, of_token = jax.random.split(key)
    block = jax.random.categorical(of_block, jnp.log(blocks.sum(1)))
    return block * DRAW_BLOCK + jax.random.categorical(of_token, jnp.log(blocks[block]))


@dataclass(frozen=True)
class Sampling:
    """The settings of the same names in transformers, applied in its order. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0

    def penalised(self, logits_BV: Array, so_far_BC: Array) -> Array:
        """The logits under the repetition penalty. Places of `so_far` that hold no token yet are negative."""
        if self.repetition_penalty == 1:
            return logits_BV
        rows_B1, unseen_BV = jnp.arange(len(logits_BV))[:, None], jnp.zeros(logits_BV.shape, bool)
        is_seen_BV = unseen_BV.at[rows_B1, so_far_BC].set(True, mode="drop", wrap_negative_indices=False)
        factor_BV = jnp.where(logits_BV > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        return jnp.where(is_seen_BV, logits_BV * factor_BV, logits_BV)

    def choose(self, logits_BV: Array, so_far_BC: Array, keys_B: Array) -> Array:
        logits_BV = self.penalised(logits_BV, so_far_BC)
        if self.temperature == 0:
            return logits_BV.argmax(1)
        probs_BV = jnp.exp((logits_BV - logits_BV.max(1, keepdims=True)) / self.temperature)
        if 0 < self.top_k < probs_BV.shape[1]:
            probs_BV = _top(probs_BV, jnp.ones_like(probs_BV), self.top_k)
        if self.top_p < 1:
            probs_BV = _top(probs_BV, probs_BV, self.top_p * probs_BV.sum(1, keepdims=True))
        return jax.vmap(_draw)(keys_B, probs_BV)
