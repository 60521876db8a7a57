"""Every error that Sounder raises, and the wording they share."""

import difflib
import importlib
import importlib.util
from collections.abc import Iterable
from types import ModuleType

__all__ = ["CheckpointError", "ConfigError", "EnvError", "SounderError", "WorkerError"]


class SounderError(Exception):
    """The base of every error that Sounder raises."""


class ConfigError(SounderError, ValueError):
    """A setting or argument cannot be used. The command line exits with code 2."""


class EnvError(SounderError):
    """An environment raised, or returned something that cannot be trained on."""


class WorkerError(SounderError):
    """A worker failed, or too many were lost."""


class CheckpointError(SounderError):
    """A run folder, checkpoint or saved agent cannot be read or written."""


def _nearest(name: object, choices: Iterable[str], least: float = 0.75) -> str | None:
    """The choice that `name` is a slip for, if there is one. `least` is how alike they must be, from 0 to 1."""

    def plain(text: object) -> str:
        return str(text).lower().lstrip("-").replace("-", "_")

    given, valid = plain(name), {plain(choice): choice for choice in choices}
    for close in difflib.get_close_matches(given, valid, n=5, cutoff=0.5):
        likeness = difflib.SequenceMatcher(None, given, close).ratio()
        words, other_words = set(given.split("_")), set(close.split("_"))
        if likeness >= (0.66 if len(given) <= 3 else least) or words < other_words or other_words < words:
            return valid[close]
    return None


def _unknown(kind: str, name: object, choices: Iterable[str], otherwise: str = "") -> ConfigError:
    """The error for a misspelt name. It offers a valid one that is close, or says `otherwise`, or lists them all."""
    valid = list(choices)
    nearest = _nearest(name, valid)
    hint = f"Did you mean {nearest!r}?" if nearest else otherwise or f"Choose from: {', '.join(valid)}."
    return ConfigError(f"Unknown {kind} {name!r}. {hint}")


def _import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(module, extra, f"could not be imported ({error})") from error


def _require_pytorch() -> None:
    """Say how to install PyTorch if it is missing, without taking the time to import it."""
    if importlib.util.find_spec("torch") is None:
        raise _missing("PyTorch", "torch", "is not installed")


def _missing(module: str, extra: str, problem: str) -> SounderError:
    return SounderError(
        f"This needs {module}, which {problem}. Install Sounder's {extra!r} extra: "
        f'run pip install ".[{extra}]" in its source folder.'
    )
