"""An objective turns the target tokens' log-probabilities into sums, which the update divides once.

It returns `loss` and `count`. Any further sum is divided by the count too, and logged under its name.
"""

from collections.abc import Callable

from jax import Array

from data.loader import Batch

Objective = Callable[[Array, Batch], dict[str, Array]]


def next_token_loss(log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    return {"loss": -log_probs_BL.sum(), "count": batch.targets.sum()}
