"""The built-in critics: of states, and of actions."""

import dataclasses
import functools

from sounder._compiler.graph import substitute
from sounder._compiler.operations.elementwise import clamp, minimum, tanh
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.values import Value
from sounder._models import histograms, item_layers, joint_actions
from sounder._models.architecture import Architecture
from sounder._models.built_in import Builder
from sounder._models.distributions import Categoricals
from sounder._models.heads import ActionCritics
from sounder._models.inputs import masks
from sounder._models.model import Model


def model_of(architecture: Architecture, memory: bool) -> Model:
    """Return the critics' settings. Beside the user's whole network, they have memory if that has."""
    width = architecture.heads.width
    model = architecture.model or Model((width, width), "relu", "lstm" if memory else None, memory_size=64)
    hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
    normalised = isinstance(critic := architecture.heads.critic, ActionCritics) and critic.layer_norm
    return dataclasses.replace(model, hidden=hidden, layer_norm=model.layer_norm or normalised)


def taken(architecture: Architecture) -> Value:
    """The continuous part of a batch's actions, as the environment got it."""
    actions = architecture.interface.actions
    return clamp(columns(load("actions", actions.width), len(actions.sizes), actions.continuous), -1, 1)


def each_critic(architecture: Architecture, action_values: Value, action: Value | None = None) -> list[Value]:
    """Return each critic's values of the actions `taken`, or else with this continuous part.

    Each has a column for each option or combination of options, or one.
    """
    if action and action.width:
        old = taken(architecture)
        action_values = substitute(action_values, lambda value, _: action if value is old else None)
    width = architecture.combinations or max(1, architecture.interface.actions.logits)
    return [columns(action_values, first, width) for first in range(0, action_values.width, width)]


def add_state_critic(architecture: Architecture, builder: Builder, parts: list[Value]) -> list[Value]:
    """Add the layers that only a critic of states has, and return their features. `parts` are the actor's inputs."""
    if architecture.model:
        parts = [*parts, *_encode_unseen(architecture, builder, "critic", parts)]
    else:
        parts = seen_by_critic(architecture, builder, NOTHING)
    return builder.trunk("critic", parts, builder.model.hidden or ())


def seen_by_critic(
    architecture: Architecture, builder: Builder, encoded: Value, name: str = "critic"
) -> list[Value]:
    """Return all of an observation: what the actor's encoder gave, and the rest through layers of this name."""
    observations, told = architecture.interface.observations, builder.inputs.read(architecture.told)
    if encoded.width:
        return [encoded, told, *_encode_unseen(architecture, builder, name, [encoded, told])]
    if observations.images or observations.lists:
        leaves = [*architecture.visible, *architecture.unseen]
        return [told, *item_layers.encode(builder, name, leaves, observations.lists, [told]).summary]
    return [builder.inputs.read(slice(0, architecture.features))]


def _encode_unseen(architecture: Architecture, builder: Builder, name: str, seen: list[Value]) -> list[Value]:
    return item_layers.encode(builder, name, architecture.unseen, architecture.unseen_lists, seen).summary


def action_critic_inputs(architecture: Architecture, builder: Builder, encoded: Value) -> list[Value]:
    """Return what every critic of actions reads.

    Memory comes before the action, so that one pass through time serves every action and every critic.
    """
    model, parts = builder.model, seen_by_critic(architecture, builder, encoded)
    if model.memory:
        parts += builder.trunk("critic", parts, (model.hidden or ())[:1])
    if architecture.interface.actions.continuous:
        parts.append(_times(_head(architecture).action_gain, taken(architecture)))
    return parts


def add_action_critics(
    architecture: Architecture, builder: Builder, parts: list[Value], name: str, count: int
) -> Value:
    """Add so many critics of actions, which read `action_critic_inputs`, and return their values side by side."""
    actions, builder, results = (
        architecture.interface.actions,
        builder.with_model(builder.model, memory=None),
        [],
    )
    for n in range(count):
        features = builder.trunk(f"{name}.{n}", parts, builder.model.hidden or ())
        values = builder.linear(f"{name}.{n}.value", features, max(1, actions.logits))
        if architecture.combinations:
            together = builder.linear(f"{name}.{n}.joint", features, architecture.combinations, gain=0)
            values = joint_actions.combine(actions, values, together)
        results.append(_times(_head(architecture).value_gain, values))
    return join(*results)


def add_histograms(builder: Builder, parts: list[Value], name: str, count: int) -> list[Value]:
    """Add so many categorical critics of actions, which read `action_critic_inputs`. Each starts at a value of 0."""
    builder, hidden = builder.with_model(builder.model, memory=None), builder.model.hidden or ()
    return [
        builder.linear(f"{name}.{n}.value", builder.trunk(f"{name}.{n}", parts, hidden), histograms.WIDTH, 0)
        for n in range(count)
    ]


def _head(architecture: Architecture) -> ActionCritics:
    assert isinstance(architecture.heads.critic, ActionCritics)
    return architecture.heads.critic


def _times(gain: float, value: Value) -> Value:
    return value if gain == 1 else gain * value


def value_of_best_action(architecture: Architecture, outputs: Value, action_values: Value) -> Value:
    """Return the least of the critics' values of the action that the policy likes best."""
    actions = architecture.interface.actions
    means = columns(outputs, actions.logits, actions.continuous)
    if architecture.distribution == "squashed" and means.width:
        means = tanh(means)
    values = each_critic(architecture, action_values, means)
    if actions.logits:
        choices = Categoricals(actions, outputs, masks(architecture.interface))
        values = list(map(joint_actions.valuation(architecture, choices).greedy_value, values))
    return functools.reduce(minimum, values)
