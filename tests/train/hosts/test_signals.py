import os
import signal
import subprocess
import sys

import pytest

from tests.train.support import chats, column, environment, metrics, results, write_lines
from train import api
from train.learner import Evaluator

SWALLOWED = """
import gc, os, signal, sys, time
from train import cli

def in_a_collection():
    gc.callbacks.append(lambda *_: (gc.callbacks.clear(), os.kill(os.getpid(), signal.SIGTERM), time.sleep(1)))
    gc.collect()

def in_a_bare_except():
    try:
        os.kill(os.getpid(), signal.SIGTERM), time.sleep(1)
    except BaseException:
        pass

def command(*_, **__):
    try:
        globals()[sys.argv[1]]()
        time.sleep(20)
    finally:
        time.sleep(0.5)
        print("cleaned up")

cli.app = command
cli.main()
"""


@pytest.mark.parametrize("place", ["in_a_collection", "in_a_bare_except"])
def test_a_signal_whose_exception_is_dropped_still_ends_the_command(place):
    done = subprocess.run([sys.executable, "-c", SWALLOWED, place], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (75, "cleaned up\n")
    assert done.stderr == "Interrupted. Run the same command again.\n"


@pytest.mark.ci
@pytest.mark.parametrize("evaluation", [1, 2, 3], ids=["first", "middle", "last"])
def test_a_signal_does_not_wait_for_an_evaluation(evaluation, config, tmp_path, monkeypatch):
    changes = {"data.eval": write_lines(tmp_path / "eval.jsonl", chats(30)), "run.steps": 4, "run.eval_every": 2}
    forward, batches = Evaluator.forward, []

    def signalling(self, *arguments):
        batches.append(0)
        for each in forward(self, *arguments):
            batches[-1] += 1
            if len(batches) == evaluation:
                os.kill(os.getpid(), signal.SIGTERM)
            yield each

    monkeypatch.setattr(Evaluator, "forward", signalling)
    with pytest.raises(api.Interrupted):
        api.train(config, changes)
    assert len(column(metrics(tmp_path / "run"), "eval_loss")) == evaluation - 1
    api.train(config, changes)
    assert batches[evaluation - 1] == 1 < batches[-1]
    assert [line["step"] for line in results(tmp_path / "run")] == [0, 1, 2, 2, 3, 4, 4]
