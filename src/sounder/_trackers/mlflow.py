"""MLflow. Its own functions and environment variables choose the store and the experiment."""

import re
import time
from contextlib import AbstractContextManager

from sounder._health.findings import Finding
from sounder._trackers.base import Opening, Tracker
from sounder.errors import _import_extra

_REFUSED_IN_NAMES = re.compile(r"[^\w\-. /]|(?<![^/])[./]|/$")


def _name(text: str) -> str:
    """MLflow takes few signs, and only names that are plain as paths."""
    return _REFUSED_IN_NAMES.sub("_", text)[:250]


class MLflow(Tracker):
    """A run that the user has started is used, and left open."""

    def __init__(self) -> None:
        self._mlflow = _import_extra("mlflow", "mlflow")
        self._borrowed = self._mlflow.active_run()

    def open(self, run: Opening, key: str | None) -> str:
        started = self._borrowed or self._mlflow.start_run(key, run_name=None if key else run.title)
        self._client, self._id = self._mlflow.MlflowClient(), started.info.run_id
        # A parameter can be set only once, so those that a resumed run has changed become tags.
        known, entities = self._client.get_run(self._id).data.params, self._mlflow.entities
        settings = {_name(name): str(value) for name, value in run.settings.items()}
        new = [entities.Param(name, value) for name, value in settings.items() if name not in known]
        changed = [entities.RunTag(n, value) for n, value in settings.items() if known.get(n, value) != value]
        self._client.log_batch(self._id, params=new, tags=changed)
        return self._id

    def log(self, metrics: dict[str, float], step: int) -> None:
        now, metric = round(1000 * time.time()), self._mlflow.entities.Metric
        self._client.log_batch(self._id, [metric(_name(name), x, now, step) for name, x in metrics.items()])

    def report(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._client.set_tag(self._id, f"finding.{finding.code}", finding.message)

    def store(self, agents: AbstractContextManager[str]) -> None:
        with agents as folder:
            self._client.log_artifacts(self._id, folder)

    def close(self, outcome: str) -> None:
        if not self._borrowed:
            self._mlflow.end_run(
                {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}[outcome]
            )
