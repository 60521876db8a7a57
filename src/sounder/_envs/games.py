"""Games, from PettingZoo or as Python, behind the interface that all environments have."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sounder._envs import base, costs, infos, masks, next_masks
from sounder._envs.base import AgentGroup, EnvInstances, Placement, Raised
from sounder._envs.source import Source
from sounder._envs.turns import AgentObservation, GameAdapter, PositionAdapter, Turn, adapter_for
from sounder._specs import structure
from sounder._specs.interface import MASK_KEY, Interface
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError

STATE, OBSERVATIONS = "state", "observations"
"""The one key of what a central critic sees: `env.state()`, or else every agent's observation by its place."""
_NO_FINAL = "an agent was truncated without an observation, from which its future is valued"


@dataclass
class Episode:
    """A game's episode so far. The dicts have, by its place, each agent that has had a turn or been paid."""

    returns: dict[int, float] = field(default_factory=dict)
    moves: dict[int, int] = field(default_factory=dict)
    infos: dict[int, Mapping[Any, Any]] = field(default_factory=dict)
    totals: dict[int, Counter[str]] = field(default_factory=dict)
    """In evaluation, the sums of the numbers in the infos that followed each agent's actions."""
    length: int = 0
    over: bool = False
    owed: dict[int, float] = field(default_factory=dict)
    """What each agent that is in play has gained since its last action."""
    gone: set[int] = field(default_factory=set)

    def enter(self, place: int) -> None:
        if place not in self.returns:
            self.returns[place], self.moves[place], self.infos[place] = 0.0, 0, {}
            self.totals[place] = Counter()


class Games(EnvInstances):
    """Agents act at their own pace, so a rollout here has one step, and each call says in it what is new for whom.

    An agent that is to act next has `valid[1]`, its observation in row 1, and in `rewards[0]` what it has gained since
    its last action. One that leaves has `terminated[0]` or `truncated[0]`, and those gains. One that has left has in
    `rewards[0]` what it is still paid. A step leaves out the games that are `paused`, and lists those that it has
    `ended`, or that raised.
    """

    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        count = len(placement.indices)
        self.games: list[Any] = [None] * count
        self.episodes = [Episode() for _ in range(count)]
        self.paused, self.ended = np.zeros(count, bool), list[int]()
        self.moves = 0
        """The steps of all the games together."""
        self._mask_in_info = False
        try:
            self.turns: list[Turn] = [self._restart(n) for n in range(count)]
            self.agents = self.games[0].agents
            self.interfaces = [self._describe(name) for name in self.agents]
            self._find_masks(self.turns[0])
        except BaseException:
            self.close()
            raise

    def begin(self, groups: Sequence[AgentGroup]) -> None:
        self._seat_groups(groups)
        _clear(groups)
        for n, turn in enumerate(self.turns):
            self.episodes[n] = Episode()
            self._deal(n, turn)

    def step(self, groups: Sequence[AgentGroup], t: int) -> int:
        self.steps += 1
        self.ended.clear()
        _clear(groups)
        chosen: dict[AgentGroup, Any] = {}
        for n, paused in enumerate(self.paused.tolist()):
            if paused:
                continue
            actions, episode = {}, self.episodes[n]
            for place in self.turns[n].due:
                group, column = self._seat(n, place)
                if group not in chosen:
                    rollout = group.rollout
                    chosen[group] = rollout.interface.actions.separate(rollout.actions[0], group.env_actions)
                actions[place] = chosen[group][column]
                episode.moves[place] += 1
            try:
                turn = self._ask(self.games[n].step, actions)
            except (Raised, Malformed) as fault:
                self._discard(n, fault)
                self.ended.append(n)
                continue
            self.moves, episode.length, episode.over = self.moves + 1, episode.length + 1, not turn.due
            self._deal(n, turn)
            if episode.over:
                self.ended.append(n)
        return base.ENDED if self.ended else base.RUNNING

    def reset(self, groups: Sequence[AgentGroup], t: int) -> None:
        _clear(groups)
        for n in self.ended:
            self.episodes[n] = Episode()
            self._deal(n, self._restart(n))

    def reseed(self, seed: int) -> None:
        self.turns = [self._restart(n, seed + n) for n in range(len(self.games))]

    def episode(self, n: int) -> Episode:
        """Return a game's episode so far. Ask again after a step."""
        return self.episodes[n]

    def latest_observation(self, n: int, agent: int) -> Any:
        return self.turns[n].due[agent].observation

    def views(self, n: int) -> list[Any]:
        """Return what every agent of a game sees now, or None for one that is absent."""
        try:
            return self._ask(self.games[n].observations)
        except (Raised, Malformed) as fault:
            raise self._blame(n, fault) from None

    def interfaces_as_played(self) -> list[Interface]:
        if self._mask_in_info:  # An agent that needs `next_action_mask` must never act without it.
            return [
                dataclasses.replace(x, masks_optional=False) if x.next_masks else x for x in self.interfaces
            ]
        return [
            dataclasses.replace(each, masks=None, masks_optional=False) if each.masks == "info" else each
            for each in self.interfaces
        ]

    def central_view(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the space of what a central critic sees, as `structure.describe` gives it, and its present value."""
        env = self.games[0].env
        if isinstance(self.games[0], PositionAdapter) or (state := _state_of(env)) is None:
            key = OBSERVATIONS
            space = {"kind": "Tuple", "parts": [each.observation_space for each in self.interfaces]}
        else:
            key, declared = STATE, getattr(env, "state_space", None)
            declared = declared() if callable(declared) else declared
            space = _space_like(state) if declared is None else structure.describe(declared)
        return {"kind": "Dict", "parts": [[key, space]]}, infos.kept(self._state(0, key))

    def _seat_groups(self, groups: Sequence[AgentGroup]) -> None:
        self._seats = {place: (group, k) for group in groups for k, place in enumerate(group.places)}
        if any(map(self._costs_of, groups)) and isinstance(self.games[0], PositionAdapter):
            raise ConfigError(
                f"{self.source.name} is a CompiledGame, whose steps have no info, so they have no costs and no "
                "durations. Put those into the infos of a wrapper around its pettingzoo()."
            )

    def _seat(self, n: int, place: int) -> tuple[AgentGroup, int]:
        group, k = self._seats[place]
        return group, n * len(group.places) + k

    def _deal(self, n: int, turn: Turn) -> None:
        """Add a turn to its episode, and write it into the rollouts of the agents that it concerns."""
        episode, self.turns[n] = self.episodes[n], turn
        if self.placement.role == "probe":
            self._find_masks(turn)
        self._pay(n, turn.rewards)
        self._central: dict[str, Any] = {}  # A game is asked for its state once in a turn.
        try:
            for place, (seen, terminated) in turn.left.items():
                episode.enter(place)
                episode.gone.add(place)
                episode.infos[place] = seen.info
                if place in episode.owed:
                    group, column = self._seat(n, place)
                    group.rollout.rewards[0, column] = episode.owed.pop(place)
                    self._count(n, place, seen.info)
                    (group.rollout.terminated if terminated else group.rollout.truncated)[0, column] = True
                    if group.learning and not terminated:
                        if seen.observation is None:
                            raise Malformed(_NO_FINAL)
                        group.rollout.starts[1, column] = False
                        self._write(group, column, seen, final=True)
                        with contextlib.suppress(Raised, Malformed):
                            self._narrow_first_part(n, place, group.rollout, 1, column)
            for place, seen in turn.due.items():
                group, column = self._seat(n, place)
                if first := place not in episode.owed:
                    episode.enter(place)
                    episode.gone.discard(place)
                else:
                    group.rollout.rewards[0, column] = episode.owed[place]
                    self._count(n, place, seen.info)
                episode.owed[place], episode.infos[place] = 0.0, seen.info
                group.rollout.valid[1, column], group.rollout.starts[1, column] = True, first
                self._write(group, column, seen, final=False)
                self._narrow_first_part(n, place, group.rollout, 1, column)
        except Malformed as error:
            raise self.fault(n, f"{error}.", agent=place) from None
        except Raised as fault:
            raise self._blame(n, fault) from None

    def _count(self, n: int, place: int, info: Mapping[Any, Any]) -> None:
        """Note the costs of an agent's last action, which are in the info that comes with its result."""
        group, column = self._seat(n, place)
        for k, name in enumerate(self._costs_of(group)):
            group.rollout.costs[0, column, k] = costs.cost_in(info, name, group.rollout.interface)
        if self.placement.role == "eval":
            self.episodes[n].totals[place].update(infos.numbers_in(info))

    def _pay(self, n: int, rewards: Mapping[int, float]) -> None:
        """Count the rewards. Those that come before an agent's first turn belong to no action."""
        episode = self.episodes[n]
        for place, reward in rewards.items():
            if not reward:
                continue
            episode.enter(place)
            episode.returns[place] += reward
            if place in episode.owed:
                episode.owed[place] += reward
            elif place in episode.gone:
                group, column = self._seat(n, place)
                group.rollout.rewards[0, column] = reward

    def _write(self, group: AgentGroup, column: int, seen: AgentObservation, final: bool) -> None:
        """Write an agent's observation and mask. At a `final` one there may be no legal action."""
        rollout = group.rollout
        if group.encoded:
            rollout.write(seen.observation, 1, column)
        interface, features = rollout.interface, rollout.features[1, column]
        if group.encoded and group.learning and (key := interface.central_key):
            self._central = self._central or self._state(column // len(group.places), key)
            interface.observations.write_state(self._central, features, rollout.pixels[1, column])
        if final and not interface.masks:
            return
        layout = interface.actions
        offered = [
            layout.flat_mask(each[MASK_KEY], features) for each in seen if layout.logits and masks.is_in(each)
        ]
        if interface.masks:
            legal = masks.allowed_by_all(layout, offered, features)
            rollout.masks[1, column] = layout.present(features) if final and not legal.any() else legal
        elif offered and not interface.ignores_masks:
            self._cannot_obey(masks.allowed_by_all(layout, offered, features))

    def _state(self, n: int, key: str) -> dict[str, Any]:
        game: GameAdapter = self.games[n]
        try:
            return {key: self._ask(game.env.state if key == STATE else game.observations)}
        except (Raised, Malformed) as fault:
            raise self._blame(n, fault) from None

    def _find_masks(self, turn: Turn) -> None:
        """Note masks in infos, and those that observations hold although their space does not."""
        for place, seen in turn.due.items():
            self._mask_in_info |= MASK_KEY in seen.info
            if (found := self.interfaces[place]).masks == "info" and masks.is_in(seen.observation):
                masked = dataclasses.replace(found, masks="observation", masks_optional=False)
                self.interfaces = [masked if each == found else each for each in self.interfaces]

    def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._call(method, *arguments)
        except Raised as fault:
            raise fault.error if isinstance(fault.error, Malformed) else fault from None

    def _adopt(self, n: int, env: Any) -> None:
        self.games[n] = adapter_for(env)

    def _start(self, n: int, seed: int | None) -> Turn:
        if seed is not None and self.placement.on_seed:
            self.placement.on_seed(self.games[n].env, seed)
        if not (turn := self._ask(self.games[n].reset, seed)).due:
            raise Malformed("no agent is to act after a reset")
        self._next_masks[n] = next_masks.method_of_game(self.games[n].env)
        return turn

    def _describe(self, name: Any) -> Interface:
        """An agent may first act long after the reset, so any that could be given a mask is allowed one."""
        try:
            observed, actions = self._call(self.games[0].spaces, name)
        except Raised as fault:
            raise self._blame(0, fault) from None
        keys = getattr(observed, "spaces", ())
        interface = base.describe(
            observed, actions, {"observation": MASK_KEY in keys, "info": True}, bool(self._next_masks[0])
        )
        return dataclasses.replace(interface, masks_optional=interface.masks == "info")


def _clear(groups: Sequence[AgentGroup]) -> None:
    for group in groups:
        rollout = group.rollout
        rollout.rewards[0] = rollout.terminated[0] = rollout.truncated[0] = rollout.valid[1] = False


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
