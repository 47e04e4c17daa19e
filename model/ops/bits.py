"""Holding bfloat16 numbers as their bits, in a cache that a CPU writes a token at a time.

To write a part of a bfloat16 array, XLA converts all of it to float32 and back. It writes integers in place.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def as_bits(x: Array) -> Array:
    """Any other dtype than bfloat16 stays as it is."""
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x


def from_bits(held: Array, dtype: Any) -> Array:
    return held if held.dtype == dtype else lax.bitcast_convert_type(held, dtype)
