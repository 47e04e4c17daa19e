"""Reward functions, and the sum of their values. Shapes: P prompts, G answers to each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from train.answers.environments import Environments
from train.answers.functions import UNSCORED, Loader, NoValues, Score, Value, on_main_host
from train.answers.rollout import Rollout
from train.config.methods import REWARDED, RewardConfig
from train.config.schema import Config
from train.errors import ConfigError, TrainingError
from train.hosts.cluster import Cluster


class Rewards(NamedTuple):
    scores: list[Score]
    weights: list[float]
    key: str  # the setting that names them
    environments: Environments | None = None  # that the answers have

    def values(
        self, rollouts: Sequence[Rollout], cluster: Cluster, position: tuple[int, int]
    ) -> dict[str, list[Value]]:
        """Each reward's values.

        Stops the run where a function has no value at all, since the others alone would teach another task.
        """

        def each_function() -> dict[str, list[Value]]:
            try:
                return {score.name: score(rollouts, *position) for score in self.scores}
            except NoValues as error:
                raise TrainingError(
                    f"The reward {error}\nMend that, and run the same command again. For an answer "
                    "that is only bad, it should return a low number."
                ) from None

        return on_main_host(cluster, each_function)

    def total(self, values: Mapping[str, Sequence[Value]]) -> np.ndarray:
        """Each answer's weighted reward. NaN where no function applies, and UNSCORED where any could not score it."""
        each = np.array([values[score.name] for score in self.scores], float)
        is_unscored = (each == UNSCORED).any(0)
        weighted = np.where(each == UNSCORED, 0, each) * np.array(self.weights)[:, None]
        return np.where(is_unscored, UNSCORED, np.where(np.isnan(each).all(0), np.nan, np.nansum(weighted, axis=0)))


def with_groups_lowest(rewards_PG: np.ndarray) -> np.ndarray:
    """The rewards, in which an unscored answer takes the lowest of its group, or none if no other has one."""
    lowest_P1 = np.ma.masked_invalid(rewards_PG).min(1, keepdims=True).filled(np.nan)
    return np.where(rewards_PG == UNSCORED, lowest_P1, rewards_PG)


def load_rewards(
    config: Config, more: Sequence[Any], loader: Loader, environments: Environments | None
) -> Rewards | None:
    """The configuration's rewards, and then `more` from the API."""
    key, stated = f"{config.objective}.rewards", config.traits.rewards
    if stated is None:
        if more:
            raise ConfigError(f"rewards are for objective: {REWARDED}. To only measure them, pass them as scores.")
        return None
    given = [(x.name, x.weight) if isinstance(x, RewardConfig) else (x, 1.0) for x in (*stated, *more)]
    own = (
        [Score(name, source=code, is_known=True) for name, code in environments.reward_sources.items()]
        if environments
        else []
    )
    if not (given or own):
        raise ConfigError(
            f"objective: {config.objective} needs {key}, such as [number_match] or [rewards.py:my_function]."
        )
    scores = [
        dataclasses.replace(each, is_reward=True) for each in loader.scores(key, [*(name for name, _ in given), *own])
    ]
    return Rewards(scores, [weight for _, weight in given] + [1.0] * len(own), key, environments)
