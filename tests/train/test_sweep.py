"""`podtune sweep`, and what a run advises at its end."""

import json
import shlex
from pathlib import Path

import pytest

from tests.train.support import column, metrics, results, write_config
from train import api, loading
from train.commands.sweep import Trial, _notes, folder_name, is_losing
from train.config.load import load_config
from train.plan.runtime import Runtime
from train.run.advice import late_fall

RATES = ["--vary", "optimizer.learning_rate=[0.01,1e-6,0.003]"]


@pytest.fixture
def file(config, tmp_path):
    config["data"] = config["data"] | {"eval": 0.2}
    return write_config(tmp_path / "config.yaml", config | {"lora": {"rank": 4}, "run": {"steps": 10, "eval_every": 2}})


@pytest.fixture
def sweep(command, file):
    def sweep(*arguments):
        printed = command("sweep", "--json", "--config", file, *arguments)
        return json.loads(printed.out), printed.err

    return sweep


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or original(*given))
    return calls


def lines_of(run):
    return results(Path(run["run"]))


def test_its_runs_are_those_run_alone_with_one_compilation_and_one_loading(sweep, file, tmp_path, monkeypatch):
    plans, loads = counting(monkeypatch, Runtime, "plan"), counting(monkeypatch, loading, "frozen_weights")
    found, said = sweep(*RATES)
    assert (len(plans), len(loads)) == (1, 1)
    assert [each["settings"]["optimizer.learning_rate"] for each in found] == [0.01, 0.003, 1e-6]
    assert column(found, "updates")[::2] == [10, 6] and sorted(column(found, "eval_loss")) == column(found, "eval_loss")
    assert "--vary 'optimizer.learning_rate=[0.01,1e-06,0.003,0.033]'" in said
    assert "<th>0.003</th>" in (tmp_path / "run/sweep.html").read_text()
    assert "<th>1e-06 (stopped early)</th>" in (tmp_path / "run/sweep.html").read_text()
    assert "The sweep stopped the run" in said and "config.yaml run.steps" not in said
    api.train(file, {"output": tmp_path / "alone", "optimizer.learning_rate": 0.003})
    assert lines_of(found[1]) == results(tmp_path / "alone")[: len(lines_of(found[1]))]


@pytest.mark.ci
def test_it_resumes_and_leaves_a_loser_stopped(sweep, file, tmp_path, command, stop_at):
    whole, _ = sweep(*RATES, f"output={tmp_path / 'whole'}")
    for step in (9, 3):
        stop_at(step)
        command("sweep", "--config", file, *RATES, status=75)
    for _ in range(2):
        found, said = sweep(*RATES)
        assert list(map(lines_of, found)) == list(map(lines_of, whole))
    assert "was stopped early" in said and "already finished" in said


@pytest.mark.ci
def test_runs_of_other_shapes_share_nothing_and_a_failure_costs_one_run(sweep, file, tmp_path):
    found, _ = sweep("--vary", "lora.rank=[2,4]", "optimizer.learning_rate=0.01", "run.steps=4")
    for each in found:
        alone = tmp_path / f"alone{each['settings']['lora.rank']}"
        api.train(file, each["settings"] | {"output": alone, "optimizer.learning_rate": 0.01, "run.steps": 4})
        assert lines_of(each) == results(alone)
    found, said = sweep("--vary", "optimizer.learning_rate=[1e30,0.01]", f"output={tmp_path / 'wild'}")
    assert found[0]["updates"] == 10 and "learning_rate-1e+30 failed" in said


@pytest.mark.ci
def test_with_nothing_to_vary_it_tries_rates_around_the_default(file, tmp_path, command):
    assert command("sweep", "--config", file, "optimizer.learning_rate=auto", "run.steps=2").out.startswith("Result")
    rates = {max(column(metrics(run), "learning_rate")) for run in (tmp_path / "run").glob("learning*")}
    assert sorted(rates) == pytest.approx([3.3e-4, 1e-3, 3e-3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data.eval=null"], "Set data.eval"),
        (["--vary", "lora.rank=2,4"], "takes a list"),
        (["--vary", "lora.rank=[2,2]"], "2 to 64 runs"),
        (["--vary", "lora.rank=[2,0]"], "lora.rank is 0"),
        (["--vary", "lora.rnk=[2,4]"], "Did you mean lora.rank"),
        (["--vary", "data.eval=[0.1,0.2]"], "must share that"),
        (["--vary", "export.dtype=[float32,bfloat16]"], "the same model twice"),
        (["--vary", "seed=[1,2]"], "Name a file as data.eval"),
        (["--vary", "lora.rank=[2 4]"], "with commas"),
        (["--vary", "lora.rank=[2,4]", "--vary", "lora.rank=[8,16]"], "names a key twice"),
        (["objective=dpo", "--vary", "dpo.beta=[0.1,1]"], "changes what the loss means"),
    ],
)
def test_what_cannot_be_swept_is_refused_before_any_run(arguments, message, file, tmp_path, command):
    assert message in command("sweep", "--config", file, *arguments, status=2).err
    assert not (tmp_path / "run").exists()


def test_no_value_is_suggested_that_would_be_refused(file):
    for best, notes in ((0.99, 1), (0.9, 2)):
        trial = Trial({"optimizer.b2": best}, load_config(file, {}))
        assert len(_notes({"optimizer.b2": [0.9, 0.99]}, trial)) == notes


def test_each_setting_has_a_folder_of_its_own():
    names = [folder_name({"model.source": each}) for each in ("a/b", "a_b", "../b", "x" * 300, "x" * 301)]
    assert len(set(names)) == 5 and all("/" not in name and len(name) < 120 for name in names)


def test_only_a_run_that_is_far_behind_is_losing():
    leader = {0: 4, 1: 3, 2: 2.5, 3: 2, 4: 1.9, 5: 1.8}
    assert is_losing("eval_loss", {0: 4, 1: 4, 2: 3.9, 3: 3.1}, leader)
    assert not is_losing("eval_loss", {0: 4, 1: 4, 2: 3.9, 3: 2.9}, leader)
    assert not is_losing("eval_loss", {0: 4, 1: 9, 2: 9}, leader)
    assert not is_losing("eval_accuracy", {0: 4, 1: 4, 2: 4, 3: 4}, leader)
    assert not is_losing("eval_loss", {0: 4, 1: 9, 2: 9, 3: 9}, {})


def test_a_loss_is_still_falling_only_if_the_second_half_gained_much():
    assert late_fall({0: 4, 4: 3, 9: 2.6, 10: 2.5}, 10) == 4
    for settled in ({0: 4, 5: 1, 10: 0.9}, {0: 4, 5: 3.95, 10: 3.9}, {0: 4, 5: 3, 8: 1, 10: 2}, {0: 4, 10: 1}):
        assert late_fall(settled, 10) is None


def test_the_command_that_a_run_advises_works(file, tmp_path, command):
    def follow(words, printed):
        lines = printed.err.splitlines()
        program, *arguments = shlex.split(lines[next(n for n, line in enumerate(lines) if words in line) + 1])
        assert program == "podtune"
        command(*arguments)

    plain = ["--config", file, "lora=null"]
    follow("was still falling", command(*plain, "optimizer.learning_rate=0.01", "optimizer.schedule=constant"))
    assert metrics(tmp_path / "run")[-1]["step"] == 20
    follow("again at a lower rate", command(*plain, "optimizer.learning_rate=5", f"output={tmp_path / 'wild'}"))
    assert max(column(metrics(tmp_path / "wild_slower"), "learning_rate")) == 1


@pytest.mark.ci
def test_a_sweep_of_grpo_ranks_by_the_reward_and_its_runs_are_those_run_alone(sweep, file, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def low_ids(completion_ids, **_): return [sum(x < 128 for x in ids) for ids in completion_ids]"
    )
    grpo = {"objective": "grpo", "grpo.rewards": f"{tmp_path}/reward.py:low_ids", "grpo.max_new_tokens": 6}
    grpo |= {"grpo.prompts": 2, "grpo.group": 4, "run.steps": 4, "optimizer.learning_rate": 0.03}
    found, _ = sweep(*(f"{k}={v}" for k, v in grpo.items()), "batch.global_rows=null", "--vary", "grpo.beta=[0,0.5]")
    assert sorted(column(found, "eval_reward"), reverse=True) == column(found, "eval_reward") and len(found) == 2
    last = next(each for each in found if each["settings"]["grpo.beta"])
    api.train(file, grpo | {"batch.global_rows": None, "grpo.beta": 0.5, "output": tmp_path / "alone"})
    assert lines_of(last) == results(tmp_path / "alone") and max(column(lines_of(last), "kl")) > 0
