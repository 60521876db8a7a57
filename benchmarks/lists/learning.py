"""Train with the defaults on small problems, and play larger ones: python -m benchmarks.lists.learning [CASE ...]."""

import argparse
import json
import math
import runpy
import statistics
import time
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import sounder
from benchmarks import harness
from benchmarks.lists.problems import IndependentSet, minimum_degree, most_work_remaining
from sounder.tasks import JobShop, Salesman

_SEEDS, _UNSEEN = (0, 1, 2), 1_000_000
_OPTIMA = {20: 3.83, 50: 5.69}
"""The mean length of the shortest tour through so many random points of the unit square."""


class Case(NamedTuple):
    """`instances` says how many are played of each size, which is the environment's argument `size`."""

    title: str
    env: Any
    steps: int
    size: str
    instances: dict[int, int]
    rule: Any = None
    example: str | None = None


# With these many tours, the standard error of a mean is about 0.1% of it.
_TOURS = {20: 10_000, 50: 2_000}
CASES = {
    "tsp": Case("tour, trained on 20 cities", Salesman, 6_000_000, "cities", _TOURS),
    "tsp-example": Case(
        "the same, with the example's network and settings",
        Salesman,
        8_000_000,
        "cities",
        _TOURS,
        example="tsp.py",
    ),
    "shop": Case(
        "makespan, trained on 6 to 15 jobs",
        JobShop,
        1_500_000,
        "jobs",
        {15: 200, 30: 200, 50: 200},
        most_work_remaining,
    ),
    "sets": Case(
        "independent set, trained on 10 to 20 nodes",
        IndependentSet,
        500_000,
        "nodes",
        {20: 500, 100: 500},
        minimum_degree,
    ),
}


def _score(case, total, info):
    """Return an episode's makespan, tour length or set size."""
    return float(info["makespan"]) if case.env is JobShop else abs(float(total))


def play(case, agent, size, instances):
    """Return the agent's score on each unseen instance."""
    played = sounder.evaluate(agent, case.env, env_kwargs={case.size: size}, episodes=instances, seed=_UNSEEN)
    return [_score(case, *episode) for episode in zip(played.returns, played.infos, strict=True)]


def play_rule(case, size, instances):
    """Return the rule's score on the same instances."""
    env: gymnasium.Env = case.env(**{case.size: size})
    scores = []
    for instance in range(instances):
        (observation, info), total, done = env.reset(seed=_UNSEEN + instance), 0.0, False
        while not done:
            observation, reward, done, _, info = env.step(case.rule(observation, info.get("action_mask")))
            total += reward
        scores.append(_score(case, total, info))
    return scores


def assess(case, agent, share=1.0):
    """Return, for each size, the agent's mean, that of the optimum or the rule, and their difference's error."""
    results = {}
    for size, instances in case.instances.items():
        instances = max(2, round(share * instances))
        own = play(case, agent, size, instances)
        other = play_rule(case, size, instances) if case.rule else [_OPTIMA[size]] * instances
        results[str(size)] = {
            "instances": instances,
            "mean": round(statistics.fmean(own), 4),
            "against": round(statistics.fmean(other), 4),
            "error": round(float(np.subtract(own, other).std(ddof=1)) / math.sqrt(instances), 4),
        }
    return results


def learn(case, seed, share=1.0):
    """With one worker, all of a run is on one core of this process."""
    settings, started = {}, time.process_time()
    if case.example:
        example = runpy.run_path(str(harness.ROOT / "examples" / case.example))
        settings = example["SETTINGS"] | {"model": example["Attention"]}
    run = sounder.train(case.env, steps=case.steps, workers=1, seed=seed, progress=False, **settings)
    return {
        "seconds": round(time.process_time() - started),
        "steps": run.steps,
        "findings": [finding.code for finding in run.findings],
        "sizes": assess(case, run.agent, share),
    }


def table() -> str:
    results, rows = harness.load("lists"), []
    for name, case in CASES.items():
        runs = [results[key] for seed in _SEEDS if (key := f"{name}/{seed}") in results]
        for size in runs[0]["sizes"] if runs else ():
            seeds = [run["sizes"][size] for run in runs]
            against, mean = seeds[0]["against"], statistics.fmean(each["mean"] for each in seeds)
            rival = case.rule.__name__.replace("_", " ") if case.rule else "optimum"
            rows.append(
                [
                    case.title,
                    f"{case.steps / 1e6:g}M steps, {max(run['seconds'] for run in runs)} s",
                    f"{seeds[0]['instances']:,} of {size} {case.size}",
                    ", ".join(f"{each['mean']:.4g}" for each in seeds),
                    f"{rival}: {against:.4g}",
                    f"{mean / against - 1:+.1%} ± {max(each['error'] for each in seeds) / against:.1%}",
                ]
            )
    header = [
        "score",
        "training",
        "unseen instances",
        "each seed's mean",
        "against",
        "difference ± standard error",
    ]
    return harness.table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--seed", type=int, nargs="+", default=_SEEDS, help="only 0, 1 and 2 are saved")
    parser.add_argument("--share", type=float, default=1.0, help="play only this share of the instances")
    options = parser.parse_args()
    for name in options.cases:
        for seed in options.seed:
            result = learn(CASES[name], seed, options.share)
            print(name, seed, json.dumps(result), flush=True)
            if seed in _SEEDS:
                harness.save("lists", f"{name}/{seed}", result)


if __name__ == "__main__":
    main()
