"""podtune and a PyTorch peer in turn, on the same model, examples, tokens per update and optimizer.

    make bench DATA=gsm8k_train.jsonl     on a CPU: JSON Lines with `question` and `answer`
    make bench EXTRAS=cuda                on a GPU: random weights and generated data, with no download

Speed is real tokens over the wall time of whole updates after the first. The time to the first update runs
from the start of the process. podtune's first run has an empty cache, and the others a warm one.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import workloads
from model.formats.source import open_model
from train.plan.chips import cpu_dtype

CEILING = """
import time, jax, jax.numpy as jnp
best, size = 0, 1536 if jax.default_backend() == "cpu" else 8192
for dtype in ("float32", "bfloat16"):
    product, x = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type="float32")), jnp.ones((size, size), dtype)
    for _ in range(20):
        started = time.perf_counter()
        product(x, x).block_until_ready()
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
print(best)
"""


def measure(command: list, output: Path, updates: int) -> dict:
    shutil.rmtree(output, ignore_errors=True)
    file, started, first = output / "metrics.jsonl", time.perf_counter(), None
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        while process.poll() is None and first is None:
            first = time.perf_counter() - started if file.exists() and file.stat().st_size else time.sleep(0.05)
        if process.wait():
            log.seek(0)
            raise SystemExit(log.read()[-4000:])
    lines = [json.loads(line) for line in file.read_text().splitlines()][:updates]
    return {
        "tokens/s": sum(line["tokens"] for line in lines[1:]) / sum(line["seconds"] for line in lines[1:]),
        "first update, s": first,
        "peak GiB": lines[-1]["peak_memory_gib"],
        "tokens": sum(line["tokens"] for line in lines),
        "target share": sum(line.get("target_tokens", 0) for line in lines) / sum(line["tokens"] for line in lines),
    }


def needed_flops(model: str, target_share: float, lora: bool) -> float:
    """For a token, in the projections and the head. Attention is left out, so long rows look worse than they are."""
    architecture = open_model(model).architecture
    layers = architecture.active_parameters - sum(x.size for x in architecture.weights.values() if not x.stacked)
    return (4 if lora else 6) * (layers + target_share * architecture.weights["embedding"].size)


def compare(name: str, args: argparse.Namespace, folder: Path, ceiling: float) -> None:
    base, _, method = name.partition("-")
    is_generated = base in workloads.SHAPES
    work = (
        workloads.generated(base, args.updates, folder)
        if is_generated
        else workloads.from_gsm8k(base, args.data, args.updates, folder)
    )
    data, output = folder / "data.jsonl", folder / "run"
    (folder / "config.yaml").write_text(json.dumps(work.config(folder, method)))
    peer = ["-m", "benchmarks.peer", *work.peer.split(), "--model", work.model, "--data", data, "--output", output]
    peer += ["--updates", args.updates, "--length", work.length, "--lora", 16 * bool(method)]
    peer += ["--precision", "bfloat16" if name in workloads.ON_A_GPU else cpu_dtype(), *shlex.split(args.peer)]
    commands = {
        "podtune": ["-m", "train", "--config", folder / "config.yaml", *shlex.split(args.podtune)],
        "peer": peer,
    }
    runs: dict[str, list[dict]] = {side: [] for side in commands if side in args.sides}
    for _ in range(args.repeats):
        for side, found in runs.items():
            found.append(measure(commands[side], output, args.updates))
            print(
                f"{name} {side}: {', '.join(f'{key} {value:,.2f}' for key, value in found[-1].items())}",
                file=sys.stderr,
            )
    if len(runs) < 2:
        return
    flops = needed_flops(work.model, runs["podtune"][0]["target share"], bool(method))
    for run in (*runs["podtune"], *runs["peer"]):
        run["% of ceiling"] = 100 * run["tokens/s"] * flops / ceiling
    rows = {key: (key, slice(None)) for key in ("tokens/s", "% of ceiling", "peak GiB")}
    rows |= {
        "first update, cold, s": ("first update, s", slice(1)),
        "first update, warm, s": ("first update, s", slice(args.repeats > 1, None)),
    }
    print(f"\n{name:<24}{'podtune':>10}{'peer':>10}{'ratio':>8}")
    for label, (key, which) in rows.items():
        ours, theirs = (statistics.median(run[key] for run in runs[side][which]) for side in commands)
        print(f"{label:<24}{ours:>10,.2f}{theirs:>10,.2f}{ours / theirs:>8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path)
    on_gsm8k = [*workloads.ON_A_CPU, *workloads.FAMILIES]
    parser.add_argument(
        "--workloads", nargs="+", choices=[*on_gsm8k, *workloads.ON_A_GPU, "toy", "toy-lora", "toy-qlora"]
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--updates", type=int, help="3 with --data, else 8")
    parser.add_argument("--sides", nargs="+", default=["podtune", "peer"], help="one alone, to tune it")
    parser.add_argument("--peer", default="", help="further arguments of benchmarks/peer.py, as --peer='--compile'")
    parser.add_argument("--podtune", default="", help="further KEY=VALUE overrides")
    args = parser.parse_args()
    args.updates = args.updates or (3 if args.data else 8)
    names = args.workloads or (workloads.ON_A_CPU if args.data else workloads.ON_A_GPU)
    if not args.data and (set(names) & set(on_gsm8k) or not (args.workloads or shutil.which("nvidia-smi"))):
        parser.error("on a CPU, name GSM8K's training file: make bench DATA=FILE")
    ceiling = float(subprocess.check_output([sys.executable, "-c", CEILING]))
    print(f"Matrix products reach {ceiling / 1e9:,.0f} GFLOP/s here; {os.cpu_count()} cores.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            compare(name, args, Path(folder), ceiling)


if __name__ == "__main__":
    main()
