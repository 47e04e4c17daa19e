"""The TPU's kernel for reading the cache, in Pallas on Mosaic, which other platforms can only interpret.

The grid goes through each run's blocks of S positions, with all heads at once. Past the run's last block it names
that block again, so that nothing more is fetched. `model.decoding` names the other shapes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from model import platforms
from model.decoding.softmax import Reading, Softmax

LANES, SUBLANES = 128, 16  # arrays of bfloat16 are stored in tiles of this size
LARGEST_BLOCK = 256
BLOCK_BYTES = 2 << 20  # keys and values, doubly buffered, then take half of the smallest vector memory


def _batched_dot(subscripts: str, a: Array, b: Array) -> Array:
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


def _kernel(
    how: Reading, _slots: Any, lasts: Any, q: Any, k: Any, v: Any, out: Any, log_total: Any, *held: Any
) -> None:
    last, step, size = lasts[pl.program_id(0)], pl.program_id(1), k.shape[1]
    first, end = how.blocks(last, size)

    def hold(softmax: Softmax) -> None:
        for ref, value in zip(held, softmax, strict=True):
            ref[...] = value

    @pl.when(step == 0)
    def _start() -> None:
        hold(Softmax.empty(q.shape))

    @pl.when(first + step < end)
    def _add() -> None:
        products_KMS = _batched_dot("kme,kse->kms", q[...], k[...])
        rows, places = (lax.broadcasted_iota(jnp.int32, products_KMS.shape, axis) for axis in (1, 2))
        scores_KMS = how.scores(products_KMS, last, rows, (first + step) * size + places)
        so_far = Softmax(*(ref[...] for ref in held))
        hold(so_far.with_block(scores_KMS, lambda probs: _batched_dot("kms,kse->kme", probs.astype(v.dtype), v[...])))

    @pl.when(step == pl.num_programs(1) - 1)
    def _finish() -> None:
        out_KME, log_total[...] = Softmax(*(ref[...] for ref in held)).result()
        out[...] = out_KME.astype(out.dtype)


def attend(
    how: Reading, q_RKME: Array, k_BKCE: Array, v_BKCE: Array, slots_R: Array | None, last_R: Array
) -> tuple[Array, Array]:
    (runs, heads, count, head_dim), (ring, width) = q_RKME.shape, k_BKCE.shape[2:]
    q = jnp.pad(q_RKME, ((0, 0), (0, 0), (0, -count % SUBLANES), (0, width - head_dim)))
    size = LARGEST_BLOCK if heads * LARGEST_BLOCK * width * q.dtype.itemsize <= BLOCK_BYTES else LANES
    steps = min(ring // size + 1, pl.cdiv(how.window + how.tokens, size) + 1) if how.window else ring // size

    def block_of_slot(run: Array, step: Array, slots: Any, lasts: Any) -> tuple[Any, ...]:
        first, end = how.blocks(lasts[run], size)
        return slots[run], 0, lax.rem(jnp.maximum(jnp.minimum(first + step, end - 1), 0), ring // size), 0

    vectors, numbers = q.shape[1:], (*q.shape[1:3], 1)
    of_run = [pl.BlockSpec((None, *shape), lambda run, *_: (run, 0, 0, 0)) for shape in (vectors, numbers)]
    of_slot = pl.BlockSpec((None, heads, size, width), block_of_slot)
    out, log_total = pl.pallas_call(
        functools.partial(_kernel, how),
        [jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((runs, *numbers), jnp.float32)],
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(runs, steps),
            in_specs=[of_run[0], of_slot, of_slot],
            out_specs=of_run,
            scratch_shapes=[tpu.VMEM(shape, jnp.float32) for shape in (numbers, numbers, vectors)],
        ),
        compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=platforms.target() != "tpu",
        name="decoding",
    )(jnp.arange(runs) if slots_R is None else slots_R, last_R, q, k_BKCE, v_BKCE)
    return out[:, :, :count, :head_dim], log_total[:, :, :count]
