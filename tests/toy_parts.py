"""Environments in which the legal options of a part of an action depend on the parts before it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from toy_games import Together, Turns

import sounder


class Assign(gym.Env):
    """Give one of three jobs to a machine, numbered from 1, that can take it. Any other action raises.

    The observation is the day, which decides what is allowed. The largest payments are never allowed.
    """

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(job=spaces.Discrete(3, start=-1), machine=spaces.Discrete(4, start=1))
    PAID = np.array([[0.1, 9, 0.3, 0], [1, -1, 9, -1], [0.5, 0.4, 0.2, 9]])
    ALLOWED = np.array(
        [[[1, 0, 1, 1], [1, 1, 0, 1], [1, 1, 1, 0]], [[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 0]]], bool
    )
    BEST = ({"job": 0, "machine": 1}, {"job": 1, "machine": 2})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self.day, {}

    def next_action_mask(self, chosen):
        allowed = self.ALLOWED[self.day]
        return allowed[chosen[0] + 1] if chosen else allowed.any(1)

    def step(self, action):
        pair = action["job"] + 1, action["machine"] - 1
        assert self.ALLOWED[self.day][pair], action
        self.day += 1
        return min(self.day, 1), self.PAID[pair], self.day == 2, False, {}


class Rising(gym.Env):
    """Choose three rising numbers, none of which is the forbidden one that `info` masks, and then an amount."""

    observation_space = spaces.Box(0, 5, (1,))
    action_space = spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([6, 6, 6])])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._seen()

    def _seen(self):
        self.forbidden = self.np_random.integers(6)
        return np.float32([self.forbidden]), {"action_mask": np.tile(np.arange(6) != self.forbidden, 3)}

    def next_action_mask(self, chosen):
        free = np.arange(6) != self.forbidden
        room = free[::-1].cumsum()[::-1] >= 3 - len(chosen)
        return (room & (np.arange(6) > max(chosen, default=-1))).astype(int).tolist()

    def step(self, action):
        amount, numbers = action
        assert (np.diff(numbers) > 0).all(), action
        assert self.forbidden not in numbers
        self.t += 1
        observation, info = self._seen()
        return observation, -abs(float(amount[0]) - numbers[0] / 4), False, self.t == 5, info


class Dispatch(gym.Env):
    """Choose a job, then a machine that is large enough. It pays the job's worth, less the room that is left."""

    observation_space = spaces.Dict(
        jobs=spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
        machines=spaces.Sequence(spaces.Box(0, 1, (1,)), stack=True),
    )
    action_space = spaces.Tuple([sounder.Pick("jobs"), sounder.Pick("machines")])

    def __init__(self, most=5, masked=True):
        self.most = most
        if not masked:
            self.next_action_mask = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        jobs, machines = self.np_random.integers(1, self.most + 1, 2)
        self.jobs = self.np_random.random((jobs, 2), np.float32)
        self.machines = self.np_random.random((machines, 1), np.float32)
        self.machines[self.np_random.integers(machines)] = 1
        return {"jobs": self.jobs, "machines": self.machines}, {}

    def next_action_mask(self, chosen):
        return self.machines[:, 0] >= self.jobs[chosen[0], 0] if chosen else None

    def step(self, action):
        (size, worth), (room,) = self.jobs[action[0]], self.machines[action[1]]
        assert room >= size or not self.next_action_mask
        return {"jobs": self.jobs, "machines": self.machines}, worth - abs(room - size), True, False, {}


class Differ(Turns):
    """Each move is two numbers, and the second must be the first plus one or two more than the time, modulo 4."""

    spaces = spaces.Discrete(5), spaces.MultiDiscrete([4, 4])

    def observe(self, agent):
        return self.t

    def next_action_mask(self, chosen):
        return np.isin((np.arange(4) - chosen[0] - self.t) % 4, (1, 2)) if chosen else None

    def move(self, action):
        assert self.next_action_mask(action[:1].tolist())[action[1]]
        return action[1], -action[1], self.t == 3


class Sides(Together):
    """Both act at once. The second number must be at least the first for "up", and at most that for "down"."""

    spaces = dict.fromkeys(("up", "down"), (spaces.Discrete(2), spaces.MultiDiscrete([3, 3])))

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, 0), {}

    def next_action_mask(self, agent, chosen):
        return (np.arange(3) - chosen[0]) * (1 if agent == "up" else -1) >= 0 if chosen else None

    def step(self, actions):
        assert all(
            self.next_action_mask(agent, pair[:1].tolist())[pair[1]] for agent, pair in actions.items()
        )
        self.agents = []
        paid = {agent: float(pair[0]) for agent, pair in actions.items()}
        return dict.fromkeys(actions, 1), paid, dict.fromkeys(actions, True), {}, {}
