"""Context parallelism and the MLP in chunks, neither of which may change an update."""

import functools

import numpy as np
import pytest

from model import platforms
from model.context_parallel import split_heads
from model.formats.source import open_model
from model.lora import Adapter
from model.weights import Adapted
from tests.model.families.support import in_ci, save, slow
from tests.model.formats.support import random_arrays, tiny
from tests.model.support import reader
from tests.train.bare import grouped, make_learner, make_step, pack, trained_arrays
from tests.train.test_update import assert_same_training

RANDOM = np.random.default_rng(0)
# Cuts fall every 8 tokens or more, so examples cross several of them, end on one, or lie between two.
LENGTHS = [[64], [3, 29, 20, 9], [16, 5, 40], [11]]
ROWS = pack([[(RANDOM.integers(200, size=size), size - 2) for size in row] for row in LENGTHS], 64)
SMALL = tiny(hidden_size=64, heads=4, kv_heads=2, mlp_size=128, output_bias=True, mlp_bias=True)
# Its heads do not divide by any power of two.
UNEVEN = tiny(hidden_size=64, heads=9, kv_heads=3, head_dim=8, mlp_size=128, sliding_window=12, attention_sinks=True)
DROPOUT = Adapter(rank=4, alpha=12, dropout=0.2)


def mesh(data=1, fsdp=1, tensor=1, expert=1, context=1):
    return data, fsdp, tensor, expert, context


def train(architecture, read=None, **layout):
    step = make_step(architecture, 64, eps=1e-4, **{"micro_rows": 2} | layout)
    read = read or reader(random_arrays(architecture.weights))
    learner = make_learner(
        step, Adapted(read, architecture, layout["adapter"], 0).read if "adapter" in layout else read
    )
    results = [learner.update(grouped(step, ROWS), np.float32(5e-3)) for _ in range(3)]
    losses = [((each["loss"] + each.get("balance_loss", 0)) / each["count"], each["grad_norm"]) for each in results]
    return losses, trained_arrays(learner)


@functools.cache
def on_one_device(architecture, **settings):
    return train(architecture, attention="reference", **settings)


@pytest.mark.parametrize(
    "layout",
    [
        {"mesh": mesh(context=8)},
        {"mesh": mesh(fsdp=2, tensor=2, context=2), "mlp_chunks": 3, "remat": "keep_attention"},
        *in_ci(
            {"mesh": mesh(context=2), "remat": "full"},
            {"mesh": mesh(context=4), "attention": "flash"},
            {"mesh": mesh(data=2, context=4), "offload": "all", "remat": "keep_context"},
        ),
        *slow({"mesh": mesh(tensor=2, context=4), "attention": "splash"}, {"mesh": mesh(fsdp=2, context=4)}),
    ],
    ids=lambda layout: " ".join(map(str, layout.values())),
)
def test_rows_cut_into_sequence_shardes_give_one_devices_updates(layout):
    assert_same_training(train(SMALL, **layout), on_one_device(SMALL))


@pytest.mark.parametrize("context", [*in_ci(4), *slow(2, 8)])
def test_windows_and_sinks_with_heads_that_do_not_divide(context):
    assert_same_training(train(UNEVEN, mesh=mesh(context=context)), on_one_device(UNEVEN))


@pytest.mark.ci
def test_dropout_masks_follow_a_token_across_sequence_shards_and_chunks(monkeypatch):
    expected = on_one_device(SMALL, adapter=DROPOUT)
    monkeypatch.setitem(platforms.CHOICES, "cpu", platforms.CHOICES["gpu"])
    layout = {"mesh": mesh(tensor=2, context=2), "mlp_chunks": 3, "remat": "full"}
    assert_same_training(train(SMALL, adapter=DROPOUT, **layout), expected)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *in_ci(("qwen3.5 moe with vision", mesh(expert=2, context=2))),
        *slow(
            ("gemma4 small", mesh(context=4)),
            ("gpt-oss", mesh(tensor=2, expert=2, context=2)),
            ("phi4 mini", mesh(context=8)),
            ("olmo2", mesh(tensor=2, context=2)),
        ),
    ],
)
def test_the_other_families(family, shape, tmp_path):
    save(family, tmp_path)
    stored = open_model(str(tmp_path))
    stored.fetch()
    settings = {"read": stored.read, "balance": 0.1 * bool(stored.architecture.mixture)}
    found = train(stored.architecture, mesh=shape, remat="full", mlp_chunks=2, **settings)
    assert_same_training(found, train(stored.architecture, **settings))


def test_heads_are_dealt_out_evenly():
    for heads, kv_heads, devices, own in [
        (32, 8, 8, (4, 1)),
        (32, 8, 32, (1, 1)),
        (28, 4, 8, (4, 1)),
        (4, 1, 8, (1, 1)),
    ]:
        split = split_heads(heads, kv_heads, devices)
        assert (split.own_heads, split.own_kv_heads) == own
    for kv_heads, group, devices in RANDOM.integers(1, [9, 9, 65], size=(200, 3)):
        split = split_heads(kv_heads * group, kv_heads, devices)
        assert split.own_heads == -(-kv_heads * group // devices)
