"""Our model against transformers' own, at positions past the window and the rope's original length."""

import dataclasses

import numpy as np
import optax
import pytest
import torch
from flax import nnx

from model.formats.source import open_model
from model.pretrained import load_decoder
from model.variables import flatten
from tests.model.formats.support import FAMILIES, in_transformers, logits, read_all, save_family, tiny, write_model
from tests.model.support import decoder_of, mesh_of

IDS = np.random.default_rng(1).integers(264, size=(1, 99))
SEGMENTS = np.repeat([[1, 2, 0]], [36, 60, 3], axis=1)
EXAMPLES = (IDS[:, :36], IDS[:, 36:96])


def assert_same_logits(ours, theirs):
    expected = np.concatenate([logits(theirs, ids) for ids in EXAMPLES], axis=1)
    np.testing.assert_allclose(ours(IDS, SEGMENTS)[:, :96], expected, atol=1e-4, rtol=0)
    return expected


def packed_loss(model):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(IDS, SEGMENTS)[:, :-1], IDS[:, 1:])
    return losses.sum(where=(SEGMENTS[:, 1:] == SEGMENTS[:, :-1]) & (SEGMENTS[:, 1:] > 0)) / 94


@pytest.mark.parametrize(
    ("family", "mesh"), [*((name, (1, 1, 1)) for name in FAMILIES), ("llama with biases", (2, 2, 2))]
)
def test_logits_and_gradients_of_a_packed_row(family, mesh, tmp_path):
    theirs = save_family(family, tmp_path / "model")
    ours = load_decoder(open_model(str(tmp_path / "model")), "float32", mesh_of(*mesh))
    expected = assert_same_logits(ours, theirs)
    if family in ("llama3.1", "llama3.2", "qwen2.5", "mistral"):
        plain = dataclasses.replace(ours.architecture, rope_scaling=None, sliding_window=None)
        assert np.abs(decoder_of(plain, read_all(tmp_path / "model"))(IDS, SEGMENTS)[:, :96] - expected).max() > 0.05

    for ids in map(torch.tensor, EXAMPLES):
        (torch.nn.functional.cross_entropy(theirs(ids).logits[0, :-1], ids[0, 1:], reduction="sum") / 94).backward()
    for weight in theirs.parameters():
        weight.data = weight.grad
    theirs.save_pretrained(tmp_path / "gradients")
    found = flatten(nnx.jit(nnx.grad(packed_loss))(ours))[1]
    for name, gradient in read_all(tmp_path / "gradients").items():
        np.testing.assert_allclose(found[name][: len(gradient)], gradient, atol=1e-6, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("shared_norm", [False, True])
def test_parallel_residual_equals_transformers_blocks_wired_that_way(shared_norm, tmp_path):
    arrays, model = write_model(tmp_path / "hf"), in_transformers(tmp_path / "hf")
    for layer in model.model.layers:

        def forward(x, *, layer=layer, attention_mask, position_embeddings, **_):
            normed = layer.input_layernorm(x)
            attended, _ = layer.self_attn(
                normed, attention_mask=attention_mask, position_embeddings=position_embeddings
            )
            return x + attended + layer.mlp(normed if shared_norm else layer.post_attention_layernorm(x))

        layer.forward = forward
    assert_same_logits(decoder_of(tiny(parallel_residual=True, shared_norm=shared_norm), arrays), model)


def test_interleaved_rope_equals_its_export(tmp_path):
    architecture = tiny(rope_interleaved=True, qkv_bias=True)
    arrays = write_model(tmp_path / "hf", architecture)
    assert_same_logits(decoder_of(architecture, arrays), in_transformers(tmp_path / "hf"))
