"""Whether a run ends clearly worse than it began, from its rows of metrics."""

import math
from collections.abc import Iterator
from typing import Any

from sounder._health.history import LAST_SHARE, Episodes, History

_STANDARD_ERRORS, _LEAST_SHARE = 2.5, 0.1
"""A loss counts if it is so many standard errors, and this share of the first return."""
_FEWEST_EPISODES, _ENOUGH_EPISODES, _ENOUGH_ROUNDS = 3, 20, 4
"""A beginning is complete with so many episodes in all, and so many for each environment."""
_BIAS_OF_A_ROUND = 0.6
"""The first episodes to end are the short ones. With one for each environment, that can move their mean by so many
deviations."""


def lost_ground(run: History) -> tuple[Episodes, Episodes] | None:
    """Return the first and the last episodes, of evaluation or else of training, if the last are clearly worse."""
    options = run.facts.options
    evaluations = [
        Episodes(row["eval_return"], row["eval_return_std"] or 0.0, options["eval_episodes"])
        for row in run.rows
        if row.get("eval_return") is not None
    ]
    is_evaluated = evaluations and options["eval_episodes"] >= _FEWEST_EPISODES and not options["limits"]
    if is_evaluated and _is_worse(evaluations[0], evaluations[-1], bias=0):
        return evaluations[0], evaluations[-1]
    if last := _ending(run):
        for first in _beginnings(run):
            bias = _BIAS_OF_A_ROUND * min(1, options["envs"] / first.number)
            if _is_worse(first, last, bias) or (_seems_worse(first, last) and _has_fallen(run, first)):
                return first, last
    return None


def _is_worse(first: Episodes, last: Episodes, bias: float) -> bool:
    """A few first episodes may all have been lucky, so they are taken to vary no less than the last."""
    std = max(first.std, last.std)
    noise = _STANDARD_ERRORS * _error(first._replace(std=std), last) + bias * std
    return first.mean - last.mean > max(noise, _LEAST_SHARE * abs(first.mean))


def _seems_worse(first: Episodes, last: Episodes) -> bool:
    return first.mean - last.mean > max(_error(first, last), _LEAST_SHARE * abs(first.mean))


def _has_fallen(run: History, first: Episodes) -> bool:
    """Return whether some later episodes were far worse. After that, it is the recovery that needs evidence."""
    rows = (row for row in run.rows if row["episodes"] > first.number and row["return_mean"] is not None)
    return any(
        later.number >= _ENOUGH_EPISODES
        and first.mean - later.mean > later.std + _STANDARD_ERRORS * _error(first, later)
        for later in (_window(run, row) for row in rows)
    )


def _error(first: Episodes, last: Episodes) -> float:
    return math.sqrt(first.std**2 / first.number + last.std**2 / last.number)


def _beginnings(run: History) -> Iterator[Episodes]:
    """Yield ever more of the first episodes. Few show a quick collapse, and many show a small loss."""
    envs = run.facts.options["envs"]
    for row in run.rows:
        if row["steps"] > run.steps / 2:
            return
        if row["episodes"] >= max(_FEWEST_EPISODES, envs):
            first = _window(run, row)
            if row is run.rows[0] and first.number < row["episodes"]:  # Its window has moved on already.
                first = Episodes(row["undiscounted_return"], first.std, row["episodes"])
            yield first
        if row["episodes"] >= max(_ENOUGH_EPISODES, _ENOUGH_ROUNDS * envs):
            return


def _ending(run: History) -> Episodes | None:
    """Return the latest episodes, without those from before the run's last fifth."""
    mean, number = run.returns_between(1 - LAST_SHARE, 1)
    if min(number, run.facts.options["target_window"]) < _FEWEST_EPISODES:
        return None
    window = _window(run, run.latest)
    if number >= window.number:
        return window
    earlier = next((row for row in run.rows if row["episodes"] == window.number - number), None)
    if run.latest["episodes"] > window.number or not earlier:
        return Episodes(mean, window.std, number)
    # The window still holds every episode, so the earlier ones can be taken out of its deviation.
    squares = _squares(window, mean) - _squares(_window(run, earlier), mean)
    return Episodes(mean, math.sqrt(max(0.0, squares) / (number - 1)), number)


def _window(run: History, row: dict[str, Any]) -> Episodes:
    return Episodes(
        row["return_mean"], row["return_std"], min(row["episodes"], run.facts.options["target_window"])
    )


def _squares(episodes: Episodes, centre: float) -> float:
    return episodes.number * (episodes.std**2 + (episodes.mean - centre) ** 2)
