"""What random play shows about a PettingZoo environment, and whether it keeps PettingZoo's rules."""

import contextlib
import math
import pickle
import statistics
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from sounder._envs.base import Placement
from sounder._envs.games import Games
from sounder._envs.source import Source
from sounder._envs.turns import InTurn, Turn
from sounder._health.findings import Finding
from sounder._rollout.desks import PlainDesk
from sounder._specs.structure import Malformed
from sounder._tools.check import play
from sounder._tools.check.report import CheckReport
from sounder._workers.machine import usable_cores

_MOST_STEPS, _COMPARED_STEPS = 10_000, 100


def examine(source: Source, seconds: float, seed: int, report: CheckReport) -> None:
    with contextlib.closing(Games(source, Placement(range(1), seed, "probe"))) as games:
        kinds = {
            "observation_space": lambda x: x.observations.space,
            "action_space": lambda x: x.actions.space,
        }
        for field, space in kinds.items():
            alike = Counter(str(space(interface)) for interface in games.interfaces)
            setattr(report, field, "; ".join(f"{count} × {text}" for text, count in alike.items()))
        report.agents = [str(name) for name in games.agents]
        _play(games, seconds, report)
        report.workers = min(usable_cores(), 8)
    first, again = (_trace(source, seed, min(report.steps, _COMPARED_STEPS)) for _ in range(2))
    if first != again:
        report.errors.append(
            Finding(
                "seed_ignored",
                "Two copies with the same seed and the same actions played differently.",
                "Runs cannot be repeated, and evaluations cannot be compared.",
                "In reset, make a generator from the seed, and draw only from that.",
            )
        )


def _turns(games: Games) -> Iterator[tuple[Turn, bool]]:
    """Of random legal play, each with whether it is an episode's first."""
    desks = [PlainDesk(games, place, None) for place in range(len(games.agents))]
    turn, first = games.first[0], True
    while True:
        yield turn, first
        try:
            for place, sight in turn.due.items():
                desks[place].show(0, sight, 0.0)
        except Malformed as error:
            raise games.fault(0, f"for {games.agents[place]!r}, {error}.") from None
        first, games.steps = not turn.due, games.steps + 1
        turn = games.reset(0) if first else games.step(0, {p: desks[p].act([0])[0] for p in turn.due})  # type: ignore[assignment]


def _trace(source: Source, seed: int, steps: int) -> list[bytes]:
    with contextlib.closing(Games(source, Placement(range(1), seed, "probe"))) as games:
        seen = (
            ({place: sight.observation for place, sight in t.due.items()}, t.rewards)
            for t, _ in _turns(games)
        )
        return [pickle.dumps(next(seen)) for _ in range(steps)]


def _play(games: Games, seconds: float, report: CheckReport) -> None:
    layouts, deadline = [interface.observations for interface in games.interfaces], time.monotonic() + seconds
    extremes = [np.array([[np.inf], [-np.inf]]).repeat(layout.features, 1) for layout in layouts]
    books, rewards, length, busy, started = _Books(games), set[float](), 0, 0.0, time.perf_counter()
    for turn, first in _turns(games):
        busy += time.perf_counter() - started
        report.steps, length = report.steps + (not first), 0 if first else length + 1
        books.enter(turn, first)
        rewards.update(() if first else turn.rewards.values())
        for place, sight in turn.due.items():
            features = _features(games, place, sight.observation)
            extremes[place] = np.stack(
                [np.minimum(extremes[place][0], features), np.maximum(extremes[place][1], features)]
            )
        if not turn.due:
            report.returns.append(statistics.fmean(books.paid.values()))
            report.lengths.append(length)
        if report.steps >= _MOST_STEPS or (report.steps and time.monotonic() > deadline):
            break
        started = time.perf_counter()
    report.steps_per_second = report.steps / max(busy, 1e-9)
    outside = (
        found
        for layout, ends in zip(layouts, extremes, strict=True)
        for found in play.outside_space(layout, *ends)
    )
    report.errors += [*outside][:1] + books.findings[:1]
    report.warnings += [*play.episodes(report, []), *play.rewards(report, rewards)]


def _features(games: Games, place: int, observation: object) -> np.ndarray:
    layout = games.interfaces[place].observations
    features = np.zeros(layout.features, np.float32)
    try:
        layout.write(observation, features, np.zeros(layout.pixels, np.uint8))
        if problem := layout.first_non_finite(features):
            raise Malformed(problem)
    except Malformed as error:
        raise games.fault(0, f"for {games.agents[place]!r}, {error}.") from None
    return features


class _Books:
    """In a turn-based game, what `last` has `paid` each agent must be what `rewards` held for it after each step."""

    def __init__(self, games: Games) -> None:
        self._games, self.findings = games, list[Finding]()
        self.paid: dict[int, float] = {}
        self._earned: Counter[object] = Counter()
        if isinstance(game := games.games[0], InTurn):
            step = game.env.step

            def counted(action: object) -> None:
                step(action)
                self._earned.update(game.env.rewards if action is not None else {})

            game.env.step = counted

    def enter(self, turn: Turn, first: bool) -> None:
        if first:
            self.paid.clear()
            self._earned.clear()
        for place, reward in turn.rewards.items():
            if reward:
                self.paid[place] = self.paid.get(place, 0.0) + reward
        for place in (*turn.due, *turn.left):
            self.paid.setdefault(place, 0.0)
            name, paid = self._games.agents[place], self.paid[place]
            if isinstance(self._games.games[0], InTurn) and not math.isclose(
                paid, self._earned[name], abs_tol=1e-4, rel_tol=1e-4
            ):
                self.findings.append(
                    Finding(
                        "rewards_miscounted",
                        f"last() has paid {name!r} {paid:g} in this episode, and `rewards` held "
                        f"{self._earned[name]:g} for it.",
                        "Training goes by last(), so a reward is lost or counted twice.",
                        "In step, set the mover's _cumulative_rewards to 0, clear and set rewards, and then call "
                        "_accumulate_rewards().",
                    )
                )
