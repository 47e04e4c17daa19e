"""`podtune init`: its output loads as a configuration, and names what it left out."""

import pytest

from data.text.tokenizer import load_tokenizer
from model.errors import ModelError
from tests.model.formats.support import TINY, edit_json, write_model
from train.commands.init import starter_config
from train.config.load import load_config
from train.inputs.architecture import open_source, stated_architecture


def started(source, tmp_path):
    (tmp_path / "starter.yaml").write_text(text := starter_config(source))
    return load_config(str(tmp_path / "starter.yaml"), {}), text


@pytest.fixture
def eole(tmp_path):
    write_model(tmp_path / "eole", to="eole", tokenizer=load_tokenizer("bytes"))
    return tmp_path / "eole/config.json"


@pytest.mark.parametrize("to", ["hf", "orbax", "eole"])
def test_a_model_gives_a_configuration_that_opens_it(to, tmp_path):
    write_model(tmp_path / "my: model #1", to=to, tokenizer=load_tokenizer("bytes"))
    config, _ = started(tmp_path / "my: model #1", tmp_path)
    assert open_source(config)[1] == TINY
    assert (config.batch.length, config.data.eval) == ("auto", 0.05)


def test_an_eole_recipe_is_carried_over_or_named(eole, tmp_path):
    training = {"batch_type": "tokens", "batch_size": 96, "accum_count": [2, 8], "accum_steps": [0, 100]}
    training |= {"optim": "adamw", "learning_rate": 1e-5, "decay_method": "cosine", "warmup_steps": 7}
    training |= {"train_steps": 500, "max_grad_norm": 0, "label_smoothing": 0.1, "compute_dtype": "fp16"}
    corpora = {"a": {"path_src": "a.txt", "weight": 3}, "b": {"path_src": "b.txt"}, "valid": {"path_src": "v.txt"}}
    limits = {"filtertoolong": {"src_seq_length": 64, "tgt_seq_length": 64}}
    edit_json(eole, training=training, data=corpora, transforms=["filtertoolong", "prefix"], transforms_configs=limits)
    config, text = started(eole, tmp_path)
    assert (config.batch.length, config.batch.rows_per_device, config.batch.accumulation) == (96, 1, {0: 2, 100: 8})
    optimizer = config.optimizer
    assert (optimizer.learning_rate, optimizer.warmup_steps, optimizer.clip_norm) == (1e-5, 7, None)
    assert (config.run.steps, config.data.max_length, config.data.eval) == (500, 64, "v.txt")
    assert [(source.path, source.weight) for source in config.data.train] == [("a.txt", 3), ("b.txt", 1)]
    named = {line.split()[1] for line in text.splitlines() if line.startswith("#   ")}
    assert {"training.label_smoothing", "training.compute_dtype", "transforms"} <= named


def test_an_eole_lora_recipe_becomes_ours(eole, tmp_path):
    layers = {"lora_layers": ["linear_values", "gate_up_proj"], "lora_rank": 4, "lora_alpha": 8, "lora_dropout": 0.05}
    edit_json(eole, training=layers)
    config, text = started(eole, tmp_path)
    assert (config.lora.rank, config.lora.alpha, config.lora.dropout) == (4, 8, 0.05)
    assert list(config.lora.targets) == ["value", "gate"]
    assert "training.lora_" not in text


@pytest.mark.parametrize("training", [{"learning_rate": 1.0}, {"optim": "adam", "weight_decay": 0.1}])
def test_what_means_something_else_in_another_optimizer_is_named(training, eole, tmp_path):
    edit_json(eole, training=training, transforms=None)
    config, text = started(eole, tmp_path)
    assert (config.optimizer.learning_rate, config.optimizer.weight_decay) == ("auto", 0)
    assert f"training.{[*training][-1]} = " in text


def test_a_broken_schedule_is_named(eole):
    edit_json(eole, training={"accum_count": [2, 8]})
    with pytest.raises(ModelError, match="training: accum_count and accum_steps"):
        starter_config(str(eole))


def test_the_reference_recipe_is_the_shipped_one(shared, tmp_path):
    source = shared / "spec/llama3_8b.eole_config.json"
    config, text = started(source, tmp_path)
    shipped = load_config("llama3_8b.yaml", {"model.architecture.max_positions": 4096})
    assert stated_architecture(config) == stated_architecture(shipped)
    assert stated_architecture(config).parameters == 8_030_261_248
    assert config.batch == shipped.batch
    assert (config.data.max_length, config.data.too_long, config.model.source) == (512, "drop", None)
    assert "training.valid_batch_size = 256" in text
