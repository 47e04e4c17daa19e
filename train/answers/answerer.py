"""Samples from the weights of a run, between its updates."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from model.decoder import Decoder
from model.dithering import dithered_whole
from model.sampling import extend
from model.sampling.answers import Answer
from model.sampling.choice import Sampling
from model.sampling.programs import RUN, Programs
from model.sharding import MESH_AXES, abstract_weight
from train.plan.chips import Chip
from train.plan.flags import sampling_options
from train.plan.sampling import SamplingPlan
from train.step import Arrays, Step, shardings


class Answerer:
    """The weights are gathered and rounded once for all the answers of a call, and dropped with the cache after it."""

    def __init__(self, step: Step, plan: SamplingPlan, chip: Chip, sampling: Sampling, stop_ids: Sequence[int]) -> None:
        self.plan, self._step = plan, step
        self._mesh = Mesh(step.mesh.devices.reshape(plan.mesh.grid), MESH_AXES)
        specs = step.workload.specs
        copies: dict[str, Any] = {
            name: abstract_weight(specs[name], self._mesh, dtype) for name, dtype in plan.dtypes.items()
        }

        def copied(weights: Arrays) -> Arrays:
            as_read = {name: dithered_whole(x, step.dither_seed, name, specs[name]) for name, x in weights.items()}
            return {name: x.astype(copies[name].dtype) for name, x in as_read.items()}

        self._names, self._copied = list(copies), jax.jit(copied, out_shardings=shardings(copies))
        options = sampling_options(chip, self._mesh)
        self.programs = Programs(
            self._model(dict[str, Any](step.weights) | copies), plan.size, sampling, stop_ids, options
        )

    def _model(self, weights: Arrays) -> Decoder:
        workload = self._step.workload
        execution = dataclasses.replace(self._step.execution, fuse_projections=False, mlp_pieces=1)
        return Decoder(workload.architecture, weights, self._mesh, execution, workload.adapter)

    def working_bytes(self) -> float:
        """The compiler's figure, for the largest of the programs."""
        size, weights = self.plan.size, {name: self._step.weights[name] for name in self._names}
        counts = {"read": size.prompt_chunk // RUN, "decode": size.slots}
        needs = [self.programs.compiled(*each).memory_analysis().temp_size_in_bytes for each in counts.items()]
        copying: Any = self._copied.lower(weights).compile().memory_analysis()
        return max(copying.temp_size_in_bytes - self.plan.memory["the cache"], *needs)  # which does not exist yet

    def extend(self, weights: Arrays, answers: Sequence[Answer], progress: Callable[[], None]) -> None:
        copies = self._copied({name: weights[name] for name in self._names})
        extend(self.programs, self._model(weights | copies), answers, progress)
