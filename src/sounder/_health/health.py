"""Findings, from a run's metrics. Each symptom is a function, and its name is the finding's code."""

from typing import Any

from sounder._health import learning as health_learning
from sounder._health import replay as health_replay
from sounder._health import setup as health_setup
from sounder._health.findings import Finding
from sounder._health.history import Facts, History

_SYMPTOMS = {
    symptom.__name__: symptom
    for part in (health_setup, health_replay, health_learning)
    for symptom in part.SYMPTOMS
}
CODES = (*_SYMPTOMS, "worker_silent")

_FEWEST_STEPS, _SHARE_OF_STEPS, _LONGEST_SECONDS = 10_000, 0.02, 2.0
"""Rows can come hundreds of times a second, and symptoms take several rows to show."""
_SILENT_SECONDS, _SILENT_FACTOR = 60.0, 5


class Health:
    """`earlier` has the findings of the run being resumed. No code is reported twice."""

    def __init__(self, facts: Facts, earlier: list[Finding]) -> None:
        self._facts, self._seen = facts, {finding.code for finding in earlier}
        self._next_steps = self._next_seconds = 0.0
        self._slow_start = False

    def is_due(self, row: dict[str, Any]) -> bool:
        return bool(row["steps"] >= self._next_steps or row["seconds"] >= self._next_seconds)

    def examine(
        self, rows: list[dict[str, Any]], first_returns: list[float] | None, steered: bool
    ) -> list[Finding]:
        """New findings, given all rows so far. `History` explains the rest."""
        history = History(self._facts, rows, first_returns, steered)
        self._next_steps = history.steps + max(_FEWEST_STEPS, _SHARE_OF_STEPS * history.steps)
        self._next_seconds = rows[-1]["seconds"] + _LONGEST_SECONDS
        found = [
            Finding(code, *words)
            for code, symptom in _SYMPTOMS.items()
            if code not in self._seen and (words := symptom(history))
        ]
        self._seen.update(finding.code for finding in found)
        return found

    def start_is_slow(self, seconds: float) -> bool:
        """True once. It is no finding, because the run may be sound in every way."""
        was_slow, self._slow_start = self._slow_start, self._slow_start or seconds >= _SILENT_SECONDS
        return self._slow_start and not was_slow

    def examine_silence(self, worker: int, seconds: float, usual: float) -> list[Finding]:
        """`usual` is the longest that any answer has taken so far."""
        if "worker_silent" in self._seen or seconds < max(_SILENT_SECONDS, _SILENT_FACTOR * usual):
            return []
        self._seen.add("worker_silent")
        return [
            Finding(
                "worker_silent",
                f"Worker {worker} has not answered for {seconds:,.0f} s.",
                "Unless its environment is that slow, it is stuck, and the run will wait for it for ever.",
                "Set step_timeout, so that a stuck worker is replaced and says where it was.",
            )
        ]
