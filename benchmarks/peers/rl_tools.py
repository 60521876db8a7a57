"""RLtools' PPO and SAC, compiled for this machine, stepping Gymnasium's Pendulum through its Python bridge."""

import itertools
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
import rltools

from benchmarks.peers.meter import EPISODES, Meter


class _Pendulum(gym.Wrapper):
    """RLtools needs actions in [-1, 1] and reports no training returns. One thin wrapper does both."""

    def __init__(self, returns: deque[float], seed: int) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
        self._returns, self._return = returns, 0.0
        self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        result = self.env.step(2 * action)
        self._return += float(result[1])
        if result[3]:
            self._returns.append(self._return)
            self._return = 0.0
        return result


def train(
    settings: dict[str, Any], meter: dict[str, Any], algorithm: str = "PPO", seed: int = 0
) -> dict[str, Any]:
    returns: deque[float] = deque(maxlen=EPISODES)
    seeds = itertools.count(1000 * seed)
    module = getattr(rltools, algorithm)(
        lambda: _Pendulum(returns, next(seeds)),
        enable_evaluation=False,
        interface_name=f"pendulum_{algorithm.lower()}",
        STEP_LIMIT=10**6,
        **settings,
    )
    state, timer = module.State(seed), Meter(**meter)
    batch = settings.get("N_ENVIRONMENTS", 1) * settings.get("ON_POLICY_RUNNER_STEPS_PER_ENV", 1)
    for steps in itertools.count(batch, batch):
        state.step()
        if timer.tick(steps, returns):
            break
    return timer.result
