"""The training loop."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from sounder._agent.agent import Agent
from sounder._agent.policy import Policy
from sounder._data.batch import Batch, batch_fields
from sounder._runs.checkpoints import Saved
from sounder._runs.folder import RunFolder
from sounder._schemes.actor_learner import ActorLearner
from sounder._schemes.base import Scheme
from sounder._schemes.distributed import Distributed
from sounder._schemes.hogwild import Hogwild
from sounder._schemes.job import Job, State
from sounder._schemes.synchronous import Synchronous
from sounder._training import saved_state
from sounder._training.monitor import Monitor
from sounder._training.planning import Plan
from sounder._training.recorder import Recorder
from sounder._training.results import Interrupted, Run, Terminated, Update
from sounder._training.signals import Signals
from sounder._workers.block import size_of
from sounder._workers.machine import require_memory, usable_cores
from sounder._workers.pool import Pool
from sounder.errors import CheckpointError

_SCHEMES: dict[str, type[Scheme]] = {
    "synchronous": Synchronous,
    "distributed": Distributed,
    "actor_learner": ActorLearner,
    "hogwild": Hogwild,
}


class _OutOfTime(Exception):
    """Ends a wait for workers."""


class Loop:
    """`saved` is the checkpoint to go on from. What the loop opens is closed by `resources`."""

    def __init__(
        self,
        plan: Plan,
        policy: Policy,
        saved: Saved | None,
        folder: RunFolder | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._plan, self._request, self._options, self._folder = (
            plan,
            plan.request,
            plan.request.options,
            folder,
        )
        self._state = State(policy, plan.request.shared)
        self._monitor = Monitor(plan.request, self._state)
        if saved:
            saved_state.restore(saved, self._state, self._monitor)
        self._job = _job(plan)
        self._signals = resources.enter_context(Signals())
        resources.enter_context(_learner_threads(plan))
        self._recorder = Recorder(plan, self._state, self._monitor, folder, resources)
        self._training = False

    def run(self, pool: Pool) -> Run:
        """Whatever ends the run, its state is saved first."""
        try:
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
        self._recorder.examine_silence(*self._scheme.supervisor.longest_silence())
        if self._training:
            if self._signals.save_requested:
                self._record(None, {}, save=True)
            if self._recorder.display.is_due():
                self._recorder.show()
            if self._stop_reason() == "seconds":
                raise _OutOfTime

    def lost(self, rank: int, reason: str, replaced: bool) -> None:
        self._state.metrics.totals["worker_restarts"] += 1
        outcome = (
            "It was replaced." if replaced else "There is no room for another, so the run goes on without it."
        )
        self._recorder.display.warn(f"Worker {rank} {reason}{'' if reason[-1].isspace() else '. '}{outcome}")

    def _train(self, pool: Pool) -> str:
        options, state, monitor, recorder = self._options, self._state, self._monitor, self._recorder
        recorder.prepare()
        self._scheme = _SCHEMES[self._job.algorithm.scheme](
            self._job, state, pool, options.max_restarts, self
        )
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
            reason = self._call_hook(batch) or self._stop_reason()
            scores = recorder.evaluate(final=bool(reason))
            save = self._signals.save_requested or recorder.checkpoint_is_due(scores)
            if reason or scores or save or monitor.row_is_due():
                self._record(batch, scores, save)
                recorder.examine_silence(*self._scheme.supervisor.longest_silence())
            if reason:
                return reason
            if recorder.display.is_due():
                recorder.show()

    def _call_hook(self, batch: Batch) -> str | None:
        if self._request.on_update is None:
            return None
        update = Update(self._state.steps, batch, self._monitor.row, lambda: self._recorder.policy().copy())
        try:
            self._request.on_update(update)
        finally:
            update._sources = None
        return "stopped" if update._stopped else None

    def _stop_reason(self) -> str | None:
        options = self._options
        if options.target is not None and self._monitor.reached(options.target):
            return "target"
        if options.steps and self._state.steps >= options.steps:
            return "steps"
        return "seconds" if options.seconds and self._monitor.seconds >= options.seconds else None

    def _record(self, batch: Batch | None, scores: dict[str, Any], save: bool) -> None:
        with self._signals.held():
            if self._monitor.has_news():
                self._monitor.absorb_episodes()
                self._recorder.add_row(batch, scores)
            if save:
                self._signals.save_requested = False
                self._scheme.settle()
                self._recorder.checkpoint()

    def _finish(self) -> None:
        with self._signals.held():
            if self._training:
                self._training = False
                self._monitor.stop_clock()
                self._record(None, {}, save=True)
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


def _job(plan: Plan) -> Job:
    request, options = plan.request, plan.request.options
    assert options.envs is not None and options.workers is not None  # noqa: PT018
    job = Job(
        source=request.source,
        architecture=plan.architecture,
        algorithm=request.algorithm,
        envs=options.envs,
        workers=options.workers,
        seed=options.seed,
        compiled=options.compiled is not False,
        device=options.device,
        extra_loss=request.extra_loss,
        restart_envs=options.on_env_error == "restart",
        watched=options.step_timeout is not None,
    )
    copies = 1 + len(_SCHEMES[job.algorithm.scheme].slot_widths(job, 0))
    size = copies * size_of(batch_fields(plan.architecture, job.algorithm.rollout, job.envs))
    what = f"The buffers for {job.envs:,} environments and a rollout of {job.algorithm.rollout:,}"
    require_memory(size, what, "Use fewer environments or a shorter rollout.")
    return job


@contextlib.contextmanager
def _learner_threads(plan: Plan) -> Iterator[None]:
    """A large network's learner takes the cores that workers leave idle. Threads only slow a small one."""
    options, scheme = plan.request.options, plan.request.algorithm.scheme
    if plan.compiled and not plan.request.algorithm._needs_autograd:
        yield
        return
    import torch

    workers, cores, previous = options.workers or 1, usable_cores(), torch.get_num_threads()
    idle = {"synchronous": min(workers, cores), "actor_learner": cores - workers}.get(scheme, 1)
    torch.set_num_threads(1 if plan.architecture.separate else max(1, idle))
    try:
        yield
    finally:
        torch.set_num_threads(previous)
