"""What a search gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sounder._health.findings import Finding
from sounder._search.controller import Controller


class Failure(NamedTuple):
    evaluation: int
    """Its index in `choices` and `scores`."""
    choice: Any
    error: str


@dataclass(frozen=True, eq=False)
class SearchResult:
    """The result of `search`. See docs/search.md#the-result."""

    best: Any
    """The evaluated choice with the best score."""
    best_score: float | None
    mode: Any
    """The controller's likeliest choice. When scores are noisy it is a better answer than `best`."""
    evaluations: int
    """How many were made, failed ones included."""
    stop_reason: str
    """`"budget"`, `"target"`, `"seconds"`, `"exhausted"` or `"interrupted"`."""
    repeats: int
    """Proposals that `skip_repeats` saved from evaluation in this call."""
    seconds: float
    path: Path | None
    findings: list[Finding]
    choices: list[Any] = field(repr=False)
    """Every choice evaluated, in the order in which they ended."""
    scores: np.ndarray = field(repr=False)
    """Their scores, NaN where one failed."""
    failures: list[Failure] = field(repr=False)
    curve: list[dict[str, Any]] = field(repr=False)
    """For each batch: the `evaluations` and the `best` score so far, and the batch's `mean` score."""
    controller: Controller = field(repr=False)


def score_curve(scores: Sequence[float], batch: int, maximize: bool) -> list[dict[str, Any]]:
    """See `SearchResult.curve`. Failed evaluations are left out, and with no other the value is None."""
    every, better = np.array(scores, float), max if maximize else min
    curve: list[dict[str, Any]] = []
    best = None
    for start in range(0, len(every), batch):
        part = every[start : start + batch]
        good = part[~np.isnan(part)].tolist()
        best = better(good if best is None else [best, *good], default=None)
        mean = sum(good) / len(good) if good else None
        curve.append({"evaluations": start + len(part), "best": best, "mean": mean})
    return curve
