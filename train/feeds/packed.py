"""Rows for sequences that exist only once an update begins. Every host packs all of them, and takes its own rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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


class Piece(NamedTuple):
    """A segment of a row."""

    tokens: Tokens
    sequence: int  # that it comes from
    first_position: int = 0


def _trees(sequences: Sequence[Tokens], length: int) -> Iterator[list[Piece]]:
    """Answers after one copy of their prompt, as many as a row holds. Each repeats the prompt's last token."""
    tree: list[Piece] = []
    for number, (ids, targets) in enumerate(sequences):
        cut = int(targets.argmax()) - 1
        is_new = not (cut and tree and np.array_equal(tree[0].tokens[0], ids[:cut]) and tree[-1].first_position)
        if is_new or sum(len(piece.tokens[0]) for piece in tree) + len(ids) - cut > length:
            yield from [tree] * bool(tree)
            tree = [Piece((ids[:cut], targets[:cut]), number)] * bool(cut)
        tree.append(Piece((ids[cut:], targets[cut:]), number, cut))
    yield from [tree] * bool(tree)


class Packed:
    """A column is an array of (rows + 1, length). Its last row is the empty one, which pads a micro-batch."""

    def __init__(self, sequences: Sequence[Tokens], step: Step, first_row: int = 0) -> None:
        """`first_row` only keys the dropout."""
        self.length, self._step, self._count = step.workload.length, step, len(sequences)
        alone = ([Piece(each, number)] for number, each in enumerate(sequences))
        trees = list(_trees(sequences, self.length) if step.execution.branches else alone)
        lengths = np.array([sum(len(piece.tokens[0]) for piece in tree) for tree in trees], int)
        self._rows = [[piece for index in row for piece in trees[index]] for row in pack(lengths, self.length)]
        whole = assemble(self, None, np.append(np.arange(len(self._rows)), -1))
        self._owners = np.zeros_like(whole.segments)  # each token's sequence
        for row, pieces in enumerate(self._rows):
            self._owners[row] = np.array([0, *(piece.sequence for piece in pieces)])[whole.segments[row]]
            whole.positions[row] += np.array([0, *(piece.first_position for piece in pieces)])[whole.segments[row]]
        whole.row[:-1] = (whole.row[:-1] + np.int64(first_row)) % MOST_ROWS
        self._whole = whole

    def read(self, rows: Any) -> list[list[Tokens]]:
        return [[piece.tokens for piece in self._rows[row]] for row in rows]

    def column(self, by_sequence: ArrayLike) -> np.ndarray:
        """Each sequence's value, on its target tokens."""
        column, targets = np.zeros_like(self._whole.reference), self._whole.targets
        column[targets] = np.broadcast_to(by_sequence, self._count)[self._owners[targets]]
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
