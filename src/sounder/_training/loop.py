"""The training loop."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sounder._agent.agent import Agent
from sounder._agent.policy import Policy
from sounder._algorithms.state import Circumstances
from sounder._data.batch import Batch
from sounder._kernels.jit import load_kernels
from sounder._networks.network import Lowered
from sounder._runs.checkpoints import Saved
from sounder._runs.folder import RunFolder
from sounder._schemes.job import Job, State
from sounder._schemes.registry import scheme_of
from sounder._training import saved_state
from sounder._training.hook import Hook
from sounder._training.monitor import Monitor
from sounder._training.recorder import Recorder
from sounder._training.request import Request
from sounder._training.results import Interrupted, Run, Terminated
from sounder._training.signals import Signals
from sounder._workers.block import size_of
from sounder._workers.machine import require_memory, usable_cores
from sounder._workers.pool import Pool
from sounder.errors import CheckpointError, ConfigError

_LARGE_NETWORK = 50_000


class _OutOfTime(Exception):
    """Ends a wait for workers."""


class Loop:
    """`examples` are the probe's observations, and `saved` the checkpoint to go on from.

    What the loop opens is closed by `resources`.
    """

    def __init__(
        self,
        request: Request,
        job: Job,
        policy: Policy,
        examples: np.ndarray,
        saved: Saved | None,
        folder: RunFolder | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._request, self._job, self._options, self._folder = request, job, job.options, folder
        self._state = State(policy, job.algorithm, request.shared)
        self._monitor = Monitor(request, self._state)
        options, path = job.options, folder.path if folder else None
        surroundings = request.source, examples, request.teacher, options.seed, job.clip_rewards
        circumstances = Circumstances(policy, *surroundings, path, options.keep_checkpoints, resources)
        if saved:
            saved_state.restore(saved, self._state, self._monitor, circumstances)
        else:
            self._state.algorithm.open(circumstances, None)
        self._make_scheme = scheme_of(job.algorithm).load()
        _require_room(job, buffers=1 + len(self._make_scheme.slot_widths(job, 0)))
        load_kernels()
        self._signals = resources.enter_context(Signals())
        resources.enter_context(_pytorch_threads(job))
        self._recorder = Recorder(request, job, self._state, self._monitor, folder, resources)
        self._hook = request.on_update and Hook(request.on_update, self._state, self._monitor, self._recorder)
        self._training = False
        self._scores: dict[str, Any] = {}
        """Of an evaluation that has no row yet."""
        self._lowered = job.learning_network.lowered or job.network.lowered

    def run(self, pool: Pool) -> Run:
        """Whatever ends the run, its state is saved first."""
        try:
            if self._options.steps == self._state.steps == 0:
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
        if not self._training:
            self._recorder.examine_start(worker, seconds)
            return
        self._recorder.examine_silence(worker, seconds, usual)
        if self._signals.save_requested:
            self._record(None, save=True)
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
            self._recorder.open_folder()

    def _train(self, pool: Pool) -> str:
        options, state, monitor, recorder = self._options, self._state, self._monitor, self._recorder
        recorder.prepare()
        if refusal := self._job.learning_network.refusal:
            recorder.display.warn(f"Not compiled: {refusal}. It runs on PyTorch.")
        self._scheme = self._make_scheme(self._job, state, pool, self)
        self._scheme.start()
        with self._signals.held():
            recorder.open_folder()
            monitor.start_clock()
            self._training = True
        while True:
            try:
                batch = self._scheme.advance(monitor.progress, (options.steps or math.inf) - state.steps)
            except _OutOfTime:
                return "seconds"
            monitor.absorb_episodes()
            reason = self._stop_reason()
            self._scores = recorder.evaluate(final=bool(reason))
            measured = False
            if self._hook:
                stopped, measured = self._hook.call(batch, self._scores)
                reason = "stopped" if stopped else self._stop_reason()
                self._scores |= recorder.evaluate(final=bool(reason))
            if self._lowered and not reason:
                self._recheck(self._lowered, pool)
            save = self._signals.save_requested or recorder.checkpoint_is_due()
            if reason or self._scores or measured or save or monitor.row_is_due():
                self._record(batch, save)
                recorder.examine_silence(*self._scheme.supervisor.longest_silence())
            if reason:
                return reason
            if recorder.display.is_due():
                recorder.show()

    def _recheck(self, lowered: Lowered, pool: Pool) -> None:
        """The runners in this process follow by themselves. Other processes never saw its globals change."""
        if failure := lowered.failure(thorough=True):
            if self._options.compiled:
                raise ConfigError(f"compiled=True, but the model cannot be compiled: {failure}.")
            if not pool.in_process and any(trace.branches for _, _, trace in lowered.traces):
                raise ConfigError(f"The workers cannot follow, as {failure}. Train with compiled=False.")
            self._recorder.display.warn(f"No longer compiled: {failure}. It now runs on PyTorch.")
            self._lowered = None

    def _stop_reason(self) -> str | None:
        options = self._options
        if options.target is not None and self._monitor.reached(options.target):
            return "target"
        if options.steps is not None and self._state.steps >= options.steps:
            return "steps"
        return "seconds" if options.seconds and self._monitor.seconds >= options.seconds else None

    def _record(self, batch: Batch | None, save: bool) -> None:
        with self._signals.held():
            if self._monitor.has_news():
                self._monitor.absorb_episodes()
                self._recorder.add_row(batch, self._scores)
                save = save or self._recorder.row_is_best()
            self._scores = {}
            if save:
                self._signals.save_requested = False
                self._scheme.settle()
                self._recorder.checkpoint()

    def _finish(self) -> None:
        with self._signals.held():
            if self._training:
                self._training = False
                self._monitor.stop_clock()
                self._record(None, save=True)
                self._recorder.examine()
                self._recorder.show()

    def _result(self, reason: str) -> Run:
        agent, path = Agent(self._recorder.policy().copy()), self._folder.path if self._folder else None
        return Run(
            agent,
            self._state.steps,
            self._monitor.seconds,
            reason,
            path,
            self._monitor.rows,
            self._recorder.findings,
        )


def _require_room(job: Job, buffers: int) -> None:
    what = f"The buffers for {job.envs:,} environments and a rollout of {job.algorithm.rollout:,}"
    size = buffers * size_of(job.batch_fields(job.envs))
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
