"""A student's divergence from a teacher, over the whole vocabulary, as a judge of `model.vocabulary`'s chunks."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from model import platforms
from model.architecture import Architecture
from model.sharding import VOCAB_AXES, gather
from model.vocabulary import NO_TOKEN, Judgement, logits


class Divergence(NamedTuple):
    """It gives minus the divergence, so that higher is better as for a log-probability."""

    teacher: Architecture
    beta: float  # 0 is the forward KL, 1 the reverse KL, and between them is the generalised Jensen-Shannon

    def __call__(self, scores: Array, hidden_CD: Array, head_VD: Any) -> Judgement:
        """`hidden` and `head` are the teacher's."""
        axis, beta = platforms.choices().vocab_axis, self.beta

        # One array, so that the devices exchange the two models' peaks and totals in one order.
        teachers = logits(gather(hidden_CD, VOCAB_AXES), head_VD, self.teacher, axis)
        # The student's vocabulary may be padded further than the teacher's. Those rows are left out of both.
        both = jnp.stack([jnp.where(teachers == NO_TOKEN, NO_TOKEN, scores), teachers])
        both -= lax.pmax(both.max(1 + axis, keepdims=True), VOCAB_AXES)
        own, taught = both - jnp.log(lax.psum(jnp.exp(both).sum(1 + axis, keepdims=True), VOCAB_AXES))
        # `slopes` is the gradient by the student's log-probabilities, but for a part that the softmax cancels.
        if beta == 0:
            terms, slopes = jnp.exp(taught) * (taught - own), -jnp.exp(taught)
        elif beta == 1:
            terms = slopes = jnp.exp(own) * (own - taught)
        else:
            mixed = jnp.logaddexp(own + math.log1p(-beta), taught + math.log(beta))
            slopes = (1 - beta) * jnp.exp(own) * (own - mixed)
            terms = slopes + beta * jnp.exp(taught) * (taught - mixed)
        sums = (x.sum(axis, keepdims=True) for x in (terms, slopes, (both == 0).all(0).astype(jnp.float32)))
        divergence, slope_total, agreements = lax.psum(jnp.stack(list(sums)), VOCAB_AXES)
        return Judgement(-divergence, agreements > 0, lambda d: d * (jnp.exp(own) * slope_total - slopes))


class Lesson(NamedTuple):
    judge: Divergence
    hidden_ND: Array
    head_VD: Array
