"""Samples from a small model on the chips that are present."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from model.sampling.choice import Sampling
from model.sampling.completions import empty_completions
from train.answers.live_weights import LiveWeights
from train.answers.sampler import Sampler
from train.commands.check.kernels import Mismatch
from train.learner import frozen_weights
from train.plan.cost import estimate
from train.plan.hardware import Hardware
from train.plan.planner import Plan
from train.plan.sampling import demand_of
from train.plan.search import Candidate
from train.step import TrainStep

LOG_PROB_TOLERANCES = {"bfloat16": 0.03, "float32": 1e-3}
PROMPT_LENGTHS, NEW_TOKENS = (3, 70, 70, 150), 24


def check_sampling(train_step: TrainStep, hardware: Hardware) -> str:
    """Samples from a run's weights. The log-probabilities must be those that training finds."""
    dtype, random = train_step.workload.dtype, np.random.default_rng(0)
    workload, weights = train_step.workload, frozen_weights(train_step, None, train_step.shapes.weights, {})
    text = random.integers(workload.architecture.vocab_size, size=max(PROMPT_LENGTHS)).tolist()
    answers = empty_completions([text[-length:] for length in PROMPT_LENGTHS], [NEW_TOKENS] * len(PROMPT_LENGTHS))
    chosen = Candidate(train_step.layout, estimate(workload, train_step.layout, hardware, rows=1))
    live = LiveWeights(workload, Plan(hardware, chosen, chosen.estimate.memory_bytes, train_step))
    live.arrays = weights
    sampler, sampling = Sampler(live, stop_ids=[]), Sampling(1.0)
    demand, plan, programs = sampler.plan(sampling, demand_of(answers))
    if programs.kernels != train_step.layout.kernels:
        raise Mismatch("its programs could be compiled only with slower kernels, as the warning says")
    sampler.extend(sampling, answers, lambda: None)

    ids_BL = np.array([np.pad(answer.known, (0, demand.length - answer.length)) for answer in answers])
    log_probs_BLV = multihost_utils.process_allgather(jax.nn.log_softmax(train_step.model(weights)(ids_BL)), tiled=True)
    places = [np.arange(len(answer.prompt) - 1, answer.length - 1) for answer in answers]
    expected = [row[each, answer.ids] for row, each, answer in zip(log_probs_BLV, places, answers, strict=True)]
    error = np.abs(np.array([answer.log_probs for answer in answers]) - expected).max()
    if not error < LOG_PROB_TOLERANCES[dtype]:
        raise Mismatch(f"a log-probability differs from training's by {error:.3g}")
    return f"log-probabilities within {error:.1e} of training's, on {plan.mesh}"
