"""Held-out prompts, answered greedily and scored."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from etils import epath

from data.questions import Question, held_out_questions
from data.text.tokenizer import Tokenizer
from model.sampling.answers import Answer, empty_answers
from model.sampling.choice import Sampling
from train import console
from train.answers.answerer import Answerer
from train.answers.functions import Score, Value, mean, reply_to
from train.answers.saved import ScoredAnswer, write_answers
from train.config.schema import Config
from train.errors import ConfigError
from train.hosts.cluster import Cluster
from train.inputs.prepare import Inputs
from train.plan.planner import Plan
from train.plan.sampling import NO_ROOM, demand_of, held_by, plan_sampling
from train.step import Arrays

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scoring:
    scores: list[Score]
    questions: list[Question]
    limit: int  # of new tokens
    tokenizer: Tokenizer

    def empty_answers(self) -> list[Answer]:
        return empty_answers([each.ids for each in self.questions], [self.limit] * len(self.questions))

    def run(
        self,
        answerer: Answerer,
        weights: Arrays,
        cluster: Cluster,
        file: epath.Path,
        progress: Callable[[], None],
        position: tuple[int, int] = (0, 0),
    ) -> dict[str, Value]:
        """Each score's mean, on every host. `position` is the update and the run's number of them."""
        answers = self.empty_answers()
        with console.working("answering held-out prompts") as status:

            def show() -> None:
                status.count(answer.is_done for answer in answers)
                progress()

            answerer.extend(weights, answers, show)
        # Only one host calls the user's functions, which may be costly or differ from call to call.
        with console.working("scoring the answers"):
            means = self._score(answers, file, position) if cluster.is_first else None
        return cluster.share(means)[0]

    def _score(self, answers: list[Answer], file: epath.Path, position: tuple[int, int]) -> dict[str, Value]:
        replies = [reply_to(*each, self.tokenizer) for each in zip(self.questions, answers, strict=True)]
        values = {score.name: score(replies, *position) for score in self.scores}
        rows = [
            ScoredAnswer(
                example=reply.question.place,
                prompt=reply.question.prompt,
                answer=reply.text,
                stopped=answers[index].stopped,
                expected=reply.question.expected,
                scores={name: each[index] for name, each in values.items()},
            )
            for index, reply in enumerate(replies)
        ]
        write_answers(file, rows)
        if cut := sum(not answer.stopped for answer in answers):
            console.say(f"{cut:,} of {len(answers):,} answers were cut at eval.max_new_tokens={self.limit}.")
        return {f"eval_{name}": mean(each) for name, each in values.items()}


def prepare_scoring(config: Config, scores: list[Score], inputs: Inputs) -> Scoring | None:
    if not scores:
        return None
    asks_for_calls = Score("tool_match", None) in scores
    held, settings = inputs.corpus.held_out_parts, inputs.corpus.settings
    if not held:
        raise ConfigError("eval.scores needs held-out records, which shards do not keep. Name a file as data.eval.")
    if not (questions := held_out_questions(held, settings, inputs.tokenizer, config.eval.prompts, asks_for_calls)):
        raise ConfigError("eval.scores needs prompts with answers in data.eval, which holds none. Remove the scores.")
    for score in scores:
        score.check("eval.scores", questions)
    return Scoring(scores, questions, config.eval.max_new_tokens, inputs.tokenizer)


def greedy_answerer(plan: Plan, inputs: Inputs, scoring: Scoring | None, samples: list[Answer]) -> Answerer | None:
    """For the scores and the sample prompts, which share its programs. None if there is nothing to answer."""
    if not (calls := [each for each in (scoring.empty_answers() if scoring else [], samples) if each]):
        return None
    assert plan.step
    workload, demand = plan.step.workload, demand_of(*calls)
    held = held_by(workload, plan.chosen)
    if not (
        layout := plan_sampling(workload.architecture, workload.specs, workload.dtype, plan.hardware, demand, held)
    ):
        if scoring:
            raise ConfigError(NO_ROOM.format(demand.length))
        log.warning("The chips have no room to answer sample prompts beside the model, so log.samples is left out.")
        return None
    # transformers applies a model's repetition penalty to greedy answers too.
    greedy = Sampling(repetition_penalty=inputs.generation.get("repetition_penalty") or 1.0)
    return Answerer(plan.step, layout, plan.hardware.chip, greedy, inputs.generation["eos_token_id"])
