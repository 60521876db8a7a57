"""Every error that Sounder raises, and the wording they share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

__all__ = ["CheckpointError", "ConfigError", "EnvError", "SounderError", "WorkerError"]


class SounderError(Exception):
    """Base of all errors raised by Sounder."""


class ConfigError(SounderError, ValueError):
    """A setting or argument cannot be used. The command line exits with code 2."""


class EnvError(SounderError):
    """An environment raised, or returned something that cannot be trained on."""


class WorkerError(SounderError):
    """A worker failed, or too many were lost."""


class CheckpointError(SounderError):
    """A run folder, checkpoint or saved agent cannot be read or written."""


def _unknown(kind: str, name: object, choices: Iterable[str]) -> ConfigError:
    """The error for a misspelt name, which offers the nearest valid one."""
    valid = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), valid, n=1, cutoff=0.5)
    hint = f"Did you mean {valid[nearest[0]]!r}?" if nearest else f"Choose from: {', '.join(valid.values())}."
    return ConfigError(f"Unknown {kind} {name!r}. {hint}")


def _import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SounderError(
            f"This needs {module}, which could not be imported ({error}). Install Sounder's {extra!r} extra: "
            f'run pip install ".[{extra}]" in its source folder.'
        ) from error
