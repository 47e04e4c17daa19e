"""End runs of every method at seeded random moments, and check that each still ends as an unbroken one does.

    python -m benchmarks.soak [--kills 500] [--seed 0] [--stores disk gs s3] [--methods full lora ...]

A SIGKILL, SIGTERM or SIGINT falls shortly after one of five sights: the launch, the summary, a new update, a save under
way, or the end of training. A signal must end the run with status 75. The kills are shared among all pairs of a method
and a store. The buckets are emulators on loopback.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, Signals, default_int_handler
from signal import signal as set_handler

from etils import epath

from data.storage.files import configure_buckets, file_names
from tests.emulators import emulating, point_at_emulators
from train.run.example_losses import read_losses

SETTINGS = "--config tiny.yaml run.steps=30 run.save_every=4 run.eval_every=9 run.keep=2 log.samples=0"
PAIRS = "model.source={base} batch.global_rows=1 data.train=sample:order_pairs.jsonl data.eval=0.1"
METHODS = {
    "full": "batch.global_rows=1 model.compute_dtype=bfloat16",
    "lora": "model.source={base} batch.global_rows=1 lora.rank=4 lora.dropout=0.1",
    "dpo": f"objective=dpo {PAIRS}",
    "reward": f"objective=reward {PAIRS}",
    "kto": "objective=kto model.source={base} batch.global_rows=4 data.train={folder}/judged.jsonl data.eval=0.1",
    "classify": "objective=classify model.source={base} data.train=sample:messages.csv data.eval=0.2 lora.rank=4",
    "distill": "objective=distill distill.teacher={base} distill.max_new_tokens=8 batch.global_rows=2",
    "grpo": "objective=grpo model.source={base} batch.global_rows=null grpo.rewards={folder}/reward.py:vowels "
    "grpo.prompts=2 grpo.group=4 grpo.max_new_tokens=8 grpo.beta=0.1",
}
REWARD = "def vowels(completions, **_):\n    return [sum(map(str(each).count, 'aeiou')) for each in completions]\n"
LONGEST_DELAYS = {"launch": 3.0, "summary": 2.0, "update": 0.3, "save": 0.1, "export": 1.0}
PATIENCE_SECONDS = 120
MEASURED = ("seconds", "tokens_per_second", "peak_memory_gib")  # the only metrics that differ between equal runs


def outcome(output: epath.Path) -> dict:
    """All that a run leaves of its results."""
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    found = {
        "metrics": [{name: value for name, value in line.items() if not name.endswith(MEASURED)} for line in lines],
        "example losses": read_losses(output).visits.tobytes(),
    }
    for folder, ending in (("hf", ".safetensors"), ("adapter", ".safetensors"), ("answers", ".jsonl")):
        for name in file_names(output / folder):
            if name.endswith(ending):
                found[f"{folder}/{name}"] = hashlib.sha256((output / folder / name).read_bytes()).hexdigest()
    return found


def attempt(
    settings: str, output: epath.Path, log: Path, sight: str | None = None, delay: float = 0, signal: Signals = SIGKILL
) -> bool:
    """Whether the signal ended the run. Otherwise it had finished."""
    command = [sys.executable, "-m", "train", *settings.split(), f"output={output}"]
    earlier_saves = set(file_names(output / "checkpoints"))
    sights = {
        "launch": lambda: True,
        "summary": lambda: "Run: " in log.read_text(),
        "update": lambda: "\nstep " in log.read_text(),
        "save": lambda: "Plan: " in log.read_text() and set(file_names(output / "checkpoints")) - earlier_saves,
        "export": lambda: "Speed: " in log.read_text(),
    }
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream) as process:
        while sight and process.poll() is None and not sights[sight]():
            time.sleep(0.02)
        if sight:
            time.sleep(delay)
            process.send_signal(signal)
        said_by_then = log.read_text()
        try:
            status = process.wait(PATIENCE_SECONDS if sight else None)
        finally:
            process.kill()
    said = log.read_text()
    # For its first moments, Python ends at a signal as any program does.
    is_before_main = sight == "launch" and not said_by_then and "in main" not in said and status in (-signal, 1)
    allowed = {-SIGKILL if signal == SIGKILL else 75} if sight else set()
    allowed |= {0} if not sight or "finished" in said_by_then.lower() else set()
    if not is_before_main and (status not in allowed or "Traceback" in said):
        raise SystemExit(f"In {output}, {signal.name} {delay:.2f} s after the {sight} gave status {status}:\n{said}")
    return status != 0


def write_inputs(folder: Path) -> None:
    (folder / "reward.py").write_text(REWARD)
    judged = ({"prompt": f"Order {n}?", "completion": "Yes." if n % 2 else "No.", "label": n % 2} for n in range(400))
    (folder / "judged.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in judged))


def soak(kills: int, seed: int, folder: Path, stores: dict[str, str], methods: list[str]) -> Counter:
    """Counts by method, store, sight and signal. `stores` gives each one's folder."""
    chance, log, counts, expected = random.Random(seed), folder / "log", Counter(), {}
    write_inputs(folder)
    settings = {name: f"{SETTINGS} {METHODS[name].format(base=folder / 'full/hf', folder=folder)}" for name in METHODS}
    for method in dict.fromkeys(["full", *methods]):
        attempt(settings[method], epath.Path(folder / method), log)
        expected[method] = outcome(epath.Path(folder / method))
        assert len(expected[method]["metrics"]) > 30 and any(name.startswith("hf/") for name in expected[method])
    pairs = list(itertools.product(stores, methods))
    for number, (store, method) in enumerate(itertools.cycle(pairs)):
        if counts.total() >= kills:
            return counts
        output = epath.Path(stores[store]) / f"{method}-{number}"
        count = min(math.ceil(kills / len(pairs)), kills - counts.total())
        early = chance.choices(["launch", "summary", "update", "save"], [3, 2, 2, 2], k=count)
        for sight in [*early, "save", "export", "export"][-count:]:
            signal, delay = chance.choice([SIGKILL, SIGKILL, SIGTERM, SIGTERM, SIGINT]), chance.random()
            if not attempt(settings[method], output, log, sight, delay * LONGEST_DELAYS[sight], signal):
                break
            counts[method, store, sight, signal.name] += 1
        attempt(settings[method], output, log)
        found = outcome(output)
        if differing := [name for name in found | expected[method] if found.get(name) != expected[method].get(name)]:
            raise SystemExit(f"{output} differs from the unbroken run in: {', '.join(differing)}.")
        print(f"{counts.total()} kills, the last of {method} on {store}", file=sys.stderr)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=500, help="and signals")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stores", nargs="+", choices=["disk", "gs", "s3"], default=["disk", "gs", "s3"])
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    args = parser.parse_args()
    # A shell has a background job ignore SIGINT, and the runs would inherit that until they set their own handler.
    set_handler(SIGINT, default_int_handler)
    point_at_emulators()
    configure_buckets()
    with contextlib.ExitStack() as opened:
        folder = Path(tempfile.mkdtemp(prefix="podtune-soak-"))
        print(f"The runs are in {folder}, which is kept if one fails.", file=sys.stderr)
        for store in set(args.stores) - {"disk"}:
            opened.enter_context(emulating(store, folder))
        stores = {store: str(folder) if store == "disk" else f"{store}://podtune/soak" for store in args.stores}
        found = soak(args.kills, args.seed, folder, stores, args.methods)
    epath.Path(folder).rmtree()
    for kinds in zip(*found.elements(), strict=True):
        print(dict(Counter(kinds)))
    print("Every run ended as the unbroken one.")


if __name__ == "__main__":
    main()
