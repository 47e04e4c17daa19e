"""The ids after which a model writes its answer."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from data.errors import BadExample, DataError
from data.rows.scan import REPORTED_FAULTS
from data.settings import Source
from data.sources.folders import find_files
from data.sources.readers import read_records
from data.sources.records import RecordReader
from data.sources.turns import read_turns
from data.sources.vendors import respelled_tools
from data.text.example import Chat, Tokenized
from data.text.tokenizer import Tokenizer
from data.text.tools import order_replies, read_tools
from data.text.turns.fitting import rendered_with_ids
from data.values import check_text

log = logging.getLogger(__name__)


def prompt_ids(
    tokenizer: Tokenizer, messages: list[Any], tools: list[Any] | None = None, variables: dict[str, Any] | None = None
) -> list[int]:
    """The conversation with the generation prompt. A base model, which has no template, continues the bare text."""
    messages = order_replies(read_turns(messages, set()))
    if not messages:
        raise BadExample("the prompt has no message")
    messages, tools = tokenizer.respell([tokenizer.with_system(messages), read_tools(respelled_tools(tools))])
    if tokenizer.chat_template is None and not tools:
        bos = tokenizer.roles["bos_token"] if tokenizer.adds_bos else ""
        text = bos + "".join(message["content"] for message in messages).removeprefix(bos)
    else:
        template = tokenizer.template(has_tools=bool(tools), variables=variables)
        tokenizer.finder(template).check_tool_support(messages, tools)
        _, text = rendered_with_ids(template, messages, tools, generation_prompt=True)
    check_text(text)
    return _not_empty(tokenizer.encode(text))


def _readers(path: str, sources: Sequence[Source]) -> list[RecordReader]:
    """First for the columns that a run trained on, less those of its answers, and then for the usual ones."""

    def asked(given: Mapping[str, str]) -> dict[str, str]:
        return {field: value for field, value in given.items() if field not in ("response", "chosen", "rejected")}

    own = (Source(path, fields=asked(each.fields), format=asked(each.format)) for each in sources)
    return [RecordReader(source, "prompts") for source in (*own, Source(path))]


def read_prompts(
    path: str, tokenizer: Tokenizer, sources: Sequence[Source] = (), check: Callable[[list[int]], None] = lambda _: None
) -> list[list[int] | DataError]:
    """For each example of any form, its prompt with the final answer left off, or what is wrong with it.

    A text is a user's message. `check` may raise a `DataError` of its own.
    """
    readers = _readers(str(path), sources)
    prompts: list[list[int] | DataError] = []
    for file in find_files(str(path))[0]:
        for line, record in read_records(file, lambda names: any(each.is_header(names) for each in readers)):
            fitting = (each for each in readers if isinstance(record, dict) and each.is_header(list(record)))
            try:
                check(ids := _prompt(next(fitting, readers[0]).read(record, {}), tokenizer))
                prompts.append(ids)
            except DataError as error:
                prompts.append(DataError(f"{file.name}:{line}: {error}"))
    faults = [each for each in prompts if isinstance(each, DataError)]
    if len(faults) == len(prompts):
        raise faults[0] if faults else DataError(f"{path}: holds no prompts.")
    for fault in faults[:REPORTED_FAULTS]:
        log.warning("Not answered: %s", fault)
    if len(faults) > REPORTED_FAULTS:
        log.warning("In all, %d of the %d prompts are not answered.", len(faults), len(prompts))
    return prompts


def answer_start(example: Tokenized) -> int | None:
    """Of its last run of targets."""
    targets = example.targets or []
    return max((index for index in range(1, len(targets)) if targets[index] and not targets[index - 1]), default=None)


def _prompt(example: Any, tokenizer: Tokenizer) -> list[int]:
    if isinstance(example, Chat):
        is_answered = example.messages and example.messages[-1]["role"] == "assistant"
        messages = example.messages[:-1] if is_answered else example.messages
        return prompt_ids(tokenizer, messages, example.tools, example.variables)
    if isinstance(example, Tokenized):
        tokenizer.check_ids(example.ids)
        return _not_empty(example.ids[: answer_start(example)])
    return prompt_ids(tokenizer, [{"role": "user", "content": example}])


def _not_empty(ids: list[int]) -> list[int]:
    if not ids:
        raise BadExample("the prompt is empty")
    return ids
