"""Learn tic-tac-toe by self-play, and then play against it. Needs the extra `pettingzoo`, and pygame."""

import argparse
from typing import Any

import numpy as np

import sounder

GAME = "classic/tictactoe-v3"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a small budget, and a random player in your place")
quick = parser.parse_args().quick


def you(observation: dict[str, Any]) -> int:
    """Any function of an observation can be a player."""
    own, other = observation["observation"].reshape(9, 2).T
    print(
        "", *map(" ".join, np.where(own, "X", np.where(other, "O", [*"123456789"])).reshape(3, 3)), sep="\n"
    )
    free = [str(square + 1) for square in np.flatnonzero(observation["action_mask"])]
    while (square := input("Your X goes on: ").strip()) not in free:
        print(f"Choose one of {', '.join(free)}.")
    return int(square) - 1


run = sounder.train(GAME, "ppo", self_play=True, seconds=1 if quick else 60)

for side in run.agents:  # You go first, and then second.
    result = sounder.evaluate(run.agents | {side: "random" if quick else you}, GAME, episodes=1)
    print({1: "You won.", 0: "A draw.", -1: "You lost."}[result.by_agent[side].mean])
