"""Starting a run: claim its folder, find its first weights, start the workers.

The kernels take most of a second to load, so the modules that need them are imported only once the
workers have been told to do the same.
"""

import contextlib
import dataclasses
from typing import TYPE_CHECKING

from sounder._envs.fixed_size import Handover
from sounder._imports import without_collection
from sounder._process import streams
from sounder._process.save_signal import SaveSignal
from sounder._runs import lock
from sounder._runs.checkpoints import Saved
from sounder._runs.folder import RunFolder
from sounder._training import inheriting, planning, resuming, saved_game
from sounder._training.drafts import draft_policies
from sounder._training.request import Request
from sounder._training.stages import blueprints_of
from sounder._training.workers import open_workers
from sounder._workers.machine import usable_memory
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._training.results import Run


def _checkpoint_to_resume(folder: RunFolder, resume: bool) -> Saved | None:
    if not folder.holds_run():
        return None
    if not resume:
        raise ConfigError(
            f"{folder.path} already holds a run. Choose another folder, or continue it with sounder.resume, "
            "`sounder resume` or resume='auto'."
        )
    # A run that was killed before its first checkpoint has nothing to lose.
    return (
        folder.read_checkpoint("latest", usable_memory())
        if folder.checkpoint_steps() or folder.metrics()
        else None
    )


def launch(
    request: Request, folder: RunFolder | None, resume: bool, init: Saved | None = None, partial: bool = False
) -> "Run":
    """A run that is resumed disregards `init`."""
    with contextlib.ExitStack() as resources:
        resources.enter_context(streams.forgiving())
        resources.enter_context(SaveSignal())
        saved = None
        if folder and folder.path.exists():
            resources.enter_context(lock.lock_folder(folder.path))
            saved = _checkpoint_to_resume(folder, resume)
            if saved and folder.config_file.exists():
                config = folder.config()
                resuming.require_algorithm(config["algo"].get("name"), request.algorithm)
                saved = Saved(saved.state | {"config": config}, saved.arrays)
        if folder or request.on_update:
            request = dataclasses.replace(request, blueprints=blueprints_of(request))
        claimed = folder is None or folder.path.exists()
        if start := saved or init:
            inheriting.inherit_values(saved_game.first_part(start), request.shared, resumed=bool(saved))
        handover = resources.enter_context(contextlib.closing(Handover(request.source)))
        request = dataclasses.replace(request, source=handover.source)
        request, drafts, step_seconds = draft_policies(
            request.compiling(request.options.compiled), saved, init, partial
        )
        if policy := next((draft.policy for draft in drafts if draft.policy), None):
            algorithm = dataclasses.replace(
                request.algorithm, normalize_observations=policy.scaling.normalise
            )
            request = dataclasses.replace(request, algorithm=algorithm)
        cores, memory = (
            planning.learner_cores(request.algorithm, request.options),
            any(d.memory for d in drafts),
        )
        request = planning.resolve(request, [draft.architecture for draft in drafts], memory, step_seconds)
        pool = resources.enter_context(open_workers(request))
        if not pool.in_process:
            handover.close()

        with without_collection():
            from sounder._training.loop import Loop

        entrants, notes = zip(*(draft.finish(request, cores) for draft in drafts), strict=True)
        request = dataclasses.replace(request, note="\n".join(filter(None, (request.note, *notes))))
        if folder and not claimed:  # Only now, so that a mistake in the settings leaves no folder behind.
            resources.enter_context(lock.lock_folder(folder.path))
            _checkpoint_to_resume(folder, resume=False)
        return Loop(request, entrants, saved, folder, resources).run(pool)
