"""Four in a row, on the usual board."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from sounder._compiled_game import CompiledGame

_ROWS, _COLUMNS = 6, 7
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
_COLOURS = np.array([(255, 255, 255), (220, 40, 40), (240, 200, 40)], np.uint8)
_BLUE, _CELL = np.array((30, 70, 180), np.uint8), 48


class ConnectFour(CompiledGame):
    """Two players drop stones into 7 columns of 6 cells. Four in a line win.

    - Observation: `[row, column, 2]`, with the top row first: the player's own stones, and the other's.
    - Action: a column. The mask rules out those that are full.
    - Reward: 1 for the winner and -1 for the loser.

    `board` has 0 where it is empty, and else one more than the number of the stone's player. It prints as a board.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 2}
    observation_space = spaces.Box(0, 1, (_ROWS, _COLUMNS, 2), np.int8)
    action_space = spaces.Discrete(_COLUMNS)

    board: np.ndarray = np.zeros((_ROWS, _COLUMNS), np.int8)
    mover: int

    def start(self, rng: np.random.Generator) -> None:
        self.board[:] = 0
        self.mover = 0

    def turn(self) -> int:
        return self.mover

    def advance(self, action: int, rewards: np.ndarray, rng: np.random.Generator) -> bool:
        row, mover = _ROWS - 1, self.mover
        while self.board[row, action]:
            row -= 1
        self.board[row, action], self.mover = mover + 1, 1 - mover
        for down, right in _DIRECTIONS:
            if self.run(row, action, down, right) + self.run(row, action, -down, -right) >= 3:
                rewards[mover], rewards[1 - mover] = 1, -1
                return True
        for column in range(_COLUMNS):  # noqa: SIM110  # A generator expression does not compile.
            if not self.board[0, column]:
                return False
        return True

    def observe(self, player: int, out: np.ndarray) -> None:
        for row in range(_ROWS):
            for column in range(_COLUMNS):
                out[row, column, 0] = self.board[row, column] == 1 + player
                out[row, column, 1] = self.board[row, column] == 2 - player

    def legal(self, player: int, out: np.ndarray) -> None:
        for column in range(_COLUMNS):
            out[column] = self.board[0, column] == 0

    def run(self, row: int, column: int, down: int, right: int) -> int:
        """Return how many stones of the same player follow this one in a direction."""
        stone, count = self.board[row, column], 0
        row, column = row + down, column + right
        while 0 <= row < _ROWS and 0 <= column < _COLUMNS and self.board[row, column] == stone:
            row, column, count = row + down, column + right, count + 1
        return count

    def symmetries(self, observation: np.ndarray, policy: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the mirror image."""
        return [(observation[:, ::-1], policy[::-1])]

    def render(self) -> np.ndarray:
        across = np.arange(_CELL) - (_CELL - 1) / 2
        holes = np.tile(np.hypot(across, across[:, None]) < 0.42 * _CELL, self.board.shape)
        return np.where(holes[..., None], _COLOURS[self.board].repeat(_CELL, 0).repeat(_CELL, 1), _BLUE)

    def __str__(self) -> str:
        rows = [[".XO"[stone] for stone in row] for row in self.board]
        return "\n".join(" ".join(row) for row in (*rows, map(str, range(_COLUMNS))))
