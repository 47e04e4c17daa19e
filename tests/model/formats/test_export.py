"""What travels with the weights: types, the tokenizer, its template, stop ids and the card."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from data.text.tokenizer import load_tokenizer
from model.formats.fingerprint import fingerprint
from model.formats.hf.card import model_card
from model.formats.source import open_model
from model.formats.stored import DTYPES
from tests.data.support import installed_file, published
from tests.model.formats.support import (
    TINY,
    assert_identical,
    edit_json,
    edit_tensors,
    in_transformers,
    logits,
    read_all,
    read_json,
    stored_tensors,
    tiny,
    write_checkpoint,
    write_large_vocabulary,
    write_model,
)
from train.convert import convert

CHAT = [{"role": "user", "content": "Zürich in 2024?\n\nx  y"}, {"role": "assistant", "content": "Rain."}]
SAMPLE = Path(__file__).with_name("version_1")


def test_master_weights_export_in_the_runs_dtype_without_padding(tmp_path):
    arrays = write_checkpoint(tmp_path / "run", export_dtype="bfloat16")
    convert(str(tmp_path / "run"), str(tmp_path / "hf"), to="hf", max_positions=4096)
    config = read_json(tmp_path / "hf/config.json")
    assert config["torch_dtype"] == config["dtype"] == "bfloat16"
    assert config["max_position_embeddings"] == 4096
    # The rows that the source had beyond its tokenizer stay.
    rows = len(stored_tensors(tmp_path / "hf")["lm_head.weight"])
    assert load_tokenizer(str(tmp_path / "hf")).size < rows == config["vocab_size"] == TINY.vocab_size
    assert_identical(read_all(tmp_path / "hf"), {k: v.astype(DTYPES["bfloat16"]) for k, v in arrays.items()})

    convert(str(tmp_path / "run"), str(tmp_path / "exact"), to="hf", dtype="float32")
    assert_identical(read_all(tmp_path / "exact"), arrays)


def test_a_sharded_checkpoint_converts_without_its_optimizer_state(tmp_path):
    import jax
    from etils import epath

    from model.formats import orbax
    from model.sharding import MeshShape, make_mesh
    from model.weights import load_weight
    from train.checkpoints.checkpoint import Checkpoints, Progress
    from train.hosts.cluster import Cluster
    from train.shapes import ParamState

    arrays = write_model(tmp_path / "start")
    mesh = make_mesh(MeshShape(data=2, fsdp=2, tensor=2), jax.local_devices())
    trained = {
        name: ParamState(
            x := load_weight(lambda name, index: arrays[name][index], name, spec, mesh, np.float32), {"mu": x}
        )
        for name, spec in TINY.weights.items()
    }
    orbax.describe(epath.Path(tmp_path / "files"), TINY, {}, "float32")
    checkpoints = Checkpoints(epath.Path(tmp_path / "run"), 1, Cluster())
    checkpoints.save(trained, Progress(step=1), tmp_path / "files")
    checkpoints.wait()
    checkpoints.close()
    shutil.rmtree(tmp_path / "run/checkpoints/1/optimizer")
    convert(str(tmp_path / "run"), str(tmp_path / "hf"), to="hf")
    assert_identical(read_all(tmp_path / "hf"), arrays)


@pytest.mark.parametrize("route", [("hf",), ("orbax", "eole", "hf")])
def test_the_tokenizer_a_custom_template_and_generation_settings_travel(route, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (tmp_path / "mine.jinja").write_text(template)
    ours = load_tokenizer("bytes", chat_template=str(tmp_path / "mine.jinja"))
    write_model(source := tmp_path / "start", tokenizer=ours)
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "max_length": 100, "repetition_penalty": 1.1}
    edit_json(source / "generation_config.json", **sampling)
    for to in route:
        convert(str(source), str(source := tmp_path / to), to=to)

    assert (source / "chat_template.jinja").read_text() == template
    config = read_json(source / "tokenizer_config.json")
    assert (config["chat_template"], config["tokenizer_class"]) == (template, "PreTrainedTokenizerFast")
    found = AutoTokenizer.from_pretrained(source).apply_chat_template(CHAT)["input_ids"]
    assert found == ours.encode(ours.template(has_tools=False).render(CHAT, []))
    settings = GenerationConfig.from_pretrained(source)
    assert {key: getattr(settings, key) for key in sampling} == sampling
    assert settings.eos_token_id == read_json(source / "config.json")["eos_token_id"] == [256, found[-1]]


@pytest.mark.ci
def test_metas_rank_file_becomes_a_tokenizer_that_stops_at_the_end_of_a_turn(tmp_path):
    from transformers import AutoTokenizer

    write_model(tmp_path / "start", tiny(vocab_size=128256))
    shutil.copy(installed_file("llama_models", "llama3/tokenizer.model"), tmp_path / "start")
    (tmp_path / "start/chat_template.jinja").write_text(published("llama3"))
    for name in ("config.json", "generation_config.json"):
        edit_json(tmp_path / "start" / name, eos_token_id=128001)
    convert(str(tmp_path / "start"), str(tmp_path / "eole"), to="eole")
    assert read_json(tmp_path / "eole/config.json")["inference"]["optional_eos"] == ["<|eot_id|>"]
    convert(str(tmp_path / "eole"), str(tmp_path / "hf"), to="hf")
    assert read_json(tmp_path / "hf/generation_config.json")["eos_token_id"] == [128001, 128009]
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode("a\n\nb") == [128000, 64, 271, 65]


def test_a_tied_model_may_store_only_its_head(tmp_path):
    arrays = write_model(tmp_path / "start", tiny(tied_head=True))
    edit_tensors(tmp_path / "start", {"model.embed_tokens.weight": None, "lm_head.weight": arrays["embedding"]})
    (tmp_path / "start/model.safetensors.index.json").unlink()
    next(tmp_path.glob("start/*.safetensors")).rename(tmp_path / "start/model.safetensors")
    convert(str(tmp_path / "start"), str(tmp_path / "hf"), to="hf")
    assert np.array_equal(logits(in_transformers(tmp_path / "hf")), logits(in_transformers(tmp_path / "start")))


def test_eole_gets_a_pad_token_that_text_never_has(tmp_path):
    tokenizer = load_tokenizer("bytes")
    write_model(tmp_path / "eole", to="eole", tokenizer=tokenizer)
    vocabulary = read_json(tmp_path / "eole/vocab.json")
    assert [vocabulary["src"].index(vocabulary["specials"]["pad_token"])] == tokenizer.encode("\0")
    assert len(set(vocabulary["src"])) == TINY.vocab_size
    assert load_tokenizer(str(tmp_path / "eole")).pad_id == tokenizer.pad_id


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("built-in chatml", "hermes", None),
        ("built-in llama3", "hermes", None),
        ("smollm2", None, None),
        ("llama3", None, None),
        ("llama3_1", "llama3_json", None),
        ("llama3_2", "llama3_json", None),
        ("mistral_medium_3_5", "mistral", None),
        ("qwen2_5", "hermes", None),
        ("qwen3", "hermes", "qwen3"),
        ("qwen3_instruct_2507", "hermes", None),
        ("qwen3_thinking_2507", "hermes", "deepseek_r1"),
        ("qwen3_coder", "qwen3_xml", None),
        ("deepseek_r1_distill", None, "deepseek_r1"),
        ("qwen3_5_think", "qwen3_xml", "qwen3"),
        ("gemma3", None, None),
        ("gptoss", "openai", None),
        ("gemma4", "gemma4", "gemma4"),
        ("glm4_7", "glm47", "qwen3"),
        ("olmo3_instruct", "olmo3", None),
        ("phi4_mini", "phi4_mini_json", None),
    ],
)
def test_the_card_serves_with_the_parsers_of_the_template(template, tools, reasoning):
    builtin = template.removeprefix("built-in ")
    text = published(template) if builtin == template else load_tokenizer("bytes", chat_template=builtin).chat_template
    (line,) = [line for line in model_card("/my runs/hf", TINY, "bfloat16", text).splitlines() if "vllm serve" in line]
    expected = ["vllm", "serve", "."]
    expected += ["--enable-auto-tool-choice", "--tool-call-parser", tools] if tools else []
    expected += ["--reasoning-parser", reasoning] if reasoning else []
    assert shlex.split(line) == expected


def test_transformers_does_not_advise_mistrals_regex(tmp_path, caplog, monkeypatch):
    from transformers import AutoTokenizer

    write_large_vocabulary(tmp_path)
    assert open_model(str(tmp_path / "large")).family == "mistral"
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    AutoTokenizer.from_pretrained(tmp_path / "large")
    assert "fix_mistral_regex" not in caplog.text
    edit_json(tmp_path / "large/config.json", transformers_version=None)
    AutoTokenizer.from_pretrained(tmp_path / "large")
    assert "fix_mistral_regex" in caplog.text


def test_folders_of_format_version_1_stay_readable(monkeypatch):
    """The samples are never written again. Each of their arrays counts up from 0, in steps of 1 / 64."""

    def counting(shape):
        return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 64 / 64

    monkeypatch.chdir(SAMPLE)  # the adapter's base is ./full
    full, merged = read_all("full"), read_all("lora")
    assert_identical(full, {name: counting(values.shape).astype(DTYPES["bfloat16"]) for name, values in full.items()})
    assert open_model("full").generation == {"eos_token_id": [3]}
    stored = read_json(SAMPLE / "lora/model/model.json")["base_fingerprint"]
    assert fingerprint(open_model("full"), like=stored) == stored
    assert np.array_equal(merged["up"], full["up"] + 2 * counting((1, 4, 1)) @ counting((1, 1, 2)))
    assert np.array_equal(merged["embedding"], [*full["embedding"], *counting((1, 2))])


def test_the_command_shows_progress_on_a_terminal_and_never_imports_jax(tmp_path, request):
    write_model(tmp_path / "start")
    script = "import sys; from train.cli import run_command; print(run_command(sys.argv[1:]), 'jax' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script, "convert", tmp_path / "start", tmp_path / "out", "--to", "orbax"],
        cwd=request.config.rootpath,
        env=os.environ | {"TTY_COMPATIBLE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "0 False\n"
    assert "Writing out" in result.stderr
