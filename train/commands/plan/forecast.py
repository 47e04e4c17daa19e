"""The plan that a run would make on a machine, and the time that it would take."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from train.commands.plan.job import Job, read_job
from train.commands.plan.prices import Prices, chip_prices
from train.commands.plan.sampling import usual_answers, widest_sampling
from train.config.methods import USUAL_PROMPTS
from train.config.schema import Config
from train.config.updates import as_schedule, size_key, stated_rows, stated_size, trained_rows
from train.console import working
from train.errors import ConfigError
from train.inputs.duration import known_updates
from train.plan.hardware import Hardware
from train.plan.kernels import Trials, kernels_for
from train.plan.planner import Plan, make_plan
from train.plan.runtime import start_runtime, warn_of_limits
from train.plan.sampling import SamplingPlan
from train.plan.sampling_time import sampling_seconds
from train.plan.targets import compile_only_devices, named_hardware
from train.workload import Workload

log = logging.getLogger(__name__)

FORWARD_SHARE = 0.45  # of a pass's time. It is about a third in full, and half with LoRA.
ASSUMED_TOKENS_PER_CHIP = 16384  # in an update whose size would come from the data


class Span(NamedTuple):
    steps: int
    rows: int  # in all of them. For a method that samples, these are prompts.


class Forecast(NamedTuple):
    workload: Workload
    rows: int  # in the update that was planned
    plan: Plan
    span: Span | str  # or why it is unknown
    sampling: SamplingPlan | str | None  # for the scores, or why it does not fit
    size: int  # of an update, in rows or else in prompts
    sampling_seconds: float  # in each update if the method samples, and else in each evaluation
    updates_sample: bool
    passes: float  # over an update's rows, each with its backward pass
    config: Config
    assumes_full_rows: bool  # as a token budget was planned without the data
    price: float | None  # of a chip-hour

    @property
    def fits(self) -> bool:
        return self.plan.fits and not isinstance(self.sampling, str)

    @property
    def update_seconds(self) -> float:
        training = self.plan.chosen.estimate.seconds * self.passes
        return training + self.sampling_seconds if self.updates_sample else training

    @property
    def tokens_per_second(self) -> float:
        return self.rows * self.workload.length / self.update_seconds

    @property
    def seconds(self) -> float | None:
        """The time of all updates, without start-up, evaluations and saves."""
        return None if isinstance(self.span, str) else self.span.rows / self.size * self.update_seconds

    def chip_hours_in(self, seconds: float) -> float:
        return self.plan.hardware.rented_chips * seconds / 3600


def plan_for(config: Config, target: str | None, prices: Prices = ()) -> Forecast:
    """The forecast for one machine, compiled where that is possible. With no target, the machine is this one."""
    here = None if target else start_runtime()
    hardware = here.hardware if here else named_hardware(str(target))
    (price,) = chip_prices(prices, [hardware])
    job = read_job(config)
    with working("compiling"):
        if here:
            return forecast_on(job, hardware, price, jax.devices(), Trials(here.cluster.all_gather_object))
        return forecast_on(job, hardware, price, compile_only_devices(hardware))


def forecast_on(
    job: Job, hardware: Hardware, price: float | None, devices: Sequence[Any] | None, trials: Trials | None = None
) -> Forecast:
    """Without `devices` to compile for, this is an estimate. Only chips that are present have `trials`."""
    config, _, architecture, inputs = job
    updates = known_updates(config, inputs, hardware.chips)
    if not isinstance(updates, str) and (too_few := updates.too_few(config.run, size_key(config))):
        log.warning("%s", too_few)
    workload = job.workload(hardware)
    warn_of_limits(workload, config.parallel, hardware)
    unstated = max(1, ASSUMED_TOKENS_PER_CHIP // workload.length) * hardware.chips
    size = stated_rows(config.batch, hardware.chips) or (unstated if isinstance(updates, str) else updates.usual_rows)
    if config.traits.samples:
        size = stated_size(config, hardware.chips) or USUAL_PROMPTS
    size = max(as_schedule(size).values())
    rows = trained_rows(config, size, config.max_length)
    parallel = config.parallel
    if not trials and parallel.attention not in ("auto", "reference", *kernels_for(workload.dtype, hardware.chip)):
        raise ConfigError(
            f"parallel.attention: {parallel.attention} does not run on {hardware.name} in {workload.dtype}. "
            "Set it to auto."
        )
    if (
        not trials
        and parallel.attention == "cudnn"
        and (architecture.attention_softcap or architecture.attention_sinks)
    ):
        raise ConfigError("parallel.attention: cudnn has no softcap or sinks, which this model needs. Set it to auto.")
    plan = make_plan(workload, parallel, hardware, rows, devices, trials)
    sampling = widest_sampling(config, workload, plan, size) if config.eval.scores or config.traits.samples else None
    answers = usual_answers(config, size)
    seconds = sampling_seconds(workload, sampling, hardware, answers) if isinstance(sampling, SamplingPlan) else 0
    iterations = config.traits.iterations
    passes = iterations + FORWARD_SHARE if iterations > 1 else 1  # several first record the answers' probabilities
    return Forecast(
        workload=workload,
        rows=rows,
        plan=plan,
        span=updates if isinstance(updates, str) else Span(updates.steps, int(updates.ends[-1])),
        sampling=sampling,
        size=size,
        sampling_seconds=seconds,
        updates_sample=config.traits.samples,
        passes=passes,
        config=config,
        assumes_full_rows=isinstance(inputs, str) and bool(config.run.tokens),
        price=price,
    )
