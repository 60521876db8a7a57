"""Tasks that cannot be solved without memory, or without hindsight, and the games of MinAtar."""

from functools import partial
from typing import Any

import gymnasium
import numpy as np


def _minatar(game: str) -> gymnasium.Env:
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)


breakout, asterix, space_invaders = (partial(_minatar, x) for x in ("breakout", "asterix", "space_invaders"))


class Recall(gymnasium.Env):
    """Shows one of two cues, then nothing for ten steps, and pays 1 for naming it. Chance is 0.5."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)
    delay = 10

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        return np.array([self._cue == 0, self._cue == 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._time += 1
        over = self._time > self.delay + 1
        asking = np.array([0, 0, self._time == self.delay + 1], np.float32)
        return asking, float(over and action == self._cue), over, False, {}


class MixedRecall(gymnasium.Wrapper):
    """`Recall` after four steps. A third answer is masked half the time, and a continuous action does nothing."""

    def __init__(self) -> None:
        super().__init__(Recall())
        self.env.delay = 4
        self.action_space = gymnasium.spaces.Tuple(
            [gymnasium.spaces.Discrete(3), gymnasium.spaces.Box(-1, 1)]
        )

    def action_masks(self) -> np.ndarray:
        return np.array([True, True, self.np_random.random() < 0.5])

    def step(self, action: Any) -> Any:
        return self.env.step(action[0])


def blind_cartpole() -> gymnasium.Env:
    """CartPole with its two velocities hidden."""
    env = gymnasium.make("CartPole-v1", disable_env_checker=True)
    space: Any = env.observation_space
    positions = gymnasium.spaces.Box(space.low[::2], space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[::2], positions)


class FlipBits(gymnasium.Env):
    """Flip one bit at a time until they equal the goal's, in at most as many steps as there are bits."""

    def __init__(self, size: int = 15) -> None:
        bits = gymnasium.spaces.MultiBinary(size)
        self.observation_space = gymnasium.spaces.Dict(
            observation=bits, achieved_goal=bits, desired_goal=bits
        )
        self.action_space, self._size = gymnasium.spaces.Discrete(size), size

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return -(achieved_goal != desired_goal).any(-1).astype(float)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._t, (self._bits, self._goal) = 0, self.np_random.integers(2, size=(2, self._size), dtype=np.int8)
        return self._observe(), {}

    def step(self, action: int) -> Any:
        self._t, self._bits = self._t + 1, self._bits ^ (np.arange(self._size) == action)
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        return self._observe(), reward, reward == 0, self._t == self._size, {"is_success": reward == 0}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"observation": self._bits, "achieved_goal": self._bits, "desired_goal": self._goal}


class Reach(gymnasium.Wrapper):
    """MuJoCo's two-jointed arm. Each step costs 1 unless its tip is within 2 cm of the goal, where it must end."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Reacher-v5"))
        arm, point = (gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64) for size in (6, 2))
        self.observation_space = gymnasium.spaces.Dict(
            observation=arm, achieved_goal=point, desired_goal=point
        )

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.02).astype(float)

    def reset(self, **arguments: Any) -> Any:
        return self._split(self.env.reset(**arguments)[0]), {}

    def step(self, action: np.ndarray) -> Any:
        flat, _, terminated, truncated, _ = self.env.step(action)
        seen = self._split(flat)
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}))
        return seen, reward, terminated, truncated, {"is_success": reward == 0}

    def _split(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        goal = flat[4:6]
        return {
            "observation": flat[[0, 1, 2, 3, 6, 7]],
            "achieved_goal": goal + flat[8:],
            "desired_goal": goal,
        }
