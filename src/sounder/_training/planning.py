"""From a request to a plan in which every setting has a value, and nothing is known to be impossible."""

import dataclasses
import math
from typing import Any, NamedTuple

from sounder._algorithms.base import Algorithm, Task
from sounder._algorithms.ppo import PPO
from sounder._config import schema
from sounder._config.options import DEFAULT_STEPS, STOPS, Options
from sounder._config.schedules import Linear
from sounder._envs.base import Placement
from sounder._envs.interface import Interface
from sounder._envs.opening import Probe, probe
from sounder._envs.source import Source
from sounder._models.architecture import Architecture
from sounder._seeding import derive
from sounder._training.request import Request
from sounder._workers import open_pool
from sounder._workers.machine import usable_cores
from sounder._workers.pool import Lost
from sounder.errors import ConfigError, WorkerError, _unknown

SCHEMES = ("synchronous", "distributed", "actor_learner", "hogwild")
_STEP_OVERHEAD = 4e-6
_WORTH_STARTING = 1.0
"""Seconds of stepping below which starting workers takes longer than it saves."""
_WORTH_A_MESSAGE = 250e-6
"""Seconds of stepping in a worker's rollout below which handing it over costs more than it saves."""
_MOST_HOGWILD_WORKERS = 8


class Plan(NamedTuple):
    """The request with its defaults filled in, what the first environment showed, the network and its path."""

    request: Request
    probe: Probe
    architecture: Architecture
    compiled: bool


class _Prober:
    def __init__(self, source: Source, placement: Placement, timed: bool) -> None:
        self._arguments = source, placement, timed

    def look(self) -> Probe:
        return probe(*self._arguments)

    def close(self) -> None: ...


def look_at(source: Source, options: Options) -> Probe:
    """Open one environment: here, or in a process of its own if it is allowed only so long."""
    restart, watched = options.on_env_error == "restart", options.step_timeout is not None
    placement = Placement(range(1), derive(options.seed, "probe"), "probe", None, restart, watched)
    prober = _Prober(source, placement, timed=options.workers is None and not watched)
    with open_pool("local", 1, timeout=options.step_timeout) as pool:
        for _ in range(options.max_restarts + 1):
            pool.start(0, lambda: prober)
            pool.submit(0, "look")
            while (event := pool.receive(1.0)) is None:
                pass
            if not isinstance(event, Lost):
                return event.value
            reason = event.reason
        raise WorkerError(f"The first environment of {source.name} {reason}")


def _crew_size(
    algorithm: Any, options: Options, defaults: dict[str, Any], step_seconds: float
) -> tuple[int, int]:
    """Environments and workers. The size of a batch never depends on the machine."""
    hogwild = algorithm.scheme == "hogwild"
    group = (getattr(algorithm, "envs_per_update", None) or 1) if hogwild else 1
    envs, workers = options.envs or defaults["envs"], options.workers
    if workers is None:
        workers = min(
            usable_cores(), _MOST_HOGWILD_WORKERS if hogwild and not options.envs else max(1, envs // group)
        )
        # How the work is split changes a distributed result, so there it must not depend on a timing.
        if algorithm.scheme != "distributed" and options.backend == "local" and step_seconds:
            seconds = step_seconds + _STEP_OVERHEAD
            if min((options.steps or math.inf) * seconds, options.seconds or math.inf) < _WORTH_STARTING:
                workers = 1
            elif not hogwild:
                workers = max(1, min(workers, round(algorithm.rollout * envs * seconds / _WORTH_A_MESSAGE)))
    envs = options.envs or max(envs, workers * group)
    if workers > envs:
        raise ConfigError(f"workers={workers} is more than envs={envs}. Every worker needs an environment.")
    return envs, workers


def suggested_workers(interface: Interface, step_seconds: float) -> int:
    """What a default run of PPO would choose on this machine."""
    task = Task(bool(interface.observations.images), bool(interface.actions.continuous), False, False)
    options, defaults = Options(steps=DEFAULT_STEPS), PPO().defaults(task)
    return _crew_size(_with_defaults(PPO(), defaults, options), options, defaults, step_seconds)[1]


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
        chosen[name] = value
    return dataclasses.replace(algorithm, **chosen)


def _check_path(request: Request, architecture: Architecture) -> bool:
    """Whether the learner will be compiled."""
    options, scheme = request.options, request.algorithm.scheme
    if options.device != "cpu":
        from sounder._models.autograd import check_device

        if scheme in ("hogwild", "distributed"):
            raise ConfigError(
                f"device={options.device!r} is for a central learner, and here every worker computes gradients "
                "on its CPU. Use ppo, a2c, impala or appo."
            )
        check_device(options.device)
    obstacle = architecture.why_not_compiled
    obstacle = obstacle or ("extra_loss needs autograd" if request.extra_loss else None)
    obstacle = obstacle or (f"it is to run on {options.device}" if options.device != "cpu" else None)
    if options.compiled and obstacle:
        raise ConfigError(f"compiled=True, but the model cannot be compiled: {obstacle}.")
    return options.compiled is not False and not obstacle


def plan(request: Request, seen: Probe, architecture: Architecture) -> Plan:
    options, algorithm = request.options, request.algorithm
    if algorithm.scheme not in SCHEMES:
        raise _unknown("scheme", algorithm.scheme, SCHEMES)
    if all(getattr(options, stop) is None for stop in STOPS):
        options = dataclasses.replace(options, steps=DEFAULT_STEPS)
    if request.eval_source and options.eval_every is None:
        options = dataclasses.replace(options, eval_every=max(1, (options.steps or DEFAULT_STEPS) // 20))
    if quorum := getattr(algorithm, "quorum", None):
        if options.workers is None:
            raise ConfigError("quorum needs workers to be set, so that it means the same on every machine.")
        if quorum > options.workers:
            raise ConfigError(f"quorum={quorum} is more than workers={options.workers}.")
    compiled = _check_path(request, architecture)

    interface = architecture.interface
    images, continuous = bool(interface.observations.images), bool(interface.actions.continuous)
    defaults = algorithm.defaults(
        Task(images, continuous, architecture.state > 0, architecture.has_user_code)
    )
    algorithm = _with_defaults(algorithm, defaults, options)
    envs, workers = _crew_size(algorithm, options, defaults, seen.step_seconds)
    options = dataclasses.replace(options, envs=envs, workers=workers)
    return Plan(
        dataclasses.replace(request, algorithm=algorithm, options=options), seen, architecture, compiled
    )
