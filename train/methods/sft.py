"""Supervised fine-tuning: predict the target tokens of rows that were packed beforehand."""

import contextlib
import zlib
from collections.abc import Generator
from typing import Any

import numpy as np
from etils import epath

from data.columns import columns_of
from data.places import Places
from data.prepare import Corpus
from data.rows.batch import WEIGHTS, Batch
from data.rows.examples import Examples, TargetWeights
from data.rows.loader import load
from data.rows.packing import Rows
from train.batches import MicroBatches, one_pass, rows_of_one_pass
from train.config.schema import Config
from train.errors import ConfigError
from train.inputs.prepare import Inputs
from train.methods.base import Method, Update
from train.objectives import Loss, check_applies_weights, next_token_loss, per_token_nll
from train.run.example_losses import HeldOutFiles, LossRecorder, visits_in
from train.run.state import Run
from train.sharded_model import ShardedModel
from train.trainer import Trainer


def loss(config: Config) -> Loss:
    return Loss(next_token_loss, token_losses=per_token_nll)


class StoredRows(Method):
    """Rows from the token cache or from shards, with the columns that a custom objective reads."""

    supplied_columns: tuple[str, ...] = ()  # that a subclass gives, and the data does not

    def __init__(self, config: Config, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        self.columns: dict[str, Any] = {}  # for each name, the value of each sequence
        self.eval_columns: dict[str, Any] = {}
        for columns, examples in [(self.columns, inputs.corpus.train), (self.eval_columns, inputs.corpus.eval)]:
            if inputs.is_weighted and isinstance(examples, Examples):
                columns[WEIGHTS] = TargetWeights(examples)

    def prepare(self, run: Run) -> dict[str, Any]:
        read = run.custom.columns(run.config)
        if run.custom.objective and self.inputs.is_weighted:
            check_applies_weights(read)
        names = [name for name in read if name not in (*self.supplied_columns, WEIGHTS)]
        if not names:
            return {}
        corpus = self.inputs.corpus
        if not isinstance(corpus, Corpus):
            raise ConfigError(f"The objective reads the column {names[0]!r}, and shards keep none. Train without them.")
        self.columns |= columns_of(corpus.trained_parts, corpus.settings, names)
        self.eval_columns |= columns_of(corpus.held_out_parts, corpus.settings, names)
        checksums = {name: zlib.crc32(np.hstack(self.columns[name] + self.eval_columns[name]).data) for name in names}
        return {"data's numeric columns": checksums}

    def updates(self, trainer: Trainer) -> Generator[Update, None, None]:
        requests = MicroBatches(trainer.run.updates.ends[trainer.step :], trainer.learner.train_step)
        ahead = trainer.learner.images.decode_ahead if trainer.learner.images else None
        with contextlib.closing(load(self.inputs.rows, requests, self.columns, ahead=ahead)) as batches:
            yield from map(Update, batches)

    def held_out(self, model: ShardedModel) -> Generator[Batch, None, None]:
        assert self.inputs.eval_rows
        return one_pass(self.inputs.eval_rows, model.evaluator.train_step, self.eval_columns)

    def loss_recorder(self, run: Run) -> LossRecorder | None:
        corpus, rows = self.inputs.corpus, self.inputs.rows
        if not (isinstance(corpus, Corpus) and isinstance(rows, Rows) and run.loss.token_losses):
            return None
        return LossRecorder(run.output, rows, Places(corpus.trained_parts, corpus.settings), corpus.settings)

    def held_out_results(self, model: ShardedModel, answers: epath.Path) -> dict[str, Any]:
        corpus, rows, losses = self.inputs.corpus, self.inputs.eval_rows, list[np.ndarray]()
        files = HeldOutFiles(corpus)
        with contextlib.closing(self.held_out(model)) as batches:
            results = model.evaluate(batches, losses.extend if files.are_told_apart else None)
        if losses and isinstance(rows, Rows):
            micro_batches = rows_of_one_pass(rows, model.evaluator.train_step, True)
            numbers = np.concatenate([each.ravel() for each in micro_batches]).tolist()
            visits = visits_in(rows, zip(numbers, losses, strict=True), corpus.settings)
            results |= files.losses(visits["example"], visits["loss"], visits["count"])
        return results | {"eval_examples": len(corpus.eval or ())}


method = StoredRows
