"""Which rows make each update, and at what learning rate. All of it follows from the step's number."""

import math

import numpy as np
import optax

from data.rows.loader import RowSource
from train.config.methods import USUAL_PROMPTS, USUAL_TOKENS
from train.config.schema import BatchConfig, Config, OptimizerConfig, RunConfig
from train.errors import ConfigError

AIMED_UPDATES_PER_EPOCH = 200
MOST_TOKENS = 2**20  # in an update whose size is not set
LONG_ROW_TOKENS = 32768  # enough work for one device
FEW_UPDATES, MOST_UPDATES = 20, 10**7
MOST_AUTOMATIC_EPOCHS = 20
MOST_ROWS = 2**31 - 1  # a row's number is an int32 on the devices
WSD_DECAY_SHARE = 0.2


def as_schedule(size: int | dict[int, int]) -> dict[int, int]:
    return size if isinstance(size, dict) else {0: size}


def stated_rows(batch: BatchConfig, devices: int) -> int | dict[int, int] | None:
    """Rows in an update, if the configuration decides them."""
    if batch.global_rows or not (batch.rows_per_device or batch.accumulation):
        return batch.global_rows
    rows = (batch.rows_per_device or 1) * devices
    if isinstance(batch.accumulation, dict):
        return {step: rows * count for step, count in batch.accumulation.items()}
    return rows * (batch.accumulation or 1)


def rows_from_data(
    rows_per_epoch: int, tokens_per_row: float, devices: int, fewest_tokens: float, fewest_updates: int
) -> int:
    """The rows in an update, chosen from the size of the data.

    Every device gets an equal share: a whole number of rows, or of sequence shards where rows are long. But where
    that would leave an epoch under `fewest_updates`, some devices get none: such data is soon done, and must still be
    learned.
    """
    at_once = max(1, devices // 2 ** max(0, int(math.log2(tokens_per_row / LONG_ROW_TOKENS))))
    rows = np.clip(
        rows_per_epoch / AIMED_UPDATES_PER_EPOCH, fewest_tokens / tokens_per_row, MOST_TOKENS / tokens_per_row
    )
    filling = max(1, round(rows / at_once)) * at_once
    return min(filling, max(1, round(rows), rows_per_epoch // fewest_updates)) if fewest_updates else filling


class Updates:
    """Which rows each update trains on.

    Updates never cross the end of an epoch: its last one may be short. Steps count from 1.
    """

    def __init__(
        self, global_rows: int | dict[int, int], rows_per_epoch: int, run: RunConfig, epoch_tokens: int = 1
    ) -> None:
        self.global_rows, schedule = global_rows, as_schedule(global_rows)
        epochs = run.tokens / epoch_tokens if run.tokens else 1 if run.epochs == "auto" else run.epochs
        last_row = math.inf if run.steps else max(1, math.ceil(round(epochs * rows_per_epoch, 6)))
        ends, size = [0], schedule[0]
        while ends[-1] < last_row and len(ends) - 1 != run.steps:
            size = schedule.get(len(ends) - 1, size)
            ends.append(ends[-1] + min(size, rows_per_epoch - ends[-1] % rows_per_epoch))
            if len(ends) > MOST_UPDATES + 1:
                raise ConfigError(
                    f"The run has over {MOST_UPDATES:,} updates. "
                    f"Lower run.{'tokens' if run.tokens else 'epochs'} or raise batch.global_rows."
                )
        if ends[-1] > MOST_ROWS:
            raise ConfigError(f"The run has over {MOST_ROWS:,} rows. Shorten it, or raise batch.length.")
        self.rows_per_epoch, self._epoch_tokens, self.epochs = rows_per_epoch, epoch_tokens, epochs
        self.ends = np.array(ends)
        self.steps = len(ends) - 1
        self.usual_rows = int(np.median(np.diff(ends)[: max(1, self.steps - 1)]))  # the last update may be short

    def ends_epoch(self, step: int) -> bool:
        return bool(self.ends[step] % self.rows_per_epoch == 0)

    def too_few(self, run: RunConfig, size_key: str = "batch.global_rows") -> str | None:
        """A warning if the run has too few updates, unless the user has asked for so few."""
        if self.steps >= FEW_UPDATES or run.steps:
            return None
        if self.ends[-1] >= FEW_UPDATES:
            remedy = f"{size_key}={self.ends[-1] // FEW_UPDATES}"
        elif run.tokens:
            remedy = f"run.tokens={math.ceil(self._epoch_tokens * FEW_UPDATES * self.usual_rows / self.rows_per_epoch)}"
        else:
            remedy = f"run.epochs={math.ceil(FEW_UPDATES * math.ceil(self.epochs) / self.steps)}"
        return f"This run has only {self.steps} updates, too few to learn much. {remedy} gives {FEW_UPDATES} or more."


def size_key(config: Config) -> str:
    return f"{config.objective}.prompts" if config.traits.prompts else "batch.global_rows"


def stated_size(config: Config, devices: int) -> int | dict[int, int] | None:
    """The rows or the prompts in an update, if the configuration decides them."""
    return config.traits.prompts or stated_rows(config.batch, devices)


def updates_for(config: Config, rows: RowSource, example_tokens: float, devices: int) -> Updates:
    if config.traits.samples:  # a row is a prompt
        return Updates(stated_size(config, devices) or USUAL_PROMPTS, rows.per_epoch, config.run)
    row_tokens = rows.tokens / rows.per_epoch
    # A budget below one epoch must still give enough updates.
    span = min(rows.per_epoch, math.ceil(config.run.tokens / row_tokens)) if config.run.tokens else rows.per_epoch
    fewest_tokens = config.traits.fewest_examples * example_tokens or config.traits.fewest_tokens
    usual_size = rows_from_data(span, row_tokens, devices, fewest_tokens, config.traits.fewest_updates)
    size = stated_rows(config.batch, devices) or usual_size
    updates = Updates(size, rows.per_epoch, config.run, rows.tokens)
    if not config.run.is_open:
        return updates
    # Only small data is repeated. Where it is the user's large updates that are few, a warning says so.
    possible = max(updates.steps, math.ceil(rows.per_epoch / usual_size))
    # The nearest whole number, since a further epoch over data that nearly suffices only overfits.
    needed = math.floor(config.traits.fewest_updates / possible + 0.5)
    epochs = min(max(needed, config.traits.fewest_epochs), MOST_AUTOMATIC_EPOCHS)
    return Updates(size, rows.per_epoch, config.run.model_copy(update={"epochs": epochs}), rows.tokens)


def open_updates(config: Config, devices: int) -> Updates:
    """What the planner and the schedule assume of a run whose records are yet to come."""
    rows = stated_rows(config.batch, devices) or max(1, USUAL_TOKENS // config.length // devices) * devices
    return Updates(rows, MOST_UPDATES**2, RunConfig(steps=config.run.steps or 1))


def trained_rows(config: Config, rows: int, longest: float) -> int:
    """The rows that an update trains on. For a method that samples, answers are taken to be half their limit."""
    if not config.traits.samples:
        return rows
    return math.ceil(rows * config.traits.group * (longest - config.traits.max_new_tokens / 2) / config.row_length)


def learning_rates(optimizer: OptimizerConfig, steps: int) -> np.ndarray:
    """The rate of each update. The warm-up reaches the peak on its last step, and no rate is 0."""
    peak, warmup, final_share = float(optimizer.learning_rate), int(optimizer.warmup_steps), optimizer.final_share
    remaining = max(1, steps - warmup)
    falling = min(remaining, math.ceil(WSD_DECAY_SHARE * steps))
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, remaining, final_share),
        "linear": optax.linear_schedule(peak, peak * final_share, remaining),
        "constant": optax.constant_schedule(peak),
        "wsd": optax.linear_schedule(peak, peak * final_share, falling, remaining - falling),
    }[optimizer.schedule]
    ramp = optax.linear_schedule(peak / warmup, peak, warmup - 1) if warmup > 1 else optax.constant_schedule(peak)
    return np.asarray(optax.join_schedules([ramp, decay], [warmup])(np.arange(steps)), np.float32)
