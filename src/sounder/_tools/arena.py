"""The environment in which saved runs are played, and the arguments that it gets."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sounder._envs import recording
from sounder._envs.source import resolve
from sounder._runs.config import is_plain
from sounder.errors import ConfigError

Configs = Sequence[tuple[str, Mapping[str, Any]]]
"""The configs of runs, each after the name by which a message calls it."""


class Arena(NamedTuple):
    """`env` and `kwargs` are as `evaluate` takes them, and `description` says both in words.

    The `notes` say which runs were trained on something else. `missing` are arguments that a run had and its folder
    could not record.
    """

    env: Any
    name: str
    kwargs: dict[str, Any]
    description: str
    notes: list[str]
    missing: list[str]


class _Recorded(NamedTuple):
    """A run's environment. `unrecorded` names its arguments if a config file could not hold them."""

    name: str
    is_code: bool
    kwargs: dict[str, Any]
    unrecorded: str

    def __str__(self) -> str:
        return f"{self.name} with {self.unrecorded or _describe(self.kwargs)}"


def _describe(kwargs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.60}" for name, value in kwargs.items()) or "no arguments"


def _recorded(config: Mapping[str, Any]) -> _Recorded | None:
    """Return the environment that a run trained in or, if it had none, the one that it was evaluated in."""
    for key in ("env", "eval_env"):
        if name := config.get(key) or config["code"].get(key):
            kwargs = recording.restored(config.get(f"{key}_kwargs", {}))
            return _Recorded(name, key not in config, kwargs, config["code"].get(f"{key}_kwargs", ""))
    return None


def _own_env(runs: Sequence[tuple[str, _Recorded]]) -> str:
    """Return the registered id that all the runs used. Code is never imported from a run folder."""
    advice = "Name the environment with env (--env)."
    if not runs:
        raise ConfigError(advice)
    first, env = runs[0]
    for label, each in runs:
        if each.is_code:
            raise ConfigError(f"{advice} {label} used your own code, {each.name}.")
        if each.name != env.name:
            raise ConfigError(f"{advice} {first} used {env.name}, and {label} used {each.name}.")
    return env.name


def _agreed(runs: Sequence[tuple[str, _Recorded]], settled: Mapping[str, Any]) -> dict[str, Any]:
    """Return the runs' arguments, other than those that are `settled`."""
    own = [(label, {k: v for k, v in each.kwargs.items() if k not in settled}) for label, each in runs]
    for label, kwargs in own[1:]:
        first, agreed = own[0]
        if names := [name for name in agreed | kwargs if agreed.get(name) != kwargs.get(name)]:
            one, other = ({name: each[name] for name in names if name in each} for each in (agreed, kwargs))
            raise ConfigError(
                f"The runs disagree about the environment's arguments: {first} had {_describe(one)}, and {label} "
                f"had {_describe(other)}. Give {', '.join(names)} in env_kwargs (--env-kwargs {names[0]}=VALUE)."
            )
    return own[0][1] if own else {}


def choose_arena(configs: Configs, env: Any, given: Mapping[str, Any] | None) -> Arena:
    """Return the arena for these runs. Their arguments go only to their own environment, under those `given`.

    If `given` is empty, and not None, the environment gets no arguments.
    """
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"env_kwargs must be a dict, not {given!r}.")
    runs = [(label, each) for label, config in configs if (each := _recorded(config))]
    env = _own_env(runs) if env is None else env
    source = resolve(env)

    def is_named(run: _Recorded) -> bool:
        return run.name.rpartition(":")[2] == source.name.rpartition(":")[2]

    def is_own(run: _Recorded) -> bool:
        return is_named(run) or (run.is_code and isinstance(env, str))  # Text can name one code in many ways.

    bound = env.keywords if isinstance(env, functools.partial) else {}
    kwargs, needed = dict(given or {}), list[str]()
    if source.given is not None and given != {}:
        kwargs = _agreed([(label, run) for label, run in runs if is_own(run)], bound | kwargs) | kwargs
        needed = [
            name for _, run in runs if is_named(run) and run.unrecorded for name in run.unrecorded.split(", ")
        ]
    used = bound | kwargs
    notes = [
        f"{label} was trained on {run}."
        for label, run in runs
        if not is_own(run) or run.unrecorded or not (is_plain(used) and run.kwargs == used)
    ]
    how = "as it was made" if source.given is None else f"with {_describe(used)}"
    missing = [name for name in dict.fromkeys(needed) if name not in used]
    return Arena(env, source.name, kwargs, f"{source.name} {how}", list(dict.fromkeys(notes)), missing)
