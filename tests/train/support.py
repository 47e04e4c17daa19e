"""Small runs: in this process, and as real processes on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from etils import epath

from tests.emulators import free_port

ROOT = Path(__file__).parents[2]
ARCHITECTURE = {"layers": 2, "hidden_size": 32, "heads": 4, "kv_heads": 2, "mlp_size": 48, "vocab_size": 264}


def chats(count, seed=0):
    random = np.random.default_rng(seed)
    for _ in range(count):
        word = "".join(random.choice(list("abcdefg"), size=random.integers(1, 14)))
        yield {"messages": [{"role": "user", "content": word}, {"role": "assistant", "content": word.upper()}]}


def pairs(count, seed=0):
    for chat in chats(count, seed):
        question, answer = chat["messages"]
        yield {
            "prompt": [question],
            "chosen": [answer],
            "rejected": [answer | {"content": "no " * (len(answer["content"]) % 4 + 1)}],
        }


def write_lines(path, records):
    epath.Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return str(path)


def write_config(path, config):
    path.write_text(yaml.safe_dump(config))
    return str(path)


def metrics(output):
    path = epath.Path(output) / "metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


def column(lines, name):
    return [line[name] for line in lines if name in line]


def results(output):
    """The metrics that do not depend on the clock or the machine."""
    return [
        {name: value for name, value in line.items() if name not in ("seconds", "peak_memory_gib")}
        for line in metrics(output)
    ]


def assert_close_runs(output, expected):
    from tests.model.formats.support import read_all
    from tests.model.support import distance

    found, wanted = results(output), results(expected)
    assert [line.keys() for line in found] == [line.keys() for line in wanted]
    for name in ("step", "tokens", "target_tokens", "learning_rate"):
        assert column(found, name) == column(wanted, name)
    for name in ("loss", "eval_loss", "grad_norm"):
        np.testing.assert_allclose(column(found, name), column(wanted, name), rtol=1e-5)
    assert distance(read_all(f"{output}/hf"), read_all(f"{expected}/hf")) < 1e-5


def environment(devices=1, *, optimised=False, **more):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)} | more
    return {name: value for name, value in variables.items() if not (optimised and name == "XLA_FLAGS")}


def podtune(*arguments, status=0, timeout=900, **settings):
    """Run a command to its end in a process of its own, compiled as a user's would be."""
    command = [sys.executable, "-m", "train", *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(optimised=True, **settings), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == status, done.stderr
    return done


class Hosts:
    """The same command on several processes. `each` gives a host more arguments, and `folders` its folder."""

    def __init__(self, count, logs, *arguments, each=None, folders=None, **variables):
        port = free_port()
        self.logs = [logs / f"{port}.{index}.log" for index in range(count)]
        self.processes = []
        for index, log in enumerate(self.logs):
            cluster = ["--coordinator", f"127.0.0.1:{port}", "--processes", count, "--process-id", index]
            command = [sys.executable, "-m", "train", *arguments, *(each or {}).get(index, []), *cluster * (count > 1)]
            with log.open("w") as stream:
                process = subprocess.Popen(
                    list(map(str, command)),
                    env=environment(**variables),
                    cwd=folders[index] if folders else logs,
                    stdout=stream,
                    stderr=stream,
                )
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def said(self, index=0):
        return self.logs[index].read_text()

    def until(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline and self.processes[0].poll() is None, self.said()
            time.sleep(0.005)

    def statuses(self, timeout=300):
        return [process.wait(timeout) for process in self.processes]

    def finish(self):
        with self:
            assert set(self.statuses()) == {0}, [log.read_text() for log in self.logs]
        return self
