"""Arrange examples in rows, so that row n is a pure function of the examples, the seed and n.

The lengths in each row are settled once. Each epoch then reshuffles the rows, and which example of
a given length fills which slot. So all epochs have the same number of rows, and none depends on another.
"""

import bisect
import functools
from collections.abc import Iterable

import numpy as np

from data.errors import DataError
from data.rows.examples import Examples, Tokens, shuffled

# Raise this when any row changes, since a resumed run must see the rows that it would have seen.
VERSION = 1
# Beyond about this many examples, a sample with the same lengths is packed and its rows are repeated.
SAMPLE = 100_000


class Rows:
    version = VERSION

    def __init__(self, examples: Examples, *, length: int, packing: bool, shuffle: bool, seed: int) -> None:
        if (longest := examples.lengths.max(initial=0)) > length:
            raise DataError(
                f"An example of {longest} tokens does not fit a row of {length}. "
                "Keep data.max_length within batch.length."
            )
        self.examples, self.length = examples, length
        self._packing, self._shuffle, self._seed = packing, shuffle, seed
        self._drawn = examples.epoch(seed)
        lengths = examples.lengths[self._drawn]
        if not packing:
            slots, sizes = lengths, np.ones(len(lengths), int)
        elif shuffle:
            slots, sizes = _pack_in_any_order(lengths, length, seed)
        else:
            slots, sizes = _pack(lengths, length)
        self._slots_by_length = self._by_length(slots)
        self._bounds = np.concatenate([[0], np.cumsum(sizes)])
        self._layout = functools.lru_cache(maxsize=2)(self._lay_out)
        self.per_epoch = len(sizes)
        self.tokens = int(lengths.sum())
        self.efficiency = self.tokens / (self.per_epoch * length)

    def members(self, row: int) -> np.ndarray:
        """The indices of the examples in a row, counting rows on through the epochs."""
        epoch, position = divmod(row, self.per_epoch)
        order, filling = self._layout(epoch if self._shuffle else 0)
        return filling[self._bounds[order[position]] : self._bounds[order[position] + 1]]

    def sequence_numbers(self, row: int) -> list[int]:
        """The indices of the sequences in a row. A pair has two."""
        width = 2 if self.examples.pairs else 1
        return [width * member + side for member in self.members(row).tolist() for side in range(width)]

    def read(self, rows: Iterable[int]) -> Iterable[list[Tokens]]:
        """The sequences of each row."""
        return ([each for member in self.members(row) for each in self.examples.sequences(member)] for row in rows)

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows, and the example in each slot."""
        order, drawn = np.arange(self.per_epoch), self._drawn
        if self._shuffle:
            order = shuffled(self.per_epoch, self._seed, "rows", epoch)
            drawn = drawn[shuffled(len(drawn), self._seed, "slots", epoch)]
        filling = np.empty_like(drawn)
        filling[self._slots_by_length] = drawn[self._by_length(self.examples.lengths[drawn])]
        return order, filling

    def _by_length(self, lengths: np.ndarray) -> np.ndarray:
        # NumPy sorts 16-bit integers in linear time.
        return np.argsort(lengths.astype(np.min_scalar_type(self.length)), kind="stable")


def pack(lengths: np.ndarray, length: int) -> list[np.ndarray]:
    """The indices of the sequences in each row."""
    slots, sizes = _pack(lengths, length)
    members = np.empty(len(lengths), int)
    members[np.argsort(slots, kind="stable")] = np.argsort(lengths, kind="stable")
    return np.split(members, np.cumsum(sizes))[:-1]


def _pack_in_any_order(lengths: np.ndarray, length: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    copies = max(1, len(lengths) // SAMPLE)
    slots, sizes = [], []
    for counts, times in zip(np.divmod(np.bincount(lengths), copies), (copies, 1), strict=True):
        sample = np.repeat(np.arange(len(counts)), counts)
        packed, counted = _pack(sample[shuffled(len(sample), seed, "pack")], length)
        slots.append(np.tile(packed, times))
        sizes.append(np.tile(counted, times))
    return np.concatenate(slots), np.concatenate(sizes)


def _pack(lengths: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Fill rows in the given order, closing each with one or two examples of exactly the missing length.

    Returns the lengths of all rows' slots, and how many slots each row has.
    """
    stock = _Stock(lengths, length)
    slots: list[int] = []
    sizes = []
    while stock.available:
        first, room = len(slots), length
        while stock.available and room >= stock.available[0]:
            size = stock.upcoming()
            # Once the next example would leave a gap that nothing fills, look for a better one.
            if room < length and (stock.counts[room] or room - size < stock.available[0]):
                size = stock.best_for(room)
            stock.take(size)
            slots.append(size)
            room -= size
        sizes.append(len(slots) - first)
    return np.array(slots, int), np.array(sizes, int)


class _Stock:
    """The lengths that are still to be packed: a queue from which any length can be taken early."""

    def __init__(self, lengths: np.ndarray, length: int) -> None:
        self.counts = np.bincount(lengths, minlength=length + 1)
        self.available: list[int] = np.flatnonzero(self.counts).tolist()
        self._queue: list[int] = lengths[::-1].tolist()
        self._taken = [0] * (length + 1)

    def upcoming(self) -> int:
        while self._taken[self._queue[-1]]:
            self._taken[self._queue.pop()] -= 1
        return self._queue[-1]

    def take(self, size: int) -> None:
        self._taken[size] += 1
        self.counts[size] -= 1
        if not self.counts[size]:
            del self.available[bisect.bisect_left(self.available, size)]

    def best_for(self, room: int) -> int:
        """An exact fit, else one of the most plentiful pair that fits exactly, else the largest that fits."""
        if self.counts[room]:
            return room
        pairs = self.counts[: room + 1] * self.counts[room::-1]
        if room % 2 == 0 and self.counts[room // 2] == 1:
            pairs[room // 2] = 0
        size = int(pairs.argmax())
        return size if pairs[size] else self.available[bisect.bisect_right(self.available, room) - 1]
