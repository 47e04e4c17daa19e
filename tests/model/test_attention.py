import functools

import jax
import numpy as np
import pytest
import torch

from model import attention, platforms
from model.attention import attend, kernel_problem, splash
from tests.model.formats.support import TINY, random_arrays
from tests.model.support import decoder_of

SEGMENTS = np.stack([np.repeat([1, 2, 3, 0], [5, 260, 50, 15]), np.repeat([1, 2], [128, 202])]).astype(np.int32)


def torch_attention(q, k, v, d_out, window, softcap):
    """Each example alone, so that no mask of ours is involved in keeping them apart."""
    q, k, v = inputs = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    out = torch.zeros(q.shape)
    for row, segments in enumerate(SEGMENTS):
        for segment in range(1, segments.max() + 1):
            own = torch.tensor(segments == segment)
            mask = torch.ones(int(own.sum()), int(own.sum())).tril().triu(1 - (window or 10**6)).bool()
            parts = [x[row, own].transpose(0, 1) for x in inputs]
            if softcap:  # as a bias, which is the difference that the cap makes
                scores = parts[0] @ parts[1].repeat_interleave(2, 0).mT * q.shape[-1] ** -0.5
                mask = torch.where(mask, softcap * torch.tanh(scores / softcap) - scores, -torch.inf)
            attended = torch.nn.functional.scaled_dot_product_attention(*parts, mask, enable_gqa=True)
            out[row, own] = attended.transpose(0, 1)
    return [x.detach().numpy() for x in (out, *torch.autograd.grad(out, inputs, torch.tensor(d_out)))]


@pytest.mark.parametrize(
    ("window", "softcap", "head_dim"),
    [(None, None, 16), (70, 1.5, 16), pytest.param(70, None, 512, marks=pytest.mark.ci)],
)
@pytest.mark.parametrize("kernel", ["reference", "blockwise", "splash", "flash"])
def test_output_and_gradients_equal_pytorchs_on_packed_rows(kernel, window, softcap, head_dim):
    random, real = np.random.default_rng(0), (SEGMENTS > 0)[..., None, None]
    q, k, v, d_out = (random.standard_normal((*SEGMENTS.shape, heads, head_dim), "f") for heads in (4, 2, 2, 4))

    @jax.jit
    def ours(q, k, v):
        out, pull = jax.vjp(functools.partial(attend, kernel, window, SEGMENTS, softcap=softcap), q, k, v)
        return out * real, *pull(d_out * real)

    for found, expected in zip(ours(q, k, v), torch_attention(q, k, v, d_out * real, window, softcap), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.ci) for seed in (1, 2))])
def test_flash_equals_the_reference_wherever_examples_and_windows_end(seed):
    random = np.random.default_rng(seed)
    length, window = random.integers(130, 400), [None, 1, int(random.integers(30, 200))][seed]
    segments = np.sort(random.integers(1, [[3], [40]], size=(2, length)))
    segments = np.where(np.arange(length) < random.integers(length, size=(2, 1)), segments, 0).astype(np.int32)
    # Heads that are not a power of two wide, or so wide that tiles shrink, in groups of three.
    q, k, v, d_out = (random.standard_normal((2, length, heads, [24, 8, 70][seed]), "f") for heads in (3, 1, 1, 3))

    @functools.partial(jax.jit, static_argnums=0)
    def results(kernel):
        out, pull = jax.vjp(functools.partial(attend, kernel, window, segments), q, k, v)
        return out * (real := (segments > 0)[..., None, None]), *pull(d_out * real)

    for found, expected in zip(results("flash"), results("reference"), strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-5)


@pytest.mark.parametrize("kernel", ["blockwise", "splash", "flash"])
def test_sinks_have_the_references_effect_and_gradient(kernel):
    """The reference is compared with transformers' gpt-oss."""
    assert kernel_problem(kernel, 4, 2, 16, True, "float32", has_sinks=True) is None


def test_flash_is_right_in_bfloat16_with_its_larger_tiles():
    assert kernel_problem("flash", 2, 1, 64, True, "bfloat16") is None


def test_splash_pads_a_row_rather_than_take_small_blocks():
    assert [splash.block_size(length) for length in (100, 896, 1408, 2176, 2560, 3968)] == [
        128,
        896,
        768,
        768,
        640,
        1024,
    ]
    for length in range(512, 9000, 7):
        assert splash.block_size(length) >= 512 and -length % splash.block_size(length) < 512


def test_the_start_up_check_crosses_each_platforms_blocks():
    assert attention.CHECKED_LENGTH["tpu"] > 2 * splash.block_size(attention.CHECKED_LENGTH["tpu"]) == 2048
    for platform, length in attention.CHECKED_LENGTH.items():
        assert length > 2 * platforms.CHOICES[platform].attention_block


@pytest.mark.parametrize("queries", [1, 32])
def test_several_rows_attend_to_a_bfloat16_cache(queries):
    """XLA's CPU library refuses some orders of axes, and only when the program runs."""
    shapes = (4, queries, 4, 16), (4, 2, 64, 16), (4, 2, 64, 16)
    q, k, v = (np.random.default_rng(seed).standard_normal(shape, "f") for seed, shape in enumerate(shapes))
    rounded = (x.astype(jax.numpy.bfloat16) for x in (q, k, v))
    found = jax.jit(attention.dense.masked)(*rounded, np.ones((4, 1, queries, 64), bool), None, None)
    inputs = map(torch.tensor, (q.swapaxes(1, 2), k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True).transpose(1, 2)
    np.testing.assert_allclose(np.asarray(found, "f"), expected, atol=2e-2)


@pytest.mark.parametrize("kernel", ["reference", "blockwise", "splash", "flash"])
def test_a_packed_example_ignores_its_neighbour(kernel):
    first, edited, second = np.random.default_rng(0).integers(256, size=(3, 50))
    ids = np.stack([np.concatenate(row) for row in [(first, second), (edited, second), (second, 0 * second)]])
    segments = np.repeat([[1, 2], [1, 2], [1, 0]], 50, axis=1)
    found = decoder_of(TINY, random_arrays(TINY.weights), attention=kernel)(ids, segments)
    np.testing.assert_array_equal(found[0, 50:100], found[1, 50:100])
    np.testing.assert_allclose(found[0, 50:100], found[2, :50], atol=1e-5)


def test_the_start_up_check_finds_a_kernel_that_leaks_between_examples(monkeypatch):
    def leaky(q, k, v, segments, *settings):
        return attention.dense.reference(q, k, v, segments > 0, *settings)

    monkeypatch.setitem(attention.KERNELS, "leaky", leaky)
    assert "differs from the reference" in kernel_problem("leaky", 4, 2, 16, False, "bfloat16")
    assert kernel_problem("blockwise", 4, 2, 16, False, "bfloat16") is None


def test_the_start_up_check_finds_a_kernel_that_lacks_or_ignores_a_softcap(monkeypatch):
    monkeypatch.setitem(attention.KERNELS, "uncapped", lambda *given: attention.dense.reference(*given[:-1], None))
    assert "differs from the reference" in kernel_problem("uncapped", 4, 2, 16, False, "bfloat16", 50.0)
    assert "has no attention_softcap" in kernel_problem("cudnn", 4, 2, 16, False, "bfloat16", 50.0)


@pytest.mark.parametrize("window", [None, 1, 5, 8, 19, 100])
def test_splashs_repeated_blocks_make_the_whole_mask(window):
    mask, lags = splash._Causal(64, window), np.arange(64)[:, None] - np.arange(64)
    for rows, columns in [(8, 8), (4, 16), (16, 4)]:
        blocks = [[mask[i : i + rows, j : j + columns] for j in range(0, 64, columns)] for i in range(0, 64, rows)]
        np.testing.assert_array_equal(np.block(blocks), (lags >= 0) & (lags < (window or 64)))
