"""Feeds of the model's own answers: rewarded ones for GRPO, and plain ones for a teacher to correct."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from data.questions import Question, Questions
from data.rows.packing import Rows
from train.answers.answerer import Answerer
from train.answers.functions import UNSCORED, mean, with_lowest
from train.answers.reply import Reply
from train.answers.rewards import RewardHealth, Rewards, advantages, with_groups_lowest
from train.answers.rollouts import Rollouts
from train.answers.saved import SAMPLED, answers_file, write_answers
from train.answers.tools import FAILURE
from train.config.schema import Config
from train.feeds import Tick, Update
from train.feeds.packed import Packed
from train.learner import Evaluator

SAVED_MOMENTS = 12  # in a run, at which a group's best and worst answer are kept for the report
SEEDS_OF_A_RUN = 2**32


@dataclass(frozen=True)
class Explorer:
    """Samples the answers that are learned from, as opposed to the greedy ones that are scored."""

    config: Config
    rollouts: Rollouts
    answerer: Answerer
    held_out_prompts: list[Question]

    def sample(self, questions: Sequence[Question], step: int, model: Evaluator, tick: Tick) -> list[Reply]:
        seed, limit = self.config.seed * SEEDS_OF_A_RUN + step, self.config.sampling.max_new_tokens
        return self.rollouts.answer(self.answerer, model.weights, questions, limit, tick, seed)

    def held_out(self, model: Evaluator, tick: Tick) -> Generator[Any, None, None]:
        """The draws are the same at every evaluation."""
        replies = self.sample(self.held_out_prompts, 0, model, tick)
        yield Packed([reply.tokens for reply in replies], model.step, 0).batch()


@dataclass(frozen=True)
class OwnAnswers(Explorer):
    prompts: Questions  # to train on, in the order of `rows`, which hold one each
    rows: Rows
    ends: np.ndarray

    def by_step(self, done: int, learner: Evaluator, tick: Tick) -> Generator[tuple[int, list[Reply]], None, None]:
        """The answers to one prompt follow each other."""
        for step in range(done + 1, len(self.ends)):
            asked = (self.prompts[self.rows.members(row)[0]] for row in range(self.ends[step - 1], self.ends[step]))
            yield step, self.sample([each for each in asked for _ in range(self.config.group)], step, learner, tick)

    def packed(self, replies: Sequence[Reply], step: int, model: Evaluator) -> Packed:
        return Packed([reply.tokens for reply in replies], model.step, int(self.ends[step - 1]) * self.config.group)

    def updates(self, done: int, learner: Evaluator, tick: Tick) -> Generator[Update, None, None]:
        for step, replies in self.by_step(done, learner, tick):
            yield Update(self.packed(replies, step, learner).batch(), _answer_metrics(replies))


def _answer_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    tokens = sum(len(reply.answer.entropies) for reply in replies)
    return {
        "truncated": sum(not reply.answer.stopped for reply in replies) / len(replies),
        "answer_tokens": tokens / len(replies),
        "entropy": math.fsum(each for reply in replies for each in reply.answer.entropies) / tokens,
    }


def _mean_by_group(values: Any, group: int) -> float | None:
    """Unscored answers count as in training, or as the update's lowest where their whole group is unscored."""
    given_N = np.array(values, float)
    filled_N = with_groups_lowest(given_N.reshape(-1, group)).ravel()
    filled_N[np.isnan(filled_N) & (given_N == UNSCORED)] = UNSCORED
    return mean(with_lowest([None if np.isnan(each) else float(each) for each in filled_N]))


def _tool_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    results = [turn["content"] for reply in replies for turn in reply.turns if turn["role"] == "tool"]
    unanswered = sum(len(reply.message.get("tool_calls", ())) for reply in replies)
    calls, failures = len(results) + unanswered, sum(each.startswith(FAILURE) for each in results) + unanswered
    return {"tool_calls": calls / len(replies), "tool_failures": failures / max(calls, 1)}


@dataclass(frozen=True)
class Rewarded:
    answers: OwnAnswers
    rewards: Rewards
    reference: Evaluator | None  # for the KL term
    output: epath.Path

    def _batch(self, replies: list[Reply], advantages_N: np.ndarray, step: int, learner: Evaluator) -> Any:
        """An answer with no advantage has no gradient but the KL term's. It is left out, yet still counted."""
        settings, lengths_N = self.answers.config.grpo, np.array([reply.tokens[1].sum() for reply in replies])
        by_answer = settings.loss in ("grpo", "gspo")
        tokens = len(replies) * settings.max_new_tokens if settings.loss == "dr_grpo" else lengths_N.sum()
        kept = np.flatnonzero((advantages_N != 0) | bool(self.reference))
        packed = self.answers.packed([replies[index] for index in kept], step, learner)
        columns = {
            "weights": packed.column(1 / lengths_N[kept] if by_answer else 1),
            "advantages": packed.column(advantages_N[kept]),
            "baseline": packed.log_probs(learner) if settings.iterations > 1 else packed.column(np.nan),
        }
        if self.reference:
            columns["reference"] = packed.log_probs(self.reference)
        return packed.batch(len(replies) if by_answer else tokens, **columns)

    def _save_extremes(self, replies: list[Reply], rewards_PG: np.ndarray, step: int) -> None:
        """Of the group whose rewards differ the most."""
        known_PG = np.ma.masked_invalid(rewards_PG)
        group = int(known_PG.ptp(axis=1).argmax())
        chosen = (group * known_PG.shape[1] + each for each in (known_PG[group].argmax(), known_PG[group].argmin()))
        saved = [replies[index].saved({"reward": known_PG.filled(0).flat[index]}) for index in chosen]
        write_answers(answers_file(self.output, f"{SAMPLED}{step}"), saved, self.answers.rollouts.is_private)

    def updates(self, done: int, learner: Evaluator, tick: Tick) -> Generator[Update, None, None]:
        settings, steps, cluster = self.answers.config.grpo, len(self.answers.ends) - 1, self.answers.rollouts.cluster
        health = RewardHealth(steps)
        for step, replies in self.answers.by_step(done, learner, tick):
            values = self.rewards.values(replies, cluster, (step - 1, steps))
            totals_N = self.rewards.total(values)
            rewards_PG = with_groups_lowest(totals_N.reshape(-1, settings.group))
            advantages_PG, spreads_P = advantages(rewards_PG, settings.scale_rewards)
            metrics: dict[str, Any] = {"reward": _mean_by_group(totals_N, settings.group)}
            metrics |= {f"reward_{name}": _mean_by_group(each, settings.group) for name, each in values.items()}
            metrics |= {"reward_failures": float((totals_N == UNSCORED).mean())}
            metrics |= {"reward_std": float(spreads_P.mean()), "flat_groups": float((spreads_P == 0).mean())}
            metrics |= _answer_metrics(replies)
            metrics |= _tool_metrics(replies) if self.answers.rollouts.tools else {}
            health.note(metrics, rewards_PG)
            if cluster.is_first and (step in (1, steps) or step % math.ceil(steps / SAVED_MOMENTS) == 0):
                self._save_extremes(replies, rewards_PG, step)
            if not (advantages_PG.any() or self.reference):
                metrics |= {"loss": 0.0, "skipped": "no rewards" if metrics["reward"] is None else "equal rewards"}
            yield Update(self._batch(replies, advantages_PG.ravel(), step, learner), metrics, settings.iterations)

    def held_out(self, model: Evaluator, tick: Tick) -> Generator[Any, None, None]:
        """Its evaluation is the rewards of greedy answers, which are computed as scores."""
        yield from ()
