"""The arrays of a training step as `jax.ShapeDtypeStruct`s: their shapes, dtypes and shardings, and no values.

The planner compiles for them without the chips, and `train.learner` makes the real arrays to match.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from data.rows.batch import Batch
from model import platforms
from model.decoder import TargetValues
from model.sharding import RULES, abstract_sum, abstract_unstacked, abstract_weight
from train.optimizer import State
from train.workload import Layout, Workload

Arrays = dict[str, Array]
TEACHER = "teacher."  # before the names of its weights
ACCURACY_COUNTS = ("top_tokens", "judged_tokens")  # within the loss's `accuracy_mask`


class ParamState(NamedTuple):
    """A float32 master weight, and its optimizer's state, which is empty if the weight is frozen."""

    weight: Array
    state: State


class GradientStats(NamedTuple):
    divisor: Array  # the update's count of target tokens, or of whatever its objective counts
    norm: Array
    is_usable: Array  # false if there was nothing to count, or something was not finite
    steps_taken: Array  # by the optimizer before this one, without those that were skipped


class Evaluation(NamedTuple):
    """The results for one micro-batch of all hosts' rows."""

    totals: dict[str, Any]
    by_sequence_BL: Any  # each sequence's log-probability
    log_probs_BL: Any  # or a classifier's logits
    token_losses_BL: Any  # if the loss has any


def shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, abstract)


class Shapes:
    """The abstract arrays of a workload under a layout."""

    def __init__(
        self,
        workload: Workload,
        layout: Layout,
        mesh: Mesh,
        teacher: "Shapes | None",
        totals_of: Callable[[TargetValues, Batch], Arrays],
    ) -> None:
        """`totals_of` gives the objective's sums for a micro-batch. It is traced to learn their names."""
        self._workload, self._layout, self._mesh = workload, layout, mesh
        self._offloaded = layout.offloads("optimizer")
        self.unstacked = workload.unstacked(layout, platforms.choices_on(mesh))
        self.weights = {name: self._weight(name) for name in workload.specs}  # as the model reads them
        if teacher:
            self.weights |= {TEACHER + name: weight for name, weight in teacher.weights.items()}
        self.masters = {name: self._master(name) for name in workload.masters}
        self.grad_acc = {name: abstract_sum(spec, mesh) for name, spec in workload.trained.items()}

        self.batch = self._micro_batch()
        rows, labels = self.batch.tokens.shape, workload.architecture.labels
        column = self._array(rows, jnp.float32, RULES["rows"])
        self.token_losses = column if workload.loss.token_losses else None
        values = self._array((*rows, len(labels)) if labels else rows, jnp.float32)
        from_logits = dict.fromkeys(workload.logit_columns, column)
        totals = jax.eval_shape(totals_of, TargetValues(values, self.batch.targets, from_logits), self.batch)
        self.evaluation = self._evaluation(totals, values)

        if mixture := workload.architecture.mixture:
            load = self._array((workload.architecture.layers, mixture.experts), jnp.float32)
            totals |= {"balance_loss": self._array((), jnp.float32), "expert_load": load}
        # Each shard of the rows adds up its own, until `reduce` makes them global.
        shards = layout.mesh.row_shards
        self.totals = {name: self._array((shards, *x.shape), x.dtype, RULES["rows"]) for name, x in totals.items()}
        self.global_totals = {name: self._array(x.shape, x.dtype) for name, x in totals.items()}
        self.int_scalar, self.float_scalar = self._array((), jnp.int32), self._array((), jnp.float32)
        self.stats = GradientStats(self.float_scalar, self.float_scalar, self._array((), jnp.bool_), self.int_scalar)

    def _array(self, shape: tuple[int, ...], dtype: Any, *axes: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self._mesh, P(*axes)))

    def _weight(self, name: str) -> Any:
        abstract = abstract_unstacked if name in self.unstacked else abstract_weight
        return abstract(self._workload.specs[name], self._mesh, self._workload.read_dtype(name, self._offloaded))

    def _master(self, name: str) -> ParamState:
        """State that has the weight's shape is split as the weight is. Any other is whole on every device."""
        weight: Any = abstract_weight(self._workload.specs[name], self._mesh, jnp.float32)
        state = {}
        if optimizer := self._workload.optimizers.get(name):
            for field, array in optimizer.abstract_state.items():
                axes = weight.sharding.spec if array.shape == optimizer.spec.padded_shape else ()
                state[field] = self._array(array.shape, array.dtype, *axes)

        def on_host(array: Any) -> Any:
            return array.update(sharding=array.sharding.with_memory_kind("pinned_host"))

        master = ParamState(weight, state)
        return jax.tree.map(on_host, master) if self._offloaded else master

    def _micro_batch(self) -> Batch:
        workload, rows = self._workload, self._layout.mesh.row_shards * self._layout.micro_rows

        def by_token(dtype: Any, rest: tuple[int, ...] = ()) -> Any:
            return self._array((rows, workload.length, *rest), dtype, RULES["rows"])

        def of_images(rest: tuple[int, ...], kind: str) -> Any:
            return by_token(workload.dtype if kind == "features" else kind, rest)

        ids, row = by_token(jnp.int32), self._array((rows,), jnp.int32, RULES["rows"])
        batch = Batch(ids, ids, ids, by_token(jnp.bool_), row, dict.fromkeys(workload.columns, by_token(jnp.float32)))
        return batch._replace(images=workload.tower.image_tokens(of_images)) if workload.tower else batch

    def _evaluation(self, totals: dict[str, Any], values: Any) -> Evaluation:
        """What `evaluate` returns. It is whole on every device."""
        by_token = self._array(self.batch.tokens.shape, jnp.float32)
        counts = dict.fromkeys(ACCURACY_COUNTS, self._array((), jnp.int32))
        return Evaluation(
            totals={name: self._array((), total.dtype) for name, total in totals.items()} | counts,
            by_sequence_BL=None if self._workload.architecture.labels else by_token,
            log_probs_BL=values,
            token_losses_BL=None if self.token_losses is None else by_token,
        )
