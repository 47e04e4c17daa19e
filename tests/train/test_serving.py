"""A run's export serves as it was trained, and its card says how that was."""

import json
import shutil

import numpy as np
import pytest
import yaml

from data.text.tokenizer import load_tokenizer
from model.formats.hf.card import model_card
from model.formats.provenance import Provenance, base_model_of
from tests.data.support import published, sentencepiece_model, system, user
from tests.model.formats.support import (
    TINY,
    edit_json,
    in_transformers,
    logits,
    read_json,
    tiny,
    write_checkpoint,
    write_model,
)
from tests.train.support import ROOT, chats, column, metrics, write_lines
from train import api
from train.serving.generator import TextGenerator

HUB_CACHE = "hub/models--acme--Tiny-Base/snapshots/0a1b"


def card_before_scoring(run):
    """Only a run reads its exports back, so a conversion's card lacks that part."""
    card, _ = (run / "hf/README.md").read_text().split("\n## As exported")
    return card


@pytest.fixture(scope="module")
def trained(settings, inputs, tmp_path_factory):
    """The configuration of a finished run, on a model that lies where the Hub's client would put it."""
    folder = tmp_path_factory.mktemp("serving")
    shutil.copytree(inputs / "base", folder / HUB_CACHE)
    (folder / "qwen3.jinja").write_text(published("qwen3"))
    config = settings | {
        "output": str(folder / "chat"),
        "model": settings["model"] | {"source": str(folder / HUB_CACHE)},
        "tokenizer": {"chat_template": str(folder / "qwen3.jinja"), "template_vars": {"enable_thinking": False}},
        "data": settings["data"] | {"eval": str(inputs / "eval.jsonl"), "system": "Shout."},
        "run": {"steps": 2, "save_every": 1, "eval_every": 1},
    }
    api.train(config)
    return config


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained["output"], tmp_path / "copy")


def served_prompt(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [user("Q")], add_generation_prompt=True, tokenize=False
    )


def prompt(text):
    turns = f"<|im_start|>system\n{text}<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
    return f"{turns}<|im_start|>assistant\n<think>\n\n</think>\n\n"


@pytest.fixture
def asked(monkeypatch):
    """The text of each prompt that a model is given."""
    texts = []

    def answer(self, prompts, show=None):
        texts.extend(self.tokenizer.decode(each.ids) for each in prompts)
        return [{"ids": []} for _ in prompts]

    monkeypatch.setattr(TextGenerator, "answer", answer)
    return texts


def test_generate_and_transformers_use_the_runs_defaults(run, asked, command, tmp_path):
    api.convert(run, tmp_path / "eole", to="eole")
    for source in (run, run / "hf", tmp_path / "eole"):
        command("generate", source, "--prompt", "Q")
    assert asked == [served_prompt(run / "hf")] * 3 == [prompt("Shout.")] * 3
    command("generate", run, "--prompt", "Q", "--system", "Hum.")
    command("generate", run, "--input", write_lines(tmp_path / "q.jsonl", [{"prompt": "Q"}]), "--system", "Hum.")
    api.generate(run, ["Q", [system("Own."), user("Q")]], system="Hum.")
    assert asked[3:] == [prompt("Hum.")] * 3 + [prompt("Own.")]


def test_generate_builds_prompts_from_the_columns_that_the_run_trained_on(trained, asked, command, tmp_path):
    data = trained["data"] | {"format": {"prompt": "{Subject}{Body}"}, "fields": {"response": "Rollout"}, "eval": None}
    config = trained | {"data": data, "output": str(run := tmp_path / "run")}
    api.train(config, data=[{"Subject": "a", "Body": "b", "Rollout": "c"}])
    (file := tmp_path / "new.csv").write_text("subject,body\nQ,\n")
    mixed = write_lines(tmp_path / "mixed.jsonl", [{"Subject": "", "Body": "Q"}, {"Subject": "Q"}, {"prompt": "Q"}])
    for source in (run, run / "hf"):
        command("generate", source, "--input", file)
    printed = command("generate", run, "--input", mixed, "--json")
    assert "mixed.jsonl:2: data.format names the column 'body'" in printed.err
    assert ["error" in json.loads(line) for line in printed.out.splitlines()] == [False, True, False]
    command("generate", config["model"]["source"], "--input", file, "--config", run / "config.yaml")
    assert asked == [prompt("Shout.")] * 5


def test_a_run_on_a_run_keeps_its_tokens_its_base_and_an_adapter_that_peft_loads(trained, run, config, capsys):
    import peft

    second = config | {"model": config["model"] | {"source": str(run)}, "lora": {"rank": 2}, "run": {"steps": 1}}
    output = run.with_name("run")
    shown = []
    for each in (trained, second):
        api.preview(each)
        shown.append(capsys.readouterr().out.partition("kept")[0])
    assert shown[0] == shown[1] and "Shout." in shown[0]
    api.train(second)
    for name in ("hf", "adapter"):
        assert (output / name / "chat_template.jinja").read_text() == (run / "hf/chat_template.jinja").read_text()
    assert "\nbase_model: acme/Tiny-Base\n" in (output / "hf/README.md").read_text()
    assert peft.AutoPeftModelForCausalLM.from_pretrained(output / "adapter").config.name_or_path in map(
        str, run.glob("finished/2-*/hf")
    )

    edit_json(run / "run.json", exported={"step": 3, "formats": ["hf"]})  # as if it had gone on
    api.convert(output, output / "adapter", to="peft", overwrite=True)
    assert read_json(output / "adapter/adapter_config.json")["base_model_name_or_path"] == str(run / "checkpoints/2")


def test_a_system_prompt_that_every_conversation_has_is_for_callers_to_send(config, tmp_path, capsys):
    rows = [row | {"system": "Shout."} for row in chats(20)]
    api.train(config, {"run.steps": 1}, data=rows)
    assert "the export's callers must send" in capsys.readouterr().err
    assert served_prompt(tmp_path / "run/hf").startswith("<|im_start|>user")
    api.preview(config, data=[*rows, *chats(1)])
    assert "must send" not in capsys.readouterr().err
    for data in (rows, [{"text": "abc"}]):
        api.preview(config, {"data.system": "Hum."}, data=data)
        assert "data.system has no effect" in capsys.readouterr().err


def test_the_card_states_the_run_and_no_path(run, tmp_path_factory, tmp_path):
    from huggingface_hub import ModelCard

    card = ModelCard.load(run / "hf/README.md")
    losses = column(metrics(run), "eval_loss")
    assert card.data.base_model == "acme/Tiny-Base"
    for part in (
        "# chat, a fine-tune of Tiny-Base\n",
        "| training | 40 |",
        "| held out | 7 |",
        f"| eval_loss | {losses[0]:.4f} | {losses[2]:.4f} |",
        "| optimizer.learning_rate | 0.003 |",
        "| enable_thinking | false |",
        "gives a default system prompt",
    ):
        assert part in card.text
    assert "reasoning-parser" not in card.text
    for file in (run / "hf").iterdir():
        assert str(tmp_path_factory.getbasetemp()).encode() not in file.read_bytes(), file.name

    api.convert(run, tmp_path / "orbax", to="orbax")
    api.convert(tmp_path / "orbax", tmp_path / "again", to="hf")
    assert (tmp_path / "again/README.md").read_text() == card_before_scoring(run)
    api.convert(run / "checkpoints/1", tmp_path / "earlier", to="hf")
    assert f"| eval_loss | {losses[0]:.4f} | {losses[1]:.4f} |" in (tmp_path / "earlier/README.md").read_text()


def test_a_model_that_was_loaded_and_saved_claims_no_scores(run, tmp_path):
    api.save(api.load(run), tmp_path / "saved")
    card = (tmp_path / "saved/README.md").read_text()
    assert "base_model: acme/Tiny-Base" in card and "eval_loss" not in card


@pytest.mark.parametrize("damage", [b'{"step": 2, "eval_lo', b"\xff\x00\n", b"[1]\n", b'{"step": 2, "eval_loss": "x"}'])
def test_damaged_metrics_never_block_an_export(damage, run, command, tmp_path):
    first = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)[0]
    (run / "metrics.jsonl").write_bytes(first + damage)
    assert "metrics.jsonl is damaged" in command("convert", run, tmp_path / "hf", "--to", "hf").err
    assert (tmp_path / "hf/README.md").read_text() == card_before_scoring(run)
    for copy in run.glob("checkpoints/*/progress/metrics.jsonl"):
        copy.write_bytes(damage)
    assert "may lack scores" in command("convert", run, tmp_path / "bare", "--to", "hf").err
    assert "eval_loss" not in (tmp_path / "bare/README.md").read_text()


def test_a_checkpoint_of_the_first_release_takes_what_it_lacks_from_its_run(run, asked, tmp_path):
    shutil.rmtree(run / "checkpoints")
    write_checkpoint(run, step=2)
    (run / "checkpoints/2/model/chat_template.jinja").write_text(published("qwen3"))
    api.generate(run, ["Q"])
    api.convert(run, tmp_path / "hf", to="hf")
    assert asked == [served_prompt(tmp_path / "hf")] and asked[0].endswith("</think>\n\n")
    card = (tmp_path / "hf/README.md").read_text()
    assert "base_model: acme/Tiny-Base" in card and "| eval_loss |" in card and "| optimizer.learning_rate |" in card


def test_only_a_hub_id_is_a_base_model(inputs):
    assert base_model_of("Qwen/Qwen3-8B@0a1b") == "Qwen/Qwen3-8B"
    assert base_model_of(str(inputs / "base")) is None


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_only_a_model_that_was_trained_to_reason_gets_a_reasoning_parser(name):
    cards = [model_card("/hf", TINY, "float32", published(name), Provenance(reasoning=x)) for x in (True, False)]
    assert ["--reasoning-parser" in card for card in cards] == [True, False]


def test_names_and_prompts_stay_text_in_the_card():
    from markdown_it import MarkdownIt

    name, text = "<img src=x> [a](b) *c* _d_ `e` | my_run #", "```\n# Title\n<b>\x1b[2J"
    origin = Provenance(run=f"{name}\n", settings={"lora.also_train": name})
    _, header, body = model_card("/hf", TINY, "float32", "T", origin, {}, text).split("---\n", 2)
    page = MarkdownIt().enable("table").render(body)
    escaped = name.replace("<", "&lt;").replace(">", "&gt;")
    assert f"<h1>{escaped}</h1>" in page and f"<td>{escaped}</td>" in page
    assert page.count("<h1>") == 1 and "<b>" not in page and "\x1b" not in page
    assert yaml.safe_load(header).keys() == {"library_name", "pipeline_tag"}


def test_a_folders_name_does_not_drive_the_terminal(inputs, command, monkeypatch, tmp_path):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    printed = command("convert", inputs / "base", tmp_path / "\x1b]0;[red]", "--to", "hf").err
    assert "\\x1b]0;[red]" in printed and "\x1b]" not in printed


def test_the_sentencepiece_model_travels_through_a_run(config, tmp_path):
    pieces = sentencepiece_model((ROOT / "LICENSE").read_text().splitlines())
    write_model(tmp_path / "base", tiny(vocab_size=600))
    (tmp_path / "base/tokenizer.model").write_bytes(pieces)
    changes = {"model.source": str(tmp_path / "base"), "tokenizer.chat_template": "chatml", "run.steps": 1}
    api.train(config, changes)
    assert (tmp_path / "run/hf/tokenizer.model").read_bytes() == pieces
    assert load_tokenizer(str(tmp_path / "run/hf")).size == 602


@pytest.mark.parametrize(("targets", "saves_the_head"), [(["q_proj", "lm_head"], False), (["lm_head"], True)])
def test_a_run_starts_from_the_logits_of_pefts_lora_on_the_head(targets, saves_the_head, config, tmp_path):
    import peft

    settings = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    theirs = peft.get_peft_model(in_transformers(config["model"]["source"]), settings)
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=saves_the_head)
    api.train(config, {"lora.init": str(tmp_path / "adapter"), "optimizer.learning_rate": 1e-12, "run.steps": 1})
    np.testing.assert_allclose(logits(in_transformers(tmp_path / "run/hf")), logits(theirs), atol=1e-4, rtol=0)
