"""The trainer, which advances a run by one update at a time, and the callbacks that it tells of each."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from sounder._agent.policy import Policy
from sounder._data.batch import Batch
from sounder._health.findings import Finding
from sounder._schemes.job import Job
from sounder._schemes.registry import scheme_of
from sounder._schemes.warm_up import warm_up
from sounder._specs.lists import Outgrown
from sounder._training import saved_state
from sounder._training.display import Display
from sounder._training.metrics_log import MetricsLog
from sounder._training.plan import Plan
from sounder._training.policy_set import PolicySet
from sounder._training.results import Run
from sounder._training.signals import Signals
from sounder._training.workers import open_workers
from sounder._workers.block import size_of
from sounder._workers.machine import require_memory, usable_cores
from sounder._workers.pool import Pool

_LARGE_NETWORK = 50_000


class Callback:
    """A part of a run other than learning. These are the events, in the order in which they first come."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._plan, self._log = trainer, trainer.plan, trainer.log

    def prepare(self) -> None:
        """Do all that can still fail, before the workers start and the run folder is touched."""

    def on_start(self) -> None:
        """Called when the workers are ready."""

    def after_start(self) -> None:
        """Called when the run folder is ready too."""

    def on_wait(self, starting: bool) -> None:
        """Called now and then while no worker answers."""

    def on_growth(self) -> None:
        """Called when the policies have new jobs and networks, with more room for a list."""

    def on_update(self) -> None:
        """Called after each update. This is the time to stop the run, or to ask for a row or a checkpoint."""

    def on_last_update(self) -> None:
        """Called after `on_update`, if the run is about to stop."""

    def on_row(self, row: dict[str, Any]) -> None:
        """Called when a row has been added to the metrics."""

    def on_finding(self, finding: Finding) -> None:
        """Called when a finding has been added to the trainer's."""

    def on_save(self) -> None:
        """Called when a checkpoint is wanted. The state is whole, and the metrics are up to date."""

    def after_step(self) -> None:
        """Called when all of a step is recorded."""

    def on_finish(self) -> None:
        """Called after the last checkpoint, whatever ended the run."""

    def on_result(self, run: Run) -> None:
        """Called with what the user will get."""


CallbackFactory = Callable[["Trainer"], Callback]


class Accepted(NamedTuple):
    """Policies that were shown to keep the run's limits, with their score and their row of the metrics."""

    policies: list[Policy]
    score: float
    row: dict[str, Any]


class _OutOfTime(Exception):
    """Ends a wait for workers."""


class Trainer:
    """Call `start`, then `step` until there is a `stop_reason`, and then `finish`.

    It keeps no state outside itself, and what it opens is closed by `resources`. Whoever owns the process may give
    it a `display` and live `signals` before the start. One that shares the process with others has an `isolation`.
    """

    def __init__(
        self,
        plan: Plan,
        policies: PolicySet,
        pool: Pool,
        resources: contextlib.ExitStack,
        callbacks: Sequence[CallbackFactory],
    ) -> None:
        self.plan, self.policies, self.pool, self.resources = plan, policies, pool, resources
        self.display, self.signals = Display(), Signals()
        self.isolation: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self.log = MetricsLog(plan, policies.states, policies.opponents)
        self.findings: list[Finding] = []
        self.batches: Sequence[Batch] = ()
        """Each policy's latest batch, or none if a worker may already be writing to them again."""
        self.scores: dict[str, Any] = {}
        """The columns of an evaluation that has no row yet."""
        self.accepted: Accepted | None = None
        """Under limits, the best agent that keeps them."""
        self.stop_reason: str | None = None
        self.row_wanted = self.save_wanted = False
        self._callback_kinds, self._callbacks = callbacks, list[Callback]()
        self._training = self._starting = self._has_turn = self._released = False
        if plan.checkpoint:
            saved_state.restore(plan.checkpoint, policies, self.log, resources)
        else:
            policies.open([None] * len(policies.states), resources)
        if (folder := plan.config.folder) and self.steps:
            self.log.rows = [row for row in folder.metrics() if row.get("steps", 0) <= self.steps]
            self.findings = [finding for finding in folder.findings() if finding.steps <= self.steps]
        self._make_scheme = scheme_of(plan.algorithm).load()
        self._require_room()
        warm_up(pool)

    @property
    def steps(self) -> int:
        return self.policies.steps

    def deployed(self) -> list[Policy]:
        """Return the policies that the run would give if it ended now."""
        return self.accepted.policies if self.accepted else self.policies.live()

    def start(self) -> None:
        """Make the callbacks and, unless the run has already reached a limit, start the workers."""
        with self.turn():
            self.stop_reason = self.limit_reached()
            self._callbacks = [kind(self) for kind in self._callback_kinds]
            if not self.stop_reason:
                self._tell("prepare")
                self._start_workers()
            elif self.steps:
                return
            with self.signals.held():
                self._tell("on_start")
                self._tell("after_start")
                if not self.stop_reason:
                    self.log.start_clock()
                    self._training = True

    def step(self) -> None:
        """Train for one update or, where workers make the updates, until one of them reports."""
        if self._has_turn:
            self._step()
        else:
            with self.turn():
                self._step()

    def _step(self) -> None:
        log = self.log
        try:
            self.batches = self._advance()
        except _OutOfTime:
            self.stop_reason = "seconds"
            return
        log.absorb(self.batches)
        for callback in self._callbacks:
            callback.on_update()
        self.stop_reason = self.stop_reason or self.limit_reached()
        if self.stop_reason:
            self._tell("on_last_update")
        self.save_wanted |= self.signals.save_requested
        if self.stop_reason or self.scores or self.row_wanted or self.save_wanted or log.row_is_due():
            self._record()
        self.batches = ()
        for callback in self._callbacks:
            callback.after_step()

    def _advance(self) -> list[Batch]:
        """If a list outgrows the batches, the rollouts under way are dropped, and new episodes begin."""
        log = self.log
        while True:
            try:
                return self.scheme.advance(
                    log.progress, (self.plan.options.steps or math.inf) - log.spent.steps
                )
            except Outgrown as outgrown:
                self._make_room(outgrown)

    def _make_room(self, outgrown: Outgrown) -> None:
        """The workers carry on with their environments, unless one was lost for good and all must be placed again."""
        supervisor = self.scheme.supervisor
        supervisor.drain()
        with self.signals.held():
            self.scheme.settle()
            if len(supervisor.pending) < self.scheme.job.workers:
                self.release_workers()
            self.policies.make_room(outgrown)
            self._tell("on_growth")
        self._require_room()
        if self._released:
            self.reclaim_workers()
        else:
            self._start_workers(carry_on=True)

    def _require_room(self) -> None:
        jobs = self.policies.jobs
        job, buffers = jobs[0], 1 + len(self._make_scheme.slot_widths(jobs[0], 0))
        what = f"The buffers for {job.envs:,} environments and a rollout of {job.algorithm.rollout:,}"
        size = buffers * sum(size_of(each.batch_fields(job.envs * each.seats)) for each in jobs)
        require_memory(size, what, "Use fewer environments or a shorter rollout.")

    def save(self) -> None:
        """Write a row and a checkpoint, between two steps."""
        if self._training:
            with self.turn():
                self.save_wanted = True
                self._record()

    def finish(self) -> None:
        """Write the last row and checkpoint. A second call does nothing."""
        with self.turn(), self.signals.held():
            if self._training:
                self._training, self.batches, self.save_wanted = False, (), True
                self.log.stop_clock()
                self._record()
                self._tell("on_finish")

    def result(self, reason: str | None = None) -> Run:
        """Return the run so far, and hand it to the callbacks."""
        folder = self.plan.config.folder
        with self.turn():
            run = Run(
                agent=self.policies.agent(self.deployed()),
                steps=self.steps,
                seconds=self.log.seconds,
                stop_reason=reason or self.stop_reason or "stopped",
                path=folder.path if folder else None,
                metrics=self.log.rows,
                findings=self.findings,
                agents=self.policies.agents(self.deployed()),
                algo=self.plan.config.algorithm,
            )
            self._tell("on_result", run)
        return run

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Set the process up for this trainer, and run its clock. Each step is a turn, unless it is inside one."""
        with contextlib.ExitStack() as turn:
            if not self._has_turn:
                turn.enter_context(self.isolation)
                if threads := _threads_for_pytorch(self.policies.jobs):
                    from sounder._compiler.modes import pytorch_threads

                    turn.enter_context(pytorch_threads(threads))
                turn.callback(setattr, self, "_has_turn", False)
                turn.callback(self.log.stop_clock)
                self._has_turn = True
                if self._training:
                    self.log.start_clock()
            yield

    def limit_reached(self) -> str | None:
        """Return the name of a limit that the run has reached."""
        options, spent = self.plan.options, self.log.spent
        if options.target is not None and self._has_reached(options.target):
            return "target"
        if options.steps is not None and spent.steps >= options.steps:
            return "steps"
        return "seconds" if options.seconds and spent.seconds >= options.seconds else None

    def _has_reached(self, target: float) -> bool:
        if not self.plan.options.limits:
            return self.log.reached(target)
        return self.accepted is not None and self.accepted.row["eval_return"] >= target

    def withdraw_findings(self, code: str) -> None:
        if any(finding.code == code for finding in self.findings):
            self.findings = [finding for finding in self.findings if finding.code != code]
            if folder := self.plan.config.folder:
                folder.write_findings(self.findings)

    def add_finding(self, finding: Finding) -> None:
        self.findings.append(dataclasses.replace(finding, steps=self.steps))
        self._tell("on_finding", self.findings[-1])

    def count_lost_process(self, problem: str, outcome: str) -> None:
        """Count and show the loss. `problem` may end with the lines of a traceback."""
        self.policies.metrics.totals["worker_restarts"] += 1
        self.display.warn(f"{problem}{'' if problem[-1].isspace() else '. '}{outcome}")

    def release_workers(self) -> None:
        """End the workers, and with them the episodes that are under way. The run can still be saved."""
        if self._training and not self._released:
            self.scheme.settle()
        self._released = True
        self.pool.close()

    def reclaim_workers(self) -> None:
        """Start new workers, if the last ones were released."""
        if self._released:
            self.pool, self._released = self.resources.enter_context(open_workers(self.plan)), False
            self._start_workers()

    def waiting(self) -> None:
        """Keep the run alive while the scheme waits for its workers."""
        self._tell("on_wait", self._starting)
        if not self._starting and self._training:
            if self.signals.save_requested:
                self.save_wanted = True
                self._record()
            if self.limit_reached() == "seconds":
                raise _OutOfTime

    def lost(self, rank: int, reason: str, replaced: bool) -> None:
        """Hear from the scheme that a worker is lost."""
        outcome = (
            "It was replaced." if replaced else "There is no room for another, so the run goes on without it."
        )
        self.count_lost_process(f"Worker {rank} {reason}", outcome)

    def _start_workers(self, carry_on: bool = False) -> None:
        policies, self._starting = self.policies, True
        self.scheme = self._make_scheme(policies.jobs, policies.states, self.pool, self, policies.opponents)
        self.scheme.start(carry_on)
        self._starting = False

    def _record(self) -> None:
        with self.signals.held():
            if self.log.has_news():
                failures = self.policies.metrics.failures
                if failures and not self.log.counters["env_restarts"]:
                    self.display.warn(
                        f"{failures[0]}. It was replaced; later ones are counted in env_restarts."
                    )
                self._tell("on_row", self.log.add_row(self.batches, self.scores))
            self.scores, self.row_wanted = {}, False
            if self.save_wanted:
                self.save_wanted = self.signals.save_requested = False
                if not self._released:
                    self.scheme.settle()
                self._tell("on_save")

    def _tell(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)


def _threads_for_pytorch(jobs: Sequence[Job]) -> int | None:
    """A large network's learner takes the cores that workers leave idle. Threads only slow a small one."""
    job = min(jobs, key=lambda job: job.compiled)
    if job.compiled:
        return None
    cores = min(job.cores, usable_cores())
    idle = cores if scheme_of(job.algorithm).in_step else usable_cores() - job.workers
    return max(1, min(cores, idle)) if job.network.graph.layout.size >= _LARGE_NETWORK else 1
