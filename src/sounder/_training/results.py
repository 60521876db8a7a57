"""What a run gives its caller at the end."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sounder._health.findings import Finding
from sounder._rollout.outcomes import Evaluation

if TYPE_CHECKING:
    from sounder._agent.agent import Agent
    from sounder._learning.base import Algorithm

VERDICT = "verdict"
"""The column of text in the last row of "auto"."""


@dataclass(frozen=True)
class Run:
    """`seconds` is training time, without start-up.

    `stop_reason` is "steps", "seconds", "target", "stopped" (by `update.stop()`) or "interrupted".
    In a game, `agents` has each agent that learns by its name, and `agent` is the first of those.
    `algo` is the algorithm's settings as they were given or, under "auto", those that won. `evaluation` is then the
    agent's score on episodes that had no part in choosing it, and `verdict` says all that in a line.
    """

    agent: "Agent" = field(repr=False)
    steps: int
    seconds: float
    stop_reason: str
    path: Path | None
    metrics: list[dict[str, Any]] = field(repr=False)
    findings: list[Finding]
    agents: "dict[Any, Agent]" = field(default_factory=dict, repr=False)
    algo: "Algorithm | None" = field(default=None, repr=False)
    evaluation: Evaluation | None = field(default=None, repr=False)
    verdict: str | None = None


def summary(run: Run) -> dict[str, Any]:
    """Return how a run ended, in a form that JSON can hold."""
    return {
        "path": str(run.path),
        "stop_reason": run.stop_reason,
        "steps": run.steps,
        "seconds": run.seconds,
        "return_mean": run.metrics[-1]["return_mean"] if run.metrics else None,
        "findings": [asdict(finding) | {"message": finding.message} for finding in run.findings],
    } | ({VERDICT: run.verdict} if run.verdict else {})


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
