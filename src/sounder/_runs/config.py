"""Config files: TOML in, TOML out. Nothing here imports what a file names."""

import importlib.metadata
import platform
import re
import sys
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from sounder._config import schema
from sounder._config.self_play import SelfPlay
from sounder._config.track import read_names
from sounder._runs import checkpoints, files
from sounder._version import __version__
from sounder.errors import CheckpointError, ConfigError

TABLES = ("algo", "model", "atari", "env_kwargs", "data_kwargs", "policies", "self_play", "code", "versions")
_EVAL_KWARGS = "eval_env_kwargs"
"""Empty, this table means no arguments. Absent, it means those of the training environment."""
_RECORDED_PACKAGES = ("gymnasium", "numpy", "numba", "torch", "mujoco", "ale_py", "ray")


def read(path: Path) -> dict[str, Any]:
    """A config with every table present. Keys may be spelt with hyphens, as flags are."""
    try:
        text = files.read_text(path).replace("\r\n", "\n").replace("\r", "\n")
        config = _underscored(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}{_bad_line(text, error)}.") from None
    except CheckpointError as error:
        raise ConfigError(str(error)) from None
    if not text.strip():
        raise ConfigError(f"{path} is empty.")
    checkpoints.require_known_format(config.pop("format", checkpoints.FORMAT), path)
    if isinstance(config.get("algo"), str):
        config["algo"] = {"name": config["algo"]}
    if isinstance(config.get("self_play"), bool):
        config["self_play"] = vars(SelfPlay()) if config["self_play"] else {}
    if config.pop("tensorboard", False):  # Older files have this flag beside `track`.
        names = schema.read("track", read_names, config.get("track", ()))
        config["track"] = list(dict.fromkeys([*names, "tensorboard"]))
    for table in (*TABLES, *config.keys() & {_EVAL_KWARGS}):
        if not isinstance(config.setdefault(table, {}), dict):
            raise ConfigError(f"In {path}, {table} must be a table, written [{table}].")
        if table not in ("env_kwargs", "policies", _EVAL_KWARGS):
            config[table] = _underscored(config[table])
    for value in (*map(config.get, ("env", "eval_env", "encoder")), config["model"].get("encoder")):
        if ":" in str(value):
            raise ConfigError(
                f"{path} names the code {value!r}. A config file runs no code: name it yourself."
            )
    return config


def _bad_line(text: str, error: Exception) -> str:
    """The line that a TOML error points to, with the names of the characters in it that cannot be seen."""
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    unseen = {unicodedata.name(each, "").lower() for each in line if not each.isprintable()} - {""}
    return f": {line!r:.80}" + "".join(f". Retype it without the {name}" for name in sorted(unseen))


def _underscored(table: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def is_plain(value: Any) -> bool:
    """Whether TOML can hold this value."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return (
        all(map(is_plain, value))
        if isinstance(value, list | tuple)
        else type(value) in (bool, int, float, str)
    )


def plain(value: Any) -> Any:
    """Return the value as TOML can hold it. Unset values are left out."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    value = value.item() if isinstance(value, np.generic) else value
    return value if is_plain(value) else str(value)


def flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values that are set, under names such as `algo.lr`."""
    found: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, dict):
            found |= flat(value, f"{prefix}{name}.")
        elif value is not None:
            found[f"{prefix}{name}"] = value
    return found


def dumps(config: dict[str, Any]) -> str:
    """Empty tables are left out."""
    kept = {key: value for key, value in config.items() if value != {} or key == _EVAL_KWARGS}
    return tomli_w.dumps(plain(kept))


def versions() -> dict[str, str]:
    """Those of the packages that this process has used."""
    used = {
        name: str(getattr(sys.modules[name], "__version__", None) or importlib.metadata.version(name))
        for name in _RECORDED_PACKAGES
        if name in sys.modules
    }
    return {"sounder": __version__, "python": platform.python_version(), **used}
