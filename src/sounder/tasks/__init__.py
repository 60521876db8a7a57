"""Importing this registers each bundled task with Gymnasium, as `sounder/NAME-v0`."""

import gymnasium

from sounder.tasks._black_box import BlackBox
from sounder.tasks._cart_pole import CartPole
from sounder.tasks._grid_world import GridWorld
from sounder.tasks._inventory import Inventory
from sounder.tasks._pendulum import Pendulum
from sounder.tasks._tsp import TSP

__all__ = ["TSP", "BlackBox", "CartPole", "GridWorld", "Inventory", "Pendulum"]

for _name in __all__:
    gymnasium.register(f"sounder/{_name}-v0", f"sounder.tasks:{_name}")
