"""What an environment looks like from outside, and the arrays into which its steps are written."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from sounder._envs import structure
from sounder._envs.actions import ActionLayout
from sounder._envs.observations import ObservationLayout

MASK_KEY = "action_mask"
MaskSource = Literal["info", "observation", "method"]


@dataclass(frozen=True)
class Interface:
    """Two spaces as `structure.describe` gives them, and where action masks come from, if anywhere."""

    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    masks: MaskSource | None = None

    @cached_property
    def observations(self) -> ObservationLayout:
        return ObservationLayout(structure.build(self.observation_space))

    @cached_property
    def actions(self) -> ActionLayout:
        return ActionLayout(structure.build(self.action_space))

    def mismatch(self, other: "Interface") -> str | None:
        """Why an agent made for this interface cannot act in the other. Observation bounds may differ."""
        shapes = [
            [(leaf.path, leaf.space.shape, leaf.columns, leaf.in_pixels) for leaf in side.observations.leaves]
            for side in (self, other)
        ]
        if shapes[0] != shapes[1]:
            return (
                f"it observes {self.observations.space}, but the environment gives {other.observations.space}"
            )
        if self.action_space != other.action_space:
            return f"it acts in {self.actions.space}, but the environment takes {other.actions.space}"
        if bool(self.masks) != bool(other.masks):
            return (
                f"it was trained {'with' if self.masks else 'without'} action masks, unlike this environment"
            )
        return None


class Rollout:
    """Time-major arrays. Step `t` starts from row `t` of those with `time + 1` rows and writes row `t + 1`."""

    features: np.ndarray
    """`[time + 1, env, feature]`: raw observations, then any feedback."""
    pixels: np.ndarray
    """`[time + 1, env, pixel]`."""
    masks: np.ndarray
    """`[time + 1, env, logit]`, with no columns if there are no masks."""
    starts: np.ndarray
    """`[time + 1, env]`: this observation is an episode's first."""
    valid: np.ndarray
    """`[time + 1, env]`: False for a step that only resets, or that raised. Nothing learns from those."""
    rewards: np.ndarray
    """`[time, env]`, as the environment gave them."""
    terminated: np.ndarray
    """`[time, env]`."""
    truncated: np.ndarray
    """`[time, env]`."""
