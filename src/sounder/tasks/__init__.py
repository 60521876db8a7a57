"""Importing this registers each bundled task with Gymnasium, under an id such as `sounder/CartPole-v0`.

See docs/environments.md#bundled-tasks.
"""

import gymnasium

from sounder.tasks._black_box import BlackBox
from sounder.tasks._cart_pole import CartPole
from sounder.tasks._connect_four import ConnectFour
from sounder.tasks._grid_world import GridWorld
from sounder.tasks._inventory import Inventory
from sounder.tasks._job_shop import JobShop
from sounder.tasks._leduc_poker import LeducPoker
from sounder.tasks._pendulum import Pendulum
from sounder.tasks._salesman import Salesman
from sounder.tasks._tsp import TSP

__all__ = [
    "TSP",
    "BlackBox",
    "CartPole",
    "ConnectFour",
    "GridWorld",
    "Inventory",
    "JobShop",
    "LeducPoker",
    "Pendulum",
    "Salesman",
]

_IDS = {_name: f"sounder/{_name}-v0" for _name in __all__} | {"Salesman": "sounder/TSP-v1"}
_GAMES = {_IDS[_game.__name__]: _game for _game in (ConnectFour, LeducPoker)}
"""Gymnasium's registry takes no games, so only Sounder knows these ids."""

for _name, _id in _IDS.items():
    if _id not in _GAMES:
        gymnasium.register(_id, f"sounder.tasks:{_name}")
