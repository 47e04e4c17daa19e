"""Low-rank adapters: which arrays are trained, and which are frozen."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from model.architecture import Architecture
from model.ops.quantize import Kind, stored_arrays
from model.specs import WeightSpec

PROJECTIONS = ("query", "key", "value", "output", "gate", "up", "down")  # Llama's
TABLES = ("embedding", "head")
# Linear layers that are trained whole, if at all: a classifier's head, and those that PEFT's `all-linear` adapts and
# ours does not. Such an adapter is added to them.
SMALL_LINEARS = ("embedding_projection", "shared_weighting", "score")


def lora_a_name(architecture: Architecture, projection: str) -> str:
    """The name of its adapter's A. PEFT sees one tensor, and so has one A, where projections are published fused."""
    return f"{architecture.published_with(projection)[0]}_lora_a"


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    targets: tuple[str, ...] = PROJECTIONS
    dropout: float = 0.0
    also_train: tuple[str, ...] = ()  # of TABLES and SMALL_LINEARS, trained whole. A tied head is the embedding.
    token_ids: tuple[int, ...] = ()  # their rows of the other tables are trained, and replace the frozen ones
    quantize: Kind | None = None  # all the frozen projections
    layers: tuple[int, ...] | None = None  # those that have adapters; None is all

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def weights(self, architecture: Architecture) -> dict[str, WeightSpec]:
        """The trained arrays."""
        base = architecture.weights
        trained: dict[str, WeightSpec] = {}
        for name in self.targets:
            (_, outputs, inputs), (_, output_axis, input_axis) = base[name].shape, base[name].axes
            a = WeightSpec((0, self.rank, inputs), ("layers", "rank", input_axis), "low_rank")
            b = WeightSpec((0, outputs, self.rank), ("layers", output_axis, "rank"), "low_rank")
            if experts := base[name].experts:  # each has its own factors
                a = WeightSpec((0, experts * self.rank, inputs), base[name].axes, "low_rank", experts=experts)
                b = b._replace(experts=experts)
            if layers := [layer for layer in base[name].layers if not self.layers or layer in self.layers]:
                trained[lora_a_name(architecture, name)] = a.of_layers(layers)
                trained[f"{name}_lora_b"] = b.of_layers(layers)
        for name in filter(base.__contains__, TABLES):
            if name in self.also_train:
                trained[name] = base[name]
            elif self.token_ids:
                shape = (len(self.token_ids), architecture.hidden_size)
                trained[f"{name}_rows"] = WeightSpec(shape, ("token_ids", "hidden"), "token_rows")
        return trained | {name: base[name] for name in SMALL_LINEARS if name in self.also_train}

    def frozen(self, architecture: Architecture, stored_dtype: Any) -> dict[str, tuple[WeightSpec, Any]]:
        """The spec and dtype of every other array that the decoder reads."""
        frozen: dict[str, tuple[WeightSpec, Any]] = {}
        for name, spec in architecture.weights.items():
            if self.quantize and name in architecture.projections:
                frozen |= stored_arrays(name, spec, self.quantize)
            elif name not in self.also_train:
                frozen[name] = (spec, stored_dtype if spec.is_matrix else np.float32)
        return frozen


EMPTY_ADAPTER = Adapter(rank=1, alpha=1, targets=())


def dither_seeds(architecture: Architecture, adapter: Adapter | None, seed: int | None) -> dict[str, int]:
    """For each weight of the whole model that a run may change."""
    changed = (*adapter.targets, *adapter.also_train, *(TABLES if adapter.token_ids else ())) if adapter else None
    return {name: seed for name in architecture.weights if seed is not None and (changed is None or name in changed)}


def weight_specs(architecture: Architecture, adapter: Adapter | None) -> dict[str, WeightSpec]:
    """Every array that the decoder reads."""
    if adapter is None:
        return architecture.weights
    frozen = {name: spec for name, (spec, _) in adapter.frozen(architecture, None).items()}
    return frozen | adapter.weights(architecture)
