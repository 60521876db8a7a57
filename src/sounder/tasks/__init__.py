"""Importing this registers the bundled `sounder/TSP-v0` and `sounder/BlackBox-v0` with Gymnasium."""

import gymnasium

from sounder.tasks._black_box import BlackBox
from sounder.tasks._tsp import TSP

__all__ = ["TSP", "BlackBox"]

gymnasium.register("sounder/TSP-v0", "sounder.tasks:TSP")
gymnasium.register("sounder/BlackBox-v0", "sounder.tasks:BlackBox")
