"""Settings of PPO that follow what the run shows. What they remember is in `learner.state`, and so is saved."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sounder._algorithms.learner import Learner
    from sounder._data.batch import Batch

_FIRST_SHARE, _LEAST_SHARE = 1 / 32, 1e-3
"""Of `lr`. The first is small because a wide network, or a policy that is already sure, cannot bear a full step."""
_GAIN = 0.3
_SHORTEST, _SHORTEST_TO_TERMINATION, _LONGEST_WHOLE, _WEIGHT_OF_AN_EPISODE = 8, 50, 100, 0.05
_FULL_BONUS, _RAMP = 0.01, 0.2
"""The entropy bonus of a policy whose mean log deviation is this far under the floor, or further."""


def rate_share(learner: Learner) -> float:
    return learner.state.get("rate_share", _FIRST_SHARE)


def follow_kl(learner: Learner, kl: float, target: float) -> None:
    change = min(max((target / max(kl, 1e-12)) ** _GAIN, 0.5), 2)
    learner.state["rate_share"] = min(max(change * rate_share(learner), _LEAST_SHARE), 1)


def discount(learner: Learner, batch: Batch, gamma: float) -> float:
    """One that looks about an episode ahead, and no further than `gamma` does.

    Past a time limit there is only the critic's guess. A horizon of a third of the limit keeps that to 5% of an
    episode's first value. An episode that terminates may be short only because the policy is still bad. But a
    horizon that spans the whole of a long one pays ever more for merely staying alive, and a robot learns to stand.
    """
    state, ended = learner.state, batch.episode_lengths > 0
    for length, terminated in zip(
        batch.episode_lengths[ended].tolist(), batch.terminated[ended], strict=True
    ):
        if terminated:
            horizon = max(length / 2, min(length, _LONGEST_WHOLE), _SHORTEST_TO_TERMINATION)
        else:
            horizon = max(length / 3, _SHORTEST)
        mean = state.get("horizon", horizon)
        state["horizon"] = mean + _WEIGHT_OF_AN_EPISODE * (horizon - mean)
    return min(gamma, 1 - 1 / state.get("horizon", math.inf))


def entropy_bonus(batch: Batch, floor: float) -> float:
    """Above 0 only while the deviation of continuous actions is under the `floor`."""
    if not (floor and (count := batch.interface.actions.continuous) and batch.valid[:-1].any()):
        return 0.0
    log_std = float(batch.outputs[:-1, :, -count:][batch.valid[:-1]].mean())
    return _FULL_BONUS * min(max((math.log(floor) - log_std) / _RAMP, 0), 1)
