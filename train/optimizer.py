"""An optax transformation for each weight.

Each weight has its own, so that offloaded state can be updated one weight at a time. A transformation sees what it
would in an unsharded model: one layer's or one expert's whole matrix, or a table without its padding.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from model.specs import ROLES, WeightSpec
from train.config.schema import OptimizerConfig
from train.errors import ConfigError

MakeOptimizer = Callable[..., optax.GradientTransformation]
State = dict[str, Array]  # by field, such as `mu` and `nu`. Checkpoints store it under these names.
MUON_RMS = 0.2  # of an update's entries, which is about AdamW's, so that the same learning rates suit both


def _adamw(settings: OptimizerConfig, rate: Array, decay: float) -> optax.GradientTransformation:
    return optax.adamw(rate, settings.b1, settings.b2, settings.eps, weight_decay=decay)


def _muon(_: OptimizerConfig, rate: Array, decay: float) -> optax.GradientTransformation:
    return optax.contrib.muon(rate, weight_decay=decay, consistent_rms=MUON_RMS)


def _adafactor(_: OptimizerConfig, rate: Array, decay: float) -> optax.GradientTransformation:
    """Adafactor.

    As in transformers' Trainer, steps are not relative to the weight's size, and decay is scaled by the rate.
    """
    return optax.adafactor(rate, multiply_by_parameter_scale=False, weight_decay_rate=lambda _: rate * decay)


# `optimizer.name` -> its transformation, and the roles that it is for. AdamW takes the other weights.
OPTIMIZERS = {"adamw": (_adamw, ROLES), "muon": (_muon, ("matrix", "low_rank")), "adafactor": (_adafactor, ROLES)}


@dataclass(frozen=True)
class WeightOptimizer:
    spec: WeightSpec  # of the trained layers alone
    make: Callable[[Any], optax.GradientTransformation]  # from the learning rate
    is_elementwise: bool = False  # then neither layers, padding nor shards make a difference to it
    counts_updates: bool = False  # its `count` is the number of applied updates, which the run keeps for all weights

    def _unpadded(self, x: Array) -> Array:
        return x if self.is_elementwise or x.shape != self.spec.padded_shape else x[: self.spec.shape[0]]

    def _padded(self, x: Array) -> Array:
        padding = [(0, size - real) for size, real in zip(self.spec.padded_shape, self.spec.shape, strict=True)]
        return jnp.pad(x, padding) if x.shape == self.spec.shape != self.spec.padded_shape else x

    def _for_each_layer(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Map `function` over a weight's layers, and over each layer's experts."""
        spec = self.spec
        if self.is_elementwise or not spec.stacked:
            return function
        if not spec.experts:
            return jax.vmap(function)
        by_expert = (spec.shape[0], spec.experts, spec.shape[1] // spec.experts, spec.shape[2])

        def reshaped(arrays: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
            return jax.tree.map(lambda x: x.reshape(new) if x.shape == old else x, arrays)

        each = jax.vmap(jax.vmap(function))
        return lambda *arrays: reshaped(each(*reshaped(arrays, spec.shape, by_expert)), by_expert, spec.shape)

    def _optax_state(self, weight: Array) -> Any:
        return self._for_each_layer(self.make(0.0).init)(self._unpadded(weight))

    def _to_store(self, state: Any) -> State:
        return {
            field: jax.random.key_data(x) if _is_key(x) else self._padded(x)
            for field, x in _by_field(state).items()
            if not (self.counts_updates and field == "count")
        }

    def init(self, weight: Array) -> State:
        return self._to_store(self._optax_state(weight))

    @functools.cached_property
    def abstract_state(self) -> dict[str, jax.ShapeDtypeStruct]:
        return jax.eval_shape(self.init, jax.ShapeDtypeStruct(self.spec.padded_shape, jnp.float32))

    def update(self, weight: Array, gradient: Array, state: State, count: Array, rate: Array) -> tuple[Array, State]:
        def restored(field: str, like: Any) -> Array:
            if field not in state:
                return jnp.broadcast_to(count, like.shape)
            return jax.random.wrap_key_data(state[field]) if _is_key(like) else self._unpadded(state[field])

        like = jax.eval_shape(self._optax_state, weight)
        old = jax.tree.unflatten(jax.tree.structure(like), [restored(*each) for each in _by_field(like).items()])
        update = self._for_each_layer(self.make(rate).update)
        change, new = update(self._unpadded(gradient), old, self._unpadded(weight))
        return weight + self._padded(change), self._to_store(new)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _by_field(state: Any) -> dict[str, Any]:
    """Each array of an optax state, under the name of its field, and a number where that is taken."""
    arrays, taken = {}, Counter[str]()
    for path, array in jax.tree.leaves_with_path(state):
        field = next((key.name for key in reversed(path) if isinstance(key, jax.tree_util.GetAttrKey)), "state")
        taken[field] += 1
        arrays[field if taken[field] == 1 else f"{field}_{taken[field]}"] = array
    return arrays


def optimizer_for(
    name: str, spec: WeightSpec, settings: OptimizerConfig, custom: MakeOptimizer | None
) -> WeightOptimizer:
    if custom:
        return _custom_optimizer(name, spec, custom)
    make, roles = OPTIMIZERS[settings.name]
    make = make if spec.role in roles else _adamw
    decay = settings.weight_decay if ROLES[spec.role].decays else 0.0
    return WeightOptimizer(spec, functools.partial(make, settings, decay=decay), make is _adamw, counts_updates=True)


def _custom_optimizer(name: str, spec: WeightSpec, custom: MakeOptimizer) -> WeightOptimizer:
    """A user's optimizer for one weight, tried on abstract arrays so that a mistake shows before any costly work."""
    usage = "optimizer must be a function of the learning rate, such as optax.lion or lambda rate: optax.sgd(rate, 0.9)"
    if not callable(custom):
        raise ConfigError(f"{usage}.")
    parameters = inspect.signature(custom).parameters
    facts = {key: value for key, value in {"name": name, "role": spec.role, "spec": spec}.items() if key in parameters}
    # The rate is the first argument that is not one of those.
    first = next((each for each in parameters.values() if each.name not in facts), None)

    def make(rate: Any) -> optax.GradientTransformation:
        by_name = first and first.kind in (first.POSITIONAL_OR_KEYWORD, first.KEYWORD_ONLY)
        return custom(**facts, **{first.name: rate}) if first and by_name else custom(rate, **facts)

    optimizer, weight = WeightOptimizer(spec, make), jax.ShapeDtypeStruct(spec.padded_shape, jnp.float32)
    try:
        jax.eval_shape(optimizer.update, weight, weight, optimizer.abstract_state, 0, 0.0)
        sample = jnp.ones([2] * (len(spec.shape) - spec.stacked))
        first_state, second_state = (jax.tree.leaves(make(rate).init(sample)) for rate in (1.0, 2.0))
    except (TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"{usage}. For the weight {name}, it fails with: {error}") from error
    if not all((a == b).all() for a, b in zip(first_state, second_state, strict=True)):
        raise ConfigError(
            "optimizer keeps the rate in its state, where the schedule cannot change it. "
            "Remove optax.inject_hyperparams, or choose another optimizer."
        )
    return optimizer
