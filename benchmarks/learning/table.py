"""The saved results of the learning benchmark, as curves and tables."""

import statistics
from typing import Any

from benchmarks import harness
from benchmarks.learning.cases import CASES, Case

_SUMMARIES: dict[str, Any] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "worst": min,
    "second worst": lambda scores: sorted(scores)[:2][-1],
}


def results(case: Case) -> dict[str, dict[str, Any]]:
    """Each seed's result, if the case has been run."""
    return harness.load(f"learning-{case.suite}").get(case.name, {}).get("seeds", {})


def curve(result: dict[str, Any]) -> tuple[list[int], list[float]]:
    points = [point.split(":") for point in result["curve"].split()]
    return [int(steps) for steps, _ in points], [float(score) for _, score in points]


def overall(case: Case) -> float:
    return _SUMMARIES[case.summary]([seed["score"] for seed in results(case).values()])


def table(suite: str) -> str:
    rows, timed = [], suite == "atari"
    for case in CASES.values():
        if case.suite == suite and (seeds := list(results(case).values())):
            scores = [seed["score"] for seed in seeds]
            digits = 2 if max(map(abs, scores)) <= 1 else 1 if max(map(abs, scores)) < 100 else 0
            kind = ", ".join([case.summary] * (len(seeds) > 1) + [case.score] * (case.score != "return"))
            minutes = statistics.median(seed["process_seconds"] for seed in seeds) / 60
            rate = statistics.median(seed["steps"] / seed["seconds"] for seed in seeds) if timed else 0
            rows.append(
                [
                    f"`{case.algo} {case.env.removeprefix('benchmarks/')} {case.flags}`",
                    " / ".join(f"{score:,.{digits}f}" for score in scores),
                    f"{overall(case):,.{digits}f}" + f" ({kind})" * bool(kind),
                    f"{statistics.median(seed['steps'] for seed in seeds) / 1000:,.0f}k",
                    *([f"{minutes:.1f} min", f"{rate:,.0f}"] if timed else []),
                ]
            )
    header = ["`sounder train ...`", "each seed", "score", "median steps"]
    return harness.table(header + ["whole process", "steps a second"] * timed, rows)
