"""What an output folder's past means for a command: the settings that it runs with, and where it goes on from."""

import datetime
import logging

from etils import epath

from data.settings import REVISION
from data.storage.files import file_names
from model.formats.kept import EXPORTS
from model.formats.orbax import complete_steps
from train.checkpoints.retention import USED_BY, is_in_use
from train.config.schema import Config
from train.config.stored import fixed_settings, with_settings
from train.errors import ConfigError
from train.inputs.records import PASSED_RECORDS
from train.inputs.sources import refuse_merged_adapter, replaced_sources
from train.inputs.starting_model import TOKEN_RULE
from train.run.record import RunRecord, read_record, refuse_changes
from train.run.state import Run

log = logging.getLogger(__name__)


def holds_a_model(output: epath.Path) -> bool:
    return bool(complete_steps(output / "checkpoints") or EXPORTS.keys() & set(file_names(output)))


def settings_for(
    given: Config, output: epath.Path, has_past: bool, today: datetime.date, lasting: dict[str, str]
) -> tuple[Config, Config, RunRecord]:
    """The given configuration, the one to run, and the run's record.

    `lasting` has the paths that a new run reads in place of other runs' exports.
    """
    record = read_record(output)
    if not (record and has_past):  # with nothing to lose, the settings may change
        refuse_merged_adapter(given)
        record = RunRecord(
            given=fixed_settings(given), resolved={}, date=today, revision=REVISION, token_rule=TOKEN_RULE
        )
        return given, given.replace(lasting), record
    given = record.with_its_defaults(given)
    passes_records, began = given.data.train == PASSED_RECORDS, record.given["data"]
    if record.contents.get("data") == PASSED_RECORDS and not passes_records:
        raise ConfigError(
            f"{output} was trained by a loop over podtune.Trainer, so only such a loop can go on with it. "
            f"To train its model further, name another output, with model.source={output}."
        )
    # A loop passes its records anew with each call, so it may change how they are read and put in rows.
    own = {name: value for name, value in given.flat().items() if name.startswith(("data.", "batch."))}
    free = {name: value for name, value in own.items() if passes_records and name != "data.system"}
    refuse_changes(output, record.changes(given, but=free))
    # The token cache is keyed on the rule as it was given.
    config = with_settings(given, record.resolved).replace({"data.too_long": began["too_long"]} | free)
    return given, config.replace(replaced_sources(config, record.weights)), record


def check_resume_point(run: Run) -> None:
    if run.rolls_back and run.done not in run.saved:
        kept = ", ".join(map(str, run.saved)) or "none"
        raise ConfigError(f"run.resume: {run.output} has no checkpoint {run.done}. It has: {kept}.")
    if run.rolls_back and (used := [n for n in run.saved if n > run.done and is_in_use(run.output / "checkpoints", n)]):
        marker = run.output / f"checkpoints/{used[0]}/{USED_BY}"
        raise ConfigError(
            f"run.resume: another run builds on checkpoint {used[0]}. To set it aside even so, delete {marker}."
        )
    if run.config.run.resume not in ("auto", run.done):
        log.info(
            "run.resume=%s was carried out before, so the run goes on from update %d. "
            "To roll back again, move the later checkpoints out of %s.",
            *(run.config.run.resume, run.done, run.output / "checkpoints"),
        )
    if run.reads_data and run.done > run.updates.steps:
        raise ConfigError(
            f"{run.output} has {run.done} updates already, more than the {run.updates.steps} that run.steps, "
            "run.epochs or run.tokens asks for. Raise that, or roll back with run.resume=STEP."
        )
