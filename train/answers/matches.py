"""The built-in scores. Each compares an answer with the one in the data, and gives None if that is not of its kind.

Both are assistant messages, so a model's reasoning is no part of what is compared.
"""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from data.text.messages import Message

FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# A sign counts only where it cannot be a dash between two words or numbers.
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−]\\?[$€£]?)?(?:"
    r"(?:\\[dt]?frac\{)?(?P<over>\d{1,99})(?:/|\}\{)(?P<under>[1-9]\d{0,99})"
    r"|(?P<plain>(?:\d{1,3}(?:,\d{3}){1,33}(?!\d)|\d{1,99})(?:\.\d{1,99})?|(?<![\w.])\.\d{1,99}))"
)


def _comparable(value: Any) -> Any:
    """In Python, True equals 1."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_comparable, value))
    return (value,) if isinstance(value, bool) else value


def _json(message: Message) -> list[Any]:
    """Its one value, or none."""
    text = message["content"].strip()
    try:
        return [_comparable(json.loads(fenced[1] if (fenced := FENCED.fullmatch(text)) else text))]
    except (ValueError, RecursionError):
        return []


def _number(message: Message) -> Fraction | None:
    """The first after the last `####` or `\\boxed`, and without those the last."""
    *marked, rest = re.split(r"####(?= *[-−$€£]*[\d.,/]+\W*$)|\\boxed", message["content"], flags=re.MULTILINE)
    if not (found := list(NUMBER.finditer(rest))):
        return None
    match = found[0 if marked else -1]
    size = Fraction(Decimal((match["plain"] or match["over"]).replace(",", ""))) / int(match["under"] or 1)
    return -size if match["sign"] else size


def _calls(message: Message) -> list[Any]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(each["name"], _comparable(each["arguments"])) for each in functions]


def exact_match(answer: Message, expected: Message) -> bool | None:
    return answer["content"].strip() == expected["content"].strip() and _calls(answer) == _calls(expected)


def json_match(answer: Message, expected: Message) -> bool | None:
    return _json(answer) == wanted if (wanted := _json(expected)) else None


def number_match(answer: Message, expected: Message) -> bool | None:
    return None if (wanted := _number(expected)) is None else _number(answer) == wanted


def tool_match(answer: Message, expected: Message) -> bool | None:
    made, wanted = _calls(answer), _calls(expected)
    return len(made) == len(wanted) and all(made.count(call) == wanted.count(call) for call in wanted)


MATCHES: dict[str, Callable[[Message, Message], bool | None]] = {
    each.__name__: each for each in (exact_match, json_match, number_match, tool_match)
}
