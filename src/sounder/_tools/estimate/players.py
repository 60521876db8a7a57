"""Asking a player what it would have done at each observation of a log."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from sounder._agent.agent import Agent
from sounder._data.episodes import allows, within_bounds
from sounder._rollout.scripts import Script
from sounder._specs import feedback, structure
from sounder._specs.interface import Interface
from sounder._specs.structure import Malformed
from sounder._tools.estimate import table_terms
from sounder.errors import ConfigError

_AT_ONCE = 4096


class Seen(NamedTuple):
    """A log as a player reads it. Each piece has a row for each step, and one more for what the last led to."""

    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray | None
    actions: np.ndarray
    rewards: np.ndarray
    firsts: np.ndarray
    """`[piece]`: its first row."""
    lengths: np.ndarray
    """`[piece]`: its steps."""


class Answers(NamedTuple):
    actions: np.ndarray
    """`[row, part]`, encoded as the log's are."""
    memory: np.ndarray
    """`[row, n]`: what, besides the observation, the player's later actions depend on."""


def ask_agent(agent: Agent, seen: Seen, deterministic: bool, rng: np.random.Generator) -> Answers:
    """An agent's memory follows each piece, and its feedback is of what the log did."""
    twin, interface, width = Agent(agent._policy), agent._interface, agent._architecture.feedback
    twin.reset(int(rng.integers(2**63)))
    if interface.masks and not interface.masks_optional and seen.masks is None:
        raise ConfigError(
            "The agent was trained with action masks, and the log has none. Give Dataset its masks=."
        )
    actions, states = np.zeros_like(seen.actions), twin.initial_state(len(seen.actions))

    def act(rows: np.ndarray) -> np.ndarray:
        chosen, after = twin.act_batch(
            interface.observations.read(seen.features[rows], seen.pixels[rows]),
            states[rows],
            deterministic=deterministic,
            mask=None if seen.masks is None else seen.masks[rows],
            reward=np.nan_to_num(seen.rewards[rows - 1]),
        )
        actions[rows] = interface.actions.encode_all(
            [*structure.flattened(twin.action_space, chosen).values()]
        )
        return after

    if states.shape[1] == 1:
        for first in range(0, len(actions), _AT_ONCE):
            act(np.arange(first, min(first + _AT_ONCE, len(actions))))
        return Answers(actions, states[:, 1:])
    for t in range(seen.lengths.max() + 1):
        rows, goes_on = (seen.firsts + t)[seen.lengths >= t], seen.lengths[seen.lengths >= t] > t
        after = act(rows)
        if width:
            feedback.advance(interface.actions, states[rows, -width:], seen.actions[rows], after[:, -width:])
        states[rows[goes_on] + 1] = after[goes_on]
    return Answers(actions, states[:, 1:])


def ask_function(function: Callable[..., Any], interface: Interface, seen: Seen, is_bounded: bool) -> Answers:
    """A controller's state cannot be read, so its action stands in for it.

    Its actions are clipped only if the space `is_bounded` as the environment is, and not just as the log happens to be.
    """
    observed, layout = interface.observations, interface.actions
    if any(isinstance(leaf, spaces.Text) for _, leaf in structure.leaves(observed.space)):
        raise ConfigError(
            "A log keeps sentences only as hashed words, which an agent can read and a function cannot."
        )
    script, actions = Script(function, bool(interface.masks)), np.zeros_like(seen.actions)
    legal = np.ones((len(actions), layout.logits), bool) if seen.masks is None else seen.masks
    leaves = [leaf.read(seen.pixels if leaf.in_pixels else seen.features) for leaf in observed.own]
    for first, length in zip(seen.firsts.tolist(), seen.lengths.tolist(), strict=True):
        script.reset()
        for row in range(first, first + length + 1):
            observation = structure.assemble(observed.space, (leaf[row] for leaf in leaves))
            action = script.ask(table_terms.as_row(observation, interface), legal[row])
            try:
                actions[row] = layout.encode(table_terms.as_member(action, interface))
            except Malformed as error:
                raise ConfigError(f"Your function did not give an action: {error}.") from None
    if not allows(legal, actions, layout).all():
        raise ConfigError("Your function chose an action that the mask forbids. Give it a parameter `mask`.")
    actions = within_bounds(actions, layout) if is_bounded else actions
    return Answers(actions, actions)


def ask_chance(interface: Interface, seen: Seen, rng: np.random.Generator) -> Answers:
    """Choices are uniform among the legal options, and numbers are drawn as the action space draws them."""
    layout, rows = interface.actions, len(seen.actions)
    space = batch_space(layout.space, rows)
    space.seed(int(rng.integers(2**31)))
    actions = layout.encode_all([*structure.flattened(layout.space, space.sample()).values()])
    if seen.masks is not None:
        parts = np.split(rng.uniform(1, 2, seen.masks.shape) * seen.masks, layout.sizes.cumsum()[:-1], axis=1)
        actions[:, : len(parts)] = np.column_stack([part.argmax(1) for part in parts])
    return Answers(actions, np.zeros((rows, 0)))
