"""Running searches: many trees at once, whose leaves go through the network in one batch."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import OBSERVED, Batch
from sounder._models.distributions import IMPOSSIBLE
from sounder._models.heads import VALUE_OF_A_NAT
from sounder._planning import trees
from sounder._planning.player import Thinking
from sounder._planning.trees import (
    ACTION,
    ASKED,
    BUDGET,
    MEANS,
    NOISE,
    PRIOR,
    REQUEST,
    TURN,
    VISITS,
    Forest,
)
from sounder._specs.interface import Interface
from sounder._workers.machine import require_memory
from sounder.errors import EnvError, SounderError

_MOST_BYTES, _MOST_NODES = 2**28, 2**22
"""What one tree may take. When it is full, its simulations go on without adding to it."""
_TRUSTS = {True: 0.3, False: 1.5}
"""The weight of values against priors, by whether the search is noisy. One that is has to go on exploring."""
_FIRST_RACE, _GROWTH = 8, 16
"""Against the clock, a short race shows how long a simulation takes. Each next one is at most so many times longer."""


class World(Protocol):
    """The states that some trees are grown from."""

    name: str

    def grow(self, forest: Forest, active: np.ndarray) -> np.ndarray:
        """Answer these trees' requests, and return those of them that then wait for the network."""


class Found(NamedTuple):
    """What searches found, with a row for each. Values are the mover's, in the environment's units."""

    actions: np.ndarray
    """`[tree]`: the choice, counted from 0."""
    logits: np.ndarray
    """`[tree, option]`: those of the improved policy."""
    values: np.ndarray
    """`[tree, option]`: NaN for an action that was not tried."""
    visits: np.ndarray

    @property
    def value(self) -> np.ndarray:
        """`[tree]`: the mean value of the actions that were tried, under the improved policy."""
        logits = np.where(self.visits > 0, self.logits, IMPOSSIBLE)
        weights = np.exp(logits - logits.max(1, keepdims=True))
        return (weights * np.where(self.visits > 0, self.values, 0)).sum(1) / weights.sum(1)


class Seating(NamedTuple):
    """What a search knows of its players. `Forest` explains each."""

    identities: Sequence[int]
    zero_sum: bool
    has_chance: bool
    hidden: bool


def identities_of(interface: Interface, agents: Sequence[Any], places: Sequence[int]) -> list[int]:
    """Return `Forest.identities` for a network that plays at these places, and for those that shared it."""
    identity = interface.observations.identity
    if identity is None or not all(str(agents[place]) in interface.agents for place in places):
        return [trees.NO_COLUMN if place in places else trees.NO_NETWORK for place in range(len(agents))]
    columns = dict(zip(interface.agents, range(identity.start, identity.columns.stop), strict=True))
    return [columns.get(str(name), trees.NO_NETWORK) for name in agents]


class Searcher:
    """It has room for a tree for each of the `seeds`."""

    def __init__(
        self, runner: Runner, interface: Interface, thinking: Thinking, seating: Seating, seeds: Sequence[int]
    ) -> None:
        settings, gamma, value_offset = thinking
        self._runner, self._settings = runner, settings
        self.rngs = [np.random.Generator(np.random.SFC64(seed)) for seed in seeds]
        self.batch = batch = Batch(interface, runner.network.blank_batch(1, len(seeds)).block)
        batch.valid[:] = True
        count, options, players = len(seeds), interface.actions.logits, len(seating.identities)
        node_bytes = 4 * options * (MEANS + players)
        self._room = room = max(
            2, min(1 + (settings.simulations or _MOST_NODES), _MOST_NODES, _MOST_BYTES // node_bytes)
        )
        if count > 1 and settings.simulations:
            require_memory(
                count * room * node_bytes, f"Searching {count:,} trees", "Lower envs or simulations."
            )
        per_logit = 1 / VALUE_OF_A_NAT if runner.network.architecture.q_values else 1.0
        self._forest = Forest(
            trees=np.zeros((count, trees.TREE_FIELDS), np.int64),
            nodes=np.zeros((count * room, trees.NODE_FIELDS), np.int64),
            estimates=np.zeros(count * room, np.float32),
            edges=np.zeros((count * room * options, MEANS + players), np.float32),
            root=np.zeros((count, options, trees.ROOT_FIELDS)),
            seats=np.zeros((count, players, trees.SEAT_FIELDS), np.int64),
            spreads=np.zeros((count, players)),
            path=np.zeros((count, trees.LONGEST, 2), np.int64),
            gains=np.zeros((count, trees.LONGEST, players)),
            rewards=np.zeros((count, players)),
            **{name: batch.block[name][0] for name in (*OBSERVED, "outputs", "values")},
            identities=np.array(seating.identities, np.int64),
            units=np.array([1.0, value_offset, per_logit, 0.0]),
            zero_sum=np.array([seating.zero_sum]),
            hidden=seating.hidden,
            has_chance=seating.has_chance,
            gamma=float(gamma),
        )

    def search(self, world: World, which: np.ndarray, turns: np.ndarray, noisy: bool) -> Found:
        """Search the trees `which`, whose movers' observations are in those columns of `batch`'s first row.

        If it is `noisy`, the action is a draw from the improved policy, by Gumbel's trick.
        """
        started, forest = time.perf_counter(), self._forest
        forest.units[[trees.PER_VALUE, trees.TRUST]] = 1 / self._runner.scaling.reward[0], _TRUSTS[noisy]
        forest.trees[which] = 0
        forest.trees[which, REQUEST] = trees.EVALUATE
        forest.trees[which, TURN] = forest.trees[which, ASKED] = turns
        for player, column in enumerate(forest.identities.tolist()):
            if column >= 0:
                forest.features[which, column] = turns == player
        options = forest.root.shape[1]
        forest.root[which, :, NOISE] = (
            [self.rngs[n].gumbel(size=options) for n in which.tolist()] if noisy else 0
        )
        self._runner.assess(self.batch, which)
        if self._settings.seconds is None:
            self._race(world, which, self._settings.simulations or 0, np.inf)
        else:
            self._race_the_clock(world, which, started + self._settings.seconds)
        return self._found(world, which)

    def _race(self, world: World, which: np.ndarray, budget: int, deadline: float) -> None:
        forest, active = self._forest, which.copy()
        forest.trees[which, BUDGET] = budget
        while len(active := world.grow(forest, active)):
            self._runner.assess(self.batch, active)
            if deadline < np.inf and time.perf_counter() > deadline:
                forest.trees[which, BUDGET] = 0

    def _race_the_clock(self, world: World, which: np.ndarray, deadline: float) -> None:
        """Sequential halving must know its budget, so it is run a few times, each on the tree of the last."""
        most, done, more, is_last = self._settings.simulations or 2**62, 0, _FIRST_RACE, False
        while more > 0:
            before, done = time.perf_counter(), min(done + more, most)
            self._race(world, which, done, deadline)
            now = time.perf_counter()
            affordable = int(more * (deadline - now) / (now - before))
            if is_last or done == most or affordable < done // 2:
                return
            more, is_last = min(affordable, _GROWTH * done), affordable <= _GROWTH * done

    def _found(self, world: World, which: np.ndarray) -> Found:
        forest = self._forest
        if (forest.trees[which, REQUEST] == trees.STUCK).any():
            raise EnvError(
                f"In a search of {world.name}, the action mask allows no action, and the episode goes on."
            )
        edges = forest.edges.reshape(len(forest.trees), self._room, forest.root.shape[1], -1)[which, 0]
        visits, values = edges[..., VISITS], edges[np.arange(len(which)), :, MEANS + forest.path[which, 0, 1]]
        logits = np.where(edges[..., PRIOR] != 0, forest.root[which, :, trees.SCORE], IMPOSSIBLE)
        if not (np.isfinite(values).all() and np.isfinite(logits).all()):
            raise SounderError(
                f"In a search of {world.name}, a reward, an observation or the network's output is not finite."
            )
        return Found(forest.trees[which, ACTION], logits, np.where(visits > 0, values, np.nan), visits)
