"""MLflow. Its own functions and environment variables choose the store and the experiment."""

import re
import time
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager

from sounder._health.findings import Finding
from sounder._trackers.base import Opening, Tracker
from sounder.errors import _import_extra

_REFUSED_IN_NAMES = re.compile(r"[^\w\-. /]|(?<![^/])[./]|/$")
_LONGEST_NAME = 230
_COLUMN = "column."
"""How the tags begin that give the column of a renamed metric."""


class _Names:
    """MLflow takes few signs, and only names that are plain as paths. Names that differ are kept apart.

    `taken` has the original of each name that is already in use.
    """

    def __init__(self, taken: Mapping[str, str]) -> None:
        self._names = {original: name for name, original in taken.items()}
        self._taken = {name.casefold() for name in taken}  # Some stores ignore case.

    def __contains__(self, original: str) -> bool:
        return original in self._names

    def __getitem__(self, original: str) -> str:
        if original not in self._names:
            name = _REFUSED_IN_NAMES.sub("_", original)[:_LONGEST_NAME]
            if name.casefold() in self._taken:
                name += f"_{zlib.crc32(original.encode(errors='replace')):08x}"
            self._names[original] = name
            self._taken.add(name.casefold())
        return self._names[original]


class MLflow(Tracker):
    """A run that the user has started is used, and left open."""

    def __init__(self) -> None:
        self._mlflow = _import_extra("mlflow", "mlflow")
        self._borrowed = self._mlflow.active_run()

    def open(self, run: Opening, key: str | None) -> str:
        started = self._borrowed or self._mlflow.start_run(key, run_name=None if key else run.title)
        self._client, self._id = self._mlflow.MlflowClient(), started.info.run_id
        held, entities, names = self._client.get_run(self._id).data, self._mlflow.entities, _Names({})
        self._columns = _Names({name: held.tags.get(_COLUMN + name, name) for name in held.metrics})
        # A parameter can be set only once, so those that a resumed run has changed become tags.
        known, own = held.params, "sounder." if self._borrowed else ""
        settings = {names[name]: str(value) for name, value in run.settings.items()}
        new = [entities.Param(name, value) for name, value in settings.items() if name not in known]
        changed = [entities.RunTag(own + n, x) for n, x in settings.items() if known.get(n, x) != x]
        self._client.log_batch(self._id, params=new, tags=changed)
        return self._id

    def log(self, metrics: dict[str, float], step: int) -> None:
        now, entities, columns = round(1000 * time.time()), self._mlflow.entities, self._columns
        new = [name for name in metrics if name not in columns]
        new.sort(key=lambda name: bool(_REFUSED_IN_NAMES.search(name)))  # Those that can keep their names do.
        tags = [entities.RunTag(_COLUMN + columns[name], name) for name in new if columns[name] != name]
        values = [entities.Metric(columns[name], x, now, step) for name, x in metrics.items()]
        self._client.log_batch(self._id, values, tags=tags)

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
