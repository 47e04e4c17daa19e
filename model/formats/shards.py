"""A model as safetensors shards with a tensor for each layer: what Hugging Face and Eole have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from data.storage.files import file_names
from model.errors import ModelError, some_of
from model.formats.expert_tensors import ExpertForm
from model.formats.hub import Snapshot
from model.formats.stored import DTYPES, Block, Index, StoredModel, WeightStream, blocks, layers_of
from model.formats.tensor_files import CODES, PRE_QUANTISED, StoredTensor, Tensor, read_header, write_file
from model.specs import WeightSpec

SHARD_BYTES = 5_000_000_000
PICKLES = (".bin", ".pth", ".pt", ".ckpt")

# Our name for each weight, and the format's. {} stands for the layer. Weights that share a name are that tensor's
# consecutive rows.
NameTable = dict[str, str]


class Place(NamedTuple):
    """Where a stored tensor belongs among our weights."""

    weight: str
    layer: int | None  # its place in the weight's stack


def places(specs: dict[str, WeightSpec], names: NameTable) -> dict[str, list[Place]]:
    """Every tensor that the format stores for these weights, layer by layer."""
    every = [Place(name, layer) for name, spec in specs.items() for layer in layers_of(spec)]
    number = {place: -1 if place.layer is None else specs[place.weight].layers[place.layer] for place in every}
    found: dict[str, list[Place]] = {}
    for place in sorted(every, key=number.__getitem__):
        found.setdefault(names[place.weight].format(number[place]), []).append(place)
    return found


def stored_shapes(specs: dict[str, WeightSpec], names: NameTable) -> dict[str, tuple[int, ...]]:
    def shape(parts: list[WeightSpec]) -> tuple[int, ...]:
        rows, columns = sum(spec.shape[spec.stacked] for spec in parts), parts[0].shape[parts[0].stacked + 1 :]
        if parts[0].role == "convolution":  # torch's has an axis of inputs
            return (rows, 1, *columns)
        return (rows, *columns)

    return {name: shape([specs[weight] for weight, _ in held]) for name, held in places(specs, names).items()}


def by_place(
    tensors: dict[str, StoredTensor], specs: dict[str, WeightSpec], names: NameTable
) -> dict[Place, StoredTensor]:
    found = {}
    for name, held in places(specs, names).items():
        row = 0
        for place in held if name in tensors else ():
            shape = specs[place.weight].shape[specs[place.weight].stacked :]
            found[place], row = tensors[name].part(row, shape), row + shape[0]
    return found


def check_tensors(
    tensors: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]], spare: list[str], complaint: str
) -> None:
    """Names what is missing, extra or misshapen. The `spare` ones may be there or not."""
    for tensor in tensors.values():
        if tensor.dtype not in DTYPES and tensor.name not in spare:
            raise ModelError(
                f"{tensor.path}: {tensor.name} has type {CODES[tensor.dtype]}, and only "
                f"{', '.join(map(CODES.__getitem__, DTYPES))} can be read. {PRE_QUANTISED}"
            )
    faults = {
        "Missing": [name for name in shapes if name not in tensors],
        "Extra": [name for name in tensors if name not in shapes and name not in spare],
        "Misshapen": [
            f"{name} is {list(tensors[name].shape)} instead of {list(shape)}"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    if report := [f"{kind}: {some_of(names)}." for kind, names in faults.items() if names]:
        raise ModelError("\n".join([complaint, *report]))


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(first.read(*block.where), second.read(*block.where))
        for block in blocks("", WeightSpec(first.shape, ("vocab", "hidden"), "table"), None)
    )


def refuse_pickles(folder: epath.Path) -> None:
    found = [name for name in file_names(folder) if name.endswith(PICKLES) and name != "training_args.bin"]
    if found:
        raise ModelError(
            f"{folder} holds pickled weights ({some_of(found, 2)}), which can run code and are never read. "
            "If you trust them, save them as safetensors with transformers: "
            "AutoModelForCausalLM.from_pretrained(OLD, dtype='auto').save_pretrained(NEW). "
            "For Meta's consolidated .pth files, use the same model's Hugging Face release."
        )


class SafetensorsModel(StoredModel):
    names: NameTable
    expert_form = ExpertForm()

    def __init__(self, folder: epath.Path, snapshot: Snapshot | None, declared_dtype: str | None) -> None:
        self._snapshot = snapshot
        self._tensors: dict[Place, StoredTensor] = {}
        self._files: set[str] = set()
        self.folder = str(folder)
        self.pinned = snapshot.pinned if snapshot else self.folder
        self.dtype = declared_dtype if declared_dtype in DTYPES else "float32"  # until fetch sees the tensors

    @abstractmethod
    def _shard_names(self) -> list[str]:
        """The files that hold the weights, downloaded if need be."""

    @abstractmethod
    def _has_no_effect(self, tensor: StoredTensor) -> bool:
        """Whether this is one of the format's known extras, without which the model is the same."""

    def locations(self) -> list[str]:
        return [self.folder, *self._files]  # a shard may be a link

    def fetch(self) -> None:
        tensors = self._read_headers()
        if self.architecture.tied_head and self.names["head"] in tensors:  # either name may be the one that was kept
            tensors.setdefault(self.names["embedding"], tensors[self.names["head"]])
        shapes = stored_shapes(self.specs, self.names)
        self._check(tensors, {k: x for each in shapes.items() for k, x in self.expert_form.stored(*each).items()})
        joined = {name: self.expert_form.joined(name, shape, tensors) for name, shape in shapes.items()}
        self._tensors = by_place(joined, self.specs, self.names)
        self._files = {str(tensor.path) for tensor in tensors.values()}
        found: dict[str, set[str]] = {}
        for place, tensor in self._tensors.items():
            found.setdefault(place.weight, set()).add(tensor.dtype)
        # Layers are stacked, so those of different types need the one type that holds them all.
        self.dtypes = {name: kinds.pop() if len(kinds) == 1 else "float32" for name, kinds in found.items()}
        self.dtype = self.dtypes[self.architecture.typical_matrix]

    def _read_headers(self) -> dict[str, StoredTensor]:
        folder = epath.Path(self.folder)
        if not (shards := self._shard_names()):
            refuse_pickles(folder)
            raise ModelError(f"{self.pinned} has no safetensors weights. Copy or download them too.")
        tensors: dict[str, StoredTensor] = {}
        for shard in shards:
            for tensor in read_header(folder / shard):
                if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise ModelError(f"{folder}: {tensor.name} is in both {first.path.name} and {shard}.")
        return tensors

    def _check(self, tensors: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]) -> None:
        head, embedding = self.names["head"], self.names["embedding"]
        spare = [head, *(name for name, tensor in tensors.items() if self._has_no_effect(tensor))]
        complaint = f"The tensors of {self.pinned} do not match its config.json."
        check_tensors(tensors, shapes, spare, complaint)
        if self.architecture.tied_head and head in tensors and not same_values(tensors[head], tensors[embedding]):
            raise ModelError(
                f"{self.pinned}: config.json ties the head to the embedding, but {head} differs from "
                f"{embedding}. Untie them there to keep both."
            )

    def _read(self, name: str, index: Index) -> np.ndarray:
        out = np.empty([part.stop - part.start for part in index], DTYPES[self.dtypes[name]])
        if not self.architecture.weights[name].stacked:
            self._tensors[Place(name, None)].read_into(out, index)
            return out
        for position, layer in enumerate(range(index[0].start, index[0].stop)):
            tensor = self._tensors[Place(name, layer)]
            if tensor.dtype == self.dtypes[name]:
                tensor.read_into(out[position], index[1:])
            else:
                out[position] = tensor.read(index[1])[:, *index[2:]]
        return out


def write_shards(
    folder: epath.Path,
    stream: WeightStream,
    names: NameTable,
    shard_name: Callable[[int, int], str],
    untouched_tensors: Sequence[StoredTensor] = (),
    form: ExpertForm = ExpertForm(),  # noqa: B008
) -> dict[str, list[Tensor]]:
    """Write the shards, and return each file's tensors. `shard_name` takes a number from 0 and the count of shards."""
    specs, untouched = stream.model.specs, {tensor.name: tensor for tensor in untouched_tensors}
    place_of = places(specs, names)
    # The parts of one tensor need one type that holds them all.
    kinds = {name: {stream.dtypes[weight] for weight, _ in held} for name, held in place_of.items()}
    own = (
        Tensor(name, min(kinds[name]) if len(kinds[name]) == 1 else "float32", shape)
        for name, shape in stored_shapes(specs, names).items()
    )
    groups: list[list[Tensor]] = []
    for tensor in (*own, *untouched_tensors):
        if not groups or sum(other.nbytes for other in groups[-1]) + tensor.nbytes > SHARD_BYTES:
            groups.append([])
        groups[-1].append(tensor)

    def blocks_of(weight: str, layer: int | None) -> list[Block]:
        spec = specs[weight]
        return blocks(
            weight, spec, layer, spec.shape[1] // spec.experts if spec.experts and form.is_transposed else None
        )

    def contents(tensors: list[Tensor]) -> Iterator[np.ndarray]:
        wanted = {
            tensor: [block for place in place_of[tensor.name] for block in blocks_of(*place)]
            for tensor in tensors
            if tensor.name not in untouched
        }
        values = stream.read([block for some in wanted.values() for block in some])
        for tensor in tensors:
            if tensor in wanted:
                pieces = (next(values).astype(tensor.dtype, copy=False) for _ in wanted[tensor])
                is_transposed = form.is_transposed and form.holds(tensor.name)
                yield from (np.ascontiguousarray(piece.mT) if is_transposed else piece for piece in pieces)
            else:
                yield from untouched[tensor.name].pieces()
                stream.advance(tensor.nbytes)

    def as_stored(tensor: Tensor) -> list[Tensor]:
        forms = {} if tensor.name in untouched else form.stored(tensor.name, tensor.shape)
        return [Tensor(name, tensor.dtype, shape) for name, shape in forms.items()] or [tensor]

    shards = {}
    for number, tensors in enumerate(groups):
        tensors.sort(key=lambda tensor: -np.dtype(tensor.dtype).itemsize)  # keeps every tensor aligned
        shards[shard := shard_name(number, len(groups))] = [each for tensor in tensors for each in as_stored(tensor)]
        stream.checksums[shard] = write_file(folder / shard, shards[shard], contents(tensors))
    return shards
