"""The feed of stored rows, and which rows of an update fall to this host."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from data.rows.batch import Batch
from data.rows.loader import RowSource, load
from train.feeds import Tick, Update
from train.learner import Evaluator
from train.step import Step

MICRO_BATCHES_IN_FLIGHT = 4  # in an evaluation


class MicroBatches(Sequence[np.ndarray]):
    """For each group of rows between consecutive `ends`, the row numbers to load: (micro-batches, rows in one).

    Rows go to the shards round-robin, so that a short group keeps them equally busy. -1 is an empty row.
    """

    def __init__(self, ends: np.ndarray, step: Step, of_all_hosts: bool = False) -> None:
        self.ends, self.shards, self.micro_rows = ends, step.layout.mesh.row_shards, step.layout.micro_rows
        by_shard, local = step.mesh.devices.reshape(self.shards, -1), set(step.mesh.local_devices)
        self.wanted = [shard for shard, devices in enumerate(by_shard) if of_all_hosts or local & set(devices)]

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> np.ndarray:  # type: ignore[override]
        rows = np.arange(self.ends[index], self.ends[index + 1])
        padded = np.pad(rows, (0, -len(rows) % (self.shards * self.micro_rows)), constant_values=-1)
        by_shard = padded.reshape(-1, self.micro_rows, self.shards).swapaxes(1, 2)
        return by_shard[:, self.wanted].reshape(len(by_shard), len(self.wanted) * self.micro_rows)


@dataclass(frozen=True)
class StoredRows:
    """A feed of packed rows from the token cache or from shards."""

    rows: RowSource
    ends: np.ndarray  # update n has the rows from ends[n - 1] up to ends[n]
    references: np.ndarray | None = None
    eval_rows: RowSource | None = None
    eval_references: np.ndarray | None = None

    def updates(self, done: int, learner: Evaluator, tick: Tick) -> Generator[Update, None, None]:
        with contextlib.closing(
            load(self.rows, MicroBatches(self.ends[done:], learner.step), self.references)
        ) as batches:
            yield from map(Update, batches)

    def held_out(self, model: Evaluator, tick: Tick) -> Generator[Batch, None, None]:
        assert self.eval_rows
        return one_pass(self.eval_rows, model.step, self.eval_references)


def one_pass(
    rows: RowSource, step: Step, references: np.ndarray | None = None, span: range | None = None
) -> Generator[Batch, None, None]:
    """Batches for evaluating `span`, or else an epoch."""
    span = span or range(rows.per_epoch)
    ends = np.append(span[:: MICRO_BATCHES_IN_FLIGHT * step.batch.row.shape[0]], span.stop)
    return load(rows, MicroBatches(ends, step), references)
