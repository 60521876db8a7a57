"""Every case of the comparison with the release."""

from collections.abc import Mapping
from typing import Any

from benchmarks.release import sides
from benchmarks.release.sides import TRAIN, calling
from benchmarks.release.versions import PRESENT, RELEASE, Version
from benchmarks.speed import cases as speed
from benchmarks.speed.sides import Side, Trial, command_seconds, train_command
from benchmarks.speed.table import Case, Goal

_SECONDS = 2
_AS_FAST = 0.95


def _brief(side: Side, **changes: Any) -> dict[str, Any]:
    """The settings of a side of the speed benchmark, for a short time in place of its steps."""
    return {**side.settings, "steps": None, "seconds": _SECONDS} | changes


def _rates(case: Case) -> Case:
    goals = []
    for side in case.sides:
        if side.ours:
            goals.append(Goal(*sides.both(side.name, _brief(side), calling(TRAIN, _brief(side))), _AS_FAST))
    return Case(case.title, goals)


def _commands() -> Case:
    command = speed.PPO_COMMAND.settings["command"]

    def train(version: Version, seed: int) -> Trial:
        return train_command(command, seed, version.variables)

    def show_help(version: Version, seed: int) -> Trial:
        return {"process_seconds": command_seconds("--help", variables=version.variables)}

    pairs = (
        sides.both(f"`sounder {command}`", {"command": command}, train),
        sides.both("`sounder --help`", {}, show_help),
    )
    return Case("whole process", [Goal(*pair, _AS_FAST, "process_seconds") for pair in pairs])


def _memory() -> Case:
    side = speed.WORKER_MEMORY
    measure = calling("speed.trials:worker_memory", side.settings)
    return Case("peak memory", [Goal(*sides.both(side.name, side.settings, measure), _AS_FAST, "megabytes")])


def _pong() -> Case:
    settings = {"command": "train appo PongNoFrameskip-v4 --config atari-appo --workers 2", "seconds": 8}
    present, release = sides.both("APPO", settings, calling("release.trials:busy_command", settings))
    goals = [
        Goal(present, release, 1),
        Goal(present, release, quantity="cores"),
        Goal(present, None, 1.8, "cores"),
    ]
    return Case("Pong, the atari-appo recipe", goals)


_MLP = _brief(speed.PPO[speed.CARTPOLE])
_LSTM = _brief(speed.CASES["lstm"].sides[0])
_GRU = _LSTM | {"model": speed.LSTM | {"memory": "gru"}}
_IMAGE = _MLP | {
    "env": "benchmarks.release.envs:Image",
    "model": {"hidden": [256], "activation": "relu"},
    "settings": {"rollout": 64, "minibatch": 256, "epochs": 4},
    "seconds": 3,
}


def _pair(title: str, settings: Mapping[str, Mapping[str, Any]]) -> Case:
    first, second = (sides.present(name, TRAIN, each) for name, each in settings.items())
    return Case(title, [Goal(first, second, 0.8)])


def _flops() -> Case:
    env, hidden, minibatch = "Humanoid-v5", [512, 512], 512
    ours = _MLP | {
        "env": env,
        "model": speed.MLP | {"hidden": hidden},
        "settings": speed.COMMON | speed.NORMALIZED | {"minibatch": minibatch},
        "steps": 8_000,
        "seconds": None,
    }
    theirs = {"env": env, "hidden": hidden, "minibatch": minibatch, "threads": 2, "seconds": _SECONDS}
    goal = Goal(
        sides.present("PPO's learning phase", "release.trials:learning_flops", ours),
        sides.present("`torch.mm`", "release.trials:torch_flops", theirs),
        0.65,
        "flops",
    )
    return Case(f"{env}, 512 × 512, minibatch 512", [goal])


def _compilation() -> Case:
    """Sides are measured in this order, so each further model meets the cache that those before it left."""
    present = sides.compiling("the first model", PRESENT, _MLP, first=True)
    release = sides.compiling("the first model, release", RELEASE, _MLP, first=True)
    further = {
        "then a GRU": _GRU,
        "then an image": _IMAGE,
        "then `layer_norm=True`": _MLP | {"model": speed.MLP | {"layer_norm": True}},
    }
    goals = [Goal(present, release, quantity="seconds"), Goal(present, None, 30, "seconds")]
    goals += [
        Goal(sides.compiling(name, PRESENT, each), None, 1, "compiled_files")
        for name, each in further.items()
    ]
    return Case("compilation", goals)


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
