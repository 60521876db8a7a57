"""Finding an id in Gymnasium's registry, or PettingZoo's. Each is imported only then."""

import contextlib
import dataclasses
import importlib.util
import re
from types import SimpleNamespace
from typing import Any

from sounder.errors import ConfigError, _import_extra, _nearest

_VERSION = re.compile(r"-v\d+$")
_PACKAGES = {
    "minigrid": "minigrid",
    "mpe": "mpe2",
    "babyai": "minigrid",
    "fetch": "gymnasium_robotics",
    "highway": "highway_env",
    "panda": "panda_gym",
}
"""The packages that register some well-known ids, by how the id begins."""
_GAMES = ("classic/", "mpe/", "sisl/", "butterfly/", "atari/")


def is_spec(value: Any) -> bool:
    return type(value).__name__ == "EnvSpec"


def is_atari(spec: Any) -> bool:
    """Return whether it is ale-py's own class. A subclass may have changed anything."""
    maker = spec.entry_point
    return (maker if isinstance(maker, str) else str(getattr(maker, "__module__", ""))).startswith("ale_py")


def registered(env_id: str) -> Any:
    """Return the spec of an id or, as in Gymnasium, of its latest version if it names none; or None."""
    import gymnasium

    versions = [spec for known, spec in gymnasium.registry.items() if _VERSION.sub("", known) == env_id]
    return gymnasium.registry.get(env_id) or max(versions, key=lambda spec: spec.version or 0, default=None)


def find(env_id: str, imported: str | None = None) -> Any:
    """`imported` is the module that was named as registering it."""
    if registered(env_id) is None:
        if env_id.startswith("sounder/"):
            import sounder.tasks  # noqa: F401
        elif env_id.startswith("ALE/") or "NoFrameskip" in env_id:
            _import_extra("ale_py", "atari")
        else:
            with contextlib.suppress(ImportError):
                import ale_py  # noqa: F401
    if (spec := registered(env_id)) is None:
        raise ConfigError(f"Unknown environment {env_id!r}. {_hint(env_id, imported)}")
    return spec


def game(env_id: str) -> Any:
    """Return the spec of a bundled game, or of one in PettingZoo's registry, parallel if it can be; or None."""
    if env_id.startswith("sounder/"):
        from sounder import tasks

        known = _VERSION.sub("", env_id) + "-v0"
        is_bundled = known in tasks._GAMES and known.startswith(env_id)
        return SimpleNamespace(id=known, make=tasks._GAMES[known]) if is_bundled else None
    if env_id.startswith("ALE/") or registered(env_id) or not importlib.util.find_spec("pettingzoo"):
        return None
    import pettingzoo

    if env_id.startswith("mpe/"):
        with contextlib.suppress(ImportError):
            import mpe2  # noqa: F401
    for kind in ("parallel", "aec"):
        with contextlib.suppress(pettingzoo.env_registry.exceptions.PettingZooRegistryError):
            return pettingzoo.spec(kind, env_id)
    return None


def entry_point(spec: Any) -> Any:
    from gymnasium.envs.registration import load_env_creator

    if "mujoco" in str(spec.entry_point):
        _import_extra("mujoco", "mujoco")
    return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def portable(spec: Any) -> Any:
    """Return a spec for a worker, which has neither this registry nor this `__main__`, and resets at once."""
    return dataclasses.replace(spec, entry_point=entry_point(spec), order_enforce=False)


def _hint(env_id: str, imported: str | None) -> str:
    import gymnasium

    names = {_VERSION.sub("", known) for known in gymnasium.registry}
    name = _VERSION.sub("", env_id)
    close = _nearest(name, sorted(names), least=0.85) or next(
        (known for known in sorted(names) if known.rpartition("/")[2].lower() == name.lower()), None
    )
    if close:
        same_version = close + env_id[len(name) :]
        return f"Did you mean {(registered(same_version) or registered(close)).id!r}?"
    if env_id.startswith("sounder/"):
        from sounder import tasks

        if known := _nearest(env_id, tasks._GAMES, least=0.85):
            return f"Did you mean {known!r}?"
    if env_id.startswith(_GAMES) and (
        known := _nearest(env_id, _import_extra("pettingzoo", "pettingzoo").aec_registry)
    ):
        return f"Did you mean {known!r}?"
    if imported:
        return f"Importing {imported!r} did not register it."
    word = re.split(r"[/-]", env_id)[0].lower()
    package = next((known for start, known in _PACKAGES.items() if word.startswith(start)), None)
    if package is None and word.isidentifier():
        with contextlib.suppress(ValueError):
            package = word if importlib.util.find_spec(word) else None
    return f"If a package registers it, name that too, as in '{package or 'package'}:{env_id}'."
