"""What a resumed run must find unchanged, beyond its settings."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from data.rows.batch import Batch
from model.formats.fingerprint import WHOLE, fingerprint
from model.formats.stored import StoredModel
from model.formats.tensor_files import checksum_of
from train.errors import ConfigError
from train.inputs.prepare import Inputs
from train.inputs.starting_model import StartingModel
from train.workload import Workload

UNTOUCHED = "untouched tensors"  # of model.source. An export reads them again, and so does a run on images.
EXPERT_FORM = "experts"  # noted with the weights, since a resume does not read them
OF_THE_TASK = ("data", "packer's version", "custom objective")  # a loop over `Trainer` may change these
PROBE_TOLERANCE = 1e-4  # for other chips and other versions of JAX


def of_weights(
    start: StartingModel, reference: StoredModel | None, resumed: Mapping[str, str] | None
) -> dict[str, str]:
    """Fingerprints of the stored weights that the run still needs, by the key that names them. Each is read whole."""
    found, known, stored = {}, resumed or {}, start.inputs.stored
    method, key = start.config.traits, start.config.traits.other_model_key
    if stored and (start.adapter or method.holds_reference or (method.scores_reference and resumed is None)):
        found["model.source"] = fingerprint(stored, known.get("model.source"))
    if stored and stored.original and resumed is None:
        stored.fetch()
        found |= {UNTOUCHED: checksum_of(stored.untouched())} if stored.untouched() else {}
        found |= {EXPERT_FORM: "separate"} if stored.original.separate_experts else {}
    if stored and resumed is not None and start.inputs.vision:  # the tower is read again
        found[UNTOUCHED] = checksum_of(stored.untouched())
    if stored and (earlier := start.earlier):
        base = earlier.base_fingerprint
        if resumed is None and base not in (None, found["model.source"]) and base != fingerprint(stored, base):
            raise ConfigError(
                "lora.init was trained on another model than model.source. Name its base as model.source. To put it on "
                "this one even so, name the run's adapter/ folder as lora.init."
            )
        is_whole = known.get("lora.init", WHOLE).startswith(WHOLE)
        digest = hashlib.sha256()
        for name in sorted(earlier.specs):
            digest.update(earlier.read(name, () if is_whole else (slice(0, 1),)).tobytes())
        found["lora.init"] = (WHOLE if is_whole else "") + digest.hexdigest()[:32]
    if key and reference and epath.Path(reference.pinned).exists():  # a Hub commit cannot change
        found[key] = fingerprint(reference, known.get(key))
    return found


def of_contents(inputs: Inputs, objective: Any, optimizer: Any, workload: Workload) -> dict[str, Any]:
    """Fingerprints of the data, the tokenizer, and the names of the custom functions."""
    optimizers = workload.optimizers.items() if optimizer else ()
    states = [f"{name}.{field}{x.shape}" for name, each in optimizers for field, x in each.abstract_state.items()]
    return {
        "model's architecture": inputs.architecture.parameters,
        "tokenizer or chat template": inputs.tokenizer.fingerprint,
        "data": inputs.corpus.fingerprint,
        "packer's version": inputs.rows.version,
        "custom objective": getattr(objective, "__name__", "unnamed") if objective else None,
        "custom optimizer": [getattr(optimizer, "__name__", "unnamed"), *states] if optimizer else None,
    }


def _wave(*shape: int) -> np.ndarray:
    """Fixed values between 0 and 1."""
    return np.abs(np.sin(np.arange(1, np.prod(shape) + 1, dtype=np.float64))).astype(np.float32).reshape(shape)


def _probe_objective(workload: Workload) -> list[Any]:
    places_BL = np.arange(workload.length, dtype=np.int32)[None]
    segments_BL, positions_BL = np.divmod(places_BL, max(1, workload.length // 4))
    targets_BL, wave_BL = positions_BL > 0, _wave(1, workload.length)
    tokens_BL = places_BL % workload.architecture.vocab_size
    columns = dict.fromkeys(workload.columns, wave_BL)
    batch = Batch(tokens_BL, segments_BL + 1, positions_BL, targets_BL, np.zeros(1, np.int32), columns).map(jnp.asarray)

    def loss(log_probs_BL: jax.Array) -> tuple[jax.Array, jax.Array]:
        sums = workload.loss.objective(log_probs_BL, batch)
        return sums["loss"], sums["count"]

    sums, gradient_BL = jax.jit(jax.value_and_grad(loss, has_aux=True))(-8 * wave_BL**4 * targets_BL)
    return [*sums, jnp.abs(gradient_BL).sum()]


def _probe_optimizer(workload: Workload) -> list[Any]:
    def two_updates(make: Any, axes: int) -> jax.Array:
        weight, optimizer = _wave(*[4] * axes), make(jnp.float32(0.1))
        state = optimizer.init(weight)
        for gradient in (weight - 0.5, weight**2):
            change, state = optimizer.update(jnp.asarray(gradient), state, jnp.asarray(weight))
        return jnp.abs(change).sum()

    each_weight = ((each.make, len(each.spec.shape) - each.spec.stacked) for each in workload.optimizers.values())
    return [jax.jit(functools.partial(two_updates, *each))() for each in each_weight]


def of_behaviour(objective: Any, optimizer: Any, workload: Workload) -> dict[str, list[float]]:
    """What each custom function gives on fixed inputs. Its name would not show a changed argument or body."""
    probes = {"custom objective": objective and _probe_objective, "custom optimizer": optimizer and _probe_optimizer}
    return {name: np.nan_to_num(np.array(probe(workload), float)).tolist() for name, probe in probes.items() if probe}


def changed_behaviour(before: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> list[str]:
    return [name for name in before if name in now and not np.allclose(before[name], now[name], PROBE_TOLERANCE, 0)]
