"""Looking for findings in each of a run's policies."""

import dataclasses
from typing import Any

import numpy as np

from sounder._data.metrics import of_policy
from sounder._envs.goals import has_goals
from sounder._health import health
from sounder._health.findings import Finding
from sounder._health.history import Facts, History
from sounder._learning.logged import Log
from sounder._learning.sources import Source
from sounder._schemes.job import Job
from sounder._schemes.registry import scheme_of
from sounder._training.config import NO_ENV
from sounder._training.plan import Plan
from sounder._training.trainer import Callback, Trainer
from sounder._workers.machine import usable_cores

_Row = dict[str, Any]
_FEWEST_STEPS, _SHARE_OF_STEPS, _LONGEST_SECONDS = 10_000, 0.02, 2.0
"""Rows can come hundreds of times a second, and symptoms take several rows to show."""
_SILENT_SECONDS, _SILENT_FACTOR = 60.0, 5


class HealthMonitor(Callback):
    """The monitor reports no code twice, whichever policy shows it. It also watches the workers."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._shared = trainer.plan.config.shared
        self._facts = {
            job.name: _facts(trainer.plan, job, state.algorithm.source)
            for job, state in zip(trainer.policies.jobs, trainer.policies.states, strict=True)
        }
        self._versions = {name: 0 if trainer.steps else value.version for name, value in self._shared.items()}
        """The versions of the shared values when the run first began, as far as they are known."""
        self._next_steps = self._next_seconds = 0.0
        self._start_was_slow = False

    def on_wait(self, starting: bool) -> None:
        if self._plan.options.step_timeout is not None or self._plan.config.source is NO_ENV:
            return
        worker, seconds, usual = self._trainer.scheme.supervisor.longest_silence()
        if seconds < _SILENT_SECONDS:
            return
        if not starting:
            if seconds >= _SILENT_FACTOR * usual and "worker_silent" not in self._reported():
                self._trainer.add_finding(health.worker_silent(worker, seconds))
        elif not self._start_was_slow:  # It is no finding, because the run may be sound in every way.
            self._start_was_slow = True
            self._trainer.display.warn(
                f"Worker {worker} is still starting after {seconds:,.0f} s. If its environment may be stuck, "
                "set step_timeout to see where."
            )

    def on_row(self, row: _Row) -> None:
        if row["steps"] >= self._next_steps or row["seconds"] >= self._next_seconds:
            self._examine(self._log.rows)
        self.on_wait(starting=False)  # Where the others go on, nobody waits for a worker that is stuck.

    def on_finish(self) -> None:
        for code in health.OF_AN_ENDING:
            self._trainer.withdraw_findings(code)
        if self._log.rows:
            self._examine(self._log.rows, has_ended=True)

    def _reported(self) -> set[str]:
        return {finding.code for finding in self._trainer.findings}

    def _within_own_share(self, facts: Facts) -> Facts:
        """Return the facts with limits that leave out what other trainers have spent of them."""
        elsewhere, options = self._log.elsewhere._asdict(), facts.options
        left = {
            name: max(options[name] - spent, 1e-9)
            for name, spent in elsewhere.items()
            if spent and options[name]
        }
        return dataclasses.replace(facts, options=options | left)

    def _examine(self, rows: list[_Row], has_ended: bool = False) -> None:
        latest = rows[-1]
        self._next_steps = latest["steps"] + max(_FEWEST_STEPS, _SHARE_OF_STEPS * latest["steps"])
        self._next_seconds = latest["seconds"] + _LONGEST_SECONDS
        # Against an opponent that learns, a return says as little as it does under a curriculum.
        steered = any(value.version > self._versions[name] for name, value in self._shared.items())
        steered = steered or bool(latest.get("env_changes"))
        steered = steered or "rating" in latest or any(row.get("opposed", 0) > 0.5 for row in rows[:10])
        found: dict[str, dict[str, Finding]] = {}
        for name, facts in self._facts.items():
            own = rows if len(self._facts) == 1 else [_seen_by(name, row) for row in rows]
            history = History(self._within_own_share(facts), own, self._log.first_returns, steered, has_ended)
            for finding in health.examine(history, self._reported()):
                found.setdefault(finding.code, {})[name] = finding
        for by_policy in found.values():
            name, finding = next(iter(by_policy.items()))
            if len(by_policy) < len(self._facts):
                evidence = f"For the policy {name!r}: {finding.evidence}"
                finding = dataclasses.replace(finding, evidence=evidence)
            self._trainer.add_finding(finding)


def _seen_by(policy: str, row: _Row) -> _Row:
    """Return the row with that policy's columns under their usual names. The return that is judged is the game's."""
    prefix = of_policy(policy, "")
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)} | row


def _facts(plan: Plan, job: Job, source: Source | None) -> Facts:
    algorithm, architecture = plan.algorithm, job.network.architecture
    interface = architecture.interface
    return Facts(
        options=plan.settings,
        algorithm=vars(algorithm),
        in_step=scheme_of(algorithm).in_step,
        central=scheme_of(algorithm).central,
        cores=usable_cores(),
        goals=has_goals(interface.observations.space),
        pixels=bool(interface.observations.images),
        own_code=architecture.own is not None,
        own_network=architecture.model is None,
        taught=plan.config.teacher is not None,
        memory=job.network.state > 0,
        uniform_entropy=float(np.log(interface.actions.sizes).sum()),
        continuous_actions=interface.actions.continuous,
        masked=bool(interface.masks),
        layers=job.network.mode_dependent_layers,
        log=source.facts if isinstance(source, Log) else None,
    )
