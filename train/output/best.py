"""The best evaluation of a run so far. It is stored with each checkpoint, so a resume goes on with it."""

import functools
import logging
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath
from pydantic import BaseModel, ConfigDict

from train.config.schema import Config
from train.errors import ConfigError

log = logging.getLogger(__name__)

# The last evaluation is clearly worse than the best if it is so by more than both of these.
CLEAR_SHARE, CLEAR_GAP = 0.05, 0.01


def gain(metric: str, value: float, over: float) -> float:
    return over - value if metric == "eval_loss" else value - over


class Best(BaseModel):
    model_config = ConfigDict(frozen=True)

    metric: str = ""
    basis: list[int] = []  # the settings on which a score's value depends
    step: int | None = None  # never 0, which has no checkpoint
    value: float = 0
    loss: float | None = None  # the held-out one there
    latest: float = 0
    waited: int = 0  # evaluations since the value last improved

    @classmethod
    def empty(cls, config: Config) -> "Best":
        is_score = config.best_metric not in ("eval_loss", "eval_token_accuracy")
        return cls(metric=config.best_metric, basis=[config.eval.prompts, config.eval.max_new_tokens] * is_score)

    def has_waited(self, patience: int | None) -> bool:
        return patience is not None and self.waited >= patience

    def after(self, line: Mapping[str, Any]) -> "Best":
        """A line of metrics that has no value changes nothing, so that a failing score does not stop the run."""
        step, value, loss = line["step"], line.get(self.metric), line.get("eval_loss")
        if not step or value is None or not math.isfinite(value):
            return self
        is_better = self.step is None or gain(self.metric, value, self.value) > 0
        changes = {"latest": value, "waited": 0 if is_better else self.waited + 1}
        wins_tie = value == self.value and loss is not None and self.loss is not None and loss < self.loss
        return self.model_copy(
            update=changes | ({"step": step, "value": value, "loss": loss} if is_better or wins_tie else {})
        )

    def resumed(self, config: Config, saved: Sequence[int], read_lines: Callable[[], list[dict[str, Any]]]) -> "Best":
        """If its checkpoint is gone or its metric is another, the best of the checkpoints that remain."""
        best = Best.empty(config)
        if (self.metric, self.basis) == (best.metric, best.basis) and self.step in (None, *saved):
            return self
        if self.step and self.metric == best.metric and self.basis != best.basis:
            log.warning("eval.prompts or eval.max_new_tokens has changed, so a new best is sought.")
            return best
        if self.step and self.step not in saved:
            log.warning("Checkpoint %d, the best so far, is gone. The best of the others takes its place.", self.step)
        return functools.reduce(Best.after, (line for line in read_lines() if line["step"] in saved), best)


def check_evaluation(config: Config, score_names: Sequence[str], reward_names: Sequence[str]) -> None:
    """Of a run that is about to train."""
    wanted = {
        "eval.scores": score_names,
        "eval.patience": config.eval.patience,
        "export.checkpoint: best": config.export.checkpoint == "best",
    }
    for name in filter(wanted.get, wanted):
        if config.data.eval is None:
            raise ConfigError(f"{name} needs held-out data. Set data.eval to a file, or to a fraction such as 0.05.")
        if config.run.eval_every == "never":
            raise ConfigError(f"{name} needs evaluations, but run.eval_every is never. Remove one of the two.")
    own = ("reward",) if config.objective == "grpo" else ("loss", "token_accuracy")
    known = [f"eval_{name}" for name in (*own, *score_names, *reward_names)]
    if config.best_metric not in known:
        raise ConfigError(f"eval.best is {config.eval.best}. Name one of {', '.join(known)}, or add it to eval.scores.")


def exported_step(config: Config, output: epath.Path, best: Best, last_step: int) -> int:
    """It also says how the best and the last compare."""
    metric = config.best_metric
    if config.export.checkpoint == "best":
        if best.step is None:
            log.warning("No checkpoint has a value of %s, so the last is exported.", metric)
        return best.step or last_step
    if best.step and gain(metric, best.value, best.latest) > max(CLEAR_GAP, CLEAR_SHARE * abs(best.value)):
        log.warning(
            "The last update is worse than update %d: %s is %.4g, and was %.4g. The last is exported. For the best:\n"
            "  podtune convert %s %s --to hf",
            *(best.step, metric, best.latest, best.value),
            *(shlex.quote(str(output / name)) for name in (f"checkpoints/{best.step}", "best")),
        )
    return last_step
