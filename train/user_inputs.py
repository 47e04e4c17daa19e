"""The records and the prompts that a loop of the user's passes to `Trainer`, as examples and as answers to sample."""

import dataclasses
import json
import logging
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from data.prompts import Prompt
from data.rows.batch import WEIGHTS, Example
from data.rows.columns import is_among
from data.rows.in_memory import examples_of
from data.sources.masks import IGNORED_LABEL
from data.sources.memory import json_lines
from model.sampling.choice import Sampling
from model.sampling.completions import Completion, empty_completions
from train.answers.requests import requested_sampling, result_of
from train.console import working
from train.errors import ConfigError
from train.inputs.records import Records
from train.inputs.settings import data_settings
from train.objectives import TAKEN_NAMES, Loss, Objective, check_applies_weights, columns_read
from train.plan.sampling import Demand
from train.run.state import Run
from train.sharded_model import ShardedModel

log = logging.getLogger(__name__)


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The metrics in JSON's types. A line that could not be written would block every later checkpoint's save."""
    if taken := sorted(({"loss"} | TAKEN_NAMES) & metrics.keys()):
        raise ConfigError(f"metrics cannot set {taken[0]}, which names another metric. Give it another name.")
    return json.loads(json_lines([dict(metrics)]))


class UserInputs:
    def __init__(self, run: Run) -> None:
        self._run, self._noted = run, set[str]()
        self._columns: dict[Objective, tuple[str, ...]] = {}  # that the last objective reads

    def examples(self, records: Records, columns: Sequence[str] | None) -> list[list[Example]]:
        """Each record's examples. With no `columns` they are only measured, so an unread column is no fault."""
        if isinstance(records, str | Mapping | os.PathLike):
            raise ConfigError("records is a list of dicts or a data frame, and not one record or the name of a file.")
        if isinstance(records, list) and records and isinstance(records[0], Example):
            return [[example] for example in records]
        config, inputs, lines = (
            self._run.config,
            self._run.inputs,
            json_lines(records, self._run.inputs.tokenizer.images.add),
        )
        self._require_same("records", lines)
        settings = dataclasses.replace(
            data_settings(config),
            vocab_size=inputs.architecture.vocab_size,
            is_in_use=lambda column: columns is None or is_among(column, columns),
        )
        examples, unread = examples_of(
            lines,
            settings,
            inputs.tokenizer,
            list(config.tokenizer.template_vars),
            [x for x in columns or () if x != WEIGHTS],
        )
        if new := sorted(set(unread) - self._noted):
            log.info("The records have columns that are not used: %s.", ", ".join(new))
            self._noted.update(new)
        return examples

    def need_weights(self, by_record: list[list[Example]], loss: Loss) -> bool:
        """Whether the examples have weights that the loss reads as `batch.weights`."""
        if not any(WEIGHTS in example.columns for examples in by_record for example in examples):
            return False
        if loss.objective not in self._columns:
            self._columns = {loss.objective: columns_read(loss.objective, self._run.config.row_length)}
        check_applies_weights(self._columns[loss.objective])
        return WEIGHTS in self._columns[loss.objective]

    def sampling(self, temperature: float | None, top_p: float | None, top_k: int | None, samples: int) -> Sampling:
        return requested_sampling(self._run.inputs.generation, temperature, top_p, top_k, samples)

    def sample(
        self,
        model: ShardedModel,
        prompts: list[Prompt],
        sampling: Sampling,
        *,
        samples: int,
        max_new_tokens: int | None,
        seed: int,
        log_probs: bool,
    ) -> list[dict[str, Any]]:
        inputs = self._run.inputs
        asked = [prompt for prompt in prompts for _ in range(samples)]
        limits = [self._limit(each.ids, max_new_tokens) for each in asked]
        answers = empty_completions([each.ids for each in asked], limits, seed)
        self._require_same("prompts", repr([sampling, seed, limits, [each.ids for each in asked]]).encode())
        if answers:
            with working("answering"):
                model.sampler.plan_at_least(sampling, self._demand(answers)).programs.compile()
                model.extend(answers, sampling)
        return [
            result_of(answer, prompt, inputs.tokenizer, inputs.generation["eos_token_id"], log_probs)
            | {"record": {"input_ids": list(answer.known), "labels": [IGNORED_LABEL] * len(prompt.ids) + answer.ids}}
            for answer, prompt in zip(answers, asked, strict=True)
        ]

    def _limit(self, prompt: list[int], given: int | None) -> int:
        """An answer's limit in tokens. By default an answer ends where the row does, so that it can be trained on."""
        room = self._run.config.max_length - len(prompt)
        if given is not None and given < 1:
            raise ConfigError(f"max_new_tokens must be 1 or more, not {given}.")
        if given is None and room < 1:
            raise ConfigError(f"A prompt of {len(prompt):,} tokens fills a row. Shorten it, or raise batch.length.")
        return given or min(self._run.inputs.generation.get("max_new_tokens") or room, room)

    def _demand(self, answers: list[Completion]) -> Demand:
        """What these answers demand of a sampler.

        A sampler is planned for whole rows, so that other prompts need no other programs.
        """
        longest, row = max(answer.length + answer.limit for answer in answers), self._run.config.max_length
        sequences, length = _power_of_two(len(answers)), row if longest <= row else _power_of_two(longest)
        return Demand(sequences, length, sequences * length // 2)

    def _require_same(self, what: str, content: bytes) -> None:
        if len(set(self._run.runtime.cluster.all_gather_object(zlib.crc32(content)))) > 1:
            raise ConfigError(f"The hosts were given different {what}. Give each all of them, and it takes its share.")


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
