"""A reward model: a head of one output, which learns to score each pair's chosen side above its rejected one.

The loss is Bradley and Terry's, as in TRL's `RewardTrainer`. A row's sequences alternate between the two sides.
Shapes: B rows, L length, P the most pairs that a row could hold.
"""

import functools
import zlib
from typing import Any

import jax
import numpy as np
from etils import epath
from jax import Array

from data.columns import columns_of
from data.prepare import Corpus
from data.rows.batch import Batch, Example
from data.rows.examples import Examples
from train.answers.classes import with_interval
from train.config.schema import Config
from train.inputs.prepare import Inputs
from train.methods.sft import StoredRows
from train.objectives import (
    Loss,
    chosen_side,
    pair_token_weights,
    pair_values_on_tokens,
    rejected_side,
    sequence_sums,
    sum_over_pairs,
)
from train.run.state import Run
from train.sharded_model import ShardedModel


def _losses_and_margins(center: float, logits_BL1: Array, batch: Batch) -> tuple[Array, Array]:
    scores_BQ = sequence_sums(logits_BL1[..., 0], batch.segments)
    chosen_BP, rejected_BP = chosen_side(scores_BQ), rejected_side(scores_BQ)
    wanted_BP = chosen_side(sequence_sums(batch.targets * batch.columns["margin"], batch.segments))
    margins_BP = chosen_BP - rejected_BP
    losses_BP = -jax.nn.log_sigmoid(margins_BP - wanted_BP) + center * (chosen_BP + rejected_BP) ** 2
    return losses_BP, margins_BP


def ranking_loss(center: float, logits_BL1: Array, batch: Batch) -> dict[str, Array]:
    losses_BP, margins_BP = _losses_and_margins(center, logits_BL1, batch)
    return sum_over_pairs(batch, loss=losses_BP, accuracy=margins_BP > 0, margin=margins_BP)


def loss(config: Config) -> Loss:
    center = config.reward.center
    return Loss(
        functools.partial(ranking_loss, center),
        token_weights=pair_token_weights,
        token_losses=lambda logits_BL1, batch: pair_values_on_tokens(
            _losses_and_margins(center, logits_BL1, batch)[0], batch
        ),
    )


class RankedPairs(StoredRows):
    """Stored rows of pairs. A pair's `margin`, if it has one, is the lead that its chosen side should have."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        corpus = inputs.corpus
        assert isinstance(corpus, Corpus), "shards hold no pairs"
        self.columns |= columns_of(corpus.trained_parts, corpus.settings, ["margin"], default=0)
        self.eval_columns |= columns_of(corpus.held_out_parts, corpus.settings, ["margin"], default=0)

    def prepare(self, run: Run) -> dict[str, Any]:
        return {"data's margins": zlib.crc32(np.hstack(self.columns["margin"] + self.eval_columns["margin"]).data)}

    def held_out_results(self, model: ShardedModel, answers: epath.Path) -> dict[str, Any]:
        results = super().held_out_results(model, answers)
        accuracy, held_out = results["eval_accuracy"], self.inputs.corpus.eval
        if self.inputs.is_weighted and isinstance(held_out, Examples):  # the accuracy counts each pair once
            scores = np.concatenate(model.log_probs([Example(*each) for each in held_out]))[:, 0]
            accuracy = float((scores[::2] > scores[1::2]).mean())
        return results | with_interval("eval_accuracy", accuracy, results["eval_examples"])


method = RankedPairs
