"""Starting a run: claim its folder, find its first weights, start the workers.

The kernels take most of a second to load, so the modules that need them are imported only once the
workers have been told to do the same.
"""

import contextlib
import dataclasses
from typing import TYPE_CHECKING

from sounder._envs.opening import Probe
from sounder._imports import without_collection
from sounder._networks.architecture import Architecture, architecture_for
from sounder._process import streams
from sounder._process.save_signal import SaveSignal
from sounder._runs import files
from sounder._runs.checkpoints import Saved
from sounder._runs.folder import RunFolder
from sounder._seeding import derive
from sounder._training import inheriting, planning, resuming
from sounder._training.request import Request
from sounder._workers import open_pool
from sounder._workers.machine import require_memory, usable_memory
from sounder._workers.pool import Pool
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._agent.policy import Policy
    from sounder._networks.network import Network
    from sounder._training.results import Run

_WORKER_MODULES = ("sounder._schemes.actor", "sounder._kernels.jit:load_kernels")
_WORKER_BYTES, _ENV_BYTES = 70e6, 4e3
"""Lower bounds on the private memory of a worker and of an environment."""


def _new_architecture(request: Request, seen: Probe, part: Saved | None) -> Architecture:
    algorithm, interface = request.algorithm, seen.interface
    activation = algorithm._continuous_activation if interface.actions.continuous else algorithm._activation
    architecture = architecture_for(interface, request.model, heads=algorithm._heads(), activation=activation)
    if architecture.own:
        architecture.own.seed = derive(request.options.seed, "weights")
        architecture.own.examples = seen.observations
        if part:
            from sounder._agent.transfer import carry_buffers

            carry_buffers(part, architecture)
    return architecture


def _new_policy(request: Request, network: "Network", seen: Probe) -> "Policy":
    from sounder._agent.policy import Policy

    weights = network.initial_weights(derive(request.options.seed, "weights"))
    policy = Policy.fresh(network, weights, request.algorithm.normalize_observations)
    policy.scaling.centre_on(seen.observations[0], seen.interface.observations.features)
    return policy


def _build(architecture: Architecture, request: Request) -> "Network":
    with without_collection():
        from sounder._agent.lowering import lowered_network
        from sounder._networks.network import build_network

    return build_network(architecture) if request.options.compiled is False else lowered_network(architecture)


def _for_learning(network: "Network", request: Request) -> "Network":
    """With `extra_loss` lowered, where that is of use."""
    options = request.options
    if options.device != "cpu" and options.compiled:
        raise ConfigError(
            f"compiled=True, but the model cannot be compiled: it is to run on {options.device}."
        )
    if request.extra_loss and options.compiled is not False and options.device == "cpu":
        from sounder._algorithms.lowered_loss import with_extra_loss

        network = with_extra_loss(network, request.extra_loss)
    if options.compiled and network.refusal:
        raise ConfigError(f"compiled=True, but the model cannot be compiled: {network.refusal}.")
    return network


def _open_workers(request: Request) -> Pool:
    options = request.options
    if options.steps == 0:
        return open_pool("local", 1)
    workers, envs = options.workers or 1, options.envs or 1
    if options.backend == "local":
        size = int(workers * _WORKER_BYTES + envs * _ENV_BYTES * (not request.source.vectorized))
        require_memory(size, f"{workers:,} workers with {envs:,} environments", "Use fewer.")
    return open_pool(
        options.backend,
        workers,
        timeout=options.step_timeout,
        address=options.address,
        cpus_per_worker=options.cpus_per_worker,
        preload=_WORKER_MODULES,
    )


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
            resources.enter_context(files.lock_folder(folder.path))
            saved = _checkpoint_to_resume(folder, resume)
            if saved and folder.config_file.exists():
                resuming.require_algorithm(folder.config()["algo"].get("name"), request.algorithm)
        claimed = folder is None or folder.path.exists()
        if start := saved or init:
            inheriting.inherit_values(start, request.shared, resumed=bool(saved))
        request = request.compiling(request.options.compiled)
        seen = planning.look_at(request)
        request = request.having_seen(seen)
        part = init if partial and not saved else None
        policy = (
            inheriting.inherit(start, request, seen.interface, bool(saved)) if start and not part else None
        )
        if policy:
            algorithm = dataclasses.replace(
                request.algorithm, normalize_observations=policy.scaling.normalise
            )
            request = dataclasses.replace(request, algorithm=algorithm)
        architecture = policy.architecture if policy else _new_architecture(request, seen, part)
        request.algorithm._check(architecture)
        # Only the user's whole network must be built to learn whether it has memory.
        network = policy.network if policy else None if architecture.model else _build(architecture, request)
        memory = bool(network.state if network else architecture.model and architecture.model.memory)
        cores = planning.learner_cores(request.algorithm, request.options)
        request = planning.resolve(request, architecture, memory, seen.step_seconds)
        pool = resources.enter_context(_open_workers(request))

        with without_collection():
            from sounder._schemes.job import Job
            from sounder._training.loop import Loop

        policy = policy or _new_policy(request, network or _build(architecture, request), seen)
        if part:
            request = inheriting.inherit_part(part, request, policy)
        policy.atari, policy.compiled = request.source.atari_options, request.options.compiled is not False
        learning = _for_learning(policy.network, request)
        job = Job(
            request.source,
            policy.network,
            request.algorithm,
            request.options,
            request.extra_loss,
            cores,
            learning,
        )
        if (
            folder and not claimed
        ):  # Not before now, so that a mistake in the settings leaves no folder behind.
            resources.enter_context(files.lock_folder(folder.path))
            _checkpoint_to_resume(folder, resume=False)
        return Loop(request, job, policy, seen.observations, saved, folder, resources).run(pool)
