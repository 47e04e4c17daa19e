"""Orbax folders: a run's checkpoints, and converted models, which lack only the training state.

    weights/   an orbax PyTree (zarr3) of `Architecture.weights`, with the vocabulary padded,
               or, in a LoRA run, of `Adapter.weights`
    model/     model.json and the tokenizer's files
    untouched.safetensors   in a converted multimodal model, the tensors outside its decoder. A run's checkpoints
               do not repeat them, but name the model that holds them as `base`.

The arrays go through `model.formats.chunks`. Orbax itself would hold a whole stacked array in memory, start a JAX
backend and wait for the other hosts.
"""

import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import tensorstore as ts
from etils import epath

from data.storage.files import file_names, files_within, is_folder, write_json, write_whole
from data.storage.integrity import file_checksum, is_damage, is_intact, reason, with_checksum
from model.architecture import Architecture
from model.errors import ModelError, some_of
from model.formats import chunks
from model.formats.generation import with_stop_ids
from model.formats.settings import Settings
from model.formats.stored import (
    DTYPES,
    Index,
    Original,
    StoredModel,
    Weights,
    WeightStream,
    blocks,
    export_dtypes,
    layers_of,
    rows_per_block,
)
from model.formats.tensor_files import StoredTensor, checksum_of, read_header, write_file
from model.lora import Adapter
from model.specs import WeightSpec

log = logging.getLogger(__name__)

VERSION = 2
DESCRIPTION, PROGRESS = "model/model.json", "progress/progress.json"
EDITABLE = ("base",)  # for when it has moved. Its fingerprint still guards it.
COMMIT_FILE = "commit_success.txt"  # what orbax writes last, on disks and in buckets
UNTOUCHED = "untouched.safetensors"
WRITES_IN_FLIGHT = 3
REMEDY = "Restore it from a copy, or name an earlier checkpoint."
PYTREE_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"


def describe(
    folder: epath.Path,
    architecture: Architecture,
    generation: dict[str, Any],
    export_dtype: str,
    family: str | None = None,
    *,
    dither_seeds: Mapping[str, int] = MappingProxyType({}),
    original: Original | None = None,
    untouched_checksum: str | None = None,
    adapter: Adapter | None = None,
    base: str | None = None,
    base_fingerprint: str | None = None,
    merge_into: Literal["trained", "original"] = "trained",
) -> None:
    """Writes model.json into a checkpoint's model/ folder, with a checksum of each file that is there.

    With an adapter, `base` is the source's `StoredModel.pinned` and `base_fingerprint` its `fingerprint`. The
    adapter's `token_ids` must include every row of the tables that differs from the base's: added tokens too.
    """
    description = {
        "version": VERSION,
        "architecture": asdict(architecture),
        "family": family,
        "generation": generation,
        "export_dtype": export_dtype,
        "dither_seeds": dict(dither_seeds),
    }
    if original:
        description |= {"original": asdict(original), "untouched_checksum": untouched_checksum, "base": base}
    if adapter:
        description |= {
            "adapter": asdict(adapter),
            "base": base,
            "base_fingerprint": base_fingerprint,
            "merge_into": merge_into,
        }
    folder.mkdir(parents=True, exist_ok=True)
    description["files"] = {name: file_checksum(folder / name) for name in files_within(folder) if name != "model.json"}
    write_json(folder / "model.json", with_checksum(description, EDITABLE))


def read_description(path: epath.Path) -> Settings:
    if not (path / COMMIT_FILE).exists():
        raise ModelError(f"{path} was not completely written: it has no {COMMIT_FILE}.")
    description = Settings.read(path / DESCRIPTION)
    version = description.values.get("version")
    if isinstance(version, int) and version > VERSION:
        raise description.error(
            f"this podtune reads format version {VERSION}, not {version}. Upgrade it, unless the file is damaged."
        )
    files = (
        description.get("files", dict[str, int], {}) if is_intact(description.values, EDITABLE) else {"model.json": -1}
    )
    for name, checksum in files.items():
        if file_checksum(path / "model" / name) != checksum:
            raise ModelError(f"{path}/model/{name} is damaged, or was edited. {REMEDY}")
    return description


def replace_description(path: epath.Path, files: epath.Path) -> None:
    """Make a checkpoint's model/ folder hold `files`, which also mends it."""
    for name in sorted(files_within(files), key=lambda name: name == "model.json"):
        if file_checksum(target := path / "model" / name) != file_checksum(files / name):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_whole(target, (files / name).read_bytes())


def complete_steps(checkpoints: epath.Path) -> list[int]:
    steps = [name for name in file_names(checkpoints) if name.isascii() and name.isdigit()]
    return sorted(int(step) for step in steps if (checkpoints / step / COMMIT_FILE).exists())


class OrbaxModel(StoredModel):
    def __init__(self, path: epath.Path, description: Settings, open_model: Callable[..., StoredModel]) -> None:
        self.pinned, self._open_model = str(path), open_model
        self.original = description.get("original", Original, None)
        self.base: str = description.get("base", str, "")
        self._untouched_checksum = description.get("untouched_checksum", str, None)
        self.folder = str(path / "model")
        self.architecture = description.get("architecture", Architecture)
        self.family = description.get("family", str, None)
        self.generation = with_stop_ids(description.get("generation", dict), [])
        self.dither_seeds = description.get("dither_seeds", dict[str, int], {})
        self.dtype = description.get("export_dtype", Literal[*DTYPES])

    def fetch(self) -> None:
        self._arrays = Arrays(epath.Path(self.pinned), self.specs)
        self.dtypes = self._arrays.dtypes
        if self.dtypes[self.architecture.typical_matrix] != self.dtype:  # a run's float32 master weights
            self.dtypes = export_dtypes(self.specs, self.dtype)

    @property
    def _moved_base(self) -> str:
        return f"If it has moved, set `base` in {self.pinned}/{DESCRIPTION}."

    def untouched(self) -> list[StoredTensor]:
        return self._untouched

    @functools.cached_property
    def _untouched(self) -> list[StoredTensor]:
        if self._untouched_checksum is None:
            return []
        holder = self.base or f"{self.pinned}/{UNTOUCHED}"
        problem = (
            f"{self.pinned} needs the tensors that training left untouched, such as a vision tower, from {holder}."
        )
        try:
            if not self.base:
                tensors = read_header(epath.Path(holder))
            elif (base := self._open_model(self.base)).pinned == self.pinned:
                raise ModelError("It names itself as its base.")
            else:
                base.fetch()
                tensors = base.untouched()
            if checksum_of(tensors) != self._untouched_checksum:
                raise ModelError("They were changed or damaged.")
        except ModelError as error:
            raise ModelError(f"{problem} {error}\n{self._moved_base if self.base else REMEDY}") from error
        return tensors

    def _read(self, name: str, index: Index) -> np.ndarray:
        return self._arrays.read(name, index)


class Arrays(Weights):
    """The weights/ of a folder, checked to be exactly `specs`."""

    def __init__(self, path: epath.Path, specs: dict[str, WeightSpec]) -> None:
        self._path, self._specs = path, specs
        weights = path / "weights"
        self._ocdbt = (weights / "manifest.ocdbt").exists()
        described = Settings.read(weights / "_METADATA").get("tree_metadata", dict, {})
        if extra := described.keys() - {str((name,)) for name in specs}:
            raise ModelError(
                f"{weights} is damaged, or has weights that model.json does not describe: {some_of(sorted(extra))}."
            )
        self._arrays = {}
        for name, spec in specs.items():
            with self._naming_damage(name):
                array = self._arrays[name] = chunks.open_array(weights, name, self._ocdbt, spec.padded_shape)
                if array.shape != spec.padded_shape:
                    raise ValueError(f"Its shape is {array.shape} instead of {spec.padded_shape}.")
        self.dtypes = {name: array.dtype.name for name, array in self._arrays.items()}
        if not all(map(chunks.is_checked, self._arrays.values())) and (path / PROGRESS).exists():
            self._verify_version_1()

    @property
    def specs(self) -> dict[str, WeightSpec]:
        return self._specs

    def _verify_version_1(self) -> None:
        """Verify a checkpoint of version 1.

        Its only checksums are of each weight together with its two moments, so all of that is read.
        """
        if not is_folder(self._path / "optimizer"):
            log.warning("%s cannot be verified without its optimizer/ folder.", self._path)
            return
        expected = Settings.read(self._path / PROGRESS).get("checksums", dict[str, int])
        for name, weight in self._arrays.items():
            with self._naming_damage(name):
                moments = (f"{moment}.{name}" for moment in ("mu", "nu"))
                arrays = [
                    weight,
                    *(chunks.open_array(self._path / "optimizer", x, False, weight.shape) for x in moments),
                ]
                if sum(map(chunks.sum_of_bits, arrays)) % 2**32 != expected.get(name):
                    raise ValueError("It, or its optimizer's state, is not what was saved.")

    def _read(self, name: str, index: Index) -> np.ndarray:
        with self._naming_damage(name):
            return self._arrays[name][index].read().result()

    @contextlib.contextmanager
    def _naming_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # tensorstore's only type
            if not is_damage(error):
                raise OSError(f"{self._path}: the weight {name} cannot be read. {reason(error)}") from error
            raise ModelError(
                f"{self._path}: the weight {name} is missing, truncated or damaged. {reason(error)}\n{REMEDY}"
            ) from error


def write(folder: epath.Path, stream: WeightStream) -> None:
    model, weights = stream.model, folder / "weights"
    started = time.time_ns()
    specs = {name: spec._replace(shape=spec.padded_shape) for name, spec in model.specs.items()}
    weights.mkdir(exist_ok=True)
    _write_arrays(weights, stream, specs)
    if untouched := sorted(model.untouched(), key=lambda tensor: -np.dtype(tensor.dtype).itemsize):
        write_file(folder / UNTOUCHED, [*untouched], (values for tensor in untouched for values in tensor.pieces()))

    leaves = {
        str((name,)): {
            "key_metadata": [{"key": name, "key_type": 2}],  # 2 is a dictionary's key
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in specs
    }
    layout = {"use_ocdbt": False, "use_zarr3": True, "store_array_data_equal_to_fill_value": True}
    write_json(weights / "_METADATA", {"tree_metadata": leaves, **layout})
    describe(
        folder / "model",
        model.architecture,
        model.generation,
        stream.dtype,
        model.family,
        dither_seeds=model.dither_seeds,
        original=model.original,
        untouched_checksum=checksum_of(untouched) if untouched else None,
    )
    times = {"init_timestamp_nsecs": started, "commit_timestamp_nsecs": time.time_ns()}
    write_json(folder / "_CHECKPOINT_METADATA", {"item_handlers": {"weights": PYTREE_HANDLER}, **times})
    for finished in (weights, folder):
        (finished / COMMIT_FILE).write_text("Written by podtune convert.\n")


def _write_arrays(weights: epath.Path, stream: WeightStream, specs: dict[str, WeightSpec]) -> None:
    """Write the weights. Each block is exactly one object, so nothing is read back or written twice.

    Objects are plain files. OCDBT would rewrite its manifest for each, and a bucket allows that once a second.
    """
    wanted = [b for name, spec in specs.items() for layer in layers_of(spec) for b in blocks(name, spec, layer)]
    context = chunks.context({"file_io_sync": False})  # the destination syncs once, at the end
    pending: deque[ts.WriteFutures] = deque()
    try:
        arrays = {}
        for name, spec in specs.items():
            block = (*([1] if spec.stacked else []), rows_per_block(spec), *spec.shape[spec.stacked + 1 :])
            layout = {"metadata": chunks.metadata(spec.shape, DTYPES[stream.dtypes[name]], block)}
            stored = chunks.spec(weights, name) | layout
            # A request whose reply was lost is sent again, and then finds the array there.
            arrays[name] = ts.open(stored, context=context, create=True, open=True).result()
        for (name, index), values in zip(wanted, stream.read(wanted), strict=True):
            target = arrays[name][index]
            if values.shape != target.shape:
                values = np.pad(values, [(0, target.shape[0] - len(values)), (0, 0)])
            pending.append(target.write(values, can_reference_source_data_indefinitely=True))
            if len(pending) > WRITES_IN_FLIGHT:
                pending.popleft().result()
        while pending:
            pending.popleft().result()
    except ValueError as error:  # how tensorstore reports a full disk or a refusing bucket
        raise OSError(reason(error)) from error
    finally:
        for unfinished in pending:
            unfinished.exception()  # waits, so that no file appears after the caller has cleaned up
