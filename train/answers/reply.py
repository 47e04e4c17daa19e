"""A model's answer to a question."""

from dataclasses import dataclass, field

import numpy as np

from data.questions import Question, reply_message, thought_opened_by
from data.rows.batch import Example
from data.text.messages import Message
from data.text.tokenizer import Tokenizer
from model.sampling.answers import Answer, empty_answers
from train.answers.saved import ScoredAnswer
from train.answers.tools import ToolResult


@dataclass
class Reply:
    """An answer as messages, and as tokens to train on."""

    question: Question
    answer: Answer
    tokenizer: Tokenizer
    turns: list[Message] = field(default_factory=list)  # those before its last: its calls, and the tools' replies
    told: list[Message] = field(default_factory=list)  # the same, as TRL tells them to a reward function
    given: list[range] = field(default_factory=list)  # the places among its ids of those replies

    @property
    def _last_ids(self) -> list[int]:
        """Of its last turn, without the stop token."""
        return self.answer.ids[self.given[-1].stop if self.given else 0 : len(self.answer.ids) - self.answer.stopped]

    @property
    def text(self) -> str:
        return self.tokenizer.decode(self._last_ids)

    @property
    def message(self) -> Message:
        before = self.answer.known[: len(self.answer.prompt) + (self.given[-1].stop if self.given else 0)]
        return reply_message(self.text, self.question.tools, thought_opened_by(before, self.tokenizer))

    @classmethod
    def saying(cls, text: str, question: Question, tokenizer: Tokenizer) -> "Reply":
        """A made-up one, to try a function on."""
        (answer,) = empty_answers([question.ids], [0])
        answer.ids = tokenizer.encode(text)
        return cls(question, answer, tokenizer)

    def _plain(self, text: str) -> str:
        return self.tokenizer.plain_text(self.tokenizer.encode(text))

    def _parsed(self) -> Message:
        """As transformers parses a turn, whose calls have no ids."""
        message = self.message
        for call in message.get("tool_calls", ()):
            del call["id"]
        return message | {"content": self._plain(message["content"])}

    @property
    def completion(self) -> list[Message] | str:
        """As in TRL, it has no special tokens, and is parsed if tools are offered or the tokenizer says how."""
        plain = self.tokenizer.plain_text(self._last_ids)
        if self.question.is_text:
            return plain
        is_parsed = self.question.tools or self.tokenizer.has_response_template
        return [*self.told, self._parsed() if is_parsed else {"role": "assistant", "content": plain}]

    @property
    def example(self) -> Example:
        """Its prompt and its answer as tokens. Only what the model wrote is a target."""
        are_own = np.ones(len(self.answer.ids), bool)
        for span in self.given:
            are_own[span] = False
        return Example(np.array(self.answer.known), np.pad(are_own, (len(self.answer.prompt), 0)))

    def add_tool_turns(self, results: list[ToolResult], ids: list[int] | None) -> None:
        """Without `ids` it ends at its call. Without room for them it counts as cut there."""
        answer = self.answer
        if ids is not None and len(answer.ids) + len(ids) < answer.limit:
            self.told += [self._parsed(), *(each.as_in_trl for each in results)]
            self.turns += [self.message, *(each.message for each in results)]
            self.given.append(range(len(answer.ids), len(answer.ids) + len(ids)))
            answer.ids += ids
        elif ids is not None:
            answer.limit = len(answer.ids)
        answer.stopped = ids is None

    def saved(self, scores: dict[str, float | None]) -> ScoredAnswer:
        question, stopped = self.question, self.answer.stopped
        text = self.tokenizer.decode(self.answer.ids[: len(self.answer.ids) - stopped])
        plain = self._plain((message := self.message)["content"])
        return ScoredAnswer(
            example=question.place,
            prompt=question.prompt,
            answer=text,
            message=message | {"content": plain},
            stopped=stopped,
            expected=question.expected,
            scores=scores,
        )
