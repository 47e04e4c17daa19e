"""The best evaluation of a run so far. It is stored with each checkpoint, so a resume goes on with it."""

import logging
import math
import shlex
from collections.abc import Sequence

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

    step: int | None = None  # never 0, which has no checkpoint
    value: float = 0
    latest: float = 0
    waited: int = 0  # evaluations since then

    def has_waited(self, patience: int | None) -> bool:
        return patience is not None and self.waited >= patience

    def after(self, step: int, metric: str, value: float | None) -> "Best":
        """An evaluation that has no value changes nothing, so that a failing score does not stop the run."""
        if not step or value is None or not math.isfinite(value):
            return self
        if self.step is None or gain(metric, value, self.value) > 0:
            return Best(step=step, value=value, latest=value)
        return self.model_copy(update={"latest": value, "waited": self.waited + 1})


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
            log.warning("No evaluation gave %s a value, so the last checkpoint is exported.", metric)
        return best.step or last_step
    if best.step and gain(metric, best.value, best.latest) > max(CLEAR_GAP, CLEAR_SHARE * abs(best.value)):
        log.warning(
            "The last update is worse than update %d: %s is %.4g, and was %.4g. The last is exported. For the best:\n"
            "  podtune convert %s %s --to hf",
            *(best.step, metric, best.latest, best.value),
            *(shlex.quote(str(output / name)) for name in (f"checkpoints/{best.step}", "best")),
        )
    return last_step
