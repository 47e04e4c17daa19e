"""Where the loop's batches come from. They depend only on the seed, the step and the weights."""

from collections.abc import Callable, Generator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from train.learner import Evaluator

Tick = Callable[[], None]  # called now and then during long work


class Update(NamedTuple):
    batch: Any  # this host's rows, with a leading axis of micro-batches
    metrics: Mapping[str, Any] = MappingProxyType({})  # that the feed adds to the update's line
    iterations: int = 1  # of the optimiser on it


class Feed(Protocol):
    def updates(self, done: int, learner: Evaluator, tick: Tick) -> Generator[Update, None, None]:
        """Each update after the first `done`."""

    def held_out(self, model: Evaluator, tick: Tick) -> Generator[Any, None, None]:
        """The batches of an evaluation. A method that has no held-out loss gives none."""
