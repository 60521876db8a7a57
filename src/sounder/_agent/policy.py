"""All that a trained agent consists of, and its saved form."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.normaliser import Moments, Scaling
from sounder._envs.interface import Interface
from sounder._envs.source import name_of
from sounder._networks.architecture import Architecture, architecture_for
from sounder._networks.layout import zeros
from sounder._networks.model import CONVOLUTIONS, Model
from sounder._networks.network import Network, build_network
from sounder._runs.checkpoints import Saved, grouped
from sounder._shared_values import Snapshot
from sounder.errors import CheckpointError, ConfigError

DAMAGE = (LookupError, TypeError, ValueError, AttributeError, AssertionError, MemoryError)
"""What reading a damaged description can raise."""


@dataclass
class Policy:
    """`atari` has the preprocessing that the weights expect, if they play an Atari game.

    `compiled` is false if its run refused the compiled engine. That is not saved.
    """

    network: Network
    weights: np.ndarray
    scaling: Scaling
    moments: Moments
    shared: dict[str, Snapshot] = field(default_factory=dict)
    atari: dict[str, Any] = field(default_factory=dict)
    compiled: bool = True

    @classmethod
    def fresh(cls, network: Network, weights: np.ndarray, normalise: bool) -> "Policy":
        scaling = network.new_scaling(normalise)
        return cls(network, weights, scaling, Moments.empty(len(scaling.mean)))

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture

    def copy(self) -> "Policy":
        twin = self.fresh(self.network, zeros(len(self.weights)), self.scaling.normalise)
        twin.weights[:], twin.scaling.block.bytes[:] = self.weights, self.scaling.block.bytes
        return dataclasses.replace(
            self, weights=twin.weights, scaling=twin.scaling, moments=copy.deepcopy(self.moments)
        )

    def runner(self) -> Runner:
        return Runner(self.network, self.weights, self.scaling, self.compiled)

    def to_saved(self) -> Saved:
        architecture = self.architecture
        model, code = describe_model(architecture)
        description = {
            "interface": dataclasses.asdict(architecture.interface),
            "model": model,
            "code": code,
            "q_values": architecture.q_values,
            "normalise": self.scaling.normalise,
            "observed": self.moments.count,
            "shared": {name: snapshot.version for name, snapshot in self.shared.items()},
            "atari": self.atari,
            "code_seed": architecture.own.seed if architecture.own else 0,
        }
        arrays = (
            grouped("weights", self.network.graph.layout.views(self.weights))
            | grouped("buffers", architecture.own.buffers if architecture.own else {})
            | grouped("scaling", self.scaling.block.arrays)
            | grouped("moments", {"mean": self.moments.mean, "squares": self.moments.squares})
            | grouped("shared", {name: snapshot.array for name, snapshot in self.shared.items()})
        )
        return Saved({"agent": description}, arrays)

    @classmethod
    def from_saved(cls, saved: Saved, model: Model | Callable[..., Any] | None) -> "Policy":
        """`model` supplies the user's code, if the agent has any; the saved form only has its name."""
        try:
            description = saved.state["agent"]
            interface, settings = Interface(**description["interface"]), description["model"]
            code, q_values = dict(description["code"]), bool(description["q_values"])
            normalise, code_seed = bool(description["normalise"]), int(description.get("code_seed", 0))
            if settings and settings["encoder"] not in (None, *CONVOLUTIONS):
                raise ValueError("unknown encoder")
            recorded = Model(**settings) if settings else None
            interface.mismatch(interface)  # Builds both spaces.
        except DAMAGE as error:
            raise CheckpointError(f"The saved agent's description is damaged: {error!r}.") from error
        architecture = architecture_for(interface, _with_code(recorded, code, model), q_values=q_values)
        if architecture.own:
            architecture.own.seed, architecture.own.buffers = code_seed, saved.group("buffers")
        network = build_network(architecture)
        if difference := network.graph.layout.difference(saved.group("weights")):
            raise (ConfigError if model else CheckpointError)(
                f"The saved weights do not fit the model: {difference}."
            )
        policy = cls.fresh(network, network.graph.layout.flatten(saved.group("weights")), normalise)
        try:
            for name, array in policy.scaling.block.arrays.items():
                array[:] = saved.arrays[f"scaling/{name}"]
            policy.moments.count = int(description["observed"])
            policy.moments.mean[:], policy.moments.squares[:] = (
                saved.group("moments")[n] for n in ("mean", "squares")
            )
            policy.shared, policy.atari = saved_values(saved), dict(description["atari"])
        except DAMAGE as error:
            raise CheckpointError(f"The saved agent's statistics are damaged: {error!r}.") from error
        return policy


def saved_values(saved: Saved) -> dict[str, Snapshot]:
    try:
        versions = saved.state["agent"]["shared"]
        return {name: Snapshot.of(array, versions[name]) for name, array in saved.group("shared").items()}
    except DAMAGE as error:
        raise CheckpointError(f"The saved agent's description is damaged: {error!r}.") from error


def describe_model(architecture: Architecture) -> tuple[dict[str, Any], dict[str, str]]:
    """The built-in network's settings, and the name of the user's `model` or `encoder` if there is one."""
    if architecture.model is None:
        return {}, {"model": name_of(architecture.own and architecture.own.make)}
    settings = dict(vars(architecture.model))
    if callable(settings["encoder"]):
        return settings | {"encoder": None}, {"encoder": name_of(settings["encoder"])}
    return settings, {}


def _with_code(recorded: Model | None, code: dict[str, str], given: Any) -> Any:
    if "model" in code:
        if not callable(given):
            raise ConfigError(
                f"This agent is your own network, made by {code['model']!r}. Name that again: model=..., "
                "or --model FILE.py:NAME."
            )
        return given
    if "encoder" in code and recorded:
        encoder = given.encoder if isinstance(given, Model) else given
        if not callable(encoder):
            raise ConfigError(
                f"This agent has your own encoder, made by {code['encoder']!r}. Name that again: "
                "model=sounder.Model(encoder=...), or --model FILE.py:NAME."
            )
        return dataclasses.replace(recorded, encoder=encoder)
    return recorded
