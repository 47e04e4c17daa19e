"""Lists the layouts that the user's settings allow, and ranks those that should fit by estimated speed."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from model.execution import REMAT_POLICIES
from model.kernels import Kernels
from model.lora import Adapter
from model.sharding import MeshShape, mesh_problem
from train.config.schema import MeshConfig, ParallelConfig
from train.errors import ConfigError
from train.hosts.machine import PINNED_SHARE
from train.plan.chips import CHIPS, GIB
from train.plan.cost import Estimate, estimate, shards_on
from train.plan.hardware import Hardware, sizes
from train.plan.kernels import training_kernels
from train.workload import Layout, Workload

MARGIN = 0.04  # of a chip's memory is left free, for the runtime, the next batch and fragmentation
OFFLOADED_SHARE, HOST_SHARE = 0.8, 0.95  # of a host's memory: the most for offloading, and with a save's copy
SAME_SPEED = 1.02  # layouts this close are told apart by their memory, since the model is no finer
NEGLIGIBLE_MEMORY = 0.01  # of a chip's. Saving memory below this share is not worth any recomputation.
OFFLOAD_PENALTY = 1.1  # no vendor publishes the speed of the link to the host, so offloading must win clearly
NETWORK_PENALTY = 1.1  # networks differ more than chips do, so the same holds for weights that cross one
HEAD_CHUNK = {"tpu": 512, "gpu": 2048, "cpu": 256}
MOST_MICRO_TOKENS = 65536  # on a chip; beyond it nothing is left to gain
SHORTEST_STRETCH = 4096  # tokens. Unless `context` is stated, rows are cut no shorter.
MLP_CHUNK = 8192  # tokens of a chip. Smaller chunks would spend too long on adding up the weights' gradients.


class Candidate(NamedTuple):
    layout: Layout
    estimate: Estimate


def usable_bytes(hardware: Hardware) -> float:
    return hardware.chip.memory_gib * GIB * (1 - MARGIN)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def mesh_shapes(
    hardware: Hardware, stated: Container[str] = (), has_experts: bool = False, contexts: Sequence[int] = (1,)
) -> list[MeshShape]:
    """The meshes to consider. Unless they are `stated`, the axes that gather activations stay within the fast links."""
    chips, divisors = hardware.chips, _divisors(hardware.chips)
    may_cross = "tensor" in stated or "expert" in stated
    shapes = [
        MeshShape(chips // math.prod(sizes), *sizes)
        for sizes in itertools.product(divisors, divisors, divisors if has_experts else [1], contexts)
        if chips % math.prod(sizes) == 0
    ]
    # `context` lies between the two.
    spans = (shape.tensor * (shape.context * shape.expert if shape.expert > 1 else 1) for shape in shapes)
    return [shape for shape, span in zip(shapes, spans, strict=True) if may_cross or hardware.group_chips % span == 0]


def _useful_contexts(workload: Workload, hardware: Hardware) -> list[int]:
    return [size for size in _divisors(hardware.chips) if size == 1 or workload.length >= size * SHORTEST_STRETCH]


def why_rows_are_split_no_further(workload: Workload, parallel: ParallelConfig, hardware: Hardware) -> str | None:
    if parallel.mesh != "auto" and parallel.mesh.context != "auto":
        return None
    shapes = (MeshShape(context=size) for size in _useful_contexts(workload, hardware))
    return next(filter(None, (_mesh_problem(workload, shape) for shape in shapes)), None)


def _mesh_problem(workload: Workload, shape: MeshShape) -> str | None:
    for each in workload.models:
        if problem := mesh_problem(each.architecture, each.specs, shape, each.length):
            return (
                problem
                if each is workload
                else f"in the {'teacher' if each is workload.teacher else 'reward model'}, {problem}"
            )
    return None


def _meshes(workload: Workload, wanted: MeshConfig, hardware: Hardware) -> list[MeshShape]:
    chips, stated = hardware.chips, {axis: size for axis, size in wanted if size != "auto"}
    contexts = [stated["context"]] if "context" in stated else _useful_contexts(workload, hardware)
    every = mesh_shapes(hardware, stated, bool(workload.architecture.mixture) or "expert" in stated, contexts)
    shapes = [shape for shape in every if stated.items() <= shape._asdict().items()]
    if not shapes:
        raise ConfigError(
            f"parallel.mesh {stated} does not multiply to the {chips} devices. Change it, or set it to auto."
        )
    problems = [_mesh_problem(workload, shape) for shape in shapes]
    if all(problems):
        raise ConfigError(f"parallel.mesh cannot split this model: {problems[0]}. Change it, or set it to auto.")
    return [shape for shape, problem in zip(shapes, problems, strict=True) if not problem]


def _micro_rows(shard_rows: int, most: int) -> list[int]:
    """For each number of micro-batches, the fewest rows that need no more of them."""
    return sorted(
        {math.ceil(shard_rows / math.ceil(shard_rows / rows)) for rows in range(1, min(shard_rows, most) + 1)}
    )


def _mlp_chunks(workload: Workload, mesh: MeshShape, remat: str) -> int:
    """How many chunks the MLP is computed in.

    Chunks cost next to nothing where the MLP is computed again anyway, or has no backward pass.
    """
    # 8-bit scales would put collectives in the loop over the chunks, which `model.sharding` forbids there.
    if (workload.trains and "gate" in REMAT_POLICIES[remat]) or (workload.matmul_dtype and mesh.tensor > 1):
        return 1
    return max(1, workload.length // mesh.token_shards // MLP_CHUNK)


def _layouts(
    workload: Workload, parallel: ParallelConfig, hardware: Hardware, rows: int, kernels: Kernels
) -> Iterator[Layout]:
    def choices(setting: Any, options: Any) -> Any:
        return options if setting == "auto" else [setting]

    platform = hardware.chip.platform
    offloads = ["none"] if platform == "cpu" else ["none", "optimizer", "activations", "all"]
    for mesh in _meshes(workload, MeshConfig() if parallel.mesh == "auto" else parallel.mesh, hardware):
        most = max(1, MOST_MICRO_TOKENS * mesh.token_shards // workload.length)
        for micro_rows, remat, offload in itertools.product(
            choices(parallel.micro_rows, _micro_rows(math.ceil(rows / mesh.row_shards), most)),
            choices(parallel.remat, REMAT_POLICIES),
            choices(parallel.offload, offloads),
        ):
            tokens = micro_rows * workload.length // mesh.token_shards
            fewest_chunks = 4 if remat == "full" else 2  # with little else in memory, the logits would be the peak
            head_chunk = math.ceil(tokens / max(fewest_chunks, math.ceil(tokens / HEAD_CHUNK[platform])))
            yield Layout(mesh, micro_rows, remat, offload, kernels, head_chunk, _mlp_chunks(workload, mesh, remat))


def candidates(
    workload: Workload, parallel: ParallelConfig, hardware: Hardware, rows: int, kernels: Kernels | None = None
) -> list[Candidate]:
    kernels = kernels or training_kernels(parallel.attention, workload, hardware.chip)
    # Dividing the weights is most of an estimate's work, and hundreds of layouts share each mesh.
    shards = functools.cache(functools.partial(shards_on, workload))
    return [
        Candidate(layout, estimate(workload, layout, hardware, rows, shards(layout.mesh)))
        for layout in _layouts(workload, parallel, hardware, rows, kernels)
    ]


def smallest(options: list[Candidate]) -> Candidate:
    return min(options, key=lambda option: (option.estimate.memory_bytes, option.estimate.seconds))


def host_bytes_needed(option: Candidate, hardware: Hardware) -> float:
    """The host memory needed for each chip.

    A GPU's pool of pinned memory grows by doubling, until it reaches its limit.
    """
    pinned, limit = option.estimate.host_bytes, PINNED_SHARE * hardware.chip.host_gib * GIB
    if pinned and hardware.chip.platform == "gpu":
        pinned = max(pinned, min(2 ** math.ceil(math.log2(pinned)), limit))
    return pinned + option.estimate.save_bytes


def host_holds(option: Candidate, hardware: Hardware) -> bool:
    host = hardware.chip.host_gib * GIB
    fits = (
        option.estimate.host_bytes <= OFFLOADED_SHARE * host
        and host_bytes_needed(option, hardware) <= HOST_SHARE * host
    )
    return fits or hardware.chip.platform == "cpu"


def fastest(options: list[Candidate], hardware: Hardware, budget: float) -> Candidate | None:
    """The fastest whose estimate is within `budget` bytes."""
    fitting = [option for option in options if option.estimate.memory_bytes <= budget and host_holds(option, hardware)]
    if not fitting:
        return None

    def seconds(option: Candidate) -> float:
        doubt = NETWORK_PENALTY if option.layout.mesh.data % hardware.groups else 1
        return option.estimate.seconds * doubt * (OFFLOAD_PENALTY if option.estimate.host_bytes else 1)

    best = min(map(seconds, fitting))
    near = [option for option in fitting if seconds(option) <= best * SAME_SPEED]

    def preference(option: Candidate) -> tuple[float, ...]:
        memory = max(option.estimate.memory_bytes, NEGLIGIBLE_MEMORY * budget)
        return option.estimate.host_bytes, option.layout.mesh.context > 1, memory, seconds(option)

    return min(near, key=preference)


def what_would_fit(workload: Workload, parallel: ParallelConfig, hardware: Hardware) -> str:
    """Advice for a workload that does not fit, from estimates."""

    def fits(machine: Hardware, workload: Workload = workload) -> bool:
        return fastest(candidates(workload, ParallelConfig(), machine, 1), machine, usable_bytes(machine)) is not None

    if parallel != ParallelConfig() and fits(hardware):
        return "It should fit with the settings under `parallel` left on auto."
    chips = [CHIPS[name] for name in ([hardware.chip.name] if hardware.chip.name in CHIPS else ["v6e", "h100"])]
    larger = (
        (machine for machine in sizes(chip) if chip.name != hardware.chip.name or machine.chips > hardware.chips)
        for chip in chips
    )
    found = [machine.name for machines in larger if (machine := next(filter(fits, machines), None))]
    rent = f"By estimate, the smallest machine that fits is {' or '.join(found)}. " if found else ""
    lora = Adapter(16, 32, workload.architecture.projections)
    lighter = {"LoRA: add lora={}": lora, "QLoRA: add lora.quantize=nf4": dataclasses.replace(lora, quantize="nf4")}
    fitting = (
        advice
        for advice, adapter in lighter.items()
        if fits(hardware, dataclasses.replace(workload, adapter=adapter, frozen_layers=()))
    )
    unfreeze = ", and remove model.freeze" if workload.frozen_weights or workload.frozen_layers else ""
    advice = next((each + unfreeze for each in fitting), "a smaller model or a shorter batch.length")
    return f"{rent}To stay on this one, try {advice}."
