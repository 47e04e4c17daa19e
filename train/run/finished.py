"""Whether a run has nothing left to do, and whether its export is still the one that it wrote."""

import logging
from typing import Any

from data.storage.integrity import file_checksum
from model.formats import kept
from train.checkpoints.best import Best
from train.checkpoints.checkpoint import read_progress
from train.errors import ConfigError, warning_on_failure
from train.run.metrics import mended_metrics
from train.run.state import Run

log = logging.getLogger(__name__)

OWES_SCORES = "owes_scores"


def export_facts(run: Run, step: int, last_step: int, best: Best) -> dict[str, Any]:
    facts = {"step": step, "last_step": last_step, "best": best.model_dump(), **run.config.export.model_dump()}
    # If the run is stopped while it scores its exports, this has the same command do so again.
    return facts | ({OWES_SCORES: True} if run.reads_data and run.inputs.eval_rows and facts["formats"] else {})


def last_step_of(run: Run) -> int:
    """The update after which the run exported."""
    exported = run.record.exported or {}
    return exported.get("last_step", exported.get("step", 0))


def refuse_to_start_again(run: Run) -> None:
    """Refuse to start a finished run again, which would replace a model that no checkpoint could make again."""
    if run.has_past and not run.saved:
        raise ConfigError(
            f"{run.output} holds a finished model but no checkpoint, so this command would start again and replace "
            "it. Name another output, perhaps with that model as model.source."
        )


def is_finished(run: Run) -> bool:
    present = all((run.output / name / kept.EXPORTS[name]).exists() for name in run.config.export.formats)
    # Earlier releases lack these keys.
    exported: dict[str, Any] = {"checkpoint": "last", "gguf": run.config.export.gguf} | (run.record.exported or {})
    best = Best.model_validate(exported.get("best", {}))
    has_ended = last_step_of(run) == run.updates.steps or best.is_out_of_patience(run.config.eval.patience)
    is_as_asked = run.config.export.model_dump().items() <= exported.items()
    is_as_asked &= exported["checkpoint"] == "last" or best.metric == run.config.best_metric
    finished = present and has_ended and is_as_asked and not run.rolls_back
    if not finished:
        refuse_to_start_again(run)
    if finished and run.saved and (run.done != last_step_of(run) or OWES_SCORES in exported):
        return False
    if finished:
        _verify(run)
    return finished


def _verify(run: Run) -> None:
    if run.saved:
        with warning_on_failure(f"Checkpoint {run.done} is damaged or cannot be read"):
            mended_metrics(run.output, read_progress(run.output / "checkpoints" / str(run.done)))
    for name, checksum in run.record.exported_files.items():
        if file_checksum(run.output / name) != checksum:
            is_there = (run.output / name).exists()
            problem = f"{run.output / name} is {'damaged, or was edited after the export' if is_there else 'missing'}."
            if run.saved:
                problem += f" To export again, move {run.output / name.partition('/')[0]} away and run this again."
            if name.endswith(kept.WEIGHTS):
                raise ConfigError(problem)
            log.warning("%s", problem)
