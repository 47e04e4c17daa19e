"""What the loop and `podtune eval` ask of a method."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from etils import epath

from data.rows.batch import Batch
from model.formats.stored import StoredModel
from train.config.schema import Config
from train.inputs.prepare import Inputs
from train.plan.runtime import Runtime
from train.run.example_losses import LossRecorder
from train.run.setup import Setup
from train.run.state import Run
from train.sharded_model import ShardedModel
from train.trainer import Trainer


class Update(NamedTuple):
    """What one update trains on."""

    batch: Batch
    metrics: Mapping[str, Any] = MappingProxyType({})  # that join the update's line
    extra_count: float = 0  # added to the loss's divisor, for examples that count but were left out of the batch
    skip_reason: str | None = None  # why the batch is empty, if the method left it so on purpose


class Measurement(NamedTuple):
    """What `podtune eval` knows before it loads the model."""

    runtime: Runtime
    other_model: StoredModel | None
    token_rule: int
    is_of_the_run: bool  # the model is that of the run in `output`, and not one that is yet to be trained


class Method(ABC):
    """The source of a run's batches. They depend only on the seed, the step and the weights, so a run can resume."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        self.config, self.inputs = config, inputs

    def prepare(self, run: Run) -> dict[str, Any]:
        """Reads and checks what it needs of the data. Returns fingerprints that a resumed run must find unchanged."""
        return {}

    def before_training(self, setup: Setup) -> None:  # noqa: B027
        """Work that needs the chips to itself, before the run's model is loaded."""

    def before_measuring(self, measurement: Measurement) -> None:  # noqa: B027
        """Work to do before `podtune eval` measures, which calls neither `prepare` nor `before_training`."""

    @abstractmethod
    def updates(self, trainer: Trainer) -> Generator[Update, None, None]:
        """Each update after `trainer.step`. One is asked for only when the one before it has been taken."""

    def loss_recorder(self, run: Run) -> LossRecorder | None:
        """What notes each example's loss, if its updates are the run's rows of stored examples."""
        return None

    def held_out(self, model: ShardedModel) -> Generator[Batch, None, None]:
        """The batches of an evaluation. A method that is measured by its rewards has none."""
        yield from ()

    def held_out_results(self, model: ShardedModel, answers: epath.Path) -> dict[str, Any]:
        """The method's own held-out metrics, with the number of examples. It may write what it found to `answers`."""
        with contextlib.closing(self.held_out(model)) as batches:
            results = model.evaluate(batches)
        return results | {"eval_examples": len(self.inputs.corpus.eval or ())} if results else {}
