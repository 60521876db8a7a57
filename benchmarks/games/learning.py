"""Are games learnt? `python -m benchmarks.games.learning CASE...` trains each on three seeds.

Each run is default PPO on one core. A return is for each agent, over the last 100 training episodes. Random play has
-27 on spread and -41 on speaker and listener. Board games are learnt by self-play, and then played greedily from either
side, against random play and against the players in games/opponents.py. A range is over seeds and sides.
"""

import argparse
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import sounder
from benchmarks import harness
from benchmarks.games import opponents

_SEEDS, _EVALUATION_SEED = (0, 1, 2), 10_000


@dataclass(frozen=True)
class Case:
    """A board game has `opponents`, each with the games that are played against it from either side."""

    env: str
    steps: int
    central_critic: bool = False
    opponents: dict[str, tuple[Any, int]] = field(default_factory=dict)


CASES = {
    "spread": Case("mpe/simple_spread-v4", 300_000, central_critic=True),
    "speaker": Case("mpe/simple_speaker_listener-v4", 200_000),
    "tictactoe": Case(
        "classic/tictactoe-v3",
        400_000,
        opponents={"random": ("random", 1000), "perfect": (opponents.perfect, 200)},
    ),
    "connect-four": Case(
        "classic/connect_four-v3",
        1_000_000,
        opponents={"random": ("random", 500), "two moves ahead": (opponents.two_ahead, 100)},
    ),
}


def _results(agents: dict[str, Any], env: str, opponent: Any, games: int) -> list[dict[str, float]]:
    """From each side."""
    sides = []
    for side, agent in agents.items():
        players = dict.fromkeys(agents, opponent) | {side: agent}
        returns = np.array(
            sounder.evaluate(players, env, episodes=games, seed=_EVALUATION_SEED).by_agent[side].returns
        )
        sides.append({"won": float((returns > 0).mean()), "lost": float((returns < 0).mean())})
    return sides


def _train(case: Case, seed: int) -> dict[str, Any]:
    algo, started = sounder.PPO(central_critic=case.central_critic), time.process_time()
    run = sounder.train(
        case.env, algo, self_play=bool(case.opponents), seed=seed, workers=1, progress=False, steps=case.steps
    )
    result = {
        "steps": run.steps,
        "seconds": round(time.process_time() - started, 1),
        "findings": [each.code for each in run.findings],
    }
    if not case.opponents:
        return result | {"return": round(run.metrics[-1]["return_mean"], 2)}
    against = {name: _results(run.agents, case.env, *opponent) for name, opponent in case.opponents.items()}
    return result | {"rating": round(run.metrics[-1]["rating"]), "against": against}


def table() -> str:
    saved, rows = harness.load("games"), []
    for name, case in CASES.items():
        if not (seeds := [saved[key] for seed in _SEEDS if (key := f"{name} {seed}") in saved]):
            continue
        outcome, scores = "lost" if name == "tictactoe" else "won", []
        for opponent in case.opponents:
            shares = [side[outcome] for seed in seeds for side in seed["against"][opponent]]
            scores.append(f"{harness.spread(shares, '{:.1%}')} against {opponent}")
        if case.opponents:
            result = f"{outcome} {'; '.join(scores)}"
        else:
            result = f"return {statistics.fmean(seed['return'] for seed in seeds):.1f}"
        rows.append([case.env.partition("/")[2], f"{case.steps:,}", result])
    return harness.table(["game", "steps", "result"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.games.learning", description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seed", type=int, choices=_SEEDS, help="only this one")
    arguments = parser.parse_args()
    for name in arguments.cases:
        for seed in _SEEDS if arguments.seed is None else [arguments.seed]:
            harness.save("games", f"{name} {seed}", _train(CASES[name], seed))
    print(table())


if __name__ == "__main__":
    main()
