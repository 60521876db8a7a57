"""Every case of the benchmark of own training loops. Both sides of a row run the same file."""

from typing import Any

from benchmarks import harness
from benchmarks.speed import sides
from benchmarks.speed.sides import Side
from benchmarks.speed.table import Case, Goal


def _side(name: str, function: str, learns: float | None, **settings: Any) -> Side:
    def trial(seed: int) -> sides.Trial:
        variables = sides.VARIABLES | {"OMP_NUM_THREADS": "1"}
        return harness.call(f"benchmarks.loops.trials:{function}", settings | {"seed": seed}, env=variables)

    return Side(
        name, settings, lambda: map(trial, range(sides.TRIALS)), ours=settings["compiled"], learns=learns
    )


def _case(
    title: str, function: str, target: float, quantity: str, learns: float | None = None, **settings: Any
) -> Case:
    ours, eager = (
        _side(name, function, learns, compiled=compiled, **settings)
        for name, compiled in (("`sounder.compile`", True), ("eager PyTorch", False))
    )
    return Case(title, [Goal(ours, eager, target, quantity)])


CASES = {
    "minibatch": _case("one PPO minibatch of 64, 64 × 64", "minibatch", 10, "seconds_per_call"),
    "ppo": _case(
        "`single_file_ppo.py`, 200,000 steps",
        "example",
        4,
        "seconds",
        475,
        file="single_file_ppo",
        steps=200_000,
    ),
    "sac": _case(
        "`single_file_sac.py`, 15,000 steps",
        "example",
        6,
        "seconds",
        -250,
        file="single_file_sac",
        steps=15_000,
    ),
    "a3c": _case("`hand_written_a3c.py`, 300,000 steps", "a3c", 3, "seconds", 475, steps=150_000),
}
