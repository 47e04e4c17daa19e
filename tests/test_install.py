"""The package as a stranger gets it."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys

import pytest

from tests.train.support import ROOT, environment


def test_help_imports_nothing_heavy():
    code = "import sys; from train.cli import run_command; assert run_command(['--help']) == 0; print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True).split()
    assert "generate" in printed
    assert not {"jax", "numpy", "pydantic", "torch"} & set(printed)


def test_the_version_is_the_installed_one():
    printed = subprocess.check_output([sys.executable, "-m", "train", "--version"], env=environment(), text=True)
    assert printed == f"podtune {importlib.metadata.version('podtune')}\n"


def test_no_import_changes_global_state():
    code = """
import importlib, logging, os, pkgutil, sys
import flax.nnx, fsspec.config, grain, jax, optax, orbax.checkpoint
import data, model, train

def state():
    loggers = [logging.getLogger(name) for name in (None, "absl", "train", "model")]
    settings = [dict(os.environ), repr(fsspec.config.conf), dict(jax.config.values)]
    return [*settings, [(each.level, [*each.filters], [*each.handlers]) for each in loggers]]

import jax.experimental.pallas.triton, jax.experimental.pallas.ops.tpu.splash_attention  # these add settings of theirs
before = state()
for package in (data, model, train):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
assert state() == before and None not in sys.modules.values()
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    variables = {name: value for name, value in environment().items() if name != "EPATH_USE_TF"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


def test_training_does_not_import_torch_even_where_it_is_installed():
    code = "import sys, train.api; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=environment()).returncode == 0


def test_an_accelerator_that_was_asked_for_and_is_absent_is_an_error(tmp_path):
    command = [sys.executable, "-m", "train", "--config", "tiny.yaml"]
    done = subprocess.run(command, env=environment(JAX_PLATFORMS="rocm"), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "tpu or cuda extra" in done.stderr


def test_packages_that_do_not_fit_together_get_a_short_message(tmp_path):
    (tmp_path / "flax.py").write_text("from jax import a_name_that_is_gone")
    command = [sys.executable, "-m", "train", "--config", "tiny.yaml"]
    done = subprocess.run(command, env=environment(), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"Error: .*a_name_that_is_gone.*new environment.*\n", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_works_beside_the_users_own_modules(kind, tmp_path):
    variables = {name: value for name, value in environment().items() if name != "PYTHONPATH"}

    def run(program, *arguments):
        command = [tmp_path / "venv/bin" / program, *arguments]
        return subprocess.run(
            command, cwd=tmp_path / "work", env=variables, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    for name in ("train.py", "data/__init__.py", "model/__init__.py"):
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text("raise SystemExit('the wrong module')")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    if kind == "wheel":
        run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    run("pip", "install", "--quiet", "--no-compile", next(tmp_path.glob("*.whl"), f"git+file://{ROOT}"))
    assert "torch" not in run("pip", "list")

    for steps in (2, 4):
        run("podtune", "--config", "tiny.yaml", f"run.steps={steps}")
    # Each run's last update is saved, and update 3 for having had the best held-out loss so far.
    assert sorted(os.listdir(tmp_path / "work/runs/tiny/checkpoints")) == ["2", "3", "4"]
    run("podtune", "convert", "runs/tiny", "converted", "--to", "orbax")
    answer = run("podtune", "generate", "converted", "--prompt", "Hi", "--max-new-tokens", "3", "--json")
    assert len(json.loads(answer)["ids"]) == 3
    assert json.loads(run("podtune", "plan", "--config", "llama3_8b.yaml", "--target", "v6e-8", "--json"))["fits"]
