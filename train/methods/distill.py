"""Distillation: move the student's whole distribution towards a teacher's, on its own answers or on the data's."""

import functools
from collections.abc import Generator
from typing import Any

from etils import epath

from data.prompts import Prompt, held_out_prompts
from data.rows.batch import Batch
from train.config.schema import Config
from train.inputs.prepare import Inputs
from train.methods.base import Method, Update
from train.methods.on_policy import OnPolicy, answer_metrics
from train.methods.sft import StoredRows
from train.objectives import Loss, next_token_loss, per_token_nll
from train.sharded_model import ShardedModel
from train.trainer import Trainer


def loss(config: Config) -> Loss:
    """The next-token loss.

    Under a teacher, the head gives minus the divergence in place of a log-probability. See `model.divergence`.
    """
    return Loss(next_token_loss, token_losses=None if config.traits.samples else per_token_nll)


class OwnAnswers(OnPolicy):
    """The student's answers, for the teacher to correct."""

    def updates(self, trainer: Trainer) -> Generator[Update, None, None]:
        for rollouts in self.sampled_updates(trainer):
            yield Update(self.pack(trainer, [rollout.example for rollout in rollouts]), answer_metrics(rollouts))

    @functools.cached_property
    def _held_out_prompts(self) -> list[Prompt]:
        return held_out_prompts(self.inputs.corpus, self.inputs.tokenizer, self.config.held_out_prompts)

    def held_out(self, model: ShardedModel) -> Generator[Batch, None, None]:
        """The student's answers to the held-out prompts. The draws are the same at every evaluation."""
        yield model.pack([rollout.example for rollout in self.sample(model, self._held_out_prompts, step=0)])

    def held_out_results(self, model: ShardedModel, answers: epath.Path) -> dict[str, Any]:
        results = super().held_out_results(model, answers)
        return results | {"eval_examples": len(self._held_out_prompts)} if results else {}


def method(config: Config, inputs: Inputs) -> Method:
    return OwnAnswers(config, inputs) if config.traits.samples else StoredRows(config, inputs)
