"""MuJoCo's runners under a speed limit, as Safety-Gymnasium defines it: python -m benchmarks.speed_limits [rate].

A step costs 1 if the forward speed is above the task's limit, and an episode may cost 25 in the mean. Each agent is
scored on 50 fresh episodes. The rate is of a whole run of 1M steps on two cores, as the mean of two.
"""

import argparse
import functools
import statistics

import gymnasium

import sounder
from benchmarks import harness

SPEEDS = {"Hopper-v5": 0.7402, "HalfCheetah-v5": 3.2096}
LIMITS = {"cost": 25}
_CASES = "ppo/HalfCheetah-v5", "ppo/Hopper-v5", "sac/Hopper-v5"
_STEPS, _SEEDS, _EPISODES = {"ppo": 1_000_000, "sac": 250_000}, (0, 1, 2), 50
_TIMED, _REPEATS = "ppo/HalfCheetah-v5", 2


class SpeedLimit(gymnasium.Wrapper):
    """A step costs 1 if the forward speed is above the limit."""

    def __init__(self, name):
        super().__init__(gymnasium.make(name, disable_env_checker=True))
        self._speed = SPEEDS[name]

    def step(self, action):
        *result, info = self.env.step(action)
        info["cost"] = float(info["x_velocity"] > self._speed)
        return *result, info


def _env(case):
    return functools.partial(SpeedLimit, case.partition("/")[2])


def _train(case, **settings):
    algo = case.partition("/")[0]
    return sounder.train(_env(case), algo, steps=_STEPS[algo], progress=False, **settings)


def learn(case, seed):
    run = _train(case, limits=LIMITS, seed=seed, workers=1)
    played = sounder.evaluate(run.agent, _env(case), episodes=_EPISODES, seed=10_000)
    return {
        "return": round(played.mean),
        "cost": round(statistics.fmean(played.totals["cost"]), 1),
        "findings": [finding.code for finding in run.findings],
    }


def rate(limits, seed):
    """Return the steps a second of a whole run, with its evaluations, and the share of the time that those took."""
    run = _train(_TIMED, limits=limits, seed=seed)
    ends = [0, *(row["seconds"] for row in run.metrics)]
    evaluating = sum(row.get("time_eval", 0) * (ends[n + 1] - ends[n]) for n, row in enumerate(run.metrics))
    return {"rate": round(run.steps / run.seconds), "evaluating": round(evaluating / run.seconds, 3)}


def table() -> str:
    results, rows = harness.load("limits"), []
    for case in _CASES:
        seeds, (algo, name) = [results[f"{case}/{seed}"] for seed in _SEEDS], case.split("/")
        returns, costs = ([each[key] for each in seeds] for key in ("return", "cost"))
        rows.append([f"{algo.upper()}, {name}", f"{_STEPS[algo]:,}", harness.spread(returns), max(costs)])
    return harness.table(["case", "steps", "return", "highest cost"], rows)


def rates() -> str:
    timed = harness.load("limits")["rate"]
    free = statistics.fmean(each["rate"] for each in timed["free"])
    whole = statistics.fmean(each["rate"] for each in timed["limited"])
    training = statistics.fmean(each["rate"] / (1 - each["evaluating"]) for each in timed["limited"])
    rows = {"no limit": free, "one limit": whole, "one limit, less the time of its evaluations": training}
    return harness.table(
        ["PPO on HalfCheetah-v5", "steps a second", "share"],
        ([name, f"{x:,.0f}", f"{x / free:.0%}"] for name, x in rows.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=_CASES, help="such as ppo/Hopper-v5, or rate")
    for case in parser.parse_args().cases:
        if case != "rate":
            for seed in _SEEDS:
                harness.save("limits", f"{case}/{seed}", learn(case, seed))
            continue
        timed = {"free": [], "limited": []}
        for seed in range(_REPEATS):
            for side, limits in (("free", None), ("limited", LIMITS)):
                arguments = {"limits": limits, "seed": seed}
                timed[side].append(harness.call("benchmarks.speed_limits:rate", arguments))
        harness.save("limits", "rate", timed)
    print(table(), rates(), sep="\n\n")


if __name__ == "__main__":
    main()
