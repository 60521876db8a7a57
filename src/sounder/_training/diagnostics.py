"""Measurements of a batch and of the weights, taken once for each row of metrics."""

import statistics
from typing import Any

from sounder._models.batch import Batch
from sounder._models.policy import Policy


class Diagnostics:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def measure(self, batch: Batch | None) -> dict[str, Any]:
        """`batch` is the latest, or None if a worker may already be writing to it again."""
        if batch is None or not (valid := batch.valid[:-1]).any():
            return {}
        returns, values = batch.returns[valid], batch.values[:-1][valid]
        spread = float(returns.var())
        return {"explained_variance": 1 - float((returns - values).var()) / spread if spread > 0 else None}


def pace(seconds_per_step: dict[int, float]) -> dict[str, Any]:
    """The slowest worker, and how many times longer its steps take than the median of the others'."""
    if len(seconds_per_step) < 2:
        return {}
    *others, slowest = sorted(seconds_per_step, key=seconds_per_step.__getitem__)
    typical = statistics.median(seconds_per_step[rank] for rank in others)
    return {"slowest_worker": slowest, "slowest_pace": seconds_per_step[slowest] / max(typical, 1e-12)}
