"""Render one example as text, and say which of its characters are trained."""

import bisect
import contextlib
import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tokenizers import Encoding

from data.errors import BadExample, DataError
from data.settings import DataSettings
from data.text.example import Chat, Pair, Tokenized
from data.text.messages import Message, reasoning
from data.text.tokenizer import Tokenizer
from data.text.tools import doubts
from data.text.turns.context import unseen_context
from data.text.turns.fitting import fitted
from data.text.turns.layout import Unproved, any_of
from data.text.turns.targets import LeftOut, Turn
from data.values import brief, check_text

Notes = dict[str, str]  # what is worth a warning in one example: {kind: detail}

INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass
class Draft:
    """An example that is ready to be tokenised."""

    text: str = ""
    given: Tokenized | None = None
    is_chat: bool = False
    trained: list[Turn] = field(default_factory=list)
    muted: list[Turn] = field(default_factory=list)
    needs_eos: bool = True  # False for a text that already ends with a stop token


def _is_blank(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or reasoning(message))


class Drafter:
    def __init__(self, settings: DataSettings, tokenizer: Tokenizer) -> None:
        self._settings, self.tokenizer = settings, tokenizer
        self._special = any_of(token.content for token in tokenizer.added.values() if token.special)

    def drafts(self, example: Chat | Tokenized | Pair | str, notes: Notes) -> list[Draft]:
        """Two for a pair, and none for an empty example."""
        if isinstance(example, Pair):
            return self._draft_pair(example, notes)
        return [draft] if (draft := self._draft(example, notes)) else []

    def _draft(self, example: Chat | Tokenized | str, notes: Notes) -> Draft | None:
        if isinstance(example, Chat):
            trains_all = self._settings.loss_on == "all"
            has_answer = any(not _is_blank(m) for m in example.messages if trains_all or m["role"] == "assistant")
            return self._draft_chat(example, notes) if has_answer else None
        if isinstance(example, Tokenized):
            self.tokenizer.check_ids(example.ids)
            return Draft(given=example) if example.ids else None
        return self._draft_text(example) if example.strip() else None

    def _draft_pair(self, pair: Pair, notes: Notes) -> list[Draft]:
        """An empty answer is kept: ending at once is a choice to prefer or reject."""
        chosen, rejected = (
            self._draft_chat(side, notes) if isinstance(side, Chat) else self._draft_text(side) for side in pair
        )
        if chosen.is_chat:
            start = min(chosen.trained[0].start, rejected.trained[0].start)
            if chosen.text[:start] != rejected.text[:start]:
                raise BadExample("the chat template writes the prompt differently for the two answers")
        else:
            notes["no prompt but the text that both sides start with"] = "trained without the chat template"
        if chosen.text == rejected.text:
            notes["two equal answers, which teach nothing"] = "kept"
        return [chosen, rejected]

    def _draft_text(self, text: str) -> Draft:
        if self.tokenizer.eos_id is None:
            raise DataError("the tokenizer has no EOS to end a text. Name one in tokenizer.special_tokens.")
        check_text(text)
        text = self.tokenizer.respell(text)
        return Draft(text, needs_eos=not text.rstrip().endswith(self._text_stops))

    @functools.cached_property
    def _text_stops(self) -> tuple[str, ...]:
        """EOS, and the tokens that end the turns of a chat that was rendered beforehand."""
        tokenizer, stops = self.tokenizer, {self.tokenizer.roles["eos_token"]}
        for has_calls in (False, True):
            with contextlib.suppress(DataError):  # A text needs no template.
                stops |= tokenizer.finder(tokenizer.template(has_tools=has_calls)).layout.final_stops(has_calls)
        return tuple(stops & {token.content for token in tokenizer.added.values()})

    def _draft_chat(self, chat: Chat, notes: Notes) -> Draft:
        if len(messages := self.tokenizer.with_system(chat.messages)) > len(chat.messages):
            muted = frozenset(index + 1 for index in chat.muted)
            chat = replace(chat, messages=messages, muted=muted, prompt_turns=chat.prompt_turns + 1)
        messages, tools = self.tokenizer.respell([chat.messages, chat.tools])
        trains_all = self._settings.loss_on == "all"
        template = self.tokenizer.template(has_tools=bool(tools), variables=chat.variables)
        finder = self.tokenizer.finder(template)
        finder.check_tool_support(messages, tools)
        faults = doubts(messages, tools)
        if faults and self._settings.check_tools == "strict":
            raise BadExample("; ".join(f"it has {kind} ({detail})" for kind, detail in faults.items()))
        served, messages, text = fitted(finder.layout, messages, tools)
        check_text(text)
        try:
            text, turns = finder.find(messages, tools, text)
        except Unproved as error:
            if chat.muted or not trains_all:
                raise
            if isinstance(error, LeftOut):
                notes["a message that the template leaves out"] = error.which
            turns = []
        notes.update(faults | self._oddities(served, tools, text, turns))
        if unread := [name for name in chat.variables if name not in template.reads]:
            notes["a template variable that the chat template never reads"] = ", ".join(map(brief, unread))
        answers = [turn for turn in turns if trains_all or turn.message >= chat.prompt_turns]
        if self._settings.loss_on == "last":
            answers = [turn for turn in answers if turn.message == answers[-1].message]
        trained = [turn for turn in answers if turn.message not in chat.muted]
        notes.update(unseen_context(finder.layout, self.tokenizer.encode, served, tools, text, trained))
        return Draft(text, None, True, trained, [turn for turn in turns if turn.message in chat.muted])

    def _oddities(self, messages: list[Any], tools: list[Any], text: str, turns: list[Turn]) -> Notes:
        found = {}
        inputs = [message["content"] for message in messages if message["role"] != "assistant"]
        if token := self._special.search("\n".join([*inputs, str(tools)])):
            harmless = ", where it is never a target" * (self._settings.loss_on != "all")
            found[f"a special token spelled in user or tool text{harmless}"] = token[0]
        if any(message["role"] == "user" and not message["content"] for message in messages):
            found["an empty prompt"] = "kept"
        for index, group in itertools.groupby(turns, lambda turn: turn.message):
            message, spans = messages[index], list(group)
            beside_call = message["content"].rpartition(">")[2] if "tool_calls" in message else ""
            inline = INLINE_REASONING.match(message["content"])
            parts = (reasoning(message), inline[1] if inline else "", beside_call)
            place = f"message {index + 1}"
            if _is_blank(message):
                found["an empty answer, which teaches the model to stop at once"] = place
            if any(all(text.find(part.strip(), turn.start, turn.end) < 0 for turn in spans) for part in parts):
                found["reasoning, or text beside a call, that the template leaves out"] = place
            if len(spans) > 1:
                found["text beside a call, which the template writes after the tool's reply"] = place
            if (stop := spans[0].stop) and self.tokenizer.backend.token_to_id(stop) is None:
                found["turns that end in several tokens; add the ending in tokenizer.special_tokens"] = stop
        return found

    def chat_targets(self, draft: Draft, encoding: Encoding) -> tuple[np.ndarray, list[int]]:
        """Which tokens are trained, and the tokens at which generation must stop to end the trained turns."""
        ids, added = encoding.ids, self.tokenizer.added
        indices = range(len(ids))
        place: Callable[[int], Any] = encoding.token_to_chars  # Cheaper than listing every token's offsets.

        def overlapping(turn: Turn) -> slice:
            first = bisect.bisect_right(indices, turn.start, key=lambda index: place(index)[1])
            # A header token that swallows the white space after it still belongs to the header.
            if ids[first] in added and draft.text[place(first)[0] : turn.start].strip():
                first += 1
            return slice(first, bisect.bisect_left(indices, turn.end, key=lambda index: place(index)[0]))

        targets = np.zeros(len(ids), bool)
        spans = [overlapping(turn) for turn in draft.trained]
        for span in [slice(None)] if self._settings.loss_on == "all" else spans:
            targets[span] = True
        for turn in draft.muted:
            targets[overlapping(turn)] = False
        lasts = (ids[span.stop - 1] for span, turn in zip(spans, draft.trained, strict=True) if turn.stop)
        return targets, [token for token in lasts if token in added]
