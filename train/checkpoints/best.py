"""The best evaluation of a run so far. It is stored with each checkpoint, so a resume goes on with it."""

import functools
import logging
import math
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath
from pydantic import BaseModel, ConfigDict

from train.config.schema import Config
from train.errors import ConfigError

log = logging.getLogger(__name__)

# The last evaluation is clearly worse than the best if it is so by more than both of these.
CLEAR_SHARE, CLEAR_GAP = 0.05, 0.01
# A model that is worse than its start by less than either of these has only not learned. A divergence may start at 0.
NOISE_SHARE, NOISE_GAP = 0.001, 1e-4


def gain(metric: str, value: float, over: float) -> float:
    return over - value if metric == "eval_loss" else value - over


def is_clearly_worse(metric: str, value: float, than: float) -> bool:
    return gain(metric, than, value) > max(CLEAR_GAP, CLEAR_SHARE * abs(than))


class Evidence(BaseModel):
    """What a score is computed from: its code, the held-out prompts with their columns, and the limit on an answer."""

    checksum: int
    since: int = 0  # the first step whose value was computed from it


class Best(BaseModel):
    model_config = ConfigDict(frozen=True)

    metric: str = ""
    evidence: dict[str, Evidence] = {}  # by metric
    basis: list[int] = []  # in place of that, earlier releases stored eval.prompts and eval.max_new_tokens
    step: int | None = None  # never 0, which has no checkpoint
    value: float = 0
    loss: float | None = None  # the held-out one there
    latest: float = 0
    waited: int = 0  # evaluations since the value last improved

    @classmethod
    def empty(cls, metric: str, checksums: Mapping[str, int]) -> "Best":
        return cls(metric=metric, evidence={name: Evidence(checksum=each) for name, each in checksums.items()})

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.waited >= patience

    @property
    def is_clearly_better(self) -> bool:
        """Whether the best is clearly better than the latest evaluation."""
        return bool(self.step) and is_clearly_worse(self.metric, self.latest, self.value)

    def after(self, line: Mapping[str, Any]) -> "Best":
        """The best after one more line of metrics.

        A line of metrics that has no value changes nothing, so that a failing score does not stop the run.
        """
        step, value, loss = line["step"], line.get(self.metric), line.get("eval_loss")
        if self.step and self.metric == "eval_loss" and value is not None and not math.isfinite(value):
            value = sys.float_info.max  # the model is ruined, so its best must take its place
        if not step or value is None or not math.isfinite(value):
            return self
        is_better = self.step is None or gain(self.metric, value, self.value) > 0
        changes = {"latest": value, "waited": 0 if is_better else self.waited + 1}
        wins_tie = value == self.value and loss is not None and self.loss is not None and loss < self.loss
        return self.model_copy(
            update=changes | ({"step": step, "value": value, "loss": loss} if is_better or wins_tie else {})
        )

    def resumed(
        self,
        config: Config,
        checksums: Mapping[str, int],
        saved: Sequence[int],
        read_lines: Callable[[], list[dict[str, Any]]],
    ) -> "Best":
        """The best of a resumed run.

        If its checkpoint is gone, or it was judged by something else, that is the best of those that can be compared.
        """
        metric, evidence, following = config.best_metric, {}, max(saved) + 1
        is_same_basis = self.basis in ([], [config.eval.prompts, config.answer_limit()])
        for name, checksum in checksums.items():
            earlier = self.evidence.get(name, Evidence(checksum=checksum) if is_same_basis else None)
            evidence[name] = (
                earlier if earlier and earlier.checksum == checksum else Evidence(checksum=checksum, since=following)
            )
        since = evidence[metric].since if metric in evidence else 0
        if self.metric == metric and (self.step is None or (self.step in saved and self.step >= since)):
            return self.model_copy(update={"evidence": evidence, "basis": []})
        if self.step and self.metric == metric and self.step < since:
            log.info("The code, prompts or length behind %s have changed, so a new best is sought.", metric)
        elif self.step and self.step not in saved:
            log.warning("Checkpoint %d, the best so far, is gone. The best of the others takes its place.", self.step)
        comparable = (line for line in read_lines() if line["step"] in saved and line["step"] >= since)
        return functools.reduce(Best.after, comparable, Best(metric=metric, evidence=evidence))


def check_evaluation(config: Config, score_names: Sequence[str], reward_names: Sequence[str]) -> None:
    """Check the evaluation settings of a run that is about to train."""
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
    own = ("reward",) if config.traits.is_rewarded else config.traits.metrics
    known = [f"eval_{name}" for name in (*own, *score_names, *reward_names)]
    if config.best_metric not in known:
        raise ConfigError(f"eval.best is {config.eval.best}. Name one of {', '.join(known)}, or add it to eval.scores.")


def exported_step(config: Config, best: Best, last_step: int) -> int:
    wanted = config.export.checkpoint
    return best.step if best.step and (wanted == "best" or (wanted == "auto" and best.is_clearly_better)) else last_step


def warn_of_the_export(
    config: Config, output: epath.Path, best: Best, step: int, values: Mapping[int, float], slower: str
) -> None:
    """Warn if the export is worse than the best or the start, or no best is known.

    `values` are those of the best's metric, by step. `slower` says how to train again at a lower rate.
    """
    metric, since = config.best_metric, best.evidence[best.metric].since if best.metric in best.evidence else 0
    if config.export.checkpoint == "best" and best.step is None:
        log.warning("No checkpoint has a value of %s, so the last is exported.", metric)
    if step != best.step and best.is_clearly_better:
        log.warning(
            "The last update is worse than update %d: %s is %.4g, and was %.4g. As export.checkpoint is last, it is "
            "exported. For the best:\n  podtune convert %s %s --to hf",
            *(best.step, metric, best.latest, best.value),
            *(shlex.quote(str(output / name)) for name in (f"checkpoints/{best.step}", "best")),
        )
    noise = max(NOISE_GAP, NOISE_SHARE * abs(values.get(0, 0)))
    if 0 in values and step in values and not since and gain(metric, values[step], values[0]) < -noise:
        log.warning(
            "The exported model is worse than the one that it started from: %s is %.4g, and was %.4g. "
            "Check the data, or train again at a lower rate:\n  %s",
            *(metric, values[step], values[0], slower),
        )
