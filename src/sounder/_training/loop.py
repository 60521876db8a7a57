"""The training loop."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from sounder._data.batch import Batch
from sounder._envs.compiled.constants import require_as_in_workers
from sounder._kernels.jit import load_kernels
from sounder._models.network import Lowered
from sounder._runs.checkpoints import Saved
from sounder._runs.folder import RunFolder
from sounder._schemes.job import Job
from sounder._schemes.registry import scheme_of
from sounder._training import saved_state
from sounder._training.audit import Audit
from sounder._training.hook import Hook
from sounder._training.lineup import Entrant, Lineup
from sounder._training.monitor import Monitor
from sounder._training.recorder import Recorder
from sounder._training.request import Request
from sounder._training.results import Interrupted, Run, Terminated
from sounder._training.signals import Signals
from sounder._training.workers import open_workers
from sounder._workers.block import size_of
from sounder._workers.machine import require_memory, usable_cores
from sounder._workers.pool import Pool
from sounder.errors import CheckpointError, ConfigError

_LARGE_NETWORK = 50_000


class _OutOfTime(Exception):
    """Ends a wait for workers."""


class Loop:
    """`saved` is the checkpoint to go on from. What the loop opens is closed by `resources`."""

    def __init__(
        self,
        request: Request,
        entrants: Sequence[Entrant],
        saved: Saved | None,
        folder: RunFolder | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._request, self._resources = request, resources
        self._options, self._folder = request.options, folder
        lineup = self._lineup = Lineup(request, entrants)
        self._monitor = Monitor(request, lineup.states, lineup.rivals)
        circumstances = lineup.circumstances(folder.path if folder else None, resources)
        if saved:
            saved_state.restore(saved, lineup, self._monitor, circumstances)
        else:
            for state, own in zip(lineup.states, circumstances, strict=True):
                state.algorithm.open(own, None)
        self._make_scheme = scheme_of(request.algorithm).load()
        _require_room(lineup.jobs, buffers=1 + len(self._make_scheme.slot_widths(lineup.jobs[0], 0)))
        load_kernels()
        self._signals = resources.enter_context(Signals())
        resources.enter_context(_pytorch_threads(min(lineup.jobs, key=lambda job: job.compiled)))
        self._recorder = Recorder(request, lineup, self._monitor, folder, resources)
        self._source = request.source
        self._hook = request.on_update and Hook(request.on_update, lineup, self._monitor, request.measure)
        self._training = self._starting = False
        self._scores: dict[str, Any] = {}
        """Of an evaluation that has no row yet."""
        self._lowered = [
            each for job in lineup.jobs if (each := job.learning_network.lowered or job.network.lowered)
        ]
        self._audits = {
            place: Audit(job, state)
            for place, (job, state) in enumerate(zip(lineup.jobs, lineup.states, strict=True))
            if (lowered := job.learning_network.lowered) and lowered.traces
        }

    def run(self, pool: Pool) -> Run:
        """Whatever ends the run, its state is saved first."""
        try:
            if self._options.steps == self._lineup.steps == 0:
                self._save_untrained()
            reason = self._stop_reason() or self._train(pool)
            self._finish()
        except BaseException as error:
            with self._signals.held():
                try:
                    self._finish()
                except CheckpointError as failure:
                    self._recorder.display.warn(f"The last state could not be saved. {failure}")
                if isinstance(error, KeyboardInterrupt | Terminated):
                    stop = error if isinstance(error, Interrupted | Terminated) else Interrupted()
                    stop.run = self._result("interrupted")
                    raise stop from None
                raise
        return self._result(reason)

    def waiting(self) -> None:
        worker, seconds, usual = self._scheme.supervisor.longest_silence()
        if self._starting or not self._training:
            self._recorder.examine_start(worker, seconds)
            return
        self._recorder.examine_silence(worker, seconds, usual)
        if self._signals.save_requested:
            self._record((), save=True)
        if self._recorder.display.is_due():
            self._recorder.show()
        if self._stop_reason() == "seconds":
            raise _OutOfTime

    def lost(self, rank: int, reason: str, replaced: bool) -> None:
        outcome = (
            "It was replaced." if replaced else "There is no room for another, so the run goes on without it."
        )
        self._recorder.report_loss(f"Worker {rank} {reason}", outcome)

    def _save_untrained(self) -> None:
        with self._signals.held():
            self._recorder.open()

    def _train(self, pool: Pool) -> str:
        options, lineup, monitor, recorder = self._options, self._lineup, self._monitor, self._recorder
        recorder.prepare()
        for refusal in dict.fromkeys(filter(None, (job.learning_network.refusal for job in lineup.jobs))):
            recorder.display.warn(f"Not compiled: {refusal}. It runs on PyTorch.")
        self._start(pool)
        with self._signals.held():
            recorder.open()
            monitor.start_clock()
            self._training = True
        while True:
            try:
                batches = self._scheme.advance(monitor.progress, (options.steps or math.inf) - lineup.steps)
            except _OutOfTime:
                return "seconds"
            monitor.watch(batches)
            monitor.absorb_episodes()
            reason = self._stop_reason()
            self._scores = recorder.evaluate(final=bool(reason))
            measured = False
            if self._hook:
                stopped, measured = self._hook.call(batches, self._scores)
                if not pool.in_process:
                    require_as_in_workers(self._source)
                reason = "stopped" if stopped else self._stop_reason()
                self._scores |= recorder.evaluate(final=bool(reason))
            self._audit(batches, now=bool(reason))
            save = self._signals.save_requested or recorder.checkpoint_is_due()
            if reason or self._scores or measured or save or monitor.row_is_due():
                self._record(batches, save)
                recorder.examine_silence(*self._scheme.supervisor.longest_silence())
            for lowered in tuple(self._lowered):
                self._recheck(lowered, is_last=bool(reason))
            if reason:
                return reason
            if recorder.display.is_due():
                recorder.show()

    def _start(self, pool: Pool) -> None:
        lineup = self._lineup
        self._scheme = self._make_scheme(lineup.jobs, lineup.states, pool, self, lineup.rivals)
        self._scheme.start()

    def _audit(self, batches: Sequence[Batch], now: bool) -> None:
        for place, audit in self._audits.items() if batches else ():
            audit.look(batches[place], now)

    def _recheck(self, lowered: Lowered, is_last: bool) -> None:
        """The runners in this process follow by themselves. Other processes have only the graph, and start anew."""
        if not (failure := lowered.failure(thorough=not is_last)):
            return
        misleads = any(trace.misleads for _, _, trace in lowered.traces)
        if is_last and not misleads:  # The graph was right for as long as it was used.
            return
        if self._options.compiled:
            raise ConfigError(f"compiled=True, but the model cannot be compiled: {failure}.")
        self._recorder.display.warn(f"No longer compiled: {failure}. It now runs on PyTorch.")
        self._lowered.remove(lowered)
        if misleads and not (is_last or self._scheme.pool.in_process):
            self._scheme.settle()
            self._scheme.pool.close()
            self._starting = True
            self._start(self._resources.enter_context(open_workers(self._request)))
            self._starting = False

    def _stop_reason(self) -> str | None:
        options = self._options
        if options.target is not None and self._monitor.reached(options.target):
            return "target"
        if options.steps is not None and self._lineup.steps >= options.steps:
            return "steps"
        return "seconds" if options.seconds and self._monitor.seconds >= options.seconds else None

    def _record(self, batches: Sequence[Batch], save: bool) -> None:
        with self._signals.held():
            if self._monitor.has_news():
                self._monitor.absorb_episodes()
                self._recorder.add_row(batches, self._scores)
                save = save or self._recorder.row_is_best()
            self._scores = {}
            if save:
                self._signals.save_requested = False
                self._scheme.settle()
                self._audit(batches, now=True)
                self._recorder.checkpoint()

    def _finish(self) -> None:
        with self._signals.held():
            if self._training:
                self._training = False
                self._monitor.stop_clock()
                self._record((), save=True)
                self._recorder.examine()
                self._recorder.show()

    def _result(self, reason: str) -> Run:
        agent, path = self._lineup.agent(), self._folder.path if self._folder else None
        agents = self._lineup.agents()
        self._recorder.tracking.conclude(agents or {"agent": agent}, interrupted=reason == "interrupted")
        return Run(
            agent,
            self._lineup.steps,
            self._monitor.seconds,
            reason,
            path,
            self._monitor.rows,
            self._recorder.findings,
            agents,
        )


def _require_room(jobs: Sequence[Job], buffers: int) -> None:
    job = jobs[0]
    what = f"The buffers for {job.envs:,} environments and a rollout of {job.algorithm.rollout:,}"
    size = buffers * sum(size_of(each.batch_fields(job.envs * each.seats)) for each in jobs)
    require_memory(size, what, "Use fewer environments or a shorter rollout.")


@contextlib.contextmanager
def _pytorch_threads(job: Job) -> Iterator[None]:
    """A large network's learner takes the cores that workers leave idle. Threads only slow a small one."""
    if job.compiled:
        yield
        return
    import torch

    cores, previous = min(job.cores, usable_cores()), torch.get_num_threads()
    idle = cores if scheme_of(job.algorithm).in_step else usable_cores() - job.workers
    torch.set_num_threads(max(1, min(cores, idle)) if job.network.graph.layout.size >= _LARGE_NETWORK else 1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
