"""Examples as prompts for a model to answer, each with the answer that the data gives."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from data.prepare import Prepared
from data.prompts import answer_start, prompt_ids
from data.rows.source import original_records
from data.settings import DataSettings
from data.sources.records import RecordReader
from data.text.example import Chat, Pair, Tokenized
from data.text.messages import Message
from data.text.replies import parse_reply
from data.text.template import builtin_template
from data.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    place: str  # its file and line
    ids: list[int]
    prompt: list[Message] | str  # text under the raw template
    expected: Message | None
    columns: dict[str, Any]  # of its record


def reply_message(text: str) -> Message:
    """As a message of the data, in which a call's arguments are an object."""
    message = parse_reply(text)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def question_of(
    place: str, record: dict[str, Any], example: Any, tokenizer: Tokenizer, asks_for_calls: bool = False
) -> Question | None:
    """It asks for the last answer or, with `asks_for_calls`, the last that calls a tool. A plain text gives none."""
    example = example.chosen if isinstance(example, Pair) else example
    expected: Message | None = None
    if isinstance(example, Tokenized) and (start := answer_start(example)):
        ids, rest = example.ids[:start], zip(example.ids[start:], (example.targets or [])[start:], strict=True)
        messages = [{"role": "user", "content": tokenizer.plain_text(ids)}]
        expected = reply_message(tokenizer.plain_text(token for token, is_target in rest if is_target))
    elif isinstance(example, Chat):
        turns = [n for n, each in enumerate(example.messages) if each["role"] == "assistant" and n not in example.muted]
        calling = [n for n in turns if asks_for_calls and "tool_calls" in example.messages[n]]
        if not (messages := example.messages[: max(calling or turns, default=None)]):
            return None
        ids = prompt_ids(tokenizer, messages, example.tools, example.variables)
        if turns:
            expected = example.messages[len(messages)]
            expected = expected if "tool_calls" in expected else reply_message(expected["content"])
    else:
        return None
    is_raw = tokenizer.chat_template in (None, builtin_template("raw", adds_bos=tokenizer.adds_bos))
    messages = tokenizer.with_system(messages)
    return Question(place, ids, "".join(each["content"] for each in messages) if is_raw else messages, expected, record)


def held_out_questions(
    parts: Sequence[tuple[Prepared, np.ndarray]],
    settings: DataSettings,
    tokenizer: Tokenizer,
    most: int,
    asks_for_calls: bool,
) -> list[Question]:
    """From records that are spread evenly over all those held out. Each part has a mask of its held sequences."""
    held = [np.unique(each.entry.records[is_held]) for each, is_held in parts]
    total, count = sum(map(len, held)), min(most, sum(map(len, held)))
    is_chosen = np.isin(np.arange(total), np.arange(count) * total // count)
    questions = []
    for (each, _), records, mask in zip(parts, held, np.split(is_chosen, np.cumsum([*map(len, held)])), strict=False):
        reader = RecordReader(each.listing.source, "pairs" if settings.pairs else "answers")
        for place, record in original_records(
            each.listing, settings, each.entry, np.isin(each.entry.records, records[mask])
        ):
            question = question_of(place, record, reader.read(record, {}), tokenizer, asks_for_calls)
            questions += [question] if question and len(question.ids) <= settings.max_length else []
    if 0 < len(questions) < count:
        log.warning(
            "%d of %d held-out examples are not scored, as they have no prompt or one over data.max_length.",
            *(count - len(questions), count),
        )
    return questions
