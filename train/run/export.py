"""The end of a run: its last or its best checkpoint, converted to each format of `export.formats`."""

import logging
import shlex
from pathlib import Path
from typing import Any

from etils import epath

from data.storage.files import file_names, files_within
from data.storage.integrity import file_checksum
from model.errors import ModelError, some_of
from model.formats import kept
from model.formats.destination import foreign_contents, users_files
from model.formats.orbax import replace_description
from model.formats.source import open_model
from train.checkpoints.best import exported_step, warn_of_the_export
from train.checkpoints.checkpoint import Progress
from train.console import repeat_warnings, say
from train.convert import write_model
from train.errors import ConfigError, is_transient
from train.gguf_export import checked_for_gguf
from train.history import read_provenance
from train.run.advice import say_if_stopped_short, with_a_lower_rate
from train.run.finished import export_facts
from train.run.health import warn_if_diverged
from train.run.metrics import held_out_values, read_metrics
from train.run.state import Run

log = logging.getLogger(__name__)


def check_destinations(run: Run) -> None:
    """Check the export folders before training, so that no run ends by finding that it may not export."""
    if "gguf" in run.config.export.formats:
        _check_gguf(run)
    for name in run.config.export.formats:
        if others := foreign_contents(run.output / name):
            raise ConfigError(
                f"{run.output / name} holds {some_of(others, 3)}, which is no part of a model, so the run could not "
                "export there. Move that, or the whole folder, away."
            )


def _check_gguf(run: Run) -> None:
    inputs = run.inputs
    if inputs.vision:
        raise ConfigError("export.formats cannot have gguf, which holds no vision tower, since the data has images.")
    try:
        checked_for_gguf(inputs.architecture, inputs.stored.family if inputs.stored else None, inputs.tokenizer)
    except ModelError as error:
        raise ConfigError(f"export.formats cannot have gguf. {error}") from None


def _write_formats(run: Run, checkpoint: epath.Path, files: Path) -> dict[str, int | None]:
    # `export` may have changed since the checkpoint was saved, and every reader of the run must follow it.
    replace_description(checkpoint, epath.Path(files))
    checksums: dict[str, int | None] = {}
    for name in run.config.export.formats:
        model, folder = open_model(str(checkpoint)), run.output / name
        if kept.is_export(folder):  # it may have been edited while the run went on
            kept.keep(folder)
        dtype = run.config.export.gguf if name == "gguf" else None
        of_weights = write_model(
            model, folder, "peft" if name == "adapter" else name, dtype, True, read_provenance(model.pinned)
        )
        users = users_files(file_names(folder))
        own_files = (file for file in files_within(folder) if file.partition("/")[0] not in users)
        checksums |= {f"{name}/{file}": of_weights.get(file) or file_checksum(folder / file) for file in own_files}
    return checksums


def export(run: Run, progress: Progress, files: Path) -> dict[str, Any]:
    """Export the model, and return what that changes in the run's record. `files` are from `write_model_files`."""
    best = progress.best
    step = exported_step(run.config, best, progress.step)
    checkpoint = run.output / "checkpoints" / str(step)
    try:
        checksums = _write_formats(run, checkpoint, files)
    except ModelError as error:
        if step == progress.step or is_transient(error):
            raise
        raise ModelError(
            f"{error}\nThat is the best checkpoint. To export the last, set export.checkpoint=last."
        ) from None
    changes = {"exported": export_facts(run, step, progress.step, best), "exported_files": checksums}
    run.record.model_copy(update=changes).write(run.output)
    return changes


def say_ending(run: Run, progress: Progress) -> None:
    """Say which model was exported and where it is, what is wrong with it, and what to run next."""
    settings, best = run.config.export, progress.best
    step = exported_step(run.config, best, progress.step)
    checkpoint = run.output / "checkpoints" / str(step)
    best_one = f"best model, of update {step} with {run.config.best_metric} {best.value:.4g},"
    *others, last = [str(run.output / name) for name in settings.formats] or [str(checkpoint)]
    where = f"{', '.join(others)} and {last}" if others else last
    which = best_one if step != progress.step or (settings.checkpoint == "best" and best.step) else "model"
    repeat_warnings()
    _warn_of_stale_exports(run, step)
    lines = read_metrics(run.output)
    values = held_out_values(lines).get(run.config.best_metric.removeprefix("eval_"), {})
    warn_of_the_export(run.config, run.output, best, step, values, with_a_lower_rate(run))
    # The loss of a run with rewards, or of a loop of the user's, may say nothing of the model.
    if step not in values and run.reads_data and not run.rewards:
        warn_if_diverged([line for line in lines if line["step"] <= step], with_a_lower_rate(run))
    if step != progress.step and settings.checkpoint == "auto":
        say(f"The last update is clearly worse than update {step}. To export it even so, set export.checkpoint=last.")
    if all("skipped" in line for line in lines if "grad_norm" in line) and any("skipped" in line for line in lines):
        which = "model, which has learned nothing since every update was skipped,"
    say(f"{_ending(run, progress)}. The {which} is in {where}.")
    if run.reads_data and not run.custom.is_in_sweep:
        has_report = (run.output / "report.html").exists()
        say(f"Its report is {run.output / 'report.html'}. To try it:" if has_report else "To try it:")
        say(f"  {shlex.join(['podtune', 'generate', str(run.output), '--prompt', 'TEXT'])}")
        if step == run.updates.steps:
            say_if_stopped_short(run, held_out_values(lines).get("loss", {}))


def _warn_of_stale_exports(run: Run, step: int) -> None:
    for name in kept.EXPORTS:
        folder = run.output / name
        if name not in run.config.export.formats and kept.is_export(folder) and kept.step_of(folder) != step:
            log.warning("%s still holds an earlier model. Add %s to export.formats, or delete it.", folder, name)


def _ending(run: Run, progress: Progress) -> str:
    if not run.reads_data:
        return f"Exported after update {progress.step}"
    if progress.step == run.updates.steps:
        return "Finished"
    if progress.best.is_out_of_patience(run.config.eval.patience):
        return f"Stopped after update {progress.step}, as eval.patience ran out with no new best"
    return f"{'The sweep' if run.custom.is_in_sweep else 'A callback'} stopped the run after update {progress.step}"
