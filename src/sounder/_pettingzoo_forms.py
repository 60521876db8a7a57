"""A `CompiledGame` as either kind of PettingZoo environment."""

from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from sounder._compiled_env import Position, redraw_of


class _Form:
    """What the two kinds have in common. `game` is the instance that is played."""

    def __init__(self, game: Any) -> None:
        self.game, self.possible_agents, self.agents = game, game.possible_agents, list[str]()
        self.metadata = {"name": type(game).__name__, "render_modes": [], **getattr(game, "metadata", {})}
        self.render_mode = getattr(game, "render_mode", None)

    def observation_space(self, agent: str) -> Any:
        return self.game.observation_space

    def action_space(self, agent: str) -> Any:
        return self.game.action_space

    @property
    def next_action_mask(self) -> Any:
        """The game's own, if it has one."""
        return self.game.next_action_mask

    @property
    def redraw(self) -> Any:
        """The game's own, if it has one, for an agent's name."""
        method = redraw_of(self.game)
        return method and (lambda agent, rng: method(self.possible_agents.index(agent), rng))

    def render(self) -> Any:
        return self.game.render() if hasattr(self.game, "render") else None

    def close(self) -> None:
        if hasattr(self.game, "close"):
            self.game.close()

    def _by_agent(self, position: Position) -> tuple[dict[str, Any], ...]:
        """Return the observations, rewards, terminations, truncations and infos."""
        names = self.possible_agents
        return (
            dict(zip(names, position.observations, strict=True)),
            dict(zip(names, position.rewards.tolist(), strict=True)),
            dict.fromkeys(names, position.terminated),
            dict.fromkeys(names, position.truncated),
            {name: position.info_for(player) for player, name in enumerate(names)},
        )


class InTurns(_Form, AECEnv):
    """A game whose players take turns."""

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._take(self.game.reset(seed))

    def observe(self, agent: str) -> Any:
        return self._observations[agent]

    def step(self, action: Any) -> None:
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        self._take(self.game.step(action))
        self._cumulative_rewards[mover] = 0.0
        self._accumulate_rewards()

    def _take(self, position: Position) -> None:
        self._observations, self.rewards, self.terminations, self.truncations, self.infos = self._by_agent(
            position
        )
        self.agent_selection: str = self.possible_agents[position.turn if position.due else 0]


class AtOnce(_Form, ParallelEnv):
    """A game whose players all move at once."""

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.agents = list(self.possible_agents)
        observations, *_, infos = self._by_agent(self.game.reset(seed))
        return observations, infos

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        position = self.game.step([actions[name] for name in self.possible_agents])
        self.agents = self.agents if position.due else []
        return self._by_agent(position)
