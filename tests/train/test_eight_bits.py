"""`model.matmul_dtype`, as a CPU emulates it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from model.ops.eight_bit import FORMATS, EightBit, project_in_eight_bits
from tests.model.families.support import in_ci, slow
from tests.model.formats.support import random_arrays
from tests.model.support import distance, reader
from tests.train import oracles
from tests.train.bare import grouped, make_learner, make_step, trained_arrays
from tests.train.plan.test_plan import estimated
from tests.train.support import chats, column
from tests.train.test_long_rows import ROWS, SMALL, mesh
from train import api
from train.errors import ConfigError, Interrupted
from train.plan.targets import named_hardware


def rounded_by_torch(dtype, x):
    scale = x.abs().amax(1, keepdim=True).clamp(min=1e-30) / {"float8": 448, "int8": 127}[dtype]
    return ((x / scale).to(torch.float8_e4m3fn).float() if dtype == "float8" else (x / scale).round()), scale


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_projection_and_its_gradients_equal_torchs_whatever_the_size_of_each_row(dtype):
    random = np.random.default_rng(0)
    x, weight, d = (
        random.standard_normal(shape, "f") * 10 ** random.uniform(-6, 6, (shape[0], 1)).astype("f")
        for shape in [(24, 64), (40, 64), (24, 40)]
    )
    x[3] = weight[5] = d[7] = 0
    found, backward = jax.vjp(functools.partial(project_in_eight_bits, EightBit(dtype, (), False)), x, weight)
    d_x, d_weight = backward(jnp.array(d))

    x, weight, d = map(torch.tensor, (x, weight, d))
    (x_codes, x_scale), (codes, scale) = rounded_by_torch(dtype, x), rounded_by_torch(dtype, weight)
    d_codes, d_scale = rounded_by_torch(dtype, d * scale.T)
    for ours, theirs, scales, exact in [
        (found, x_codes @ codes.T, x_scale * scale.T, x @ weight.T),
        (d_x, d_codes @ codes, d_scale, d @ weight),
    ]:
        seen = scales.expand_as(theirs).numpy() > 1e-25
        np.testing.assert_allclose((ours / scales.numpy())[seen], theirs.numpy()[seen], rtol=1e-5, atol=0.1)
        assert 1e-3 < np.linalg.norm(ours - exact.numpy()) / exact.norm() < 0.08
    assert not found[3].any() and not found[:, 5].any() and not d_x[7].any()
    np.testing.assert_allclose(d_weight, d.T @ x, rtol=1e-2)


@functools.cache
def first_update(dtype, **layout):
    step = make_step(SMALL, 64, matmul_dtype=dtype, **{"micro_rows": 2} | layout)
    learner = make_learner(step, reader(random_arrays(SMALL.weights)))
    result = learner.update(grouped(step, ROWS), np.float32(1e-3))
    return result["loss"] / result["count"], trained_arrays(learner, "mu")


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float8", mesh(fsdp=2, tensor=2, context=2)),
        *in_ci(("int8", mesh(data=2, fsdp=2, tensor=2))),
        *slow(("float8", mesh(fsdp=8)), ("int8", mesh(context=4))),
    ],
)
def test_a_layout_changes_far_less_than_the_eight_bits_do(dtype, shape):
    """Not nothing: float32's last digit, which follows the order of a sum, now and then decides a code."""
    (loss, gradients), (expected_loss, expected) = first_update(dtype, mesh=shape, micro_rows=1), first_update(dtype)
    rounding = distance(expected, first_update(None)[1])
    assert 0.005 < rounding < 0.5
    assert distance(gradients, expected) < rounding / 10 and loss == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize(
    "changes", [*in_ci({"model.matmul_dtype": "Float8"}), *slow({"model.matmul_dtype": "int8", "lora.quantize": "nf4"})]
)
def test_a_run_learns_and_reports_the_loss_of_its_export(changes, config, tmp_path, stop_at):
    held_out, export = list(chats(3)), tmp_path / "run/hf"
    changes = changes | {"run.steps": 4}
    stop_at(2)
    with pytest.raises(Interrupted):
        api.train(config, changes, eval_data=held_out)
    with pytest.raises(ConfigError, match="matmul_dtype"):
        api.train(config, changes | {"model.matmul_dtype": None}, eval_data=held_out)
    lines = api.train(config, changes, eval_data=held_out)
    examples = list(oracles.chat_examples(export, [chat["messages"] for chat in held_out]))
    assert lines[-1]["eval_loss"] == pytest.approx(oracles.mean_loss(oracles.load(export), examples), abs=1e-5)
    assert lines[-1]["eval_loss"] < lines[0]["eval_loss"] - 0.01
    plain = api.train(config, changes | {"model.matmul_dtype": None, "output": tmp_path / "plain"}, eval_data=held_out)
    assert 1e-5 < np.abs(np.subtract(column(lines, "loss"), column(plain, "loss"))).max() < 0.1


@pytest.mark.parametrize(
    ("target", "dtype", "advice"),
    [("a100-8", "float8", "int8 or null"), ("v6e-8", "float8", "int8 or null"), ("v4-32", "int8", "to null")],
)
def test_a_chip_that_lacks_it_is_refused(target, dtype, advice):
    with pytest.raises(ConfigError, match=f"matmul_dtype is {dtype}.*{advice}"):
        estimated(target, **{"model.matmul_dtype": dtype})


@pytest.mark.parametrize(("target", "dtype"), [("h100-8", "float8"), ("v5p-16", "int8")])
def test_the_estimate_knows_the_rate(target, dtype):
    plain, fast = (estimated(target, **{"model.matmul_dtype": each})[1].chosen.estimate for each in (None, dtype))
    assert 1.1 < plain.seconds / fast.seconds < 1.5  # two of a projection's three matmuls take half the time


def test_a_described_card_has_its_generations_rates_unless_it_states_them(tmp_path):
    card = "name: mine\ntflops: 100\nmemory_gib: 48\nmemory_gbs: 900\ncompute_capability: 8.9\nint8_tops: 350"
    (file := tmp_path / "card.yaml").write_text(card)
    chip = named_hardware(str(file)).chip
    assert (chip.eight_bit_flops("float8"), chip.eight_bit_flops("int8")) == (200e12, 350e12)


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_objectives_that_compare_log_probabilities_refuse_it(objective, config):
    with pytest.raises(ConfigError, match=f"no model.matmul_dtype, since objective: {objective}"):
        api.train(config, {"objective": objective, "model.matmul_dtype": "int8"})
