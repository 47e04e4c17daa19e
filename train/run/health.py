"""Signs that a run, or the model that it started from, is ruined."""

import logging
import math
import resource
import statistics
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from model.config import MoEConfig
from model.errors import ModelError, some_of
from train.console import ABOUT_THE_MODEL
from train.plan.chips import GIB
from train.shapes import TEACHER

log = logging.getLogger(__name__)

LAST_UPDATES = 5
COLLAPSED_SHARE = 0.9  # of a layer's choices, going to as few experts as one token has


class ExpertLoad:
    """Turns each update's choices of experts into metrics, and warns once if a router has collapsed."""

    def __init__(self, mixture: MoEConfig) -> None:
        self._mixture, self._may_warn = mixture, mixture.experts >= 2 * mixture.active

    def note(self, step: int, counts_LE: np.ndarray) -> dict[str, Any]:
        experts, active = self._mixture.experts, self._mixture.active
        shares_LE = counts_LE / counts_LE.sum(1, keepdims=True).clip(1)
        collapsed = np.flatnonzero(np.sort(shares_LE)[:, -active:].sum(1) > COLLAPSED_SHARE)
        if self._may_warn and len(collapsed):
            self._may_warn = False
            log.warning(
                "Routing has collapsed at update %d: in layer %s, %d of %d experts take nearly all tokens. "
                "Try moe.balance=0.001, or a lower optimizer.learning_rate.",
                *(step, some_of(map(str, collapsed)), active, experts),
                extra=ABOUT_THE_MODEL,
            )
        busiest = [round(float(share) * experts, 3) for share in shares_LE.max(1)]
        idle = (np.delete(counts_LE, self._mixture.dense_layers, axis=0) == 0).mean()
        return {"expert_load": busiest, "expert_load_max": max(busiest), "idle_experts": round(float(idle), 4)}


def refuse_non_finite(weights: dict[str, Array], teacher_key: str | None) -> None:
    def is_finite(name: str) -> bool:
        return all(jnp.isfinite(array).all() for array in jax.tree.leaves(weights[name]))

    if names := [name for name in sorted(weights) if not is_finite(name)]:
        own = [name for name in names if not name.startswith(TEACHER)]
        model, key = ("starting model", "model.source") if own else ("teacher", teacher_key)
        raise ModelError(
            f"The {model} has NaN or infinite values in {some_of(x.removeprefix(TEACHER) for x in own or names)}, so "
            f"nothing can be learned. Name an undamaged copy as {key}."
        )


def warn_if_diverged(lines: list[dict[str, Any]], slower: str) -> None:
    """Warn if the loss has diverged, in a run with no held-out data.

    One update's loss is noisy, so only a doubling counts. `slower` says how to train again at a lower rate.
    """
    # The file has null for a loss that is not finite.
    curve = [
        math.inf if x["loss"] is None else x["loss"] for x in lines if "loss" in x and x.get("skipped") != "no targets"
    ]
    if len(curve) > 1 and (last := statistics.median(curve[1:][-LAST_UPDATES:])) > curve[0] + abs(curve[0]):
        log.warning(
            "The model got worse: its training loss rose from %.4g to %.4g. Train again at a lower rate:\n  %s",
            *(curve[0], last, slower),
        )


def peak_memory_gib() -> float:
    if stats := jax.local_devices()[0].memory_stats():
        return (stats["peak_bytes_in_use"] + stats.get("peak_bytes_reserved", 0)) / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB
