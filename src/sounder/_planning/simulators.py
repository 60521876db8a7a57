"""An environment or a turn-based game in Python, as search plays it. Players are known by their places."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sounder._compiled_env import Compilable, CompiledEnv, redraw_of
from sounder._compiled_game import CompiledGame
from sounder._envs import base, dialects, infos, masks
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.compiled.wrapping import limit_of
from sounder._envs.forking import Forks, global_generator
from sounder._envs.turns import (
    AECAdapter,
    AgentObservation,
    GameAdapter,
    PositionAdapter,
    Turn,
    adapter_for,
    is_game,
)
from sounder._planning.trees import CUT, GOING, OVER
from sounder._specs.interface import MASK_KEY, Interface
from sounder._specs.lists import Outgrown
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError, EnvError, SounderError

Seen = tuple[Any, list[Any]]
"""An observation, and the masks that come with it."""


class Simulator(ABC):
    """It wraps the user's own object, so only its `forks` may be played. `turn` is the player to move."""

    def __init__(self, env: Any, agents: Sequence[Any]) -> None:
        self.env, self.agents = env, list(agents)
        self.name = _name_of(env)
        self.turn, self.status = 0, GOING

    @abstractmethod
    def start(self, seed: int | None) -> None: ...

    @abstractmethod
    def move(self, action: Any) -> Sequence[float]:
        """Take a member of the action space, and return each player's reward."""

    @abstractmethod
    def seen_by(self, player: int) -> Seen | None:
        """Return what the mover sees or, at a time limit, what anyone does who has a future."""

    def interface(self) -> Interface:
        """Return the mover's, to compare an agent's with."""
        spaces = self.env.observation_space, self.env.action_space
        seen, taken = (each(self.agents[self.turn]) if callable(each) else each for each in spaces)
        return dataclasses.replace(base.describe(seen, taken, {}), masks_optional=True)

    def layers(self) -> list[Any]:
        return dialects.layers(self.env)

    def forks(self) -> Callable[[], "Simulator"]:
        """Return what makes copies of the present state, with their own chance."""
        forks = Forks(self, self.name)
        if not any(getattr(layer, "render_mode", None) == "human" for layer in self.layers()):
            return forks
        quiet = forks()
        quiet.layers()[-1].render_mode = None
        return Forks(quiet, self.name)

    @property
    def can_redraw(self) -> bool:
        return any(map(redraw_of, self.layers()))

    def redraw(self) -> None:
        """Draw anew what the mover cannot see."""
        method = next(filter(None, map(redraw_of, self.layers())))
        method(*self._redrawn_for(), global_generator())

    def write(
        self, player: int, interface: Interface, features: np.ndarray, pixels: np.ndarray, mask: np.ndarray
    ) -> bool:
        """Fill a network's rows with what a player sees, and return whether there is any such thing."""
        if (seen := self.seen_by(player)) is None or seen[0] is None:
            return False
        interface.observations.write(seen[0], features, pixels)
        layout = interface.actions
        offered = [layout.flat_mask(each, features) for each in seen[1]]
        legal = masks.allowed_by_all(layout, offered, features)
        if mask.size:
            mask[:] = legal if self.status == GOING or legal.any() else True
        elif self.status == GOING and not legal.all():
            raise Malformed("an action is masked, and the agent was trained without masks")
        return True

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Report what a copy raises as the environment's fault."""
        try:
            yield
        except (SounderError, Outgrown):
            raise
        except Malformed as error:
            raise EnvError(f"In a search of {self.name}, {error}.") from None
        except Exception as error:
            raise EnvError(f"In a search, a copy of {self.name} raised {error!r}.") from error

    def _redrawn_for(self) -> tuple[Any, ...]:
        return ()


def _masks_in(*holders: Any) -> list[Any]:
    return [each[MASK_KEY] for each in holders if masks.is_in(each)]


class Solo(Simulator):
    """A Gymnasium environment, which does not say what it shows until it is stepped."""

    def __init__(self, env: Any, observation: Any = None, info: Any = None) -> None:
        super().__init__(env, [None])
        self._observation, self._info = observation, info

    def start(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed) if dialects.takes_seed(self.env) else self.env.reset()
        self._observation, self._info = dialects.observation_and_info(result, self.env)
        self.status = GOING

    def move(self, action: Any) -> Sequence[float]:
        self._observation, reward, terminated, truncated, self._info = dialects.single_step(
            self.env.step(action)
        )
        self.status = OVER if terminated else CUT if truncated else GOING
        return [reward]

    def seen_by(self, player: int) -> Seen:
        offered = _masks_in(self._observation, infos.as_mapping(self._info))
        if self.status == GOING and (method := masks.method_of(self.env)):
            offered.append(method())
        return self._observation, offered


class Game(Simulator):
    def __init__(self, adapter: GameAdapter, turn: Turn) -> None:
        super().__init__(adapter.env, adapter.agents)
        self._adapter = adapter
        self._cut_short: dict[int, AgentObservation] = {}
        self._follow(turn)

    def start(self, seed: int | None) -> None:
        self._cut_short = {}
        self._follow(self._adapter.reset(seed))

    def move(self, action: Any) -> Sequence[float]:
        self._follow(turn := self._adapter.step({self.turn: action}))
        return [turn.rewards.get(place, 0.0) for place in range(len(self.agents))]

    def seen_by(self, player: int) -> Seen | None:
        seen = self._due.get(player) or self._cut_short.get(player)
        return seen and (seen.observation, _masks_in(*seen))

    def _follow(self, turn: Turn) -> None:
        if len(turn.due) > 1:
            raise _simultaneous(self.name)
        self._due = turn.due
        self._cut_short |= {place: seen for place, (seen, terminated) in turn.left.items() if not terminated}
        self.status = GOING if turn.due else CUT if self._cut_short else OVER
        self.turn = next(iter(turn.due or self._cut_short), 0)

    def _redrawn_for(self) -> tuple[Any, ...]:
        return (self.turn if isinstance(self.env, CompiledGame) else self.agents[self.turn],)


def simulator_for(env: Any, observation: Any = None, info: Any = None) -> Simulator:
    """Return a simulator on a copy of what the user has, as that stands."""
    name = _name_of(env)
    own = Forks(env, name)()
    if isinstance(bare := dialects.layers(own)[-1], Compilable):  # It may never have been reset.
        bare.np_random = global_generator()
        bare._read_spaces()
        if bare._has_ended:
            raise already_over(name)
    if is_game(own):
        if isinstance(adapter := adapter_for(own), PositionAdapter):
            return Game(adapter, adapter.take(own._as_position()))
        if isinstance(adapter, AECAdapter):
            return Game(adapter, adapter.join())
        raise _simultaneous(name)
    if isinstance(bare, CompiledEnv) and _is_as_compiled(own):
        position = bare._as_position()
        observation, info = position.observations[0], position.info_for(0)
    if observation is None:
        raise ConfigError(
            f"{name} cannot be asked what it shows. Call act(env, observation, info) with those that it last returned."
        )
    return Solo(own, observation, info)


def _is_as_compiled(env: Any) -> bool:
    """Return whether a `CompiledEnv`'s methods alone say what it shows."""
    try:
        limit_of(env)
    except Uncompilable:
        return False
    return True


def _name_of(env: Any) -> str:
    """PettingZoo's classes are all called `raw_env`."""
    bare = getattr(env, "unwrapped", env)
    return str(getattr(bare, "metadata", {}).get("name", type(bare).__name__))


def already_over(name: str) -> ConfigError:
    return ConfigError(f"This episode of {name} is over, so there is no move to find.")


def _simultaneous(name: str) -> ConfigError:
    return ConfigError(f"Search needs players who take turns, and in {name} several move at once. Use ppo.")
