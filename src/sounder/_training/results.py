"""What a run gives its caller: an `Update` as it goes, and a `Run` at the end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sounder._agent.agent import Agent
from sounder._agent.policy import Policy
from sounder._data.batch import Batch
from sounder._data.experience import Experience
from sounder._health.findings import Finding
from sounder.errors import SounderError


@dataclass(frozen=True)
class Run:
    """`seconds` is training time, without start-up.

    `stop_reason` is "steps", "seconds", "target", "stopped" (by `update.stop()`) or "interrupted".
    """

    agent: Agent = field(repr=False)
    steps: int
    seconds: float
    stop_reason: str
    path: Path | None
    metrics: list[dict[str, Any]] = field(repr=False)
    findings: list[Finding]


class Interrupted(KeyboardInterrupt):
    """Makes the exception for Ctrl-C, which is then given the `run` so far.

    It is a `KeyboardInterrupt` itself, since for a subclass Python exits with 1 and not by the signal.
    """

    run: Run

    def __new__(cls) -> Any:
        return KeyboardInterrupt(
            "the run so far is this exception's `run`. In a notebook: import sys; run = sys.last_value.run"
        )


class Terminated(SystemExit):
    """A signal that asks the process to end, with the `run` so far. Its code is 128 + the signal."""

    run: Run


class Update:
    """What `on_update` is given. `metrics`, `batch` and `agent` are copies, made when first read.

    Read them inside the hook; those that have been read may be kept.
    """

    def __init__(
        self, steps: int, batch: Batch, metrics: Callable[[], dict[str, Any]], policy: Callable[[], Policy]
    ) -> None:
        self.steps = steps
        self._sources: tuple[Batch, Callable[[], dict[str, Any]], Callable[[], Policy]] | None = (
            batch,
            metrics,
            policy,
        )
        self._stopped = False

    @cached_property
    def batch(self) -> Experience:
        return Experience(self._live()[0])

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """A row like those of `run.metrics`, covering the time since the last of those."""
        return self._live()[1]()

    @cached_property
    def agent(self) -> Agent:
        return Agent(self._live()[2]())

    def stop(self) -> None:
        """End the run when the hook returns."""
        self._stopped = True

    def _live(self) -> tuple[Batch, Callable[[], dict[str, Any]], Callable[[], Policy]]:
        if self._sources is None:
            raise SounderError(
                "This update is over. Read its metrics, batch and agent inside on_update, and keep those."
            )
        return self._sources
