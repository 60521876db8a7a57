"""What all kinds of environments have in common."""

import dataclasses
import time
import traceback
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._envs import dialects
from sounder._envs.keeping import Keeper
from sounder._envs.normalisers import Quantity, SwitchedOff
from sounder._envs.source import EnvContext, Role, Source, making
from sounder._seeding import derive
from sounder._specs import structure
from sounder._specs.interface import MASK_KEY, Interface, MaskSource, Rollout
from sounder._specs.lists import Collection
from sounder._specs.parts import Chosen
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
    keeper: Keeper = dataclasses.field(default_factory=Keeper, compare=False)


class Raised(Exception):
    """The environment's own code raised `error`. Only this and `Malformed` are ever blamed on it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class SeveralAgents(ConfigError):
    """The environment is PettingZoo's. `open_envs` catches this, and opens it as `Games`."""


class AgentGroup:
    """Agents that share a rollout. Column `n * len(places) + k` is the `k`th of them in environment `n`.

    `env_actions` has the continuous parts of their next actions, in the environment's units.
    """

    rollout: Rollout
    encoded = True
    """Whether their observations must be written into the rollout."""
    learning = False
    """Whether what only a critic needs must be written too: a game's state, and the observations at time limits."""

    def __init__(self, envs: "Envs", places: Sequence[int], interface: Interface) -> None:
        self.places, self.columns = places, len(places) * len(envs.placement.indices)
        self.env_actions = np.zeros((self.columns, interface.actions.continuous), np.float32)


class Envs(ABC):
    """Some of a run's environments, which write their steps into `[time, env × agent]` arrays.

    Making them also resets them. This class times their calls, and says which of them is to blame for what.
    """

    agents: list[Any]
    """The agents' names. Elsewhere an agent is known by its place here. A Gymnasium environment has one, None."""
    interfaces: list[Interface]
    """What each agent looks like by itself. Steps are written by the interface of its group's rollout."""

    compiled = False
    refusal: str | None = None
    """Why they run as Python, although they are `CompiledEnv`s."""

    def __init__(self, source: Source, placement: Placement) -> None:
        self.source, self.placement = source, placement
        self.steps = 0
        self.failures: list[str] = []
        """Why environments were replaced, until the reader clears the list."""
        self.normalisers: dict[Quantity, str] = {}
        """The wrappers that have been switched off, by what they normalised."""
        self.frozen_normaliser: str | None = None
        """The wrapper through whose fixed statistics observations come."""
        self.infos: list[dict[str, float]] = []
        """The numbers in `info` at each episode's end, until `take_measures`."""
        self._late_mask = False
        self._next_masks: dict[int, Callable[..., Any] | None] = {}
        """The `next_action_mask` of each environment that has one."""
        self._sums: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._switched_off: dict[int, SwitchedOff] = {}
        self._indices: dict[int, int] = {}
        """Each open environment's index in the run, by its `id`."""
        self._replacements = 0
        self._last_failure: dict[int, tuple[int, int]] = {}

    @abstractmethod
    def begin(self, groups: Sequence[AgentGroup]) -> None:
        """Write the first observations into the last row of each group's rollout. The groups have every agent."""

    @abstractmethod
    def step(self, groups: Sequence[AgentGroup], t: int) -> int:
        """Take the actions of step `t`. Where an episode ends, row `t + 1` holds its final observation until `reset`.

        Return `RUNNING`, `ENDED` or `TRUNCATED`.
        """

    @abstractmethod
    def reset(self, groups: Sequence[AgentGroup], t: int) -> None:
        """Start new episodes where step `t` ended one."""

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Reset them all, from `seed` upwards, ready for `begin`."""

    @abstractmethod
    def latest_observation(self, n: int, agent: int) -> Any:
        """Return what an agent is to act on, as environment `n` gave it. With one agent, only under `one_episode`."""

    @abstractmethod
    def close(self) -> None: ...

    def interfaces_as_played(self) -> list[Interface]:
        """Return the interfaces, with masks as the steps so far have offered them."""
        if self._late_mask:
            return [dataclasses.replace(self.interface, masks="info", masks_optional=True)]
        return self.interfaces

    def legal_after(
        self, n: int, agent: int, rollout: Rollout, row: int, column: int, chosen: Chosen
    ) -> np.ndarray:
        """Return the flags of the part after those `chosen`, by environment `n` and the mask in the rollout."""
        try:
            return self._legal_after(n, agent, rollout, row, column, chosen)
        except (Raised, Malformed) as fault:
            if isinstance(fault, Malformed):
                raise self.fault(n, f"{fault}.", agent=agent) from None
            raise self._blame(n, fault) from None

    def example(self, agent: int) -> Any:
        """Return a copy of an agent's latest observation in the first environment, made of plain arrays."""
        return plain_copy(self.interfaces[agent], self.latest_observation(0, agent))

    def clock(self) -> float:
        """Return a time for measuring their steps. It may stand still in between."""
        return time.perf_counter()

    def take_measures(self) -> Iterator[tuple[str, float, int]]:
        """Yield the names of numbers in last infos, each with its mean over so many episodes since last asked."""
        while self.infos:
            yield from ((name, value, 1) for name, value in self.infos.pop().items())

    def totals(self, n: int) -> dict[str, float]:
        """Return the sum of each number in the infos of an episode. Only with one agent, in evaluation."""
        return dict(self._sums[n])

    def fault(
        self, n: int | None, problem: str, step: int | None = None, agent: int | None = None
    ) -> EnvError:
        """Return an error about the `n`th of these environments, or about all of them."""
        if agent is not None and self.agents[agent] is not None:
            problem = f"for {self.agents[agent]!r}, {problem}"
        indices, worker = self.placement.indices, self.placement.worker
        which = (
            f"{indices[n or 0]}" if n is not None or len(indices) == 1 else f"{indices[0]} to {indices[-1]}"
        )
        place = "" if worker is None else f"worker {worker}, "
        at = self.steps if step is None else step
        return EnvError(f"Environment {which} of {self.source.name} ({place}step {at}): {problem}")

    def _legal_after(
        self, n: int, agent: int, rollout: Rollout, row: int, column: int, chosen: Chosen
    ) -> np.ndarray:
        name, method = self.agents[agent], self._next_masks.get(n)
        given = method and (self._call(method, chosen) if name is None else self._call(method, name, chosen))
        return rollout.interface.parts.legal(
            rollout.masks[row, column], rollout.features[row, column], chosen, given
        )

    def _narrow_first_part(self, n: int, agent: int, rollout: Rollout, row: int, column: int) -> None:
        """The first part's mask belongs to the observation, since action values look ahead by it."""
        if self.interfaces[agent].next_masks:
            legal = self._legal_after(n, agent, rollout, row, column, ())
            rollout.masks[row, column, : len(legal)] = legal

    def _costs_of(self, group: AgentGroup) -> Sequence[str]:
        """Return the names of the costs that are to be written into this group's rollout."""
        return group.rollout.interface.costs if group.learning else ()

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
        """Return a new environment or the one that was kept, and the seed for its first reset."""
        index, first = self.placement.indices[n], self.placement.seed
        if seed is None:
            replaced = n in self._last_failure
            seed = index + (derive(first, "replacement", index, self._replacements) if replaced else first)
        if (env := self.placement.keeper.take(index)) is None:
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
        self.frozen_normaliser, self._indices[id(env)] = switched_off.frozen, index
        if switched_off.names:
            self.normalisers |= switched_off.names
            self._switched_off[id(env)] = switched_off
        return env, seed

    def _release(self, env: Any, may_keep: bool = True) -> None:
        if switched_off := self._switched_off.pop(id(env), None):
            switched_off.restore()
        index = self._indices.pop(id(env), None)
        if not (may_keep and index is not None and self.placement.keeper.offer(index, env)):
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

    def _cannot_obey(self, legal: np.ndarray) -> None:
        """Note a mask that has come although the agent was made without a place for one."""
        self._late_mask = True
        if not legal.all():
            raise Malformed(
                f"it gave an {MASK_KEY!r} only now, when the agent had been made without masks. Give one from "
                "reset too, or from a Simulation's first decide: all ones if every action is legal there"
            )

    def _describe_one(
        self, observation_space: Any, action_space: Any, offers: dict[MaskSource, bool]
    ) -> None:
        """Give environments of one agent their `interface`."""
        self.interface = describe(observation_space, action_space, offers, any(self._next_masks.values()))
        self.agents, self.interfaces = [None], [self.interface]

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


class EnvInstances(Envs):
    """Environments that are separate objects, each of which is made, reset and replaced by itself."""

    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        self.envs: list[Any] = [None] * len(placement.indices)
        self._identities: set[int] = set()

    def close(self) -> None:
        while self.envs:
            self._release(self.envs.pop())

    def instance(self, n: int) -> Any:
        """Return the `n`th environment, inside its wrappers."""
        return dialects.layers(self.envs[n])[-1]

    @abstractmethod
    def _adopt(self, n: int, env: Any) -> None:
        """Get ready to step a new environment."""

    @abstractmethod
    def _start(self, n: int, seed: int | None) -> Any:
        """Reset an environment, and return what that gives."""

    def _restart(self, n: int, seed: int | None = None) -> Any:
        """Start an episode, in a new environment if there is none or if it raises."""
        while True:
            try:
                if self.envs[n] is None:
                    env, seed = self._make(n)
                    if _identity(env) in self._identities:
                        raise ConfigError(
                            f"{self.source.name} returned the same environment twice. It must make a new one."
                        )
                    self._identities.add(_identity(env))
                    self.envs[n] = env
                    self._adopt(n, env)
                return self._start(n, seed)
            except (Raised, Malformed) as fault:
                self._discard(n, fault)

    def _discard(self, n: int, fault: Raised | Malformed) -> None:
        self._survive(n, fault)
        self._identities.discard(_identity(self.envs[n]))
        self._release(self.envs[n])
        self.envs[n] = None


def _identity(env: Any) -> int:
    return id(getattr(env, "unwrapped", env))


def plain_copy(interface: Interface, observation: Any, lead: tuple[int, ...] = ()) -> Any:
    """Return an observation, or the first of a batch of shape `lead`, as new arrays that any process can hold."""
    layout = interface.observations
    first = (0,) * len(lead)
    parts = (
        part.copy(observation, first)
        if isinstance(part, Collection)
        else np.array(part.numbers(observation, lead)[first].reshape(part.space.shape))
        for part in layout.parts
    )
    return structure.assemble(layout.space, parts)


def _refuse_masks_in_items(interface: Interface) -> None:
    for number in interface.actions.picks.values():
        each = interface.observations.lists[number]
        if any(leaf.path == (MASK_KEY,) for leaf in each.leaves):
            raise ConfigError(
                f"The items of {each.name} have a key {MASK_KEY!r}, which would only be a feature and forbid nothing. "
                f"Give the mask as info[{MASK_KEY!r}], with a flag for each item, or else rename the key."
            )


def describe(
    observation_space: Any, action_space: Any, offers: dict[MaskSource, bool], next_masks: bool = False
) -> Interface:
    """Return an environment's interface, from its spaces and from where its first reset offered a mask."""
    spaces = structure.describe(observation_space), structure.describe(action_space, "action")
    source = next((source for source, offered in offers.items() if offered), None)
    bare = Interface(*spaces)
    chooses = bool(bare.actions.logits)
    if not (source or next_masks):
        _refuse_masks_in_items(bare)
    return Interface(*spaces, source if chooses else None, next_masks=chooses and next_masks, stacks=True)
