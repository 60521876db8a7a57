"""Notices a controller that settles too soon, stops improving, or has nothing to learn from."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np

from sounder._health.findings import Finding

_COLLAPSED_ENTROPY = 0.05
"""This is a share of the entropy of choosing at random."""
_EARLY = 0.25
"""This is a share of the budget."""
_WINDOW = 10
_LEAST_GAIN = 0.01
"""This is a share of the range of scores: the mean of a settled controller creeps up for ever."""
_PATIENCE = 30
_FLAT_UPDATES = 3


@dataclass
class SearchHealth:
    """Sees each update. Scores are signed so that higher is better."""

    findings: list[Finding] = field(default_factory=list)
    lowest: float = math.inf
    highest: float = -math.inf
    window: list[float] = field(default_factory=list)
    best_window: float = -math.inf
    improved_at: int = 0

    def observe(self, scores: np.ndarray, entropy: float, *, updates: int, told: int, budget: int) -> None:
        """`entropy` is a share of the most that there can be, and `told` counts the scores so far."""
        if self._improves(scores[~np.isnan(scores)]):
            self.improved_at = updates
            self.findings = [finding for finding in self.findings if finding.code == "search_collapsed"]
        if entropy < _COLLAPSED_ENTROPY and told < _EARLY * budget:
            self._report(
                "search_collapsed",
                f"After {told:,} of {budget:,} evaluations the controller proposes almost only one choice.",
                "Unless the problem is this easy, it settled before it had explored.",
                "Lower lr, or raise entropy or batch.",
                steps=told,
            )
        if self.lowest == self.highest:
            if updates >= _FLAT_UPDATES:
                self._report(
                    "search_flat",
                    f"The first {told:,} evaluations all gave the same score.",
                    "The controller learns from differences between scores, and there are none.",
                    "Check that the function uses its choice, and give partial credit to near misses.",
                    steps=told,
                )
        elif (idle := updates - self.improved_at) >= max(_PATIENCE, updates / 2):
            self._report(
                "search_stalled",
                f"Neither the best nor the mean score improved in the last {idle:,} of {updates:,} updates.",
                "It has found the optimum, is stuck near a lesser one, or sees only noise.",
                "Compare another seed; raise entropy if it is stuck, or batch if scores are noisy.",
                steps=told,
            )

    def _improves(self, scores: np.ndarray) -> bool:
        if not len(scores):
            return False
        lowest, highest = float(scores.min()), float(scores.max())
        improved = highest > self.highest or lowest < self.lowest == self.highest
        self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
        # Under noise the best score is luck, and progress shows only in the mean of many.
        self.window.append(float(scores.mean()))
        if len(self.window) == _WINDOW:
            mean, error = statistics.fmean(self.window), statistics.stdev(self.window) / math.sqrt(_WINDOW)
            self.window = []
            if mean > self.best_window + max(2 * error, _LEAST_GAIN * (self.highest - self.lowest)):
                self.best_window, improved = mean, True
        return improved

    def _report(self, code: str, evidence: str, cause: str, advice: str, *, steps: int) -> None:
        if all(finding.code != code for finding in self.findings):
            self.findings.append(Finding(code, evidence, cause, advice, steps))
