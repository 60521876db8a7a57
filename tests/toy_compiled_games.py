"""Compiled games written as users write them. Not in a test module, whose `assert`s pytest rewrites."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import sounder

DOUBT, RAISE, DOUBT_AT_START, TURN, REWARD, OBSERVATION, MASK = range(1, 8)


class Race(sounder.CompiledGame):
    """Three players, chance, masks, extra turns, noise, rewards for those who wait, and a time limit.

    A `fault` comes at the fourth move of the second game, or at the start of the third.
    """

    players = 3
    observation_space = Dict(places=Box(-9, 99, (3,)), die=Discrete(3))
    action_space = Discrete(3, start=1)
    max_steps = 7
    logged = ("moves",)

    fault: int
    games: int
    moves: int
    mover: int
    die: int
    places: np.ndarray = np.zeros(3, np.int64)

    def start(self, rng):
        self.games += 1
        self.places = np.zeros(3, np.int64)
        self.moves, self.mover, self.die = 0, rng.integers(3), rng.integers(3)
        self.die += self.overflow(self.fault == DOUBT_AT_START and self.games == 3)

    def turn(self):
        return 3 if self.is_due(TURN) else self.mover

    def advance(self, action, rewards, rng):
        self.moves += 1
        self.places[self.mover] += action + self.overflow(self.is_due(DOUBT))
        assert not self.is_due(RAISE), "a false start"
        rewards[(self.mover + 1) % 3] = np.nan if self.is_due(REWARD) else -0.25 * action
        if self.places[self.mover] >= 8:
            rewards[self.mover] = 1
            return True
        self.die = rng.integers(3)
        self.mover = (self.mover + (self.die > 0)) % 3
        return False

    def observe(self, player, out):
        for n in range(3):
            out["places"][n] = self.places[(player + n) % 3] + self.np_random.integers(2)
        out["die"][0] = 3 if self.is_due(OBSERVATION) else self.die

    def legal(self, player, out):
        for option in range(3):
            out[option] = option != self.die and not self.is_due(MASK)

    def redraw(self, player, rng):
        self.die = 100 * player + rng.integers(100)

    def is_due(self, fault):
        return self.fault == fault and self.games == 2 and self.moves == 4

    def overflow(self, is_due):
        """Return 0, in a way that compiled code leaves to Python if it is due."""
        large = 2**62 if is_due else 0
        return large * 4 - large * 4


class Tug(sounder.CompiledGame):
    """Both pull at once."""

    observation_space, action_space = Box(-9, 9, (2,)), Box(-2, 2, (1,))
    max_steps = 5

    knot: float

    def start(self, rng):
        self.knot = rng.random() - 0.5

    def advance(self, action, rewards, rng):
        self.knot += action[0, 0] - action[1, 0]
        rewards[0], rewards[1] = self.knot, -self.knot
        return abs(self.knot) > 3

    def observe(self, player, out):
        out[player] = self.knot
