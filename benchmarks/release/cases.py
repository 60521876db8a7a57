"""Every case of the comparison with the release. A `Goal` here is only a row: none has a target."""

import functools
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchmarks.release.versions import PRESENT, RELEASE, Version
from benchmarks.speed import cases as speed
from benchmarks.speed.sides import TRIALS, Side, Trial, command_seconds, train_command
from benchmarks.speed.table import Case, Goal

_SECONDS = 2
_TRAIN = "speed.trials:train"

Measure = Callable[[Version, int], Trial]
"""One trial of a version, with a seed."""


def _side(name: str, settings: Mapping[str, Any], measure: Measure, version: Version = PRESENT) -> Side:
    def trials() -> Iterator[Trial]:
        return (version.warm(functools.partial(measure, version, seed)) for seed in range(TRIALS))

    return Side(name, settings, trials)


def _calling(function: str, settings: Mapping[str, Any]) -> Measure:
    return lambda version, seed: version.call(function, **settings, seed=seed)


def _function(name: str, function: str, settings: Mapping[str, Any]) -> Side:
    return _side(name, settings, _calling(function, settings))


def _both(name: str, settings: Mapping[str, Any], measure: Measure, *quantities: str) -> list[Goal]:
    present, release = _side(name, settings, measure), _side(f"{name}, release", settings, measure, RELEASE)
    return [Goal(present, release, quantity=quantity) for quantity in quantities]


def _brief(side: Side, **changes: Any) -> dict[str, Any]:
    """The settings of a side of the speed benchmark, for a short time in place of its steps."""
    return {**side.settings, "steps": None, "seconds": _SECONDS} | changes


def _rates(case: Case) -> Case:
    goals = []
    for side in case.sides:
        if side.ours:
            goals += _both(side.name, _brief(side), _calling(_TRAIN, _brief(side)), "rate")
    return Case(case.title, goals)


def _commands() -> Case:
    command = speed.PPO_COMMAND.settings["command"]

    def train(version: Version, seed: int) -> Trial:
        return train_command(command, seed, version.variables)

    def show_help(version: Version, seed: int) -> Trial:
        return {"process_seconds": command_seconds("--help", variables=version.variables)}

    goals = _both(f"`sounder {command}`", {"command": command}, train, "process_seconds")
    return Case("whole process", goals + _both("`sounder --help`", {}, show_help, "process_seconds"))


def _memory() -> Case:
    side = speed.WORKER_MEMORY
    measure = _calling("speed.trials:worker_memory", side.settings)
    return Case("peak memory", _both(side.name, side.settings, measure, "megabytes"))


def _pong() -> Case:
    settings = {"command": "train appo PongNoFrameskip-v4 --config atari-appo --workers 2", "seconds": 8}
    measure = _calling("release.trials:busy_command", settings)
    return Case("Pong, the atari-appo recipe", _both("APPO", settings, measure, "rate", "cores"))


_MLP = _brief(speed.PPO[speed.CARTPOLE])
_LSTM = _brief(speed.CASES["lstm"].sides[0])
_GRU = _LSTM | {"model": speed.LSTM | {"memory": "gru"}}
_IMAGE = _MLP | {
    "env": "benchmarks.release.envs:Image",
    "model": {"hidden": [256], "activation": "relu"},
    "settings": {"rollout": 64, "minibatch": 256, "epochs": 4},
    "seconds": 3,
}


def _pair(title: str, sides: Mapping[str, Mapping[str, Any]]) -> Case:
    first, second = (_function(name, _TRAIN, settings) for name, settings in sides.items())
    return Case(title, [Goal(first, second)])


def _flops() -> Case:
    env, hidden, minibatch = "Humanoid-v5", [512, 512], 512
    ours = _MLP | {
        "env": env,
        "model": speed.MLP | {"hidden": hidden},
        "settings": speed.COMMON | speed.NORMALIZED | {"minibatch": minibatch},
        "seconds": 4,
    }
    theirs = {"env": env, "hidden": hidden, "minibatch": minibatch, "threads": 2, "seconds": _SECONDS}
    goal = Goal(
        _function("PPO's learning phase", "release.trials:learning_flops", ours),
        _function("`torch.mm`", "release.trials:torch_flops", theirs),
        quantity="flops",
    )
    return Case(f"{env}, 512 × 512, minibatch 512", [goal])


def _compiling(name: str, version: Version, settings: Mapping[str, Any], *, first: bool = False) -> Side:
    """How much longer a run of one update takes than its repeat. The `first` starts from an empty cache."""
    settings = {**settings, "steps": 1, "seconds": None}

    def run() -> Trial:
        start = time.perf_counter()
        version.call(_TRAIN, **settings, seed=0)
        return {"seconds": time.perf_counter() - start}

    def measure() -> list[Trial]:
        if first:
            shutil.rmtree(version.cache, ignore_errors=True)
        cold, compiled = version.watch_cache(run)
        return [
            {"seconds": cold["seconds"] - run()["seconds"] if compiled else 0, "first_run": cold["seconds"]}
        ]

    return Side(name, settings, measure)


def _compilation() -> Case:
    """Sides are measured in this order, so each further model meets the cache that those before it left."""
    present = _compiling("the first model", PRESENT, _MLP, first=True)
    release = _compiling("the first model, release", RELEASE, _MLP, first=True)
    further = {
        "then a GRU": _GRU,
        "then an image": _IMAGE,
        "then `layer_norm=True`": _MLP | {"model": speed.MLP | {"layer_norm": True}},
    }
    goals = [Goal(_compiling(name, PRESENT, each), quantity="seconds") for name, each in further.items()]
    return Case("compilation", [Goal(present, release, quantity="seconds"), *goals])


CASES = {
    "compilation": _compilation(),  # First, since it leaves the caches warm.
    **{
        name: _rates(case)
        for name, case in speed.CASES.items()
        if not case.extra and all(goal.quantity == "rate" for goal in case.goals)
    },
    "command": _commands(),
    "memory": _memory(),
    "pong": _pong(),
    "gru": _pair(f"{speed.CARTPOLE}, memory of 64", {"PPO with a GRU": _GRU, "with an LSTM": _LSTM}),
    "image": _pair(
        "a synthetic image",
        {
            "PPO on it beside a vector": _IMAGE | {"env": "benchmarks.release.envs:ImageAndVector"},
            "on the image alone": _IMAGE,
        },
    ),
    "flops": _flops(),
}
