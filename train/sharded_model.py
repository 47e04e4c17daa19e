"""A model on the chips, with the calls that read it: to measure it, and to sample from it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from data.prompts import Prompt
from data.rows.batch import Batch, Example
from model.sampling.choice import Sampling
from model.sampling.completions import Completion
from train.answers.functions import Score
from train.answers.rollout import Rollout
from train.answers.rollout_worker import RolloutWorker
from train.answers.run_sampler import RunSampler
from train.answers.scoring import Scoring
from train.batches import PackedExamples
from train.console import working
from train.learner import Evaluator, OnLosses, load_classifiers


class ShardedModel:
    """A model that is spread over all hosts.

    Every host makes the same calls with the same arguments, and gets the same results.
    """

    def __init__(self, evaluator: Evaluator, sampler: RunSampler, worker: RolloutWorker) -> None:
        self.evaluator, self.sampler, self._worker = evaluator, sampler, worker
        sampler.weights.arrays = evaluator.weights  # the same dict, which each update changes in place
        self.is_main = worker.cluster.is_main
        self._classifiers = load_classifiers(evaluator.train_step, evaluator.compiled)
        self.on_progress: Callable[[], None] = lambda: None  # called between the parts of long work, which it may stop

    def pack(self, examples: Sequence[Example], first_row: int = 0) -> Batch:
        """This host's micro-batches. Dropout is keyed on each row's number, which counts from `first_row`."""
        train_step = self.evaluator.train_step
        return PackedExamples(examples, train_step).batch(train_step.workload.columns, first_row)

    def log_probs(self, records: Sequence[Example]) -> list[np.ndarray]:
        """For each record, the log-probabilities of its target tokens, or a classifier's logits there."""
        return self.evaluator.log_probs(records)

    def evaluate(self, batches: Iterable[Batch], on_losses: OnLosses = None) -> dict[str, Any]:
        """The objective's sums over all the batches, each divided by its count."""
        return self.evaluator.evaluate(batches, self.on_progress, on_losses)

    def extend(self, answers: Sequence[Completion], sampling: Sampling) -> None:
        """Samples until each answer is done."""
        self.sampler.extend(sampling, answers, self.on_progress)

    def roll_out(self, prompts: Sequence[Prompt], sampling: Sampling, limit: int, seed: int = 0) -> list[Rollout]:
        """An answer to each of the data's prompts, over several turns where it calls tools."""
        return self._worker.roll_out(self.sampler, sampling, prompts, limit, self.on_progress, seed)

    def classify(self, rollouts: Sequence[Rollout], scores: Sequence[Score]) -> None:
        """Has the classifiers among `scores` give the answers their values."""
        for model in (score.classifier for score in scores if score.classifier):
            with working("scoring the answers"):
                model.score(self._classifiers[model.model.stored.pinned], rollouts)
            self.on_progress()

    def score(self, scoring: Scoring, file: epath.Path, position: tuple[int, int] = (0, 0)) -> dict[str, Any]:
        """The mean scores of greedy answers to the held-out prompts. The answers are written to `file`."""
        rollouts = self.roll_out(scoring.prompts, self.sampler.greedy, scoring.limit)
        self.classify(rollouts, scoring.scores)
        return scoring.judge(rollouts, self._worker.cluster, file, position)
