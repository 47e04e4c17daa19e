import math

import pytest

from data.text.tokenizer import load_tokenizer
from tests.model.formats.support import edit_tensors, tiny, write_model
from tests.train import oracles
from tests.train.support import column, pairs, results
from train import api
from train.errors import ConfigError, Interrupted

DPO = {"objective": "dpo", "data.max_length": 48}
DATA = {"data": list(pairs(24)), "eval_data": list(pairs(5, seed=1))}


@pytest.mark.ci
def test_the_reference_stays_the_starting_model(config, tmp_path, stop_at, capsys):
    changes = DPO | {"run.steps": 8, "optimizer.schedule": "constant"}
    whole = api.train(config, changes | {"output": tmp_path / "whole"}, **DATA)
    assert (whole[0]["eval_loss"], whole[1]["loss"], whole[1]["reward_margin"]) == pytest.approx(
        [math.log(2), math.log(2), 0], abs=1e-6
    )
    assert whole[-1]["eval_loss"] < 0.6

    stop_at(1)
    with pytest.raises(Interrupted):
        api.train(config, changes | {"run.steps": 3}, **DATA)
    capsys.readouterr()
    api.train(config, changes | {"run.steps": 3}, **DATA)
    assert "Scoring" not in capsys.readouterr().err
    lines = api.train(config, changes, **DATA)  # a longer run needs the reference for more pairs
    assert "Scoring" in capsys.readouterr().err
    assert column(lines, "loss") == column(whole, "loss")
    assert results(tmp_path / "run")[-1] == results(tmp_path / "whole")[-1]

    after = api.evaluate(config, DPO | {"model.source": tmp_path / "run"}, eval_data=DATA["eval_data"])
    assert after["eval_loss"] == pytest.approx(whole[-1]["eval_loss"], abs=1e-5)


def test_more_pairs_are_not_scored_by_a_base_that_has_changed(config, tmp_path):
    changes, tokenizer = DPO | {"model.source": tmp_path / "base"}, load_tokenizer("bytes")
    arrays = write_model(tmp_path / "base", tokenizer=tokenizer)
    api.train(config, changes | {"run.steps": 1}, **DATA)
    edit_tensors(tmp_path / "base", {"lm_head.weight": arrays["head"] + 1})
    with pytest.raises(ConfigError, match="not those that it started with"):
        api.train(config, changes | {"run.steps": 3}, **DATA)


def test_an_adapter_to_continue_belongs_to_the_reference(config, tmp_path):
    api.train(config, {"output": tmp_path / "sft", "lora": {"rank": 4, "dropout": 0.2}})
    lines = api.train(config, DPO | {"lora": {"init": str(tmp_path / "sft/adapter")}}, data=DATA["data"])
    assert (lines[0]["loss"], lines[0]["reward_margin"]) == pytest.approx([math.log(2), 0], abs=1e-6)
    assert lines[-1]["reward_margin"] > 0.01


def test_another_model_as_the_reference(config, inputs, tmp_path):
    write_model(tmp_path / "other", tiny(layers=1), seed=3, tokenizer=load_tokenizer("bytes"))
    lines = api.train(config, DPO | {"dpo.reference": tmp_path / "other", "dpo.beta": 0.3}, **DATA)

    def log_probs(source, side):
        examples = oracles.chat_examples(source, [pair["prompt"] + pair[side] for pair in DATA["eval_data"]])
        return [-oracles.summed_loss(oracles.load(source), *example).item() for example in examples]

    sums = [
        log_probs(source, side) for source in (inputs / "base", tmp_path / "other") for side in ("chosen", "rejected")
    ]
    margins = [0.3 * (a - b - c + d) for a, b, c, d in zip(*sums, strict=True)]
    assert lines[0]["eval_reward_margin"] == pytest.approx(sum(margins) / 5, abs=1e-4)
    assert lines[0]["eval_reward_accuracy"] == sum(margin > 0 for margin in margins) / 5


@pytest.mark.slow
def test_public_preference_data_trains_as_it_is(config, shared, capsys):
    changes = {"objective": "dpo", "data.train": shared / "data/dpo_en_demo.json", "batch.length": 16384}
    lines = api.train(config, changes | {"run.steps": 1, "batch.global_rows": 1, "parallel.attention": "auto"})
    assert "kept 300 of 300" in capsys.readouterr().err
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=2e-4)  # float32 sums of thousands of tokens
