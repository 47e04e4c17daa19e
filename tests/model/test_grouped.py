import numpy as np
import pytest

from model import grouped
from model.grouped import Grouping, grouped_problem, grouping, looped
from model.grouped.tiles import tiles_of


@pytest.mark.parametrize(("dtype", "inputs", "outputs"), [("float32", 40, 8), ("bfloat16", 640, 192)])
@pytest.mark.parametrize("kernel", list(grouped.KERNELS))
def test_each_kernel_gives_numpys_output_and_gradients(kernel, dtype, inputs, outputs):
    assert grouped_problem(grouping(kernel, 128), inputs, outputs, dtype) is None


def test_the_start_up_check_finds_a_kernel_that_takes_a_neighbours_rows(monkeypatch):
    gradient = looped.weight_gradient
    monkeypatch.setattr(looped, "weight_gradient", lambda d, x, sizes, tile: gradient(d, x, sizes.at[1].add(1), tile))
    assert "weight gradient" in grouped_problem(Grouping("looped", 8), 16, 16, "float32")


@pytest.mark.parametrize("seed", range(5))
def test_tiles_cover_each_row_once_and_stay_inside_the_buffer(seed):
    random, how = np.random.default_rng(seed), Grouping("looped", 8)
    sizes = random.multinomial(random.integers(1, 101), random.dirichlet([0.3] * 12))
    tiles = tiles_of(sizes, rows := how.buffer_rows(100), how.tile)
    owners = [
        (row, int(expert))
        for expert, start, end in zip(*map(np.asarray, tiles[:3]), strict=True)
        for row in range(start, min(start + how.tile, end))
    ]
    assert owners == list(enumerate(np.repeat(np.arange(12), sizes)))
    assert tiles.start.max() + how.tile <= rows and (tiles.start < tiles.end).sum() == tiles.used


@pytest.mark.parametrize(("tokens", "experts", "active"), [(4096, 128, 8), (4096, 32, 4), (16384, 128, 8)])
@pytest.mark.parametrize("skew", [0.3, 1, 100])
def test_the_gpus_tiles_do_little_more_than_the_active_experts_arithmetic(tokens, experts, active, skew):
    random, how = np.random.default_rng(0), grouping("triton", tokens * active / experts)
    sizes = random.multinomial(tokens * active, random.dirichlet([skew] * experts))
    assert grouped.KERNELS[how.kernel].tiles_of is tiles_of
    assert tiles_of(sizes, how.buffer_rows(tokens * active), how.tile).used * how.tile < 1.25 * tokens * active
