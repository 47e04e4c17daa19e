"""`podtune eval`: the loss and the scores of `model.source` on `data.eval`."""

import contextlib
import dataclasses
import datetime
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from data.errors import DataError
from model.formats.peft import open_adapter
from model.lora import NOTHING_TRAINED, Adapter
from model.weights import Reader
from train.answers.functions import load_scores
from train.answers.saved import answers_file
from train.answers.scoring import greedy_answerer, prepare_scoring
from train.commands.reference import frozen_model, reference_model, score
from train.config.schema import Config
from train.console import say
from train.errors import ConfigError
from train.feed import one_pass
from train.hosts.process import cache_programs
from train.inputs.prepare import Inputs, cache_folder, open_reference, open_source, output_folder, prepare_inputs
from train.output.held_out import FOLDER, kept_sources
from train.output.references import References, read_references
from train.output.resume import read_record
from train.plan.allocation import start_allocation

log = logging.getLogger(__name__)


def _stored_adapter(config: Config, inputs: Inputs) -> tuple[Adapter, tuple[Adapter, Reader] | None]:
    """`lora.init`, on its base as that is trained. The rest of `lora` describes an adapter that is yet to be made."""
    is_the_runs_own = inputs.stored and epath.Path(inputs.stored.pinned).is_relative_to(output_folder(config))
    if not (config.lora and config.lora.init) or is_the_runs_own:  # the run's own model has it merged in already
        return NOTHING_TRAINED, None
    say(f"Adapter: {config.lora.init}")
    stored = open_adapter(config.lora.init, inputs.architecture)
    return dataclasses.replace(stored.adapter, quantize=config.lora.quantize), (stored.adapter, stored.read)


def _inputs(config: Config, output: epath.Path) -> Inputs:
    is_share, model = isinstance(config.data.eval, float), open_source(config)
    is_kept = is_share and (output / FOLDER).exists()
    record = read_record(output) if is_kept or config.method.has_reference else None
    date = record.date if record else datetime.date.today()  # a run's stored scores depend on its date

    def from_files(sources: Any) -> Inputs:
        """The training data is not needed."""
        only = config.replace({"data.train": sources, "data.eval": sources})
        return prepare_inputs(only, *model, date, publish=False, reads_shards=False)

    if not is_share:
        return from_files(config.data.eval)
    kept = kept_sources(output, record, config) if record else []
    with contextlib.suppress(*[DataError] * bool(kept)):
        inputs = prepare_inputs(config, *model, date, publish=False)
        if not (record and kept) or inputs.corpus.fingerprint == record.contents["data"]:
            return inputs
    say(f"data.eval={config.data.eval} would not give the run's held-out examples now, so its own copy is used.")
    return from_files(kept)


def evaluate(config: Config, more_scores: Sequence[str | Callable[..., Any]] = ()) -> dict[str, Any]:
    if config.data.eval is None:
        raise ConfigError("data.eval is not set. Name the held-out data, or a fraction of data.train such as 0.05.")
    scores = load_scores("eval.scores", [*config.eval.scores, *more_scores])
    allocation, output = start_allocation(config.run.stall_timeout), output_folder(config)
    with allocation.stage("preparing the model and the data", on_cpu=True):
        inputs = _inputs(config, output)
        reference, scoring = open_reference(config, inputs), prepare_scoring(config, scores, inputs)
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
        answerer = greedy_answerer(plan, inputs, scoring, [])
    with allocation.stage("evaluating") as watchdog:
        if known and (unknown := known.unknown_rows(rows.per_epoch)):
            log.warning(
                "%s has no reference for this data, so the model is compared with itself. Set dpo.reference.",
                config.output,
            )
            score(known, model, unknown, watchdog.progress)
        results = model.evaluate(one_pass(rows, model.step, known.values if known else None), watchdog.progress)
        if scoring and answerer:
            file = answers_file(output, "eval")
            results |= scoring.run(answerer, model.weights, allocation.cluster, file, watchdog.progress)
            say(f"The answers are in {file}.")
    if not math.isfinite(results["eval_loss"]):
        log.warning("The loss is not finite. The model's weights may be damaged.")
    return results
