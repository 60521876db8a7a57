"""Self-play: a bounded pool of earlier versions, and the latest one's rating against them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._agent.policy import Policy
from sounder._agent.runner import Runner
from sounder._config.self_play import SelfPlay
from sounder._runs.checkpoints import Saved, grouped
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.job import Job
from sounder._workers.block import Block, Fields, size_of
from sounder._workers.machine import require_memory

_GAMES = 1000
"""The latest games against the pool, which the rating is fitted to."""
_POINTS = 400
"""Elo's scale: this many points ahead means odds of ten to one."""


def elo(opponents: np.ndarray, scores: np.ndarray) -> float:
    """Return the rating whose expected score is the one made. A draw is added, so that it is finite."""
    opponents, total = np.append(opponents, opponents.mean()), scores.sum() + 0.5
    low, high = opponents.min() - 5 * _POINTS, opponents.max() + 5 * _POINTS
    while high - low > 0.1:
        middle = (low + high) / 2
        expected = (1 / (1 + 10 ** ((opponents - middle) / _POINTS))).sum()
        low, high = (middle, high) if expected < total else (low, middle)
    return float(low + high) / 2


def _fields(policies: Sequence[Policy], size: int) -> Fields:
    """A slot that is empty has a rating of NaN."""
    fields: dict[str, Any] = {"ratings": ((size,), np.float64)}
    for k, policy in enumerate(policies):
        fields[f"weights/{k}"] = (size, len(policy.weights)), np.float32
        fields[f"scaling/{k}"] = (size, len(policy.scaling.block.bytes)), np.uint8
    return fields


class OpponentPool:
    """The caller keeps the pool. The live `policies` are the latest version, and the first slot keeps the first."""

    def __init__(self, settings: SelfPlay, policies: Sequence[Policy], seed: int) -> None:
        self._settings, self._policies, self._rng = settings, policies, np.random.default_rng(seed)
        fields = _fields(policies, settings.pool)
        require_memory(3 * size_of(fields), f"A pool of {settings.pool:,} versions", "Keep fewer.")
        self.arrays = Block(fields).arrays
        self.arrays["ratings"][:] = np.nan
        self.games: deque[tuple[float, float]] = deque(maxlen=_GAMES)
        """Each opponent's rating, and the score against it."""
        self._put(0, 0.0)

    @property
    def rating(self) -> float | None:
        return elo(*np.array(self.games).T) if self.games else None

    def follow(self, before: int, after: int) -> bool:
        """Note that the run's steps have gone from `before` to `after`, and return whether the pool changed."""
        if after // self._settings.every == before // self._settings.every:
            return False
        empty = np.flatnonzero(np.isnan(self.arrays["ratings"]))
        # Dropping one at random keeps some that are far older than the pool is long.
        self._put(empty[0] if len(empty) else self._rng.integers(1, self._settings.pool), self.rating or 0.0)
        return True

    def to_saved(self) -> Saved:
        ratings = self.arrays["ratings"]
        arrays = {"games": np.array(self.games).reshape(-1, 2)}
        filled = np.flatnonzero(~np.isnan(ratings))
        for slot in filled:
            for k, policy in enumerate(self._policies):
                weights = policy.network.graph.layout.views(self.arrays[f"weights/{k}"][slot])
                scaling = policy.network.new_scaling(policy.scaling.normalise)
                scaling.block.bytes[:] = self.arrays[f"scaling/{k}"][slot]
                arrays |= grouped(f"{slot}/{k}/weights", weights)
                arrays |= grouped(f"{slot}/{k}/scaling", scaling.to_saved())
        return Saved({"ratings": ratings[filled].tolist()}, arrays)

    def restore(self, saved: Saved) -> None:
        """Take up a saved pool, for the capacities that the policies now have."""
        self.games = deque(map(tuple, saved.arrays["games"].tolist()), _GAMES)
        self.arrays = Block(_fields(self._policies, self._settings.pool)).arrays
        self.arrays["ratings"][:] = np.nan
        for slot, rating in enumerate(saved.state["ratings"][: self._settings.pool]):
            self.arrays["ratings"][slot] = rating
            for k, policy in enumerate(self._policies):
                layout, scaling = (
                    policy.network.graph.layout,
                    policy.network.new_scaling(policy.scaling.normalise),
                )
                self.arrays[f"weights/{k}"][slot] = layout.flatten(saved.group(f"{slot}/{k}/weights"))
                # Versions that were saved before a module's statistics were gathered have its first ones.
                scaling.restore(policy.scaling.to_saved() | saved.group(f"{slot}/{k}/scaling"))
                self.arrays[f"scaling/{k}"][slot] = scaling.block.bytes

    def _put(self, slot: Any, rating: float) -> None:
        self.arrays["ratings"][slot] = rating
        for k, policy in enumerate(self._policies):
            self.arrays[f"weights/{k}"][slot] = policy.weights
            self.arrays[f"scaling/{k}"][slot] = policy.scaling.block.bytes


class PoolReplica:
    """A worker's copy of the pool."""

    def __init__(self, jobs: Sequence[Job], broadcast: Broadcast) -> None:
        self._jobs, self._broadcast, self._seen = jobs, broadcast, -1
        self._arrays = Block(
            {n: field for n, field in broadcast.block.fields.items() if n != "sequence"}
        ).arrays
        self.ratings = self._arrays["ratings"]
        self.runners: list[list[Runner]] = [[] for _ in jobs]

    def refresh(self) -> None:
        seen, self._seen = self._seen, self._broadcast.read(self._arrays, self._seen)
        for slot in np.flatnonzero(~np.isnan(self._arrays["ratings"])).tolist() if seen != self._seen else ():
            for k, runners in enumerate(self.runners):
                if slot == len(runners):
                    runners.append(self._runner(k, slot))
                runners[slot].scaling.block.bytes[:] = self._arrays[f"scaling/{k}"][slot]

    def _runner(self, k: int, slot: int) -> Runner:
        job = self._jobs[k]
        scaling = job.network.new_scaling(job.algorithm.normalize_observations)
        return job.acting_runner(self._arrays[f"weights/{k}"][slot], scaling)
