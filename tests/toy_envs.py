"""Tiny environments whose right answer is known."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import data_equivalence


def leaves(space, value):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.spaces if isinstance(space, spaces.Dict) else range(len(space)):
            yield from leaves(space[key], value[key])
    else:
        yield space, value


def require_member(space, action):
    assert space.contains(action), f"{action!r} is not in {space}"
    for leaf, value in leaves(space, action):
        assert (value.dtype, value.shape) == (leaf.dtype, leaf.shape), f"{value!r} does not suit {leaf}"


def two_members(space):
    space = copy.deepcopy(space)
    space.seed(3)
    first = space.sample()
    while data_equivalence(second := space.sample(), first):
        pass
    return first, second


class Match(gym.Env):
    """One step: each of two observations has its own right action. The best return is 1."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = Box(-1, 1, (3,)) if observation_space is None else observation_space
        self.action_space = Discrete(3) if action_space is None else action_space
        self.observations, self.answers = two_members(self.observation_space), two_members(self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.case = int(self.np_random.random() < 0.5)
        return self.observations[self.case], {}

    def step(self, action):
        return self.observations[self.case], self.score(self.case, action), True, False, {}

    def score(self, case, action):
        scores = []
        answers = leaves(self.action_space, self.answers[case])
        for (leaf, value), (_, answer) in zip(leaves(self.action_space, action), answers, strict=True):
            if isinstance(leaf, Box):
                span = np.where(leaf.bounded_below & leaf.bounded_above, leaf.high - leaf.low, 4)
                scores += np.ravel(1 - 2 * np.abs(value - answer) / span).tolist()
            else:
                scores += np.ravel(value == answer).tolist()
        return sum(scores) / len(scores)

    def worst_score(self, agent):
        actions = [agent.act(observation) for observation in self.observations]
        for action in actions:
            require_member(self.action_space, action)
        return min(self.score(case, action) for case, action in enumerate(actions))


class Endless(gym.Env):
    """The same observation and reward for ever, or until a time limit."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def __init__(self, limit=None, reward=1.0):
        self.limit, self.reward = limit, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), self.reward, False, self.t == self.limit, {}


class Cue(gym.Env):
    """A cue of -1 or 1 at the first step, and a reward of 1 for naming it at the last. Chance is 0.5.

    With `visible` the cue stays, so that no memory is needed.
    """

    action_space = Discrete(2)

    def __init__(self, length=4, visible=False, offset=0.0):
        self.length, self.visible, self.offset = length, visible, offset
        self.observation_space = Box(offset - 1, offset + 1, (2,))

    def observe(self):
        cue = 2 * self.cue - 1 if self.t == 0 or self.visible else 0
        return np.array([cue + self.offset, (self.t == self.length - 1) + self.offset], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, int(self.np_random.random() < 0.5)
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return self.observe(), float(over and action == self.cue), over, False, {}


class MaskedCue(Cue):
    """Name the cue by a choice and by the sign of a number. A third choice is legal at first only."""

    action_space = spaces.Dict(choice=Discrete(3), number=Box(-1, 1, (1,)))

    def __init__(self):
        super().__init__(length=3)

    def info(self):
        return {"action_mask": {"choice": np.array([1, 1, self.t == 0], np.int8), "number": None}}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def step(self, action):
        assert self.info()["action_mask"]["choice"][action["choice"]], "a masked action was taken"
        observation, named, over, _, _ = super().step(action["choice"])
        signed = over and (action["number"][0] > 0) == self.cue
        return observation, (named + signed) / 2, over, False, self.info()


class Walk(gym.Env):
    """Observes its position, its step and its episode's number. Episodes end both ways, at varied lengths."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Discrete(2)

    def __init__(self):
        self.episode = 0

    def observe(self):
        return np.array([self.position, self.t, self.episode % 4], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.t, self.episode = self.np_random.uniform(-1, 1), 0, self.episode + 1
        return self.observe(), {}

    def step(self, action):
        self.position, self.t = self.position + (action - 0.5), self.t + 1
        return self.observe(), float(self.position), bool(abs(self.position) > 1.5), self.t == 5, {}


class Bits(gym.Env):
    """Flip one bit at a time until they equal the goal's. Each step short of it costs 1."""

    def __init__(self, size=8):
        self.size, self.action_space = size, Discrete(size)
        bits = spaces.MultiBinary(size)
        self.observation_space = spaces.Dict(observation=bits, achieved_goal=bits, desired_goal=bits)

    def observe(self):
        return {"observation": self.bits, "achieved_goal": self.bits, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(achieved_goal != desired_goal).any(-1).astype(float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, (self.bits, self.goal) = 0, self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        self.goal[0] = 1 - self.bits[0]
        return self.observe(), {}

    def step(self, action):
        self.t, self.bits = self.t + 1, self.bits ^ (np.arange(self.size) == action)
        reward = float(-(self.bits != self.goal).any().astype(float))
        return self.observe(), reward, reward == 0, self.t == self.size, {"is_success": reward == 0}
