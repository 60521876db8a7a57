"""The kernels that step a row of compiled games, and deal what follows to their players. They serve every class."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import boolean, int64, uint8

from sounder._compiled_env import EVERYONE, OVER
from sounder._envs.base import ENDED, RUNNING, TRUNCATED
from sounder._envs.compiled import codec, records
from sounder._envs.compiled.calls import ADVANCE, SHOW, START, enter, is_cut, state_at
from sounder._envs.compiled.codec import CODEC, Codec, decode, settle_mask, take_elements
from sounder._envs.compiled.journal import MEMBER, NOTED, STARTING
from sounder._envs.compiled.records import put
from sounder._kernels.clock import now
from sounder._kernels.jit import (
    DOUBLES,
    FLAG_ROWS,
    FLAGS,
    INDEX_ROWS,
    INDICES,
    MATRIX,
    VECTOR,
    inlined,
    kernel,
    record_type,
)
from sounder._kernels.views import address
from sounder._specs.structure import Malformed

SOURCES = [*codec.SOURCES, *map(Path(__file__).with_name, ("journal.py", "records.py")), Path(__file__)]

FAILED = TRUNCATED + 1
"""The outcome of a game that has raised, and is to be replaced."""


class Seats(NamedTuple):
    """An `AgentGroup`, with its rollout's arrays as tables. `central` takes what only its critic sees."""

    places: np.ndarray
    encoded: int
    learning: int
    codec: Codec
    central: Codec
    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray
    starts: np.ndarray
    valid: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    actions: np.ndarray
    env_actions: np.ndarray


class Table(NamedTuple):
    """Games of one class, with a row of `seats` for each group of agents.

    `outs`, `masks` and `rewards` have a row for each player of each game, and with `turns` they are its position. That
    is `fresh` until it has been dealt. `returns`, `owed` and `moves` have the same rows, and are as in an `Episode`.
    `journal` has a row for each step, with every game's action as words. A game gets a copy in `action`.
    """

    entry: int
    states: np.ndarray
    limit: int
    seats: np.ndarray
    paused: np.ndarray
    fresh: np.ndarray
    turns: np.ndarray
    outcomes: np.ndarray
    lengths: np.ndarray
    outs: np.ndarray
    masks: np.ndarray
    rewards: np.ndarray
    returns: np.ndarray
    owed: np.ndarray
    moves: np.ndarray
    action: np.ndarray
    journal: np.ndarray
    skipped: np.ndarray
    progress: np.ndarray
    seconds: np.ndarray


SEATS = record_type(
    Seats,
    *(INDICES, int64, int64, CODEC, CODEC),
    *(MATRIX, uint8[:, ::1], FLAG_ROWS, FLAGS, FLAGS, VECTOR, FLAGS, FLAGS, MATRIX, MATRIX),
)
TABLE = record_type(
    Table,
    *(int64, INDEX_ROWS, int64, INDEX_ROWS, FLAGS, FLAGS, INDICES, INDICES, INDICES),
    *(uint8[:, ::1], FLAG_ROWS, DOUBLES, DOUBLES, DOUBLES, INDICES),
    *(INDICES, INDEX_ROWS, FLAG_ROWS, INDICES, DOUBLES),
)
seats_at = records.reader(SEATS)


@kernel((SEATS, int64), calls=SOURCES)
def store_seats(seats: Seats, at: int) -> None:
    put(seats, at)


@inlined
def _note_actions(table: Table) -> None:
    """Begin a step in the journal, with the actions of the players who are due."""
    games, step = len(table.states), table.progress[NOTED]
    players, words = len(table.moves) // games, table.journal.shape[1] // games
    table.progress[NOTED] += 1
    for group in range(len(table.seats)):
        seats = seats_at(state_at(table.seats, group))
        action, count = seats.codec.action, len(seats.places)
        for column in range(len(seats.actions)):
            n, player = column // count, seats.places[column % count]
            table.skipped[step, n] = table.paused[n]
            if not table.paused[n] and (table.turns[n] == player or table.turns[n] == EVERYONE):
                decode(seats.codec, seats.actions, column, seats.env_actions, column)
                first = n * words + (player * len(action) if table.turns[n] == EVERYONE else 0)
                for k in range(len(action)):
                    table.journal[step, first + k] = action[k]
                table.moves[n * players + player] += 1


@kernel((TABLE, boolean, int64), calls=SOURCES)
def play_games(table: Table, starting: bool, first: int) -> int:
    """From the `first` game on, move in those that are not paused, or else start anew those that have ended."""
    games, started = len(table.states), now()
    players, words = len(table.moves) // games, table.journal.shape[1] // games
    table.progress[STARTING] = starting
    if first == 0 and not starting:
        _note_actions(table)
    for n in range(first, games):
        if table.outcomes[n] == RUNNING if starting else table.paused[n]:
            continue
        table.progress[MEMBER] = n
        state, row = state_at(table.states, n), n * players
        for k in range(0 if starting else words):
            table.action[k] = table.journal[table.progress[NOTED] - 1, n * words + k]
        action, rewards = address(table.action), address(table.rewards) + 8 * row
        out = address(table.outs) + row * table.outs.shape[1]
        mask = address(table.masks) + row * table.masks.shape[1]
        calls = SHOW | (START if starting else ADVANCE)
        table.turns[n] = enter(table.entry, calls, state, EVERYONE, action, rewards, out, mask)
        table.fresh[n], table.outcomes[n] = True, RUNNING
        if not starting and (table.turns[n] == OVER or is_cut(state, table.limit)):
            table.outcomes[n] = ENDED if table.turns[n] == OVER else TRUNCATED
    table.seconds[0] += now() - started
    return 0


@inlined
def _write(table: Table, seats: Seats, first: int, own: int, row: int, final: bool) -> None:
    """Write the observation and the mask in the table's row `own`. Its game's rows begin at `first`."""
    if seats.encoded:
        out, size = address(table.outs), table.outs.shape[1]
        take_elements(seats.codec, out + own * size, seats.features, seats.pixels, row)
        take_elements(seats.central, out + first * size, seats.features, seats.pixels, row)
    for option in range(seats.masks.shape[1]):
        seats.masks[row, option] = not seats.codec.masked or table.masks[own, option]
    if seats.codec.masked and seats.masks.shape[1]:
        settle_mask(seats.codec.sizes, seats.masks, row, final)


@kernel((TABLE, boolean), calls=SOURCES)
def deal(table: Table, starting: bool) -> int:
    """Write the fresh positions into the rollouts, as `Games` does, and return how many there were."""
    games, started = len(table.states), now()
    players = len(table.moves) // games
    for group in range(len(table.seats)):
        seats = seats_at(state_at(table.seats, group))
        columns, count = len(seats.rewards), len(seats.places)
        for column in range(columns):
            n, player, row = column // count, seats.places[column % count], columns + column
            own, outcome = n * players + player, table.outcomes[n]
            seats.rewards[column] = 0
            seats.terminated[column] = seats.truncated[column] = seats.valid[row] = False
            if not table.fresh[n]:
                continue
            table.progress[MEMBER] = n
            if starting:
                table.rewards[own] = table.returns[own] = table.owed[own] = table.moves[own] = 0
            if not abs(table.rewards[own]) < np.inf:
                raise Malformed
            has_moved = table.moves[own] > 0
            is_due = outcome == RUNNING and (table.turns[n] == player or table.turns[n] == EVERYONE)
            table.returns[own] += table.rewards[own]
            if has_moved:
                table.owed[own] += table.rewards[own]
            if is_due or (has_moved and outcome != RUNNING):
                seats.rewards[column], table.owed[own], seats.valid[row] = table.owed[own], 0, is_due
                seats.terminated[column], seats.truncated[column] = outcome == ENDED, outcome == TRUNCATED
                if is_due or (seats.learning and outcome == TRUNCATED):
                    seats.starts[row] = not has_moved
                    _write(table, seats, n * players, own, row, not is_due)
    dealt = 0
    for n in range(games):
        if table.fresh[n]:
            table.lengths[n], table.fresh[n] = 0 if starting else table.lengths[n] + 1, False
            dealt += 1
    table.seconds[0] += now() - started
    return dealt
