import json
import shutil

import pytest
from etils import epath

from tests.buckets import on_stores
from tests.model.formats.support import assert_identical, edit_json, read_all, read_json
from tests.train.support import assert_close_runs, chats, column, metrics, results, write_lines
from train import api
from train.checkpoints import checkpoint
from train.checkpoints.retention import keep_for
from train.config.load import load_config
from train.errors import ConfigError, Interrupted, TrainingError
from train.learner import Learner
from train.run.lock import locked
from train.run.record import read_record

SAVING = {"run.save_every": 2, "run.steps": 6}


def folders(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def snapshot(run):
    return {path: path.stat().st_mtime_ns for path in run.rglob("*")}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken") / "run"
    api.train(settings, SAVING | {"output": output})
    return output


@pytest.fixture
def run(unbroken, tmp_path):
    """A finished run that was copied to `config`'s output."""
    return shutil.copytree(unbroken, tmp_path / "run")


def assert_same_run(output, expected):
    assert results(output) == results(expected)
    assert_identical(read_all(output / "hf"), read_all(expected / "hf"))


@pytest.mark.ci
@pytest.mark.parametrize("lora", [None, {"rank": 4, "dropout": 0.2}], ids=["full", "lora"])
def test_stops_at_and_after_an_epochs_end_change_no_bit(lora, config, inputs, tmp_path, stop_at):
    mixed = [{"path": str(inputs / "train.jsonl"), "weight": 3}, {"path": str(inputs / "more.jsonl"), "weight": 1}]
    changes = {"lora": lora, "data.train": mixed, "run.epochs": 2, "batch.global_rows": {0: 4, 2: 5}}
    whole = api.train(config, changes | {"output": tmp_path / "whole"})
    tokens = column(whole, "tokens")
    epoch = next(step for step in range(len(tokens)) if 2 * sum(tokens[:step]) == sum(tokens))
    assert tokens[:epoch] != tokens[epoch:]
    for step in (epoch, epoch + 2):
        stop_at(step)
        with pytest.raises(Interrupted, match=f"update {step} is saved"):
            api.train(config, changes)
    api.train(config, changes)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_resume_on_another_mesh_has_the_same_updates(eight_devices, config, run, unbroken):
    api.train(config, SAVING | {"run.resume": 2, "parallel.mesh": {"data": 2, "fsdp": 2, "tensor": 2}})
    assert_close_runs(run, unbroken)
    assert folders(run) == ["2", "4", "4.rolled_back", "6", "6.rolled_back"]


def test_a_finished_run_says_so_and_changes_nothing(config, run, capsys):
    before = snapshot(run)
    api.train(config, SAVING)
    api.train(run / "config.yaml", {"output": run})
    assert capsys.readouterr().err.count("already finished") == 2
    assert snapshot(run) == before
    left = {name for name, value in load_config(str(run / "config.yaml"), {}).flat().items() if value == "auto"}
    not_in_use = {"dpo.beta", "eval.max_new_tokens", "classify.labels", "run.epochs"}
    assert left == {"run.resume", "export.checkpoint", *not_in_use}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"optimizer.learning_rate": 1e-3}, "optimizer.learning_rate is 0.001, but was 0.003"),
        ({"seed": 1}, "seed"),
        ({"lora": {}}, "lora is set"),
        ({"batch.global_rows": 8}, "batch.global_rows"),
        ({"tokenizer.chat_template": "llama3"}, "tokenizer.chat_template"),
        ({"run.steps": 3}, "6 updates already"),
        ({"run.resume": 5}, "no checkpoint 5. It has: 2, 4, 6"),
    ],
)
def test_a_change_is_refused_by_name(change, named, config, run):
    before = snapshot(run)
    with pytest.raises(ConfigError, match=named):
        api.train(config, SAVING | change)
    assert snapshot(run) == before


def test_other_data_at_the_same_path_is_refused(config, tmp_path):
    changes = {"data.train": write_lines(tmp_path / "data.jsonl", chats(9))}
    api.train(config, changes)
    write_lines(tmp_path / "data.jsonl", chats(9, seed=5))
    with pytest.raises(ConfigError, match="the data is not what the run started with"):
        api.train(config, changes)


def test_a_run_outlives_a_change_in_how_data_is_read(config, tmp_path, stop_at, monkeypatch, unbroken):
    changes = SAVING | {"cache": tmp_path / "cache"}
    stop_at(2)
    with pytest.raises(Interrupted):
        api.train(config, changes)
    monkeypatch.setattr("data.rows.source.REVISION", 1000)
    monkeypatch.setattr("data.rows.source.Encoder", None)  # so that reading the file again would fail
    api.train(config, changes)
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize(("memory_gib", "holds"), [(0.5, True), (1e6, False)])
def test_a_stored_plan_holds_unless_it_was_made_for_more_memory(memory_gib, holds, config, run):
    ((name, plan),) = read_json(run / "run.json")["plans"].items()
    fresh, stored = plan["chosen"], plan["chosen"] | {"remat": "full"}
    assert fresh != stored
    plans = {name: plan | {"memory_gib": memory_gib, "chosen": stored}}
    read_record(run).model_copy(update={"plans": plans}).write(epath.Path(run))
    api.train(config, SAVING | {"run.steps": 7})
    assert read_json(run / "run.json")["plans"][name]["chosen"] == (stored if holds else fresh)


def test_a_changed_export_holds_for_every_reader_of_the_run(config, run, tmp_path):
    api.train(config, SAVING | {"export.dtype": "bfloat16"})
    api.convert(run, tmp_path / "converted", to="hf")
    assert read_json(tmp_path / "converted/config.json")["dtype"] == "bfloat16"
    assert_identical(read_all(tmp_path / "converted"), read_all(run / "hf"))


def test_a_longer_run_keeps_its_warm_up_and_stretches_the_decay(config, run, unbroken):
    lines = api.train(config, SAVING | {"run.steps": 40, "run.save_every": 16, "run.keep": 2})
    rates = column(lines, "learning_rate")
    assert column(lines, "step") == list(range(1, 41))
    assert rates[:6] == column(metrics(unbroken), "learning_rate")
    assert rates[6] > rates[5] > rates[-1] > 0
    assert "warmup_steps: 1\n" in (run / "config.yaml").read_text()
    assert folders(run) == ["32", "40", "6"]  # it once finished with the last
    assert_identical(read_all(run / "hf"), read_all(run / "checkpoints/40"))


@pytest.mark.ci
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("damage", ["flipped", "truncated", "incomplete"])
def test_a_damaged_checkpoint_is_kept_and_the_one_before_is_used(damage, config, run, unbroken, capsys):
    shutil.rmtree(run / "hf")
    largest = max(
        (path for path in (run / "checkpoints/6/optimizer").rglob("*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    content = largest.read_bytes()
    if damage == "incomplete":
        (run / "checkpoints/6/commit_success.txt").unlink()
    else:
        largest.write_bytes(content[:100] if damage == "truncated" else content[:5000] + b"\x55" * 8 + content[5008:])
    (run / "checkpoints/6.orbax-checkpoint-tmp").mkdir()  # what a kill during a save leaves
    api.train(config, SAVING)
    said = "Note: Checkpoint 6 is incomplete" if damage == "incomplete" else "Warning: Checkpoint 6 is damaged"
    assert said in capsys.readouterr().err
    assert folders(run) == ["2", "4", "6", "6.incomplete" if damage == "incomplete" else "6.damaged"]
    assert_same_run(run, unbroken)


def test_updates_that_stay_non_finite_stop_the_run_and_keep_the_checkpoints(config, run, monkeypatch):
    apply = Learner.apply

    def poisoned(self, *arguments):
        self.grad_acc["up"] *= float("nan")
        return apply(self, *arguments)

    monkeypatch.setattr(Learner, "apply", poisoned)
    with pytest.raises(TrainingError, match="5 in a row were not finite"):
        api.train(config, SAVING | {"run.steps": 40})
    assert column(metrics(run), "skipped") == ["non-finite"] * 5
    assert folders(run) == ["2", "4", "6"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # orbax abandons the other writes
def test_a_save_that_fails_in_the_background_fails_the_run(config, run, monkeypatch):
    async def full_disk(*_, **__):
        async def fail():
            raise OSError(28, "No space left on device")

        return [checkpoint.ocp.future.CommitFutureAwaitingContractedSignals(fail())]

    monkeypatch.setattr(checkpoint._FilesHandler, "async_save", full_disk)
    with pytest.raises(TrainingError, match="No space left on device"):
        api.train(config, SAVING | {"run.steps": 7, "run.keep": 1})
    assert [name for name in folders(run) if name.isdecimal()] == ["2", "4", "6"]


def test_a_live_lock_refuses_a_second_run_and_a_dead_one_does_not(config, run):
    with locked(epath.Path(run)):
        dead = json.loads((run / ".claim").read_text()) | {"started": 0}
        with pytest.raises(ConfigError, match="Another run"):
            api.train(config, SAVING | {"run.steps": 7})
    (run / ".claim").write_text(json.dumps(dead))
    assert api.train(config, SAVING | {"run.steps": 7})[-1]["step"] == 7
    assert not (run / ".claim").exists()


def test_an_evaluation_that_a_signal_put_off_is_made_on_resuming(config, inputs, tmp_path, stop_at):
    changes = SAVING | {"data.eval": inputs / "eval.jsonl", "run.eval_every": 2}
    api.train(config, changes | {"output": tmp_path / "whole"})
    stop_at(2)
    with pytest.raises(Interrupted):
        api.train(config, changes)
    assert len(column(metrics(tmp_path / "run"), "eval_loss")) == 1
    api.train(config, changes)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_checkpoint_of_a_later_version_is_not_taken_for_damage(config, run):
    edit_json(run / "checkpoints/6/progress/progress.json", version=checkpoint.VERSION + 1)
    with pytest.raises(ConfigError, match="Upgrade"):
        api.train(config, SAVING | {"run.steps": 7})
    assert folders(run) == ["2", "4", "6"]


@pytest.mark.slow
@on_stores("gs", "s3")
def test_a_run_in_a_bucket_rolls_back_and_drops_only_a_save_that_was_cut_short(config, bucket, unbroken):
    run, changes = epath.Path(bucket), SAVING | {"output": bucket}
    api.train(config, changes)
    (run / "checkpoints/8/weights/part").write_text("half")
    (run / "checkpoints/.saving").write_text("8")
    api.train(config, changes | {"run.resume": 4})
    assert folders(run) == ["2", "4", "6", "6.rolled_back"]
    assert_same_run(run, unbroken)
    assert_identical(read_all(run / "checkpoints/6.rolled_back"), read_all(unbroken / "hf"))


def test_the_checkpoint_behind_an_export_that_another_run_starts_from_is_kept(config, tmp_path):
    api.train(config, {"run.steps": 1})
    keep_for(tmp_path / "other", str(tmp_path / "run/hf"))
    api.train(config, {"run.steps": 4, "run.save_every": 1, "run.keep": 1})
    assert sorted(step.name for step in (tmp_path / "run/checkpoints").glob("[0-9]")) == ["1", "4"]
