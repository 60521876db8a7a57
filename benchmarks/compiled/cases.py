"""Every case of the benchmark of compiled environments. The sides of a row have the same network and settings."""

from collections.abc import Iterator
from typing import Any

from benchmarks import harness
from benchmarks.speed import cases as speed
from benchmarks.speed import sides
from benchmarks.speed.envs import NUMPY_VECTOR
from benchmarks.speed.sides import Side, Trial
from benchmarks.speed.table import Case, Goal

_TRIALS = "benchmarks.compiled.trials"
_CARTPOLE, _INVENTORY = "sounder/CartPole-v0", "sounder/Inventory-v0"


def _repeated(name: str, function: str, /, **settings: Any) -> Side:
    def measure() -> Iterator[Trial]:
        for _ in range(sides.TRIALS):
            result = harness.call(function, settings, env=sides.VARIABLES)
            yield result if isinstance(result, dict) else {"rate": result}

    return Side(name, settings, measure, ours=function.startswith(_TRIALS))


def _stepping() -> Case:
    settings = {"envs": 1024, "seconds": 1}
    ours = _repeated("compiled", f"{_TRIALS}:step_only", env=_CARTPOLE, **settings)
    theirs = _repeated(
        "`SyncVectorEnv`", "benchmarks.speed.envs:step_only", name=speed.CARTPOLE, start=0, **settings
    )
    return Case("stepping 1,024 CartPoles, one core", [Goal(ours, theirs, 100)])


def _against_numpy(algo: str, settings: dict[str, Any], target: float | None, **options: Any) -> Case:
    compiled, numpy = (
        sides.sounder(
            name, env=env, algo=algo, settings=settings, model=speed.MLP, learns=speed.SOLVED, **options
        )
        for name, env in ((algo, _CARTPOLE), ("on Gymnasium's NumPy vector", NUMPY_VECTOR))
    )
    title = f"CartPole, {options['envs']} environments, rollout {settings['rollout']}"
    return Case(title, [Goal(compiled, numpy, target)])


def _rejax(name: str, cores: int, settings: dict[str, Any]) -> Side:
    def trial(seed: int) -> Trial:
        python, arguments = harness.peer_python("rejax"), {"settings": settings, "cores": cores, "seed": seed}
        variables = sides.VARIABLES | {"JAX_COMPILATION_CACHE_DIR": str(harness.PEERS / "rejax" / "cache")}
        return harness.call("benchmarks.peers.rejax_ppo:train", arguments, python=python, env=variables)

    return Side(name, settings | {"cores": cores}, lambda: map(trial, range(sides.TRIALS)), peer="rejax")


def _against_rejax(envs: int = 64, rollout: int = 128, epochs: int = 4, minibatch: int = 512) -> Case:
    """XLA is faster here on one core than on two, so the target is against that."""
    lr, steps, entropy = 1e-3, 1_000_000, 0.01
    settings = {"rollout": rollout, "epochs": epochs, "minibatch": minibatch, "lr": lr, "entropy": entropy}
    ours = sides.sounder(
        "PPO",
        env=_CARTPOLE,
        algo="PPO",
        settings=settings | speed.RAW | {"recompute_advantages": False},
        model=speed.MLP,
        envs=envs,
        workers=2,
        steps=steps,
        learns=speed.SOLVED,
    )
    theirs = {
        "env": "CartPole-v1",
        "agent_kwargs": {"hidden_layer_sizes": speed.MLP["hidden"], "activation": speed.MLP["activation"]},
        "num_envs": envs,
        "num_steps": rollout,
        "num_epochs": epochs,
        "num_minibatches": envs * rollout // minibatch,
        "learning_rate": lr,
        "ent_coef": entropy,
        "total_timesteps": steps,
    } | speed.RAW
    one, two = _rejax("rejax on gymnax, held to one core", 1, theirs), _rejax("rejax on gymnax", 2, theirs)
    title = f"CartPole, {envs} environments, rollout {rollout}, {epochs} epochs, minibatch {minibatch}"
    return Case(title, [Goal(ours, one, 3), Goal(ours, two)])


def _inventory(target: int = 11_000) -> Case:
    compiled, python = (
        sides.sounder(
            name, env=env, algo="PPO", settings={}, model=None, compiled=None, steps=1_000_000, target=target
        )
        for name, env in (("PPO", _INVENTORY), ("the same class as Python", f"{_TRIALS}:inventory_as_python"))
    )
    return Case(f"Inventory, default settings, time to {target:,}", [Goal(compiled, python, 8, "seconds")])


def _compiling() -> Case:
    cold, warm = (
        _repeated(name, f"{_TRIALS}:opening", env=_INVENTORY, cold=cold)
        for name, cold in (("first compilation", True), ("with a warm cache", False))
    )
    goals = [Goal(side, target=limit, quantity="process_seconds") for side, limit in ((cold, 8), (warm, 0.5))]
    return Case("opening Inventory", goals)


CASES = {
    "stepping": _stepping(),
    "a2c": _against_numpy("A2C", {"rollout": 32}, 1.5, envs=64, workers=1, steps=2_000_000),
    "impala": _against_numpy("IMPALA", {"rollout": 32}, 1.5, envs=64, workers=2, steps=2_000_000),
    "a3c": _against_numpy(
        "A3C", {"rollout": 5, "envs_per_update": 256}, 1.5, envs=512, workers=2, steps=4_000_000
    ),
    "ppo": _against_rejax(),
    "inventory": _inventory(),
    "compiling": _compiling(),
}
