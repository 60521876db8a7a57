"""What a tracker is told."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from sounder._health.findings import Finding


class Opening(NamedTuple):
    """`settings` are flat, as in `algo.lr`. `steps` are those that a resumed run already has."""

    title: str
    settings: dict[str, Any]
    steps: int


class Tracker:
    """It is made by the thread that trains, and all its methods are called by another."""

    def open(self, run: Opening, key: str | None) -> str | None:
        """Returns the key by which a resumed run finds the same tracked run."""
        return None

    def log(self, metrics: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def report(self, findings: list[Finding]) -> None:
        """All of the run's so far."""

    def store(self, agents: AbstractContextManager[str]) -> None:
        """Entering `agents` makes a folder with a file for each final agent."""

    def close(self, outcome: str) -> None:
        """ "finished", "interrupted" or "failed"."""


class OwnTracker(Tracker):
    def __init__(self, own: Any) -> None:
        self._own = own

    def log(self, metrics: dict[str, float], step: int) -> None:
        self._own.log(metrics, step)
