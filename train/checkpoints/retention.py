"""Which checkpoints stay: the newest, the best, those that another run builds on, and whatever might be of use."""

import functools
import itertools
import json
import logging
import operator
from collections.abc import Sequence
from typing import Any

from etils import epath

from data.storage.files import file_names, move_folder, write_whole
from model.formats import kept
from model.formats.orbax import COMMIT_FILE, PROGRESS, complete_steps
from model.formats.runs import KEPT
from model.formats.source import checkpoint_of
from train.errors import warning_on_failure

log = logging.getLogger(__name__)

# In a bucket a save has no temporary name. This file tells one that was cut short from one that lost its marker.
SAVING = ".saving"
USED_BY = "used_by.txt"


def keep_for(output: epath.Path, source: str) -> None:
    """If `source` is another run's checkpoint, stop that run from pruning it."""
    with warning_on_failure(f"{source} could not be marked as in use, so extending its run may prune it"):
        if (checkpoint := checkpoint_of(source)) and not (checkpoint / USED_BY).exists():
            write_whole(checkpoint / USED_BY, f"{output} needs this checkpoint. Delete this file to have it pruned.\n")


def keep_checkpoint(output: epath.Path, step: int, reason: str, exports: Sequence[epath.Path] = ()) -> None:
    if (checkpoint := output / "checkpoints" / str(step)).exists() and (exports or not (checkpoint / KEPT).exists()):
        lines = [f"{reason} Delete this file to have it pruned.", *(str(each.relative_to(output)) for each in exports)]
        write_whole(checkpoint / KEPT, "".join(f"{line}\n" for line in lines))


def keep_finished(output: epath.Path, step: int) -> None:
    """Keep a finished run's model before the run goes on, as a checkpoint and as it was exported."""
    was_named = not (output / kept.FOLDER).exists() and is_in_use(output / "checkpoints", step)
    copies = [kept.keep(output / name) for name in kept.EXPORTS if kept.is_export(output / name)]
    keep_checkpoint(output, step, "The run once finished with this model.", copies)
    for copy in copies:
        log.info("The model that this run finished with is kept as %s.", copy)
    if was_named and copies:
        log.warning(
            "An adapter that names %s as its base in adapter_config.json must now name %s.", output / "hf", copies[0]
        )


def is_in_use(folder: epath.Path, step: int) -> bool:
    return (folder / str(step) / USED_BY).exists()


def _stored(checkpoint: epath.Path, *keys: str) -> Any:
    """A value of its progress. None if that is damaged, or from before there was such a value."""
    try:
        return functools.reduce(operator.getitem, keys, json.loads((checkpoint / PROGRESS).read_bytes()))
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def prune(folder: epath.Path, keep: int) -> None:
    with warning_on_failure(f"Old checkpoints in {folder} could not be removed. The next save tries again"):
        *earlier, last = complete_steps(folder)
        # A checkpoint that was saved only for being the best must not push out one that the user asked for.
        earlier.sort(key=lambda step: (not _stored(folder / str(step), "is_unscheduled"), step))
        kept = [*earlier, last][-keep:]
        kept += [_stored(folder / str(step), "best", "step") for step in kept]  # a resume may start from any of them
        for step in (int(name) for name in file_names(folder) if name.isdecimal()):
            is_spared = step in kept or is_in_use(folder, step) or (folder / f"{step}/{KEPT}").exists()
            if step < last and not is_spared:
                (folder / str(step) / COMMIT_FILE).unlink(missing_ok=True)  # so that half of one is never read
                (folder / str(step)).rmtree()


def clear_after(folder: epath.Path, step: int, reason: str) -> None:
    """Make way for the saves after `step`. Whatever might be of use is renamed, not deleted."""
    present, complete = file_names(folder), complete_steps(folder)
    cut_short = {(folder / SAVING).read_bytes()} if SAVING in present else set()
    for name in reversed(present):
        is_complete = name.isdecimal() and int(name) in complete
        if ".orbax-checkpoint-tmp" in name or (name.encode() in cut_short and not is_complete):
            (folder / name).rmtree()
        elif name.isdecimal() and int(name) > step:
            label = reason if is_complete else "incomplete"
            names = (f"{name}.{label}.{n}" if n > 1 else f"{name}.{label}" for n in itertools.count(1))
            move_folder(folder / name, aside := folder / next(free for free in names if free not in present))
            log.info("Checkpoint %s is %s. It is kept as %s.", name, label.replace("_", " "), aside)
