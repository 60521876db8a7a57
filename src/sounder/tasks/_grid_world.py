"""Finding the way across a room full of obstacles."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._compiled_env import CompiledEnv
from sounder.errors import ConfigError

_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
_SIGHT = 2


class GridWorld(CompiledEnv):
    """Walk to the goal on a grid of `size` × `size` cells, of which a share `clutter` are walls, new each episode.

    - Observation: the rows and columns to the goal, over `size`; then 1 for each wall in the 5 × 5 cells around.
    - Action: up, right, down or left. The mask rules out walls and the edge.
    - Reward: -0.01 for each step, and 1 at the goal, which can always be reached. The last info has `arrived`.
    """

    observation_space = spaces.Box(-1, 1, (2 + (2 * _SIGHT + 1) ** 2,))
    action_space = spaces.Discrete(len(_MOVES))
    max_steps = 100
    logged = ("arrived",)

    size: int = 9
    clutter: float = 0.25

    row: int
    column: int
    goal_row: int
    goal_column: int
    arrived: bool

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if self.size < 2:
            raise ConfigError(f"size must be at least 2, not {self.size}.")
        self.walls = np.zeros((self.size, self.size), bool)

    def start(self, rng: np.random.Generator) -> None:
        cells = self.size**2
        own = int(rng.integers(cells))
        self.row, self.column = divmod(own, self.size)
        self.goal_row, self.goal_column = divmod((own + int(rng.integers(1, cells))) % cells, self.size)
        self.arrived = False
        for row in range(self.size):
            for column in range(self.size):
                self.walls[row, column] = rng.random() < self.clutter

        row, column = self.row, self.column  # Clear a winding way to the goal.
        self.walls[row, column] = False
        while row != self.goal_row or column != self.goal_column:
            if column == self.goal_column or (row != self.goal_row and rng.random() < 0.5):
                row += 1 if row < self.goal_row else -1
            else:
                column += 1 if column < self.goal_column else -1
            self.walls[row, column] = False

    def advance(self, action: int, rng: np.random.Generator) -> tuple[float, bool]:
        down, right = _MOVES[action]
        if not self.is_blocked(down, right):
            self.row, self.column = self.row + down, self.column + right
        self.arrived = self.row == self.goal_row and self.column == self.goal_column
        return 1.0 if self.arrived else -0.01, self.arrived

    def observe(self, out: np.ndarray) -> None:
        out[0], out[1] = (self.goal_row - self.row) / self.size, (self.goal_column - self.column) / self.size
        place = 2
        for down in range(-_SIGHT, _SIGHT + 1):
            for right in range(-_SIGHT, _SIGHT + 1):
                out[place] = self.is_blocked(down, right)
                place += 1

    def legal(self, out: np.ndarray) -> None:
        for action, (down, right) in enumerate(_MOVES):
            out[action] = not self.is_blocked(down, right)

    def is_blocked(self, down: int, right: int) -> bool:
        row, column = self.row + down, self.column + right
        return not (0 <= row < self.size and 0 <= column < self.size) or self.walls[row, column]
