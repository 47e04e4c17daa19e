"""Sets up the run of a user's own loop, which passes the records and the objective with each call."""

import os
from collections.abc import Mapping

from train.config.load import ConfigSource, Overrides, as_source
from train.config.schema import Config, OptimizerConfig
from train.errors import ConfigError
from train.inputs.records import PASSED_RECORDS
from train.objectives import Loss
from train.optimizer import MakeOptimizer
from train.plan.runtime import start_runtime
from train.run.custom import Custom
from train.run.finished import refuse_to_start_again
from train.run.opening import open_run
from train.run.record import check_output_of, load_for_its_output
from train.run.setup import Setup, set_up


def set_up_without_data(source: ConfigSource, overrides: Overrides, optimizer: MakeOptimizer | None) -> Setup:
    config = load_for_its_output(as_source(source), {**(overrides or {}), "data.train": PASSED_RECORDS})
    if config.traits.is_classifier:
        raise ConfigError(f"A Trainer trains language models. For objective: {config.objective}, call podtune.train.")
    if config.objective != Config.model_fields["objective"].default:
        raise ConfigError(f"A Trainer takes its objective with each call. Remove objective: {config.objective}.")
    if config.optimizer.schedule not in (OptimizerConfig().schedule, "constant") and not config.run.steps:
        raise ConfigError(f"optimizer.schedule: {config.optimizer.schedule} needs the run's length. Set run.steps.")
    if not isinstance(source, Mapping) and "output" not in (overrides or {}):
        check_output_of(os.fspath(source), config)
    runtime = start_runtime(config.run.stall_timeout)
    with runtime.stage("preparing the model", on_cpu=True):
        runtime.cluster.require_same(config.shared_by_hosts())
        run = open_run(config, Custom(optimizer=optimizer), lambda _: Loss(), runtime)
        with runtime.cluster.together():
            refuse_to_start_again(run)
    return set_up(run)
