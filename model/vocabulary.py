"""The embedding and the head, each split by vocabulary over all the devices that share a model copy.

These two matrices are never gathered. Tokens travel to them instead, a chunk at a time, so the logits of
a whole micro-batch never exist. Shapes: N this device's tokens, C a chunk of them, G that chunk from all
devices, V this device's part of the vocabulary, D hidden size.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from model.products import product
from model.sharding import VOCAB_AXES, gather, own_part, scatter

LOOKED_UP_AT_ONCE = 4096  # every device briefly holds these tokens' vectors, and sorts them for the gradient


def _chunks(x_N: Array, chunk: int) -> Array:
    padded = jnp.pad(x_N, [(0, -len(x_N) % chunk)] + [(0, 0)] * (x_N.ndim - 1))
    return padded.reshape(-1, chunk, *x_N.shape[1:])


def _own_lines(ids: Array, lines_VD: Array) -> Array:
    """Ids as lines of this device's part of a table. Those that it does not hold are out of range."""
    own = ids - lax.axis_index(VOCAB_AXES) * len(lines_VD)
    return jnp.where(own < 0, len(lines_VD), own)


class Table(NamedTuple):
    """This device's lines of a table, and the T trained rows of an adapter that replace some, usually none."""

    lines_VD: Array
    token_ids_T: Array
    rows_TD: Array

    def merged(self, dtype: Any) -> Array:
        replaced = self.lines_VD.astype(dtype).at[_own_lines(self.token_ids_T, self.lines_VD)]
        return replaced.set(self.rows_TD.astype(dtype), mode="drop")


def embed(table: Table, ids_N: Array, dtype: Any) -> Array:
    def look_up(ids: Array) -> Array:
        own = _own_lines(gather(ids, VOCAB_AXES), table.lines_VD)
        return scatter(table.lines_VD.at[own].get(mode="fill", fill_value=0).astype(dtype), VOCAB_AXES)

    if len(ids_N) <= (chunk := max(1, LOOKED_UP_AT_ONCE // lax.axis_size(VOCAB_AXES))):
        x_ND = look_up(ids_N)
    else:
        x_ND = lax.map(look_up, _chunks(ids_N, chunk)).reshape(-1, table.lines_VD.shape[1])[: len(ids_N)]
    if not len(table.token_ids_T):
        return x_ND
    is_row_NT = ids_N[:, None] == table.token_ids_T
    return jnp.where(is_row_NT.any(1, keepdims=True), table.rows_TD[is_row_NT.argmax(1)].astype(dtype), x_ND)


def logits(hidden_GD: Array, head_VD: Array, vocab_size: int) -> Array:
    """This device's part of the logits. The lines that only pad the vocabulary get no probability."""
    ids_V = lax.axis_index(VOCAB_AXES) * len(head_VD) + jnp.arange(len(head_VD))
    return jnp.where(ids_V < vocab_size, product("gd,vd->gv", hidden_GD, head_VD), -1e30)


@jax.named_scope("head")
def label_log_probs(
    hidden_ND: Array, table: Table, labels_N: Array, wanted_N: Array, vocab_size: int, chunk: int
) -> Array:
    """The log-probability of each wanted label, and 0 for the others, which cost no head product."""
    order = jnp.argsort(~wanted_N, stable=True)
    places = jnp.where(wanted_N, wanted_N.cumsum(), wanted_N.sum() + (~wanted_N).cumsum()) - 1
    hidden = _chunks(_permuted(hidden_ND, order, places), chunk)
    found = _log_probs(vocab_size, hidden, table, _chunks(labels_N[order], chunk), wanted_N.sum())
    return jnp.where(wanted_N, _permuted(found.reshape(-1)[: len(order)], places, order), 0)


@jax.custom_vjp
def _permuted(x_N: Array, order: Array, inverse: Array) -> Array:
    """Its derived gradient would be a scatter, which takes a TPU minutes to compile."""
    return x_N[order]


_permuted.defvjp(lambda x, order, inverse: (x[order], inverse), lambda inverse, d: (d[inverse], None, None))


def _forward(vocab_size: int, hidden: Array, table: Table, labels: Array, wanted: Array) -> tuple[Array, Any]:
    head = table.merged(hidden.dtype)

    def one_chunk(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, i, log_probs, log_totals = state
        logits_GV = logits(gather(hidden[i], VOCAB_AXES), head, vocab_size)
        peak_G = lax.pmax(logits_GV.max(-1), VOCAB_AXES)
        total_C = scatter(jnp.exp(logits_GV - peak_G[:, None]).sum(-1), VOCAB_AXES)
        log_total_C = own_part(peak_G, VOCAB_AXES) + jnp.log(total_C)
        label_G1 = _own_lines(gather(labels[i], VOCAB_AXES), head)[:, None]
        picked_G = jnp.take_along_axis(logits_GV, label_G1, axis=1, mode="fill", fill_value=0)[:, 0]
        log_probs = log_probs.at[i].set(scatter(picked_G, VOCAB_AXES) - log_total_C)
        most_left = lax.pmax(wanted - (i + 1) * labels.shape[1], VOCAB_AXES)
        return most_left > 0, i + 1, log_probs, log_totals.at[i].set(log_total_C)

    start: tuple[Array, ...] = (jnp.bool_(True), jnp.int32(0), jnp.zeros(labels.shape), jnp.zeros(labels.shape))
    _, busy_chunks, log_probs, log_totals = lax.while_loop(lambda state: state[0], one_chunk, start)
    return log_probs, (hidden, table, labels, busy_chunks, log_totals)


def _backward(vocab_size: int, saved: tuple[Any, ...], d_log_probs: Array) -> tuple[Array, Table, None, None]:
    hidden, table, labels, busy_chunks, log_totals = saved
    head = table.merged(hidden.dtype)

    def one_chunk(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        hidden_GD, log_total_G, d_G = (gather(x[i], VOCAB_AXES) for x in (hidden, log_totals, d_log_probs))
        shares_GV = jnp.exp(logits(hidden_GD, head, vocab_size) - log_total_G[:, None])
        is_label_GV = _own_lines(gather(labels[i], VOCAB_AXES), head)[:, None] == jnp.arange(len(head))
        d_logits_GV = ((is_label_GV - shares_GV) * d_G[:, None]).astype(head.dtype)
        d_hidden_CD = scatter(product("gv,vd->gd", d_logits_GV, head).astype(hidden.dtype), VOCAB_AXES)
        d_lines_VD = product("gv,gd->vd", d_logits_GV, hidden_GD)  # the compiler drops this for a frozen table
        d_logits_GT = d_logits_GV.at[:, _own_lines(table.token_ids_T, head)].get(mode="fill", fill_value=0)
        return (
            sums[0].at[i].set(d_hidden_CD),
            sums[1] + d_lines_VD,
            sums[2] + product("gt,gd->td", d_logits_GT, hidden_GD),
        )

    start = (jnp.zeros_like(hidden), jnp.zeros(head.shape), jnp.zeros(table.rows_TD.shape))
    d_hidden, d_lines, d_rows = lax.fori_loop(0, busy_chunks, one_chunk, start)
    return d_hidden, Table(d_lines.astype(table.lines_VD.dtype), None, d_rows), None, None  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _log_probs(vocab_size: int, hidden: Array, table: Table, labels: Array, wanted: Array) -> Array:
    return _forward(vocab_size, hidden, table, labels, wanted)[0]


_log_probs.defvjp(_forward, _backward)
