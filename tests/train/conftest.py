import pytest

from data.text.tokenizer import load_tokenizer
from tests.model.formats.support import write_model
from tests.train.support import chats, write_lines
from train.cli import run_command


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A tiny model with the bytes tokenizer, and chats for it."""
    folder = tmp_path_factory.mktemp("inputs")
    write_model(folder / "base", tokenizer=load_tokenizer("bytes"))
    write_lines(folder / "train.jsonl", chats(40))
    write_lines(folder / "more.jsonl", chats(7, seed=1))
    write_lines(folder / "eval.jsonl", chats(7, seed=2))
    return folder


@pytest.fixture(scope="session")
def settings(inputs, visible_devices):
    """Most tests keep these shapes, and so share their compiled programs."""
    return {
        "model": {"source": str(inputs / "base"), "compute_dtype": "float32"},
        "data": {"train": str(inputs / "train.jsonl")},
        "batch": {"length": 96, "global_rows": 4},
        "optimizer": {"learning_rate": 3e-3},
        "run": {"save_every": "never"},
        "parallel": {"micro_rows": 1, "attention": "reference"},
        "export": {"dtype": "float32"},
        "log": {"samples": 0},
    }


@pytest.fixture
def config(settings, tmp_path):
    return settings | {"output": str(tmp_path / "run")}


@pytest.fixture
def command(capsys):
    """Runs a command line in this process, and returns what it printed."""

    def command(*arguments, status=0):
        capsys.readouterr()
        found = run_command(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        assert "Traceback" not in printed.err
        return printed

    return command


@pytest.fixture
def stop_at(monkeypatch):
    """Sends this process a real SIGTERM during each of the given updates."""
    import os
    import signal

    from train.report.progress_bar import ProgressBar

    steps, update = set(), ProgressBar.update

    def signalling(self, line):
        if line["step"] in steps:
            steps.remove(line["step"])
            os.kill(os.getpid(), signal.SIGTERM)
        update(self, line)

    monkeypatch.setattr(ProgressBar, "update", signalling)
    return steps.add
