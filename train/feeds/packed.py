"""Rows for sequences that exist only once an update begins. Every host packs all of them, and takes its own rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data.rows.batch import Batch
from data.rows.examples import Tokens
from data.rows.loader import assemble
from data.rows.packing import pack
from train.config.updates import MOST_ROWS
from train.feeds.stored import MicroBatches
from train.learner import Evaluator
from train.objectives import WeightedBatch
from train.step import Step


class Packed:
    """A column is an array of (rows + 1, length). Its last row is the empty one, which pads a micro-batch."""

    def __init__(self, sequences: Sequence[Tokens], step: Step, first_row: int = 0) -> None:
        """`first_row` only keys the dropout."""
        self.length, self._step, self._sequences = step.workload.length, step, sequences
        self._rows = pack(np.array([len(ids) for ids, _ in sequences], int), self.length)
        whole = assemble(self, None, np.append(np.arange(len(self._rows)), -1))
        self._whole = whole._replace(
            row=np.where(whole.row < 0, -1, (whole.row + np.int64(first_row)) % MOST_ROWS).astype(np.int32)
        )

    def read(self, rows: Any) -> list[list[Tokens]]:
        return [[self._sequences[member] for member in self._rows[row]] for row in rows]

    def column(self, by_sequence: ArrayLike) -> np.ndarray:
        """Each sequence's value, on its target tokens."""
        values, column = np.broadcast_to(by_sequence, len(self._sequences)), np.zeros_like(self._whole.reference)
        for row, members in enumerate(self._rows):
            column[row] = np.where(self._whole.targets[row], values[members][self._whole.segments[row] - 1], 0)
        return column

    def _numbers(self, of_all_hosts: bool = False) -> np.ndarray:
        return MicroBatches(np.array([0, len(self._rows)]), self._step, of_all_hosts)[0]

    def batch(self, count: float = 0, **columns: np.ndarray) -> Batch | WeightedBatch:
        """This host's micro-batches. Columns that are not given are 0."""
        whole: Any = self._whole
        if isinstance(self._step.batch, WeightedBatch):
            counts = np.zeros(len(whole.row), np.float32)
            counts[:-1][:1] = count
            whole = WeightedBatch._make([*whole, *[whole.reference] * 3, counts])._replace(**columns)
        return type(whole)(*(column[self._numbers()] for column in whole))

    def log_probs(self, model: Evaluator) -> np.ndarray:
        """A column with each target token's."""
        column = np.zeros_like(self._whole.reference)
        for rows, found in zip(self._numbers(of_all_hosts=True), model.forward([self.batch()]), strict=True):
            column[rows] = found.log_probs_BL
        return column
