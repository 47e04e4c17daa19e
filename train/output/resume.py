"""`run.json`: what a run was started with, so that a resume is the same run."""

import datetime
import hashlib
import json
import logging
import os
import reprlib
from typing import Any

from etils import epath
from pydantic import BaseModel, ConfigDict, ValidationError

from model.formats.files import file_names, is_remote, write_whole
from model.formats.integrity import is_intact, sealed
from train.config.load import config_text
from train.config.schema import Config
from train.errors import ConfigError, warning_on_failure

log = logging.getLogger(__name__)

FILE, VERSION = "run.json", 2
MAY_CHANGE = ("output", "parallel", "run", "cache", "shards", "eval", "export", "log")
WRITTEN_BY_A_RUN = {"checkpoints", "hf", "adapter", "config.yaml", "metrics.jsonl"}
# Keys that version 1 lacked, and the values that mean what it did. They are left out at those, as are later sections
# at their defaults, because a run's stored reference scores are keyed on its settings.
LATER_SECTIONS = ("moe", "kto", "distill", "grpo")
LATER_KEYS: dict[str, dict[str, Any]] = {
    "model": {"freeze": [], "rounding": "nearest", "matmul_dtype": None},
    "data": {"system": None, "format": None, "documents": False, "mix_by": "examples"},
    "optimizer": {"name": "adamw", "final_share": 0},
    "lora": {"layers": "all"},
    "dpo": {"loss": "sigmoid", "sft_weight": 0, "gamma": 0.5},
}


def fixed_settings(config: Config) -> dict[str, Any]:
    unused = [name for name in LATER_SECTIONS if getattr(config, name) == Config.model_fields[name].default]
    settings = config.model_dump(mode="json", exclude={*MAY_CHANGE, *unused})
    for section, later in LATER_KEYS.items():
        if values := settings[section]:
            settings[section] = {name: x for name, x in values.items() if name not in later or x != later[name]}
    return settings


def with_settings(config: Config, fixed: dict[str, Any]) -> Config:
    free = {name: getattr(config, name) for name in MAY_CHANGE}
    later = {section: values | fixed[section] for section, values in LATER_KEYS.items() if fixed[section]}
    return Config.model_validate({"output": config.output} | fixed | later).model_copy(update=free)


class Record(BaseModel):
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
    curves_id: str | None = None  # for W&B, which drops steps that it has seen. A new start or a rollback changes it.

    def changes(self, config: Config) -> list[str]:
        given, resolved = (with_settings(config, fixed).flat() for fixed in (self.given, self.resolved))
        if (config.lora is None) != ("lora" in given):
            return [f"lora is {'set, but was not' if config.lora else 'not set, but was'}"]
        if "rounding" not in config.model.model_fields_set:  # a run from before that key has another default
            config = config.replace({"model.rounding": given["model.rounding"]})
        return [
            f"{name} is {reprlib.repr(value)}, but was {reprlib.repr(given[name])}"
            for name, value in config.flat().items()
            if value not in (given[name], resolved[name])
        ]

    def write(self, output: epath.Path) -> None:
        write_whole(output / FILE, json.dumps(sealed(self.model_dump(mode="json") | {"version": VERSION}), indent=2))


def version_1_curves_id(output: epath.Path, config: Config) -> str:
    return hashlib.sha256(f"{output} {fixed_settings(config)}".encode()).hexdigest()[:16]


def write_settings(output: epath.Path, record: Record, config: Config, skipped: list[str]) -> None:
    record.write(output)
    with warning_on_failure("config.yaml or skipped.txt could not be written"):
        write_whole(output / "config.yaml", config_text(config))
        if skipped:
            write_whole(output / "skipped.txt", "".join(f"{line}\n" for line in skipped))


def read_record(output: epath.Path) -> Record | None:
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
        return Record.model_validate(stored)
    except (ValueError, ValidationError, KeyError, TypeError):
        raise ConfigError(
            f"{output / FILE} is damaged. Restore it, or start a new output with model.source={output}."
        ) from None


def check_output_of(file: str, output: epath.Path) -> None:
    """A run's config.yaml names its folder, so a copy's would train and prune the original."""
    beside = epath.Path(file if is_remote(file) else os.path.realpath(os.path.expanduser(file))).parent
    original = output if is_remote(output) else epath.Path(os.path.realpath(output))
    if epath.Path(file).name != "config.yaml" or beside == original or not (beside / FILE).exists():
        return
    remedy = f"To go on with the run that is beside the file, add output={beside}"
    there, here = read_record(output), read_record(beside)
    if there and here and (there.given, there.curves_id) == (here.given, here.curves_id):
        raise ConfigError(
            f"{file} is in a copy of the run {output}, and names that. {remedy}, or else output={output}."
        )
    log.warning("%s names the output %s. %s.", file, output, remedy)


def refuse_changes(output: epath.Path, changes: list[str]) -> None:
    if changes:
        raise ConfigError(
            "\n".join([f"{output} holds a run that this command would change:", *(f"  {line}" for line in changes)])
            + "\nUndo that, or name another output. "
            + f"Only {', '.join(MAY_CHANGE[1:])} may change on a resume."
        )
