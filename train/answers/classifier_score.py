"""A reward model's score for an answer, or the probability that a classifier gives one of its labels."""

import logging
import math
import re
from collections.abc import Sequence

import numpy as np

from data.errors import DataError
from data.rows.batch import Example
from data.sources.labels import label_key
from data.text.example import Chat
from model.errors import some_of
from train.answers.rollout import Rollout
from train.console import ABOUT_THE_MODEL
from train.errors import ConfigError, TrainingError
from train.inputs.classifier import Classifier, open_classifier, probabilities
from train.learner import Evaluator

log = logging.getLogger(__name__)


class ClassifierScore:
    def __init__(self, key: str, source: str, label: str | None) -> None:
        """`key` is the setting that names it."""
        self.model = Classifier(open_classifier(source))
        labels, origin = self.model.labels, self.model.provenance
        if label and label not in labels:
            label = next((each for each in labels if label_key(each) == label_key(label)), label)
        if len(labels) > 1 and label not in labels:
            raise ConfigError(
                f"{key}: {source} has the labels {some_of(labels, 10)}{f', and not {label}' if label else ''}. "
                "Name the one whose probability is the score, "
                f"as in {source}:{labels[-1]}"
            )
        if len(labels) == 1 and label:
            raise ConfigError(f"{key}: {source} gives one score, and has no labels. Remove :{label}")
        self.row = labels.index(label) if label else 0
        own = origin.run or source.partition("@")[0].rstrip("/").rpartition("/")[2]
        self.name = re.sub(r"\W+", "_", f"{own}_{label}" if label else own)
        self.name += "_model" if self.name == "reward" else ""  # that is the name of the rewards' sum
        self.identity = f"{self.model.stored.pinned} {origin.step} {label}"
        self._has_warned = False

    def _example(self, rollout: Rollout, longest: int) -> Example:
        """The answer in the form that the classifier was trained on or, if that is unknown, in TRL's."""
        model, messages = self.model, rollout.conversation
        reads_conversations = model.provenance.reads_conversations
        if reads_conversations is None:
            reads_conversations = not rollout.prompt.is_text
        if reads_conversations and model.tokenizer.chat_template:
            return model.example(Chat(messages, [], frozenset(), 0), longest)
        if len(model.labels) > 1:  # a classifier of texts has never seen one that starts with a prompt
            return model.example(messages[-1]["content"], longest)
        return model.example("".join(each["content"] for each in messages), longest, ends_text=True)

    def score(self, evaluator: Evaluator, rollouts: Sequence[Rollout]) -> None:
        """Adds its value to each answer's `known_scores`. All hosts call this together."""
        examples, faults = {}, []
        for index, rollout in enumerate(rollouts):
            rollout.known_scores[self.name] = -math.inf
            try:
                examples[index] = self._example(rollout, evaluator.train_step.workload.length)
            except DataError as error:
                faults.append(f"{rollout.prompt.place}: {error}")
        if faults and not self._has_warned:
            self._has_warned = True
            said = "%s cannot read %d of %d answers, which rank with the lowest. The first is of %s"
            log.warning(said, self.name, len(faults), len(rollouts), faults[0], extra=ABOUT_THE_MODEL)
        if not examples:
            return
        logits_NC = np.concatenate(evaluator.log_probs(list(examples.values())))
        if not np.isfinite(logits_NC).all():
            raise TrainingError(f"The scores of {self.model.stored.pinned} are not finite. Its weights may be damaged.")
        values_N = probabilities(logits_NC)[:, self.row] if len(self.model.labels) > 1 else logits_NC[:, 0]
        for index, value in zip(examples, values_N.tolist(), strict=True):
            rollouts[index].known_scores[self.name] = value
