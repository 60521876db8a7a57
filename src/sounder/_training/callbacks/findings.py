"""Looking for findings in each of a run's policies."""

import dataclasses
from typing import Any

import numpy as np

from sounder._data.metrics import of_policy
from sounder._envs.goals import has_goals
from sounder._health.findings import Finding
from sounder._health.health import Health
from sounder._health.history import Facts
from sounder._schemes.job import Job
from sounder._schemes.registry import scheme_of
from sounder._training.plan import Plan
from sounder._training.trainer import Callback, Trainer
from sounder._workers.machine import usable_cores

_Row = dict[str, Any]


class HealthMonitor(Callback):
    """No code is reported twice, whichever policy shows it. The first policy's health also watches the workers."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        earlier, jobs = trainer.findings, trainer.policies.jobs
        self._shared, self._reported = trainer.plan.config.shared, {finding.code for finding in earlier}
        self._healths = {job.name: Health(_facts(trainer.plan, job), earlier) for job in jobs}
        self._first = self._healths[jobs[0].name]
        self._versions = {name: 0 if trainer.steps else value.version for name, value in self._shared.items()}
        """The versions of the shared values when the run first began, as far as they are known."""

    def on_wait(self, starting: bool) -> None:
        if self._plan.options.step_timeout is not None:
            return
        worker, seconds, usual = self._trainer.scheme.supervisor.longest_silence()
        if not starting:
            for finding in self._first.examine_silence(worker, seconds, usual):
                self._trainer.add_finding(finding)
        elif self._first.start_is_slow(seconds):
            self._trainer.display.warn(
                f"Worker {worker} is still starting after {seconds:,.0f} s. If its environment may be stuck, "
                "set step_timeout to see where."
            )

    def on_row(self, row: _Row) -> None:
        if self._first.is_due(row):
            self._examine()
        self.on_wait(starting=False)  # Where the others go on, nobody waits for a worker that is stuck.

    def on_finish(self) -> None:
        self._examine()

    def _examine(self) -> None:
        if self._log.rows:
            for finding in self._new_findings(self._log.rows, self._log.first_returns):
                self._trainer.add_finding(finding)

    def _new_findings(self, rows: list[_Row], first_returns: list[float] | None) -> list[Finding]:
        # Against an opponent that learns, a return says as little as it does under a curriculum.
        steered = any(value.version > self._versions[name] for name, value in self._shared.items())
        steered = steered or bool(rows[-1].get("env_changes"))
        steered = steered or "rating" in rows[-1] or any(row.get("opposed", 0) > 0.5 for row in rows[:10])
        if len(self._healths) == 1:
            return self._first.examine(rows, first_returns, steered)
        found: dict[str, dict[str, Finding]] = {}
        for name, health in self._healths.items():
            for finding in health.examine([_seen_by(name, row) for row in rows], first_returns, steered):
                found.setdefault(finding.code, {})[name] = finding
        new = [self._naming(each) for code, each in found.items() if code not in self._reported]
        self._reported |= found.keys()
        return new

    def _naming(self, by_policy: dict[str, Finding]) -> Finding:
        name, finding = next(iter(by_policy.items()))
        if len(by_policy) == len(self._healths):
            return finding
        return dataclasses.replace(finding, evidence=f"For the policy {name!r}: {finding.evidence}")


def _seen_by(policy: str, row: _Row) -> _Row:
    """Return the row with that policy's columns under their usual names. The return that is judged is the game's."""
    prefix = of_policy(policy, "")
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)} | row


def _facts(plan: Plan, job: Job) -> Facts:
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
        memory=job.network.state > 0,
        uniform_entropy=float(np.log(interface.actions.sizes).sum()),
        continuous_actions=interface.actions.continuous,
        masked=bool(interface.masks),
        layers=job.network.mode_dependent_layers,
    )
