"""The suite's tasks. A peer's interpreter imports this, so it does not import Sounder."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

import gymnasium


@dataclass(frozen=True)
class Task:
    """A return of `good` scores 1, and random play scores 0. A task that needs `memory` gives every side an LSTM.

    `good` is the registered threshold where that can be reached, and otherwise about the best that is published.
    """

    id: str
    good: float
    steps: int = 100_000
    memory: bool = False


HALVES = {
    "tuned": (
        Task("CartPole-v1", 475),
        Task("Pendulum-v1", -150),
        Task("MountainCar-v0", -110, 200_000),
        Task("LunarLander-v3", 200, 200_000),
        Task("HalfCheetah-v5", 4800, 200_000),
        Task("Hopper-v5", 3800, 200_000),
        Task("Swimmer-v5", 360, 200_000),
        Task("dm_control/cartpole-swingup-v0", 870),
        Task("dm_control/reacher-easy-v0", 980, 200_000),
        Task("MiniGrid-Unlock-v0", 0.96),
        Task("MinAtar/Breakout-v1", 20, 200_000),
        Task("popgym-RepeatPreviousEasy-v0", 1, memory=True),
    ),
    "unseen": (
        Task("MountainCarContinuous-v0", 90),
        Task("FrozenLake8x8-v1", 0.85),
        Task("Taxi-v4", 8),
        Task("LunarLanderContinuous-v3", 200),
        Task("BipedalWalker-v3", 300),
        Task("Reacher-v5", -3.75),
        Task("Pusher-v5", -23),
        Task("dm_control/finger-spin-v0", 980),
        Task("dm_control/ball_in_cup-catch-v0", 980),
        Task("MiniGrid-DoorKey-6x6-v0", 0.96),
        Task("MinAtar/SpaceInvaders-v1", 100),
        Task("popgym-PositionOnlyCartPoleEasy-v0", 1, memory=True),
    ),
}
TASKS = {task.id: task for half in HALVES.values() for task in half}
_PACKAGES = {"dm_control": "shimmy", "MiniGrid": "minigrid", "MinAtar": "minatar.gym", "popgym": "popgym"}


class Tally:
    """Counts a run's steps and episodes from inside its environments, in the same way for every library."""

    def __init__(self, env_id: str, mission: bool = True) -> None:
        """Without `mission`, MiniGrid's observations leave out their text, for a side that cannot take it."""
        self._id, self._mission, self._steps = env_id, mission, 0
        self._episodes: list[tuple[int, float]] = []

    def make(self) -> gymnasium.Env:
        os.environ["MUJOCO_GL"] = "disable"
        for start, package in _PACKAGES.items():
            if self._id.startswith(start):
                module = importlib.import_module(package)
                if self._id not in gymnasium.registry:
                    module.register_envs()
        env = gymnasium.make(self._id)
        if self._id.startswith("MiniGrid") and not self._mission:
            env = gymnasium.wrappers.FilterObservation(env, ["direction", "image"])
        return _Counted(env, self)

    def count(self, finished: float | None) -> None:
        self._steps += 1
        if finished is not None:
            self._episodes.append((self._steps, finished))

    def mean_return(self, since: float, until: float = 1.0) -> float:
        """Of the episodes that ended in this share of the run, or else of the last ten before it."""
        ended = [(step, total) for step, total in self._episodes if step <= until * self._steps]
        totals = [total for step, total in ended if step > since * self._steps] or [t for _, t in ended[-10:]]
        return sum(totals) / max(len(totals), 1)


class _Counted(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, tally: Tally) -> None:
        super().__init__(env)
        self._tally, self._total = tally, 0.0

    def reset(self, **arguments: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        self._total += float(reward)
        self._tally.count(self._total if terminated or truncated else None)
        return result
