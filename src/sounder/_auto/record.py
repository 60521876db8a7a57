"""What "auto" keeps as one run: its rows, its trackers, and its folder, whose checkpoints hold the best agent."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from sounder._auto import lineup
from sounder._config import schema
from sounder._config.schedules import functions_in
from sounder._envs.source import name_of
from sounder._health.findings import Finding
from sounder._models.architecture import has_own_module
from sounder._models.model import Model
from sounder._runs import lock
from sounder._runs.checkpoints import Saved
from sounder._training import resuming
from sounder._training.config import Config
from sounder._training.config_table import config_table
from sounder._training.display import Display
from sounder._training.plan import Plan
from sounder._training.results import VERDICT, Run
from sounder._training.saved_policies import SavedPolicies
from sounder._training.tracking import Tracking
from sounder._training.trainer import Trainer
from sounder.errors import CheckpointError

_STATE, _NETWORKS = "auto", ("model", "encoder")


class Record:
    """A resumed run has its `best` agent, and the `state` that was saved with that. Its `config` has its model."""

    def __init__(self, config: Config, resources: contextlib.ExitStack) -> None:
        self.config, self._folder, self._resources = config, config.folder, resources
        self._tracking = resources.enter_context(contextlib.closing(Tracking(config)))
        self._saved_at, self._is_locked = time.monotonic(), False
        self.rows: list[dict[str, Any]] = []
        self.best: SavedPolicies | None = None
        self.state: dict[str, Any] = {}
        if self._folder and self._folder.path.exists():
            self._lock()
            self.best = resuming.find_checkpoint(self._folder, config.resume, config.algorithm)
        if self.best:
            if _STATE not in self.best.beside:
                raise CheckpointError(f"{config.folder and config.folder.path} does not hold a run of auto.")
            self.state = self.best.beside[_STATE]
        self._absent: dict[str, str] = {}
        """The user's network, if the candidates go on with the graphs that were made of it."""
        if self._folder and self.best and config.model is None:
            stored = self._folder.config()
            self._absent = {name: text for name, text in stored["code"].items() if name in _NETWORKS}
            if self._absent:
                self.state["field"]["may_grow"] = False
            elif stored["model"]:
                self.config = dataclasses.replace(config, model=Model(**stored["model"]))

    def open(self, trainers: Sequence[Trainer], steps: int, display: Display) -> None:
        """Begin to record, now that the candidates have had so many `steps`."""
        settings = self._settings(trainers[0].plan)
        if folder := self._folder:
            self._lock()
            if any(trainer.log.env_changes.since_checkpoint for trainer in trainers):
                folder.keep_copy(steps)
            folder.rewind(steps)
            folder.write_config(settings)
            self.rows = folder.metrics()
        self._tracking.open(settings, steps, display.warn)

    def add_row(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self._tracking.log({name: value for name, value in row.items() if name != VERDICT})
        if self._folder:
            self._folder.add_metrics(row)

    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.config.options.checkpoint_seconds

    def save(
        self, steps: int, best: SavedPolicies, state: dict[str, Any], findings: Sequence[Finding]
    ) -> None:
        """The candidates must have been saved first, so that this checkpoint is never ahead of theirs."""
        self._saved_at = time.monotonic()
        if folder := self._folder:
            description, arrays = best.to_file()
            folder.replace_best(steps, Saved(description | {_STATE: state}, arrays))
            folder.write_findings(findings)

    def close(self, run: Run) -> None:
        if run.findings:
            self._tracking.report(run.findings)
        self._tracking.store(run)

    def _lock(self) -> None:
        if self._folder and not self._is_locked:
            self._resources.enter_context(lock.lock_folder(self._folder.path))
            self._is_locked = True

    def _settings(self, plan: Plan) -> dict[str, Any]:
        """Return the run's settings as they were given. Each candidate's folder has them as they were resolved."""
        config, auto, table = self.config, self.config.algorithm, config_table(plan)
        own = {
            *functions_in(plan.algorithm),
            "algo",
            *(() if has_own_module(config.model) else _NETWORKS),
        }
        code = {name: text for name, text in table["code"].items() if name not in own} | self._absent
        code |= {name: name_of(function) for name, function in functions_in(auto).items()}
        algo = {"name": "auto"} | {name: value for name, value in vars(auto).items() if name not in code}
        if algo["candidates"]:
            entries = lineup.chosen_by_user(algo["candidates"])
            algo["candidates"] = [entry.to_saved() for entry in entries]
            if None in algo["candidates"]:
                code["algo"], algo["candidates"] = f"auto among {', '.join(x.name for x in entries)}", None
        model = schema.chosen(config.model) if config.model and not callable(config.model) else {}
        model = {name: value for name, value in model.items() if not callable(value)}
        return table | vars(config.options) | {"algo": algo, "model": model, "code": code}
