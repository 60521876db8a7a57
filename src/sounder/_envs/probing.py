"""A first look at an environment, which settles what a new policy will see."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sounder._envs.base import AgentGroup, Envs, Placement
from sounder._envs.env_list import EnvList
from sounder._envs.games import Games
from sounder._envs.normalisers import Quantity
from sounder._envs.opening import open_envs
from sounder._envs.secrets import hides_something
from sounder._envs.simulation import Simulation
from sounder._envs.source import Reading, Source
from sounder._seeding import derive
from sounder._specs.interface import Interface, Rollout
from sounder._specs.leaf import Leaf
from sounder._specs.structure import Malformed
from sounder._workers.block import Block
from sounder.errors import EnvError

_LARGEST_GRID = 11
_STEPS, _EXAMPLES, _RESETS = 12, 4, 7
_TIMING_SECONDS, _SEARCH_SECONDS = 0.02, 1.0
"""How long a slow environment is stepped to learn its speed, and to see whether masks or more agents come."""
_STEPS_FOR_ITEMS, _SECONDS_FOR_ITEMS = 1000, 10.0
"""How long it plays for the first items of a list whose numbers may need an offset."""


class PolicyView(NamedTuple):
    """A new policy's interface, and its first observations as rows of `features` then `pixels`."""

    interface: Interface
    observations: np.ndarray


class Probe(NamedTuple):
    """What a few steps have shown. `interfaces` and `examples` have an entry for each of the `agents`."""

    name: str
    reading: Reading
    agents: list[Any]
    interfaces: list[Interface]
    examples: list[list[Any]]
    state_space: dict[str, Any] | None
    """The space of what a central critic would see, if one was asked for. `state` is its first value."""
    state: dict[str, Any]
    step_seconds: float
    compiled: bool
    refusal: str | None
    normalisers: Mapping[Quantity, str]
    """The wrappers that were switched off, by what they normalised."""
    asked: int
    size: int
    """How many environments a vector held, when it was `asked` for so many."""
    is_simulation: bool = False
    hides: bool = False
    """Whether a game was found to hide something from a player, if its `secrets` were looked for."""

    @property
    def is_game(self) -> bool:
        return self.agents[0] is not None

    def for_policy(self, places: Sequence[int]) -> PolicyView:
        """Return what a new policy sees that plays the agents at these places."""
        place = max(places, key=lambda each: len(self.examples[each]))
        examples = self.examples[place]
        interface = dataclasses.replace(
            self.interfaces[place],
            agents=[str(self.agents[each]) for each in places] if len(places) > 1 else [],
            state=self.state_space,
            everyone=list(map(str, self.agents)) if self.state_space else [],
        )
        for each in places:
            interface = interface.with_room_of(self.interfaces[each])
        interface = for_a_new_agent(interface, self.reading, examples)
        layout = interface.observations
        features = np.zeros((len(examples) or 1, layout.features), np.float32)  # It may join only later.
        pixels = np.zeros((len(features), layout.pixels), np.uint8)
        try:
            for n, observation in enumerate(examples):
                layout.write(observation, features[n], pixels[n])
                layout.write_state(self.state, features[n], pixels[n])
        except Malformed as error:
            raise EnvError(f"In {self.name}, for {self.agents[place]!r}, {error}.") from None
        rows = np.nan_to_num(np.concatenate([features, pixels], axis=1), posinf=0, neginf=0)
        return PolicyView(interface, rows)


def probe(
    source: Source,
    placement: Placement,
    timed: bool,
    examples: bool = False,
    with_state: bool = False,
    secrets: bool = False,
) -> Probe:
    """Open one environment, look, and close it.

    It takes a few steps with the first legal actions in a game, if `timed`, if several observations are wanted as
    `examples`, or if `step` might give a mask that `reset` did not. With lists it takes them all and begins some more
    episodes, whatever time that takes, since a run's course depends on its first capacities.
    """
    with contextlib.closing(open_envs(source, dataclasses.replace(placement, one_episode=True))) as envs:
        is_game, first, size = isinstance(envs, Games), envs.interfaces[0], len(envs.placement.indices)
        space, state = envs.central_view() if isinstance(envs, Games) and with_state else (None, {})
        searches = is_game or (first.actions.logits and not first.masks and not source.atari)
        seconds = _SEARCH_SECONDS if searches else _TIMING_SECONDS if timed else 0.0
        has_lists = any(each.observations.lists for each in envs.interfaces)
        groups = [FirstLegal(envs, place) for place in range(len(envs.agents))]
        wanted = _EXAMPLES if examples or is_game or has_lists else 1
        seen, durations = _play(envs, groups, wanted, math.inf if has_lists else seconds)
        interfaces = envs.interfaces_as_played()
        if has_lists and not first.capacities:
            _look_at_more_episodes(envs, groups, seen)
            _wait_for_items(envs, groups, seen)
            interfaces = [
                each.resized(group.capacities()) for each, group in zip(interfaces, groups, strict=True)
            ]
        frozen = envs.frozen_normaliser is not None
        return Probe(
            source.name,
            source.reading,
            envs.agents,
            [dataclasses.replace(each, prenormalised=frozen) for each in interfaces],
            seen,
            space,
            state,
            min(durations, default=0.0) / size if timed else 0.0,
            envs.compiled,
            envs.refusal,
            envs.normalisers,
            len(placement.indices),
            size,
            isinstance(envs, EnvList) and isinstance(envs.instance(0), Simulation),
            secrets and isinstance(envs, Games) and hides_something(envs, groups),
        )


class FirstLegal(AgentGroup):
    """One agent under the first legal action. A probe has no collector, so as not to wait for the kernels."""

    def __init__(self, envs: Envs, place: int) -> None:
        interface = for_a_new_agent(envs.interfaces[place], envs.source.reading, [])
        super().__init__(envs, [place], interface)
        self._envs = envs
        observed, actions, rows = interface.observations, interface.actions, (2, self.columns)
        fields = {
            "features": ((*rows, observed.features), np.float32),
            "pixels": ((*rows, observed.pixels), np.uint8),
            "masks": ((*rows, actions.logits if interface.masks else 0), bool),
            "actions": ((1, self.columns, actions.width), np.float32),
            "rewards": ((1, self.columns), np.float32),
            "costs": ((1, self.columns, 0), np.float32),
            **dict.fromkeys(("starts", "valid", "terminated", "truncated"), (rows, bool)),
        }
        self.rollout = Rollout()
        vars(self.rollout).update(Block(fields).arrays, interface=interface)
        self.rollout.valid[:] = True
        self.rollout.on_outgrown = lambda outgrown: self.rollout.resize(
            self.rollout.interface.grown(outgrown)
        )
        self._largest = [0] * len(observed.lists)
        self.env_actions[:] = actions.env_actions(self.rollout.actions[0])

    def measure_lists(self) -> bool:
        """Note the lengths of the latest lists, and return whether one is the first of its kind to have items."""
        before, counts = self._largest, self.rollout.interface.observations.largest(self.rollout.features[1])
        self._largest = list(map(max, before, counts))
        return any(count and not known for known, count in zip(before, counts, strict=True))

    def capacities(self) -> list[int]:
        lists = self.rollout.interface.observations.lists
        return [each.capacity_for(count) for each, count in zip(lists, self._largest, strict=True)]

    def awaits_items(self) -> bool:
        """Return whether a list that has always been empty may hold numbers that need an offset."""
        lists = zip(self.rollout.interface.observations.lists, self._largest, strict=True)
        return any(leaf.may_need_offset for each, count in lists if not count for leaf in each.leaves)

    def choose(self, rng: np.random.Generator | None = None) -> None:
        """With `rng`, it takes any legal action."""
        rollout, interface = self.rollout, self.rollout.interface
        if rng:
            actions, sizes = rollout.actions[0], interface.actions.sizes
            actions[:] = rng.uniform(-1, 1, actions.shape)
            actions[:, : len(sizes)] = rng.integers(sizes, size=(len(actions), len(sizes)))
            self.env_actions[:] = interface.actions.env_actions(actions)
        for k, span in enumerate(interface.parts.spans if rollout.masks.size else ()):
            for n, chosen in enumerate(interface.parts.chosen(rollout.actions[0], k)):
                if chosen and interface.next_masks and rollout.valid[1, n]:
                    rollout.masks[1, n, span] = self._envs.legal_after(
                        n, self.places[0], rollout, 1, n, chosen
                    )
            legal = rollout.masks[1, :, span]
            rollout.actions[0, :, k] = (legal * (1 + rng.random(legal.shape)) if rng else legal).argmax(1)


@np.errstate(over="ignore")  # The rollouts have no offsets yet.
def _play(
    envs: Envs, groups: Sequence[FirstLegal], wanted: int, seconds: float
) -> tuple[list[list[Any]], list[float]]:
    """Return up to `wanted` of each agent's first observations, and the seconds that each step took.

    Later ones are added if they are the first to show the items of a list.
    """
    seen: list[list[Any]] = [[] for _ in groups]
    durations: list[float] = []
    envs.begin(groups)
    with contextlib.suppress(EnvError):  # A worker will meet it too, and say more.
        while True:
            for place, group in enumerate(groups):
                is_new = group.measure_lists()
                if group.rollout.valid[1, 0] and (is_new or len(seen[place]) < wanted):
                    seen[place].append(envs.example(place))
                group.choose()
            if len(durations) + 1 >= wanted and (len(durations) == _STEPS or sum(durations) >= seconds):
                break
            started = envs.clock()
            ended = envs.step(groups, 0)
            durations.append(envs.clock() - started)
            if ended:
                break
    return seen, durations


@np.errstate(over="ignore")
def _look_at_more_episodes(envs: Envs, groups: Sequence[FirstLegal], seen: list[list[Any]]) -> None:
    """Measure the lists at the start of further episodes. A vector's own members are those."""
    with contextlib.suppress(EnvError):
        for episode in range(0 if _has_members(envs) else _RESETS):
            envs.reseed(derive(envs.placement.seed, "lists", episode))
            envs.begin(groups)
            _keep_first_items(envs, groups, seen)


@np.errstate(over="ignore")
def _wait_for_items(envs: Envs, groups: Sequence[FirstLegal], seen: list[list[Any]]) -> None:
    """Play at random until each list has had an item from which to take its offsets, as a queue's timestamps need."""
    if not envs.source.reading.offsets or _has_members(envs):
        return
    rng, deadline = (
        np.random.default_rng(derive(envs.placement.seed, "items")),
        envs.clock() + _SECONDS_FOR_ITEMS,
    )
    ended = True
    with contextlib.suppress(EnvError):
        for step in range(_STEPS_FOR_ITEMS):
            if not any(group.awaits_items() for group in groups) or envs.clock() > deadline:
                break
            if ended:
                envs.reseed(derive(envs.placement.seed, "items", step))
                envs.begin(groups)
                ended = False
            else:
                for group in groups:
                    group.choose(rng)
                ended = bool(envs.step(groups, 0))
            if not ended:
                _keep_first_items(envs, groups, seen)


def _has_members(envs: Envs) -> bool:
    return envs.source.vectorized and len(envs.placement.indices) > 1


def _keep_first_items(envs: Envs, groups: Sequence[FirstLegal], seen: list[list[Any]]) -> None:
    for place, group in enumerate(groups):
        if group.measure_lists() and group.rollout.valid[1, 0]:
            seen[place].append(envs.example(place))


def for_a_new_agent(interface: Interface, reading: Reading, examples: Sequence[Any]) -> Interface:
    """Return the interface by which a new agent reads observations like these, of which there may be none."""
    interface = dataclasses.replace(interface, images=reading.images, stacks=reading.stacks)
    images = interface.observations.images
    if images and not reading.grids and all(map(_is_grid_of_codes, images)):
        interface = dataclasses.replace(interface, images=False)
    if reading.offsets and examples:
        return dataclasses.replace(interface, offsets=interface.observations.offsets_for(examples))
    return interface


def _is_grid_of_codes(leaf: Leaf) -> bool:
    """A small image of whole numbers holds symbols more often than shades, and convolutions learn those badly."""
    small = max((leaf.image or ())[1:]) <= _LARGEST_GRID
    return small and leaf.space.dtype.kind in "iu" and bool((leaf.space.high > 1).any())
