"""The attention block.

Shapes: B rows, L length, S this device's part of the length, D hidden size, H query heads, K key/value heads,
E head size.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from model.config import QUERY_KEY_VALUE
from model.layers.basics import Context, Linear, Parts, RMSNorm, maybe_norm, normalised, project_each
from model.ops.rope import rotate
from model.sharding import RULES, gather
from model.variables import value_of


class Attention(nnx.Module):
    def __init__(self, parts: Parts, prefix: str = "") -> None:
        self.architecture, self.prefix = parts.architecture, prefix
        self.query, self.key, self.value = (Linear(prefix + name, parts) for name in QUERY_KEY_VALUE)
        self.output = Linear(f"{prefix}output", parts, row_parallel=True)
        self.sinks = parts.variables.get("attention_sinks")
        split = RULES["heads"] if parts.architecture.qk_norm_spans_heads else ()
        self.query_norm, self.key_norm = (parts.norm(f"{prefix}{name}_norm", split) for name in ("query", "key"))

    def _prepared(self, x_BLHE: Array, norm: RMSNorm | None, context: Context, scale: Any = None) -> Array:
        """Queries or keys: normalised, scaled and rotated."""
        shape, dtype = x_BLHE.shape, x_BLHE.dtype
        x_BLHE = maybe_norm(norm, x_BLHE.reshape(*shape[:2], -1) if self.architecture.qk_norm_spans_heads else x_BLHE)
        x_BLHE = x_BLHE.reshape(shape) if scale is None else x_BLHE.reshape(shape).astype(jnp.float32) * scale
        if context.cos_sin is None:
            return x_BLHE.astype(dtype)
        return rotate(x_BLHE, context.cos_sin, self.architecture.rope_interleaved, dtype)

    def _query_scale(self, head_dim: int, positions_BL: Array) -> Any:
        """The factor on the queries, if any.

        Every kernel divides scores by sqrt(head_dim), so any other scale is put on the queries.
        """
        stated, scaling = self.architecture.attention_scale, self.architecture.rope_scaling
        scale = None if stated is None else stated * head_dim**0.5
        if not (scaling and scaling.llama_4_scaling_beta):
            return scale
        spans_BL11 = positions_BL.clip(0)[..., None, None] // scaling.original_positions
        return (scale or 1) * (1 + scaling.llama_4_scaling_beta * jnp.log1p(spans_BL11))

    def __call__(self, x_BSD: Array, cache: Any, context: Context) -> tuple[Array, Any]:
        architecture, x_BLD = self.architecture, gather(x_BSD, RULES["sequence_parallel"], axis=1)
        (rows, length, _), (kv_heads, head_dim) = x_BLD.shape, architecture.kv_shape(context.kind.mixer)
        if context.kind.borrows_kv:
            count = 1  # only the queries are projected
        elif self.prefix and architecture.global_keys_are_values:
            count = 2  # the keys are also the values
        else:
            count = 3
        linears = dict(
            zip(
                [self.prefix + name for name in QUERY_KEY_VALUE[:count]],
                (self.query, self.key, self.value),
                strict=False,
            )
        )
        query_size = 2 * head_dim if architecture.attention_gate else head_dim
        widths = [architecture.heads * query_size, kv_heads * head_dim, kv_heads * head_dim]
        queries, *others = project_each(linears, widths[:count], x_BLD, context)

        q_BLHE, gate_BLHE = jnp.split(queries.reshape(rows, length, -1, query_size), [head_dim], axis=-1)
        q_BLHE = self._prepared(q_BLHE, self.query_norm, context, self._query_scale(head_dim, context.positions_BL))
        k_BLKE = v_BLKE = None
        if others:
            keys, values = (x.reshape(rows, length, -1, head_dim) for x in (others[0], others[-1]))
            k_BLKE = self._prepared(keys, self.key_norm, context)
            v_BLKE = normalised(values, architecture.norm_eps).astype(keys.dtype) if architecture.value_norm else values
        if others and not (architecture.qk_norm or architecture.value_norm or architecture.attention_gate):
            # The backward pass needs nothing of how these were made, so they are saved in the projections' place.
            q_BLHE, k_BLKE, v_BLKE = map(checkpoint_name, (q_BLHE, k_BLKE, v_BLKE), QUERY_KEY_VALUE)
        attended, cache = context.backend.attend(context, q_BLHE, k_BLKE, v_BLKE, value_of(self.sinks), cache)
        if architecture.attention_gate:
            attended = (attended * jax.nn.sigmoid(gate_BLHE.astype(jnp.float32))).astype(attended.dtype)
        return self.output(attended.reshape(rows, length, -1), context), cache
