"""The gated MLP. Shapes: B rows, L length, S this device's part of it, D hidden size, C chunks of T tokens."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from model.layers.basics import Context, Dropout, Linear, Parts, project_each
from model.sharding import RULES, gather

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def gated(activation: str, gate: Array, x: Array) -> Array:
    return (ACTIVATIONS[activation](gate.astype(jnp.float32)) * x).astype(gate.dtype)


class GatedMLP(nnx.Module):
    """A gated MLP: SwiGLU or, with GELU, GeGLU."""

    def __init__(self, parts: Parts, prefix: str = "") -> None:
        self.activation, self.prefix = parts.architecture.activation, prefix
        self.gate, self.up = Linear(f"{prefix}gate", parts), Linear(f"{prefix}up", parts)
        self.down = Linear(f"{prefix}down", parts, row_parallel=True)

    def _hidden(self, x_BLD: Array, context: Context) -> Array:
        linears = {f"{self.prefix}gate": self.gate, f"{self.prefix}up": self.up}
        return gated(self.activation, *project_each(linears, [1, 1], x_BLD, context))

    def _in_chunks(self, x_BLD: Array, context: Context) -> Array:
        """The wide activations exist for one chunk at a time, in the backward pass too, which computes them again."""
        (rows, length, hidden), chunks = x_BLD.shape, context.execution.mlp_chunks
        padding = -length % chunks
        x_CBTD = jnp.pad(x_BLD, ((0, 0), (0, padding), (0, 0))).reshape(rows, chunks, -1, hidden).swapaxes(0, 1)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one_chunk(given: tuple[Array, Array]) -> Array:
            (start, x_BTD), dropout = given, context.dropout
            here = context._replace(dropout=dropout and Dropout(dropout.keys_B, dropout.start + start))
            return self.down.product(self._hidden(x_BTD, here), here)

        def all_chunks() -> Array:
            return lax.map(one_chunk, (jnp.arange(chunks) * x_CBTD.shape[2], x_CBTD))

        # The condition always holds. Outside a branch, XLA fills every layer's loop buffers at the program's start.
        y_CBTD = lax.cond(context.positions_BL.max() >= -1, all_chunks, lambda: x_CBTD)
        return self.down.completed(y_CBTD.swapaxes(0, 1).reshape(rows, -1, hidden)[:, :length])

    def __call__(self, x_BSD: Array, context: Context) -> Array:
        x_BLD = gather(x_BSD, RULES["sequence_parallel"], axis=1)
        if context.execution.mlp_chunks > 1:
            return self._in_chunks(x_BLD, context)
        return self.down(self._hidden(x_BLD, context), context)
