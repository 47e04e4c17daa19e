"""`podtune plan`: what a run would do on a machine, present or not."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax

from data.values import counted
from model.architecture import Architecture
from model.errors import ModelError
from model.formats.stored import StoredModel
from model.sampling.choice import Sampling
from train.answers.sampler import Sampler
from train.config.load import SHIPPED, read_settings
from train.config.methods import USUAL_PROMPTS
from train.config.schema import Config
from train.config.updates import Updates, as_schedule, size_key, stated_rows, stated_size, trained_rows
from train.console import duration, inert, say, working
from train.errors import ConfigError
from train.inputs.duration import known_updates
from train.inputs.from_data import first_length
from train.inputs.prepare import open_source, stated_architecture
from train.inputs.trained_parts import stated_adapter, workload_for
from train.methods import loss_of
from train.plan import rates
from train.plan.chips import GIB
from train.plan.cost import model_flops
from train.plan.kernels import Trials, kernels_for
from train.plan.planner import Plan, make_plan, refusal
from train.plan.runtime import start_runtime, warn_of_limits
from train.plan.sampling import NO_ROOM, Demand, SamplingPlan, held_by, plan_sampling
from train.plan.sampling_time import Answers, sampling_seconds
from train.plan.search import MARGIN, candidates, usable_bytes
from train.plan.targets import compile_only_devices, named_hardware, why_not_compiled
from train.workload import Workload

log = logging.getLogger(__name__)

FORWARD_SHARE = 0.45  # of a pass's time. It is about a third in full, and half with LoRA.
ASSUMED_HELD_OUT = 1000  # prompts, where all are scored
ASSUMED_TOKENS_PER_CHIP = 16384  # in an update whose size would come from the data


class Forecast(NamedTuple):
    workload: Workload
    rows: int  # in the update that was planned
    plan: Plan
    updates: Updates | str  # or why they are unknown
    sampling: SamplingPlan | str | None  # for the scores, or why it does not fit
    size: int  # of an update, in rows or else in prompts
    sampling_seconds: float  # in each update if the method samples, and else in each evaluation
    updates_sample: bool
    passes: float  # over an update's rows, each with its backward pass

    @property
    def fits(self) -> bool:
        return self.plan.fits and not isinstance(self.sampling, str)

    @property
    def update_seconds(self) -> float:
        training = self.plan.chosen.estimate.seconds * self.passes
        return training + self.sampling_seconds if self.updates_sample else training

    @property
    def seconds(self) -> float | None:
        """Of all updates, without start-up, evaluations and saves."""
        if isinstance(self.updates, str):
            return None
        return int(self.updates.ends[-1]) / self.size * self.update_seconds


def _model(config: Config) -> tuple[StoredModel | None, Architecture]:
    """A whole architecture is enough: a gated model can be planned before access to it is granted."""
    stated, own = stated_architecture(config), config.model.model_dump(include={"source", "architecture"})
    recipes = (read_settings(str(path))["model"] for path in SHIPPED.glob("*.yaml"))
    if stated and any(own.items() <= recipe.items() for recipe in recipes):  # these need no network
        return None, stated
    try:
        return open_source(config)
    except ModelError as error:
        if not stated:
            raise
        log.info("model.architecture is planned without being checked against model.source. %s", error)
        return None, stated


def plan_for(config: Config, target: str | None) -> Forecast:
    here = None if target else start_runtime()
    hardware = here.hardware if here else named_hardware(str(target))
    stored, architecture = _model(config)
    config, updates = known_updates(config, hardware.chips)
    config = config.replace(first_length(config, architecture))
    if not isinstance(updates, str) and (too_few := updates.too_few(config.run, size_key(config))):
        log.warning("%s", too_few)
    workload = workload_for(
        config, architecture, stated_adapter(config, architecture), hardware.chip.fastest_dtype, loss_of(config)
    )
    workload = dataclasses.replace(workload, stored_dtype=stored.dtype) if stored else workload
    warn_of_limits(workload, config.parallel, hardware)
    unstated = max(1, ASSUMED_TOKENS_PER_CHIP // workload.length) * hardware.chips
    size = stated_rows(config.batch, hardware.chips) or (unstated if isinstance(updates, str) else updates.usual_rows)
    if config.method.samples:
        size = stated_size(config, hardware.chips) or USUAL_PROMPTS
    size = max(as_schedule(size).values())
    rows = trained_rows(config, size, config.max_length)
    parallel = config.parallel
    if not here and parallel.attention not in ("auto", "reference", *kernels_for(workload.dtype, hardware.chip)):
        raise ConfigError(
            f"parallel.attention: {parallel.attention} does not run on {target} in {workload.dtype}. Set it to auto."
        )
    if not here and parallel.attention == "cudnn" and (architecture.attention_softcap or architecture.attention_sinks):
        raise ConfigError("parallel.attention: cudnn has no softcap or sinks, which this model needs. Set it to auto.")
    devices = compile_only_devices(hardware) if target else jax.devices()
    with working("compiling"):
        plan = make_plan(
            workload, parallel, hardware, rows, devices, Trials(here.cluster.all_gather_object) if here else None
        )
        sampling = _sampling(config, workload, plan, size) if config.eval.scores or config.method.samples else None
    answers = _usual_answers(config, size)
    seconds = sampling_seconds(workload, sampling, hardware, answers) if isinstance(sampling, SamplingPlan) else 0
    iterations = config.method.iterations
    passes = iterations + FORWARD_SHARE if iterations > 1 else 1  # several first record the answers' probabilities
    return Forecast(workload, rows, plan, updates, sampling, size, seconds, config.method.samples, passes)


def _scored_prompts(config: Config) -> int:
    return ASSUMED_HELD_OUT if config.eval.prompts == "all" else config.eval.prompts


def _usual_answers(config: Config, prompts: int) -> Answers:
    """Prompts are taken to be as long as they may be, and answers to be half as long as their limit."""
    if config.method.samples:
        limit = config.method.max_new_tokens
        return Answers(prompts, config.method.group, config.max_length - limit, limit, limit / 2)
    limit = config.answer_limit()
    return Answers(_scored_prompts(config), 1, config.max_length, limit, limit / 2)


def _sampling(config: Config, workload: Workload, plan: Plan, prompts: int) -> SamplingPlan | str:
    """For the longest prompts that the data could hold. A run plans for those that it has."""
    if config.method.samples:
        demand = Demand(prompts * config.method.group, config.max_length, prompts * config.max_length)
    else:
        count = _scored_prompts(config)
        demand = Demand(count, config.max_length + config.answer_limit(), count * config.max_length)
    held, hardware = held_by(workload, plan.chosen, plan.hardware.chip.platform), plan.hardware
    if not (layout := plan_sampling(workload.architecture, workload.specs, workload.dtype, hardware, demand, held)):
        return NO_ROOM.format(demand.length)
    if not (plan.step and plan.fits):
        return layout
    sampling = Sampling(config.method.temperature if config.method.samples else 0)
    sampler = Sampler(plan.step, layout, hardware.chip, sampling, [0], plan.trials)
    plan.compiled |= sampler.programs.widest()
    compiled = layout._replace(memory=layout.memory | {"working space": sampler.working_bytes()}, is_compiled=True)
    return (
        compiled
        if held.bytes + sum(compiled.memory.values()) <= usable_bytes(hardware)
        else NO_ROOM.format(demand.length)
    )


def _trust(forecast: Forecast) -> str:
    hardware, architecture = forecast.plan.hardware, forecast.workload.architecture
    if not hardware.rated:
        return "This chip's speed is only a guess. `podtune check` measures it."
    timed = rates.timed_like(hardware.chip)
    untimed = {"the delta net": architecture.delta_net, "sampling": forecast.sampling, "the links": hardware.chips > 1}
    parts = [
        "podtune has never been timed on this chip.",
        "Matmuls are set to match others' best published runs, and attention's speed was measured by others on "
        + ("it." if timed == hardware.chip.name else f"another chip ({timed}), and is scaled."),
    ]
    if assumed := [name for name, is_used in untimed.items() if is_used]:
        parts.append(f"No measurement stands behind the cost of {' or '.join(assumed)}.")
    return " ".join(
        [*parts, "Budget for up to twice the time. On the machine, `podtune check` shows how near an estimate comes."]
    )


def plan_facts(forecast: Forecast) -> dict[str, Any]:
    workload, rows, plan, updates, sampling, *_ = forecast
    layout, estimate = plan.chosen
    tokens_per_second = rows * workload.length / forecast.update_seconds
    return {
        "fits": forecast.fits,
        "memory_gib": round(plan.memory_bytes / GIB, 3),
        "limit_gib": round(plan.hardware.chip.memory_gib, 3),
        "host_memory_gib": round(estimate.host_bytes * plan.hardware.chips_per_host / GIB, 3),
        **layout.settings(),
        "micro_tokens_per_chip": layout.micro_tokens(workload.length),
        "programs": plan.programs,
        "target": plan.hardware.name,
        "parameters": workload.architecture.parameters,
        "active_parameters": workload.architecture.active_parameters,
        "global_rows": rows,
        "estimated_memory_gib": round(estimate.memory_bytes / GIB, 3),
        "estimated_tokens_per_second": round(tokens_per_second),
        "estimated_mfu": round(
            tokens_per_second * int(forecast.passes) * model_flops(workload) / plan.hardware.flops, 3
        ),
        "bound": "sampling"
        if 2 * forecast.sampling_seconds * forecast.updates_sample > forecast.update_seconds
        else estimate.bound,
        "trust": _trust(forecast),
        "sampling": sampling.facts() | {"estimated_seconds": round(forecast.sampling_seconds, 2)}
        if isinstance(sampling, SamplingPlan)
        else None,
        "steps": None if isinstance(updates, str) else updates.steps,
        "estimated_seconds": forecast.seconds and round(forecast.seconds, 1),
    }


def _duration(forecast: Forecast) -> str:
    if isinstance(forecast.updates, str):
        return f"Duration: unknown, as {forecast.updates}"
    taken = duration(forecast.seconds or 0)
    updates = counted(forecast.updates.steps, "update")
    sampled = " and their sampling" * forecast.updates_sample
    return f"Duration, estimated: {taken} for {updates}{sampled}, without start-up, evaluations or saves."


def _explanation(config: Config, forecast: Forecast) -> list[str]:
    workload, rows, plan, updates, sampling, *_ = forecast
    facts, (layout, estimate) = plan_facts(forecast), plan.chosen
    method = "by the compiler" if plan.programs else "estimated, not compiled"
    is_known = stated_rows(config.batch, 1) or not isinstance(updates, str)
    assumed = "" if is_known else " (assumed: training takes the size from the data)"
    active = f", {facts['active_parameters']:,} of them active," if workload.architecture.mixture else ""
    lines = [
        f"{'Fits' if forecast.fits else 'Does not fit'} on {plan.hardware.name}: {facts['memory_gib']:.1f} of "
        f"{facts['limit_gib']:.1f} GiB a chip, {method}. {MARGIN:.0%} is kept free.",
        f"Model: {facts['parameters']:,} parameters{active} in {workload.precision}",
        f"Update: {rows:,} rows of {workload.length:,} tokens{assumed}",
        f"Layout: {layout}; {facts['micro_tokens_per_chip']:,} tokens a chip at once",
        "Memory, estimated:",
        *(f"  {size / GIB:7.2f} GiB  {use}" for use, size in estimate.memory.items() if size),
    ]
    if estimate.host_bytes:
        lines.append(f"  {facts['host_memory_gib']:7.2f} GiB  more in each host's memory")
    if not plan.fits:
        return [*lines, refusal(workload, config.parallel, plan)]
    if isinstance(sampling, SamplingPlan):
        lines.append(
            f"Sampling between updates, {'by the compiler' if sampling.is_compiled else 'estimated'}: {sampling}"
        )
        each = "update" if forecast.updates_sample else "evaluation"
        lines.append(f"  about {forecast.sampling_seconds:,.1f} s in each {each}, if answers average half their limit")
    elif sampling:
        lines.append(sampling)
    options = candidates(workload, config.parallel, plan.hardware, rows, layout.kernels)
    best = min(options, key=lambda option: option.estimate.seconds)
    why = f"Why: of {len(options):,} layouts it is the fastest that fits"
    if best.estimate.seconds < 0.97 * estimate.seconds:
        why += (
            f". {best.layout} would take {1 - best.estimate.seconds / estimate.seconds:.0%} less time, "
            f"but {best.estimate.memory_bytes / GIB:.1f} GiB"
        )
    speed = (
        f"Speed, estimated: {facts['estimated_tokens_per_second']:,} tokens/s, {facts['estimated_mfu']:.0%} of the "
        f"chips' peak, bound by {facts['bound']}."
    )
    return [
        *lines,
        f"{why}.",
        *([speed] if plan.hardware.rated else []),
        _duration(forecast),
        f"Trust: {facts['trust']}",
    ]


def show_plan(config: Config, target: str | None, as_json: bool, dump: Path | None) -> None:
    lack = why_not_compiled(named_hardware(target)) if target else None
    if dump and lack:
        raise ConfigError(f"--dump needs compiled programs. {lack}")
    if dump:
        try:
            dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--dump: {dump} cannot be created ({error.strerror}). Name another folder.") from None
    if target:  # chips that are present may be busy, and are not needed
        jax.config.update("jax_platforms", "cpu")
    forecast = plan_for(config, target)
    if dump:
        for name, program in forecast.plan.compiled.items():
            (dump / f"{name}.txt").write_text(program.as_text(), encoding="utf-8")
        if not forecast.plan.compiled:
            log.warning("Nothing was written to %s: no layout came near enough to fitting to be compiled.", dump)
    explanation = "\n".join([*_explanation(config, forecast), *([lack] if lack else [])])
    if as_json:
        say(explanation)
    print(json.dumps(plan_facts(forecast)) if as_json else inert(explanation))
