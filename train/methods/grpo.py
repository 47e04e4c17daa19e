"""Group relative policy optimisation: make the answers that beat their group's mean reward likelier.

Shapes: B rows, L length, P prompts, G answers to each, N all the answers of an update.
"""

import functools
import logging
import math
import statistics
from collections import deque
from collections.abc import Generator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data.rows.batch import Batch
from train.answers.functions import UNSCORED, mean, with_lowest
from train.answers.rewards import with_groups_lowest
from train.answers.rollout import Rollout
from train.answers.saved import SAMPLED, ScoredAnswer, answers_file, write_answers
from train.config.methods import GrpoConfig
from train.config.schema import Config
from train.console import ABOUT_THE_MODEL
from train.errors import TrainingError
from train.methods.base import Update
from train.methods.on_policy import OnPolicy, answer_metrics, tool_metrics
from train.objectives import Loss, sums_on_tokens
from train.trainer import Trainer

log = logging.getLogger(__name__)

USUAL_RATIO_LIMITS = (0.8, 1.2)
RATIO_LIMITS = {"cispo": (0, 5.0), "gspo": (1 - 3e-4, 1 + 4e-4)}  # from their papers
STD_EPS = 1e-4  # as in TRL
SAVED_MOMENTS = 12  # in a run, at which a group's best and worst answer are kept for the report
JUDGED_UPDATES, WARNING_SHARE = 5, 0.5  # a problem is warned of when it affects most answers of so many updates


def _token_weights(batch: Batch) -> Array:
    return jnp.where(batch.targets, batch.columns["weight"], 0)


def policy_loss(settings: GrpoConfig, log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    weights_BL, advantages_BL = _token_weights(batch), batch.columns["advantage"]
    # With one iteration, the weights that sampled are the present ones.
    old_BL = batch.columns["old_log_probs"] if settings.iterations > 1 else jax.lax.stop_gradient(log_probs_BL)
    log_ratios_BL = log_probs_BL - old_BL
    if settings.loss == "gspo":
        ratios_BL = jnp.exp(sums_on_tokens(weights_BL * log_ratios_BL, batch.segments))
    else:
        ratios_BL = jnp.exp(log_ratios_BL)
    low, high = RATIO_LIMITS.get(settings.loss, USUAL_RATIO_LIMITS)
    is_clipped_BL = (ratios_BL > high) & (advantages_BL > 0) | (ratios_BL < low) & (advantages_BL < 0)
    limited_BL = jax.lax.stop_gradient(ratios_BL.clip(low, high))
    if settings.loss == "cispo":
        gains_BL = limited_BL * log_probs_BL
    else:
        gains_BL = jnp.where(is_clipped_BL, limited_BL, ratios_BL)
    terms = {"loss": -advantages_BL * gains_BL, "clipped": is_clipped_BL}
    if settings.beta:
        gaps_BL = batch.columns["reference"] - log_probs_BL
        terms["kl"] = jnp.exp(log_ratios_BL) * (jnp.expm1(gaps_BL) - gaps_BL)
        terms["loss"] += settings.beta * terms["kl"]
    # The count is 0 here. `Update.extra_count` gives it, since it includes answers that were left out of the batch.
    return {name: (weights_BL * each_BL).sum() for name, each_BL in terms.items()} | {"count": jnp.float32(0)}


def loss(config: Config) -> Loss:
    return Loss(functools.partial(policy_loss, config.grpo), token_weights=_token_weights)


def advantages(rewards_PG: np.ndarray, are_scaled: bool) -> tuple[np.ndarray, np.ndarray]:
    """The advantages, and each group's standard deviation. An answer with no reward is in neither."""
    known_PG = np.ma.masked_invalid(rewards_PG)
    # Equal rewards must give exactly 0, which their rounded mean need not.
    is_flat_P1 = (known_PG.max(1, keepdims=True) == known_PG.min(1, keepdims=True)).filled(True)
    centred_PG = np.where(is_flat_P1, 0, (known_PG - known_PG.mean(1, keepdims=True)).filled(0))
    stds_P = np.sqrt((centred_PG**2).sum(1) / (known_PG.count(1) - 1).clip(1))
    return centred_PG / (stds_P[:, None] + STD_EPS) if are_scaled else centred_PG, stds_P


def _mean_by_group(values: Any, group: int) -> float | None:
    """The mean of a reward.

    Unscored answers count as in training, or as the update's lowest where their whole group is unscored.
    """
    given_N = np.array(values, float)
    filled_N = with_groups_lowest(given_N.reshape(-1, group)).ravel()
    filled_N[np.isnan(filled_N) & (given_N == UNSCORED)] = UNSCORED
    return mean(with_lowest([None if np.isnan(each) else float(each) for each in filled_N]))


class RewardedAnswers(OnPolicy):
    def updates(self, trainer: Trainer) -> Generator[Update, None, None]:
        run, settings = trainer.run, self.config.grpo
        rewards, steps, cluster = run.rewards, run.updates.steps, run.runtime.cluster
        assert rewards
        health = RewardHealth(steps)
        for rollouts in self.sampled_updates(trainer):
            step = trainer.step + 1
            values = rewards.values(rollouts, cluster, (trainer.step, steps))
            totals_N = rewards.total(values)
            rewards_PG = with_groups_lowest(totals_N.reshape(-1, settings.group))
            advantages_PG, stds_P = advantages(rewards_PG, settings.scale_rewards)

            metrics: dict[str, Any] = {"reward": _mean_by_group(totals_N, settings.group)}
            metrics |= {f"reward_{name}": _mean_by_group(each, settings.group) for name, each in values.items()}
            metrics |= {"reward_failures": float((totals_N == UNSCORED).mean())}
            metrics |= {"reward_std": float(stds_P.mean()), "flat_groups": float((stds_P == 0).mean())}
            metrics |= answer_metrics(rollouts)
            if run.custom.environments:
                metrics["environment_failures"] = statistics.fmean(bool(each.failure) for each in rollouts)
            if run.custom.tools or run.custom.environments:
                metrics |= tool_metrics(rollouts)
            health.note(metrics, rewards_PG)
            if cluster.is_main and (step in (1, steps) or step % math.ceil(steps / SAVED_MOMENTS) == 0):
                extremes = _extremes(rollouts, rewards_PG)
                write_answers(answers_file(run.output, f"{SAMPLED}{step}"), extremes, self.inputs.corpus.is_private)

            if advantages_PG.any() or trainer.reference:
                yield self._update(trainer, rollouts, advantages_PG.ravel(), metrics)
            else:
                reason = "no rewards" if metrics["reward"] is None else "equal rewards"
                yield Update(self.pack(trainer, []), metrics, skip_reason=reason)

    def _update(self, trainer: Trainer, rollouts: list[Rollout], advantages_N: np.ndarray, metrics: Any) -> Update:
        settings = self.config.grpo
        lengths_N = np.array([rollout.example.targets.sum() for rollout in rollouts])
        if settings.loss in ("grpo", "gspo"):  # every answer counts the same
            weights_N, count = 1 / lengths_N, len(rollouts)
        elif settings.loss == "dr_grpo":
            weights_N, count = np.ones(len(rollouts)), len(rollouts) * settings.max_new_tokens
        else:
            weights_N, count = np.ones(len(rollouts)), int(lengths_N.sum())
        # An answer with no advantage has no gradient but the KL term's. It is left out, yet still counted.
        kept = np.arange(len(rollouts)) if trainer.reference else np.flatnonzero(advantages_N)
        examples = [rollouts[index].example for index in kept]
        columns: dict[str, Any] = {"weight": weights_N[kept], "advantage": advantages_N[kept]}
        if settings.iterations > 1:
            columns["old_log_probs"] = trainer.log_probs(examples)
        if trainer.reference:
            columns["reference"] = trainer.reference.log_probs(examples)
        examples = [
            each._replace(columns={name: values[number] for name, values in columns.items()})
            for number, each in enumerate(examples)
        ]
        return Update(self.pack(trainer, examples), metrics, count)


def _extremes(rollouts: list[Rollout], rewards_PG: np.ndarray) -> list[ScoredAnswer]:
    """The best and the worst answer of the group whose rewards differ the most."""
    known_PG = np.ma.masked_invalid(rewards_PG)
    group = int(known_PG.ptp(axis=1).argmax())
    chosen = (group * known_PG.shape[1] + each for each in (known_PG[group].argmax(), known_PG[group].argmin()))
    return [rollouts[index].saved({"reward": known_PG.filled(0).flat[index]}) for index in chosen]


class RewardHealth:
    """Warns once of each usual reason for a reward that stays flat, and stops a run that has none."""

    def __init__(self, steps: int) -> None:
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=min(steps, JUDGED_UPDATES))
        self._unsaid, self._low, self._high = {"flat_groups", "truncated", "tool_failures"}, np.inf, -np.inf

    def _is_new_problem(self, name: str) -> bool:
        is_common = (
            len(self._recent) == self._recent.maxlen
            and statistics.fmean(x.get(name, 0) for x in self._recent) > WARNING_SHARE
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
        if metrics["reward_failures"] > WARNING_SHARE:
            return "Most answers cannot be scored. Give those a low reward of their own, in place of failing."
        if self._low >= self._high:
            return (
                "No answer has yet differed from another in its reward. Try the functions with `podtune preview`, "
                "give partial credit, or fine-tune on some examples first."
            )
        if (metrics["reward"] or 0) > (self._low + self._high) / 2:
            return "The rewards are high, so the model has learned these prompts. Stop, or give it harder ones."
        return "The rewards are low. Give partial credit or easier prompts, or raise grpo.group or grpo.temperature."


method = RewardedAnswers
