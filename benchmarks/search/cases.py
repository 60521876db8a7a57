"""The measurements of the search benchmark. Each saves what it finds."""

import time
from typing import Any

import sounder
from benchmarks import harness
from benchmarks.search.peers import CPU_SECONDS, PEERS
from benchmarks.search.problems import PROBLEMS, distances, match, shortest_tour
from sounder._workers.pool import THREAD_VARIABLES

NAME = "search"
SEEDS = range(10)
PEER_ENVIRONMENT = "sb3"
ONE_THREAD = dict.fromkeys(THREAD_VARIABLES, "1")


def run_sounder(network: str, name: str, seed: int) -> dict[str, Any]:
    problem = PROBLEMS[name](seed)
    space = [problem.options] * problem.length if problem.options else sounder.Permutation(problem.length)
    start = time.process_time()
    result = sounder.search(
        problem.score, space, budget=problem.budget, network=network, seed=seed, progress=False
    )
    return {
        "seed": seed,
        "evaluations": result.evaluations,
        "cpu_seconds": round(time.process_time() - start, 3),
        "best_found_at": int(result.scores.argmax()) + 1,
        "answers": {"mode": problem.truth(result.mode)} if problem.noisy else {"best": result.best_score},
    }


def run_peer(peer: str, name: str, seed: int, cpu_seconds: float = CPU_SECONDS) -> dict[str, Any]:
    return harness.call(
        "benchmarks.search.peers:run",
        {"peer": peer, "name": name, "seed": seed, "cpu_seconds": cpu_seconds},
        python=harness.peer_python(PEER_ENVIRONMENT),
        env=ONE_THREAD,
        timeout=60 * cpu_seconds,
    )


def save_runs(name: str, method: str, runs: list[dict[str, Any]]) -> None:
    case = {"budget": PROBLEMS[name](0).budget, "runs": runs}
    if method in PEERS:
        case["limit"] = f"{CPU_SECONDS} s of process CPU time a seed"
    harness.save(NAME, f"{name}/{method}", case, peers=[PEER_ENVIRONMENT] if method in PEERS else [])


def measure_sounder() -> None:
    import torch

    torch.set_num_threads(1)
    for name in PROBLEMS:
        for network in ("independent", "lstm") if name != "tour" else ("independent",):
            save_runs(name, network, [run_sounder(network, name, seed) for seed in SEEDS])
    harness.save(NAME, "tour/optimum", {"lengths": [shortest_tour(distances(seed)) for seed in SEEDS]})


def measure_peers(keep: bool) -> None:
    """Saves after each seed, since many take their whole minute."""
    for name in PROBLEMS:
        for peer in PEERS:
            runs = harness.load(NAME).get(f"{name}/{peer}", {}).get("runs", []) if keep else []
            for seed in SEEDS[len(runs) :]:
                runs.append(run_peer(peer, name, seed))
                save_runs(name, peer, runs)


def measure_cost() -> None:
    """CPU time of an ask-and-tell loop on 51 choices of 4, with its score of a few microseconds included.

    A peer runs for 10 s, which flatters TPE: its cost grows with the trials behind it.
    """
    microseconds: dict[str, list[float]] = {"independent": []}
    for seed in SEEDS:
        score, controller = match(seed).score, sounder.Controller([4] * 51, seed=seed)
        start = time.process_time()
        while controller.evaluations < 2000:
            choices = controller.ask()
            controller.tell(choices, map(score, choices))
        microseconds["independent"].append(1e6 * (time.process_time() - start) / controller.evaluations)
    for peer in PEERS:
        run = run_peer(peer, "match", 0, cpu_seconds=10)
        microseconds[peer] = [1e6 * run["cpu_seconds"] / run["evaluations"]]
    harness.save(NAME, "cost", {"microseconds": microseconds}, peers=[PEER_ENVIRONMENT])


def measure_workers() -> None:
    """Wall time of the whole call, with the start of the workers."""

    def sleepy(choice: Any) -> float:
        time.sleep(0.05)
        return choice.sum()

    budget, seconds = 2000, {}
    for workers in (1, 8):
        start = time.perf_counter()
        sounder.search(sleepy, [4] * 51, budget=budget, workers=workers, seed=0, progress=False)
        seconds[str(workers)] = time.perf_counter() - start
    harness.save(NAME, "workers", {"budget": budget, "seconds": seconds})
