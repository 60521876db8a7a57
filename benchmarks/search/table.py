"""The saved results of the search benchmark, as a table."""

import statistics
from collections.abc import Mapping
from typing import Any

from benchmarks import harness
from benchmarks.search.cases import NAME, SEEDS
from benchmarks.search.peers import CPU_SECONDS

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
