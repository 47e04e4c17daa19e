"""Each example's loss: how it is recorded, and what `podtune inspect` and the report make of it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from etils import epath

from tests.model.families.support import in_ci
from tests.train.support import Hosts, chats, column, pairs, write_config, write_lines
from train import api
from train.errors import Interrupted
from train.report.suspects import mean_loss, ranked, spikes
from train.run.example_losses import VISIT, read_losses

TALK = list(chats(24))
RECORDS = {
    "sft": TALK,
    "classify": [each | {"label": number % 3} for number, each in enumerate(TALK)],
    "dpo": list(pairs(24)),
    "reward": list(pairs(24)),
}


def visits(output):
    return read_losses(epath.Path(output)).visits


def assert_same(found, expected):
    assert len(found)
    for name in VISIT.names:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)


def inspected(command, output):
    return list(map(json.loads, command("inspect", output, "--json").out.splitlines()))


@pytest.mark.parametrize("objective", ["sft", *in_ci("classify", "dpo", "reward")])
def test_the_examples_losses_make_up_each_updates_and_each_evaluations(objective, config, tmp_path):
    records = RECORDS[objective]
    held_out = [write_lines(tmp_path / f"{n}.jsonl", [records[n]]) for n in range(2)]
    changes = {"objective": objective, "run.steps": 4, "data.eval": held_out, "optimizer.learning_rate": 0.01}
    lines = api.train(config, changes | {"export.checkpoint": "last"}, data=records[2:])
    found = visits(tmp_path / "run")
    assert [mean_loss(found[found["step"] == n]) for n in range(1, 5)] == pytest.approx(column(lines, "loss"), rel=1e-5)
    reference = {"dpo.reference": config["model"]["source"]} if objective == "dpo" else {}
    alone = [api.evaluate(tmp_path / "run", {"data.eval": file} | reference)["eval_loss"] for file in held_out]
    assert lines[-1]["held_out_losses"] == pytest.approx(alone, rel=1e-3) and alone[0] != alone[1]
    assert "Held-out loss of" in (tmp_path / "run/report.html").read_text()


def test_each_line_has_its_own_loss_and_a_broken_one_comes_first(config, tmp_path, command):
    records = [{"prompt": f"Say it, {n}.", "response": "all is well"} for n in range(40)]
    records[27]["response"] = "<b>zqXj</b> kW"
    files = [write_lines(tmp_path / "a.jsonl", records[:20]), write_lines(tmp_path / "b.jsonl", records[20:])]
    before = api.Trainer(config, {"output": tmp_path / "unused"}).log_probs(records)
    api.train(config, {"data": {"train": files}, "run": {"epochs": 4}, "optimizer.learning_rate": 0.01})
    for each in (found := visits(tmp_path / "run"))[found["step"] == 1]:
        log_probs = before[20 * each["file"] + each["line"] - 1]
        assert (each["loss"], each["count"]) == (pytest.approx(-log_probs.mean(), rel=1e-5), len(log_probs))

    first, *others = inspected(command, tmp_path / "run")
    assert (first["file"], first["line"], first["visits"], len(others)) == (files[1], 8, 4, 39)
    assert command("inspect", tmp_path / "run").out.splitlines()[1].endswith("b.jsonl:8")
    report = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;zqXj" in report and "The training loss of each source" in report


def test_a_resume_and_a_rollback_record_each_visit_once(config, tmp_path, stop_at):
    changes = {"run.steps": 6, "run.save_every": 2, "run.keep": 9, "export.formats": []}
    api.train(config, changes | {"output": tmp_path / "unbroken"})
    stop_at(3)
    with pytest.raises(Interrupted):
        api.train(config, changes)
    api.train(config, changes)
    assert_same(visits(tmp_path / "run"), visits(tmp_path / "unbroken"))
    api.train(config, changes | {"run.resume": 2})
    assert_same(visits(tmp_path / "run"), visits(tmp_path / "unbroken"))


@pytest.mark.ci
def test_the_layout_changes_nothing(config, tmp_path, eight_devices):
    config |= {"run": {"steps": 3}}
    for name, mesh in {"rows": {"fsdp": 8}, "mixed": {"data": 2, "fsdp": 2, "tensor": 2}}.items():
        api.train(config, {"output": tmp_path / name, "parallel.mesh": mesh})
    assert_same(visits(tmp_path / "mixed"), visits(tmp_path / "rows"))
    Hosts(2, tmp_path, "--config", write_config(tmp_path / "config.yaml", config)).finish()
    assert_same(visits(tmp_path / "run"), visits(tmp_path / "rows"))


def learning_curve(seed, epochs):
    """Visits of 400 examples, eight to an update, whose losses fall as a model's do."""
    chance, found = np.random.default_rng(seed), np.zeros(400 * epochs, VISIT)
    found["example"] = np.concatenate([chance.permutation(400) for _ in range(epochs)])
    found["step"], found["count"] = np.arange(len(found)) // 8 + 1, 1
    found["loss"] = np.linspace(3, 0.5, len(found)) + chance.normal(0, 0.05, len(found))
    return found


@pytest.mark.parametrize("seed", range(5))
def test_a_wrong_example_leads_whenever_it_came_and_though_it_was_learned_later(seed):
    found = learning_curve(seed, epochs=1)
    found["loss"][-20] += 1  # which is still below the loss of those that came first
    assert ranked(found)[0]["example"] == found["example"][-20]
    found = learning_curve(seed, epochs=3)
    found["loss"][np.flatnonzero(found["example"] == 7)[1]] += 2
    found["loss"][np.flatnonzero(found["example"] == 9)[0]] = np.nan
    assert ranked(found)["example"][:2].tolist() == [9, 7]


@pytest.mark.parametrize("seed", range(5))
def test_only_a_spike_is_one(seed):
    found = learning_curve(seed, epochs=2)
    assert not spikes(found)
    found["loss"][500] += 20
    [(usual, update)] = spikes(found)
    assert found["example"][500] in update["example"] and usual == pytest.approx(1.6, abs=0.15)


def test_the_stored_sample_is_read_and_damage_is_named(tmp_path, command):
    run = shutil.copytree(Path(__file__).with_name("example_losses_v1"), tmp_path / "run/example_losses").parent
    assert "is not a run" in command("inspect", run, status=2).err
    (run / "run.json").touch()
    assert [(x["file"], x["line"], x["loss"]) for x in inspected(command, run)] == [("b.csv", 9, 4), ("a.csv", 2, 0.5)]
    (file := run / "example_losses/2.npz").write_bytes(file.read_bytes()[:-40])
    assert "2.npz is damaged" in command("inspect", run, status=2).err


def test_the_first_updates_are_not_blamed_for_a_loss_that_falls_steeply():
    visits = np.zeros(160, VISIT)
    visits["example"], visits["step"] = np.arange(160), np.arange(160) // 8
    visits["loss"] = 5 * 0.7 ** visits["step"] + 0.2 * np.random.default_rng(0).random(160)
    visits["loss"][[90, 150]] += 1.5
    assert set(ranked(visits)["example"][:2]) == {90, 150}
