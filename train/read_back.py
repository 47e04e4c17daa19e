"""The end of a run: each export is read back from its files, and measured as the trained model was."""

import logging
import math
import tempfile
from collections.abc import Iterable

import jax
from etils import epath

from model.formats.gguf import GgufWeights
from model.formats.peft_reader import open_adapter
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.weights import Adapted, Reader
from train.errors import ConfigError, TrainingError
from train.frozen import frozen_model, measuring_model
from train.learner import frozen_weights
from train.methods.base import Method
from train.report.export_table import ExportScores, publish
from train.run.metrics import held_out_values, read_metrics
from train.run.setup import Setup
from train.sharded_model import ShardedModel
from train.trainer import Trainer

log = logging.getLogger(__name__)


class ReadBack:
    """It takes the trainer's place on the chips, so nothing can be trained afterwards."""

    def __init__(self, setup: Setup, trainer: Trainer, method: Method) -> None:
        self._setup, self._trainer, self._method = setup, trainer, method
        self._run, self._workload = trainer.folder.run, setup.train_step.workload
        self._metric = "eval_reward" if self._run.config.traits.is_rewarded else "eval_loss"

    def score_exports(self) -> bool:
        """Returns whether any was scored."""
        run, cluster = self._run, self._run.runtime.cluster
        if not (run.inputs.eval_rows and run.config.export.formats):
            return False
        with cluster.together():
            known = self._known_scores() if cluster.is_main else None
        known = cluster.all_gather_object(known)[0]
        scores = self._with_exports(ExportScores.model_validate(known)) if known else None
        with cluster.together():
            if cluster.is_main:
                self._trainer.folder.run = publish(run, scores)
        return bool(scores and scores.exports)

    def _with_exports(self, scores: ExportScores) -> ExportScores:
        run, trainer, settings = self._run, self._trainer, self._run.config.export
        trainer.learner.masters, trainer.learner.grad_acc = {}, {}
        if run.config.traits.is_rewarded:
            trainer.reference = None
        # The adapter comes first, while its base is still on the chips.
        precisions = {"adapter": "float32", "hf": settings.dtype, "gguf": settings.gguf}
        if run.custom.is_in_sweep and self._workload.adapter:  # its next run needs the base to stay there
            precisions = {"adapter": "float32"}
        else:
            self._setup.reuse.frozen = None
        for name, precision in precisions.items():
            if name in settings.formats and (value := self._score(name)) is not None:
                scores.exports[name], scores.precisions[name] = value, precision
        return scores

    def _known_scores(self) -> dict[str, object] | None:
        """What the exported checkpoint scored in training, if it was evaluated."""
        values = held_out_values(read_metrics(self._run.output)).get(self._metric.removeprefix("eval_"), {})
        trained = values.get((self._run.record.exported or {})["step"])
        if trained is None or not math.isfinite(trained):
            return None
        return {"metric": self._metric, "before": values.get(0), "trained": trained}

    def _score(self, name: str) -> float | None:
        run = self._run
        with run.runtime.stage(f"scoring {name}/") as watchdog, tempfile.TemporaryDirectory() as scratch:
            try:
                if not (model := self._with_adapter() if name == "adapter" else self._with_whole(name)):
                    return None
                model.on_progress, answers = watchdog.progress, epath.Path(scratch, "answers.jsonl")
                if run.config.traits.is_rewarded:
                    assert run.scoring
                    step = self._trainer.step
                    value = model.score(run.scoring, answers, (step, run.updates.steps))[self._metric]
                else:
                    value = self._method.held_out_results(model, answers)[self._metric]
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                log.info("%s/ is not scored, since the chips have no room for it.", name)
                return None
        if value is not None and not math.isfinite(value):
            raise TrainingError(
                f"{run.output / name} gives a held-out loss that is not finite, so do not serve it. The checkpoint is "
                "intact: run the same command with another export.dtype or export.gguf."
            )
        return value

    def _replace(self, names: Iterable[str], read: Reader) -> Trainer:
        """The trainer with other weights under its compiled programs. One is freed before the next is loaded."""
        weights = self._trainer.learner.weights
        with self._run.runtime.cluster.together():
            for name in names:
                weights.pop(name, None)
                weights |= frozen_weights(self._setup.train_step, read, [name], {})
        return self._trainer

    def _with_adapter(self) -> ShardedModel:
        base, architecture, adapter = self._setup.start.read, self._run.inputs.architecture, self._workload.adapter
        assert base and adapter
        with self._run.runtime.cluster.together():
            stored = open_adapter(str(self._run.output / "adapter"), architecture, base)
        read = Adapted(base, architecture, adapter, self._workload.seed, (stored.adapter, stored.read)).read
        return self._replace(self._workload.masters, read)

    def _with_whole(self, name: str) -> ShardedModel | None:
        run, workload, architecture = self._run, self._workload, self._run.inputs.architecture
        stored: StoredModel
        with run.runtime.cluster.together():
            if name == "gguf":
                family = run.inputs.stored.family if run.inputs.stored else None
                stored = GgufWeights(run.output / name, architecture, family, run.config.export.gguf)
            else:
                stored = open_model(str(run.output / name))
            stored.fetch()
        if not self._suits_the_programs(stored, name):
            return self._planned_anew(stored, name)
        if workload.adapter:  # a new adapter changes nothing
            return self._replace(workload.specs, Adapted(stored.read, architecture, workload.adapter, seed=0).read)
        return self._replace(workload.specs, stored.read)

    def _suits_the_programs(self, stored: StoredModel, name: str) -> bool:
        """Whether the run's own programs would read these weights without quantising, rounding or misordering them."""
        workload, dtype = self._workload, self._run.config.export.dtype
        if stored.architecture.rope_interleaved != workload.architecture.rope_interleaved:
            return False
        if not workload.adapter:
            return True
        would_round = name == "hf" and workload.dtype == "float32" and workload.stored_dtype not in ("float32", dtype)
        return not (workload.adapter.quantize or would_round)

    def _planned_anew(self, stored: StoredModel, name: str) -> ShardedModel | None:
        run, rows = self._run, self._run.inputs.eval_rows
        assert rows
        if self._trainer.reference:
            log.info("%s/ is not scored, since it cannot share the chips with the reference model.", name)
            return None
        self._trainer.learner.weights.clear()
        config, functions = run.config.replace({"parallel": run.given.parallel.model_dump()}), run.custom
        try:
            evaluator, plan = frozen_model(
                config,
                run.inputs,
                stored,
                run.runtime,
                run.loss,
                rows.per_epoch,
                token_rule=None,
                more_scores=[*functions.scores, *functions.rewards],
            )
            return measuring_model(evaluator, plan, run.inputs, run.other_model, run.scoring, self._setup.worker)
        except ConfigError:  # the planner's refusal
            log.info("%s/ is not scored, since the merged model does not fit these chips.", name)
            return None
