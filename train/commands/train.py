"""`podtune train`: a run from start to end."""

import contextlib
import time

from train.answers.samples import write_samples
from train.config.schema import Config
from train.console import say
from train.inputs.settings import output_folder
from train.loop import Loop
from train.methods import loss_of, method_for
from train.plan.runtime import start_runtime
from train.read_back import ReadBack
from train.run.custom import NOTHING_CUSTOM, Custom
from train.run.export import check_destinations
from train.run.finished import is_finished, last_step_of
from train.run.lock import STALE_SECONDS, locked_on_all_hosts
from train.run.opening import open_run
from train.run.reuse import Reuse
from train.run.setup import sample_answers, set_up
from train.run.state import Run
from train.trainer import Trainer


def train(given: Config, custom: Custom = NOTHING_CUSTOM, reuse: Reuse | None = None) -> None:
    began = time.monotonic()
    runtime = start_runtime(given.run.stall_timeout)
    cluster = runtime.cluster
    with contextlib.ExitStack() as held:
        if cluster.size > 1:  # a host that left on its own would strand the others
            held.enter_context(cluster.deferring_signals())
        with runtime.stage("locking the output folder", grace_seconds=STALE_SECONDS):
            cluster.require_same(given.shared_by_hosts())
            held.enter_context(locked_on_all_hosts(output_folder(given), cluster))
        with runtime.stage("preparing the model and the data", on_cpu=True):
            run = open_run(given, custom, loss_of, runtime)
            with cluster.together():
                method = method_for(run.config, run.inputs)
                run = run.with_contents(method.prepare(run))
            cluster.require_same(run.record.contents)
        if _has_nothing_to_do(run):
            return

        setup = set_up(run, reuse)
        method.before_training(setup)
        trainer = Trainer(setup)
        with trainer.folder.writing():
            if not run.done:
                _answer_samples(trainer, "before")
            loop = Loop(trainer, method, began)
            loop.train()
            _answer_samples(trainer, "after")
            loop.sum_up()
        cluster.stop_if_signalled()
        trainer.folder.export(trainer.progress)
        if ReadBack(setup, trainer, method).score_exports():
            loop.write_last_report()
        trainer.folder.say_ending(trainer.progress)


def _has_nothing_to_do(run: Run) -> bool:
    """Whether the run is finished. If it is not, this makes sure that it will be able to export."""
    cluster = run.runtime.cluster
    with run.runtime.stage("checking the export", on_cpu=True), cluster.together():
        finished = cluster.is_main and is_finished(run)
        if cluster.is_main and not finished:
            check_destinations(run)
    if not cluster.all_gather_object(finished)[0]:
        return False
    say(f"This run is already finished, after {last_step_of(run)} updates. It is in {run.output}.")
    if last_step_of(run) < run.updates.steps:
        say("eval.patience has run out. To go on to more updates, raise it or set it to null.")
    return True


def _answer_samples(trainer: Trainer, moment: str) -> None:
    run, greedy = trainer.run, trainer.sampler.greedy
    if greedy in trainer.sampler.planned and (answers := sample_answers(run)):
        with run.runtime.stage("answering the sample prompts") as watchdog:
            trainer.on_progress = watchdog.progress
            trainer.extend(answers, greedy)
            if run.runtime.cluster.is_main:
                write_samples(run.inputs, answers, moment, run.output)
