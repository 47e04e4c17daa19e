"""Full training of a model with Llama 3.2 1B's shape, measured beside what the planner expects."""

import dataclasses
import itertools
import math
import statistics
import time
from typing import Any

from model.architecture import Architecture
from train.commands.check.generated import packed_rows, repeated_updates
from train.commands.check.kernels import Mismatch
from train.config.schema import OptimizerConfig, ParallelConfig
from train.learner import Learner, starting_masters
from train.objectives import Loss
from train.plan.chips import GIB
from train.plan.cost import model_flops
from train.plan.hardware import Hardware
from train.plan.planner import make_plan
from train.plan.runtime import Runtime
from train.run.health import peak_memory_gib
from train.workload import Workload

ONE_BILLION = Architecture(16, 2048, 32, 8, 8192, 128256, rope_theta=5e5, tied_head=True)
UPDATES = 5


def _workload(hardware: Hardware, dtype: str) -> tuple[Workload, int]:
    """The workload and an update's rows. A CPU gets two of the layers, and a small chip as many as fit."""
    on_cpu = hardware.chip.platform == "cpu"
    length, rows = (256, 1) if on_cpu else (2048, 8 * hardware.chips if hardware.chip.tflops > 100 else hardware.chips)
    for layers in (2, 1) if on_cpu else (16, 8, 4, 2, 1):
        architecture = dataclasses.replace(ONE_BILLION, layers=layers)
        workload = Workload(architecture, dtype, length, OptimizerConfig(), Loss(), evaluates=False)
        if make_plan(workload, ParallelConfig(), hardware, rows, None).fits:
            break
    return workload, rows


def measure(runtime: Runtime, dtype: str) -> dict[str, Any]:
    hardware = runtime.hardware
    workload, rows = _workload(hardware, dtype)
    plan = runtime.plan(workload, ParallelConfig(), rows)
    assert plan.train_step
    learner = Learner(plan.train_step, plan.compiled, {}, starting_masters(plan.train_step, None), 0)
    batch, losses, ends = packed_rows(rows, workload.length, workload.architecture.vocab_size), [], []
    for results in repeated_updates(learner, batch, UPDATES, rate=1e-4):
        losses.append(results["loss"] / results["count"])
        ends.append(time.perf_counter())
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise Mismatch(f"the loss on one batch did not fall: {', '.join(f'{loss:.3f}' for loss in losses)}")
    tokens = rows * workload.length
    speed = tokens / statistics.median(end - start for start, end in itertools.pairwise(ends))
    return {
        "layers": workload.architecture.layers,
        "parameters": workload.architecture.parameters,
        "global_rows": rows,
        "length": workload.length,
        "layout": str(plan.chosen.layout),
        "losses": losses,
        "tokens_per_second": round(speed, 1),
        "estimated_tokens_per_second": round(tokens / plan.chosen.estimate.seconds, 1),
        "mfu": round(speed * model_flops(workload) / hardware.flops, 3) if hardware.rated else None,
        "peak_memory_gib": round(peak_memory_gib(), 3),
        "memory_gib": round(plan.memory_bytes / GIB, 3),
        "estimated_memory_gib": round(plan.chosen.estimate.memory_bytes / GIB, 3),
    }


def describe(facts: dict[str, Any]) -> str:
    utilisation = "" if facts["mfu"] is None else f"; {facts['mfu']:.0%} of the chips' peak"
    lines = [
        f"Llama 3.2 1B's shape with {facts['layers']} of its {ONE_BILLION.layers} layers",
        f"{UPDATES} updates of {facts['global_rows']} x {facts['length']:,} tokens; {facts['layout']}",
        f"loss {facts['losses'][0]:.2f} to {facts['losses'][-1]:.2f}",
        f"tokens/s: {facts['tokens_per_second']:,.0f} measured, {facts['estimated_tokens_per_second']:,.0f} estimated"
        + utilisation,
        f"GiB a chip: {facts['peak_memory_gib']:.1f} measured, {facts['memory_gib']:.1f} by the compiler, "
        f"{facts['estimated_memory_gib']:.1f} estimated",
    ]
    return "\n         ".join(lines)
