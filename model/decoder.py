"""The model: embedding, stacked layers, final norm and head.

`Decoder.__call__` gives logits from whole arrays. The other methods run inside `jax.shard_map`, on one device's part
of each weight. Training calls `run_layers` and then `run_head`, which never holds all the logits. Their
`grad_acc` has the gradient accumulators of `model.gradient_sums`, and is empty where no gradient is wanted.

Shapes: B rows, L a row's length, S this device's part of that, N tokens, D hidden size, V vocabulary. Under context
parallelism, `Tokens` and the layers have one shard of each row, and L is then that shard's length.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from model import platforms, vocabulary
from model.architecture import Architecture
from model.config import LayerKind
from model.dithering import dithered_shard
from model.divergence import Divergence, TeacherOutputs
from model.errors import ModelError
from model.execution import Execution
from model.gradient_sums import GradAcc, accumulate_into
from model.layer_scan import LayerScan, scan_layers
from model.layers.basics import AttentionBackend, Context, Dropout, Linear, Parts
from model.layers.block import LAYER_INPUTS, Layer
from model.layers.table import Table
from model.lora import EMPTY_ADAPTER, Adapter, weight_specs
from model.ops.matmul import project
from model.ops.rope import rotation
from model.packed_rows import PackedRows, Routing, SharedPrefixRows, example_ends, starting_cache
from model.sharding import (
    RULES,
    TOKEN_AXES,
    VOCAB_AXES,
    MeshShape,
    fsdp_axes,
    gather,
    gather_layer,
    own_part,
    weight_partition,
)
from model.specs import WeightSpec
from model.variables import Frozen, Weights, flatten
from model.vision.config import ImageTokens


class Tokens(NamedTuple):
    ids_BL: Array
    positions_BL: Array
    lengths_BL: Array  # of each token's example
    images: ImageTokens | None = None


class SharedInputs(NamedTuple):
    """What every layer reads, beside its own weights."""

    positions_BL: Array
    rotations: dict[Any, Any]  # RoPE's cosines and sines, for each kind of attention
    backend_args: tuple[Any, ...]
    dropout_keys_B: Array | None
    deep_features_BSKD: Array | None


class TargetValues(NamedTuple):
    """What the head finds for each target token. Other tokens get 0 or false."""

    # Under a teacher it is minus the divergence from it. A classifier gives its logits, with an axis of labels.
    log_probs_BL: Array
    is_top_BL: Array  # whether it is the likeliest token; under a teacher, whether both rank the same one first
    from_logits: dict[str, Array]


class Decoder(nnx.Module):
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        mesh: Mesh,
        execution: Execution,
        adapter: Adapter | None = None,
        frozen_layers: tuple[int, ...] = (),
        source: str | None = None,
    ) -> None:
        """Build the modules around `weights`.

        `source` is the stored model that the weights came from. `frozen_layers` have no gradient sums.
        """
        self.architecture, self.mesh, self.execution = architecture, mesh, execution
        self.adapter, self.frozen_layers, self.source = adapter, frozen_layers, source
        lora = adapter or EMPTY_ADAPTER
        variable_types: dict[str, Any] = dict.fromkeys(lora.weights(architecture), nnx.LoRAParam)
        variable_types |= {name: Frozen for name, spec in architecture.weights.items() if spec.role == "constant"}
        variables = {name: variable_types.get(name, Frozen if adapter else nnx.Param)(x) for name, x in weights.items()}
        parts = Parts(architecture, variables, lora)
        self.embedding = Table("embedding", variables, lora)
        # One module stands for all the layers. Each of its weights has a leading axis, which `scan_layers` slices.
        self.layers = Layer(parts)
        self.final_norm = parts.norm("final_norm")
        self.head = Table("head", variables, lora) if "head" in architecture.weights else None
        if architecture.labels:
            self.score = Linear("score", parts)
        if architecture.layer_embedding_size:
            self.layer_embedding = Table("layer_embedding", variables, lora)
            self.embedding_projection = Linear("embedding_projection", parts)
            self.embedding_projection_norm = parts.norm("embedding_projection_norm")

    # What training calls, on each device.

    def run_layers(
        self,
        tokens_BL: Array,
        positions_BL: Array,
        segments_BL: Array,
        grad_acc: GradAcc,
        dropout_keys_B: Array | None = None,
        images: ImageTokens | None = None,
    ) -> tuple[Array, Routing | None, GradAcc]:
        """The last layer's output for packed rows."""
        architecture, length = self.architecture, tokens_BL.shape[1]
        lengths_BL = example_ends(segments_BL) - jnp.arange(length) + positions_BL
        positions_BL = jnp.where(segments_BL > 0, positions_BL, -1) if architecture.mixture else positions_BL
        whole = Tokens(tokens_BL, positions_BL, lengths_BL, images)
        tokens = jax.tree.map(lambda x: own_part(x, RULES["context_parallel"], axis=1), whole)
        make_backend = functools.partial(SharedPrefixRows if self.execution.shares_prefix else PackedRows, architecture)
        rows, own_length = tokens.ids_BL.shape
        cache = starting_cache(architecture, rows, own_length, self.execution.dtype)
        x_BSD, weights, rotations, grad_acc = self.before_layers(tokens, grad_acc)
        backend_args = (segments_BL, positions_BL, images.ahead if images else None)
        deep_BSKD = self.deep_features(tokens.images)
        shared = SharedInputs(tokens.positions_BL, rotations, backend_args, dropout_keys_B, deep_BSKD)
        (x_BSD, cache), grad_acc = scan_layers(
            self.layer_scan(make_backend, weights, grad_acc), (x_BSD, cache), shared, weights, grad_acc
        )
        return x_BSD, cache.get("routing"), {name: each for name, each in grad_acc.items() if name != LAYER_INPUTS}

    def run_head(
        self,
        x_BSD: Array,
        tokens_BL: Array,
        targets_BL: Array,
        grad_acc: GradAcc,
        has_uniform_gradient: bool = False,
        teacher: TeacherOutputs | None = None,
        from_logits: vocabulary.FromLogits | None = None,
    ) -> tuple[TargetValues, GradAcc]:
        """The head's results for the output of `run_layers`.

        `has_uniform_gradient` says that the loss is a fixed multiple of their sum, so the head can skip a matmul.
        """
        if self.architecture.labels:
            logits_BSC, grad_acc = self.label_logits(x_BSD, grad_acc)
            logits_BLC = jnp.where(targets_BL[..., None], gather(logits_BSC, TOKEN_AXES, axis=1), 0)
            return TargetValues(logits_BLC, jnp.zeros_like(targets_BL), {}), grad_acc
        hidden_ND, head, grad_acc = self.to_head(x_BSD.reshape(-1, x_BSD.shape[-1]), grad_acc)
        # A row's first token is never a target, so rolling it to the end is harmless.
        labels_N, wanted_N = (
            own_part(jnp.roll(x, -1, axis=1), TOKEN_AXES, axis=1).reshape(-1) for x in (tokens_BL, targets_BL)
        )
        loss_fn: Any = vocabulary.label_log_probs
        names: tuple[str, ...] = ()
        teacher_head_VD = None
        if teacher:  # its hidden state stands in for each token's label, and its head makes a distribution of that
            loss_fn, labels_N, teacher_head_VD = teacher.loss_fn, teacher.hidden_ND, teacher.head_VD
        elif from_logits:
            loss_fn = vocabulary.WithFromLogits(from_logits, self.architecture.vocab_size)
            names = vocabulary.names_from_logits(from_logits, self.architecture.vocab_size)
        loss = vocabulary.ChunkedLoss(self.architecture, loss_fn, 1 + len(names), has_uniform_gradient)
        values, is_top_N = vocabulary.token_values(
            loss, hidden_ND, head, labels_N, teacher_head_VD, wanted_N, self.execution.head_chunk
        )

        def in_rows(x_N: Array) -> Array:
            return jnp.roll(gather(x_N.reshape(len(tokens_BL), -1), TOKEN_AXES, axis=1), 1, axis=1)

        log_probs_BL, *further = map(in_rows, values)
        return TargetValues(log_probs_BL, in_rows(is_top_N), dict(zip(names, further, strict=True))), grad_acc

    # What a user calls, with whole arrays.

    def __call__(self, ids: ArrayLike, segments: ArrayLike | None = None) -> Array:
        """Float32 logits, as (rows, length, vocabulary). A classifier's are of its labels.

        Where rows hold several examples, `segments` numbers them from 1, and is 0 on padding. An example attends only
        to itself, and its positions start at 0.
        """
        return (_whole_label_logits if self.architecture.labels else _whole_logits)(self, *self._checked(ids, segments))

    def hidden(self, ids: ArrayLike, segments: ArrayLike | None = None) -> Array:
        """The last hidden states after the final norm, in float32, as (rows, length, hidden size)."""
        return _whole_hidden(self, *self._checked(ids, segments))

    def _checked(self, ids: ArrayLike, segments: ArrayLike | None) -> tuple[Array, Array]:
        ids_BL, size = jnp.asarray(ids), self.architecture.vocab_size
        if ids_BL.ndim != 2 or not ids_BL.size or not jnp.issubdtype(ids_BL.dtype, jnp.integer):
            raise ModelError(f"ids must be integers of (rows, length), not {ids_BL.dtype} of {ids_BL.shape}.")
        if not isinstance(ids, jax.core.Tracer) and getattr(ids, "is_fully_addressable", True):
            low, high = int(np.min(np.asarray(ids))), int(np.max(np.asarray(ids)))
            if low < 0 or high >= size:
                raise ModelError(f"ids must be from 0 to {size - 1}, but run from {low} to {high}.")
        segments_BL = jnp.ones(ids_BL.shape, jnp.int32) if segments is None else jnp.asarray(segments, jnp.int32)
        if segments_BL.shape != ids_BL.shape:
            raise ModelError(f"segments is {segments_BL.shape}, but ids is {ids_BL.shape}.")
        return ids_BL.astype(jnp.int32), segments_BL

    # The parts of both, which sampling uses too.

    @property
    def specs(self) -> Mapping[str, WeightSpec]:
        return weight_specs(self.architecture, self.adapter)

    def on_each_device(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
        """`function(model, *arrays)` under `shard_map`. `inputs` and `outputs` are the arrays' partitions."""
        (skeleton, weights), specs = flatten(self), self.specs
        partitions = {name: weight_partition(specs[name]) if name in specs else P() for name in weights}
        sharded = jax.shard_map(
            lambda weights, *arrays: function(skeleton.fill(weights), *arrays),
            mesh=self.mesh,
            in_specs=(partitions, *inputs),
            out_specs=outputs,
            check_vma=False,
        )
        return functools.partial(sharded, weights)

    def _accumulating(self, child: str, grad_acc: GradAcc) -> tuple[Any, GradAcc]:
        """A child module whose gradients go to `grad_acc`."""
        skeleton, weights = flatten({child: getattr(self, child)})
        weights, grad_acc = accumulate_into(weights, grad_acc)
        return skeleton.fill(weights)[child], grad_acc

    def _look_up(self, name: str, ids_BL: Array, grad_acc: GradAcc) -> tuple[Array, GradAcc]:
        ids_BS = own_part(ids_BL, RULES["sequence_parallel"], axis=1)
        table, grad_acc = self._accumulating(name, grad_acc)
        x_ND = vocabulary.embed(table.shard(self.execution.dither_seed), ids_BS.reshape(-1), self.execution.dtype)
        return x_ND.reshape(*ids_BS.shape, -1), grad_acc

    def _layer_inputs(self, tokens: Tokens, x_BSD: Array, grad_acc: GradAcc) -> tuple[Array, GradAcc]:
        """Each layer's own embedding of the tokens, as (layers, B, S, its size)."""
        architecture, name = self.architecture, "embedding_projection"
        size = architecture.layer_embedding_size
        own, grad_acc = self._look_up("layer_embedding", tokens.ids_BL, grad_acc)
        if tokens.images and tokens.images.is_image is not None:  # those have the pad token's row, which is not trained
            is_image_BS1 = own_part(tokens.images.is_image, RULES["sequence_parallel"], axis=1)[..., None]
            own = jnp.where(is_image_BS1, lax.stop_gradient(own), own)
        projection, grad_acc = self._accumulating(name, grad_acc)
        norm, grad_acc = self._accumulating(f"{name}_norm", grad_acc)
        shard = dithered_shard(projection.weight[...], self.execution.dither_seed, name, self.specs[name], 0)
        projected = project(x_BSD.reshape(-1, x_BSD.shape[-1]), gather(shard, RULES["fsdp"])).astype(jnp.float32)
        shape = (*x_BSD.shape[:2], architecture.layers, size)
        both = norm(projected.reshape(shape) * architecture.hidden_size**-0.5) + (own * size**0.5).reshape(shape)
        return jnp.moveaxis(both * 0.5**0.5, 2, 0), grad_acc

    def layer_scan(
        self, make_backend: Callable[..., AttentionBackend], weights: Weights, grad_acc: GradAcc
    ) -> LayerScan:
        """How this model's layers are run. A cache passes from layer to layer through `make_backend(*backend_args)`."""
        skeleton, specs, execution = flatten({"layers": self.layers})[0], self.specs, self.execution

        def run_layer(
            kind: LayerKind, carry: Any, gathered: Weights, layer: Array, shared: SharedInputs
        ) -> tuple[Array, Any]:
            x_BSD, cache = carry
            positions_BL, rotations, backend_args, dropout_keys_B, deep_BSKD = shared
            start = jax.lax.axis_index(RULES["context_parallel"]) * positions_BL.shape[1]
            dropout = None if dropout_keys_B is None else Dropout(dropout_keys_B, start)
            cos_sin = rotations.get(kind.mixer) if kind.rotates else None
            context = Context(
                layer, kind, execution, positions_BL, cos_sin, make_backend(*backend_args), dropout, gathered
            )
            x_BSD, cache = skeleton.fill(gathered)["layers"](checkpoint_name(x_BSD, "layer_input"), cache, context)
            if deep_BSKD is not None:
                x_BSD += jnp.take(deep_BSKD, layer, axis=2, mode="fill", fill_value=0)
            return x_BSD, cache

        def dither(name: str, shard: Array, place: Array) -> Array:
            return dithered_shard(shard, execution.dither_seed, name, specs[name], place) if name in specs else shard

        def is_read_in_place(name: str) -> bool:
            """Whether a weight is read from within its stack.

            The experts' kernels are given a layer's number, unless its matrices must be rounded or gathered.
            """
            spec = specs[name]
            is_ready = weights[name].dtype == execution.dtype and lax.axis_size(fsdp_axes(spec)) == 1
            return bool(spec.experts) and spec.is_matrix and is_ready

        held = {name: specs[name].layers if name in specs else range(self.architecture.layers) for name in weights}
        frozen = {name: self.frozen_layers if name in specs else () for name in held}
        trained = {name: [n for n in held[name] if n not in frozen[name]] for name in held if name in grad_acc}
        untrained = [name for name in weights if name in specs and name not in grad_acc]
        return LayerScan(
            layer=run_layer,
            dither=dither,
            gather=functools.partial(gather_layer, specs, execution.fused_groups()),
            dtype=execution.dtype,
            remat_policy=execution.remat_policy(),
            unrolled=platforms.choices().unrolled_layers,
            kinds=self.architecture.kinds,
            held=held,
            trained=trained,
            left_in_stacks={name for name in untrained if is_read_in_place(name)},
        )

    def before_layers(self, tokens: Tokens, grad_acc: GradAcc) -> tuple[Array, Weights, dict[Any, Any], GradAcc]:
        """The first layer's input, the layers' stacked arrays, and each kind of attention's rotation."""
        architecture, weights = self.architecture, flatten({"layers": self.layers})[1]
        x_BSD, grad_acc = self._look_up("embedding", tokens.ids_BL, grad_acc)
        if (scale := architecture.embedding_scale) != 1:
            x_BSD *= architecture.hidden_size**0.5 if scale == "sqrt" else scale
        if (images := tokens.images) and images.features is not None:
            features_BSD, is_image_BS = (
                own_part(x, RULES["sequence_parallel"], axis=1) for x in (images.features, images.is_image)
            )
            x_BSD = jnp.where(is_image_BS[..., None], features_BSD[..., : architecture.hidden_size], x_BSD)
        if architecture.layer_embedding_size:
            inputs, grad_acc = self._layer_inputs(tokens, x_BSD, grad_acc)
            weights[LAYER_INPUTS] = inputs.astype(x_BSD.dtype)
            # As an accumulator, they get their gradient back from the scan, and so it reaches the embeddings.
            if any("embedding" in name for name in grad_acc):
                grad_acc = grad_acc | {LAYER_INPUTS: inputs[None]}
        places = (tokens.positions_BL, tokens.lengths_BL, images.offsets if images else None)
        rotations = {mixer: rotation(architecture, mixer, *places) for mixer in architecture.attention_mixers}
        return x_BSD, weights, rotations, grad_acc

    def deep_features(self, images: ImageTokens | None) -> Array | None:
        """What a tower adds to the outputs of the first K layers, as (B, S, K, D), if it does."""
        size = self.architecture.hidden_size
        if not images or images.features is None or images.features.shape[-1] == size:
            return None
        deep = own_part(images.features[..., size:], RULES["sequence_parallel"], axis=1)
        return deep.reshape(*deep.shape[:2], -1, size)

    def to_head(self, x: Array, grad_acc: GradAcc) -> tuple[Array, vocabulary.TableShard, GradAcc]:
        """The last layer's output normalised, and the table that turns it into logits."""
        final_norm, grad_acc = self._accumulating("final_norm", grad_acc)
        head, grad_acc = self._accumulating("embedding" if self.head is None else "head", grad_acc)
        divisor = self.architecture.logit_divisor
        hidden = final_norm(x) if divisor == 1 else (final_norm(x.astype(jnp.float32)) / divisor).astype(x.dtype)
        return hidden, head.shard(self.execution.dither_seed), grad_acc

    def label_logits(self, x_BSD: Array, grad_acc: GradAcc) -> tuple[Array, GradAcc]:
        """A classifier's float32 logits for the output of `run_layers`, as (B, S, labels)."""
        final_norm, grad_acc = self._accumulating("final_norm", grad_acc)
        score, grad_acc = self._accumulating("score", grad_acc)
        hidden_BSD, score_CD = final_norm(x_BSD).astype(jnp.float32), score.weight[...].astype(jnp.float32)
        return jnp.einsum("bsd,cd->bsc", hidden_BSD, score_CD, precision="highest"), grad_acc

    def teacher_outputs(self, tokens_BL: Array, positions_BL: Array, segments_BL: Array, beta: float) -> TeacherOutputs:
        x_BSD, *_ = self.run_layers(tokens_BL, positions_BL, segments_BL, {})
        hidden_ND, head, _ = self.to_head(x_BSD.reshape(-1, x_BSD.shape[-1]), {})
        return TeacherOutputs(Divergence(self.architecture, beta), hidden_ND, head.merged(hidden_ND.dtype))


def _last_layer_output(model: Decoder, ids_BL: Array, segments_BL: Array) -> tuple[Array, GradAcc]:
    index = jnp.arange(ids_BL.shape[1])
    starts_BL = lax.cummax(jnp.where(segments_BL != jnp.roll(segments_BL, 1, axis=1), index, 0), axis=1)
    # The weights are passed as their own accumulators, so that `jax.grad` returns their gradients.
    grad_acc = {
        name: weight.astype(jnp.float32)[None] for name, weight in flatten(nnx.state(model, nnx.Param))[1].items()
    }
    x_BSD, _, grad_acc = model.run_layers(ids_BL, index - starts_BL, segments_BL, grad_acc)
    return x_BSD, grad_acc


def _device_hidden(model: Decoder, ids_BL: Array, segments_BL: Array) -> Array:
    x_BSD, grad_acc = _last_layer_output(model, ids_BL, segments_BL)
    final_norm, _ = model._accumulating("final_norm", grad_acc)
    return final_norm(x_BSD).astype(jnp.float32)


def _device_label_logits(model: Decoder, ids_BL: Array, segments_BL: Array) -> Array:
    return model.label_logits(*_last_layer_output(model, ids_BL, segments_BL))[0]


def _device_logits(model: Decoder, ids_BL: Array, segments_BL: Array) -> Array:
    hidden_BSD, head, _ = model.to_head(*_last_layer_output(model, ids_BL, segments_BL))
    hidden_BLD = gather(
        gather(hidden_BSD, TOKEN_AXES, axis=1), tuple(axis for axis in RULES["rows"] if axis in VOCAB_AXES)
    )
    hidden_ND = hidden_BLD.reshape(-1, hidden_BLD.shape[-1])
    logits_NV = vocabulary.logits(hidden_ND, head.merged(hidden_ND.dtype), model.architecture)
    return logits_NV.reshape(*hidden_BLD.shape[:2], -1)


def _on_whole_rows(model: Decoder, function: Callable[..., Array], output: P, *inputs_BL: Array) -> Array:
    """Pads the rows so that they divide among the devices, and cuts the padding off the result."""
    (rows, length), shape = inputs_BL[0].shape, MeshShape(**model.mesh.shape)
    padding = ((0, -rows % shape.row_shards), (0, -length % shape.token_shards))
    sharded = model.on_each_device(function, (P(RULES["rows"]),) * len(inputs_BL), output)
    return sharded(*(jnp.pad(each, padding) for each in inputs_BL))[:rows, :length]


@jax.jit
def _whole_hidden(model: Decoder, ids_BL: Array, segments_BL: Array) -> Array:
    return _on_whole_rows(model, _device_hidden, P(RULES["rows"], TOKEN_AXES), ids_BL, segments_BL)


@jax.jit
def _whole_label_logits(model: Decoder, ids_BL: Array, segments_BL: Array) -> Array:
    return _on_whole_rows(model, _device_label_logits, P(RULES["rows"], TOKEN_AXES), ids_BL, segments_BL)


@jax.jit
def _whole_logits(model: Decoder, ids_BL: Array, segments_BL: Array) -> Array:
    logits_BLV = _on_whole_rows(model, _device_logits, P("data", None, VOCAB_AXES), ids_BL, segments_BL)
    return logits_BLV[..., : model.architecture.vocab_size]
