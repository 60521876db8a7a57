"""Settings that change over a run."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from sounder._config import schema


class Progress(NamedTuple):
    """How far a run is: its steps so far, and the share of its `steps` or `seconds` that is spent."""

    steps: int
    fraction: float


@dataclass(frozen=True)
class Linear:
    """A straight line from `start` to `end`, over `over` steps or else the run's `steps` or `seconds`."""

    start: float
    end: float = 0.0
    over: int | None = None

    def __post_init__(self) -> None:
        readers = {"start": schema.number(0, 1e30), "end": schema.number(0, 1e30)}
        for name, reader in (readers if self.over is None else readers | {"over": schema.integer()}).items():
            object.__setattr__(self, name, schema.read(f"A schedule's {name}", reader, getattr(self, name)))

    def __str__(self) -> str:
        """The form that flags and config files use."""
        return f"linear:{self.start}:{self.end}" + (f":{self.over}" if self.over else "")


Schedule = float | Linear


def value_at(schedule: Schedule, progress: Progress) -> float:
    if not isinstance(schedule, Linear):
        return schedule
    fraction = min(1.0, progress.steps / schedule.over if schedule.over else progress.fraction)
    return schedule.start + fraction * (schedule.end - schedule.start)


def read_schedule(value: Any) -> Schedule:
    if isinstance(value, Linear):
        return value
    parts: list[Any] = value.strip().split(":") if isinstance(value, str) else []
    if 2 <= len(parts) <= 4 and parts[0].lower() == "linear":
        return Linear(*parts[1:])
    try:
        if math.isfinite(constant := schema.number(0)(value)):
            return constant
    except ValueError:
        pass
    raise ValueError("a number of at least 0, or a schedule such as Linear(3e-4, 0) or linear:3e-4:0")
