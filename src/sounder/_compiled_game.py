"""`CompiledGame` as plain Python. `_envs/compiled` runs the same methods as machine code."""

import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from sounder._compiled_env import EVERYONE, OVER, Compilable, Position, is_of_kind
from sounder._specs.actions import ActionLayout
from sounder._specs.structure import Malformed, is_collection, leaves
from sounder.errors import ConfigError, _import_extra


class CompiledGame(Compilable):
    """A game that `train` and `evaluate` compile. Its players are named `player_0`, `player_1` and so on.

    Set `players` and the two spaces, annotate the fields that hold the state, and write `start`, `turn`, `advance`
    and `observe`. Any field can be given as a keyword argument. docs/games.md has the rest.
    """

    players: int = 2

    _FILLED: ClassVar[dict[str, int]] = {"advance": 2, "observe": 2, "legal": 2}
    _np_random: np.random.Generator | None = None
    _action_layout: ActionLayout | None = None

    def start(self, rng: np.random.Generator) -> None:
        """Set the fields for a new game. Those that it leaves alone keep their values."""
        raise NotImplementedError(f"{type(self).__name__} needs a method start(self, rng).")

    def turn(self) -> int:
        """Return the player who is to move. Without this method all move at once, and an action has a row for each."""
        return EVERYONE

    def advance(self, action: Any, rewards: np.ndarray, rng: np.random.Generator) -> bool:
        """Make a move, and return whether the game has terminated. `rewards` starts as a zero for each player."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a method advance(self, action, rewards, rng)."
        )

    def observe(self, player: int, out: Any) -> None:
        """Write what a player sees into `out`, which starts as zeros. Every player is asked after every move."""
        raise NotImplementedError(f"{type(self).__name__} needs a method observe(self, player, out).")

    def legal(self, player: int, out: np.ndarray) -> None:
        """Optional: clear the flags of the actions that a player, who is to move, may not take."""

    @property
    def possible_agents(self) -> list[str]:
        """The players' names."""
        if not isinstance(self.players, numbers.Integral) or self.players < 1:
            raise ConfigError(
                f"{type(self).__name__}.players must be a count, such as 2, not {self.players!r}."
            )
        return [f"player_{player}" for player in range(self.players)]

    @property
    def np_random(self) -> np.random.Generator:
        """The generator that the methods get as `rng`."""
        if self._np_random is None:
            self._np_random = np.random.default_rng()
        return self._np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        self._np_random = generator

    def reset(self, seed: int | None = None) -> Position:
        """Start a game, and return its first position."""
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        return self._step_unchecked(None)

    def step(self, action: Any) -> Position:
        """Make a legal move from where the fields stand, and return the position that follows."""
        if self._has_ended:
            raise ConfigError(
                f"This game of {type(self).__name__} is over. Call reset, or make a new position."
            )
        if self._action_layout is None:
            self._read_spaces()
        if (turn := self._checked_turn()) != EVERYONE:
            self._require_legal_move(turn, action)
        elif (
            isinstance(action, Mapping) or not hasattr(action, "__len__") or len(action) != self._player_count
        ):
            raise ConfigError(
                f"All {self._player_count} players move at once, so each needs an action, in a list, not {action!r}."
            )
        else:
            for player in range(self._player_count):
                self._require_legal_move(player, action[player])
        position = self._step_unchecked(action)
        self._has_ended = not position.due
        return position

    def pettingzoo(self) -> Any:
        """Return this instance as a PettingZoo environment: an `AECEnv` or, without `turn`, a `ParallelEnv`."""
        _import_extra("pettingzoo", "pettingzoo")
        from sounder._pettingzoo_forms import AtOnce, InTurns

        self._read_spaces()
        return AtOnce(self) if self._simultaneous else InTurns(self)

    def _read_spaces(self) -> None:
        if any(is_collection(part) for _, part in leaves(self.observation_space)):
            raise ConfigError(
                f"{type(self).__name__} observes a list or a graph, which a CompiledGame cannot. Pad it to a Box, or "
                "write the game for PettingZoo."
            )
        super()._read_spaces()
        self._player_count, self._simultaneous = (
            len(self.possible_agents),
            type(self).turn is CompiledGame.turn,
        )
        if self._simultaneous:
            self._action_dtype = self._action_dtype or np.int64
            self._action_shape = (self._player_count, *self.action_space.shape)
        if self._action_layout is None or self._action_layout.space is not self.action_space:
            self._action_layout = ActionLayout(self.action_space)

    def _compiled_methods(self) -> tuple[str, ...]:
        return *super()._compiled_methods(), "turn"

    def _checked_turn(self) -> int:
        if "turn" in vars(self):
            raise ConfigError(f"The attribute 'turn' of {type(self).__name__} hides a method. Rename it.")
        if self._simultaneous:
            return EVERYONE
        if not is_of_kind(turn := self.turn(), int) or not 0 <= turn < self._player_count:
            raise ValueError(
                f"turn must return a player from 0 to {self._player_count - 1}, not {turn!r:.80}."
            )
        return int(turn)

    def _step_unchecked(self, action: Any) -> Position:
        if action is None:
            self._call_start()
            return self._position_at(self._checked_turn(), np.zeros(self._player_count), truncated=False)
        rewards = np.zeros(self._player_count)
        terminated = self.advance(self._widened(action), rewards, self.np_random)
        if not isinstance(terminated, numbers.Real | np.bool_):
            raise TypeError(
                f"advance must write into `rewards` and return `terminated`, a flag, not {terminated!r:.80}."
            )
        self._elapsed += 1
        if terminated:
            return self._position_at(OVER, rewards, truncated=False)
        return self._position_at(self._checked_turn(), rewards, self._is_out_of_time())

    def _as_position(self) -> Position:
        self._read_spaces()
        return self._position_at(self._checked_turn(), np.zeros(self._player_count), truncated=False)

    def _position_at(self, turn: int, rewards: np.ndarray, truncated: bool) -> Position:
        """The methods are called in the order of compiled code, since `observe` may draw numbers."""
        observations, masks = [], np.ones((self._player_count, self._options), bool)
        for player in range(self._player_count):
            observations.append(self._observation(player))
            if turn in (player, EVERYONE):
                masks[player] = self._flags_of_legal(player)
        info = self._logged_fields() if truncated or turn == OVER else {}
        return Position(turn, observations, masks, rewards, truncated, info)

    def _require_legal_move(self, player: int, action: Any) -> None:
        assert self._action_layout is not None
        try:
            choices = self._action_layout.encode(action)
        except Malformed as error:
            raise ConfigError(f"player_{player} did not give an action: {error}.") from None
        if self._options:
            require_allowed(
                self._action_layout,
                player,
                choices,
                self._action_layout.flat_mask(self._flags_of_legal(player)),
            )


def require_allowed(layout: ActionLayout, player: int, choices: np.ndarray, mask: np.ndarray) -> None:
    """Raise unless a flat mask allows these choices, which count from 0."""
    if not mask[layout.sizes.cumsum() - layout.sizes + choices.astype(int)].all():
        action = (layout.starts + choices.astype(int)).squeeze().tolist()
        raise ConfigError(
            f"player_{player} chose {action}, which `legal` forbids. A function that plays gets the legal options "
            "if it has a parameter `mask`."
        )
