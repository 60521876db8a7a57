"""Starting a run: claim its folder, find its first weights, start the workers.

The kernels take most of a second to load, so the modules that need them are imported only once the
workers have been told to do the same.
"""

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Any

from sounder import _shared_values
from sounder._config import schema
from sounder._envs.interface import Interface
from sounder._envs.opening import Probe
from sounder._imports import without_collection
from sounder._networks.architecture import Architecture, architecture_for
from sounder._networks.model import Model
from sounder._process import streams
from sounder._process.save_signal import SaveSignal
from sounder._runs import checkpoints, files
from sounder._runs.checkpoints import Saved
from sounder._runs.folder import RunFolder
from sounder._seeding import derive
from sounder._shared_values import SharedValue
from sounder._training import planning, resuming
from sounder._training.request import Request
from sounder._workers import open_pool
from sounder._workers.machine import require_memory, usable_memory
from sounder._workers.pool import Pool
from sounder.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from sounder._agent.policy import Policy
    from sounder._networks.network import Network
    from sounder._training.results import Run

_WORKER_MODULES = ("sounder._schemes.actor", "sounder._kernels.jit:load_kernels")
_WORKER_BYTES, _ENV_BYTES = 70e6, 4e3
"""Lower bounds on the private memory of a worker and of an environment."""


def read_saved(path: Any, checkpoint: str | int = "latest") -> Saved:
    """From a run folder, one of its checkpoints, or a saved agent."""
    try:
        folder = RunFolder(path)
    except TypeError:
        raise ConfigError(f"Expected the path of a run folder or a saved agent, not {path!r}.") from None
    if not folder.path.exists():
        raise CheckpointError(f"There is no run folder or saved agent at {folder.path}.")
    if folder.path.is_file() or checkpoints.is_checkpoint(folder.path):
        return checkpoints.read(folder.path, usable_memory())
    return folder.read_checkpoint(checkpoint, usable_memory())


def _inherit(saved: Saved, request: Request, interface: Interface, resumed: bool) -> "Policy":
    """The saved policy, if it suits this request, with the settings that can be changed in it."""
    from sounder._agent.policy import Policy

    policy = Policy.from_saved(saved, request.model, request.shared, request.options.compiled is not False)
    old = policy.architecture
    if problem := old.interface.mismatch(interface):
        raise ConfigError(f"The saved agent cannot go on in {request.source.name}: {problem}.")
    if old.q_values != request.algorithm._learns_q_values:
        raise ConfigError(
            "n-step Q and the policy-gradient algorithms cannot start from each other's agents."
        )
    if old.model and request.model is not None and not (callable(request.model) and old.own):
        wanted = architecture_for(
            old.interface, request.model, q_values=old.q_values, activation=old.model.activation or "tanh"
        ).model
        if not wanted or dataclasses.replace(wanted, log_std=old.model.log_std) != old.model:
            raise ConfigError(f"The saved agent's model is {old.model}, not {wanted or 'your own network'}.")
        if "log_std" in schema.chosen(request.model) and wanted.log_std != old.model.log_std:
            if resumed:
                raise ConfigError(
                    f"This run began with log_std={old.model.log_std:g}, and has been learning its deviation. "
                    "To set another, train with init=."
                )
            _set_log_std(policy, wanted)
    if request.algorithm.normalize_observations not in (None, policy.scaling.normalise):
        raise ConfigError(f"The saved agent needs normalize_observations={policy.scaling.normalise}.")
    if request.algorithm.normalize_rewards is False:
        policy.scaling.reward[:] = 1
    return policy


def _set_log_std(policy: "Policy", model: Model) -> None:
    architecture = dataclasses.replace(policy.architecture, model=model)
    policy.network = dataclasses.replace(policy.network, architecture=architecture)
    if architecture.interface.actions.continuous:
        policy.network.graph.layout.views(policy.weights)["log_std"][:] = model.log_std


def _inherit_values(saved: Saved, values: dict[str, SharedValue], resumed: bool) -> None:
    """A new run takes only what the agent's run had set, and only for a value that the user has not."""
    from sounder._agent.policy import saved_values

    taken = {
        name: snapshot
        for name, snapshot in saved_values(saved).items()
        if name in values and (resumed or (snapshot.version and not values[name].version))
    }
    _shared_values.restore(values, taken)


def _new_architecture(request: Request, seen: Probe) -> Architecture:
    algorithm, interface = request.algorithm, seen.interface
    activation = algorithm._continuous_activation if interface.actions.continuous else "tanh"
    architecture = architecture_for(
        interface, request.model, q_values=algorithm._learns_q_values, activation=activation
    )
    if architecture.own:
        architecture.own.seed = derive(request.options.seed, "weights")
        architecture.own.examples = seen.observations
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


def launch(request: Request, folder: RunFolder | None, resume: bool, init: Saved | None) -> "Run":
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
            _inherit_values(start, request.shared, resumed=bool(saved))
        seen = planning.look_at(request)
        policy = _inherit(start, request, seen.interface, resumed=bool(saved)) if start else None
        if policy:
            algorithm = dataclasses.replace(
                request.algorithm, normalize_observations=policy.scaling.normalise
            )
            request = dataclasses.replace(request, algorithm=algorithm)
        architecture = policy.architecture if policy else _new_architecture(request, seen)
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
        return Loop(request, job, policy, saved, folder, resources).run(pool)
