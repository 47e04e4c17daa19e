"""The arrays of a live run, and the calls that drive `train.step`'s programs over them."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data.loader import Batch
from train.step import Step, Trained, shardings
from train.updates import MicroBatches


def zeros(abstract: Any) -> Any:
    def create() -> Any:
        return jax.tree.map(lambda array: jnp.zeros(array.shape, array.dtype), abstract)

    return jax.jit(create, out_shardings=shardings(abstract))()


def fresh_state(step: Step, starting_weight: Callable[[str], Array]) -> dict[str, Trained]:
    """One weight at a time, so that state bound for host memory never gathers on the chips."""

    def start(name: str) -> Trained:
        weight = starting_weight(name)
        state = Trained(weight, jnp.zeros_like(weight), jnp.zeros_like(weight))
        return jax.block_until_ready(jax.device_put(state, shardings(step.trained[name])))

    return {name: start(name) for name in step.trained}


class Learner:
    def __init__(self, step: Step, compiled: dict[str, Any], trained: dict[str, Trained], applied: int) -> None:
        self.step, self.compiled, self.trained = step, compiled, trained
        self.applied = self._replicated(np.int32(applied))  # updates that were not skipped: Adam's count
        self.weights = {name: state.weight for name, state in trained.items()}
        if step.offloaded:
            for name, abstract in step.weights.items():
                on_chip = jax.device_put(self.weights[name], abstract.sharding)
                self.weights[name] = jnp.array(on_chip, abstract.dtype).block_until_ready()
        self.sums, self.totals = zeros((step.sums, step.totals))

    def _replicated(self, value: np.generic) -> Array:
        return jax.make_array_from_callback((), self.step.rate.sharding, lambda _: value)

    def requests(self, ends: np.ndarray) -> MicroBatches:
        """What this host must load for the groups of rows that lie between consecutive `ends`."""
        layout, mesh = self.step.layout, self.step.mesh
        by_shard = mesh.devices.reshape(layout.mesh.row_shards, -1)
        own = [shard for shard, devices in enumerate(by_shard) if set(devices) & set(mesh.local_devices)]
        return MicroBatches(ends, len(by_shard), layout.micro_rows, own)

    def _micro_batches(self, loaded: Batch) -> Iterator[Batch]:
        def place(abstract: Any, own_rows: np.ndarray) -> Array:
            return jax.make_array_from_process_local_data(abstract.sharding, own_rows, abstract.shape)

        for parts in zip(*loaded, strict=True):
            yield jax.tree.map(place, self.step.batch, Batch(*parts))

    def update(self, loaded: Batch, rate: np.float32) -> dict[str, Any]:
        """Dispatch a whole update, and only then wait for it. Returns its sums, norm and whether it was applied."""
        for batch in self._micro_batches(loaded):
            self.sums, self.totals = self.compiled["accumulate"](self.weights, batch, self.sums, self.totals)
        self.sums, self.totals, found, verdict, self.applied = self.compiled["reduce"](
            self.sums, self.totals, self.applied
        )
        placed_rate = self._replicated(rate)
        for piece, names in self.step.pieces.items():
            weights, trained, sums = (
                {name: tree[name] for name in names} for tree in (self.weights, self.trained, self.sums)
            )
            if self.step.offloaded:
                weights, trained, sums = self.compiled[piece](weights, trained, sums, verdict, placed_rate)
            else:
                trained, sums = self.compiled[piece](trained, sums, verdict, placed_rate)
                weights = {name: state.weight for name, state in trained.items()}
            self.weights |= weights
            self.trained |= trained
            self.sums |= sums
        jax.block_until_ready(self.sums)
        results = jax.device_get(found | {"grad_norm": verdict["grad_norm"], "good": verdict["good"]})
        return {name: value.item() for name, value in results.items()}

    def evaluate(self, loaded: Batch) -> list[dict[str, Any]]:
        """The objective's sums for each micro-batch."""
        return jax.device_get([self.compiled["evaluate"](self.weights, batch) for batch in self._micro_batches(loaded)])
