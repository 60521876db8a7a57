"""The problems of the search benchmark. NumPy only, so that the peers' environment can import them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Problem:
    """`score` is what a searcher sees and maximises; `truth` is the same without noise."""

    length: int
    options: int | None
    """Options for each choice; None for a permutation."""
    budget: int
    score: Callable[[np.ndarray], float]
    truth: Callable[[np.ndarray], float]

    @property
    def noisy(self) -> bool:
        return self.score is not self.truth


def _generator(seed: int) -> np.random.Generator:
    """A stream apart from any that a searcher makes from the same seed."""
    return np.random.default_rng([seed, 2016])


def match(seed: int) -> Problem:
    """51 choices of 4, scored by their matches with a hidden target."""
    target = _generator(seed).integers(4, size=51)

    def matches(choice: np.ndarray) -> float:
        return float((choice == target).sum())

    return Problem(51, 4, 2000, matches, matches)


def noisy_match(seed: int) -> Problem:
    """The same, with Gaussian noise of deviation 5."""
    matches, noise = match(seed).truth, _generator(seed).spawn(1)[0]
    return Problem(51, 4, 2000, lambda choice: matches(choice) + noise.normal(0, 5), matches)


def chain(seed: int) -> Problem:
    """30 choices of 4, with a point for each that is the hidden successor of the one before it."""
    cycle = _generator(seed).permutation(4)
    successor = np.empty(4, int)
    successor[cycle] = np.roll(cycle, -1)

    def links(choice: np.ndarray) -> float:
        return float((choice[1:] == successor[choice[:-1]]).sum())

    return Problem(30, 4, 2000, links, links)


def distances(seed: int) -> np.ndarray:
    """Between 20 random cities in the unit square, as `[city, city]`."""
    cities = _generator(seed).random((20, 2))
    return np.linalg.norm(cities[:, None] - cities, axis=-1)


def tour(seed: int) -> Problem:
    """A round trip through 20 cities, scored by minus its length."""
    between, previous = distances(seed), np.arange(-1, 19)

    def shortness(order: np.ndarray) -> float:
        return -float(between[order[previous], order].sum())

    return Problem(20, None, 100_000, shortness, shortness)


def shortest_tour(between: np.ndarray) -> float:
    """The exact optimum, by Held and Karp's recursion over the sets of cities visited since the last city."""
    count = len(between) - 1
    sets = np.arange(1 << count)
    length = np.full((len(sets), count), np.inf)
    length[1 << np.arange(count), np.arange(count)] = between[-1, :-1]
    for size in range(2, count + 1):
        layer = sets[np.bitwise_count(sets) == size]
        for end in range(count):
            visited = layer[layer >> end & 1 == 1]
            length[visited, end] = (length[visited ^ 1 << end] + between[:-1, end]).min(axis=1)
    return float((length[-1] + between[:-1, -1]).min())


PROBLEMS = {make.__name__: make for make in (match, noisy_match, chain, tour)}
