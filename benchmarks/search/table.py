"""The saved results of the search benchmark, as a table."""

import statistics
from collections.abc import Mapping
from typing import Any

from benchmarks import harness
from benchmarks.search.cases import NAME, SEEDS

METHODS = {
    "independent": "Sounder",
    "lstm": "Sounder, LSTM",
    "random": "random",
    "tpe": "Optuna TPE",
    "nevergrad": "Nevergrad NGOpt",
}
TITLES = {
    "match": "matches, of 51",
    "noisy_match": "the same, with noise",
    "chain": "links in a chain, of 29",
    "tour": "20-city tour, above optimum",
}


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
    cell = f"{statistics.fmean(values):.1f}{unit}"
    if any(run["evaluations"] < case["budget"] for run in runs):
        cell += r"\*"
    return cell if len(runs) == len(SEEDS) else f"{cell}; only {len(runs)} of the seeds"


def table() -> str:
    """The saved results as Markdown."""
    cases = harness.load(NAME)
    rows = [[title, *(_cell(cases, name, method) for method in METHODS)] for name, title in TITLES.items()]
    if "cost" in cases:
        costs = {
            name: f"{statistics.median(each):,.0f}" for name, each in cases["cost"]["microseconds"].items()
        }
        rows.append(["µs an evaluation", *map(costs.get, METHODS)])
    if "workers" in cases:
        seconds = cases["workers"]["seconds"]
        gain = f"{seconds['1'] / seconds['8']:.1f}×"
        rows.append(["8 workers, 50 ms sleeps", gain, *[None] * (len(METHODS) - 1)])
    return harness.table(["problem", *METHODS.values()], rows)
