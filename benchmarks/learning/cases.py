"""Every case of the learning benchmark: a `sounder train` command, its seeds and its goal."""

import itertools
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """`score` is "return" (the final window of training episodes), or of greedy `episodes`: "evaluation" or "success".

    The `goal` is for the `summary` of the seeds' scores: "mean", "median", "worst" or "second worst".
    """

    suite: str
    algo: str
    env: str
    flags: str
    goal: float | None
    seeds: tuple[int, ...]
    summary: str = "median"
    score: str = "return"
    variant: str = ""
    episodes: int = 100

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.algo}/{self.env}{self.variant}"

    @property
    def command(self) -> str:
        return f"sounder train {self.algo} {self.env} {self.flags}"

    def flag(self, name: str) -> str | None:
        """Return the value that the command gives to `--name`, if it has that flag."""
        return dict(itertools.pairwise(self.flags.split())).get(f"--{name}")


def _workers(algo: str) -> int:
    """A central learner's result does not depend on the number of workers, so it gets the cheapest."""
    return 1 if algo in ("ppo", "a2c", "trpo", "reinforce") else 2


def _classic() -> list[Case]:
    five, cases = tuple(range(5)), []
    for algo, workers, steps in (("a3c", "--workers 2", "600k"), ("ppo", "--workers 1", "200k")):
        cases += [
            Case("classic", algo, "CartPole-v1", f"--steps 1M --target 475 {workers}", 475, five, "worst"),
            Case(
                "classic", algo, "Pendulum-v1", f"--steps {steps} {workers}", -200, five, score="evaluation"
            ),
            Case("classic", algo, "Acrobot-v1", f"--steps 100k {workers}", -100, five, score="evaluation"),
        ]
    cases.append(
        Case(
            "classic",
            "nstep-q",
            "CartPole-v1",
            "--steps 600k --workers 2",
            475,
            five,
            "second worst",
            "evaluation",
        )
    )
    tasks = {"CartPole-v1": 475, "Pendulum-v1": -200}
    for algo in ("a2c", "dppo", "trpo", "reinforce", "impala", "appo"):
        for env, goal in list(tasks.items())[: 1 if algo == "reinforce" else 2]:
            flags = f"--steps 2M --target {goal} --workers {_workers(algo)}"
            cases.append(Case("classic", algo, env, flags, goal, five))
            if algo in ("impala", "appo"):
                cases.append(Case("ray", algo, env, f"{flags} --backend ray", goal, five))
    return cases


def _memory() -> list[Case]:
    three, recall = (0, 1, 2), "benchmarks/learning/envs.py:Recall"
    hidden = "benchmarks/learning/envs.py:blind_cartpole"
    cases = [Case("memory", "ppo", hidden, "--memory lstm --steps 1M --target 450 --workers 1", 450, three)]
    for algo in ("a3c", "nstep-q", "a2c", "ppo", "dppo", "trpo", "reinforce", "impala", "appo"):
        stop = "--steps 1M" if algo == "nstep-q" else "--steps 1M --target 0.97 --target-window 500"
        cases.append(
            Case("memory", algo, recall, f"--memory lstm {stop} --workers 1", 0.95, (0,), score="evaluation")
        )
        cases.append(
            Case(
                "memory",
                algo,
                recall,
                "--steps 100k --workers 1",
                None,
                (0,),
                "median",
                "evaluation",
                " (none)",
            )
        )
    mixed = "benchmarks/learning/envs.py:MixedRecall"
    for algo in ("a3c", "a2c", "ppo", "dppo", "trpo", "reinforce", "impala", "appo", "sac"):
        for memory in ("lstm", "gru"):
            flags = f"--memory {memory} --steps 300k --target 0.97 --target-window 500 --workers 1"
            seeds = (0,) if algo == "sac" else three
            cases.append(Case("memory", algo, mixed, flags, 0.95, seeds, "worst", variant=f" ({memory})"))
    return cases


def _sparse() -> list[Case]:
    unlock = "minigrid:MiniGrid-Unlock-v0"
    return [Case("sparse", "ppo", unlock, "--steps 300k --workers 1", 0.9, tuple(range(5)), "mean")]


def _mujoco() -> list[Case]:
    envs = ("InvertedPendulum-v5", "InvertedDoublePendulum-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
    goals = {
        "dppo": (980, 8500, 4000, 2200, 2700),
        "trpo": (950, None, 3000, 2000, None),
    }
    whole, five, three = "--steps 1M --workers 1", tuple(range(5)), (0, 1, 2)
    quick = {
        "InvertedDoublePendulum": 8800,
        "HalfCheetah": 5300,
        "Hopper": 2600,
        "Walker2d": 3600,
        "Swimmer": 100,
    }
    cases = [
        Case("mujoco", "ppo", "InvertedPendulum-v5", f"{whole} --target 980", 980, three, "mean"),
        *(Case("mujoco", "ppo", f"{env}-v5", whole, goal, five, "mean") for env, goal in quick.items()),
        Case("mujoco", "ppo", "Ant-v5", whole, 3000, three, "mean"),
        Case("mujoco", "ppo", "Humanoid-v5", whole, 1500, three, "mean"),
        Case(
            "mujoco",
            "ppo",
            "Humanoid-v5",
            f"{whole} --hidden 512,512",
            1500,
            three,
            "mean",
            variant=" (wide)",
        ),
    ]
    for algo, row in goals.items():
        for env, goal in zip(envs, row, strict=True):
            flags = f"--steps 1M --workers {_workers(algo)}" + f" --target {goal}" * ("Pendulum" in env)
            seeds = (3, 4, 5) if algo == "dppo" else three
            cases += [Case("mujoco", algo, env, flags, goal, seeds, "mean")] * (goal is not None)
    return cases


def _atari() -> list[Case]:
    pong, stop = "PongNoFrameskip-v4", "--workers 2 --target 18 --target-window 20"
    return [
        Case("atari", "a3c", pong, f"--config atari-a3c {stop}", 18, (2,)),
        Case(
            "atari",
            "a3c",
            pong,
            "--config atari-a3c --workers 2 --seconds 15",
            None,
            (0,),
            variant=" (speed)",
        ),
        Case("atari", "appo", pong, f"--config atari-appo {stop}", 18, (9, 10, 11)),
        Case(
            "atari",
            "appo",
            "BreakoutNoFrameskip-v4",
            "--config atari-appo --seconds 300 --workers 2 --target-window 20",
            None,
            (1,),
        ),
    ]


def _replay() -> list[Case]:
    def case(
        algo: str, env: str, flags: str, goal: float | None, seeds: int, summary: str, **more: Any
    ) -> Case:
        more = {"score": "evaluation"} | more
        return Case(
            "replay", algo, env, f"--steps {flags} --workers 1", goal, tuple(range(seeds)), summary, **more
        )

    robots = {
        "HalfCheetah-v5": 7500,
        "Hopper-v5": 2500,
        "Walker2d-v5": 3500,
        "Ant-v5": 2000,
        "Humanoid-v5": 1800,
    }
    control = {"cartpole-swingup": 850, "finger-spin": 800, "cheetah-run": 550, "walker-walk": 930}
    robots |= {f"shimmy:dm_control/{task}-v0": goal for task, goal in control.items()}
    classic = {
        "CartPole-v1": ("100k", 475),
        "LunarLander-v3": ("300k", 200),
        "MountainCar-v0": ("200k", -120),
    }
    goals = "benchmarks/learning/envs.py:"
    return [
        *(case(algo, "Pendulum-v1", "20k", -170, 5, "worst") for algo in ("sac", "td3")),
        *(case("sac", env, "100k", goal, 3, "mean", episodes=20) for env, goal in robots.items()),
        *(case("dqn", env, steps, goal, 5, "median") for env, (steps, goal) in classic.items()),
        *(
            case(algo, goals + game, "300k", None, 3, "mean")
            for game in ("breakout", "asterix", "space_invaders")
            for algo in ("dqn", "ppo")
        ),
        case("dqn", f"{goals}FlipBits", "60k --hindsight", 0.95, 5, "mean", score="success"),
        case("sac", f"{goals}Reach", "30k --hindsight", 0.95, 3, "mean", score="success"),
    ]


CASES = {case.name: case for case in (*_classic(), *_memory(), *_sparse(), *_mujoco(), *_atari(), *_replay())}
