"""An architecture's graph, and its first weights."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from sounder._compiler.graph import STATISTICS, Graph
from sounder._compiler.layout import zeros
from sounder._compiler.tracing.lowered import Lowered
from sounder._data.batch import Batch, batch_fields
from sounder._data.normaliser import Scaling
from sounder._models.architecture import Architecture
from sounder._models.assembly import AddOwn, assemble
from sounder._models.initialisers import Initialiser
from sounder._models.resizing import reassembled
from sounder._specs.interface import Interface
from sounder._workers.block import Block, Fields
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._models.modules.own import OwnModule


@dataclass(frozen=True, eq=False)
class Network:
    """The graph has the "outputs", the "values" and the next "states". `assembly.py` says what else.

    `mode_dependent_layers` names the user's layers that act differently in training mode, and whether each does so
    even now.

    The graph calls the user's module, if there is one. A `lowered` graph does the same by itself, on the same layout.
    `refusal` says why this network must run on PyTorch all the same.

    `statistics` has the running statistics of the user's module, as a new scaling starts with them. `short_faults` has
    what goes wrong in that module if a list is ever so short, by the list's number and its count of items.
    """

    architecture: Architecture
    graph: Graph
    mode_dependent_layers: dict[str, bool] = field(default_factory=dict)
    lowered: Lowered | None = None
    refusal: str | None = None
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    initialisers: dict[str, Initialiser] = field(default_factory=dict)
    short_faults: dict[tuple[int, int], str] = field(default_factory=dict)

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

    def resized(self, interface: Interface) -> "Network":
        """Return it for lists of other capacities, on the same layout. It must have no `extra_loss` lowered into it."""
        architecture = self.architecture.resized(interface)
        if not architecture.own:
            return build_network(architecture)

        @functools.cache
        def moved(graph: Graph) -> Graph:
            outputs = reassembled(graph.outputs, graph.layout, self.architecture, architecture)
            return dataclasses.replace(graph, outputs=outputs)

        lowered = self.lowered and dataclasses.replace(self.lowered, graph=moved(self.lowered.graph))
        return dataclasses.replace(self, architecture=architecture, graph=moved(self.graph), lowered=lowered)

    def require_items(self, features: np.ndarray) -> None:
        """Refuse rows of features in which a list has too few items for the user's module."""
        for (number, count), fault in self.short_faults.items():
            if (features[..., self.architecture.interface.observations.lists[number].count] == count).any():
                raise ConfigError(fault)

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
            elif name in self.initialisers:
                view[...] = self.initialisers[name].draw(view.shape, rng)
        return flat


def own_module(architecture: Architecture) -> "OwnModule | None":
    """A fresh one, if the user's code is at hand. Only then is PyTorch imported."""
    if not architecture.own or architecture.own.is_absent:
        return None
    from sounder._models.modules.own import OwnModule

    return OwnModule(architecture)


def build_network(architecture: Architecture, own: "OwnModule | None" = None) -> Network:
    own = own or own_module(architecture)
    graph, initialisers = assemble(architecture, own, own.add_to if own else None)
    if not own:
        return Network(architecture, graph, initialisers=initialisers)
    from sounder._models.modules.padding import check_padding

    network = Network(
        architecture,
        graph,
        own.mode_dependent_layers,
        statistics=own.statistics.read(),
        initialisers=initialisers,
        short_faults=check_padding(own),
    )
    if architecture.own and architecture.own.examples is not None:
        network.require_items(architecture.own.examples)
    return network


def build_graph(architecture: Architecture, own: "OwnModule", add_own: AddOwn) -> Graph:
    """Return the graph in which `add_own` stands for the user's module."""
    return assemble(architecture, own, add_own)[0]
