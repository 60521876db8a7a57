"""`compare`: wiring, and the checks that make a comparison fair."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sounder._config import schema
from sounder._config.measure import EVAL_RATE, EVAL_TOTAL, RATE
from sounder._models.model import Model
from sounder._rollout.mapping import RANDOM
from sounder._seeding import derive
from sounder._tools.arena import choose_arena
from sounder._tools.compare.columns import LENGTH, RETURN, read_measure
from sounder._tools.compare.entrants import Entrant, duration_of, read_entrants, searching
from sounder._tools.compare.play import Host, Solos
from sounder._tools.compare.table import Comparison
from sounder._tools.compare.tournament import PROBED_GAMES, Tournament, find_sides
from sounder._tools.limits import notes_on_absent, read_given, strictest
from sounder.errors import ConfigError

_CHOOSING_SERIES, _MOST_OF_AUTO = ("eval", "play-off"), 100
"""The series of episodes on which a run chooses among checkpoints or candidates, and how long "auto" makes one."""


def compare(
    players: Mapping[str, Any] | Sequence[Any],
    env: Any = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    measure: str | None = None,
    limits: Mapping[str, float] | None = None,
    checkpoint: str | int | None = None,
    deterministic: bool | None = None,
    opening: int | None = None,
    simulations: int | None = None,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    cooperative: bool | None = None,
    model: Model | Callable[..., Any] | None = None,
    step_timeout: float | None = None,
) -> Comparison:
    """Play several players on the same episodes, those of `evaluate`, and return their `Comparison`.

    In a game, everyone plays everyone from every seat. Seats whose returns go together are taken by one player. If all
    of them do, each player plays by itself as a whole team. See docs/tools.md#compare.

    Args:
        players: A list of players, or a dict of them by name. A player is an `Agent`, a `Run`, a path, a function from
            an observation to an action, "random", or a list with one of those for each seed. A path leads to an agent,
            a run or a folder of seeds.
        env, env_kwargs: By default the environment and its arguments are those that the runs recorded. `env_kwargs`
            override the recorded arguments.
        episodes, seed, deterministic, max_steps, step_timeout: These are as for `evaluate`.
        measure: The column to compare, named as for `best_by`. By default it is the return.
        limits: The limits that the players are held to. By default they are the agents' own.
        checkpoint, model: These are as for `load`.
        opening: How many of each game's first steps are random. They are the same for all players. By default there are
            some if games would otherwise repeat.
        simulations: If it is given, every agent plays as a `Planner` with so many simulations.
        cooperative: True says that all of a game's seats are one team.
    """
    episodes, seed = (
        schema.read("episodes", schema.integer(2), episodes),
        schema.read("seed", schema.integer(0), seed),
    )
    timeout = None if step_timeout is None else schema.read("step_timeout", schema.positive, step_timeout)
    judged, entrants = read_measure(measure), read_entrants(players, checkpoint, model)
    for entrant in entrants if simulations is not None else ():
        entrant.players = [searching(player, simulations) for player in entrant.players]
    seeds, held = range(seed, seed + episodes), _limits_of(entrants, read_given(limits))
    _require_fresh(entrants, seeds)
    arena = choose_arena([each for entrant in entrants for each in entrant.configs], env, env_kwargs)
    if arena.missing:
        raise ConfigError(
            f"A run gave {arena.name} arguments that its folder could not record: {', '.join(arena.missing)}. Give "
            "them again in env_kwargs, or name a function that makes the environment."
        )
    host = Host(
        arena,
        episodes=episodes,
        seed=seed,
        deterministic=deterministic,
        opening=opening,
        max_steps=max_steps,
        step_timeout=timeout,
    )
    played = _play(host, entrants, cooperative)
    limited = dict.fromkeys(key for own in held.values() for key in own)
    absent = notes_on_absent(limited, strictest(x.limits for x in entrants), played.columns.incurred)
    if judged.column not in (EVAL_TOTAL + key for key in limited):
        played.columns.require(judged.column)
    scores, totals = played.scores(judged.column), {key: played.scores(EVAL_TOTAL + key) for key in limited}
    ratings = played.ratings(judged.column, judged.sign) if isinstance(played, Tournament) else {}
    partly = [
        f"{name} had {judged.column} in {each.known} of {episodes} episodes, and its mean is over those."
        for name, each in scores.items()
        if 0 < each.known < episodes
    ]
    timing = _notes_on_time(played) if measure is None and duration_of(entrants) else []
    notes = list(dict.fromkeys([*arena.notes, *host.notes, *partly, *absent, *timing]))
    return Comparison(scores, totals, judged, arena, seeds, held, ratings, notes)


def _play(host: Host, entrants: Sequence[Entrant], cooperative: bool | None) -> Solos | Tournament:
    if not host.seats:
        if cooperative is not None:
            raise ConfigError("cooperative is for games, and this environment has one agent.")
        return Solos(host, entrants)
    at_random = None if cooperative else host.play(RANDOM, RANDOM, episodes=PROBED_GAMES, opening=0)
    sides = find_sides(host, entrants, at_random) if at_random else [host.seats]
    if len(sides) == 1 and cooperative is False:
        sides = [[seat] for seat in host.seats]
    if at_random is None or len(sides) == 1:
        host.notes.append(
            "Each player took every seat, as a team, and scored the mean of its agents. For matches between the "
            "players, pass cooperative=False (--no-cooperative)."
        )
        return Solos(host, entrants)
    if len(entrants) < 2:
        raise ConfigError(
            "A game with opponents needs two players to compare. Add another, such as 'random'."
        )
    host.notes.append("Everyone played everyone from every seat. A mean is over those seats and opponents.")
    host.notes += [
        f"These seats were taken together: {', '.join(map(str, side))}." for side in sides if side[1:]
    ]
    return Tournament(host, entrants, sides, at_random)


def _notes_on_time(played: Solos | Tournament) -> list[str]:
    """Where every episode has as many steps, a slow player gets more time in which to earn its return."""
    lengths, returns, rates = (
        {name: each.mean for name, each in played.scores(column).items() if each.known}
        for column in (LENGTH, RETURN, EVAL_RATE)
    )
    if not rates or len(set(lengths.values())) > 1:
        return []
    quickest = max(rates, key=rates.__getitem__)
    if returns[quickest] == max(returns.values()):
        return []
    return [
        f"All played equally many steps, in unequal times, and {quickest} earned most for each unit of time. If "
        f"episodes are cut after those steps, go by measure={RATE!r} (--measure {RATE})."
    ]


def _limits_of(entrants: Sequence[Entrant], given: Mapping[str, float] | None) -> dict[str, dict[str, float]]:
    """Return each entrant's limits: those `given`, or else its own, and the strictest of the others' for the rest."""
    if given is not None:
        return {entrant.name: dict(given) for entrant in entrants}
    lowest = strictest(entrant.limits for entrant in entrants)
    return {entrant.name: lowest | entrant.limits for entrant in entrants}


def _require_fresh(entrants: Sequence[Entrant], seeds: range) -> None:
    """Refuse episodes on which a run chose its agent, since part of the score there is the luck that won."""
    for name, config in (each for entrant in entrants for each in entrant.configs):
        for series in _CHOOSING_SERIES:
            first = derive(config.get("seed", 0), series)
            if first < seeds.stop and seeds.start < first + max(
                config.get("eval_episodes", 0), _MOST_OF_AUTO
            ):
                raise ConfigError(
                    f"{name} chooses its best agent on the episodes from seed {first}, so those would flatter it. "
                    "Compare with another seed."
                )
