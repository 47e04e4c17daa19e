"""The training loop: update, log, and now and then evaluate and save."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from data.values import counted
from model.errors import is_crash
from train.answers.saved import answers_file
from train.batches import MicroBatches
from train.config.updates import Updates
from train.config.values import seconds
from train.console import say, working
from train.errors import Interrupted, TrainingError, is_known, warning_on_failure
from train.history import examples_of, scores_in
from train.hosts.cluster import RESUME
from train.hosts.watchdog import Watchdog, watching
from train.methods.base import Method, Update
from train.plan.cost import model_flops
from train.report.page import LiveReport, write_report
from train.report.progress_bar import ProgressBar
from train.run.health import refuse_non_finite
from train.run.metrics import held_out_values, parse_metrics
from train.trainer import Trainer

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


class Loop:
    """Drives a `Trainer` through a method's updates, inside its folder's `writing`."""

    def __init__(self, trainer: Trainer, method: Method, began: float) -> None:
        """Set up the loop. `began` is when this command did, on the monotonic clock."""
        self.trainer, self.method, self.folder, self.run = trainer, method, trainer.folder, trainer.run
        self.cluster = self.run.runtime.cluster
        self._began = began - trainer.progress.seconds  # so that earlier commands' wall time counts too
        self._report: LiveReport | None = None  # on the first host alone
        self._callback_stopped = False
        self._recorder = method.loss_recorder(self.run)
        traits = self.run.config.traits
        self._shown_metrics = [name for name in traits.metrics if traits.is_classifier and name != "loss"]

    def train(self) -> None:
        """Run the updates that are left. The last one has a checkpoint."""
        run, trainer = self.run, self.trainer
        with contextlib.ExitStack() as opened:
            if self.cluster.is_main:
                self._report = opened.enter_context(contextlib.closing(LiveReport(run)))
            if self._recorder:
                opened.callback(self._recorder.close)
            status = opened.enter_context(working("training"))
            flops = model_flops(trainer.learner.train_step.workload)
            bar = ProgressBar(status, trainer.step, run.updates.steps, run.runtime.hardware, flops)
            opened.callback(bar.close)
            opened.enter_context(self.cluster.deferring_signals())
            watchdog = opened.enter_context(watching(run.runtime.stall_seconds, "training"))
            trainer.on_progress = functools.partial(self._stop_if_signalled, watchdog)
            updates = opened.enter_context(contextlib.closing(self.method.updates(trainer)))
            if (trainer.step == 0 or trainer.progress.owes_evaluation) and not self._evaluate():
                raise Interrupted(f"Interrupted. {RESUME}")
            if not trainer.progress.best.is_out_of_patience(run.config.eval.patience):
                self._take_updates(updates, bar, watchdog, opened.enter_context(contextlib.ExitStack()))
            self.folder.wait()
        self.cluster.stop_if_signalled()

    def _take_update(self, update: Update) -> dict[str, Any]:
        for steps_left in reversed(range(self.run.config.traits.iterations)):
            self.trainer.forward_backward(update.batch, extra_count=update.extra_count)
            line = self.trainer.optim_step(
                metrics=update.metrics, skip_reason=update.skip_reason, ends_update=not steps_left
            )
        if self._recorder:
            step, learner = self.trainer.step, self.trainer.learner
            rows = MicroBatches(self.run.updates.ends[step - 1 : step + 1], learner.train_step, of_all_hosts=True)[0]
            losses = zip(rows.ravel().tolist(), learner.token_losses(), strict=True)
            if self.cluster.is_main:
                self._recorder.note(step, losses)
        return line

    def _take_updates(
        self, updates: Iterator[Update], bar: ProgressBar, watchdog: Watchdog, profiling: contextlib.ExitStack
    ) -> None:
        trainer, settings, cluster = self.trainer, self.run.config.run, self.cluster
        done, steps = trainer.step, self.run.updates.steps
        saving, evaluating = Timer(settings.save_every, self.run.updates), Timer(settings.eval_every, self.run.updates)
        non_finite = 0
        for step in range(done + 1, steps + 1):
            trainer.update_began = time.perf_counter()
            update = self._saving_on_failure(lambda: next(updates))
            if settings.profile and step == min(done + 2, steps):  # the first update also warms caches
                profiling.enter_context(jax.profiler.trace(self.run.output / "profile"))
            line = self._take_update(update)
            watchdog.progress()
            self._update_progress()
            bar.update(line)
            if self.run.custom.callbacks:
                self._saving_on_failure(functools.partial(self._call_back, line), owes_evaluation=step == steps)
            if step == done + 1 + PROFILED_UPDATES:
                profiling.close()

            has_failed = line.get("skipped") == "non-finite" or "skipped_steps" in line
            non_finite = non_finite + 1 if has_failed else 0
            if non_finite:
                self._stop_if_hopeless(non_finite)
            self.folder.raise_if_save_failed()
            signalled, save, measure, is_last = cluster.any(
                cluster.signalled, saving.is_due(step), evaluating.is_due(step), step == steps or self._callback_stopped
            )
            owes_evaluation = is_last or measure
            if owes_evaluation and not signalled:  # after a signal, time is short
                has_evaluated = self._saving_on_failure(self._evaluate, owes_evaluation=True)
                signalled = not has_evaluated  # only a signal cuts an evaluation short
                owes_evaluation = not has_evaluated
                evaluating.restart()
                is_out_of_patience = trainer.progress.best.is_out_of_patience(self.run.config.eval.patience)
                (is_last,) = cluster.any(is_last or self._callback_stopped or is_out_of_patience)
            # During a run of skipped updates, a save would only push good checkpoints out.
            if (save and not non_finite) or signalled or is_last:
                self._save(owes_evaluation)
                saving.restart()
            elif trainer.progress.best.step == step:
                self._save(owes_evaluation, is_unscheduled=True)
            if signalled:
                self.folder.wait()
                raise Interrupted(f"Interrupted: update {step} is saved. {RESUME}")
            if is_last:
                break

    def _evaluate(self) -> bool:
        """Evaluate on the held-out data. Returns False if a signal cut that short."""
        run, trainer, step = self.run, self.trainer, self.trainer.step
        if run.inputs.eval_rows is None or run.config.run.eval_every == "never":
            return True
        try:
            file = answers_file(run.output, step)
            with working("measuring the held-out loss"):
                results = self.method.held_out_results(trainer, file)
            scores = trainer.score(run.scoring, file, (step, run.updates.steps)) if run.scoring else {}
        except Interrupted:
            return False
        results.pop("target_tokens", None)
        moment = f"after update {step}" if step else "before training"
        shown = [f"{results['eval_loss']:.4f}"] if results else []
        others = {
            name: x for name, x in scores_in(results).items() if name.removeprefix("eval_") in self._shown_metrics
        }
        shown += [
            f"{name.removeprefix('eval_')} {x:.4g}"
            for name, x in (others | scores_in(scores)).items()
            if x is not None and name != "eval_truncated"
        ]
        if truncated := scores.get("eval_truncated"):
            shown.append(f"{truncated:.0%} of the answers cut short")
        say(f"Held-out {'loss' if results else 'scores'} {moment}: {', '.join(shown)}")
        line = {"step": step, **results, **scores}
        self.folder.log(line)
        self._update_progress(best=trainer.progress.best.after(line))
        self._call_back(line)
        return True

    def _save(self, owes_evaluation: bool, is_unscheduled: bool = False) -> None:
        facts = {"owes_evaluation": owes_evaluation, "is_unscheduled": is_unscheduled}
        self.trainer.progress = self.trainer.progress.model_copy(update=facts)
        if self._recorder:
            self._recorder.write(self.trainer.step)
        self.trainer.save()

    def _update_progress(self, **changes: Any) -> None:
        """Brings the run's progress and its report up to date."""
        changes["seconds"] = time.monotonic() - self._began
        self.trainer.progress = self.trainer.progress.model_copy(update=changes)
        if self._report and self.folder.metrics:
            self._report.refresh(self.folder.metrics.content, self.trainer.progress, has_news="best" in changes)

    def _call_back(self, line: dict[str, Any]) -> None:
        for callback in self.run.custom.callbacks:
            # Only a boolean stops the run: a callback that writes a file may well return a count of characters.
            answer = callback(dict(line))
            if isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_:
                self._callback_stopped |= bool(answer)

    def _stop_if_signalled(self, watchdog: Watchdog) -> None:
        """Stop if any host has had a signal. It is called between the parts of long work."""
        watchdog.progress()
        if self.cluster.any(self.cluster.signalled)[0]:
            raise Interrupted(f"Interrupted. {RESUME}")

    def _saving_on_failure(self, work: Callable[[], Result], owes_evaluation: bool = False) -> Result:
        """Does work that leaves the weights as they are. If it stops the run, the last update is saved first."""
        cluster, problem = self.cluster, None
        try:
            result = work()
        except (Exception, Interrupted) as error:
            # After an unforeseen error the other hosts may be anywhere, so they cannot be asked to save.
            if is_crash(error) or not (cluster.size == 1 or isinstance(error, Interrupted) or is_known(error)):
                raise
            problem = error
        if not cluster.any(problem is not None)[0]:
            return result
        step = self.trainer.step
        self._save(owes_evaluation)
        self.folder.wait()
        if isinstance(problem, Interrupted):
            raise Interrupted(f"Interrupted: update {step} is saved. {RESUME}" if step else str(problem))
        if step:
            say(f"Update {step} is saved.")
        with cluster.together():
            if problem:
                raise problem
        raise AssertionError("one of the hosts has raised")

    def _stop_if_hopeless(self, non_finite: int) -> None:
        learner, step, saved = self.trainer.learner, self.trainer.step, self.folder.saved.step
        has_learned = int(learner.steps_taken) > 0
        if non_finite == 1 and not has_learned:
            refuse_non_finite(learner.weights, self.run.config.traits.other_model_key)
        if non_finite == MOST_NON_FINITE_IN_A_ROW or (step == self.run.updates.steps and not has_learned):
            self.folder.wait()
            kept = f"Checkpoint {saved} is intact" if saved else "Nothing was saved"
            raise TrainingError(
                f"Stopped at update {step}: {non_finite} in a row were not finite. {kept}. "
                "Start a new output with a lower optimizer.learning_rate, or check the data."
            )

    def sum_up(self) -> None:
        """Writes the last report, and says each score before and after."""
        if not self.folder.metrics:
            return
        values = held_out_values(lines := parse_metrics(bytes(self.folder.metrics.content)))
        scores = self.run.scoring.scores if self.run.scoring else ()
        for name in [*self._shown_metrics, *(score.name for score in scores)]:
            if 0 in (by_step := values.get(name, {})) and (last := max(by_step)):
                count = next(examples_of(x, f"eval_{name}") for x in reversed(lines) if f"eval_{name}" in x)
                of = f" That is of {counted(count, 'example')}." if count else ""
                say(f"Held-out {name}: {by_step[0]:.4g} before training, {by_step[last]:.4g} after.{of}")
        self.write_last_report()

    def write_last_report(self) -> None:
        if not self.folder.metrics:
            return
        progress = self.trainer.progress.model_copy(update={"seconds": time.monotonic() - self._began})
        with warning_on_failure("report.html could not be written"):
            write_report(self.folder.run, bytes(self.folder.metrics.content), progress, has_ended=True)
