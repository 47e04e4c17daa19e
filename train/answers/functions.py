"""Functions that score answers: the built-in ones, and the user's own, which are called as TRL calls a reward."""

import asyncio
import copy
import difflib
import functools
import inspect
import logging
import math
import numbers
import reprlib
import sys
import types
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from data.questions import Question
from train.answers.matches import MATCHES
from train.answers.reply import Reply
from train.config.load import sample_path
from train.console import working
from train.errors import ConfigError
from train.hosts.cluster import Cluster
from train.hosts.watchdog import waived

log = logging.getLogger(__name__)

Value = float | None  # None where the score does not apply
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


def awaited(result: Any) -> Any:
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as pool:  # a notebook's own thread already runs a loop
        return pool.submit(asyncio.run, result).result()


class Score(NamedTuple):
    name: str
    function: Callable[..., Any] | None  # None for a built-in one

    def check(self, key: str, questions: Sequence[Question]) -> None:
        """Refuses a score that could never have a value."""
        if not self.function:
            given = [
                x.expected
                for x in questions
                if x.expected and (self.name != "tool_match" or "tool_calls" in x.expected)
            ]
            if all(MATCHES[self.name](each, each) is None for each in given):
                raise ConfigError(
                    f"{key}: {self.name} has nothing to compare with in the data's answers, such as that of "
                    f"{questions[0].place}. Choose another score."
                )
            return
        try:
            names = {*ALWAYS_GIVEN, *(name for question in questions for name in question.columns)}
            inspect.signature(self.function).bind(**self._taken(dict.fromkeys(names)))
        except TypeError as error:
            columns = dict.fromkeys(name for question in questions for name in question.columns)
            raise ConfigError(
                f"{key}: {self.name} cannot be called: {error}. It is given prompts, completions, completion_ids "
                f"and the data's columns, which are {', '.join(columns)}."
            ) from None

    def _arguments(self, replies: Sequence[Reply], state: Any) -> dict[str, Any]:
        names = dict.fromkeys(name for reply in replies for name in reply.question.columns)
        given: dict[str, Any] = {name: [reply.question.columns.get(name) for reply in replies] for name in names}
        own = (
            [reply.question.prompt for reply in replies],
            [reply.completion for reply in replies],
            [reply.answer.ids for reply in replies],
            state,
            *[_not_logged] * 2,
        )
        return self._taken(given | dict(zip(ALWAYS_GIVEN, own, strict=True)))

    def _taken(self, given: dict[str, Any]) -> dict[str, Any]:
        assert self.function
        taken = inspect.signature(self.function).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in taken.values())
        return {name: value for name, value in given.items() if takes_all or name in taken}

    def _call(self, arguments: dict[str, Any], count: int) -> list[Value]:
        assert self.function
        found = awaited(self.function(**copy.deepcopy(arguments)))  # it may change what it is given
        values = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(values, list | tuple) or len(values) != count:
            raise ValueError(f"it returned {reprlib.repr(found)}, not a list with a number for each completion")
        return list(map(_as_value, values))

    def __call__(self, replies: Sequence[Reply], step: int, steps: int) -> list[Value]:
        """An answer that the function fails on gets 0, since leaving it out would flatter the model."""
        if not self.function:
            found = (
                MATCHES[self.name](x.message, x.question.expected) if x.question.expected else None for x in replies
            )
            return [None if each is None else float(each) for each in found]
        arguments = self._arguments(replies, types.SimpleNamespace(global_step=step, max_steps=steps))
        try:
            return self._call(arguments, len(replies))
        except (Exception, SystemExit) as error:
            failures = {"all of them together": error}
        values: list[Value] = []
        alone = {}
        for index, reply in enumerate(replies):
            try:
                values += self._call({k: [x[index]] if isinstance(x, list) else x for k, x in arguments.items()}, 1)
            except (Exception, SystemExit) as error:
                values.append(0.0)
                alone[index] = f"{reply.question.place}, whose answer is {reprlib.repr(reply.text)}", error
        place, cause = next(iter(alone.values() or failures.items()))
        outcome = "so it has no value" if len(alone) == len(replies) else "which count as 0"
        count = f"{len(alone):,} of {len(replies):,} answers, {outcome}. The first is " if alone else ""
        log.warning("%s failed on %s%s: %s: %s", self.name, count, place, type(cause).__name__, cause)
        return [None] * len(replies) if len(alone) == len(replies) else values


def _not_logged(*_: Any, **__: Any) -> None:
    """Stands for TRL's hooks, through which a function adds to TRL's own logs."""


def _as_value(given: Any) -> Value:
    number = given.item() if getattr(given, "shape", None) == () else given
    if number is not None and not (isinstance(number, numbers.Real) and math.isfinite(number)):
        raise ValueError(f"it returned {reprlib.repr(given)}, not a finite number or None")
    return None if number is None else float(number)


def values_of(
    scores: Sequence[Score], replies: Sequence[Reply], cluster: Cluster, position: tuple[int, int]
) -> dict[str, list[Value]]:
    """On every host. Only the first calls the functions, which may be costly or differ from call to call."""
    with working("scoring the answers"), waived():
        return cluster.share({score.name: score(replies, *position) for score in scores if cluster.is_first})[0]


def mean(values: Sequence[Value]) -> Value:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def _module(key: str, file: str) -> types.ModuleType:
    path = Path(sample_path(file)).expanduser().absolute()
    if not path.is_file():
        raise ConfigError(f"{key}: there is no file {path}.")
    module = types.ModuleType(f"podtune_scores_{zlib.crc32(bytes(path)):x}")
    module.__file__, sys.modules[module.__name__] = str(path), module  # dataclasses look their module up
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it, as a script can
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{key}: importing {file} failed: {type(error).__name__}: {error}") from None
    return module


def load_scores(key: str, given: Sequence[str | Callable[..., Any]]) -> list[Score]:
    """From built-in names, `FILE.py:FUNCTION` and functions. `key` is the setting that names them."""
    module = functools.cache(functools.partial(_module, key))

    def load(each: str | Callable[..., Any]) -> Score:
        if callable(each):
            inner = each.func if isinstance(each, functools.partial) else each
            return Score(getattr(inner, "__name__", type(inner).__name__), each)
        file, _, name = each.rpartition(":")
        if not file.endswith(".py"):
            if each.lower() in MATCHES:
                return Score(each.lower(), None)
            nearest = difflib.get_close_matches(each.lower(), MATCHES, cutoff=0)[0]
            raise ConfigError(
                f"{key}: {each} is neither FILE.py:FUNCTION nor one of {', '.join(MATCHES)}. Did you mean {nearest}?"
            )
        if not callable(function := getattr(module(file), name, None)):
            raise ConfigError(f"{key}: {file} has no function {name}.")
        return Score(name, function)

    scores = list(map(load, given))
    names = ["loss", "token_accuracy", "std", "reward_margin", "reward_accuracy", *(score.name for score in scores)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{key}: two metrics would be named {repeated[0]}. Rename or remove one.")
    return scores
