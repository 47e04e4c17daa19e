"""TensorBoard's event file."""

import importlib
import sys
import time
from pathlib import Path
from typing import Any


def _import_tensorboardx() -> Any:
    """It would import torch and Google's storage client, which take seconds and much memory, and are not needed."""
    hidden = [name for name in ("torch", "google.cloud.storage") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return importlib.import_module("tensorboardX")
    finally:
        for name in hidden:
            del sys.modules[name]


class Events:
    def __init__(self, path: Path, done: int) -> None:
        """Hides what earlier files hold of the steps after `done`."""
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
