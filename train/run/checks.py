"""What is checked of a run before any weight is fetched."""

import logging

from model.architecture import Architecture
from model.formats import hf
from model.formats.stored import StoredModel
from train.answers.functions import Score
from train.answers.rewards import Rewards
from train.checkpoints.best import check_evaluation
from train.config.schema import Config, OptimizerConfig
from train.inputs.architecture import open_source, stated_architecture
from train.inputs.from_data import first_length
from train.inputs.prepare import Inputs
from train.inputs.starting_model import named_tokens
from train.inputs.trained_parts import seeing, stated_adapter, warn_of_skipped_experts
from train.objectives import Loss
from train.plan.planner import check_might_fit
from train.plan.runtime import Runtime
from train.run.custom import Custom
from train.run.state import run_workload
from train.run.trackers import check_trackers
from train.workload import Workload

log = logging.getLogger(__name__)


def _warn_of_unused_settings(workload: Workload) -> None:
    unused = [] if any(each.is_elementwise for each in workload.optimizers.values()) else ["b1", "b2", "eps"]
    if workload.custom_optimizer:
        unused += ["name", "weight_decay"]
    for name in unused:
        if getattr(workload.optimizer, name) != getattr(OptimizerConfig(), name):
            log.warning("optimizer.%s has no effect, as no weight is trained by an optimizer that reads it.", name)


def check_settings(config: Config, scores: list[Score], rewards: Rewards | None, reads_data: bool) -> None:
    check_trackers(config.log)
    if reads_data:
        reward_names = [each.name for each in rewards.scores] if rewards else []
        check_evaluation(config, [each.name for each in scores], reward_names)


def _fitting(config: Config, architecture: Architecture, custom: Custom, loss: Loss, runtime: Runtime) -> Workload:
    config = config.replace(first_length(config, architecture))
    workload = run_workload(config, custom, loss, architecture, stated_adapter(config, architecture), runtime)
    check_might_fit(workload, config.parallel, runtime.hardware)
    return workload


def checked_source(
    config: Config, custom: Custom, loss: Loss, runtime: Runtime, is_resumed: bool
) -> tuple[StoredModel | None, Architecture]:
    """Opens `model.source`, and refuses a model that could not fit or could not be exported."""
    # An adapter to continue may need the vocabulary as the tokenizer grows it, so it cannot be checked yet.
    checks_early = not (config.lora and config.lora.init)
    if (stated := stated_architecture(config)) and checks_early:
        _fitting(config, stated, custom, loss, runtime)
    stored, architecture = open_source(config, is_resumed=is_resumed)
    warn_of_skipped_experts(config, architecture)
    if config.export.formats:
        hf.config_for(architecture, original=stored.original if stored else None)
    if checks_early and not stated:
        _fitting(config, architecture, custom, loss, runtime)
    return stored, architecture


def checked_workload(inputs: Inputs, custom: Custom, loss: Loss, runtime: Runtime) -> Workload:
    """What the run computes, now that its data has decided the length of a row and the vocabulary."""
    workload = seeing(_fitting(inputs.config, inputs.architecture, custom, loss, runtime), inputs)
    _warn_of_unused_settings(workload)
    named_tokens(inputs.config, inputs)
    return workload
