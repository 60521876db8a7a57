"""Train with the defaults on small problems, and play larger ones: python -m benchmarks.lists.learning [CASE ...].

Each run is PPO with one worker, and its time is processor seconds. Agents play greedily, on the same instances as the
rule. The optimum of a tour is the published mean over random instances. Shops have 10 machines, and a graph's nodes
have 4.5 neighbours in the mean. The example's network is given geometric features and a bias towards near cities.
"""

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
    "tsp": Case("tours, 20 cities", Salesman, 6_000_000, "cities", _TOURS),
    "tsp-example": Case(
        "the same, by `examples/tsp.py`",
        Salesman,
        8_000_000,
        "cities",
        _TOURS,
        example="tsp.py",
    ),
    "shop": Case(
        "job shops, 6–15 jobs",
        JobShop,
        1_500_000,
        "jobs",
        {15: 200, 30: 200, 50: 200},
        most_work_remaining,
    ),
    "sets": Case(
        "independent sets, 10–20 nodes",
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


def _verdict(case: Case, seeds: list[dict[str, float]]) -> str:
    """Say how the seeds' mean compares at one size. A difference within two standard errors is level."""
    against = seeds[0]["against"]
    difference = statistics.fmean(each["mean"] for each in seeds) - against
    if abs(difference) <= 2 * max(each["error"] for each in seeds):
        return "level"
    better = difference > 0 if case.env is IndependentSet else difference < 0
    return f"{abs(difference) / against:.1%} {'better' if better else 'worse'}"


def table() -> str:
    results, rows = harness.load("lists"), []
    for name, case in CASES.items():
        if runs := [results[key] for seed in _SEEDS if (key := f"{name}/{seed}") in results]:
            verdicts = (
                f"{size}: {_verdict(case, [run['sizes'][size] for run in runs])}" for size in runs[0]["sizes"]
            )
            title = (
                case.title
                if len(runs) == len(_SEEDS)
                else f"{case.title} ({len(runs)} of {len(_SEEDS)} seeds)"
            )
            rival = case.rule.__name__.replace("_", " ") if case.rule else "optimum"
            rows.append([title, max(run["seconds"] for run in runs), rival, "; ".join(verdicts)])
    return harness.table(["training", "CPU seconds", "against", "result, by size"], rows)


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
