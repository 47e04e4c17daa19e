"""Takes the cost model's best layout, and has the compiler confirm that it fits."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from model.kernels import Kernels
from model.ops.eight_bit import FORMATS
from model.sharding import RULES, make_mesh
from model.vision.config import Tower
from train.config.schema import ParallelConfig
from train.console import say
from train.errors import ConfigError
from train.objectives import Loss
from train.plan.chips import GIB, Chip
from train.plan.cost import GPU_CODE_BYTES, cudnn_workspace_bytes, tower_bytes
from train.plan.flags import compiler_options, scheduler_budget
from train.plan.hardware import Hardware
from train.plan.kernels import (
    Trials,
    compiling,
    lacks_memory,
    training_jobs,
    training_kernels,
    with_fallback,
    with_images_seen_whole,
)
from train.plan.search import (
    Candidate,
    candidates,
    fastest,
    host_bytes_needed,
    host_holds,
    smallest,
    usable_bytes,
    what_would_fit,
)
from train.step import TrainStep
from train.workload import Workload

ESTIMATE_ERROR = 1.15  # an estimate this far over the limit is still worth a compilation
MOST_COMPILATIONS = 4


@dataclass
class Plan:
    hardware: Hardware
    chosen: Candidate
    memory_bytes: float  # on a chip, at the worst moment
    train_step: TrainStep | None = None  # None for an estimate
    compiled: dict[str, Any] = field(default_factory=dict)
    programs: dict[str, dict[str, int]] = field(default_factory=dict)
    trials: Trials | None = None  # None if the chips are absent

    def __str__(self) -> str:
        return f"{self.chosen.layout}; {self.memory_bytes / GIB:.2f} of {self.hardware.chip.memory_gib:.1f} GiB a chip"

    @property
    def fits(self) -> bool:
        return self.memory_bytes <= usable_bytes(self.hardware) and host_holds(self.chosen, self.hardware)


def _chip_bytes(abstract: Any, train_step: TrainStep) -> int:
    # An array's own memory kind would not do: a GPU that is only compiled for reports none.
    on_host = set(map(id, jax.tree.leaves(train_step.shapes.masters))) if train_step.offloaded else set()
    arrays = (array for array in jax.tree.leaves(abstract) if id(array) not in on_host)
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)


def _compile(
    workload: Workload,
    chosen: Candidate,
    hardware: Hardware,
    devices: Sequence[Any],
    trials: Trials | None,
    only: Container[str] | None = None,
) -> Plan:
    train_step = TrainStep(workload, chosen.layout, make_mesh(chosen.layout.mesh, devices))
    plan = Plan(hardware, chosen, 0, train_step)
    resident = _chip_bytes(train_step.resident(), train_step) + int(tower_bytes(workload))
    if workload.tower:  # it is compiled by each host at its first image, so this is an estimate
        plan.programs["tower"] = {"temporaries": workload.tower.working_bytes, "code": 0, "other_resident": resident}
    for name, program in train_step.programs().items():
        if only is not None and name not in only:
            continue
        argument_bytes = _chip_bytes(program.arguments, train_step)
        budget = scheduler_budget(hardware.chip, argument_bytes, usable_bytes(hardware) - resident)
        options = compiler_options(hardware.chip, workload.dtype, train_step.mesh, budget)
        traced = program.jitted.trace(*program.arguments)  # an error here is no kernel's, and may be the user's own
        try:
            with compiling(trials):
                plan.compiled[name] = traced.lower().compile(options)
        except jax.errors.JaxRuntimeError as error:
            if not lacks_memory(error):
                raise
            return Plan(hardware, chosen, max(chosen.estimate.memory_bytes, hardware.chip.memory_gib * GIB))
        memory = plan.compiled[name].memory_analysis()
        counts = {
            "arguments": memory.argument_size_in_bytes,
            "temporaries": memory.temp_size_in_bytes,
            "unaliased_outputs": memory.output_size_in_bytes - memory.alias_size_in_bytes,
            "code": memory.generated_code_size_in_bytes,
            "other_resident": max(0, resident - argument_bytes),
        }
        if hardware.chip.platform == "gpu" and not counts["code"]:  # without a card, XLA counts neither of these
            runs_the_model = name.startswith(("accumulate", "evaluate", "classifier"))
            counts["code"] = GPU_CODE_BYTES if runs_the_model else 0
            counts["workspace"] = cudnn_workspace_bytes(workload, chosen.layout) if name == "accumulate" else 0
        plan.programs[name] = counts
    all_code = sum(counts["code"] for counts in plan.programs.values())
    plan.memory_bytes = all_code + max(sum(counts.values()) - counts["code"] for counts in plan.programs.values())
    return plan


def with_loss(plan: Plan, loss: Loss) -> Plan:
    """The programs that add another loss's gradient to those of a compiled plan."""
    assert plan.train_step
    workload = replace(plan.train_step.workload, loss=loss)
    other = _compile(workload, plan.chosen, plan.hardware, jax.devices(), plan.trials, only=("accumulate", "reduce"))
    if not other.fits:
        raise ConfigError(
            f"This objective needs {other.memory_bytes / GIB:.1f} GiB on each device, more than the plan leaves room "
            "for. Lower parallel.micro_rows, or set parallel.remat=full."
        )
    return other


def with_tower(plan: Plan, tower: Tower) -> Plan:
    """A compiled plan's programs again, for the same arrays and rows that now have images."""
    assert plan.train_step
    layout, workload = plan.chosen.layout, replace(plan.train_step.workload, tower=tower)
    if tower.is_bidirectional:
        layout = replace(layout, kernels=with_images_seen_whole(layout.kernels))
    other = _compile(workload, plan.chosen._replace(layout=layout), plan.hardware, jax.devices(), plan.trials)
    if not other.fits:
        raise ConfigError(
            f"With images the run needs {other.memory_bytes / GIB:.1f} GiB on each device, more than the plan leaves "
            "room for. Lower parallel.micro_rows, or set parallel.remat=full."
        )
    return replace(other, trials=plan.trials)


def _check_matmul_dtype(workload: Workload, chip: Chip) -> None:
    if workload.matmul_dtype and chip.platform != "cpu" and not chip.eight_bit_flops(workload.matmul_dtype):
        others = [f"{name} or " for name in FORMATS if chip.eight_bit_flops(name)]
        raise ConfigError(
            f"model.matmul_dtype is {workload.matmul_dtype}, in which {chip.name} has no faster matmul. "
            f"Set it to {''.join(others)}null. A run that has started keeps it, so give a new output."
        )


def make_plan(
    workload: Workload,
    parallel: ParallelConfig,
    hardware: Hardware,
    rows: int,
    devices: Sequence[Any] | None,
    trials: Trials | None = None,
) -> Plan:
    """The fastest layout that fits, or else the smallest. Without `devices` to compile for, an estimate."""
    _check_matmul_dtype(workload, hardware.chip)

    def attempt(kernels: Kernels) -> Plan:
        options = candidates(workload, parallel, hardware, rows, kernels)
        return replace(_confirmed(workload, options, hardware, devices, trials), trials=trials)

    kernels = training_kernels(parallel.attention, workload, hardware.chip)
    return with_fallback(kernels, training_jobs(workload), workload.dtype, hardware.chip, attempt)


def _confirmed(
    workload: Workload,
    options: list[Candidate],
    hardware: Hardware,
    devices: Sequence[Any] | None,
    trials: Trials | None,
) -> Plan:
    budget = usable_bytes(hardware)
    for attempt in range(1, MOST_COMPILATIONS + 1):
        chosen = (attempt < MOST_COMPILATIONS and fastest(options, hardware, budget)) or smallest(options)
        estimated = chosen.estimate.memory_bytes
        if devices is None or estimated > usable_bytes(hardware) * ESTIMATE_ERROR:
            return Plan(hardware, chosen, estimated)
        if trials:
            layout = chosen.layout
            tokens = layout.micro_tokens(workload.length) * layout.mesh.size(RULES["experts"])
            for each in workload.models:
                kernels = layout.kernels if each is workload else layout.kernels._replace(unpacked_attention=None)
                trials.of_rows(kernels, each.architecture, each.dtype, each.length, tokens)
        say(f"Compiling for {hardware.name}: {chosen.layout}")
        plan = _compile(workload, chosen, hardware, devices, trials)
        if plan.fits or chosen == smallest(options):
            break
        say(f"That needs {plan.memory_bytes / GIB:.1f} GiB, which is too much.")
        # The state's size is exact, so the whole error lies in the rest.
        budget = min(budget, estimated) - max(plan.memory_bytes - usable_bytes(hardware), 0.03 * budget)
    return plan


def refusal(workload: Workload, parallel: ParallelConfig, plan: Plan) -> str:
    hardware = plan.hardware
    if host_holds(plan.chosen, hardware):
        lack = (
            f"at least {plan.memory_bytes / GIB:.1f} GiB of memory on each device; "
            f"{hardware.name} has {hardware.chip.memory_gib:.1f} GiB, less a margin"
        )
    else:
        host_gib = host_bytes_needed(plan.chosen, hardware) / GIB
        lack = (
            f"{plan.memory_bytes / GIB:.1f} GiB on each device and {host_gib:.0f} GiB of host memory for each, to "
            f"offload and save; {hardware.name} has {hardware.chip.memory_gib:.1f} and {hardware.chip.host_gib:.0f} GiB"
        )
    size = f"{workload.architecture.parameters:,} parameters"
    return f"Training {size} needs {lack}.\n{what_would_fit(workload, parallel, hardware)}"


def check_might_fit(workload: Workload, parallel: ParallelConfig, hardware: Hardware) -> None:
    """Refuse a hopeless run at once, before anything is downloaded."""
    plan = make_plan(workload, parallel, hardware, 1, None)
    if plan.memory_bytes > usable_bytes(hardware) * ESTIMATE_ERROR or not host_holds(plan.chosen, hardware):
        raise ConfigError(refusal(workload, parallel, plan))
