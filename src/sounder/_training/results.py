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
    """The result of `train`, `imitate` or `resume`.

    Attributes:
        agent: The trained `Agent`. In a game it is the first of `agents`.
        agents: In a game, each agent that learnt, by its name.
        steps: The steps that the run has taken.
        seconds: The training time, without start-up.
        stop_reason: "steps", "seconds", "target", "stopped" (by `update.stop()`) or "interrupted".
        path: The run folder, or None if there is none.
        metrics: The rows of the metrics, each of which is a dict (docs/runs.md#metrics).
        findings: Signs of trouble, each with a `code` and a `message` (docs/not-learning.md).
        algo: The algorithm's settings as they were given or, under "auto", those that won.
        evaluation: Under "auto", the agent's score on episodes that had no part in choosing it.
        verdict: Under "auto", a line that says what won and how it scored.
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
