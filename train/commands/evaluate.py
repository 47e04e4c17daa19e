"""`podtune eval`: the loss and the scores of a run's model, or of `model.source`, on `data.eval`."""

import logging
import math
import shlex
from typing import Any

from data.storage.files import file_names
from train.answers.scoring import prepare_scoring, reads_column
from train.config.schema import Config
from train.console import inert, is_silent, say
from train.errors import ConfigError
from train.frozen import frozen_model, measuring_model
from train.history import described, scores_in
from train.hosts.process import cache_programs
from train.inputs.other_model import open_other_model
from train.inputs.settings import output_folder, programs_folder
from train.inputs.starting_model import TOKEN_RULE
from train.methods import loss_of, method_for
from train.methods.base import Measurement
from train.plan.runtime import start_runtime
from train.run.custom import NOTHING_CUSTOM, Custom
from train.run.measured import is_the_runs_own, measured_answers_file, measured_inputs, stored_adapter
from train.run.metrics import as_json as json_text
from train.run.record import FILE, read_record

log = logging.getLogger(__name__)


def evaluate(config: Config, custom: Custom = NOTHING_CUSTOM) -> dict[str, Any]:
    if config.data.eval is None:
        raise ConfigError("data.eval is not set. Name the held-out data, or a fraction of data.train such as 0.05.")
    if config.traits.holds_reference and not config.traits.is_rewarded:
        raise ConfigError(
            f"{config.objective.upper()}'s loss is against a run's starting model, so only the run "
            "measures it. See its metrics.jsonl."
        )
    scores, rewards = custom.functions(config)
    runtime, output = start_runtime(config.run.stall_timeout), output_folder(config)
    with runtime.stage("preparing the model and the data", on_cpu=True):
        record = read_record(output) if FILE in file_names(output) else None
        config = record.with_its_defaults(config) if record else config
        inputs = measured_inputs(
            config,
            record,
            tools=custom.tool_schemas,
            prompts_grow=bool(custom.environments),
            is_in_use=reads_column(scores, rewards),
        )
        config, is_own = inputs.config, is_the_runs_own(config, inputs.stored)
        other_model, scoring = open_other_model(config, inputs), prepare_scoring(config, scores, rewards, inputs)
        adapter, earlier = stored_adapter(config, inputs)
    if not earlier and inputs.architecture.labels != (inputs.stored.architecture.labels if inputs.stored else ()):
        raise ConfigError(
            "model.source has no trained head for this data's labels or scores, so there is nothing to measure. "
            "Name a run that was trained on it."
        )
    rows = inputs.eval_rows
    assert rows
    name = inputs.stored.pinned if inputs.stored else "random weights"
    name += f" with the adapter {config.lora.init}" if earlier and config.lora else ""
    say(f"Model: {name}")
    if record and not is_own and config.model.source == record.resolved["model"]["source"]:
        say(f"That is what the run started from. For what it learned: podtune eval {shlex.quote(str(output))}")
    for line in inputs.corpus.summary():
        say(f"Data: {line}")
    for warning in inputs.corpus.warnings():
        log.warning("%s", warning)
    cache_programs(programs_folder(config))
    with runtime.stage("fetching the weights", on_cpu=True, is_shown=False):
        for stored in filter(None, (inputs.stored, other_model)):
            stored.fetch()
    token_rule = record.token_rule if record else TOKEN_RULE
    method = method_for(config, inputs)
    method.before_measuring(Measurement(runtime, other_model, token_rule, is_own))
    with runtime.stage("compiling and loading the model"):
        # As the run measures them: its own model as it is, and any other as it would stand before the first update.
        rule = None if is_own else token_rule
        evaluator, plan = frozen_model(
            config,
            inputs,
            inputs.stored,
            runtime,
            loss_of(config),
            rows.per_epoch,
            adapter,
            earlier,
            rule,
            [*custom.scores, *custom.rewards],
        )
        model = measuring_model(
            evaluator, plan, inputs, other_model, scoring, custom.worker(config, inputs.tokenizer, runtime.cluster)
        )

    with runtime.stage("evaluating") as watchdog:
        model.on_progress = watchdog.progress
        file = measured_answers_file(config, record, is_own)
        results = method.held_out_results(model, file) | (model.score(scoring, file) if scoring else {})
        if scoring or inputs.corpus.labels:
            say(f"The answers are in {file}.")
    if not math.isfinite(results.get("eval_loss", 0)):
        log.warning("The loss is not finite. The model's weights may be damaged.")
    return {"model": name} | results


def show_results(results: dict[str, Any], as_json: bool) -> None:
    if is_silent():
        return
    lines = [f"{name}: {results[name]:,}" for name in ("target_tokens",) if name in results]
    lines = [
        f"model: {results['model']}",
        *(f"{name}: {described(results, name)}" for name in scores_in(results)),
        *lines,
    ]
    print(json_text(results) if as_json else inert("\n".join(lines)))
