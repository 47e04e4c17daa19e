"""`metrics.jsonl`, TensorBoard and the trackers. None of them can stop a run.

A bucket has no append, so it gets whole copies. Each checkpoint holds the metrics too, and a resume mends the file.
"""

import contextlib
import importlib
import json
import logging
import math
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from etils import epath

from data.storage.addresses import is_remote
from data.storage.files import write_whole
from train.checkpoints.checkpoint import METRICS, Progress
from train.config.schema import Config
from train.errors import warning_on_failure
from train.history import scores_in
from train.run.trackers import Trackers, numbers_in

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 60


def as_json(line: dict[str, Any]) -> str:
    """A line of metrics as JSON, with null for what is not finite: JSON has no NaN."""
    return json.dumps({name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in line.items()})


def _content(path: epath.Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _is_whole(line: Any) -> bool:
    if not isinstance(line, dict) or not isinstance(line.get("step"), int):
        return False
    return "seconds" not in line or all(isinstance(line.get(name), int | float) for name in ("seconds", "tokens"))


def parse_metrics(content: bytes) -> list[dict[str, Any]]:
    lines, texts = [], content.splitlines()
    for text in texts:
        with contextlib.suppress(ValueError):
            lines += [line] if _is_whole(line := json.loads(text)) else []
    if len(lines) < len(texts):
        log.warning("%s is damaged: %d of its lines cannot be read.", METRICS, len(texts) - len(lines))
    return lines


def with_speed(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [line | {"speed": line["tokens"] / line["seconds"]} if "seconds" in line else line for line in lines]


def held_out_values(lines: list[dict[str, Any]]) -> dict[str, dict[int, float]]:
    """The held-out values, by the metric's name without `eval_`, and then by step."""
    values: dict[str, dict[int, float]] = {}
    for line in lines:
        for name, value in scores_in(line).items():
            if value is not None:
                values.setdefault(name.removeprefix("eval_"), {})[line["step"]] = value
    return values


def read_metrics(output: epath.Path) -> list[dict[str, Any]]:
    return parse_metrics(_content(output / METRICS))


def mended_metrics(output: epath.Path, progress: Progress) -> bytes:
    """The lines up to a checkpoint. If the file lacks them, it gets them back from the checkpoint's copy."""
    found = _content(output / METRICS)[: progress.metrics_bytes] if progress.step else b""
    if len(found) == progress.metrics_bytes and progress.metrics_checksum in (None, zlib.crc32(found)):
        return found
    copy = _content(output / f"checkpoints/{progress.step}/progress/{METRICS}")
    if zlib.crc32(copy) != progress.metrics_checksum:
        log.warning("%s is damaged or cut short, so some early lines are lost or wrong.", output / METRICS)
        return found[: found.rfind(b"\n") + 1]
    log.info("%s is damaged or cut short, and is restored from checkpoint %d.", output / METRICS, progress.step)
    write_whole(output / METRICS, copy)
    return copy


class Metrics:
    def __init__(self, config: Config, output: epath.Path, run_id: str, progress: Progress) -> None:
        """Open the metrics, keeping the lines up to the checkpoint. Later ones will be written again."""
        self._output, self._is_remote = output, is_remote(output)
        self.content = bytearray(mended_metrics(output, progress))
        self._spool = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # W&B may still be writing there
        self._folder = Path(self._spool.name if self._is_remote else output)
        self._events_name = f"tensorboard/events.out.tfevents.{time.time():.6f}.podtune"
        self._events: Events | None = None
        with warning_on_failure("TensorBoard gets no curves"):
            self._events = Events(self._folder / self._events_name, progress.step)
        earlier = bytes(self.content)
        self._trackers = Trackers(config, output.name, run_id, self._folder, lambda: parse_metrics(earlier))
        self._uploader = ThreadPoolExecutor(1)
        self._uploaded_at = time.monotonic()
        self._write_out()

    def write(self, line: dict[str, Any]) -> None:
        text = f"{as_json(line)}\n".encode()
        self.content += text
        if not self._is_remote:
            # `_write_out` mends whatever this misses.
            with contextlib.suppress(OSError), (self._folder / METRICS).open("ab") as file:
                file.write(text)
        elif time.monotonic() > self._uploaded_at + UPLOAD_SECONDS:
            self.upload()
        written = json.loads(text)
        self._trackers.log(written)
        if events := self._events:
            self._events = None
            with warning_on_failure("TensorBoard gets no more curves"):
                events.log(numbers_in(written), step=line["step"])
                self._events = events

    def _write_out(self) -> None:
        with warning_on_failure(f"{self._output / METRICS} could not be written. The checkpoints hold its lines"):
            write_whole(self._output / METRICS, bytes(self.content))
            if self._is_remote:
                write_whole(self._output / self._events_name, (self._folder / self._events_name).read_bytes())

    def upload(self) -> None:
        """Upload the metrics to a bucket, in the background."""
        if self._is_remote:
            self._uploaded_at = time.monotonic()
            self._uploader.submit(self._write_out)

    def close(self) -> None:
        self._uploader.shutdown()
        if self._is_remote or _content(self._output / METRICS) != self.content:
            self._write_out()
        if self._events:
            with warning_on_failure("TensorBoard may lack the last curves"):
                self._events.finish()
        self._trackers.close()
        self._spool.cleanup()


def _import_tensorboardx() -> Any:
    """Import tensorboardX alone.

    It would import torch and Google's storage client, which take seconds and much memory, and are not needed.
    """
    hidden = [name for name in ("torch", "google.cloud.storage") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module("tensorboardX")
    finally:
        for name in hidden:
            del sys.modules[name]


class Events:
    def __init__(self, path: Path, done: int) -> None:
        """Open an event file, and hide what earlier files hold of the steps after `done`."""
        path.parent.mkdir(exist_ok=True)
        library = _import_tensorboardx()
        self._events, self._summaries = library.proto.event_pb2, library.proto.summary_pb2
        self._records = library.record_writer.RecordWriter(str(path))
        self._write(file_version="brain.Event:2")
        self._write(step=done + bool(done), session_log=self._events.SessionLog(status="START"))

    def _write(self, **fields: Any) -> None:
        self._records.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()

    def log(self, numbers: dict[str, Any], step: int) -> None:
        values = [self._summaries.Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._write(step=step, summary=self._summaries.Summary(value=values))

    def finish(self) -> None:
        self._records.close()
