"""A stored classifier that is loaded only to label or to score."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from data.rows.batch import Example
from data.settings import Source
from data.sources.images import marked
from data.text.example import Chat
from train.config.load import validated
from train.config.schema import ParallelConfig
from train.console import show_count, working
from train.errors import ConfigError, TrainingError
from train.frozen import load_frozen
from train.hosts.process import cache_programs
from train.inputs.classifier import Classifier, frozen_workload, probabilities
from train.inputs.starting_model import stored_dtype
from train.learner import Evaluator
from train.plan.runtime import start_runtime
from train.serving.model import ServedModel

SHORTEST_ROW = 256  # in tokens. A row is this times a power of two, so that few lengths are ever compiled.
EXAMPLES_AT_ONCE = 4096
UNSET = {"samples": 1, "log_probs": False}  # the other options of `generate` are None unless they are given


class ServedClassifier:
    def __init__(
        self,
        served: ServedModel,
        dtype: str = "auto",
        attention: str = "auto",
        seed: int | None = None,
        **sampling: Any,
    ) -> None:
        if given := [name for name, value in sampling.items() if value != UNSET.get(name)]:
            raise ConfigError(f"This model is a classifier, which writes no text. Leave out {' and '.join(given)}.")
        if dtype not in ("auto", "bfloat16", "float32"):
            raise ConfigError(f"--dtype must be bfloat16 or float32, not {dtype}.")
        self._served, self._dtype, self._model = served, dtype, Classifier(served.stored, served.tokenizer)
        self.images = served.tokenizer.images
        self._parallel = validated(ParallelConfig, {"attention": attention}, "generate")

    def data_sources(self) -> tuple[Source, ...]:
        """The run's sources, which say which columns hold the text. A reward model's describe pairs, so are no use."""
        return self._served.data_sources() if len(self._model.labels) > 1 else ()

    def example(self, given: Chat | str) -> Example:
        """One that was trained on conversations reads a text as a user's message."""
        is_rendered = isinstance(given, str) and self._model.tokenizer.is_rendered(given)
        if isinstance(given, str) and given.strip() and self._model.provenance.reads_conversations and not is_rendered:
            given = Chat([{"role": "user", "content": given}], [], frozenset(), 0)
        return self._model.example(marked(self.images, given), self._model.stored.architecture.max_positions)

    def _load(self, lengths: list[int]) -> Evaluator:
        stored, runtime = self._model.stored, start_runtime()
        cache_programs(self._served.cache() / "programs")
        stored.fetch()
        dtype = runtime.hardware.chip.fastest_dtype if self._dtype == "auto" else self._dtype
        length = max(SHORTEST_ROW, 1 << (max(lengths) - 1).bit_length())
        workload = dataclasses.replace(frozen_workload(stored, dtype, length), stored_dtype=stored_dtype(stored))
        if images := self._served.image_encoder(dtype):
            workload = dataclasses.replace(workload, tower=images.tower)
        rows = math.ceil(sum(lengths[:EXAMPLES_AT_ONCE]) / length)
        with working("compiling and loading the model"):
            return load_frozen(runtime, workload, self._parallel, rows, stored.read, stored.dither_seeds, images)[0]

    def results(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """For each example, its `label` and `probabilities`, or a reward model's `score`."""
        if not examples:
            return []
        evaluator, labels, logits = self._load([len(each.ids) for each in examples]), self._model.labels, []
        with working("labelling"):
            for start in range(0, len(examples), EXAMPLES_AT_ONCE):
                show_count(f"{start:,} of {len(examples):,} done")
                logits += evaluator.log_probs(examples[start : start + EXAMPLES_AT_ONCE])
        if not np.isfinite(logits_NC := np.concatenate(logits)).all():
            raise TrainingError("The classifier's outputs are not finite. Its weights may be damaged.")
        if len(labels) == 1:
            return [{"score": score} for score in logits_NC[:, 0].tolist()]
        return [
            {"label": labels[each.argmax()], "probabilities": dict(zip(labels, each.tolist(), strict=True))}
            for each in probabilities(logits_NC)
        ]
