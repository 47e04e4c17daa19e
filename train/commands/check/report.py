"""`podtune check`: tests and times the chips that are present, on generated data and random weights."""

import functools
import importlib.metadata
import itertools
import json
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from model.grouped import grouping
from model.ops.eight_bit import FORMATS
from train import console
from train.commands.check import comparisons, speed
from train.commands.check.comparisons import Mismatch
from train.errors import ConfigError, TrainingError
from train.hosts.machine import nvidia_driver
from train.plan.allocation import start_allocation
from train.plan.hardware import Hardware
from train.plan.kernels import kernels_for

PACKAGES = ("podtune", "jax", "jaxlib", "flax", "libtpu", "jax-cuda13-plugin", "jax-cuda12-plugin")


def _machine(hardware: Hardware, dtype: str) -> dict[str, Any]:
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {
        "target": hardware.name,
        "device_kind": jax.devices()[0].device_kind,
        "processes": jax.process_count(),
        "limit_gib": round(hardware.chip.memory_gib, 1),
        "compute_dtype": dtype,
        "driver": nvidia_driver(),
        "python": platform.python_version(),
        **{name: found.version for name, found in installed.items() if found},
    }


def _checks(hardware: Hardware, dtype: str, results: list[dict[str, Any]]) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each returns what it measured, or raises. `results` grows as they are run."""
    kernels = kernels_for(dtype, hardware.chip)
    for kernel in kernels:
        yield f"attention: {kernel}", functools.partial(comparisons.attention, kernel, dtype)
    for name, kernel in {grouping(kernel, 1).kernel: kernel for kernel in kernels}.items():
        yield f"experts: {name}", functools.partial(comparisons.experts, kernel, dtype)
    yield "quantised weights", comparisons.quantised_weights
    if hardware.chips > 1:
        yield "collectives", functools.partial(comparisons.collectives, hardware)
    sound = (kernel for kernel, result in zip(kernels, results, strict=False) if result["passed"])
    updates = comparisons.Updates(hardware, dtype, next(sound, kernels[-1]))  # the one that training would use
    for name, settings in updates.variants().items():
        yield f"updates: {name}", functools.partial(updates.compare, settings)
    for name in filter(hardware.chip.eight_bit_flops, FORMATS):
        yield f"matmuls: {name}", functools.partial(updates.in_eight_bits, name)


def check_machine(as_json: bool) -> None:
    """Prints each result as it comes, so that a crash or a hang leaves the earlier ones to read."""
    started, allocation = time.monotonic(), start_allocation()
    hardware, cluster, dtype = allocation.hardware, allocation.cluster, allocation.hardware.chip.fastest_dtype
    report: dict[str, Any] = {"machine": _machine(hardware, dtype), "checks": [], "training": None}

    def show(line: str) -> None:
        if as_json:
            console.say(line)
        elif cluster.is_first:
            print(console.inert(line), flush=True)

    def train() -> str:
        report["training"] = speed.measure(allocation, dtype)
        return speed.describe(report["training"])

    show(", ".join(f"{name} {value}" for name, value in report["machine"].items() if value))
    for name, check in itertools.chain(_checks(hardware, dtype, report["checks"]), [("training", train)]):
        with allocation.stage(f"checking {name}"):
            try:
                outcome = [True, check()]
            except (Mismatch, ConfigError) as error:
                outcome = [False, str(error)]
            except Exception as error:  # whatever a broken chip or library raises belongs in the report
                outcome = [False, f"{type(error).__name__}: {str(error)[:400]}"]
            passed, detail = min(cluster.share(outcome), key=lambda each: each[0])
        report["checks"].append({"name": name, "passed": passed, "detail": detail})
        show(f"{'ok    ' if passed else 'FAILED'} {name}: {detail}")
    failed = [each["name"] for each in report["checks"] if not each["passed"]]
    report |= {"passed": not failed, "seconds": round(time.monotonic() - started, 1)}
    if as_json and cluster.is_first:
        print(json.dumps(report))
    if failed:
        raise TrainingError(f"These checks failed: {'; '.join(failed)}.")
    show(f"All {len(report['checks'])} checks passed, in {report['seconds']:.0f} s.")
