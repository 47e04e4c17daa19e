"""Held-out prompts, answered greedily and scored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from etils import epath

from data.questions import Question, held_out_questions
from train import console
from train.answers.answerer import Answerer
from train.answers.functions import Score, Value, mean, values_of
from train.answers.rewards import Rewards
from train.answers.rollouts import Rollouts
from train.answers.saved import write_answers
from train.config.schema import Config
from train.errors import ConfigError
from train.inputs.prepare import Inputs
from train.step import Arrays


@dataclass(frozen=True)
class Scoring:
    scores: list[Score]
    rewards: Rewards | None  # whose functions are among the scores
    questions: list[Question]
    limit: int  # of new tokens

    def run(
        self,
        rollouts: Rollouts,
        answerer: Answerer,
        weights: Arrays,
        file: epath.Path,
        tick: Callable[[], None],
        position: tuple[int, int] = (0, 0),
    ) -> dict[str, Value]:
        """Each score's mean, on every host. `position` is the update and the run's number of them."""
        replies = rollouts.answer(answerer, weights, self.questions, self.limit, tick)
        values = values_of(self.scores, replies, rollouts.cluster, position)
        if self.rewards:
            values |= {"reward": [None if np.isnan(x) else float(x) for x in self.rewards.total(values)]}
        if rollouts.cluster.is_first:
            saved = [each.saved({name: x[index] for name, x in values.items()}) for index, each in enumerate(replies)]
            write_answers(file, saved)
        if cut := sum(not reply.answer.stopped for reply in replies):
            console.say(
                f"{cut:,} of {len(replies):,} held-out answers were cut at the limit of {self.limit} new tokens."
            )
        return {f"eval_{name}": mean(each) for name, each in values.items()}


def with_rewards(scores: list[Score], rewards: Rewards | None) -> list[Score]:
    """A reward is also a score, whether or not it is named as one."""
    return list({score.name: score for score in (*scores, *(rewards.scores if rewards else ()))}.values())


def prepare_scoring(config: Config, scores: list[Score], rewards: Rewards | None, inputs: Inputs) -> Scoring | None:
    if not (scores := with_rewards(scores, rewards)) or config.data.eval is None:
        return None
    asks_for_calls = Score("tool_match", None) in scores and not config.method.samples
    if not inputs.corpus.held_out_parts:
        raise ConfigError("eval.scores needs held-out records, which shards do not keep. Name a file as data.eval.")
    if not (questions := held_out_questions(inputs.corpus, inputs.tokenizer, config.eval.prompts, asks_for_calls)):
        raise ConfigError("eval.scores needs prompts with answers in data.eval, which holds none. Remove the scores.")
    for score in scores:
        score.check("grpo.rewards, on data.eval" if rewards and score in rewards.scores else "eval.scores", questions)
    return Scoring(scores, rewards, questions, config.eval.max_new_tokens)
