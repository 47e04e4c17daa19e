"""How a model is laid out for sampling, and how many sequences its cache holds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from model.architecture import Architecture
from model.platforms import CHOICES
from model.sampling.cache import CacheSize, empty_cache, whole_blocks
from model.sampling.completions import Completion
from model.sampling.programs import RUN
from model.sharding import RULES, MeshShape, mesh_problem, shard_size
from model.specs import WeightSpec
from train.plan.chips import GIB, Chip
from train.plan.cost import FLOAT32, FRAGMENTATION, RESIDENT
from train.plan.hardware import Hardware
from train.plan.kernels import best_kernels
from train.plan.layer_costs import layer_costs
from train.plan.search import Candidate, mesh_shapes, usable_bytes
from train.workload import Workload

# For each shard of the rows. Beyond these a matmul is no faster for each token.
MOST_SLOTS = {"cpu": 64, "gpu": 256, "tpu": 256}
PROMPT_CHUNK = {"cpu": 256, "gpu": 2048, "tpu": 2048}
ROW_MULTIPLE = {"cpu": 1, "gpu": 8, "tpu": 8}  # a matmul pads its rows to this, which on a GPU copies them
LOGIT_COPIES = 4  # in float32, while a token is chosen
NO_ROOM = (
    "Beside the model, the chips have no room for even one prompt and answer of {:,} tokens. "
    "Allow fewer new tokens, or use a larger machine."
)


class Demand(NamedTuple):
    sequences: int
    length: int  # of the longest prompt with its answer
    prompt_tokens: int  # of all the distinct prompts


def demand_of(*calls: Sequence[Completion]) -> Demand:
    """The demand for a sampler that is given each of these lists in turn."""
    return Demand(
        max(map(len, calls)),
        max(len(answer.prompt) + answer.limit for answers in calls for answer in answers),
        max(sum({answer.prompt: answer.length for answer in answers}.values()) for answers in calls),
    )


class Held(NamedTuple):
    """A training run's hold on the chips between two updates."""

    mesh: MeshShape
    dtypes: Mapping[str, Any]  # of the weights
    bytes: float
    unstacked: set[str]


def held_by(workload: Workload, chosen: Candidate, platform: str) -> Held:
    offloaded = chosen.layout.offloads("optimizer")
    dtypes = {name: np.dtype(workload.read_dtype(name, offloaded)).name for name in workload.specs}
    resident = sum(chosen.estimate.memory[use] for use in RESIDENT)
    return Held(chosen.layout.mesh, dtypes, resident, workload.unstacked(chosen.layout, CHOICES[platform]))


class SamplingPlan(NamedTuple):
    mesh: MeshShape
    size: CacheSize
    dtypes: dict[str, Any]  # of the weights that are loaded or copied for it. It reads the others where they are.
    memory: dict[str, float]  # bytes on a chip, by use
    is_compiled: bool = False  # whether the working space is the compiler's figure

    def has_shapes_of(self, other: "SamplingPlan") -> bool:
        """Whether the two plans have the same programs."""
        return (self.mesh, self.size, self.dtypes) == (other.mesh, other.size, other.dtypes)

    def facts(self) -> dict[str, Any]:
        return {
            "mesh": self.mesh.settings,
            "sequences": self.size.slots * self.mesh.row_shards,
            "length": self.size.length,
            "compiled": self.is_compiled,
            "cache_gib": round(self.memory["the cache"] / GIB, 3),
            "memory_gib": round(sum(self.memory.values()) / GIB, 3),
        }

    def __str__(self) -> str:
        uses = ", ".join(f"{size / GIB:.2f} GiB for {use}" for use, size in self.memory.items() if size)
        return f"{self.size.slots * self.mesh.row_shards:,} sequences of {self.size.length:,} tokens at once; {uses}"


def _memory(architecture: Architecture, dtype: str, mesh: MeshShape, size: CacheSize, chip: Chip) -> dict[str, float]:
    item, kinds = np.dtype(dtype).itemsize, layer_costs(architecture)[0]
    kernel = best_kernels("auto", dtype, chip).decoding
    cache = jax.eval_shape(lambda: empty_cache(architecture, size, 1, dtype, kernel))
    cache_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) / mesh.tensor
    of_a_token = max(item * (2 * kind.widths.total() + kind.expert_buffers) + kind.mixer_floats for kind in kinds)
    weights = item * max(kind.dense_weights + kind.expert_weights / mesh.expert for kind in kinds) / mesh.tensor
    head = item * shard_size(architecture.weights["embedding"], mesh)
    choosing = head + LOGIT_COPIES * FLOAT32 * size.slots * mesh.size(RULES["fsdp"]) * architecture.vocab_size
    # One layer's weights may have to be gathered or expanded, and the plain kernels copy what they read of its cache.
    working = weights + cache_bytes / architecture.layers + max(size.prompt_chunk * of_a_token, choosing)
    return {"the cache": cache_bytes, "working space": FRAGMENTATION[chip.platform] * working}


def plan_sampling(
    architecture: Architecture,
    specs: Mapping[str, WeightSpec],
    dtype: str,
    hardware: Hardware,
    demand: Demand,
    held: Held | None = None,
) -> SamplingPlan | None:
    """Plan a sampler, or return None if not even one sequence fits.

    Weights are split along `tensor`, which never moves them, and along the other axes only as far as memory requires.
    """
    platform, given = hardware.chip.platform, held.dtypes if held else dict.fromkeys(specs, "float32")
    rounded = {
        name: dtype if spec.is_matrix and given[name] == "float32" else given[name] for name, spec in specs.items()
    }
    meshes = [
        mesh
        for mesh in mesh_shapes(hardware, has_experts=bool(architecture.mixture))
        if not mesh_problem(architecture, specs, mesh, mesh.tensor)
    ]
    meshes.sort(key=lambda mesh: (mesh.fsdp * mesh.expert, mesh.fsdp, not held or mesh != held.mesh, -mesh.tensor))

    def is_read_in_place(name: str, mesh: MeshShape) -> bool:
        if not held or mesh != held.mesh or rounded[name] != given[name]:
            return False
        is_stack = specs[name].stacked and specs[name].is_large and name not in held.unstacked
        return CHOICES[platform].reads_slices or not is_stack

    options = [(mesh, {name: x for name, x in rounded.items() if not is_read_in_place(name, mesh)}) for mesh in meshes]
    for mesh, dtypes in options + ([(held.mesh, {})] if held else []):
        weights = sum(np.dtype(x).itemsize * shard_size(specs[name], mesh) for name, x in dtypes.items())
        # Each layer gets its own copy of an adapter's factors, and some are copied again as they are joined.
        factors = (spec for spec in specs.values() if spec.role == "low_rank")
        weights += 2 * np.dtype(dtype).itemsize * sum(shard_size(spec, mesh) for spec in factors)
        free = usable_bytes(hardware) - weights - (held.bytes if held else 0)
        # `tensor` splits the tokens of a call, so both counts are multiples of it.
        units = math.ceil(min(MOST_SLOTS[platform], demand.sequences / mesh.row_shards) / mesh.tensor)
        chunk = min(PROMPT_CHUNK[platform], 1 << (demand.prompt_tokens // mesh.row_shards).bit_length())
        units += -units % ROW_MULTIPLE[platform] if units > ROW_MULTIPLE[platform] else 0
        while units:
            size = CacheSize(units * mesh.tensor, whole_blocks(demand.length), chunk + -chunk % (RUN * mesh.tensor))
            memory = _memory(architecture, dtype, mesh, size, hardware.chip)
            if sum(memory.values()) <= free:
                return SamplingPlan(mesh, size, dtypes, {"weights": weights} | memory)
            units = units * 7 // 8
            units -= units % ROW_MULTIPLE[platform] if units > ROW_MULTIPLE[platform] else 0
    return None
