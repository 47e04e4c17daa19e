"""Makes a CPU round the operands of float32 matmuls as an accelerator does. Its own are exact at every precision."""

import contextlib

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir

Precision, Algorithm = lax.Precision, lax.DotAlgorithmPreset
# The bits of mantissa that are kept. Three passes in bfloat16 hold each operand as the sum of two such numbers.
MANTISSA_BITS = {
    "tpu": {Precision.DEFAULT: 7, Precision.HIGH: 15, Algorithm.BF16_BF16_F32_X3: 15},
    "gpu": {Precision.DEFAULT: 10, Precision.HIGH: 10, Algorithm.BF16_BF16_F32_X3: 15},
}


@contextlib.contextmanager
def rounding_as(platform):
    rules = mlir._platform_specific_lowerings["cpu"]
    exact = rules[lax.dot_general_p]

    def lower(context, *operands, precision, **parameters):
        asked = precision[0] if isinstance(precision, tuple) else precision or Precision.DEFAULT
        bits = MANTISSA_BITS[platform].get(asked, 23)

        def rounded(*operands):
            return [lax.reduce_precision(x, 8, bits) if x.dtype == jnp.float32 else x for x in operands]

        operands = mlir.lower_fun(rounded)(context.replace(avals_out=context.avals_in), *operands)
        return exact.rule(context, *operands, precision=None, **parameters)

    mlir.register_lowering(lax.dot_general_p, lower, platform="cpu")
    jax.clear_caches()
    try:
        yield
    finally:
        rules[lax.dot_general_p] = exact
        jax.clear_caches()
