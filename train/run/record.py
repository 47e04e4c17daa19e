"""`run.json`: what a run was started with, so that a resume is the same run."""

import datetime
import hashlib
import json
import logging
import os
import reprlib
from collections.abc import Container, Mapping
from typing import Any

from etils import epath
from pydantic import BaseModel, ConfigDict, ValidationError

from data.settings import LENIENT_REVISION
from data.storage.addresses import is_remote
from data.storage.files import file_names, write_whole
from data.storage.integrity import is_intact, with_checksum
from model.formats.kept import EXPORTS
from train.config.load import config_text, load_config
from train.config.schema import Config
from train.config.stored import FORMER_DEFAULTS, MAY_CHANGE, PINNED, fixed_settings, with_settings
from train.errors import ConfigError, warning_on_failure
from train.inputs import fingerprints
from train.inputs.prepare import Inputs
from train.inputs.settings import output_folder

FILE, VERSION = "run.json", 3
WRITTEN_BY_A_RUN = {"checkpoints", *EXPORTS, "config.yaml", "metrics.jsonl", "system.txt"}
SYSTEM_FILE = "system.txt"  # the system prompt that all of the run's conversations had, for `podtune generate`


log = logging.getLogger(__name__)


class RunRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = VERSION
    given: dict[str, Any]  # the fixed settings, as the user wrote them
    resolved: dict[str, Any]  # the same, as they became
    date: datetime.date  # what chat templates see as today
    revision: int = 1  # of the rules that turned the data into tokens
    token_rule: int = 1  # by which never-trained tokens were found and started
    contents: dict[str, Any] = {}  # fingerprints of what the settings name
    behaviour: dict[str, list[float]] = {}  # what custom functions give on fixed inputs
    weights: dict[str, str] = {}  # the same for weights, which a resumed run may not need to fetch
    plans: dict[str, Any] = {}  # by hardware: the `parallel` that was asked for, and the one that was chosen
    rolled_back_to: int | None = None
    exported: dict[str, Any] | None = None
    exported_files: dict[str, int | None] = {}  # their checksums, by their paths in the run's folder
    reward_code: dict[str, int] = {}  # checksums, by the function's name
    chosen: dict[str, list[Any]] = {}  # for each setting that was left open: what was given, and what it became
    curves_id: str | None = None  # for W&B, which drops steps that it has seen. A new start or a rollback changes it.

    def with_its_defaults(self, config: Config) -> Config:
        if config.run.is_open:  # whatever today's rule would choose. Earlier releases stored no choice, and made 1.
            config = config.replace({"run.epochs": self.chosen.get("run.epochs", ["auto", 1])[1]})
        if self.revision > LENIENT_REVISION:
            return config
        settings, began = config.flat(), with_settings(config, self.given).flat()
        former = {name: value for name, value in FORMER_DEFAULTS.items() if settings[name] == "auto"}
        if config.traits.is_rewarded:  # its limit was its own then too
            former.pop("eval.max_new_tokens", None)
        return config.replace(
            {name: x for name, x in former.items() if name.startswith(MAY_CHANGE) or began[name] == x}
        )

    def choices(self, config: Config) -> dict[str, list[Any]]:
        """The run's `chosen`, worked out for the earlier releases that did not store it."""
        given, resolved = (with_settings(config, fixed).flat() for fixed in (self.given, self.resolved))
        found = {name: [given[name], value] for name, value in resolved.items() if given.get(name, value) != value}
        for plan in self.plans.values():
            asked = plan["asked"].items()
            found |= {f"parallel.{name}": [x, config.flat()[f"parallel.{name}"]] for name, x in asked if x == "auto"}
        return found | self.chosen

    def changes(self, config: Config, but: Container[str] = ()) -> list[str]:
        given, resolved = (with_settings(config, fixed).flat() for fixed in (self.given, self.resolved))
        if (config.lora is None) != ("lora" in given):
            return [f"lora is {'set, but was not' if config.lora else 'not set, but was'}"]
        if "rounding" not in config.model.model_fields_set:  # a run from before that key has another default
            config = config.replace({"model.rounding": given["model.rounding"]})
        return [
            f"{name} is {reprlib.repr(value)}, but was {reprlib.repr(given[name])}"
            for name, value in config.flat().items()
            if name not in but and value not in (given[name], resolved[name])
        ]

    def write(self, output: epath.Path) -> None:
        write_whole(
            output / FILE, json.dumps(with_checksum(self.model_dump(mode="json") | {"version": VERSION}), indent=2)
        )


def version_1_curves_id(output: epath.Path, config: Config) -> str:
    return hashlib.sha256(f"{output} {fixed_settings(config)}".encode()).hexdigest()[:16]


def write_settings(output: epath.Path, record: RunRecord, config: Config) -> None:
    record.write(output)
    with warning_on_failure("config.yaml could not be written"):
        write_whole(output / "config.yaml", config_text(config))


def write_data_notes(output: epath.Path, inputs: Inputs) -> None:
    corpus = inputs.corpus
    with warning_on_failure(f"skipped.txt or {SYSTEM_FILE} could not be written"):
        if corpus.skipped:
            write_whole(output / "skipped.txt", "".join(f"{line}\n" for line in corpus.skipped), corpus.is_private)
        if inputs.shared_system is not None:
            write_whole(output / SYSTEM_FILE, inputs.shared_system, corpus.is_private)
        elif (output / SYSTEM_FILE).exists():  # an earlier start had other data
            (output / SYSTEM_FILE).unlink()


def read_record(output: epath.Path) -> RunRecord | None:
    present = file_names(output)
    if FILE not in present:
        if clashes := sorted(WRITTEN_BY_A_RUN.intersection(present)):
            raise ConfigError(
                f"output: {output} is not a podtune run, yet holds {', '.join(clashes)}. Name another folder."
            )
        return None
    try:
        stored = json.loads((output / FILE).read_bytes())
        if stored["version"] > VERSION:
            raise ConfigError(
                f"{output} was written by a newer podtune, or its {FILE} is damaged. Upgrade to resume it."
            )
        if not is_intact(stored):
            raise ValueError
        return RunRecord.model_validate(stored)
    except (ValueError, ValidationError, KeyError, TypeError):
        raise ConfigError(
            f"{output / FILE} is damaged. Restore it, or start a new output with model.source={output}."
        ) from None


def _run_beside(file: str) -> epath.Path | None:
    """The run whose config.yaml this is."""
    beside = epath.Path(file if is_remote(file) else os.path.realpath(os.path.expanduser(file))).parent
    return beside if epath.Path(file).name == "config.yaml" and (beside / FILE).exists() else None


def _real(output: epath.Path) -> epath.Path:
    return output if is_remote(output) else epath.Path(os.path.realpath(output))


def load_for_its_output(source: str | Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A configuration. Where one run's config.yaml starts another, what was left open for the first is open again."""
    if not isinstance(source, str) or "output" not in overrides or not (beside := _run_beside(source)):
        return load_config(source, overrides)
    first, record = load_config(source, {}), read_record(beside)
    output = output_folder(load_config(source, {"output": overrides["output"]}))
    if not record or _real(output) == beside:
        return load_config(source, overrides)
    settings, earlier = first.flat(), read_record(output) if FILE in file_names(output) else None
    began = with_settings(first, earlier.given).flat() if earlier else {}
    reopened = {
        name: given
        for name, (given, became) in record.choices(first).items()
        if name not in PINNED and settings.get(name) == became != began.get(name)
    }
    return load_config(source, {name: x for name, x in reopened.items() if name not in overrides} | dict(overrides))


def check_output_of(file: str, config: Config) -> None:
    """Refuse a run's config.yaml that names another folder than its own.

    A run's config.yaml names its folder, so a copy's would train and prune the original.
    """
    output = output_folder(config)
    if not (beside := _run_beside(file)) or beside == _real(output):
        return
    remedy = f"To go on with the run that is beside the file, add output={beside}"
    raise ConfigError(f"{file} names another folder than its own, {output}. {remedy}, or else output={output}.")


def refuse_changes(output: epath.Path, changes: list[str]) -> None:
    if changes:
        raise ConfigError(
            "\n".join([f"{output} holds a run that this command would change:", *(f"  {line}" for line in changes)])
            + "\nUndo that, or name another output. "
            + f"Only {', '.join(MAY_CHANGE[1:])} may change on a resume."
        )


def refuse_other_contents(
    output: epath.Path, record: RunRecord, contents: dict[str, Any], behaviour: dict[str, Any]
) -> None:
    changed = [name for name, value in contents.items() if record.contents.get(name) != value]
    changed = changed or fingerprints.changed_behaviour(record.behaviour, behaviour)
    if changed == ["data"] and record.revision <= LENIENT_REVISION:
        log.warning(
            "If the files are the same, this podtune reads them more exactly than the one that began the run. "
            "Finish it with that version, or go on with model.source=%s.",
            output,
        )
    refuse_changes(output, [f"the {name} is not what the run started with" for name in changed[:1]])
