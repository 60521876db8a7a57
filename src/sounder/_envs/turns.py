"""Both of PettingZoo's interfaces as one: after each step, who is to act, who has been paid, and who has left."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from sounder._envs import infos
from sounder._envs.structure import Malformed
from sounder._envs.values import one_number
from sounder.errors import ConfigError


class Sight(NamedTuple):
    observation: Any
    info: Mapping[Any, Any]


class Turn(NamedTuple):
    """Agents are known by their places in `possible_agents`. The episode is over when none is `due`."""

    due: dict[int, Sight]
    rewards: dict[int, float]
    """Since each agent's last one."""
    left: dict[int, tuple[Sight, bool]]
    """With whether it was terminated, and not truncated."""


def is_game(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None)) and callable(getattr(env, "action_space", None))


def game_of(env: Any) -> "Game":
    if not getattr(env, "possible_agents", None):
        raise ConfigError(
            "A PettingZoo environment must list every agent that may appear in possible_agents, when it is made."
        )
    return (InTurn if hasattr(env, "observe") and hasattr(env, "last") else AtOnce)(env)


class Game(ABC):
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
        """Every agent's, or None for one that is absent."""

    def _place(self, name: Any) -> int:
        if name not in self._places:
            raise Malformed(f"the agent {name!r} is not among possible_agents")
        return self._places[name]

    def _reward(self, name: Any, given: Any) -> float:
        reward = given if type(given) is float else one_number(f"the reward of {name!r}", given)
        if not math.isfinite(reward):
            raise Malformed(f"the reward of {name!r} is {reward}")
        return reward


class AtOnce(Game):
    """A `ParallelEnv`. An agent that is dropped from `agents` without a flag counts as terminated."""

    def reset(self, seed: int | None) -> Turn:
        result = self.env.reset(seed=seed)
        observations, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        self._playing = set()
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
        self._latest, turn, present = observations, Turn({}, {}, {}), set(map(self._place, self.env.agents))
        for place, name in enumerate(self.agents):
            if name in rewards:
                turn.rewards[place] = self._reward(name, rewards[name])
            terminated, truncated = terminations.get(name), truncations.get(name)
            sight = Sight(observations.get(name), infos.as_mapping(info.get(name)))
            if place in present and not (terminated or truncated):
                if sight.observation is None:
                    raise Malformed(f"{name!r} is in `agents`, but has no observation")
                turn.due[place] = sight
            elif place in self._playing:
                turn.left[place] = sight, bool(terminated or not truncated)
        self._playing = set(turn.due)
        return turn


class InTurn(Game):
    """An `AECEnv`. An agent's reward is what `last` gives at its next turn, so it includes the others' moves."""

    def reset(self, seed: int | None) -> Turn:
        self.env.reset(seed=seed)
        self._playing = set()
        return self._turn()

    def step(self, actions: dict[int, Any]) -> Turn:
        self.env.step(*actions.values())
        return self._turn()

    def observations(self) -> list[Any]:
        present = self.env.agents
        return [self.env.observe(name) if name in present else None for name in self.agents]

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
            turn.rewards[place], sight = (
                self._reward(name, reward),
                Sight(observation, infos.as_mapping(info)),
            )
            if not (terminated or truncated):
                turn.due[place] = sight
                break
            turn.left[place] = sight._replace(observation=infos.kept(observation)), bool(terminated)
            env.step(None)
        present = env.agents
        for place in self._playing - turn.left.keys():
            if (name := self.agents[place]) not in present:  # It was dropped without its last turn.
                turn.rewards[place] = self._reward(
                    name, getattr(env, "_cumulative_rewards", {}).get(name, 0.0)
                )
                turn.left[place] = Sight(None, {}), True
        self._playing = (self._playing - turn.left.keys()) | turn.due.keys()
        return turn
