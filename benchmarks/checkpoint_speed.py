"""How long a save holds training up, and whether a late resume costs more than an early one.

python -m benchmarks.checkpoint_speed [FOLDER]      the folder is on the disk to be measured
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from etils import epath

from data.storage.integrity import with_checksum
from model.architecture import Architecture
from model.sharding import MeshShape, make_mesh
from model.weights import random_weight
from train.checkpoints.checkpoint import Checkpoints, Progress
from train.hosts import machine
from train.hosts.cluster import Cluster
from train.shapes import ParamState

SMOL = Architecture(30, 576, 9, 3, 1536, 49152, tied_head=True)


def saving(folder: Path) -> None:
    mesh = make_mesh(MeshShape(), jax.devices()[:1])
    state = {
        name: ParamState(weight, {"mu": mu, "nu": nu})
        for name, spec in SMOL.weights.items()
        for weight, mu, nu in [(random_weight(name, spec, mesh, "float32", seed) for seed in range(3))]
    }
    checkpoints, times = Checkpoints(epath.Path(folder / "saves"), 9, Cluster()), []
    (folder / "files").mkdir()
    for step in range(1, 5):
        started = time.perf_counter()
        checkpoints.save(state, Progress(step=step), folder / "files")
        held = time.perf_counter() - started
        checkpoints.wait()
        times.append((held, time.perf_counter() - started))
    held, written = map(statistics.median, zip(*times[1:], strict=True))
    print(f"A save of {12 * SMOL.parameters / 1e9:.1f} GB holds training for {held:.2f} s of {written:.2f} s.")


def resuming(folder: Path, step: int) -> float:
    """Seconds to resume and make one more update. The checkpoint is a real one, relabelled as `step`."""
    run = folder / f"run{step}"
    command = [
        sys.executable,
        "-m",
        "train",
        "--config",
        "tiny.yaml",
        f"output={run}",
        "data.eval=null",
        "export.formats=[]",
    ]
    subprocess.run([*command, "run.steps=1"], check=True, capture_output=True)
    line = json.loads((run / "metrics.jsonl").read_text())
    size = (run / "metrics.jsonl").write_text("".join(f"{json.dumps(line | {'step': n + 1})}\n" for n in range(step)))
    progress = (run / "checkpoints/1").rename(run / f"checkpoints/{step}") / "progress/progress.json"
    relabelled = {"step": step, "metrics_bytes": size, "metrics_checksum": None}
    progress.write_text(json.dumps(with_checksum(json.loads(progress.read_text()) | relabelled)))
    started = time.perf_counter()
    with subprocess.Popen([*command, "run.steps=200000"], stderr=subprocess.PIPE, text=True) as process:
        next(said for said in process.stderr if said.startswith(f"step {step + 1}/"))
        process.kill()
        return time.perf_counter() - started


if __name__ == "__main__":
    machine.restart_with_huge_pages()
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        saving(Path(scratch))
        for step in (10, 100_000):
            print(f"Resuming at update {step:,} takes {resuming(Path(scratch), step):.1f} s.")
