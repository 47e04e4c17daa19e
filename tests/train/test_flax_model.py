"""`api.load` and `api.save`, used as a Flax user would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from data.text.tokenizer import load_tokenizer
from tests.model.formats.support import IDS, assert_identical, in_transformers, logits, read_all, write_model
from train import api


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flax") / "model"
    write_model(folder, dtype="bfloat16", tokenizer=load_tokenizer("bytes"))
    return folder


def test_it_shows_its_children_and_its_state_is_its_weights(source, capsys):
    nnx.display(model := api.load(source))
    shown = capsys.readouterr().out
    assert all(name in shown for name in ("Decoder", "embedding", "Attention", "GatedMLP", "final_norm"))
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == len(model.architecture.weights)
    assert model.layers.mlp.down.weight.shape == (2, 32, 48)


def test_ids_may_be_bytes_or_an_array_from_outside_the_jitted_function(source):
    model, ids = api.load(source), np.frombuffer(b"rain", np.uint8)[None]
    outside = jnp.array(ids, jnp.int32)
    np.testing.assert_allclose(nnx.jit(lambda model: model(outside))(model), model(ids), atol=1e-5)


@pytest.mark.parametrize("to", ["hf", "orbax"])
def test_an_unchanged_model_is_saved_bit_for_bit_with_its_tokenizer(to, source, tmp_path):
    api.save(api.load(source), tmp_path / "copy", to=to)
    assert_identical(read_all(tmp_path / "copy"), read_all(source))
    assert next((tmp_path / "copy").rglob("tokenizer.json"))
    with pytest.raises(api.ModelError, match="overwrite"):
        api.save(api.load(source), tmp_path / "copy", to=to)


@pytest.mark.ci
def test_a_mesh_that_cuts_the_rows_gives_transformers_logits(source, eight_devices):
    model, ids = api.load(source, mesh={"fsdp": 2, "context": 2, "tensor": 2}), IDS[:, :-1]
    np.testing.assert_allclose(model(ids), logits(in_transformers(source), ids), atol=1e-4)


def test_what_an_nnx_loop_and_edits_make_of_it_is_what_transformers_loads(source, eight_devices, tmp_path):
    model = api.load(source, mesh=jax.make_mesh((2, 2), ("tensor", "fsdp"), devices=jax.devices()[:4]))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)

    @nnx.jit
    def update(model, optimizer):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(IDS)[:, :-1], IDS[:, 1:]).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    first, *_, last = (update(model, optimizer) for _ in range(4))
    assert last < first - 0.1
    model.layers.mlp.down.weight[...] = model.layers.mlp.down.weight[...].at[1].multiply(0.5)
    model.final_norm.scale = nnx.Param(jnp.full(32, 1.001))
    api.save(model, tmp_path / "tuned", to="hf")
    np.testing.assert_allclose(model(IDS), logits(in_transformers(tmp_path / "tuned")), atol=1e-4, rtol=0)


class Gated(nnx.Module):
    def __init__(self, inner):
        self.inner, self.share = inner, nnx.Param(jnp.array([1.0, 0.0]))

    def __call__(self, x, context):
        return self.share[...] * self.inner(x, context)


def test_a_child_of_the_users_own_is_run_and_differentiated_but_not_saved(source, tmp_path):
    model, theirs = api.load(source), in_transformers(source)
    model.layers.mlp = Gated(model.layers.mlp)
    theirs.model.layers[1].mlp.down_proj.weight.data *= 0
    np.testing.assert_allclose(model(IDS), logits(theirs), atol=1e-4, rtol=0)
    assert nnx.grad(lambda model: model(IDS).var())(model).layers.mlp.share[...].all()
    with pytest.raises(api.ModelError, match=r"added, removed or resized.*mlp_share"):
        api.save(model, tmp_path / "gated")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda source: api.load(source, dtype="float16"), "bfloat16 or float32"),
        (lambda source: api.load(source, mesh={"model": 2}), "data, fsdp, tensor"),
        (lambda source: api.load(source, mesh={"fsdp": 16}), "needs 16 devices"),
        (lambda source: api.load(source, mesh={"tensor": 4}), "does not divide kv_heads"),
        (lambda source: api.load(source)([1, 2]), r"\(rows, length\)"),
        (lambda source: api.load(source)([[1, 264]]), "from 0 to 263"),
        (lambda source: api.load(source)(jnp.array([[-1]])), "from 0 to 263"),
        (lambda source: api.save(source, "elsewhere"), "that `load` returned"),
    ],
)
def test_a_mistake_is_explained(mistake, message, source, eight_devices):
    with pytest.raises(api.ModelError, match=message):
        mistake(source)
