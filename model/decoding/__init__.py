"""Attention of new tokens to a cache of keys and values: one function, and a kernel for each platform.

A sequence has a slot of the cache to itself. Position p lies at place p % C, so under a window a slot is a ring.

Shapes: B slots, C places of a slot, R runs of T new tokens, H query heads, K key/value heads, G query heads of each,
M = T x G, E head size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from model.attention.dense import masked, reference
from model.attention.sinks import with_sinks
from model.decoding import dense, looped, mosaic, triton
from model.decoding.softmax import Reading, positions_in_ring
from model.kernel_checks import disagreement

KERNELS = {"looped": looped.attend, "dense": dense.attend, "triton": triton.attend, "mosaic": mosaic.attend}
CHECKED_LENGTH, CHECKED_WINDOW = 1100, 300  # they cross every kernel's blocks, and go round the ring


class KeysAndValues(NamedTuple):
    """One layer's cache."""

    keys: Array  # in the order of the kernel's entry in `CACHES`
    values_BKCE: Array


class PlainCache(NamedTuple):
    """Keys and values that are both held as (B, K, C, E), padded to a kernel's tiles."""

    block: int = looped.BLOCK  # C is a multiple of this
    lanes: int = 1  # and E of this

    def empty(self, slots: int, kv_heads: int, positions: int, head_dim: int, dtype: Any) -> tuple[Array, Array]:
        shape = (slots, kv_heads, positions + -positions % self.block, head_dim + -head_dim % self.lanes)
        return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)

    def write(
        self, k_BKCE: Array, v_BKCE: Array, index: tuple[Array, ...], k_RTKE: Array, v_RTKE: Array
    ) -> tuple[Array, Array]:
        padding = ((0, 0), (0, 0), (0, 0), (0, v_BKCE.shape[3] - v_RTKE.shape[3]))
        k_RTKE, v_RTKE = jnp.pad(k_RTKE, padding), jnp.pad(v_RTKE, padding)
        return k_BKCE.at[index].set(k_RTKE, mode="drop"), v_BKCE.at[index].set(v_RTKE, mode="drop")

    def read(self, k_KCE: Array, v_KCE: Array, dtype: Any) -> tuple[Array, Array]:
        return k_KCE, v_KCE


CACHES: dict[str, PlainCache | looped.BlockedCache] = {
    "looped": looped.BlockedCache(),
    "dense": PlainCache(),
    "triton": PlainCache(),
    "mosaic": PlainCache(mosaic.LARGEST_BLOCK, mosaic.LANES),
}


def empty(kernel: str, slots: int, kv_heads: int, positions: int, head_dim: int, dtype: Any) -> KeysAndValues:
    """An empty cache with room for at least `positions`, held as the kernel reads it."""
    return KeysAndValues(*CACHES[kernel].empty(slots, kv_heads, positions, head_dim, dtype))


def write(
    kernel: str, cache: KeysAndValues, k_RTKE: Array, v_RTKE: Array, slots_R: Array | None, positions_RT: Array
) -> KeysAndValues:
    """Write to the cache. Tokens at negative positions are left out. Without `slots`, run r has slot r."""
    _, heads, ring, _ = cache.values_BKCE.shape
    slots_R11 = (jnp.arange(len(positions_RT)) if slots_R is None else slots_R)[:, None, None]
    places_RT1 = jnp.where(positions_RT < 0, ring, positions_RT % ring)[..., None]
    # With an index for every axis but the last, XLA need not transpose the cache to scatter into it.
    index = (slots_R11, jnp.arange(heads), places_RT1)
    return KeysAndValues(*CACHES[kernel].write(cache.keys, cache.values_BKCE, index, k_RTKE, v_RTKE))


@jax.named_scope("attention")
def attend(
    kernel: str,
    window: int | None,
    softcap: float | None,
    q_RTHE: Array,
    cache: KeysAndValues,
    slots_R: Array | None,
    last_R: Array,
    sinks_H: Array | None = None,
) -> Array:
    """Attend to the cache.

    `last` is the position of each run's last token. The output at a negative position is finite, and no more.
    """
    (runs, tokens, heads, head_dim), kv_heads = q_RTHE.shape, cache.keys.shape[1]
    how = Reading(tokens, heads // kv_heads, head_dim**-0.5, window, softcap)
    q_RKME = q_RTHE.reshape(runs, tokens, kv_heads, -1, head_dim).swapaxes(1, 2).reshape(runs, kv_heads, -1, head_dim)
    slots_R = None if slots_R is None else jnp.minimum(slots_R, len(cache.keys) - 1)  # a run of padding has no slot
    out_RKME, log_total_RKM1 = KERNELS[kernel](how, q_RKME, *cache, slots_R, last_R)
    if sinks_H is not None:
        out_RKME *= with_sinks(log_total_RKM1, jnp.tile(sinks_H.reshape(kv_heads, -1, 1), (1, tokens, 1)))[0]
    out_RKTGE = out_RKME.astype(q_RTHE.dtype).reshape(runs, kv_heads, tokens, -1, head_dim)
    return out_RKTGE.swapaxes(1, 2).reshape(q_RTHE.shape)


@jax.named_scope("attention")
def attend_ahead(
    kernel: str,
    window: int | None,
    softcap: float | None,
    q_RTHE: Array,
    cache: KeysAndValues,
    slots_R: Array,
    positions_RT: Array,
    ahead_RT: Array,
) -> Array:
    """Attend to the cache, where a token also sees so many later ones, which must have been written.

    No kernel can do that, so this reads whole slots. It serves only prompts, whose images' tokens see each other.
    """
    head_dim, ring = q_RTHE.shape[-1], cache.values_BKCE.shape[2]

    def one_run(given: tuple[Array, ...]) -> Array:
        q_THE, slot, positions_T, ahead_T = given
        k_KCE, v_KCE = CACHES[kernel].read(cache.keys[slot], cache.values_BKCE[slot], q_THE.dtype)
        last_T1 = (positions_T + ahead_T)[:, None]
        keys_C = positions_in_ring(last_T1.max(), jnp.arange(ring), ring)
        is_visible_TC = (keys_C >= 0) & (keys_C <= last_T1) & (keys_C > positions_T[:, None] - (window or ring))
        k_KCE, v_KCE = k_KCE[..., :head_dim], v_KCE[..., :head_dim]
        return masked(q_THE[None], k_KCE[None], v_KCE[None], is_visible_TC[None, None], None, softcap)[0]

    return jax.lax.map(one_run, (q_RTHE, slots_R, positions_RT, ahead_RT))


def decoding_problem(
    kernel: str,
    heads: int,
    kv_heads: int,
    head_dim: int,
    windowed: bool,
    dtype: Any,
    softcap: float | None = None,
    has_sinks: bool = False,
    run: int = 16,
) -> str | None:
    """Compare a kernel with training's reference on this host's first device, for runs of `run` tokens and of one.

    Returns what is wrong, or None.
    """
    random, lasts_B = np.random.default_rng(0), np.array([CHECKED_LENGTH - 1, run + 2], np.int32)
    heads, kv_heads = heads // kv_heads * min(kv_heads, 2), min(kv_heads, 2)
    shapes = [(len(lasts_B), CHECKED_LENGTH, count, head_dim) for count in (heads, kv_heads, kv_heads)]
    q, k, v = (random.standard_normal(shape, "f").astype(dtype) for shape in shapes)
    sinks_H = jnp.array(2 + random.standard_normal(heads, "f")) if has_sinks else None
    window, cap = CHECKED_WINDOW if windowed else None, softcap and 1.0  # a cap that these scores reach
    positions = CHECKED_WINDOW + run if windowed else CHECKED_LENGTH
    index_L = np.arange(CHECKED_LENGTH, dtype=np.int32)
    held_BL = np.where((index_L <= lasts_B[:, None]) & (index_L > lasts_B[:, None] - positions), index_L, -1)

    def latest(x_BL: Any) -> Any:
        return x_BL[np.arange(len(lasts_B))[:, None], lasts_B[:, None] + np.arange(1 - run, 1)]

    @jax.jit
    def results(q_BTHE: Array, k: Array, v: Array, lasts_B: Array) -> list[Array]:
        cache = write(
            kernel, empty(kernel, len(k), kv_heads, positions, head_dim, dtype), k, v, None, jnp.array(held_BL)
        )
        slots_B = jnp.arange(len(k))[::-1]
        of_runs = attend(kernel, window, cap, q_BTHE[slots_B], cache, slots_B, lasts_B[slots_B], sinks_H)[slots_B]
        of_tokens = attend(kernel, window, cap, q_BTHE[:, -1:], cache, None, lasts_B, sinks_H)
        return [x.astype(jnp.float32) for x in (of_runs, of_tokens)]

    whole = jax.jit(reference, static_argnums=(4, 6))(q, k, v, np.ones(held_BL.shape, np.int32), window, sinks_H, cap)
    expected = latest(np.asarray(whole, np.float32))
    names, tolerance = ("output for a prompt", "output for a token"), 1e-4 if np.dtype(dtype) == np.float32 else 0.03
    return disagreement(lambda: results(latest(q), k, v, lasts_B), [expected, expected[:, -1:]], names, tolerance)
