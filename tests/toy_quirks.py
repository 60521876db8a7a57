"""Code that Numba, left alone, runs differently from Python. One class holds all of it, so it is compiled once."""

import math

import numba
import numpy as np
from gymnasium.spaces import Box, Discrete

import sounder

SEEN = 130
"""The first step that no twin has played before a run."""


def doubled(x):
    return x * 2


class Quirks(sounder.CompiledEnv):
    """From step `first` on, it pays what its `case` computes. `one` is 1, which the compiler cannot know."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    case: int
    first: int = SEEN
    time: int
    one: int = 1
    kept: int
    bytes_: np.ndarray = np.array([200, 100], np.uint8)
    stock: np.ndarray = np.zeros(2, np.int8)
    singles: np.ndarray = np.full(2, 0.1, np.float32)
    line: np.ndarray = np.zeros(4)
    other: np.ndarray = np.zeros(4)
    grid: np.ndarray = np.zeros((2, 4))

    def __init__(self, **settings):
        super().__init__(**settings)
        self.max_steps = self.max_steps or self.first + 1
        self.state = np.zeros((3, 4))
        self.place, self.speed = self.state[:, :2], self.state[:, 2:]

    def start(self, rng):
        self.time, self.kept = 0, self.bytes_[0]

    def observe(self, out):
        out[0] = self.time / 1000

    def advance(self, action, rng):
        self.time += 1
        if self.time < self.first:
            return 0.0, False
        for n in range(4):
            self.line[n] = self.grid[0, n] = self.grid[1, n] = n + 1
        return self.natively(self.case, self.one) if self.case < 20 else self.by_python(
            self.case, self.one
        ), False

    def natively(self, case, one):
        if case == 0:
            self.line[1:] += self.line[:-1]
            return self.line[3]
        if case == 1:
            self.grid[0, 1:4] = self.grid[0, 0:3]
            return self.grid[0, 3]
        if case == 2:
            self.grid -= self.grid[0]
            return self.grid[1, 3]
        if case == 3:
            self.speed[0, 0], self.state[0, 0] = 2, 1
            self.place += self.speed
            return self.state[0, 0]
        if case == 4:
            self.other = self.line
            self.line[0] = 9
            return self.other[0]
        if case == 5:
            return 1.0 * (self.singles[0] == 0.1)
        if case == 6:
            return self.singles[0] * 1e9 - 1e8
        if case == 7:
            return 1.0 * (int(self.bytes_[0]) + int(self.bytes_[1])) + self.bytes_[1] * 2
        if case == 8:
            self.grid[:, :].ravel()[0] = 5
            return self.grid[0, 0]
        if case == 9:
            mixed = np.array([one, 0.5])
            mixed[0] = 0.25
            return mixed[0]
        return -1.0

    def by_python(self, case, one):
        if case == 20:
            return 1.0 * 2**-one
        if case == 21:
            return 2 ** (63 + one) / 2.0**60
        if case == 22:
            return (one << 40) * (one << 40) / 2.0**78
        if case == 23:
            return (one << 70) / 2.0**69
        if case == 24:
            return int(1e30 * one) / 1e30
        if case == 25:
            return 1.0 * (self.bytes_[0] + self.bytes_[1])
        if case == 26:
            total = 0
            for each in self.bytes_:
                total += each
            return 1.0 * total
        if case == 27:
            return 1.0 * doubled(self.kept)
        if case == 28:
            return 1.0 * (self.bytes_ + 100)[0]
        if case == 29:
            self.stock = self.stock + np.full(2, 200)
            return 1.0 * self.stock[0]
        if case == 30:
            return 1.0 * ((self.line[0] > 0) + (self.line[1] > 0))
        if case == 31:
            return 1.0 * ((self.line[0] > 0) is True)
        if case == 32:
            return min(self.line[0] / (one - 1), 5.0)
        if case == 33:
            return round(0.285 * one, 2) + round(1.115 * one, 2)
        if case == 34:
            try:
                return 2 ** (63 + one) / 2.0**64
            except Exception:
                return 7.0
        if case == 35:
            shares = [0, 0]
            shares[one] = 0.5
            return 1.0 * shares[1]
        return self.wrongly(case, one)

    def wrongly(self, case, one):
        if case == 40:
            if one > 1:
                price = 2.0
            return price
        if case == 41:
            return min(1.0, math.sqrt(-one))
        if case == 42:
            self.stock[0] = 300 * one
        return -1.0


@numba.njit("int64(int64)")
def cut(x):
    """Python calls this with the declared types, and compiled code with those that it is given."""
    return x


class Unguarded(sounder.CompiledEnv):
    """From step `first` on it pays 1 in Python and 1.5 compiled, and only a twin can tell."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    first: int
    time: int

    def start(self, rng): ...

    def observe(self, out): ...

    def advance(self, action, rng):
        self.time += 1
        return cut(1.5) if self.time >= self.first else 1.0, True


LEVEL, PRICES = 0, np.zeros(2)


class Market(sounder.CompiledEnv):
    """It reads what a hook may change. Now and then it has a step or a start that only Python can take."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)
    max_steps = 5
    logged = ("time",)

    bonus: int = 0
    rare: int = 10**9
    stuck: int = -1
    time: int
    wealth: np.ndarray = np.zeros(2)

    def start(self, rng):
        self.wealth[0] = rng.random()
        self.wealth[1] = 2 ** (-1 if self.time == self.rare + 2 else 1)

    def observe(self, out):
        out[0], out[1] = self.wealth[0], self.wealth[1]

    def advance(self, action, rng):
        self.time += 1
        self.wealth[action] += rng.random()
        while self.time == self.stuck:
            pass
        if self.time in (self.rare, self.rare + 7):
            self.wealth[0] *= 2**-action
        return LEVEL + PRICES[1] + self.bonus, False
