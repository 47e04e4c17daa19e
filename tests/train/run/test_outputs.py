"""What a run shows and leaves behind, and the commands that read it."""

import html.parser
import io
import json
import math
import shutil
import sys
import time
from types import SimpleNamespace

import datasets
import jax
import numpy as np
import peft
import pytest
import torch
from tensorboardX.proto.event_pb2 import Event

from tests.model.formats.support import in_transformers, read_json
from tests.train import oracles
from tests.train.support import chats, column, metrics, write_config, write_lines
from train import api
from train.checkpoints.checkpoint import Checkpoints
from train.report.progress_bar import ProgressBar

MARKUP = "<script>alert(1)</script>\x1b[2J"
HELD_OUT = [
    {"messages": [{"role": "user", "content": MARKUP}, {"role": "assistant", "content": "</td><b>"}]},
    *chats(6, 2),
]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    output = tmp_path_factory.mktemp("outputs") / "run"
    changes = {"output": output, "log.samples": 2, "run.epochs": 3, "run.eval_every": "epoch", "run.profile": True}
    api.train(settings, changes, data=datasets.Dataset.from_list(list(chats(40))), eval_data=HELD_OUT)
    return output


def test_metrics_have_a_line_for_each_update_and_evaluation(run):
    lines = metrics(run)
    updates = [line for line in lines if "loss" in line]
    assert column(updates, "step") == list(range(1, len(updates) + 1))
    assert updates[0].keys() >= {"loss", "grad_norm", "learning_rate", "tokens", "target_tokens", "seconds"}
    assert sum(column(lines, "target_tokens")) == 3 * sum(len(chat["messages"][1]["content"]) + 1 for chat in chats(40))
    assert [line["step"] for line in lines if "eval_loss" in line] == [len(updates) * n // 3 for n in range(4)]
    assert list(run.glob("profile/**/*.xplane.pb"))


def test_tensorboard_holds_the_same_losses(run):
    (file,) = (run / "tensorboard").iterdir()
    stream, losses = io.BytesIO(file.read_bytes()), []
    while header := stream.read(12):
        event = Event.FromString(stream.read(int.from_bytes(header[:8], "little") + 4)[:-4])
        losses += [value.simple_value for value in event.summary.value if value.tag == "loss"]
    assert losses == pytest.approx(column(metrics(run), "loss"))


def test_users_text_stays_text_in_the_report(run):
    tags, texts = set(), []

    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        def handle_data(self, text):
            texts.append(text)

    Page().feed((run / "report.html").read_text())
    assert "polyline" in tags and "script" not in tags
    for expected in (MARKUP, "</td><b>", "kept 40 of 40", "micro_rows 1", "Examples by length", "Learning rate"):
        assert any(expected in text for text in texts), expected
    sample = read_json(run / "samples.json")["samples"][1]
    assert sample["before"] != sample["after"]


@pytest.mark.parametrize("micro_rows", [1, 2])
def test_eval_gives_the_runs_loss_and_that_of_transformers(micro_rows, run, eight_devices, command):
    changes = [
        f"model.source={run}",
        f"parallel.micro_rows={micro_rows}",
        f"parallel.mesh.tensor={micro_rows}",
        "parallel.mesh.data=auto",
    ]
    found = json.loads(command("eval", "--config", run / "config.yaml", *changes, "--json").out)
    examples = list(oracles.chat_examples(run / "hf", [chat["messages"] for chat in HELD_OUT]))
    assert found["target_tokens"] == sum(end - start for _, start, end in examples)
    assert found["eval_loss"] == pytest.approx(metrics(run)[-1]["eval_loss"], abs=1e-5)
    assert found["eval_loss"] == pytest.approx(oracles.mean_loss(in_transformers(run / "hf"), examples), abs=1e-5)


def test_generate_answers_a_prompt_a_file_and_a_chat_as_transformers_does(run, command, tmp_path, monkeypatch):
    def expected(*turns):
        messages = [
            {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate([*turns, ""])
        ]
        ((ids, start, _),) = oracles.chat_examples(run / "hf", [messages])
        return in_transformers(run / "hf").generate(ids[None, :start], max_new_tokens=9)[0, start:].tolist()

    def answers(*arguments):
        printed = command(
            "generate", run, "--max-new-tokens", 9, "--temperature", 0, "--dtype", "float32", *arguments
        ).out
        return [json.loads(line) for line in printed.splitlines()] if "--json" in arguments else printed

    (tmp_path / "prompts.txt").write_text("abcdefgabc\nfed\n")
    batch = answers("--input", tmp_path / "prompts.txt", "--json")
    assert column(batch, "ids") == [expected("abcdefgabc"), expected("fed")]
    assert answers("--prompt", "fed") == batch[1]["message"]["content"] + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("fed\n\nab\n"))
    assert column(answers("--json"), "ids") == [expected("fed"), expected("fed", batch[1]["message"]["content"], "ab")]
    sampled = api.generate(run, ["fed"] * 4, max_new_tokens=9, temperature=2.0, seed=0, log_probs=True)
    assert all(len(answer["log_probs"]) == len(answer["ids"]) for answer in sampled)
    assert len({tuple(answer["ids"]) for answer in sampled}) == 4
    monkeypatch.setattr("train.serving.generator.FIRST_ROOM", 0)  # so that the answers outgrow their first cache
    arguments = ("--prompt", "fed", "--samples", 4, "--seed", 0, "--temperature", 9, "--max-new-tokens", 70, "--json")
    longer = column(answers(*arguments), "ids")
    monkeypatch.undo()
    assert longer == column(answers(*arguments), "ids") and max(map(len, longer)) == 70


def test_nothing_compiles_after_the_first_update_and_evaluation(config, inputs, monkeypatch):
    events, update = [], ProgressBar.update
    monkeypatch.setattr(ProgressBar, "update", lambda self, line: (events.append(line["step"]), update(self, line)))

    def listener(name, *_, **details):
        events.extend([details] * name.endswith("backend_compile_duration"))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listener)
    changes = {"batch.global_rows": {0: 3, 2: 11}, "run.save_every": 2, "run.eval_every": 2, "log.samples": 2}
    lines = api.train(config, changes | {"data.eval": inputs / "eval.jsonl"})
    jax.monitoring.unregister_event_duration_listener(listener)
    assert events.index(1) > 0
    assert events[events.index(1) :] == [line["step"] for line in lines if "loss" in line]


def test_accumulation_counts_micro_batches_on_each_device(eight_devices, config):
    changes = {
        "batch.global_rows": None,
        "batch.accumulation": {0: 1, 2: 2},
        "run.epochs": 1,
        "batch.packing": False,
        "data.shuffle": False,
    }
    lengths = [len(chat["messages"][1]["content"]) + 1 for chat in chats(40)]
    expected = [sum(part) for part in np.split(lengths, [8, 16, 32])]
    assert column(api.train(config, changes), "target_tokens") == expected


@pytest.mark.parametrize(
    ("schedule", "theirs", "options"),
    [
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 4, "decay_type": "linear", "min_lr_ratio": 0.1}),
        ("cosine", "cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ],
)
def test_a_warm_up_given_as_a_share_and_a_final_share_follow_transformers(schedule, theirs, options, config):
    import transformers

    changes = {"optimizer.schedule": schedule, "optimizer.warmup_steps": 0.1, "optimizer.final_share": 0.1}
    rates = column(api.train(config, changes | {"run.steps": 20}), "learning_rate")
    share = transformers.get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)], lr=1), 2, 20, options).lr_lambdas[0]
    assert rates == pytest.approx([1.5e-3, 3e-3, *(3e-3 * share(step) for step in range(2, 20))], rel=1e-5)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_the_rate_follows_transformers_decay_after_a_warm_up_that_is_never_zero(schedule, config):
    import transformers

    lines = api.train(config, {"run.steps": 12, "optimizer.schedule": schedule, "optimizer.warmup_steps": 3})
    theirs = transformers.get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)], lr=1), 3, 12).lr_lambdas[0]
    assert column(lines, "learning_rate") == pytest.approx(
        [3e-3 * theirs(step) for step in (1, 2, 3, *range(3, 12))], rel=1e-5
    )


def test_a_custom_objective_is_minimised_and_its_sums_are_logged(config):
    def doubled(log_probs, batch):
        return {"loss": -2 * log_probs.sum(), "count": batch.targets.sum(), "plain": -log_probs.sum()}

    lines = api.train(config, objective=doubled)
    assert column(lines, "loss") == pytest.approx([2 * plain for plain in column(lines, "plain")])
    with pytest.raises(api.ConfigError, match="custom objective"):
        api.train(config)


@pytest.mark.ci
def test_weights_and_biases_gets_each_loss_offline(config, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    from tests.train.support import Hosts

    file = write_config(tmp_path / "config.yaml", config)
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    Hosts(1, tmp_path, "--config", file, "log.wandb=trial", **variables).finish()
    (log,) = (tmp_path / "run/wandb").glob("offline-run-*/*.wandb")
    stream, losses = io.BytesIO(log.read_bytes()[7:]), []
    while (header := stream.read(7)) and header[6] == 1:  # whole records, which is all that a short run has
        record = Record.FromString(stream.read(int.from_bytes(header[4:6], "little")))
        losses += [
            json.loads(item.value_json) for item in record.history.item if "loss" in (item.key, *item.nested_key)
        ]
    assert losses == column(metrics(tmp_path / "run"), "loss")


def test_skipped_examples_are_listed_and_long_ones_named(config, tmp_path, capsys):
    records = [*chats(8), {"prompt": "Q", "response": 1.5}, {"prompt": "Q" * 130, "response": "A"}]
    changes = {"data.train": write_lines(tmp_path / "data.jsonl", records), "data.on_error": "skip"}
    api.preview(config, changes | {"batch.length": 256})
    assert "more than the model's context of 128" in capsys.readouterr().err
    api.train(config, changes)
    assert (
        tmp_path / "run/skipped.txt"
    ).read_text() == f"{tmp_path}/data.jsonl:9: the response must be text, not 1.5\n"


def test_the_tiny_recipe_trains_from_scratch(visible_devices, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = command("--config", "tiny.yaml", "log.samples=0").err
    for expected in ("107,840 parameters", "kept 240 of 240", "sample data", "step 30/30", "tokens/s a chip"):
        assert expected in said
    before, *_, after = column(metrics("runs/tiny"), "eval_loss")
    assert before == pytest.approx(math.log(264), abs=0.1)
    assert after < 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["alpaca_en_demo.json", "c4_demo.jsonl", "glaive_toolcall_en_demo.json", "gsm8k_train.jsonl"]
)
def test_public_data_trains_as_it_is(name, config, shared):
    length = 12800 if "glaive" in name else 4096  # in bytes, its conversations would lose too much in shorter rows
    changes = {
        "data.train": shared / "data" / name,
        "batch.length": length,
        "run.steps": 2,
        "parallel.attention": "auto",
    }
    assert all(0 < loss < 10 for loss in column(api.train(config, changes), "loss"))
    assert len(metrics(config["output"])) == 2


def test_eval_applies_lora_init_as_peft_does(config, inputs, tmp_path):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    (model := peft.get_peft_model(oracles.load(inputs / "base"), settings)).save_pretrained(tmp_path / "adapter")
    expected = oracles.mean_loss(
        model, list(oracles.chat_examples(inputs / "base", [x["messages"] for x in chats(7, 2)]))
    )
    changes = {"data.eval": inputs / "eval.jsonl", "lora.init": tmp_path / "adapter", "run.steps": 1}
    assert api.evaluate(config, changes)["eval_loss"] == pytest.approx(expected, abs=1e-5)
    trained = api.train(config, changes)[-1]["eval_loss"]
    assert api.evaluate(config, changes | {"model.source": tmp_path / "run"})["eval_loss"] == pytest.approx(trained)


def test_a_plan_refuses_a_source_that_is_not_the_stated_architecture(inputs, command):
    said = command("plan", "--config", "llama3_8b_qlora.yaml", f"model.source={inputs / 'base'}", status=2).err
    assert "model.architecture.layers is 32, but" in said


def test_curves_keep_their_id_on_a_resume_and_not_on_a_new_start_or_a_rollback(config, tmp_path):
    def curves_id(**changes):
        api.train(config, {"run.save_every": 1, "export.formats": []} | changes)
        return json.loads((tmp_path / "run/run.json").read_text())["curves_id"]

    first = curves_id(**{"run.steps": 1})
    assert curves_id(**{"run.steps": 2}) == first != curves_id(**{"run.steps": 2, "run.resume": 1})
    shutil.rmtree(tmp_path / "run")
    assert curves_id(**{"run.steps": 1}) != first


def test_an_updates_seconds_leave_out_the_save_before_it(config, monkeypatch):
    clock, save = [0.0], Checkpoints.save

    def slow_save(*arguments):
        clock[0] += 1000
        save(*arguments)

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    monkeypatch.setattr(
        "train.loop.time", SimpleNamespace(monotonic=time.monotonic, perf_counter=lambda: clock[0] + time.monotonic())
    )
    assert max(column(api.train(config, {"run.steps": 2, "run.save_every": 1}), "seconds")) < 1000
