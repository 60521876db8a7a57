"""Learn connect four with AlphaZero, and then play against it in the terminal."""

import argparse

import numpy as np

import sounder
from sounder.tasks import ConnectFour

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=120, help="the time to train for")
parser.add_argument("--second", action="store_true", help="let the agent begin")
parser.add_argument("--quick", action="store_true", help="a small budget, and a random player in your place")
arguments = parser.parse_args()


def your_move(game: ConnectFour, mask: np.ndarray) -> int:
    free = [str(column) for column in np.flatnonzero(mask)]
    if arguments.quick:
        return int(np.random.choice(free))
    try:
        while (column := input(f"\n{game}\nYour {'XO'[game.mover]} goes in column: ").strip()) not in free:
            print(f"Choose one of {', '.join(free)}.")
    except (EOFError, KeyboardInterrupt):
        raise SystemExit("\nYou left the game.") from None
    return int(column)


run = sounder.train(ConnectFour, "alphazero", seconds=0.1 if arguments.quick else arguments.seconds)
planner = sounder.Planner(run.agents["player_0"], seconds=0.01 if arguments.quick else 1)

game, you = ConnectFour(), int(arguments.second)
position = game.reset()
while not position.terminated:
    if position.turn == you:
        position = game.step(your_move(game, position.masks[you]))
    else:
        found = planner.search(game)
        print(f"It plays {found.action}, and expects {found.values[found.action]:+.2f}.")
        position = game.step(found.action)
print(game, {1: "You won.", 0: "A draw.", -1: "You lost."}[position.rewards[you]], sep="\n")
