"""KTO's feed: answers that are labelled good or bad."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from data.rows.examples import Tokens
from data.rows.packing import Rows
from train.feeds import Tick, Update
from train.feeds.packed import Packed
from train.learner import Evaluator


def _mismatched(asking: Tokens, answering: Tokens, length: int) -> Tokens:
    """One example's prompt with another's answer, which is cut where the row ends."""
    prompt, start = asking[0][: asking[1].argmax()], answering[1].argmax()
    ids, targets = np.append(prompt, answering[0][start:]), np.append(np.zeros(len(prompt), bool), answering[1][start:])
    return ids[:length], targets[:length]


@dataclass(frozen=True)
class LabelledRows:
    rows: Rows
    are_good: np.ndarray  # for each example


@dataclass(frozen=True)
class Labelled:
    train: LabelledRows
    ends: np.ndarray
    evaluation: LabelledRows | None
    reference: Evaluator

    def _update(self, data: LabelledRows, rows: range, model: Evaluator) -> Update:
        """The baseline is the divergence from the reference on mismatched answers, over the whole update."""
        members = np.concatenate([data.rows.members(row) for row in rows])
        sequences = [data.rows.examples.sequences(member)[0] for member in members]
        pairs = zip(sequences, [sequences[-1], *sequences[:-1]], strict=True)
        others = Packed([_mismatched(*pair, data.rows.length) for pair in pairs], model.step)
        divergence = max(0.0, float((others.log_probs(model) - others.log_probs(self.reference)).sum()) / len(members))
        own = Packed(sequences, model.step, rows.start)
        batch = own.batch(
            len(members),
            reference=own.log_probs(self.reference),
            weights=own.column([1 / targets.sum() for _, targets in sequences]),
            advantages=own.column(np.where(data.are_good[members], 1, -1)),
            baseline=own.column(divergence),
        )
        return Update(batch, {"kl": divergence})

    def updates(self, done: int, learner: Evaluator, tick: Tick) -> Generator[Update, None, None]:
        for start, end in zip(self.ends[done:], self.ends[done + 1 :], strict=False):
            yield self._update(self.train, range(start, end), learner)

    def held_out(self, model: Evaluator, tick: Tick) -> Generator[Any, None, None]:
        """In groups as large as the first update."""
        assert self.evaluation
        rows, size = range(self.evaluation.rows.per_epoch), int(self.ends[1])
        for start in rows[::size]:
            yield self._update(self.evaluation, rows[start : start + size], model).batch
