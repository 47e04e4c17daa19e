"""`podtune train`: a run from start to end."""

import contextlib
import dataclasses
import datetime
import functools
import json
import logging
import time
import uuid
from collections.abc import Callable, Iterable

import jax
import numpy as np
from etils import epath

from data.questions import held_out_questions
from data.rows.packing import Rows
from model.formats.files import copy_missing
from model.formats.fingerprint import fingerprint
from model.sampling.answers import Answer
from train.answers.answerer import Answerer
from train.answers.planning import greedy_answerer, training_answerer
from train.answers.rollouts import Rollouts
from train.answers.samples import empty_samples, write_samples
from train.answers.saved import remove_answers_after
from train.commands.export import check_destinations, export, model_files
from train.commands.finished import is_finished, last_step_of
from train.commands.reference import reference_model, score_together
from train.config.schema import Config, ParallelConfig
from train.console import ABOUT_THE_MODEL, say
from train.errors import warning_on_failure
from train.feeds import Feed
from train.feeds.labelled import Labelled, LabelledRows
from train.feeds.sampled import OwnAnswers, Rewarded
from train.feeds.stored import StoredRows
from train.hosts.process import cache_programs
from train.inputs import fingerprints
from train.inputs.settings import output_folder, programs_folder, remote_cache
from train.inputs.sources import lasting_sources, named_sources
from train.inputs.starting_model import StartingModel, stored_dtype
from train.learner import Evaluator, Learner, frozen_weights, starting_masters, teacher_weights
from train.loop import Loop
from train.output.best import Best
from train.output.checkpoint import Checkpoints, Progress, checksums
from train.output.held_out import write_held_out
from train.output.lock import STALE_SECONDS, locked_on_all_hosts
from train.output.metrics import read_metrics
from train.output.references import References, read_references, write_references
from train.output.resume import refuse_changes, version_1_curves_id, write_settings
from train.output.retention import clear_after, keep_checkpoint, keep_finished, keep_for
from train.plan.allocation import Allocation, start_allocation
from train.plan.chips import GIB
from train.plan.planner import Plan
from train.run import Custom, Run, holds_a_model, open_run
from train.step import Arrays, Step
from train.workload import Workload

log = logging.getLogger(__name__)

MOVE_SECONDS = 3600  # that a bucket may take to move checkpoints


def train(given: Config, custom: Custom) -> None:
    started = time.monotonic()
    allocation, output = start_allocation(given.run.stall_timeout), output_folder(given)
    cluster = allocation.cluster
    with contextlib.ExitStack() as cleanup:
        if cluster.size > 1:  # a host that left on its own would strand the others
            cleanup.enter_context(cluster.deferring_signals())
        with allocation.stage("locking the output folder", grace_seconds=STALE_SECONDS):
            cluster.require_same({name: value for name, value in given.flat().items() if name != "cache"})
            cleanup.enter_context(locked_on_all_hosts(output, cluster))
        run = _open_on_all_hosts(given, custom, output, allocation)
        with allocation.stage("checking the export", on_cpu=True), cluster.together():
            finished = cluster.is_first and is_finished(run)
            if cluster.is_first and not finished:
                check_destinations(run)
        if cluster.share(finished)[0]:
            say(f"This run is already finished, after {last_step_of(run)} updates. It is in {output}.")
            if last_step_of(run) < run.updates.steps:
                say("eval.patience has run out. To go on to more updates, raise it or set it to null.")
            return
        for line in run.summary:
            say(line)
        for warning in run.warnings:
            log.warning("%s", warning, extra=ABOUT_THE_MODEL)

        start = StartingModel(run.config, run.inputs, run.record.token_rule)
        with allocation.stage("fetching the weights", on_cpu=True, is_shown=False), cluster.together():
            run, workload = _fetch(run, start, allocation)
        with allocation.stage("checking the kernels and compiling"):
            run, plan = _plan(run, workload, allocation)
            run, answerer, explorer = _plan_answers(run, plan)
            cluster.stop_if_signalled()
        references = _reference_scores(run, start, plan, allocation)
        files = cleanup.enter_context(model_files(run, workload.adapter))  # these must outlast any save
        checkpoints = cleanup.enter_context(contextlib.closing(Checkpoints(output, run.config.run.keep, cluster)))
        learner, progress = _load(run, start, plan, checkpoints, allocation)
        reference = _held_reference(run, start, learner, allocation)
        run = _begin(run, given, progress, allocation)

        if not run.done:
            _sample(run, answerer, learner, "before", allocation)
        rollouts = Rollouts(run.inputs.tokenizer, cluster, custom.tools, run.inputs.corpus.is_private)
        feed = _feed(run, references, reference, rollouts, explorer)
        began = started - progress.seconds
        loop = Loop(run, allocation, learner, feed, checkpoints, files, rollouts, answerer, progress, began)
        loop.train()
        _sample(run, answerer, learner, "after", allocation)
        loop.sum_up()
        checkpoints.close()
        cluster.stop_if_signalled()
        with cluster.together():
            if cluster.is_first:
                export(run, loop.progress, files)


def _open_on_all_hosts(given: Config, custom: Custom, output: epath.Path, allocation: Allocation) -> Run:
    cluster = allocation.cluster
    with allocation.stage("preparing the model and the data", on_cpu=True):
        today = datetime.date.fromisoformat(cluster.share(datetime.date.today().isoformat())[0])
        with cluster.together():
            lasting = lasting_sources(given) if cluster.is_first and not holds_a_model(output) else {}
        lasting = cluster.share(lasting)[0]
        with cluster.together():
            run = open_run(given, custom, output, allocation, today, lasting)
        cluster.require_same(run.record.contents | {"model version": run.config.model.source})
        cluster.stop_if_signalled()
    return run


def _fetch(run: Run, start: StartingModel, allocation: Allocation) -> tuple[Run, Workload]:
    """Download the starting weights if any are still needed, and make sure that a resumed run has the same."""
    config, stored = run.config, run.inputs.stored
    for key, source in named_sources(config).items():
        if allocation.cluster.is_first and not key.startswith("tokenizer"):
            keep_for(run.output, source)
    adapter = start.adapter
    workload = run.custom.workload(config, run.inputs.architecture, adapter, allocation.hardware.chip.fastest_dtype)
    if stored and (adapter or not run.done) and start.read:  # asking for `read` fetches the weights
        workload = dataclasses.replace(workload, stored_dtype=stored_dtype(stored))
    if workload.teacher and run.reference:
        run.reference.fetch()
        teacher = dataclasses.replace(workload.teacher, stored_dtype=stored_dtype(run.reference))
        workload = dataclasses.replace(workload, teacher=teacher)
    found = fingerprints.of_weights(start, run.reference, run.record.weights if run.done else None)
    changed = [name for name in found if run.done and found[name] != run.record.weights.get(name)]
    refuse_changes(
        run.output,
        [f"the weights of {name} are changed or damaged: they are not those that it started with" for name in changed],
    )
    if adapter and (adapter.token_ids or adapter.also_train):
        log.info("This adapter trains more than LoRA's factors, so vLLM cannot serve it alone. It can serve hf/.")
    record = run.record.model_copy(update={"weights": run.record.weights | found})
    return dataclasses.replace(run, record=record), workload


def _plan(run: Run, workload: Workload, allocation: Allocation) -> tuple[Run, Plan]:
    """On the same hardware, a resumed run keeps its layout, and so finds its compiled programs."""
    config, hardware = run.config, allocation.hardware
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
    plan = allocation.plan(workload, parallel, run.usual_rows)
    if remote:  # JAX writes them on one host, which on a pod need not be the first
        with warning_on_failure("Compiled programs could not be kept for the next start"):
            copy_missing(programs, remote / "programs")
    chosen = plan.chosen.layout.settings()
    plans = run.record.plans | {hardware.name: {"asked": asked, "chosen": chosen, "memory_gib": memory_gib}}
    line = f"Plan: {plan.chosen.layout}; {plan.memory_bytes / GIB:.2f} of {memory_gib:.1f} GiB a chip"
    say(line)
    record = run.record.model_copy(update={"plans": plans})
    config = config.replace({"parallel": chosen | {"mesh": plan.chosen.layout.mesh._asdict()}})
    return dataclasses.replace(run, config=config, record=record, summary=[*run.summary, line]), plan


def _plan_answers(run: Run, plan: Plan) -> tuple[Run, Answerer | None, Answerer | None]:
    """The greedy answerer of held-out prompts, and the one that explores in training."""
    greedy = greedy_answerer(plan, run.inputs, run.scoring, _empty_samples(run))
    explorer = training_answerer(run.config, plan, run.inputs, run.updates.usual_rows) if run.prompts else None
    lines = []
    for purpose, answerer in {"sampling": explorer, "answering held-out prompts": run.scoring and greedy}.items():
        if isinstance(answerer, Answerer):
            lines.append(f"Plan: {purpose}, {answerer.plan}")
            say(lines[-1])
            answerer.programs.compile()
    return dataclasses.replace(run, summary=[*run.summary, *lines]), greedy, explorer


def _held_reference(run: Run, start: StartingModel, learner: Learner, allocation: Allocation) -> Evaluator | None:
    """The starting model. Under an adapter it shares the frozen weights."""
    if not run.config.method.holds_reference:
        return None
    with allocation.stage("loading the reference model"):
        step = learner.step
        return Evaluator(
            step,
            learner.compiled,
            {name: learner.weights[name] for name in step.workload.base_dtypes}
            | _as_stored(run, start, step, step.masters),
        )


def _feed(
    run: Run,
    scores: list[np.ndarray | None],
    reference: Evaluator | None,
    rollouts: Rollouts,
    explorer: Answerer | None,
) -> Feed:
    inputs, ends = run.inputs, run.updates.ends
    if not (run.labels or explorer):
        return StoredRows(inputs.rows, ends, scores[0], inputs.eval_rows, scores[1])
    assert isinstance(inputs.rows, Rows) and isinstance(inputs.eval_rows, Rows | None)
    if not explorer:
        assert reference
        held_out = LabelledRows(inputs.eval_rows, run.labels[1]) if inputs.eval_rows else None
        return Labelled(LabelledRows(inputs.rows, run.labels[0]), ends, held_out, reference)
    has_loss = inputs.eval_rows and not run.rewards
    asked = held_out_questions(inputs.corpus, inputs.tokenizer, run.config.held_out_prompts) if has_loss else []
    assert run.prompts
    answers = OwnAnswers(run.config, rollouts, explorer, asked, run.prompts, inputs.rows, ends)
    return Rewarded(answers, run.rewards, reference, run.output) if run.rewards else answers


def _reference_scores(run: Run, start: StartingModel, plan: Plan, allocation: Allocation) -> list[np.ndarray | None]:
    """For the training and the held-out pairs. The model that gives them is gone before training starts."""
    if not run.config.method.has_reference:
        return [None, None]
    inputs, record = run.inputs, run.record
    known = [References(rows) for rows in (inputs.rows, inputs.eval_rows) if rows]
    identity = json.dumps([record.resolved[name] for name in ("model", "lora", "dpo", "seed")] + [record.weights])
    with allocation.stage("scoring with the reference model") as watchdog:
        read_references(run.output, known, identity)
        ends = (int(run.updates.ends[-1]), inputs.eval_rows.per_epoch if inputs.eval_rows else 0)
        unknown = {each: each.unknown_rows(end) for each, end in zip(known, ends, strict=False)}
        allocation.cluster.require_same({"stored reference": [len(rows) for rows in unknown.values()]})
        if count := sum(map(len, unknown.values())):
            say(f"Scoring {count:,} rows with the reference model.")
            save: Callable[[], None] = functools.partial(write_references, run.output, known, identity)
            score_together(
                allocation.cluster, _reference(run, start, plan, allocation), unknown, save, watchdog.progress
            )
    return [known[0].values, known[1].values if inputs.eval_rows else None]


def _reference(run: Run, start: StartingModel, plan: Plan, allocation: Allocation) -> Evaluator:
    if run.reference:
        return reference_model(
            run.config, run.inputs, run.reference, allocation, run.updates.usual_rows, run.record.token_rule
        )
    stored, expected = run.inputs.stored, run.record.weights.get("model.source")
    if stored and run.done and not start.adapter and fingerprint(stored, expected) != expected:
        refuse_changes(run.output, ["the weights of model.source are not those that it started with"])
    assert plan.step
    return Evaluator(plan.step, plan.compiled, _as_stored(run, start, plan.step, plan.step.weights))


def _as_stored(run: Run, start: StartingModel, step: Step, names: Iterable[str]) -> Arrays:
    """Starting weights as the model reads them. With an offloaded optimiser, that is a copy which this run dithers."""
    read, stored = start.read, run.inputs.stored
    own = {} if step.dither_seed is None else dict.fromkeys(step.masters, step.dither_seed)
    return frozen_weights(step, read, names, {**(stored.dither_seeds if stored else {}), **own})


def _load(
    run: Run, start: StartingModel, plan: Plan, checkpoints: Checkpoints, allocation: Allocation
) -> tuple[Learner, Progress]:
    step = plan.step
    assert step, "a plan that fits these devices was compiled for them"
    evidence = run.scoring.evidence if run.scoring else {}
    with allocation.stage("restoring the checkpoint" if run.done else "loading the weights"):
        if run.done:
            masters, progress = checkpoints.restore(step.masters, [run.done] if run.rolls_back else run.saved)
            say(f"Resuming after update {progress.step}.")
            kept, cluster = [number for number in run.saved if number <= progress.step], allocation.cluster
            with cluster.together():
                best = progress.best
                if cluster.is_first:
                    best = best.resumed(run.config, evidence, kept, lambda: read_metrics(run.output))
                    if progress.best.step and progress.best.step != best.step:
                        keep_checkpoint(run.output, progress.best.step, f"This was the best by {progress.best.metric}.")
            progress.best = Best.model_validate(cluster.share(best.model_dump())[0])
        else:
            masters, progress = (
                starting_masters(step, start.read),
                Progress(best=Best.empty(run.config.best_metric, evidence)),
            )
            jax.block_until_ready(checksums(masters))  # compiled now, so that the first save does not wait for it
    with allocation.stage("loading the weights"):
        names = step.workload.base_dtypes
        base = _as_stored(run, start, step, names) if names else {}  # with none, nothing is downloaded
        base |= teacher_weights(step, run.reference)
        return Learner(step, plan.compiled, base, masters, progress.applied), progress


def _begin(run: Run, given: Config, progress: Progress, allocation: Allocation) -> Run:
    """Set later checkpoints aside, and record the run in its folder."""
    cluster, resume = allocation.cluster, run.config.run.resume
    goes_on = progress.step and not run.rolls_back
    curves_id = (
        run.record.curves_id or version_1_curves_id(run.output, run.config) if goes_on else uuid.uuid4().hex[:16]
    )
    changes = {"rolled_back_to": None if resume == "auto" else resume, "exported": None, "curves_id": curves_id}
    asked, became = given.flat(), run.config.flat()
    chosen = {name: [asked[name], value] for name, value in became.items() if asked.get(name, value) != value}
    record = run.record.model_copy(update=changes | {"chosen": run.record.chosen | chosen})
    # A bucket moves a checkpoint by copying it, which takes time but no work on any host.
    with allocation.stage("setting later checkpoints aside", grace_seconds=MOVE_SECONDS):
        with cluster.together():
            if cluster.is_first:
                if run.record.exported:
                    keep_finished(run.output, run.record.exported["step"])
                clear_after(run.output / "checkpoints", progress.step, "rolled_back" if run.rolls_back else "damaged")
                write_settings(run.output, record, run.config, run.inputs)
                write_held_out(run.output, run.inputs.corpus, replace=not progress.step)
                remove_answers_after(run.output, progress.step)
        cluster.stop_if_signalled()
    return dataclasses.replace(run, record=record)


def _empty_samples(run: Run) -> list[Answer]:
    """GRPO's held-out answers are all scored and shown."""
    return [] if run.rewards else empty_samples(run.inputs, run.config.log.samples)


def _sample(run: Run, answerer: Answerer | None, learner: Learner, moment: str, allocation: Allocation) -> None:
    if answerer and (answers := _empty_samples(run)):
        with allocation.stage("answering the sample prompts") as watchdog:
            answerer.extend(learner.weights, answers, watchdog.progress)
            if allocation.cluster.is_first:
                write_samples(run.inputs, answers, moment, run.output)
