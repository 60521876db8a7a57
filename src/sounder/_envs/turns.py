"""Every interface of a game as one: after each step, who is to act, who has been paid, and who has left."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from sounder._compiled_env import Position
from sounder._compiled_game import CompiledGame
from sounder._envs import infos
from sounder._specs.structure import Malformed
from sounder._specs.values import one_number
from sounder.errors import ConfigError

_ALL = "__all__"
"""RLlib's name for every agent at once."""


class AgentObservation(NamedTuple):
    observation: Any
    info: Mapping[Any, Any]


class Turn(NamedTuple):
    """Agents are known by their places in `possible_agents`. The episode is over when none is `due`."""

    due: dict[int, AgentObservation]
    rewards: dict[int, float]
    """What each agent has gained since its last reward. An agent may be paid while it waits, and after it has left."""
    left: dict[int, tuple[AgentObservation, bool]]
    """The agents that have left, each with whether it was terminated, and not truncated."""


def is_game(env: Any) -> bool:
    if isinstance(env, CompiledGame):
        return True
    return callable(getattr(env, "observation_space", None)) and callable(getattr(env, "action_space", None))


def adapter_for(env: Any) -> "GameAdapter":
    if isinstance(env, CompiledGame):
        return PositionAdapter(env)
    if not getattr(env, "possible_agents", None):
        raise ConfigError(
            "A PettingZoo environment must list every agent that may appear in possible_agents, when it is made."
        )
    if type(env).__name__ == "turn_based_aec_to_parallel_wrapper":
        env = env.aec_env  # That asks every agent for an action, and ignores all but one.
    return (AECAdapter if hasattr(env, "observe") and hasattr(env, "last") else ParallelAdapter)(env)


class GameAdapter(ABC):
    def __init__(self, env: Any) -> None:
        self.env, self.agents = env, list(env.possible_agents)
        self._places = {name: place for place, name in enumerate(self.agents)}
        self._playing: set[int] = set()
        """Those that have been due in this episode, and have not left."""

    @abstractmethod
    def reset(self, seed: int | None) -> Turn: ...

    @abstractmethod
    def step(self, actions: dict[int, Any]) -> Turn: ...

    @abstractmethod
    def observations(self) -> list[Any]:
        """Return every agent's observation, or None for one that is absent and has not just left."""

    def spaces(self, name: Any) -> tuple[Any, Any]:
        """Return an agent's spaces of observations and of actions."""
        return self.env.observation_space(name), self.env.action_space(name)

    def _place(self, name: Any) -> int:
        if name not in self._places:
            raise Malformed(f"the agent {name!r} is not among possible_agents")
        return self._places[name]

    def _reward(self, name: Any, given: Any) -> float:
        reward = given if type(given) is float else one_number(f"the reward of {name!r}", given)
        if not math.isfinite(reward):
            raise Malformed(f"the reward of {name!r} is {reward}")
        return reward


class PositionAdapter(GameAdapter):
    """The adapter of a `CompiledGame` that runs as Python. `position` is its latest."""

    position: Position

    def reset(self, seed: int | None) -> Turn:
        return self.take(self.env.reset(seed=seed))

    def step(self, actions: dict[int, Any]) -> Turn:
        chosen = list(actions.values())
        return self.take(self.env.step(chosen if self.env._simultaneous else chosen[0]))

    def observations(self) -> list[Any]:
        return self.position.observations

    def spaces(self, name: Any) -> tuple[Any, Any]:
        return self.env.observation_space, self.env.action_space

    def take(self, position: Position) -> Turn:
        """Make this the latest position, and return it as a turn."""
        self.position = position
        rewards = dict(enumerate(map(self._reward, self.agents, position.rewards.tolist())))
        seen = {
            place: AgentObservation(position.observations[place], position.info_for(place))
            for place in position.due or rewards
        }
        if position.due:
            return Turn(seen, rewards, {})
        return Turn({}, rewards, {place: (own, position.terminated) for place, own in seen.items()})


class ParallelAdapter(GameAdapter):
    """The adapter of a `ParallelEnv`.

    An agent that has no flag, but is out of `agents` or has no observation, sits the step out.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._sitting_out: dict[int, Mapping[Any, Any]] = {}
        """Those that have stopped acting in this episode without a flag, each with its latest info."""
        self._last_seen: dict[int, Any] = {}
        """The latest observation of each agent that has ever come back from sitting out."""
        self._never_back: set[int] = set()
        """Those that were still sitting out when an episode ended, and have never come back."""

    def reset(self, seed: int | None) -> Turn:
        result = self.env.reset(seed=seed)
        observations, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        self._playing, self._sitting_out = set(), {}
        return self._turn(observations, {}, {}, {}, info)

    def step(self, actions: dict[int, Any]) -> Turn:
        result = self.env.step({self.agents[place]: action for place, action in actions.items()})
        if not (isinstance(result, tuple) and len(result) == 5):
            raise Malformed(
                f"step gave {result!r:.80}, and not observations, rewards, terminations, truncations and infos"
            )
        return self._turn(*result)

    def observations(self) -> list[Any]:
        return [self._latest.get(name) for name in self.agents]

    def _turn(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, info: Any) -> Turn:
        for part in (observations, rewards, terminations, truncations, info := info or {}):
            if type(part) is not dict and not isinstance(part, Mapping):
                raise Malformed(f"it gave {part!r:.80}, where a dict by agent is needed")
        self._latest, present = observations, set(map(self._place, self.env.agents))
        turn, over = Turn({}, self._rewards(rewards), {}), terminations.get(_ALL) or truncations.get(_ALL)
        waiting: dict[int, AgentObservation] = {}
        for place, name in enumerate(self.agents):
            terminated, truncated = terminations.get(name), truncations.get(name)
            seen = AgentObservation(observations.get(name), infos.as_mapping(info.get(name)))
            if place in present and seen.observation is not None and not (terminated or truncated or over):
                turn.due[place] = seen
            elif place in self._playing:
                if place in self._sitting_out and not seen.info:
                    seen = AgentObservation(seen.observation, self._sitting_out[place])
                if terminated or truncated:
                    turn.left[place] = (seen, True) if terminated else self._cut_short(place, seen)
                    self._sitting_out.pop(place, None)
                else:
                    waiting[place] = seen
        if turn.due:
            self._wait(turn, waiting, terminations)
        elif waiting:
            self._end(turn, waiting, present, terminated=bool(terminations.get(_ALL)) if over else None)
        return turn

    def _end(
        self, turn: Turn, waiting: dict[int, AgentObservation], present: set[int], terminated: bool | None
    ) -> None:
        """End the episodes of the agents that have no flag. `terminated` is what was said of all, if anything."""
        if terminated is None:
            for place in sorted(waiting.keys() & present):
                raise Malformed(f"{self.agents[place]!r} is in `agents`, but has no observation")
            # A time limit that ends the others' episodes also ends those of agents that take turns.
            cut = set() if all(flag for _, flag in turn.left.values()) else set(self._last_seen)
        else:
            cut = set() if terminated else set(waiting)
        for place, seen in waiting.items():
            turn.left[place] = self._cut_short(place, seen) if place in cut else (seen, True)
        self._never_back |= (waiting.keys() & self._sitting_out.keys()) - self._last_seen.keys()

    def _rewards(self, rewards: Mapping[Any, Any]) -> dict[int, float]:
        own = {
            place: self._reward(name, rewards[name])
            for name, place in self._places.items()
            if name in rewards
        }
        if own or not rewards:
            return own
        if _ALL not in rewards:
            raise Malformed(f"the rewards are for {list(rewards)!r:.80}, and none is among possible_agents")
        return dict.fromkeys(sorted(self._playing), self._reward(_ALL, rewards[_ALL]))

    def _cut_short(self, place: int, seen: AgentObservation) -> tuple[AgentObservation, bool]:
        """Return an entry of `Turn.left` for an agent at a time limit.

        Without an observation, one that takes turns is valued from its last. One that never came back had ended.
        """
        if seen.observation is None:
            seen = seen._replace(observation=self._last_seen.get(place))
        return seen, seen.observation is None and place in self._sitting_out

    def _wait(
        self, turn: Turn, waiting: dict[int, AgentObservation], terminations: Mapping[Any, Any]
    ) -> None:
        """Note who has come back, and who sits out a step of an episode that goes on."""
        if self._sitting_out or self._last_seen:
            for place in turn.due.keys() & (self._sitting_out.keys() | self._last_seen.keys()):
                self._last_seen[place] = infos.kept(turn.due[place].observation)
                self._sitting_out.pop(place, None)
                self._never_back.discard(place)
        self._playing = set(turn.due)
        for place, seen in waiting.items():
            self._sitting_out[place] = infos.kept(seen.info)
            # Where agents drop out unannounced, waiting would only part their last steps from their others.
            if place in self._never_back and self.agents[place] not in terminations:
                turn.left[place] = seen, True
            else:
                self._playing.add(place)


class AECAdapter(GameAdapter):
    """The adapter of an `AECEnv`. A reward is what `last` gives at the next turn, so it includes the others' moves."""

    def reset(self, seed: int | None) -> Turn:
        self.env.reset(seed=seed)
        return self.join()

    def join(self) -> Turn:
        """Take up the game where it stands."""
        self._playing = set()
        self._gone: dict[int, float] = {}
        """Those that have left, each with what `_cumulative_rewards` still held for it then."""
        return self._turn()

    def step(self, actions: dict[int, Any]) -> Turn:
        self.env.step(*actions.values())
        return self._turn()

    def observations(self) -> list[Any]:
        present = self.env.agents
        final = {place: seen.observation for place, (seen, _) in self._left.items()}
        return [
            self.env.observe(name) if name in present else final.get(place)
            for place, name in enumerate(self.agents)
        ]

    def _turn(self) -> Turn:
        env, turn = self.env, Turn({}, {}, {})
        while env.agents:
            place = self._place(name := env.agent_selection)
            if place in turn.left:
                raise Malformed(
                    f"{name!r} is done, but is selected again after step(None). Begin step with `if terminated or "
                    "truncated: return self._was_dead_step(action)`"
                )
            observation, reward, terminated, truncated, info = env.last()
            turn.rewards[place] = self._reward(name, reward)
            seen = AgentObservation(observation, infos.as_mapping(info))
            if not (terminated or truncated):
                turn.due[place] = seen
                self._gone.pop(place, None)
                break
            turn.left[place] = seen._replace(observation=infos.kept(observation)), bool(terminated)
            self._dismiss()
            self._gone[place] = self._unclaimed(place)
        self._playing = (self._playing - turn.left.keys()) | turn.due.keys()
        if not turn.due:
            self._settle(turn)
        self._left = turn.left
        return turn

    def _dismiss(self) -> None:
        """Step an agent that is done. If that pays the others their last rewards again, as Shimmy does, undo it."""
        before = self._accounts()
        self.env.step(None)
        for name, (reward, unclaimed) in self._accounts().items():
            if reward and name in before and (reward, unclaimed) == (before[name][0], sum(before[name])):
                self.env._cumulative_rewards[name] = before[name][1]

    def _accounts(self) -> dict[Any, tuple[float, float]]:
        """Return what `rewards` and `_cumulative_rewards` hold for each agent."""
        rewards = getattr(self.env, "rewards", {})
        return {
            name: (self._reward(name, rewards[name]), self._unclaimed(place))
            for name, place in self._places.items()
            if name in rewards
        }

    def _settle(self, turn: Turn) -> None:
        """Pay, at the end of an episode, the agents for which `last` will not be called again."""
        for place, then in self._gone.items():
            if (now := self._unclaimed(place)) and (late := now - then):
                turn.rewards[place] = turn.rewards.get(place, 0.0) + late
        for place in sorted(self._playing):  # These were dropped from `agents` without a last turn.
            turn.rewards[place], turn.left[place] = self._unclaimed(place), (AgentObservation(None, {}), True)

    def _unclaimed(self, place: int) -> float:
        name = self.agents[place]
        return self._reward(name, getattr(self.env, "_cumulative_rewards", {}).get(name, 0.0))
