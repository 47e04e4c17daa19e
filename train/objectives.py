"""An objective turns the target tokens' log-probabilities into sums, which the update divides once.

It returns `loss` and `count`. Any further sum is divided by the count too, and logged under its name.
Shapes: B rows, L length, P the most pairs that a row could hold.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Batch(NamedTuple):
    """Some rows of an update. The first four are those of `data.loader.Batch`."""

    tokens: Any  # (B, L)
    segments: Any  # (B, L): 1, 2, ... for a row's sequences, and 0 for padding
    positions: Any  # (B, L)
    targets: Any  # (B, L)
    row: Any  # (B,): its number in the run, or -1 for a row of padding
    reference: Any  # (B, L): for DPO, the reference model's `sequence_sums`


Objective = Callable[[Array, Batch], dict[str, Array]]


def sequence_sums(values_BL: Array, segments_BL: Array) -> Array:
    """The sum over each sequence of a row: the first's at index 0, the second's at 1, and so on."""
    return jax.vmap(lambda values, ids: jax.ops.segment_sum(values, ids - 1, len(ids)))(values_BL, segments_BL)


def next_token_loss(log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    return {"loss": -log_probs_BL.sum(), "count": batch.targets.sum()}


def preference_loss(beta: float, log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    """DPO. A row's sequences alternate between the chosen and the rejected side of a pair."""
    rewards_BL = beta * (sequence_sums(log_probs_BL, batch.segments) - batch.reference)
    margins_BP = rewards_BL[:, :-1:2] - rewards_BL[:, 1::2]
    is_pair_BP = jnp.arange(margins_BP.shape[1]) < batch.segments.max(1, keepdims=True) // 2
    return {
        "loss": -jax.nn.log_sigmoid(margins_BP).sum(where=is_pair_BP),
        "count": is_pair_BP.sum(),
        "reward_margin": margins_BP.sum(where=is_pair_BP),
        "reward_accuracy": (margins_BP > 0).sum(where=is_pair_BP),
    }
