"""Connect four positions that a solver has judged, and minimax as a player to compare with. Needs bitbully."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np

from benchmarks.games.opponents import FOURS, two_ahead
from sounder.tasks import ConnectFour

_WIN = 1e6


class Puzzle(NamedTuple):
    """A position that is won or drawn, by the `moves` that led to it, and the columns that keep it so."""

    moves: list[int]
    right: list[int]


def game_after(moves: Sequence[int]) -> ConnectFour:
    game = ConnectFour()
    for column in moves:
        game.step(column)
    return game


def two_ply(observation: np.ndarray, mask: np.ndarray) -> int:
    return two_ahead({"observation": observation, "action_mask": mask})


def puzzles(count: int, seed: int) -> list[Puzzle]:
    """Return different positions, 4 to 14 moves into games in which both sides look two moves ahead."""
    import bitbully

    np.random.seed(seed)
    solver, found = bitbully.BitBully(), dict[bytes, Puzzle]()
    while len(found) < count:
        game, moves = ConnectFour(), list[int]()
        position, length = game.reset(), np.random.randint(4, 15)
        while len(moves) < length and not position.terminated:
            moves.append(int(two_ply(position.observations[position.turn], position.masks[position.turn])))
            position = game.step(moves[-1])
        if not position.terminated:
            scores = solver.score_all_moves(bitbully.Board.from_moves(moves))
            if (best := np.sign(max(scores.values()))) >= 0:
                right = [column for column, score in scores.items() if np.sign(score) == best]
                found[game.board.tobytes()] = Puzzle(moves, right)
    return list(found.values())


def mistakes(choose: Callable[[ConnectFour], int], positions: Sequence[Puzzle]) -> float:
    """Return the share of positions in which a player's move turns a win into less, or a draw into a loss."""
    return float(np.mean([choose(game_after(each.moves)) not in each.right for each in positions]))


def minimax(game: ConnectFour, depth: int = 5) -> int:
    """Choose by alpha-beta search. A line that is still open is worth ten times more with each stone in it."""
    return _negamax(game.board.ravel().copy(), 1 + game.mover, depth, -np.inf, np.inf, FOURS)[1]


@numba.njit
def _worth(cells: np.ndarray, stone: int, fours: np.ndarray) -> float:
    total = 0.0
    for line in fours:
        own = other = 0
        for cell in line:
            own, other = own + (cells[cell] == stone), other + (cells[cell] == 3 - stone)
        if own == 4 or other == 4:
            return _WIN if own else -_WIN
        if not (own and other):
            total += 10.0**own - 10.0**other
    return total


@numba.njit
def _negamax(
    cells: np.ndarray, stone: int, depth: int, alpha: float, beta: float, fours: np.ndarray
) -> tuple[float, int]:
    worth, best = _worth(cells, stone, fours), -1
    if depth == 0 or abs(worth) == _WIN:
        return worth * (1 + depth), best
    for column in (3, 2, 4, 1, 5, 0, 6):
        if not cells[column] and alpha < beta:
            cell = 35 + column
            while cells[cell]:
                cell -= 7
            cells[cell] = stone
            value = -_negamax(cells, 3 - stone, depth - 1, -beta, -alpha, fours)[0]
            cells[cell] = 0
            if value > alpha or best < 0:
                alpha, best = max(alpha, value), column
    return alpha if best >= 0 else 0.0, best
