"""A search's progress and findings, on the display that training uses."""

import math
from collections.abc import Sequence

from sounder._health.findings import Finding
from sounder._search.controller import Controller
from sounder._search.evaluation import Scored
from sounder._training.display import Display


class SearchProgress:
    """It reads `history` as that grows."""

    def __init__(self, display: Display, controller: Controller, history: Sequence[Scored]) -> None:
        self.display, self._controller, self._history = display, controller, history
        self._reported: set[str] = set()

    def show(self, failures: int, findings: Sequence[Finding]) -> None:
        """Show where the search is, and those of the findings that have not been shown."""
        for finding in findings:
            if finding.code not in self._reported:
                self._reported.add(finding.code)
                self.display.say(str(finding))
        settings, best = self._controller._settings, self._controller.best_score
        parts = [f"{len(self._history):,} of {settings.budget:,} evaluations"]
        if best is not None:
            parts.append(f"best {best:.6g}")
        if recent := [each.score for each in self._history[-settings.batch :] if not math.isnan(each.score)]:
            parts.append(f"mean {sum(recent) / len(recent):.6g}")
        if failures:
            parts.append(f"{failures:,} failed")
        self.display.show_text(", ".join(parts), min(1, len(self._history) / settings.budget))
