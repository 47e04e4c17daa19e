"""Counts what a compiled GPU program does, and models its time on one H100. Nothing is run.

    python -m benchmarks.gpu_schedule PROGRAM.txt [TURNS]

PROGRAM.txt comes from `podtune plan --dump`. A loop of unknown length takes TURNS turns, by default 1, and the chip
waits for the host before each and after the last. Pallas' and cuDNN's kernels are counted but not timed, and
collectives are left out, so the time is a lower bound. For one token and layer, with H query heads and K key heads of
size E, n keys in sight, and an expert's matrix of O x I, the kernels that it leaves out need:

    flash attention, forward     4HEn FLOPs    4E(H + K) bytes
    flash attention, backward    14HEn         12E(H + K)
    reading the sampler's cache  4HEn          4KEn
    an expert's projection       2OI           2(O + I), and 2OI for each expert in use
"""

import json
import math
import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

MATMUL_FLOPS, MEMORY_BYTES = 700e12, 2.8e12  # in a second
LAUNCH_SECONDS, WAIT_SECONDS = 3e-6, 30e-6  # assumptions
NO_KERNEL = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "partition-id",
    "after-all",
}
COPYING = NO_KERNEL | {"copy", "reshape", "transpose", "pad", "slice", "dynamic-slice", "concatenate"}
READS_A_PART = {"slice", "dynamic-slice", "gather"}
WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": -1}  # the operand that is written


class Instruction(NamedTuple):
    result: str
    operation: str
    operands: list[str]
    line: str

    @property
    def arrays(self) -> list[tuple[list[int], float]]:
        """The shape and the bytes of each."""
        found = []
        for bits, sizes in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", self.result):
            shape = [int(size) for size in sizes.split(",") if size]
            found.append((shape, math.prod(shape) * int(bits or 8) / 8))
        return found

    @property
    def bytes(self) -> float:
        return sum(size for _, size in self.arrays)

    def attribute(self, pattern: str) -> str | None:
        return match[1] if (match := re.search(pattern, self.line)) else None


Computation = dict[str, Instruction]


def computations(text: str) -> dict[str, Computation]:
    found = {}
    for is_entry, name, body in re.findall(r"^(ENTRY )?%?(\S+) \(.*\{\n((?:  .*\n)+)", text, re.MULTILINE):
        lines = re.finditer(r"^ +(?:ROOT )?%?(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*).*", body, re.MULTILINE)
        found["main" if is_entry else name] = {
            line[1]: Instruction(line[2], line[3], re.findall(r"%([\w.-]+)", line[4]), line[0]) for line in lines
        }
    return found


def fusion_bytes(fused: Computation) -> float:
    def users(name: str) -> list[tuple[Instruction, bool]]:
        """Each with whether it takes this array first, and so may touch only a part of it."""
        found = []
        for other, user in fused.items():
            if name in user.operands:
                found += (user.operation == "bitcast" and users(other)) or [(user, user.operands[0] == name)]
        return found

    def read(name: str) -> float:
        if all(is_main and user.operation in {*READS_A_PART, *WRITES_A_PART} for user, is_main in users(name)):
            return sum(user.bytes for user, _ in users(name) if user.operation in READS_A_PART)
        return fused[name].bytes

    def written(instruction: Instruction) -> float:
        if instruction.operation in ("tuple", "bitcast"):
            return sum(written(fused[name]) for name in instruction.operands)
        if instruction.operation in WRITES_A_PART:
            return fused[instruction.operands[WRITES_A_PART[instruction.operation]]].bytes
        return instruction.bytes

    inputs = (name for name, instruction in fused.items() if instruction.operation == "parameter")
    return sum(map(read, inputs)) + written(list(fused.values())[-1])


def matmul_seconds(matmul: Instruction, computation: Computation) -> float:
    operands, (shape, result_bytes) = [computation[name] for name in matmul.operands[:3]], matmul.arrays[0]
    axes = json.loads(matmul.attribute(r'"lhs_contracting_dimensions":(\[.*?\])'))
    flops = 2 * math.prod(shape) * math.prod(operands[0].arrays[0][0][int(axis)] for axis in axes)
    rate = MATMUL_FLOPS * (2 if operands[0].result.startswith(("f8", "s8")) else 1)
    return max(flops / rate, (result_bytes + sum(each.bytes for each in operands)) / MEMORY_BYTES)


def schedule(text: str, turns: int = 1) -> dict[str, float]:
    """`launches`, `waits` for the host, `ms` in all, and `copy_ms` in kernels that do no arithmetic."""
    every, totals = computations(text), Counter(launches=0, waits=0, ms=0, copy_ms=0)

    def walk(computation: Computation, times: int) -> None:
        for each in computation.values():
            if each.operation in NO_KERNEL or each.operation.endswith(("-start", "-done")):
                continue
            if each.operation == "while":
                known = each.attribute(r'known_trip_count":\{"n":"(\d+)')
                waits = 0 if known else times * (turns + 1)
                totals.update(waits=waits, ms=1e3 * waits * WAIT_SECONDS)
                walk(every[each.attribute(r"body=%?([\w.-]+)")], times * int(known or turns))
                continue
            if each.operation == "call":
                walk(every[each.attribute(r"to_apply=%?([\w.-]+)")], times)
                continue
            seconds, is_copy = 2 * each.bytes / MEMORY_BYTES, each.operation in COPYING
            if each.operation == "custom-call":
                seconds = matmul_seconds(each, computation) if each.attribute(r'target="(__cublas)') else 0
            elif each.operation == "fusion":
                fused = every[each.attribute(r"calls=%?([\w.-]+)")]
                seconds = fusion_bytes(fused) / MEMORY_BYTES
                is_copy = all(x.operation in COPYING or x.bytes <= 8 for x in fused.values())  # 8 bytes are an index
            taken = 1e3 * times * max(seconds, LAUNCH_SECONDS)
            totals.update(launches=times, ms=taken, copy_ms=taken * is_copy)

    walk(every["main"], 1)
    return {name: round(total, 3) for name, total in totals.items()}


if __name__ == "__main__":
    print(json.dumps(schedule(Path(sys.argv[1]).read_text(), *map(int, sys.argv[2:]))))
