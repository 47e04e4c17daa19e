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


class Judgement(NamedTuple):
    """Of a chunk of logits. Its arrays have a number for each of the G tokens, shaped to broadcast against those."""

    value: Array
    is_top: Array  # whether the likeliest token is the right one
    pull: Callable[[Array], Array]  # from the value's cotangent to that of the logits


def label_log_probs(scores: Array, labels_C: Array, _: None) -> Judgement:
    axis = platforms.choices().vocab_axis
    rows = jnp.arange(scores.shape[axis])
    label = _local_ids(_of_all_devices(labels_C), rows)
    peak = lax.pmax(scores.max(axis, keepdims=True), VOCAB_AXES)
    odds, is_label = jnp.exp(scores - peak), label == jnp.expand_dims(rows, 1 - axis)
    if platforms.target() == "cpu":
        picked = jnp.take_along_axis(scores, label, axis, mode="fill", fill_value=0)
    else:  # in the same pass over the logits as the total, which spares an accelerator a gather
        picked = jnp.where(is_label, scores, 0).sum(axis, keepdims=True)
    total, picked = lax.psum((odds.sum(axis, keepdims=True), picked), VOCAB_AXES)

    def pull(d: Array) -> Array:
        return jnp.where(is_label, d, 0) - odds * (d / total)

    return Judgement(picked - peak - jnp.log(total), picked == peak, pull)


def _of_all_devices(x_C: Array) -> Array:
    return jnp.expand_dims(gather(x_C, VOCAB_AXES), platforms.choices().vocab_axis)


class Judging(NamedTuple):
    architecture: Architecture
    judge: Callable[[Array, Array, Any], Judgement]  # of a chunk's logits, its labels and what all chunks share
    # The backward pass computes the logits again, unless the loss is the sum of the values, or a multiple of it that is
    # the same on every device. The gradient is then taken in the forward pass, while the logits are at hand.
    loss_is_their_sum: bool


@jax.named_scope("head")
def judged(
    how: Judging, hidden_ND: Array, table: TableShard, labels_N: Array, shared: Any, wanted_N: Array, chunk: int
) -> tuple[Array, Array]:
    """The `value` and `is_top` of each wanted token. The others get 0 and false, and cost no head matmul."""
    order = jnp.argsort(~wanted_N, stable=True)
    places = jnp.where(wanted_N, wanted_N.cumsum(), wanted_N.sum() + (~wanted_N).cumsum()) - 1
    hidden, labels = _chunks(_permuted(hidden_ND, order, places), chunk), _chunks(labels_N[order], chunk)
    values_N, is_top_N = (
        x.reshape(-1)[: len(order)] for x in _judged(how, hidden, table, labels, shared, wanted_N.sum())
    )
    return _permuted(values_N, places, order), is_top_N[places]


@jax.custom_vjp
def _permuted(x_N: Array, order: Array, inverse: Array) -> Array:
    """Its derived gradient would be a scatter, which takes a TPU minutes to compile."""
    return x_N[order]


_permuted.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, d: (d[inverse], None, None))


def _over_chunks(
    how: Judging, hidden: Array, table: TableShard, labels: Array, shared: Any, wanted: Array, d_values: Array | None
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    """`judged` for the first `wanted` tokens and, given their cotangent, the gradients of hidden and table."""
    architecture, head, (_, chunk) = how.architecture, table.merged(hidden.dtype), (shape := hidden.shape[:2])
    is_wanted = jnp.arange(len(hidden) * chunk).reshape(shape) < wanted
    axis = platforms.choices().vocab_axis
    axes = "gv" if axis else "vg"

    def one_chunk(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, i, results, gradients = state
        hidden_GD = gather(hidden[i], VOCAB_AXES)
        scores = logits(hidden_GD, head, architecture, axis)
        found = how.judge(scores, labels[i], shared)
        results = tuple(
            old.at[i].set(own_part(x.ravel(), VOCAB_AXES)) for old, x in zip(results, found[:2], strict=True)
        )
        if d_values is not None:
            d_scores = found.pull(_of_all_devices(jnp.where(is_wanted[i], d_values[i], 0)))
            d_logits = (d_scores * slope(scores, architecture.logit_softcap)).astype(head.dtype)
            d_of_rows = jnp.take(d_logits, _local_ids(table.token_ids_T, head), axis, mode="fill", fill_value=0)
            d_hidden_CD = scatter(matmul(f"{axes},vd->gd", d_logits, head), VOCAB_AXES)
            gradients = (
                gradients[0].at[i].set(d_hidden_CD.astype(hidden.dtype)),
                gradients[1] + matmul(f"{axes},gd->vd", d_logits, hidden_GD),  # XLA drops this for a frozen table
                gradients[2] + matmul(f"{axes},gd->vd", d_of_rows, hidden_GD),
            )
        return any_in_lockstep(wanted > (i + 1) * chunk), i + 1, results, gradients

    zeros = (jnp.zeros_like(hidden), jnp.zeros(head.shape), jnp.zeros(table.rows_TD.shape))
    nothing = (jnp.zeros(shape), jnp.zeros(shape, bool))
    start: tuple[Any, ...] = (jnp.bool_(True), jnp.int32(0), nothing, () if d_values is None else zeros)
    *_, (values, is_top), gradients = lax.while_loop(lambda state: state[0], one_chunk, start)
    return (jnp.where(is_wanted, values, 0), is_wanted & is_top), gradients


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _judged(
    how: Judging, hidden: Array, table: TableShard, labels: Array, shared: Any, wanted: Array
) -> tuple[Array, Array]:
    return _over_chunks(how, hidden, table, labels, shared, wanted, None)[0]


def _forward(how: Judging, *inputs: Any) -> tuple[Any, Any]:
    hidden, table, labels, shared, wanted = inputs
    unit = jnp.ones(hidden.shape[:2]) if how.loss_is_their_sum else None
    found, gradients = _over_chunks(how, hidden, table, labels, shared, wanted, unit)
    return found, (inputs, gradients)


def _backward(how: Judging, saved: Any, cotangents: tuple[Array, Any]) -> tuple[Any, ...]:
    ((hidden, table, labels, shared, wanted), gradients), (d_values, _) = saved, cotangents
    if how.loss_is_their_sum:
        d_hidden, d_weight, d_rows = ((each * d_values[0, 0]).astype(each.dtype) for each in gradients)
    else:
        d_hidden, d_weight, d_rows = _over_chunks(how, hidden, table, labels, shared, wanted, d_values)[1]
    return d_hidden, TableShard(d_weight.astype(table.weight_VD.dtype), None, d_rows), None, None, None  # type: ignore[arg-type]


_judged.defvjp(_forward, _backward)
