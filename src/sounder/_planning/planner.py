"""An agent that thinks before it acts."""

import contextlib
import functools
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sounder._agent.agent import Agent
from sounder._agent.policy import Policy
from sounder._compiled_env import Compilable
from sounder._config import schema
from sounder._config.tree_search import TreeSearch
from sounder._data.batch import OBSERVED
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.compiled.wrapping import limit_of
from sounder._envs.forking import global_generator
from sounder._envs.generators import Generators
from sounder._planning.hiding import nature_of
from sounder._planning.lookahead import Lookahead
from sounder._planning.player import SearchingPolicy, Thinking, require_searchable
from sounder._planning.simulators import Simulator, already_over, simulator_for
from sounder._planning.trees import GOING
from sounder._seeding import derive
from sounder._specs.lists import Outgrown
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._envs.compiled.rules import Rules

_SIMULATIONS = 200


@dataclass(frozen=True)
class Analysis:
    """The result of `Planner.search`. Each array has an entry for each action, or for each item of a `Pick`."""

    action: Any
    """The action that `act` would return."""
    values: np.ndarray
    """The mover's expected discounted return after each action, or NaN for one that was not tried."""
    visits: np.ndarray
    """How many simulations began with each action."""
    probabilities: np.ndarray
    """The agent's policy as the search has improved it."""


class Planner:
    """An `Agent` that searches before each move, until the first of `simulations` (200) and `seconds`.

    It is a player wherever an `Agent` is. `gamma` is by default the discount that the agent learnt with.
    docs/planning.md has the rest.
    """

    def __init__(
        self,
        agent: Agent,
        simulations: int | None = None,
        seconds: float | None = None,
        *,
        gamma: float | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(agent, Agent):
            raise ConfigError(
                f"A Planner takes one Agent, such as run.agent or run.agents['player_0'], not {agent!r:.80}."
            )
        require_searchable(agent._policy.network)
        search = TreeSearch(_SIMULATIONS if simulations is seconds is None else simulations, seconds)
        gamma = agent._policy.gamma if gamma is None else schema.read("gamma", schema.number(0, 1), gamma)
        if gamma is None:
            raise ConfigError(
                "This agent was saved without its discount. Pass the gamma of its run's last row."
            )
        self.agent, self._seed = agent, schema.read("seed", schema.integer(0), seed)
        self._thinking = Thinking(search, gamma, agent._policy.value_offset)
        self._plain: Policy | None = None
        self._lookaheads: dict[Any, Lookahead] = {}
        self._rules: dict[Any, tuple[Any, Any]] = {}

    @property
    def _policy(self) -> SearchingPolicy:
        """It follows the agent's, which is replaced when the user takes `agent.module`."""
        if self._plain is not self.agent._policy:
            self._plain, self._lookaheads = self.agent._policy, {}
            self._searching = SearchingPolicy(**vars(self._plain), thinking=self._thinking)
        return self._searching

    def act(self, env: Any, observation: Any = None, info: Any = None, *, deterministic: bool = True) -> Any:
        """Return the action for whoever is to move in `env`, as it stands. It is left unchanged.

        A Gymnasium environment cannot say what it shows, so give the `observation` and `info` that it last returned.
        """
        return self.search(env, observation, info, deterministic=deterministic).action

    def search(
        self, env: Any, observation: Any = None, info: Any = None, *, deterministic: bool = True
    ) -> Analysis:
        """Do what `act` does, and return all that the search found."""
        if isinstance(env, type | str) or not hasattr(env, "step"):
            raise ConfigError(
                f"A Planner acts on an environment or a game, as it stands, and not on {env!r:.80}."
            )
        with Generators():
            root = simulator_for(env, observation, info)
        if root.status != GOING:
            raise already_over(root.name)
        interface, seen = self._policy.architecture.interface, root.seen_by(root.turn)
        if (
            info is None
            and interface.masks == "info"
            and not interface.masks_optional
            and seen
            and not seen[1]
        ):
            raise ConfigError(
                "This agent was trained with the action masks in `info`. Call act(env, observation, info)."
            )
        while True:
            try:
                return self._search(self._lookahead(root), root, deterministic)
            except Outgrown as outgrown:
                grown = self._policy.architecture.interface.grown(outgrown)
                self._searching, self._lookaheads = (
                    cast(SearchingPolicy, self._policy.resized(grown.capacities)),
                    {},
                )

    def _search(self, lookahead: Lookahead, root: Simulator, deterministic: bool) -> Analysis:
        interface = self._policy.architecture.interface
        seen = [np.zeros_like(lookahead.searcher.batch.block[name][0, 0]) for name in OBSERVED]
        with root.blamed():
            root.write(root.turn, interface, *seen)
        if interface.masks and not seen[-1].any():
            raise ConfigError(
                f"No action is legal in this state of {root.name}, so there is no move to find."
            )
        which, turns = np.zeros(1, np.int64), np.array([root.turn])
        found = lookahead.search(which, turns, seen, not deterministic, lambda n: root, self._compiled(root))
        options = slice(max(1, interface.actions.options(seen[0])[0]))
        weights = np.exp(found.logits[0, options] - found.logits[0].max())
        action = int(found.actions[0] + interface.actions.starts[0])
        return Analysis(
            action, found.values[0, options], found.visits[0, options].astype(int), weights / weights.sum()
        )

    def _lookahead(self, root: Simulator) -> Lookahead:
        interface = self._policy.architecture.interface
        if problem := interface.mismatch(root.interface()):
            raise ConfigError(f"The agent cannot play {root.name}: {problem}.")
        nature = nature_of(root, interface, self._policy.natures)
        if (key := (root.name, tuple(root.agents), root.turn, nature)) not in self._lookaheads:
            policy, seeds = (
                self._policy.for_seat(root.agents[root.turn]),
                [derive(self._seed, "search", root.turn)],
            )
            self._lookaheads[key] = Lookahead(
                policy.runner(), interface, policy.thinking, root, nature, [root.turn], seeds
            )
        return self._lookaheads[key]

    def _compiled(self, root: Simulator) -> "tuple[Rules, np.ndarray] | None":
        """Return the root's rules and the address of its state, if it can be compiled."""
        if not (self._policy.compiled and isinstance(bare := root.layers()[-1], Compilable)):
            return None
        from sounder._envs.compiled.rules import rules_of

        try:
            rules, row = self._rules.get(key := (type(bare), limit_of(root.env)), (None, None))
            if rules and not rules.have_changed():
                with contextlib.suppress(Uncompilable):  # Its settings may call for other code.
                    rules.pack(bare, row[0])
                    return rules, np.array([row.ctypes.data])
            rules = rules_of(root.env)
            self._rules[key] = rules, (row := rules.blank(1, global_generator()))
            rules.pack(bare, row[0])
        except Uncompilable as refusal:
            warnings.warn(f"{root.name} is not compiled: {refusal}. It is searched as Python.", stacklevel=3)
            return None
        return rules, np.array([row.ctypes.data])

    def __reduce__(self) -> tuple[Any, ...]:
        search, gamma, _ = self._policy.thinking
        named = {"gamma": gamma, "seed": self._seed}
        return functools.partial(Planner, **named), (self.agent, search.simulations, search.seconds)

    def __repr__(self) -> str:
        settings = "".join(
            f", {name}={value}" for name, value in vars(self._policy.thinking.search).items() if value
        )
        return f"Planner({self.agent!r}{settings})"
