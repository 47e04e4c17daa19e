"""A run from start to end: check, prepare, plan, restore or load, train, export."""

import contextlib
import dataclasses
import datetime
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from model.formats.orbax import complete_steps, describe
from train import devices
from train.checkpoint import Checkpoints, Progress
from train.claim import claimed, read_claim
from train.cluster import Cluster
from train.config import Config, ParallelConfig
from train.config_file import config_text
from train.console import say, warn
from train.convert import check_exportable, convert
from train.display import Display
from train.errors import ConfigError
from train.job import (
    Job,
    cache_folder,
    dtype_for,
    open_source,
    output_folder,
    prepare_job,
    recipe_for,
    remote_cache,
    stated_architecture,
)
from train.learner import Learner, fresh_state
from train.loop import Loop
from train.metrics import Metrics
from train.plan.cost import model_flops
from train.plan.hardware import GIB
from train.plan.planner import Plan, check_might_fit
from train.record import Record, fixed_settings, read_record, refuse_changes
from train.storage import copy_missing, names, write_whole
from train.updates import Updates, rows_from_data, stated_rows

EVALUATIONS_IN_A_RUN = 5


class Run:
    def __init__(self, given: Config, cleanup: contextlib.ExitStack) -> None:
        self.given = self.config = given
        self.cleanup = cleanup
        self.output = output_folder(given)
        self.hardware = devices.start_devices()
        self.cluster = Cluster()

    def train(self) -> None:
        cluster = self.cluster
        if cluster.size > 1:  # a host that left on its own would strand the others
            self.cleanup.enter_context(cluster.deferring_signals())
        cluster.require_same({name: value for name, value in self.given.flat().items() if name != "cache"})
        # Hosts must make the same plan, also if their memories differ a little.
        memories = np.min(cluster.share([self.hardware.chip.memory_gib, self.hardware.chip.host_gib]), axis=0).tolist()
        chip = dataclasses.replace(self.hardware.chip, memory_gib=memories[0], host_gib=memories[1])
        self.hardware = dataclasses.replace(self.hardware, chip=chip)
        today = datetime.date.fromisoformat(cluster.share(datetime.date.today().isoformat())[0])

        with cluster.together():
            self._recall(today)
            self.job = self._prepare()
            self._resolve()
        cluster.require_same(self.record.contents | {"model version": self.config.model.source})
        cluster.stop_if_signalled()
        done, exported = cluster.share([self._resume_point(), self._is_exported()])[0]
        if done == self.updates.steps and exported:
            say(f"This run is already finished, after {done} updates. Its model is in {self.output / 'hf'}.")
            return
        self._claim()
        self._train_rest()
        with cluster.together():
            if cluster.is_first:
                self._export()

    def _recall(self, today: datetime.date) -> None:
        """Take up the folder's run, with the values that its `auto`s became."""
        record, self.saved = read_record(self.output), complete_steps(self.output / "checkpoints")
        changes = record.changes(self.given) if record else []
        if self.saved:
            refuse_changes(self.output, changes)
        if record and not changes:
            self.config = self.given.replace(record.resolved)
        else:  # without a checkpoint there is nothing to be faithful to
            record = Record(given=fixed_settings(self.given), resolved={}, date=today)
        self.record = record

    def _prepare(self) -> Job:
        config, dtype = self.config, dtype_for(self.config, self.hardware.chip.platform)
        if stated := stated_architecture(config):
            check_might_fit(recipe_for(config, stated, dtype), config.parallel, self.hardware)
        stored, architecture = open_source(config)
        check_might_fit(recipe_for(config, architecture, dtype), config.parallel, self.hardware)
        if config.export.formats:
            check_exportable(architecture)
        return prepare_job(config, stored, architecture, self.record.date, publish=self.cluster.is_first)

    def _resolve(self) -> None:
        """Settle every `auto` outside `parallel`, and make sure that a resumed run has the same inputs."""
        job, config, record, chips = self.job, self.config, self.record, self.hardware.chips
        contents = {
            "model's architecture": job.architecture.parameters,
            "tokenizer or chat template": job.tokenizer.fingerprint,
            "data": job.corpus.fingerprint,
            "packer's version": job.rows.version,
        }
        if self.saved:
            changed = [name for name, value in record.contents.items() if contents[name] != value]
            refuse_changes(self.output, [f"the {name} is not what the run started with" for name in changed[:1]])
        per_epoch = job.rows.per_epoch
        rows = stated_rows(config.batch, chips) or rows_from_data(per_epoch, job.rows.tokens / per_epoch, chips)
        self.updates = Updates(rows, per_epoch, config.run)
        automatic = {
            "cache": str(cache_folder(config)),
            "model.compute_dtype": dtype_for(config, self.hardware.chip.platform),
            "optimizer.learning_rate": 2e-5,
            "optimizer.warmup_steps": math.ceil(0.03 * self.updates.steps),
            "run.eval_every": max(50, math.ceil(self.updates.steps / EVALUATIONS_IN_A_RUN))
            if job.eval_rows
            else "never",
            "export.formats": ["hf"],
        }
        settings = config.flat()
        self.became = {name: value for name, value in automatic.items() if settings[name] == "auto"}
        pinned = {
            "model.source": job.stored and job.stored.pinned,
            "data.max_length": config.data.max_length or config.batch.length,
        }
        self.config = config.replace(self.became | pinned | {"batch.global_rows": rows})
        record.resolved, record.contents = fixed_settings(self.config), contents

    def _rolls_back(self) -> bool:
        """Only once: the same command, run again after a preemption, must not undo its own work."""
        return self.config.run.resume not in ("auto", self.record.rolled_back_to)

    def _resume_point(self) -> int:
        run = self.config.run
        if self._rolls_back() and run.resume not in self.saved:
            kept = ", ".join(map(str, self.saved)) or "none"
            raise ConfigError(f"run.resume: {self.output} has no checkpoint {run.resume}. It has: {kept}.")
        done = int(run.resume) if self._rolls_back() else max(self.saved, default=0)
        if done > self.updates.steps:
            raise ConfigError(
                f"{self.output} has {done} updates already, more than the {self.updates.steps} that run.steps or "
                "run.epochs asks for. Raise that, or roll back with run.resume=STEP."
            )
        return done

    def _export_facts(self) -> dict[str, Any]:
        return {"step": self.updates.steps, **self.config.export.model_dump()}

    def _is_exported(self) -> bool:
        present = all((self.output / name / "config.json").exists() for name in self.config.export.formats)
        return present and self.record.exported == self._export_facts()

    def _claim(self) -> None:
        cluster, owner = self.cluster, None
        with cluster.together():
            if cluster.is_first:
                owner = self.cleanup.enter_context(claimed(self.output))
        owner = cluster.share(owner)[0]
        with cluster.together():
            if read_claim(self.output).get("owner") != owner:
                raise ConfigError(
                    f"{self.output} is not the folder that host 0 sees. Put output on shared storage or gs://."
                )
            self.saved = complete_steps(self.output / "checkpoints")  # the last holder may have added one

    def _plan(self) -> Plan:
        config, job, remote = self.config, self.job, remote_cache(self.config)
        programs = cache_folder(config) / "programs"
        devices.cache_programs(programs)
        if remote:
            copy_missing(remote / "programs", programs)
        asked, earlier = config.parallel.model_dump(), self.record.plans.get(self.hardware.name)
        parallel = ParallelConfig(**earlier["chosen"]) if earlier and earlier["asked"] == asked else config.parallel
        recipe = recipe_for(config, job.architecture, config.model.compute_dtype)
        rows = int(np.median(np.diff(self.updates.ends)[: self.updates.steps - (self.updates.steps > 1)]))
        plan = devices.plan_here(recipe, parallel, self.hardware, rows, self.cluster)
        if remote and self.cluster.is_first:
            copy_missing(
                programs, remote / "programs", [name for name in names(epath.Path(programs)) if name[0] != "."]
            )
        self.record.plans[self.hardware.name] = {"asked": asked, "chosen": plan.chosen.layout.settings()}
        self.config = config.replace({"parallel": plan.chosen.layout.settings()})
        return plan

    def _summarise(self) -> None:
        config, job, updates = self.config, self.job, self.updates
        source = config.model.source or "random weights"
        say(f"Model: {source}, {job.architecture.parameters:,} parameters, computing in {config.model.compute_dtype}")
        say(f"Devices: {self.hardware.name}" + (f" on {self.cluster.size} hosts" if self.cluster.size > 1 else ""))
        for line in job.corpus.summary():
            say(f"Data: {line}")
        epochs = updates.ends[-1] / job.rows.per_epoch
        say(
            f"Run: {updates.steps:,} steps of {config.batch.global_rows} rows x {config.batch.length:,} tokens "
            f"({job.rows.efficiency:.0%} full); {epochs:.3g} epochs, about {round(epochs * job.rows.tokens):,} tokens"
        )
        say(f"Chosen: {', '.join(f'{name}={value}' for name, value in self.became.items())}")
        for warning in filter(None, [*job.corpus.warnings(), *job.warnings, updates.too_few(config.run)]):
            warn(warning)

    def _train_rest(self) -> None:
        cluster, job, rolls_back = self.cluster, self.job, self._rolls_back()
        self._summarise()
        done = self._resume_point()
        with cluster.together():
            if job.stored and not done:
                job.stored.fetch()
        plan = self._plan()
        assert plan.step, "a plan that fits these devices was compiled for them"
        say(
            f"Plan: {plan.chosen.layout}; {plan.memory_bytes / GIB:.2f} of {self.hardware.chip.memory_gib:.1f} GiB a chip"
        )
        cluster.stop_if_signalled()

        checkpoints = Checkpoints(self.output, self.config.run.keep, cluster)
        self.cleanup.callback(checkpoints.close)
        if done:
            trained, progress = checkpoints.restore(plan.step.trained, [done] if rolls_back else self.saved)
            say(f"Resuming after update {progress.step}.")
        else:
            trained, progress = (
                fresh_state(plan.step, devices.starting_weights(self.config, job, plan.step)),
                Progress(),
            )
        learner = Learner(plan.step, plan.compiled, trained, progress.applied)
        with cluster.together():
            if cluster.is_first:
                checkpoints.clear_after(progress.step, "rolled_back" if rolls_back else "damaged")
                self._write_record()
        cluster.stop_if_signalled()

        model_files = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        job.tokenizer.save(model_files, eos_id=next(iter(job.corpus.stop_ids), None))
        family = job.stored.family if job.stored else None
        describe(epath.Path(model_files), job.architecture, job.generation(), self.config.export.dtype, family)
        devices.keep_freed_memory()
        with contextlib.ExitStack() as opened:
            metrics = None
            if cluster.is_first:
                metrics = opened.enter_context(
                    contextlib.closing(Metrics(self.output, progress.step, progress.metrics_bytes))
                )
            display = Display(progress.step, self.updates.steps, self.hardware, model_flops(plan.step.recipe))
            opened.callback(display.close)
            Loop(self.config, job, self.updates, learner, cluster, checkpoints, model_files, metrics, display).run(
                progress.step
            )

    def _write_record(self) -> None:
        resume = self.config.run.resume
        self.record.rolled_back_to, self.record.exported = None if resume == "auto" else resume, None
        self.record.write(self.output)
        write_whole(self.output / "config.yaml", config_text(self.config))
        if self.job.corpus.skipped:
            write_whole(self.output / "skipped.txt", "".join(f"{line}\n" for line in self.job.corpus.skipped))

    def _export(self) -> None:
        last = self.output / "checkpoints" / str(self.updates.steps)
        for name in self.config.export.formats:
            convert(str(last), str(self.output / name), to=name, dtype=self.config.export.dtype, overwrite=True)
        self.record.exported = self._export_facts()
        self.record.write(self.output)
        say(f"Finished. The model is in {self.output / 'hf' if self.config.export.formats else last}.")


def train(config: Config) -> None:
    with contextlib.ExitStack() as cleanup:
        Run(config, cleanup).train()
