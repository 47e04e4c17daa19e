"""The one sampler. `train`, `eval`, `generate`, `plan` and `check` differ only in the weights that they give it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from model.decoder import Decoder
from model.kernels import Kernels
from model.sampling import extend
from model.sampling.cache import CacheSize
from model.sampling.choice import Sampling
from model.sampling.completions import Completion
from model.sampling.programs import MOST_STEPS, RUN, Programs
from model.vision.config import ImageReader, Tower
from train.plan.chips import Chip
from train.plan.flags import sampling_options
from train.plan.kernels import Trials, compiling, layer_jobs, replaceable, with_fallback
from train.plan.sampling import Demand, SamplingPlan

MOST_KEPT = 4  # ways of drawing tokens, each of which holds its compiled programs


class SampledWeights(Protocol):
    """Where a sampler gets its weights: from a run's arrays (`LiveWeights`), or from files (`StoredWeights`)."""

    chip: Chip
    trials: Trials | None  # None if the chips are absent

    @property
    def tower(self) -> Tower | None: ...

    @property
    def images(self) -> ImageReader | None: ...

    def plan(self, demand: Demand) -> SamplingPlan:
        """The mesh and the cache for this demand. Raises `ConfigError` if not even one sequence fits."""

    def decoder_to_compile(self, plan: SamplingPlan) -> Decoder:
        """The model under a plan. Its arrays may be abstract."""

    def decoder(self, plan: SamplingPlan) -> Decoder:
        """The model under a plan, with its present weights."""


class PlannedSampling(NamedTuple):
    demand: Demand
    plan: SamplingPlan
    programs: Programs


class Sampler:
    """Samples answers. Its programs are compiled for a way of drawing tokens, so each `Sampling` is planned first."""

    def __init__(self, weights: SampledWeights, stop_ids: Sequence[int]) -> None:
        self.weights, self.stop_ids = weights, stop_ids
        self.planned: dict[Sampling, PlannedSampling] = {}

    def plan(self, sampling: Sampling, demand: Demand) -> PlannedSampling:
        """Plans for this demand in place of any earlier one. The programs are kept if they have the same shapes."""
        weights, earlier = self.weights, self.planned.get(sampling)
        plan = weights.plan(demand)
        if earlier and earlier.plan.has_shapes_of(plan) and earlier.programs.tower == weights.tower:
            programs = earlier.programs
        else:
            model = weights.decoder_to_compile(plan)
            programs = _working_programs(
                model, plan.size, sampling, self.stop_ids, weights.chip, weights.trials, weights.tower
            )
        self.planned[sampling] = PlannedSampling(demand, plan, programs)
        if len(self.planned) > MOST_KEPT:
            del self.planned[next(iter(self.planned))]
        return self.planned[sampling]

    def extend(
        self, sampling: Sampling, answers: Sequence[Completion], progress: Callable[[], None], steps: int = MOST_STEPS
    ) -> None:
        """Adds tokens until each answer is done or fills its slot. `progress` is called after every `steps` tokens."""
        _, plan, programs = self.planned[sampling]
        extend(programs, self.weights.decoder(plan), answers, progress, steps, self.weights.images)


def _working_programs(
    model: Decoder,
    size: CacheSize,
    sampling: Sampling,
    stop_ids: Sequence[int],
    chip: Chip,
    trials: Trials | None,
    tower: Tower | None = None,
) -> Programs:
    """Compile sampling's programs with kernels that work.

    It starts from the model's kernels. Without `trials` the chips are absent, and only the widest are compiled.
    """
    dtype, options = model.execution.dtype, sampling_options(chip, model.mesh)
    if tower and tower.is_bidirectional:  # a tile is then read in one chunk
        unit = RUN * model.mesh.shape["tensor"]
        size = size._replace(prompt_chunk=max(size.prompt_chunk, tower.tile_tokens + -tower.tile_tokens % unit))
    jobs = ["decoding", *layer_jobs(model.architecture)]

    def attempt(kernels: Kernels) -> Programs:
        programs = Programs(model, size, sampling, stop_ids, options, kernels, tower)
        if not replaceable(kernels, jobs, chip):  # each program can then wait to be compiled until it is needed
            return programs
        if trials:
            counts = [count * model.mesh.shape["expert"] for count in (size.prompt_chunk, *programs.widths)]
            trials.of_sampling(kernels, model.architecture, dtype, counts)
        with compiling(trials):
            programs.compile() if trials else programs.widest()
        return programs

    return with_fallback(model.execution.kernels, jobs, dtype, chip, attempt)
