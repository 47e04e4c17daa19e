"""What a run learned is in its export, and its logged loss is the export's."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch

from data.text.tokenizer import load_tokenizer
from model.lora import Adapter
from model.ops.rounding import rounded
from model.weights import Adapted
from tests.model.formats.support import assert_identical, random_arrays, read_all, tiny, write_model
from tests.model.support import reader
from tests.train import oracles
from tests.train.bare import grouped, make_learner, make_step, pack
from tests.train.support import column, podtune, write_config, write_lines
from tests.train.test_parity import gsm8k, smol_folder
from train import api
from train.errors import ConfigError

WIDE = tiny(hidden_size=64, heads=8, kv_heads=4, mlp_size=128, vocab_size=1000, qkv_bias=True)
ARRAYS = random_arrays(WIDE.weights)
ROWS = pack([[(np.random.default_rng(row).integers(1000, size=32), 20)] for row in range(4)], 32)
BFLOAT16 = {"model.compute_dtype": "bfloat16", "export.dtype": "bfloat16"}


@pytest.mark.ci
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"mesh": (2, 2, 2)},
        {"mesh": (1, 2, 2), "offload": "optimizer"},
        {
            "mesh": (1, 2, 1),
            "adapter": Adapter(1, 1, (), also_train=("head",), token_ids=(5, *map(int, ROWS.tokens[0, :4]))),
        },
    ],
    ids=["one device", "mesh", "offloaded", "tables under an adapter"],
)
def test_every_layout_computes_with_the_weights_that_an_export_holds(layout):
    def exported(name, values):
        seeded = rounded(values, ml_dtypes.bfloat16, 5, name, ()) if WIDE.weights[name].is_matrix else values
        if "adapter" not in layout or name == "head" or not WIDE.weights[name].is_matrix:
            return np.float32(seeded)
        nearest, rows = values.astype(ml_dtypes.bfloat16), list(layout["adapter"].token_ids) * (name == "embedding")
        nearest[rows] = seeded[rows]
        return np.float32(nearest)

    def first_update(arrays, dither_seed):
        step = make_step(WIDE, 32, dtype="bfloat16", attention="reference", dither_seed=dither_seed, **layout)
        read = Adapted(reader(arrays), WIDE, layout["adapter"], 0).read if "adapter" in layout else reader(arrays)
        learner = make_learner(step, read)
        return learner.update(grouped(step, ROWS), np.float32(1e-3)), learner

    found, learner = first_update(ARRAYS, 5)
    assert found == first_update({name: exported(name, values) for name, values in ARRAYS.items()}, None)[0]
    for name in learner.masters if learner.train_step.offloaded else ():
        expected = exported(name, np.asarray(learner.masters[name].weight))
        np.testing.assert_array_equal(np.float32(learner.weights[name]), expected)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounding") / "base"
    write_model(folder, dtype="bfloat16", tokenizer=load_tokenizer("bytes"))
    return folder


@pytest.fixture
def slow_learner(config, base, inputs):
    """Each update is far below bfloat16's steps, which are about 1e-3 here."""
    changes = BFLOAT16 | {"model.source": base, "data.eval": inputs / "eval.jsonl", "run.steps": 4, "seed": 3}
    changes |= {"optimizer.learning_rate": 1e-4, "model.freeze": "norms,0"}
    return lambda function=api.train, **more: function(config, changes | more)


def test_the_export_and_every_reader_of_a_run_have_its_logged_loss(slow_learner, base, tmp_path):
    before, *_, after = column(slow_learner(), "eval_loss")
    run, start = tmp_path / "run", read_all(base)
    assert before - after > 0.02
    api.convert(run, tmp_path / "orbax", to="orbax", dtype="float32")
    api.convert(tmp_path / "orbax", tmp_path / "again", to="hf", dtype="bfloat16")
    exported = read_all(run / "hf")
    assert_identical(read_all(tmp_path / "again"), exported)
    for source in (run, run / "hf"):
        assert slow_learner(api.evaluate, **{"model.source": source})["eval_loss"] == pytest.approx(after, abs=1e-6)
    np.testing.assert_array_equal(api.load(run, "bfloat16").layers.mlp.up.weight[...], exported["up"])
    np.testing.assert_array_equal(exported["up"][0], start["up"][0])
    assert (exported["up"][1] != start["up"][1]).mean() > 0.1


def test_nearest_rounding_is_torchs_and_a_resume_keeps_it(slow_learner, tmp_path):
    slow_learner(**{"model.rounding": "nearest"})
    with pytest.raises(ConfigError, match=r"model\.rounding is 'dithered', but was 'nearest'"):
        slow_learner(**{"model.rounding": "dithered", "run.steps": 5})
    slow_learner(**{"run.steps": 5})
    assert "rounding" not in json.loads((tmp_path / "run/run.json").read_text())["resolved"]["model"]  # as in version 1
    expected = torch.from_numpy(read_all(tmp_path / "run")["up"]).bfloat16().float()
    np.testing.assert_array_equal(np.float32(read_all(tmp_path / "run/hf")["up"]), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_merge_keeps_an_adapter_that_is_far_below_one_step(dtype, config, base, tmp_path):
    changes = {
        "model.source": base,
        "lora": {"targets": ["up"]},
        "run.epochs": 1,
        "optimizer.learning_rate": 2e-5,
        "export.dtype": dtype,
    }
    api.train(config, changes)
    start, exact, exported = (read_all(source) for source in (base, tmp_path / "run", tmp_path / "run/hf"))
    learned, kept = (np.float64(each["up"]) - np.float64(start["up"]) for each in (exact, exported))
    assert np.abs(learned).mean() < 5e-5
    assert (kept * learned).sum() / (learned**2).sum() == pytest.approx(1, abs=0.2)
    np.testing.assert_array_equal(exported["down"], start["down"].astype(exported["down"].dtype))


@pytest.mark.slow
@pytest.mark.parametrize("rate", [2e-5, 1e-6])
@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_smollm2_in_bfloat16_exports_the_gain_that_it_has_in_float32(lora, rate, shared, tmp_path):
    conversations, source = gsm8k(shared), smol_folder()
    held_out = list(oracles.chat_examples(source, conversations[-12:]))
    config = {
        "data": {"train": write_lines(tmp_path / "data.jsonl", ({"messages": each} for each in conversations[:40]))},
        "batch": {"length": 512, "global_rows": 1},
        "optimizer": {"learning_rate": rate, "schedule": "constant", "warmup_steps": 0},
        "run": {"steps": 8},
        "lora": lora,
    }
    before, gains = oracles.mean_loss(oracles.load(source), held_out), {}
    for dtype in ("float32", "bfloat16"):
        settings = [f"output={tmp_path / dtype}", f"model.compute_dtype={dtype}", f"export.dtype={dtype}"]
        podtune("--config", write_config(tmp_path / "config.yaml", config), f"model.source={source}", *settings)
        gains[dtype] = before - oracles.mean_loss(oracles.load(tmp_path / dtype / "hf"), held_out)
    print(f"gains {gains}, kept {gains['bfloat16'] / gains['float32']:.1%}")
    assert gains["bfloat16"] >= 0.95 * gains["float32"] > 0
