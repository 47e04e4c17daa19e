"""Kahneman-Tversky optimisation: learn from single answers that are labelled good or bad.

Shapes: B rows, L length.
"""

import functools
import itertools
import logging
import zlib
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from jax import Array

from data.columns import labels_of
from data.prepare import Corpus
from data.prompts import SEARCHED
from data.rows.batch import WEIGHTS, Batch, Example
from data.rows.packing import Rows
from train.config.schema import Config
from train.console import ABOUT_THE_MODEL
from train.errors import ConfigError
from train.methods.base import Method, Update
from train.objectives import Loss, sequence_token_weights, sequence_weights, sums_on_tokens
from train.run.state import Run
from train.sharded_model import ShardedModel
from train.trainer import Trainer

log = logging.getLogger(__name__)

RARE_LABEL = 0.25
MOST_ALONE = 1 / 3  # of the updates may have a single example, as an epoch's last can


def kto_loss(beta: float, log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    """KTO's loss and metrics. The column `sign` is 1 for a good answer and -1 for a bad one."""
    log_ratios_BL = sums_on_tokens(log_probs_BL - batch.columns["reference"], batch.segments)
    gains_BL = batch.columns["sign"] * beta * (log_ratios_BL - batch.columns["baseline"])
    weights_BL = sequence_token_weights(batch)
    return {
        "loss": (weights_BL * jax.nn.sigmoid(-gains_BL)).sum(),
        "count": sequence_weights(batch).sum(),
        "reward_accuracy": (weights_BL * (gains_BL > 0)).sum(),
    }


def loss(config: Config) -> Loss:
    return Loss(
        functools.partial(kto_loss, config.kto.beta),
        token_weights=sequence_token_weights,
        accuracy_mask=lambda batch: batch.targets & (batch.columns["sign"] > 0),
    )


def _mismatched(asking: Example, answering: Example, length: int) -> Example:
    """One example's prompt with another's answer, which is cut where the row ends."""
    prompt, start = asking.ids[: asking.targets.argmax()], answering.targets.argmax()
    ids = np.append(prompt, answering.ids[start:])
    targets = np.append(np.zeros(len(prompt), bool), answering.targets[start:])
    return Example(ids[:length], targets[:length])


def _check_updates(rows: Rows, ends: list[int]) -> None:
    """Refuse a run in which too many updates have only one example.

    The baseline gives each prompt another example's answer. With its own, the loss would never move.
    """
    alone = sum(end - start == 1 and len(rows.members(start)) == 1 for start, end in itertools.pairwise(ends))
    if alone > MOST_ALONE * (len(ends) - 1):
        raise ConfigError(
            f"objective: kto needs several examples in an update, and {alone:,} of the first {len(ends) - 1:,} have "
            "one. Raise batch.global_rows."
        )


class LabelledAnswers(Method):
    def prepare(self, run: Run) -> dict[str, Any]:
        corpus, rows = self.inputs.corpus, self.inputs.rows
        assert isinstance(corpus, Corpus) and isinstance(rows, Rows)
        self.are_good = labels_of(corpus.trained_parts, corpus.settings)
        self.are_held_out_good = labels_of(corpus.held_out_parts, corpus.settings)
        if min(good := self.are_good.mean(), 1 - good) < RARE_LABEL:
            log.warning(
                "%.0f%% of the answers are labelled good. KTO learns best from about as many of each.",
                100 * good,
                extra=ABOUT_THE_MODEL,
            )
        if not run.has_past:
            _check_updates(rows, run.updates.ends[: SEARCHED + 1].tolist())
        return {"data's labels": [zlib.crc32(each.tobytes()) for each in (self.are_good, self.are_held_out_good)]}

    def _update(self, trainer: Trainer, data: Any, are_good: np.ndarray, rows: range) -> Update:
        """One update's batch, with its baseline.

        The baseline is the divergence from the reference on mismatched answers, over the whole update.
        """
        assert isinstance(data, Rows) and trainer.reference
        members = np.concatenate([data.members(row) for row in rows])
        own = [Example(*data.examples.sequences(member)[0]) for member in members]
        mismatched = [_mismatched(each, own[number - 1], data.length) for number, each in enumerate(own)]
        both = zip(trainer.log_probs(mismatched), trainer.reference.log_probs(mismatched), strict=True)
        log_ratios = np.array([(ours - theirs).sum() for ours, theirs in both])
        weights = [data.examples.target_weights(member) for member in members]
        shares = np.array([each.mean() for each in weights])
        baseline = max(0.0, float(log_ratios @ shares / (shares.sum() or 1)))
        examples = [
            each._replace(
                columns={"reference": reference, "sign": 1 if is_good else -1, "baseline": baseline, WEIGHTS: weight}
            )
            for each, reference, is_good, weight in zip(
                own, trainer.reference.log_probs(own), are_good[members], weights, strict=True
            )
        ]
        return Update(trainer.pack(examples, rows.start), {"kl": baseline})

    def updates(self, trainer: Trainer) -> Generator[Update, None, None]:
        for start, end in itertools.pairwise(trainer.run.updates.ends[trainer.step :].tolist()):
            yield self._update(trainer, self.inputs.rows, self.are_good, range(start, end))

    def held_out(self, model: ShardedModel) -> Generator[Batch, None, None]:
        """The held-out rows, in groups as large as the first update."""
        assert isinstance(model, Trainer) and self.inputs.eval_rows, "only a run holds the reference"
        rows, size = range(self.inputs.eval_rows.per_epoch), int(model.run.updates.ends[1])
        for start in rows[::size]:
            yield self._update(model, self.inputs.eval_rows, self.are_held_out_good, rows[start : start + size]).batch


method = LabelledAnswers
