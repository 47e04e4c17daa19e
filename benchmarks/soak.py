"""Kill a run with SIGKILL at seeded random moments, and check that it always ends as an unbroken run does.

A kill falls shortly after one of four sights: the summary, a new update, a save under way, or the export.
When a run has finished, the next kill meets a new one.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

SETTINGS = (
    "--config tiny.yaml run.steps=40 run.save_every=3 run.keep=2 batch.global_rows=1 log.samples=0 data.eval=null"
)


def outcome(output: Path) -> tuple:
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [(line["step"], line["loss"]) for line in lines], [
        path.read_bytes() for path in sorted(output.glob("hf/*.safetensors"))
    ]


def attempt(output: Path, sight: str | None = None, delay: float = 0) -> bool:
    """Whether the run was killed. Otherwise it finished."""
    command = [sys.executable, "-m", "train", *SETTINGS.split(), "export.dtype=float32", f"output={output}"]
    log, begun = output.with_suffix(".log"), time.time()

    def is_new(pattern: str) -> bool:
        try:
            return any(path.stat().st_mtime > begun for path in output.glob(pattern))
        except FileNotFoundError:
            return False

    sights = {
        "start": lambda: "Run: " in log.read_text(),
        "update": lambda: "step " in log.read_text(),
        "save": lambda: is_new("checkpoints/*tmp*"),
        "export": lambda: is_new("report.html"),
    }
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream) as process:
        while sight and process.poll() is None and not sights[sight]():
            time.sleep(0.002)
        if sight:
            time.sleep(delay)
            process.kill()
    if process.returncode not in (0, -9):
        raise SystemExit(log.read_text())
    return process.returncode == -9


def soak(kills: int, seed: int, folder: Path) -> Counter:
    chance, output, counts = random.Random(seed), folder / "run", Counter()
    attempt(folder / "unbroken")
    expected = outcome(folder / "unbroken")
    assert len(expected[0]) == 40 and expected[1]
    longest_delays = {"start": 2.0, "update": 0.6, "save": 0.15, "export": 0.06}
    while counts.total() < kills:
        sights = [*chance.choices(["start", "update", "save"], [1, 2, 2], k=chance.randint(2, 8)), "save", "export"]
        for sight in sights[-(kills - counts.total()) :]:
            counts[sight] += attempt(output, sight, chance.uniform(0, longest_delays[sight]))
        attempt(output)
        if outcome(output) != expected:
            raise SystemExit(f"After {dict(counts)}, the run differs from the unbroken one.")
        shutil.rmtree(output)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"Killed at {dict(soak(args.kills, args.seed, Path(scratch)))}. Every run ended as the unbroken one.")
