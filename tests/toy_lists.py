"""Tiny environments with lists and graphs, which raise on any action that is not allowed."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import sounder


class Largest(gymnasium.Env):
    """Pick the largest legal job, `steps` times. Each step has a new list, whose length is drawn from `lengths`.

    From its `late`th step on, it draws from `later`. `masks` says where a mask that forbids the first job is given.
    """

    def __init__(self, lengths=(2, 3), later=(), late=0, masks=None, steps=2):
        self.lengths, self.later, self.late, self.masks, self.steps = lengths, later, late, masks, steps
        self.observation_space = spaces.Dict(
            clock=spaces.Box(0, 99, (1,)), jobs=spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True)
        )
        if masks == "observation":
            self.observation_space["action_mask"] = spaces.Sequence(spaces.Discrete(2), stack=True)
        if masks == "method":
            self.action_masks = lambda: self.legal
        self.action_space, self.taken = sounder.Pick("jobs"), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._deal()

    def step(self, action):
        assert self.legal[action] if len(self.jobs) else action == 0
        reward = float(len(self.jobs) == 0 or action == best(self._observe(), self.legal))
        self.time, self.taken = self.time + 1, self.taken + 1
        observation, info = self._deal()
        return observation, reward, False, self.time == self.steps, info

    def _deal(self):
        count = self.np_random.choice(self.later if self.later and self.taken >= self.late else self.lengths)
        self.jobs = self.np_random.random((count, 2), np.float32)
        self.legal = np.arange(count) >= (1 if self.masks and count > 1 else 0)
        return self._observe(), {"action_mask": self.legal.tolist()} if self.masks == "info" else {}

    def _observe(self):
        mask = {"action_mask": self.legal.astype(np.int64)} if self.masks == "observation" else {}
        return {"clock": np.float32([self.time]), "jobs": self.jobs, **mask}


def best(observation, mask):
    assert len(mask) == len(observation["jobs"])
    return int(np.where(mask, observation["jobs"][:, 0], -1).argmax()) if len(mask) else 0


class Hub(gymnasium.Env):
    """Pick the centre of a star, which only the edges show."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), None)
    action_space = sounder.Pick()

    def __init__(self, lengths=(3, 4, 5)):
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.choice(self.lengths)
        self.hub = self.np_random.integers(count)
        links = np.array([(n, self.hub) for n in range(count) if n != self.hub])
        self.graph = spaces.GraphInstance(
            np.ones((count, 1), np.float32), None, np.vstack([links, links[:, ::-1]])
        )
        return self.graph, {}

    def step(self, action):
        assert action < len(self.graph.nodes)
        return self.graph, float(action == self.hub), True, False, {}


class LargestForTwo(ParallelEnv):
    """Each of two agents plays its own `Largest`."""

    metadata = {"name": "largest_for_two"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, **settings):
        self.games = {name: Largest(**settings) for name in self.possible_agents}

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def action_space(self, agent):
        return self.games[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._by_agent([game.reset(seed=seed) for game in self.games.values()])

    def step(self, actions):
        results = self._by_agent([game.step(actions[name]) for name, game in self.games.items()])
        self.agents = [] if results[3]["a"] else self.agents
        return results

    def _by_agent(self, results):
        return tuple(
            dict(zip(self.possible_agents, part, strict=True)) for part in zip(*results, strict=True)
        )
