"""What a run computes, and how that is spread over the hardware."""

import functools
from dataclasses import dataclass
from typing import Any

from data.rows.batch import WEIGHTS
from model.architecture import Architecture
from model.kernels import Kernels
from model.lora import Adapter, weight_specs
from model.platforms import Choices
from model.sharding import MeshShape
from model.specs import WeightSpec
from model.vision.config import Tower
from model.vocabulary import names_from_logits
from train.config.schema import OptimizerConfig
from train.objectives import Loss, columns_read
from train.optimizer import MakeOptimizer, WeightOptimizer, optimizer_for


@dataclass(frozen=True)
class Layout:
    """How an update is spread over the hardware. It changes speed and memory, never the result."""

    mesh: MeshShape
    micro_rows: int
    remat: str
    offload: str
    kernels: Kernels
    head_chunk: int
    mlp_chunks: int = 1

    @property
    def attention(self) -> str:
        return self.kernels.attention

    def micro_tokens(self, length: int) -> int:
        """A micro-batch's tokens on each chip."""
        return self.micro_rows * length // self.mesh.token_shards

    def offloads(self, what: str) -> bool:
        return self.offload in (what, "all")

    def settings(self) -> dict[str, Any]:
        """The layout as the `parallel` section of a configuration."""
        return {"mesh": self.mesh.settings} | {
            name: getattr(self, name) for name in ("micro_rows", "remat", "offload", "attention")
        }

    def __str__(self) -> str:
        parts = [f"{self.mesh}, micro_rows {self.micro_rows}, remat {self.remat}, offload {self.offload}"]
        parts.append(f"attention {self.attention}")
        if self.kernels.unpacked_attention:
            parts.append("cuDNN for rows of one example")
        if self.mlp_chunks > 1:
            parts.append(f"the MLP in {self.mlp_chunks} chunks")
        return ", ".join(parts)


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    dtype: str
    length: int
    optimizer: OptimizerConfig
    loss: Loss
    adapter: Adapter | None = None
    stored_dtype: str = "bfloat16"  # of an adapter's frozen base, which is held so when computing in float32
    seed: int = 0
    evaluates: bool = True
    trains: bool = True
    frozen_weights: frozenset[str] = frozenset()  # with `frozen_layers`, from `model.freeze`
    frozen_layers: tuple[int, ...] = ()
    custom_optimizer: MakeOptimizer | None = None
    dither_seed: int | None = None  # None rounds master weights to the nearest value
    balance: float = 0.0  # the weight of a mixture's balancing loss
    has_groups: bool = False  # of answers to one prompt
    holds_reference: bool = False  # a second copy of the master weights, as they started
    temperature: float = 1.0  # of the logits
    teacher: "Workload | None" = None
    teacher_vocab_size: int | None = None  # where it is smaller than the student's
    divergence_beta: float = 1.0  # from the teacher
    matmul_dtype: str | None = None  # of the layers' projections in training
    classifiers: "tuple[tuple[str, Workload], ...]" = ()  # each reward model, as (its pinned source, its workload)
    is_packed: bool = True  # a row that is trained on may hold several examples
    tower: Tower | None = None  # if the data has images
    image_share: float = 0.0  # of the tokens, which the tower must first encode

    @property
    def precision(self) -> str:
        return self.dtype + (f", with matmuls in {self.matmul_dtype}" if self.matmul_dtype else "")

    @property
    def models(self) -> "tuple[Workload, ...]":
        return (self, *filter(None, [self.teacher]), *(each for _, each in self.classifiers))

    @functools.cached_property
    def logit_columns(self) -> tuple[str, ...]:
        """The columns of a batch that the loss's `from_logits` gives."""
        return names_from_logits(self.loss.from_logits, self.architecture.vocab_size) if self.loss.from_logits else ()

    @functools.cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that a batch must be loaded with."""
        read = columns_read(self.loss.objective, self.length, len(self.architecture.labels))
        unloaded = (*self.logit_columns, *(() if self.loss.is_weighted else [WEIGHTS]))
        return tuple(name for name in read if name not in unloaded)

    @functools.cached_property
    def specs(self) -> dict[str, WeightSpec]:
        """Every array that the model reads."""
        return weight_specs(self.architecture, self.adapter)

    @functools.cached_property
    def base_dtypes(self) -> dict[str, Any]:
        """The frozen base weights under an adapter, which are read from the base model at every start."""
        held = self.stored_dtype if self.dtype == "float32" else self.dtype
        arrays = self.adapter.frozen(self.architecture, held) if self.adapter else {}
        return {name: dtype for name, (_, dtype) in arrays.items()}

    def unstacked(self, layout: Layout, choices: Choices) -> set[str]:
        """The weights that are held as an array for each layer. Unrolled layers then read them where they lie."""
        # XLA copies such an array for a loop inside a layer, and would make every layer's copy at the program's start.
        has_loops = layout.mlp_chunks > 1 or (self.architecture.mixture and layout.kernels.experts == "looped")
        if has_loops or not choices.unrolled_layers:
            return set()
        return {name for name in self.base_dtypes if self.specs[name].stacked and self.specs[name].is_large}

    def read_dtype(self, name: str, offloaded: bool) -> Any:
        """The dtype in which a weight is read.

        The model reads the master weights or, when those are on the host, a copy in the dtype that it would use.
        """
        return self.base_dtypes.get(name, self.dtype if offloaded and self.specs[name].is_matrix else "float32")

    @functools.cached_property
    def masters(self) -> dict[str, WeightSpec]:
        """The float32 master weights, which checkpoints hold."""
        return {name: spec for name, spec in self.specs.items() if name not in self.base_dtypes}

    @functools.cached_property
    def trained(self) -> dict[str, WeightSpec]:
        """The trained slices of the master weights, which have a gradient and optimizer state."""
        parts = {
            name: spec.of_layers(n for n in spec.layers if n not in self.frozen_layers) if spec.stacked else spec
            for name, spec in self.masters.items()
            if spec.role != "constant"
        }
        return {
            name: spec for name, spec in parts.items() if self.trains and spec.size and name not in self.frozen_weights
        }

    @functools.cached_property
    def optimizers(self) -> dict[str, WeightOptimizer]:
        trained = self.trained.items()
        return {name: optimizer_for(name, spec, self.optimizer, self.custom_optimizer) for name, spec in trained}
