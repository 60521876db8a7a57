"""Importing this registers each bundled task with Gymnasium, as `sounder/NAME-v0`."""

import gymnasium

from sounder.tasks._black_box import BlackBox
from sounder.tasks._cart_pole import CartPole
from sounder.tasks._connect_four import ConnectFour
from sounder.tasks._grid_world import GridWorld
from sounder.tasks._inventory import Inventory
from sounder.tasks._leduc_poker import LeducPoker
from sounder.tasks._pendulum import Pendulum
from sounder.tasks._tsp import TSP

__all__ = ["TSP", "BlackBox", "CartPole", "ConnectFour", "GridWorld", "Inventory", "LeducPoker", "Pendulum"]

_GAMES = {f"sounder/{_game.__name__}-v0": _game for _game in (ConnectFour, LeducPoker)}
"""Gymnasium's registry takes no games, so only Sounder knows these ids."""

for _name in __all__:
    if f"sounder/{_name}-v0" not in _GAMES:
        gymnasium.register(f"sounder/{_name}-v0", f"sounder.tasks:{_name}")
