"""Puts a model's weights on the chips, to be trained."""

from collections.abc import Iterable

import jax

from model.formats.fingerprint import fingerprint
from model.formats.merged import MergedModel
from model.formats.source import open_model
from train.checkpoints.checkpoint import checksums
from train.errors import ConfigError
from train.image_encoder import ImageEncoder
from train.learner import Evaluator, Learner, frozen_weights, starting_masters, teacher_weights
from train.run.folder import RunFolder
from train.run.record import refuse_changes
from train.run.setup import Setup
from train.shapes import Arrays


def starting_weights(setup: Setup, names: Iterable[str]) -> Arrays:
    """Starting weights as the model reads them. With an offloaded optimizer, that is a copy which this run dithers."""
    train_step, stored = setup.train_step, setup.run.inputs.stored
    read = setup.start.read
    own = {} if train_step.dither_seed is None else dict.fromkeys(train_step.shapes.masters, train_step.dither_seed)
    return frozen_weights(train_step, read, names, {**(stored.dither_seeds if stored else {}), **own})


def _images(setup: Setup) -> ImageEncoder | None:
    return setup.run.inputs.image_encoder(setup.train_step.workload.dtype)


def load_learner(setup: Setup, folder: RunFolder) -> Learner:
    """Load the learner from the folder's checkpoint if it has one, and else from the starting model."""
    run, train_step = setup.run, setup.train_step
    with run.runtime.stage("restoring the checkpoint" if run.done else "loading the weights"):
        if run.done:
            _check_trained_rows(setup)
            masters = folder.restore(train_step.shapes.masters)
        else:
            masters = starting_masters(train_step, setup.start.read)
            jax.block_until_ready(checksums(masters))  # compiled now, so that the first save does not wait for it
    with run.runtime.stage("loading the weights"):
        if setup.reuse.frozen is None:
            names = train_step.workload.base_dtypes
            base = starting_weights(setup, names) if names else {}  # with none, nothing is downloaded
            setup.reuse.frozen = base | teacher_weights(train_step, run.other_model)
        return Learner(
            train_step, setup.plan.compiled, setup.reuse.frozen, masters, folder.saved.applied, _images(setup)
        )


def _check_trained_rows(setup: Setup) -> None:
    """Refuse to resume an adapter whose trained rows would differ.

    The data decides which tokens get rows in an adapter, and a loop over `Trainer` does not read that data.
    """
    run, adapter = setup.run, setup.train_step.workload.adapter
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
        shared = {name: learner.weights[name] for name in setup.train_step.workload.base_dtypes}
        return Evaluator(
            setup.train_step,
            learner.compiled,
            shared | starting_weights(setup, setup.train_step.shapes.masters),
            learner.images,
        )


def starting_model(setup: Setup) -> Evaluator:
    """The model that the run began with, while the trained one is not yet loaded."""
    run, stored = setup.run, setup.run.inputs.stored
    expected = run.record.weights.get("model.source")
    if stored and run.done and not setup.start.adapter and fingerprint(stored, expected) != expected:
        refuse_changes(run.output, ["the weights of model.source are not those that it started with"])
    return Evaluator(
        setup.train_step, setup.plan.compiled, starting_weights(setup, setup.train_step.shapes.weights), _images(setup)
    )
