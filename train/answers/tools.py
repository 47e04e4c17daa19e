"""The Python functions that an answer may call. Nothing else is ever called, and only with parsed literals."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

from pydantic import TypeAdapter

from data.text.messages import Message
from train.answers.functions import awaited
from train.errors import ConfigError

Tools = Sequence[Callable[..., Any]]
FAILURE = '{"error": '  # how the reply to a call that failed begins


def tool_schemas(tools: Tools) -> tuple[dict[str, Any], ...]:
    """For the prompt, from each function's name, docstring and annotations."""
    schemas = []
    for tool in tools:
        try:
            described = {"name": tool.__name__, "description": inspect.getdoc(tool) or ""}
            schemas.append(
                {
                    "type": "function",
                    "function": described | {"parameters": TypeAdapter[Any](cast(Any, tool)).json_schema()},
                }
            )
        except Exception as error:
            raise ConfigError(f"tools: {tool!r} is not a function whose arguments JSON can hold ({error}).") from None
    if len({tool.__name__ for tool in tools}) < len(tools):
        raise ConfigError("tools: two functions have the same name. Rename one.")
    return tuple(schemas)


def tool_reply(tools: Tools, call: dict[str, Any]) -> Message:
    """A failure is told to the model, which may learn from it."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    try:
        if not (tool := next((each for each in tools if each.__name__ == name), None)):
            raise LookupError(f"there is no tool {name}")
        result = awaited(tool(**arguments))
        content = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    except (Exception, SystemExit) as error:
        content = json.dumps({"error": f"{type(error).__name__}: {error}"}, ensure_ascii=False)
    return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}
