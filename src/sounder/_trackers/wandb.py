"""Weights & Biases. Its own environment variables choose the project, the team and the mode."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from sounder._health.findings import Finding
from sounder._trackers.base import Opening, Tracker
from sounder.errors import _import_extra

_OWN = "sounder."
"""Goes before the name of a setting that the user's own config already has."""


class WeightsAndBiases(Tracker):
    """A run that the user has started is used, and left open. Its config and its own charts stay as they are."""

    def __init__(self, folder: Path | None) -> None:
        self._client = _import_extra("wandb", "wandb")
        self._folder, self._run = folder, self._client.run
        self._borrowed = self._run is not None
        self._columns: set[str] = set()

    def open(self, run: Opening, key: str | None) -> str:
        if not self._borrowed:
            self._run = self._client.init(
                id=key,
                resume="allow",
                name=os.environ.get("WANDB_NAME", run.title),
                dir=os.environ.get("WANDB_DIR", self._folder),
                reinit="create_new",
                settings={"console": "off"},  # Or it takes over the streams under the progress display.
            )
        held = set(self._run.config.keys())

        def key_of(name: str) -> str:
            is_users = self._borrowed and (name in held or name.partition(".")[0] in held)
            return _OWN + name if is_users or _OWN + name in held else name

        settings = {key_of(name): value for name, value in run.settings.items()}
        self._run.config.update(settings, allow_val_change=True)
        return self._run.id

    def log(self, metrics: dict[str, float], step: int) -> None:
        # Its own step can only rise, and a resumed run goes back to its last checkpoint.
        for name in metrics.keys() - self._columns:
            if "*" not in name:  # It would be a pattern.
                self._run.define_metric(name, step_metric="steps")
        self._columns |= metrics.keys()
        self._run.log(metrics | {"steps": step})

    def report(self, findings: list[Finding]) -> None:
        self._run.summary["findings"] = {finding.code: finding.message for finding in findings}

    def store(self, agents: AbstractContextManager[str]) -> None:
        with agents as folder:
            self._run.log_artifact(folder, name=f"agent-{self._run.id}", type="model")

    def close(self, outcome: str) -> None:
        if not self._borrowed:
            self._run.finish(exit_code={"finished": 0, "interrupted": 255, "failed": 1}[outcome])
