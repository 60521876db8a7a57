"""Findings, from a run's metrics."""

from typing import Any

from sounder._runs.findings import Finding


class Health:
    """`facts` describes the run; `earlier` has the findings of the run being resumed, which do not repeat."""

    def __init__(self, facts: dict[str, Any], earlier: list[Finding]) -> None:
        self._facts, self._seen = facts, {finding.code for finding in earlier}

    def examine(self, rows: list[dict[str, Any]]) -> list[Finding]:
        """New findings, given all rows so far."""
        return []
