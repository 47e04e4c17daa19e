"""What an objective is, and the one that predicts the next token.

An objective turns the target tokens' log-probabilities into sums. It returns `loss` and `count`, and the update divides
one by the other once. Any further sum is divided by the count too, and logged under its name.
A classifier's objective gets its logits instead, with a last axis of labels.
The configuration's `objective` key names a whole method, whose file in `train/methods/` has such a function.

Shapes: B rows, L length, Q the sequences of a row, padded to L, P the pairs of a row.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from data.rows.batch import WEIGHTS, Batch
from model.vocabulary import FromLogits
from train.errors import ConfigError

Objective = Callable[[Array, Batch], dict[str, Array]]
# What an update itself adds to the sums or to its line of metrics.
TAKEN_NAMES = {"step", "tokens", "target_tokens", "grad_norm", "learning_rate", "seconds", "peak_memory_gib"}
TAKEN_NAMES |= {"skipped", "skipped_steps", "dropped", "is_usable"}
TAKEN_NAMES |= {"balance_loss", "expert_load", "expert_load_max", "idle_experts"}


def next_token_loss(log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    # Without weights it must be the plain sum, with no mask, since `Loss.has_uniform_gradient` promises that.
    losses_BL = -batch.weights * log_probs_BL if WEIGHTS in batch.columns else -log_probs_BL
    return {"loss": losses_BL.sum(), "count": batch.weights.sum()}


def per_token_nll(log_probs_BL: Array, batch: Batch) -> Array:
    return -log_probs_BL


def sequence_sums(values_BL: Array, segments_BL: Array) -> Array:
    """The sum over each sequence of a row: the first's at index 0, the second's at 1, and so on."""
    return jax.vmap(lambda values, ids: jax.ops.segment_sum(values, ids - 1, len(ids)))(values_BL, segments_BL)


def sums_on_tokens(values_BL: Array, segments_BL: Array) -> Array:
    """On each token, the sum over its sequence."""
    return jnp.take_along_axis(sequence_sums(values_BL, segments_BL), (segments_BL - 1).clip(0), axis=1)


def sequence_weights(batch: Batch) -> Array:
    """Each sequence's weight, placed as by `sequence_sums`: the mean over its target tokens, or 0 without any."""
    weights_BQ = sequence_sums(batch.weights.astype(jnp.float32), batch.segments)
    counts_BQ = sequence_sums(batch.targets.astype(jnp.float32), batch.segments)
    return weights_BQ / counts_BQ.clip(1)


def chosen_side(values_BQ: Array) -> Array:
    """The values of each pair's chosen side, which comes before the rejected one in its row."""
    return values_BQ[:, :-1:2]


def rejected_side(values_BQ: Array) -> Array:
    return values_BQ[:, 1::2]


def sum_over_pairs(batch: Batch, **values_BP: Array) -> dict[str, Array]:
    """The weighted sums of values that each pair of a row has, with their count."""
    weights_BP = chosen_side(sequence_weights(batch))
    sums = {name: (weights_BP * each).sum(where=weights_BP > 0) for name, each in values_BP.items()}
    return sums | {"count": weights_BP.sum()}


def pair_values_on_tokens(values_BP: Array, batch: Batch) -> Array:
    """Each pair's value on all of its target tokens, and 0 elsewhere."""
    return jnp.where(batch.targets, jnp.take_along_axis(values_BP, (batch.segments - 1).clip(0) // 2, axis=1), 0)


def sequence_token_weights(batch: Batch) -> Array:
    """Each target token's share of its sequence's weight."""
    return batch.weights / sums_on_tokens(batch.targets.astype(jnp.float32), batch.segments).clip(1)


def pair_token_weights(batch: Batch) -> Array:
    return sequence_token_weights(batch) / 2


def target_weights(batch: Batch) -> Array:
    return batch.weights


def target_tokens(batch: Batch) -> Array:
    return batch.targets


class Loss(NamedTuple):
    """An objective, with all else that the step must know of it."""

    objective: Objective = next_token_loss
    from_logits: FromLogits | None = None  # what it returns joins the batch's columns
    token_weights: Callable[[Batch], Array] = target_weights  # they add up to each example's part of the count
    accuracy_mask: Callable[[Batch], Array] = target_tokens  # the tokens that `token_accuracy` is of
    # From the objective's arguments, a number on each target token, whose mean over an example is that example's loss.
    token_losses: Callable[[Array, Batch], Array] | None = None
    is_weighted: bool = False  # the data has weights other than 1

    @property
    def has_uniform_gradient(self) -> bool:
        """Whether it is the plain sum over the targets, so that the head can take its gradient in the forward pass."""
        return self.objective is next_token_loss and not (self.from_logits or self.is_weighted)


def balance_loss(balance_BL: Array, batch: Batch, loss: Loss) -> Array:
    """A mixture's balancing loss: each example's own, as often as the objective counts that example."""
    lengths_BQ = sequence_sums((batch.segments > 0).astype(jnp.float32), batch.segments)
    counts_BQ = sequence_sums(loss.token_weights(batch).astype(jnp.float32), batch.segments)
    return (sequence_sums(balance_BL, batch.segments) / lengths_BQ.clip(1) * counts_BQ).sum()


def check_applies_weights(columns: Sequence[str]) -> None:
    """Refuses a custom objective, which reads these columns, that would ignore the data's weights."""
    if WEIGHTS not in columns and "weight" not in map(str.lower, columns):
        raise ConfigError(
            "The data has weights other than 1, which this objective does not apply. "
            "Multiply by batch.weights in it, or set data.ignore: [weight]."
        )


class _ColumnWanted(Exception):
    """An objective has asked for the column that is this error's argument."""


@jax.tree_util.register_pytree_node_class
class _TrialColumns(dict[str, Any]):
    """Columns that report any request for one which they lack, even a request that has a default."""

    def __missing__(self, name: str) -> NoReturn:
        raise _ColumnWanted(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]

    def __contains__(self, name: Any) -> bool:
        return self[name] is not None

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[Any]) -> "_TrialColumns":
        return cls(zip(names, arrays, strict=True))


def columns_read(objective: Objective, length: int, labels: int = 0) -> tuple[str, ...]:
    """The names in `batch.columns` that an objective reads. Tracing it finds one more each time, until it runs."""
    ids, numbers = jax.ShapeDtypeStruct((1, length), jnp.int32), jax.ShapeDtypeStruct((1, length), jnp.float32)
    values, columns = numbers.update(shape=(1, length, labels)) if labels else numbers, _TrialColumns()
    batch = Batch(ids, ids, ids, ids.update(dtype=jnp.bool_), ids.update(shape=(1,)), columns)
    while True:
        try:
            sums = jax.eval_shape(objective, values, batch)
            break
        except _ColumnWanted as wanted:
            columns[wanted.args[0]] = numbers
    if not (isinstance(sums, dict) and {"loss", "count"} <= sums.keys() and all(x.shape == () for x in sums.values())):
        raise ConfigError("An objective must return a dict of single numbers, with `loss` and `count` among them.")
    if taken := sorted(TAKEN_NAMES & sums.keys()):
        raise ConfigError(f"The objective returns `{taken[0]}`, which names another metric. Give it another name.")
    return tuple(sorted(columns))
