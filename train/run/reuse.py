"""What one run of a sweep leaves in memory for the next: its compiled programs and its frozen weights."""

from typing import Any

from train.config.schema import Config
from train.plan.planner import Plan
from train.shapes import Arrays

RATE = "optimizer.learning_rate"
# Settings that reach the programs only as the number that each update is given as its rate.
SCHEDULE_KEYS = (RATE, "optimizer.schedule", "optimizer.final_share", "optimizer.warmup_steps")
LENGTH_KEYS = ("run.epochs", "run.steps", "run.tokens")
# Settings that leave a run's updates and their rows as they are.
SAME_LENGTH_KEYS = ("optimizer", "lora", "moe")


class Reuse:
    def __init__(self) -> None:
        self._identity: dict[str, Any] = {}
        self.plan: Plan | None = None
        self.frozen: Arrays | None = None

    def begin(self, config: Config, rows: int, weights: dict[str, str]) -> None:
        """Forgets all that is held, unless this run differs from the last one only in its rates and its length.

        `rows` are those of a usual update, and `weights` the fingerprints of the starting ones.
        """
        varying = ("output", "run.eval_every", *SCHEDULE_KEYS, *LENGTH_KEYS)
        identity = {name: x for name, x in config.flat().items() if name not in varying} | {"rows": rows} | weights
        if identity != self._identity:
            self._identity, self.plan, self.frozen = identity, None, None
        if config.traits.scores_reference:  # it needs the chips to itself first
            self.frozen = None
