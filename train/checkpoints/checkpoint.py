"""A run's checkpoints: saved in the background, verified when restored, and never lost to a mistake.

checkpoints/STEP/weights     float32 master weights
                 optimizer   its state, by field and weight, such as AdamW's mu.down and nu.down
                 model       the description and tokenizer that make the checkpoint a model source
                 progress    a few numbers, of which one is the position in the data, and a copy of the metrics
"""

import contextlib
import gc
import json
import logging
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax import Array
from pydantic import BaseModel

from data.storage.addresses import is_remote
from data.storage.files import write_whole
from data.storage.integrity import has_status, is_damage, is_intact, is_passing, reason, root_cause, with_checksum
from model.formats import chunks
from model.formats.orbax import PROGRESS
from train.checkpoints.array_reader import ArrayReader
from train.checkpoints.array_writer import ArrayWriter
from train.checkpoints.best import Best
from train.checkpoints.retention import SAVING, prune
from train.errors import ConfigError, Interrupted, TrainingError, TransientError, warning_on_failure
from train.hosts.cluster import RESUME, Cluster
from train.shapes import ParamState

VERSION = 2
METRICS = "metrics.jsonl"
PYTHONS_OWN = (ValueError, LookupError, TypeError, AttributeError, AssertionError)
# orbax ends a save after this long, however well it is going. On several hosts, the watchdog ends a stalled one sooner.
SAVE_TIMEOUT_SECONDS = 24 * 3600
log = logging.getLogger(__name__)


class Progress(BaseModel):
    version: int = VERSION
    step: int = 0
    rows: int = 0  # consumed so far, through all epochs
    applied: int = 0  # the optimizer's steps that were not skipped
    metrics_bytes: int = 0  # how much of metrics.jsonl belongs to this step and those before
    metrics_checksum: int | None = None  # of that much. Version 1 has none.
    owes_evaluation: bool = False  # one was due, but a signal left no time for it
    is_unscheduled: bool = False  # it was saved only for being the best
    best: Best = Best()
    seconds: float = 0  # of wall time, from each start to its last checkpoint
    checksums: dict[str, int] = {}


def read_progress(checkpoint: epath.Path) -> Progress:
    stored = json.loads((checkpoint / PROGRESS).read_bytes())
    if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
        raise ValueError("its progress.json has no version")
    if stored["version"] > VERSION:
        raise ConfigError(f"{checkpoint} was written by a newer podtune, or is damaged. Upgrade to resume it.")
    if not is_intact(stored) or str(stored.get("step")) != checkpoint.name:
        raise ValueError("its progress.json is not the one that was saved")
    return Progress.model_validate(stored)


class _FilesHandler(ocp.AsyncCheckpointHandler):
    """Writes plain files into a checkpoint in the background, under the same commit as the arrays."""

    async def async_save(self, directory: epath.Path, args: "_Files") -> list[Any]:
        async def write() -> None:
            for name, content in args.contents.items() if jax.process_index() == 0 else ():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                write_whole(directory / name, content)

        return [ocp.future.CommitFutureAwaitingContractedSignals(write())]

    def save(self, directory: epath.Path, args: "_Files") -> None:
        raise TypeError("Checkpoints are saved asynchronously.")

    def restore(self, directory: epath.Path, args: Any = None) -> Path:
        return Path(directory)


@dataclass
class _Files(ocp.args.CheckpointArgs):
    contents: dict[str, bytes]


def _items(masters: dict[str, ParamState]) -> dict[str, Any]:
    fields: dict[str, dict[str, Array]] = {}
    for name, master in masters.items():
        for field, array in master.state.items():
            fields.setdefault(field, {})[name] = array
    weights = {name: master.weight for name, master in masters.items()}
    return {"weights": weights} | ({"optimizer": fields} if fields else {})  # plain SGD has no state


@jax.jit
def _sums_of_bits(masters: dict[str, ParamState]) -> dict[str, Array]:
    def total(array: Array) -> Array:
        bits = array.astype(jnp.uint8) if array.dtype == jnp.bool_ else array.view(f"uint{8 * array.dtype.itemsize}")
        return bits.sum(dtype=jnp.uint32)

    on_chip = jax.device_put(masters, jax.memory.Space.Device)
    return {name: sum(map(total, master.state.values()), total(master.weight)) for name, master in on_chip.items()}


def _is_on_host(masters: dict[str, ParamState]) -> bool:
    return any(master.weight.sharding.memory_kind == "pinned_host" for master in masters.values())


def checksums(masters: dict[str, ParamState]) -> dict[str, Array]:
    """Each weight's checksum, which is the same on every mesh.

    They cover the whole way from the devices to storage and back.
    """
    groups = [{name: master} for name, master in masters.items()] if _is_on_host(masters) else [masters]
    return {name: total for group in groups for name, total in _sums_of_bits(group).items()}


def _is_relevant(record: logging.LogRecord) -> bool:
    """Whether to show a log record. At every save, orbax would warn of two features that are not in use."""
    return not str(record.msg).startswith("No ArrayMetadata Store") and "Skipping merge of OCDBT" not in str(record.msg)


@contextlib.contextmanager
def _abandoned_reads_unreported() -> Iterator[None]:
    """Silence the errors of abandoned reads.

    When one read fails orbax drops the others, and each would print a traceback as it is collected.
    """
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        yield
    finally:
        gc.collect()
        sys.unraisablehook = hook


def _check_descriptions(path: epath.Path, items: dict[str, Any]) -> None:
    """Raises ValueError unless the files that describe a checkpoint's arrays say what orbax wrote for these."""
    read_progress(path)
    for item, tree in items.items():
        leaves = {tuple(each.key for each in keys): x for keys, x in jax.tree.leaves_with_path(tree)}
        found = json.loads((path / item / "_METADATA").read_bytes())
        expected = {
            str(keys): {
                "key_metadata": [{"key": key, "key_type": 2} for key in keys],
                "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
            }
            for keys in leaves
        }
        if not isinstance(found, dict) or found.get("tree_metadata") != expected or found.get("use_zarr3") is not True:
            raise ValueError(f"{item}/_METADATA does not describe its arrays")
        for keys, like in leaves.items():
            array = chunks.open_array(path / item, ".".join(keys), False, like.shape)
            if (array.shape, array.dtype.name) != (like.shape, like.dtype.name):
                raise ValueError(f"{item}/{'.'.join(keys)} has another shape or type")


class Checkpoints:
    def __init__(self, output: epath.Path, keep: int, cluster: Cluster) -> None:
        self.folder, self.keep, self.cluster = output / "checkpoints", keep, cluster
        logging.getLogger("absl").addFilter(_is_relevant)
        arrays = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False,  # plain objects need no conditional writes, and no merging of the hosts' indexes
            use_zarr3=True,
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, ArrayWriter())),
        )
        handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for item in ("weights", "optimizer"):
            handlers.add(item, ocp.args.PyTreeSave, arrays)
        for item in ("model", "progress"):
            handlers.add(item, _Files, _FilesHandler())
        # No bucket can rename a folder at once, but orbax knows that only of gs://.
        modes = ocp.options.AtomicityMode
        commit = ocp.options.AtomicityOptions(mode=modes.COMMIT_FILE if is_remote(output) else modes.AUTO)
        options = ocp.CompositeOptions(atomicity_options=commit)
        composite = ocp.CompositeCheckpointHandler(handler_registry=handlers, composite_options=options)
        self._writer = ocp.AsyncCheckpointer(composite, timeout_secs=SAVE_TIMEOUT_SECONDS, atomicity_options=commit)
        self._background, self._pruner = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, masters: dict[str, ParamState], progress: Progress, model_files: Path, metrics: bytes = b"") -> None:
        """Start saving a checkpoint. Returns once the arrays are in host memory."""
        self.wait()
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in _items(masters).items()}
        # Summing in the background would hold a CPU up for longer, as it competes with the writer.
        summary = json.dumps(
            with_checksum(progress.model_dump() | {"checksums": jax.tree.map(int, checksums(masters))})
        )
        files = {str(x.relative_to(model_files)): x.read_bytes() for x in model_files.rglob("*") if x.is_file()}
        position = _Files({"progress.json": summary.encode(), METRICS: metrics})
        arguments = ocp.args.Composite(**items, model=_Files(files), progress=position)
        if is_remote(self.folder) and self.cluster.is_main:
            with warning_on_failure("If this save is cut short, its remains will be kept"):
                write_whole(self.folder / SAVING, str(progress.step))
        self._writer.save(self.folder / str(progress.step), args=arguments)
        self._saving = self._background.submit(self._finish, progress.step)
        if _is_on_host(masters):  # the writer then reads the very buffers that the next update would overwrite
            self.wait()

    def _finish(self, step: int) -> None:
        try:
            self._writer.wait_until_finished()
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            if isinstance(error.__cause__, jax.errors.JaxRuntimeError):  # orbax's TimeoutError, from a barrier
                raise Interrupted(f"Contact with another host was lost during a save. {RESUME}") from error
            raise TrainingError(
                f"Checkpoint {step} could not be written to {self.folder}: {reason(error)}\n"
                "Any earlier ones are intact. Free some space or restore access, then run the same command again."
            ) from error
        if self.cluster.is_main:
            self._pruner.submit(prune, self.folder, self.keep)  # in a bucket that is slow, and no save waits for it
            with contextlib.suppress(Exception):  # beside a complete checkpoint the file means nothing
                (self.folder / SAVING).unlink(missing_ok=True)

    def wait(self, *, block: bool = True) -> None:
        """Wait for the last save, and raise if it failed."""
        if self._saving and (block or self._saving.done()):
            saving, self._saving = self._saving, None
            saving.result()

    def close(self) -> None:
        self._background.shutdown()
        self._pruner.shutdown()
        logging.getLogger("absl").removeFilter(_is_relevant)

    def restore(self, abstract: dict[str, ParamState], steps: list[int]) -> tuple[dict[str, ParamState], Progress]:
        """The last of `steps` that every host can read whole."""
        for step in reversed(steps):
            masters: dict[str, ParamState] = {}
            progress, damage = Progress(), None
            with self.cluster.together(), _abandoned_reads_unreported():
                try:
                    masters, progress = self._read(abstract, self.folder / str(step))
                except ConfigError:
                    raise
                except Exception as error:
                    damage = self._damage(error, abstract, step)
            damage = next(filter(None, self.cluster.all_gather_object(damage)), None)
            if not damage and jax.tree.map(int, checksums(masters)) == progress.checksums:
                return masters, progress
            log.warning("Checkpoint %d is damaged: %s", step, damage or "its arrays are not the ones that were saved")
        raise ConfigError(
            f"No checkpoint of {', '.join(map(str, steps))} in {self.folder} can be read, as they are damaged. "
            "Restore one from a copy, or name another output to start again."
        )

    def _damage(self, error: Exception, abstract: dict[str, ParamState], step: int) -> str:
        """What is damaged, if that is why reading failed. Otherwise this raises, and the checkpoint stays as it is."""
        place, path = f"Checkpoint {step} in {self.folder}", self.folder / str(step)
        if isinstance(root := root_cause(error), PYTHONS_OWN) and not has_status(error):
            # orbax raises these for a damaged description, but so would a fault in it or in our code.
            try:
                _check_descriptions(path, _items(abstract))
            except Exception as found:
                error = found
            else:
                if not is_passing(error) and not str(root).startswith("Bad Request"):
                    raise TrainingError(
                        f"{place} shows no damage, yet reading it failed with {type(root).__name__}: {reason(error)}\n"
                        "That is a fault of podtune or of this version of orbax. Keep the run, and try the versions "
                        "in constraints.txt."
                    ) from error
        if is_damage(error):
            return reason(error)
        kind = TrainingError if "RESOURCE_EXHAUSTED" in str(error) else TransientError
        raise kind(f"{place} cannot be read at present: {reason(error)}") from None

    def _read(self, abstract: dict[str, ParamState], path: epath.Path) -> tuple[dict[str, ParamState], Progress]:
        progress = read_progress(path)
        registry = ocp.type_handlers.create_type_handler_registry((jax.Array, ArrayReader()))
        reader = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=registry)
        # The handler alone has no barriers, so a host that fails here leaves no other waiting.
        items = {
            name: reader.restore(
                path / name, args=ocp.args.PyTreeRestore(tree, ocp.checkpoint_utils.construct_restore_args(tree))
            )
            for name, tree in _items(abstract).items()
        }
        states = {
            name: {field: items["optimizer"][field][name] for field in like.state} for name, like in abstract.items()
        }
        return {name: ParamState(items["weights"][name], state) for name, state in states.items()}, progress
