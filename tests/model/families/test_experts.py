"""Training a mixture of experts: against PyTorch, and under each layout."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from model.config import MoEConfig
from model.formats.source import open_model
from model.pretrained import load_decoder
from model.specs import WeightSpec
from tests.model.families.support import in_ci, in_transformers, save, slow
from tests.model.families.test_computation import assert_same_logits_and_gradients
from tests.model.formats.support import edit_json, read_all, stored_tensors
from tests.model.support import distance, mesh_of
from tests.train import oracles
from tests.train.support import Hosts, assert_close_runs, chats, column, metrics, pairs
from train import api
from train.config.schema import OptimizerConfig
from train.errors import ConfigError, Interrupted
from train.optimizer import optimizer_for
from train.run.health import ExpertLoad

CHATS = list(chats(5))
BALANCED = {"moe.balance": 0.1, "run.steps": 3, "batch.global_rows": 9}
# Otherwise Adam would turn a gradient that is only rounding into a whole step.
BALANCED["optimizer.eps"] = 1e-4


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save("mixtral", folder := tmp_path_factory.mktemp("mixtral"))
    return folder


@pytest.fixture
def run(config, base, tmp_path):
    def run(changes=(), output="run", **more):
        return api.train(
            config, {"model.source": base, "output": tmp_path / output, **BALANCED, **dict(changes)}, **more
        )

    return run


@pytest.fixture(scope="module")
def alone(settings, base, tmp_path_factory):
    api.train(settings, BALANCED | {"model.source": base, "output": (output := tmp_path_factory.mktemp("one") / "run")})
    return output


@pytest.mark.ci
@pytest.mark.parametrize("mesh", [(1, 1, 1, 1), (1, 1, 1, 4)])
def test_two_experts_get_every_token_and_the_others_none(mesh, tmp_path):
    theirs = save("gpt-oss", tmp_path / "model")
    for layer in theirs.model.layers:
        layer.mlp.router.bias.data[[2, 3]] += 20
    theirs.save_pretrained(tmp_path / "model")
    ours = load_decoder(open_model(str(tmp_path / "model")), "float32", mesh_of(*mesh))
    assert_same_logits_and_gradients(ours, theirs, tmp_path / "gradients")
    gradients = read_all(tmp_path / "gradients")["expert_down"].reshape(3, 8, -1)
    assert (gradients.any(-1) == np.isin(range(8), [2, 3])).all()


@pytest.mark.parametrize(
    "family",
    [
        "mixtral",
        *slow("gpt-oss", "qwen3 moe", "qwen3.5 moe", "gemma4 moe", "glm4 moe"),
    ],
)
def test_five_updates_match_a_pytorch_loop(family, config, tmp_path):
    theirs, weight = save(family, tmp_path / "base"), 0.1 * (family == "mixtral")
    records, balances = list(chats(10)), []
    changes = {"model.source": tmp_path / "base", "batch": {"length": 96, "global_rows": 2, "packing": False}}
    changes |= {"optimizer": oracles.OPTIMIZER | {"learning_rate": 1e-3}, "data.shuffle": False, "moe.balance": weight}
    ours = api.train(config, changes | {"run.epochs": 1}, data=records)
    examples = list(oracles.chat_examples(tmp_path / "base", [each["messages"] for each in records]))

    def penalty(ids, start, end):
        each_layers = theirs(ids[None], output_router_logits=True).router_logits
        balance = torch.stack([load_balancing_loss_func((logits,), 8, 2) for logits in each_layers]).mean()
        balances.append((balance.item(), end - start))
        return weight * balance * (end - start)

    updates = [examples[start : start + 2] for start in range(0, 10, 2)]
    oracles.assert_same_curve(ours, oracles.adamw_loop(theirs, updates, 1e-3, *[penalty] * bool(weight)))
    oracles.assert_same_change(tmp_path / "run/hf", theirs, tmp_path / "base", tmp_path / "theirs")
    if weight:
        values, counts = np.reshape(balances, (5, 2, 2)).transpose(2, 0, 1)
        np.testing.assert_allclose(column(ours, "balance_loss"), np.average(values, 1, counts), rtol=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        {"parallel.mesh": {"fsdp": 2, "expert": 2, "tensor": 2}, "parallel.micro_rows": 2, "parallel.remat": "full"},
        *in_ci(
            {"parallel.mesh": {"expert": 8}, "parallel.remat": "none"},
            {"parallel.mesh": {"fsdp": 8}, "parallel.offload": "all"},
            {"parallel.mesh": {"data": 4, "tensor": 2}, "parallel.attention": "flash"},
        ),
    ],
)
def test_no_layout_changes_the_updates(layout, alone, run, tmp_path, eight_devices):
    run(layout)
    assert_close_runs(tmp_path / "run", alone)


@pytest.mark.ci
def test_a_run_resumes_on_another_expert_mesh_without_its_source(alone, run, base, tmp_path, stop_at, eight_devices):
    copy = {"model.source": shutil.copytree(base, tmp_path / "base")}
    stop_at(1)
    with pytest.raises(Interrupted):
        run(copy | {"parallel.mesh": {"expert": 8}, "parallel.remat": "none"})
    (tmp_path / "base/model.safetensors").unlink()
    run(copy | {"parallel.mesh": {"data": 2, "expert": 4}})
    assert_close_runs(tmp_path / "run", alone)
    assert stored_tensors(tmp_path / "run/hf").keys() == stored_tensors(base).keys()


@pytest.mark.ci
def test_two_processes_that_share_the_experts(alone, settings, base, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    changes = BALANCED | {"model.source": base, "output": "run", "parallel.mesh.expert": 2}
    Hosts(2, tmp_path, "--config", "config.yaml", *(f"{key}={value}" for key, value in changes.items())).finish()
    assert_close_runs(tmp_path / "run", alone)


def test_the_load_counts_tokens_and_never_padding(alone):
    for line in metrics(alone):
        assert len(line["expert_load"]) == 2 and 1 <= line["expert_load_max"] == max(line["expert_load"]) <= 4
        # The busiest expert's tokens are a whole number only if the choices add up to two for each real token.
        busiest = np.array(line["expert_load"]) * 2 * line["tokens"] / 8
        np.testing.assert_allclose(busiest, busiest.round(), atol=0.11)
    assert "busiest expert, at the end" in (alone / "report.html").read_text()


def test_a_collapse_is_warned_of_once(caplog):
    load, even = ExpertLoad(MoEConfig(8, 2, 16, dense_layers=(0,))), np.array([[0] * 8, [5] * 8, [5] * 8])
    assert load.note(1, even) == {"expert_load": [0, 1, 1], "expert_load_max": 1, "idle_experts": 0}
    assert not caplog.records
    even[2] = [19, 0, 0, 20, 0, 1, 0, 0]
    assert (
        load.note(2, even)
        == load.note(3, even)
        == {"expert_load": [0, 1, 4], "expert_load_max": 4, "idle_experts": 0.3125}
    )
    assert ["update 2: in layer 2," in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.ci
def test_qlora_with_dpo_in_any_layout(run, tmp_path, request):
    preferences = list(pairs(9))
    changes = {"objective": "dpo", "batch.length": 192, "lora": {"rank": 2, "quantize": "nf4"}, "run.steps": 2}
    lines = run(changes, data=preferences)
    assert lines[0]["loss"] == pytest.approx(np.log(2), abs=1e-5) and lines[1]["loss"] < 0.69
    assert 2 <= lines[0]["balance_loss"] < 4
    request.getfixturevalue("eight_devices")
    run(changes | {"parallel.mesh": {"data": 2, "fsdp": 2, "expert": 2}}, "sharded", data=preferences)
    assert_close_runs(tmp_path / "sharded", tmp_path / "run")


@pytest.mark.ci
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"lora": {"rank": 2, "quantize": "int8"}}, 1e-5),
        ({"model.compute_dtype": "bfloat16", "export.dtype": "bfloat16", "model.freeze": ["router"]}, 0.03),
    ],
)
def test_transformers_gives_our_loss_from_the_export(changes, tolerance, run, base, tmp_path):
    before, *_, after = column(run(changes | {"run.steps": 5}, eval_data=CHATS), "eval_loss")
    examples = list(oracles.chat_examples(base, [chat["messages"] for chat in CHATS]))
    assert after < before - 0.1
    assert after == pytest.approx(oracles.mean_loss(in_transformers(tmp_path / "run/hf"), examples), abs=tolerance)
    np.testing.assert_allclose(
        np.float32(read_all(tmp_path / "run/hf")["router"]), read_all(base)["router"], rtol=2**-7
    )


@pytest.mark.parametrize("name", ["muon", "adafactor"])
def test_an_optimizer_sees_each_experts_matrix(name):
    def updated(spec):
        weight, gradient = np.random.default_rng(0).standard_normal((2, *spec.shape), "f")
        optimizer = optimizer_for("up", spec, OptimizerConfig(name=name), None)
        return {"up": optimizer.update(weight, gradient, optimizer.init(weight), 0, 0.1)[0].ravel()}

    experts = WeightSpec((2, 3 * 130, 140), ("layers", "experts", "inputs"), "matrix", (0, 1), experts=3)
    layers = WeightSpec((6, 130, 140), ("layers", "mlp", "hidden"), "matrix", tuple(range(6)))
    assert distance(updated(experts), updated(layers)) < 1e-6


def test_settings_that_need_experts_or_do_not_divide_them(config, run, base, tmp_path, eight_devices):
    for changes, message in [({"moe.balance": 0.1}, "no mixture"), ({"parallel.mesh.expert": 2}, "has no experts")]:
        with pytest.raises(ConfigError, match=message):
            api.train(config, changes)
    edit_json(shutil.copytree(base, tmp_path / "six") / "config.json", num_local_experts=6)
    with pytest.raises(ConfigError, match="does not divide the 6 experts"):
        run({"model.source": tmp_path / "six", "parallel.mesh": {"expert": 8}})
