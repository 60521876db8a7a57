"""Compiled environments written as users write them. Not in a test module, whose `assert`s pytest rewrites."""

import dataclasses
import enum

import gymnasium
import numba
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

import sounder


def as_python(make):
    """A wrapper keeps an environment from being compiled, and leaves the network compiled."""
    return lambda **settings: gymnasium.Wrapper(make(**settings))


class Slide(sounder.CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(3, start=-1)
    max_steps = 6
    logged = ("episodes", "x")

    x: float
    episodes: int
    push: float = 0.5
    visits: np.ndarray = np.zeros(3, np.int32)

    def start(self, rng):
        self.x = rng.uniform(-1, 1)
        self.episodes += 1

    def advance(self, action, rng):
        self.x += self.push * action + rng.normal(0, 0.1)
        self.visits[action] += 1
        return -abs(self.x), abs(self.x) > 1.5

    def observe(self, out):
        out[0], out[1] = self.x, self.visits[0]


class Side(enum.IntEnum):
    LEFT, RIGHT = 0, 1


@dataclasses.dataclass
class Rules:
    toll: float = 0.25


MOVES = [(0, -1), (0, 1), (1, 0)]


@numba.njit
def wrapped(place, size=5):
    return place % size


class Room(Slide):
    """Every kind of observation, of attribute and of method."""

    observation_space = Dict(
        clock=Box(0, 2e9, (1,), np.float64),
        side=Discrete(2, start=-1),
        cell=MultiDiscrete([5, 5]),
        flags=MultiBinary(2),
        depth=Box(-9, 9, (), np.int16),
        view=Box(0, 255, (2, 5, 5, 1), np.uint8),
    )
    action_space = MultiDiscrete([3, 2])

    cell: tuple[int, int] = (0, 0)
    mode: str = "strict"
    time = 0

    def __init__(self):
        self.rules, self.goal = Rules(), 3

    @property
    def arrived(self):
        return self.cell[0] == self.goal

    def start(self, rng):
        super().start(rng)
        self.cell = 0, rng.integers(5)

    def advance(self, action, rng):
        down, right = MOVES[action[0]]
        self.cell = self.cell[0] + down, wrapped(self.cell[1] + right)
        self.time += 1
        if self.arrived:
            return 1, True
        return self.cost(action[1], scale=2.0), False

    def cost(self, side, scale=1.0):
        return -scale * self.rules.toll if side == Side.LEFT and self.mode == "strict" else 0.0

    def observe(self, out):
        out["clock"] = 1.7e9 + self.time
        out["side"][0] = -1 if self.cell[1] < 2 else 0
        out["cell"][0], out["cell"][1] = self.cell
        out["flags"][self.time % 2] = 1
        out["depth"][0] = -self.cell[0]
        out["view"][1, self.cell[0], self.cell[1], 0] = 200

    def legal(self, out):
        out[0] = self.cell[1] > 0
        out[3] = out[4] = self.cell[1] != 2


class Drift(sounder.CompiledEnv):
    """An image, and arrays that are rebound while another name still has the old one."""

    observation_space = Box(0, 255, (8, 8), np.uint8)
    action_space = Box(-2, 2, (2,), np.float64)
    max_steps = 5

    place: np.ndarray = np.zeros(2)
    last: np.ndarray = np.zeros(2)

    def start(self, rng):
        self.place *= 0

    def advance(self, action, rng):
        before, jerk = self.place, action[0] - self.last[0]
        self.place, self.last = self.place + action, action
        return self.place[0] - before[0] - abs(jerk), False

    def observe(self, out):
        out[int(np.clip(4 + self.place[0], 0, 7)), int(np.clip(4 + self.place[1], 0, 7))] = 255


class Dice(sounder.CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (9,))
    action_space = Discrete(1)

    deck: np.ndarray = np.arange(6)
    drawn: np.ndarray = np.zeros(7)

    def start(self, rng): ...

    def advance(self, action, rng):
        rng.shuffle(self.deck)
        self.drawn[0], self.drawn[1] = rng.integers(7), rng.integers(-3, 2**40) % 1000
        self.drawn[2], self.drawn[3] = rng.integers(2**32) % 1000, rng.integers(1, 3, 4, endpoint=True)[3]
        self.drawn[4] = rng.choice((3, 5, 9), p=(0.2, 0.5, 0.3))
        self.drawn[5] = rng.choice(9, 6, replace=False)[1] + rng.choice(20_000, 500, replace=False)[1]
        self.drawn[6] = rng.uniform(0, self.deck)[2]
        return rng.random(), False

    def observe(self, out):
        for n in range(7):
            out[n] = self.drawn[n]
        out[7:] = self.deck[0], 0.5


class Fault(enum.IntEnum):
    INDEX, INDEX_ARRAY, SHAPE, ASSERTION, OBSERVATION, LAST_OBSERVATION, REWARD, MASK, RESET = range(9)


class Faulty(sounder.CompiledEnv):
    """Environment 2 goes wrong at its fourth step."""

    observation_space = Box(-9, 9, (1,))
    action_space = Discrete(2)

    fault: int
    index: int
    time: int
    cells: np.ndarray = np.zeros(3)

    def __init__(self, **settings):
        super().__init__(**settings)
        self.index = sounder.env_context().index

    def is_due(self, fault):
        return self.fault == fault and self.index == 2 and self.time == 4

    def start(self, rng):
        assert not self.is_due(Fault.RESET), "cannot start"

    def mark(self):
        self.cells[3 * self.is_due(Fault.INDEX)] = 1
        self.cells[np.full(1, 3 * self.is_due(Fault.INDEX_ARRAY))] = 1
        self.cells += self.cells[: 3 - self.is_due(Fault.SHAPE)]

    def advance(self, action, rng):
        self.time += 1
        self.mark()
        assert not self.is_due(Fault.ASSERTION), "out of stock"
        reward = np.nan if self.is_due(Fault.REWARD) else self.time
        return reward, self.is_due(Fault.LAST_OBSERVATION) or self.is_due(Fault.RESET)

    def observe(self, out):
        out[0] = np.inf if self.is_due(Fault.OBSERVATION) or self.is_due(Fault.LAST_OBSERVATION) else 0

    def legal(self, out):
        out[0] = out[1] = not self.is_due(Fault.MASK)


class Queues(sounder.CompiledEnv):
    """Two lists of chance lengths, one of records and not stacked, beside a fixed part."""

    observation_space = Dict(
        clock=Box(0, 99, ()),
        jobs=Sequence(Dict(due=Box(0, 1, (2,), np.float64), kind=Discrete(3, start=-1))),
        tools=Sequence(Discrete(2), stack=True),
    )
    action_space = sounder.Pick("jobs")
    max_steps = 5

    room: int = 6
    most: int = 6
    jobs: int
    clock: int
    luck: float

    @property
    def max_items(self):
        return {"jobs": self.room, "tools": 2}

    def start(self, rng):
        self.jobs, self.clock, self.luck = 1, 0, 0.5

    def advance(self, action, rng):
        self.jobs, self.luck = rng.integers(self.most + 1), rng.random()
        self.clock += 1
        return action, False

    def observe(self, out):
        out["clock"] = self.clock
        out["tools"].rows(self.jobs % 3)[:] = 1
        jobs = out["jobs"].rows(self.jobs)
        jobs["due"] = self.luck
        for n in range(len(jobs["kind"])):
            jobs["due"][n, 1], jobs["kind"][n] = n / 8, n % 3 - 1

    def legal(self, out):
        for n in range(len(out)):
            out[n] = self.clock < 5 and n % 2 == 0
