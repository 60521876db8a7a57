"""TensorBoard events, written without PyTorch."""

import time
from pathlib import Path
from typing import Any

from sounder._trackers.base import Opening, Tracker
from sounder.errors import _import_extra


class TensorBoard(Tracker):
    def __init__(self, folder: Path) -> None:
        self._client = _import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard")
        from tensorboard.compat.proto import event_pb2, summary_pb2

        self._folder, self._events, self._summary = folder, event_pb2, summary_pb2.Summary

    def open(self, run: Opening, key: str | None) -> None:
        self._writer = self._client.EventFileWriter(str(self._folder))
        # TensorBoard forgets what a killed run wrote from this step on.
        self._add(run.steps + 1, session_log=self._events.SessionLog(status=self._events.SessionLog.START))

    def log(self, metrics: dict[str, float], step: int) -> None:
        values = [self._summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._add(step, summary=self._summary(value=values))

    def close(self, outcome: str) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))
