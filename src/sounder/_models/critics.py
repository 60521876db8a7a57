"""Critics that value an action, and the policy that climbs them: what SAC and TD3 add to a network."""

import dataclasses
import functools
from collections.abc import Sequence

from sounder._compiler.graph import substitute
from sounder._compiler.layout import Layout
from sounder._compiler.operations.elementwise import clamp, minimum, tanh
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import parameter
from sounder._compiler.values import Value
from sounder._models import joint_actions
from sounder._models.architecture import Architecture
from sounder._models.built_in import Builder
from sounder._models.distributions import Categoricals
from sounder._models.inputs import Inputs, masks
from sounder._models.model import Model

TEMPERATURE = "log_temperature"
"""The parameter that says how far SAC's temperature has moved from its first value."""
_LOG_STD_RANGE = -10, 2


def model_of(architecture: Architecture, memory: bool) -> Model:
    """The critics' settings. They are built in even beside the user's whole network, which takes no action."""
    width = architecture.heads.width
    model = architecture.model or Model((width, width), "relu", "lstm" if memory else None, memory_size=64)
    hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
    return dataclasses.replace(
        model, hidden=hidden, layer_norm=model.layer_norm or architecture.heads.normalize_critics
    )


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
    width = action_values.width // architecture.heads.critics
    return [columns(action_values, first, width) for first in range(0, action_values.width, width)]


def least(values: Sequence[Value]) -> Value:
    return functools.reduce(minimum, values)


def heads(
    architecture: Architecture, inputs: Inputs, layout: Layout, actor: dict[str, Value], memory: bool
) -> dict[str, Value]:
    """The policy's final "outputs", all critics' "action_values", and the "values" of the policy's best action."""
    actions, kind = architecture.interface.actions, architecture.heads
    logits = columns(actor["outputs"], 0, actions.logits)
    means, log_std = (
        columns(actor["outputs"], actions.logits + k * actions.continuous, actions.continuous)
        for k in range(2)
    )
    best = tanh(means) if actions.continuous else None
    if best and kind.deterministic:
        outputs = join(best, parameter("log_std", actions.continuous))
    else:
        outputs = join(logits, means, clamp(log_std, *_LOG_STD_RANGE)) if best else logits
        layout.add(TEMPERATURE, (1,))
    action_values = _action_values(architecture, inputs, layout, actor.get("encoded"), memory)
    values = each_critic(architecture, action_values, best)
    if actions.logits:
        choices = Categoricals(actions, logits, masks(architecture.interface))
        values = list(map(joint_actions.valuation(architecture, choices).greedy_value, values))
    return {"outputs": outputs, "action_values": action_values, "values": least(values)}


def _action_values(
    architecture: Architecture, inputs: Inputs, layout: Layout, encoded: Value | None, memory: bool
) -> Value:
    """Memory comes before the action, so that one pass through time serves every action and both critics."""
    model, interface = model_of(architecture, memory), architecture.interface
    builder, observations = Builder(model, inputs, layout), interface.observations
    shared = [encoded] if encoded and encoded.width else []
    rest = architecture.unseen if shared else [*architecture.visible, *architecture.unseen]
    if shared or observations.images:
        parts = [*shared, inputs.read(architecture.told), *builder.encode("critic", rest)]
    else:
        parts = [inputs.read(slice(0, architecture.features))]
    if memory:
        parts += builder.trunk("critic", parts, (model.hidden or ())[:1])
    parts += [taken(architecture)] if interface.actions.continuous else []
    builder, results = Builder(dataclasses.replace(model, memory=None), inputs, layout), []
    for n in range(architecture.heads.critics):
        features = builder.trunk(f"critic.q.{n}", parts, model.hidden or ())
        values = builder.linear(f"critic.q.{n}.value", features, max(1, interface.actions.logits))
        if architecture.combinations:
            together = builder.linear(f"critic.q.{n}.joint", features, architecture.combinations)
            values = joint_actions.combine(interface.actions, values, together)
        results.append(values)
    return join(*results)
