"""The mesh, the one table of sharding rules, and the collectives that follow from it.

The decoder runs inside `jax.shard_map`, so it sees one device's part of each array and every transfer is
written here. Differentiation turns each gather into a scatter and back.

A collective outside a loop must depend on, or feed, every loop that holds one. XLA's CPU runtime may otherwise
start the two in a different order on each device, and hang.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from model.architecture import Architecture
from model.specs import ROLES, WeightSpec
from model.variables import Unstacked

# Logical axis -> mesh axes. An axis that is not listed is whole on every device.
RULES: dict[str, tuple[str, ...]] = {
    # Activations. A row is cut into sequence shards, which meet only in `model.context_parallel`.
    # Between blocks, a sequence shard is split further along its length; inside them, along heads or mlp.
    "rows": ("data", "fsdp", "expert"),
    "context_parallel": ("context",),
    "sequence_parallel": ("tensor",),
    # Weights, and with them gradients and optimizer state.
    "vocab": ("tensor",),
    "heads": ("tensor",),
    "kv_heads": ("tensor",),
    "value_heads": ("tensor",),  # a delta net's, with one row each
    "mlp": ("tensor",),
    "experts": ("expert", "tensor"),  # each is whole on its device
    # Added to the `fsdp_axis` of each weight's role, unless it has them. The layer that needs the weight gathers it.
    "fsdp": ("fsdp", "expert", "context"),
}
VOCAB_AXES = RULES["vocab"] + RULES["fsdp"]
TOKEN_AXES = RULES["context_parallel"] + RULES["sequence_parallel"]  # all that split a row
MESH_AXES = ("data", "fsdp", "expert", "context", "tensor")  # from the slowest links to the fastest


class MeshShape(NamedTuple):
    data: int = 1
    fsdp: int = 1
    tensor: int = 1
    expert: int = 1
    context: int = 1

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    @property
    def row_shards(self) -> int:
        return self.size(RULES["rows"])

    @property
    def token_shards(self) -> int:
        return self.size(TOKEN_AXES)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(getattr(self, axis) for axis in MESH_AXES)

    @property
    def settings(self) -> dict[str, int]:
        return {axis: size for axis, size in self._asdict().items() if axis not in ("expert", "context") or size > 1}

    def __str__(self) -> str:
        return " x ".join(f"{axis} {size}" for axis, size in self.settings.items())


def slow_link_groups(devices: Sequence[Any]) -> list[list[Any]]:
    """Devices grouped so that links are fast within a group: TPU slices, or else hosts."""
    groups: dict[int, list[Any]] = {}
    for device in devices:
        # A GPU's slice is its host, or its NVLink domain, however many processes share that.
        key = device.process_index if device.platform == "cpu" else getattr(device, "slice_index", 0)
        groups.setdefault(key, []).append(device)
    return [groups[key] for key in sorted(groups)]


def make_mesh(shape: MeshShape, devices: Sequence[Any]) -> Mesh:
    """Lay devices out so that `data` crosses the slow links first, and then `fsdp`."""
    groups = slow_link_groups(devices)
    across_data = math.gcd(shape.data, len(groups))
    across_fsdp = len(groups) // across_data
    if devices[0].platform != "tpu" or shape.fsdp % across_fsdp:
        return Mesh(np.reshape(np.array(sum(groups, [])), shape.grid), MESH_AXES)  # noqa: RUF017
    within = (shape.data // across_data, shape.fsdp // across_fsdp, *shape.grid[2:])
    blocks = [mesh_utils.create_device_mesh(within, group, allow_split_physical_axes=True) for group in groups]
    copies = [np.concatenate(blocks[d * across_fsdp : (d + 1) * across_fsdp], axis=1) for d in range(across_data)]
    return Mesh(np.concatenate(copies), MESH_AXES)


def mesh_problem(
    architecture: Architecture, weights: Mapping[str, WeightSpec], shape: MeshShape, length: int
) -> str | None:
    """Why the model cannot be split over this mesh, or None if it can."""
    for mixer in architecture.attention_mixers:
        if (size := architecture.kv_shape(mixer)[0]) % shape.tensor:
            return f"tensor {shape.tensor} does not divide kv_heads ({size})"
    sizes = [("delta_net.key_heads", architecture.delta_net.key_heads)] if architecture.delta_net else []
    for name, size in [*sizes, ("batch.length", length)]:
        if size % shape.token_shards:
            named = " x ".join(f"{axis} {shape.size([axis])}" for axis in TOKEN_AXES if shape.size([axis]) > 1)
            return f"{named} does not divide {name} ({size})"
    if shape.expert > 1 and not architecture.mixture:
        return f"expert is {shape.expert}, but the model has no experts"
    if architecture.mixture and architecture.mixture.experts % (parts := shape.size(RULES["experts"])):
        return f"expert x tensor = {parts} does not divide the {architecture.mixture.experts} experts"
    for name, spec in weights.items():
        for size, axes in zip(spec.padded_shape, weight_axes(spec), strict=True):
            if size % (parts := shape.size(axes)):
                named = " x ".join(axis for axis in axes if axis in shape.settings)
                return f"{named} = {parts} does not divide the {size} rows of the {name} weight"
    return None


def fsdp_axes(spec: WeightSpec) -> tuple[str, ...]:
    if "value_heads" in spec.axes:  # so few rows would limit how many devices can share the model
        return ()
    return tuple(axis for axis in RULES["fsdp"] if "experts" not in spec.axes or axis not in RULES["experts"])


def weight_axes(spec: WeightSpec) -> list[tuple[str, ...]]:
    """The mesh axes that split each axis of a weight."""
    axes = [RULES.get(axis, ()) for axis in spec.axes]
    if (axis := ROLES[spec.role].fsdp_axis) is not None:
        axes[axis] += fsdp_axes(spec)
    return axes


def weight_partition(spec: WeightSpec) -> P:
    return P(*(axes or None for axes in weight_axes(spec)))


def stages_to_whole_matrices(spec: WeightSpec) -> list[P]:
    """Partitions that move a stacked weight's splits onto its layers. XLA would replicate it to move two at once."""
    (layers, *others), stages = weight_axes(spec), []
    for index, axes in enumerate(others if spec.stacked and not spec.experts else ()):
        if axes:
            layers += axes
            stages.append(P(layers, *[None] * (index + 1), *(later or None for later in others[index + 1 :])))
    return stages


def shard_size(spec: WeightSpec, shape: MeshShape) -> int:
    """The elements of a weight that one device holds."""
    return math.prod(spec.padded_shape) // math.prod(map(shape.size, weight_axes(spec)))


def abstract_weight(spec: WeightSpec, mesh: Mesh, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(spec.padded_shape, dtype, sharding=NamedSharding(mesh, weight_partition(spec)))


def abstract_unstacked(spec: WeightSpec, mesh: Mesh, dtype: Any) -> Unstacked:
    return Unstacked(tuple(abstract_weight(spec.of_layers([layer]), mesh, dtype) for layer in spec.layers))


def abstract_sum(spec: WeightSpec, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """The abstract gradient sum of a weight.

    It has a leading axis over the weight's copies, which are added once, at the update.
    """
    used = {axis for axes in weight_axes(spec) for axis in axes}
    copies = tuple(axis for axis in mesh.axis_names if axis not in used)
    shape = (math.prod(mesh.shape[axis] for axis in copies), *spec.padded_shape)
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P(copies, *weight_partition(spec))))


def gather(x: Array, mesh_axes: tuple[str, ...], axis: int = 0) -> Array:
    return x if lax.axis_size(mesh_axes) == 1 else lax.all_gather(x, mesh_axes, axis=axis, tiled=True)


def gather_layer(
    specs: Mapping[str, WeightSpec], fused: Sequence[Sequence[str]], shards: Mapping[str, Array], dtype: Any
) -> dict[str, Array]:
    """A layer's weights, from this device's fsdp shards of them. Matrices travel in `dtype`, or quantised.

    Each group of `fused` becomes one matrix, named as in `gate+up`. Its shards are concatenated, then gathered.
    """
    whole, joined = {}, [group for group in fused if shards.keys() >= set(group)]
    for group in (*joined, *([name] for name in shards if not any(name in group for group in joined))):
        spec, weight = specs.get(group[0]), shards[group[0]]
        if spec and (axis := ROLES[spec.role].fsdp_axis) is not None:
            weight = jnp.concatenate([shards[name] for name in group])
            weight = gather(weight.astype(dtype) if spec.is_matrix else weight, fsdp_axes(spec), axis % weight.ndim)
        whole["+".join(group)] = weight
    return whole


def scatter(x: Array, mesh_axes: tuple[str, ...], axis: int = 0) -> Array:
    """Add the devices' partial results, leaving each with its own part."""
    if lax.axis_size(mesh_axes) == 1:
        return x
    return lax.psum_scatter(x, mesh_axes, scatter_dimension=axis, tiled=True)


def any_in_lockstep(goes_on: Array) -> Array:
    """The condition of a loop that holds collectives: whether any device wants another turn.

    Copies of the model exchange nothing in such a loop, but they agree too. A TPU may synchronise all its chips at a
    collective, and would then wait for ever for one that had left the loop.
    """
    if lax.axis_size(VOCAB_AXES) == 1:
        return goes_on
    return lax.pmax(goes_on.astype(jnp.int32), MESH_AXES) > 0


def own_part(x: Array, mesh_axes: tuple[str, ...], axis: int = 0) -> Array:
    size = x.shape[axis] // lax.axis_size(mesh_axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(mesh_axes) * size, size, axis)
