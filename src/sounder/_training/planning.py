"""Choosing the settings that a config leaves open: the algorithm's defaults, the limits, environments and workers."""

import dataclasses
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

from sounder._algorithms.ppo import PPO
from sounder._config import schema
from sounder._config.measure import Measure
from sounder._config.options import DEFAULT_STEPS, STOPS, Options
from sounder._config.schedules import Linear, functions_in
from sounder._learning.base import Algorithm, Asynchronous, overridden
from sounder._learning.declarations import Task
from sounder._rollout.mapping import PolicyMapping
from sounder._schemes.registry import scheme_of
from sounder._specs.interface import Interface
from sounder._training.config import Config
from sounder._training.policy_spec import PolicySpec
from sounder._workers import capacity
from sounder._workers.machine import require_memory, usable_cores
from sounder.errors import ConfigError

GRADIENT_STEPS = 20_000
"""The length of a run that has no environment, and is given no limit."""
_BYTES_TO_SHUFFLE = 16
_STEP_OVERHEAD, _COMPILED_STEP_OVERHEAD = 4e-6, 0.5e-6
_SIMULATION = 3e-6
"""About the seconds that a small network takes for one simulation of a search."""
_WORTH_STARTING = 1.0
"""Seconds of stepping below which starting workers takes longer than it saves."""
_WORTH_A_MESSAGE = 250e-6
"""Seconds of stepping in a worker's rollout below which handing it over costs more than it saves."""
_SLOWER_THAN_LEARNING = 200e-6
"""Seconds of a step below which cores are better spent on an update from replay."""


def _size(
    algorithm: Algorithm, options: Options, default_envs: int, step_seconds: float, compiled: bool
) -> tuple[int, int]:
    """Return the environments and workers. The workers may depend on a timing, but only where no result does."""
    scheme = scheme_of(algorithm)
    if step_seconds and (search := algorithm.search()):
        step_seconds = search.seconds or (search.simulations or 0) * (step_seconds + _SIMULATION)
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


def _fitted_to(size: int, config: Config) -> tuple[int, int]:
    """Return the environments and workers with which each worker has one vector of that fixed size."""
    options = config.options
    workers = options.workers or max(1, (options.envs or size) // size)
    if options.envs not in (None, workers * size):
        raise ConfigError(
            f"Each worker has one vector of {config.source.name}, which always holds {size} environments, so "
            f"envs={options.envs} cannot be. Leave envs out, or make it {size} times workers."
        )
    if isinstance(config.algorithm, Asynchronous) and config.algorithm.envs_per_update not in (None, size):
        raise ConfigError(
            f"A vector of {config.source.name} always holds {size} environments, which step together. Leave "
            f"envs_per_update out, or make it {size}."
        )
    return workers * size, workers


def learner_cores(algorithm: Algorithm, options: Options) -> int:
    """Return for how many cores the caller's learner splits its work, from the options as the user gave them."""
    if not scheme_of(algorithm).central:
        return 1
    return min(options.workers, os.cpu_count() or 1) if options.workers else usable_cores()


def suggested_workers(interface: Interface, step_seconds: float, compiled: bool = False) -> int:
    """Return the workers that a default run of PPO would choose on this machine."""
    seen = interface.observations
    task = Task(
        bool(seen.images), interface.actions.continuous, False, False, features=seen.distinct_features
    )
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
    """Refuse what the counts alone rule out."""
    buffers, epochs = algorithm._parallelism().buffers, algorithm.epochs_at_once()
    what = f"{buffers:,} buffers for each of {workers:,} workers"
    require_memory(buffers * workers * mmap.PAGESIZE, what, "Use fewer.")
    if epochs > 1:
        what = f"{epochs:,} epochs over {envs:,} environments and a rollout of {algorithm.rollout:,}"
        require_memory(_BYTES_TO_SHUFFLE * envs * algorithm.rollout * epochs, what, "Lower one of those.")


def task_of(policies: Sequence[PolicySpec], mapping: PolicyMapping, erratic_log: bool) -> Task:
    interfaces = [spec.architecture.interface for spec in policies]
    return Task(
        pixels=any(each.observations.images for each in interfaces),
        memory=any(spec.memory for spec in policies),
        own_model=bool(policies[0].architecture.own),
        game=len(mapping.agents) > 1,
        self_play=bool(mapping.self_play),
        hidden=bool(mapping.self_play and mapping.self_play.hidden),
        features=max(each.observations.distinct_features for each in interfaces),
        erratic_log=erratic_log,
        durations=bool(interfaces[0].duration),
        lists=any(each.observations.lists for each in interfaces),
        continuous_actions=max(each.actions.continuous for each in interfaces),
    )


def resolve(
    config: Config, given: Algorithm, task: Task, size: int | None, step_seconds: float, compiled: bool
) -> tuple[Algorithm, Options]:
    """Return the settings with all their values. `size` is that of every vector, if the simulator fixes it."""
    options = config.options
    _check(given, options)
    defaults, implied = overridden(given.defaults(task), schema.chosen(given)), dict[str, Any]()
    usual_steps = DEFAULT_STEPS if scheme_of(given).collects else GRADIENT_STEPS
    if all(vars(options)[stop] is None for stop in STOPS):
        implied["steps"] = usual_steps
    evaluates = config.eval_source or Measure.of(vars(options)).needs_evaluation
    if evaluates and options.eval_every is options.limits is None:  # Limits set a pace of their own.
        implied["eval_every"] = max(1, (options.steps or usual_steps) // 20)
    if size:
        implied["envs"], implied["workers"] = _fitted_to(size, config)
        if isinstance(given, Asynchronous):
            defaults["envs_per_update"] = size
    options = dataclasses.replace(options, **implied)
    algorithm = _with_defaults(given, defaults, options)
    envs, workers = _size(algorithm, options, defaults["envs"], step_seconds, compiled)
    if scheme_of(algorithm).in_step and options.envs is options.workers is given.rollout is None:
        kept = max(algorithm.rollout * defaults["envs"] // envs, algorithm.shortest_rollout)
        algorithm = dataclasses.replace(algorithm, rollout=min(algorithm.rollout, kept))
    _require_room(algorithm, envs, workers)
    return algorithm, dataclasses.replace(options, envs=envs, workers=workers)
