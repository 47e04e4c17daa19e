"""Puts a model's weights on the chips: to be trained, or only to be measured."""

import dataclasses
from collections.abc import Iterable

import jax

from model.formats.merged import MergedModel
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.fresh_tokens import FreshTokens
from model.lora import NOTHING_TRAINED, Adapter
from model.weights import Adapted, Reader
from train.config.schema import Config
from train.errors import ConfigError
from train.inputs.prepare import Inputs
from train.inputs.starting_model import TOKEN_RULE, stored_dtype, with_fresh_tokens
from train.inputs.trained_parts import workload_for
from train.learner import Evaluator, Learner, frozen_weights, starting_masters, teacher_weights
from train.objectives import Loss
from train.plan.planner import Plan
from train.plan.runtime import Runtime
from train.run.checkpoint import checksums
from train.run.folder import RunFolder
from train.run.setup import Setup
from train.step import Arrays


def starting_weights(setup: Setup, names: Iterable[str]) -> Arrays:
    """Starting weights as the model reads them. With an offloaded optimiser, that is a copy which this run dithers."""
    step, stored = setup.step, setup.run.inputs.stored
    read = setup.start.read
    own = {} if step.dither_seed is None else dict.fromkeys(step.masters, step.dither_seed)
    return frozen_weights(step, read, names, {**(stored.dither_seeds if stored else {}), **own})


def load_learner(setup: Setup, folder: RunFolder) -> Learner:
    """From the folder's checkpoint if it has one, and else from the starting model."""
    run, step = setup.run, setup.step
    with run.runtime.stage("restoring the checkpoint" if run.done else "loading the weights"):
        if run.done:
            _check_trained_rows(setup)
            masters = folder.restore(step.masters)
        else:
            masters = starting_masters(step, setup.start.read)
            jax.block_until_ready(checksums(masters))  # compiled now, so that the first save does not wait for it
    with run.runtime.stage("loading the weights"):
        names = step.workload.base_dtypes
        base = starting_weights(setup, names) if names else {}  # with none, nothing is downloaded
        base |= teacher_weights(step, run.other_model)
        return Learner(step, setup.plan.compiled, base, masters, folder.saved.applied)


def _check_trained_rows(setup: Setup) -> None:
    """The data decides which tokens get rows in an adapter, and a loop over `Trainer` does not read that data."""
    run, adapter = setup.run, setup.step.workload.adapter
    if run.reads_data or not adapter or run.record.given["data"]["train"] == run.given.data.train:
        return
    saved = open_model(str(run.output))
    if isinstance(saved, MergedModel) and saved.adapter.token_ids != adapter.token_ids:
        raise ConfigError(
            f"The adapter in {run.output} trains rows for tokens that its data chose. "
            f"To go on with it in a Trainer, name another output, with lora.init={run.output}."
        )


def load_reference(setup: Setup, learner: Learner) -> Evaluator:
    """The starting model, to stay beside the trained one. Under an adapter they share the frozen weights."""
    with setup.run.runtime.stage("loading the reference model"):
        shared = {name: learner.weights[name] for name in setup.step.workload.base_dtypes}
        return Evaluator(setup.step, learner.compiled, shared | starting_weights(setup, setup.step.masters))


def frozen_model(
    config: Config,
    inputs: Inputs,
    stored: StoredModel | None,
    runtime: Runtime,
    loss: Loss,
    rows: int,
    adapter: Adapter = NOTHING_TRAINED,
    earlier: tuple[Adapter, Reader] | None = None,
    token_rule: int | None = TOKEN_RULE,
) -> tuple[Evaluator, Plan]:
    """A model that is planned only to be measured. `earlier` is the stored adapter that gives `adapter` its weights.

    With a `token_rule`, tokens that the model never trained get the rows that a run would start them from.
    """
    architecture, dtype, read, seeds = inputs.architecture, "float32", None, dict[str, int]()
    if stored:
        stored.fetch()
        vocab_size = max(stored.architecture.vocab_size, min(inputs.tokenizer.size, architecture.vocab_size))
        architecture, dtype = dataclasses.replace(stored.architecture, vocab_size=vocab_size), stored_dtype(stored)
        if token_rule:
            grown = with_fresh_tokens(config, inputs, stored, token_rule)
        else:
            grown = FreshTokens(stored.read, stored.architecture, (), config.seed)
        read, seeds = Adapted(grown.read, architecture, adapter, config.seed, earlier).read, dict(stored.dither_seeds)
    # These bear only on training, and a reference may have fewer layers than those named.
    plain = config.replace({"model.freeze": [], "model.matmul_dtype": None})
    workload = workload_for(plain, architecture, adapter, runtime.hardware.chip.fastest_dtype, loss)
    workload = dataclasses.replace(workload, evaluates=True, trains=False, holds_reference=False, stored_dtype=dtype)
    plan = runtime.plan(workload, config.parallel.model_copy(update={"remat": "none", "offload": "none"}), rows)
    assert plan.step
    return Evaluator(plan.step, plan.compiled, frozen_weights(plan.step, read, workload.specs, seeds)), plan
