"""One run of a task of the suite, for a time. The suite's own interpreter runs this, with any release of Sounder."""

import statistics
from typing import Any

from gymnasium.spaces import Discrete

import sounder
from benchmarks.suite.tasks import TASKS, Tally

SECONDS = 60
_STEPS_TO_SCORE, _FEWEST_EPISODES, _MOST_EPISODES = 6000, 10, 100


def run(task: str, algo: str, seed: int, workers: int | None) -> dict[str, Any]:
    """`algo` may be "replay", for DQN or SAC as the actions require."""
    make, model = Tally(task).make, sounder.Model(memory="lstm") if TASKS[task].memory else None
    if algo == "replay":
        algo = "dqn" if isinstance(make().action_space, Discrete) else "sac"
    result = sounder.train(
        make, algo, seconds=SECONDS, model=model, seed=seed, workers=workers, progress=False
    )
    first = sounder.evaluate(result.agent, make, episodes=_FEWEST_EPISODES, seed=10_000)
    more = min(int(_STEPS_TO_SCORE / statistics.fmean(first.lengths)), _MOST_EPISODES) - _FEWEST_EPISODES
    others = sounder.evaluate(result.agent, make, episodes=more, seed=20_000).returns if more > 0 else []
    return {
        "return": statistics.fmean(first.returns + others),
        "steps": result.steps,
        "seconds": round(result.seconds, 1),
        "findings": [finding.code for finding in result.findings],
        "verdict": getattr(result, "verdict", None),
    }
