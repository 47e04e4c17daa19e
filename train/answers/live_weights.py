"""A run's weights as a sampler reads them, between its updates."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from model.decoder import Decoder
from model.dithering import dithered_whole
from model.sampling.programs import Programs
from model.sharding import MESH_AXES, abstract_unstacked, abstract_weight
from model.variables import Unstacked
from model.vision.config import ImageReader
from train.errors import ConfigError
from train.plan.planner import Plan
from train.plan.sampling import NO_ROOM, Demand, SamplingPlan, held_by, plan_sampling
from train.shapes import Arrays, shardings
from train.step import TrainStep
from train.workload import Workload


class Copying(NamedTuple):
    """How the weights that a sampler cannot read in place are gathered and rounded for it."""

    mesh: Mesh
    abstract_copies: dict[str, Any]
    jitted: Any  # from the run's weights of those names to the copies


def _copying_for(train_step: TrainStep, plan: SamplingPlan) -> Copying:
    mesh, specs = Mesh(train_step.mesh.devices.reshape(plan.mesh.grid), MESH_AXES), train_step.workload.specs
    unstacked = {name for name, spec in specs.items() if spec.stacked and spec.is_large}
    copies: dict[str, Any] = {
        name: (abstract_unstacked if name in unstacked else abstract_weight)(specs[name], mesh, dtype)
        for name, dtype in plan.dtypes.items()
    }

    def copy_of(name: str, weight: Any) -> Any:
        if isinstance(weight, Unstacked):  # it is frozen, and held as the model reads it
            return weight
        as_read = dithered_whole(weight, train_step.dither_seed, name, specs[name]).astype(copies[name].dtype)
        return Unstacked.of(as_read) if name in unstacked else as_read

    def copy_all(weights: Arrays) -> Arrays:
        return {name: copy_of(name, weight) for name, weight in weights.items()}

    return Copying(mesh, copies, jax.jit(copy_all, out_shardings=shardings(copies)))


class LiveWeights:
    """A sampler's weights, planned for the room that training leaves.

    They are copied once for all the answers of a call, and the copies are dropped with the cache after it.
    """

    def __init__(self, workload: Workload, training: Plan, images: ImageReader | None = None) -> None:
        self._workload, self._training = workload, training
        self.chip, self.trials = training.hardware.chip, training.trials
        self.tower, self.images = workload.tower, images
        self.arrays: Arrays = {}  # the run's own, once they are loaded. Planning and compiling need none.
        self._copyings: dict[Any, Copying] = {}

    @property
    def _train_step(self) -> TrainStep:
        assert self._training.train_step, "a plan that is only an estimate has nothing to compile"
        return self._training.train_step

    def plan(self, demand: Demand) -> SamplingPlan:
        workload, hardware = self._workload, self._training.hardware
        held = held_by(workload, self._training.chosen, self.chip.platform)
        plan = plan_sampling(workload.architecture, workload.specs, workload.dtype, hardware, demand, held)
        if not plan:
            raise ConfigError(NO_ROOM.format(demand.length))
        return plan

    def _copying(self, plan: SamplingPlan) -> Copying:
        key = (plan.mesh, *plan.dtypes.items())
        if key not in self._copyings:
            self._copyings[key] = _copying_for(self._train_step, plan)
        return self._copyings[key]

    def _around(self, weights: Arrays, mesh: Mesh) -> Decoder:
        execution = dataclasses.replace(self._train_step.execution, fuse_projections=False, mlp_chunks=1)
        return Decoder(self._workload.architecture, weights, mesh, execution, self._workload.adapter)

    def decoder_to_compile(self, plan: SamplingPlan) -> Decoder:
        copying = self._copying(plan)
        return self._around(self._train_step.shapes.weights | copying.abstract_copies, copying.mesh)

    def decoder(self, plan: SamplingPlan) -> Decoder:
        copying = self._copying(plan)
        copies = copying.jitted({name: self.arrays[name] for name in plan.dtypes})
        return self._around(self.arrays | copies, copying.mesh)

    def working_bytes(self, plan: SamplingPlan, programs: Programs) -> float:
        """The compiler's figure, for the largest of sampling's programs and the one that copies the weights."""
        needs = [program.memory_analysis().temp_size_in_bytes for program in programs.widest().values()]
        weights = {name: self._train_step.shapes.weights[name] for name in plan.dtypes}
        copying = self._copying(plan).jitted.lower(weights).compile()
        # The cache does not exist yet while the weights are copied.
        return max(copying.memory_analysis().temp_size_in_bytes - plan.memory["the cache"], *needs)
