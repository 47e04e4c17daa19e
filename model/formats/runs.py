"""What a run's folder says about one of its checkpoints. The folder may be gone or damaged, and nothing here fails."""

import json
import logging
import math
import zlib
from typing import Any

from etils import epath

from model.errors import ModelError
from model.formats.files import Settings
from model.formats.integrity import is_intact
from model.formats.orbax import PROGRESS

log = logging.getLogger(__name__)


def run_of(checkpoint: str) -> epath.Path | None:
    path = epath.Path(checkpoint)
    return path.parent.parent if path.parent.name == "checkpoints" and path.name.isdecimal() else None


def run_around(folder: str) -> epath.Path | None:
    """The run whose folder holds this model, such as its hf/."""
    parent = epath.Path(folder).parent
    return parent if (parent / "run.json").exists() else None


def recorded(run: epath.Path, *keys: str) -> dict[str, Any]:
    """The object under `keys` in run.json, or an empty one."""
    try:
        if not is_intact(found := json.loads((run / "run.json").read_bytes())):
            raise ValueError
        for key in keys:
            found = found.get(key) or {}
        return dict(found)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError):
        log.warning("%s is damaged or cannot be read, so what it says about the model is left out.", run / "run.json")
        return {}


def export_of(checkpoint: str) -> str | None:
    """The run's hf/, if that was exported from this checkpoint."""
    if not (run := run_of(checkpoint)):
        return None
    exported = recorded(run, "exported")
    is_same = exported.get("step") == int(epath.Path(checkpoint).name) and "hf" in str(exported.get("formats"))
    return str(run / "hf") if is_same and (run / "hf/config.json").exists() else None


def exported_from(source: str) -> epath.Path | None:
    """The checkpoint behind a run's hf/."""
    if (folder := epath.Path(source)).name != "hf" or not folder.exists():
        return None
    checkpoint = folder.parent / "checkpoints" / str(recorded(folder.parent, "exported").get("step"))
    return checkpoint if checkpoint.exists() else None


def _verified_metrics(run: epath.Path, step: int) -> bytes:
    """The run's file if it starts as the checkpoint says, or else the checkpoint's copy. Version 1 says nothing."""
    checkpoint = run / "checkpoints" / str(step)
    try:
        if not is_intact(progress := Settings.read(checkpoint / PROGRESS, optional=True).values):
            raise ValueError
    except (ValueError, ModelError):
        log.warning("%s is damaged, so the model card's scores are not verified.", checkpoint / PROGRESS)
        progress = {}
    original, copy = run / "metrics.jsonl", checkpoint / "progress/metrics.jsonl"
    for path in (original, copy) if original.exists() else (copy,):
        content = path.read_bytes()
        if progress.get("metrics_checksum") in (None, zlib.crc32(content[: progress.get("metrics_bytes")])):
            if path == copy and original.exists():
                log.warning("%s is damaged, so the model card's scores are from the checkpoint's copy.", original)
            return content
    raise ValueError


def held_out_scores(run: epath.Path, last_step: int) -> dict[int, dict[str, float]]:
    """By step: the scores from before training, and the latest ones up to `last_step`."""
    path = run / "metrics.jsonl"
    scores: dict[int, dict[str, float]] = {}
    try:
        lines, is_damaged = _verified_metrics(run, last_step).splitlines(), False
    except (OSError, ValueError, TypeError, ModelError) as error:
        lines, is_damaged = [], not isinstance(error, FileNotFoundError)
    for text in lines:
        try:
            line = json.loads(text)
            found = {name: x for name, x in line.items() if name.startswith("eval_") and x is not None}
            if all(map(math.isfinite, found.values())) and found and line["step"] in range(last_step + 1):
                scores[int(line["step"])] = found
        except (ValueError, TypeError, AttributeError, KeyError, OverflowError):
            is_damaged = True
    if is_damaged:
        log.warning("%s is damaged or cannot be read, so the model card may lack scores.", path)
    return {step: scores[step] for step in sorted(scores) if step in (0, max(scores))}
