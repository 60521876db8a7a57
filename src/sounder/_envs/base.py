"""What all kinds of environments have in common."""

import time
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._envs import dialects
from sounder._envs.normalisers import Quantity, SwitchedOff
from sounder._envs.source import EnvContext, Role, Source, making
from sounder._seeding import derive
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import MASK_KEY, REVISION, Interface, MaskSource, Rollout
from sounder._specs.structure import Malformed
from sounder._workers.watch import watch
from sounder.errors import ConfigError, EnvError

RUNNING, ENDED, TRUNCATED = range(3)
"""What `Envs.step` returns: no episode ended, some did, or some of those were cut short."""

_FAILURES_IN_A_ROW = 10


@dataclass(frozen=True)
class Placement:
    """Which of a run's environments these are, and how they are looked after. `seed` is that of index 0."""

    indices: range
    seed: int
    role: Role = "train"
    worker: int | None = None
    restart: bool = False
    watched: bool = False
    one_episode: bool = False
    """Each `reseed` is for one episode, so no other is started unless a vector needs it to go on."""
    on_seed: Callable[[Any, int], None] | None = None
    """Called with an environment and its seed, just before a seeded reset."""


class Raised(Exception):
    """The environment's own code raised `error`. Only this and `Malformed` are ever blamed on it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class SeveralAgents(ConfigError):
    """It is a PettingZoo environment. Those who can play one catch this, and open it as `Games`."""


class Keeper:
    """Makes some of a run's environments, times their calls, and says which is to blame for what."""

    def __init__(self, source: Source, placement: Placement) -> None:
        self.source, self.placement = source, placement
        self.steps = 0
        self.failures: list[str] = []
        """Why environments were replaced, until the reader clears the list."""
        self.normalisers: dict[Quantity, str] = {}
        """The wrappers that have been switched off, by what they normalised."""
        self.frozen_normaliser: str | None = None
        """The wrapper through whose fixed statistics observations come."""
        self._switched_off: dict[int, SwitchedOff] = {}
        self._replacements = 0
        self._last_failure: dict[int, tuple[int, int]] = {}

    def fault(self, n: int | None, problem: str, step: int | None = None) -> EnvError:
        """An error about the `n`th of these environments, or about all of them."""
        indices, worker = self.placement.indices, self.placement.worker
        which = (
            f"{indices[n or 0]}" if n is not None or len(indices) == 1 else f"{indices[0]} to {indices[-1]}"
        )
        place = "" if worker is None else f"worker {worker}, "
        at = self.steps if step is None else step
        return EnvError(f"Environment {which} of {self.source.name} ({place}step {at}): {problem}")

    def draw_legal(self, layout: ActionLayout, legal: np.ndarray, rng: np.random.Generator) -> list[int]:
        """An option for each discrete action, among those that a flat mask of the first environment allows."""
        parts = np.split(legal, layout.sizes.cumsum()[:-1])
        if not all(part.any() for part in parts):
            raise self.fault(0, "the action mask allows no action.")
        return [rng.choice(np.flatnonzero(part)) for part in parts]

    def _blame(self, n: int | None, fault: Raised | Malformed) -> Exception:
        if isinstance(fault, Malformed):
            return self.fault(n, f"{fault}.")
        if isinstance(fault.error, EnvError | ConfigError):
            return fault.error
        return self.fault(n, f"it raised.\n\n{''.join(traceback.format_exception(fault.error)).rstrip()}")

    def _survive(self, n: int | None, fault: Raised | Malformed) -> None:
        """Raise, unless the environment is to be replaced and has not been failing without a pause."""
        step, streak = self._last_failure.get(n or 0, (-2, 0))
        streak = streak + 1 if self.steps <= step + 1 else 1
        self._last_failure[n or 0] = (self.steps, streak)
        if (
            not self.placement.restart
            or isinstance(fault, Malformed)
            or isinstance(fault.error, ConfigError)
            or streak > _FAILURES_IN_A_ROW
        ):
            raise self._blame(n, fault) from None
        self._replacements += 1
        self.failures.append(str(self.fault(n, f"{type(fault.error).__name__}: {fault.error}")))

    def _make(self, n: int, *arguments: int, seed: int | None = None) -> tuple[Any, int]:
        """A new environment, and the seed for its first reset."""
        index, first = self.placement.indices[n], self.placement.seed
        if seed is None:
            replaced = n in self._last_failure
            seed = index + (derive(first, "replacement", index, self._replacements) if replaced else first)
        with making(EnvContext(index, seed, self.placement.role)):
            env = self._call(self.source.make, *arguments)
        if not all(hasattr(env, name) for name in ("step", "reset", "observation_space", "action_space")):
            raise ConfigError(
                f"{self.source.name} gave {env!r:.80}, which is not an environment: it needs step, reset, "
                "observation_space and action_space."
            )
        try:
            switched_off = self._call(SwitchedOff, env, self.source.unnormalised, self.source.frozen_too)
        except Raised:
            self.source.release(env)
            raise
        self.frozen_normaliser = switched_off.frozen
        if switched_off.names:
            self.normalisers |= switched_off.names
            self._switched_off[id(env)] = switched_off
        return env, seed

    def _release(self, env: Any) -> None:
        if switched_off := self._switched_off.pop(id(env), None):
            switched_off.restore()
        self.source.release(env)

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **named: Any) -> Any:
            with watch:
                return method(*arguments, **named)

        return watched if self.placement.watched else method

    def _call(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Run the environment's own code."""
        try:
            if not self.placement.watched:
                return method(*arguments, **named)
            return self._watched(method)(*arguments, **named)
        except Exception as error:
            raise Raised(error) from None


class Envs(Keeper, ABC):
    """Several environments that write their steps into a rollout. Making them also resets them."""

    interface: Interface
    """What they look like themselves. They write by the interface of the rollout that `begin` is given."""

    compiled = False
    refusal: str | None = None
    """Why they run as Python, although they are `CompiledEnv`s."""

    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        self.infos: list[dict[str, float]] = []
        """The numbers in `info` at each episode's end, until `take_measures`."""
        self.late_mask = False
        """Whether a step has offered a mask for which the rollout had no room."""

    @property
    @abstractmethod
    def first_observation(self) -> Any:
        """As the first environment, or the whole vector, gave it. Only until `begin`."""

    @abstractmethod
    def begin(self, rollout: Rollout, row: int) -> None:
        """Write the first observations."""

    @abstractmethod
    def step(self, rollout: Rollout, t: int, actions: np.ndarray, commands: np.ndarray) -> int:
        """Take step `t`. Where an episode ends, row `t + 1` holds its final observation until `reset`."""

    @abstractmethod
    def reset(self, rollout: Rollout, t: int) -> None:
        """Start new episodes where step `t` ended one."""

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Reset them all, from `seed` upwards, ready for `begin`."""

    @abstractmethod
    def latest_observation(self, n: int) -> Any:
        """As the `n`th environment gave it, at its last step or else its reset. Only under `one_episode`."""

    @abstractmethod
    def latest_info(self, n: int) -> Mapping[Any, Any]:
        """Likewise."""

    @abstractmethod
    def close(self) -> None: ...

    def clock(self) -> float:
        """For timing their steps. It may stand still in between."""
        return time.perf_counter()

    def take_measures(self) -> Iterator[tuple[str, float, int]]:
        """Names of the numbers in episodes' last infos, each with its mean over so many episodes since last asked."""
        while self.infos:
            yield from ((name, value, 1) for name, value in self.infos.pop().items())

    def _reset(self, env: Any, seed: int | None = None, **named: Any) -> tuple[Any, Any]:
        """Reset under the current API or the old one, which had no `seed` and returned no info."""
        if seed is not None:
            if self.placement.on_seed:
                self.placement.on_seed(env, seed)
            if dialects.takes_seed(env):
                named["seed"] = seed
            elif dialects.has_seed_method(env):
                self._call(dialects.seed_if_possible, env, seed)
        return dialects.observation_and_info(self._call(env.reset, **named), env)

    def _cannot_obey(self, interface: Interface, legal: np.ndarray) -> None:
        """A mask has come, but the agent was made without a place for one."""
        self.late_mask = True
        if not legal.all():
            problem = (
                f"it gave an {MASK_KEY!r} only now, when the agent had been made without masks. Give one from "
                "reset too, all ones if every action is legal there"
            )
            if interface.revision:
                raise Malformed(problem)
            warnings.warn(f"A mask of {self.source.name} is not obeyed: {problem}.", stacklevel=1)


def describe(observation_space: Any, action_space: Any, offers: dict[MaskSource, bool]) -> Interface:
    """An environment's interface, from its spaces and from where its first reset offered a mask."""
    spaces = structure.describe(observation_space), structure.describe(action_space, "action")
    source = next((source for source, offered in offers.items() if offered), None)
    masks = source if Interface(*spaces).actions.logits else None
    return Interface(*spaces, masks, stacks=True, revision=REVISION)
