"""`podtune eval`: the loss and the scores of `model.source` on `data.eval`."""

import contextlib
import dataclasses
import datetime
import logging
import math
from typing import Any

from etils import epath

from data.errors import DataError
from data.questions import held_out_questions
from model.formats.peft import open_adapter
from model.lora import NOTHING_TRAINED, Adapter
from model.weights import Reader
from train.answers.planning import greedy_answerer, training_answerer
from train.answers.rollouts import Rollouts
from train.answers.saved import answers_file
from train.answers.scoring import prepare_scoring
from train.answers.tools import tool_schemas
from train.commands.reference import frozen_model, reference_model, score
from train.config.schema import Config
from train.console import say
from train.errors import ConfigError
from train.feeds.sampled import Explorer
from train.feeds.stored import one_pass
from train.hosts.process import cache_programs
from train.inputs.prepare import Inputs, cache_folder, open_reference, open_source, output_folder, prepare_inputs
from train.learner import teacher_weights
from train.output.held_out import FOLDER, kept_sources
from train.output.references import References, read_references
from train.output.resume import read_record
from train.plan.allocation import start_allocation
from train.run import Custom

log = logging.getLogger(__name__)


def _stored_adapter(config: Config, inputs: Inputs) -> tuple[Adapter, tuple[Adapter, Reader] | None]:
    """`lora.init`, on its base as that is trained. The rest of `lora` describes an adapter that is yet to be made."""
    is_the_runs_own = inputs.stored and epath.Path(inputs.stored.pinned).is_relative_to(output_folder(config))
    if not (config.lora and config.lora.init) or is_the_runs_own:  # the run's own model has it merged in already
        return NOTHING_TRAINED, None
    say(f"Adapter: {config.lora.init}")
    stored = open_adapter(config.lora.init, inputs.architecture)
    return dataclasses.replace(stored.adapter, quantize=config.lora.quantize), (stored.adapter, stored.read)


def _inputs(config: Config, output: epath.Path, tools: tuple[Any, ...]) -> Inputs:
    is_share, model = isinstance(config.data.eval, float), open_source(config)
    is_kept = is_share and (output / FOLDER).exists()
    record = read_record(output) if is_kept or config.method.has_reference else None
    date = record.date if record else datetime.date.today()  # a run's stored scores depend on its date

    def from_files(sources: Any) -> Inputs:
        """The training data is not needed."""
        only = config.replace({"data.train": sources, "data.eval": sources})
        return prepare_inputs(only, *model, date, publish=False, reads_shards=False, tools=tools)

    if not is_share:
        return from_files(config.data.eval)
    kept = kept_sources(output, record, config) if record else []
    with contextlib.suppress(*[DataError] * bool(kept)):
        inputs = prepare_inputs(config, *model, date, publish=False, tools=tools)
        if not (record and kept) or inputs.corpus.fingerprint == record.contents["data"]:
            return inputs
    say(f"data.eval={config.data.eval} would not give the run's held-out examples now, so its own copy is used.")
    return from_files(kept)


def evaluate(config: Config, custom: Custom) -> dict[str, Any]:
    if config.data.eval is None:
        raise ConfigError("data.eval is not set. Name the held-out data, or a fraction of data.train such as 0.05.")
    if config.objective == "kto":
        raise ConfigError(
            "KTO's loss is against a run's starting model, so only the run measures it. See its metrics.jsonl."
        )
    scores, rewards = custom.functions(config)
    allocation, output = start_allocation(config.run.stall_timeout), output_folder(config)
    with allocation.stage("preparing the model and the data", on_cpu=True):
        inputs = _inputs(config, output, tool_schemas(custom.tools))
        reference, scoring = open_reference(config, inputs), prepare_scoring(config, scores, rewards, inputs)
        adapter, earlier = _stored_adapter(config, inputs)
    rows = inputs.eval_rows
    assert rows
    for line in inputs.corpus.summary():
        say(f"Data: {line}")
    for warning in dict.fromkeys(inputs.corpus.warnings(trains=False)):
        log.warning("%s", warning)
    cache_programs(cache_folder(config) / "programs")
    with allocation.stage("fetching the weights", on_cpu=True, is_shown=False):
        for stored in filter(None, (inputs.stored, reference)):
            stored.fetch()
    known = References(rows) if config.method.has_reference else None
    if known and reference:
        with allocation.stage("scoring with the reference model") as watchdog:
            scorer = reference_model(config, inputs, reference, allocation, rows.per_epoch)
            score(known, scorer, range(rows.per_epoch), watchdog.progress)
            del scorer  # the two models need not fit together
    with allocation.stage("compiling and loading the model"):
        if known and not reference and not read_references(output, [known], None):
            raise ConfigError(
                f"The reference scores in {output} are damaged. Name the model that gave them as dpo.reference."
            )
        model, plan = frozen_model(config, inputs, inputs.stored, allocation, rows.per_epoch, adapter, earlier)
        model.weights |= teacher_weights(model.step, reference)
        answerer = greedy_answerer(plan, inputs, scoring, [])
    with allocation.stage("evaluating") as watchdog:
        if known and (unknown := known.unknown_rows(rows.per_epoch)):
            log.warning(
                "%s has no reference for this data, so the model is compared with itself. Set dpo.reference.",
                config.output,
            )
            score(known, model, unknown, watchdog.progress)
        rollouts, batches = Rollouts(inputs.tokenizer, allocation.cluster, custom.tools), None
        if not config.method.samples:
            batches = one_pass(rows, model.step, known.values if known else None)
        elif not rewards:
            asked = held_out_questions(inputs.corpus, inputs.tokenizer, config.eval.prompts)
            explorer = training_answerer(config, plan, inputs, len(asked))
            batches = Explorer(config, rollouts, explorer, asked).held_out(model, watchdog.progress)
        results = model.evaluate(batches or (), watchdog.progress)
        if scoring and answerer:
            file = answers_file(output, "eval")
            results |= scoring.run(rollouts, answerer, model.weights, file, watchdog.progress)
            say(f"The answers are in {file}.")
    if not math.isfinite(results.get("eval_loss", 0)):
        log.warning("The loss is not finite. The model's weights may be damaged.")
    return results
