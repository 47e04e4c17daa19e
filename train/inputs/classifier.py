"""A stored sequence classifier, as it is served or as it scores another model's answers."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from data.errors import BadExample
from data.images.marks import is_image
from data.rows.batch import Example
from data.sources.asking import is_blank, whole_ids, without_padding
from data.storage.addresses import is_remote
from data.text.example import Chat
from data.text.tokenizer import Tokenizer
from model.formats.hub import HUB_ID
from model.formats.source import open_model
from model.formats.stored import StoredModel
from model.lora import EMPTY_ADAPTER
from train.config.schema import OptimizerConfig
from train.errors import ConfigError
from train.history import read_provenance
from train.inputs.stop_tokens import tokenizer_of
from train.objectives import Loss
from train.workload import Workload

# Another tokenizer and template may need more tokens for a prompt and its answer than the model that wrote it did.
LENGTH_FACTOR = 2


def probabilities(logits_NC: np.ndarray) -> np.ndarray:
    unnormalised_NC = np.exp(logits_NC.astype(np.float64) - logits_NC.max(-1, keepdims=True))
    return unnormalised_NC / unnormalised_NC.sum(-1, keepdims=True)


def _nothing(_: Any, batch: Any) -> dict[str, Any]:
    return {"loss": 0.0 * batch.targets.sum(), "count": batch.targets.sum()}


def frozen_workload(stored: StoredModel, dtype: str, length: int) -> Workload:
    """The computing of a classifier's logits, and of nothing else."""
    return Workload(
        stored.architecture,
        dtype,
        length,
        OptimizerConfig(),
        Loss(_nothing),
        EMPTY_ADAPTER,
        stored.dtype,
        trains=False,
    )


class Classifier:
    """How a stored classifier reads an example. Its weights are not touched."""

    def __init__(self, stored: StoredModel, tokenizer: Tokenizer | None = None) -> None:
        if not (tokenizer := tokenizer or tokenizer_of(stored.folder)):
            raise ConfigError(
                f"{stored.pinned} has no tokenizer that podtune reads. Put its tokenizer.json beside the weights."
            )
        tokenizer.for_classifier(stored.generation.get("pad_token_id"))
        self.stored, self.tokenizer, self.labels = stored, tokenizer, stored.architecture.labels
        self.provenance = read_provenance(stored.pinned)

    def example(self, given: Chat | str, longest: int, ends_text: bool = False) -> Example:
        """Raises `BadExample` for one that is empty, or has more than `longest` tokens."""
        if is_blank(given):
            raise BadExample("it is empty")
        ids = whole_ids(given, self.tokenizer, ends_text)
        if (trained := self.provenance.settings).get("data.too_long") == "truncate":  # as its training data was
            if is_image(np.array(ids[trained["data.max_length"] - 1 :], int)).any():
                raise BadExample("it would be cut inside an image")
            ids = without_padding(ids[: trained["data.max_length"]], self.tokenizer.pad_id)
        if len(ids) > (longest := min(longest, self.stored.architecture.max_positions)):
            raise BadExample(f"it has {len(ids):,} tokens, and the classifier reads at most {longest:,}")
        return Example(np.array(ids, np.int32), np.arange(len(ids)) == len(ids) - 1)


def _names_a_model(source: str) -> bool:
    return is_remote(source) or os.path.isdir(os.path.expanduser(source)) or bool(HUB_ID.fullmatch(source))


def named_classifier(score: Any) -> tuple[str, str | None] | None:
    """The model and the label in a score such as `runs/judge` or `runs/mood:happy`. None if it names no model."""
    # A built-in score's name is a bare word, so a folder here is named as ./judge.
    if not isinstance(score, str) or "/" not in score or re.search(r"\.py(:[^:]*)?$", score):
        return None
    for source, label in [
        (score, None),
        *((score[: x.start()], score[x.end() :]) for x in re.finditer(":(?!//)", score)),
    ]:
        if _names_a_model(source) and not (label is None and ":" in source.partition("://")[2]):
            return source, label
    return score, None


def open_classifier(source: str) -> StoredModel:
    if not (stored := open_model(source)).architecture.labels:
        raise ConfigError(
            f"{source} is named as a score or a reward, but is a language model and no classifier. "
            "Train a reward model from it, with objective: reward."
        )
    return stored


def classifier_workloads(scores: Sequence[Any], run: Workload) -> tuple[tuple[str, Workload], ...]:
    """Each classifier that the scores name, by its pinned source."""
    opened = (open_classifier(named[0]) for named in map(named_classifier, scores) if named)
    return tuple({each.pinned: frozen_workload(each, run.dtype, LENGTH_FACTOR * run.length) for each in opened}.items())
