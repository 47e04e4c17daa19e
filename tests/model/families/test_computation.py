"""Each family against transformers, which runs one example at a time."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from model import platforms
from model.formats.source import open_model
from model.pretrained import load_decoder
from model.variables import flatten
from tests.model.families.support import EXAMPLES, FAMILIES, IDS, SEGMENTS, in_ci, save, slow
from tests.model.formats.support import logits, read_all
from tests.model.support import mesh_of, sampled

ONE, EIGHT = (1, 1, 1), (2, 2, 2)
MESHES = {"qwen3.5": EIGHT, "gemma4 small": EIGHT, "olmo2": EIGHT, "gpt-oss": (1, 2, 2, 2)}
QUICK = ["qwen3.5", "gemma4 small", "gpt-oss"]
DECODERS = [name for name, (_, _, *wrapper) in FAMILIES.items() if not wrapper and name not in QUICK]


def both(family, folder, mesh=ONE, dtype="float32"):
    theirs = save(family, folder)
    return load_decoder(open_model(str(folder)), dtype, mesh_of(*mesh)), theirs


def packed_loss(model):
    found = model(IDS, SEGMENTS)
    losses = optax.softmax_cross_entropy_with_integer_labels(found[:, :-1], IDS[:, 1:])
    return losses.sum(where=(SEGMENTS[:, 1:] == SEGMENTS[:, :-1]) & (SEGMENTS[:, 1:] > 0)) / 134, found


def assert_same_logits_and_gradients(ours, theirs, scratch):
    gradients, found = nnx.jit(nnx.grad(packed_loss, has_aux=True))(ours)
    expected = np.concatenate([logits(theirs, ids) for ids in EXAMPLES], axis=1)
    np.testing.assert_allclose(found[:, :136], expected, atol=1e-4, rtol=0)

    for ids in map(torch.tensor, EXAMPLES):
        (torch.nn.functional.cross_entropy(theirs(ids).logits[0, :-1], ids[0, 1:], reduction="sum") / 134).backward()
    for weight in theirs.parameters():
        weight.data = weight.grad
    theirs.save_pretrained(scratch)
    expected, found = read_all(scratch), flatten(gradients)[1]
    assert expected.keys() - found.keys() <= {"layers_multiplier", "router_selection_bias"}
    for name, gradient in found.items():
        error = np.linalg.norm(gradient[: len(expected[name])] - expected[name])
        assert error <= 1e-4 * np.linalg.norm(expected[name]) + 1e-7, name


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        *((name, ONE) for name in QUICK),
        *in_ci(*((name, ONE) for name in DECODERS)),
        *slow(*MESHES.items()),
    ],
)
def test_logits_and_gradients_of_a_packed_row(family, mesh, tmp_path):
    assert_same_logits_and_gradients(*both(family, tmp_path / "model", mesh), tmp_path / "gradients")


@pytest.mark.parametrize("family", [*in_ci("gemma4 small"), *slow("qwen3.5")])
def test_layers_of_several_kinds_unrolled_as_on_a_gpu(family, tmp_path, monkeypatch):
    monkeypatch.setitem(platforms.CHOICES, "cpu", platforms.CHOICES["cpu"]._replace(unrolled_layers=True))
    assert_same_logits_and_gradients(*both(family, tmp_path / "model", (1, 2, 1)), tmp_path / "gradients")


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3.5", "bfloat16"), *in_ci(("gemma4 small", "float32"), ("phi4 mini", "float32"))]
)
def test_editing_one_example_changes_no_bit_of_another(family, dtype, tmp_path):
    model, random = both(family, tmp_path, dtype=dtype)[0], np.random.default_rng(0)
    for _ in range(8):
        # Examples as short as one token, which is less than the convolution reaches.
        segments = 1 + np.cumsum(random.random((1, 139)) < random.choice([0.02, 0.4]), axis=1)
        edited = segments == random.choice(segments[0])
        before, after = (np.asarray(model(ids, segments)) for ids in (IDS, np.where(edited, 255 - IDS, IDS)))
        np.testing.assert_array_equal(before[~edited], after[~edited])
        assert np.abs(before[edited] - after[edited]).max() > 0.1


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("qwen3.5", ONE),
        *in_ci(*((name, ONE) for name in (*QUICK[1:], *DECODERS) if "moe" not in name)),
        *slow(*((name, ONE) for name in DECODERS if "moe" in name), ("qwen3.5 moe", (1, 1, 2, 2))),
    ],
)
def test_greedy_answers_in_a_batch_of_unequal_prompts(family, mesh, tmp_path):
    ours, theirs = both(family, tmp_path, mesh)
    prompts = [IDS[0, :length].tolist() for length in (1, 35, 50)]  # the second outgrows longrope's first length
    prompts.append(prompts[1])  # its slot is a copy, and the last to come reuses one
    for prompt, answer in zip(prompts, sampled(ours, prompts, [10] * 4, slots=2 + (mesh == ONE)), strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False, eos_token_id=None)
        assert answer.ids == expected[0, len(prompt) :].tolist()


def test_a_program_does_not_grow_with_the_depth(tmp_path):
    model = both("gemma3", tmp_path)[0]

    def operations(layers):
        architecture = dataclasses.replace(model.architecture, layers=layers, mixers=("local", "local", "global"))

        def gradient(weights):
            deep = type(model)(architecture, weights, model.mesh, model.execution)
            return nnx.grad(packed_loss, has_aux=True)(deep)

        weights = {name: jax.ShapeDtypeStruct(spec.padded_shape, "f") for name, spec in architecture.weights.items()}
        return jax.jit(gradient).lower(weights).as_text().count("dot_general")

    assert operations(7) == operations(31)
