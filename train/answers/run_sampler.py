"""The sampler of a run, and what the run's data demands of it."""

import logging

from model.sampling.choice import Sampling
from model.sampling.completions import Completion, empty_completions
from train.answers.live_weights import LiveWeights
from train.answers.sampler import PlannedSampling, Sampler
from train.answers.scoring import Scoring
from train.config.methods import Traits
from train.errors import ConfigError
from train.inputs.prepare import Inputs
from train.plan.planner import Plan
from train.plan.sampling import Demand, demand_of

log = logging.getLogger(__name__)


class RunSampler(Sampler):
    """A sampler of live weights. Its plans only grow, so that a run does not compile again and again."""

    weights: LiveWeights

    def __init__(self, training: Plan, inputs: Inputs, prompts_grow: bool = False) -> None:
        """Where `prompts_grow` by what an environment adds, each plan has room for a whole row."""
        assert training.train_step, "a plan that fits these devices was compiled for them"
        workload = training.train_step.workload
        weights = LiveWeights(workload, training, inputs.image_encoder(workload.dtype))
        super().__init__(weights, inputs.generation["eos_token_id"])
        self._inputs, self._shortest = inputs, inputs.config.max_length if prompts_grow else 0
        # transformers applies a model's repetition penalty to greedy answers too.
        self.greedy = Sampling(repetition_penalty=inputs.generation.get("repetition_penalty") or 1.0)

    def for_plan(self, training: Plan, inputs: Inputs) -> "RunSampler":
        """A new sampler of the same arrays, for a model whose programs were compiled again."""
        sampler = RunSampler(training, inputs, prompts_grow=bool(self._shortest))
        sampler.weights.arrays = self.weights.arrays
        return sampler

    def plan_at_least(self, sampling: Sampling, demand: Demand) -> PlannedSampling:
        """Plans for this demand and any earlier one."""
        demand = demand._replace(length=max(demand.length, self._shortest))
        if earlier := self.planned.get(sampling):
            demand = Demand(*map(max, demand, earlier.demand))
            if demand == earlier.demand:
                return earlier
        return self.plan(sampling, demand)

    def plan_held_out(self, scoring: Scoring | None, samples: list[Completion]) -> PlannedSampling | None:
        """Plans greedy sampling, for the scores and the sample prompts. None if there is nothing to answer."""
        calls = [samples] if samples else []
        if scoring:
            calls.append(empty_completions([x.ids for x in scoring.prompts], [scoring.limit] * len(scoring.prompts)))
        if not calls:
            return None
        try:
            return self.plan_at_least(self.greedy, demand_of(*calls))
        except ConfigError:
            if scoring:
                raise
            log.info("The chips have no room to answer sample prompts beside the model, so log.samples is left out.")
            return None

    def plan_training(self, traits: Traits, prompts: int) -> PlannedSampling:
        """Plans sampling from the model's own distribution at the method's temperature, with no other setting."""
        corpus = self._inputs.corpus
        longest = max(corpus.train.longest, corpus.eval.longest if corpus.eval else 0)  # with room for the answer
        demand = Demand(prompts * traits.group, longest, prompts * (longest - traits.max_new_tokens))
        return self.plan_at_least(Sampling(traits.temperature), demand)
