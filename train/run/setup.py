"""From an opened run to its compiled programs: fetch the starting weights, and plan training and sampling."""

import dataclasses
import logging
from dataclasses import dataclass

from etils import epath

from data.storage.files import copy_missing
from model.sampling.completions import Completion
from train.answers.rollout_worker import RolloutWorker
from train.answers.run_sampler import RunSampler
from train.answers.samples import empty_samples
from train.checkpoints.retention import keep_for
from train.config.schema import ParallelConfig
from train.console import ABOUT_THE_MODEL, say
from train.errors import warning_on_failure
from train.hosts.process import cache_programs
from train.inputs import fingerprints
from train.inputs.settings import programs_folder, remote_cache
from train.inputs.sources import named_sources
from train.inputs.starting_model import StartingModel, stored_dtype
from train.plan.planner import Plan
from train.run.record import refuse_changes
from train.run.reuse import Reuse
from train.run.state import Run
from train.step import TrainStep
from train.workload import Workload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """A run that is ready to be loaded. Nothing of it is on the chips yet."""

    run: Run
    start: StartingModel
    plan: Plan
    sampler: RunSampler
    reuse: Reuse

    @property
    def worker(self) -> RolloutWorker:
        return self.run.custom.worker(self.run.config, self.run.inputs.tokenizer, self.run.runtime.cluster)

    @property
    def train_step(self) -> TrainStep:
        assert self.plan.train_step, "a plan that fits these devices was compiled for them"
        return self.plan.train_step


def set_up(run: Run, reuse: Reuse | None = None) -> Setup:
    runtime, reuse = run.runtime, reuse or Reuse()
    for line in run.summary:
        say(line)
    for warning in run.warnings:
        log.warning("%s", warning, extra=ABOUT_THE_MODEL)
    start = StartingModel(run.config, run.inputs, run.record.token_rule)
    with runtime.stage("fetching the weights", on_cpu=True, is_shown=False), runtime.cluster.together():
        run, workload = _fetch(run, start)
    with runtime.stage("checking the kernels and compiling"):
        reuse.begin(run.config, run.usual_rows, run.record.weights)
        run, plan = _plan(run, workload, reuse)
        sampler = RunSampler(plan, run.inputs, prompts_grow=bool(run.custom.environments))
        run = _plan_sampling(run, sampler)
        runtime.cluster.stop_if_signalled()
    return Setup(run, start, plan, sampler, reuse)


def sample_answers(run: Run) -> list[Completion]:
    """Empty answers to the prompts of `log.samples`. A run with rewards scores and shows all its answers instead."""
    return [] if run.rewards or run.inputs.architecture.labels else empty_samples(run.inputs, run.config.log.samples)


def _fetch(run: Run, start: StartingModel) -> tuple[Run, Workload]:
    """Download the starting weights if any are still needed, and make sure that a resumed run has the same."""
    stored = run.inputs.stored
    for key, source in named_sources(run.config).items():
        if run.runtime.cluster.is_main and not key.startswith("tokenizer"):
            keep_for(run.output, source)
    adapter = start.adapter
    workload = run.workload(adapter)
    if stored and (adapter or not run.done) and start.read:  # asking for `read` fetches the weights
        workload = dataclasses.replace(workload, stored_dtype=stored_dtype(stored))
    if workload.teacher and run.other_model:
        run.other_model.fetch()
        teacher = dataclasses.replace(workload.teacher, stored_dtype=stored_dtype(run.other_model))
        workload = dataclasses.replace(workload, teacher=teacher)
    if run.inputs.vision and stored:  # a resumed run needs no other weight of the starting model's
        stored.fetch()
    found = fingerprints.of_weights(start, run.other_model, run.record.weights if run.done else None)
    changed = [name for name in found if run.done and found[name] != run.record.weights.get(name)]
    refuse_changes(
        run.output,
        [f"the weights of {name} are changed or damaged: they are not those that it started with" for name in changed],
    )
    if adapter and (adapter.token_ids or adapter.also_train) and not workload.architecture.labels:
        log.info("This adapter trains more than LoRA's factors, so vLLM cannot serve it alone. It can serve hf/.")
    return run.with_record(weights=run.record.weights | found), workload


def _with_line(run: Run, line: str) -> Run:
    say(line)
    return dataclasses.replace(run, summary=[*run.summary, line])


def _plan(run: Run, workload: Workload, reuse: Reuse) -> tuple[Run, Plan]:
    """Plan the run. On the same hardware, a resumed run keeps its layout, and so finds its compiled programs."""
    config, hardware = run.config, run.runtime.hardware
    programs, remote = epath.Path(programs_folder(config)), remote_cache(config)
    cache_programs(programs)
    if remote:
        with warning_on_failure("Compiled programs could not be fetched"):
            copy_missing(remote / "programs", programs)
    asked, earlier = config.parallel.model_dump(), run.record.plans.get(hardware.name)
    memory_gib = hardware.chip.memory_gib  # machines of one name may differ in it
    is_same = earlier and ParallelConfig(**earlier["asked"]) == config.parallel
    holds = earlier and is_same and earlier.get("memory_gib", 0) <= 1.01 * memory_gib
    parallel = config.parallel
    if earlier and holds:  # the kernels are tried again, since the setting names only one of them
        parallel = ParallelConfig(**earlier["chosen"] | {"attention": parallel.attention})
    plan = reuse.plan = reuse.plan or run.runtime.plan(workload, parallel, run.usual_rows)
    if remote:  # JAX writes them on one host, which on a pod need not be the first
        with warning_on_failure("Compiled programs could not be kept for the next start"):
            copy_missing(programs, remote / "programs")
    layout = plan.chosen.layout
    run = run.with_record(
        plans=run.record.plans
        | {hardware.name: {"asked": asked, "chosen": layout.settings(), "memory_gib": memory_gib}}
    )
    run = _with_line(run, f"Plan: {plan}")
    config = config.replace({"parallel": layout.settings() | {"mesh": layout.mesh._asdict()}})
    return dataclasses.replace(run, config=config), plan


def _plan_sampling(run: Run, sampler: RunSampler) -> Run:
    """Plan the run's sampler.

    Whatever the run depends on is compiled now, so that it cannot fail after hours of training.
    """
    greedy = sampler.plan_held_out(run.scoring, sample_answers(run))
    needed = {}
    if run.config.traits.samples:
        needed["sampling"] = sampler.plan_training(run.config.traits, run.updates.usual_rows)
    if run.scoring and greedy:
        needed["answering held-out prompts"] = greedy
    for purpose, planned in needed.items():
        run = _with_line(run, f"Plan: {purpose}, {planned.plan}")
        planned.programs.compile()
    return run
