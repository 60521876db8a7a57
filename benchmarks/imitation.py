"""Does PPO keep what a student has learnt from a trained Hopper agent? python -m benchmarks.imitation.

The student imitates for the default 20,000 steps, and default PPO goes on from it. Each score is of 20 greedy episodes,
as a share of the teacher's.
"""

import sounder
from benchmarks import harness

_ENV, _SEEDS, _EPISODES = "Hopper-v5", (0, 1, 2), 20
_TEACHER = {"steps": 1_000_000, "seed": 4}
_STEPS, _EVERY = 60_000, 6_144


def _score(agent: sounder.Agent) -> float:
    return sounder.evaluate(agent, _ENV, episodes=_EPISODES, seed=10_000).mean


def table() -> str:
    case = harness.load("imitation").get(_ENV, {"seeds": {}})
    rows = [
        [
            seed,
            f"{case['teacher']:,.0f}",
            *(f"{x / case['teacher']:.0%}" for x in (scores[0], min(scores[1:]), scores[-1])),
        ]
        for seed, scores in case["seeds"].items()
    ]
    return harness.table(
        ["seed", "teacher", "student", f"PPO's worst in {_STEPS:,} steps", "PPO's last"], rows
    )


def main() -> None:
    quiet = {"workers": 1, "progress": False}
    teacher, seeds = sounder.train(_ENV, "ppo", **_TEACHER, **quiet).agent, {}
    for seed in _SEEDS:
        student = sounder.imitate(_ENV, teacher, seed=seed, **quiet).agent
        watched = {"eval_every": _EVERY, "eval_episodes": _EPISODES}
        run = sounder.train(_ENV, "ppo", init=student, steps=_STEPS, seed=seed, **watched, **quiet)
        seeds[seed] = [
            round(x)
            for x in (_score(student), *(row["eval_return"] for row in run.metrics if "eval_return" in row))
        ]
    harness.save("imitation", _ENV, {"teacher": round(_score(teacher)), "seeds": seeds})
    print(table())


if __name__ == "__main__":
    main()
