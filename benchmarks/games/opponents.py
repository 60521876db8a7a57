"""Fixed players that search. A board has the mover's marks in its first plane, and the other's in its second."""

import functools
import itertools
from typing import Any

import numpy as np

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
FOURS = np.array(
    [
        [7 * (row + k * down) + column + k * across for k in range(4)]
        for row, column, (down, across) in itertools.product(
            range(6), range(7), ((0, 1), (1, 0), (1, 1), (1, -1))
        )
        if row + 3 * down < 6 and 0 <= column + 3 * across < 7
    ]
)


@functools.cache
def _outcomes(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    """Of each free square for the mover, under best play."""
    free = set(range(9)) - own - other
    return {
        square: 1
        if any(set(line) <= own | {square} for line in _LINES)
        else -max(_outcomes(other, own | {square}).values(), default=0)
        for square in free
    }


def perfect(observation: Any) -> int:
    """Tic-tac-toe: any of the best moves."""
    own, other = (
        frozenset(np.flatnonzero(observation["observation"][..., side]).tolist()) for side in (0, 1)
    )
    outcomes = _outcomes(own, other)
    return np.random.choice([square for square, value in outcomes.items() if value == max(outcomes.values())])


def _dropped(board: np.ndarray, column: int, side: int) -> tuple[np.ndarray, bool]:
    """And whether that wins."""
    board = board.copy()
    board[np.flatnonzero(~board[:, column].any(1))[-1], column, side] = 1
    return board, bool(board[..., side].ravel()[FOURS].all(1).any())


def two_ahead(observation: Any) -> int:
    """Connect four: it wins if it can, and otherwise makes any move after which the other cannot."""
    values = {}
    for column in np.flatnonzero(observation["action_mask"]):
        board, won = _dropped(observation["observation"], column, 0)
        replies = np.flatnonzero(~board[0].any(1))
        values[column] = 1 if won else -any(_dropped(board, reply, 1)[1] for reply in replies)
    return np.random.choice([column for column, value in values.items() if value == max(values.values())])
