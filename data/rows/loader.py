"""Assemble requested rows into arrays, ahead of the training loop."""

import functools
from collections.abc import Generator, Iterable, Sequence
from typing import Protocol

import grain
import numpy as np

from data.rows.batch import Batch
from data.rows.examples import Tokens
from data.rows.packing import Rows

PREFETCH = 4


class Readable(Protocol):
    length: int

    def read(self, rows: Iterable[int]) -> Iterable[list[Tokens]]: ...


class RowSource(Readable, Protocol):
    """Rows that are packed from the token cache, or streamed from shards. Row n is a pure function of n."""

    per_epoch: int
    tokens: int  # in an epoch
    efficiency: float

    @property
    def version(self) -> int | str: ...


def load(
    rows: RowSource, requests: Sequence[np.ndarray], references: np.ndarray | None = None, *, threads: int = 1
) -> Generator[Batch, None, None]:
    """A batch for each request, an array of row numbers in which -1 asks for a row of padding.

    `references` has a score for each sequence of each example.
    """
    if not len(requests):
        return
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=PREFETCH if threads else 0)
    dataset = grain.MapDataset.source(requests).map(functools.partial(assemble, rows, references))
    batches = iter(dataset.to_iter_dataset(options))
    try:
        yield from batches
    finally:
        batches.close()


def assemble(rows: Readable, references: np.ndarray | None, request: np.ndarray) -> Batch:
    """Each array has the request's shape, and then the length of a row."""
    shape = (*request.shape, rows.length)
    tokens, segments, positions = np.zeros((3, *shape), np.int32)
    batch = Batch(tokens, segments, positions, np.zeros(shape, bool), request.astype(np.int32), np.zeros(shape, "f"))
    counting = np.arange(rows.length, dtype=np.int32)
    places = [place for place, row in np.ndenumerate(request) if row >= 0]
    for place, sequences in zip(places, rows.read(request[request >= 0].tolist()), strict=True):
        start = 0
        for segment, (ids, targets) in enumerate(sequences, 1):
            span = (*place, slice(start, start + len(ids)))
            batch.tokens[span] = ids
            batch.segments[span] = segment
            batch.positions[span] = counting[: len(ids)]
            batch.targets[span] = targets
            start += len(ids)
        if references is not None:
            assert isinstance(rows, Rows), "only the token cache has pairs"
            scores = references[rows.members(int(request[place]))].ravel()
            batch.reference[place][: len(scores)] = scores
    return batch
