"""Settings that change over a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from sounder._config import schema

_WEIGHT = schema.number(0, 1e30)


class Progress(NamedTuple):
    """How far a run is: its steps so far, and the share of its `steps` or `seconds` that is spent."""

    steps: int
    fraction: float


@dataclass(frozen=True)
class Linear:
    """A schedule that goes in a straight line from `start` to `end`.

    It takes `over` steps to get there or, without that, the run's `steps` or `seconds`.
    """

    start: float
    end: float = 0.0
    over: int | None = None

    def __post_init__(self) -> None:
        readers = {"start": _WEIGHT, "end": _WEIGHT}
        for name, reader in (readers if self.over is None else readers | {"over": schema.integer()}).items():
            object.__setattr__(self, name, schema.read(f"A schedule's {name}", reader, getattr(self, name)))

    def __str__(self) -> str:
        """The form that flags and config files use."""
        return f"linear:{self.start}:{self.end}" + (f":{self.over}" if self.over else "")


Schedule = float | Linear | Callable[[float], float]
"""A schedule is a number, a `Linear`, or a function of the share of the run that is done, from 0 to 1."""


def value_at(schedule: Schedule, progress: Progress) -> float:
    if callable(schedule):
        name = f"The value of a schedule at {progress.fraction:.3g}"
        value: Any = schedule(progress.fraction)
        return float(
            schema.read(name, _WEIGHT, value.item() if getattr(value, "shape", None) == () else value)
        )
    if not isinstance(schedule, Linear):
        return schedule
    fraction = min(1.0, progress.steps / schedule.over if schedule.over else progress.fraction)
    return schedule.start + fraction * (schedule.end - schedule.start)


def read_schedule(value: Any) -> Schedule:
    """Read a number of at least 0, a `Linear` or its text, or a function of the share of the run that is done."""
    if isinstance(value, Linear) or (callable(value) and not isinstance(value, type)):
        return value
    parts: list[Any] = value.strip().split(":") if isinstance(value, str) else []
    if 2 <= len(parts) <= 4 and parts[0].lower() == "linear":
        return Linear(*parts[1:])
    try:
        if math.isfinite(constant := schema.number(0)(value)):
            return constant
    except ValueError:
        pass
    raise ValueError(
        "a number of at least 0, a schedule such as Linear(3e-4, 0) or linear:3e-4:0, or a function"
    )


def settings_in(settings: Any) -> list[str]:
    """The names of the settings that may be schedules."""
    return [field.name for field in fields(settings) if field.metadata.get("reader") is read_schedule]


def functions_in(settings: Any) -> dict[str, Callable[[float], float]]:
    """The schedules that are the user's code, by their settings' names."""
    return {name: value for name in settings_in(settings) if callable(value := getattr(settings, name))}
