"""The arrays of a live run, and the calls that drive `train.step`'s programs over them."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from data.rows.batch import Batch, Example
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.fresh_tokens import FreshTokens
from model.weights import Adapted, Reader, load_weights
from train.batches import MICRO_BATCHES_IN_FLIGHT, PackedExamples
from train.console import show_count
from train.image_encoder import ImageEncoder
from train.shapes import ACCURACY_COUNTS, TEACHER, Arrays, Evaluation, ParamState, shardings
from train.step import TrainStep

COUNTS = ("tokens", "target_tokens")
OnLosses = Callable[[np.ndarray], None] | None  # gets the loss of each token of a micro-batch


def means(totals: dict[str, Any]) -> dict[str, float]:
    """The objective's sums, each divided once by its count."""
    count = totals["count"] or math.nan
    return {name: total / count for name, total in totals.items() if name not in (*COUNTS, "count")}


def added(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The sums of two sets of totals, by name."""
    return {**first, **{name: first[name] + each if name in first else each for name, each in second.items()}}


def frozen_weights(
    train_step: TrainStep, read: Reader | None, names: Iterable[str], dither_seeds: Mapping[str, int]
) -> Arrays:
    """Load frozen weights as the model reads them, and random without `read`.

    The seeds are those of the run that made them, if any.
    """
    workload, shapes = train_step.workload, train_step.shapes
    dtypes = {name: shapes.weights[name].dtype for name in names}
    return load_weights(read, workload.specs, dtypes, train_step.mesh, workload.seed, dither_seeds, shapes.unstacked)


def teacher_weights(train_step: TrainStep, teacher: StoredModel | None) -> Arrays:
    if not (train_step.teacher and teacher and (adapter := train_step.teacher.workload.adapter)):
        return {}
    teacher.fetch()
    # This grows its vocabulary to the student's size, with rows that never count.
    grown = FreshTokens(teacher.read, teacher.architecture, (), seed=0)
    is_smaller = teacher.architecture.vocab_size < train_step.workload.architecture.vocab_size
    base = grown.read if is_smaller else teacher.read
    read = Adapted(base, train_step.teacher.workload.architecture, adapter, seed=0).read
    loaded = frozen_weights(train_step.teacher, read, train_step.teacher.shapes.weights, teacher.dither_seeds)
    return {TEACHER + name: weight for name, weight in loaded.items()}


def starting_masters(train_step: TrainStep, read: Reader | None) -> dict[str, ParamState]:
    workload, shapes = train_step.workload, train_step.shapes
    chip_memory = shapes.float_scalar.sharding.memory_kind
    masters: dict[str, ParamState] = {}
    # Those that are bound for host memory are made one at a time, so that they never gather on the chips.
    groups = [[name] for name in shapes.masters] if train_step.offloaded else [list(shapes.masters)]
    for names in groups:
        weights = load_weights(read, workload.specs, dict.fromkeys(names, jnp.float32), train_step.mesh, workload.seed)
        places = {name: shardings(shapes.masters[name]) for name in names}
        on_chips = jax.tree.map(lambda place: place.with_memory_kind(chip_memory), places)
        state_places = {name: on_chips[name].state for name in names}
        states = jax.jit(train_step.initial_states, out_shardings=state_places)(weights)
        placed = jax.device_put({name: ParamState(weights[name], states[name]) for name in names}, places)
        masters |= jax.block_until_ready(placed)
    return masters


class LossPrograms(NamedTuple):
    """A step, and what was compiled for it."""

    train_step: TrainStep
    compiled: dict[str, Any]


def _micro_batches(batch: Batch, train_step: TrainStep, images: ImageEncoder | None) -> Iterator[Batch]:
    def place(abstract: Any, own_rows: np.ndarray) -> Array:
        return jax.make_array_from_process_local_data(abstract.sharding, own_rows, abstract.shape)

    batch = batch._replace(columns={name: batch.columns[name] for name in train_step.shapes.batch.columns})
    for index in range(len(batch.row)):
        own = batch.map(operator.itemgetter(index))
        if images:
            of_images = jax.tree.map(lambda *rows: np.stack(rows), *images.read(own.tokens, own.positions))
            own = own._replace(tokens=images.plain_ids(own.tokens), images=of_images)
        yield jax.tree.map(place, train_step.shapes.batch, own)


def _zeros(abstract: Any) -> Any:
    def one(like: Any) -> Array:
        return jax.make_array_from_callback(like.shape, like.sharding, np.zeros(like.shape, like.dtype).__getitem__)

    return jax.tree.map(one, abstract)


class Evaluator:
    """Weights on the devices. Its batches are this host's rows, with a leading axis of micro-batches."""

    def __init__(
        self, train_step: TrainStep, compiled: dict[str, Any], weights: Arrays, images: ImageEncoder | None = None
    ) -> None:
        self.train_step, self.compiled, self.weights, self.images = train_step, compiled, weights, images

    def forward(self, batches: Iterable[Batch]) -> Iterator[Evaluation]:
        for batch in batches:
            micro_batches = _micro_batches(batch, self.train_step, self.images)
            dispatched = [self.compiled["evaluate"](self.weights, each) for each in micro_batches]
            yield from jax.device_get(dispatched)

    def forward_tokens(self, batches: Iterable[Batch]) -> Iterator[Evaluation]:
        """Run `forward` on batches that lack the objective's columns. Only the log-probabilities mean anything."""
        names = self.train_step.workload.columns
        return self.forward(x._replace(columns=dict.fromkeys(names, np.zeros(x.tokens.shape, "f"))) for x in batches)

    def log_probs(self, examples: Sequence[Example]) -> list[np.ndarray]:
        """For each example, the log-probabilities of its target tokens, or a classifier's logits there."""
        packed = PackedExamples(examples, self.train_step)
        whole, size = packed.batch(columns=()), MICRO_BATCHES_IN_FLIGHT
        parts = (whole.map(operator.itemgetter(slice(n, n + size))) for n in range(0, len(whole.row), size))
        rows = (row for found in self.forward_tokens(parts) for row in found.log_probs_BL)
        return packed.by_example(zip(packed.row_numbers(of_all_hosts=True).ravel().tolist(), rows, strict=True))

    def evaluate(
        self, batches: Iterable[Batch], progress: Callable[[], None], on_losses: OnLosses = None
    ) -> dict[str, Any]:
        totals: Counter[str] = Counter()
        for micro_totals, *_, losses_BL in self.forward(batches):
            if on_losses and losses_BL is not None:
                on_losses(losses_BL)
            totals.update({name: total.item() for name, total in micro_totals.items()})
            show_count(f"{totals['tokens']:,} tokens read")
            progress()
        if not totals:
            return {}
        top, judged = (totals.pop(name) for name in ACCURACY_COUNTS)
        found = means(totals)
        if not self.train_step.workload.architecture.labels:
            found["token_accuracy"] = top / (judged or math.nan)
        return {f"eval_{name}": mean for name, mean in found.items()} | {"target_tokens": totals["target_tokens"]}


def load_classifiers(train_step: TrainStep, compiled: dict[str, Any]) -> dict[str, Evaluator]:
    """The classifiers that score the model's answers, by their pinned sources."""
    loaded = {}
    for number, (source, own) in enumerate(train_step.classifiers.items()):
        stored = open_model(source)
        stored.fetch()
        weights = frozen_weights(own, stored.read, own.shapes.weights, stored.dither_seeds)
        loaded[source] = Evaluator(own, {"evaluate": compiled[f"classifier_{number}"]}, weights)
    return loaded


class Learner(Evaluator):
    """Weights that are trained, with their optimizer's state and the gradients that have been added up so far."""

    def __init__(
        self,
        train_step: TrainStep,
        compiled: dict[str, Any],
        base: Arrays,
        masters: dict[str, ParamState],
        steps_taken: int,
        images: ImageEncoder | None = None,
    ) -> None:
        super().__init__(train_step, compiled, base | {name: master.weight for name, master in masters.items()}, images)
        self.masters, shapes = masters, train_step.shapes
        self.steps_taken = self._replicated(np.int32(steps_taken))  # by the optimizer, without those that were skipped
        for name in masters if train_step.offloaded else ():
            on_chip = jax.device_put(self.weights[name], shapes.weights[name].sharding)
            copy = jax.jit(train_step.working_copy, static_argnums=0, out_shardings=on_chip.sharding)
            self.weights[name] = copy(name, on_chip).block_until_ready()
        zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, shapes.grad_acc), out_shardings=shardings(shapes.grad_acc))
        self.grad_acc, self.totals = zeros(), _zeros(shapes.totals)
        self._loss_programs = LossPrograms(train_step, compiled)  # of the loss whose totals are on the devices
        self._host_totals: dict[str, Any] = {}  # of the other losses in this update
        self._has_totals = False
        self._token_losses: list[Array] = []  # of the last batch's micro-batches

    def _replicated(self, value: np.number) -> Array:
        return jax.make_array_from_callback((), self.train_step.shapes.float_scalar.sharding, lambda _: value)

    def _switch_to(self, programs: LossPrograms) -> None:
        """Switch to another loss, which adds to the same gradients but has totals of its own."""
        if self._has_totals:
            by_shard = multihost_utils.process_allgather(self.totals, tiled=True)
            self._host_totals = added(self._host_totals, {name: each.sum(0) for name, each in by_shard.items()})
        self._loss_programs, self.totals = programs, _zeros(programs.train_step.shapes.totals)

    def accumulate(self, batch: Batch, extra_count: float = 0, programs: LossPrograms | None = None) -> None:
        """Adds a batch's gradient, without waiting for it. `programs` are those of another loss than the step's."""
        programs = programs or LossPrograms(self.train_step, self.compiled)
        if programs.train_step is not self._loss_programs.train_step:
            self._switch_to(programs)
        self._token_losses = []
        for each in _micro_batches(batch, programs.train_step, self.images):
            accumulate = programs.compiled["accumulate"]
            self.grad_acc, self.totals, losses_BL = accumulate(self.weights, each, self.grad_acc, self.totals)
            self._token_losses.append(losses_BL)
        self._host_totals = added(self._host_totals, {"count": extra_count})
        self._has_totals = True

    def token_losses(self) -> np.ndarray:
        """The loss of each token of the last batch, in the rows of all hosts. They all call this together."""
        return np.concatenate(multihost_utils.process_allgather(self._token_losses, tiled=True))

    def apply(self, rate: np.float32) -> dict[str, Any]:
        """Steps the optimizer, and waits. Returns the totals, the gradient's norm and whether it was applied."""
        on_host, self._host_totals, self._has_totals = self._host_totals, {}, False
        # A count that is not a number skips the update, as a loss on the devices that is not finite would.
        extra_count = on_host.get("count", 0) if math.isfinite(on_host.get("loss", 0)) else math.nan
        self.grad_acc, self.totals, totals, stats, self.steps_taken = self._loss_programs.compiled["reduce"](
            self.grad_acc, self.totals, self.steps_taken, self._replicated(np.float32(extra_count))
        )
        placed_rate = self._replicated(rate)
        for program, names in self.train_step.apply_groups.items():
            trees: list[dict[str, Any]] = [self.weights, self.masters, self.grad_acc]
            weights, masters, grad_acc = ({name: tree[name] for name in names} for tree in trees)
            if self.train_step.offloaded:
                weights, masters, grad_acc = self.compiled[program](weights, masters, grad_acc, stats, placed_rate)
            else:
                masters, grad_acc = self.compiled[program](masters, grad_acc, stats, placed_rate)
                weights = {name: master.weight for name, master in masters.items()}
            self.weights |= weights
            self.masters |= masters
            self.grad_acc |= grad_acc
        jax.block_until_ready(self.grad_acc)
        results = added(jax.device_get(totals | {"grad_norm": stats.norm, "is_usable": stats.is_usable}), on_host)
        return {name: value if np.ndim(value) else np.asarray(value).item() for name, value in results.items()}

    def update(self, batch: Batch, rate: np.float32) -> dict[str, Any]:
        """A whole update on one batch."""
        self.accumulate(batch)
        return self.apply(rate)
