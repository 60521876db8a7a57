"""Black-box search against random search, Optuna's TPE and Nevergrad's default.

python -m benchmarks.search                        # everything
python -m benchmarks.search --only cost workers    # the timings, which need an idle machine
python -m benchmarks.search --only peers --keep    # only the peers' runs that are missing
python -m benchmarks.search --table                # print what is saved
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import sounder
from benchmarks import harness
from benchmarks.search_peers import CPU_SECONDS, PEERS
from benchmarks.search_problems import PROBLEMS, distances, match, shortest_tour
from sounder._workers.pool import THREAD_VARIABLES

NAME = "search"
SEEDS = range(10)
PEER_ENVIRONMENT = "sb3"
ONE_THREAD = dict.fromkeys(THREAD_VARIABLES, "1")
METHODS = {
    "independent": "Sounder",
    "lstm": "Sounder, LSTM",
    "random": "random search",
    "tpe": "Optuna TPE",
    "nevergrad": "Nevergrad NGOpt",
}
TITLES = {
    "match": "51 choices of 4: matches at 2,000 evaluations",
    "noisy_match": "the same with noise of deviation 5: true matches",
    "chain": "30 choices, each good only after a certain other: links, of 29, at 2,000",
    "tour": "20-city tour: above the optimum at 100,000",
}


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
        "benchmarks.search_peers:run",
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


def _cell(cases: Mapping[str, Any], name: str, method: str) -> str | None:
    if (case := cases.get(f"{name}/{method}")) is None:
        return None
    runs = case["runs"]
    # A peer with several kinds of answer is credited with the kind that did best over the seeds.
    values = max(([run["answers"][kind] for run in runs] for kind in runs[0]["answers"]), key=sum)
    unit = ""
    if name == "tour":
        optima, unit = cases["tour/optimum"]["lengths"], "%"
        values = [
            100 * max(-value / optima[run["seed"]] - 1, 0) for value, run in zip(values, runs, strict=True)
        ]
    cell = f"{statistics.fmean(values):.1f}{unit} ({min(values):.3g}–{max(values):.3g})"
    if short := [run["evaluations"] for run in runs if run["evaluations"] < case["budget"]]:
        cell += f"; {len(short)} cut short, at about {statistics.fmean(short):,.0f}"
    return cell if len(runs) == len(SEEDS) else f"{cell}; only {len(runs)} of the seeds"


def table() -> str:
    """The saved results as Markdown."""
    cases = harness.load(NAME)
    rows = [[title, *(_cell(cases, name, method) for method in METHODS)] for name, title in TITLES.items()]
    if "cost" in cases:
        costs = {
            method: f"{statistics.median(each):,.0f} µs"
            for method, each in cases["cost"]["microseconds"].items()
        }
        rows.append(["CPU time an evaluation, 51 choices of 4", *map(costs.get, METHODS)])
    if "workers" in cases:
        seconds = cases["workers"]["seconds"]
        gain = f"{seconds['1'] / seconds['8']:.1f}×"
        rows.append(["2,000 sleeps of 50 ms: 8 workers against 1", gain, *[None] * (len(METHODS) - 1)])
    notes = (
        f"Mean and range over {len(SEEDS)} seeds. A peer gets {CPU_SECONDS} s of process CPU time a seed; "
        "where that cut runs short, the cell gives their mean number of evaluations. Under noise Sounder "
        "answers with `mode`, and a peer with whichever did best of its best trial, its recommendation, and "
        "a vote among the best tenth of its trials."
    )
    return f"{harness.table(['problem', *METHODS.values()], rows)}\n\n{notes}"


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "sounder": measure_sounder,
        "peers": lambda: measure_peers(arguments.keep),
        "cost": measure_cost,
        "workers": measure_workers,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="what to measure")
    parser.add_argument("--keep", action="store_true", help="keep the peers' saved runs, and add the missing")
    parser.add_argument("--table", action="store_true", help="measure nothing")
    arguments: argparse.Namespace = parser.parse_args()
    for part in [] if arguments.table else arguments.only:
        parts[part]()
    print(table())


if __name__ == "__main__":
    main()
