"""Metrics as TensorBoard events, written without PyTorch."""

import time
from pathlib import Path
from typing import Any

from sounder.errors import _import_extra


class TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        writer = _import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard")
        from tensorboard.compat.proto import event_pb2, summary_pb2

        self._events, self._summary = event_pb2, summary_pb2.Summary
        self._writer = writer.EventFileWriter(str(folder))
        # TensorBoard forgets what a killed run wrote from this step on.
        self._add(first_step + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def write(self, row: dict[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if value is not None and name != "steps"}
        values = [self._summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._add(row["steps"], summary=self._summary(value=values))

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))
