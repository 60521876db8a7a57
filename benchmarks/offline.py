"""Learning from logs, against cloning and d3rlpy: python -m benchmarks.offline [CASE ...].

The cases are `lander`, `mujoco`, `d3rlpy`, `fine-tuning` and `time`. They need Box2D and MuJoCo, as .peers/suite has.
The logs are made once, and kept in build/offline. `time` needs none of them, and an idle machine.

The landers' logs have 100 episodes, and get the default 20,000 updates. The discrete one has 50 each from two PPO
agents, stopped at returns of 250 and -100. The continuous one has 50 from Gymnasium's controller, and 50 from the same
with its gains on the speeds times 0.4. A score is of 100 greedy episodes, or of 10 on MuJoCo.

On MuJoCo, "medium" is 100,000 steps of a half-trained SAC's drawn actions, and "replay" is its buffer. Every side takes
3,000 updates. d3rlpy has two layers of 256, minibatches of 256, its scalers and a cosine schedule, and for so short a
run rates of 0.001 and a `tau` of 0.02. It was not tuned further. The greedy clone of HalfCheetah often stands still at
the start, so its score understates what it has learnt.

Fine-tuning goes on from those agents for 20,000 steps, with `init` and `data`, and is evaluated on 10 episodes every
2,000. The first and the last score are of the same episodes. No run goes past the end of the trust region. That was
tightened after Hopper had collapsed on these seeds. DQN's, and the cap on IQL's weights, were tuned on other seeds
after they had failed on these.

The time is that of 1,000 updates of IQL with minibatches of 256, on two cores, as the median of three. Sounder's
includes setting up the run.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import sounder
from benchmarks import harness

_FOLDER = harness.ROOT / "build" / "offline"
_SEEDS, _QUIET = (0, 1, 2), {"workers": 1, "progress": False}
_LANDER, _THROTTLED = "LunarLander-v3", "LunarLanderContinuous-v3"
_HALF_TRAINED = {"Hopper-v5": 1500, "HalfCheetah-v5": 3500, "Walker2d-v5": 1700}
"""SAC is stopped at its first evaluation above these returns."""
_LANDERS = [(_LANDER, "agents"), (_THROTTLED, "controllers")]
_MUJOCO = [(env, kind) for env in _HALF_TRAINED for kind in ("medium", "replay")]
_LOGGED_STEPS, _FEW_UPDATES = 100_000, 3_000
_D3RLPY = {
    "expectile": 0.7,
    "weight_temp": 3.0,
    "tau": 0.02,
    "actor_learning_rate": 1e-3,
    "critic_learning_rate": 1e-3,
}
_WIDTHS, _TIMED_UPDATES = (256, 64), 1000
_FINE_TUNED = [
    (_THROTTLED, "controllers", "iql", "sac"),
    ("Walker2d-v5", "medium", "iql", "sac"),
    ("HalfCheetah-v5", "replay", "td3+bc", "td3"),
    ("Hopper-v5", "medium", "iql", "sac"),
    (_LANDER, "agents", "iql", "sac"),
    (_LANDER, "agents", "iql", "dqn"),
]
_FINE_STEPS, _EVERY = 20_000, 2_000


def _score(player: Any, env: str) -> float:
    return round(
        sounder.evaluate(player, env, episodes=10 if env in _HALF_TRAINED else 100, seed=10_000).mean, 1
    )


def _half_trained(env: str) -> Path:
    def stop_half_way(update: sounder.Update) -> None:
        if update.steps % _EVERY < 32 and update.metrics.get("eval_return", 0) >= _HALF_TRAINED[env]:
            update.stop()

    if not (out := _FOLDER / env).exists():
        watched = {"eval_every": _EVERY, "eval_episodes": 5, "on_update": stop_half_way}
        sounder.train(env, "sac", steps=150_000, out=out, **watched, **_QUIET)
    return out


def _flat(*logs: sounder.Dataset) -> dict[str, np.ndarray]:
    """Return logs end to end, as D4RL's arrays."""
    parts = [part for log in logs for part in log._encoded(log._interface)]
    lengths, terminated = (
        np.concatenate([vars(x)[name] for x in parts]) for name in ("lengths", "terminated")
    )
    terminals, timeouts = np.zeros((2, lengths.sum()), bool)
    terminals[lengths.cumsum() - 1], timeouts[lengths.cumsum() - 1] = terminated, ~terminated
    columns = {name: np.concatenate([getattr(log, name) for log in logs]) for name in ("actions", "rewards")}
    observations = np.concatenate([log.observations for log in logs]).astype(np.float32)
    return columns | {"observations": observations, "terminals": terminals, "timeouts": timeouts}


def _controller(damping: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return Gymnasium's own controller for the lander, with its gains on the three speeds multiplied by `damping`."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env, gains = gymnasium.make(_THROTTLED), np.array([1, 1, damping, damping, 1, damping, 1, 1])
    return lambda observation: heuristic(env, gains * observation)


def _log_file(env: str, kind: str) -> Path:
    """Return a log that both libraries read. Each agent in it drew its actions, as it did in training."""
    if not (path := _FOLDER / f"{env}-{kind}.npz").exists():
        if kind == "agents":
            agents = [sounder.train(env, "ppo", target=x, steps="1M", **_QUIET).agent for x in (250, -100)]
            logs = [sounder.record(x, env, episodes=50, seed=0, deterministic=False) for x in agents]
        elif kind == "controllers":
            logs = [
                sounder.record(_controller(x), env, episodes=50, seed=50 * n) for n, x in enumerate((1, 0.4))
            ]
        elif kind == "medium":
            agent = sounder.load(_half_trained(env))
            logs = [sounder.record(agent, env, steps=_LOGGED_STEPS, seed=0, deterministic=False)]
        else:
            logs = [sounder.Dataset(_half_trained(env))]
        _FOLDER.mkdir(parents=True, exist_ok=True)
        np.savez(path, **_flat(*logs))
    return path


def _log(env: str, kind: str) -> sounder.Dataset:
    return sounder.Dataset(_log_file(env, kind), action_space=gymnasium.make(env).action_space)


@functools.cache
def _agent(env: str, kind: str, algo: str, seed: int) -> sounder.Agent:
    steps = _FEW_UPDATES if env in _HALF_TRAINED else None
    return sounder.train(_log(env, kind), algo, steps=steps, seed=seed, **_QUIET).agent


def _scores(env: str, kind: str, *algorithms: str) -> dict[str, list[float]]:
    return {algo: [_score(_agent(env, kind, algo, seed), env) for seed in _SEEDS] for algo in algorithms}


def lander() -> None:
    for env, kind in _LANDERS:
        good, bad = (round(half.mean(), 1) for half in np.split(_log(env, kind).returns, 2))
        harness.save("offline", f"{env} {kind}", {"good": good, "bad": bad} | _scores(env, kind, "bc", "iql"))


def mujoco() -> None:
    for env, kind in _MUJOCO:
        log, teacher = _log(env, kind), _score(sounder.load(_half_trained(env)), env)
        result = {
            "steps": len(log),
            "log": round(log.returns.mean(), 1),
            "teacher": teacher,
            "updates": _FEW_UPDATES,
        }
        harness.save("offline", f"{env} {kind}", result | _scores(env, kind, "bc", "iql", "td3+bc"))


def _peer(log: Path, updates: int, seed: int, width: int, threads: int, policy: Path | None = None) -> dict:
    arguments = {"log": str(log), "updates": updates, "seed": seed, "width": width, "threads": threads}
    arguments |= {"policy": policy and str(policy)} | _D3RLPY
    return harness.call(
        "benchmarks.peers.d3:iql", arguments, python=harness.peer_python("d3rlpy"), timeout=1800
    )


def _peer_score(env: str, kind: str, seed: int) -> float:
    import torch

    with tempfile.TemporaryDirectory() as folder:
        _peer(_log_file(env, kind), _FEW_UPDATES, seed, 256, 1, path := Path(folder) / "policy.pt")
        policy = torch.jit.load(path)
    return _score(lambda x: policy(torch.as_tensor(x, dtype=torch.float32)[None])[0].detach().numpy(), env)


def d3rlpy() -> None:
    for env, kind in _MUJOCO:
        scores = [_peer_score(env, kind, seed) for seed in _SEEDS]
        harness.save("offline", f"{env} {kind} d3rlpy", {"iql": scores}, peers=["d3rlpy"])


def fine_tuning() -> None:
    for env, kind, offline, online in _FINE_TUNED:
        seeds = {}
        for seed in _SEEDS:
            agent, watched = _agent(env, kind, offline, seed), {"eval_every": _EVERY, "eval_episodes": 10}
            run = sounder.train(
                env,
                online,
                init=agent,
                data=_log(env, kind),
                steps=_FINE_STEPS,
                seed=seed,
                **watched,
                **_QUIET,
            )
            on_the_way = [round(row["eval_return"], 1) for row in run.metrics if "eval_return" in row]
            seeds[seed] = [_score(agent, env), *on_the_way, _score(run.agent, env)]
        result = {"algorithms": [offline, online], "random": _score("random", env), "seeds": seeds}
        harness.save("offline", f"{env} {kind} {offline} {online}", result)


def timing() -> None:
    """Time IQL's updates on two cores, after a first run that has compiled and loaded all that they need."""
    with tempfile.TemporaryDirectory() as folder:
        log = sounder.record("random", "HalfCheetah-v5", steps=20_000, seed=0)
        np.savez(path := Path(folder) / "log.npz", **_flat(log))
        for width in _WIDTHS:
            settings = {"model": sounder.Model(hidden=(width, width)), "progress": False}
            ours, theirs = [], []
            sounder.train(log, "iql", steps=100, **settings)
            for seed in _SEEDS:
                started = time.perf_counter()
                sounder.train(log, sounder.IQL(minibatch=256), steps=_TIMED_UPDATES, seed=seed, **settings)
                ours.append(round(time.perf_counter() - started, 3))
                theirs.append(round(_peer(path, _TIMED_UPDATES, seed, width, 2)["seconds"], 3))
            result = {"updates": _TIMED_UPDATES, "sounder": ours, "d3rlpy": theirs}
            harness.save("offline", f"time {width}", result, peers=["d3rlpy"])


def lander_table() -> str:
    results, rows = harness.load("offline"), []
    for env, kind in _LANDERS:
        if case := results.get(f"{env} {kind}"):
            halves = (f"{case[half]:.0f}" for half in ("good", "bad"))
            rows.append([env, f"two {kind}", *halves, *(harness.spread(case[x]) for x in ("bc", "iql"))])
    return harness.table(["task", "log of", "good half", "bad half", "cloning", "IQL"], rows)


def mujoco_table() -> str:
    results, rows = harness.load("offline"), []
    for env, kind in _MUJOCO:
        if (case := results.get(f"{env} {kind}")) and (peer := results.get(f"{env} {kind} d3rlpy")):
            scores = case["bc"], case["iql"], case["td3+bc"], peer["iql"]
            rows.append([f"{env}, {kind}", f"{case['log']:,.0f}", *map(harness.spread, scores)])
    return harness.table(["log", "its return", "cloning", "IQL", "TD3+BC", "d3rlpy's IQL"], rows)


def fine_tuning_table() -> str:
    """Return the table of fine-tuning. A share is of the offline agent's gain over random play, for each seed."""
    results, rows = harness.load("offline"), []
    for env, kind, offline, online in _FINE_TUNED:
        if case := results.get(f"{env} {kind} {offline} {online}"):
            curves, floor = case["seeds"].values(), case["random"]
            worst = ", ".join(f"{(min(x[1:]) - floor) / (x[0] - floor):.0%}" for x in curves)
            first, last = (harness.spread([x[n] for x in curves]) for n in (0, -1))
            rows.append([env, kind, f"{offline}, {online}", first, worst, last])
    return harness.table(
        ["task", "log", "algorithms", "offline", "worst share", f"after {_FINE_STEPS:,} steps"], rows
    )


def time_table() -> str:
    results, rows = harness.load("offline"), []
    for width in _WIDTHS:
        if case := results.get(f"time {width}"):
            ours, theirs = (
                1000 * statistics.median(case[x]) / case["updates"] for x in ("sounder", "d3rlpy")
            )
            rows.append([width, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}×"])
    return harness.table(["width", "Sounder, ms an update", "d3rlpy", "faster by"], rows)


_CASES: dict[str, Callable[[], None]] = {
    "lander": lander,
    "mujoco": mujoco,
    "d3rlpy": d3rlpy,
    "fine-tuning": fine_tuning,
    "time": timing,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(_CASES))
    for case in parser.parse_args().cases:
        _CASES[case]()
    print(lander_table(), mujoco_table(), fine_tuning_table(), time_table(), sep="\n\n")


if __name__ == "__main__":
    main()
