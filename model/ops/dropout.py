"""Any block of a row's dropout mask, at the cost of that block alone."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import threefry_2x32

MANTISSA_BITS = 23


def kept(key: Array, kept_share: float, tokens_T: Array, features_I: Array, width: int) -> Array:
    """Those rows and columns of `jax.random.bernoulli(key, kept_share, (length, width))`, for any length."""
    places_TI = tokens_T.astype(jnp.uint32)[:, None] * width + features_I.astype(jnp.uint32)
    high, low = threefry_2x32(jax.random.key_data(key), jnp.stack([jnp.zeros_like(places_TI), places_TI]))
    return ((high ^ low) >> (32 - MANTISSA_BITS)).astype(jnp.float32) / 2**MANTISSA_BITS < kept_share
