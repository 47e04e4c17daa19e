"""Every optimizer against a plain optax loop on whole arrays, and what is frozen against no training at all."""

import functools
import re

import jax
import numpy as np
import optax
import peft
import pytest
import torch

from data.text.tokenizer import load_tokenizer
from model import platforms
from model.lora import Adapter
from model.variables import flatten
from model.weights import Adapted
from tests.model.formats.support import (
    assert_identical,
    in_transformers,
    logits,
    random_arrays,
    read_all,
    read_json,
    tiny,
    write_model,
)
from tests.model.support import decoder_of, distance, reader
from tests.train.bare import grouped, make_learner, make_step, pack, trained_arrays
from tests.train.support import column, results
from train import api
from train.errors import ConfigError, Interrupted

# Wide enough for Adafactor to factor its matrices, and with a vocabulary that is padded.
WIDE = tiny(layers=3, hidden_size=128, heads=4, kv_heads=2, mlp_size=160)
ARRAYS = {name: values / (1 if "norm" in name else 3) for name, values in random_arrays(WIDE.weights).items()}
IDS = np.random.default_rng(0).integers(264, size=(8, 32))
ROWS, RATE, DECAY = pack([[(ids, 31)] for ids in IDS], 32), np.float32(3e-3), 0.1


def train(read=None, **settings):
    settings = {"micro_rows": 8, "attention": "reference", "weight_decay": DECAY, "clip_norm": None} | settings
    learner = make_learner(step := make_step(WIDE, 32, **settings), read or reader(ARRAYS))
    found = [learner.update(grouped(step, ROWS), RATE) for _ in range(3)]
    return [each["loss"] / each["count"] for each in found], learner


@functools.cache
def loss_and_gradients():
    skeleton = flatten(decoder_of(WIDE, ARRAYS, attention="reference"))[0]

    def loss(tensors):
        stacked = {name: jax.numpy.stack(x) if isinstance(x, list) else x for name, x in tensors.items()}
        return optax.softmax_cross_entropy_with_integer_labels(skeleton.fill(stacked)(IDS)[:, :-1], IDS[:, 1:]).mean()

    return jax.jit(jax.value_and_grad(loss))


def optax_loop(choose):
    """On a tensor for each layer, as in PyTorch. `choose(name, layer)` gives each one's transformation."""
    tensors = {name: list(x) if WIDE.weights[name].stacked else x for name, x in ARRAYS.items()}
    labels = {name: [f"{name} {n}" for n in range(3)] if isinstance(x, list) else name for name, x in tensors.items()}
    chosen = {label: choose(*label.partition(" ")[::2]) for label in jax.tree.leaves(labels)}
    optimizer, losses = optax.partition(chosen, labels), []
    state, update = optimizer.init(tensors), jax.jit(optimizer.update)
    for _ in range(3):
        loss, gradients = loss_and_gradients()(tensors)
        changes, state = update(gradients, state, tensors)
        tensors, losses = optax.apply_updates(tensors, changes), [*losses, loss]
    return losses, {name: np.array(x) for name, x in tensors.items()}


def adamw(name, _=None):
    return optax.adamw(RATE, weight_decay=0 if "norm" in name else DECAY)


def muon(name, layer):
    return (
        optax.contrib.muon(RATE, weight_decay=DECAY, consistent_rms=0.2)
        if layer and "norm" not in name
        else adamw(name)
    )


def adafactor(name, _):
    return optax.adafactor(
        RATE, multiply_by_parameter_scale=False, weight_decay_rate=RATE * DECAY * ("norm" not in name)
    )


def assert_same(found, expected):
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5, rtol=0)
    assert expected[0][0] - expected[0][-1] > 0.1
    assert distance(trained_arrays(found[1]), expected[1], ARRAYS) < 1e-3


@pytest.mark.ci
@pytest.mark.parametrize(
    ("oracle", "layout"),
    [
        (muon, {"mesh": (2, 2, 2), "micro_rows": 2}),
        (adafactor, {"mesh": (1, 8, 1), "micro_rows": 1}),
        pytest.param(muon, {"mesh": (1, 8, 1), "micro_rows": 1, "offload": "optimizer"}, marks=pytest.mark.ci),
        pytest.param(adafactor, {"mesh": (2, 2, 2), "micro_rows": 2, "offload": "optimizer"}, marks=pytest.mark.ci),
    ],
)
def test_one_device_and_eight_equal_a_plain_optax_loop(oracle, layout):
    expected = cached_loop(oracle)
    alone, split = alone_with(oracle.__name__), train(name=oracle.__name__, **layout)
    np.testing.assert_allclose(split[0], alone[0], atol=1e-5, rtol=0)
    assert_same(alone, expected)
    assert_same(split, expected)


cached_loop, alone_with = functools.cache(optax_loop), functools.cache(lambda name: train(name=name))


def test_the_users_own_sees_each_weights_name_and_whole_matrices():
    def own(name, rate):
        return optax.sgd(10 * rate, momentum=0.5) if "norm" in name else optax.lamb(10 * rate)  # which takes norms

    assert_same(train(custom_optimizer=own, mesh=(1, 4, 1), micro_rows=2), optax_loop(lambda name, _: own(name, RATE)))


@pytest.mark.parametrize(
    ("layers", "platform", "layout"),
    [((1,), "cpu", {}), pytest.param((0,), "gpu", {"mesh": (1, 2, 1), "offload": "all"}, marks=pytest.mark.ci)],
)
def test_frozen_weights_keep_their_bits_and_have_no_gradient_or_state(layers, platform, layout, monkeypatch):
    frozen = frozenset({"embedding", "mlp_norm"})
    expected = optax_loop(
        lambda name, layer: optax.set_to_zero() if name in frozen or layer == str(*layers) else adamw(name)
    )
    monkeypatch.setitem(platforms.CHOICES, "cpu", platforms.CHOICES[platform])
    losses, learner = train(frozen_weights=frozen, frozen_layers=layers, **layout)
    assert_same((losses, learner), expected)
    found = trained_arrays(learner)
    assert (
        all((found[name] == ARRAYS[name]).all() for name in frozen)
        and (found["up"][layers] == ARRAYS["up"][layers]).all()
    )
    assert not frozen & learner.grad_acc.keys() and not learner.masters["embedding"].state
    assert learner.grad_acc["up"].shape[1] == len(learner.masters["up"].state["mu"]) == 2


def test_an_adapter_on_some_layers_holds_only_those():
    adapter = Adapter(rank=2, alpha=4, targets=("up",), layers=(1,))
    losses, learner = train(Adapted(reader(ARRAYS), WIDE, adapter, 0).read, adapter=adapter)
    assert losses[-1] < losses[0] and {x.shape[0] for x in trained_arrays(learner).values()} == {1}


def test_an_adapter_on_some_layers_goes_to_peft_and_back(config, inputs, tmp_path):
    lines = api.train(config, {"lora": {"rank": 4, "layers": "1"}, "data.eval": inputs / "eval.jsonl"})
    run, base = tmp_path / "run", read_all(inputs / "base")
    assert read_json(run / "adapter/adapter_config.json")["layers_to_transform"] == [1]
    adapted = logits(peft.PeftModel.from_pretrained(in_transformers(inputs / "base"), run / "adapter"))
    np.testing.assert_allclose(logits(in_transformers(run / "hf")), adapted, atol=1e-4, rtol=0)
    merged = read_all(run / "hf")["up"]
    assert (merged[0] == base["up"][0]).all() and (merged[1] != base["up"][1]).any()
    again = {"lora.init": run / "adapter", "data.eval": inputs / "eval.jsonl", "output": tmp_path / "again"}
    assert api.train(config, again)[0]["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], abs=1e-5)


@pytest.mark.ci
@pytest.mark.parametrize(
    ("changes", "custom"),
    [
        ({"optimizer.name": "muon", "model.freeze": ["embedding", "0"]}, None),
        ({"optimizer.name": "adafactor"}, None),
        ({}, lambda rate: optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.lion(rate, mu_dtype="bfloat16"))),
        pytest.param({}, optax.sgd, marks=pytest.mark.ci),
    ],
    ids=["muon", "adafactor", "random keys and bfloat16", "no state"],
)
def test_a_resume_changes_no_bit(changes, custom, config, inputs, tmp_path, stop_at):
    changes = changes | {"run.steps": 4}
    api.train(config, changes | {"output": tmp_path / "whole"}, optimizer=custom)
    stop_at(2)
    with pytest.raises(Interrupted):
        api.train(config, changes, optimizer=custom)
    with pytest.raises(ConfigError, match="custom optimizer is not what the run started with"):
        api.train(config, changes, optimizer=optax.adam)
    api.train(config, changes, optimizer=custom)
    assert results(tmp_path / "run") == results(tmp_path / "whole")
    assert_identical(found := read_all(tmp_path / "run/hf"), read_all(tmp_path / "whole/hf"))
    assert (found["embedding"] == read_all(inputs / "base")["embedding"]).all() == ("model.freeze" in changes)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.sgd(0.1), "a function of the learning rate"),
        (lambda: optax.sgd(0.1), "a function of the learning rate"),
        (lambda rate: torch.optim.SGD, "fails with"),
        (optax.lbfgs, "fails with"),
        (optax.inject_hyperparams(optax.sgd), "keeps the rate in its state"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused(optimizer, message, config):
    with pytest.raises(ConfigError, match=message):
        api.train(config, optimizer=optimizer)


@pytest.mark.ci
def test_tokens_that_a_template_adds_are_named_if_frozen_and_carried_on_by_an_adapter(config, tmp_path, capsys):
    write_model(tmp_path / "base", tiny(vocab_size=259), tokenizer=load_tokenizer("bytes"))
    grown = {
        "model.source": tmp_path / "base",
        "tokenizer.chat_template": "llama3",
        "run.steps": 1,
        "batch.length": 256,
    }
    api.train(config, grown | {"model.freeze": "embedding,head", "output": tmp_path / "frozen"})
    assert re.search(r"learning its new tokens: .*<\|eot_id\|>", capsys.readouterr().err)
    api.train(config, grown | {"lora.rank": 2})
    more = {"lora.init": tmp_path / "run", "output": tmp_path / "more"}
    assert api.train(config, grown | more)[-1]["step"] == 1


def test_settings_that_no_weights_optimizer_reads_are_named(config, capsys):
    with pytest.raises(ConfigError, match="no checkpoint 9"):  # which ends the run before it compiles
        api.train(config, {"lora": {}, "optimizer.name": "muon", "optimizer.b1": 0.5, "run.resume": 9})
    assert "optimizer.b1 has no effect" in capsys.readouterr().err


def test_a_custom_objective_is_what_gets_differentiated():
    def doubt(log_probs, batch):
        return {"loss": jax.numpy.square(log_probs).sum(), "count": batch.targets.sum()}

    def expected(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(IDS)[:, :-1], IDS[:, 1:])
        return jax.numpy.square(losses).mean()

    step = make_step(WIDE, 32, objective=doubt, custom_optimizer=optax.sgd, clip_norm=None, micro_rows=3)
    (learner := make_learner(step, reader(ARRAYS))).update(grouped(step, ROWS), np.float32(1))
    gradients = flatten(jax.jit(jax.grad(expected))(decoder_of(WIDE, ARRAYS)))[1]
    stepped = {name: x - gradients[name][: len(x)] for name, x in ARRAYS.items()}
    assert distance(trained_arrays(learner), stepped, ARRAYS) < 1e-4


def test_the_planner_counts_the_state_and_what_is_frozen(config):
    def planned(**changes):
        facts = api.plan(config, changes)
        return facts["programs"]["apply"]["arguments"], facts["programs"]["accumulate"]["arguments"]

    (state, sums), (with_muon, _) = planned(), planned(**{"optimizer.name": "muon"})
    frozen_state, frozen_sums = planned(**{"model.freeze": ["embedding", "head"]})
    tables, layers = 2 * 1024 * 32 * 4, 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 48) * 4
    assert (state - frozen_state, sums - frozen_sums) == (4 * tables, tables)
    assert state - with_muon == pytest.approx(layers, rel=0.01)


@pytest.mark.ci
def test_a_callback_gets_every_line_and_stops_the_run_with_an_export_that_can_go_on(config, inputs, tmp_path, capsys):
    changes, seen = {"run.steps": 6, "run.eval_every": 6, "data.eval": inputs / "eval.jsonl"}, []
    callbacks = [seen.append, lambda line: len(line), lambda line: jax.numpy.array(line["step"]) == 2]
    lines = api.train(config, changes, callbacks=callbacks)
    assert seen == lines and column(lines, "step") == [0, 1, 2, 2]
    assert "A callback stopped the run after update 2" in capsys.readouterr().err
    assert_identical(read_all(tmp_path / "run/hf"), read_all(tmp_path / "run/checkpoints/2"))
    whole = api.train(config, changes | {"output": tmp_path / "whole"})
    assert column(api.train(config, changes), "loss") == column(whole, "loss")


def test_a_count_below_one_divides_the_gradient_as_it_does_the_loss():
    def update(scale):
        def scaled(log_probs, batch):
            return {"loss": -scale * log_probs.sum(), "count": scale * batch.targets.sum()}

        step = make_step(WIDE, 32, objective=scaled, micro_rows=3)
        return make_learner(step, reader(ARRAYS)).update(grouped(step, ROWS), np.float32(1))

    assert (small := update(1e-4))["count"] < 1
    assert small["grad_norm"] == pytest.approx(update(1.0)["grad_norm"], rel=1e-4)


def test_a_custom_function_with_another_argument_is_another_run(config):
    def focal(log_probs, batch, gamma):
        return {"loss": -(log_probs * (1 - jax.numpy.exp(log_probs)) ** gamma).sum(), "count": batch.targets.sum()}

    def train(gamma, momentum):
        objective, optimizer = functools.partial(focal, gamma=gamma), functools.partial(optax.sgd, momentum=momentum)
        return api.train(config, {"run.steps": 1}, objective=objective, optimizer=optimizer)

    assert train(1, 0.9) == train(1, 0.9)
    for changed, name in [((2, 0.9), "objective"), ((1, 0.8), "optimizer")]:
        with pytest.raises(api.ConfigError, match=f"the custom {name} is not"):
            train(*changed)
