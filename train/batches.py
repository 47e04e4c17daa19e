"""How rows fall to the hosts and to micro-batches, and how examples that are made during a run are packed."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data.rows.batch import Batch, Example
from data.rows.examples import Tokens
from data.rows.loader import NO_COLUMNS, Columns, RowSource, assemble, load
from data.rows.packing import pack
from train.config.updates import MOST_ROWS
from train.step import TrainStep

MICRO_BATCHES_IN_FLIGHT = 4  # in an evaluation


class MicroBatches(Sequence[np.ndarray]):
    """For each group of rows between consecutive `ends`, the row numbers to load: (micro-batches, rows in one).

    Rows go to the shards round-robin, so that a short group keeps them equally busy. -1 is an empty row.
    """

    def __init__(self, ends: np.ndarray, train_step: TrainStep, of_all_hosts: bool = False) -> None:
        self.ends, self.shards, self.micro_rows = ends, train_step.layout.mesh.row_shards, train_step.layout.micro_rows
        by_shard, local = train_step.mesh.devices.reshape(self.shards, -1), set(train_step.mesh.local_devices)
        self.wanted = [shard for shard, devices in enumerate(by_shard) if of_all_hosts or local & set(devices)]

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> np.ndarray:  # type: ignore[override]
        rows = np.arange(self.ends[index], self.ends[index + 1])
        padded = np.pad(rows, (0, -len(rows) % (self.shards * self.micro_rows)), constant_values=-1)
        by_shard = padded.reshape(-1, self.micro_rows, self.shards).swapaxes(1, 2)
        return by_shard[:, self.wanted].reshape(len(by_shard), len(self.wanted) * self.micro_rows)


def rows_of_one_pass(
    rows: RowSource, train_step: TrainStep, of_all_hosts: bool = False, span: range | None = None
) -> MicroBatches:
    span = span or range(rows.per_epoch)
    ends = np.append(span[:: MICRO_BATCHES_IN_FLIGHT * train_step.shapes.batch.row.shape[0]], span.stop)
    return MicroBatches(ends, train_step, of_all_hosts)


def one_pass(
    rows: RowSource, train_step: TrainStep, columns: Columns = NO_COLUMNS, span: range | None = None
) -> Generator[Batch, None, None]:
    """Batches for evaluating `span`, or else an epoch."""
    return load(rows, rows_of_one_pass(rows, train_step, span=span), columns)


class Segment(NamedTuple):
    """A part of a row: an example, or its prompt or its answer alone."""

    ids: np.ndarray
    targets: np.ndarray
    example: int  # the index of the one that it comes from
    first_position: int = 0


def _with_shared_prefixes(examples: Sequence[Example], length: int) -> Iterator[list[Segment]]:
    """Answers after one copy of their prompt, as many as a row holds. Each repeats the prompt's last token."""
    group: list[Segment] = []
    for number, (ids, targets, _) in enumerate(examples):
        cut = int(targets.argmax()) - 1
        has_same_prompt = cut and group and group[-1].first_position and np.array_equal(group[0].ids, ids[:cut])
        if not has_same_prompt or sum(len(each.ids) for each in group) + len(ids) - cut > length:
            if group:
                yield group
            group = [Segment(ids[:cut], targets[:cut], number)] if cut else []
        group.append(Segment(ids[cut:], targets[cut:], number, cut))
    if group:
        yield group


class PackedExamples:
    """Rows for examples that exist only once an update begins. Every host packs all of them, and takes its own rows."""

    def __init__(self, examples: Sequence[Example], train_step: TrainStep) -> None:
        self.length, self._train_step, self._examples = train_step.workload.length, train_step, examples
        if train_step.execution.shares_prefix:
            groups = list(_with_shared_prefixes(examples, self.length))
        else:
            groups = [[Segment(each.ids, each.targets, number)] for number, each in enumerate(examples)]
        if train_step.workload.is_packed:
            lengths = np.array([sum(len(segment.ids) for segment in group) for group in groups], int)
            groups = [[segment for index in row for segment in groups[index]] for row in pack(lengths, self.length)]
        self._rows = groups

    def read(self, rows: Iterable[int]) -> list[list[Tokens]]:
        return [[(segment.ids, segment.targets) for segment in self._rows[row]] for row in rows]

    def sequence_numbers(self, row: int) -> list[int]:
        return [segment.example for segment in self._rows[row]]

    def __len__(self) -> int:
        return len(self._rows)

    def row_numbers(self, of_all_hosts: bool = False) -> np.ndarray:
        return MicroBatches(np.array([0, len(self._rows)]), self._train_step, of_all_hosts)[0]

    def batch(self, columns: Iterable[str], first_row: int = 0) -> Batch:
        """This host's micro-batches, with these of the examples' columns. `first_row` only keys the dropout."""
        request = self.row_numbers()
        batch = assemble(self, {name: [each.column(name) for each in self._examples] for name in columns}, request)
        for place, row in np.ndenumerate(request):
            if row >= 0:
                offsets = np.array([0, *(segment.first_position for segment in self._rows[row])])
                batch.positions[place] += offsets[batch.segments[place]]
                batch.row[place] = (first_row + int(row)) % MOST_ROWS
        return batch

    def by_example(self, rows: Iterable[tuple[int, np.ndarray]]) -> list[np.ndarray]:
        """Each example's values on its target tokens, from rows with a value on each token, after their numbers."""
        found = [np.zeros(0, np.float32)] * len(self._examples)
        for row, values_L in rows:
            start = 0
            for segment in self._rows[row] if row >= 0 else ():
                if segment.targets.any():
                    found[segment.example] = values_L[start : start + len(segment.ids)][segment.targets]
                start += len(segment.ids)
        return found
