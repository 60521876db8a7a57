"""From a config to a trainer, and from that to a finished run.

The kernels take most of a second to load, so the modules that need them are imported only once the
workers have been told to do the same.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sounder._envs.fixed_size import Handover
from sounder._imports import without_collection
from sounder._process import streams
from sounder._process.save_signal import SaveSignal
from sounder._runs import lock
from sounder._training import resuming
from sounder._training.config import Config
from sounder._training.display import open_display
from sounder._training.isolation import Isolation
from sounder._training.plan import make_plan
from sounder._training.results import Interrupted, Run, Terminated
from sounder._training.signals import Signals
from sounder._training.workers import open_workers
from sounder.errors import CheckpointError

if TYPE_CHECKING:
    from sounder._training.trainer import Trainer


def launch(config: Config) -> Run:
    """Train to the end, with the process's signals and streams. Whatever ends the run, its state is saved first."""
    with streams.forgiving(), SaveSignal(), contextlib.ExitStack() as resources:
        trainer = _build(config, resources)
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
def open_trainer(config: Config) -> Iterator["Trainer"]:
    """Yield a started trainer that can take turns with others in this process. At the end it saves and closes."""
    isolation = Isolation(config.shared)
    with contextlib.ExitStack() as resources:
        with isolation:
            trainer = _build(config, resources)
        trainer.isolation = isolation
        try:
            trainer.start()
            yield trainer
        finally:
            trainer.finish()


def _build(config: Config, resources: contextlib.ExitStack) -> "Trainer":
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
    return Trainer(plan, policies, pool, resources, callbacks_for(plan))
