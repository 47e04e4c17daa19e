"""The chips that we plan for, from their vendors' published figures, and the machines made of them."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from model.sharding import slow_link_groups
from train.errors import ConfigError

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    name: str
    platform: str
    tflops: float  # dense bfloat16
    memory_gib: float  # what a program may use
    memory_gbs: float
    link_gbs: float  # one way: a TPU's single link, or all of a GPU's
    network_gbs: float  # a chip's share of the links between slices or hosts
    host_gib: float  # a chip's share of its host's memory


GPU_MEMORY_SHARE = 0.92  # what JAX's allocator is given; the rest is for CUDA, cuDNN and NCCL
CHIPS = {
    chip.name: chip
    for chip in [
        Chip("v4", "tpu", 275, 30.75, 1200, 45, 6.25, 100),
        Chip("v5e", "tpu", 197, 15.75, 819, 45, 3.125, 48),
        Chip("v5p", "tpu", 459, 95.0, 2765, 90, 6.25, 112),
        Chip("v6e", "tpu", 918, 31.25, 1640, 90, 12.5, 176),
        Chip("h100", "gpu", 989, 79.6 * GPU_MEMORY_SHARE, 3350, 450, 50, 200),
        Chip("h200", "gpu", 989, 140.4 * GPU_MEMORY_SHARE, 4800, 450, 50, 200),
        Chip("a100", "gpu", 312, 80 * GPU_MEMORY_SHARE, 2039, 300, 25, 160),
        Chip("a100_40gb", "gpu", 312, 40 * GPU_MEMORY_SHARE, 1555, 300, 1.5, 80),
        Chip("l4", "gpu", 121, 22.5 * GPU_MEMORY_SHARE, 300, 32, 1.5, 44),
    ]
}
TPU_KINDS = {"TPU v4": "v4", "TPU v5 lite": "v5e", "TPU v5": "v5p", "TPU v5p": "v5p", "TPU v6 lite": "v6e"}
GPUS_PER_HOST = 8
# Chips in a slice -> its shape. A v4 or v5p slice is named after its cores, two to a chip.
FLAT_SLICES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
CUBIC_SLICES = {
    4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4), 64: (4, 4, 4),
    128: (4, 4, 8), 256: (4, 8, 8), 512: (8, 8, 8), 1024: (8, 8, 16),
}  # fmt: skip


def _slice_shapes(chip: Chip) -> dict[int, tuple[int, ...]]:
    return dict(CUBIC_SLICES.items() if chip.name in ("v4", "v5p") else FLAT_SLICES.items())


@dataclass(frozen=True)
class Hardware:
    chip: Chip
    group_chips: int  # joined by fast links: a TPU slice, or a host's GPUs
    groups: int = 1
    rated: bool = True  # whether the chip's speed is a published figure

    @property
    def chips(self) -> int:
        return self.group_chips * self.groups

    @property
    def flops(self) -> float:
        return self.chips * self.chip.tflops * 1e12

    @property
    def chips_per_host(self) -> int:
        if self.chip.platform != "tpu" or (self.group_chips <= 8 and len(self.shape) < 3):
            return self.group_chips
        return 4

    @property
    def name(self) -> str:
        if self.chip.platform != "tpu":
            return f"{self.chip.name}-{self.chips}"
        size = self.group_chips * (2 if self.chip.name in ("v4", "v5p") else 1)
        return f"{self.chip.name}-{size}" + (f"x{self.groups}" if self.groups > 1 else "")

    @property
    def shape(self) -> tuple[int, ...]:
        return _slice_shapes(self.chip).get(self.group_chips, (self.group_chips,))

    @property
    def fast_gbs(self) -> float:
        """What a chip can receive in a collective within its group."""
        if self.chip.platform != "tpu":
            return self.chip.link_gbs
        # An axis that wraps around carries traffic both ways.
        wraps = [self.group_chips >= 64 if len(self.shape) == 3 else size == 16 for size in self.shape]
        links = sum(1 + wrap for size, wrap in zip(self.shape, wraps, strict=True) if size > 1)
        return self.chip.link_gbs * max(1, links)


def sizes(chip: Chip) -> list[Hardware]:
    """The machines that can be rented with a chip, smallest first."""
    if chip.platform == "tpu":
        return [Hardware(chip, count) for count in _slice_shapes(chip)]
    return [Hardware(chip, min(2**n, GPUS_PER_HOST), max(1, 2**n // GPUS_PER_HOST)) for n in range(9)]


def named_hardware(target: str) -> Hardware:
    match = re.fullmatch(r"(\w+)-(\d+)(?:x([1-9]\d?))?", target.lower().replace("v5litepod", "v5e"))
    if not match or match[1] not in CHIPS:
        raise ConfigError(
            f"Unknown target {target!r}. Write CHIP-SIZE, such as v6e-8 or h100-8, or v6e-256x2 for two slices. "
            f"The chips are {', '.join(CHIPS)}."
        )
    machines = {machine.name: machine for machine in sizes(CHIPS[match[1]])}
    if (machine := machines.get(f"{match[1]}-{match[2]}")) is None:
        raise ConfigError(f"Unknown target {target!r}. The sizes are {', '.join(machines)}.")
    return dataclasses.replace(machine, groups=machine.groups * int(match[3] or 1))


def host_memory_bytes() -> int:
    container_limit = Path("/sys/fs/cgroup/memory.max")
    stated = container_limit.read_text().strip() if container_limit.exists() else ""
    return int(min(psutil.virtual_memory().total, int(stated) if stated.isdigit() else math.inf))


def present_hardware(devices: Sequence[Any]) -> Hardware:
    groups = slow_link_groups(devices)
    local = [device for device in devices if device.process_index == device.client.process_index()]
    platform, kind = local[0].platform, local[0].device_kind
    host_gib = host_memory_bytes() / GIB / len(local)
    if platform == "cpu":
        tflops = 0.06 * (os.cpu_count() or 1) / len(local)
        return Hardware(Chip("cpu", "cpu", tflops, host_gib, 20, 5, 1, 0), len(groups[0]), len(groups), rated=False)
    name = TPU_KINDS.get(kind) or next((word for word in re.split(r"\W", kind.lower()) if word in CHIPS), "")
    # A chip that is not in the table is planned with the proportions of one that is.
    like = CHIPS[name or ("v6e" if platform == "tpu" else "l4")]
    memory_gib = (local[0].memory_stats() or {}).get("bytes_limit", like.memory_gib * GIB) / GIB
    chip = dataclasses.replace(like, name=name or kind, memory_gib=memory_gib, host_gib=host_gib)
    return Hardware(chip, len(groups[0]), len(groups), rated=bool(name) and "PCIe" not in kind)
