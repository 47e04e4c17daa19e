"""How the decoder computes. Beyond rounding, none of it changes the result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from model import platforms
from model.attention.dense import CUDNN_FORWARD
from model.config import GATE_UP, QUERY_KEY_VALUE
from model.kernels import Kernels

# The outputs that each policy saves for the backward pass, beside a layer's input and routing.
# `context` is the attention kernel's, and `up` includes the experts' first projection.
# Even `none` recomputes norms and other cheap steps, and gathers the weights again rather than hold all of them.
# Only a model with a norm after its MLP has any use for `down`.
REMAT_POLICIES = {
    "none": ("context", *QUERY_KEY_VALUE, "output", "down", "gate", "up"),
    "keep_gate": ("context", *QUERY_KEY_VALUE, "output", "down", "gate"),
    "keep_attention": ("context", *QUERY_KEY_VALUE, "output", "down"),
    "keep_context": ("context",),
    "full": (),
}


@dataclass(frozen=True)
class Execution:
    dtype: str = "float32"
    kernels: Kernels = Kernels()  # noqa: RUF009
    remat: str = "none"
    offload_activations: bool = False
    head_chunk: int = 128  # tokens of each device whose logits exist at once
    fuse_projections: bool = False  # this bypasses the projections' own modules, so it is not for an edited model
    dither_seed: int | None = None  # for rounding float32 matrices to bfloat16. None rounds to the nearest value.
    shares_prefix: bool = False  # rows may hold several answers after one prompt
    mlp_chunks: int = 1  # of a device's sequence shard of a row. Nothing inside the MLP is then saved.
    matmul_dtype: str | None = None  # float8 or int8, for the layers' projections

    def remat_policy(self) -> Callable[..., Any]:
        kept = ("layer_input", "routing", *REMAT_POLICIES[self.remat])
        if "gate" in kept:  # memory is not short, so the few numbers between an adapter's factors are kept too
            kept += ("low_rank",)
        offloaded = [
            name for name in kept if name not in ("context", "routing", "low_rank") and self.offload_activations
        ]
        by_name = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[name for name in kept if name not in offloaded],
            names_which_can_be_offloaded=offloaded,
            offload_src="device",
            offload_dst="pinned_host",
        )

        def policy(primitive: Any, *inputs: Any, **parameters: Any) -> Any:
            return "context" in kept if primitive.name == CUDNN_FORWARD else by_name(primitive, *inputs, **parameters)

        return policy

    def fused_groups(self) -> list[tuple[str, ...]]:
        # In 8 bits, fused projections would share the scale of each token's gradient, which would change the result.
        groups = platforms.choices().fused if self.fuse_projections and not self.matmul_dtype else ()
        # One matmul could not recompute `up` without `gate`.
        return [group for group in groups if (group, self.remat) != (GATE_UP, "keep_gate")]
