"""Sampling's programs for a chip, with the fastest kernels that work there."""

from collections.abc import Sequence

from model.decoder import Decoder
from model.kernels import Kernels
from model.sampling.cache import CacheSize
from model.sampling.choice import Sampling
from model.sampling.programs import Programs
from train.plan.chips import Chip
from train.plan.flags import sampling_options
from train.plan.kernels import PLAIN_ATTENTION, Trials, compiling, with_fallback


def working_programs(
    model: Decoder, size: CacheSize, sampling: Sampling, stop_ids: Sequence[int], chip: Chip, trials: Trials | None
) -> Programs:
    """It starts from the model's kernels. Without `trials` the chips are absent, and only the widest are compiled."""
    dtype, options = model.execution.dtype, sampling_options(chip, model.mesh)

    def attempt(kernels: Kernels) -> Programs:
        programs = Programs(model, size, sampling, stop_ids, options, kernels)
        if kernels.attention in PLAIN_ATTENTION:  # nothing could replace these, so each is compiled when it is needed
            return programs
        if trials:
            counts = [count * model.mesh.shape["expert"] for count in (size.prompt_chunk, *programs.widths)]
            trials.of_sampling(kernels, model.architecture, dtype, counts)
        with compiling(kernels):
            programs.compile() if trials else programs.widest()
        return programs

    return with_fallback(model.execution.kernels, dtype, chip, attempt)
