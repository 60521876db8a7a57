"""Measure PPO's rate on lists, with the default settings: python -m benchmarks.lists.rates [NETWORK ...].

The environment is in Python, and its step costs next to nothing. Each rate is the median of three trials of three
seconds, on two cores. In eager PyTorch, Sounder runs the same module with `compiled=False`, or the built-in graph as
PyTorch's operations. The cost of rare long lists compares lists of 10 to 20 items with the same where one in
1,000 has 200.
"""

import argparse
import functools
import json
import pkgutil
import statistics
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import sounder
from benchmarks import harness

_NETWORKS = {
    "built-in": ("built in", None),
    "deep-set": ("own deep set", "benchmarks.lists.networks:DeepSet"),
    "transformer": ("own transformer", "benchmarks.lists.networks:Transformer"),
}
_SIDES: dict[str, dict[str, Any]] = {
    "compiled": {"fewest": 5},
    "eager": {"fewest": 5, "compiled": False},
    "even": {"fewest": 10},
    "rare": {"fewest": 10, "rare": 0.001},
}
_MOST, _RARE, _FEATURES, _EPISODE, _DEALT = 20, 200, 5, 20, 10_000
_SEEDS, _SECONDS, _WARM_STEPS = (0, 1, 2), 3.0, 8_000


class Jobs(gymnasium.Env):
    """Pick the job with the largest first feature. Its lists are dealt beforehand, so a step costs next to nothing.

    A list has from `fewest` to 20 items, but a share of them, `rare`, has 200.
    """

    observation_space = spaces.Dict(
        clock=spaces.Box(0, 1, (1,)), jobs=spaces.Sequence(spaces.Box(0, 1, (_FEATURES,)), stack=True)
    )
    action_space = sounder.Pick("jobs")

    def __init__(self, fewest: int, rare: float = 0) -> None:
        rng = np.random.default_rng(0)
        counts = rng.integers(fewest, _MOST + 1, _DEALT)
        if rare:
            counts[:: round(1 / rare)] = _RARE
        self._lists = np.split(rng.random((counts.sum(), _FEATURES), np.float32), counts.cumsum()[:-1])
        self._clocks = np.linspace(0, 1, _EPISODE + 1, dtype=np.float32)[:, None]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._time, self._next = 0, int(self.np_random.integers(_DEALT))
        return self._deal(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = float(self._jobs[action, 0])
        self._time += 1
        return self._deal(), reward, self._time == _EPISODE, False, {}

    def _deal(self) -> dict[str, np.ndarray]:
        self._jobs = self._lists[(self._next + self._time) % _DEALT]
        return {"clock": self._clocks[self._time], "jobs": self._jobs}


def trial(
    network: str, seed: int, seconds: float, one_core: bool, compiled: bool = True, **lists: Any
) -> dict[str, float]:
    """Return the steps a second, once the rows have grown to the longest list, and the mean reward at the end."""
    marks: list[tuple[int, float]] = []
    clock, model = time.process_time if one_core else time.perf_counter, _NETWORKS[network][1]

    def mark(update: sounder.Update) -> None:
        if update.steps >= _WARM_STEPS:
            marks.append((update.steps, clock()))
            if marks[-1][1] - marks[0][1] > seconds:
                update.stop()

    run = sounder.train(
        functools.partial(Jobs, **lists),
        "ppo",
        model=model and pkgutil.resolve_name(model),
        compiled=compiled,
        steps=10**7,
        seed=seed,
        on_update=mark,
        progress=False,
        **{"workers": 1} if one_core else {},
    )
    (first, started), (last, ended) = marks[0], marks[-1]
    return {"rate": (last - first) / (ended - started), "reward": run.metrics[-1]["return_mean"] / _EPISODE}


def measure(network: str, seeds: list[int], seconds: float, one_core: bool) -> dict[str, Any]:
    """The sides take turns, each in a fresh process."""
    result: dict[str, Any] = {side: {"rate": [], "reward": []} for side in _SIDES}
    for seed in seeds:
        for side, settings in _SIDES.items():
            arguments = {"network": network, "seed": seed, "seconds": seconds, "one_core": one_core}
            found = harness.call("benchmarks.lists.rates:trial", arguments | settings)
            result[side]["rate"].append(round(found["rate"]))
            result[side]["reward"].append(round(found["reward"], 3))
    return result


def table() -> str:
    results, rows = harness.load("lists-rates"), []
    for network, (title, _) in _NETWORKS.items():
        if network in results:
            ours, eager, even, rare = (statistics.median(results[network][side]["rate"]) for side in _SIDES)
            rows.append([title, f"{ours:,.0f}", f"{ours / eager:.1f}×", f"{rare / even:.0%}"])
    return harness.table(["network", "steps/s", "against eager PyTorch", "speed with rare long lists"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(_NETWORKS), help=", ".join(_NETWORKS))
    parser.add_argument("--seed", type=int, nargs="+", default=list(_SEEDS))
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="timed in each trial")
    parser.add_argument("--one-core", action="store_true", help="one worker, by CPU time; not saved")
    options = parser.parse_args()
    for network in options.networks:
        result = measure(network, options.seed, options.seconds, options.one_core)
        print(network, json.dumps(result), flush=True)
        if not options.one_core:
            harness.save("lists-rates", network, result)


if __name__ == "__main__":
    main()
