"""Shares of the wall time of a CPU run's updates after the first. Operations that overlap share their time.

python -m benchmarks.where_time_goes gsm8k_train.jsonl [gsm8k | gsm8k-lora | text]
"""

import itertools
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import jax

from benchmarks import workloads
from train import api
from train.hosts import machine
from train.plan.runtime import Runtime

KINDS = {
    "attention": r"\battention\b",
    "matmuls of the head": r"\bhead\b.*dot_general",
    "matmuls of the layers": r"dot_general",
}
UPDATE = ("jit__accumulate", "jit__reduce", "jit__apply")  # the trace also holds the last save's checksums
CONTAINERS = ("while", "call", "conditional")


def operations(trace: Path, accumulate: str) -> list[tuple[float, float, str]]:
    """Each operation's start, end and kind. One that is handed to other threads ends with an event of its own."""
    origins = dict(re.findall(r'%(\S+) = .*op_name="([^"]*)"', accumulate))
    planes = jax.profiler.ProfileData.from_file(str(trace)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    found, latest = [], {}
    for event in sorted(events, key=lambda event: event.start_ns):
        if event.name.startswith("end: ") and event.name[5:] in latest:
            started = latest.pop(event.name[5:])
            started[1] = max(started[1], event.end_ns)
        elif (module := dict(event.stats).get("hlo_module")) in UPDATE and not event.name.startswith(CONTAINERS):
            kinds = (kind for kind, pattern in KINDS.items() if re.search(pattern, origins.get(event.name, "")))
            kind = next(kinds, "norms, activations, softmax and copies") if "accumulate" in module else "optimizer"
            found.append([event.start_ns, event.end_ns, kind])
            latest[event.name] = found[-1]
    return found


def seconds_by_kind(spans: list[tuple[float, float, str]]) -> Counter:
    edges = sorted(edge for start, end, kind in spans for edge in ((start, 1, kind), (end, -1, kind)))
    running, seconds = Counter(), Counter()
    for (now, change, kind), (later, _, _) in itertools.pairwise(edges):
        running[kind] += change
        sharing = +running or Counter(["between operations"])
        for each, count in sharing.items():
            seconds[each] += (later - now) / 1e9 * count / sharing.total()
    return seconds


def main(data: str, name: str = "gsm8k") -> None:
    base, _, lora = name.partition("-")
    plans, plan_here = [], Runtime.plan
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Runtime, "plan", lambda *given: plans.append(plan_here(*given)) or plans[-1]),
    ):
        work = workloads.from_gsm8k(base, Path(data), 3, Path(folder))
        api.train(work.config(Path(folder), lora), {"run.profile": True})
        (trace,) = Path(folder).glob("run/profile/**/*.xplane.pb")
        seconds = seconds_by_kind(operations(trace, plans[0].compiled["accumulate"].as_text()))
    for kind, taken in seconds.most_common():
        print(f"{taken / seconds.total():6.1%} {taken:6.2f} s  {kind}")


if __name__ == "__main__":
    machine.restart_with_huge_pages()
    main(*sys.argv[1:])
