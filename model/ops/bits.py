"""Holding bfloat16 numbers as their bits, in a cache that a CPU writes a token at a time.

To write a part of a bfloat16 array, XLA converts all of it to float32 and back. It writes integers in place.
"""

import jax.numpy as jnp
from jax import Array, lax


def as_bits(x: Array) -> Array:
    """Any other dtype than bfloat16 stays as it is."""
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def as_float32(held: Array) -> Array:
    """The numbers that are held. A bfloat16 is the upper half of a float32, and shifting is quicker than converting."""
    if held.dtype == jnp.uint16:
        return lax.bitcast_convert_type(held.astype(jnp.uint32) << 16, jnp.float32)
    return held.astype(jnp.float32)
