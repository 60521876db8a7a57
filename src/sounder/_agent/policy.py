"""All that a trained agent consists of, and its saved form."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sounder._agent.lowering import lowered_network
from sounder._agent.migration import migrated
from sounder._agent.runner import Runner
from sounder._compiler.graph import STATISTICS
from sounder._compiler.layout import zeros
from sounder._compiler.tracing.lowered import Lowered
from sounder._data.normaliser import Moments, Scaling
from sounder._models.architecture import AbsentCode, Architecture, architecture_for
from sounder._models.heads import Heads, MeanConversion
from sounder._models.model import CONVOLUTIONS, Model
from sounder._models.network import Network, build_network
from sounder._models.saved_graph import graph_from_saved, graph_to_saved
from sounder._runs.checkpoints import Saved, grouped
from sounder._shared_values import SharedValue, Snapshot
from sounder._specs.interface import Interface
from sounder.errors import CheckpointError, ConfigError

DAMAGE = (LookupError, TypeError, ValueError, AttributeError, AssertionError, MemoryError)
"""What reading a damaged description can raise."""


@dataclass
class Policy:
    """`atari` has the preprocessing that the weights expect, if they play an Atari game.

    `compiled` is false if its run refused the compiled engine. That is not saved. `value_offset` is what
    the critic leaves out of every value, in the environment's units. `multipliers` is what a later run needs of
    the search for the weight of each limit. `offline` says that its latest run had only a log.

    `imported` says that it came from another library, and has had no run since. If its critic came too, `settings`
    are those of the algorithm under which that means what it does, and later runs hand them on.
    """

    network: Network
    weights: np.ndarray
    scaling: Scaling
    moments: Moments
    shared: dict[str, Snapshot] = field(default_factory=dict)
    atari: dict[str, Any] = field(default_factory=dict)
    compiled: bool = True
    value_offset: float = 0.0
    multipliers: dict[str, float] = field(default_factory=dict)
    offline: bool = False
    gamma: float | None = None
    """The discount that its critic last learnt with, unless it was saved without that."""
    mixed: bool = False
    """Whether it draws its actions unless told otherwise, since in its game a foreseeable player is exploited."""
    settings: dict[str, Any] = field(default_factory=dict)
    imported: bool = False

    @classmethod
    def fresh(cls, network: Network, weights: np.ndarray, normalise: bool) -> "Policy":
        scaling = network.new_scaling(normalise)
        return cls(network, weights, scaling, Moments.empty(len(scaling.mean)))

    @property
    def architecture(self) -> Architecture:
        return self.network.architecture

    def copy(self) -> "Policy":
        network = self.network.with_statistics(self.scaling)
        twin = self.fresh(network, zeros(len(self.weights)), self.scaling.normalise)
        twin.weights[:], twin.scaling.block.bytes[:] = self.weights, self.scaling.block.bytes
        return dataclasses.replace(
            self,
            network=network,
            weights=twin.weights,
            scaling=twin.scaling,
            moments=copy.deepcopy(self.moments),
        )

    def resized(self, capacities: Sequence[int]) -> "Policy":
        """Return it with room for so many items in each list. The two share their weights."""
        before = self.architecture.interface
        if list(capacities) == before.observations.capacities:
            return self
        after = before.resized(capacities)
        network = self.network.resized(after)
        scaling = network.new_scaling(self.scaling.normalise)
        scaling.restore(self.scaling.to_saved())
        moments = self.moments.moved(before.observations, after.observations)
        return dataclasses.replace(self, network=network, scaling=scaling, moments=moments)

    def with_room_of(self, other: Interface) -> "Policy":
        """Return it with at least the capacities that the other interface states."""
        return self.resized(self.architecture.interface.with_room_of(other).observations.capacities)

    def seated(self, agent: Any) -> "Policy":
        """A copy that plays this one of the agents that share it or, with None, is told which by its features.

        Those features are otherwise left at zero, and their mean is set so that one of them comes out as 1.
        """
        twin, interface = self.copy(), self.architecture.interface
        if identity := interface.observations.identity:
            twin.scaling.mean[identity.columns] = [
                -(agent is not None and name == str(agent)) for name in interface.agents
            ]
        return twin

    def on_pytorch(self) -> "Policy":
        """A copy that calls the user's module, whose parameters can then be contiguous views of the weights."""
        graph, plain = self.network.graph, build_network(self.architecture).graph.layout
        network = dataclasses.replace(self.network, graph=dataclasses.replace(graph, layout=plain))
        weights = plain.flatten(graph.layout.views(self.weights))
        return dataclasses.replace(self, network=network, weights=weights, compiled=False)

    def is_greedy(self, deterministic: bool | None) -> bool:
        """Return whether it takes its best action. Action values are no distribution to draw from."""
        return self.architecture.q_values or (
            not self.mixed if deterministic is None else bool(deterministic)
        )

    def runner(self) -> Runner:
        return Runner(self.network, self.weights, self.scaling, self.compiled)

    def to_saved(self) -> Saved:
        architecture = self.network.with_statistics(self.scaling).architecture
        model, code = describe_model(architecture)
        description = {
            "interface": dataclasses.asdict(architecture.interface),
            "model": model,
            "code": code,
            "heads": architecture.heads.to_saved(),
            "conversions": architecture.conversions,
            "normalise": self.scaling.normalise,
            "observed": self.moments.count,
            "value_offset": self.value_offset,
            "multipliers": self.multipliers,
            "offline": self.offline,
            "gamma": self.gamma,
            "mixed": self.mixed,
            "settings": self.settings,
            "imported": self.imported,
            "shared": {name: snapshot.version for name, snapshot in self.shared.items()},
            "atari": self.atari,
            "code_seed": architecture.own.seed if architecture.own else 0,
        }
        arrays = (
            grouped("weights", self.network.graph.layout.views(self.weights))
            | grouped("buffers", architecture.own.buffers if architecture.own else {})
            | grouped("scaling", self.scaling.to_saved())
            | grouped("moments", {"mean": self.moments.mean, "squares": self.moments.squares})
            | grouped("shared", {name: snapshot.array for name, snapshot in self.shared.items()})
        )
        own, lowered = architecture.own, self.network.lowered
        if own and own.examples is not None:
            arrays["examples"] = own.examples
        if own and own.refusal:
            description["refusal"] = own.refusal
        if own and lowered and not lowered.failure() and lowered.shared.keys() <= self.shared.keys():
            graph, arrays["constants"] = graph_to_saved(lowered.graph)
            graph[STATISTICS] = list(self.network.statistics)
            description["graph"] = graph | {"shared": list(lowered.shared), "state_keys": own.state_keys}
        return Saved({"agent": description}, arrays)

    @classmethod
    def from_saved(
        cls,
        saved: Saved,
        model: Model | Callable[..., Any] | None,
        shared: Mapping[str, SharedValue] = {},
        compiled: bool = True,
    ) -> "Policy":
        """`model` supplies the user's code, if the agent has any. The saved form may have its graph instead."""
        architecture, normalise = saved_architecture(saved, model)
        own, description = architecture.own, saved.state["agent"]
        if own and own.is_absent:
            network = _from_graph(saved, architecture, shared)
        else:
            network = lowered_network(architecture) if compiled else build_network(architecture)
        # A frozen parameter that holds a running statistic was once saved among the weights.
        weights = {name: x for name, x in saved.group("weights").items() if name not in network.statistics}
        if difference := network.graph.layout.difference(weights):
            raise (ConfigError if model else CheckpointError)(
                f"The saved weights do not fit the model: {difference}."
            )
        policy = cls.fresh(network, network.graph.layout.flatten(weights), normalise)
        try:
            # A module's statistics came with its buffers.
            policy.scaling.restore(
                {name: saved.arrays[f"scaling/{name}"] for name in ("mean", "scale", "reward")}
            )
            policy.moments.count, policy.value_offset = int(description["observed"]), saved_offset(saved)
            policy.moments.mean[:], policy.moments.squares[:] = (
                saved.group("moments")[n] for n in ("mean", "squares")
            )
            policy.multipliers = {name: float(x) for name, x in description.get("multipliers", {}).items()}
            policy.gamma = None if description.get("gamma") is None else float(description["gamma"])
            policy.offline, policy.mixed = bool(description.get("offline")), bool(description.get("mixed"))
            policy.settings, policy.imported = saved_settings(saved), is_imported(saved)
            policy.shared, policy.atari = saved_values(saved), dict(description["atari"])
        except DAMAGE as error:
            raise CheckpointError(f"The saved agent's statistics are damaged: {error!r}.") from error
        return policy


def saved_architecture(saved: Saved, model: Model | Callable[..., Any] | None) -> tuple[Architecture, bool]:
    """Return a saved agent's architecture, and whether its observations are normalised."""
    try:
        description = migrated(saved.state["agent"])
        interface, settings = Interface.from_saved(description["interface"]), description["model"]
        code = dict(description["code"])
        heads, conversions = _heads(description["heads"]), _conversions(description["conversions"], interface)
        normalise, code_seed = bool(description["normalise"]), int(description.get("code_seed", 0))
        if settings and settings["encoder"] not in (None, *CONVOLUTIONS):
            raise ValueError("unknown encoder")
        recorded = Model(**{"layer_norm": False} | settings) if settings else None
        interface.mismatch(interface)  # Builds both spaces.
    except DAMAGE as error:
        raise CheckpointError(f"The saved agent's description is damaged: {error!r}.") from error
    architecture = architecture_for(interface, _with_code(recorded, code, model), heads=heads)
    architecture = dataclasses.replace(architecture, conversions=conversions)
    if own := architecture.own:
        own.seed = code_seed
        own.buffers = saved.group("buffers")
        own.examples, own.refusal = saved.arrays.get("examples"), description.get("refusal")
    return architecture, normalise


def _heads(described: dict[str, Any]) -> Heads:
    try:
        return Heads.from_saved(described)
    except ConfigError as error:
        raise ValueError(str(error)) from None


def _conversions(described: Any, interface: Interface) -> tuple[MeanConversion, ...]:
    found = []
    for from_tanh, to_tanh, *rows in described:
        numbers = np.array(rows, float).reshape(4, interface.actions.continuous).tolist()
        found.append(MeanConversion(bool(from_tanh), bool(to_tanh), *map(tuple, numbers)))
    return tuple(found)


def _from_graph(saved: Saved, architecture: Architecture, given: Mapping[str, SharedValue]) -> Network:
    own, description = architecture.own, saved.state["agent"].get("graph")
    assert own is not None
    if description is None:
        own.make()  # It asks for the code.
    try:
        values = {name: saved.group("shared")[name] for name in description["shared"]}
        shapes = {name: array.shape for name, array in saved.group("weights").items()}
        sizes = {name: array.size for name, array in values.items()}
        statistics = {name: own.buffers[name] for name in description.get(STATISTICS, ())}
        count = sum(array.size for array in statistics.values())
        graph = graph_from_saved(description, saved.arrays["constants"], shapes, sizes, architecture, count)
        own.state_keys = dict(description["state_keys"])
    except DAMAGE as error:
        raise CheckpointError(f"The saved agent's graph is damaged: {error!r}.") from error
    shared = {name: given.get(name) or SharedValue(name, array) for name, array in values.items()}
    return Network(architecture, graph, lowered=Lowered(graph, shared), statistics=statistics)


def saved_offset(saved: Saved) -> float:
    return float(saved.state["agent"].get("value_offset", 0.0))


def saved_settings(saved: Saved) -> dict[str, Any]:
    try:
        return {name: x for name, x in saved.state["agent"].get("settings", {}).items() if x is not None}
    except DAMAGE as error:
        raise CheckpointError(f"The saved agent's description is damaged: {error!r}.") from error


def is_imported(saved: Saved) -> bool:
    return bool(saved.state.get("agent", {}).get("imported"))


def saved_values(saved: Saved) -> dict[str, Snapshot]:
    try:
        versions = saved.state["agent"]["shared"]
        return {name: Snapshot.of(array, versions[name]) for name, array in saved.group("shared").items()}
    except DAMAGE as error:
        raise CheckpointError(f"The saved agent's description is damaged: {error!r}.") from error


def describe_model(architecture: Architecture) -> tuple[dict[str, Any], dict[str, str]]:
    """The built-in network's settings, and the name of the user's `model` or `encoder` if there is one."""
    own, settings = architecture.own, dict(vars(architecture.model)) if architecture.model else {}
    if own is None:
        return settings, {}
    return (settings | {"encoder": None}, {"encoder": own.name}) if settings else ({}, {"model": own.name})


def _with_code(recorded: Model | None, code: dict[str, str], given: Any) -> Any:
    if "model" in code:
        absent = AbsentCode(str(code["model"]), "network")
        return given if callable(given) else absent if given is None else absent()
    if "encoder" in code and recorded:
        absent, encoder = AbsentCode(str(code["encoder"]), "encoder"), getattr(given, "encoder", given)
        return dataclasses.replace(
            recorded, encoder=encoder if callable(encoder) else absent if given is None else absent()
        )
    return recorded
