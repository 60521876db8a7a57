"""Sending the run to its trackers."""

import contextlib
from typing import Any

from sounder._health.findings import Finding
from sounder._trackers.tracking import Tracking
from sounder._training.config_table import config_table
from sounder._training.results import Run
from sounder._training.trainer import Callback, Trainer


class Trackers(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        config, names = trainer.plan.config, trainer.plan.options.track or ()
        folder = config.folder.path if config.folder else None
        tracking = Tracking(names, config.trackers, folder, trainer.display.warn)
        self._tracking = trainer.resources.enter_context(contextlib.closing(tracking))

    def on_start(self) -> None:
        self._tracking.open(config_table(self._plan), self._trainer.steps)

    def on_row(self, row: dict[str, Any]) -> None:
        self._tracking.log(row)

    def on_finding(self, finding: Finding) -> None:
        self._tracking.report(list(self._trainer.findings))

    def on_result(self, run: Run) -> None:
        self._tracking.conclude(
            run.agents or {"agent": run.agent}, interrupted=run.stop_reason == "interrupted"
        )
