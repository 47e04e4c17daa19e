"""Opens a run: its folder, its model and its data."""

import datetime
import logging
import zlib
from collections.abc import Callable

from model.formats.orbax import complete_steps
from train.answers.scoring import prepare_scoring, reads_column
from train.config.schema import Config
from train.config.stored import fixed_settings
from train.config.updates import open_updates, updates_for
from train.inputs import fingerprints
from train.inputs.auto import resolve, summary, warnings_for
from train.inputs.other_model import open_other_model
from train.inputs.prepare import prepare_inputs
from train.inputs.records import PASSED_RECORDS, inputs_without_data
from train.inputs.settings import output_folder
from train.inputs.sources import lasting_sources
from train.objectives import Loss
from train.plan.runtime import Runtime
from train.run.checks import check_settings, checked_source, checked_workload
from train.run.custom import Custom
from train.run.record import RunRecord, refuse_other_contents
from train.run.resuming import check_resume_point, holds_a_model, settings_for
from train.run.state import Run

log = logging.getLogger(__name__)


def open_run(given: Config, custom: Custom, loss_of: Callable[[Config], Loss], runtime: Runtime) -> Run:
    """Open a run. All hosts call this together. `loss_of` gives the loss of the configuration's method."""
    cluster, output = runtime.cluster, output_folder(given)
    today = datetime.date.fromisoformat(cluster.all_gather_object(datetime.date.today().isoformat())[0])
    with cluster.together():
        lasting = lasting_sources(given) if cluster.is_main and not holds_a_model(output) else {}
    lasting = cluster.all_gather_object(lasting)[0]
    with cluster.together():
        has_past = holds_a_model(output)
        given, config, record = settings_for(given, output, has_past, today, lasting)
        loss = loss_of(config)._replace(objective=custom.objective) if custom.objective else loss_of(config)
        run = _open(given, config, custom, loss, record, has_past, runtime)
        check_resume_point(run)
    cluster.require_same(run.record.contents | {"model version": run.config.model.source})
    cluster.stop_if_signalled()
    return run


def _open(
    given: Config, config: Config, custom: Custom, loss: Loss, record: RunRecord, has_past: bool, runtime: Runtime
) -> Run:
    """Build the `Run`. Everything that can be checked without the weights is checked here, the cheapest first."""
    output, hardware, reads_data = output_folder(given), runtime.hardware, config.data.train != PASSED_RECORDS
    # The functions come from `given`, and never from a file that only the run's folder names.
    scores, rewards = custom.functions(given) if reads_data else ([], None)
    check_settings(config, scores, rewards, reads_data)
    stored, architecture = checked_source(config, custom, loss, runtime, has_past)
    if reads_data:
        inputs = prepare_inputs(
            config,
            stored,
            architecture,
            record.date,
            runtime.cluster.is_main,
            record.revision,
            tools=custom.tool_schemas,
            prompts_grow=bool(custom.environments),
            is_in_use=reads_column(scores, rewards, custom.columns(config)),
        )
        updates = updates_for(inputs.config, inputs.rows, inputs.example_tokens, hardware.chips)
        loss = loss._replace(is_weighted=inputs.is_weighted)
    else:
        inputs = inputs_without_data(config, stored, architecture, record.date)
        updates = open_updates(inputs.config, hardware.chips)
    workload = checked_workload(inputs, custom, loss, runtime)
    other_model = open_other_model(inputs.config, inputs)
    scoring = prepare_scoring(inputs.config, scores, rewards, inputs)
    config = resolve(inputs, updates, workload, other_model, hardware, scoring.size if scoring else None)

    contents = fingerprints.of_contents(inputs, custom.objective, custom.optimizer, workload)
    behaviour = fingerprints.of_behaviour(custom.objective, custom.optimizer, workload)
    if not reads_data:
        contents = {name: value for name, value in contents.items() if name not in fingerprints.OF_THE_TASK}
    if has_past and record.contents:
        refuse_other_contents(output, record, contents, behaviour)
    code = {score.name: zlib.crc32(score.source.encode()) for score in rewards.scores} if rewards else {}
    warnings = warnings_for(config, inputs, updates) if reads_data else list(inputs.warnings)
    warnings += [
        f"The code of the reward {name} has changed since this run began. If you did not mean that, stop and undo it."
        for name in code
        if record.reward_code.get(name, code[name]) != code[name]
    ]
    contents = record.contents | contents | ({} if reads_data else {"data": PASSED_RECORDS})
    record = record.model_copy(
        update={"resolved": fixed_settings(config), "contents": contents, "behaviour": behaviour, "reward_code": code}
    )
    return Run(
        output=output,
        runtime=runtime,
        given=given,
        config=config,
        custom=custom,
        loss=loss,
        inputs=inputs,
        other_model=other_model,
        scoring=scoring,
        rewards=rewards,
        updates=updates,
        record=record,
        saved=complete_steps(output / "checkpoints"),
        has_past=has_past,
        summary=summary(config, inputs, workload, updates if reads_data else None, hardware, runtime.cluster.size),
        warnings=warnings,
    )
