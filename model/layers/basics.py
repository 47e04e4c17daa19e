"""Norms and projections, of which every block is made.

Shapes: B rows, L length, I inputs, O outputs, N tokens, R rank.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from model import platforms
from model.architecture import Architecture
from model.config import LayerKind
from model.execution import Execution
from model.lora import Adapter, lora_a_name
from model.ops.dropout import kept
from model.ops.eight_bit import EightBit, project_in_eight_bits
from model.ops.matmul import project, project_several
from model.ops.quantize import expand
from model.sharding import RULES, own_part, scatter
from model.specs import plain_name
from model.variables import Variables, Weights, value_of

# Stored runs depend on these numbers, so they never change. Other projections are told apart by their names.
DROPOUT_STREAMS = {"query": 0, "key": 1, "value": 2, "output": 3, "gate": 4, "up": 5, "down": 6}
DROPOUT_STRIDE = 7


class AttentionBackend(Protocol):
    """How tokens reach earlier ones: within a packed row, or through sampling's cache. All return the next `cache`."""

    def attend(self, context: "Context", q: Array, k: Any, v: Any, sinks_H: Any, cache: Any) -> tuple[Array, Any]:
        """Attend to this token and earlier ones. A layer that borrows its keys and values passes none."""

    def recur(self, context: "Context", step: Callable[..., Any], inputs: Any, cache: Any) -> tuple[Array, Any]:
        """Run `step(inputs, positions, state or None) -> (output, state)`, on inputs of (sequences, length, ...)."""

    def routed(self, context: "Context", choices_NK: Array, shares_NE: Array, cache: Any) -> Any:
        """Take note of each token's experts, and of its probability of every expert."""


class Dropout(NamedTuple):
    """What dropout's masks are drawn from.

    A mask follows from the row, layer and projection alone, so it is the same under every layout.
    """

    keys_B: Array  # one for each row
    start: Array  # where in their row the tokens at hand begin


class Context(NamedTuple):
    """What a layer reads beside its input and its weights."""

    layer: Array
    kind: LayerKind
    execution: Execution
    positions_BL: Array  # negative on padding that a mixture must not route
    cos_sin: tuple[Array, Array] | None
    backend: AttentionBackend
    dropout: Dropout | None
    arrays: Weights  # all of this layer's, among them matrices that stand for several projections, such as `gate+up`


class Parts(NamedTuple):
    """What modules are built from."""

    architecture: Architecture
    variables: Variables
    adapter: Adapter

    def norm(self, name: str, mesh_axes: tuple[str, ...] = ()) -> "RMSNorm | None":
        spec = self.architecture.weights.get(name)
        return RMSNorm(self.variables[name], self.architecture.norm_eps, spec.is_offset, mesh_axes) if spec else None


def normalised(x: Array, eps: float, mesh_axes: tuple[str, ...] = ()) -> Array:
    """RMS normalisation, in float32. `mesh_axes` are those that split the features."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(lax.pmean(jnp.mean(wide * wide, axis=-1, keepdims=True), mesh_axes) + eps)


class RMSNorm(nnx.Module):
    def __init__(self, scale: nnx.Variable, eps: float, is_offset: bool, mesh_axes: tuple[str, ...]) -> None:
        self.scale, self.eps, self.is_offset, self.mesh_axes = scale, eps, is_offset, mesh_axes

    def __call__(self, x: Array) -> Array:
        scale = 1 + self.scale[...] if self.is_offset else self.scale[...]
        return (normalised(x, self.eps, self.mesh_axes) * scale).astype(x.dtype)


def maybe_norm(norm: RMSNorm | None, x: Array) -> Array:
    return x if norm is None else norm(x)


class Linear(nnx.Module):
    """A projection, with a weight of (outputs, inputs) or its quantised codes, and perhaps a bias and an adapter.

    As in Megatron, tensor parallelism splits its outputs or, if it is `row_parallel`, its inputs.
    """

    def __init__(self, name: str, parts: Parts, row_parallel: bool = False) -> None:
        architecture, variables, adapter = parts
        self.name, self.row_parallel, self.lora_a_name = name, row_parallel, lora_a_name(architecture, name)
        self.weight, self.bias = variables.get(name), variables.get(f"{name}_bias")
        self.codes, self.scales = variables.get(f"{name}_codes"), variables.get(f"{name}_scales")
        self.lora_a, self.lora_b = variables.get(f"{name}_lora_a"), variables.get(f"{name}_lora_b")
        self.lora_scale, self.lora_dropout = adapter.scale, adapter.dropout

    @property
    def is_adapted(self) -> bool:
        return value_of(self.lora_b) is not None

    def drops(self, context: Context) -> bool:
        return context.dropout is not None and self.lora_dropout > 0

    def from_low_rank(self, low_NR: Array) -> Array:
        """The adapter's output, from the product with its A.

        A remat policy may keep `low`. It is small, and computing it again would read all of the input.
        """
        return project(checkpoint_name(low_NR, "low_rank"), value_of(self.lora_b) * self.lora_scale)

    def _dropped(self, x_BLI: Array, context: Context) -> Array:
        dropout = context.dropout
        assert dropout
        axes, kept_share = RULES["heads"] if self.row_parallel else (), 1 - self.lora_dropout
        owner, width = self.lora_a_name.removesuffix("_lora_a"), x_BLI.shape[2] * lax.axis_size(axes)
        tokens_L, features_I = dropout.start + jnp.arange(x_BLI.shape[1]), own_part(jnp.arange(width), axes)

        def mask(key: Array) -> Array:
            key = jax.random.fold_in(key, context.layer * DROPOUT_STRIDE + DROPOUT_STREAMS.get(owner, 0))
            key = key if owner in DROPOUT_STREAMS else jax.random.fold_in(key, zlib.crc32(owner.encode()))
            return kept(key, kept_share, tokens_L, features_I, width)

        return jnp.where(jax.vmap(mask)(dropout.keys_B), x_BLI / kept_share, 0)

    def add_bias(self, y: Array) -> Array:
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)

    def matrix(self, dtype: Any) -> Array:
        if (weight_OI := value_of(self.weight)) is not None:
            return weight_OI
        return expand(value_of(self.codes), value_of(self.scales), dtype, platforms.choices().table_lookups)

    def _base_product(self, x_NI: Array, context: Context) -> Array:
        if dtype := context.execution.matmul_dtype:
            how = EightBit(dtype, RULES["heads"], self.row_parallel)
            return project_in_eight_bits(how, x_NI, self.matrix(x_NI.dtype))
        return project(x_NI, self.matrix(x_NI.dtype))

    def product(self, x_BLI: Array, context: Context) -> Array:
        """The projection without its bias. If it is `row_parallel`, this device's term of the sum."""
        x_NI = x_BLI.reshape(-1, x_BLI.shape[-1])
        y_NO = self._base_product(x_NI, context)
        if self.is_adapted:
            dropped_NI = self._dropped(x_BLI, context).reshape(x_NI.shape) if self.drops(context) else x_NI
            y_NO += self.from_low_rank(project(dropped_NI, context.arrays[self.lora_a_name]))
        return y_NO.reshape(*x_BLI.shape[:-1], -1)

    def completed(self, product_BLO: Array) -> Array:
        y = scatter(product_BLO, RULES["sequence_parallel"], axis=1) if self.row_parallel else product_BLO
        return self.add_bias(checkpoint_name(y, plain_name(self.name)))  # the name by which a remat policy keeps it

    def __call__(self, x_BLI: Array, context: Context) -> Array:
        return self.completed(self.product(x_BLI, context))


def _with_one_lora_a(linears: list[Linear], x_NI: Array, context: Context) -> list[Array]:
    """Apply several projections in one matmul.

    With their adapters' A's one above the other, x is read once for all, and its gradient written once.
    """
    firsts = list(dict.fromkeys(linear.lora_a_name for linear in linears if linear.is_adapted))
    a_RI = jnp.concatenate([context.arrays[name] for name in firsts])
    low_NR, *bases = project_several(x_NI, (a_RI, *(linear.matrix(x_NI.dtype) for linear in linears)))
    lows = dict(zip(firsts, jnp.split(low_NR, len(firsts), axis=1), strict=True))
    each = zip(linears, bases, strict=True)
    return [y + linear.from_low_rank(lows[linear.lora_a_name]) if linear.is_adapted else y for linear, y in each]


def _with_joined_factors(linears: list[Linear], a_RI: Array, b_OR: Array, x_NI: Array) -> list[Array]:
    """Apply projections whose A's are joined, and whose B's `model.sampling.layers` has joined along a diagonal."""
    bases = [project(x_NI, linear.matrix(x_NI.dtype)) for linear in linears]
    parts = jnp.split(project(project(x_NI, a_RI), b_OR), np.cumsum([y.shape[1] for y in bases[:-1]]), axis=1)
    # A GPU would make a sum in bfloat16 part of the matmul, and would have to copy each part out first.
    return [(y.astype(jnp.float32) + part).astype(y.dtype) for y, part in zip(bases, parts, strict=True)]


def _project_adapted(linears: Mapping[str, Linear], x_BLI: Array, context: Context) -> list[Array]:
    members, x_NI = list(linears.values()), x_BLI.reshape(-1, x_BLI.shape[-1])
    a_RI, b_OR = (context.arrays.get(f"{'+'.join(linears)}_lora_{factor}") for factor in "ab")
    if a_RI is None or b_OR is None:
        products = _with_one_lora_a(members, x_NI, context)
    else:
        products = _with_joined_factors(members, a_RI, b_OR, x_NI)
    return [linear.completed(y.reshape(*x_BLI.shape[:2], -1)) for linear, y in zip(members, products, strict=True)]


def project_each(linears: Mapping[str, Linear], widths: Sequence[int], x_BLI: Array, context: Context) -> list[Array]:
    """Several projections of one input, by one matmul if their weights were fused. Only the widths' ratios matter."""
    # Under dropout, or in 8 bits, the matmuls have different inputs. A user's own module is called as it is.
    are_alike = all(type(each) is Linear and not each.drops(context) for each in linears.values())
    if are_alike and not context.execution.matmul_dtype and sum(each.is_adapted for each in linears.values()) > 1:
        return _project_adapted(linears, x_BLI, context)
    if len(linears) == 1 or (weight_OI := context.arrays.get("+".join(linears))) is None:
        return [linear(x_BLI, context) for linear in linears.values()]
    y_NO = checkpoint_name(project(x_BLI.reshape(-1, x_BLI.shape[-1]), weight_OI), plain_name(next(iter(linears))))
    # Shards were concatenated and then gathered, so each fsdp device's outputs hold a part of each projection.
    by_device = y_NO.reshape(*x_BLI.shape[:2], lax.axis_size(RULES["fsdp"]), -1)
    parts = jnp.split(by_device, np.cumsum(widths[:-1]) * by_device.shape[-1] // sum(widths), axis=3)
    return [linear.add_bias(y.reshape(*x_BLI.shape[:2], -1)) for linear, y in zip(linears.values(), parts, strict=True)]
