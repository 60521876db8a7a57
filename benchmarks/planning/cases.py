"""Measure tree search, on one core. `long` and `speed` need `pip install bitbully open-spiel`.

Settings are the defaults, and seconds are CPU time. `short` and `tour` search with 200 simulations, and `long` with
600. A mistake is a move that loses a won or drawn position. The 1,000 positions are 4 to 14 moves into games between
players that look two moves ahead, and bitbully solves them. Minimax scores open lines. OpenSpiel's opponent is its
C++ MCTS with the solver on, and sides alternate. Its Python MCTS calls Sounder's compiled network through a
cache. Rates count all of a worker's work, at 32 simulations on 128 games. Optimal tours are exact.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import sounder
from benchmarks import harness
from benchmarks.planning import solver, tours
from sounder.tasks import ConnectFour, Salesman

_SHORT, _LONG, _TOUR_STEPS = 300_000, 3_500_000, 100_000
_GAMES, _POSITIONS, _SPIEL_GAMES, _TOURS, _UNSEEN = 100, 1000, 100, 100, 1_000_000
_TRIALS = 5
_NETWORKS = {"the default network": None, "hidden=(512, 512)": sounder.Model(hidden=(512, 512))}


def _train(env: Any, algo: Any, steps: int, seed: int, **settings: Any) -> tuple[sounder.Run, dict[str, Any]]:
    started = time.process_time()
    run = sounder.train(env, algo, steps=steps, seed=seed, workers=1, progress=False, **settings)
    seconds, findings = round(time.process_time() - started), [finding.code for finding in run.findings]
    return run, {"steps": run.steps, "seconds": seconds, "findings": findings}


def short(seed: int) -> dict[str, Any]:
    """Play a player that looks two moves ahead, from either side, with search and without."""
    run, result = _train(ConnectFour, "alphazero", _SHORT, seed)
    for name, wrap in {"planner": sounder.Planner, "network": lambda agent: agent}.items():
        result[name] = []
        for side, agent in run.agents.items():
            players = dict.fromkeys(run.agents, solver.two_ply) | {side: wrap(agent)}
            played = sounder.evaluate(players, ConnectFour, episodes=_GAMES, seed=_UNSEEN)
            result[name].append(played.by_agent[side].returns.count(1) / _GAMES)
    return result


def long(seed: int) -> dict[str, Any]:
    """Count the mistakes that a solver finds, and play OpenSpiel's MCTS."""
    from benchmarks.planning import spiel

    run, result = _train(ConnectFour, "alphazero", _LONG, seed)
    planner, positions = sounder.Planner(run.agents["player_0"], 600), solver.puzzles(_POSITIONS, seed)
    players = {"planner": planner.act, "minimax": solver.minimax}
    result["mistakes"] = {name: solver.mistakes(player, positions) for name, player in players.items()}
    return result | {"mcts": spiel.match(planner, _SPIEL_GAMES, 10_000, seed)}


def speed(seed: int) -> dict[str, Any]:
    return {name: _rates(model, seed) for name, model in _NETWORKS.items()}


def _rates(model: sounder.Model | None, seed: int) -> dict[str, int]:
    """Time self-play with all that a worker does, beside the network alone on as many of its positions at once."""
    from benchmarks.planning import spiel

    agents, marks, seen = _train(ConnectFour, "alphazero", 10_000, seed, model=model)[0].agents, [], []

    def mark(update: sounder.Update) -> None:
        marks.append((update.steps, time.process_time()))
        seen[:] = update.batch.observations[-1]

    playing = sounder.AlphaZero(random_opening=0, warmup=10**6)
    run, _ = _train(ConnectFour, playing, 20_000, seed, init=agents, on_update=mark)
    moves, seconds = np.diff(marks[1:], axis=0).T
    policy, rows = agents["player_0"]._policy, np.arange(len(seen) // 2)
    runner, batch = policy.runner(), policy.network.blank_batch(1, len(rows))
    batch.interface.observations.write(np.array(seen[::2]), batch.features[0], batch.pixels[0])
    alone = []
    for _ in range(_TRIALS):
        started = time.process_time()
        for _ in range(500):
            runner.assess(batch, rows)
        alone.append(500 * len(rows) / (time.process_time() - started))
    simulations = vars(run.algo)["simulations"]
    return {
        "search": round(simulations * statistics.median(moves / seconds)),
        "network": round(statistics.median(alone)),
        "open_spiel": round(spiel.python_rate(agents["player_0"], simulations, 2)),
    }


def tour(seed: int) -> dict[str, Any]:
    """Find the mean length of PPO's tours of 20 cities, with search and without."""
    run, result = _train(Salesman, "ppo", _TOUR_STEPS, seed)
    for name, player in {"policy": run.agent, "planner": sounder.Planner(run.agent, 200)}.items():
        result[name] = round(-sounder.evaluate(player, Salesman, episodes=_TOURS, seed=_UNSEEN).mean, 4)
    return result | {
        "optimum": round(statistics.fmean(map(tours.optimum, range(_UNSEEN, _UNSEEN + _TOURS))), 4)
    }


CASES: dict[str, tuple[Callable[[int], dict[str, Any]], list[int]]] = {
    "short": (short, [0, 1, 2]),
    "long": (long, [0]),
    "speed": (speed, [0]),
    "tour": (tour, [0, 1, 2]),
}


def table() -> str:
    results = harness.load("planning")
    shorts, (longest,), (rates,), trips = (
        [results[f"{name}/{seed}"] for seed in seeds] for name, (_, seeds) in CASES.items()
    )

    def cost(runs: list[dict[str, Any]]) -> str:
        return f"{max(run['seconds'] for run in runs):,} s"

    def wins(name: str) -> str:
        return harness.spread([share for run in shorts for share in run[name]], "{:.0%}")

    def gap(name: str) -> str:
        return f"{statistics.fmean(run[name] / run['optimum'] - 1 for run in trips):.1%}"

    def pace(network: str) -> list[str | None]:
        search, peer = (rates[network][side] for side in ("search", "open_spiel"))
        return [f"simulations/s, {network}", None, f"{search:,}", f"OpenSpiel's Python MCTS: {peer:,}"]

    mistakes = longest["mistakes"]
    rows = [
        ["wins against two moves ahead", cost(shorts), wins("planner"), f"no search: {wins('network')}"],
        [
            "mistakes, by a solver",
            cost([longest]),
            f"{mistakes['planner']:.1%}",
            f"depth-5 minimax: {mistakes['minimax']:.1%}",
        ],
        [
            "wins against OpenSpiel's MCTS, 10,000 rollouts",
            cost([longest]),
            f"{longest['mcts']['won']} of {_SPIEL_GAMES}",
            None,
        ],
        *map(pace, _NETWORKS),
        ["PPO's 20-city tours, above optimum", cost(trips), gap("planner"), f"no search: {gap('policy')}"],
    ]
    return harness.table(["case", "training", "with search", "against"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning.cases", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seed", type=int, nargs="+", help="only each case's own are saved")
    options = parser.parse_args()
    for name in options.cases:
        measure, seeds = CASES[name]
        for seed in options.seed or seeds:
            print(name, seed, result := measure(seed), flush=True)
            if seed in seeds:
                harness.save("planning", f"{name}/{seed}", result)


if __name__ == "__main__":
    main()
