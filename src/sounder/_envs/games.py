"""Several PettingZoo environments, and a first look at one."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from sounder._envs import base, infos, masks
from sounder._envs.base import Keeper, Placement, Raised
from sounder._envs.source import Source
from sounder._envs.turns import Game, Sight, Turn, game_of
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import MASK_KEY, Interface
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError, EnvError

_STEPS, _EXAMPLES, _SECONDS = 12, 4, 1.0
STATE, OBSERVATIONS = "state", "observations"
"""The one key of what a central critic sees: `env.state()`, or else every agent's observation by its place."""


class Games(Keeper):
    """Making them also resets them, which gives the `first` turns."""

    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        self.turns = 0
        """Of all the games together, by which one moment is told from another."""
        self.games: list[Any] = [None] * len(placement.indices)
        try:
            self.first = [self._open(n) for n in range(len(self.games))]
            self.agents: list[Any] = self.games[0].agents
            self.interfaces = [self._describe(name) for name in self.agents]
            self.find_masks(self.first[0])
        except BaseException:
            self.close()
            raise

    def step(self, n: int, actions: dict[int, Any]) -> Turn | None:
        """None if it raised, and is to be replaced by `reset`."""
        self.turns += 1
        try:
            return self._ask(self.games[n].step, actions)
        except (Raised, Malformed) as fault:
            self._discard(n, fault)
            return None

    def reset(self, n: int, seed: int | None = None) -> Turn:
        if self.games[n] is not None:
            try:
                return self._start(self.games[n], seed)
            except (Raised, Malformed) as fault:
                self._discard(n, fault)
        return self._open(n)

    def state(self, n: int, key: str) -> dict[str, Any]:
        game: Game = self.games[n]
        try:
            return {key: self._ask(game.env.state if key == STATE else game.observations)}
        except (Raised, Malformed) as fault:
            raise self._blame(n, fault) from None

    def find_masks(self, turn: Turn) -> None:
        """Note masks that observations hold although their space does not, for all agents with those spaces."""
        for place, sight in turn.due.items():
            if (found := self.interfaces[place]).masks == "info" and masks.is_in(sight.observation):
                masked = dataclasses.replace(found, masks="observation", masks_optional=False)
                self.interfaces = [masked if each == found else each for each in self.interfaces]

    def close(self) -> None:
        while self.games:
            if game := self.games.pop():
                self._release(game.env)

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._call(method, *arguments)
        except Raised as fault:
            raise fault.error if isinstance(fault.error, Malformed) else fault from None

    def _start(self, game: Game, seed: int | None) -> Turn:
        self.turns += 1
        if seed is not None and self.placement.on_seed:
            self.placement.on_seed(game.env, seed)
        if not (turn := self._ask(game.reset, seed)).due:
            raise Malformed("no agent is to act after a reset")
        return turn

    def _open(self, n: int) -> Turn:
        while True:
            try:
                env, seed = self._make(n)
                if any(game and game.env is env for game in self.games):
                    raise ConfigError(
                        f"{self.source.name} returned the same environment twice. It must make a new one."
                    )
                self.games[n] = game_of(env)
                return self._start(self.games[n], seed)
            except (Raised, Malformed) as fault:
                self._discard(n, fault)

    def _discard(self, n: int, fault: Raised | Malformed) -> None:
        self._survive(n, fault)
        if self.games[n]:
            self._release(self.games[n].env)
        self.games[n] = None

    def _describe(self, name: Any) -> Interface:
        """An agent may first act long after the reset, so any that could be given a mask is allowed one."""
        env = self.games[0].env
        try:
            observed, actions = self._call(env.observation_space, name), self._call(env.action_space, name)
        except Raised as fault:
            raise self._blame(0, fault) from None
        keys = getattr(observed, "spaces", ())
        interface = base.describe(observed, actions, {"observation": MASK_KEY in keys, "info": True})
        return dataclasses.replace(interface, masks_optional=interface.masks == "info")


def legal_options(layout: ActionLayout, sight: Sight) -> np.ndarray | None:
    """What every mask on offer allows; None if there is none."""
    offered = [layout.flat_mask(each[MASK_KEY]) for each in sight if layout.logits and masks.is_in(each)]
    return masks.allowed_by_all(layout, offered) if offered else None


class GameProbe(NamedTuple):
    """For each agent an interface and its first observations; what a central critic would see; and a step's cost."""

    agents: list[Any]
    interfaces: list[Interface]
    observations: list[list[Any]]
    state_space: dict[str, Any] | None
    state: dict[str, Any]
    step_seconds: float


def probe_game(source: Source, placement: Placement, with_state: bool) -> GameProbe:
    """Open one, take a few steps with the first legal actions, and close it."""
    with contextlib.closing(Games(source, placement)) as games:
        turn: Turn | None = games.first[0]
        seen: list[list[Any]] = [[] for _ in games.agents]
        space, state = _central_view(games) if with_state else (None, {})
        durations: list[float] = []
        masked = False
        with contextlib.suppress(EnvError, Malformed):  # A worker will meet it too, and say more.
            while turn and turn.due and len(durations) < _STEPS and sum(durations) < _SECONDS:
                games.find_masks(turn)
                actions = {}
                for place, sight in turn.due.items():
                    seen[place] += [infos.kept(sight.observation)] * (len(seen[place]) < _EXAMPLES)
                    masked |= MASK_KEY in sight.info
                    actions[place] = _first_legal(games.interfaces[place].actions, sight)
                started = time.perf_counter()
                turn = games.step(0, actions)
                durations.append(time.perf_counter() - started)
        interfaces = [
            each
            if masked or each.masks != "info"
            else dataclasses.replace(each, masks=None, masks_optional=False)
            for each in games.interfaces
        ]
        return GameProbe(games.agents, interfaces, seen, space, state, min(durations, default=0.0))


def _first_legal(layout: ActionLayout, sight: Sight) -> Any:
    action = np.zeros((1, layout.width), np.float32)
    if (legal := legal_options(layout, sight)) is not None:
        action[0, : len(layout.sizes)] = [
            part.argmax() for part in np.split(legal, layout.sizes.cumsum()[:-1])
        ]
    return layout.separate(action, layout.commands(action))[0]


def _central_view(games: Games) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its space, as `structure.describe` gives it, and its first value."""
    env = games.games[0].env
    if (state := _state_of(env)) is None:
        key = OBSERVATIONS
        space = {"kind": "Tuple", "parts": [each.observation_space for each in games.interfaces]}
    else:
        key, declared = STATE, getattr(env, "state_space", None)
        declared = declared() if callable(declared) else declared
        space = _space_like(state) if declared is None else structure.describe(declared)
    return {"kind": "Dict", "parts": [[key, space]]}, infos.kept(games.state(0, key))


def _state_of(env: Any) -> Any:
    """Return what `env.state()` gives, or None if there is no such method."""
    try:
        return env.state()
    except (NotImplementedError, AttributeError):
        return None
    except TypeError:
        if all(callable(getattr(layer, "state", None)) for layer in (env, getattr(env, "unwrapped", env))):
            raise
        return None  # The game has taken the name for a variable of its own.


def _space_like(state: Any) -> dict[str, Any]:
    if isinstance(state, Mapping):
        parts = [[structure.describe_key(key), _space_like(part)] for key, part in state.items()]
        return {"kind": "Dict", "parts": parts}
    return {"kind": "Box", "shape": list(np.shape(state)), "dtype": "float32", "low": "-inf", "high": "inf"}
