"""An architecture's graph, and its first weights."""

from dataclasses import dataclass, field

import numpy as np

from sounder._data.batch import Batch, batch_fields
from sounder._data.normaliser import Scaling
from sounder._networks import built_in
from sounder._networks.architecture import Architecture
from sounder._networks.distributions import Categoricals
from sounder._networks.graph import Graph, parameters_of
from sounder._networks.inputs import Inputs, masks
from sounder._networks.layout import Layout, zeros
from sounder._networks.model import Model
from sounder._networks.operations.movement import columns, join
from sounder._networks.operations.sources import parameter
from sounder._networks.values import Value
from sounder._workers.block import Block, Fields
from sounder._workers.machine import require_memory

_COPIES_OF_WEIGHTS = 8  # Weights, gradient, moments, and their copies for workers and checkpoints.


@dataclass(frozen=True, eq=False)
class Network:
    """The graph has the "outputs", the "values" and the next "states". Its groups are "policy", "critic" and "all".

    `mode_dependent_layers` names the user's layers that act differently in training mode, and whether each does so
    even now.
    """

    architecture: Architecture
    graph: Graph
    mode_dependent_layers: dict[str, bool] = field(default_factory=dict)

    @property
    def state(self) -> int:
        """Floats of memory for each environment."""
        return self.graph.outputs["states"].width

    def batch_fields(self, steps: int, envs: int) -> Fields:
        return batch_fields(self.architecture.interface, self.architecture.feedback, self.state, steps, envs)

    def blank_batch(self, steps: int, envs: int) -> Batch:
        return Batch(self.architecture.interface, Block(self.batch_fields(steps, envs)))

    def new_scaling(self, normalise: bool) -> Scaling:
        return Scaling(self.architecture.interface.observations, self.architecture.feedback, normalise)

    def initial_weights(self, seed: int) -> np.ndarray:
        """The user's modules keep their own."""
        architecture, layout = self.architecture, self.graph.layout
        flat, rng, own = zeros(layout.size), np.random.default_rng(seed), {}
        if architecture.own:
            from sounder._networks.modules.own import OwnModule

            own = OwnModule(architecture).parameters
        for name, view in layout.views(flat).items():
            if name in own:
                view[...] = own[name].detach().numpy()
            else:
                built_in.initialise(architecture.model or Model(), name, view, rng)
        return flat


def build_network(architecture: Architecture) -> Network:
    model, actions, layout, own = architecture.model, architecture.interface.actions, Layout(), None
    if architecture.own:
        from sounder._networks.modules.own import OwnModule

        own = OwnModule(architecture)
    state = built_in.state_size(model, architecture.q_values) if model else own.state_size if own else 0
    _require_room(state * ((model and model.memory_size) or 0))
    inputs = Inputs(architecture.interface, architecture.features, state)
    log_std: list[Value] = []
    if actions.continuous and not (own and own.gives_log_std):
        layout.add("log_std", (actions.continuous,))  # First, so that the critic's parameters are the last.
        log_std.append(parameter("log_std", actions.continuous))
    result = own.add_to(inputs, layout) if own else None
    if model:
        results = built_in.heads(architecture, inputs, layout, result)
    else:
        assert result is not None
        results = {
            "outputs": columns(result, 0, result.width - 1),
            "values": columns(result, result.width - 1, 1),
        }
    outputs = results["outputs"] = join(results["outputs"], *log_std)
    if architecture.q_values:
        results["values"] = Categoricals(actions, outputs, masks(architecture.interface)).best_value()
    _require_room(layout.size)

    learning = [name for name in layout.shapes if not (own and name in own.frozen)]
    in_policy = parameters_of(outputs) | (own.policy_parameters() if own else set())
    groups = {
        "all": tuple(learning),
        "policy": tuple(name for name in learning if name in in_policy),
        "critic": tuple(name for name in learning if name not in in_policy),
    }
    graph = Graph(results | {"states": inputs.next_states()}, layout, groups)
    return Network(architecture, graph, own.mode_dependent_layers() if own else {})


def _require_room(weights: int) -> None:
    require_memory(4 * _COPIES_OF_WEIGHTS * weights, "Training this model", "Make it smaller.")
