"""An update is a set of rows: how they are spread over devices and micro-batches cannot change it."""

import dataclasses
import functools
import os

import jax
import numpy as np
import pytest

from model import platforms
from model.attention import kernel_problem
from model.lora import Adapter
from model.weights import Adapted
from tests.model.formats.support import random_arrays, tiny
from tests.model.support import distance, reader
from tests.train.bare import grouped, make_learner, make_step, pack, trained_arrays
from train.config.schema import DpoConfig
from train.hosts.machine import extra_for_accelerator
from train.methods.dpo import preference_loss
from train.objectives import next_token_loss
from train.plan.kernels import kernels_for
from train.plan.runtime import start_runtime

WIDE = tiny(hidden_size=64, heads=16, kv_heads=8, mlp_size=128, qkv_bias=True, output_bias=True, qk_norm=True)
ARRAYS = random_arrays(WIDE.weights)
RANDOM = np.random.default_rng(0)
EXAMPLES = [(RANDOM.integers(264, size=trained + 3), trained) for trained in [1, 3, 20, 60, 0, 2, 9, 45] * 4]
ROWS = pack([[example] for example in EXAMPLES], 64)
ADAPTER = Adapter(rank=4, alpha=12, dropout=0.2, token_ids=(3, 200, 263))
RATE = np.float32(1e-2)


def train(batch=ROWS, updates=3, **layout):
    step = make_step(WIDE, batch.tokens.shape[1], weight_decay=0.1, **layout)
    read = Adapted(reader(ARRAYS), WIDE, layout["adapter"], 0).read if "adapter" in layout else reader(ARRAYS)
    learner = make_learner(step, read)
    results = [learner.update(grouped(step, batch), RATE) for _ in range(updates)]
    return [(each["loss"] / each["count"], each["grad_norm"]) for each in results], trained_arrays(learner)


@functools.cache
def plain(**settings):
    return train(micro_rows=32, attention="reference", **settings)


def assert_same_training(found, expected):
    np.testing.assert_allclose(np.array(found[0])[:, 0], np.array(expected[0])[:, 0], atol=1e-5, rtol=0)
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)
    assert expected[0][0][0] - expected[0][-1][0] > 0.01
    assert distance(found[1], expected[1]) < 1e-4


LAYOUTS = [
    {"micro_rows": 1},
    {"micro_rows": 4, "remat": "full"},
    {"micro_rows": 3, "mesh": (8, 1, 1), "remat": "keep_gate"},
    {"micro_rows": 2, "mesh": (1, 8, 1), "remat": "keep_attention"},
    {"micro_rows": 8, "mesh": (1, 1, 8), "remat": "keep_context"},
    {"micro_rows": 2, "mesh": (2, 2, 2)},
    {"micro_rows": 8, "mesh": (1, 2, 1), "offload": "optimizer"},
    {"micro_rows": 8, "mesh": (1, 2, 1), "offload": "activations"},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: " ".join(map(str, layout.values())))
def test_every_layout_gives_the_same_updates(layout):
    assert_same_training(train(**layout), plain())


@pytest.mark.ci
@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_adapters_with_dropout_and_token_rows_do_not_depend_on_the_layout(quantize):
    adapter = Adapter(**vars(ADAPTER) | {"quantize": quantize, "targets": ADAPTER.targets})
    mesh = (2, 4, 1) if quantize else (2, 2, 2)
    assert_same_training(train(adapter=adapter, mesh=mesh, micro_rows=2, remat="full"), plain(adapter=adapter))


@pytest.mark.parametrize(
    ("platform", "adapter", "layout"),
    [
        pytest.param(
            "gpu", None, {"mesh": (1, 2, 2), "remat": "keep_attention", "offload": "activations"}, marks=pytest.mark.ci
        ),
        pytest.param("gpu", dataclasses.replace(ADAPTER, quantize="nf4"), {"mesh": (1, 2, 1)}, marks=pytest.mark.slow),
        pytest.param("tpu", None, {"mesh": (1, 2, 1)}, marks=pytest.mark.ci),
    ],
)
def test_the_accelerators_forms_give_the_same_updates(platform, adapter, layout, monkeypatch):
    settings = {"adapter": adapter} if adapter else {}
    expected = plain(**settings)
    monkeypatch.setitem(platforms.CHOICES, "cpu", platforms.CHOICES[platform])
    assert_same_training(train(micro_rows=4, **layout, **settings), expected)


def test_logits_computed_once_give_the_gradient_of_logits_computed_twice():
    def unrecognised(log_probs, batch):
        return next_token_loss(log_probs, batch)

    assert_same_training(train(objective=unrecognised, mesh=(1, 2, 2), micro_rows=8), plain())


@pytest.mark.ci
def test_in_bfloat16_gradients_cross_chips_in_float32_and_offloading_rounds_no_norm(monkeypatch):
    # Both layouts must add each activation's terms in one order, or a few roundings that fall the other way would hide
    # what is tested. So the whole vocabulary lies on the first chip, and no projections are fused.
    monkeypatch.setitem(platforms.CHOICES, "cpu", platforms.CHOICES["cpu"]._replace(fused=()))
    architecture, rows = dataclasses.replace(WIDE, vocab_size=128), ROWS._replace(tokens=ROWS.tokens % 128)

    def gradients(**layout):
        learner = make_learner(step := make_step(architecture, 64, dtype="bfloat16", **layout), reader(ARRAYS))
        learner.update(grouped(step, rows), RATE)
        return trained_arrays(learner, "mu")

    assert distance(gradients(mesh=(1, 8, 1), offload="optimizer"), gradients()) < 1e-4  # rounded sums give 3e-3


@pytest.mark.ci
def test_dropout_changes_training():
    without = Adapter(**vars(ADAPTER) | {"dropout": 0.0})
    assert distance(plain(adapter=without)[1], plain(adapter=ADAPTER)[1]) > 0.01


def test_packed_examples_give_the_same_updates():
    assert_same_training(train(pack([EXAMPLES[start : start + 4] for start in range(0, 32, 4)], 100)), plain())


@pytest.mark.ci
def test_preference_loss_is_a_mean_over_pairs_however_they_are_packed():
    objective = functools.partial(preference_loss, DpoConfig(beta=0.01))
    pairs = [EXAMPLES[start : start + 2] for start in range(0, 12, 2)]

    def scored(rows, length):
        batch = pack(rows, length)
        return batch._replace(columns={"reference": np.zeros(batch.tokens.shape, "f")})

    alone = train(scored(pairs, 96), objective=objective, micro_rows=6)
    together = scored([pairs[0] + pairs[1] + pairs[2], pairs[3], pairs[4] + pairs[5]], 112)
    assert_same_training(train(together, objective=objective, mesh=(2, 1, 2)), alone)


def test_an_update_that_has_no_targets_or_is_not_finite_changes_nothing():
    step = make_step(WIDE, 64, weight_decay=0.1, micro_rows=32, attention="reference")
    learner = make_learner(step, reader(ARRAYS))
    empty = learner.update(grouped(step, ROWS._replace(targets=np.zeros_like(ROWS.targets))), RATE)
    learner.grad_acc["down"] += np.inf
    broken = learner.update(grouped(step, ROWS), RATE)
    assert (empty["is_usable"], empty["count"], broken["is_usable"]) == (False, 0, False)
    assert distance(trained_arrays(learner), ARRAYS) == 0
    for _ in range(3):
        learner.update(grouped(step, ROWS), RATE)
    assert distance(trained_arrays(learner), plain()[1]) == 0


@pytest.mark.ci
def test_small_steps_are_not_lost_to_bfloat16():
    def moved(dtype):
        step = make_step(WIDE, 64, dtype=dtype, attention="reference")
        learner = make_learner(step, reader(ARRAYS | {"final_norm": np.ones(64, "f")}))
        for _ in range(100):
            learner.update(grouped(step, pack([EXAMPLES[3:4]], 64)), np.float32(1e-5))
        return np.abs(trained_arrays(learner)["final_norm"] - 1).mean()

    assert moved("bfloat16") == pytest.approx(moved("float32"), rel=0.05)
    assert moved("bfloat16") > 5e-4


@pytest.mark.ci
@pytest.mark.accelerator
@pytest.mark.parametrize("offload", ["none", "all"])
def test_this_machine_trains_as_the_reference_does(offload):
    kernel = {"tpu": "splash", "gpu": "flash", "cpu": "blockwise"}[jax.default_backend()]
    architecture = tiny(hidden_size=256, mlp_size=512, head_dim=128)
    arrays = {name: values / 4 for name, values in random_arrays(architecture.weights).items()}
    batch = pack([EXAMPLES[start : start + 4] for start in range(0, 32, 4)], 128)

    def losses(**layout):
        learner = make_learner(step := make_step(architecture, 128, **layout), reader(arrays))
        return [learner.update(grouped(step, batch), np.float32(1e-3))["loss"] for _ in range(3)]

    fast = losses(dtype="bfloat16", attention=kernel, offload=offload, mesh=(1, min(8, jax.device_count()), 1))
    np.testing.assert_allclose(fast, losses(attention="reference"), rtol=0.01)


@pytest.mark.accelerator
@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_this_machines_kernels_are_right(head_dim, windowed):
    assert jax.default_backend() != "cpu" or os.environ["JAX_PLATFORMS"] or not extra_for_accelerator(), "add EXTRAS"
    for kernel in kernels_for("bfloat16", start_runtime().hardware.chip):
        assert kernel_problem(kernel, 8, 2, head_dim, windowed, "bfloat16") is None
