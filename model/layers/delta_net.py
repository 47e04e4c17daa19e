"""The gated delta net, which takes attention's place in most of Qwen 3.5's layers.

Shapes: B rows, L length, S this device's part of the length, D hidden size, H value heads, E key size, F value size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from model.config import DELTA_QUERY_KEY_VALUE, DeltaNetSizes
from model.delta_rule import DeltaInputs, chained_delta_rule, convolve, delta_rule
from model.delta_rule.states import Arithmetic
from model.layers.basics import Context, Linear, Parts, maybe_norm, project_each
from model.sharding import RULES, gather, own_part

UNIT_LENGTH_EPS = 1e-6


class State(NamedTuple):
    """What later tokens need of earlier ones. Tensor parallelism splits the axis after the rows."""

    recent_BCW: Array  # the last inputs of the queries', keys' and values' convolutions, side by side
    matrix_BHFE: Array  # decoding sums over the keys. With that axis anywhere else, a GPU would copy it to put it last.


def empty_state(sizes: DeltaNetSizes, rows: int, dtype: Any, parts: int = 1) -> State:
    keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
    recent = jnp.zeros((rows, (2 * keys + values) // parts, sizes.conv_width - 1), dtype)
    return State(recent, jnp.zeros((rows, sizes.value_heads // parts, sizes.value_dim, sizes.key_dim)))


class DeltaNet(nnx.Module):
    def __init__(self, parts: Parts, sizes: DeltaNetSizes) -> None:
        self.sizes, variables = sizes, parts.variables
        self.query, self.key, self.value = (Linear(name, parts) for name in DELTA_QUERY_KEY_VALUE)
        self.query_conv, self.key_conv, self.value_conv = (variables[f"{name}_conv"] for name in DELTA_QUERY_KEY_VALUE)
        self.gate, self.strength, self.step = (Linear(f"delta_{name}", parts) for name in ("gate", "strength", "step"))
        self.step_offset, self.log_rate = variables["delta_step_offset"], variables["delta_log_rate"]
        self.norm = parts.norm("delta_norm")
        self.output = Linear("delta_output", parts, row_parallel=True)

    def _recur(
        self,
        kernel: str,
        inputs: tuple[Array, ...],
        positions_BL: Array,
        state: State | None,
        split: tuple[str, ...] = (),
        follows_B: Array | None = None,
    ) -> tuple[Array, State]:
        """Run the convolutions and the delta rule.

        `split` are the mesh axes that split the inputs' heads further than the weights'.

        A row that `follows` goes on from the row before it, and not from its own `state`.
        """
        (*projected, beta_BLH, dt_BLH), sizes = inputs, self.sizes
        (rows, length, heads), dtype = dt_BLH.shape, dt_BLH.dtype
        state = state or empty_state(sizes, rows, dtype, lax.axis_size(RULES["heads"] + split))
        weights = (self.query_conv, self.key_conv, self.value_conv, self.log_rate, self.step_offset)
        *convolutions, log_rate_H, step_offset_H = (own_part(weight[...], split) for weight in weights)

        def convolved(x_BLC: Array, taps_CW: Array, recent_BCW: Array) -> tuple[Array, Array]:
            earlier_BWC = recent_BCW.mT
            if follows_B is not None:
                above_BWC = jnp.roll(x_BLC[:, length - earlier_BWC.shape[1] :], 1, axis=0)
                earlier_BWC = jnp.where(follows_B[:, None, None], above_BWC, earlier_BWC)
            return convolve(x_BLC, taps_CW, positions_BL, earlier_BWC)

        earlier = jnp.split(state.recent_BCW, np.cumsum([x.shape[2] for x in projected[:-1]]), axis=1)
        mixed, recent = zip(*map(convolved, projected, convolutions, earlier), strict=True)
        queries, keys, values = map(jax.nn.silu, mixed)

        def unit_heads(x: Array) -> Array:
            x = x.reshape(rows, length, -1, sizes.key_dim)
            x *= lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + UNIT_LENGTH_EPS)
            return jnp.repeat(x, sizes.value_heads // sizes.key_heads, axis=2)

        ready = DeltaInputs(
            unit_heads(queries) * sizes.key_dim**-0.5,
            unit_heads(keys),
            values.reshape(rows, length, heads, -1),
            -jnp.exp(log_rate_H) * jax.nn.softplus(dt_BLH + step_offset_H),
            jax.nn.sigmoid(beta_BLH.astype(jnp.float32)),
            positions_BL <= 0,
        )
        how = Arithmetic(kernel, is_exact=dtype == jnp.float32)
        if follows_B is None:
            out_BLHF, matrix_BHEF = delta_rule(how, ready, state.matrix_BHFE.mT)
        else:
            out_BLHF, matrix_BHEF = chained_delta_rule(how, ready, state.matrix_BHFE.mT, follows_B)
        return out_BLHF, State(jnp.concatenate(recent, axis=2).mT, matrix_BHEF.mT)

    def __call__(self, x_BSD: Array, cache: Any, context: Context) -> tuple[Array, Any]:
        x_BLD, sizes = gather(x_BSD, RULES["sequence_parallel"], axis=1), self.sizes
        linears = dict(zip(DELTA_QUERY_KEY_VALUE, (self.query, self.key, self.value), strict=True))
        keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
        projected = project_each(linears, [keys, keys, values], x_BLD, context)
        inputs = (*projected, self.strength(x_BLD, context), self.step(x_BLD, context))
        recurrence = functools.partial(self._recur, context.execution.kernels.delta_rule)
        out_BLHF, cache = context.backend.recur(context, recurrence, inputs, cache)
        gate = jax.nn.silu(self.gate(x_BLD, context).astype(jnp.float32))
        return self.output(
            (maybe_norm(self.norm, out_BLHF).reshape(gate.shape) * gate).astype(x_BLD.dtype), context
        ), cache
