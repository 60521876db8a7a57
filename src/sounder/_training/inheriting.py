"""Starting from a saved agent: whole, or as much of it as fits. What needs the kernels is imported late."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sounder import _shared_values
from sounder._algorithms.base import Algorithm
from sounder._config import schema
from sounder._models.architecture import Architecture, Heads, architecture_for, is_bounded
from sounder._models.model import Model
from sounder._runs import checkpoints
from sounder._runs.checkpoints import Saved
from sounder._runs.folder import RunFolder
from sounder._shared_values import SharedValue
from sounder._specs.interface import Interface
from sounder._training import saved_game
from sounder._training.request import Request
from sounder._training.starts import Start
from sounder._workers.machine import usable_memory
from sounder.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from sounder._agent.agent import Agent
    from sounder._agent.policy import Policy
    from sounder._agent.transfer.carry import Transfer

_FIRST_EPSILON = 0.1
_CRITIC_WARMUP = 2000
"""Gradient steps for new critics to learn a trained policy's values, before their gradient may change it."""


@dataclasses.dataclass(frozen=True)
class Partial:
    """As `init`: start from as much of an agent, or of one saved at a path, as fits the new spaces and model."""

    agent: "Agent | Mapping[Any, Agent] | str | os.PathLike[str]"


def read_init(init: Any) -> Saved:
    agent = init.agent if isinstance(init, Partial) else init
    if isinstance(agent, Mapping):
        if not agent or not all(hasattr(each, "_policy") for each in agent.values()):
            raise ConfigError(
                "As init, a dict must have an Agent for each of some agents, as run.agents does."
            )
        return saved_game.join([([name], each._policy.to_saved()) for name, each in agent.items()])
    return agent._policy.to_saved() if hasattr(agent, "_policy") else read_saved(agent)


def read_saved(path: Any, checkpoint: str | int = "latest") -> Saved:
    """From a run folder, one of its checkpoints, or a saved agent."""
    try:
        folder = RunFolder(path)
    except TypeError:
        raise ConfigError(f"Expected the path of a run folder or a saved agent, not {path!r}.") from None
    if not folder.path.exists():
        raise CheckpointError(f"There is no run folder or saved agent at {folder.path}.")
    if folder.path.is_file() or checkpoints.is_checkpoint(folder.path):
        return checkpoints.read(folder.path, usable_memory())
    return folder.read_checkpoint(checkpoint, usable_memory())


def inherit(saved: Saved, request: Request, interface: Interface, resumed: bool) -> "Policy":
    """The saved policy, if it suits this request, with the settings that can be changed in it."""
    from sounder._agent.policy import Policy

    policy = Policy.from_saved(saved, request.model, request.shared, request.options.compiled is not False)
    old = policy.architecture
    if problem := old.interface.mismatch(interface) or _other_place(old.interface, interface, resumed):
        cure = "" if resumed else " To keep what fits, pass init=sounder.Partial(...), or --partial."
        raise ConfigError(f"The saved agent cannot go on in {request.source.name}: {problem}.{cure}")
    _require_heads(old.heads, request.algorithm._heads())
    if old.model and request.model is not None and not (callable(request.model) and old.own):
        wanted = architecture_for(
            old.interface, request.model, heads=old.heads, activation=old.model.activation or "tanh"
        ).model
        if not wanted or dataclasses.replace(wanted, log_std=old.model.log_std) != old.model:
            raise ConfigError(f"The saved agent's model is {old.model}, not {wanted or 'your own network'}.")
        if "log_std" in schema.chosen(request.model) and wanted.log_std != old.model.log_std:
            if resumed:
                raise ConfigError(
                    f"This run began with log_std={old.model.log_std:g}, and has been learning its deviation. "
                    "To set another, train with init=."
                )
            _set_log_std(policy, wanted)
    _require_normalisation(request.algorithm, policy.scaling.normalise)
    if request.algorithm.normalize_rewards is False:
        policy.scaling.reward[:] = 1
    return policy


def _other_place(saved: Interface, wanted: Interface, resumed: bool) -> str | None:
    if resumed and saved.agents != wanted.agents:
        return f"its policy is shared by {saved.agents or 'no others'}, and this one by {wanted.agents or 'no others'}"
    if bool(saved.state) != bool(wanted.state):
        return f"it needs central_critic={bool(saved.state)}"
    return None if saved.state == wanted.state else "its critic sees another state"


def _require_heads(saved: Heads, wanted: Heads) -> None:
    if saved.family != wanted.family:
        raise ConfigError(
            f"The saved agent is one of {saved.family}, and {wanted.family} needs another kind of network. To keep "
            "what fits, pass init=sounder.Partial(...), or --partial."
        )
    for name in ("dueling", "normalize_critics"):
        if vars(saved)[name] != vars(wanted)[name]:
            raise ConfigError(f"The saved agent needs {name}={vars(saved)[name]}.")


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


def settings_after(saved: Saved, algorithm: Algorithm) -> Algorithm:
    """Return the algorithm with the saved agent's normalisation, and with defaults that begin with its actions."""
    from sounder._agent.policy import saved_offset

    old, normalise = _architecture(first := saved_game.first_part(saved))
    _require_normalisation(algorithm, normalise)
    wanted = {"normalize_observations": normalise, "random_warmup": False, "first_epsilon": _FIRST_EPSILON}
    wanted["grow_horizon"] = False
    if not saved_offset(first):  # Its critic holds whole values.
        wanted["center_rewards"] = False
    if not old.heads.critics:
        wanted["critic_warmup"] = _CRITIC_WARMUP
    unset: dict[str, Any] = {
        name: value for name, value in wanted.items() if vars(algorithm).get(name, value) is None
    }
    return dataclasses.replace(algorithm, **unset)


def model_after(saved: Saved, model: Model | Callable[..., Any] | None) -> Model | Callable[..., Any] | None:
    """Return the saved agent's model, or the given one with the saved sizes and activation where it sets none."""
    old = _architecture(saved_game.first_part(saved))[0]
    if model is None:
        return old.own.make if old.own and not old.model else old.model
    if callable(model) and old.own and old.model:
        return dataclasses.replace(old.model, encoder=model)
    if not (isinstance(model, Model) and old.model):
        return model
    names = ["hidden", "activation", "memory_size"]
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


def needs_transfer(policy: "Policy", start: Start, interface: Interface, heads: Heads) -> bool:
    """Return whether an inherited policy must be rearranged, for other agents, moved inputs or newer heads."""
    from sounder._agent.transfer.labels import align_spaces

    old, agents = policy.architecture, interface.agents
    if old.interface.agents != agents or (agents and list(start.seats) != agents):
        return True
    if align_spaces(old, dataclasses.replace(old, interface=interface)).moved:
        return True
    outdated = old.heads.revision < heads.revision and (
        old.values_parts or (heads.dueling and interface.masks)
    )
    return bool(outdated) and not (old.own and old.own.is_absent)


def begin_transfer(saved: Saved, seats: Sequence[str | None], architecture: Architecture) -> "Transfer":
    from sounder._agent.transfer.carry import Transfer

    if architecture.own and architecture.own.is_absent:
        architecture.own.make()  # It asks for the code.
    return Transfer(saved, _architecture(saved)[0], architecture, seats)


def finish_transfer(transfer: "Transfer", request: Request, policy: "Policy") -> list[str]:
    """Fill a new policy, and return sentences on what could not be kept."""
    from sounder._agent.policy import DAMAGE

    try:
        sentences = transfer.fill(policy)
    except ConfigError:
        raise
    except DAMAGE as error:
        raise CheckpointError(f"The saved agent is damaged: {error!r}.") from error
    old, new = transfer.old.model, policy.architecture.model
    chosen = isinstance(request.model, Model) and "log_std" in schema.chosen(request.model)
    if chosen and old and new and new.log_std != old.log_std:
        _set_log_std(policy, new)
    if request.algorithm.normalize_rewards is False:
        policy.scaling.reward[:] = 1
    return sentences


def _architecture(saved: Saved) -> tuple[Architecture, bool]:
    from sounder._agent.policy import saved_architecture

    return saved_architecture(saved, None)
