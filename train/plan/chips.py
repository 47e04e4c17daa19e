"""The chips that we plan for, with their published figures.

The TPUs' are Google's. The GPUs' are NVIDIA's as XLA's device descriptions and other projects quote them, and were not
checked against the data sheets. A TPU7x is counted in JAX's devices, two to a chip.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from train.hosts.machine import GPU_MEMORY_SHARE

GIB = 2**30
ASSUMED_HOST_GBS = 16  # what copies reach over PCIe when a host's chips all offload at once. No vendor publishes it.
TPU_FLOAT32_PASSES = 6  # of the bfloat16 unit, for one matmul in full precision


@dataclass(frozen=True)
class Gpu:
    """What XLA needs to know of a card to compile for it."""

    capability: tuple[int, int]
    multiprocessors: int
    clock_ghz: float
    l2_mib: float

    @property
    def float32_lanes(self) -> int:
        return 64 if self.capability <= (8, 0) else 128


@dataclass(frozen=True)
class Chip:
    """One JAX device."""

    name: str
    platform: str
    tflops: float  # dense bfloat16 with float32 sums, or float32 where there is no bfloat16
    memory_gib: float  # what a program may use
    memory_gbs: float
    link_gbs: float  # one way: a TPU's single link, or all of a GPU's
    network_gbs: float  # a chip's share of the links between slices or hosts
    host_gib: float  # a chip's share of its host's memory
    gpu: Gpu | None = None
    per_host: int = 8  # the most GPUs that fast links join
    host_gbs: float = ASSUMED_HOST_GBS
    # Dense, and 0 where they are missing or no faster than bfloat16.
    float8_tflops: float = 0
    int8_tops: float = 0

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has the tensor cores of Ampere or later, which bfloat16, Triton and cuDNN's attention all need."""
        return self.gpu is not None and self.gpu.capability >= (8, 0)

    @property
    def fastest_dtype(self) -> str:
        if self.platform == "cpu":
            return cpu_dtype()
        return "float32" if self.gpu and not self.has_tensor_cores else "bfloat16"

    def flops(self, dtype: str) -> float:
        if self.gpu and (dtype == "float32" or not self.has_tensor_cores):
            return 2e9 * self.gpu.multiprocessors * self.gpu.float32_lanes * self.gpu.clock_ghz
        return self.tflops * 1e12 / (TPU_FLOAT32_PASSES if (self.platform, dtype) == ("tpu", "float32") else 1)

    def eight_bit_flops(self, dtype: str) -> float:
        return {"float8": self.float8_tflops, "int8": self.int8_tops}[dtype] * 1e12


def cpu_dtype() -> str:
    processor = Path("/proc/cpuinfo")
    return "bfloat16" if processor.exists() and "avx512_bf16" in processor.read_text() else "float32"


def with_eight_bit_rates(chip: Chip) -> Chip:
    """The chip with its 8-bit rates.

    Unstated, they follow a GPU's generation. GeForce cards halve their speed for float32 sums, which int8 lacks.
    """
    has_float8 = chip.gpu is not None and chip.gpu.capability >= (8, 9)
    int8_tops = (4 if chip.name.startswith("rtx") else 2) * chip.tflops if chip.has_tensor_cores else 0.0
    float8_tflops = chip.float8_tflops or (2 * chip.tflops if has_float8 else 0.0)
    return replace(chip, float8_tflops=float8_tflops, int8_tops=chip.int8_tops or int8_tops)


def _gpu(name: str, tflops: float, card_gib: float, *others: float, gpu: Gpu, **more: int) -> Chip:
    memory_gbs, link_gbs, network_gbs, host_gib = others
    usable_gib = card_gib * GPU_MEMORY_SHARE
    chip = Chip(name, "gpu", tflops, usable_gib, memory_gbs, link_gbs, network_gbs, host_gib, gpu, **more)
    return with_eight_bit_rates(chip)


_HOPPER, _GRACE_HOPPER, _A100 = Gpu((9, 0), 132, 1.98, 50), Gpu((9, 0), 132, 1.98, 60), Gpu((8, 0), 108, 1.41, 40)
# The network and the host's memory are those of usual machines. A card without NVLink has PCIe as its link.
CHIPS = {
    chip.name: chip
    for chip in [
        Chip("v4", "tpu", 275, 30.75, 1200, 45, 6.25, 100),
        Chip("v5e", "tpu", 197, 15.75, 819, 45, 3.125, 48, int8_tops=394),
        Chip("v5p", "tpu", 459, 95.0, 2765, 90, 6.25, 112, int8_tops=918),
        Chip("v6e", "tpu", 918, 31.25, 1640, 90, 12.5, 176, int8_tops=1836),
        # Half of a chip, which JAX shows as two devices.
        Chip("tpu7x", "tpu", 1153, 94.75, 3690, 45, 6.25, 111, float8_tflops=2300),
        _gpu("b200", 2250, 178.3, 7672, 900, 50, 230, gpu=Gpu((10, 0), 148, 1.965, 126.5)),
        _gpu("gh200", 989, 94.5, 4000, 450, 25, 110, gpu=_GRACE_HOPPER, per_host=4, host_gbs=225),
        _gpu("gh200_144gb", 989, 142.5, 4800, 450, 25, 110, gpu=_GRACE_HOPPER, per_host=4, host_gbs=225),
        _gpu("h200", 989, 140.4, 4800, 450, 50, 200, gpu=_HOPPER),
        _gpu("h100", 989, 79.6, 3350, 450, 50, 200, gpu=_HOPPER),
        _gpu("h100_nvl", 835, 93.1, 3900, 63, 12.5, 160, gpu=Gpu((9, 0), 132, 1.785, 60)),
        _gpu("h100_pcie", 756, 79.1, 2039, 63, 12.5, 160, gpu=Gpu((9, 0), 114, 1.755, 50)),
        _gpu("h800", 989, 79.6, 3350, 200, 50, 200, gpu=_HOPPER),
        _gpu("a100", 312, 80, 2039, 300, 25, 160, gpu=_A100),
        _gpu("a100_pcie", 312, 80, 1940, 32, 1.5, 110, gpu=_A100),
        _gpu("a100_40gb", 312, 40, 1555, 300, 1.5, 80, gpu=_A100),
        _gpu("a100_40gb_pcie", 312, 40, 1555, 32, 1.5, 80, gpu=_A100),
        _gpu("l40s", 362, 44.4, 864, 32, 1.5, 60, gpu=Gpu((8, 9), 142, 2.52, 96)),
        _gpu("l4", 121, 22.5, 300, 32, 1.5, 44, gpu=Gpu((8, 9), 58, 2.04, 48)),
        _gpu("a10", 125, 22.0, 600, 32, 1.5, 44, gpu=Gpu((8, 6), 72, 1.695, 6)),
        _gpu("a10g", 70, 22.0, 600, 32, 1.5, 30, gpu=Gpu((8, 6), 80, 1.71, 6)),
        _gpu("rtx5090", 209.5, 31.3, 1792, 63, 1.25, 60, gpu=Gpu((12, 0), 170, 2.407, 96)),
        _gpu("rtx4090", 165.2, 23.5, 1008, 32, 1.25, 30, gpu=Gpu((8, 9), 128, 2.52, 72)),
        _gpu("rtx3090", 71, 23.5, 936, 32, 1.25, 30, gpu=Gpu((8, 6), 82, 1.695, 6)),
        _gpu("t4", 8.1, 14.6, 320, 16, 1.5, 14, gpu=Gpu((7, 5), 40, 1.59, 4)),
    ]
}
# What JAX calls a device -> its row. The first pattern that matches wins.
DEVICE_KINDS = {
    r"TPU v4$": "v4",
    r"TPU v5 lite": "v5e",
    r"TPU v5p?$": "v5p",
    r"TPU v6 lite": "v6e",
    r"TPU ?7x": "tpu7x",
    r"GH200 144G": "gh200_144gb",
    r"H100 NVL": "h100_nvl",
    r"H100 PCIe": "h100_pcie",
    r"A100-PCIE-40GB": "a100_40gb_pcie",
    r"A100-SXM4-40GB": "a100_40gb",
    r"A100.*PCIe": "a100_pcie",
    r"(H200|H800) (NVL|PCIe)|Laptop| Ti\b|090 ?D": "",  # slower or faster than the card that they are named after
    **{rf"\b{name.replace('rtx', 'rtx ')}\b": name for name, chip in CHIPS.items() if chip.gpu},
}


def known_chip(device_kind: str) -> Chip | None:
    matches = (name for pattern, name in DEVICE_KINDS.items() if re.search(pattern, device_kind, re.IGNORECASE))
    return CHIPS.get(next(matches, ""))
