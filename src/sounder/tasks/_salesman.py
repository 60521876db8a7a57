"""The travelling salesman problem, as a list of the cities that are still open."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._compiled_env import CompiledEnv
from sounder._config import schema
from sounder._specs.pick import Pick
from sounder.errors import ConfigError

_FARTHEST = 1.5


class Salesman(CompiledEnv):
    """Build a short round trip from city 0 through `cities` random points of the unit square.

    - Observation: `cities` has a row for each city that is still open, in the order of their numbers. The salesman
      faces home, or along the x axis while he is there. A row says how far the city lies ahead and to his left, how
      far it is from him, and how far from home. `home` is his own distance from there.
    - Action: the row of the next city.
    - Reward: minus the distance travelled, which on the last step includes the way home. So the return is minus
      the tour's length.

    `points=` poses a given instance in every episode. After an episode, `tour` has the cities in order.
    """

    observation_space = spaces.Dict(
        cities=spaces.Sequence(spaces.Box(-_FARTHEST, _FARTHEST, (4,)), stack=True),
        home=spaces.Box(0, _FARTHEST, (1,)),
    )
    action_space = Pick("cities")

    visited: int

    def __init__(self, cities: int | None = None, points: Any = None, **settings: Any) -> None:
        super().__init__(**settings)
        count = 20 if cities is None else schema.read("cities", schema.integer(2), cities)
        self.is_posed = points is not None
        self.points = _read_points(points, cities and count) if self.is_posed else np.zeros((count, 2))
        self.tour = np.arange(len(self.points))
        """The cities that have been visited, in order, and then the open ones."""
        self.max_items = len(self.points) - 1

    def start(self, rng: np.random.Generator) -> None:
        self.visited = 1
        for city in range(len(self.tour)):
            self.tour[city] = city
            if not self.is_posed:
                self.points[city, 0] = rng.random()
                self.points[city, 1] = rng.random()

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        if not 0 <= action < len(self.tour) - self.visited:
            raise ValueError("The action is not the row of an open city.")
        here, city = self.tour[self.visited - 1], self.tour[self.visited + action]
        for place in range(self.visited + action, self.visited, -1):
            self.tour[place] = self.tour[place - 1]
        self.tour[self.visited] = city
        self.visited += 1
        is_last = self.visited == len(self.tour)
        return -self.distance(here, city) - (self.distance(city, 0) if is_last else 0.0), is_last

    def observe(self, out: Any) -> None:
        here = self.tour[self.visited - 1]
        way_home, cosine, sine = self.distance(here, 0), 1.0, 0.0
        if way_home > 0:
            x, y = self.offset(here, 0)
            cosine, sine = x / way_home, y / way_home
        out["home"][0] = way_home
        rows = out["cities"].rows(len(self.tour) - self.visited)
        for row in range(len(rows)):
            city = self.tour[self.visited + row]
            x, y = self.offset(here, city)
            rows[row, 0], rows[row, 1] = x * cosine + y * sine, y * cosine - x * sine
            rows[row, 2], rows[row, 3] = self.distance(here, city), self.distance(city, 0)

    def offset(self, source: int, target: int) -> tuple[float, float]:
        points = self.points
        return points[target, 0] - points[source, 0], points[target, 1] - points[source, 1]

    def distance(self, source: int, target: int) -> float:
        x, y = self.offset(source, target)
        return math.sqrt(x * x + y * y)


def _read_points(given: Any, count: int | None) -> np.ndarray:
    try:
        points = np.array(given, np.float64, order="C")
    except (TypeError, ValueError):
        points = np.zeros(0)
    if points.shape[1:] != (2,) or len(points) < 2 or not ((points >= 0) & (points <= 1)).all():
        raise ConfigError(f"points must be two or more pairs of coordinates from 0 to 1, not {given!r:.80}.")
    if count and count != len(points):
        raise ConfigError(f"cities is {count}, but there are {len(points)} points. Leave out `cities`.")
    return points
