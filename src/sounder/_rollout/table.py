"""Playing games: each turn goes to the desks of the agents that it concerns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from sounder._agent.policy import Policy
from sounder._envs.games import Games
from sounder._envs.turns import Turn
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._rollout.desks import Desk, NetworkDesk, PlainDesk
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError


class Scoresheet(NamedTuple):
    """By place, for each agent that has had a turn or been paid: its return, its own steps and its latest info."""

    returns: dict[int, float]
    steps: dict[int, int]
    infos: dict[int, Mapping[Any, Any]]


def fixed_desk(games: Games, place: int, player: Any, deterministic: bool) -> Desk:
    """For a policy, a function or "random". A policy that knows the agent's name is told it."""
    if not isinstance(player, Policy):
        return PlainDesk(games, place, player if callable(player) else None)
    name, architecture = games.agents[place], player.architecture
    interface = architecture.interface.for_acting_in(games.interfaces[place], architecture.visible_space)
    if problem := interface.mismatch(games.interfaces[place]):
        raise ConfigError(f"The agent cannot play {name!r} in {games.source.name}: {problem}.")
    desk = NetworkDesk(
        games, [place], (player.seated(name) if str(name) in interface.agents else player).runner()
    )
    desk.epsilon = GREEDY if deterministic or player.architecture.q_values else SAMPLE
    return desk


class Table:
    """`desks` between them have every agent."""

    def __init__(self, games: Games, desks: Sequence[Desk]) -> None:
        self.games, count = games, len(games.games)
        self._seats = {place: (desk, k) for desk in desks for k, place in enumerate(desk.places)}
        self._due: list[list[tuple[int, Desk, int]]] = [[] for _ in range(count)]
        self._unpaid: list[dict[int, float]] = [{} for _ in range(count)]
        self._gone: list[set[int]] = [set() for _ in range(count)]
        self.episodes = [Scoresheet({}, {}, {}) for _ in range(count)]
        self.lengths = [0] * count
        self.env_seconds = 0.0

    def begin(self, n: int, turn: Turn) -> None:
        """An episode of game `n`."""
        self.clear(n)
        self.episodes[n], self.lengths[n] = Scoresheet({}, {}, {}), 0
        self._deal(n, turn)

    def move(self) -> list[tuple[int, bool | None]]:
        """Take a step in each game whose players can. For each: whether its episode is over, or None if it raised."""
        ready = [n for n, due in enumerate(self._due) if due and not any(d.is_full(c) for _, d, c in due)]
        wanted: defaultdict[Desk, list[int]] = defaultdict(list)
        for n in ready:
            for _, desk, column in self._due[n]:
                wanted[desk].append(column)
        chosen = {desk: iter(desk.act(columns)) for desk, columns in wanted.items()}
        self.games.steps += bool(ready)
        outcomes: list[tuple[int, bool | None]] = []
        for n in ready:
            actions, steps = (
                {place: next(chosen[desk]) for place, desk, _ in self._due[n]},
                self.episodes[n].steps,
            )
            started = perf_counter()
            turn = self.games.step(n, actions)
            self.env_seconds += perf_counter() - started
            if turn is None:
                self.clear(n)
            else:
                self.lengths[n] += 1
                for place in actions:
                    steps[place] += 1
                self._deal(n, turn)
            outcomes.append((n, turn and not turn.due))
        return outcomes

    def clear(self, n: int) -> None:
        """End game `n`'s episode, whether it is over or has raised."""
        self._due[n], self._unpaid[n], self._gone[n] = [], {}, set()
        for desk, k in self._seats.values():
            desk.clear(n * len(desk.places) + k)

    def _deal(self, n: int, turn: Turn) -> None:
        (returns, steps, infos), unpaid, due = self.episodes[n], self._unpaid[n], []
        gone = self._gone[n]
        for place in (*turn.due, *turn.left):
            if place not in steps:
                returns[place], steps[place], infos[place] = 0.0, 0, {}
        for place, reward in turn.rewards.items():
            if not reward:
                continue
            if place not in steps:
                returns[place], steps[place], infos[place] = 0.0, 0, {}
            returns[place] += reward
            if place in gone:
                desk, k = self._seats[place]
                desk.pay(n * len(desk.places) + k, reward)
            else:
                unpaid[place] = unpaid.get(place, 0.0) + reward
        if turn.due and (gone or turn.left):
            self._gone[n] = (gone | turn.left.keys()) - turn.due.keys()
        try:
            for place, (sight, terminated) in turn.left.items():
                (desk, k), infos[place] = self._seats[place], sight.info
                desk.leave(n * len(desk.places) + k, sight, unpaid.pop(place, 0.0), terminated)
            for place, sight in turn.due.items():
                (desk, k), infos[place] = self._seats[place], sight.info
                due.append((place, desk, n * len(desk.places) + k))
                desk.show(due[-1][2], sight, unpaid.pop(place, 0.0))
        except Malformed as error:
            raise self.games.fault(n, f"for {self.games.agents[place]!r}, {error}.") from None
        self._due[n] = due
