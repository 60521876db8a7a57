"""Elo ratings for a whole tournament, by the Bradley–Terry model."""

import math

import numpy as np

_POINTS = 400 / math.log(10)
"""Elo's points for a unit of log odds."""
_ITERATIONS = 100


def fit_ratings(shares: np.ndarray, games: int) -> np.ndarray:
    """Return the ratings, with a mean of 0, under which everyone's expected score is the one made.

    `shares[a, b]` is the share of the points that `a` took in so many `games` against `b`. Each pair is given one more
    game, a draw, so that the ratings are finite even if someone won every game.
    """
    others = 1 - np.eye(len(shares))
    made, strength = (shares * games + 0.5) / (games + 1), np.zeros(len(shares))
    for _ in range(_ITERATIONS):  # Newton's method, with steps of at most 1.
        expected = 1 / (1 + np.exp(strength - strength[:, None]))
        slopes = others * expected * (1 - expected)
        step = np.linalg.solve(np.diag(slopes.sum(1)) - slopes + 1, (others * (made - expected)).sum(1))
        strength += step / max(1, np.abs(step).max())
    return _POINTS * (strength - strength.mean())
