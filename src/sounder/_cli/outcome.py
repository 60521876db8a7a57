"""Printing how a run ended."""

import json
from collections.abc import Callable

from sounder._config.measure import Measure, figure
from sounder._learning.base import Offline
from sounder._runs.folder import RunFolder
from sounder._tools.limits import Deployed
from sounder._training.results import Run, summary

_REASONS = {"target": "Reached the target", "interrupted": "Interrupted"}
_SCORES: dict[str, Callable[[float], str]] = {
    "rating": lambda value: f"rating {value:,.0f}",
    "return_mean": lambda value: f"mean return {figure(value)}",
    "eval_return": lambda value: f"return {figure(value)} in evaluation",
}


def _deployed(run: Run) -> Deployed | None:
    """Under limits, the agent that a run gives need not be the one that trained last."""
    if not (run.path and run.metrics and run.agent.limits):
        return None
    return Deployed.of(Measure.of(RunFolder(run.path).config()), run.metrics, run.path)


def _score(run: Run) -> str:
    last = run.metrics[-1] if run.metrics else {}
    for column, words in _SCORES.items():
        if last.get(column) is not None:
            return f": {words(last[column])}"
    return "" if isinstance(run.algo, Offline) else ": no episode ended"


def _show(run: Run, as_json: bool) -> None:
    agent = _deployed(run)
    result = summary(run) | (agent.to_dict() if agent else {})
    if as_json:
        print(json.dumps(result))
        return
    ended = _REASONS.get(run.stop_reason, "Finished")
    print(f"{ended} after {run.steps:,} steps and {run.seconds:,.1f} s{_score(run)}.")
    if run.verdict:
        print(run.verdict)
    elif agent and agent.totals:
        which = "The best agent within the limits" if agent.is_within else "The latest agent"
        print(
            f"{which} is from step {agent.row['steps']:,}: return {figure(agent.row['eval_return'])}; {agent}."
        )
    if run.findings:
        codes = ", ".join(finding.code for finding in run.findings)
        print(f'Findings: {codes}. See "My agent is not learning" in the manual.')
    if run.steps:
        advice = f". Continue with: sounder resume {run.path}" if run.stop_reason == "interrupted" else ""
        print(f"Saved in {run.path}{advice}")


def report(start: Callable[[], Run], as_json: bool) -> int:
    """Make a run and print its outcome, also when a signal ends it."""
    try:
        _show(start(), as_json)
    except (KeyboardInterrupt, SystemExit) as stop:
        if hasattr(stop, "run"):
            _show(stop.run, as_json)
        raise
    return 0
