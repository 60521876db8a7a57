"""Training return against time, for Sounder's PPO and Stable-Baselines3's: python -m benchmarks.race

Each run has one core and a fresh process, and two run at a time. The clock starts after imports and a short run that
loads the kernels, so it includes making the environments and the network. One wrapper records both sides' episodes.
"""

import argparse
import functools
import os
import queue
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import harness
from benchmarks.speed.cases import CARTPOLE, CHEETAH, ONE_THREAD, SB3_BEST_ROUTE

SECONDS = {CHEETAH: 24, CARTPOLE: 5}
SEEDS = range(3)
WINDOW = 20
"""A point of a curve is the mean return of this many latest episodes."""
POINTS = 100

SOUNDER, DEFAULTS, TUNED = "Sounder, defaults", "Stable-Baselines3, defaults", "Stable-Baselines3, tuned"
COLOURS = {SOUNDER: "C0", TUNED: "C1", DEFAULTS: "C7"}

# The default batch of 2,048 steps comes from 8 environments, which is faster than from one.
_SB3_DEFAULTS = {"envs": 8, "settings": {"n_steps": 256}}
SB3 = {
    (CARTPOLE, DEFAULTS): _SB3_DEFAULTS,
    (CARTPOLE, TUNED): {key: SB3_BEST_ROUTE.settings[key] for key in ("envs", "settings")},
    (CHEETAH, DEFAULTS): _SB3_DEFAULTS | {"normalize": True},
    # The RL Zoo's recipe. It too has its batch, of 512 steps, from 8 environments.
    (CHEETAH, TUNED): {
        "envs": 8,
        "normalize": True,
        "settings": {
            "n_steps": 64,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.92,
            "learning_rate": 2.0633e-5,
            "clip_range": 0.1,
            "ent_coef": 0.000401762,
            "vf_coef": 0.58096,
            "max_grad_norm": 0.8,
        },
        "policy": {"net_arch": [256, 256], "activation_fn": "ReLU", "log_std_init": -2, "ortho_init": False},
    },
}


class Recorded(gym.Wrapper):
    """An environment that appends the time and the return of each episode to `episodes`."""

    def __init__(self, task: str, episodes: list[tuple[float, float]]) -> None:
        super().__init__(gym.make(task))
        self._episodes, self._total = episodes, 0.0

    def reset(self, **options: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self._total += float(reward)
        if terminated or truncated:
            self._episodes.append((time.perf_counter(), self._total))
        return result


def _sounder(make: Any, seconds: float, seed: int) -> int:
    import sounder

    return sounder.train(make, "ppo", seconds=seconds, seed=seed, workers=1, progress=False).steps


def _sb3(
    make: Any,
    seconds: float,
    seed: int,
    envs: int,
    settings: dict[str, Any],
    normalize: bool = False,
    policy: dict[str, Any] | None = None,
) -> int:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    from benchmarks.peers.sb3 import FUSED

    end = time.perf_counter() + seconds
    torch.distributions.Distribution.set_default_validate_args(False)
    vector = DummyVecEnv([make] * envs)
    if normalize:
        vector = VecNormalize(vector, gamma=settings.get("gamma", 0.99))
    options = FUSED | (policy or {})
    options["activation_fn"] = getattr(torch.nn, options.get("activation_fn", "Tanh"))
    model = PPO("MlpPolicy", vector, policy_kwargs=options, seed=seed, device="cpu", **settings)
    model.learn(10**9, callback=lambda *_: time.perf_counter() < end, log_interval=None)
    return model.num_timesteps


def trial(task: str, side: str, seconds: float, seed: int, core: int) -> dict[str, Any]:
    """Return one run's steps, and its curve at POINTS even times. A point is None until an episode has ended."""
    os.sched_setaffinity(0, {core})
    train = _sounder if side == SOUNDER else functools.partial(_sb3, **SB3[task, side])
    episodes: list[tuple[float, float]] = []
    make = functools.partial(Recorded, task, episodes)
    train(make, 0.1, seed)
    episodes.clear()
    start = time.perf_counter()
    steps = train(make, seconds, seed)
    curve = []
    for moment in _times(seconds):
        latest = [total for ended, total in episodes if ended - start <= moment][-WINDOW:]
        curve.append(round(float(np.mean(latest)), 1) if latest else None)
    return {"seed": seed, "steps": steps, "returns": curve}


def _times(seconds: float) -> np.ndarray:
    return np.linspace(0, seconds, POINTS + 1)[1:]


def measure() -> None:
    cores: queue.Queue[int] = queue.Queue()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        cores.put(core)

    def on_a_free_core(task: str, side: str, seed: int) -> dict[str, Any]:
        core = cores.get()
        try:
            arguments = {"task": task, "side": side, "seconds": SECONDS[task], "seed": seed, "core": core}
            return harness.call("benchmarks.race:trial", arguments, env=ONE_THREAD)
        finally:
            cores.put(core)

    with ThreadPoolExecutor(cores.qsize()) as pool:
        runs = {
            (task, side, seed): pool.submit(on_a_free_core, task, side, seed)
            for task in SECONDS
            for seed in SEEDS
            for side in COLOURS
        }
    for task, seconds in SECONDS.items():
        sides = {
            side: {"settings": SB3.get((task, side)), "runs": [runs[task, side, n].result() for n in SEEDS]}
            for side in COLOURS
        }
        peer = {"stable-baselines3": metadata.version("stable-baselines3")}
        harness.save("race", task, {"seconds": seconds, "window": WINDOW, **peer, "sides": sides})


def _curves(result: dict[str, Any], side: str) -> np.ndarray:
    """Return one side's curves as `[seed, time]`, with NaN before the first episode's end."""
    return np.array([run["returns"] for run in result["sides"][side]["runs"]], float)


def draw() -> None:
    """Write docs/images/race.png: each side's mean over the seeds, in a band from the worst seed to the best."""
    from matplotlib.figure import Figure

    results = harness.load("race")
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for panel, (task, result) in zip(figure.subplots(1, len(results)), sorted(results.items()), strict=True):
        times = _times(result["seconds"])
        for side, colour in COLOURS.items():
            curves = _curves(result, side)
            panel.plot(times, curves.mean(0), color=colour, linewidth=2, label=side)
            panel.fill_between(times, curves.min(0), curves.max(0), color=colour, alpha=0.2, linewidth=0)
        panel.set(title=f"PPO on {task}", xlabel="seconds on one core", ylabel="mean training return")
        panel.set_xlim(0, result["seconds"])
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(harness.ROOT / "docs" / "images" / "race.png", dpi=120)


def table() -> str:
    """Return each side's final return, as a mean over the seeds."""
    rows = []
    for task, result in sorted(harness.load("race").items()):
        ends = (_curves(result, side)[:, -1].mean() for side in COLOURS)
        rows.append([task, result["seconds"], *(f"{end:,.0f}" for end in ends)])
    return harness.table(["task", "seconds", *COLOURS], rows) if rows else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draw", action="store_true", help="only draw the stored results")
    if not parser.parse_args().draw:
        measure()
    draw()
    print(table())


if __name__ == "__main__":
    main()
