"""Ordering perishable goods for a shop."""

import numpy as np
from gymnasium import spaces

from sounder._compiled_env import CompiledEnv

_PRODUCTS, _SHELF_LIFE, _LEAD_TIME, _LARGEST_ORDER = 4, 4, 2, 80
_WEEK = np.array([0.8, 0.7, 0.8, 0.9, 1.3, 1.6, 0.9])
"""How busy each day is."""


class Inventory(CompiledEnv):
    """Order four fresh products every morning for 13 weeks. They come two mornings later, and keep for four days.

    Shoppers come one by one, `shoppers` of them on an average day. Each wants a product, by its `popularity`. If
    that is sold out, a share `flexible` try one other. A share `choosy` take the freshest, and the rest the oldest.

    - Observation: for each product, its stock by age and its orders on the way; then the weekday, one-hot.
    - Action: how many of each to order.
    - Reward: the day's sales, less what its order costs. The last info has the units `sold` and `wasted`, and the
      shoppers `turned_away`.
    """

    observation_space = spaces.Box(
        0, _LARGEST_ORDER, (_PRODUCTS * (_SHELF_LIFE + _LEAD_TIME - 1) + len(_WEEK),)
    )
    action_space = spaces.Box(0, _LARGEST_ORDER, (_PRODUCTS,), np.int64)
    max_steps = 91
    logged = ("sold", "wasted", "turned_away")

    shoppers: float = 100.0
    flexible: float = 0.5
    choosy: float = 0.4
    popularity: np.ndarray = np.array([0.4, 0.3, 0.2, 0.1])
    prices: np.ndarray = np.array([2.0, 3.0, 4.0, 6.0])
    costs: np.ndarray = np.array([1.2, 1.7, 2.2, 3.2])

    stock: np.ndarray = np.zeros((_PRODUCTS, _SHELF_LIFE), np.int64)
    coming: np.ndarray = np.zeros((_PRODUCTS, _LEAD_TIME - 1), np.int64)
    weekday: int
    sold: int
    wasted: int
    turned_away: int

    def start(self, rng: np.random.Generator) -> None:
        self.stock.fill(0)
        self.coming.fill(0)
        self.weekday = int(rng.integers(len(_WEEK)))
        self.sold = self.wasted = self.turned_away = 0

    def advance(self, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
        profit = 0.0
        for _ in range(rng.poisson(self.shoppers * _WEEK[self.weekday])):
            profit += self.serve(rng)
        for product in range(_PRODUCTS):
            profit -= self.costs[product] * action[product]
            self.wasted += self.stock[product, -1]
            delivered = _shift(self.coming[product], action[product])
            _shift(self.stock[product], delivered)
        self.weekday = (self.weekday + 1) % len(_WEEK)
        return profit, False

    def serve(self, rng: np.random.Generator) -> float:
        """What one shopper spends."""
        product, freshest = self.wish(rng), rng.random() < self.choosy
        if not self.take(product, freshest):
            product = (product + int(rng.integers(1, _PRODUCTS))) % _PRODUCTS
            if rng.random() >= self.flexible or not self.take(product, freshest):
                self.turned_away += 1
                return 0.0
        self.sold += 1
        return self.prices[product]

    def wish(self, rng: np.random.Generator) -> int:
        left = rng.random()
        for product in range(_PRODUCTS - 1):
            left -= self.popularity[product]
            if left < 0:
                return product
        return _PRODUCTS - 1

    def take(self, product: int, freshest: bool) -> bool:
        for shelf in range(_SHELF_LIFE):
            age = shelf if freshest else _SHELF_LIFE - 1 - shelf
            if self.stock[product, age]:
                self.stock[product, age] -= 1
                return True
        return False

    def observe(self, out: np.ndarray) -> None:
        place = 0
        for product in range(_PRODUCTS):
            for queue in (self.stock[product], self.coming[product]):
                for units in queue:
                    out[place] = units
                    place += 1
        out[place + self.weekday] = 1


def _shift(queue: np.ndarray, newest: int) -> int:
    """Move everything along by a day, and return what drops off the end."""
    oldest = queue[-1]
    for day in range(len(queue) - 1, 0, -1):
        queue[day] = queue[day - 1]
    queue[0] = newest
    return oldest
