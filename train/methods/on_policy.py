"""What the methods share that train on the model's own answers to the data's prompts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from data.prepare import Corpus
from data.questions import SEARCHED, Question, Questions
from data.rows.batch import Batch, Example
from data.rows.packing import Rows
from model.sampling.choice import Sampling
from train.answers.reply import Reply
from train.answers.rewards import Rewards
from train.answers.tools import FAILURE
from train.inputs.prepare import Inputs
from train.methods.base import Method
from train.run.opening import Run
from train.sharded_model import ShardedModel
from train.trainer import Trainer

SEEDS_OF_A_RUN = 2**32


def training_prompts(inputs: Inputs, rewards: Rewards | None) -> Questions:
    """The data's prompts, once it is known that each reward can be called on them."""
    assert isinstance(inputs.corpus, Corpus), "shards hold no prompts"
    prompts = Questions(inputs.corpus, inputs.tokenizer)
    if rewards:
        for score in rewards.scores:
            score.check(rewards.key, prompts.spread(SEARCHED))
    return prompts


class OnPolicy(Method):
    """A method whose updates are made from `sampled_updates`."""

    def prepare(self, run: Run) -> dict[str, Any]:
        self.prompts = training_prompts(self.inputs, run.rewards)
        if run.runtime.cluster.is_main and not run.has_past:
            trial = Reply.saying("I do not know.", self.prompts[0], self.inputs.tokenizer)
            for score in run.scoring.scores if run.scoring else ():
                if not score.is_reward:
                    score.check_on_text("eval.scores", trial)
            for score in run.rewards.scores if run.rewards else ():
                score.check_on_text(f"{self.config.objective}.rewards", trial)
        if not run.rewards:
            return {}
        names = [score.name for score in run.rewards.scores]
        return {"data's further columns": self.prompts.fingerprint, "list of rewards": names}

    def sample(self, model: ShardedModel, questions: Sequence[Question], step: int) -> list[Reply]:
        """An answer to each, from the model's own distribution at the method's temperature."""
        traits, seed = self.config.method, self.config.seed * SEEDS_OF_A_RUN + step
        return model.rollouts(questions, Sampling(traits.temperature), traits.max_new_tokens, seed)

    def sampled_updates(self, trainer: Trainer) -> Iterator[list[Reply]]:
        """For each update that is left, a group of answers to each of its prompts. A group's follow each other."""
        ends, rows = trainer.run.updates.ends, self.inputs.rows
        assert isinstance(rows, Rows)
        for step in range(trainer.step + 1, len(ends)):
            asked = (self.prompts[rows.members(row)[0]] for row in range(ends[step - 1], ends[step]))
            yield self.sample(trainer, [each for each in asked for _ in range(self.config.method.group)], step)

    def pack(self, trainer: Trainer, examples: Sequence[Example]) -> Batch:
        """The rows of the next update. Their numbers leave room for all its answers, so that no dropout is repeated."""
        return trainer.pack(examples, int(trainer.run.updates.ends[trainer.step]) * self.config.method.group)


def answer_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    tokens = sum(len(reply.answer.entropies) for reply in replies)
    return {
        "truncated": sum(not reply.answer.stopped for reply in replies) / len(replies),
        "answer_tokens": tokens / len(replies),
        "entropy": math.fsum(each for reply in replies for each in reply.answer.entropies) / tokens,
    }


def tool_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    results = [turn["content"] for reply in replies for turn in reply.turns if turn["role"] == "tool"]
    unanswered = sum(len(reply.message.get("tool_calls", ())) for reply in replies)
    calls, failures = len(results) + unanswered, sum(each.startswith(FAILURE) for each in results) + unanswered
    return {"tool_calls": calls / len(replies), "tool_failures": failures / max(calls, 1)}
