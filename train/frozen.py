"""A model that is loaded only to be measured."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from model.formats.stored import StoredModel
from model.fresh_tokens import FreshTokens
from model.lora import EMPTY_ADAPTER, Adapter
from model.weights import Adapted, Reader, with_score
from train.answers.rollout_worker import RolloutWorker
from train.answers.run_sampler import RunSampler
from train.answers.scoring import Scoring
from train.config.schema import Config, ParallelConfig
from train.errors import ConfigError
from train.image_encoder import ImageEncoder
from train.inputs.images import vision_of
from train.inputs.prepare import Inputs
from train.inputs.starting_model import TOKEN_RULE, stored_dtype, with_fresh_tokens
from train.inputs.trained_parts import seeing, workload_for
from train.learner import Evaluator, frozen_weights, teacher_weights
from train.objectives import Loss
from train.plan.planner import Plan
from train.plan.runtime import Runtime
from train.sharded_model import ShardedModel
from train.workload import Workload


def load_frozen(
    runtime: Runtime,
    workload: Workload,
    parallel: ParallelConfig,
    rows: int,
    read: Reader | None,
    dither_seeds: Mapping[str, int],
    images: ImageEncoder | None,
) -> tuple[Evaluator, Plan]:
    """Plans, compiles and loads a model that has no backward pass, and so nothing to compute again or to offload."""
    plan = runtime.plan(workload, parallel.model_copy(update={"remat": "none", "offload": "none"}), rows)
    assert plan.train_step
    weights = frozen_weights(plan.train_step, read, workload.specs, dither_seeds)
    return Evaluator(plan.train_step, plan.compiled, weights, images), plan


def frozen_model(
    config: Config,
    inputs: Inputs,
    stored: StoredModel | None,
    runtime: Runtime,
    loss: Loss,
    rows: int,
    adapter: Adapter = EMPTY_ADAPTER,
    earlier: tuple[Adapter, Reader] | None = None,
    token_rule: int | None = TOKEN_RULE,
    more_scores: Sequence[Any] = (),
) -> tuple[Evaluator, Plan]:
    """A model that is planned only to be measured. `earlier` is the stored adapter that gives `adapter` its weights.

    With a `token_rule`, tokens that the model never trained get the rows that a run would start them from.
    """
    architecture, dtype, read, seeds = inputs.architecture, "float32", None, dict[str, int]()
    if stored:
        stored.fetch()
        vocab_size = max(stored.architecture.vocab_size, min(inputs.tokenizer.size, architecture.vocab_size))
        architecture, dtype = (
            dataclasses.replace(stored.architecture, vocab_size=vocab_size, labels=architecture.labels),
            stored_dtype(stored),
        )
        if token_rule:
            grown = with_fresh_tokens(config, inputs, stored, token_rule)
        else:
            grown = FreshTokens(stored.read, stored.architecture, (), config.seed)
        read = with_score(grown.read, stored.architecture, architecture.labels)
        read, seeds = Adapted(read, architecture, adapter, config.seed, earlier).read, dict(stored.dither_seeds)
    # These bear only on training, and a reference may have fewer layers than those named.
    plain = config.replace({"model.freeze": [], "model.matmul_dtype": None})
    workload = workload_for(
        plain,
        architecture,
        adapter,
        runtime.hardware.chip.fastest_dtype,
        loss._replace(is_weighted=inputs.is_weighted),
        more_scores,
    )
    workload = dataclasses.replace(workload, evaluates=True, trains=False, holds_reference=False, stored_dtype=dtype)
    workload, images = seeing(workload, inputs), inputs.image_encoder(workload.dtype)
    if images and stored is not inputs.stored:
        theirs = vision_of(stored, config.images.max_tokens)
        if theirs.tower != workload.tower:
            raise ConfigError(f"{config.traits.other_model_key} reads images in another way than model.source does.")
        images = theirs.encoder(inputs.tokenizer.images, workload.dtype)
    return load_frozen(runtime, workload, config.parallel, rows, read, seeds, images)


def measuring_model(
    evaluator: Evaluator,
    plan: Plan,
    inputs: Inputs,
    teacher: StoredModel | None,
    scoring: Scoring | None,
    worker: RolloutWorker,
) -> ShardedModel:
    """A `frozen_model` with the teacher and the sampling that its method's evaluation needs."""
    config, sampler = inputs.config, RunSampler(plan, inputs, prompts_grow=bool(worker.environments))
    evaluator.weights |= teacher_weights(evaluator.train_step, teacher)
    sampler.plan_held_out(scoring, [])
    if config.traits.samples and not config.traits.is_rewarded:
        sampler.plan_training(config.traits, min(config.held_out_prompts, len(inputs.corpus.eval or ())))
    return ShardedModel(evaluator, sampler, worker)
