"""What a search for settings gives its caller."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sounder._config.measure import Measure
from sounder._config.schedules import functions_in
from sounder._learning.base import Algorithm
from sounder._tools.interval import estimate, shown
from sounder._tools.seeds import Seeds
from sounder._tools.settings import Settings

BEST = "best.toml"


def describe(outcome: Mapping[str, Any]) -> str:
    if outcome["kind"] != "sampled":
        return f"the {outcome['kind']}"
    return " ".join(f"{name}={value}" for name, value in outcome["values"].items())


@dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `tune`.

    Attributes:
        algo, model, envs: The arguments of `train` that won.
        trials: Each trial's `values`, `score` and `state`.
        best: The trial that won.
        fresh: The runs on fresh seeds, under "best" and, if the start did not win, under "start" too.
        path: The folder of the search, or None if there is none.
    """

    _settings: Settings
    best: dict[str, Any]
    trials: list[dict[str, Any]]
    fresh: dict[str, Seeds]
    path: Path | None

    @property
    def algo(self) -> Algorithm:
        return self._settings["algo"]

    @property
    def model(self) -> Any:
        return self._settings["model"]

    @property
    def envs(self) -> int | None:
        return self._settings["envs"]

    def to_dict(self) -> dict[str, Any]:
        """Return the search's result in a form that JSON can hold."""
        measure = Measure.of(self._settings)
        return {
            "path": self.path and str(self.path),
            "config": self.path and str(self.path / BEST),
            "measure": measure.column,
            "lower_is_better": measure.sign < 0,
            "limits": dict(measure.limits),
            "functions": list(functions_in(self.algo)),
            "budget": {name: self._settings[name] for name in ("steps", "seconds") if self._settings[name]},
            "best": self.best,
            "fresh": {name: _summary(runs) for name, runs in self.fresh.items()},
            "trials": self.trials,
        }

    def __repr__(self) -> str:
        best, measure = self.best, Measure.of(self._settings)
        states = Counter(trial["state"] for trial in self.trials)
        counts = ", ".join(f"{count} {state}" for state, count in states.items())
        which = (
            f"{measure.column} of the best agent within the limits"
            if measure.limits
            else f"last {measure.column}"
        )
        standing = f" ({best['standing']})" if measure.limits else ""
        lines = [
            f"{len(self.trials)} trials: {counts}. Scores are the {which}.",
            f"Best: trial {best['trial']}, which scored {shown(best['score'])}{standing} with {describe(best)}.",
            "On fresh seeds, with a 95% t interval:",
        ]
        ranks = {}
        for name, runs in self.fresh.items():
            score, kept = estimate(runs.scores), sum(runs.within_limits)
            among = f"; {kept} of {len(runs)} seeds kept the limits" if measure.limits else ""
            lines.append(f"  {name:<6} {score or 'no score'}{among}")
            ranks[name] = kept, measure.sign * score.mean if score else -math.inf
        if not ranks["best"][0]:
            lines.append("The best trial was lucky: on fresh seeds its settings did not keep the limits.")
        elif "start" in ranks and ranks["best"] <= ranks["start"]:
            lines.append("The best trial was lucky: the start did as well.")
        return "\n".join(lines)


def _summary(runs: Seeds) -> dict[str, Any]:
    score = estimate(runs.scores)
    means = {"mean": score and score.mean, "interval": score and score.interval}
    return {"scores": runs.scores, **means, "within_limits": runs.within_limits}
