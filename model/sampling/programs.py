"""Sampling's three programs: `prefill` reads a chunk of prompts, `copy` copies slots, and `decode` adds several tokens
to every sequence.

Each changes the cache in place. Their other inputs have a leading axis over the shards of the rows.
Shapes: B slots, C positions of a slot, R runs of T prompt tokens, U the steps of one call, V vocabulary.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from model import vocabulary
from model.decoder import Decoder, Tokens
from model.kernels import Kernels
from model.sampling.cache import Cache, CacheSize, empty_cache
from model.sampling.choice import Sampling
from model.sampling.layers import SamplingModel, SamplingModelBuilder, joined_partitions, through_layers
from model.sharding import RULES, VOCAB_AXES, MeshShape, any_in_lockstep, gather, own_part
from model.vision.config import ImageTokens, Tower

RUN = 16  # prompts are padded to whole runs of this many tokens, and a chunk holds the runs of several
NARROWING = 4
MOST_STEPS = 16  # in one call, after which finished sequences give up their slots
ROWS, CACHE = P(RULES["rows"]), P(RULES["rows"], RULES["kv_heads"])  # how they are split


class Sequences(NamedTuple):
    """The sequences that are being decoded. The cache holds all the known tokens of each but the last."""

    ids_BC: Any  # -1 after the known tokens
    known_B: Any
    end_B: Any  # it has finished when that many are known
    keys_B2: Any
    offsets_B: Any = None  # of their positions, where images take up fewer of those than they have tokens


def prefill(prepared: SamplingModel, cache: Cache, tokens_RT: Tokens, slots_R: Array) -> Cache:
    return through_layers(prepared, cache, tokens_RT, slots_R)[1]


def copy(cache: Cache, sources_B: Array) -> Cache:
    """Make each slot a copy of its source, which is itself or a slot that stays as it is."""
    is_kept_B = sources_B == jnp.arange(len(sources_B))
    targets_B = jnp.argsort(is_kept_B)

    def one_slot(index: Array, cache: Cache) -> Cache:
        target = targets_B[index]
        return jax.tree.map(lambda x: lax.dynamic_update_index_in_dim(x, x[sources_B[target]], target, 0), cache)

    return lax.fori_loop(0, (~is_kept_B).sum(), one_slot, cache)


def decode(
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    image_id: int | None,
    prepared: SamplingModel,
    cache: Cache,
    start: Sequences,
    steps: Array,
) -> tuple[Cache, tuple[Array, ...]]:
    """The new tokens of all shards, as (B, U) with -1 after a sequence's end, their log-probabilities and entropies."""
    model, architecture, slots_B = prepared.model, prepared.model.architecture, jnp.arange(len(start.known_B))

    def any_is_live(now: Sequences) -> Array:
        return any_in_lockstep((now.known_B < now.end_B).any())

    def one_step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        _, step, cache, now, found = state
        is_live_B = now.known_B < now.end_B
        last_B = now.ids_BC[slots_B, now.known_B - 1].clip(0)
        images = None if now.offsets_B is None else ImageTokens(None, None, now.offsets_B[:, None], None)
        tokens = Tokens(last_B, jnp.where(is_live_B, now.known_B - 1, -1), now.known_B, images)
        x, cache = through_layers(prepared, cache, tokens, None)
        hidden, head, _ = model.to_head(x[0], {})
        hidden = gather(hidden, RULES["fsdp"] + RULES["sequence_parallel"])
        logits = vocabulary.logits(hidden, head.merged(x.dtype), architecture)
        logits_BV = own_part(gather(logits, VOCAB_AXES, axis=1), RULES["fsdp"])[:, : architecture.vocab_size]
        keys_B = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(now.keys_B2, impl="threefry2x32"), now.known_B)
        allowed_BV = logits_BV if image_id is None else logits_BV.at[:, image_id].set(-jnp.inf)
        chosen_B = sampling.choose(allowed_BV, now.ids_BC, keys_B)
        log_probs_BV = jax.nn.log_softmax(logits_BV)
        measures_B = log_probs_BV[slots_B, chosen_B], -(jnp.exp(log_probs_BV) * log_probs_BV).sum(1)
        tokens_B = jnp.where(is_live_B, chosen_B, -1)
        now = now._replace(
            ids_BC=now.ids_BC.at[slots_B, now.known_B].set(tokens_B, mode="drop"),
            known_B=now.known_B + is_live_B,
            end_B=jnp.where(jnp.isin(tokens_B, jnp.array(stop_ids, jnp.int32)), 0, now.end_B),
        )
        found = found.at[..., step].set(jnp.stack([tokens_B, *(x.view(jnp.int32) for x in measures_B)]))
        return any_is_live(now) & (step + 1 < steps[0]), step + 1, cache, now, found

    # The results travel as the bits of one array, and so in one collective.
    first = (any_is_live(start), jnp.int32(0), cache, start, jnp.full((3, len(slots_B), MOST_STEPS), -1, jnp.int32))
    _, _, cache, _, found = lax.while_loop(lambda state: state[0], one_step, first)
    found = gather(found, RULES["rows"], axis=1)
    return cache, (found[0], *found[1:].view(jnp.float32))


def _jitted(function: Callable[..., Any], outputs: Any) -> Any:
    def on_a_device(model: Decoder, joined: Any, *rest: Any) -> Any:
        return function(SamplingModel(model, joined), *rest)

    def program(prepared: SamplingModel, cache: Cache, *inputs: Any) -> Any:
        partitions = (joined_partitions(prepared.model), CACHE, *[ROWS] * len(inputs))
        return prepared.model.on_each_device(on_a_device, partitions, outputs)(prepared.joined, cache, *inputs)

    return jax.jit(program, donate_argnums=1)


class Programs:
    """Sampling's programs for one shape of model and cache. `model` may be abstract."""

    def __init__(
        self,
        model: Decoder,
        size: CacheSize,
        sampling: Sampling,
        stop_ids: Sequence[int],
        compiler_options: Mapping[str, Any] | None = None,
        kernels: Kernels | None = None,
        tower: Tower | None = None,
    ) -> None:
        """Set up the programs. `kernels` replace the model's own. With a `tower`, prompts may have images."""
        self.tower, self._dtype = tower, model.execution.dtype
        model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), model)
        model.execution = dataclasses.replace(model.execution, kernels=kernels or model.execution.kernels)
        self.kernels = model.execution.kernels
        self.size, self.stop_ids, self._options = size, tuple(stop_ids), dict(compiler_options or {})
        mesh, self._rows = MeshShape(**model.mesh.shape), NamedSharding(model.mesh, ROWS)
        self.shards = mesh.row_shards
        # The last few sequences are decoded by narrower programs, in the first slots.
        narrower = (size.slots // NARROWING**times // mesh.tensor * mesh.tensor for times in (1, 2))
        self.widths = [size.slots, *(width for width in narrower if width >= NARROWING)]
        self._jitted = {
            "prefill": _jitted(prefill, CACHE),
            "copy": _jitted(lambda _, *inputs: copy(*inputs), CACHE),
            "decode": _jitted(
                functools.partial(decode, sampling, self.stop_ids, tower.token_id if tower else None), (CACHE, P())
            ),
        }
        dtype, kernel = model.execution.dtype, model.execution.kernels.decoding
        empty = functools.partial(empty_cache, model.architecture, size, self.shards, dtype, kernel)
        self.empty_cache = jax.jit(empty, out_shardings=NamedSharding(model.mesh, CACHE))
        self.prepare = SamplingModelBuilder(model)
        self._compiled: dict[tuple[str, int], Any] = {}

    def traced(self, name: str, count: int) -> Any:
        """A program, traced for `count` runs, slots or sequences on each shard."""

        def rows(*rest: int, count: int = count, dtype: Any = np.int32) -> Any:
            return jax.ShapeDtypeStruct((self.shards * count, *rest), dtype, sharding=self._rows)

        def of_images(rest: tuple[int, ...], kind: str) -> Any:
            return rows(RUN, *rest, dtype=self._dtype if kind == "features" else kind)

        tower = self.tower
        offsets = rows() if tower and tower.pair_axes else None
        inputs = {
            "prefill": (
                Tokens(rows(RUN), rows(RUN), rows(RUN), tower.image_tokens(of_images) if tower else None),
                rows(),
            ),
            "copy": (rows(),),
            "decode": (
                Sequences(rows(self.size.length), rows(), rows(), rows(2, dtype=np.uint32), offsets),
                rows(count=1),
            ),
        }
        return self._jitted[name].trace(self.prepare.abstract, self.empty_cache.eval_shape(), *inputs[name])

    def compiled(self, name: str, count: int) -> Any:
        if (name, count) not in self._compiled:
            self._compiled[name, count] = self.traced(name, count).lower().compile(self._options)
        return self._compiled[name, count]

    def widest(self) -> dict[str, Any]:
        """The compiled programs that run the model on the most tokens."""
        counts = {"prefill": self.size.prompt_chunk // RUN, "decode": self.size.slots}
        return {name: self.compiled(name, count) for name, count in counts.items()}

    def compile(self) -> None:
        """Compile all the programs, ahead of their first use."""
        self.widest()
        self.compiled("copy", self.size.slots)
        for width in self.widths:
            self.compiled("decode", width)

    def call(self, name: str, prepared: SamplingModel, cache: Cache, *inputs: Any) -> Any:
        """Run a program. `inputs` are NumPy arrays, whose first axis is the shard."""

        def placed(x: np.ndarray) -> Array:
            whole = x.reshape(-1, *x.shape[2:])
            return jax.make_array_from_callback(whole.shape, self._rows, whole.__getitem__)

        return self.compiled(name, jax.tree.leaves(inputs)[0].shape[1])(prepared, cache, *jax.tree.map(placed, inputs))
