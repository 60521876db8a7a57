"""Comparing an imported agent with the model that it came from, over the first steps of made-up episodes."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._agent.agent import Agent
from sounder._specs.actions import ActionLayout
from sounder._tools.sb3.inputs import Input, Inputs
from sounder.errors import ConfigError

_TOLERANCE = 1e-4
"""As a share of a continuous action's range, or of the largest logit where two options are all but tied."""
_LEAST_GAP = 1e-6
"""The model chooses by probabilities, in which closer logits than this round to the same."""
_EPISODES, _STEPS = 16, 4
_SPREADS = np.geomspace(0.3, 6, _EPISODES)
"""How far each episode's observations lie from the usual ones, in deviations. The furthest are clipped."""


def require_agreement(agent: Agent, model: Any, inputs: Inputs) -> None:
    """Raise unless the agent takes the actions that `model.predict` does."""
    rng, interface = np.random.default_rng(0), agent._interface
    state, models_state, in_training = None, None, model.policy.training
    try:
        for _ in range(_STEPS):
            values = [_made_up(each, rng) for each in inputs.arrays]
            masks = _masks(interface.actions, rng) if interface.masks else None
            actions, state = agent.act_batch(inputs.nested(values), state, mask=masks)
            masking = {} if masks is None else {"action_masks": masks}
            wanted, models_state = model.predict(
                inputs.for_model(values), models_state, deterministic=True, **masking
            )
            if (wrong := _differing(agent, actions, wanted)).any():
                raise ConfigError(
                    f"This {type(model).__name__} cannot be imported: where it takes the action "
                    f"{wanted[wrong.argmax()]}, its layers give {actions[wrong.argmax()]}. What "
                    f"{type(model.policy).__name__} does beyond calling those has no counterpart in Sounder."
                )
    finally:
        model.policy.set_training_mode(in_training)


def _made_up(each: Input, rng: np.random.Generator) -> np.ndarray:
    space = copy.deepcopy(each.space)
    if not isinstance(space, spaces.Box) or (space.dtype == np.uint8 and not each.normalised):
        space.seed(int(rng.integers(2**31)))
        return np.stack([space.sample() for _ in _SPREADS])
    low, high = space.low.ravel(), space.high.ravel()
    noise = _SPREADS[:, None] * rng.standard_normal((_EPISODES, low.size))
    values = (each.mean.clip(low, high) + noise / each.scale).clip(low, high)
    return values.reshape(_EPISODES, *space.shape).astype(space.dtype)


def _masks(actions: ActionLayout, rng: np.random.Generator) -> np.ndarray:
    """Return masks that leave each part at least one option."""
    masks = rng.random((_EPISODES, actions.logits)) < 0.5
    kept = actions.sizes.cumsum() - 1 - rng.integers(actions.sizes, size=(_EPISODES, len(actions.sizes)))
    np.put_along_axis(masks, kept, True, axis=1)
    return masks


def _differing(agent: Agent, actions: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return a flag for each episode. The agent has just chosen the `actions`."""
    layout = agent._interface.actions
    ours, theirs = (x.reshape(_EPISODES, -1) for x in (actions, wanted))
    if layout.continuous:
        low, high = layout.bounds[2:].astype(float)
        rounding = np.spacing(np.abs(ours).astype(np.float32))
        return ~(np.abs(ours - theirs) <= _TOLERANCE * (high - low) + 2 * rounding).all(1)
    logits, first = agent._batch.outputs[0], layout.sizes.cumsum() - layout.sizes
    best, other = (np.take_along_axis(logits, first + x.astype(int), axis=1) for x in (ours, theirs))
    return (np.abs(best - other) > _TOLERANCE * np.abs(logits).max(1, keepdims=True) + _LEAST_GAP).any(1)
