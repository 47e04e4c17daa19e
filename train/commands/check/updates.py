"""A small model that trains, samples, saves and restores on the chips that are present."""

import contextlib
import dataclasses
import functools
import math
import tempfile
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from model.architecture import Architecture
from model.attention import CHECKED_LENGTH
from model.config import DeltaNetSizes
from model.kernels import Kernels, plain_kernels
from model.lora import Adapter
from model.sharding import MeshShape, make_mesh
from train.checkpoints.checkpoint import Checkpoints, Progress
from train.commands.check.generated import packed_rows, repeated_updates
from train.commands.check.kernels import Mismatch, speed_up
from train.commands.check.sampling import check_sampling
from train.config.schema import OptimizerConfig
from train.hosts.cluster import Cluster
from train.learner import Learner, frozen_weights, starting_masters
from train.objectives import Loss
from train.plan.flags import compiler_options
from train.plan.hardware import Hardware
from train.step import TrainStep
from train.workload import Layout, Workload

SMALL = Architecture(layers=3, hidden_size=256, heads=4, kv_heads=2, mlp_size=512, vocab_size=1000, head_dim=64)
# Of a weight's gradient. Rounding stays well below these, and a wrong mask or a lost shard is far above.
TOLERANCES = {"bfloat16": 0.06, "float32": 1e-3, "float8": 0.3, "int8": 0.1}
Trained = tuple[float, dict[str, np.ndarray]]  # the last loss, and Adam's running mean of each weight's gradient


def _models() -> dict[str, tuple[Architecture, Adapter | None]]:
    mixed = dataclasses.replace(
        SMALL, layers=3, mixers=("delta", "local", "global"), sliding_window=96, delta_net=DeltaNetSizes(2, 4)
    )
    return {"plain": (SMALL, None), "LoRA": (SMALL, Adapter(rank=16, alpha=32)), "delta net": (mixed, None)}


def _agreement(trained: Trained, standard: Trained, its_name: str, tolerance: float) -> str:
    (loss, found), (expected_loss, expected) = trained, standard
    errors = {name: np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in expected.items()}
    for name, error in errors.items():
        if not error < tolerance:
            raise Mismatch(f"the gradient of {name} differs from {its_name}'s by {error:.1%}")
    if not math.isclose(loss, expected_loss, rel_tol=tolerance / 20):
        raise Mismatch(f"the loss is {loss:.4f}, and {its_name}'s {expected_loss:.4f}")
    return f"gradients within {max(errors.values()):.1e} of {its_name}'s"


class UpdateChecks:
    """Two updates under each layout, against float32 with dense attention and whole weights."""

    def __init__(self, hardware: Hardware, dtype: str, kernels: Kernels) -> None:
        self.hardware, self.dtype, self.kernels = hardware, dtype, kernels
        fsdp = math.gcd(hardware.chips, 32)  # what divides the small model
        self._split = MeshShape(hardware.chips // fsdp, fsdp)
        self._reference = functools.cache(self._train_reference)

    def variants(self) -> dict[str, dict[str, Any]]:
        split: dict[str, Any] = {"mesh": self._split}
        data, fsdp = self._split[:2]
        variants = {"fsdp" if fsdp > 1 else "plain": split, "remat": split | {"remat": "full"}}
        variants |= {f"offloaded {what}": split | {"offload": what} for what in ("optimizer", "activations")}
        variants |= {model: split | {"model": model} for model in ("LoRA", "delta net")}
        if fsdp > 1:
            variants["tensor"] = {"mesh": MeshShape(data, fsdp // 2, tensor=2)}
            variants["context"] = {"mesh": MeshShape(data, fsdp // 2, context=2), "mlp_chunks": 2}
        if fsdp > 2:  # the update's last micro-batch leaves one copy of the model with no targets
            variants["data beside fsdp"] = {"mesh": MeshShape(2 * data, fsdp // 2)}
        return variants

    def _train_step(
        self, dtype: str, model: str = "plain", matmul_dtype: str | None = None, **settings: Any
    ) -> TrainStep:
        (architecture, adapter), length = _models()[model], CHECKED_LENGTH[self.hardware.chip.platform]
        layout = Layout(MeshShape(self.hardware.chips), 1, "none", "none", self.kernels, head_chunk=128)
        layout = dataclasses.replace(layout, **settings)
        workload = Workload(architecture, dtype, length, OptimizerConfig(), Loss(), adapter, evaluates=False)
        workload = dataclasses.replace(workload, matmul_dtype=matmul_dtype)
        return TrainStep(workload, layout, make_mesh(layout.mesh, jax.devices()))

    def _train(self, train_step: TrainStep) -> Trained:
        options = compiler_options(self.hardware.chip, train_step.workload.dtype, train_step.mesh)
        compiled = {
            name: each.jitted.lower(*each.arguments).compile(options) for name, each in train_step.programs().items()
        }
        base = frozen_weights(train_step, None, train_step.workload.base_dtypes, {})
        learner = Learner(train_step, compiled, base, starting_masters(train_step, None), 0)
        rows = packed_rows(self.hardware.chips + 1, train_step.workload.length, SMALL.vocab_size)
        *_, last = repeated_updates(learner, rows, 2, rate=3e-4)
        means = {
            name: jax.device_put(each.state["mu"], train_step.shapes.weights[name].sharding)
            for name, each in learner.masters.items()
        }
        return last["loss"] / last["count"], multihost_utils.process_allgather(means, tiled=True)

    def _train_reference(self, model: str) -> Trained:
        return self._train(
            self._train_step("float32", model, kernels=plain_kernels("reference", self.hardware.chip.platform))
        )

    def compare(self, settings: dict[str, Any]) -> str:
        found, expected = (
            self._train(self._train_step(self.dtype, **settings)),
            self._reference(settings.get("model", "plain")),
        )
        return _agreement(found, expected, "the reference", TOLERANCES[self.dtype])

    @functools.cached_property
    def _in_compute_dtype(self) -> Trained:
        return self._train(self._train_step(self.dtype))

    def in_eight_bits(self, matmul_dtype: str) -> str:
        found = self._train(self._train_step(self.dtype, matmul_dtype=matmul_dtype))
        agreement = _agreement(found, self._in_compute_dtype, self.dtype, TOLERANCES[matmul_dtype])
        return f"{agreement}, and a projection at {speed_up(self.dtype, matmul_dtype):.2f} times its speed"

    def sample(self, model: str) -> str:
        return check_sampling(self._train_step(self.dtype, model, mesh=self._split), self.hardware)

    def save_and_restore(self, cluster: Cluster, parent: str | None) -> str:
        """Save, and restore onto another mesh if there is one. A restore compares sums that are taken on the chips."""
        masters = starting_masters(self._train_step(self.dtype, mesh=self._split), None)
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as no_files:
            name = cluster.all_gather_object(f"podtune-check-{uuid.uuid4().hex}")[0]
            folder = epath.Path(parent or scratch).expanduser() / name
            try:
                with contextlib.closing(Checkpoints(folder, 1, cluster)) as checkpoints:
                    checkpoints.save(masters, Progress(step=1), Path(no_files))
                    checkpoints.wait()
                    restored = checkpoints.restore(self._train_step(self.dtype).shapes.masters, [1])[0]
            finally:
                if cluster.is_main:
                    folder.rmtree(missing_ok=True)
        return (
            f"{len(jax.tree.leaves(restored))} arrays came back with the same bits, from {parent or 'a local folder'}"
        )
