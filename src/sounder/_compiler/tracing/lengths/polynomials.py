"""The `Size` that has some integer values at some lengths of the lists."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sounder._compiler.sizes import evaluated, polynomial

_HIGHEST_DEGREE, _MOST_TERMS = 3, 3


class Irregular(ValueError):
    """What the traces have at their lengths follows no rule that is known here."""


class Polynomials:
    """Each of the `points` has a length for each list, by its number.

    A fit has integer coefficients and fewer terms than there are points, so at least one point confirms it.
    """

    def __init__(self, points: Sequence[Mapping[int, int]]) -> None:
        self.points = points
        self._monomials = [
            lists
            for degree in range(_HIGHEST_DEGREE + 1)
            for lists in itertools.combinations_with_replacement(points[0], degree)
        ]
        self._table = np.array(
            [[math.prod(point[n] for n in lists) for lists in self._monomials] for point in points], float
        )
        self._fit, self._inverses = functools.cache(self._search), functools.cache(self._invert)

    def fit(self, numbers: Iterable[Any]) -> Any:
        """Return the simplest that has these numbers at the points. If they are all equal, that is an integer."""
        found = tuple(map(int, numbers))
        return found[0] if len(set(found)) == 1 else self._fit(found)

    def count(self, numbers: Iterable[Any]) -> Any:
        """`fit` something that must not vanish, however short the lists are."""
        if evaluated(size := self.fit(numbers), dict.fromkeys(self.points[0], 1)) < 1:
            raise Irregular
        return size

    def _search(self, numbers: tuple[int, ...]) -> Any:
        for terms in range(1, len(self.points)):
            choices, inverses = self._inverses(terms)
            coefficients = np.rint(inverses @ np.array(numbers, float))
            exact = np.equal((self._table[:, choices] * coefficients).sum(2).T, numbers).all(1)
            for choice, found in zip(choices[exact], coefficients[exact], strict=True):
                return polynomial((self._monomials[k], int(x)) for k, x in zip(choice, found, strict=True))
        raise Irregular

    def _invert(self, terms: int) -> tuple[np.ndarray, np.ndarray]:
        """Return sets of so many monomials, and their pseudo-inverses. A large set can only be the lowest ones."""
        listed = range(len(self._monomials) if terms <= _MOST_TERMS else min(terms, len(self._monomials)))
        choices = np.array(list(itertools.combinations(listed, min(terms, len(listed)))))
        return choices, np.linalg.pinv(self._table[:, choices].swapaxes(0, 1))
