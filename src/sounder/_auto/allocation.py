"""Which candidate trains next. All amounts are shares of the run's budget, and a higher score is better."""

import math
from collections.abc import Mapping

from sounder._auto.curve import FEWEST_POINTS, Curve, Points, trend

_OPENING, _ALL_OPENINGS = 0.11, 0.3
"""What each candidate gets before its scores count, and the most that they get for that together."""
_LAST_CALL = 0.55
"""After so much of the run, no further candidate starts."""
_HOME_STRETCH, _HOME_STRETCH_IN_A_STALL = 0.45, 0.65
"""After so much of the run, no candidate gets a turn for being behind."""
_KEPT_UP, _KEPT_UP_IN_A_STALL = 0.35, 1.0
"""The least that the others get between them, for each share that the leader has had."""
_CLEAR_LEAD = 0.5
"""By so many standard errors a candidate must promise more than the one that has had most, to take the lead."""
_FLAT, _STEEP = 0.02, 0.1
"""A curve is flat, or steep, if doubling its budget gains under, or over, this share of the range of scores."""
_POINTS_AT_CHANCE = 6
"""It takes so many scores to say that a noisy curve has never risen."""


def leader(curves: Mapping[str, Curve], done: float) -> str:
    """Return the candidate that promises most by the end. Among equals it is the one that has had least.

    Two that noise cannot tell apart would share the budget, and both end worse than either would with all of it. So
    the one that has had most stays ahead until another is clearly better.
    """
    promises = {name: curve.promise(1 - done) for name, curve in curves.items()}

    def rank(name: str) -> tuple[float, ...]:
        return promises[name][0], curves[name].training_return, -curves[name].spent

    best, holder = max(curves, key=rank), max(curves, key=lambda name: curves[name].spent)
    (score, error), (held, held_error) = promises[best], promises[holder]
    return holder if score - held < _CLEAR_LEAD * math.hypot(error, held_error) else best


def next_turn(curves: Mapping[str, Curve], done: float) -> str:
    """Return the candidate whose turn it is, when so much of the run is `done`."""
    last = min(curves, key=lambda name: curves[name].spent)
    if done < _HOME_STRETCH_IN_A_STALL and _in_opening(curves):
        return last
    first = leader(curves, done)
    stalled = _has_stalled(curves, first)
    kept_up, until = (_KEPT_UP_IN_A_STALL, _HOME_STRETCH_IN_A_STALL) if stalled else (_KEPT_UP, _HOME_STRETCH)
    least = kept_up / max(1, len(curves) - 1) * curves[first].spent
    return last if done < until and curves[last].spent < least else first


def in_doubt(curves: Mapping[str, Curve], done: float) -> bool:
    """Return whether to start a further candidate: even the leader has stopped gaining, and there is still time."""
    return done < _LAST_CALL and not _in_opening(curves) and _has_stalled(curves, leader(curves, done))


def _in_opening(curves: Mapping[str, Curve]) -> bool:
    return min(curve.spent for curve in curves.values()) < min(_OPENING, _ALL_OPENINGS / len(curves))


def _has_stalled(curves: Mapping[str, Curve], name: str) -> bool:
    """Return whether the curve has become flat, and noise does not explain that.

    It must gain less than it used to by a standard error, or else never have gained.
    """
    points = curves[name].points
    if len(points) <= FEWEST_POINTS or _is_steep(curves[name].training):
        return False
    flat = _FLAT * _range([point for curve in curves.values() for point in curve.points])
    recent, whole = trend(points), trend(points, since=0)
    has_slowed = recent.gain + recent.gain_error <= max(flat, whole.gain)
    at_chance = len(points) >= _POINTS_AT_CHANCE and whole.gain <= 2 * whole.gain_error
    return recent.gain <= flat and (has_slowed or at_chance)


def _is_steep(training: Points) -> bool:
    """Return whether the return of training clearly rises. It has many more episodes behind it than a score has."""
    line = trend(training)
    return len(training) > FEWEST_POINTS and line.gain - line.gain_error > _STEEP * _range(training)


def _range(points: Points) -> float:
    scores = [score for _, score in points]
    return max(scores) - min(scores)
