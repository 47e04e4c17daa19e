"""The answerers of a run, each planned for the room that training leaves."""

import logging

from model.sampling.answers import Answer, empty_answers
from model.sampling.choice import Sampling
from train.answers.answerer import Answerer
from train.answers.scoring import Scoring
from train.config.schema import Config
from train.errors import ConfigError
from train.inputs.prepare import Inputs
from train.plan.planner import Plan
from train.plan.sampling import NO_ROOM, Demand, demand_of, held_by, plan_sampling

log = logging.getLogger(__name__)


def _answerer(plan: Plan, inputs: Inputs, demand: Demand, sampling: Sampling) -> Answerer:
    assert plan.step
    workload = plan.step.workload
    held = held_by(workload, plan.chosen, plan.hardware.chip.platform)
    if not (
        layout := plan_sampling(workload.architecture, workload.specs, workload.dtype, plan.hardware, demand, held)
    ):
        raise ConfigError(NO_ROOM.format(demand.length))
    return Answerer(plan.step, layout, plan.hardware.chip, sampling, inputs.generation["eos_token_id"], plan.trials)


def greedy_answerer(plan: Plan, inputs: Inputs, scoring: Scoring | None, samples: list[Answer]) -> Answerer | None:
    """For the scores and the sample prompts, which share its programs. None if there is nothing to answer."""
    scored = (
        empty_answers([x.ids for x in scoring.questions], [scoring.limit] * len(scoring.questions)) if scoring else []
    )
    if not (calls := [each for each in (scored, samples) if each]):
        return None
    # transformers applies a model's repetition penalty to greedy answers too.
    greedy = Sampling(repetition_penalty=inputs.generation.get("repetition_penalty") or 1.0)
    try:
        return _answerer(plan, inputs, demand_of(*calls), greedy)
    except ConfigError:
        if scoring:
            raise
        log.info("The chips have no room to answer sample prompts beside the model, so log.samples is left out.")
        return None


def training_answerer(config: Config, plan: Plan, inputs: Inputs, prompts: int) -> Answerer:
    """It draws from the model's own distribution at the method's temperature, with no other setting."""
    corpus, new_tokens = inputs.corpus, config.sampling.max_new_tokens
    longest = max(corpus.train.longest, corpus.eval.longest if corpus.eval else 0)  # with room for the answer
    demand = Demand(prompts * config.group, longest, prompts * (longest - new_tokens))
    return _answerer(plan, inputs, demand, Sampling(config.sampling.temperature))
