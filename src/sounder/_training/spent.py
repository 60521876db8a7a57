"""An amount of a run's budget."""

from typing import NamedTuple


class Spent(NamedTuple):
    steps: int = 0
    seconds: float = 0.0

    def plus(self, other: "Spent") -> "Spent":
        return Spent(self.steps + other.steps, self.seconds + other.seconds)

    def minus(self, other: "Spent") -> "Spent":
        return Spent(self.steps - other.steps, self.seconds - other.seconds)
