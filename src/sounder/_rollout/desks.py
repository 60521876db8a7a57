"""Where the players of games are shown their observations and choose. A desk has a column for each of its seats."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import Batch
from sounder._envs.games import Games, legal_options
from sounder._envs.turns import Sight
from sounder._kernels.sampling import SAMPLE, choose
from sounder._rollout.baselines import Script
from sounder._rollout.collector import cannot_act
from sounder._seeding import derive
from sounder._specs import feedback
from sounder._specs.interface import MASK_KEY
from sounder._specs.structure import Malformed


class Desk(ABC):
    """It plays the agents at `places` in every game. Column `n * len(places) + k` is the `k`th of them in game `n`."""

    def __init__(self, games: Games, places: list[int]) -> None:
        self.games, self.places = games, places
        self.columns = len(games.games) * len(places)

    @abstractmethod
    def show(self, column: int, sight: Sight, reward: float) -> None:
        """It is this seat's turn. `reward` is what it has gained since its last."""

    @abstractmethod
    def act(self, columns: list[int]) -> Any:
        """A member of the action space for each."""

    def leave(self, column: int, sight: Sight, reward: float, terminated: bool) -> None:  # noqa: B027
        """The seat's episode is over."""

    def pay(self, column: int, reward: float) -> None:  # noqa: B027
        """The seat has left, and its game, which goes on, pays it."""

    def clear(self, column: int) -> None:  # noqa: B027
        """The seat's game is over, or has raised."""

    def is_full(self, column: int) -> bool:
        """Whether it must wait for the next rollout."""
        return False


class PlainDesk(Desk):
    """The user's function, or else chance."""

    def __init__(self, games: Games, place: int, function: Callable[..., Any] | None) -> None:
        super().__init__(games, [place])
        interface, seed = games.interfaces[place], games.placement.seed
        self._layout, self._scripts = interface.actions, list[Script]()
        if function:
            script = Script(function, not interface.masks_optional and bool(interface.masks))
            # An evaluation plays one game at a time.
            self._scripts = [script if games.placement.role == "eval" else script.twin() for _ in games.games]
        self._rngs = [
            np.random.default_rng(derive(seed, "actions", n, place)) for n in games.placement.indices
        ]
        self._shown: list[Any] = [None] * self.columns

    def clear(self, column: int) -> None:
        if self._scripts:
            self._scripts[column].reset()

    def show(self, column: int, sight: Sight, reward: float) -> None:
        legal = legal_options(self._layout, sight)
        self._shown[column] = (
            sight.observation,
            np.ones(self._layout.logits, bool) if legal is None else legal != 0,
        )

    def act(self, columns: list[int]) -> Any:
        actions = np.array([self._choose(column, *self._shown[column]) for column in columns])
        return self._layout.separate(actions, self._layout.commands(actions).astype(np.float32))

    def _choose(self, column: int, observation: Any, legal: np.ndarray) -> np.ndarray:
        layout, rng = self._layout, self._rngs[column]
        if self._scripts:
            return self._scripts[column].act(observation, legal, layout)
        choices = self.games.draw_legal(layout, legal, rng) if layout.logits else []
        return np.concatenate([choices, rng.uniform(-1, 1, layout.continuous)])


class NetworkDesk(Desk):
    """All its seats that are due act in one call. Each has its own memory.

    If it is `learning`, the network is told which agent each seat is, and its critic is shown the state.
    """

    def __init__(self, games: Games, places: list[int], runner: Runner, learning: bool = False) -> None:
        super().__init__(games, places)
        self.runner, self.epsilon, architecture = runner, SAMPLE, runner.network.architecture
        self._interface = architecture.interface.for_acting_in(
            games.interfaces[places[0]], architecture.visible_space
        )
        self._feedback = architecture.feedback
        self._central = self._interface.central_key if learning else None
        self.now = runner.network.blank_batch(1, self.columns)
        self.now.masks[:] = True
        if learning and (identity := self._interface.observations.identity):
            self.now.features[0, :, identity.columns] = np.tile(np.eye(len(places)), (len(games.games), 1))
        seed, indices = games.placement.seed, games.placement.indices
        # The first agent draws as a Gymnasium environment of that index would.
        seeds = [derive(seed, "actions", n, *[place] * bool(place)) for n in indices for place in places]
        self._streams = np.array(seeds, np.uint64)
        self._commands = np.zeros((self.columns, self._interface.actions.continuous), np.float32)
        self.chosen = np.zeros_like(self.now.actions[0])
        self.live = [False] * self.columns
        """Whether a seat is in the middle of an episode."""
        self._state_of: tuple[int, int, int] | None = None
        """The game, its step, and the column that was last shown a state."""

    def show(self, column: int, sight: Sight, reward: float) -> None:
        now, first = self.now, not self.live[column]
        self._write(column, sight, reward, first)
        now.starts[0, column], self.live[column] = first, True
        legal = legal_options(self._interface.actions, sight)
        if self._interface.masks:
            now.masks[0, column] = True if legal is None else legal
        elif legal is not None and not legal.all():
            raise Malformed(
                f"it gave an {MASK_KEY!r} only now, when the agent had been made without masks. Give one from reset "
                "too, all ones if every action is legal there"
            )

    def act(self, columns: list[int]) -> Any:
        self._choose(self.runner, chosen := np.array(columns))
        return self._interface.actions.separate(self.chosen[chosen], self._commands[chosen])

    def leave(self, column: int, sight: Sight, reward: float, terminated: bool) -> None:
        self.live[column] = False

    def clear(self, column: int) -> None:
        self.live[column] = False

    def _choose(self, runner: Runner, columns: np.ndarray) -> None:
        now, commands = self.now, np.empty_like(self._commands)
        now.valid[0], now.valid[0, columns] = False, True
        runner.think(now, columns)
        if (failed := choose.unchecked(runner.choices(now), 0, self._streams, self.epsilon, commands)) >= 0:
            raise self.fault(now, 0, failed)
        self.chosen[columns], self._commands[columns] = now.actions[0, columns], commands[columns]

    def fault(self, batch: Batch, t: int, column: int) -> Exception:
        game, seat = divmod(column, len(self.places))
        name = self.games.agents[self.places[seat]]
        return cannot_act(
            batch, t, column, lambda problem: self.games.fault(game, f"for {name!r}, {problem}")
        )

    def _write(self, column: int, sight: Sight, reward: float, first: bool) -> None:
        now, layout = self.now, self._interface.observations
        features, pixels = now.features[0, column], now.pixels[0, column]
        layout.write(sight.observation, features, pixels)
        if self._central:
            self._write_state(column, features, pixels)
        if now.states.size and not first:
            now.states[0, column] = now.states[1, column]
        if width := self._feedback:
            told = features[None, -width:]
            feedback.advance(self._interface.actions, told, self.chosen[column, None], told)
            told[:, feedback.REWARD] = reward
            told *= not first

    def _write_state(self, column: int, features: np.ndarray, pixels: np.ndarray) -> None:
        """The game is asked once for all the seats that it shows together."""
        layout, game = self._interface.observations, column // len(self.places)
        moment = game, self.games.turns
        if self._state_of and self._state_of[:2] == moment:
            for leaf in layout.state:
                rows = (self.now.pixels if leaf.in_pixels else self.now.features)[0, :, leaf.columns]
                rows[column] = rows[self._state_of[2]]
        else:
            layout.write_state(self.games.state(game, str(self._central)), features, pixels)
            self._state_of = *moment, column
