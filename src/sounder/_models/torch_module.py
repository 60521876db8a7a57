"""A network as an `nn.Module`: a tree of PyTorch's own layers, whose parameters view the flat vector."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sounder._compiler.engines.pytorch.evaluation import TensorPass
from sounder._compiler.graph import SHARED, STATISTICS
from sounder._compiler.modes import default_modes
from sounder._compiler.operations.convolution import convolution
from sounder._compiler.operations.sources import parameter
from sounder._compiler.order import reachable
from sounder._compiler.values import Value
from sounder._data.normaliser import Scaling
from sounder._models.network import Network, own_module
from sounder._specs import structure
from sounder.errors import ConfigError

_PARTS = ("encoder", "network", "actor", "critic", "policy", "deviation", "value", "heads")


class _Branch(nn.Module):
    """Holds layers by their names. Its root computes with them."""


def _layer(name: str, shapes: dict[str, tuple[int, ...]], strides: dict[str, int]) -> nn.Module:
    shape, biased = shapes[f"{name}.weight"], f"{name}.bias" in shapes
    if len(shape) == 1:
        return nn.LayerNorm(shape[0], device="meta")
    if len(shape) == 2:
        return nn.Linear(shape[1], shape[0], biased, device="meta")
    return nn.Conv2d(shape[1], shape[0], shape[2], strides[name], device="meta")


def _branch(children: dict[str, Any]) -> nn.Module:
    """From nested dicts of layers."""
    made = {key: _branch(child) if isinstance(child, dict) else child for key, child in children.items()}
    if isinstance(next(iter(made.values())), nn.Conv2d):
        return nn.Sequential(*(each for layer in made.values() for each in (layer, nn.ReLU(inplace=True))))
    if "0" in made:
        return nn.ModuleList(made.values())
    branch = _Branch()
    for key, child in made.items():
        branch.add_module(key, child)
    return branch


class NetworkModule(nn.Module):
    """Its parameters are views of `weights`, a flat tensor. `own` is the user's part of it, if its code is at hand.

    The user's code may rely on contiguous parameters. Those that are stored in another order are copies: see `refresh`.
    The user's running statistics follow those in `scaling`, if it is given.
    """

    def __init__(self, network: Network, weights: Tensor, scaling: Scaling | None = None) -> None:
        super().__init__()
        self._network, self._layout = network, network.graph.layout
        self._scaling, self._statistics = scaling, network.flat_statistics()
        self.own, code = own_module(network.architecture), network.architecture.own
        tree: dict[str, Any] = {self.own.role: self.own.module.to(weights.device)} if self.own else {}
        users = {name for name in self._layout.shapes if code and name.startswith(f"{code.role}.")}
        for name in self._layout.shapes:
            *path, last = name.split(".")
            if last == "weight" and name not in users:
                parent = functools.reduce(lambda branch, key: branch.setdefault(key, {}), path[:-1], tree)
                parent[path[-1]] = _layer(".".join(path), self._layout.shapes, _strides(network))
        for part in _PARTS:
            child = tree.get(part)
            setattr(self, part, _branch(child) if isinstance(child, dict) else child)
        self.log_std: nn.Parameter | None = None
        self.named: dict[str, nn.Parameter] = {}
        """Every parameter of the layout."""
        self._copies: list[tuple[Tensor, Tensor]] = []
        for name, view in self._layout.views(weights).items():
            if self.own and name in users:
                self.named[name] = self.own.parameters[name]
                self.named[name].data = view.contiguous()
                self._copies += [] if view.is_contiguous() else [(self.named[name].data, view)]
            else:
                self.named[name] = nn.Parameter(view)
                layer, _, last = ("", "", name.replace(".", "/")) if name in users else name.rpartition(".")
                setattr(self.get_submodule(layer), last, self.named[name])
        self._homes = [(x, x.data) for x in self.own.parameters.values()] if self.own else []
        if isinstance(tree.get("encoder"), dict):
            self.encoder.forward = self._encode  # type: ignore[union-attr]
        self.training = False

    @property
    def public(self) -> nn.Module:
        """What the user is shown: their own class, if they gave a whole network."""
        if (code := self._network.architecture.own) and code.is_absent:
            code.make()  # It asks for the code.
        return self.own.module if self.own and self.own.role == "network" else self

    def refresh(self) -> None:
        """Call it when the weights or the statistics may have changed."""
        self.reattach()
        for copy, view in self._copies:
            copy.copy_(view)
        scaling = self._scaling
        if scaling and self._statistics.size and (self._statistics != scaling.block[STATISTICS]).any():
            self._statistics[:] = scaling.block[STATISTICS]
            for own in filter(None, (self.own, vars(self).get("_twin"))):
                own.statistics.write(self._network.statistics_in(scaling))

    def reattach(self) -> None:
        """Make views again of the parameters whose data the user's code replaced, as `flatten_parameters` does."""
        for tensor, home in self._homes:
            if tensor.data_ptr() != home.data_ptr():
                tensor.data = home.copy_(tensor.data)

    def forward(
        self, features: Tensor, pixels: Tensor, state: Tensor, starts: Tensor, actions: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Outputs, values and the last state, from normalised `[time × batch, ...]` rows.

        `state` is `[batch, state]` and `starts` is `[time, batch]`. Where the parts of an action depend on each other,
        each part's outputs are for the earlier ones in `actions`, which count from 0.
        """
        graph = self._network.graph.outputs
        wanted: tuple[Value, ...] = graph["outputs"], graph["values"]
        if self._network.state:
            wanted += (graph["states"],)
        if actions is None and self._network.architecture.interface.dependent_parts:
            raise ConfigError(
                "This network's later outputs depend on the earlier parts of an action. Pass actions=."
            )
        outputs, values, *states = self._evaluate(wanted, features, pixels, state, starts, actions)
        return outputs, values.squeeze(1), states[0].unflatten(0, starts.shape)[-1] if states else state

    def call_own(self, *rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """The user's module or, given a flat row of other `weights`, a second copy of it that has those."""
        assert self.own is not None
        if weights is None:
            result = self.own(*rows)
            self.reattach()
            return result
        views = self._layout.views(weights[0])
        with torch.no_grad():
            for name, own in self._twin.parameters.items():
                own.copy_(views[name])
            return self._twin(*rows)

    @functools.cached_property
    def _twin(self) -> Any:
        twin: Any = own_module(self._network.architecture)
        twin.module.to(next(self.parameters()).device)
        twin.statistics.write(self.own.statistics.read() if self.own else {})
        return twin

    def stored(self, name: str) -> Tensor:
        """A parameter as a graph sees it."""
        return self.named[name].permute(self._layout.orders[name]).reshape(1, -1)

    def _evaluate(
        self,
        values: tuple[Value, ...],
        features: Tensor,
        pixels: Tensor,
        state: Tensor,
        starts: Tensor,
        actions: Tensor | None = None,
    ) -> list[Tensor]:
        ones = features.new_ones(1, features.shape[1] + pixels.shape[1])
        arguments = {"features": features, "pixels": pixels, "states": state, "starts": starts.reshape(-1, 1)}
        arguments |= {"mean": 0 * ones, "scale": ones, "limit": features.new_full((1, 1), math.inf)}
        if actions is not None:
            arguments["actions"] = actions.float()
        arguments[STATISTICS] = features.new_tensor(self._statistics)[None]
        arguments["masks"] = features.new_ones(
            features.shape[0], self._network.architecture.interface.actions.logits
        )
        for name, value in (self._network.lowered.shared if self._network.lowered else {}).items():
            arguments[SHARED + name] = features.new_tensor(value.get().tolist()).reshape(1, -1)
        return TensorPass(self.stored, arguments.__getitem__, self.call_own, features.device, *starts.shape)(
            *values
        )

    def _encode(self, observation: Any) -> Tensor:
        """The built-in encoder, on what the user's own would be given."""
        architecture = self._network.architecture
        if architecture.visible_lists:
            raise ConfigError(
                "The built-in encoder of lists and graphs cannot be called by itself. Use agent.act_batch, or give "
                "the model an encoder of your own."
            )
        first = structure.at(observation, architecture.visible[0].path)
        features, pixels = (
            first.new_zeros(len(first), width)
            for width in (architecture.features, architecture.interface.observations.pixels)
        )
        for leaf in architecture.visible:
            x = structure.at(observation, leaf.path)
            (pixels if leaf.in_pixels else features)[:, leaf.columns] = (
                x.movedim(1, 3) if leaf.channels_last else x
            ).flatten(1)
        encoded, starts = self._network.graph.outputs["encoded"], first.new_zeros(1, len(first))
        return self._evaluate((encoded,), features, pixels, features[:, :0], starts)[0]


def _strides(network: Network) -> dict[str, int]:
    """Return the stride of each built-in convolution, by its name."""
    return {
        value.inputs[1].settings[0].removesuffix(".weight"): value.settings[0].stride_down
        for value in reachable(network.graph.outputs.values())
        if value.operation is convolution and value.inputs[1].operation is parameter
    }


def module_on(network: Network, weights: np.ndarray) -> NetworkModule:
    with default_modes():
        return NetworkModule(network, torch.from_numpy(weights))
