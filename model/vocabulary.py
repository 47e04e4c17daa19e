"""The embedding and the head, each split by vocabulary over all the devices that share a model copy.

These two matrices are never gathered. Tokens travel to them instead, a chunk at a time, so the logits of
a whole micro-batch never exist. Shapes: N this device's tokens, C a chunk of them, G that chunk from all
devices, V this device's part of the vocabulary, D hidden size.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from model import platforms
from model.architecture import Architecture
from model.dithering import dithered
from model.errors import ModelError
from model.ops.matmul import matmul
from model.ops.softcap import slope, softcapped
from model.sharding import VOCAB_AXES, any_in_lockstep, gather, own_part, scatter

NO_TOKEN = -1e30  # the logit of a row that only pads the vocabulary
LOOKED_UP_AT_ONCE = 4096  # every device briefly holds these tokens' vectors, and sorts them for the gradient


def _chunks(x_N: Array, chunk: int) -> Array:
    padded = jnp.pad(x_N, [(0, -len(x_N) % chunk)] + [(0, 0)] * (x_N.ndim - 1))
    return padded.reshape(-1, chunk, *x_N.shape[1:])


def _local_ids(ids: Array, weight_VD: Array) -> Array:
    """Ids as rows of this device's part of a table. Those that it does not hold are out of range."""
    own = ids - lax.axis_index(VOCAB_AXES) * len(weight_VD)
    return jnp.where(own < 0, len(weight_VD), own)


def _own_ids(weight_VD: Array) -> Array:
    return lax.axis_index(VOCAB_AXES) * len(weight_VD) + jnp.arange(len(weight_VD))


class TableShard(NamedTuple):
    """This device's rows of a table, and the T trained rows of an adapter that replace some, usually none."""

    weight_VD: Array
    token_ids_T: Array
    rows_TD: Array
    dither_key: Any = None

    def merged(self, dtype: Any) -> Array:
        weight_VD = dithered(self.weight_VD, self.dither_key, _own_ids(self.weight_VD)).astype(dtype)
        replaced = weight_VD.at[_local_ids(self.token_ids_T, weight_VD)]
        return replaced.set(self.rows_TD.astype(dtype), mode="drop")


def embed(table: TableShard, ids_N: Array, dtype: Any) -> Array:
    def look_up(ids: Array) -> Array:
        ids_G = gather(ids, VOCAB_AXES)
        rows_GD = table.weight_VD.at[_local_ids(ids_G, table.weight_VD)].get(mode="fill", fill_value=0)
        return scatter(dithered(rows_GD, table.dither_key, ids_G).astype(dtype), VOCAB_AXES)

    if len(ids_N) <= (chunk := max(1, LOOKED_UP_AT_ONCE // lax.axis_size(VOCAB_AXES))):
        x_ND = look_up(ids_N)
    else:
        x_ND = lax.map(look_up, _chunks(ids_N, chunk)).reshape(-1, table.weight_VD.shape[1])[: len(ids_N)]
    if not len(table.token_ids_T):
        return x_ND
    is_row_NT = ids_N[:, None] == table.token_ids_T
    return jnp.where(is_row_NT.any(1, keepdims=True), table.rows_TD[is_row_NT.argmax(1)].astype(dtype), x_ND)


def logits(hidden_GD: Array, head_VD: Array, architecture: Architecture, vocab_axis: int = 1) -> Array:
    """This device's part of the logits. The rows that only pad the vocabulary get no probability."""
    found = matmul("gd,vd->gv", hidden_GD, head_VD) if vocab_axis else matmul("vd,gd->vg", head_VD, hidden_GD)
    found = softcapped(found, architecture.logit_softcap)
    return jnp.where(jnp.expand_dims(_own_ids(head_VD) < architecture.vocab_size, 1 - vocab_axis), found, NO_TOKEN)


class ChunkValues(NamedTuple):
    """What a loss function finds in a chunk of logits, for this device's C tokens."""

    values: tuple[Array, ...]  # the log-probability comes first
    is_top: Array  # whether the likeliest token is the right one
    vjp: Callable[[tuple[Array, ...]], Array]  # from the values' cotangents to that of the logits


def own_tokens(x_G: Array) -> Array:
    return own_part(x_G.ravel(), VOCAB_AXES)


def of_all_devices(x_C: Array) -> Array:
    """A number for each of the chunk's G tokens, shaped to broadcast against its logits."""
    return jnp.expand_dims(gather(x_C, VOCAB_AXES), platforms.choices().vocab_axis)


def label_log_probs(logits: Array, labels_C: Array, _: None) -> ChunkValues:
    axis = platforms.choices().vocab_axis
    rows = jnp.arange(logits.shape[axis])
    label = _local_ids(of_all_devices(labels_C), rows)
    row_max = lax.pmax(logits.max(axis, keepdims=True), VOCAB_AXES)
    unnormalised, is_label = jnp.exp(logits - row_max), label == jnp.expand_dims(rows, 1 - axis)
    if platforms.target() == "cpu":
        picked = jnp.take_along_axis(logits, label, axis, mode="fill", fill_value=0)
    else:  # in the same pass over the logits as the total, which spares an accelerator a gather
        picked = jnp.where(is_label, logits, 0).sum(axis, keepdims=True)
    total, picked = lax.psum((unnormalised.sum(axis, keepdims=True), picked), VOCAB_AXES)

    def vjp(cotangents: tuple[Array, ...]) -> Array:
        d = of_all_devices(cotangents[0])
        return jnp.where(is_label, d, 0) - unnormalised * (d / total)

    return ChunkValues((own_tokens(picked - row_max - jnp.log(total)),), own_tokens(picked == row_max), vjp)


FromLogits = Callable[[Array, Array], dict[str, Array]]  # takes whole logits and labels, and gives a number a token


def names_from_logits(from_logits: FromLogits, vocab_size: int) -> tuple[str, ...]:
    """The names of the numbers that it gives, in order."""
    tokens = 3
    found = jax.eval_shape(
        from_logits, jax.ShapeDtypeStruct((tokens, vocab_size), jnp.float32), jax.ShapeDtypeStruct((tokens,), jnp.int32)
    )
    if not isinstance(found, dict) or any(getattr(each, "shape", None) != (tokens,) for each in found.values()):
        raise ModelError("from_logits must return a dict of arrays, each with one number for each row of its logits.")
    return tuple(sorted(found))


class WithFromLogits(NamedTuple):
    """The labels' log-probabilities, followed by what a user's function finds in the same logits."""

    from_logits: FromLogits
    vocab_size: int

    def __call__(self, logits: Array, labels_C: Array, _: None) -> ChunkValues:
        axis = platforms.choices().vocab_axis

        def further_values(logits: Array) -> tuple[Array, ...]:
            # Each device trades its part of all the tokens' logits for the whole of its own, which is no larger.
            whole = lax.all_to_all(logits, VOCAB_AXES, split_axis=1 - axis, concat_axis=axis, tiled=True)
            found = self.from_logits(jnp.moveaxis(whole, axis, 1)[:, : self.vocab_size], labels_C)
            return tuple(found[name].astype(jnp.float32) for name in sorted(found))

        plain = label_log_probs(logits, labels_C, None)
        further, further_vjp = jax.vjp(further_values, logits)

        def vjp(cotangents: tuple[Array, ...]) -> Array:
            return plain.vjp(cotangents[:1]) + further_vjp(cotangents[1:])[0]

        return ChunkValues((*plain.values, *further), plain.is_top, vjp)


class ChunkedLoss(NamedTuple):
    """A loss function of the logits, and how to apply it a chunk at a time."""

    architecture: Architecture
    loss_fn: Callable[[Array, Array, Any], ChunkValues]  # takes a chunk's logits, its labels and any teacher's head
    values: int  # how many it gives for each token
    # The backward pass computes the logits again, unless the loss is the sum of the values, or a multiple of it that is
    # the same on every device. The gradient is then taken in the forward pass, while the logits are at hand.
    has_uniform_gradient: bool


@jax.named_scope("head")
def token_values(
    loss: ChunkedLoss,
    hidden_ND: Array,
    table: TableShard,
    labels_N: Array,
    teacher_head: Any,
    wanted_N: Array,
    chunk: int,
) -> tuple[list[Array], Array]:
    """The `values` and `is_top` of each wanted token. The others get 0 and false, and cost no head matmul."""
    order = jnp.argsort(~wanted_N, stable=True)
    places = jnp.where(wanted_N, wanted_N.cumsum(), wanted_N.sum() + (~wanted_N).cumsum()) - 1
    hidden, labels = _chunks(_permuted(hidden_ND, order, places), chunk), _chunks(labels_N[order], chunk)
    found = _chunked(loss, hidden, table, labels, teacher_head, wanted_N.sum())
    values, is_top_N = jax.tree.map(lambda x: x.reshape(-1)[: len(order)], found)
    return [_permuted(each_N, places, order) for each_N in values], is_top_N[places]


@jax.custom_vjp
def _permuted(x_N: Array, order: Array, inverse: Array) -> Array:
    """`x` in this order. Its derived gradient would be a scatter, which takes a TPU minutes to compile."""
    return x_N[order]


_permuted.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, d: (d[inverse], None, None))


def _over_chunks(
    loss: ChunkedLoss,
    hidden: Array,
    table: TableShard,
    labels: Array,
    teacher_head: Any,
    wanted_count: Array,
    d_values: tuple[Array, ...] | None,
) -> tuple[Any, tuple[Array, ...]]:
    """The values of the first `wanted_count` tokens and, given their cotangents, the gradients of hidden and table."""
    architecture, head = loss.architecture, table.merged(hidden.dtype)
    chunks, chunk = shape = hidden.shape[:2]
    is_wanted = jnp.arange(chunks * chunk).reshape(shape) < wanted_count
    axis = platforms.choices().vocab_axis
    axes = "gv" if axis else "vg"

    def one_chunk(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, i, results, gradients = state
        hidden_GD = gather(hidden[i], VOCAB_AXES)
        chunk_logits = logits(hidden_GD, head, architecture, axis)
        found = loss.loss_fn(chunk_logits, labels[i], teacher_head)
        results = jax.tree.map(lambda whole, x_C: whole.at[i].set(x_C), results, (found.values, found.is_top))
        if d_values is not None:
            d_capped = found.vjp(tuple(jnp.where(is_wanted[i], each[i], 0) for each in d_values))
            d_logits = (d_capped * slope(chunk_logits, architecture.logit_softcap)).astype(head.dtype)
            d_of_rows = jnp.take(d_logits, _local_ids(table.token_ids_T, head), axis, mode="fill", fill_value=0)
            d_hidden_CD = scatter(matmul(f"{axes},vd->gd", d_logits, head), VOCAB_AXES)
            d_hidden, d_weight, d_rows = gradients
            gradients = (
                d_hidden.at[i].set(d_hidden_CD.astype(hidden.dtype)),
                d_weight + matmul(f"{axes},gd->vd", d_logits, hidden_GD),  # XLA drops this for a frozen table
                d_rows + matmul(f"{axes},gd->vd", d_of_rows, hidden_GD),
            )
        return any_in_lockstep(wanted_count > (i + 1) * chunk), i + 1, results, gradients

    zeros = (jnp.zeros_like(hidden), jnp.zeros(head.shape), jnp.zeros(table.rows_TD.shape))
    nothing = ((jnp.zeros(shape),) * loss.values, jnp.zeros(shape, bool))
    start: tuple[Any, ...] = (jnp.bool_(True), jnp.int32(0), nothing, () if d_values is None else zeros)
    *_, (values, is_top), gradients = lax.while_loop(lambda state: state[0], one_chunk, start)
    return (tuple(jnp.where(is_wanted, each, 0) for each in values), is_wanted & is_top), gradients


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    loss: ChunkedLoss, hidden: Array, table: TableShard, labels: Array, teacher_head: Any, wanted_count: Array
) -> Any:
    return _over_chunks(loss, hidden, table, labels, teacher_head, wanted_count, None)[0]


def _forward(loss: ChunkedLoss, *inputs: Any) -> tuple[Any, Any]:
    hidden, table, labels, teacher_head, wanted_count = inputs
    unit = (jnp.ones(hidden.shape[:2]),) if loss.has_uniform_gradient else None
    found, gradients = _over_chunks(loss, hidden, table, labels, teacher_head, wanted_count, unit)
    return found, (inputs, gradients)


def _backward(loss: ChunkedLoss, saved: Any, cotangents: tuple[tuple[Array, ...], Any]) -> tuple[Any, ...]:
    (hidden, table, labels, teacher_head, wanted_count), gradients = saved
    d_values, _ = cotangents
    if loss.has_uniform_gradient:
        d_log_probs = d_values[0]  # the same for every token, so the first one's scales them all
        d_hidden, d_weight, d_rows = ((each * d_log_probs[0, 0]).astype(each.dtype) for each in gradients)
    else:
        d_hidden, d_weight, d_rows = _over_chunks(loss, hidden, table, labels, teacher_head, wanted_count, d_values)[1]
    return d_hidden, TableShard(d_weight.astype(table.weight_VD.dtype), None, d_rows), None, None, None  # type: ignore[arg-type]


_chunked.defvjp(_forward, _backward)
