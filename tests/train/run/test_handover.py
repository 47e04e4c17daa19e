"""Which model a run hands over, that none is lost, and that every command uses the one that it names."""

import json
import shutil
import threading
import time

import numpy as np
import orbax.checkpoint as ocp
import peft
import pytest
import transformers
import yaml
from etils import epath

from data.text.tokenizer import load_tokenizer
from model.formats.orbax import complete_steps
from tests.model.formats.support import read_all, read_json, tiny, write_model
from tests.train.support import chats, column, metrics, pairs, write_config, write_lines
from train import api
from train.checkpoints.best import Best, warn_of_the_export
from train.config.load import load_config
from train.console import printing_warnings
from train.errors import ConfigError, TrainingError
from train.run import lock


def noise(count, seed):
    random = np.random.default_rng(seed)
    words = ("".join(random.choice(list("abcdefghijklmnop"), 12)) for _ in range(count))
    return [{"prompt": word[:4], "response": word[4:]} for word in words]


def test_an_overfitted_run_exports_its_best(config, tmp_path, capsys):
    changes, data = {"run.steps": 50, "optimizer.learning_rate": 3e-2}, {"data": noise(8, 0), "eval_data": noise(8, 1)}
    losses = {line["step"]: line["eval_loss"] for line in api.train(config, changes, **data) if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(0, 51, 5)) and losses[50] > 1.1 * losses[best]
    assert f"The best model, of update {best}" in capsys.readouterr().err
    for source in ("run", "run/hf"):
        assert api.evaluate(tmp_path / source)["eval_loss"] == pytest.approx(losses[best], abs=1e-5)
    api.train(config, changes | {"export.checkpoint": "last"}, **data)
    assert api.evaluate(tmp_path / "run")["eval_loss"] == pytest.approx(losses[50], abs=1e-5)


def test_a_best_that_is_worse_than_the_start_is_said_to_be(config, inputs, capsys):
    changes = {"data.eval": inputs / "eval.jsonl", "run.steps": 2, "optimizer.learning_rate": 10}
    api.train(config, changes | {"export.checkpoint": "best"})
    assert "worse than the one that it started from" in capsys.readouterr().err


def logits_in_peft(adapter):
    import torch

    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    return model(torch.arange(8)[None]).logits.detach().numpy()


@pytest.mark.parametrize("source", ["run/hf", "run"])
def test_an_extension_keeps_the_finished_model_and_all_that_is_built_on_it(source, config, tmp_path):
    run, changes = tmp_path / "run", {"run.steps": 2, "run.keep": 1, "run.save_every": 1}
    api.train(config, changes)
    lora = {"output": tmp_path / "lora", "model.source": tmp_path / source, "lora.rank": 2, "run.steps": 1}
    api.train(config, lora)
    (run / "hf/README.md").write_text("My own words.")
    finished, merged, logits = (
        read_all(run / "hf"),
        read_all(tmp_path / "lora"),
        logits_in_peft(tmp_path / "lora/adapter"),
    )

    api.train(config, changes | {"run.steps": 5})
    assert complete_steps(epath.Path(run / "checkpoints")) == [2, 5]
    (edited,) = [each for each in run.glob("finished/*/hf") if (each / "README.md").read_text() == "My own words."]
    np.testing.assert_equal(read_all(edited), finished)
    np.testing.assert_equal(read_all(tmp_path / "lora"), merged)
    np.testing.assert_equal(logits_in_peft(tmp_path / "lora/adapter"), logits)
    api.train(config, lora | {"run.steps": 2})
    assert read_json(tmp_path / "lora/adapter/adapter_config.json")["base_model_name_or_path"].startswith(
        f"{run}/finished/2-"
    )


def test_a_lora_run_that_names_an_hf_folder_itself_finds_it_after_an_extension(config, tmp_path, monkeypatch):
    api.train(config, {"run.steps": 1})
    lora = {"output": tmp_path / "lora", "model.source": tmp_path / "run/hf", "lora.rank": 2, "run.steps": 1}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("model.formats.runs.lasting", lambda source: source)
        api.train(config, lora)
    merged = read_all(tmp_path / "lora")
    api.train(config, {"run.steps": 3})
    np.testing.assert_equal(read_all(tmp_path / "lora"), merged)
    assert column(api.train(config, lora | {"run.steps": 2}), "step") == [1, 2]


def test_a_git_folder_in_the_export_is_refused_before_training(config, tmp_path):
    api.train(config, {"run.steps": 1})
    (tmp_path / "run/hf/.git").mkdir()
    with pytest.raises(ConfigError, match=r"holds \.git"):
        api.train(config, {"run.steps": 2})
    assert column(metrics(tmp_path / "run"), "step") == [1]


@pytest.mark.parametrize(("change", "best"), [("prompts", 1), ("code", 3), ("columns", 3)])
def test_the_best_is_judged_on_todays_evidence(change, best, config, tmp_path):
    file, records = tmp_path / "mine.py", [chat | {"size": 1} for chat in chats(3, 2)]
    file.write_text(
        "def mine(size, trainer_state):\n    return [each / (1 + trainer_state.global_step) for each in size]"
    )
    changes = {"data.eval": write_lines(tmp_path / "eval.jsonl", records), "run.eval_every": 1, "run.keep": 1}
    changes |= {"eval": {"scores": f"{file}:mine", "best": "mine", "max_new_tokens": 2}, "export.checkpoint": "best"}
    api.train(config, changes | {"run.steps": 2})
    if change == "code":
        file.write_text(file.read_text().replace("each /", "0.5 * each /"))
    if change == "columns":
        write_lines(tmp_path / "eval.jsonl", [each | {"size": 0.5} for each in records])
    api.train(config, changes | {"run.steps": 4, "eval.prompts": "all"})
    assert read_json(tmp_path / "run/run.json")["exported"]["step"] == best
    assert 1 in complete_steps(epath.Path(tmp_path / "run/checkpoints"))


def test_a_failing_callback_costs_no_update(config, tmp_path):
    with pytest.raises(ZeroDivisionError):
        api.train(config, callbacks=[lambda line: 1 / (line["step"] - 2)])
    assert complete_steps(epath.Path(tmp_path / "run/checkpoints")) == [2]


def test_a_fault_of_ours_in_reading_is_not_called_damage(config, tmp_path, monkeypatch):
    api.train(config, {"run.steps": 1})
    for error in (TypeError("unexpected keyword"), ValueError("no such handler")):
        with monkeypatch.context() as patch, pytest.raises(TrainingError, match="shows no damage"):
            patch.setattr(
                ocp.PyTreeCheckpointHandler, "restore", lambda *_, error=error, **__: (_ for _ in ()).throw(error)
            )
            api.train(config, {"run.steps": 2})
    assert column(api.train(config, {"run.steps": 2}), "step") == [1, 2]


def test_a_delay_never_lets_two_runs_hold_the_lock(tmp_path, monkeypatch):
    write, held, most = lock.write_whole, [], []

    def delayed(path, content):
        time.sleep(0.3 * (threading.current_thread().name == "slow"))
        write(path, content)

    def start():
        try:
            with lock.locked(epath.Path(tmp_path)):
                held.append(True)
                time.sleep(3)
                most.append(len(held))
                held.pop()
        except ConfigError:
            most.append(0)

    monkeypatch.setattr(lock, "write_whole", delayed)
    threads = [threading.Thread(target=start, name=name) for name in ("slow", "quick")]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert max(most) == 1 and len(most) == 2 and not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def run(settings, inputs, tmp_path_factory):
    changes = {"output": (output := tmp_path_factory.mktemp("handed") / "run"), "data.eval": inputs / "eval.jsonl"}
    changes |= {"run.steps": 2, "optimizer": {}, "eval": {"scores": "exact_match", "max_new_tokens": 2}}
    api.train(settings, changes)
    return output


def test_eval_scores_the_run_and_always_names_the_model(run, inputs, command):
    other = command("eval", "--config", run / "config.yaml", "--json")
    assert json.loads(other.out)["model"] == str(inputs / "base") and f"podtune eval {run}" in other.err
    assert not (run / "answers/eval.jsonl").exists()
    own, losses = command("eval", run, "--json"), column(metrics(run), "eval_loss")
    assert json.loads(own.out)["model"] == f"{run}/checkpoints/2" and "train:" not in own.err
    assert [json.loads(each.out)["eval_loss"] for each in (other, own)] == pytest.approx(
        [losses[0], losses[-1]], abs=1e-6
    )
    assert (run / "answers/eval.jsonl").exists() and "is not a run" in command("eval", inputs, status=2).err


def test_a_runs_configuration_gives_another_run_its_own_defaults(run, tmp_path, command):
    data = write_lines(tmp_path / "pairs.jsonl", pairs(4))
    arguments = ["--config", run / "config.yaml", "objective=dpo", "dpo.loss=simpo", f"output={tmp_path}/dpo"]
    arguments += [f"data.train={data}", "data.eval=null", "eval.scores=[]"]
    assert "peak rate: 5e-07" in command(*arguments).err
    assert yaml.safe_load((tmp_path / "dpo/config.yaml").read_text())["dpo"]["beta"] == 2
    assert "already finished" in command(*arguments).err


def test_an_adapter_is_applied_once_or_refused(config, inputs, tmp_path):
    api.train(config, {"lora.rank": 2, "run.steps": 1})
    run, other = tmp_path / "run", {"output": tmp_path / "other", "data.eval": inputs / "eval.jsonl"}
    for model, adapter in [(run, run), (run / "hf", run / "adapter")]:
        for call in (api.train, api.evaluate):
            with pytest.raises(ConfigError, match="merged in already"):
                call(config, other | {"model.source": model, "lora.init": adapter})
    both = shutil.copytree(inputs / "base", shutil.copytree(run / "adapter", tmp_path / "both"), dirs_exist_ok=True)
    with pytest.raises(api.ModelError, match="both a model and an adapter"):
        api.generate(both, ["a"])
    found = api.evaluate(config, other | {"model.source": both, "lora.init": both})
    assert found["eval_loss"] == pytest.approx(
        api.evaluate(config, other | {"model.source": run})["eval_loss"], abs=1e-5
    )


@pytest.mark.parametrize(("old", "new"), [(b'"loss": ', b'"loss": 9'), (b'"tokens"', b'"tokenz"')])
def test_compare_shows_no_damaged_figure(old, new, run, tmp_path, command):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes().replace(old, new))
    printed = command("compare", run, copy, "--json")
    assert (
        all(first == second for first, second in json.loads(printed.out)["results"].values())
        and "damaged" in printed.err
    )


def test_a_reference_and_an_evaluation_start_new_tokens_as_training_does(config, inputs, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "base")
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[257:] = 0
    base = shutil.copytree(inputs / "base", tmp_path / "base", ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(base)
    changes = {"model.source": base, "run.steps": 1, "data.eval": inputs / "eval.jsonl"}
    before = api.evaluate(config, changes)["eval_loss"]
    assert api.train(config, changes)[0]["eval_loss"] == pytest.approx(before, abs=1e-6)
    changes |= {"output": tmp_path / "dpo", "objective": "dpo", "dpo.reference": base, "data.eval": None}
    assert api.train(config, changes, data=pairs(8))[0]["loss"] == pytest.approx(np.log(2), abs=1e-5)


def test_kto_needs_several_examples_in_an_update_and_reads_an_envelope(config):
    records = [{"input": chat, "label": n % 2 == 0} for n, chat in enumerate(chats(8))]
    with pytest.raises(ConfigError, match="needs several examples in an update"):
        api.train(config, {"objective": "kto", "batch.global_rows": 1, "batch.packing": False}, data=records)
    assert api.train(config, {"objective": "kto"}, data=records)[0]["loss"] == pytest.approx(0.5)


def teacher_at(folder, architecture=None, template=None, seed=1):
    tokenizer = load_tokenizer("bytes", chat_template=template)
    arrays = write_model(folder, architecture or tiny(), tokenizer=tokenizer, seed=seed)
    return folder, arrays


def test_a_teacher_that_stops_otherwise_is_refused(config, tmp_path):
    teacher, _ = teacher_at(tmp_path / "teacher", template="raw")
    with pytest.raises(ConfigError, match=r"ends an answer with <\|endoftext\|>, and the model with <\|im_end\|>"):
        api.train(config, {"objective": "distill", "distill": {"teacher": str(teacher), "answers": "data"}})


def test_a_student_may_be_padded_further_than_its_teacher(config, inputs, tmp_path):
    """Its first rows are the teacher's, so nothing is left to learn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "base")
    model.resize_token_embeddings(1100)
    student = shutil.copytree(inputs / "base", tmp_path / "student", ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(student)
    changes = {"objective": "distill", "distill": {"teacher": str(inputs / "base"), "answers": "data"}, "run.steps": 1}
    (line,) = api.train(config, changes | {"model.source": student})
    assert abs(line["loss"]) < 1e-6 and line["grad_norm"] < 1e-4


def test_a_teacher_with_nan_is_named(config, inputs, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "base")
    model.model.norm.weight.data[0] = np.nan
    teacher = shutil.copytree(inputs / "base", tmp_path / "teacher", ignore=shutil.ignore_patterns("model*"))
    model.save_pretrained(teacher)
    with pytest.raises(api.ModelError, match=r"teacher has NaN .* distill.teacher"):
        api.train(config, {"objective": "distill", "distill": {"teacher": str(teacher), "answers": "data"}})


def test_plan_warns_of_too_few_updates_and_hints_are_apt(config, tmp_path, command):
    file = write_config(tmp_path / "mine.yaml", config)
    assert "too few to learn much" in command("plan", "--config", file, "run.epochs=1").err
    assert "Did you mean" not in command("--config", file, "log.comet=a", status=2).err
    assert "objective=dpo dpo.loss=orpo" in command("--config", file, "objective=orpo", status=2).err


def test_saves_for_the_best_do_not_push_out_those_that_were_asked_for(config, inputs, tmp_path):
    api.train(config, {"data.eval": inputs / "eval.jsonl", "run": {"steps": 9, "save_every": 3, "eval_every": 1}})
    assert {3, 6, 9} <= set(complete_steps(tmp_path / "run/checkpoints")) < set(range(2, 10))


@pytest.mark.parametrize(("last", "warns"), [(1.5e-6, False), (0.01, True)])
def test_rounding_noise_on_a_loss_of_zero_is_not_a_worse_model(last, warns, config, tmp_path, capsys):
    with printing_warnings():
        warn_of_the_export(load_config(config, {}), tmp_path, Best(), 2, {0: 0.0, 2: last}, "")
    assert ("worse than the one" in capsys.readouterr().err) == warns
