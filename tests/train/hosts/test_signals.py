"""A signal before the training loop."""

import os
import subprocess
import sys

from tests.train.support import ROOT

PLUGIN = """
import os, signal, time

def initialize():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.5)
"""


def test_a_signal_while_jax_loads_a_plugin_ends_the_run_with_no_traceback(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/interrupting.py").write_text(PLUGIN)
    done = subprocess.run(
        [sys.executable, "-m", "train", "--config", "tiny.yaml", f"output={tmp_path / 'run'}"],
        env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 75 and "Interrupted" in done.stderr and "Traceback" not in done.stderr, done.stderr


def test_a_signal_during_a_compilation_ends_the_command_with_75_and_no_crash():
    script = """
import os, signal, threading
import jax, jax.numpy as jnp
from train import cli

def long_to_compile(x):
    for n in range(3000):
        x = jnp.sin(x @ x.T + n)
    return x

def command(*_, **__):
    lowered = jax.jit(long_to_compile).lower(jnp.ones((8, 8)))
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
    lowered.compile()

cli.app = command
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (75, "Interrupted. Run the same command again.")
