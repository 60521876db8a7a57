"""Telling a run's trackers of each event."""

import contextlib
from typing import Any

from sounder._health.findings import Finding
from sounder._training.config_table import config_table
from sounder._training.results import Run
from sounder._training.tracking import Tracking
from sounder._training.trainer import Callback, Trainer


class Trackers(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._tracking = trainer.resources.enter_context(contextlib.closing(Tracking(trainer.plan.config)))

    def on_start(self) -> None:
        self._tracking.open(config_table(self._plan), self._trainer.steps, self._trainer.display.warn)

    def on_row(self, row: dict[str, Any]) -> None:
        self._tracking.log(row)

    def on_finding(self, finding: Finding) -> None:
        self._tracking.report(self._trainer.findings)

    def on_result(self, run: Run) -> None:
        self._tracking.store(run)
