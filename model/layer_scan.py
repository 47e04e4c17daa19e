"""The loop over stacked layers. Its backward pass is written out.

Layers of one kind in a row are a scan, and so are the repeats of a pattern of kinds, so that a program's size does not
follow the depth. Where the loop is unrolled instead, each layer gathers the next one's weights while it computes with
its own, and scatters the gradient that the one before it left. Those transfers then overlap a whole layer's work.
"""

import functools
import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from model.gradient_sums import GradAcc, add_to_layer
from model.sharding import RULES
from model.variables import InStack, Unstacked, Weights

LayerNumbers = Mapping[str, Sequence[int]]  # for each stacked array, the layers that it holds


class Signature(NamedTuple):
    """A layer's kind, with the arrays that it reads and trains. Layers of one signature run the same program."""

    kind: Any
    weights: tuple[str, ...]
    grad_acc: tuple[str, ...]


class LayerScan(NamedTuple):
    """How layers are run."""

    layer: Callable[..., Any]  # (kind, carry, gathered weights, layer number, shared inputs) -> carry
    dither: Callable[[str, Array, Any], Array]  # (name, one layer's shard, its place in the stack) -> it, dithered
    gather: Callable[[Weights, Any], Weights]  # (one layer's shards, its matrices' dtype) -> its all-gathered weights
    dtype: Any
    remat_policy: Callable[..., Any]
    unrolled: bool
    kinds: Sequence[Hashable]  # of each layer
    held: LayerNumbers  # the layers in each weight's stack
    trained: LayerNumbers  # the layers in each gradient accumulator's stack
    left_in_stacks: Container[str]  # the weights that a layer is given as `InStack`

    @property
    def is_pipelined(self) -> bool:
        return self.unrolled and lax.axis_size(RULES["fsdp"]) > 1

    def signatures(self, layers: range) -> list[Signature]:
        def names(stacks: LayerNumbers, layer: int) -> tuple[str, ...]:
            return tuple(name for name in stacks if layer in stacks[name])

        return [Signature(self.kinds[layer], names(self.held, layer), names(self.trained, layer)) for layer in layers]


def place_in(stack: Sequence[int], layer: Array) -> Array:
    """A layer's index in a stack of only these layers: a subtraction if they are consecutive, and else a count."""
    return layer - stack[0] if stack[-1] - stack[0] < len(stack) else (np.array(stack) < layer).sum()


def scan_layers(loop: LayerScan, carry: Any, shared: Any, weights: Weights, grad_acc: GradAcc) -> tuple[Any, GradAcc]:
    """Run `carry` through every layer. The backward pass adds to `grad_acc`, as `model.gradient_sums` explains."""
    layers_acc, depth = {name: grad_acc[name] for name in loop.trained}, len(loop.kinds)
    # The layers below the first trained one are kept apart, since the backward pass may have no need of them.
    first = min((stack[0] for stack in loop.trained.values()), default=depth)
    if first > 0:
        carry, _ = _run(loop, range(first), carry, {}, weights, shared)
    if first < depth:
        carry, layers_acc = _run(loop, range(first, depth), carry, layers_acc, weights, shared)
    return carry, grad_acc | layers_acc


def _periods(signatures: Sequence[Signature]) -> Iterator[range]:
    """The layers, cut into spans that each repeat one pattern. A range's step is the length of its pattern."""

    def repeated(start: int, period: int) -> range:
        end = start + period
        while signatures[end : end + period] == signatures[start : start + period]:
            end += period
        return range(start, end, period)

    start = 0
    while start < len(signatures):
        spans = (repeated(start, period) for period in range(1, len(signatures) - start + 1))
        best = max((each for each in spans if len(each) > 1 or each.step == 1), key=lambda each: each.stop)
        yield best
        start = best.stop


def _looped(
    body: Callable[..., Any], signatures: Sequence[Signature], reverse: bool, state: Any, inputs: Any
) -> tuple[Any, Any]:
    """Like `lax.scan` of `body(signature, state, layer, saved)`. `inputs` are the first layer and what a pass saved."""
    first, saved = inputs
    if len(signatures) == 1:
        return body(signatures[0], state, first, saved)
    outputs = {}
    for span in sorted(_periods(signatures), key=lambda each: each.start, reverse=reverse):
        one_period = functools.partial(_looped, body, signatures[span.start :][: span.step], reverse)
        of_each = (first + jnp.array(span), saved and saved[span.start])
        state, outputs[span.start] = lax.scan(one_period, state, of_each, reverse=reverse)
    return state, outputs


def _fenced(body: Callable[..., Any]) -> Callable[..., Any]:
    """Put `body` between optimisation barriers.

    Otherwise XLA would gather all weights at once, keep what is to be recomputed, and put off offloading.

    It is traced once for each value of its first argument.
    """

    def fenced(signatures: Any, *given: Any) -> Any:
        return lax.optimization_barrier(body(signatures, *lax.optimization_barrier(given)))

    return jax.jit(fenced, static_argnums=0, inline=True)


def unstacked_weights(loop: LayerScan, weights: Weights, layer: int) -> Weights:
    """The layer's own arrays. A body that is traced once for many layers cannot look these up, and is given them."""
    names = [name for name, held in loop.held.items() if isinstance(weights[name], Unstacked) and layer in held]
    return {name: weights[name].layers[loop.held[name].index(layer)] for name in names}


def fetch(loop: LayerScan, weights: Weights, signature: Signature, layer: Array, unstacked: Weights) -> Weights:
    """A layer's weights, ready to compute with."""
    shards, in_stacks = {}, {}
    for name in signature.weights:
        place = place_in(loop.held[name], layer)
        if name in unstacked:
            shards[name] = loop.dither(name, unstacked[name][0], place)
        elif name in loop.left_in_stacks:
            in_stacks[name] = InStack(weights[name], place)
        else:
            shards[name] = loop.dither(name, lax.dynamic_index_in_dim(weights[name], place, keepdims=False), place)
    return {**loop.gather(shards, loop.dtype), **in_stacks}


def _forward_pass(
    loop: LayerScan, layers: range, carry: Any, weights: Weights, run: Callable[..., Any]
) -> tuple[Any, Any, Any]:
    """The carry, what `run(signature, carry, gathered, layer)` saved, and the last layer's weights if prefetched."""
    signatures = loop.signatures(layers)
    if not loop.unrolled:

        def body(signature: Signature, carry: Any, layer: Array, _: None) -> tuple[Any, Any]:
            return run(signature, carry, fetch(loop, weights, signature, layer, {}), layer)

        return *_looped(body, signatures, False, carry, (jnp.int32(layers[0]), None)), None

    @_fenced
    def one_layer(pair: tuple[Signature, Any], carry: Any, prefetched: Any, layer: Array, unstacked: Weights) -> Any:
        signature, following = pair
        gathered = prefetched or fetch(loop, weights, signature, layer, unstacked)
        carry, saved = run(signature, carry, gathered, layer)
        if prefetched and following:
            prefetched = fetch(loop, weights, following, layer + 1, unstacked)
        return carry, prefetched, saved

    unstacked_of = functools.partial(unstacked_weights, loop, weights)
    prefetched, saved = None, {}
    if loop.is_pipelined:
        prefetched = fetch(loop, weights, signatures[0], jnp.int32(layers[0]), unstacked_of(layers[0]))
    for layer, pair in zip(layers, itertools.pairwise([*signatures, None]), strict=True):
        fetched = layer + 1 if loop.is_pipelined else layer
        carry, prefetched, saved[layer] = one_layer(pair, carry, prefetched, np.int32(layer), unstacked_of(fetched))
    return carry, saved, prefetched


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(
    loop: LayerScan, layers: range, carry: Any, grad_acc: GradAcc, weights: Weights, shared: Any
) -> tuple[Any, GradAcc]:
    def run(signature: Signature, carry: Any, gathered: Weights, layer: Array) -> tuple[Any, None]:
        return loop.layer(signature.kind, carry, gathered, layer, shared), None

    return _forward_pass(loop, layers, carry, weights, run)[0], grad_acc


@jax.tree_util.register_static
class _SavedVjp:
    """One layer's backward pass without its arrays, so that its gathered weights are freed after the forward pass.

    `jax.vjp`'s function holds both the activations and those weights. `split` keeps only the activations, and `join`
    puts weights back that were gathered again, as FSDP does when it reshards after the forward pass.
    """

    _tree: Any

    def split(self, vjp: Any, given: Any) -> list[Array]:
        arrays, self._tree = jax.tree.flatten(vjp)
        places = {id(array): place for place, array in enumerate(jax.tree.leaves(given))}
        self._places = [places.get(id(array)) for array in arrays]
        return [array for array, place in zip(arrays, self._places, strict=True) if place is None]

    def join(self, activations: list[Array], given: Any) -> Any:
        rest, known = iter(activations), jax.tree.leaves(given)
        return self._tree.unflatten([next(rest) if place is None else known[place] for place in self._places])


def _scattering(loop: LayerScan, weights: Weights, signature: Signature) -> tuple[Weights, Callable[..., Any]]:
    """Arrays like a layer's whole gradient, and the transpose of `gather`, which scatters such a gradient."""
    shards = {name: jnp.zeros(weights[name].shape[1:]) for name in signature.grad_acc}
    return jax.vjp(lambda shards: loop.gather(shards, jnp.float32), shards)


def _partition(loop: LayerScan, weights: Weights, signature: Signature, gathered: Weights) -> tuple[Weights, Weights]:
    """Split a layer's weights into trained and frozen.

    The first are widened only so that their gradients are float32; XLA drops the casts.
    """
    trained = {name: gathered[name].astype(jnp.float32) for name in _scattering(loop, weights, signature)[0]}
    return trained, {name: weight for name, weight in gathered.items() if name not in trained}


def _forward(
    loop: LayerScan, layers: range, carry: Any, grad_acc: GradAcc, weights: Weights, shared: Any
) -> tuple[Any, Any]:
    def run(
        signature: Signature, carry: Any, gathered: Weights, layer: Array
    ) -> tuple[Any, tuple[_SavedVjp, list[Array]]]:
        (trained, frozen), saved_vjp = _partition(loop, weights, signature, gathered), _SavedVjp()
        of_kind = functools.partial(loop.layer, signature.kind)
        rematerialised = jax.checkpoint(of_kind, policy=loop.remat_policy, prevent_cse=False)
        carry, vjp = jax.vjp(lambda x, trained: rematerialised(x, {**trained, **frozen}, layer, shared), carry, trained)
        return carry, (saved_vjp, saved_vjp.split(vjp, (trained, frozen, layer, shared)))

    carry, saved, last = _forward_pass(loop, layers, carry, weights, run)
    return (carry, grad_acc), (saved, last, weights, shared)


def _backward(
    loop: LayerScan, layers: range, kept: Any, cotangents: tuple[Any, GradAcc]
) -> tuple[Any, GradAcc, None, None]:
    saved, prefetched, weights, shared = kept
    d_carry, grad_acc = cotangents
    signatures = loop.signatures(layers)

    def layer_backward(
        signature: Signature, d_carry: Any, gathered: Weights, layer: Array, saved: Any
    ) -> tuple[Any, Weights]:
        saved_vjp, activations = saved
        return saved_vjp.join(activations, (*_partition(loop, weights, signature, gathered), layer, shared))(d_carry)

    def add(signature: Signature, grad_acc: GradAcc, gradient: Weights, layer: Array) -> GradAcc:
        (shards,) = _scattering(loop, weights, signature)[1](gradient)
        return grad_acc | {
            name: add_to_layer(place_in(loop.trained[name], layer), grad_acc[name], shards[name]) for name in shards
        }

    def body(
        signature: Signature, state: tuple[Any, GradAcc], layer: Array, saved: Any, unstacked: Weights
    ) -> tuple[Any, None]:
        d_carry, grad_acc = state
        gathered = fetch(loop, weights, signature, layer, unstacked)
        d_carry, gradient = layer_backward(signature, d_carry, gathered, layer, saved)
        return (d_carry, add(signature, grad_acc, gradient, layer)), None

    if not loop.unrolled:
        in_stacks = functools.partial(body, unstacked={})
        inputs = (jnp.int32(layers[0]), saved)
        (d_carry, grad_acc), _ = _looped(in_stacks, signatures, True, (d_carry, grad_acc), inputs)
        return d_carry, grad_acc, None, None

    @_fenced
    def one_layer(
        neighbours: tuple[Any, ...], state: tuple[Any, ...], layer: Array, saved: Any, unstacked: Weights
    ) -> tuple[Any, ...]:
        below, signature, above = neighbours
        d_carry, grad_acc, prefetched, unscattered = state
        if not loop.is_pipelined:
            (d_carry, grad_acc), _ = body(signature, (d_carry, grad_acc), layer, saved, unstacked)
            return d_carry, grad_acc, None, None
        d_carry, gradient = layer_backward(signature, d_carry, prefetched, layer, saved)
        if above:
            grad_acc = add(above, grad_acc, unscattered, layer + 1)
        prefetched = fetch(loop, weights, below, layer - 1, unstacked) if below else None
        return d_carry, grad_acc, prefetched, gradient

    state: Any = (d_carry, grad_acc, prefetched, None)
    padded = (None, *signatures, None)
    for place, layer in reversed(list(enumerate(layers))):
        unstacked = unstacked_weights(loop, weights, layer - 1 if loop.is_pipelined else layer)
        state = one_layer(padded[place : place + 3], state, np.int32(layer), saved[layer], unstacked)
    d_carry, grad_acc, _, unscattered = state
    if loop.is_pipelined:  # no layer is left to scatter the first one's gradient
        grad_acc = add(signatures[0], grad_acc, unscattered, jnp.int32(layers[0]))
    return d_carry, grad_acc, None, None


_run.defvjp(_forward, _backward)
