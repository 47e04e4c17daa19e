"""A model's answer to a question."""

from dataclasses import dataclass, field

import numpy as np

from data.questions import Question, reply_message
from data.rows.examples import Tokens
from data.text.messages import Message
from data.text.tokenizer import Tokenizer
from model.sampling.answers import Answer
from train.answers.saved import ScoredAnswer


@dataclass
class Reply:
    """An answer as messages, and as tokens to train on."""

    question: Question
    answer: Answer
    tokenizer: Tokenizer
    turns: list[Message] = field(default_factory=list)  # those before its last: its calls, and the tools' replies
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
        return reply_message(self.text)

    @property
    def completion(self) -> list[Message] | str:
        """As in TRL, it has no special tokens, and a turn is parsed only if it calls a tool."""
        plain, message = self.tokenizer.plain_text(self._last_ids), self.message
        last = message if "tool_calls" in message else {"role": "assistant", "content": plain}
        return plain if self.question.is_raw else [*self.turns, last]

    @property
    def tokens(self) -> Tokens:
        """Only what the model wrote is a target."""
        are_own = np.ones(len(self.answer.ids), bool)
        for span in self.given:
            are_own[span] = False
        return np.array(self.answer.known), np.pad(are_own, (len(self.answer.prompt), 0))

    def add_tool_turns(self, results: list[Message], ids: list[int] | None) -> None:
        """Without `ids` it ends at its call. Without room for them it counts as cut there."""
        answer = self.answer
        if ids is not None and len(answer.ids) + len(ids) < answer.limit:
            self.turns += [self.message, *results]
            self.given.append(range(len(answer.ids), len(answer.ids) + len(ids)))
            answer.ids += ids
        elif ids is not None:
            answer.limit = len(answer.ids)
        answer.stopped = ids is None

    def saved(self, scores: dict[str, float | None]) -> ScoredAnswer:
        question, stopped = self.question, self.answer.stopped
        text = self.tokenizer.decode(self.answer.ids[: len(self.answer.ids) - stopped])
        plain = self.tokenizer.plain_text(self.tokenizer.encode((message := self.message)["content"]))
        return ScoredAnswer(
            example=question.place,
            prompt=question.prompt,
            answer=text,
            message=message | {"content": plain},
            stopped=stopped,
            expected=question.expected,
            scores=scores,
        )
