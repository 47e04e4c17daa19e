"""What a CPU would otherwise never show: an accelerator's rounding, its tiles, and the TPU's own interpreter."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu
from jax.sharding import PartitionSpec as P

from model import platforms
from model.attention import attend, flash, kernel_problem, splash
from model.delta_rule import delta_problem
from model.delta_rule.states import Arithmetic
from model.grouped import Grouping, grouped_problem, megablox
from model.kernel_checks import disagreement
from model.sharding import any_in_lockstep
from tests.model.families.support import in_ci
from tests.model.rounded_dots import rounding_as
from tests.model.support import mesh_of


@pytest.mark.parametrize(("kernel", "sizes"), [("looped", (16, 8)), ("triton", (24, 40))])
def test_the_delta_rule_in_chunks_equals_one_token_at_a_time(kernel, sizes):
    assert delta_problem(Arithmetic(kernel, is_exact=True), *sizes) is None


@pytest.mark.ci
@pytest.mark.parametrize(("platform", "kernel", "tolerance"), [("tpu", "looped", 0.005), ("gpu", "triton", 0.08)])
def test_the_delta_rule_survives_an_accelerators_rounding(platform, kernel, tolerance, monkeypatch):
    monkeypatch.setattr("model.delta_rule.disagreement", lambda *given: disagreement(*given[:3], tolerance))
    with rounding_as(platform):
        assert delta_problem(Arithmetic(kernel, is_exact=False), 128, 128) is None


@pytest.mark.ci
def test_a_tpus_default_precision_would_ruin_the_delta_rules_gradients(monkeypatch):
    monkeypatch.setattr(Arithmetic, "dot", lambda _, a, b: a @ b)
    with rounding_as("tpu"):
        assert "gradient" in delta_problem(Arithmetic("looped", is_exact=False), 128, 128)


def attention_and_gradients(kernel, segments, window=None):
    q, k, v = np.random.default_rng(0).standard_normal((3, *segments.shape, 1, 16), "f")

    @jax.jit
    def results(q, k, v, segments):
        out, pull = jax.vjp(lambda *inputs: attend(kernel, window, segments, *inputs), q, k, v)
        return out, *pull(v)

    return np.array(results(q, k, v, segments))


@pytest.mark.ci
def test_splash_in_float32_is_not_rounded_by_a_tpu(monkeypatch):
    segments = np.ones((1, 128), np.int32)
    expected = attention_and_gradients("reference", segments)
    with rounding_as("tpu"):
        np.testing.assert_allclose(attention_and_gradients("splash", segments), expected, atol=2e-5)
        monkeypatch.setattr(splash, "_in_full_precision", lambda function, *inputs: function(*inputs))
        assert np.abs(attention_and_gradients("splash", segments) - expected).max() > 1e-3


@pytest.mark.parametrize(("most_fused", "window"), [(8, None), *in_ci((1, None), (1, 150), (8, 150))])
def test_splash_skips_the_blocks_between_examples(most_fused, window, monkeypatch):
    monkeypatch.setattr(splash, "block_size", lambda *_: 128)
    monkeypatch.setattr(splash, "MOST_FUSED_BLOCKS", most_fused)
    segments = np.stack([np.repeat([1, 2, 3], sizes) for sizes in ([140, 250, 250], [300, 200, 140])]).astype(np.int32)
    found, expected = (attention_and_gradients(kernel, segments, window) for kernel in ("splash", "reference"))
    np.testing.assert_allclose(found, expected, atol=2e-5)

    # A block that is computed and then masked would pass this NaN on, as 0 x NaN.
    values = jnp.ones((*segments.shape, 1, 16)).at[:, 0].set(np.nan)
    out = jax.jit(lambda segments: attend("splash", window, segments, *[jnp.ones_like(values)] * 2, values))(segments)
    assert np.isfinite(out[:, 384:]).all()


@pytest.mark.ci
@pytest.mark.parametrize("most_fused", [8, 1])
def test_splash_passes_the_tpu_interpreter_on_memory_full_of_nans(most_fused, monkeypatch):
    monkeypatch.setattr(splash, "block_size", lambda *_: 128)
    monkeypatch.setattr(splash, "MOST_FUSED_BLOCKS", most_fused)
    # This interpreter cannot run a kernel under `vmap`.
    by_row = SimpleNamespace(vmap=lambda kernel: lambda *rows: jax.lax.map(lambda row: kernel(*row), rows))
    monkeypatch.setattr(splash, "jax", by_row)
    with tpu.force_tpu_interpret_mode(tpu.InterpretParams(uninitialized_memory="nan")):
        assert kernel_problem("splash", 2, 1, 128, False, "bfloat16") is None


@pytest.mark.ci
def test_megablox_passes_the_tpu_interpreter_on_memory_full_of_nans():
    with tpu.force_tpu_interpret_mode(tpu.InterpretParams(uninitialized_memory="nan")):
        assert grouped_problem(Grouping("megablox", 128), 384, 256, "bfloat16") is None


@pytest.mark.parametrize("item", [2, 4])
@pytest.mark.parametrize("tile", megablox.TILES)
def test_megablox_spans_the_summed_axis_of_published_experts_where_that_fits(tile, item):
    for summed, width in [(2048, 1536), (768, 2048), (2880, 5760), (4096, 28672), (14336, 4096), (16, 2048)]:
        part, columns = megablox.blocks(tile, summed, width, item)
        assert 2 * item * (tile * part + part * columns + tile * columns) + 4 * tile * columns < 12 << 20
        assert part == summed or (part % 128 == 0 and (item == 4 or summed > 2880))


@pytest.mark.parametrize(
    ("head_dim", "long_row"), [(128, 128), *in_ci((64, 128), (256, 128), (128, 4096), (256, 4096))]
)
def test_flash_is_right_with_hoppers_tiles(head_dim, long_row, monkeypatch):
    monkeypatch.setattr(platforms, "has_large_tiles", lambda: True)
    monkeypatch.setattr(flash, "LONG_ROW", long_row)
    assert kernel_problem("flash", 2, 1, head_dim, head_dim == 64, "bfloat16", length=700) is None


@pytest.mark.parametrize("is_hopper", [False, True])
def test_no_tiling_has_eight_warps_on_64_rows(is_hopper, monkeypatch):
    monkeypatch.setattr(platforms, "has_large_tiles", lambda: is_hopper)
    shapes = [(1, length, 1, 2**bits) for length in (512, 8192) for bits in range(4, 10)]
    queries = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes for dtype in (jnp.bfloat16, jnp.float32)]
    tilings = {flash.tiling(q, backward) for q in queries for backward in (False, True)}
    assert len(tilings) > 4 and (64, 8) not in {(each.held, each.warps) for each in tilings}


@pytest.mark.parametrize("windowed", [False, True])
def test_rows_of_one_example_need_no_mask(windowed):
    """A CPU has no cuDNN, so this is of the arguments that it is given."""
    assert kernel_problem("cudnn_unpacked", 4, 2, 16, windowed, "float32") is None


@pytest.mark.parametrize(("mesh", "expected"), [((2, 2, 1), [3, 3, 3, 3]), ((4, 1, 1), [0, 1, 2, 3])])
def test_copies_of_a_model_take_the_same_turns_of_a_loop_that_holds_collectives(mesh, expected):
    def turns(wanted):
        def one_turn(state):
            return any_in_lockstep(state[1] + 1 < wanted[0]), state[1] + 1

        return jax.lax.while_loop(lambda state: state[0], one_turn, (any_in_lockstep(wanted[0] > 0), 0))[1][None]

    rows = P(("data", "fsdp"))
    program = jax.jit(jax.shard_map(turns, mesh=mesh_of(*mesh), in_specs=rows, out_specs=rows, check_vma=False))
    assert program(jnp.arange(4)).tolist() == expected
