"""The collector's twin for games: its loop with no Python in it, for compiled games and compiled networks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import OBSERVED, as_table
from sounder._envs.base import RUNNING
from sounder._envs.compiled import records
from sounder._envs.compiled.games import CompiledGames
from sounder._envs.compiled.journal import STARTING
from sounder._envs.compiled.numba_internals import bit_generator_words
from sounder._kernels.sampling import Choices
from sounder._rollout import turn_kernels
from sounder._rollout.referee import RETURNS, Referee
from sounder._rollout.runners import DECISION, TurnRunner
from sounder._rollout.selectors import PolicySelector, RandomSelector, Selector
from sounder._rollout.trajectories import TurnBuilder
from sounder._rollout.turn_kernels import COLUMN, MOVES, RESULTS, ROW, RUNNER, Player, Round
from sounder._specs.structure import Malformed

_RESULTS_FOR_A_GAME = 64
_INDICES, _FLAGS, _VECTOR = (np.zeros(0, dtype) for dtype in (np.int64, bool, np.float32))
_MATRIX = np.zeros((0, 0), np.float32)


def can_choose(selector: Selector) -> bool:
    """Return whether the kernel has a twin of this selector."""
    if type(selector) is RandomSelector:
        return not selector.interface.actions.continuous
    return type(selector) is PolicySelector and not selector.runner.in_parts


class CompiledTurns:
    """The kernel works on the arrays of the runners and the referee, so Python can take over after any step."""

    def __init__(self, games: CompiledGames, runners: Sequence[TurnRunner], referee: Referee) -> None:
        self._games, self._runners, self._referee = games, runners, referee
        self._builders = [runner for runner in runners if isinstance(runner, TurnBuilder)]
        self._roll = turn_kernels.roll_games.unchecked
        self._players: dict[tuple[Any, ...], tuple[list[Player], np.ndarray]] = {}
        """The records and their rows, by the batches that they fill. A worker has only a few."""
        self._versions = 0
        width = RETURNS + len(games.agents) + len(games.logged)
        self._round = Round(
            kernels=np.array([each.address for each in turn_kernels.CALLED]),
            players=np.zeros((0, 0), np.int64),
            epsilons=np.zeros(len(runners)),
            generators=_words_of(referee.rngs),
            sides=referee.sides,
            latest=float(referee.latest),
            ratings=np.zeros(0),
            pairings=referee.pairings,
            logged=games.logged_places,
            results=np.zeros((_RESULTS_FOR_A_GAME * len(games.envs), width)),
            counts=np.zeros(COLUMN + 1, np.int64),
        )

    def is_ready(self) -> bool:
        """Return whether `advance` can take the next step. If not, the collector must take it."""
        networks = (network for runner in self._runners for network in _networks_of(runner))
        critics = (builder.critic for builder in self._builders)
        games = self._games
        return all(each.is_compiled for each in (*networks, *critics)) and games.compiled and games.prepare(0)

    def advance(self, steps: int) -> int:
        """Take up to so many steps. Return what `Collector.step` does for the last, if Python had to finish that."""
        games, game = self._games, self._prepared()
        counts, failure = game.counts, None
        counts[:] = 0
        with games.lent() as table:
            try:
                if self._roll(table, game, min(steps, games.room)):
                    failure = self._runners[counts[RUNNER]]
            except Exception as error:
                failure = error
        games.moves += counts.item(MOVES)
        self._referee.add_results(game.results[: counts[RESULTS]], games.logged)
        if isinstance(failure, TurnRunner):
            raise failure.cannot_act(failure.rollout, counts.item(ROW), counts.item(COLUMN))
        if isinstance(failure, Malformed):
            raise games.malformed()
        if failure is None:
            return RUNNING
        if table.progress[STARTING]:
            games.finish_reset(failure)
            outcome = RUNNING
        else:
            outcome = games.finish_step(failure)
        for runner in self._runners:
            runner.observe(0, outcome)
        return outcome

    def _prepared(self) -> Round:
        """Return the round for the present batches, versions and epsilons, with shared values up to date."""
        versions = self._referee.versions
        ratings = versions.ratings[: len(versions.runners[0])] if versions else self._round.ratings
        if len(ratings) != self._versions:
            self._players, self._versions = {}, len(ratings)
        if (key := tuple(builder._batch for builder in self._builders)) not in self._players:
            players = [_player_of(runner) for runner in self._runners]
            self._players[key] = players, records.stored(players, turn_kernels.store_player)
        for n, runner in enumerate(self._runners):
            self._round.epsilons[n] = getattr(runner.selector, "epsilon", 0.0)
            for network in _networks_of(runner):
                network.arguments(runner.rollout)
        for builder in self._builders:
            builder.critic.arguments(builder.rollout)
        return self._round._replace(players=self._players[key][1], ratings=ratings)


def _networks_of(runner: TurnRunner) -> list[Runner]:
    selector = runner.selector
    return [selector.runner, *selector.earlier] if isinstance(selector, PolicySelector) else []


def _words_of(generators: Sequence[np.random.Generator]) -> np.ndarray:
    return np.array([bit_generator_words(each) for each in generators], np.int64).reshape(-1, 4)


def _player_of(runner: TurnRunner) -> Player:
    now, selector = runner.rollout, runner.selector
    tasks = [network.thinking_task(now) for network in _networks_of(runner)]
    block = runner._batch.block if isinstance(runner, TurnBuilder) else None
    decision = [
        (
            now.block[name].ctypes.data,
            block[name].ctypes.data if block else 0,
            block[f"final_{name}"].ctypes.data if block and name in OBSERVED else 0,
            now.block[name][0, 0].nbytes,
        )
        for name in DECISION
    ]
    return Player(
        tasks=np.array([(task.ctypes.data, len(task)) for task in tasks], np.int64).reshape(-1, 2),
        feedback=selector.feedback,
        due=runner.due,
        rows=np.zeros(runner.columns, np.int64),
        decision=np.array(decision, np.int64),
        **_choosing(runner),
        **(_building(runner) if isinstance(runner, TurnBuilder) else _NOT_BUILDING),
    )


def _choosing(runner: TurnRunner) -> dict[str, Any]:
    if isinstance(selector := runner.selector, PolicySelector):
        return {
            "generators": _words_of([]),
            "choices": selector.runner.choices(runner.rollout),
            "streams": selector.streams,
            "versions": selector.versions,
            "chosen": runner.chosen,
        }
    assert isinstance(selector, RandomSelector)
    return {
        "generators": _words_of(selector.rngs),
        "choices": Choices(_INDICES, _MATRIX, 0, _MATRIX, np.zeros((0, 0), bool), _MATRIX, _MATRIX, _FLAGS),
        "streams": np.zeros(0, np.uint64),
        "versions": _INDICES,
        "chosen": _MATRIX,
    }


_BATCH_FLAGS = "valid", "starts", "terminated", "truncated", "final_masks"
_NOT_BUILDING: dict[str, Any] = {
    **dict.fromkeys(("steps", "slots"), 0),
    **dict.fromkeys(("valuing", "times"), _INDICES),
    **dict.fromkeys(("values", "rewards", "final_values"), _VECTOR),
    **dict.fromkeys(("recorded", "live", "waiting", *_BATCH_FLAGS), _FLAGS),
    "actions": _MATRIX,
}


def _building(builder: TurnBuilder) -> dict[str, Any]:
    batch = builder._batch
    return {
        "steps": batch.steps,
        "slots": len(batch.final_features),
        "valuing": _INDICES if builder.for_replay else builder.critic.task(builder.rollout, acting=False),
        "values": builder.rollout.values.ravel(),
        "times": builder._times,
        "recorded": builder._recorded,
        "live": builder._live,
        "waiting": builder._waiting,
        "actions": as_table(batch.actions),
        **{name: batch.block[name].ravel() for name in ("rewards", "final_values", *_BATCH_FLAGS)},
    }
