"""Sending the run to its trackers."""

import contextlib
import functools
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sounder._health.findings import Finding
from sounder._runs import files
from sounder._runs.config import flat, plain
from sounder._trackers.async_logger import AsyncLogger, Call
from sounder._trackers.base import Opening, OwnTracker, Tracker
from sounder._trackers.mlflow import MLflow
from sounder._trackers.tensorboard import TensorBoard
from sounder._trackers.wandb import WeightsAndBiases
from sounder._training.config import Config
from sounder._training.results import Run
from sounder.errors import ConfigError


class Tracking:
    """Making this imports the clients, and can fail. Nothing after that raises or, until the end, waits."""

    def __init__(self, config: Config) -> None:
        folder, names = config.folder, config.options.track or ()
        self._folder, self._outcome = folder.path if folder else None, "failed"
        self._trackers = [(name, _named(name, self._folder)) for name in dict.fromkeys(names)]
        self._trackers += [(type(each).__name__, OwnTracker(each)) for each in config.trackers]
        self._loggers: list[AsyncLogger] = []

    def open(self, settings: dict[str, Any], steps: int, warn: Callable[[str], None]) -> None:
        title = self._folder.name if self._folder else f"{settings['algo']['name']} {settings.get('env', '')}"
        run = Opening(title.strip(), flat(plain(settings)), steps)
        self._loggers = [
            AsyncLogger(name, tracker, functools.partial(self._open_one, name, run), warn)
            for name, tracker in self._trackers
        ]

    def log(self, row: dict[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if value is not None and name != "steps"}
        self._send(lambda tracker: tracker.log(dict(numbers), row["steps"]))

    def report(self, findings: Sequence[Finding]) -> None:
        so_far = list(findings)
        self._send(lambda tracker: tracker.report(so_far))

    def store(self, run: Run) -> None:
        self._outcome = "interrupted" if run.stop_reason == "interrupted" else "finished"
        self._send(lambda tracker: tracker.store(_saved(run.agents or {"agent": run.agent})))

    def close(self) -> None:
        self._send(lambda tracker: tracker.close(self._outcome))
        self._send(None)
        now = time.monotonic()
        for logger in self._loggers:
            logger.wait(now)

    def _send(self, call: Call | None) -> None:
        for logger in self._loggers:
            logger.send(call)

    def _open_one(self, name: str, run: Opening, tracker: Tracker) -> None:
        file = self._folder and self._folder / f"{name}.id"
        key = tracker.open(run, files.read_text(file).strip() if file and file.exists() else None)
        if file and key:
            files.write_atomic(file, key.encode())


def _named(name: str, folder: Path | None) -> Tracker:
    if name != "tensorboard":
        return MLflow() if name == "mlflow" else WeightsAndBiases(folder)
    if folder is None:
        raise ConfigError("TensorBoard's events go into the run folder, so it needs out.")
    return TensorBoard(folder / "tensorboard")


@contextlib.contextmanager
def _saved(agents: Mapping[Any, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, agent in agents.items():
            agent.save(Path(folder, urllib.parse.quote(str(name), safe="") + ".safetensors"))
        yield folder
