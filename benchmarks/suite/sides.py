"""One run of a task by each side, with its default PPO. The suite's own interpreter runs these."""

from typing import Any

from benchmarks.suite.tasks import TASKS, Tally

_LAST = 0.9
"""A run's score is the mean return of the episodes that end after this share of it."""
_RANDOM_STEPS = 100_000
"""A hundred of the longest episodes: with ten, a few lucky catches of a ball move the zero of the scale."""


def sounder(task: str, seed: int, broken: dict[str, Any] | None = None) -> dict[str, Any]:
    """`broken` are settings under which it should not learn."""
    import sounder

    tally, model = Tally(task), sounder.Model(memory="lstm") if TASKS[task].memory else None
    algo, steps = sounder.PPO(**broken or {}), TASKS[task].steps
    try:
        run = sounder.train(tally.make, algo, steps=steps, model=model, seed=seed, workers=1, progress=False)
    except sounder.SounderError as error:
        if not broken:
            raise
        findings = [str(error)]  # A run that diverges stops, and says why.
    else:
        findings = [finding.code for finding in run.findings]
    return {"return": tally.mean_return(_LAST), "findings": findings}


def sb3(task: str, seed: int) -> dict[str, Any]:
    """It takes neither text nor images this small, so it gets observations flat, and MiniGrid's without the mission."""
    import torch
    from gymnasium import wrappers
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    env = (tally := Tally(task, mission=False)).make()
    kind, policy = (RecurrentPPO, "MlpLstmPolicy") if TASKS[task].memory else (PPO, "MlpPolicy")
    flat = wrappers.DtypeObservation(wrappers.FlattenObservation(env), "float32")
    kind(policy, flat, seed=seed, device="cpu").learn(TASKS[task].steps)
    return {"return": tally.mean_return(_LAST)}


def random(task: str, seed: int) -> dict[str, Any]:
    env = (tally := Tally(task)).make()
    env.reset(seed=seed)
    env.action_space.seed(seed)
    for _ in range(_RANDOM_STEPS):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return {"return": tally.mean_return(0)}
