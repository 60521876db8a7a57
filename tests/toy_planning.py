"""Small games and environments whose exact values are known. Not in a test module, whose `assert`s pytest rewrites."""

import random

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Sequence

import sounder

NODES, END = 8, -1


class Tree(sounder.CompiledGame):
    """Any small game of three players, as tables. A move leads to the first of two nodes, or by `chance` to the other.

    It starts at node 0. A player is shown the node, unless it is one of those in which `masked` shows node 0.
    """

    players = 3
    observation_space, action_space = Discrete(NODES), Discrete(2)

    movers: np.ndarray = np.zeros(NODES, np.int64)
    successors: np.ndarray = np.full((NODES, 2, 2), END)
    chance: np.ndarray = np.zeros((NODES, 2))
    payoffs: np.ndarray = np.zeros((NODES, 2, 3))
    shown: np.ndarray = np.arange(NODES)
    node: int

    def start(self, rng):
        self.node = 0

    def turn(self):
        return self.movers[self.node]

    def advance(self, action, rewards, rng):
        for player in range(3):
            rewards[player] = self.payoffs[self.node, action, player]
        chance = self.chance[self.node, action]
        following = self.successors[self.node, action, 1 if chance and rng.random() < chance else 0]
        self.node = max(following, 0)
        return following == END

    def observe(self, player, out):
        out[0] = self.shown[self.node]


def tree(nodes, **settings):
    """Return a `Tree` from `{node: (mover, move, move)}`. A move is `(payoffs, successor, other successor, chance)`."""
    game = Tree(**settings)
    for node, (game.movers[node], *moves) in nodes.items():
        for action, (payoffs, *rest) in enumerate(moves):
            game.payoffs[node, action, : len(payoffs)] = payoffs
            first, other, game.chance[node, action] = (*rest, *(END, END, 0)[len(rest) :])
            game.successors[node, action] = first, other
    return game


class Walk(sounder.CompiledEnv):
    """Action 0 ends the episode and pays `prize`. Action 1 pays 1, and goes on while there are steps `left`."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    prize: float
    length: int = 3
    left: int

    def start(self, rng):
        self.left = self.length

    def advance(self, action, rng):
        self.left -= 1
        return (1.0, self.left == 0) if action else (self.prize, True)

    def observe(self, out):
        out[0] = max(self.left, 0)


class Coin(gymnasium.Env):
    """Call a coin, for a reward of 1. It is tossed after the call, by the generator that `source` names."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, source="np_random"):
        self.source, self.generator, self.legacy = source, np.random.default_rng(0), np.random.RandomState(0)
        self.bound = random.Random(0).random
        enclosed = np.random.default_rng(0)
        self.closure = lambda: enclosed.random()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        draw = np.random if self.source == "global" else getattr(self, self.source)
        toss = (draw() if callable(draw) else draw.random()) < 0.5
        return np.zeros(1, np.float32), float(action == toss), True, False, {}


class Drawn(gymnasium.Env):
    """Call three coins, all tossed at the start by what `make(self, seed)` gives, beside a number that is shown."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, make=lambda self, seed: self.np_random):
        self.make = make

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        generator = self.make(self, seed)
        self.shown, self.coins = generator.random(), [generator.random() < 0.5 for _ in range(3)]
        return np.float32([self.shown]), {}

    def step(self, action):
        return np.float32([self.shown]), float(action == self.pop()), not self.coins, False, {}

    def pop(self):
        return self.coins.pop()


class Derived(Drawn):
    """The coins are not shown, but they follow from the number that is."""

    def pop(self):
        return self.shown < len(self.coins) / 4 + 0 * self.coins.pop()


class Redrawn(Drawn):
    def redraw(self, rng):
        self.coins = list(rng.random(len(self.coins)) < 0.5)


class Blurred(gymnasium.Env):
    """Call the side of a point that drifts, and is seen through noise."""

    observation_space, action_space = Box(-9, 9, (1,)), Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.left = self.np_random.normal(), 6
        return self.look(), {}

    def step(self, action):
        reward, self.left = float(action == (self.point > 0)), self.left - 1
        self.point += self.np_random.normal(0, 0.1)
        return self.look(), reward, not self.left, False, {}

    def look(self):
        return np.float32([self.point + self.np_random.normal()])


class Viewed(gymnasium.Env):
    """It pays its action, which it writes into one view of an array and reads from another."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self):
        self.board = np.zeros((2, 3), np.float32)
        self.views = {"column": self.board[::-1, 2], "row": np.broadcast_to(self.board[1], (2, 3))}

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.views["column"][0] = action
        return np.zeros(1, np.float32), float(self.views["row"][1, 2]), True, False, {}


class Growing(gymnasium.Env):
    """Pick one of two items. The second leads to a list with `more`, in which any pays 1."""

    observation_space, action_space = Sequence(Box(0, 1, (1,)), stack=True), sounder.Pick()

    def __init__(self, more=0):
        self.more = more

    def reset(self, seed=None, options=None):
        self.is_first = True
        return np.zeros((2, 1), np.float32), {}

    def step(self, action):
        reward, ended, self.is_first = float(not self.is_first), not (self.is_first and action), False
        return np.ones((2 + self.more, 1), np.float32), reward, ended, False, {}
