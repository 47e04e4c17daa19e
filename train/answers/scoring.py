"""Held-out prompts, answered greedily and scored."""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from etils import epath

from data.prompts import Prompt, held_out_prompts
from data.rows.columns import is_among
from data.text.messages import Message, reasoning
from train.answers.functions import Score, Value, mean, on_main_host, with_lowest
from train.answers.rewards import Rewards
from train.answers.rollout import Rollout
from train.answers.saved import write_answers
from train.config.schema import Config
from train.errors import ConfigError
from train.hosts.cluster import Cluster
from train.inputs.prepare import Inputs


@dataclass(frozen=True)
class Scoring:
    scores: list[Score]
    rewards: Rewards | None  # whose functions are among the scores
    prompts: list[Prompt]
    limit: int  # of new tokens
    is_private: bool  # the data, and so the files of answers

    @property
    def size(self) -> tuple[int, int]:
        """How many answers an evaluation scores, and their limit in tokens."""
        return len(self.prompts), self.limit

    def judge(
        self, rollouts: list[Rollout], cluster: Cluster, file: epath.Path, position: tuple[int, int]
    ) -> dict[str, Value]:
        """Each score's mean, on every host. `position` is the update and the run's number of them."""
        values = on_main_host(cluster, lambda: {x.name: x.or_nothing(rollouts, *position) for x in self.scores})
        if self.rewards:
            values |= {"reward": [None if np.isnan(x) else float(x) for x in self.rewards.total(values)]}
        values = {name: with_lowest(each) for name, each in values.items()}
        if cluster.is_main:
            saved = [each.saved({name: x[index] for name, x in values.items()}) for index, each in enumerate(rollouts)]
            write_answers(file, saved, self.is_private)
        truncated = sum(not rollout.completion.stopped for rollout in rollouts) / len(rollouts)
        results: dict[str, Value] = {}
        for name, each in values.items():
            results |= {f"eval_{name}": mean(each), f"eval_{name}_examples": sum(x is not None for x in each)}
        return results | {"eval_truncated": truncated, "eval_truncated_examples": len(rollouts)}

    @property
    def evidence(self) -> dict[str, int]:
        """For each metric, a checksum of all that its value depends on besides the weights."""
        asked = [[each.ids, each.expected, each.columns] for each in self.prompts]
        shared = zlib.crc32(json.dumps([self.limit, asked], default=str).encode())
        found = {f"eval_{score.name}": zlib.crc32(score.source.encode(), shared) for score in self.scores}
        if self.rewards:
            parts = [found[f"eval_{score.name}"] for score in self.rewards.scores]
            found["eval_reward"] = zlib.crc32(str([parts, self.rewards.weights]).encode())
        return found


def with_rewards(scores: list[Score], rewards: Rewards | None) -> list[Score]:
    """The scores and the rewards: a reward is also a score, whether or not it is named as one."""
    return list({score.name: score for score in (*scores, *(rewards.scores if rewards else ()))}.values())


def reads_column(
    scores: list[Score], rewards: Rewards | None, of_objective: Sequence[str] = ()
) -> Callable[[str], bool]:
    """A test of whether one of these functions, or the objective, reads a column of the data."""
    return lambda column: is_among(column, of_objective) or any(x.reads(column) for x in with_rewards(scores, rewards))


def written(message: Message) -> str:
    """A message's text, as a model might have written it."""
    thought = f"<think>{reasoning(message)}</think>" if reasoning(message) else ""
    calls = (f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
    return thought + message["content"] + "".join(calls)


def prepare_scoring(config: Config, scores: list[Score], rewards: Rewards | None, inputs: Inputs) -> Scoring | None:
    if not (scores := with_rewards(scores, rewards)) or config.data.eval is None:
        return None
    asks_for_calls = Score("tool_match") in scores and not config.traits.samples
    if not inputs.corpus.held_out_parts:
        raise ConfigError("eval.scores needs held-out records, which shards do not keep. Name a file as data.eval.")
    if not (prompts := held_out_prompts(inputs.corpus, inputs.tokenizer, config.held_out_prompts, asks_for_calls)):
        raise ConfigError("eval.scores needs prompts with answers in data.eval, which holds none. Remove the scores.")
    for score in scores:
        score.check(
            f"{rewards.key}, on data.eval" if rewards and score in rewards.scores else "eval.scores",
            prompts,
            bool(rewards and rewards.environments),
        )
    expected = (each.expected for each in prompts if each.expected)
    longest = max((len(inputs.tokenizer.encode(written(each))) for each in expected), default=0)
    return Scoring(scores, rewards, prompts, config.answer_limit(longest), inputs.corpus.is_private)
