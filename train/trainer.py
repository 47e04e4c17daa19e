"""`Trainer`: a model in training, a call at a time. `podtune train` and a loop of the user's both drive it."""

import dataclasses
import functools
import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from data.rows.batch import Batch
from model.vocabulary import FromLogits
from train.answers.requests import Prompts, rendered
from train.batches import PackedExamples
from train.config.load import ConfigSource, Overrides
from train.console import working
from train.errors import ConfigError
from train.hosts.process import api_call
from train.inputs.records import Records
from train.learner import COUNTS, Learner, LossPrograms, added, means
from train.loading import load_learner, load_reference
from train.objectives import Loss, Objective
from train.optimizer import MakeOptimizer
from train.plan.planner import with_loss, with_tower
from train.run.folder import RunFolder
from train.run.health import ExpertLoad, peak_memory_gib
from train.run.setup import Setup
from train.run.without_data import set_up_without_data
from train.sharded_model import ShardedModel
from train.user_inputs import UserInputs, plain_metrics

log = logging.getLogger(__name__)

KEPT_LOSSES = 8  # whose compiled programs stay in memory


class Trainer(ShardedModel):
    """A model that is planned, sharded and ready to train. It goes on from the last checkpoint in `output`, if any.

    It turns records into batches, and keeps the metrics and the checkpoints. Its `Learner` has the arrays on the chips.
    On several hosts, each makes the same calls with the same arguments. The commands give a `Setup` as `config`.
    """

    @api_call
    def __init__(
        self, config: ConfigSource | Setup, overrides: Overrides = None, optimizer: MakeOptimizer | None = None
    ) -> None:
        setup = config if isinstance(config, Setup) else set_up_without_data(config, overrides, optimizer)
        self.run = setup.run
        self.folder = RunFolder(self.run, setup.train_step.workload.adapter)
        self.learner: Learner = load_learner(setup, self.folder)
        self.reference = load_reference(setup, self.learner) if self.run.config.traits.holds_reference else None
        self.progress = self.folder.saved
        super().__init__(self.learner, setup.sampler, setup.worker)

        mixture = self.run.inputs.architecture.mixture
        self._expert_load = ExpertLoad(mixture) if mixture else None
        self._plan, self._inputs = setup.plan, UserInputs(self.run)
        self._compiled: deque[LossPrograms] = deque(maxlen=KEPT_LOSSES)
        self._rates = self.run.scheduled_rates()
        self._optimizer_steps: list[dict[str, Any]] = []  # the results of those in the present update
        self._rows = self.progress.rows  # that have been trained on, if they came as records
        self._dropped = self._sample_calls = 0  # in the present update
        self.update_began = time.perf_counter()

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self.progress.step

    # Training.

    @api_call
    def forward_backward(
        self,
        records: Records | Batch,
        objective: Objective | None = None,
        from_logits: FromLogits | None = None,
        *,
        extra_count: float = 0,
    ) -> None:
        """Adds the gradient of the records' summed loss to those of the calls since the last `optim_step`.

        Each new pair of functions is compiled, so define them outside the loop.
        `extra_count` is added to the loss's divisor, for examples that count but were left out for having no gradient.
        """
        if not all(each is None or callable(each) for each in (objective, from_logits)):
            raise ConfigError("objective and from_logits are functions. Leave both out for the next token's loss.")
        if from_logits and not objective:
            raise ConfigError("from_logits needs an objective, which reads what it returns from batch.columns.")
        loss = Loss(objective, from_logits) if objective else self.run.loss
        if isinstance(records, Batch):
            batch, programs = records, self._programs_for(loss)
        else:
            batch, programs = self._packed(records, loss)
        self.learner.accumulate(batch, extra_count, programs)

    def _packed(self, records: Records, loss: Loss) -> tuple[Batch, LossPrograms]:
        """The records in rows, and the programs for them, which depend on whether they have images or weights."""
        by_record = self._inputs.examples(records, self._programs_for(loss).train_step.workload.columns)
        self._prepare_for_images()
        if self._inputs.need_weights(by_record, loss):
            loss = loss._replace(is_weighted=True)
        programs = self._programs_for(loss)
        packed = PackedExamples([example for examples in by_record for example in examples], programs.train_step)
        batch = packed.batch(programs.train_step.workload.columns, self._rows)
        self._rows += len(packed)
        self._dropped += sum(1 for examples in by_record if not examples)
        return batch, programs

    def _prepare_for_images(self) -> None:
        """At the first image that a loop passes, compiles the programs again. So a loop on text pays nothing."""
        inputs = self.run.inputs
        if inputs.vision or not inputs.tokenizer.images.images:
            return
        inputs = inputs.with_vision()
        assert inputs.vision
        with working("compiling for images"):
            self._plan = with_tower(self._plan, inputs.vision.tower)
        assert self._plan.train_step
        self.run = dataclasses.replace(self.run, inputs=inputs)
        self.sampler = self.sampler.for_plan(self._plan, inputs)
        self.learner.train_step, self.learner.compiled = self._plan.train_step, self._plan.compiled
        self.learner.images = inputs.image_encoder(self._plan.train_step.workload.dtype)
        self._compiled.clear()
        self.folder.describe_again(inputs, self._plan.train_step.workload.adapter)

    def _programs_for(self, loss: Loss) -> LossPrograms:
        if loss == self.run.loss:
            return LossPrograms(self.learner.train_step, self.learner.compiled)
        for programs in self._compiled:
            if programs.train_step.workload.loss == loss:
                return programs
        with working("compiling the objective"):
            plan = with_loss(self._plan, loss)
        assert plan.train_step
        self._compiled.append(LossPrograms(plan.train_step, plan.compiled))
        return self._compiled[-1]

    @api_call
    def optim_step(
        self,
        learning_rate: float | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        ends_update: bool = True,
        skip_reason: str | None = None,
    ) -> dict[str, Any]:
        """Divides the gradients by their count, clips them and steps the optimizer. Returns the line of metrics.

        `metrics` are added to that line. An update may take several steps; all but its last return no line.
        `skip_reason` is logged, in place of a warning, if the update was given nothing to train on.
        """
        rate, metrics = self._rate(learning_rate), plain_metrics(metrics or {})
        self._optimizer_steps.append(self.learner.apply(np.float32(rate)))
        if not ends_update:
            return {}
        line = self._line(rate, metrics, skip_reason)
        rows = int(self.run.updates.ends[line["step"]]) if self.run.reads_data else self._rows
        self.progress = self.progress.model_copy(update={"step": line["step"], "rows": rows})
        self.folder.log(line)
        self._optimizer_steps, self._dropped, self._sample_calls = [], 0, 0
        self.update_began = time.perf_counter()
        return dict(line)

    def _rate(self, given: float | None) -> float:
        if given is not None:
            if not 0 <= given < math.inf:
                raise ConfigError(f"learning_rate must be 0 or more, not {given}.")
            return float(given)
        config = self.run.config
        has_end = self.run.reads_data or config.run.steps
        decays = config.optimizer.schedule != "constant"
        if has_end and decays and self.step >= len(self._rates):
            raise ConfigError(f"The schedule has ended after {self.step} updates. Raise run.steps, or give a rate.")
        return float(self._rates[min(self.step, len(self._rates) - 1)])

    def _line(self, rate: float, metrics: Mapping[str, Any], skip_reason: str | None) -> dict[str, Any]:
        step, count = self.step + 1, len(self._optimizer_steps)
        failed_steps = sum(1 for each in self._optimizer_steps if each["count"] and not each["is_usable"])
        totals = dict(functools.reduce(added, self._optimizer_steps))
        applied_steps = totals.pop("is_usable")
        grad_norm = totals.pop("grad_norm") / count
        expert_load = totals.pop("expert_load", None)
        line = {"step": step, **means(totals), "grad_norm": grad_norm, "learning_rate": rate}
        line |= {name: totals[name] for name in COUNTS}
        line |= {"seconds": time.perf_counter() - self.update_began, "peak_memory_gib": round(peak_memory_gib(), 3)}
        if self._dropped:
            line["dropped"] = self._dropped
        line |= metrics
        if not applied_steps and not failed_steps and skip_reason:
            line |= {"loss": 0.0, "skipped": str(skip_reason)}
        elif not applied_steps:
            line["skipped"] = "non-finite" if failed_steps else "no targets"
            log.warning("Update %d is skipped (%s); the weights are unchanged.", step, line["skipped"])
        elif failed_steps:
            line["skipped_steps"] = failed_steps
            log.warning("Update %d left out %d of its %d steps, which were not finite.", step, failed_steps, count)
        if self._expert_load and totals["tokens"]:
            line |= self._expert_load.note(step, expert_load)
        return line

    # Reading the live weights.

    @api_call
    def log_probs(self, records: Records) -> list[np.ndarray]:
        """For each record, the log-probabilities of its target tokens."""
        by_record = self._inputs.examples(records, None)
        self._prepare_for_images()
        found = iter(super().log_probs([example for examples in by_record for example in examples]))
        return [np.concatenate([next(found) for _ in examples] or [np.zeros(0, np.float32)]) for examples in by_record]

    @api_call
    def sample(
        self,
        prompts: Prompts,
        samples: int = 1,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        *,
        top_p: float | None = None,
        top_k: int | None = None,
        tools: list[dict[str, Any]] | None = None,
        log_probs: bool = False,
    ) -> list[dict[str, Any]]:
        """Sample answers, as `generate` does.

        Each result also has a `record` of its exact ids, in which only the answer is trained.

        Without a `seed`, the draws follow from the run's seed and its step, so a resumed loop repeats them.
        """
        sampling = self._inputs.sampling(temperature, top_p, top_k, samples)
        if seed is None:
            seed = (self.run.config.seed << 64) + (self.step << 32) + self._sample_calls
            self._sample_calls += 1
        asked = rendered(prompts, tools, self.run.inputs.tokenizer)
        self._prepare_for_images()
        return self._inputs.sample(
            self,
            asked,
            sampling,
            samples=samples,
            max_new_tokens=max_new_tokens,
            seed=seed,
            log_probs=log_probs,
        )

    # The run's folder.

    @api_call
    def save(self) -> None:
        """Writes a checkpoint of the last update, unless it has one. Gradients since then are not part of it."""
        if self._optimizer_steps:
            raise ConfigError("The update has not ended, so it cannot be saved. Call optim_step without ends_update.")
        is_saved = self.step == self.folder.saved.step
        if is_saved and not self.folder.run.rolls_back:  # a rollback is carried out by opening the folder
            return
        with self.folder.opened():
            if not is_saved:
                progress = self.progress.model_copy(update={"applied": int(self.learner.steps_taken)})
                self.folder.save(self.learner.masters, progress)

    @api_call
    def export(self) -> None:
        """Saves, and writes the model to `output` in each of `export.formats`."""
        if not self.step:
            raise ConfigError("There is no update to export yet. `convert` writes the starting model.")
        self.save()
        with self.folder.locked():
            self.folder.export(self.progress)
        self.folder.say_ending(self.progress)
