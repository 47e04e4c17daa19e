"""The arrays of a live run, and the calls that drive `train.step`'s programs over them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data.rows.batch import Batch
from model.formats.stored import StoredModel
from model.fresh_tokens import FreshTokens
from model.weights import Adapted, Reader, load_weights
from train.console import show_count
from train.step import ACCURACY_COUNTS, TEACHER, Arrays, Evaluation, Master, Step, shardings

COUNTS = ("tokens", "target_tokens")


def means(sums: dict[str, Any]) -> dict[str, float]:
    """The objective's sums, each divided once by its count."""
    count = sums["count"] or math.nan
    return {name: total / count for name, total in sums.items() if name not in (*COUNTS, "count")}


def frozen_weights(step: Step, read: Reader | None, names: Iterable[str], dither_seeds: Mapping[str, int]) -> Arrays:
    """As the model reads them, and random without `read`. The seeds are those of the run that made them, if any."""
    dtypes = {name: step.weights[name].dtype for name in names}
    return load_weights(read, step.workload.specs, dtypes, step.mesh, step.workload.seed, dither_seeds, step.unstacked)


def teacher_weights(step: Step, teacher: StoredModel | None) -> Arrays:
    if not (step.teacher and teacher and (adapter := step.teacher.workload.adapter)):
        return {}
    teacher.fetch()
    grown = FreshTokens(
        teacher.read, teacher.architecture, (), seed=0
    )  # to the student's size, with rows that never count
    is_smaller = teacher.architecture.vocab_size < step.workload.architecture.vocab_size
    read = Adapted(grown.read if is_smaller else teacher.read, step.teacher.workload.architecture, adapter, seed=0).read
    loaded = frozen_weights(step.teacher, read, step.teacher.weights, teacher.dither_seeds)
    return {TEACHER + name: weight for name, weight in loaded.items()}


def starting_masters(step: Step, read: Reader | None) -> dict[str, Master]:
    masters: dict[str, Master] = {}
    # Those that are bound for host memory are made one at a time, so that they never gather on the chips.
    for names in [[name] for name in step.masters] if step.offloaded else [list(step.masters)]:
        weights = load_weights(
            read, step.workload.specs, dict.fromkeys(names, jnp.float32), step.mesh, step.workload.seed
        )
        places = {name: shardings(step.masters[name]) for name in names}
        on_chips = jax.tree.map(lambda place: place.with_memory_kind(step.rate.sharding.memory_kind), places)
        states = jax.jit(step.initial_states, out_shardings={name: on_chips[name].state for name in names})(weights)
        placed = jax.device_put({name: Master(weights[name], states[name]) for name in names}, places)
        masters |= jax.block_until_ready(placed)
    return masters


class Evaluator:
    """Weights on the devices. Its batches are this host's rows, with a leading axis of micro-batches."""

    def __init__(self, step: Step, compiled: dict[str, Any], weights: Arrays) -> None:
        self.step, self.compiled, self.weights = step, compiled, weights

    def _micro_batches(self, batch: Batch) -> Iterator[Batch]:
        def place(abstract: Any, own_rows: np.ndarray) -> Array:
            return jax.make_array_from_process_local_data(abstract.sharding, own_rows, abstract.shape)

        for parts in zip(*batch, strict=True):
            yield jax.tree.map(place, self.step.batch, type(batch)(*parts))

    def forward(self, batches: Iterable[Any]) -> Iterator[Evaluation]:
        for batch in batches:
            dispatched = [self.compiled["evaluate"](self.weights, each) for each in self._micro_batches(batch)]
            yield from jax.device_get(dispatched)

    def evaluate(self, batches: Iterable[Batch], progress: Callable[[], None]) -> dict[str, Any]:
        sums: Counter[str] = Counter()
        for totals, *_ in self.forward(batches):
            sums.update({name: total.item() for name, total in totals.items()})
            show_count(f"{sums['tokens']:,} tokens read")
            progress()
        if not sums:
            return {}
        top, judged = (sums.pop(name) for name in ACCURACY_COUNTS)
        found = means(sums) | {"token_accuracy": top / (judged or math.nan)}
        return {f"eval_{name}": mean for name, mean in found.items()} | {"target_tokens": sums["target_tokens"]}


class Learner(Evaluator):
    def __init__(
        self, step: Step, compiled: dict[str, Any], base: Arrays, masters: dict[str, Master], applied: int
    ) -> None:
        super().__init__(step, compiled, base | {name: master.weight for name, master in masters.items()})
        self.masters = masters
        self.applied = self._replicated(np.int32(applied))  # updates that were not skipped
        for name in masters if step.offloaded else ():
            on_chip = jax.device_put(self.weights[name], step.weights[name].sharding)
            copy = jax.jit(step.working_copy, static_argnums=0, out_shardings=on_chip.sharding)
            self.weights[name] = copy(name, on_chip).block_until_ready()
        running = (step.sums, step.totals)
        zeros = jax.jit(
            lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), running), out_shardings=shardings(running)
        )
        self.sums, self.totals = zeros()

    def _replicated(self, value: np.number) -> Array:
        return jax.make_array_from_callback((), self.step.rate.sharding, lambda _: value)

    def update(self, batch: Batch, rate: np.float32) -> dict[str, Any]:
        """Dispatch a whole update, and only then wait for it. Returns its sums, norm and whether it was applied."""
        for micro_batch in self._micro_batches(batch):
            self.sums, self.totals = self.compiled["accumulate"](self.weights, micro_batch, self.sums, self.totals)
        self.sums, self.totals, totals, stats, self.applied = self.compiled["reduce"](
            self.sums, self.totals, self.applied
        )
        placed_rate = self._replicated(rate)
        for program, names in self.step.apply_groups.items():
            trees: list[dict[str, Any]] = [self.weights, self.masters, self.sums]
            weights, masters, sums = ({name: tree[name] for name in names} for tree in trees)
            if self.step.offloaded:
                weights, masters, sums = self.compiled[program](weights, masters, sums, stats, placed_rate)
            else:
                masters, sums = self.compiled[program](masters, sums, stats, placed_rate)
                weights = {name: master.weight for name, master in masters.items()}
            self.weights |= weights
            self.masters |= masters
            self.sums |= sums
        jax.block_until_ready(self.sums)
        results = jax.device_get(totals | {"grad_norm": stats.norm, "good": stats.is_usable})
        return {name: value if value.ndim else value.item() for name, value in results.items()}
