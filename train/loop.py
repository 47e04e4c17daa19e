"""The training loop: update, log, and now and then evaluate and save."""

import contextlib
import functools
import logging
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from model.errors import is_crash
from train.answers.answerer import Answerer
from train.answers.rollouts import Rollouts
from train.answers.saved import answers_file
from train.config.updates import Updates, learning_rates
from train.config.values import seconds
from train.console import say, working
from train.errors import Interrupted, TrainingError, is_known, warning_on_failure
from train.feeds import Feed, Update
from train.hosts.cluster import RESUME
from train.hosts.watchdog import Watchdog, watching
from train.learner import COUNTS, Learner, means
from train.output.checkpoint import VERSION, Checkpoints, Progress
from train.output.health import ExpertLoad, refuse_non_finite
from train.output.metrics import Metrics, held_out_values, parse_metrics
from train.output.progress_bar import ProgressBar, peak_memory_gib
from train.plan.allocation import Allocation
from train.plan.cost import model_flops
from train.report import LiveReport, write_report
from train.run import Run

log = logging.getLogger(__name__)

MOST_NON_FINITE_IN_A_ROW = 5
PROFILED_UPDATES = 3
Result = TypeVar("Result")


class Timer:
    """Says when an interval of updates, of time or of epochs has passed."""

    def __init__(self, interval: int | str, updates: Updates) -> None:
        self.interval, self.updates = interval, updates
        self.restart()

    def restart(self) -> None:
        self.started = time.monotonic()

    def is_due(self, step: int) -> bool:
        if isinstance(self.interval, int):
            return step % self.interval == 0
        if self.interval in ("epoch", "never"):
            return self.interval == "epoch" and self.updates.ends_epoch(step)
        return time.monotonic() - self.started >= seconds(self.interval)


@dataclass
class Loop:
    run: Run
    allocation: Allocation
    learner: Learner
    feed: Feed
    checkpoints: Checkpoints
    model_files: Path
    rollouts: Rollouts
    answerer: Answerer | None  # a greedy one
    progress: Progress  # as of the last update
    started: float  # when this command did, less the wall time of earlier ones
    metrics: Metrics | None = None  # open while training, on the first host alone
    report: LiveReport | None = None  # the same
    callback_stopped: bool = False
    saved_step: int = 0

    def train(self) -> None:
        """The last update has a checkpoint."""
        run, hardware, progress = self.run, self.allocation.hardware, self.progress
        with contextlib.ExitStack() as opened:
            if self.allocation.cluster.is_first:
                self.metrics = opened.enter_context(
                    contextlib.closing(Metrics(run.config, run.output, str(run.record.curves_id), progress))
                )
                self.report = opened.enter_context(contextlib.closing(LiveReport(run)))
            status = opened.enter_context(working("training"))
            bar = ProgressBar(
                status, progress.step, run.updates.steps, hardware, model_flops(self.learner.step.workload)
            )
            opened.callback(bar.close)
            opened.enter_context(self.allocation.cluster.deferring_signals())
            watchdog = opened.enter_context(watching(self.allocation.stall_seconds, "training"))
            batches = opened.enter_context(
                contextlib.closing(self.feed.updates(progress.step, self.learner, lambda: self._tick(watchdog)))
            )
            self.saved_step = progress.step
            if (progress.step == 0 or progress.owes_evaluation) and not self._evaluate(progress.step, watchdog):
                raise Interrupted(f"Interrupted. {RESUME}")
            if not self.progress.best.has_waited(run.config.eval.patience):
                self._take_updates(batches, progress.step, bar, watchdog, opened.enter_context(contextlib.ExitStack()))
            self._wait_for_save()
        self.allocation.cluster.stop_if_signalled()

    def _tick(self, watchdog: Watchdog) -> None:
        """Between the parts of long work, which a signal to any host cuts short."""
        watchdog.progress()
        if self.allocation.cluster.any(self.allocation.cluster.signalled)[0]:
            raise Interrupted(f"Interrupted. {RESUME}")

    def _on_all_hosts(self, work: Callable[[], Result], owes_evaluation: bool = False) -> Result:
        """Does work that leaves the weights as they are. If it stops the run, the last update is saved first."""
        cluster, problem = self.allocation.cluster, None
        try:
            result = work()
        except (Exception, Interrupted) as error:
            # After an unforeseen error the other hosts may be anywhere, so they cannot be asked to save.
            if is_crash(error) or not (cluster.size == 1 or isinstance(error, Interrupted) or is_known(error)):
                raise
            problem = error
        if not cluster.any(problem is not None)[0]:
            return result
        step = self.progress.step
        if step > self.saved_step:
            self._save(step, owes_evaluation)
        self._wait_for_save()
        if isinstance(problem, Interrupted):
            raise Interrupted(f"Interrupted: update {step} is saved. {RESUME}" if step else str(problem))
        if step:
            say(f"Update {step} is saved.")
        with cluster.together():
            if problem:
                raise problem
        raise AssertionError("one of the hosts has raised")

    def _note(self, **changes: Any) -> None:
        self.progress = self.progress.model_copy(update={"seconds": time.monotonic() - self.started, **changes})
        if self.report and self.metrics:
            self.report.refresh(self.metrics.content, self.progress, has_news="best" in changes)

    def sum_up(self) -> None:
        """The last report, and each score before and after."""
        if self.metrics:
            values = held_out_values(parse_metrics(bytes(self.metrics.content))) if self.run.scoring else {}
            for score in self.run.scoring.scores if self.run.scoring else ():
                if 0 in (by_step := values.get(score.name, {})) and (last := max(by_step)):
                    say(f"Held-out {score.name}: {by_step[0]:.4g} before training, {by_step[last]:.4g} after.")
            progress = self.progress.model_copy(update={"seconds": time.monotonic() - self.started})
            with warning_on_failure("report.html could not be written"):
                write_report(self.run, bytes(self.metrics.content), progress, has_ended=True)

    def _take_updates(
        self,
        batches: Iterator[Update],
        done: int,
        bar: ProgressBar,
        watchdog: Watchdog,
        profiling: contextlib.ExitStack,
    ) -> None:
        settings, updates, cluster = self.run.config.run, self.run.updates, self.allocation.cluster
        rates = learning_rates(self.run.config.optimizer, updates.steps)
        saving, evaluating = Timer(settings.save_every, updates), Timer(settings.eval_every, updates)
        mixture = self.run.inputs.architecture.mixture
        routing = ExpertLoad(mixture) if mixture else None
        non_finite, started = 0, time.perf_counter()
        for step in range(done + 1, updates.steps + 1):
            update = self._on_all_hosts(lambda: next(batches))
            if settings.profile and step == min(done + 2, updates.steps):  # the first update also warms caches
                profiling.enter_context(jax.profiler.trace(self.run.output / "profile"))
            results = _added([self.learner.update(update.batch, rates[step - 1]) for _ in range(update.iterations)])
            taken = time.perf_counter() - started
            watchdog.progress()
            counts = results.pop("expert_load", None)
            load = routing.note(step, counts) if routing and results["tokens"] else {}
            line = _update_line(step, results, float(rates[step - 1]), taken, update.metrics) | load
            self._log(line)
            self._note(step=step)
            bar.update(line)
            if self.run.custom.callbacks:
                self._on_all_hosts(functools.partial(self._call_back, line), owes_evaluation=step == updates.steps)
            if step == done + 1 + PROFILED_UPDATES:
                profiling.close()

            non_finite = non_finite + 1 if line.get("skipped") == "non-finite" else 0
            if non_finite:
                self._stop_if_hopeless(step, non_finite)
            self.checkpoints.wait(block=False)
            signalled, save, measure, is_last = cluster.any(
                cluster.signalled,
                saving.is_due(step),
                evaluating.is_due(step),
                step == updates.steps or self.callback_stopped,
            )
            owes_evaluation = is_last or measure
            if owes_evaluation and not signalled:  # after a signal, time is short
                signalled = owes_evaluation = not self._on_all_hosts(
                    functools.partial(self._evaluate, step, watchdog), True
                )
                evaluating.restart()
                has_waited = self.progress.best.has_waited(self.run.config.eval.patience)
                (is_last,) = cluster.any(is_last or self.callback_stopped or has_waited)
            # During a run of skipped updates, a save would only push good checkpoints out.
            if (save and not non_finite) or signalled or is_last:
                self._save(step, owes_evaluation)
                saving.restart()
            elif self.progress.best.step == step:
                self._save(step, owes_evaluation, is_unscheduled=True)
            if signalled:
                self._wait_for_save()
                raise Interrupted(f"Interrupted: update {step} is saved. {RESUME}")
            if is_last:
                break
            started = time.perf_counter()

    def _stop_if_hopeless(self, step: int, non_finite: int) -> None:
        has_learned = int(self.learner.applied) > 0
        if non_finite == 1 and not has_learned:
            refuse_non_finite(self.learner.weights)
        if non_finite == MOST_NON_FINITE_IN_A_ROW or (step == self.run.updates.steps and not has_learned):
            self._wait_for_save()
            kept = f"Checkpoint {self.saved_step} is intact" if self.saved_step else "Nothing was saved"
            raise TrainingError(
                f"Stopped at update {step}: {non_finite} in a row were not finite. {kept}. "
                "Start a new output with a lower optimizer.learning_rate, or check the data."
            )

    def _log(self, line: dict[str, Any]) -> None:
        if self.metrics:
            self.metrics.write(line)

    def _call_back(self, line: dict[str, Any]) -> None:
        for callback in self.run.custom.callbacks:
            # Only a boolean stops the run: a callback that writes a file may well return a count of characters.
            answer = callback(dict(line))
            if isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_:
                self.callback_stopped |= bool(answer)

    def _evaluate(self, step: int, watchdog: Watchdog) -> bool:
        """False if a signal cut it short."""
        rows = self.run.inputs.eval_rows
        if rows is None or self.run.config.run.eval_every == "never":
            return True

        def after_each_batch() -> None:
            self._tick(watchdog)

        try:
            batches = self.feed.held_out(self.learner, after_each_batch)
            with working("measuring the held-out loss"), contextlib.closing(batches):
                results, scores = self.learner.evaluate(batches, after_each_batch), {}
            if self.answerer and (scoring := self.run.scoring):
                file, position = answers_file(self.run.output, step), (step, self.run.updates.steps)
                scores = scoring.run(
                    self.rollouts, self.answerer, self.learner.weights, file, after_each_batch, position
                )
        except Interrupted:
            return False
        results.pop("target_tokens", None)
        moment = f"after update {step}" if step else "before training"
        shown = [
            f"{name.removeprefix('eval_')} {x:.4g}"
            for name, x in scores.items()
            if x is not None and (x or name != "eval_truncated")
        ]
        shown[:0] = [f"{results['eval_loss']:.4f}"] if results else []
        say(f"Held-out {'loss' if results else 'scores'} {moment}: {', '.join(shown)}")
        self._log(line := {"step": step, **results, **scores})
        self._note(best=self.progress.best.after(line))
        self._call_back(line)
        return True

    def _save(self, step: int, owes_evaluation: bool, is_unscheduled: bool = False) -> None:
        rows, applied = int(self.run.updates.ends[step]), int(self.learner.applied)
        progress = self.progress.model_copy(
            update={
                "rows": rows,
                "applied": applied,
                "owes_evaluation": owes_evaluation,
                "is_unscheduled": is_unscheduled,
            }
        )
        progress.version = VERSION
        lines = bytes(self.metrics.content) if self.metrics else b""
        progress.metrics_bytes, progress.metrics_checksum = len(lines), zlib.crc32(lines)
        with self.allocation.stage("saving", is_shown=False):
            self.checkpoints.save(self.learner.masters, progress, self.model_files, lines)
            self.saved_step = step
            if self.metrics:
                self.metrics.upload()

    def _wait_for_save(self) -> None:
        """A save may take far longer than an update, so it is judged by the bytes that it moves."""
        with self.allocation.stage("saving", is_shown=False):
            self.checkpoints.wait()


def _added(iterations: list[dict[str, Any]]) -> dict[str, Any]:
    """The sums of several steps of the optimiser, with the mean of their norms."""
    sums = {name: sum(each[name] for each in iterations) for name in iterations[0]}
    return sums | {"grad_norm": sums["grad_norm"] / len(iterations), "good": sums["good"] == len(iterations)}


def _update_line(
    step: int, results: dict[str, Any], rate: float, seconds: float, more: Mapping[str, Any]
) -> dict[str, Any]:
    was_applied, grad_norm = results.pop("good"), results.pop("grad_norm")
    line = {"step": step, **means(results), "grad_norm": grad_norm, "learning_rate": rate}
    line |= {name: results[name] for name in COUNTS}
    line |= {"seconds": seconds, "peak_memory_gib": round(peak_memory_gib(), 3)}
    line |= more
    if not (was_applied or "skipped" in line):
        line["skipped"] = "non-finite" if results["count"] else "no targets"
        log.warning("Update %d is skipped (%s); the weights are unchanged.", step, line["skipped"])
    return line
