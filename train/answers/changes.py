"""Saved answers as tables for a page: those whose scores differ between two evaluations, and those still wrong."""

import json
from collections.abc import Sequence
from typing import Any

from train.answers.saved import ScoredAnswer

MOST_ROWS, MOST_CHARACTERS = 20, 2000

Table = list[list[str]]  # whose first row is the header


def _said(message: dict[str, Any]) -> str:
    """A message's text, without reasoning, and without the marks that a template puts around a call."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = (f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions)
    return "\n".join(filter(None, [message["content"], *calls]))


def shown_prompt(prompt: list[dict[str, Any]] | str) -> str:
    if isinstance(prompt, str):
        return prompt
    turns = [each for each in prompt if each["role"] != "system"]
    return "\n".join((f"{each['role']}: " if len(turns) > 1 else "") + _said(each) for each in turns)


def _answer(each: ScoredAnswer, name: str, always_scored: bool = False) -> str:
    text, score = _said(each.message), each.scores[name]
    cut = " […]" if not each.stopped or len(text) > MOST_CHARACTERS else ""
    shown_score = f"\n[{name} {score:.4g}]" if always_scored or score not in (0, 1) else ""
    return text[:MOST_CHARACTERS] + cut + shown_score


def best_and_worst(by_step: dict[int, list[ScoredAnswer]]) -> dict[str, Table]:
    rows = [
        [
            f"Update {step}\n{shown_prompt(both[0].prompt)[-MOST_CHARACTERS:]}",
            *(_answer(x, "reward", True) for x in both),
        ]
        for step, both in by_step.items()
        if both
    ]
    return {"The best and the worst answer of a group, over time": [["Prompt", "Best", "Worst"], *rows]}


def _table(title: str, labels: Sequence[str], rows: Sequence[Sequence[ScoredAnswer]], name: str) -> dict[str, Table]:
    cells = [
        [
            shown_prompt(row[0].prompt)[-MOST_CHARACTERS:],
            *(_answer(x, name) for x in row),
            _said(row[0].expected or {"content": ""}),
        ]
        for row in rows[:MOST_ROWS]
    ]
    shown = f", of which the first {MOST_ROWS}" if len(rows) > MOST_ROWS else ""
    return {f"{title} by {name}: {len(rows):,}{shown}": [["Prompt", *labels, "In the data"], *cells]}


def changed_answers(
    before: Sequence[ScoredAnswer], after: Sequence[ScoredAnswer], labels: tuple[str, str], preferred: str
) -> dict[str, Table]:
    """Tables of the answers that changed.

    They are judged by the `preferred` score if both have it, and else by the first that they share.
    """
    names = [name for name in after[0].scores if name in before[0].scores] if before and after else []
    if not names:
        return {}
    name = preferred if preferred in names else names[0]
    earlier = {json.dumps([each.prompt, each.expected]): each for each in before}
    pairs = ((earlier.get(json.dumps([each.prompt, each.expected])), each) for each in after)
    scored: list[Any] = [((old, new), old.scores.get(name), new.scores.get(name)) for old, new in pairs if old]
    scored = [each for each in scored if None not in each[1:]]
    is_binary = all(value in (0, 1) for _, *values in scored for value in values)
    groups = {
        "Became wrong" if is_binary else "Became worse": [pair for pair, old, new in scored if new < old],
        "Became right" if is_binary else "Became better": [pair for pair, old, new in scored if new > old],
        "Still wrong": [pair for pair, old, new in scored if is_binary and new == old == 0],
    }
    return {key: table for title, rows in groups.items() for key, table in _table(title, labels, rows, name).items()}
