"""Measure PPO's rate on a game.

A step is one of the game, for all its agents. The peers collect in two processes. Connect four has the same settings
compiled as in PettingZoo: the defaults, or 128 games with one epoch in minibatches of 1,024.
"""

import concurrent.futures
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import harness
from benchmarks.speed import cases as speed
from benchmarks.speed import sides
from benchmarks.speed.command import main
from benchmarks.speed.sides import Side, Trial
from benchmarks.speed.table import Case, Goal

_ENVS, _HOME = 8, "benchmarks.games.spread"
_METER = {"windows": sides.TRIALS, "seconds": 1, "warm": 0}


def _step_only() -> Iterator[Trial]:
    for _ in range(sides.TRIALS):
        arguments = {"envs": _ENVS // 2, "seconds": 3, "start": time.time() + 2}
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            yield {"rate": sum(pool.map(harness.call, [f"{_HOME}:step_only"] * 2, [arguments] * 2))}


def _peer(name: str, peer: str, **arguments: Any) -> Side:
    def measure() -> Iterator[Trial]:
        result = harness.call(
            f"{_HOME}:on_{peer}",
            arguments | {"envs": _ENVS, "meter": _METER},
            python=harness.peer_python(peer),
            env=sides.VARIABLES | speed.ONE_THREAD,
            loopback=peer == "rllib",
        )
        yield from ({"rate": rate} for rate in result["rates"])

    return Side(name, arguments, measure, peer=peer)


def _spread() -> Case:
    common = speed.COMMON
    ours = sides.sounder(
        "PPO",
        env="mpe/simple_spread-v4",
        algo="PPO",
        settings=common,
        model=speed.MLP,
        envs=_ENVS,
        workers=2,
        steps=30_000,
    )
    sb3 = {"n_steps": common["rollout"], "batch_size": common["minibatch"], "n_epochs": common["epochs"]}
    rllib = {"train_batch_size_per_learner": _ENVS * common["rollout"], "minibatch_size": common["minibatch"]}
    goals = [
        Goal(ours, Side("the limit", {"envs": _ENVS}, _step_only), 0.7),
        Goal(ours, _peer("Stable-Baselines3 through SuperSuit", "sb3", processes=2, settings=sb3), 4),
        Goal(ours, _peer("RLlib", "rllib", runners=2, settings=rllib | {"num_epochs": common["epochs"]}), 4),
    ]
    return Case("simple_spread_v4, common settings", goals)


def _connect_four() -> Case:
    """The second row has large batches and one epoch, so that less of either side's time goes to learning."""
    light = {"rollout": 32, "minibatch": 1024, "epochs": 1}
    goals = []
    for title, options in (("defaults", {"settings": {}}), ("one epoch", {"settings": light, "envs": 128})):
        options |= {"algo": "PPO", "model": None, "self_play": True, "workers": 2, "seconds": 6}
        compiled = sides.sounder(f"compiled, {title}", env="sounder/ConnectFour-v0", **options)
        goals.append(
            Goal(
                compiled, sides.sounder(f"PettingZoo's, {title}", env="classic/connect_four-v3", **options), 8
            )
        )
    return Case("connect four, PPO by self-play", goals)


CASES = {"spread": _spread(), "connect-four": _connect_four()}

if __name__ == "__main__":
    sys.exit(main("games-speed", __doc__, CASES))
