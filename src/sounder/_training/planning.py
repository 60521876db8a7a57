"""From a request to one in which every setting has a value, and nothing is known to be impossible."""

import contextlib
import dataclasses
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

from sounder import _shared_values
from sounder._algorithms.base import Algorithm, Asynchronous, Task
from sounder._algorithms.ppo import PPO
from sounder._config import schema
from sounder._config.options import DEFAULT_STEPS, STOPS, Options
from sounder._config.schedules import Linear, functions_in
from sounder._envs.base import Placement
from sounder._envs.probing import Probe, probe
from sounder._models.architecture import Architecture, has_own_module
from sounder._schemes.registry import scheme_of
from sounder._seeding import derive
from sounder._specs.interface import Interface
from sounder._training.request import Request
from sounder._workers import capacity, open_pool
from sounder._workers.machine import require_memory, usable_cores
from sounder._workers.pool import Lost
from sounder.errors import ConfigError, EnvError, WorkerError

_BYTES_TO_SHUFFLE = 16
_STEP_OVERHEAD, _COMPILED_STEP_OVERHEAD = 4e-6, 0.5e-6
_WORTH_STARTING = 1.0
"""Seconds of stepping below which starting workers takes longer than it saves."""
_WORTH_A_MESSAGE = 250e-6
"""Seconds of stepping in a worker's rollout below which handing it over costs more than it saves."""
_SLOWER_THAN_LEARNING = 200e-6
"""Seconds of a step below which cores are better spent on an update from replay."""


class _Prober:
    def __init__(self, request: Request, placement: Placement, timed: bool) -> None:
        self._arguments = (
            request.source,
            placement,
            timed,
            has_own_module(request.model) or scheme_of(request.algorithm).replays,
            request.algorithm.central_critic,
        )
        self._share = (request.options.envs or 1) // (request.options.workers or 1)
        self._values = _shared_values.snapshots(request.shared)

    def look(self) -> Probe:
        with _shared_values.showing(self._values):
            try:
                return probe(*self._arguments)
            except EnvError:
                source, placement, *rest = self._arguments
                if (
                    source.vectorized and not source.atari and self._share > 1
                ):  # It may allow only its own size.
                    with contextlib.suppress(EnvError):
                        return probe(
                            source, dataclasses.replace(placement, indices=range(self._share)), *rest
                        )
                raise

    def close(self) -> None: ...


def look_at(request: Request) -> Probe:
    """Open one environment: here, or in a process of its own if it is allowed only so long."""
    options = request.options
    restart, watched = options.on_env_error == "restart", options.step_timeout is not None
    placement = Placement(range(1), derive(options.seed, "probe"), "probe", None, restart, watched)
    prober = _Prober(request, placement, timed=options.workers is None and not watched)
    with open_pool("local", 1, timeout=options.step_timeout) as pool:
        for _ in range(options.max_restarts + 1):
            pool.start(0, lambda: prober)
            pool.submit(0, "look")
            while (event := pool.receive(1.0)) is None:
                pass
            if not isinstance(event, Lost):
                return event.value
            reason = event.reason
        raise WorkerError(f"The first environment of {request.source.name} {reason}")


def _size(
    algorithm: Algorithm, options: Options, default_envs: int, step_seconds: float, compiled: bool
) -> tuple[int, int]:
    """Environments and workers. Only the workers may depend on a timing, and only where no result depends on them."""
    scheme = scheme_of(algorithm)
    independent = not (scheme.in_step or scheme.central)
    group = (algorithm._parallelism().envs_per_update or 1) if independent else 1
    workers = options.workers or capacity(options.backend, options.address, options.cpus_per_worker)
    if scheme.replays and options.workers is None:  # More environments would put off the ends of episodes.
        slow = options.backend != "local" or not 0 < step_seconds < _SLOWER_THAN_LEARNING
        workers = min(workers, options.envs or default_envs) if slow else 1
    envs = options.envs or max(default_envs, workers * group)
    if options.workers is None:
        workers = min(workers, max(1, envs // group))
        if (scheme.central or independent) and options.backend == "local" and step_seconds:
            seconds = step_seconds + (
                _COMPILED_STEP_OVERHEAD if compiled and scheme.central else _STEP_OVERHEAD
            )
            if min((options.steps or math.inf) * seconds, options.seconds or math.inf) < _WORTH_STARTING:
                workers = 1
            elif not independent:
                workers = max(1, min(workers, round(algorithm.rollout * envs * seconds / _WORTH_A_MESSAGE)))
        if independent:
            envs = options.envs or max(default_envs, workers * group)
    if workers > envs:
        raise ConfigError(f"workers={workers} is more than envs={envs}. Every worker needs an environment.")
    return envs, workers


def _fitted_to(size: int, request: Request, options: Options) -> Options:
    """Return the options under which each worker has one vector of that fixed size."""
    workers = options.workers or max(1, (options.envs or size) // size)
    if options.envs not in (None, workers * size):
        raise ConfigError(
            f"Each worker has one vector of {request.source.name}, which always holds {size} environments, so "
            f"envs={options.envs} cannot be. Leave envs out, or make it {size} times workers."
        )
    if isinstance(request.algorithm, Asynchronous) and request.algorithm.envs_per_update not in (None, size):
        raise ConfigError(
            f"A vector of {request.source.name} always holds {size} environments, which step together. Leave "
            f"envs_per_update out, or make it {size}."
        )
    return dataclasses.replace(options, envs=workers * size, workers=workers)


def learner_cores(algorithm: Algorithm, options: Options) -> int:
    """For how many cores the caller's learner splits its work, from the options as the user gave them."""
    if not scheme_of(algorithm).central:
        return 1
    return min(options.workers, os.cpu_count() or 1) if options.workers else usable_cores()


def suggested_workers(interface: Interface, step_seconds: float, compiled: bool = False) -> int:
    """What a default run of PPO would choose on this machine."""
    seen = interface.observations
    task = Task(bool(seen.images), bool(interface.actions.continuous), False, False, features=seen.features)
    options, defaults = Options(steps=DEFAULT_STEPS), PPO().defaults(task)
    algorithm = _with_defaults(PPO(), defaults, options)
    return _size(algorithm, options, defaults["envs"], step_seconds, compiled)[1]


def _with_defaults(algorithm: Algorithm, defaults: dict[str, Any], options: Options) -> Algorithm:
    has_span = options.steps is not None or options.seconds is not None
    chosen: dict[str, Any] = {}
    for name in schema.names(algorithm):
        given = getattr(algorithm, name)
        value = defaults.get(name) if given is None else given
        if isinstance(value, Linear) and not (has_span or value.over):
            if given is not None:
                raise ConfigError(
                    f"The schedule of {name} has nothing to span. Give it over=, or set steps or seconds."
                )
            value = value.start
        if name in functions_in(algorithm) and not has_span:
            raise ConfigError(f"The schedule of {name} has nothing to span. Set steps or seconds.")
        chosen[name] = value
    return dataclasses.replace(algorithm, **chosen)


def _check(algorithm: Algorithm, options: Options) -> None:
    if options.device != "cpu":
        from sounder._compiler.engines.pytorch.engine import check_device

        if not scheme_of(algorithm).central:
            raise ConfigError(
                f"device={options.device!r} is for a central learner, and here every worker computes gradients "
                "on its CPU. Use ppo, a2c, impala, appo, sac, td3 or dqn."
            )
        check_device(options.device)
    if quorum := algorithm._parallelism().quorum:
        if options.workers is None:
            raise ConfigError("quorum needs workers to be set, so that it means the same on every machine.")
        if quorum > options.workers:
            raise ConfigError(f"quorum={quorum} is more than workers={options.workers}.")


def _require_room(algorithm: Algorithm, envs: int, workers: int) -> None:
    """For what the counts alone rule out."""
    buffers, epochs = algorithm._parallelism().buffers, algorithm._epochs_at_once()
    what = f"{buffers:,} buffers for each of {workers:,} workers"
    require_memory(buffers * workers * mmap.PAGESIZE, what, "Use fewer.")
    if epochs > 1:
        what = f"{epochs:,} epochs over {envs:,} environments and a rollout of {algorithm.rollout:,}"
        require_memory(_BYTES_TO_SHUFFLE * envs * algorithm.rollout * epochs, what, "Lower one of those.")


def resolve(
    request: Request, architectures: Sequence[Architecture], memory: bool, step_seconds: float
) -> Request:
    options, given = request.options, request.algorithm
    _check(given, options)
    if request.extra_loss and scheme_of(given).replays:
        raise ConfigError(
            "extra_loss reads a rollout's advantages and returns, and replayed steps have none. Use ppo or another "
            "policy-gradient algorithm."
        )
    if all(vars(options)[stop] is None for stop in STOPS):
        options = dataclasses.replace(options, steps=DEFAULT_STEPS)
    if options.eval_every is None and (request.eval_source or request.measure.needs_evaluation):
        options = dataclasses.replace(options, eval_every=max(1, (options.steps or DEFAULT_STEPS) // 20))
    images = any(each.interface.observations.images for each in architectures)
    continuous, own = (
        any(each.interface.actions.continuous for each in architectures),
        bool(architectures[0].own),
    )
    game = bool(request.cast and len(request.cast.agents) > 1)
    features = max(each.interface.observations.features for each in architectures)
    defaults = given.defaults(Task(images, continuous, memory, own, game, bool(request.self_play), features))
    if size := request.source.size:
        options = _fitted_to(size, request, options)
        defaults |= {"envs_per_update": size} if isinstance(given, Asynchronous) else {}
    algorithm = _with_defaults(given, defaults, options)
    envs, workers = _size(algorithm, options, defaults["envs"], step_seconds, request.env_is_compiled)
    if scheme_of(algorithm).in_step and options.envs is options.workers is given.rollout is None:
        kept = max(algorithm.rollout * defaults["envs"] // envs, algorithm._shortest_rollout)
        algorithm = dataclasses.replace(algorithm, rollout=min(algorithm.rollout, kept))
    _require_room(algorithm, envs, workers)
    return dataclasses.replace(
        request, algorithm=algorithm, options=dataclasses.replace(options, envs=envs, workers=workers)
    )
