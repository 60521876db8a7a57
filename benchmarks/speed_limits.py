"""MuJoCo's runners under a speed limit, as Safety-Gymnasium defines it: python -m benchmarks.speed_limits [rate]."""

import argparse
import functools
import statistics

import gymnasium

import sounder
from benchmarks import harness

SPEEDS = {"Hopper-v5": 0.7402, "HalfCheetah-v5": 3.2096}
LIMITS = {"cost": 25}
_STEPS, _SEEDS, _EPISODES = 1_000_000, (0, 1, 2), 50
_TIMED, _REPEATS = "HalfCheetah-v5", 2


class SpeedLimit(gymnasium.Wrapper):
    """A step costs 1 if the forward speed is above the limit."""

    def __init__(self, name):
        super().__init__(gymnasium.make(name, disable_env_checker=True))
        self._speed = SPEEDS[name]

    def step(self, action):
        *result, info = self.env.step(action)
        info["cost"] = float(info["x_velocity"] > self._speed)
        return *result, info


def _train(name, **settings):
    return sounder.train(functools.partial(SpeedLimit, name), "ppo", steps=_STEPS, progress=False, **settings)


def learn(name, seed):
    run = _train(name, limits=LIMITS, seed=seed, workers=1)
    played = sounder.evaluate(run.agent, SpeedLimit(name), episodes=_EPISODES, seed=10_000)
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
    for name in SPEEDS:
        seeds = [results[f"{name}/{seed}"] for seed in _SEEDS]
        returns, costs = ([each[key] for each in seeds] for key in ("return", "cost"))
        each_seed = ", ".join(f"{x:,}" for x in returns)
        rows.append([name, each_seed, f"{statistics.fmean(returns):,.0f}", ", ".join(map(str, costs))])
    return harness.table(["environment", "each seed's return", "mean", "each seed's cost"], rows)


def rates() -> str:
    timed = harness.load("limits")["rate"]
    free = statistics.fmean(each["rate"] for each in timed["free"])
    whole = statistics.fmean(each["rate"] for each in timed["limited"])
    training = statistics.fmean(each["rate"] / (1 - each["evaluating"]) for each in timed["limited"])
    rows = {"no limit": free, "one limit": whole, "one limit, less the time of its evaluations": training}
    return harness.table(
        [f"PPO on {_TIMED}", "steps a second", "share"],
        ([name, f"{x:,.0f}", f"{x / free:.0%}"] for name, x in rows.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(SPEEDS), help="environments, or rate")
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


if __name__ == "__main__":
    main()
