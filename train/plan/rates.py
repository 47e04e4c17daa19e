"""How fast kernels run on each chip, from others' measurements.

A slower chip than the one that was timed gets the same share of its peak, and a faster one only the same speed. No
timing stands behind the delta net, sampling or the links. Tests hold each estimate above the modelled time of its
compiled program, and at most 5% above the best published speed.
"""

from collections.abc import Container

import numpy as np

from train.plan.chips import CHIPS, Chip

# Shares of the published peaks. They keep the estimates at or below the best published runs of Llama 3 8B.
MATMUL_EFFICIENCY = {"gpu": 0.59, "tpu": 0.66, "cpu": 0.75}
MEMORY_EFFICIENCY = 0.83
LAUNCH_SECONDS = 3e-6  # the least that a GPU's kernel takes. It is an assumption.
PLAIN_SHARE = 0.4  # of a tuned kernel's speed is assumed for plain XLA, or for cuDNN under a mask

# Causal attention in bfloat16, in TFLOP/s by head size, at each of these lengths. They are the fastest tilings in
# tokamax's autotuning data (openxla/tokamax at 783ea957). A backward pass counts 2.5 times the forward's FLOPs.
LENGTHS = (512, 1024, 2048, 4096, 8192, 16384)
FORWARD = {
    "h100": {
        64: (176, 218, 249, 280, 287, 278),
        128: (202, 258, 310, 344, 366, 361),
        256: (189, 239, 278, 311, 311, 322),
    },
    "v5p": {64: (44, 62, 91, 124, 153, 180), 128: (65, 97, 163, 222, 286, 343), 256: (69, 113, 175, 244, 306, 356)},
    "v6e": {64: (27, 53, 79, 105, 127, 148), 128: (43, 78, 120, 174, 226, 276), 256: (55, 107, 169, 264, 366, 471)},
    "tpu7x": {64: (34, 58, 86, 113, 135, 158), 128: (51, 95, 147, 203, 257, 307), 256: (73, 129, 212, 306, 426, 530)},
}  # v6e has no timing for heads of 64 at 512 tokens, so that one is half of the next
BACKWARD = FORWARD | {  # the other chips' backward passes have no timings
    "h100": {
        64: (149, 190, 221, 234, 244, 257),
        128: (169, 228, 285, 314, 332, 338),
        256: (115, 148, 169, 188, 201, 208),
    },
    "tpu7x": {64: (42, 68, 89, 118, 151, 170), 128: (73, 122, 166, 225, 292, 333), 256: (90, 161, 238, 349, 481, 579)},
}
CUDNN_FORWARD = {
    64: (224, 311, 402, 468, 514, 538),
    128: (343, 448, 532, 595, 629, 645),
    256: (329, 453, 543, 601, 638, 655),
}
# The median TFLOP/s of that data's grouped matmuls.
GROUPED = {"h100": 271, "b200": 405, "v5e": 146, "v5p": 180, "tpu7x": 522}


def timed_like(chip: Chip, timed: Container[str] = FORWARD) -> str:
    """The chip whose timings stand for this one's."""
    return chip.name if chip.name in timed else "v5p" if chip.platform == "tpu" else "h100"


def _scaled(tflops: float, timed: str, chip: Chip, dtype: str) -> float:
    """A timed rate, as FLOPs a second on this chip.

    A slower chip is taken to reach the same share of its peak, and a faster one only the same speed.
    """
    return tflops * 1e12 * min(1, chip.flops(dtype) / CHIPS[timed].flops("bfloat16"))


def matmul_flops(chip: Chip, dtype: str) -> float:
    return MATMUL_EFFICIENCY[chip.platform] * chip.flops(dtype)


def memory_bytes(chip: Chip) -> float:
    """The bytes that a chip's memory moves in a second."""
    return MEMORY_EFFICIENCY * chip.memory_gbs * 1e9


def attention_flops(chip: Chip, dtype: str, kernel: str, head_dim: int, length: int, backward: bool) -> float:
    """Attention's FLOPs in a second, for queries that see up to `length` keys."""
    timed = timed_like(chip)
    table = BACKWARD[timed] if backward else CUDNN_FORWARD if kernel == "cudnn_unpacked" else FORWARD[timed]
    size = min((size for size in table if size >= head_dim), default=max(table))
    tflops = np.interp(np.log(length), np.log(LENGTHS), table[size]) * min(1, head_dim / size)  # the rest is padding
    is_tuned = kernel in ("flash", "splash", "cudnn_unpacked") or chip.platform == "cpu"
    return _scaled(float(tflops), timed, chip, dtype) * (1 if is_tuned else PLAIN_SHARE)


def expert_flops(chip: Chip, dtype: str, kernel: str) -> float:
    if chip.platform == "cpu":
        return matmul_flops(chip, dtype)
    timed = timed_like(chip, GROUPED)
    rate = min(_scaled(GROUPED[timed], timed, chip, dtype), matmul_flops(chip, dtype))
    return rate * (PLAIN_SHARE if kernel == "looped" else 1)
