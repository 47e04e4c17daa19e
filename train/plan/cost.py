"""The cost model: a chip's memory and an update's time under a layout, from the model's sizes alone."""

import dataclasses
import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from model.architecture import Architecture
from model.execution import REMAT_POLICIES
from model.lora import EMPTY_ADAPTER, PROJECTIONS
from model.platforms import CHOICES
from model.sharding import RULES, VOCAB_AXES, MeshShape, shard_size
from train.plan import rates
from train.plan.chips import Chip
from train.plan.hardware import Hardware
from train.plan.layer_costs import head_share, keys_seen, layer_costs, mixer_flops, mixing_flops
from train.workload import Layout, Workload

FLOAT32 = 4  # bytes
GB = 1e9
RESIDENT = (
    "frozen weights",
    "weights",
    "optimizer state",
    "gradient sums",
    "reference",
    "teacher",
    "reward models",
    "vision tower",
)  # between updates

# Assumptions, where no vendor publishes a figure.
DISPATCH_SECONDS = 1e-3  # for each micro-batch
EXPOSED_SHARE = 0.15  # of the shorter of two activities that overlap
GPU_CODE_BYTES = 16 << 20  # a bound on the kernels of a program that runs the model
# What the compiler reports, over the arrays that are alive at once. A TPU's counts the gaps between them, too.
FRAGMENTATION = {"tpu": 2.1, "gpu": 1.0, "cpu": 1.0}

# Counts, from the code of the step.
LOGIT_BYTES = 8  # a float32 logit and its gradient
HEAD_COPIES = 3  # of the hidden states, in float32: sorted, in chunks, and their gradient
REFERENCE_SCORE_BYTES = 12  # the dense kernel's float32 scores, probabilities and gradient
APPLY_COPIES = 4  # of a weight that the optimizer works on by itself: it and its state, or their temporaries
ATTENTION_BACKWARD = 2.5  # times the forward pass's FLOPs
DELTA_PASSES = 9  # over the delta rule's float32 arrays, in a forward and a backward pass together
ADAPTER_PASSES = 3  # over an adapted projection's input and its output: in the forward pass, and for two gradients
ACTIVATION_PASSES = 6  # times that each activation or its gradient is written or read
SUM_PASSES = 4  # over a micro-batch's float32 weights and sums
UPDATE_PASSES = 3  # beside a read and a write of weights and state: the sums are read twice and cleared
TENSOR_EXCHANGES = 10  # in a layer: four forward, four backward, and two gathers that are recomputed
CONTEXT_EXCHANGES = 3  # forward, recomputed and backward
EIGHT_BIT_PASSES = 3  # over each activation and weight, to find its scale and write its codes
EXPERT_EXCHANGES = 5  # two forward, two backward, and a gather that is recomputed
BUFFER_PASSES = 4  # over each of the experts' buffers
VOCABULARY_EXCHANGES = 5  # the embedding's two, the head's gather, and its float32 scatter


class Estimate(NamedTuple):
    memory: dict[str, float]  # bytes on a chip, by use
    host_bytes: float  # a chip's share of what is offloaded
    seconds: float  # for an update
    bound: str  # what takes most of that time
    save_bytes: float  # a chip's share of the copy that a save makes in its host's memory

    @property
    def memory_bytes(self) -> float:
        return sum(self.memory.values())


def _trained_layers(workload: Workload) -> float:
    """The share of the layers whose matrices get gradients."""
    return 0 if workload.adapter else 1 - len(workload.frozen_layers) / workload.architecture.layers


def _backward_layers(workload: Workload) -> float:
    """The share of the layers that the backward pass reaches. It ends at the lowest trained weight."""
    depth = workload.architecture.layers
    starts = [
        0 if name.startswith("embedding") else min(spec.layers, default=depth)
        for name, spec in workload.trained.items()
    ]
    return 1 - min(starts, default=depth) / depth


def _matmul_flops(workload: Workload, head_passes: int = 2) -> float:
    """One token's matmul FLOPs: 2 for each weight in the forward pass, for its input's gradient, and for its own."""
    architecture = workload.architecture
    head_is_trained = ("embedding" if architecture.tied_head else "head") in workload.trained
    layers = layer_costs(architecture)[1].parameters.total() * (
        1 + _backward_layers(workload) + _trained_layers(workload)
    )
    if architecture.labels:
        return 2 * (layers + 3 * architecture.weights["score"].size)
    return 2 * (layers + architecture.vocab_size * architecture.hidden_size * (head_passes + head_is_trained))


def model_flops(workload: Workload) -> float:
    """What one token of training must compute, without any recomputation."""
    attention = mixing_flops(workload.architecture, workload.length)
    return _matmul_flops(workload) + attention * (1 + 2 * _backward_layers(workload))


def cudnn_workspace_bytes(workload: Workload, layout: Layout) -> int:
    """The bytes of cuDNN's workspace.

    Its backward pass sums each query's gradient in float32, and holds key and value gradients for every head.
    """
    if layout.attention != "cudnn" and not layout.kernels.unpacked_attention:
        return 0
    heads = head_share(workload.architecture, layout.mesh).heads
    return layout.micro_rows * workload.length * heads * FLOAT32 * (2 * workload.architecture.head_dim + 1)


def _head_padding(workload: Workload, layout: Layout) -> float:
    """The factor by which attention grows where `context` does not divide its heads."""
    architecture, mesh = workload.architecture, layout.mesh
    return max(1, head_share(architecture, mesh).heads * mesh.token_shards / architecture.heads)


def _eight_bit_saving(workload: Workload, recomputed: float, chip: Chip) -> float:
    """The FLOPs of a token that 8 bits take off the time. Experts and weights' gradients stay as they are."""
    if not (workload.matmul_dtype and (rate := chip.eight_bit_flops(workload.matmul_dtype))):
        return 0
    whole = layer_costs(workload.architecture)[1]
    passes = 1 + _backward_layers(workload) * (1 + recomputed / whole.parameters.total())
    return 2 * whole.dense_weights * passes * (1 - chip.flops(workload.dtype) / rate)


@functools.cache
def _mixing_seconds(
    architecture: Architecture, length: int, dtype: str, kernel: str, chip: Chip
) -> tuple[float, float]:
    """A token's time in attention and in the delta rule's matmuls: in the forward pass, and in the backward pass."""
    forward = backward = 0.0
    for mixer, count in Counter(architecture.layer_mixers).items():
        flops = count * mixer_flops(architecture, mixer, length)
        if mixer == "delta":  # it multiplies in float32, by three passes of bfloat16 if that is the model's dtype
            seconds = flops * (1 if dtype == "float32" else 3) / rates.matmul_flops(chip, dtype)
            forward, backward = forward + seconds, backward + 2 * seconds
        else:
            sizes = (chip, dtype, kernel, architecture.kv_shape(mixer)[1], keys_seen(architecture, mixer, length))
            forward += flops / rates.attention_flops(*sizes, backward=False)
            backward += ATTENTION_BACKWARD * flops / rates.attention_flops(*sizes, backward=True)
    return forward, backward


def _arithmetic_seconds(workload: Workload, layout: Layout, chip: Chip) -> float:
    """The time of the arithmetic for one token of a micro-batch."""
    architecture, kernels, dtype = workload.architecture, layout.kernels, workload.dtype
    kept, backward, whole = REMAT_POLICIES[layout.remat], _backward_layers(workload), layer_costs(architecture)[1]
    recomputed = sum(whole.parameters[name] for name in PROJECTIONS if whole.widths[name] and name not in kept)
    if not whole.widths["up"] and "up" not in kept:  # only experts have it
        recomputed += whole.parameters["up"]
    # Other objectives than the next-token loss compute the logits twice.
    matmuls = _matmul_flops(workload, 2 if workload.loss.has_uniform_gradient else 3) + 2 * recomputed * backward
    matmuls += 2 * workload.teacher.architecture.active_parameters if workload.teacher else 0
    matmuls += 2 * architecture.active_parameters if workload.holds_reference else 0
    matmuls += sum(2 * each.architecture.active_parameters for _, each in workload.classifiers)
    matmuls -= _eight_bit_saving(workload, recomputed, chip)
    of_experts = whole.parameters.total() - whole.dense_weights
    experts = 2 * of_experts * (1 + backward + _trained_layers(workload) + (0 if "up" in kept else 2 / 3 * backward))
    kernel = kernels.unpacked_attention or kernels.attention
    forward_mixing, backward_mixing = _mixing_seconds(architecture, workload.length, dtype, kernel, chip)
    mixing = forward_mixing + backward * (backward_mixing + (0 if "context" in kept else forward_mixing))
    return (
        (matmuls - experts) / rates.matmul_flops(chip, dtype)
        + experts / rates.expert_flops(chip, dtype, kernels.experts)
        + mixing * _head_padding(workload, layout)
    )


def _adapted_widths(workload: Workload) -> float:
    """The numbers that go into and come out of adapters, for each token."""
    factors = (spec for spec in workload.masters.values() if spec.role == "low_rank")
    active = mixture.active / mixture.experts if (mixture := workload.architecture.mixture) else 0
    return (
        sum(spec.size * (active if spec.experts else 1) for spec in factors) / (workload.adapter or EMPTY_ADAPTER).rank
    )


class _Sizes(NamedTuple):
    """The sizes of things on one chip. All but the first two are bytes."""

    item: int  # bytes of a number in the compute dtype
    tokens: float  # of a micro-batch
    masters: dict[str, float]  # each float32 weight
    sums: dict[str, float]
    state: float  # the optimizer's
    saved: float  # the activations that a micro-batch keeps for its backward pass
    saved_on_host: float


Shards = tuple[dict[str, float], dict[str, float], float]  # the masters, sums and state of `_Sizes`


def shards_on(workload: Workload, mesh: MeshShape) -> Shards:
    masters, sums = (
        {name: float(FLOAT32 * shard_size(spec, mesh)) for name, spec in specs.items()}
        for specs in (workload.masters, workload.trained)
    )
    state = sum(
        x.dtype.itemsize * (shard_size(each.spec, mesh) if x.shape == each.spec.padded_shape else x.size)
        for each in workload.optimizers.values()
        for x in each.abstract_state.values()
    )
    return masters, sums, state


def _sizes(workload: Workload, layout: Layout, shards: Shards | None = None) -> _Sizes:
    mesh, item = layout.mesh, np.dtype(workload.dtype).itemsize
    tokens = layout.micro_tokens(workload.length)
    masters, sums, state = shards or shards_on(workload, mesh)
    whole = layer_costs(workload.architecture)[1]
    widths = whole.widths + Counter(up=whole.expert_up * mesh.size(RULES["experts"]))
    padding = {"context": _head_padding(workload, layout)}
    kept = {name: widths[name] * padding.get(name, 1) for name in ("layer_input", *REMAT_POLICIES[layout.remat])}
    on_chip = kept.get("context", 0) if layout.offloads("activations") else sum(kept.values())
    scale = _backward_layers(workload) * tokens * item
    return _Sizes(item, tokens, masters, sums, state, on_chip * scale, (sum(kept.values()) - on_chip) * scale)


def _working_bytes(workload: Workload, layout: Layout, sizes: _Sizes, platform: str) -> float:
    """The working space, which follows the larger of one layer's backward pass and the head's."""
    architecture, mesh, item = workload.architecture, layout.mesh, sizes.item
    row_tokens, hidden = sizes.tokens * mesh.tensor, architecture.hidden_size
    kinds = layer_costs(architecture)[0]
    # Each activation and its gradient, and under tensor parallelism the gathered rows and theirs.
    exchanging, fsdp = mesh.size(RULES["experts"]), mesh.size(RULES["fsdp"])
    share, later_chunks = head_share(architecture, mesh), 1 - 1 / layout.mlp_chunks
    layer = sizes.tokens * max(
        item * 2 * (kind.widths.total() - later_chunks * (kind.widths["gate"] + kind.widths["up"]))
        + item * (exchanging * (kind.expert_up + kind.expert_buffers))
        + FLOAT32 * kind.mixer_floats
        for kind in kinds
    )
    if mesh.tensor > 1:
        layer += 2 * item * row_tokens * hidden
    if mesh.context > 1:
        layer += item * share.widest * layout.micro_rows * workload.length
    score_bytes = {"reference": REFERENCE_SCORE_BYTES * share.heads, "cudnn": item}.get(layout.attention, 0)
    layer += score_bytes * layout.micro_rows * workload.length**2 + cudnn_workspace_bytes(workload, layout)
    # The whole weights and their gradient. Where layers are unrolled, a second layer's are on their way meanwhile.
    whole_layers = 2 if CHOICES[platform].unrolled_layers and fsdp > 1 else 1
    weights = whole_layers * max(kind.dense_weights / mesh.tensor + kind.expert_weights / exchanging for kind in kinds)
    layer += (item + FLOAT32 if _trained_layers(workload) else item) * weights

    table_gradient = max(sizes.sums.get(name, 0) for name in ("embedding", "head"))
    # The head is cast to the compute dtype, unless it is frozen and held in that already.
    is_cast = table_gradient or (workload.adapter and workload.base_dtypes.get("embedding") != workload.dtype)
    head = table_gradient + (item * shard_size(architecture.weights["embedding"], mesh) if is_cast else 0)
    head += LOGIT_BYTES * layout.head_chunk * architecture.vocab_size + HEAD_COPIES * FLOAT32 * sizes.tokens * hidden
    if architecture.labels:
        head = (
            LOGIT_BYTES * layout.micro_rows * workload.length * len(architecture.labels)
            + 2 * FLOAT32 * sizes.tokens * hidden
        )
    # Each layer's embedding of the tokens with its gradient, and at the end that of their table.
    layer_inputs = (item + 2 * FLOAT32) * sizes.tokens * architecture.layers * architecture.layer_embedding_size
    largest = max(layer, head, sizes.sums.get("layer_embedding", 0))
    return FRAGMENTATION[platform] * (largest + table_gradient + layer_inputs)


def _base_bytes(workload: Workload, layout: Layout) -> float:
    held = workload.base_dtypes.items()
    return sum(np.dtype(dtype).itemsize * shard_size(workload.specs[name], layout.mesh) for name, dtype in held)


def tower_bytes(workload: Workload) -> float:
    """Every chip has all of a tower's weights."""
    return workload.tower.parameters * np.dtype(workload.dtype).itemsize if workload.tower else 0


def _memory(workload: Workload, layout: Layout, sizes: _Sizes, platform: str) -> tuple[dict[str, float], float]:
    offloaded, masters = layout.offloads("optimizer"), sum(sizes.masters.values())
    resident = {
        "frozen weights": _base_bytes(workload, layout),
        "weights": masters * (sizes.item / FLOAT32 if offloaded else 1),
        "optimizer state": 0 if offloaded else sizes.state,
        "gradient sums": sum(sizes.sums.values()),
        "teacher": _base_bytes(workload.teacher, layout) if workload.teacher else 0,
        "reward models": sum(_base_bytes(each, layout) for _, each in workload.classifiers),
        "vision tower": tower_bytes(workload),
    }
    resident["reference"] = resident["weights"] if workload.holds_reference else 0.0
    # Ahead of a loop over layers, the compiler rounds all of their master weights at once.
    rounds_all = sizes.item < FLOAT32 and not offloaded and not CHOICES[platform].unrolled_layers
    stacked = sum(size for name, size in sizes.masters.items() if workload.specs[name].stacked)
    accumulating = {
        "weights in bfloat16": stacked * sizes.item / FLOAT32 if rounds_all else 0.0,
        "saved activations": sizes.saved,
        "working space": _working_bytes(workload, layout, sizes, platform),
    }
    if teacher := workload.teacher:  # its layers run before the student's, and its hidden states and logits beside them
        lesson = sizes.item * sizes.tokens * teacher.architecture.hidden_size * 2
        lesson += FLOAT32 * layout.head_chunk * teacher.architecture.vocab_size
        forward = _working_bytes(teacher, layout, _sizes(teacher, layout), platform) / 2
        accumulating["working space"] = max(accumulating["working space"] + lesson, forward - sizes.saved)
    for _, classifier in workload.classifiers:  # it runs between updates, a row at a time
        one_row = dataclasses.replace(layout, micro_rows=1, mlp_chunks=1)
        forward = _working_bytes(classifier, one_row, _sizes(classifier, one_row), platform) / 2
        accumulating["working space"] = max(accumulating["working space"], forward - sizes.saved)
    if tower := workload.tower:  # it runs between micro-batches, each of which comes with its features
        features = sizes.item * layout.micro_rows * workload.length * tower.feature_size
        accumulating["working space"] = max(accumulating["working space"], tower.working_bytes - sizes.saved) + features
    alone = [size for name, size in sizes.sums.items() if offloaded or not workload.optimizers[name].is_elementwise]
    applying = {"working space": APPLY_COPIES * max(alone, default=0.0)}
    passing = max(accumulating, applying, key=lambda uses: sum(uses.values()))
    return resident | passing, (masters + sizes.state if offloaded else 0) + sizes.saved_on_host


def _seconds(workload: Workload, layout: Layout, sizes: _Sizes, hardware: Hardware, rows: int) -> tuple[float, str]:
    architecture, mesh, chip = workload.architecture, layout.mesh, hardware.chip
    kept, backward, trained = REMAT_POLICIES[layout.remat], _backward_layers(workload), _trained_layers(workload)
    whole, exchanging, sums = layer_costs(architecture)[1], mesh.size(RULES["experts"]), sum(sizes.sums.values())
    widths = whole.widths + Counter(up=whole.expert_up * exchanging)
    dense_weights, expert_weights = whole.dense_weights / mesh.tensor, whole.expert_weights / exchanging
    layer_weights = dense_weights + expert_weights

    def collective(size: float, parts: int, span: int) -> float:
        """Seconds to gather or scatter `size` bytes over `parts` chips that lie within `span` neighbours."""
        seconds = size * (1 - 1 / parts) / (hardware.fast_gbs * GB)
        if (crossed := min(parts, span // hardware.group_chips)) > 1:
            seconds += size * crossed / parts * (1 - 1 / crossed) / (chip.network_gbs * GB)
        return seconds

    def all_to_all(size: float, parts: int, span: int) -> float:
        """Seconds for each chip to send an equal part of `size` bytes to every other."""
        crossed = max(1, min(parts, span // hardware.group_chips))
        return size * ((1 / crossed - 1 / parts) / hardware.fast_gbs + (1 - 1 / crossed) / chip.network_gbs) / GB

    # One micro-batch.
    arithmetic = sizes.tokens * _arithmetic_seconds(workload, layout, chip)
    if workload.tower:
        tower_flops = sizes.tokens * workload.image_share * workload.tower.token_flops
        arithmetic += tower_flops / rates.matmul_flops(chip, workload.dtype)
    activations = sizes.tokens * (ACTIVATION_PASSES * widths.total() + ADAPTER_PASSES * _adapted_widths(workload))
    activations += DELTA_PASSES * sizes.tokens * whole.mixer_floats * FLOAT32 / sizes.item
    activations += BUFFER_PASSES * sizes.tokens * whole.expert_buffers * exchanging
    if workload.matmul_dtype:
        activations += EIGHT_BIT_PASSES * (sizes.tokens * widths.total() + dense_weights)
    memory = (
        sizes.item * (activations + (1 + backward + trained) * layer_weights) + SUM_PASSES * sums
    ) / rates.memory_bytes(chip)
    # Weights are gathered for each pass and their gradients scattered in float32, behind the layers' work.
    copy_chips, moved_bytes = mesh.size(VOCAB_AXES), sizes.item * (1 + backward) + FLOAT32 * trained
    weight_links = collective(moved_bytes * dense_weights, mesh.size(RULES["fsdp"]), copy_chips)
    weight_links += collective(moved_bytes * expert_weights, mesh.fsdp * mesh.context, copy_chips)
    busy, hidden = max(arithmetic + memory, weight_links), min(arithmetic + memory, weight_links)
    # Nothing hides the transfers of activations, between chips or to the host and back.
    residual = sizes.item * sizes.tokens * architecture.hidden_size
    exchanges = architecture.layers * (TENSOR_EXCHANGES + ("output" not in kept))
    activation_links = collective(exchanges * residual * mesh.tensor, mesh.tensor, mesh.tensor)
    exchanges = len(architecture.layers_where(lambda kind: kind.has_experts)) * EXPERT_EXCHANGES
    activation_links += collective(exchanges * residual * exchanging, exchanging, mesh.expert * mesh.token_shards)
    heads = sizes.item * head_share(architecture, mesh).total * layout.micro_rows * workload.length
    activation_links += all_to_all(CONTEXT_EXCHANGES * heads, mesh.context, mesh.token_shards)
    activation_links += collective(VOCABULARY_EXCHANGES * residual * copy_chips, copy_chips, copy_chips)
    host = 2 * sizes.saved_on_host / (chip.host_gbs * GB)
    micro_batch = busy + EXPOSED_SHARE * hidden + activation_links + host + DISPATCH_SECONDS

    # Once in an update. An all-reduce is a scatter and a gather, and weights and state are read and written.
    count, moved = math.ceil(rows / (mesh.row_shards * layout.micro_rows)), 2 * (sums + sizes.state)
    reducing = collective(2 * sums, mesh.data, hardware.chips)
    applying = (moved + UPDATE_PASSES * sums) / rates.memory_bytes(chip)
    fetching = moved / (chip.host_gbs * GB) if layout.offloads("optimizer") else 0.0
    shares = {
        "arithmetic": count * arithmetic,
        "memory traffic": count * memory + applying,
        "link traffic": count * (weight_links + activation_links) + reducing,
        "host traffic": count * host + fetching,
    }
    return count * micro_batch + reducing + applying + fetching, max(shares, key=shares.__getitem__)


def estimate(
    workload: Workload, layout: Layout, hardware: Hardware, rows: int, shards: Shards | None = None
) -> Estimate:
    sizes = _sizes(workload, layout, shards)
    memory = _memory(workload, layout, sizes, hardware.chip.platform)
    # What is offloaded is written from where it lies. Of several copies of the model, one is saved.
    is_copied = workload.trains and not layout.offloads("optimizer")
    saved = sum(sizes.masters.values()) + sizes.state if is_copied else 0
    copies_on_a_host = max(1, hardware.chips_per_host // layout.mesh.size(VOCAB_AXES))
    return Estimate(*memory, *_seconds(workload, layout, sizes, hardware, rows), saved / copies_on_a_host)
