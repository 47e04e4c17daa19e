"""What a run exports of each family, as transformers and PEFT read it."""

import datetime
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from model.formats.peft import plain_module
from model.formats.source import open_model
from tests.model.families.support import IDS, in_ci, in_transformers, save, slow
from tests.model.formats.support import assert_identical, edit_tensors, logits, read_all, stored_tensors
from tests.train import oracles
from tests.train.support import assert_close_runs, chats, column, pairs, write_lines
from train import api
from train.config.load import load_config
from train.errors import ConfigError, Interrupted
from train.inputs.architecture import open_source
from train.inputs.prepare import prepare_inputs
from train.inputs.trained_parts import warn_of_skipped_experts, workload_for
from train.objectives import Loss

CHATS = list(chats(3))
IMAGE = "<image_soft_token>"


@pytest.fixture
def run(config, tmp_path):
    """Three updates of the model in base/."""

    def run(changes=(), output="run", **more):
        changes = {"model.source": tmp_path / "base", "output": tmp_path / output, "run.steps": 3, **dict(changes)}
        return api.train(config, changes, **{"eval_data": CHATS} | more)

    return run


def loss_of(model, folder):
    return oracles.mean_loss(model, list(oracles.chat_examples(folder, [chat["messages"] for chat in CHATS])))


def outside_the_decoder(folder):
    return {
        name: x for name, x in stored_tensors(folder).items() if "language_model" not in name and "lm_head" not in name
    }


@pytest.mark.parametrize(
    "family", [*in_ci("qwen3.5 with vision", "phi4 mini"), *slow("gemma3 with vision", "gemma4 with vision")]
)
def test_a_full_fine_tune(family, run, tmp_path):
    base = save(family, tmp_path / "base")
    before, *_, after = column(run({"model.freeze": ["0"]}), "eval_loss")
    assert before == pytest.approx(loss_of(base, tmp_path / "base"), abs=1e-5) and after < before - 0.01
    assert after == pytest.approx(loss_of(in_transformers(tmp_path / "run/hf"), tmp_path / "run/hf"), abs=1e-5)
    old, new = stored_tensors(tmp_path / "base"), stored_tensors(tmp_path / "run/hf")
    is_kept = {name: np.array_equal(old[name], new[name]) for name in old}
    towers = outside_the_decoder(tmp_path / "base") if "vision" in family else {}
    assert is_kept == {name: name in towers or ".layers.0." in name or "layer_scalar" in name for name in new}


@pytest.mark.parametrize(
    ("family", "lora"),
    in_ci(("glm4", {}), ("mixtral", {"targets": ["experts"]}))
    + slow(
        ("qwen3.5 with vision", {"layers": "1-4", "dropout": 0.1}),
        ("gemma4 with vision", {}),
        ("mistral3", {"targets": ["q_proj", "down"], "also_train": ["A"]}),
        ("phi3", {}),
        ("granite4", {"targets": ["input_linear"], "layers": "1"}),
        ("gpt-oss", {}),
        ("qwen3 moe", {"layers": "1-2"}),
        ("qwen3.5 moe with vision", {"targets": ["expert_down", "up"], "alpha": 4}),  # at 32, this rate overshoots
        ("gemma4 moe", {"targets": ["experts", "down"]}),
        ("glm4 moe", {}),
    ),
)
def test_peft_gives_our_loss_from_the_adapter_and_we_continue_its_copy(family, lora, run, tmp_path):
    save(family, tmp_path / "base")
    before, *_, after = column(run({"lora": {"rank": 2} | lora, "optimizer.learning_rate": 2e-2}), "eval_loss")
    assert after < before - 0.01
    adapted = peft.PeftModel.from_pretrained(in_transformers(tmp_path / "base"), tmp_path / "run/adapter")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
    assert after == pytest.approx(loss_of(adapted, tmp_path / "base"), abs=1e-5)
    np.testing.assert_allclose(logits(adapted, IDS), logits(in_transformers(tmp_path / "run/hf"), IDS), atol=1e-4)
    adapted.save_pretrained(tmp_path / "theirs")
    assert run({"lora.init": str(tmp_path / "theirs")}, "more")[0]["eval_loss"] == pytest.approx(after, abs=1e-5)


@pytest.mark.parametrize("decoder", ["model.language_model", "model.text_model", "language_model.model", "model"])
def test_every_ending_to_which_peft_may_shorten_a_target_still_names_it(decoder):
    parts = f"{decoder}.layers.0.mlp.up_proj".split(".")
    for start in range(len(parts)):
        assert ".model.layers.0.mlp.up_proj".endswith("." + plain_module(".".join(parts[start:])))


@pytest.mark.slow
def test_qlora_and_dpo_on_a_delta_net(run, tmp_path):
    save("qwen3.5", tmp_path / "base")
    after = run({"lora": {"rank": 2, "quantize": "nf4"}})[-1]["eval_loss"]
    assert after == pytest.approx(loss_of(in_transformers(tmp_path / "run/hf"), tmp_path / "run/hf"), abs=1e-5)
    lines = run({"objective": "dpo", "batch.length": 192}, "dpo", data=list(pairs(8)), eval_data=list(pairs(8, seed=1)))
    assert column(lines, "eval_loss")[0] == pytest.approx(np.log(2), abs=1e-5) and lines[-1]["eval_loss"] < 0.6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3.5", {"lora": {"rank": 2, "dropout": 0.1}}),
        # At the usual rate, this model turns the rounding of two attention kernels on one device into 1e-5.
        ("gemma4 small", {"optimizer.learning_rate": 5e-4}),
    ],
)
def test_no_layout_changes_the_updates(family, changes, run, tmp_path, request):
    save(family, tmp_path / "base")
    changes = changes | {"optimizer.eps": 1e-4}  # or Adam would turn a gradient that is only rounding into a whole step
    run(changes)
    request.getfixturevalue("eight_devices")
    layout = {"parallel.mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "parallel.remat": "full"}
    run(changes | layout | {"parallel.attention": "blockwise"}, "sharded")
    assert_close_runs(tmp_path / "sharded", tmp_path / "run")


@pytest.mark.ci
def test_a_bfloat16_run_resumes_and_exports_the_weights_that_it_computed_with(run, tmp_path, stop_at):
    save("qwen3.5 with vision", tmp_path / "base", torch.bfloat16)
    changes = {"model.compute_dtype": "bfloat16", "export.dtype": "bfloat16"}
    stop_at(2)
    with pytest.raises(Interrupted):
        run(changes)
    after = run(changes)[-1]["eval_loss"]
    assert after == pytest.approx(loss_of(in_transformers(tmp_path / "run/hf"), tmp_path / "run/hf"), rel=5e-3)
    assert read_all(tmp_path / "run/hf")["delta_log_rate"].dtype == np.float32

    # A checkpoint names the model that holds the vision tower, and notices a change to it.
    name, values = min(outside_the_decoder(tmp_path / "base").items())
    edit_tensors(tmp_path / "base", {name: values + values})
    with pytest.raises(api.ModelError, match=r"vision tower.*changed or damaged"):
        api.convert(tmp_path / "run", tmp_path / "again", to="hf")
    edit_tensors(tmp_path / "base", {name: values})
    api.convert(tmp_path / "run", tmp_path / "whole", to="orbax")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(api.ModelError, match=r"(?s)vision tower.*set `base`"):
        api.convert(tmp_path / "run", tmp_path / "again", to="hf")
    api.convert(tmp_path / "whole", tmp_path / "again", to="hf")
    assert name in stored_tensors(tmp_path / "again")
    assert_identical(outside_the_decoder(tmp_path / "again"), outside_the_decoder(tmp_path / "run/hf"))


def test_the_image_token_that_gemma_3s_text_models_lack_adds_no_row(config, tmp_path):
    save("gemma3", base := tmp_path / "base")
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(base), open_model(str(base)).architecture.vocab_size
    tokenizer.add_tokens([*(f"<unused{n}>" for n in range(len(tokenizer), rows)), IMAGE], special_tokens=True)
    tokenizer.save_pretrained(base)
    assert tokenizer.convert_tokens_to_ids(IMAGE) == rows
    api.convert(base, tmp_path / "copy", to="hf")
    for ids, expected in [([5, 6], rows), ([5, rows], rows + 1)]:
        held_out = write_lines(tmp_path / f"{expected}.jsonl", [{"input_ids": ids}])
        loaded = load_config(config, {"model.source": base, "data.eval": held_out})
        inputs = prepare_inputs(loaded, *open_source(loaded), datetime.date.today(), publish=False)
        assert inputs.architecture.vocab_size == expected


def test_freezing_the_embedding_freezes_the_per_layer_one(config, tmp_path):
    save("gemma4 small", base := tmp_path / "base")
    loaded, architecture = load_config(config, {"model.freeze": "embedding"}), open_model(str(base)).architecture
    assert workload_for(loaded, architecture, None, "float32", Loss()).frozen_weights == {
        "embedding",
        "layer_embedding",
    }


@pytest.mark.parametrize("more", [[], ["experts"]])
def test_a_dense_models_targets_are_warned_of_in_a_mixture(more, config, tmp_path, caplog):
    save("glm4 moe", tmp_path / "base")
    loaded = load_config(config, {"lora.targets": ["gate_proj", "up_proj", "down_proj", *more]})
    warn_of_skipped_experts(loaded, open_model(str(tmp_path / "base")).architecture)
    assert ("not the routed experts" in caplog.text) == (not more)


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("phi3", {"targets": ["query"]}, "only some of query, key, value.*qkv_proj"),
        ("phi3", {"targets": ["q_proj"]}, "lacks. It has qkv_proj, o_proj, gate_up_proj, down_proj"),
        ("mixtral", {"targets": ["down_proj"]}, "lacks. It has q_proj, k_proj, v_proj, o_proj, experts"),
        ("mixtral", {"dropout": 0.1}, "cannot be applied to experts"),
        ("qwen3.5", {"targets": ["query"], "layers": "0"}, "No layer in lora.layers"),
    ],
)
def test_targets_that_the_model_lacks(family, lora, message, run, tmp_path):
    save(family, tmp_path / "base")
    with pytest.raises(ConfigError, match=message):
        run({"lora": lora})
