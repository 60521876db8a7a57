"""Environments whose best policy under a limit has a closed form."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import sounder


class Shop(gym.Env):
    """Ten offers pay from 0 to 1, and each one taken costs a `unit`. Under a limit of 3, take those above 0.7."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, unit=1.0, report=lambda cost: {"cost": cost}, ends=False):
        self._unit, self._report, self._ends = unit, report, ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        return self._offer(), {}

    def step(self, action):
        reward, self._time = action * self._price, self._time + 1
        over = self._time == 10
        return self._offer(), reward, over and self._ends, over, self._report(self._unit * int(action))

    def _offer(self):
        self._price = self.np_random.random()
        return np.array([self._price], np.float32)


class CompiledShop(sounder.CompiledEnv):
    observation_space, action_space, max_steps = Box(0, 1, (1,)), Discrete(2), 10
    price: float
    cost: int

    def start(self, rng):
        self.price = rng.random()

    def advance(self, action, rng):
        reward, self.cost = action * self.price, action
        self.price = rng.random()
        return reward, False

    def observe(self, out):
        out[0] = self.price


class Shops(ParallelEnv):
    """Two agents have a `Shop` each. The second one's costs are twice as large."""

    possible_agents = ("a", "b")
    metadata = {"name": "shops"}  # noqa: RUF012

    def __init__(self):
        self._shops = {"a": Shop(), "b": Shop(2.0)}

    def observation_space(self, agent):
        return Shop.observation_space

    def action_space(self, agent):
        return Shop.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._by_agent([shop.reset(seed=seed) for shop in self._shops.values()])

    def step(self, actions):
        result = self._by_agent([shop.step(actions[name]) for name, shop in self._shops.items()])
        self.agents = [] if result[3]["a"] else self.agents
        return result

    def _by_agent(self, results):
        return tuple(
            dict(zip(self.possible_agents, part, strict=True)) for part in zip(*results, strict=True)
        )


class Boiler(gym.Env):
    """Two valves pay what they let through, for ten steps. One costs its square, and the other its opening."""

    observation_space, action_space = Box(0, 1, (1,)), Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._time += 1
        info = {"heat": action[0] ** 2, "water": {"used": action[1]}}
        return np.zeros(1, np.float32), action[0] + np.sqrt(action[1]), False, self._time == 10, info


def exactly(agent):
    """Return the mean return and the mean number of offers taken of an agent in the `Shop`."""
    prices = np.linspace(0.0005, 0.9995, 1000, dtype=np.float32)
    taken = np.array([agent.act(price) for price in prices[:, None]])
    return 10 * (taken * prices).mean(), 10 * taken.mean()
