"""Starting from a saved agent: whole, or as much of it as fits. What needs the kernels is imported late."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from sounder import _shared_values
from sounder._config import schema
from sounder._learning.base import Algorithm
from sounder._learning.declarations import Spaces
from sounder._models.architecture import Architecture, architecture_for, is_bounded
from sounder._models.heads import Heads
from sounder._models.model import Model
from sounder._runs.checkpoints import Saved
from sounder._shared_values import SharedValue
from sounder._specs.interface import Interface
from sounder._training.config import Config
from sounder._training.saved_policies import SavedPolicies
from sounder._training.starts import Start
from sounder.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from sounder._agent.policy import Policy
    from sounder._agent.transfer.carry import Transfer

_FIRST_EPSILON, _TRUST_REGION = 0.1, 0.1
CARE_NEAR_AN_END = 0.2
"""The share of that trust region for a task whose log has terminations. One wrong step can cost a whole episode."""
_CRITIC_WARMUP = 2000
"""Gradient steps for new critics to learn a trained policy's values, before their gradient may change it."""
_TRUST_AFTER_AN_IMPORT = 0.02
"""Imported critics have no layer norm and have lost their replay buffer, so they soon forget what the policy avoids."""


def whole_policy(
    start: Start, config: Config, algorithm: Algorithm, interface: Interface, resumed: bool
) -> "Policy | None":
    """Return the saved policy, unless there is none or its weights must be carried over to a new one."""
    if not start.saved or (config.partial and not resumed):
        return None
    model = config.model
    if config.partial and isinstance(model, Model):
        # What the given model leaves unset came from init, and is now in the checkpoint.
        model = model_after(start.saved, model)
    policy = _inherit(start.saved, config, algorithm, model, interface, resumed)
    return (
        policy
        if resumed or not _needs_transfer(policy, start, interface, algorithm._heads(interface))
        else None
    )


def _inherit(
    saved: Saved, config: Config, algorithm: Algorithm, model: Any, interface: Interface, resumed: bool
) -> "Policy":
    """Return the saved policy, if it suits this run, with the settings that can be changed in it."""
    from sounder._agent.policy import Policy

    policy = Policy.from_saved(saved, model, config.shared, config.options.compiled is not False)
    old = policy.architecture
    if problem := old.interface.mismatch(interface) or _other_place(old.interface, interface, resumed):
        has_lists = old.interface.observations.lists or interface.observations.lists
        cure = (
            ""
            if resumed or has_lists
            else " To keep what fits, pass init=sounder.Partial(...), or --partial."
        )
        raise ConfigError(f"The saved agent cannot go on in {config.source.name}: {problem}.{cure}")
    if resumed and old.interface.limits.keys() != interface.limits.keys():
        raise ConfigError(
            f"This run has limits on {list(old.interface.limits)}, and not on {list(interface.limits)}. It can go on "
            "with other values for those. For other costs, train with init=."
        )
    if resumed and bool(old.interface.duration) != bool(interface.duration):
        raise ConfigError(
            f"This run has duration={old.interface.duration!r}. To change that, train with init=."
        )
    if old.interface.prenormalised is False and interface.prenormalised:
        warnings.warn(
            f"The saved agent learnt from plain observations, and those of {config.source.name} come through a frozen "
            "normaliser. Take it out: the agent normalises by itself.",
            stacklevel=1,
        )
    limited = dataclasses.replace(old.interface, limits=interface.limits, costs=interface.costs)
    old = dataclasses.replace(old, interface=limited.timed_by(interface.duration))
    policy.network = dataclasses.replace(policy.network, architecture=old)
    _require_heads(old.heads, algorithm._heads(interface), resumed)
    if old.model and model is not None and not (callable(model) and old.own):
        kept: dict[str, Any] = {name: vars(old.model)[name] for name in ("activation", "layer_norm")}
        wanted = architecture_for(old.interface, model, heads=dataclasses.replace(old.heads, **kept)).model
        if not wanted or dataclasses.replace(wanted, log_std=old.model.log_std) != old.model:
            raise ConfigError(f"The saved agent's model is {old.model}, not {wanted or 'your own network'}.")
        if "log_std" in schema.chosen(model) and wanted.log_std != old.model.log_std:
            if resumed:
                raise ConfigError(
                    f"This run began with log_std={old.model.log_std:g}, and has been learning its deviation. "
                    "To set another, train with init=."
                )
            _set_log_std(policy, wanted)
    _require_normalisation(algorithm, policy.scaling.normalise)
    _settle_reward_scale(algorithm, old, policy)
    return policy


def _settle_reward_scale(algorithm: Algorithm, old: Architecture, policy: "Policy") -> None:
    """Drop the saved scale if rewards are not to be normalised, unless action values that are kept have its units.

    The policy follows those values, so it would be lost while they grew into other units.
    """
    keeps_values = all(side.q_values or side.heads.critics for side in (old, policy.architecture))
    if algorithm.normalize_rewards is False and not keeps_values:
        policy.scaling.reward[:] = 1


def _other_place(saved: Interface, wanted: Interface, resumed: bool) -> str | None:
    if resumed and saved.agents != wanted.agents:
        return f"its policy is shared by {saved.agents or 'no others'}, and this one by {wanted.agents or 'no others'}"
    if resumed and saved.next_masks != wanted.next_masks:
        return "it has learnt without next_action_mask. Train with init= instead"
    if bool(saved.state) != bool(wanted.state):
        return f"it needs central_critic={bool(saved.state)}"
    return None if saved.state == wanted.state else "its critic sees another state"


def _require_heads(saved: Heads, wanted: Heads, resumed: bool) -> None:
    if not saved.is_like(wanted):
        raise ConfigError(
            f"The saved agent has {saved}, and this algorithm needs {wanted}. To keep what fits, pass "
            "init=sounder.Partial(...), or --partial."
        )
    for name in ("policy", "critic", "extra") if resumed else ("policy", "critic"):
        if (old := vars(saved)[name]) != (new := vars(wanted)[name]):
            raise ConfigError(f"The saved agent has {old!r}, and these settings ask for {new!r}.")


def _set_log_std(policy: "Policy", model: Model) -> None:
    architecture = dataclasses.replace(policy.architecture, model=model)
    policy.network = dataclasses.replace(policy.network, architecture=architecture)
    if architecture.interface.actions.continuous:
        policy.network.graph.layout.views(policy.weights)["log_std"][:] = model.log_std


def inherit_values(saved: Saved, values: dict[str, SharedValue], resumed: bool) -> None:
    """A new run takes only what the agent's run had set, and only for a value that the user has not."""
    from sounder._agent.policy import saved_values

    taken = {
        name: snapshot
        for name, snapshot in saved_values(saved).items()
        if name in values and (resumed or (snapshot.version and not values[name].version))
    }
    _shared_values.restore(values, taken)


def _require_normalisation(algorithm: Algorithm, normalise: bool) -> None:
    if algorithm.normalize_observations not in (None, normalise):
        raise ConfigError(f"The saved agent needs normalize_observations={normalise}.")


def implied_settings(config: Config, checkpoint: SavedPolicies | None) -> dict[str, Any]:
    """Return values for the algorithm's unset settings, which follow from the saved agent that the run starts with."""
    implied = _settings_after(config.init, config) if config.init else {}
    if checkpoint:
        implied["normalize_observations"] = _architecture(checkpoint.first)[1]
    return {name: value for name, value in implied.items() if vars(config.algorithm).get(name, value) is None}


def _settings_after(init: SavedPolicies, config: Config) -> dict[str, Any]:
    """Return the saved agent's normalisation, and defaults under which a run begins with its actions."""
    from sounder._agent.policy import is_imported, saved_offset

    old, normalise = _architecture(saved := init.first)
    _require_normalisation(config.algorithm, normalise)
    wanted: dict[str, Any] = {
        "normalize_observations": normalise,
        "random_warmup": False,
        "first_epsilon": _FIRST_EPSILON,
        "sparsity": 0.0,
    }
    wanted["grow_horizon"] = False
    if not saved_offset(saved):  # Its critic holds whole values.
        wanted["center_rewards"] = False
    elif old.categorical:  # Under another gamma the old offset would leave its values among the coarse bins.
        wanted["center_rewards"] = True
    if not old.heads.critics:
        wanted["critic_warmup"] = _CRITIC_WARMUP
    gets_new_critics = not old.heads.critics and "critic_warmup" in vars(config.algorithm)
    if init.is_offline or config.data is not None or gets_new_critics:
        wanted["trust_region"] = _TRUST_REGION
    if old.heads.critics and is_imported(saved):
        wanted |= {"critic_warmup": _CRITIC_WARMUP, "trust_region": _TRUST_AFTER_AN_IMPORT}
    return wanted | settings_of_critic(saved, config.algorithm)


def settings_of_critic(saved: Saved, algorithm: Algorithm) -> dict[str, Any]:
    """Return the settings that an imported critic was learnt under, if this algorithm keeps such a critic."""
    from sounder._agent.policy import saved_settings

    if not (settings := saved_settings(saved)):
        return {}
    old = architecture_of(saved)
    keeps = type(algorithm.heads(Spaces.of(old.interface)).critic) is type(old.heads.critic)
    return {name: x for name, x in settings.items() if keeps and name in vars(algorithm)}


def model_after(saved: Saved, model: Model | Callable[..., Any] | None) -> Model | Callable[..., Any] | None:
    """Return the saved agent's model, or the given one with the saved sizes and activation where it sets none."""
    old = architecture_of(saved)
    if model is None:
        return old.own.make if old.own and not old.model else old.model
    if callable(model) and old.own and old.model:
        return dataclasses.replace(old.model, encoder=model)
    if not (isinstance(model, Model) and old.model):
        return model
    names = ["hidden", "activation", "memory_size"] + (["layer_norm"] if model.hidden != () else [])
    if not old.own and model.images:
        names.append("encoder")
    kept = {name: vars(old.model)[name] for name in names if vars(model)[name] is None}
    return Model(**schema.chosen(model) | kept)


def suited(model: Model, interface: Interface, heads: Heads, given: Any) -> Model:
    """Return the model without those of the saved agent's settings that cannot apply to these spaces and heads."""
    dropped: dict[str, Any] = {}
    if heads.critics or not (interface.actions.continuous and is_bounded(interface.actions)):
        dropped["distribution"] = Model.distribution
    if heads.q_values:
        dropped |= {"critic_only": (), "critic_hidden": None}
    if isinstance(model.encoder, str) and not interface.observations.images:
        dropped["encoder"] = None
    chosen = schema.chosen(given) if isinstance(given, Model) else {}
    return Model(**schema.chosen(model) | {name: x for name, x in dropped.items() if name not in chosen})


def _needs_transfer(policy: "Policy", start: Start, interface: Interface, heads: Heads) -> bool:
    """Return whether an inherited policy must be rearranged, for other agents, moved inputs or newer heads."""
    from sounder._agent.transfer.labels import align_spaces

    old, agents = policy.architecture, interface.agents
    if old.interface.agents != agents or (agents and list(start.seats) != agents):
        return True
    if align_spaces(old, dataclasses.replace(old, interface=interface)).moved:
        return True
    if old.heads.extra != heads.extra or old.interface.next_masks != interface.next_masks:
        return True
    is_valued_otherwise = old.heads.joint != heads.joint and (
        old.values_parts or (old.q_values and bool(interface.masks))
    )
    return is_valued_otherwise and not (old.own and old.own.is_absent)


def begin_transfer(saved: Saved, seats: Sequence[str | None], architecture: Architecture) -> "Transfer":
    from sounder._agent.transfer.carry import Transfer

    if architecture.own and architecture.own.is_absent:
        architecture.own.make()  # It asks for the code.
    return Transfer(saved, architecture_of(saved), architecture, seats)


def finish_transfer(transfer: "Transfer", model: Any, algorithm: Algorithm, policy: "Policy") -> list[str]:
    """Fill a new policy, and return sentences on what could not be kept."""
    from sounder._agent.policy import DAMAGE

    try:
        sentences = transfer.fill(policy)
    except ConfigError:
        raise
    except DAMAGE as error:
        raise CheckpointError(f"The saved agent is damaged: {error!r}.") from error
    old, new = transfer.old.model, policy.architecture.model
    chosen = isinstance(model, Model) and "log_std" in schema.chosen(model)
    if chosen and old and new and new.log_std != old.log_std:
        _set_log_std(policy, new)
    _settle_reward_scale(algorithm, transfer.old, policy)
    return sentences


def architecture_of(saved: Saved) -> Architecture:
    return _architecture(saved)[0]


def _architecture(saved: Saved) -> tuple[Architecture, bool]:
    from sounder._agent.policy import saved_architecture

    return saved_architecture(saved, None)
