"""Direct preference optimisation, and its relatives IPO, SimPO and ORPO: prefer the chosen answer of each pair.

A row's sequences alternate between the chosen and the rejected side. The reference model scores each pair once, before
training, so that no second model is held. Shapes: B rows, L length, P the most pairs that a row could hold.
"""

import dataclasses
import functools
import json
from collections.abc import Generator

import jax
import jax.numpy as jnp
from jax import Array

from data.rows.batch import Batch
from model.formats.stored import StoredModel
from model.lora import EMPTY_ADAPTER
from train.config.methods import DpoConfig
from train.config.schema import Config
from train.console import say
from train.errors import ConfigError
from train.frozen import frozen_model
from train.inputs.prepare import Inputs
from train.inputs.settings import output_folder
from train.learner import Evaluator
from train.loading import starting_model
from train.methods.base import Measurement, Method
from train.methods.reference_scores import References, read_references, score_together, write_references
from train.methods.sft import StoredRows
from train.objectives import (
    Loss,
    chosen_side,
    pair_token_weights,
    pair_values_on_tokens,
    rejected_side,
    sequence_sums,
    sum_over_pairs,
)
from train.plan.runtime import Runtime
from train.run.setup import Setup
from train.sharded_model import ShardedModel

FIRST_RULE_WITH_FRESH_REFERENCE = 3  # a run that began under an earlier rule gave its reference no fresh tokens


def _losses_and_margins(settings: DpoConfig, log_probs_BL: Array, batch: Batch) -> tuple[Array, Array]:
    sums_BQ, beta = sequence_sums(log_probs_BL, batch.segments), settings.resolved_beta
    lengths_BQ = sequence_sums(batch.targets.astype(jnp.float32), batch.segments).clip(1)
    means_BQ = sums_BQ / lengths_BQ

    def differences(x_BQ: Array) -> Array:
        return chosen_side(x_BQ) - rejected_side(x_BQ)

    if settings.traits.scores_reference:
        # Every token of a sequence carries its reference score, so the first alone is read.
        references_BQ = sequence_sums(jnp.where(batch.positions == 0, batch.columns["reference"], 0), batch.segments)
        log_ratios_BQ = sums_BQ - references_BQ
    else:
        log_ratios_BQ = means_BQ
    margins_BP = differences(beta * log_ratios_BQ)
    sft_weight = settings.sft_weight
    if settings.loss == "ipo":
        losses_BP = (differences(log_ratios_BQ / lengths_BQ) - 1 / (2 * beta)) ** 2
    elif settings.loss == "orpo":
        log_odds_BQ = means_BQ - jnp.log(-jnp.expm1(jnp.minimum(means_BQ, -1e-7)))
        losses_BP = -beta * jax.nn.log_sigmoid(differences(log_odds_BQ))
        sft_weight += 1
    elif settings.loss == "simpo":
        losses_BP = -jax.nn.log_sigmoid(margins_BP - settings.gamma)
    else:
        losses_BP = -jax.nn.log_sigmoid(margins_BP)
    if sft_weight:
        losses_BP -= sft_weight * chosen_side(means_BQ)
    return losses_BP, margins_BP


def preference_loss(settings: DpoConfig, log_probs_BL: Array, batch: Batch) -> dict[str, Array]:
    losses_BP, margins_BP = _losses_and_margins(settings, log_probs_BL, batch)
    return sum_over_pairs(batch, loss=losses_BP, reward_margin=margins_BP, reward_accuracy=margins_BP > 0)


def loss(config: Config) -> Loss:
    return Loss(
        functools.partial(preference_loss, config.dpo),
        token_weights=pair_token_weights,
        accuracy_mask=lambda batch: batch.targets & (batch.segments % 2 == 1),  # the chosen sides
        token_losses=lambda values_BL, batch: pair_values_on_tokens(
            _losses_and_margins(config.dpo, values_BL, batch)[0], batch
        ),
    )


class ScoredPairs(StoredRows):
    """Stored rows of pairs, with the reference model's log-probability of each side as the column `reference`."""

    supplied_columns = ("reference",)
    _unscored: References | None = None  # held-out pairs that `podtune eval` must score with the model itself

    def before_training(self, setup: Setup) -> None:
        run, inputs, record = setup.run, self.inputs, setup.run.record
        known = [References(rows) for rows in (inputs.rows, inputs.eval_rows) if rows]
        identity = json.dumps([record.resolved[name] for name in ("model", "lora", "dpo", "seed")] + [record.weights])
        with run.runtime.stage("scoring with the reference model") as watchdog:
            read_references(run.output, known, identity)
            ends = (int(run.updates.ends[-1]), inputs.eval_rows.per_epoch if inputs.eval_rows else 0)
            unknown = {each: each.unknown_rows(end) for each, end in zip(known, ends, strict=False)}
            run.runtime.cluster.require_same({"stored reference": [len(rows) for rows in unknown.values()]})
            if count := sum(map(len, unknown.values())):
                say(f"Scoring {count:,} rows with the reference model.")
                save = functools.partial(write_references, run.output, known, identity)
                score_together(run.runtime.cluster, self._reference(setup), unknown, save, watchdog.progress)
        for columns, scores in zip((self.columns, self.eval_columns), known, strict=False):
            columns["reference"] = scores.values.ravel()

    def _reference(self, setup: Setup) -> Evaluator:
        run = setup.run
        if run.other_model:
            return self._named(run.config, run.other_model, run.runtime, run.updates.usual_rows, run.record.token_rule)
        return starting_model(setup)

    def _named(self, config: Config, reference: StoredModel, runtime: Runtime, rows: int, token_rule: int) -> Evaluator:
        """`dpo.reference`. It is quantised as the trained model is, so it fits where that does, and can equal it."""
        adapter = dataclasses.replace(EMPTY_ADAPTER, quantize=config.lora.quantize if config.lora else None)
        rule = token_rule if token_rule >= FIRST_RULE_WITH_FRESH_REFERENCE else None
        return frozen_model(config, self.inputs, reference, runtime, loss(config), rows, adapter, None, rule)[0]

    def before_measuring(self, measurement: Measurement) -> None:
        rows, runtime, output = self.inputs.eval_rows, measurement.runtime, output_folder(self.config)
        assert rows
        known = References(rows)
        if measurement.other_model:
            with runtime.stage("scoring with the reference model") as watchdog:
                model = self._named(
                    self.config, measurement.other_model, runtime, rows.per_epoch, measurement.token_rule
                )
                known.score(model, range(rows.per_epoch), watchdog.progress)
        elif not read_references(output, [known], None):
            raise ConfigError(
                f"The reference scores in {output} are damaged. Name the model that gave them as dpo.reference."
            )
        elif known.unknown_rows(rows.per_epoch):
            if measurement.is_of_the_run:
                raise ConfigError(
                    f"{output} has no reference scores for this data. Name its starting model as dpo.reference."
                )
            self._unscored = known
        self.eval_columns["reference"] = known.values.ravel()

    def held_out(self, model: ShardedModel) -> Generator[Batch, None, None]:
        if known := self._unscored:
            say("With no dpo.reference, the model is its own reference, as at the start of a run.")
            known.score(model.evaluator, known.unknown_rows(known.rows.per_epoch), model.on_progress)
            self.eval_columns["reference"] = known.values.ravel()
        return super().held_out(model)


def method(config: Config, inputs: Inputs) -> Method:
    return ScoredPairs(config, inputs) if config.traits.scores_reference else StoredRows(config, inputs)
