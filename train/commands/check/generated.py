"""Updates on generated rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from data.rows.batch import Batch
from train.batches import MicroBatches
from train.learner import Learner


def packed_rows(count: int, length: int, vocab_size: int) -> Batch:
    """Rows of three examples and a little padding. Every token but an example's first is a target."""
    random, index = np.random.default_rng(0), np.arange(length)
    starts_B3 = np.sort(random.integers(1, length - 4, size=(count, 3)) * [0, 1, 1])
    segments = (index >= starts_B3[..., None]).sum(1)
    positions = index - np.take_along_axis(starts_B3, segments - 1, axis=1)
    tokens = random.integers(vocab_size, size=(count, length))
    tokens, segments, positions = (
        np.where(index < length - 2, x, 0).astype("i") for x in (tokens, segments, positions)
    )
    return Batch(tokens, segments, positions, positions > 0, np.arange(count, dtype="i"), {})


def repeated_updates(learner: Learner, rows: Batch, count: int, rate: float) -> Iterator[dict[str, Any]]:
    request = MicroBatches(np.array([0, len(rows.row)]), learner.train_step)[0]
    loaded = rows.map(lambda part: np.concatenate([part, np.zeros_like(part[:1])])[request])  # -1 is an empty row
    for _ in range(count):
        yield learner.update(loaded, np.float32(rate))
