"""What the methods share that train on the model's own answers to the data's prompts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from data.prepare import Corpus
from data.prompts import SEARCHED, Prompt, TrainingPrompts
from data.rows.batch import Batch, Example
from data.rows.packing import Rows
from model.sampling.choice import Sampling
from train.answers.rewards import Rewards
from train.answers.rollout import Rollout
from train.answers.tools import FAILURE
from train.inputs.prepare import Inputs
from train.methods.base import Method
from train.run.state import Run
from train.sharded_model import ShardedModel
from train.trainer import Trainer

SEEDS_OF_A_RUN = 2**32


def training_prompts(inputs: Inputs, rewards: Rewards | None) -> TrainingPrompts:
    """The data's prompts, once it is known that each reward can be called on them."""
    assert isinstance(inputs.corpus, Corpus), "shards hold no prompts"
    prompts = TrainingPrompts(inputs.corpus, inputs.tokenizer)
    if rewards:
        for score in rewards.scores:
            score.check(rewards.key, prompts.spread(SEARCHED), bool(rewards.environments))
    if rewards and rewards.environments:
        for prompt in prompts.spread(SEARCHED):
            rewards.environments.name_for(prompt)
    return prompts


class OnPolicy(Method):
    """A method whose updates are made from `sampled_updates`."""

    def prepare(self, run: Run) -> dict[str, Any]:
        self.prompts = training_prompts(self.inputs, run.rewards)
        if run.runtime.cluster.is_main and not (run.has_past or run.custom.environments):
            trial = Rollout.saying("I do not know.", self.prompts[0], self.inputs.tokenizer)
            for score in run.scoring.scores if run.scoring else ():
                if not score.is_reward:
                    score.check_on_text("eval.scores", trial)
            for score in run.rewards.scores if run.rewards else ():
                score.check_on_text(f"{self.config.objective}.rewards", trial)
        if not run.rewards:
            return {}
        names = [score.name for score in run.rewards.scores]
        return {"data's further columns": self.prompts.fingerprint, "list of rewards": names}

    def sample(self, model: ShardedModel, prompts: Sequence[Prompt], step: int) -> list[Rollout]:
        """An answer to each prompt, from the model's own distribution at the method's temperature."""
        traits, seed = self.config.traits, self.config.seed * SEEDS_OF_A_RUN + step
        return model.roll_out(prompts, Sampling(traits.temperature), traits.max_new_tokens, seed)

    def sampled_updates(self, trainer: Trainer) -> Iterator[list[Rollout]]:
        """For each update that is left, a group of answers to each of its prompts. A group's follow each other."""
        ends, rows = trainer.run.updates.ends, self.inputs.rows
        assert isinstance(rows, Rows)
        for step in range(trainer.step + 1, len(ends)):
            asked = (self.prompts[rows.members(row)[0]] for row in range(ends[step - 1], ends[step]))
            rollouts = self.sample(trainer, [each for each in asked for _ in range(self.config.traits.group)], step)
            trainer.classify(rollouts, trainer.run.rewards.scores if trainer.run.rewards else [])
            yield rollouts

    def pack(self, trainer: Trainer, examples: Sequence[Example]) -> Batch:
        """The rows of the next update. Their numbers leave room for all its answers, so that no dropout is repeated."""
        return trainer.pack(examples, int(trainer.run.updates.ends[trainer.step]) * self.config.traits.group)


def answer_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    tokens = sum(len(rollout.completion.entropies) for rollout in rollouts)
    return {
        "truncated": sum(not rollout.completion.stopped for rollout in rollouts) / len(rollouts),
        "answer_tokens": tokens / len(rollouts),
        "entropy": math.fsum(each for rollout in rollouts for each in rollout.completion.entropies) / tokens,
    }


def tool_metrics(rollouts: Sequence[Rollout]) -> dict[str, float]:
    results = [turn["content"] for rollout in rollouts for turn in rollout.turns if turn["role"] == "tool"]
    unanswered = sum(len(rollout.message.get("tool_calls", ())) for rollout in rollouts)
    calls, failures = len(results) + unanswered, sum(each.startswith(FAILURE) for each in results) + unanswered
    return {"tool_calls": calls / len(rollouts), "tool_failures": failures / max(calls, 1)}
