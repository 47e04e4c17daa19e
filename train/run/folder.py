"""A run's folder while it trains: where its lines of metrics, its checkpoints and its exports are written."""

import contextlib
import dataclasses
import shutil
import tempfile
import uuid
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from model.formats.orbax import complete_steps
from model.lora import Adapter
from train.answers.saved import remove_answers_after
from train.checkpoints.best import Best
from train.checkpoints.checkpoint import VERSION, Checkpoints, Progress
from train.checkpoints.retention import clear_after, keep_checkpoint, keep_finished
from train.console import say
from train.errors import ConfigError
from train.inputs.prepare import Inputs
from train.run.example_losses import remove_losses_after
from train.run.export import check_destinations, export, say_ending
from train.run.held_out import write_held_out
from train.run.lock import STALE_SECONDS, locked_on_all_hosts
from train.run.metrics import Metrics, read_metrics
from train.run.model_files import write_model_files
from train.run.record import version_1_curves_id, write_data_notes, write_settings
from train.run.state import Run
from train.shapes import ParamState

MOVE_SECONDS = 3600  # that a bucket may take to move checkpoints


class RunFolder:
    """A run's output folder.

    All hosts make its calls together. Nothing is written outside `writing`, whose caller holds the folder's lock.
    """

    def __init__(self, run: Run, adapter: Adapter | None) -> None:
        self.run, self._cluster = run, run.runtime.cluster
        self.saved = Progress(best=Best.empty(run.config.best_metric, self._evidence))  # as of the last checkpoint
        self.metrics: Metrics | None = None  # on the first host, from `writing` on
        self._checkpoints: Checkpoints | None = None  # while writing
        self._unwritten: list[dict[str, Any]] = []
        self._newest = max(run.saved, default=0)  # the last checkpoint in the folder, as far as this run knows
        self._model_files = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self._model_files, ignore_errors=True)
        write_model_files(run, adapter, self._model_files)

    def describe_again(self, inputs: Inputs, adapter: Adapter | None) -> None:
        """Has later checkpoints describe the model by these inputs."""
        self.run = dataclasses.replace(self.run, inputs=inputs)
        write_model_files(self.run, adapter, self._model_files)

    @property
    def _evidence(self) -> dict[str, int]:
        return self.run.scoring.evidence if self.run.scoring else {}

    @property
    def is_writing(self) -> bool:
        return self._checkpoints is not None

    def _open_checkpoints(self) -> contextlib.closing[Checkpoints]:
        return contextlib.closing(Checkpoints(self.run.output, self.run.config.run.keep, self._cluster))

    def restore(self, abstract: dict[str, ParamState]) -> dict[str, ParamState]:
        """The weights and the optimizer's state that a resumed run goes on from. This also sets `saved`."""
        run = self.run
        with self._open_checkpoints() as checkpoints:
            masters, progress = checkpoints.restore(abstract, [run.done] if run.rolls_back else run.saved)
        say(f"Resuming after update {progress.step}.")
        with self._cluster.together():
            best = self._resumed_best(progress) if self._cluster.is_main else progress.best
        self.saved = progress.model_copy(
            update={
                "is_unscheduled": False,
                "best": Best.model_validate(self._cluster.all_gather_object(best.model_dump())[0]),
            }
        )
        return masters

    def _resumed_best(self, progress: Progress) -> Best:
        run, earlier, best = self.run, progress.best, Best()
        if run.reads_data:  # otherwise nothing is evaluated, so an earlier best could not be compared
            kept = [step for step in run.saved if step <= progress.step]
            best = earlier.resumed(run.config, self._evidence, kept, lambda: read_metrics(run.output))
        if earlier.step and earlier.step != best.step:
            keep_checkpoint(run.output, earlier.step, f"This was the best by {earlier.metric}.")
        return best

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Takes the lock for a while, on behalf of a run that does not hold it throughout."""
        with contextlib.ExitStack() as held:
            with self.run.runtime.stage("locking the output folder", grace_seconds=STALE_SECONDS, is_shown=False):
                held.enter_context(locked_on_all_hosts(self.run.output, self._cluster))
            with self._cluster.together():
                if (newest := max(complete_steps(self.run.output / "checkpoints"), default=0)) != self._newest:
                    raise ConfigError(
                        f"Another run has changed {self.run.output} since this one opened it: its last checkpoint is "
                        f"{newest}, and was {self._newest}. Give each run an output of its own."
                    )
            yield

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks and writes for a while, unless the run does so throughout."""
        if self.is_writing:
            yield
        else:
            with self.locked(), self.writing():
                yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Sets later checkpoints aside, records the run, and opens its metrics and checkpoints."""
        self._begin()
        with contextlib.ExitStack() as opened:
            opened.callback(setattr, self, "_checkpoints", None)
            self._checkpoints = opened.enter_context(self._open_checkpoints())
            if self._cluster.is_main:
                self.metrics = Metrics(self.run.config, self.run.output, str(self.run.record.curves_id), self.saved)
                opened.callback(self.metrics.close)
                for line in self._unwritten:
                    self.metrics.write(line)
            yield

    def _begin(self) -> None:
        run, step, resume = self.run, self.saved.step, self.run.config.run.resume
        curves_id = uuid.uuid4().hex[:16]
        if step and not run.rolls_back:
            curves_id = run.record.curves_id or version_1_curves_id(run.output, run.config)
        asked, became = run.given.flat(), run.config.flat()
        chosen = {name: [asked[name], value] for name, value in became.items() if asked.get(name, value) != value}
        begun = run.with_record(
            rolled_back_to=None if resume == "auto" else resume,
            exported=None,
            curves_id=curves_id,
            chosen=run.record.chosen | chosen,
        )
        # A bucket moves a checkpoint by copying it, which takes time but no work on any host.
        with run.runtime.stage("setting later checkpoints aside", grace_seconds=MOVE_SECONDS):
            with self._cluster.together():
                if self._cluster.is_main:
                    if run.record.exported:
                        keep_finished(run.output, run.record.exported["step"])
                    clear_after(run.output / "checkpoints", step, "rolled_back" if run.rolls_back else "damaged")
                    write_settings(run.output, begun.record, run.config)
                    if run.reads_data:
                        write_data_notes(run.output, run.inputs)
                        write_held_out(run.output, run.inputs.corpus, replace=not step)
                    remove_answers_after(run.output, step)
                    remove_losses_after(run.output, step)
            self._cluster.stop_if_signalled()
        self.run, self._newest = begun, step

    def log(self, line: dict[str, Any]) -> None:
        """Log a line of metrics. Outside `writing`, a line waits in memory for the next checkpoint."""
        if not self.is_writing:
            self._unwritten.append(line)
        elif self.metrics:
            self.metrics.write(line)

    def save(self, masters: dict[str, ParamState], progress: Progress) -> None:
        """Save a checkpoint. Returns once the arrays are in host memory. They are written in the background."""
        assert self._checkpoints
        lines = bytes(self.metrics.content) if self.metrics else b""
        progress = progress.model_copy(
            update={"version": VERSION, "metrics_bytes": len(lines), "metrics_checksum": zlib.crc32(lines)}
        )
        with self.run.runtime.stage("saving", is_shown=False):
            self._checkpoints.save(masters, progress, self._model_files, lines)
            if self.metrics:
                self.metrics.upload()
        if not self.run.reads_data:  # its lock is about to be given up. After a failure it can save the same again.
            self.wait()
        self.saved, self._newest, self._unwritten = progress, progress.step, []

    def raise_if_save_failed(self) -> None:
        assert self._checkpoints
        self._checkpoints.wait(block=False)

    def wait(self) -> None:
        """Waits for the last save. That may take long, so the watchdog judges it by the bytes that it moves."""
        assert self._checkpoints
        with self.run.runtime.stage("saving", is_shown=False):
            self._checkpoints.wait()

    def export(self, progress: Progress) -> None:
        """Converts the last or the best checkpoint. It must follow `writing`, which finishes the saves."""
        with self._cluster.together():
            if self._cluster.is_main:
                if not self.run.reads_data:  # `train` has done so before its first update
                    check_destinations(self.run)
                self.run = self.run.with_record(**export(self.run, progress, self._model_files))

    def say_ending(self, progress: Progress) -> None:
        with self._cluster.together():
            if self._cluster.is_main:
                say_ending(self.run, progress)
