"""The ways to choose actions: by a policy, by the user's function, or by chance."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sounder._agent.part_by_part import LegalAfter
from sounder._agent.policy import Policy
from sounder._agent.runner import Runner
from sounder._data.batch import Batch, batch_fields
from sounder._envs.base import Envs
from sounder._kernels.sampling import GREEDY, SAMPLE, choose
from sounder._rollout import mask_trees
from sounder._rollout.scripts import Script
from sounder._seeding import derive
from sounder._specs.interface import Interface, Rollout
from sounder._specs.parts import Chosen, NextMask
from sounder._specs.structure import for_sampling
from sounder._workers.block import Block
from sounder.errors import ConfigError

LATEST = -1


class Selector(ABC):
    """A selector chooses the actions of the agents at `places`, in every environment.

    Column `n * len(places) + k` of a batch is the `k`th of those agents in environment `n`.
    """

    feedback = 0
    """How many of a batch's features tell of the last action and reward."""
    reads_features = False
    """Whether it needs observations to be written into the batch."""
    searches = False
    """Whether a step's `outputs` and `values` are a search's, which the network cannot work out again."""

    def __init__(self, places: Sequence[int], interface: Interface) -> None:
        self.places, self.interface = places, interface

    @abstractmethod
    def blank_batch(self, steps: int, columns: int) -> Batch: ...

    @abstractmethod
    def choose(self, batch: Batch, t: int, env_actions: np.ndarray) -> int:
        """Fill the actions of step `t` where it is valid, and their continuous parts in the environment's units.

        Return a column that cannot act, or else -1.
        """

    def choose_few(self, batch: Batch, columns: np.ndarray, env_actions: np.ndarray) -> int:
        """Choose at step 0, where only these columns are valid, and leave the memory of the others alone."""
        return self.choose(batch, 0, env_actions)

    def resize(self, interface: Interface) -> None:
        """Get ready for batches in which lists have more room."""
        self.interface = interface

    def begin_episodes(self, envs: Iterable[int]) -> None:  # noqa: B027
        """Note that these environments begin an episode."""


def _later_masks(envs: Envs, places: Sequence[int]) -> LegalAfter | None:
    """Return what asks a column's environment for the mask of a later part, if the environments have such."""

    def legal_after(rollout: Rollout, t: int, column: int, chosen: Chosen) -> np.ndarray:
        n, seat = divmod(column, len(places))
        return envs.legal_after(n, places[seat], rollout, t, column, chosen)

    return legal_after if envs.interfaces[places[0]].next_masks else None


class PolicySelector(Selector):
    """A network draws its actions or, with an `epsilon` of 0 or more, is epsilon-greedy."""

    reads_features = True

    def __init__(self, envs: Envs, places: Sequence[int], runner: Runner, epsilon: float = SAMPLE) -> None:
        architecture = runner.network.architecture
        given = envs.interfaces[places[0]]
        super().__init__(places, architecture.interface.for_acting_in(given, architecture.visible_space))
        self.runner, self.epsilon, self.feedback = runner, epsilon, architecture.feedback
        self.streams = np.array(_seeds(envs, places, envs.placement.seed), np.uint64)
        self._legal_after = _later_masks(envs, places) if len(given.parts) > 1 else None
        self.earlier: Sequence[Runner] = ()
        """The earlier versions under self-play."""
        self.versions = np.full(len(self.streams), LATEST)
        """For each column, the place of the earlier version that plays it, or else `LATEST`."""

    def blank_batch(self, steps: int, columns: int) -> Batch:
        return Batch(self.interface, self.runner.network.blank_batch(steps, columns).block)

    def choose(self, batch: Batch, t: int, env_actions: np.ndarray) -> int:
        if self._legal_after and mask_trees.FIELD in batch.block.arrays:
            mask_trees.fill(batch, t, self._legal_after)
        return self.runner.act(batch, t, self.streams, self.epsilon, env_actions, self._legal_after)

    def resize(self, interface: Interface) -> None:
        self.interface, self.runner = interface, self.runner.resized(interface.capacities)

    def choose_few(self, batch: Batch, columns: np.ndarray, env_actions: np.ndarray) -> int:
        draws = self.streams, self.epsilon, env_actions
        if self._legal_after or self.runner.in_parts:
            played = self._by_runner(columns)
            return max(
                runner.act_in_parts(batch, 0, own, *draws, self._legal_after) for runner, own in played
            )
        for runner, own in self._by_runner(columns):
            runner.think(batch, own)
        return choose.unchecked(self.runner.choices(batch), 0, *draws)

    def _by_runner(self, columns: np.ndarray) -> list[tuple[Runner, np.ndarray]]:
        if not self.earlier:
            return [(self.runner, columns)]
        played: dict[int, list[int]] = {}
        for column, version in zip(columns.tolist(), self.versions[columns].tolist(), strict=True):
            played.setdefault(version, []).append(column)
        return [(self.runner if n == LATEST else self.earlier[n], np.array(own)) for n, own in played.items()]


class _Baseline(Selector):
    """A baseline has no network, and plays one agent, so that each column is an environment."""

    def __init__(self, envs: Envs, place: int, interface: Interface) -> None:
        super().__init__([place], interface)
        self._legal_after = _later_masks(envs, [place])
        self.reads_features = bool(interface.actions.picks)  # They say how long its lists are.

    def blank_batch(self, steps: int, columns: int) -> Batch:
        fields = dict(batch_fields(self.interface, 0, 0, steps, columns))
        fields["actions"] = fields["actions"][0], np.float64  # The environment gets just what was chosen.
        return Batch(self.interface, Block(fields))

    def choose(self, batch: Batch, t: int, env_actions: np.ndarray) -> int:
        layout = self.interface.actions
        masks = batch.masks[t] if self.interface.masks else np.ones((batch.envs, layout.logits), bool)
        for n in np.flatnonzero(batch.valid[t]).tolist():
            legal = masks[n]
            if self._legal_after:
                later = functools.cache(functools.partial(self._legal_after, batch, t, n))
                legal = NextMask(self.interface.parts, legal, batch.features[t, n], later)
            if (action := self._action(n, legal, batch.features[t, n])) is None:
                return n
            batch.actions[t, n] = action
            if self._legal_after:
                masks[n] = legal.along(action)
        if layout.continuous:
            env_actions[:] = layout.env_actions(batch.actions[t])
        return -1

    @abstractmethod
    def _action(self, n: int, legal: np.ndarray | NextMask, features: np.ndarray) -> np.ndarray | None:
        """Return an action as a batch holds it, or None if there is none to take."""


class RandomSelector(_Baseline):
    """Chance is uniform among the legal options, and draws numbers as the action space does.

    If it is `modest`, it draws them only from the range that a new policy spans, which matters where a bound is huge.
    """

    def __init__(self, envs: Envs, place: int, interface: Interface, seed: int, modest: bool = False) -> None:
        super().__init__(envs, place, interface)
        layout, seeds = interface.actions, _seeds(envs, [place], seed)
        self.rngs = [np.random.default_rng(each) for each in seeds]
        self._spaces = [] if modest or not layout.continuous else [for_sampling(layout.space) for _ in seeds]
        for space, each in zip(self._spaces, seeds, strict=False):
            space.seed(derive(each, "numbers"))

    def _action(self, n: int, legal: np.ndarray | NextMask, features: np.ndarray) -> np.ndarray | None:
        layout, parts, rng = self.interface.actions, self.interface.parts, self.rngs[n]
        if self._spaces:
            action = layout.encode(self._spaces[n].sample())
        else:
            action = np.zeros(layout.width)
            if layout.continuous:
                action[len(parts) :] = rng.uniform(-1, 1, layout.continuous)
        for k, span in enumerate(parts.spans):
            flags = (
                legal.flags(*parts.chosen(action[None], k)) if isinstance(legal, NextMask) else legal[span]
            )
            if not len(options := np.flatnonzero(flags)):
                return None
            action[k] = options[rng.integers(len(options))]
        return action


class FunctionSelector(_Baseline):
    """The user's function gets the environment's own observation."""

    def __init__(self, envs: Envs, place: int, interface: Interface, function: Callable[..., Any]) -> None:
        super().__init__(envs, place, interface)
        self._envs = envs
        script = Script(function, bool(interface.masks) and not interface.masks_optional)
        first = script if envs.placement.role == "eval" else script.twin()
        self._scripts = [first, *(script.twin() for _ in envs.placement.indices[1:])]

    def begin_episodes(self, envs: Iterable[int]) -> None:
        for n in envs:
            self._scripts[n].reset()

    def _action(self, n: int, legal: np.ndarray | NextMask, features: np.ndarray) -> np.ndarray:
        observation = self._envs.latest_observation(n, self.places[0])
        return self._scripts[n].act(observation, legal, self.interface.actions, features)


def selector_for(envs: Envs, place: int, player: Any, deterministic: bool | None) -> Selector:
    """Return the selector by which a policy, a function or "random" plays one agent without learning."""
    name, given = envs.agents[place], envs.interfaces[place]
    if not isinstance(player, Policy):
        if given.actions.logits and not given.masks:  # A later step may offer one.
            given = dataclasses.replace(given, masks="info", masks_optional=True)
        if callable(player):
            return FunctionSelector(envs, place, given, player)
        return RandomSelector(envs, place, given, envs.placement.seed)
    architecture = player.architecture
    if problem := architecture.interface.for_acting_in(given, architecture.visible_space).mismatch(given):
        whom = "" if name is None else f"{name!r} in "
        raise ConfigError(f"The agent cannot play {whom}{envs.source.name}: {problem}.")
    player = player.with_room_of(given)
    if str(name) in architecture.interface.agents:
        player = player.seated(name)
    epsilon = GREEDY if player.is_greedy(deterministic) else SAMPLE
    return PolicySelector(envs, [place], player.runner(), epsilon)


def _seeds(envs: Envs, places: Sequence[int], seed: int) -> list[int]:
    """Return a seed for each column's actions. It belongs to the environment's index, and to the agent."""
    return [
        derive(seed, "actions", index, place) if place else derive(seed, "actions", index)
        for index in envs.placement.indices
        for place in places
    ]
