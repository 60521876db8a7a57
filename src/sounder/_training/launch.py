"""From a config to a trainer, and from that to a finished run.

The kernels take most of a second to load, so the modules that need them are imported only once the
workers have been told to do the same.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from sounder._envs.fixed_size import Handover
from sounder._imports import without_collection
from sounder._process import streams
from sounder._process.save_signal import SaveSignal
from sounder._runs import lock
from sounder._training import resuming
from sounder._training.config import Config
from sounder._training.display import Display, open_display
from sounder._training.isolation import Isolation
from sounder._training.plan import Plan, make_plan
from sounder._training.results import Interrupted, Run, Terminated
from sounder._training.signals import Signals
from sounder._training.workers import open_workers
from sounder.errors import CheckpointError

if TYPE_CHECKING:
    from sounder._training.trainer import CallbackFactory, Trainer

_Callbacks = Callable[[Plan], list["CallbackFactory"]]


class Training(Protocol):
    """What `launch` drives: a `Trainer`, or several that take turns."""

    signals: Signals
    display: Display
    stop_reason: str | None

    def turn(self) -> contextlib.AbstractContextManager[None]: ...
    def start(self) -> None: ...
    def step(self) -> None: ...
    def finish(self) -> None: ...
    def result(self, reason: str | None = None) -> Run: ...


def launch(config: Config, build: Callable[[Config, contextlib.ExitStack], Training]) -> Run:
    """Train to the end, with the process's signals and streams. Whatever ends the run, its state is saved first."""
    with streams.forgiving(), SaveSignal(), contextlib.ExitStack() as resources:
        trainer = build(config, resources)
        trainer.signals = resources.enter_context(Signals())
        trainer.display = resources.enter_context(contextlib.closing(open_display(config.progress)))
        resources.enter_context(trainer.turn())
        try:
            trainer.start()
            while not trainer.stop_reason:
                trainer.step()
            trainer.finish()
        except BaseException as error:
            with trainer.signals.held():
                try:
                    trainer.finish()
                except CheckpointError as failure:
                    trainer.display.warn(f"The last state could not be saved. {failure}")
                if isinstance(error, KeyboardInterrupt | Terminated):
                    stop = error if isinstance(error, Interrupted | Terminated) else Interrupted()
                    stop.run = trainer.result("interrupted")
                    raise stop from None
                raise
        return trainer.result()


@contextlib.contextmanager
def open_trainer(config: Config, callbacks: _Callbacks | None = None) -> Iterator["Trainer"]:
    """Yield a trainer, not yet started, that can take turns with others. At the end it saves and closes."""
    isolation = Isolation()
    with contextlib.ExitStack() as resources:
        with isolation:
            trainer = build_trainer(config, resources, callbacks)
        trainer.isolation = isolation
        try:
            yield trainer
        finally:
            trainer.finish()


def build_trainer(
    config: Config, resources: contextlib.ExitStack, callbacks: _Callbacks | None = None
) -> "Trainer":
    """Return a trainer with the `callbacks` for its plan, by default the standard ones."""
    folder, checkpoint = config.folder, None
    if folder and (existed := folder.path.exists()):
        resources.enter_context(lock.lock_folder(folder.path))
        checkpoint = resuming.find_checkpoint(folder, config.resume, config.algorithm)
    handover = resources.enter_context(contextlib.closing(Handover(config.source)))
    plan = make_plan(config, handover.source, checkpoint)
    pool = resources.enter_context(open_workers(plan))
    if not pool.in_process:
        handover.close()

    with without_collection():
        from sounder._training.callbacks.standard import callbacks_for
        from sounder._training.policy_set import PolicySet
        from sounder._training.trainer import Trainer

    policies = PolicySet(plan)
    if folder and not existed:  # Only now, so that a mistake in the settings leaves no folder behind.
        resources.enter_context(lock.lock_folder(folder.path))
        resuming.find_checkpoint(folder, False, config.algorithm)
    return Trainer(plan, policies, pool, resources, (callbacks or callbacks_for)(plan))
