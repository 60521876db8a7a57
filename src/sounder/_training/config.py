"""What the user asked for. Nothing changes it, and `plan.py` resolves it once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sounder import _shared_values
from sounder._algorithms import registry
from sounder._config.measure import Measure
from sounder._config.options import Options
from sounder._config.self_play import SelfPlay, read_self_play
from sounder._config.track import split_trackers
from sounder._envs.source import Source, for_evaluation, resolve
from sounder._learning.base import Algorithm
from sounder._models.architecture import has_own_module
from sounder._runs.folder import RunFolder
from sounder._schemes.registry import scheme_of
from sounder._shared_values import SharedValue
from sounder._training.saved_policies import Partial, SavedPolicies, read_init
from sounder.errors import ConfigError, _require_pytorch

NO_ENV = Source(lambda: None, "demonstrations", is_code=False)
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
    observation_space: Any
    action_space: Any
    """These two are for a run with no environment. With None, its demonstrations tell."""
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
    observation_space: Any = None,
    action_space: Any = None,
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
    if scheme_of(algorithm).collects:
        source = resolve(env, env_kwargs, start.first.state.get("agent", {}).get("atari") if start else None)
    else:
        source = NO_ENV
        _require_nothing_to_collect(settings, env_kwargs, eval_env)
    return Config(
        source=source,
        algorithm=algorithm,
        options=settings,
        model=model,
        init=start,
        partial=isinstance(init, Partial),
        policies=policies,
        self_play=read_self_play(self_play),
        eval_source=for_evaluation(source, eval_env, eval_env_kwargs),
        eval_kwargs=eval_env_kwargs,
        shared=_shared_values.by_name(shared),
        on_update=_read_hooks(on_update),
        extra_loss=extra_loss,
        teacher=list(teacher) if isinstance(teacher, Iterator) and not callable(teacher) else teacher,
        observation_space=observation_space,
        action_space=action_space,
        trackers=trackers,
        folder=None if out is None else RunFolder(out),
        resume=bool(resume),
        progress=progress is not False,
    )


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
    if eval_env is None and (options.eval_every or Measure.of(vars(options)).needs_evaluation):
        raise ConfigError("This run has no environment to be evaluated in. Pass eval_env.")


def _read_hooks(given: Any) -> tuple[Callable[[Any], Any], ...]:
    if given is None:
        return ()
    hooks = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(map(callable, hooks)):
        raise ConfigError(f"on_update must be a function or a list of functions, not {given!r}.")
    return hooks
