"""Fitted Q evaluation over finite horizons.

With no discount, an action's value depends on how many steps are left. So the network has an output for each of a few
horizons, and each learns from the value of one step less, which lies between its own and that of the horizon before.
If the horizon is a clock, the network sees the time, and its last output has no limit but the episode's end.
"""

import numpy as np
from numpy.typing import ArrayLike

from sounder._compiler.objective import Objective
from sounder._compiler.operations.rows import load
from sounder._compiler.tensor import Tensor, cat
from sounder._tools.estimate.horizon import Horizon
from sounder._tools.estimate.perceptron import Perceptron, updates_for
from sounder._tools.estimate.transitions import Transitions

_KNOTS, _KNOT_POWER = 24, 1.5
_UPDATES_FOR_A_STEP_AHEAD, _ENOUGH_UPDATES = 16, 6000
_SWEEPS, _MOST_TAU, _LEAST_TAU = 2.5, 0.4, 0.1
"""The target network is renewed so many times for each step of the horizon."""
_SAMPLE, _LEAST_SCALE = 5000, 0.05
_ATTEMPTS, _REACH = 5, 3.0


class FittedQ:
    """The expected sums of several kinds of `rewards`, `[row, kind]`, for the player of a log."""

    def __init__(self, log: Transitions, rewards: np.ndarray, horizon: Horizon, gamma: float) -> None:
        self._log, self._gamma, self._longest = log, gamma, horizon.longest
        self._horizons = _knots(horizon.longest)
        gaps = np.diff(self._horizons, prepend=0)
        self._shares, self._blur = 1 / gaps, float(np.sqrt(np.sum(gaps * (gaps - 1))))
        if horizon.is_the_clock:
            self._shares[-1] = self._blur = 0
        chosen = log.with_actions(log.chosen)
        self._tables = {
            "taken": log.with_actions(log.taken),
            "chosen": chosen,
            "next": np.roll(chosen, -1, axis=0),
            "rewards": rewards.astype(np.float32),
            "discounts": (gamma * log.goes_on[:, None]).astype(np.float32),
        }
        self._network = Perceptron(chosen.shape[1], rewards.shape[1] * len(self._horizons))
        self._sample = log.steps[:: 1 + len(log.steps) // _SAMPLE]
        self._centre, self._scale, self._low, self._high = self._units(rewards)
        self._loss = self._bellman_loss()

    @property
    def scale(self) -> float:
        """How much the first kind of sum varies."""
        return float(self._scale[0, -1])

    def fit(self, steps: np.ndarray, rng: np.random.Generator) -> None:
        """Learn afresh from these rows.

        A network reaches only so far from its units, which are at first those of the log's own sums. If the player's
        turn out to be far from those, it begins again in the player's.
        """
        sweeps = _SWEEPS * self._longest
        updates = max(
            updates_for(len(self._log.steps), _ENOUGH_UPDATES),
            min(_UPDATES_FOR_A_STEP_AHEAD * self._longest, _ENOUGH_UPDATES),
            int(sweeps / _MOST_TAU),
        )
        for attempts_left in reversed(range(_ATTEMPTS)):
            self._network.fit(
                self._loss, self._tables, steps, rng, updates, max(sweeps / updates, _LEAST_TAU)
            )
            centre = np.median(self.sums(self._sample), axis=0)
            if (
                not attempts_left
                or ((distance := np.abs(centre - self._centre)) < _REACH * self._scale).all()
            ):
                return
            self._centre, self._scale = centre, np.maximum(self._scale, distance / _REACH)
            self._loss = self._bellman_loss()

    def sums(self, starts: np.ndarray) -> np.ndarray:
        """Return `[start, kind, horizon]`: what the player gets from these rows on."""
        values = self._values("chosen").clamp(self._low, self._high)
        return self._network.compute(values, self._tables, starts).astype(np.float64)

    def within(self, sums: np.ndarray, limits: ArrayLike) -> np.ndarray:
        """Return `sums` without their last axis: in the mean over these numbers of steps."""
        knots, ones = [0, *self._horizons], np.eye(len(self._horizons) + 1)[1:]
        return sums @ [np.mean(np.interp(np.asarray(limits), knots, one)) for one in ones]

    def blur(self, sums: np.ndarray, limits: np.ndarray) -> float:
        """Return the error that comes of having only a few horizons. It is as if the limit varied at random."""
        last, before, first = (
            self.within(sums, limits * (1 - n * self._blur / self._longest)) for n in range(3)
        )
        return float(np.abs(np.mean(last - 2 * before + first))) / 2

    def surprises(self) -> np.ndarray:
        """Return by how much some of the log's steps changed the first kind of sum that the player could expect."""
        changes = self._backup(self._values("next")) - self._values("chosen")
        return self._network.compute(changes, self._tables, self._sample)[:, 0, -1]

    def residuals(self) -> np.ndarray:
        """Return for each of the log's steps by how much the first kind of sum is fitted too low."""
        errors = (self._backup(self._values("next")) - self._values("taken"))[:, 0, -1]
        return self._network.compute(errors, self._tables, self._log.steps)

    def _values(self, table: str, target: bool = False) -> Tensor:
        return self._network(table, target).reshape(-1, *self._scale.shape) * self._scale + self._centre

    def _backup(self, later: Tensor) -> Tensor:
        later, (kinds, knots) = later.clamp(self._low, self._high), self._scale.shape
        shorter = cat([0 * later[:, :, :1], later[:, :, :-1]], 2) if knots > 1 else 0 * later
        rewards, discounts = Tensor(load("rewards", kinds), (kinds, 1)), Tensor(load("discounts"), (1, 1))
        return rewards + discounts * (later + self._shares * (shorter - later))

    def _bellman_loss(self) -> Objective:
        errors = (self._values("taken") - self._backup(self._values("next", target=True))) * (1 / self._scale)
        return Objective((errors.square().sum((1, 2)).value,), "all")

    def _units(self, rewards: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return `[kind, horizon]` arrays: the mean and the deviation of the log's own sums, and the bounds of any."""
        rows, known = self._sample[:, None], rewards[self._log.steps].astype(np.float64)
        spans = np.cumsum(self._gamma ** np.arange(self._horizons[-1]))
        running = np.cumsum(np.vstack([np.zeros_like(known[0]), rewards]), axis=0)
        counts = np.minimum(self._horizons, self._log.ends[rows] - rows)
        sums = (running[rows + counts] - running[rows]) * (spans[counts - 1] / counts)[..., None]
        spans, size = spans[self._horizons - 1], np.sqrt(np.mean(known**2, axis=0))[:, None]
        scale = np.maximum(sums.std(0).T, _LEAST_SCALE * np.where(size > 0, size, 1) * np.sqrt(spans))
        low, high = np.minimum(known.min(0), 0)[:, None] * spans, np.maximum(known.max(0), 0)[:, None] * spans
        return sums.mean(0).T, scale, low, high


def _knots(longest: int) -> np.ndarray:
    """Return the horizons that have an output."""
    if longest <= _KNOTS:
        return np.arange(1, longest + 1)
    return np.unique(np.ceil(longest * np.linspace(0, 1, _KNOTS + 1)[1:] ** _KNOT_POWER).astype(int))
