"""The gated delta rule, and the short convolution before it. Both start afresh wherever an example does.

For each token a head's state S decays, is corrected towards the token's value, and is read by its query:

    S = decay * S;    S += strength * outer(k, v - k @ S);    out = q @ S

Within a chunk the corrections depend on each other linearly, so one triangular inverse gives them all, and only the
state passes from chunk to chunk. Examples are kept apart by masks of exact zeros, never by a large decay.

Shapes: B rows, L length, H value heads, E key size, F value size, N chunks, T tokens of a chunk, C channels, W taps.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from model.delta_rule.states import Arithmetic, pass_state
from model.kernel_checks import disagreement

CHUNK = 64
CHECKED_LENGTH = 200


def convolve(x_BLC: Array, taps_CW: Array, positions_BL: Array, earlier_BWC: Array) -> tuple[Array, Array]:
    """Convolve each channel by itself, in float32.

    `earlier` are the W - 1 inputs before these, and the next are returned.
    """
    length, reach = x_BLC.shape[1], taps_CW.shape[1] - 1
    extended = jnp.concatenate([earlier_BWC, x_BLC], axis=1)
    y_BLC = x_BLC * taps_CW[:, reach]
    for tap in range(reach):
        y_BLC += jnp.where(positions_BL[..., None] >= reach - tap, extended[:, tap : tap + length], 0) * taps_CW[:, tap]
    return y_BLC, extended[:, length:]


def _inverse_forward(how: Arithmetic, lower_TT: Array) -> tuple[Array, Array]:
    """Invert by merging blocks on the diagonal in pairs. A power series would overflow where keys repeat."""
    index = np.arange(size := lower_TT.shape[-1])
    level = (index[:, None] ^ index).clip(1)  # its highest bit says at which merge two tokens meet
    inverse = jnp.eye(size) - jnp.where(level == 1, lower_TT, 0)
    for width in 2 ** np.arange(1, size.bit_length() - 1):
        inverse -= how.dot(inverse, how.dot(jnp.where(level // width == 1, lower_TT, 0), inverse))
    inverse = checkpoint_name(inverse, "context")
    return inverse, inverse


def _inverse_backward(how: Arithmetic, inverse: Array, d_inverse: Array) -> tuple[Array]:
    return (-how.dot(inverse.mT, how.dot(d_inverse, inverse.mT)),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _inverse(how: Arithmetic, lower_TT: Array) -> Array:
    """The inverse of the identity plus a strictly lower triangle, whose size is a power of two."""
    return _inverse_forward(how, lower_TT)[0]


_inverse.defvjp(_inverse_forward, _inverse_backward)


class DeltaInputs(NamedTuple):
    """The delta rule's inputs. All but the last are float32."""

    q_BLHE: Array
    k_BLHE: Array
    v_BLHF: Array
    log_decay_BLH: Array
    strength_BLH: Array
    starts_BL: Array  # of examples


class Chunks(NamedTuple):
    """What each chunk does to any incoming state. The shapes leave out the leading N, B and H."""

    wanted_TF: Array  # the corrections, if that state were 0
    recall_TE: Array  # how much of the state they take back
    write_TE: Array  # how much of each correction is left in the outgoing state
    kept_11: Array  # how much of the incoming state is left in it
    q_TE: Array
    from_state_T1: Array  # how much of the incoming state each token sees
    from_corrections_TT: Array


def _chunks(how: Arithmetic, inputs: DeltaInputs) -> Chunks:
    rows, length = inputs.starts_BL.shape
    size = min(CHUNK, 1 << (length - 1).bit_length())

    def chunked(x_BLH: Array) -> Array:
        """The array in chunks, as (N, B, H, T, ...). The padding neither decays nor writes."""
        padded = jnp.pad(x_BLH, [(0, 0), (0, -length % size)] + [(0, 0)] * (x_BLH.ndim - 2))
        return jnp.moveaxis(padded.reshape(rows, -1, size, *x_BLH.shape[2:]), (1, 3), (0, 2))

    q, k, v, strength_T1 = map(chunked, (*inputs[:3], inputs.strength_BLH[..., None]))
    example_T = chunked(inputs.starts_BL[..., None]).cumsum(-1)  # 0 is the one that the state belongs to
    sees_TT = (example_T[..., None] == example_T[..., None, :]) & np.tri(size, dtype=bool)
    # A masked sum, since a running one would let the rounding of one example's decays reach the next.
    total_T = jnp.where(sees_TT, chunked(inputs.log_decay_BLH)[..., None, :], 0).sum(-1)
    decay_TT = jnp.exp(jnp.where(sees_TT, total_T[..., None] - total_T[..., None, :], -jnp.inf))
    from_state_T1 = jnp.where(example_T == 0, jnp.exp(total_T), 0)[..., None]
    overlaps_TT = jnp.where(np.tri(size, k=-1, dtype=bool), how.dot(k, k.mT) * decay_TT * strength_T1, 0)
    inverse_TT = _inverse(how, overlaps_TT)
    return Chunks(
        wanted_TF=how.dot(inverse_TT, v * strength_T1),
        recall_TE=how.dot(inverse_TT, k * (strength_T1 * from_state_T1)),
        write_TE=k * decay_TT[..., -1, :, None],
        kept_11=from_state_T1[..., -1:, :],
        q_TE=q,
        from_state_T1=from_state_T1,
        from_corrections_TT=how.dot(q, k.mT) * decay_TT,
    )


def _outputs(how: Arithmetic, chunks: Chunks, states_EF: Array, corrections_TF: Array, length: int) -> Array:
    out_NBHTF = how.dot(chunks.q_TE, states_EF) * chunks.from_state_T1
    out_NBHTF += how.dot(chunks.from_corrections_TT, corrections_TF)
    _, rows, heads, _, value_dim = out_NBHTF.shape
    return jnp.moveaxis(out_NBHTF, (0, 2), (1, 3)).reshape(rows, -1, heads, value_dim)[:, :length]


def _one_token(inputs: DeltaInputs, state_BHEF: Array) -> tuple[Array, Array]:
    """Apply the rule to one token, as it is defined. It reads the state twice and writes it once, with no matmul."""
    q_BHE, k_BHE, v_BHF, log_decay_BH, strength_BH, starts_B = (x[:, 0] for x in inputs)
    decay_BH1 = jnp.where(starts_B[:, None], 0, jnp.exp(log_decay_BH))[..., None]
    # In one pass, on which the update depends. XLA would copy a state that something else might still read.
    both_2BHF = (jnp.stack([k_BHE, q_BHE])[..., None] * state_BHEF).sum(3)
    recalled_BHF, read_BHF = both_2BHF * decay_BH1
    correction_BHF = strength_BH[..., None] * (v_BHF - recalled_BHF)
    out_BHF = read_BHF + (q_BHE * k_BHE).sum(-1, keepdims=True) * correction_BHF
    return out_BHF[:, None], state_BHEF * decay_BH1[..., None] + k_BHE[..., None] * correction_BHF[:, :, None]


@jax.named_scope("delta_rule")
def delta_rule(how: Arithmetic, inputs: DeltaInputs, state_BHEF: Array) -> tuple[Array, Array]:
    """The outputs, as (B, L, H, F), and the last state."""
    if (length := inputs.starts_BL.shape[1]) == 1:
        return _one_token(inputs, state_BHEF)
    chunks = _chunks(how, inputs)
    state_BHEF, states_EF, corrections_TF = pass_state(how, state_BHEF, None, *chunks[:4])
    return _outputs(how, chunks, states_EF, corrections_TF, length), state_BHEF


@jax.named_scope("delta_rule")
def chained_delta_rule(
    how: Arithmetic, inputs: DeltaInputs, state_BHEF: Array, follows_B: Array
) -> tuple[Array, Array]:
    """The delta rule for rows of one chunk each.

    A row that `follows` goes on from the row before it, and not from its own state.
    """
    chunks = _chunks(how, inputs)
    # The rows pass as the chunks of one row. One that is not followed hands on the next row's own state instead.
    is_followed = jnp.roll(follows_B, -1)[None, :, None, None, None]
    added_EF = jnp.where(is_followed, 0, jnp.roll(state_BHEF, -1, axis=0))
    handed_on = (jnp.where(is_followed, x, 0) for x in (chunks.write_TE, chunks.kept_11))
    in_one_row = (x.swapaxes(0, 1) for x in (added_EF, chunks.wanted_TF, chunks.recall_TE, *handed_on))
    states_EF, corrections_TF = (x.swapaxes(0, 1) for x in pass_state(how, state_BHEF[:1], *in_one_row)[1:])
    last_EF = states_EF * chunks.kept_11 + how.dot(chunks.write_TE.mT, corrections_TF)
    return _outputs(how, chunks, states_EF, corrections_TF, inputs.starts_BL.shape[1]), last_EF[0]


def delta_problem(how: Arithmetic, key_dim: int, value_dim: int) -> str | None:
    """Compare its output and gradients with those of one token at a time, on this host's first device.

    Returns what is wrong, or None. One row repeats a token, where rounding matters most.
    """
    random, shape = np.random.default_rng(0), (2, CHECKED_LENGTH, 2)
    q, k, v, d_out = (random.standard_normal((*shape, size), "f") for size in (key_dim, key_dim, value_dim, value_dim))
    log_decay, strength = -0.1 * random.random(shape, "f"), random.random(shape, "f")
    given = (*(x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k)), v, log_decay, strength)
    for x in given[:3]:
        x[1] = x[1, 0]
    log_decay[1], strength[1] = -0.01, 0.9
    starts_BL = np.arange(CHECKED_LENGTH) % np.array([[CHUNK + 7], [CHECKED_LENGTH]]) == 0
    state_BHEF = jnp.zeros((shape[0], shape[2], key_dim, value_dim))

    def token_by_token(inputs: DeltaInputs) -> Array:
        tokens = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], inputs)
        _, out_LB1HF = lax.scan(lambda state, token: _one_token(token, state)[::-1], state_BHEF, tokens)
        return out_LB1HF[:, :, 0].swapaxes(0, 1)

    @functools.partial(jax.jit, static_argnums=0)
    def results(in_chunks: bool, starts_BL: Array, d_out: Array, *given: Array) -> list[Array]:
        def run(*given: Array) -> Array:
            inputs = DeltaInputs._make([*given, starts_BL])
            return delta_rule(how, inputs, state_BHEF)[0] if in_chunks else token_by_token(inputs)

        out, vjp = jax.vjp(run, *given)
        return [row for rows in (out, *vjp(d_out)) for row in rows]

    expected = jax.device_get(results(False, starts_BL, d_out, *given))
    kinds = ("output", *(f"{name} gradient" for name in ("query", "key", "value", "decay", "strength")))
    names = [kind + row for kind in kinds for row in ("", " for a repeated token")]
    # The repeated token's decay gradient is the worst: 7e-5 off in float32, 0.05 in a GPU's TF32 and 0.3 in bfloat16.
    tolerance = 1e-3 if how.is_exact else 0.15
    return disagreement(lambda: results(True, starts_BL, d_out, *given), expected, names, tolerance)
