"""A run's limits, as the one scale on which its candidates' steps and seconds are compared."""

import math
from typing import NamedTuple

from sounder._config.options import Options
from sounder._training.spent import Spent

DEFAULT_SECONDS = 60.0
_LEAST_OPEN_SECONDS = 30.0


class Budget(NamedTuple):
    """A limit that a run does not have is infinite."""

    steps: float
    seconds: float

    @classmethod
    def of(cls, options: Options, spent: Spent) -> "Budget":
        """A run that has only a target is taken to be half way through."""
        if options.steps is None and options.seconds is None:
            return cls(math.inf, max(_LEAST_OPEN_SECONDS, 2 * spent.seconds))
        return cls(math.inf if options.steps is None else max(options.steps, 1), options.seconds or math.inf)

    def share(self, spent: Spent) -> float:
        """Return how far this much goes towards the nearer limit."""
        return max(spent.steps / self.steps, spent.seconds / self.seconds)

    def most_steps(self, step_seconds: float) -> float:
        """Return the steps that all of it would buy of one environment, if nothing else took any time."""
        return min(self.steps, self.seconds / max(step_seconds, 1e-9))
