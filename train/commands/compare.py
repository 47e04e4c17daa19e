"""`podtune compare`: what differs in the settings of runs, and in their results. It only reads their folders."""

import json
import logging
import os
import statistics
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from etils import epath
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from data.sources.files import File
from data.storage.addresses import check_address, is_remote
from data.storage.files import file_names, write_whole
from model.formats.orbax import complete_steps
from train.answers.changes import Table, changed_answers
from train.answers.saved import read_answers
from train.checkpoints.checkpoint import Progress, read_progress
from train.config.load import load_config
from train.config.schema import Config
from train.config.stored import with_settings
from train.console import duration, inert
from train.errors import ConfigError, warning_on_failure
from train.history import verified_metrics
from train.report.charts import Line, chart, curve, page
from train.run import record as run_record
from train.run.health import LAST_UPDATES
from train.run.metrics import held_out_values, parse_metrics, read_metrics, with_speed

log = logging.getLogger(__name__)

NEVER_COMPARED = ("output", "cache")


class PastRun(NamedTuple):
    name: str
    folder: epath.Path
    record: run_record.RunRecord
    config: Config
    lines: list[Line]
    progress: Progress  # of its last checkpoint

    @property
    def shown_step(self) -> int:
        """The update that it exported, or else its last evaluation."""
        evaluated = {step for each in held_out_values(self.lines).values() for step in each}
        return step if (step := (self.record.exported or {}).get("step")) in evaluated else max(evaluated, default=0)

    def settings(self) -> dict[str, Any]:
        found = {name: value for name, value in self.config.flat().items() if name not in NEVER_COMPARED}
        found.pop("lora", None)  # its keys say whether it is set
        contents = self.record.contents.items()
        return found | {
            f"{name} fingerprint": f"{zlib.crc32(json.dumps(value).encode()):08x}" for name, value in contents if value
        }

    def results(self) -> dict[str, Any]:
        updates = [line for line in self.lines if "seconds" in line]
        losses = [line["loss"] for line in updates if line.get("loss") is not None][-LAST_UPDATES:]
        tokens, best = (
            sum(line["tokens"] for line in updates),
            (self.record.exported or {}).get("best", {}).get("step") or self.progress.best.step,
        )
        found = {
            "updates": updates[-1]["step"] if updates else 0,
            "best_update": best,
            "exported_update": (self.record.exported or {}).get("step"),
            "tokens": tokens,
            "tokens_per_second": round(tokens / sum(line["seconds"] for line in updates)) if updates else None,
            "wall_seconds": round(self.progress.seconds) or None,
            "loss": statistics.fmean(losses) if losses else None,
        }
        rewards = [line["reward"] for line in updates if line.get("reward") is not None][-LAST_UPDATES:]
        found |= {"reward": statistics.fmean(rewards)} if rewards else {}
        for name, values in held_out_values(self.lines).items():
            moments = {"_before": 0, "_at_best": best, "": max(values)}
            found |= {f"eval_{name}{suffix}": values.get(step) for suffix, step in moments.items()}  # type: ignore[arg-type]
        return found


def open_past_run(name: str) -> PastRun:
    check_address(name, ConfigError)
    folder = epath.Path(name if is_remote(name) else os.path.expanduser(name))
    if run_record.FILE not in file_names(folder) or not (record := run_record.read_record(folder)):
        raise ConfigError(f"{name} is not a run: it has no {run_record.FILE}. Name the folder that was its output.")
    config, progress = (
        with_settings(Config.model_validate({"output": name} | record.resolved), record.resolved),
        Progress(),
    )
    with warning_on_failure(f"The settings of {name} that may change on a resume are shown at their defaults"):
        config = with_settings(load_config(str(folder / "config.yaml"), {}), record.resolved)
    steps = complete_steps(folder / "checkpoints")
    with warning_on_failure(f"The best update and the wall time of {name} are unknown"):
        for step in steps[-1:]:
            progress = read_progress(folder / "checkpoints" / str(step))
    try:
        lines = parse_metrics(verified_metrics(folder, steps[-1])) if steps else read_metrics(folder)
    except (ValueError, FileNotFoundError):
        log.warning("The metrics of %s are damaged, so its results are left out.", name)
        lines = []
    return PastRun(name, folder, record, config, with_speed(lines), progress)


def _side_by_side(each: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: [values.get(name) for values in each] for values in each for name in values}


def _table(title: str, names: Sequence[str], rows: dict[str, list[Any]]) -> Table:
    def shown(name: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or "-"
        if name == "wall_seconds":
            return duration(value)
        return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)

    filled = {name: row for name, row in rows.items() if any(value is not None for value in row)}
    return [[title, *names], *([name, *(shown(name, value) for value in row)] for name, row in filled.items())]


def _has_public_report(run: PastRun) -> bool:
    """Whether every user may read a run's report, which is as private as its data."""
    system, path = fsspec.url_to_fs(str(run.folder / "report.html"))
    return system.exists(path) and File(path, system, path).is_public()


def _page(runs: Sequence[PastRun], tables: list[Table], notes: list[str]) -> bytes:
    held_out = dict.fromkeys(f"eval_{name}" for run in runs for name in held_out_values(run.lines))
    curves = {name: name for name in (*held_out, "reward", "loss", "learning_rate")} | {"tokens a second": "speed"}
    charts = [
        each
        for title, name in curves.items()
        for each in chart(title, "update", {x.name: curve(x.lines, name) for x in runs})
    ]
    (first, before), *others = ((run, read_answers(run.folder, run.shown_step)) for run in runs)
    answers: dict[str, Table] = {}
    for run, after in others:
        changes = changed_answers(before, after, (first.name, run.name), first.config.best_metric[len("eval_") :])
        answers |= {f"From {first.name} to {run.name}. {title}": rows for title, rows in changes.items()}
    return page(name=" · ".join(run.name for run in runs), notes=notes, figures=tables, charts=charts, answers=answers)


def _differences(runs: Sequence[PastRun]) -> tuple[dict[str, list[Any]], dict[str, list[Any]], list[str]]:
    """The settings that differ, all results, and what to keep in mind."""
    settings = {
        name: row for name, row in _side_by_side([x.settings() for x in runs]).items() if row != row[:1] * len(row)
    }
    results = _side_by_side([run.results() for run in runs])
    notes = [] if settings else ["The settings are the same."]
    if "data fingerprint" in settings and any(name.startswith("eval_") for name in results):
        notes.append("The runs' data differs. Held-out figures can be compared only if its held-out part does not.")
    return settings, results, notes


def compare_runs(names: Sequence[str], as_json: bool, html: Path | None) -> None:
    if len(names) < 2:
        raise ConfigError("Name two or more runs to compare.")
    runs = list(map(open_past_run, names))
    show_comparison(runs, [], epath.Path(html.expanduser()) if html else None, prints=not as_json)
    if as_json:
        settings, results, notes = _differences(runs)
        print(json.dumps({"runs": list(names), "settings": settings, "results": results, "notes": notes}))


def show_comparison(runs: Sequence[PastRun], notes: list[str], html: epath.Path | None, prints: bool) -> None:
    settings, results, own_notes = _differences(runs)
    names, notes = [run.name for run in runs], own_notes + notes
    held_out_first = dict(sorted(results.items(), key=lambda row: not row[0].startswith("eval_")))
    tables = [_table("Result", names, held_out_first), _table("Setting", names, settings)]
    if html:
        try:
            write_whole(html, _page(runs, tables, notes), not all(map(_has_public_report, runs)))
        except OSError as error:
            raise ConfigError(f"--html: {html} cannot be written ({error.strerror}). Name another file.") from None
    if not prints:
        return
    terminal = Console(highlight=False)
    for header, *rows in tables:
        table = RichTable(*(Column(Text(inert(cell)), overflow="fold") for cell in header), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(inert(cell)) for cell in row))
        terminal.print(*([table, ""] if rows else []))
    for note in notes:
        print(note)
