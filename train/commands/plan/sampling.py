"""The sampling that a run would do, before its prompts are known."""

from model.sampling.choice import Sampling
from train.answers.live_weights import LiveWeights
from train.answers.sampler import Sampler
from train.config.schema import Config
from train.errors import ConfigError
from train.plan.planner import Plan
from train.plan.sampling import NO_ROOM, Demand, SamplingPlan, held_by
from train.plan.sampling_time import Answers
from train.plan.search import usable_bytes
from train.workload import Workload

ASSUMED_HELD_OUT = 1000  # prompts, where all are scored


def _scored_prompts(config: Config) -> int:
    return ASSUMED_HELD_OUT if config.eval.prompts == "all" else config.eval.prompts


def usual_answers(config: Config, prompts: int) -> Answers:
    """The answers that a plan assumes.

    Prompts are taken to be as long as they may be, and answers to be half as long as their limit.
    """
    if config.traits.samples:
        limit = config.traits.max_new_tokens
        return Answers(prompts, config.traits.group, config.max_length - limit, limit, limit / 2)
    limit = config.answer_limit()
    return Answers(_scored_prompts(config), 1, config.max_length, limit, limit / 2)


def widest_sampling(config: Config, workload: Workload, plan: Plan, prompts: int) -> SamplingPlan | str:
    """The sampling plan for the longest prompts that the data could hold. A run plans for those that it has."""
    if config.traits.samples:
        demand = Demand(prompts * config.traits.group, config.max_length, prompts * config.max_length)
    else:
        count = _scored_prompts(config)
        demand = Demand(count, config.max_length + config.answer_limit(), count * config.max_length)
    weights = LiveWeights(workload, plan)
    try:
        estimated = weights.plan(demand)
    except ConfigError as error:
        return str(error)
    if not (plan.train_step and plan.fits):
        return estimated
    sampling = Sampling(config.traits.temperature if config.traits.samples else 0)
    programs = Sampler(weights, stop_ids=[0]).plan(sampling, demand).programs
    plan.compiled |= programs.widest()
    memory = estimated.memory | {"working space": weights.working_bytes(estimated, programs)}
    held = held_by(workload, plan.chosen, plan.hardware.chip.platform)
    if held.bytes + sum(memory.values()) > usable_bytes(plan.hardware):
        return NO_ROOM.format(demand.length)
    return estimated._replace(memory=memory, is_compiled=True)
