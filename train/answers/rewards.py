"""From reward functions to advantages, and warnings when they teach little. Shapes: P prompts, G answers to each."""

import dataclasses
import logging
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from train.answers.functions import UNSCORED, Loader, NoValues, Score, Value, on_first_host
from train.answers.reply import Reply
from train.config.schema import Config, RewardConfig
from train.console import ABOUT_THE_MODEL
from train.errors import ConfigError, TrainingError
from train.hosts.cluster import Cluster

log = logging.getLogger(__name__)

SPREAD_FLOOR = 1e-4  # as in TRL
JUDGED_UPDATES, MOST = 5, 0.5


class Rewards(NamedTuple):
    scores: list[Score]
    weights: list[float]

    def values(self, replies: Sequence[Reply], cluster: Cluster, position: tuple[int, int]) -> dict[str, list[Value]]:
        """Stops the run where a function has no value at all, since the others alone would teach another task."""

        def each_function() -> dict[str, list[Value]]:
            try:
                return {score.name: score(replies, *position) for score in self.scores}
            except NoValues as error:
                raise TrainingError(
                    f"The reward {error}\nMend that, and run the same command again. For an answer "
                    "that is only bad, it should return a low number."
                ) from None

        return on_first_host(cluster, each_function)

    def total(self, values: Mapping[str, Sequence[Value]]) -> np.ndarray:
        """For each answer. NaN where no function applies, and UNSCORED where any could not score it."""
        each = np.array([values[score.name] for score in self.scores], float)
        is_unscored = (each == UNSCORED).any(0)
        weighted = np.where(each == UNSCORED, 0, each) * np.array(self.weights)[:, None]
        return np.where(is_unscored, UNSCORED, np.where(np.isnan(each).all(0), np.nan, np.nansum(weighted, axis=0)))


def with_groups_lowest(rewards_PG: np.ndarray) -> np.ndarray:
    """An answer that cannot be scored takes the lowest reward of its group, or none if no other has one."""
    lowest_P1 = np.ma.masked_invalid(rewards_PG).min(1, keepdims=True).filled(np.nan)
    return np.where(rewards_PG == UNSCORED, lowest_P1, rewards_PG)


def load_rewards(config: Config, more: Sequence[Any], loader: Loader) -> Rewards | None:
    """`more` are the API's."""
    if config.objective != "grpo":
        if more:
            raise ConfigError("rewards are for objective: grpo. To only measure them, pass them as scores.")
        return None
    given = [(x.name, x.weight) if isinstance(x, RewardConfig) else (x, 1.0) for x in (*config.grpo.rewards, *more)]
    if not given:
        raise ConfigError("objective: grpo needs grpo.rewards, such as [number_match] or [rewards.py:my_function].")
    scores = loader.scores("grpo.rewards", [name for name, _ in given])
    return Rewards([dataclasses.replace(each, is_reward=True) for each in scores], [weight for _, weight in given])


def advantages(rewards_PG: np.ndarray, are_scaled: bool) -> tuple[np.ndarray, np.ndarray]:
    """And each group's standard deviation. An answer with no reward is left out of both, and has no advantage."""
    known_PG = np.ma.masked_invalid(rewards_PG)
    # Equal rewards must give exactly 0, which their rounded mean need not.
    is_flat_P1 = (known_PG.max(1, keepdims=True) == known_PG.min(1, keepdims=True)).filled(True)
    centred_PG = np.where(is_flat_P1, 0, (known_PG - known_PG.mean(1, keepdims=True)).filled(0))
    spreads_P = np.sqrt((centred_PG**2).sum(1) / (known_PG.count(1) - 1).clip(1))
    return centred_PG / (spreads_P[:, None] + SPREAD_FLOOR) if are_scaled else centred_PG, spreads_P


class RewardHealth:
    """Warns once of each usual reason for a reward that stays flat, and stops a run that has none."""

    def __init__(self, steps: int) -> None:
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=min(steps, JUDGED_UPDATES))
        self._unsaid, self._low, self._high = {"flat_groups", "truncated", "tool_failures"}, np.inf, -np.inf

    def _is_new_problem(self, name: str) -> bool:
        is_common = (
            len(self._recent) == self._recent.maxlen and statistics.fmean(x.get(name, 0) for x in self._recent) > MOST
        )
        if is_new := is_common and name in self._unsaid:
            self._unsaid.remove(name)
        return is_new

    def note(self, metrics: Mapping[str, Any], rewards_PG: np.ndarray) -> None:
        self._recent.append(metrics)
        self._low, self._high = np.nanmin([self._low, *rewards_PG.flat]), np.nanmax([self._high, *rewards_PG.flat])
        if len(self._recent) == self._recent.maxlen and all(each["reward"] is None for each in self._recent):
            raise TrainingError(
                f"No answer of the last {len(self._recent)} updates has a reward: a function gave "
                "-inf, or all gave None. "
                "Mend them, and run the same command again."
            )
        if self._is_new_problem("tool_failures"):
            log.warning(
                "Most tool calls fail or get no reply. Check the functions, and that grpo.max_new_tokens has room for "
                "their replies. The output's answers/ folder has some of the calls.",
                extra=ABOUT_THE_MODEL,
            )
        if self._is_new_problem("truncated"):
            log.warning(
                "Most answers are cut at grpo.max_new_tokens, so the rewards judge unfinished text. "
                "Raise it, or ask for shorter answers in the prompt.",
                extra=ABOUT_THE_MODEL,
            )
        if self._is_new_problem("flat_groups"):
            log.warning(
                "In most groups all answers get the same reward, which teaches nothing. %s",
                self._cause(metrics),
                extra=ABOUT_THE_MODEL,
            )

    def _cause(self, metrics: Mapping[str, Any]) -> str:
        if metrics["reward_failures"] > MOST:
            return "Most answers cannot be scored. Give those a low reward of their own, in place of failing."
        if self._low >= self._high:
            return (
                "No answer has yet differed from another in its reward. Try the functions with `podtune preview`, "
                "give partial credit, or fine-tune on some examples first."
            )
        if (metrics["reward"] or 0) > (self._low + self._high) / 2:
            return "The rewards are high, so the model has learned these prompts. Stop, or give it harder ones."
        return "The rewards are low. Give partial credit or easier prompts, or raise grpo.group or grpo.temperature."
