"""`report.html`, which is kept current while a run trains."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from data.storage.files import write_whole
from train.answers.changes import Table, best_and_worst, changed_answers
from train.answers.classes import class_tables
from train.answers.samples import PARTS, read_samples, without_markup
from train.answers.saved import read_answers, sampled_answers
from train.checkpoints.best import exported_step
from train.checkpoints.checkpoint import Progress
from train.console import duration
from train.errors import warning_on_failure
from train.history import examples_of, scores_in
from train.report.charts import Line, chart, curve, page
from train.report.export_table import recorded_table
from train.report.suspects import suspect_tables
from train.run.example_losses import BY_FILE, HeldOutFiles
from train.run.metrics import held_out_values, parse_metrics, with_speed
from train.run.state import Run

BINS = 24
REFRESH_SECONDS = 30
REFRESH_SHARE = 0.01  # of the time at most, however long the metrics grow
TRAINED_AND_HELD_OUT = ("reward", "loss", "reward_margin", "reward_accuracy", "accuracy", "margin")
CURVES = {
    "Spread of a group's rewards": "reward_std",
    "Share of groups with equal rewards": "flat_groups",
    "Share of answers that were cut": "truncated",
    "Tokens in an answer": "answer_tokens",
    "Share of answers that could not be scored": "reward_failures",
    "Share of answers whose environment failed": "environment_failures",
    "Entropy": "entropy",
    "Divergence from the starting model": "kl",
    "Learning rate": "learning_rate",
    "Tokens a second": "speed",
    "Gradient norm": "grad_norm",
    "Balancing loss": "balance_loss",
    "Busiest expert, over an even load": "expert_load_max",
    "Share of idle experts": "idle_experts",
}


def _charts(run: Run, lines: list[Line], best: int | None) -> list[dict[str, object]]:
    charts = []
    for name in dict.fromkeys([*TRAINED_AND_HELD_OUT[:2], *held_out_values(lines), *TRAINED_AND_HELD_OUT]):
        is_trained = name in TRAINED_AND_HELD_OUT
        series = {"training": curve(lines if is_trained else [], name), "held out": curve(lines, f"eval_{name}")}
        charts += chart(name.replace("_", " ").capitalize() if is_trained else name, "update", series, best)
    for title, name in CURVES.items():
        charts += chart(title, "update", {"training": curve(lines, name)})
    if loads := [line["expert_load"] for line in lines if line.get("expert_load")]:
        by_layer = np.array(list(enumerate(loads[-1])))
        charts += chart("Each layer's busiest expert, at the end", "layer", {"training": by_layer})
    by_length = run.inputs.corpus.train.length_counts[run.inputs.corpus.settings.answer_room :]
    counts, edges = np.histogram(
        np.arange(len(by_length)), np.arange(BINS + 1) * math.ceil(len(by_length) / BINS), weights=by_length
    )
    outline = np.stack([np.repeat(edges, 2), np.pad(np.repeat(counts, 2), 1)], axis=1)
    return charts + chart("Examples by length", "tokens", {"histogram": outline})


def _answers(run: Run, step: int) -> dict[str, Table]:
    if run.scoring and step:
        before, after = (read_answers(run.output, each) for each in (0, step))
        return changed_answers(
            before, after, ("Before", f"After update {step}"), run.config.best_metric[len("eval_") :]
        )
    rows = [
        [without_markup(run.inputs.tokenizer, sample.get(name, "")) for name in PARTS]
        for sample in read_samples(run.output)
    ]
    return {"Answers to held-out prompts": [["Prompt", "Before", "After", "In the data"], *rows]}


def _by_file(run: Run, by_step: dict[int, Line], moments: dict[str, int]) -> Table:
    names = HeldOutFiles(run.inputs.corpus).names
    columns = {title: each for title, step in moments.items() if (each := by_step.get(step, {}).get(BY_FILE))}
    rows = (
        [name, *("" if each is None else f"{each:.4f}" for each in losses)]
        for name, *losses in zip(names, *columns.values(), strict=False)
    )
    return [["Held-out loss of", *columns], *(rows if columns else ())]


def _figure(line: Line, name: str) -> str:
    """A held-out metric, with its interval if it has one."""
    if line.get(name) is None:
        return ""
    low, high = line.get(f"{name}_low"), line.get(f"{name}_high")
    return f"{line[name]:.4f}" + ("" if low is None or high is None else f" ({low:.3f} to {high:.3f})")


def _count(line: Line, name: str) -> str:
    return f"{count:,}" if (count := examples_of(line, name)) else ""


def write_report(run: Run, metrics: bytes, progress: Progress, has_ended: bool) -> None:
    lines, best = with_speed(parse_metrics(metrics)), progress.best.step
    values = held_out_values(lines)
    last = max((step for each in values.values() for step in each), default=0)
    moments = {"Before": 0} | ({f"Best, update {best}": best} if best else {})
    moments |= {f"Last, update {last}": last} if last else {}
    by_step = {line["step"]: line for line in lines if scores_in(line)}
    figures = [
        [
            name,
            *(_figure(by_step.get(step, {}), f"eval_{name}") for step in moments.values()),
            _count(by_step[max(each)], f"eval_{name}"),
        ]
        for name, each in values.items()
    ]
    shown_step = exported_step(run.config, progress.best, last)
    is_labelling = len(run.inputs.architecture.labels) > 1
    state = f"{'Ended after' if has_ended else 'At'} update {progress.step:,} of {run.updates.steps:,}"
    content = page(
        run.inputs.tokenizer.images.thumbnail,
        name=run.output.name,
        notes=[f"{state}. Wall time: {duration(progress.seconds)}."],
        figures=[[["Held out", *moments, "Examples"], *figures], _by_file(run, by_step, moments), recorded_table(run)],
        leading=class_tables(read_answers(run.output, shown_step), shown_step) if is_labelling and shown_step else {},
        charts=_charts(run, lines, best),
        answers=_answers(run, shown_step)
        | best_and_worst(sampled_answers(run.output))
        | (suspect_tables(run.output, run.inputs.corpus, run.inputs.tokenizer) if has_ended else {}),
        facts=[line.split(": ", 1) for line in run.summary] + [["Warning", each] for each in run.warnings],
    )
    write_whole(run.output / "report.html", content, run.inputs.corpus.is_private)


class LiveReport:
    """A run's report, written in the background so that no update waits for a bucket."""

    def __init__(self, run: Run) -> None:
        self._run, self._writer, self._due_at = run, ThreadPoolExecutor(1), 0.0
        self._writing: Future[None] | None = None

    def refresh(self, metrics: bytearray, progress: Progress, has_news: bool) -> None:
        if (has_news or time.monotonic() > self._due_at) and not (self._writing and not self._writing.done()):
            self._writing = self._writer.submit(self._write, bytes(metrics), progress)

    def _write(self, metrics: bytes, progress: Progress) -> None:
        started = time.thread_time()
        with warning_on_failure("report.html could not be written"):
            write_report(self._run, metrics, progress, has_ended=False)
        self._due_at = time.monotonic() + max(REFRESH_SECONDS, (time.thread_time() - started) / REFRESH_SHARE)

    def close(self) -> None:
        self._writer.shutdown()
