"""The training methods. Each has an objective, which turns the target tokens' log-probabilities into sums.

An objective returns `loss` and `count`, and the update divides one by the other once. Any further sum is divided by
the count too, and logged under its name. Shapes: B rows, L length, P the most pairs that a row could hold.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from data.rows.batch import Batch
from data.settings import Use

Objective = Callable[[Array, Batch], dict[str, Array]]
RATIO_LIMITS = {"cispo": (0, 5.0), "gspo": (1 - 3e-4, 1 + 4e-4)}  # from their papers


class WeightedBatch(NamedTuple):
    """A `Batch` with further columns, each (B, L) and 0 off the targets. Its `reference` is for each token."""

    tokens: Any
    segments: Any
    positions: Any
    targets: Any
    row: Any
    reference: Any
    weights: Any  # of each token in the loss
    advantages: Any
    baseline: Any
    count: Any  # (B,): the update's first row carries the whole divisor, which also counts answers that were left out


def sequence_sums(values_BL: Array, segments_BL: Array) -> Array:
    """The sum over each sequence of a row: the first's at index 0, the second's at 1, and so on."""
    return jax.vmap(lambda values, ids: jax.ops.segment_sum(values, ids - 1, len(ids)))(values_BL, segments_BL)


def next_token_loss(log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    return {"loss": -log_probs_BL.sum(), "count": batch.targets.sum()}


def preference_loss(settings: Any, log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    """A row's sequences alternate between the chosen and the rejected side of a pair."""
    is_pair_BP = jnp.arange(log_probs_BL.shape[1] // 2) < batch.segments.max(1, keepdims=True) // 2
    sums_BL, beta = sequence_sums(log_probs_BL, batch.segments), settings.resolved_beta
    lengths_BL = sequence_sums(batch.targets.astype(jnp.float32), batch.segments).clip(1)
    means_BL = sums_BL / lengths_BL

    def differences(x_BL: Array) -> Array:
        return x_BL[:, :-1:2] - x_BL[:, 1::2]

    has_reference = settings.loss in ("sigmoid", "ipo")
    margins_BP = differences(beta * (sums_BL - batch.reference if has_reference else means_BL))
    if settings.loss == "ipo":
        losses_BP = (differences((sums_BL - batch.reference) / lengths_BL) - 1 / (2 * beta)) ** 2
    elif settings.loss == "orpo":
        log_odds_BL = means_BL - jnp.log(-jnp.expm1(jnp.minimum(means_BL, -1e-7)))
        losses_BP = -beta * jax.nn.log_sigmoid(differences(log_odds_BL))
    else:
        losses_BP = -jax.nn.log_sigmoid(margins_BP - settings.gamma * (settings.loss == "simpo"))
    if weight := settings.sft_weight + (settings.loss == "orpo"):
        losses_BP -= weight * means_BL[:, :-1:2]
    return {
        "loss": losses_BP.sum(where=is_pair_BP),
        "count": is_pair_BP.sum(),
        "reward_margin": margins_BP.sum(where=is_pair_BP),
        "reward_accuracy": (margins_BP > 0).sum(where=is_pair_BP),
    }


def _by_answer(values_BL: Array, batch: WeightedBatch) -> Array:
    """On each token, the sum over its sequence."""
    return jnp.take_along_axis(sequence_sums(values_BL, batch.segments), (batch.segments - 1).clip(0), axis=1)


def kto_loss(beta: float, log_probs_BL: Array, batch: WeightedBatch) -> dict[str, Array]:
    """`advantages` is 1 for a good answer and -1 for a bad one, and an answer's `weights` add up to 1."""
    gains_BL = batch.advantages * beta * (_by_answer(log_probs_BL - batch.reference, batch) - batch.baseline)
    return {
        "loss": (batch.weights * jax.nn.sigmoid(-gains_BL)).sum(),
        "count": batch.count.sum(),
        "reward_accuracy": (batch.weights * (gains_BL > 0)).sum(),
    }


def policy_loss(settings: Any, log_probs_BL: Array, batch: WeightedBatch) -> dict[str, Array]:
    """`baseline` is the log-probability under the weights that sampled, or NaN if those are the present ones."""
    old_BL = jnp.where(jnp.isnan(batch.baseline), jax.lax.stop_gradient(log_probs_BL), batch.baseline)
    log_ratios_BL, (low, high) = log_probs_BL - old_BL, RATIO_LIMITS.get(settings.loss, (0.8, 1.2))
    ratios_BL = jnp.exp(_by_answer(batch.weights * log_ratios_BL, batch) if settings.loss == "gspo" else log_ratios_BL)
    is_clipped_BL = (ratios_BL > high) & (batch.advantages > 0) | (ratios_BL < low) & (batch.advantages < 0)
    limited_BL = jax.lax.stop_gradient(ratios_BL.clip(low, high))
    gains_BL = (
        limited_BL * log_probs_BL if settings.loss == "cispo" else jnp.where(is_clipped_BL, limited_BL, ratios_BL)
    )
    terms = {"loss": -batch.advantages * gains_BL, "clipped": is_clipped_BL}
    if settings.beta:
        gaps_BL = batch.reference - log_probs_BL
        terms["kl"] = jnp.exp(log_ratios_BL) * (jnp.expm1(gaps_BL) - gaps_BL)
        terms["loss"] += settings.beta * terms["kl"]
    return {name: (batch.weights * each_BL).sum() for name, each_BL in terms.items()} | {"count": batch.count.sum()}


def balance_loss(balance_BL: Array, batch: Any, counts_pairs: bool) -> Array:
    """Each example's own, as often as the objective counts it: by its targets or their weights, or as half a pair."""
    lengths, targets = (
        sequence_sums(x.astype(jnp.float32), batch.segments)
        for x in (batch.segments > 0, getattr(batch, "weights", batch.targets))
    )
    return (sequence_sums(balance_BL, batch.segments) / lengths.clip(1) * (0.5 if counts_pairs else targets)).sum()


class Method(NamedTuple):
    objective: Callable[..., dict[str, Array]]
    learning_rate: float  # the default
    lora_learning_rate: float
    use: Use = "answers"  # what an example is. Both sides of a pair share a row.
    has_reference: bool = False  # `dpo.reference`, or the starting model, scores each pair once, before training
    holds_reference: bool = False  # the starting model stays on the chips
    is_weighted: bool = False  # its batches are `WeightedBatch`

    @property
    def pairs(self) -> bool:
        return self.use == "pairs"

    @property
    def samples(self) -> bool:
        """Whether it trains on the model's own answers."""
        return self.use == "prompts"


# The values of the configuration's `objective`, each from its section of that name. A new method is a function above
# and an entry here. Under a teacher, the head gives minus the divergence in place of a log-probability.
METHODS: dict[str, Callable[[Any], Method]] = {
    "sft": lambda _: Method(next_token_loss, 2e-5, 2e-4),
    "dpo": lambda dpo: Method(
        functools.partial(preference_loss, dpo), 5e-7, 5e-6, "pairs", has_reference=dpo.loss in ("sigmoid", "ipo")
    ),
    "kto": lambda kto: Method(
        functools.partial(kto_loss, kto.beta), 1e-6, 1e-5, "labelled", holds_reference=True, is_weighted=True
    ),
    "distill": lambda distill: Method(
        next_token_loss, 1e-5, 1e-4, "prompts" if distill.answers == "student" else "answers"
    ),
    "grpo": lambda grpo: Method(
        functools.partial(policy_loss, grpo), 1e-6, 1e-5, "prompts", holds_reference=grpo.beta > 0, is_weighted=True
    ),
}
