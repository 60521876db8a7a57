"""What the user asked for. Nothing changes it, and `plan.py` resolves it once."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sounder import _shared_values
from sounder._algorithms import registry
from sounder._config.measure import Measure
from sounder._config.options import Options
from sounder._config.self_play import SelfPlay, read_self_play
from sounder._config.track import split_trackers
from sounder._envs.source import Source, for_evaluation, resolve
from sounder._learning.base import Algorithm, OffPolicy
from sounder._models.architecture import has_own_module
from sounder._runs.folder import RunFolder
from sounder._schemes.registry import scheme_of
from sounder._shared_values import SharedValue
from sounder._training.saved_policies import Partial, SavedPolicies, read_init
from sounder.errors import ConfigError, _require_pytorch

NO_ENV = Source(lambda: None, "a log", is_code=False)
"""The source of a run with no environment. It is never opened."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """The arguments of `train`, checked and in one form each. A setting that was left out is still None."""

    source: Source
    """It is `NO_ENV` for an algorithm that collects nothing."""
    algorithm: Algorithm
    options: Options
    """The settings that a flag or a file can hold."""
    model: Any
    init: SavedPolicies | None
    partial: bool
    """Whether to take only as much of `init` as fits."""
    policies: Any
    self_play: SelfPlay | None
    eval_source: Source | None
    eval_kwargs: Mapping[str, Any] | None
    """These are as they were given. With None, `eval_source` may have the arguments of `source`."""
    shared: dict[str, SharedValue]
    on_update: tuple[Callable[[Any], Any], ...]
    extra_loss: Callable[[Any], Any] | None
    teacher: Any
    data: Any
    """A log in any form, or a teacher that is one, which the plan reads once it knows the spaces."""
    trackers: tuple[Any, ...]
    """These are the user's own objects. Trackers with names are among the options."""
    folder: RunFolder | None
    resume: bool
    progress: bool


def read_config(
    env: Any,
    algo: Any = "ppo",
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    model: Any = None,
    init: Any = None,
    policies: Any = None,
    self_play: Any = False,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    shared: Any = None,
    on_update: Any = None,
    extra_loss: Any = None,
    teacher: Any = None,
    data: Any = None,
    track: Any = None,
    out: Any = None,
    resume: Any = None,
    progress: bool = True,
    **options: Any,
) -> Config:
    """Return the config for these arguments of `train`, and for a `teacher`."""
    if resume not in (None, False, "auto") or (resume and out is None):
        raise ConfigError("resume must be None, or 'auto' together with out.")
    if extra_loss is not None and not callable(extra_loss):
        raise ConfigError(f"extra_loss must be a function, not {extra_loss!r}.")
    tracker_names, trackers = split_trackers(track)
    algorithm, settings = registry.resolve(algo), Options(track=tracker_names, **options)
    if extra_loss or has_own_module(model) or settings.compiled is False or settings.device != "cpu":
        _require_pytorch()
    start = None if init is None else read_init(init)
    has_log = data is not None or not (teacher is None or can_be_asked(teacher))
    if settings.duration and (has_log or not scheme_of(algorithm).collects):
        raise ConfigError(
            "duration needs the time that each step took, which a log does not hold. Learn from the log without it, "
            "and then go on in the environment alone: train(env, init=run.agent, duration=...)."
        )
    if scheme_of(algorithm).collects:
        _require_use_of_log(algorithm, env, data)
        source = resolve(env, env_kwargs, start.first.state.get("agent", {}).get("atari") if start else None)
    else:
        source, data = NO_ENV, only_log(algorithm, env, data)
        _require_nothing_to_collect(settings, env_kwargs, eval_env)
    return Config(
        source=source,
        algorithm=algorithm,
        options=settings,
        model=model,
        init=start,
        partial=isinstance(init, Partial) or _leaves_its_log(start, algorithm),
        policies=policies,
        self_play=read_self_play(self_play),
        eval_source=for_evaluation(source, eval_env, eval_env_kwargs),
        eval_kwargs=eval_env_kwargs,
        shared=_shared_values.by_name(shared),
        on_update=_read_hooks(on_update),
        extra_loss=extra_loss,
        teacher=teacher,
        data=data if teacher is None or can_be_asked(teacher) else teacher,
        trackers=trackers,
        folder=None if out is None else RunFolder(out),
        resume=bool(resume),
        progress=progress is not False,
    )


def can_be_asked(teacher: Any) -> bool:
    """Return whether a teacher is a function, an agent or a planner, and not demonstrations."""
    return hasattr(teacher, "_policy") or callable(teacher)


def _leaves_its_log(start: SavedPolicies | None, algorithm: Algorithm) -> bool:
    """Return whether replay goes on from an offline agent, whose spaces may be only as wide as its log showed."""
    return start is not None and start.is_offline and isinstance(algorithm, OffPolicy)


def _require_use_of_log(algorithm: Algorithm, env: Any, data: Any) -> None:
    """Refuse a log that an algorithm which learns in an environment cannot use."""
    name = registry.name_of(algorithm)
    if hasattr(env, "_encoded"):  # It is a Dataset, whose module would load the kernels too early.
        raise ConfigError(
            f"{name} learns in an environment, and this is a log. To learn from a log alone, name 'iql', 'td3+bc' or "
            "'bc', as in train(data, 'iql')."
        )
    if data is not None and algorithm.search():
        raise ConfigError(f"{name} learns from its own searches, which a log does not hold. Leave data out.")
    if data is not None and not isinstance(algorithm, OffPolicy):
        raise ConfigError(
            f"{name} cannot learn from data, which only an algorithm that replays steps can. Use sac, td3 or dqn."
        )


def only_log(algorithm: Algorithm, env: Any, data: Any) -> Any:
    """Return the log of an algorithm that needs no environment. It is given in the place of one, or as `data`."""
    name, log = registry.name_of(algorithm), data if env is None else env
    is_name = isinstance(log, str) and not os.path.exists(os.path.expanduser(log))
    if env is not None and data is not None:
        raise ConfigError(
            f"{name} learns from a log alone, so pass that first: train(data, {name!r}). To score the agent in an "
            "environment meanwhile, add eval_env."
        )
    if log is None or is_name or callable(log) or hasattr(log, "reset") or isinstance(log, Source):
        raise ConfigError(
            f"{name} learns from a log, and {log!r:.80} is neither a Dataset nor a file that holds one. To make a "
            "log in an environment, use sounder.record."
        )
    return log


def _require_nothing_to_collect(options: Options, env_kwargs: Any, eval_env: Any) -> None:
    asked = {
        "target": options.target is not None,
        "envs": (options.envs or 1) > 1,
        "workers": (options.workers or 1) > 1,
        "backend": options.backend != "local",
        "env_kwargs": env_kwargs,
    }
    for name in filter(asked.get, asked):
        raise ConfigError(f"{name} needs an environment to train in, and this run has none.")
    if options.limits:
        raise ConfigError(
            "Limits are kept in an environment, and this run has none. Learn from the log without them, and then go on "
            "with train(env, 'sac', init=run.agent, data=data, limits=...)."
        )
    if eval_env is None and (options.eval_every or Measure.of(vars(options)).needs_evaluation):
        raise ConfigError("This run has no environment to be evaluated in. Pass eval_env.")


def _read_hooks(given: Any) -> tuple[Callable[[Any], Any], ...]:
    if given is None:
        return ()
    hooks = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, hooks)):
        raise ConfigError(f"on_update must be a function or a list of functions, not {given!r}.")
    return hooks
