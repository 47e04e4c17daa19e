"""The kernels that read the cache, and the sampler's way through the layers."""

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu

from model import decoding
from model.decoder import Decoder
from model.decoding import decoding_problem, triton
from model.execution import Execution
from model.formats.source import open_model
from model.kernels import Kernels, kernels_beside
from model.lora import Adapter, weight_specs
from model.ops.matmul import matmul
from model.pretrained import load_decoder
from model.sampling.choice import Sampling
from model.variables import Unstacked, flatten
from model.weights import load_weights
from tests.model.families.support import IDS, in_ci, save, slow
from tests.model.formats.support import TINY, random_arrays
from tests.model.support import mesh_of, reader, sampled


@pytest.mark.parametrize(
    ("dtype", "heads", "head_dim", "extras"), [("float32", 6, 24, True), *in_ci(("bfloat16", 16, 64, False))]
)
@pytest.mark.parametrize("kernel", list(decoding.KERNELS))
def test_each_kernel_equals_dense_attention(kernel, dtype, heads, head_dim, extras):
    """The extras are a window that makes the slot a ring, a softcap and sinks."""
    assert decoding_problem(kernel, heads, 2, head_dim, extras, dtype, extras and 50.0, extras) is None


@pytest.mark.ci
@pytest.mark.parametrize("extras", [False, True])
def test_the_tpus_kernel_passes_its_interpreter_on_memory_full_of_nans(extras):
    with tpu.force_tpu_interpret_mode(tpu.InterpretParams(uninitialized_memory="nan")):
        assert decoding_problem("mosaic", 4, 2, 64, extras, "bfloat16", extras and 50.0, extras) is None


def test_the_start_up_check_finds_a_kernel_that_misses_the_last_token(monkeypatch):
    def short(how, q, k, v, slots, last):
        return decoding.dense.attend(how, q, k, v, slots, last - 1)

    monkeypatch.setitem(decoding.KERNELS, "dense", short)
    assert "differs from the reference" in decoding_problem("dense", 4, 2, 16, False, "bfloat16")


def test_a_cpu_never_converts_a_whole_bfloat16_cache():
    cache, token = decoding.empty("looped", 16, 2, 1024, 64, "bfloat16"), np.ones((16, 1, 2, 64), "bfloat16")

    def step(cache, token, last):
        cache = decoding.write("looped", cache, token, token, None, last[:, None])
        return cache, decoding.attend("looped", None, None, token, cache, None, last)

    compiled = jax.jit(step, donate_argnums=0).lower(cache, token, np.arange(16)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.keys.nbytes / 4


def test_a_cpu_multiplies_a_single_bfloat16_row_as_it_does_two():
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, "f").astype("bfloat16") for shape in [(2, 512), (256, 512)])
    product = jax.jit(lambda x, weight: matmul("ni,oi->no", x, weight))
    np.testing.assert_array_equal(product(x[:1], weight), product(x, weight)[:1])
    assert "f32[2,256]" in product.lower(x[:1], weight).compile().as_text()


@pytest.mark.parametrize("seed", [0, *in_ci(1, 2, 3)])
def test_all_kernels_agree_with_pytorch_wherever_sequences_and_windows_end(seed, monkeypatch):
    """With a finished sequence, fewer runs than slots, and a GPU's slots shared among several programs."""
    monkeypatch.setattr(triton, "SHORTEST_PART", 64)
    random, length = np.random.default_rng(seed), 300
    window, last = [None, 1, int(random.integers(2, 130))][seed % 3], np.append(random.integers(length, size=2), -1)
    q, k, v = (random.standard_normal((3, count, heads, 8), "f") for count, heads in [(1, 4), (length, 2), (length, 2)])
    index, room = np.arange(length), window or length
    positions = np.where((index <= last[:, None]) & (index > last[:, None] - room), index, -1)
    for kernel in decoding.KERNELS:

        @jax.jit
        def read(q, k, v, kernel=kernel):
            cache = decoding.write(kernel, decoding.empty(kernel, 5, 2, room, 8, "f"), k, v, None, positions)
            return decoding.attend(kernel, window, None, q, cache, None, jax.numpy.array(last))

        found = np.asarray(read(q, k, v))
        assert np.isfinite(found).all()
        for row in range(2):
            seen = (torch.tensor(x).transpose(0, 1) for x in (q[row], *(x[row, positions[row] >= 0] for x in (k, v))))
            expected = torch.nn.functional.scaled_dot_product_attention(*seen, enable_gqa=True).transpose(0, 1)
            np.testing.assert_allclose(found[row], expected, atol=1e-5, err_msg=kernel)


@pytest.mark.parametrize(
    ("family", "kernels", "mesh"),
    [
        *in_ci(
            ("qwen3.5", kernels_beside("flash", "gpu"), (1, 1, 1)),
            ("gpt-oss", kernels_beside("splash", "tpu"), (1, 1, 1)),
            ("gemma4 small", kernels_beside("cudnn", "gpu"), (1, 1, 2)),
        ),
        *slow(
            ("gpt-oss", kernels_beside("flash", "gpu"), (1, 2, 1, 2)),
            ("gemma2", kernels_beside("flash", "gpu"), (2, 1, 2)),
            ("gemma2", kernels_beside("splash", "tpu"), (2, 1, 2)),
        ),
    ],
)
def test_an_accelerators_sampler_gives_transformers_answers_and_the_cpus_draws(family, kernels, mesh, tmp_path):
    theirs, stored = save(family, tmp_path), open_model(str(tmp_path))
    ours = load_decoder(stored, "float32", mesh_of(*mesh), kernels, only_samples=True)
    prompts = [IDS[0, :length].tolist() for length in (1, 35, 70)]
    for prompt, answer in zip(prompts, sampled(ours, prompts, [6] * 3, slots=2), strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, eos_token_id=None)
        assert answer.ids == expected[0, len(prompt) :].tolist()
    plain = load_decoder(stored, "float32", mesh_of())
    drawn = [[each.ids for each in sampled(model, prompts, [6] * 3, Sampling(1.0), slots=2)] for model in (ours, plain)]
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize(
    ("settings", "mesh"),
    [
        ({"targets": ("query", "value", "gate", "up", "down"), "layers": (1,)}, (1, 2, 2)),
        *in_ci(({"quantize": None}, (1, 1, 1))),
    ],
)
def test_joined_adapters_give_the_whole_models_log_probabilities(settings, mesh):
    adapter, mesh = Adapter(rank=4, alpha=12, **settings), mesh_of(*mesh)
    specs = weight_specs(TINY, adapter)
    weights = load_weights(
        reader(random_arrays(specs)), specs, dict.fromkeys(specs, "f"), mesh, 0, {}, TINY.projections
    )
    assert isinstance(weights["down"], Unstacked)
    stacked = load_weights(reader(random_arrays(specs)), specs, dict.fromkeys(specs, "f"), mesh)
    (answer,) = sampled(Decoder(TINY, weights, mesh, Execution(), adapter), [IDS[0, :20].tolist()], [5], slots=2)
    log_probs = jax.nn.log_softmax(Decoder(TINY, stacked, mesh, Execution(), adapter)(np.array([answer.known])))
    np.testing.assert_allclose(answer.log_probs, np.asarray(log_probs)[0, range(19, 24), answer.ids], atol=1e-4)


def test_a_model_that_only_samples_has_an_array_for_each_layers_matrix(tmp_path):
    save("olmo2", tmp_path)
    whole, split = (
        flatten(load_decoder(open_model(str(tmp_path)), "float32", mesh_of(1, 2, 2), Kernels(), only_samples))[1]
        for only_samples in (False, True)
    )
    np.testing.assert_array_equal(np.concatenate(split["gate"].layers), whole["gate"])
    assert split["gate"].layers[1].sharding == whole["gate"].sharding
