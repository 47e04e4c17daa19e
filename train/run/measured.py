"""What `podtune eval` measures: which model and adapter, and on which examples."""

import contextlib
import dataclasses
import datetime
import hashlib
import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from data.errors import DataError
from data.storage.addresses import check_address, is_remote
from model.formats import runs
from model.formats.peft_reader import open_adapter
from model.formats.stored import StoredModel
from model.lora import EMPTY_ADAPTER, Adapter
from model.weights import Reader
from train.answers.saved import answers_file
from train.config.load import config_text, load_config
from train.config.schema import Config
from train.config.stored import with_settings
from train.console import say
from train.errors import ConfigError
from train.inputs.architecture import open_source
from train.inputs.prepare import Inputs, prepare_inputs
from train.inputs.settings import cache_folder, output_folder
from train.inputs.sources import refuse_merged_adapter
from train.run.held_out import kept_sources
from train.run.record import FILE, RunRecord


def is_the_runs_own(config: Config, stored: StoredModel | None) -> bool:
    output = output_folder(config)
    return bool(
        stored
        and runs.run_around(stored.pinned) == epath.Path(output if is_remote(output) else os.path.abspath(output))
    )


def stored_adapter(config: Config, inputs: Inputs) -> tuple[Adapter, tuple[Adapter, Reader] | None]:
    """The adapter of `lora.init`, on its base as that is trained.

    The rest of `lora` describes an adapter that is yet to be made.
    """
    refuse_merged_adapter(config)
    if not (config.lora and config.lora.init) or is_the_runs_own(config, inputs.stored):  # that has it merged in
        return EMPTY_ADAPTER, None
    stored = open_adapter(config.lora.init, inputs.architecture, inputs.stored.read if inputs.stored else None)
    return dataclasses.replace(stored.adapter, quantize=config.lora.quantize), (stored.adapter, stored.read)


def measured_inputs(config: Config, record: RunRecord | None, **options: Any) -> Inputs:
    """The inputs to measure a model on.

    A run's stored scores depend on its date, and its split on the rules that it began with.
    """
    output, model = output_folder(config), open_source(config)
    if (
        record
        and (labels := record.chosen.get(name := f"{config.objective}.labels"))
        and config.flat()[name] == labels[1]
    ):
        config = config.replace({name: labels[0]})  # the run sorted them itself, so no data may number them so
    date, revision = (record.date, record.revision) if record else (datetime.date.today(), None)

    def from_files(sources: Any) -> Inputs:
        """The inputs from held-out files alone, since the training data is not needed."""
        only = config.replace({"data.train": sources, "data.eval": sources})
        return prepare_inputs(only, *model, date, False, revision, reads_shards=False, measures_only=True, **options)

    if not isinstance(config.data.eval, float):
        return from_files(config.data.eval)
    kept = kept_sources(output, record, config) if record else []
    if not (record and kept):
        inputs = prepare_inputs(config, *model, date, False, revision, **options)
        is_own_data = (
            record and inputs.vision and config.data.train == with_settings(config, record.resolved).data.train
        )
        if record and is_own_data and inputs.corpus.fingerprint != record.contents["data"]:
            raise DataError(
                f"data.eval={config.data.eval} would not give the run's held-out examples now, since the data, an "
                "image or a setting has changed. Undo that, or name a file as data.eval."
            )
        return inputs
    with contextlib.suppress(DataError):
        inputs = prepare_inputs(config, *model, date, False, revision, **options)
        if inputs.corpus.fingerprint == record.contents["data"]:
            return inputs
    say(f"data.eval={config.data.eval} would not give the run's held-out examples now, so its own copy is used.")
    return from_files(kept)


def measured_answers_file(config: Config, record: RunRecord | None, is_own: bool) -> epath.Path:
    """The file for a measurement's answers.

    Another model's answers must not pass for those of the run in the output folder.
    """
    if is_own or not record:
        return answers_file(output_folder(config), "eval")
    name = hashlib.sha256(config_text(config).encode()).hexdigest()[:16]
    return epath.Path(cache_folder(config) / "records" / f"answers_{name}.jsonl")


def config_of_run(source: str, overrides: Mapping[str, Any]) -> Config:
    """The configuration that scores a run's model, or one of its checkpoints or exports, on its held-out data."""
    check_address(source, ConfigError)
    path = epath.Path(source if is_remote(source) else os.path.abspath(os.path.expanduser(source)))
    if not (run := path if (path / FILE).exists() else runs.run_around(str(path))):
        raise ConfigError(f"{source} is not a run: it has no {FILE}. To score any model, give --config FILE.")
    model = {"output": str(run), "model.source": str(path), "model.architecture": None}
    if path.name == "adapter":
        model["model.source"] = str(run)
    return load_config(str(run / "config.yaml"), model | dict(overrides))
