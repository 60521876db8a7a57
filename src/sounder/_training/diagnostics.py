"""Measurements of a batch and of the weights, for a row of metrics."""

import math
import statistics
from collections import Counter
from typing import Any

import numpy as np

from sounder._agent.policy import Policy
from sounder._data.batch import Batch
from sounder._training.clocks import ClockDetector

_COMPARED_STEPS = 16
_AT_THE_MEAN, _FLAT = 0.1, 1e-3
"""In the run's deviations: how near its mean an input that an outlier has flattened stays, and how little it varies."""


def _mean_and_variance(values: np.ndarray) -> tuple[float, float]:
    """Several times faster than NumPy's own on small arrays, and exact for a constant."""
    shifted = np.subtract(values, values[0], dtype=np.float64)
    mean = float(shifted.sum()) / len(shifted)
    return float(values[0]) + mean, max(0.0, float(np.square(shifted).sum()) / len(shifted) - mean * mean)


def _norm(vector: np.ndarray) -> float:
    # Not a dot product, for which BLAS would start threads that then spin on the workers' cores.
    return math.sqrt(np.einsum("i,i->", vector, vector))


class Diagnostics:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._weights = policy, policy.weights.copy()
        self._observed: set[int] = set()
        """Hashes of the observations that were compared for earlier rows."""
        self._paths: Counter[tuple[int, ...]] = Counter()
        self.clocks = ClockDetector()
        actions = policy.architecture.interface.actions
        centre, half_range, low, high = actions.bounds.astype(np.float64)
        self._bounded = bool(np.isfinite([low, high]).any())
        self._limits = [(bound - centre) / np.maximum(half_range, 1e-30) for bound in (low, high)]

    def measure(self, batch: Batch | None, early: bool) -> dict[str, Any]:
        """`batch` is the latest, or None if a worker may already be writing to it again."""
        row = self._weight_change() | self._scales()
        if self.clocks.clock is not None:
            row["clock_input"] = self.clocks.clock
        if batch is None or not (valid := batch.valid[:-1]).any():
            return row
        returns = batch.returns[valid]
        spread, unexplained = (
            _mean_and_variance(x)[1] for x in (returns, returns - batch.values[:-1][valid])
        )
        row["explained_variance"] = 1 - unexplained / spread if spread > 0 else None
        row["reward_mean"], variance = _mean_and_variance(batch.rewards[valid])
        row["reward_std"] = math.sqrt(variance)
        if self._bounded:
            low, high = self._limits
            draws = batch.actions[valid][:, -len(low) :]
            row["actions_at_bounds"] = int(np.count_nonzero((draws <= low) | (draws >= high))) / draws.size
        if self._policy.scaling.normalise:
            row |= self._flattened(batch)
        if early and batch.envs > 1:
            row["duplicate_envs"] = self._duplicates(batch)
        return row

    def start_next_row(self) -> None:
        """Measure from here on. Until then `measure` may be repeated, as it is for hooks."""
        self._weights[:] = self._policy.weights
        self._observed.update(*self._paths)
        self._paths.clear()

    def _weight_change(self) -> dict[str, Any]:
        return {"weight_change": _norm(self._weights - self._policy.weights) / max(_norm(self._weights), 1.0)}

    def _scales(self) -> dict[str, Any]:
        """Root mean squares, over the whole run, of what the network is given."""
        policy, moments = self._policy, self._policy.moments
        count, layout = max(moments.count, 1), policy.architecture.interface.observations
        features = layout.features
        discounted = math.sqrt(moments.squares[-1] / count + moments.mean[-1] ** 2)
        scales = {"reward_scale": discounted * float(policy.scaling.reward[0])}
        if features and not policy.scaling.normalise:
            mean, scale = policy.scaling.mean[:features], policy.scaling.scale[:features]
            squares = (moments.squares[:features] / count + (moments.mean[:features] - mean) ** 2) * scale**2
            for each in layout.lists:  # A network does not read these as numbers.
                squares[each.count] = 0
                if each.nodes is not None:
                    each.slots(squares)[:, -2:] = 0
            scales["observation_scale"] = math.sqrt(squares.max())
        return scales

    def _flattened(self, batch: Batch) -> dict[str, Any]:
        """The first input that still varies, but by next to nothing once it is normalised."""
        scaling, columns = self._policy.scaling, slice(batch.interface.observations.fixed_features)
        sample = batch.features[-_COMPARED_STEPS:, :4, columns]
        low, high = sample.min((0, 1)).astype(np.float64), sample.max((0, 1))
        spread, centre = (np.abs(x - low) * scaling.scale[columns] for x in (high, scaling.mean[columns]))
        found = np.flatnonzero((spread > 0) & (spread < _FLAT) & (centre < _AT_THE_MEAN))
        return {"flattened_input": int(found[0])} if len(found) else {}

    def _duplicates(self, batch: Batch) -> float:
        """The share of environments with a twin. Paths that revisit a state may match by chance."""
        steps = range(batch.steps + 1)[-_COMPARED_STEPS:]
        features = batch.features[..., : batch.interface.observations.features]
        paths = self._paths = Counter(
            tuple(hash(features[t, n].tobytes() + batch.pixels[t, n].tobytes()) for t in steps)
            for n in range(min(batch.envs, 64))
        )
        twins = sum(n for path, n in paths.items() if n > 1 and len(set(path) - self._observed) == len(path))
        return twins / paths.total()


def pace(seconds_per_step: dict[int, float]) -> dict[str, Any]:
    """The slowest worker, and how many times longer its steps take than the median of the others'."""
    if len(seconds_per_step) < 2:
        return {}
    *others, slowest = sorted(seconds_per_step, key=seconds_per_step.__getitem__)
    typical = statistics.median(seconds_per_step[rank] for rank in others)
    return {"slowest_worker": slowest, "slowest_pace": seconds_per_step[slowest] / max(typical, 1e-12)}
