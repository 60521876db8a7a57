"""An architecture's graph, and its first weights."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from sounder._compiler.graph import STATISTICS, Graph, parameters_of
from sounder._compiler.layout import Layout, zeros
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.sources import parameter
from sounder._compiler.tracing.lowered import Lowered
from sounder._compiler.values import Value
from sounder._data.batch import Batch, batch_fields
from sounder._data.normaliser import Scaling
from sounder._models import built_in, critics
from sounder._models.architecture import Architecture
from sounder._models.distributions import Categoricals
from sounder._models.inputs import Inputs, masks
from sounder._models.model import Model
from sounder._workers.block import Block, Fields
from sounder._workers.machine import require_memory

if TYPE_CHECKING:
    from sounder._models.modules.own import OwnModule

_COPIES_OF_WEIGHTS = 8  # Weights, gradient, moments, and their copies for workers and checkpoints.


@dataclass(frozen=True, eq=False)
class Network:
    """The graph has the "outputs", the "values" and the next "states". Its groups are "policy", "critic" and "all".

    `mode_dependent_layers` names the user's layers that act differently in training mode, and whether each does so
    even now.

    The graph calls the user's module, if there is one. A `lowered` graph does the same by itself, on the same layout.
    `refusal` says why this network must run on PyTorch all the same.

    `statistics` has the running statistics of the user's module, as a new scaling starts with them.
    """

    architecture: Architecture
    graph: Graph
    mode_dependent_layers: dict[str, bool] = field(default_factory=dict)
    lowered: Lowered | None = None
    refusal: str | None = None
    statistics: dict[str, np.ndarray] = field(default_factory=dict)

    def compiled_graph(self) -> Graph | None:
        """The one that the compiled engine can run, as things now stand."""
        if self.refusal or (self.lowered and self.lowered.failure()):
            return None
        return self.lowered.graph if self.lowered else self.graph if self.graph.compiles else None

    def without_code(self) -> "Network":
        """Return it for a worker. It must have a `compiled_graph`."""
        if not (lowered := self.lowered):
            return self
        return dataclasses.replace(
            self,
            architecture=self.architecture.without_code(),
            graph=lowered.graph,
            lowered=lowered.for_worker(),
        )

    @property
    def state(self) -> int:
        """Floats of memory for each environment."""
        return self.graph.outputs["states"].width

    def batch_fields(self, steps: int, envs: int, every_final: bool = False) -> Fields:
        architecture = self.architecture
        return batch_fields(
            architecture.interface, architecture.feedback, self.state, steps, envs, every_final
        )

    def blank_batch(self, steps: int, envs: int) -> Batch:
        return Batch(self.architecture.interface, Block(self.batch_fields(steps, envs)))

    def new_scaling(self, normalise: bool) -> Scaling:
        architecture, first = self.architecture, self.flat_statistics()
        scaling = Scaling(architecture.interface.observations, architecture.feedback, normalise, len(first))
        if self.statistics:
            scaling.block[STATISTICS][:] = first
        return scaling

    def flat_statistics(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(array.ravel() for array in self.statistics.values())])

    def statistics_in(self, scaling: Scaling) -> dict[str, np.ndarray]:
        """Return a copy of each, with its own shape and type."""
        found, offset = {}, 0
        for name, first in self.statistics.items():
            numbers = scaling.block[STATISTICS][offset : offset + first.size]
            found[name], offset = numbers.reshape(first.shape).astype(first.dtype), offset + first.size
        return found

    def with_statistics(self, scaling: Scaling) -> "Network":
        """Return a network in which every new copy of the user's module has the statistics that were learnt."""
        if not (self.statistics and (own := self.architecture.own)):
            return self
        learnt = self.statistics_in(scaling)
        own = dataclasses.replace(own, buffers=own.buffers | learnt)
        architecture = dataclasses.replace(self.architecture, own=own)
        return dataclasses.replace(self, architecture=architecture, statistics=learnt)

    def initial_weights(self, seed: int, module: "OwnModule | None" = None) -> np.ndarray:
        """The user's `module` keeps its own."""
        architecture, layout = self.architecture, self.graph.layout
        flat, rng = zeros(layout.size), np.random.default_rng(seed)
        module = module or own_module(architecture)
        own = module.parameters if module else {}
        for name, view in layout.views(flat).items():
            if name in own:
                view[...] = own[name].detach().numpy()
            else:
                built_in.initialise(architecture.model or Model(), layout, name, view, rng)
        return flat


def own_module(architecture: Architecture) -> "OwnModule | None":
    """A fresh one, if the user's code is at hand. Only then is PyTorch imported."""
    if not architecture.own or architecture.own.is_absent:
        return None
    from sounder._models.modules.own import OwnModule

    return OwnModule(architecture)


def build_network(architecture: Architecture, own: "OwnModule | None" = None) -> Network:
    own = own or own_module(architecture)
    graph = build_graph(architecture, own, own.add_to if own else None)
    if not own:
        return Network(architecture, graph)
    return Network(architecture, graph, own.mode_dependent_layers, statistics=own.statistics.read())


def build_graph(
    architecture: Architecture, own: "OwnModule | None", add_own: Callable[[Inputs, Layout], Value] | None
) -> Graph:
    """`add_own` adds the parameters of the user's module, and gives its result."""
    model, actions, layout = architecture.model, architecture.interface.actions, Layout()
    kind, own_state = architecture.heads, own.state_size if own else 0
    state = built_in.state_size(model) if model else own_state
    if kind.critics:
        state += built_in.state_size(critics.model_of(architecture, bool(state)))
    elif model and built_in.has_own_critic(architecture) and not kind.q_values:
        state *= 2
    _require_room(state * ((model and model.memory_size) or 0))
    inputs = Inputs(architecture.interface, architecture.features, state)
    log_std: list[Value] = []
    if actions.continuous and (kind.deterministic or not (own and own.gives_log_std)):
        layout.add("log_std", (actions.continuous,))  # First, so that the critic's parameters are the last.
        log_std.append(parameter("log_std", actions.continuous))
    result = add_own(inputs, layout) if add_own else None
    if model:
        results = built_in.heads(architecture, inputs, layout, result)
    else:
        assert result is not None
        results = built_in.heads_of_own_network(architecture, inputs, layout, result)
    outputs = results["outputs"] = columns(join(results["outputs"], *log_std), 0, architecture.outputs)
    if kind.critics:
        results |= critics.heads(architecture, inputs, layout, results, bool(state))
    if kind.q_values:
        results["values"] = Categoricals(actions, outputs, masks(architecture.interface)).best_value()
    _require_room(layout.size)

    frozen = (own.frozen if own else set()) | ({"log_std"} if kind.deterministic else set())
    learning = [name for name in layout.shapes if name not in frozen]
    in_policy = parameters_of(outputs) | (own.policy_parameters if own else set())
    if (
        kind.critics
    ):  # A policy's gradient teaches an encoder little, and unsettles the critics that share it.
        in_policy = {name for name in in_policy if not name.startswith("encoder.")} | {critics.TEMPERATURE}
    groups = {
        "all": tuple(learning),
        "policy": tuple(name for name in learning if name in in_policy),
        "critic": tuple(name for name in learning if name not in in_policy),
    }
    return Graph(results | {"states": inputs.next_states()}, layout, groups)


def _require_room(weights: int) -> None:
    require_memory(4 * _COPIES_OF_WEIGHTS * weights, "Training this model", "Make it smaller.")
