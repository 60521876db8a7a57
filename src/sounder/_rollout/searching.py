"""Choosing actions by tree search: for a `Planner`, for an algorithm that learns from search, and for a teacher."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import OBSERVED, Batch
from sounder._envs.base import EnvInstances, Envs
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.games import Games
from sounder._envs.generators import Generators
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._planning.hiding import Nature, nature_of
from sounder._planning.lookahead import Lookahead
from sounder._planning.player import SearchingPolicy, Thinking, require_searchable
from sounder._planning.searcher import Found
from sounder._planning.simulators import Game, Simulator, Solo, simulator_for
from sounder._rollout.runners import PolicyRunner
from sounder._rollout.selectors import LATEST, PolicySelector
from sounder._seeding import derive
from sounder._specs.interface import Interface
from sounder._specs.lists import Outgrown
from sounder.errors import ConfigError


class _Openings:
    """Each episode begins with moves at random: any number, up to this `share` of its environment's last episode."""

    def __init__(self, share: float, seeds: Sequence[int]) -> None:
        self._share, self._rngs = share, [np.random.default_rng(derive(seed, "opening")) for seed in seeds]
        self._moves, self._lengths = np.zeros((2, len(seeds)), int)

    def begin(self, envs: Iterable[int]) -> None:
        for n in envs:
            self._lengths[n], self._moves[n] = (
                self._rngs[n].integers(int(self._share * self._moves[n]) + 1),
                0,
            )

    def move(self, envs: np.ndarray) -> np.ndarray:
        """Count a move in each of these environments, and return whether it belongs to the opening."""
        self._moves[envs] += 1
        return self._moves[envs] <= self._lengths[envs]

    def choose(self, n: int, legal: np.ndarray) -> int:
        options = legal.nonzero()[0]
        return options[self._rngs[n].integers(len(options))]


class SearchSelector(PolicySelector):
    """A search overrules the network's choice, and leaves its own policy and value in `outputs` and `values`.

    Under `SAMPLE` it draws from that policy. The `outputs` of a random opening are NaN. Earlier versions do not search.
    """

    searches = True

    def __init__(
        self,
        envs: Envs,
        places: Sequence[int],
        runner: Runner,
        thinking: Thinking,
        natures: dict[Any, Nature],
        epsilon: float = SAMPLE,
    ) -> None:
        super().__init__(envs, places, runner, epsilon)
        require_searchable(runner.network)
        if not isinstance(envs, EnvInstances):
            raise ConfigError(
                f"Search plays on copies of one environment, and {envs.source.name} is a vector."
            )
        self._envs: Any = envs
        self._places = np.array(places)
        with Generators():
            example = self._simulator(0)
        seeds = [derive(envs.placement.seed, "search", index, places[0]) for index in envs.placement.indices]
        self._new_lookahead = functools.partial(
            Lookahead,
            thinking=thinking,
            example=example,
            nature=nature_of(example, self.interface, natures),
            places=places,
            seeds=seeds,
        )
        self.lookahead = self._new_lookahead(runner, self.interface)
        self._openings = _Openings(thinking.search.random_opening, seeds)
        self._rules = None
        try:
            self._rules = cast(Any, envs).rules() if envs.compiled else None
        except Uncompilable as refusal:
            warnings.warn(f"{envs.source.name} is searched as Python: {refusal}.", stacklevel=1)

    @classmethod
    def of_planner(cls, envs: Envs, place: int, planner: SearchingPolicy, epsilon: float) -> "SearchSelector":
        runner = planner.for_seat(envs.agents[place]).with_room_of(envs.interfaces[place]).runner()
        return cls(envs, [place], runner, planner.thinking, planner.natures, epsilon)

    def choose(self, batch: Batch, t: int, env_actions: np.ndarray) -> int:
        self.begin_episodes(np.flatnonzero(batch.starts[t]).tolist())
        if (failed := super().choose(batch, t, env_actions)) < 0:
            self._overrule(batch, t, np.flatnonzero(batch.valid[t]))
        return failed

    def choose_few(self, batch: Batch, columns: np.ndarray, env_actions: np.ndarray) -> int:
        if (failed := super().choose_few(batch, columns, env_actions)) < 0:
            self._overrule(batch, 0, columns[self.versions[columns] == LATEST])
        return failed

    def resize(self, interface: Interface) -> None:
        super().resize(interface)
        self.lookahead = self._new_lookahead(self.runner, interface)

    def begin_episodes(self, envs: Iterable[int]) -> None:
        self._openings.begin(envs)

    def search(self, batch: Batch, t: int, columns: np.ndarray) -> Found:
        """Search from the states in which these columns are to take step `t`."""
        envs, (which, seats) = self._envs, np.divmod(columns, len(self.places))
        while True:
            compiled, seen = None, [batch.block[name][t, columns] for name in OBSERVED]
            if self._rules and envs.compiled and envs.prepare(t):
                compiled = self._rules, envs.states.ctypes.data + which * envs.states.strides[0]
            try:
                return self.lookahead.search(
                    which, self._places[seats], seen, self.epsilon < 0, self._simulator, compiled
                )
            except Outgrown as outgrown:
                if not batch.on_outgrown:
                    raise
                batch.on_outgrown(outgrown)

    def _overrule(self, batch: Batch, t: int, columns: np.ndarray) -> None:
        is_opening = self._openings.move(columns // len(self.places))
        for column in columns[is_opening].tolist():
            legal = batch.masks[t, column] if batch.masks.size else np.ones(batch.outputs.shape[2])
            batch.actions[t, column] = self._openings.choose(column // len(self.places), legal)
            batch.outputs[t, column] = np.nan
        if len(columns := columns[~is_opening]) and self.epsilon < 1:
            found = self.search(batch, t, columns)
            batch.actions[t, columns, 0], batch.outputs[t, columns] = found.actions, found.logits
            batch.values[t, columns] = found.value * self.runner.scaling.reward[0]

    def _simulator(self, n: int) -> Simulator:
        envs = self._envs
        if not isinstance(envs, Games):
            vars(envs.instance(n))  # A compiled one takes its state back.
            return Solo(envs.envs[n])
        return simulator_for(envs.envs[n]) if envs.compiled else Game(envs.games[n], envs.turns[n])


class TaughtSelector(PolicySelector):
    """The student acts. In its `outputs`, a `Planner` marks what it would have done, while the state is at hand."""

    searches = True

    def __init__(self, envs: Envs, places: Sequence[int], runner: Runner, teacher: SearchingPolicy) -> None:
        super().__init__(envs, places, runner)
        if problem := teacher.architecture.interface.mismatch(self.interface):
            raise ConfigError(f"The teacher cannot play this environment: {problem}.")
        teacher = cast(SearchingPolicy, teacher.with_room_of(self.interface))
        self._teacher = SearchSelector.of_planner(envs, places[0], teacher, GREEDY)
        self._rows = PolicyRunner(envs, self._teacher).rollout
        """The student's observations, as the teacher reads them."""

    def choose(self, batch: Batch, t: int, env_actions: np.ndarray) -> int:
        if (failed := super().choose(batch, t, env_actions)) < 0:
            rows, columns = self._rows, np.flatnonzero(batch.valid[t])
            observations = self.interface.observations.read(batch.features[t], batch.pixels[t])
            rows.interface.observations.write(observations, rows.features[0], rows.pixels[0])
            rows.masks[0] = not batch.masks.size
            rows.masks[0, :, : batch.masks.shape[2]] = batch.masks[t, :, : rows.masks.shape[2]]
            batch.outputs[t] = 0
            batch.outputs[t, columns, self._teacher.search(rows, 0, columns).actions] = 1
        return failed
