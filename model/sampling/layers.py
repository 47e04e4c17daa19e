"""Sampling's way through the layers, which reads each one's weights and cache where they lie.

A step of decoding does little but read those. So its loop over layers is unrolled on every platform, and each layer
has arrays of its own: a loop over stacks would copy them all for every token.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from model.config import GATE_UP, QUERY_KEY_VALUE
from model.decoder import Decoder, SharedInputs, Tokens
from model.layer_scan import Signature, fetch, unstacked_weights
from model.lora import lora_a_name
from model.sampling.cache import Cache, CachedAttention, keeper_of
from model.sharding import RULES, weight_partition
from model.specs import PREFIXES
from model.variables import Unstacked, Weights, flatten

Joined = list[dict[str, Array]]  # for each layer, the factors of adapters that share an input, as `gate+up_lora_a`


class SamplingModel(NamedTuple):
    """A model as sampling's programs read it."""

    model: Decoder
    joined: Joined


def _adapted_groups(model: Decoder, layer: int) -> Iterator[list[str]]:
    """The layer's projections of one input, where more than one of them has an adapter."""

    def has(name: str, specs: Any) -> bool:
        return name in specs and layer in specs[name].layers

    specs = model.specs
    for prefix in ("", *PREFIXES.values()):
        for group in (QUERY_KEY_VALUE, GATE_UP):
            names = [prefix + name for name in group if has(prefix + name, model.architecture.weights)]
            if sum(has(f"{name}_lora_b", specs) for name in names) > 1:
                yield names


def joined_partitions(model: Decoder) -> list[dict[str, P]]:
    return [
        {
            f"{'+'.join(names)}_lora_{factor}": partition
            for names in _adapted_groups(model, layer)
            for factor, partition in [("a", P()), ("b", P(RULES["heads"]))]
        }
        for layer in range(model.architecture.layers)
    ]


class SamplingModelBuilder:
    """Gives each layer its own small weights, and joins its adapters. The large weights stay as they are given.

    A GPU takes as long to start an adapter's matmul as to do it. With their A's one above the other and their B's along
    a diagonal, the adapters of three projections take two matmuls and not six.
    """

    def __init__(self, model: Decoder) -> None:
        """Set up the preparation of `model`, which may be abstract."""
        self._model, self._specs, (self._skeleton, weights) = model, model.specs, flatten(model)
        if adapter := model.adapter:  # its scale is put on its B's here, and not at every step
            unscaled = dataclasses.replace(adapter, alpha=adapter.rank)
            self._skeleton = flatten(Decoder(model.architecture, weights, model.mesh, model.execution, unscaled))[0]
        small = [name for name, spec in self._specs.items() if spec.stacked and not spec.is_large]
        self._names = [name for name in small if not isinstance(weights[name], Unstacked)]
        stacks = {name: weight_partition(self._specs[name]) for name in self._names}
        results = (stacks, joined_partitions(model))
        sharded = jax.shard_map(self._by_layer, mesh=model.mesh, in_specs=(stacks,), out_specs=results, check_vma=False)
        self._jitted = jax.jit(sharded, out_shardings=jax.tree.map(lambda x: NamedSharding(model.mesh, x), results))
        self.abstract = self._prepared(model, self._jitted.eval_shape)

    def __call__(self, model: Decoder) -> SamplingModel:
        """Prepare this model, from which only the weights are taken."""
        return self._prepared(model, self._jitted)

    def _prepared(self, model: Decoder, run: Any) -> SamplingModel:
        weights = flatten(model)[1]
        unstacked, joined = run({name: weights[name] for name in self._names})
        return SamplingModel(self._skeleton.fill(weights | unstacked), joined)

    def _by_layer(self, stacks: Weights) -> tuple[dict[str, Unstacked], Joined]:
        model, stacks, layers = self._model, dict(stacks), range(self._model.architecture.layers)
        for name in stacks:
            if model.adapter and self._specs[name].role == "low_rank":
                scale = model.adapter.scale if name.endswith("_lora_b") else 1
                stacks[name] = (stacks[name] * scale).astype(model.execution.dtype)
        return {name: Unstacked.of(x) for name, x in stacks.items()}, [self._joined(stacks, layer) for layer in layers]

    def _joined(self, stacks: Weights, layer: int) -> dict[str, Array]:
        architecture, joined = self._model.architecture, dict[str, Array]()
        own = {name: x[held.index(layer)] for name, x in stacks.items() if layer in (held := self._specs[name].layers)}
        for names in _adapted_groups(self._model, layer):
            firsts = list(dict.fromkeys(lora_a_name(architecture, name) for name in names if f"{name}_lora_b" in own))
            a_RI = jnp.concatenate([own[name] for name in firsts])
            rank, rows = len(a_RI) // len(firsts), []
            for name in names:
                outputs = architecture.weights[name].shape[1] // lax.axis_size(RULES["heads"])
                b_OR = jnp.zeros((outputs, len(a_RI)), a_RI.dtype)
                if f"{name}_lora_b" in own:
                    start = rank * firsts.index(lora_a_name(architecture, name))
                    b_OR = b_OR.at[:, start : start + rank].set(own[f"{name}_lora_b"])
                rows.append(b_OR)
            joined |= {f"{'+'.join(names)}_lora_a": a_RI, f"{'+'.join(names)}_lora_b": jnp.concatenate(rows)}
        return joined


def _reads_weights_as_they_are(model: Decoder) -> bool:
    """Whether no layer has to slice, expand or gather a large weight."""
    weights, specs = flatten(model)[1], model.specs
    large = [name for name, spec in specs.items() if spec.stacked and spec.is_large]
    are_whole = all(isinstance(weights[name], Unstacked) and specs[name].is_matrix for name in large)
    return are_whole and lax.axis_size(RULES["fsdp"]) == 1


def through_layers(prepared: SamplingModel, cache: Cache, tokens: Tokens, slots_R: Array | None) -> tuple[Array, Cache]:
    """Run tokens through the layers, and return the last one's output as one row."""
    (model, joined), cache = prepared, dict(cache)
    in_one_row = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[tokens.ids_BL.ndim :]), tokens)
    x_BSD, weights, rotations, _ = model.before_layers(in_one_row, {})
    loop = model.layer_scan(functools.partial(CachedAttention, model.architecture), weights, {})
    images, needs_fence = in_one_row.images, not _reads_weights_as_they_are(model)
    backend_args = (slots_R, images and images.ahead)
    shared = SharedInputs(in_one_row.positions_BL, rotations, backend_args, None, model.deep_features(images))

    @functools.partial(jax.jit, static_argnums=0, inline=True)  # so that it is traced once for each kind of layer
    def one_layer(signature: Signature, x_BSD: Array, held: Any, own: Weights, joined: Weights, layer: Array) -> Any:
        if needs_fence:  # or XLA would make every layer's weights ready at once
            x_BSD, own, layer = lax.optimization_barrier((x_BSD, own, layer))
        arrays = {**fetch(loop, weights, signature, layer, own), **joined}
        return loop.layer(signature.kind, (x_BSD, held), arrays, layer, shared)

    for layer, signature in enumerate(loop.signatures(range(model.architecture.layers))):
        keeper, own = keeper_of(model.architecture, layer), unstacked_weights(loop, weights, layer)
        x_BSD, cache[keeper] = one_layer(signature, x_BSD, cache[keeper], own, joined[layer], np.int32(layer))
    return x_BSD, cache
