"""All the trackers of a run."""

import contextlib
import functools
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sounder._health.findings import Finding
from sounder._runs import config, files
from sounder._trackers.async_logger import AsyncLogger, Call
from sounder._trackers.base import Opening, OwnTracker, Tracker
from sounder._trackers.mlflow import MLflow
from sounder._trackers.tensorboard import TensorBoard
from sounder._trackers.wandb import WeightsAndBiases
from sounder.errors import ConfigError


def _named(name: str, folder: Path | None) -> Tracker:
    if name != "tensorboard":
        return MLflow() if name == "mlflow" else WeightsAndBiases(folder)
    if folder is None:
        raise ConfigError("TensorBoard's events go into the run folder, so it needs out.")
    return TensorBoard(folder / "tensorboard")


class Tracking:
    """Making one imports the clients, and can fail. Nothing after that raises or, until `close`, waits."""

    def __init__(
        self, names: Sequence[str], own: Sequence[Any], folder: Path | None, warn: Callable[[str], None]
    ) -> None:
        self._trackers = [(name, _named(name, folder)) for name in dict.fromkeys(names)]
        self._trackers += [(type(each).__name__, OwnTracker(each)) for each in own]
        self._folder, self._warn, self._outcome = folder, warn, "failed"
        self._loggers: list[AsyncLogger] = []

    def open(self, settings: dict[str, Any], steps: int) -> None:
        title = self._folder.name if self._folder else f"{settings['algo']['name']} {settings.get('env', '')}"
        run = Opening(title.strip(), config.flat(config.plain(settings)), steps)
        self._loggers = [
            AsyncLogger(name, tracker, functools.partial(self._open_one, name, run), self._warn)
            for name, tracker in self._trackers
        ]

    def log(self, row: dict[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if value is not None and name != "steps"}
        self._send(lambda tracker: tracker.log(dict(numbers), row["steps"]))

    def report(self, findings: list[Finding]) -> None:
        self._send(lambda tracker: tracker.report(findings))

    def conclude(self, agents: Mapping[Any, Any], interrupted: bool) -> None:
        self._outcome = "interrupted" if interrupted else "finished"
        self._send(lambda tracker: tracker.store(_saved(agents)))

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


@contextlib.contextmanager
def _saved(agents: Mapping[Any, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, agent in agents.items():
            agent.save(Path(folder, urllib.parse.quote(str(name), safe="") + ".safetensors"))
        yield folder
