"""Agents to export, and their exports driven as a user's program would drive them."""

import ctypes
import re
import runpy
import subprocess

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from toy_training import pinned, train

import sounder
from sounder._specs import structure
from sounder._specs.text import hashed_words

VECTOR = spaces.Box(995, 1005, (3,))
NESTED = spaces.Dict(
    {
        "arm": spaces.Tuple((spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(3, start=-1))),
        "empty": spaces.Box(0, 1, (0,)),
        "flags": spaces.MultiBinary((2, 2)),
        "gears": spaces.MultiDiscrete([2, 3], start=[5, -2]),
        "level": spaces.Box(0, 9, (), np.int32),
    }
)
MIXED = spaces.Dict(
    {
        "count": spaces.Box(-3, 3, (2,), np.int16),
        "force": spaces.Box(np.array([0, -np.inf]), np.array([0.1, 5]), dtype=np.float64),
        "pick": spaces.Tuple(
            (spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 4]]), spaces.MultiBinary(2))
        ),
    }
)
IMAGE = spaces.Dict({"action_mask": spaces.MultiBinary(4), "view": spaces.Box(0, 255, (9, 9, 3), np.uint8)})
UNUSUAL = spaces.Dict(
    {
        "frames": spaces.Box(0, 255, (2, 6, 5, 3), np.uint8),
        "order": spaces.Text(12, charset="ab "),
        "time": spaces.Box(1.7e9, 1.7e9 + 1, (2,), np.float64),
    }
)


class Noise(gym.Env):
    def __init__(self, observation_space, action_space, masked=False):
        self.observation_space, self.action_space, self.masked = observation_space, action_space, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.look()

    def look(self):
        observation, mask = self.observation_space.sample(), np.int8(self.np_random.permutation([1, 1, 0, 0]))
        if isinstance(observation, dict) and "action_mask" in observation:
            observation["action_mask"] = mask
        return observation, {"action_mask": mask} if self.masked else {}

    def step(self, action):
        observation, info = self.look()
        return observation, self.np_random.normal(0, 3), self.np_random.random() < 0.1, False, info


class Recurrent(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 8, 2), nn.Linear(8, 3)

    def initial_state(self, n):
        return torch.full((2, n, 8), 0.5), torch.zeros(2, n, 8)

    def forward(self, observation, state):
        x, state = self.lstm(observation.unsqueeze(0), state)
        x = self.head(x[0])
        return x[:, :2], x[:, 2], state


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


class Fourier(Recurrent):
    """It does not compile."""

    def forward(self, observation, state):
        return super().forward(torch.fft.fft(observation).real, state)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


def encoder(space):
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.GELU())


def small(**settings):
    return sounder.Model(hidden=(8,), memory_size=8, **settings)


CASES = {
    "nested with memory and feedback": (Noise(NESTED, MIXED), "a2c", small(memory="lstm", feedback=True)),
    "masked n-step Q": (
        Noise(spaces.Discrete(5), spaces.Discrete(4, start=2), True),
        "nstep-q",
        small(feedback=True),
    ),
    "image with its mask": (Noise(IMAGE, spaces.Discrete(4)), "a2c", small(memory="gru")),
    "stack, text, offset and far bounds": (
        Noise(UNUSUAL, spaces.Box(2.4e9, 2.4e9 + 1, (2,), np.float64)),
        "a2c",
        small(distribution="squashed", activation="tanh"),
    ),
    "options beyond float32": (
        Noise(spaces.Discrete(9, start=2**40), spaces.Discrete(9, start=-(2**40))),
        "a2c",
        small(),
    ),
    "own encoder": (Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-2, 7, (2, 1))), "a2c", small(encoder=encoder)),
    "own network": (Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))), "a2c", Recurrent),
}


def make_agent(env, algo="a2c", model=None, noise=0.3):
    """Briefly trained, for its statistics; then given weights large enough to reach the bounds."""
    agent = train(env, pinned(algo, lr=1e-3), 200, model=model or small()).agent
    agent._policy.weights[:] += np.random.default_rng(0).normal(0, noise, len(agent._policy.weights))
    return agent


def arrays(space, value):
    """Of each leaf, by its path."""
    parts = {path: (leaf, structure.at(value, path)) for path, leaf in structure.leaves(space)}
    return {
        path: hashed_words(part) if isinstance(part, str) else np.asarray(part, leaf.dtype)
        for path, (leaf, part) in parts.items()
    }


def flat(space, value):
    return np.concatenate([array.ravel() for array in arrays(space, value).values()], dtype=float)


def numpy_policy(file):
    return runpy.run_path(str(file))["Policy"]()


class CPolicy:
    """Any warning is an error. `act` gives a flat action."""

    def __init__(self, file, observation_space=None, prefix="policy"):
        library = file.with_suffix(".so")
        flags = "-std=c99 -pedantic -Wall -Wextra -Werror -O2 -shared -fPIC"
        subprocess.run(["cc", *flags.split(), file, "-lm", "-o", library], check=True)
        self._act, self._space = getattr(ctypes.CDLL(str(library)), f"{prefix}_act"), observation_space
        sizes = re.findall(rf"#define {prefix.upper()}_(\w+)_SIZE (\d+)", file.with_suffix(".h").read_text())
        self.sizes = {name: int(size) for name, size in sizes}
        self.reset()

    def reset(self):
        self.state = np.zeros(self.sizes["STATE"], np.float32)

    def act(self, observation, mask=None, reward=None):
        parts = [flat(self._space, observation) if self._space else observation, mask, reward]
        row = np.concatenate([np.ravel(part) for part in parts if part is not None], dtype=np.float32)
        assert len(row) == self.sizes["OBSERVATION"]
        action = np.full(self.sizes["ACTION"], np.nan, np.float32)
        if self._act(row.ctypes, self.state.ctypes, action.ctypes):
            raise ValueError("The policy refused its input.")
        return action
