"""Settings as dataclass fields, read the same way from Python, a flag or a TOML file."""

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from typing import Any, Self

from sounder.errors import ConfigError, _unknown

Reader = Callable[[Any], Any]
"""Turns what a user gave into a setting's value, or raises ValueError saying what it must be."""

_ELSEWHERE = {
    "batch_size": "minibatch",
    "buffer_size": "replay_size",
    "clip_range": "clip",
    "ent_coef": "entropy",
    "learning_rate": "lr",
    "learning_starts": "warmup",
    "n_steps": "rollout",
    "net_arch": "hidden",
    "total_timesteps": "steps",
    "vf_coef": "value_weight",
}
"""Other libraries' names for settings, where spelling is no guide."""
_SUFFIXES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "B": 10**9}
_NUMBER = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)([kKMGB]?)")


def setting(reader: Reader, help: str, default: Any = None) -> Any:
    """Return a dataclass field that `reader` checks, and that has a flag with this `help`. None means unset."""
    return dataclasses.field(default=default, metadata={"reader": reader, "help": help})


def inherit(owner: Any, name: str) -> Any:
    """Return a field with the same reader, help and default as the setting `name` of another dataclass."""
    field = owner.__dataclass_fields__[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


def read(name: str, reader: Reader, value: Any) -> Any:
    try:
        return reader(value)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"{name} must be {error}, not {value!r}.") from None


class Settings:
    """Base of frozen dataclasses of settings, which refuse a misspelt name and read their values."""

    __slots__ = ("__dict__", "__weakref__", "_named")  # A slot, because `vars` are the settings.
    _named: frozenset[str]

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        require_known(f"{cls.__name__} setting", named, names(cls))
        settings = super().__new__(cls)
        object.__setattr__(settings, "_named", frozenset((*names(cls)[: len(arguments)], *named)))
        return settings

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __post_init__(self) -> None:
        """Check and convert the settings in place. One set to None takes its default."""
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if "reader" in field.metadata:
                value = getattr(self, field.name)
                value = field.default if value is None else read(field.name, field.metadata["reader"], value)
                object.__setattr__(self, field.name, value)


def chosen(settings: Any) -> dict[str, Any]:
    """The settings that were given a value, even if it is the default."""
    return {
        field.name: value
        for field in dataclasses.fields(settings)
        if (value := vars(settings).get(field.name)) is not None
        and (field.name in settings._named or value != field.default)
    }


def require_known(kind: str, given: Iterable[str], valid: Collection[str], otherwise: str = "") -> None:
    for name in given:
        if name not in valid:
            if name.lstrip("-") == "tensorboard" and {"track", "--track"}.intersection(valid):
                cure = "--track tensorboard" if name.startswith("-") else "track='tensorboard'"
                raise ConfigError(f"Unknown {kind} {name!r}. Use {cure}.")
            ours = _ELSEWHERE.get(name.lstrip("-").replace("-", "_"), name)
            for spelling in {ours, f"--{ours}".replace("_", "-")}.intersection(valid):
                raise ConfigError(f"Unknown {kind} {name!r}. Did you mean {spelling!r}?")
            raise _unknown(kind, name, valid, otherwise)


def names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _to_number(value: Any) -> Any:
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value.strip())):
        return Decimal(match[1].replace("_", "")) * _SUFFIXES[match[2]]
    if isinstance(value, str) and value.strip() == "inf":
        return math.inf
    return value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def integer(least: int = 1) -> Reader:
    """Return a reader of whole numbers, which may also be written as `1e6`, `1M`, `500k` or `1_000_000`."""

    def reader(value: Any) -> int:
        amount = _to_number(value)
        if not math.isfinite(amount) or amount != int(amount) or not least <= amount < 2**63:
            raise ValueError(f"a whole number of at least {least}")
        return int(amount)

    return reader


def number(least: float = -math.inf, most: float = math.inf) -> Reader:
    """Return a reader of numbers from `least` to `most`."""

    def reader(value: Any) -> float:
        amount = float(_to_number(value))
        if not least <= amount <= most:
            bounds = f" of at least {least:g}" if least > -math.inf else ""
            raise ValueError(
                f"a number from {least:g} to {most:g}" if most < math.inf else f"a number{bounds}"
            )
        return amount

    return reader


def positive(value: Any) -> float:
    """Read a number above 0."""
    amount = float(_to_number(value))
    if not amount > 0:
        raise ValueError("a number above 0")
    return amount


def flag(value: Any) -> bool:
    """Read true or false."""
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def choice(kind: str, *options: str) -> Reader:
    """Return a reader of one of the `options`. `kind` names the setting in an error."""

    def reader(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in options:
            raise _unknown(kind, value, options)
        return value.strip().lower()

    return reader


def several(item: Reader) -> Reader:
    """Return a reader of a tuple, which may be given as a sequence, as one item, or as text with commas."""

    def reader(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part for part in value.strip("()[] ").split(",") if part.strip()]
        try:
            return tuple(item(part) for part in (value if hasattr(value, "__iter__") else [value]))
        except ConfigError:
            raise
        except ValueError as error:
            raise ValueError(f"a list in which each item is {error}") from None

    return reader
