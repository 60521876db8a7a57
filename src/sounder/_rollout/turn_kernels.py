"""What the collector, its runners and the referee do between the steps of games, as one kernel."""

import inspect
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import float64, int64, uint64

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.engines.compiled.interpreter import play
from sounder._envs.base import RUNNING
from sounder._envs.compiled import dealing, records, rng_type
from sounder._envs.compiled.addresses import viewer
from sounder._envs.compiled.calls import field_at, state_at
from sounder._envs.compiled.dealing import TABLE, Seats, Table, deal, play_games, seats_at
from sounder._envs.compiled.journal import STEPS
from sounder._envs.compiled.records import put
from sounder._kernels.jit import (
    DOUBLES,
    FLAGS,
    INDEX_ROWS,
    INDICES,
    MATRIX,
    VECTOR,
    inner,
    kernel,
    record_type,
)
from sounder._kernels.sampling import Choices, choose
from sounder._kernels.views import address, bytes_at, caller, integers_at
from sounder._rollout import compiled_feedback, referee, selectors
from sounder._rollout.compiled_feedback import feed_back
from sounder._rollout.referee import LENGTH, NO_SIDE, RATING, RETURNS, SIDE
from sounder._rollout.selectors import LATEST

CALLED = play, choose, play_games, deal
_play, _choose = (caller(int64(*each.signatures[0])) for each in (play, choose))
_play_games, _deal = (caller(int64(*each.signatures[0]), raises=True) for each in (play_games, deal))
_rng_at = viewer(rng_type.RNG)
_SOURCES = [
    *dealing.SOURCES,
    *compiled_feedback.SOURCES,
    *(Path(inspect.getfile(each)) for each in (interpreter, referee, rng_type, selectors)),
]

NOW, BATCH, FINAL, BYTES = range(4)
"""A row of `Player.decision` has a field's addresses in the runner's rows, the batch and its finals, and its size."""
MOVES, RESULTS, RUNNER, ROW, COLUMN = range(5)
"""`Round.counts` has the steps of all games, the rows in `results`, and where a runner could not act."""


class Player(NamedTuple):
    """A `TurnRunner`. Its `tasks` think: first the latest version's, then those of the earlier ones.

    One that plays at random has no tasks, and `generators`. The members from `steps` on are a `TurnBuilder`'s and its
    batch's. Without a batch, `steps` is 0.
    """

    tasks: np.ndarray
    generators: np.ndarray
    choices: Choices
    streams: np.ndarray
    versions: np.ndarray
    feedback: int
    due: np.ndarray
    chosen: np.ndarray
    rows: np.ndarray
    decision: np.ndarray
    steps: int
    slots: int
    valuing: np.ndarray
    values: np.ndarray
    times: np.ndarray
    recorded: np.ndarray
    live: np.ndarray
    waiting: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    final_values: np.ndarray
    valid: np.ndarray
    starts: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_masks: np.ndarray


class Round(NamedTuple):
    """The addresses of `CALLED`; a row of `players` and an epsilon for each runner; and the `Referee`'s state.

    `ratings` are those of the earlier versions, if there are any. A row of `results` ends with the `logged` fields.
    """

    kernels: np.ndarray
    players: np.ndarray
    epsilons: np.ndarray
    generators: np.ndarray
    sides: np.ndarray
    latest: float
    ratings: np.ndarray
    pairings: np.ndarray
    logged: np.ndarray
    results: np.ndarray
    counts: np.ndarray


_PLAYER = record_type(
    Player,
    *(INDEX_ROWS, INDEX_ROWS, choose.signatures[0][0], uint64[::1], INDICES, int64),
    *(FLAGS, MATRIX, INDICES, INDEX_ROWS, int64, int64, INDICES, VECTOR, INDICES, FLAGS, FLAGS, FLAGS),
    *(MATRIX, VECTOR, VECTOR, FLAGS, FLAGS, FLAGS, FLAGS, FLAGS),
)
_ROUND = record_type(
    Round,
    *(INDICES, INDEX_ROWS, DOUBLES, INDEX_ROWS, INDICES, float64, DOUBLES),
    *(float64[:, ::1], INDEX_ROWS, float64[:, ::1], INDICES),
)
_player_at = records.reader(_PLAYER)


@kernel((_PLAYER, int64), calls=_SOURCES)
def store_player(player: Player, at: int) -> None:
    put(player, at)


@inner
def _copy_decision(decision: np.ndarray, row: int, where: int, place: int) -> None:
    """Copy a runner's row to a place among its own, its batch's or the finals."""
    for k in range(len(decision)):
        size = decision[k, BYTES] if decision[k, where] else 0
        source, target = (
            bytes_at(decision[k, NOW] + row * size, size),
            bytes_at(decision[k, where] + place * size, size),
        )
        for n in range(size):
            target[n] = source[n]


@inner
def _think(kernels: np.ndarray, player: Player, acting: np.ndarray) -> None:
    for task in range(len(player.tasks)):
        count = 0
        for column in range(len(player.due)):
            if acting[column] and player.versions[column] == task + LATEST:
                player.rows[count] = column
                count += 1
        if count:
            rows = integers_at(address(player.rows), count)
            _play(
                kernels[0],
                integers_at(player.tasks[task, 0], player.tasks[task, 1]),
                rows,
                1,
                len(player.due),
            )


@inner
def _choose_at_random(generators: np.ndarray, seats: Seats) -> int:
    """Do what `RandomSelector.choose` does."""
    for column in range(len(generators)):
        begin = 0
        for k in range(len(seats.codec.sizes) if seats.valid[column] else 0):
            options, option = 0, begin - 1
            for each in range(begin, begin + seats.codec.sizes[k]):
                options += seats.masks[column, each]
            if not options:
                return column
            skip = _rng_at(state_at(generators, column)).integers(options)
            while skip >= 0:
                option += 1
                skip -= seats.masks[column, option]
            seats.actions[column, k] = option - begin
            begin += seats.codec.sizes[k]
    return -1


@inner
def _act(kernels: np.ndarray, player: Player, seats: Seats, paused: np.ndarray, epsilon: float) -> int:
    """Do what `TurnBuilder.act` does. Return a column that cannot act, or else -1."""
    columns, anyone = len(player.due), False
    for column in range(columns):
        seats.valid[column] = player.due[column] and not paused[column // len(seats.places)]
        if seats.valid[column]:
            _copy_decision(player.decision, columns + column, int64(NOW), column)
            player.due[column], anyone = False, True
    if not anyone:
        return -1
    if not len(player.tasks):
        return _choose_at_random(player.generators, seats)
    _think(kernels, player, seats.valid)
    failed = _choose(kernels[1], player.choices, 0, player.streams, epsilon, seats.env_actions)
    for column in range(columns):
        if seats.valid[column]:
            for k in range(player.chosen.shape[1]):
                player.chosen[column, k] = seats.actions[column, k]
            if player.steps and player.recorded[column]:
                place, player.waiting[column] = player.times[column] * columns + column, True
                _copy_decision(player.decision, column, int64(BATCH), place)
                for k in range(player.chosen.shape[1]):
                    player.actions[place, k] = seats.actions[column, k]
    return failed


@inner
def _observe(kernels: np.ndarray, player: Player, seats: Seats) -> int:
    """Do what `TurnBuilder.observe` does, and close the episodes that have ended, as its `restart` would.

    Return a column whose last observation is not finite, or else -1.
    """
    columns, features = len(player.due), seats.features
    for column in range(columns):
        row, is_cut = columns + column, seats.truncated[column]
        is_shown, has_ended = seats.valid[row], is_cut or seats.terminated[column]
        player.due[column] |= is_shown
        if player.feedback and (is_shown or is_cut):
            feed_back(player.feedback, player.choices, player.chosen, column, row, seats.rewards[column])
            for k in range(player.feedback * seats.starts[row]):
                features[row, features.shape[1] - 1 - k] = 0
        if not (player.steps and (is_shown or has_ended)):
            continue
        player.live[column] = is_shown
        if not player.waiting[column]:
            continue
        t = player.times[column]
        place, final = t * columns + column, t * player.slots // player.steps * columns + column
        player.rewards[place], player.valid[place] = seats.rewards[column], True
        player.times[column], player.waiting[column] = t + 1, False
        if has_ended:
            player.starts[place + columns] = True
            player.terminated[place], player.truncated[place] = not is_cut, is_cut
        if is_cut:
            for k in range(features.shape[1]):
                if not abs(features[row, k]) < np.inf:
                    return column
            _copy_decision(player.decision, row, int64(FINAL), final)
            if len(player.valuing):
                player.rows[0] = row
                _play(kernels[0], player.valuing, integers_at(address(player.rows), 1), 1, columns)
                player.final_values[place] = player.values[row]
        elif has_ended and not len(player.valuing):  # Replay reads a successor even there.
            for option in range(seats.masks.shape[1]):
                player.final_masks[final * seats.masks.shape[1] + option] = True
    return -1


@inner
def _end_game(table: Table, game: Round, n: int) -> None:
    """Do what `Referee.end_games` does for one."""
    results, row, agents = game.results, game.counts[RESULTS], len(game.sides)
    game.counts[RESULTS] += 1
    results[row, LENGTH], results[row, SIDE] = table.lengths[n], game.pairings[n, 0]
    results[row, RATING], sides = game.pairings[n, 1], 0
    for place in range(agents):
        results[row, RETURNS + place] = table.returns[n * agents + place]
        sides = max(sides, game.sides[place] + 1)
    for k in range(len(game.logged)):
        results[row, RETURNS + agents + k] = field_at(state_at(table.states, n), game.logged, k)
    if not len(game.ratings):
        return
    rng = _rng_at(state_at(game.generators, n))
    version = rng.integers(len(game.ratings))
    side = rng.integers(sides)
    mixed = rng.random() >= game.latest
    game.pairings[n, 0], game.pairings[n, 1] = side if mixed else NO_SIDE, game.ratings[version]
    for runner in range(len(game.players)):
        player, places = (
            _player_at(state_at(game.players, runner)),
            seats_at(state_at(table.seats, runner)).places,
        )
        for k in range(len(places) if player.steps else 0):
            is_earlier = mixed and game.sides[places[k]] != side
            player.versions[n * len(places) + k] = version if is_earlier else LATEST
            player.recorded[n * len(places) + k] = not is_earlier


@inner
def _pause_full_games(table: Table, game: Round) -> bool:
    """Return whether any game goes on."""
    for n in range(len(table.paused)):
        table.paused[n] = False
    for runner in range(len(game.players)):
        player = _player_at(state_at(game.players, runner))
        for column in range(len(player.times)):
            if player.due[column] and player.recorded[column] and player.times[column] == player.steps:
                table.paused[column * len(table.paused) // len(player.times)] = True
    paused = 0
    for n in range(len(table.paused)):
        paused += table.paused[n]
    return paused < len(table.paused)


@kernel((TABLE, _ROUND, int64), calls=_SOURCES)
def roll_games(table: Table, game: Round, steps: int) -> bool:
    """Take up to so many steps, until every game is paused or `results` is full. Return whether a runner failed."""
    kernels, counts, games = game.kernels, game.counts, len(table.states)
    for _ in range(steps):
        if counts[RESULTS] + games > len(game.results) or not _pause_full_games(table, game):
            break
        for runner in range(len(game.players)):
            player, seats = (
                _player_at(state_at(game.players, runner)),
                seats_at(state_at(table.seats, runner)),
            )
            counts[RUNNER], counts[ROW] = runner, 0
            counts[COLUMN] = _act(kernels, player, seats, table.paused, game.epsilons[runner])
            if counts[COLUMN] >= 0:
                return True
        table.progress[STEPS] += 1
        for half in range(2):  # The moves, and then the starts of the games that those have ended.
            _play_games(kernels[2], table, half == 1, 0)
            counts[MOVES] += _deal(kernels[3], table, half == 1) * (half == 0)
            for runner in range(len(game.players)):
                player, seats = (
                    _player_at(state_at(game.players, runner)),
                    seats_at(state_at(table.seats, runner)),
                )
                counts[RUNNER], counts[ROW], counts[COLUMN] = runner, 1, _observe(kernels, player, seats)
                if counts[COLUMN] >= 0:
                    return True
            before = counts[RESULTS]
            for n in range(games):
                if table.outcomes[n] != RUNNING:
                    _end_game(table, game, n)
            if counts[RESULTS] == before:
                break
    return False
