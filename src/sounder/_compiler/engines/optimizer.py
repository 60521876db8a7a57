"""Adam, RMSprop, SGD and Muon on the flat vector."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np

from sounder._compiler.graph import Graph
from sounder._compiler.layout import Layout, aligned, zeros
from sounder._kernels import muon
from sounder._kernels.optimizer import NO_OPTIMIZER, RULES, OptimizerState, apply_gradient
from sounder._workers.block import Fields
from sounder.errors import ConfigError

_NARROW = 64
"""Muon's cost grows with the square of a matrix's shorter side. Beyond this it outweighs that of the gradient."""


def optimizer_fields(size: int, writers: int = 1) -> Fields:
    """The weights and all that an optimizer keeps. In shared memory, several processes can step them."""
    return dict.fromkeys(("weights", "first", "second"), ((size,), np.float32)) | {
        "counts": ((writers,), np.int64)
    }


class Rule(NamedTuple):
    """`sparsities` has, by their names, the parameters that an L1 decay applies to, and its strength."""

    name: str
    epsilon: float
    max_norm: float
    weight_decay: float = 0.0
    sparsities: Mapping[str, float] = {}


class GroupOptions(NamedTuple):
    """A group of parameters takes one of the optimizer's steps in `period`, at `lr_scale` times its rate."""

    lr_scale: float = 1.0
    period: int = 1


class TargetUpdate(NamedTuple):
    """Whenever a weight is stepped, its twin among the `weights` of a target network follows by the share `tau`."""

    weights: np.ndarray = NO_OPTIMIZER.target
    tau: float = 0.0


NO_TARGET = TargetUpdate()


class Applies(Protocol):
    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None: ...


class Optimizer:
    """Clips, refuses a non-finite gradient, and steps one group. See `OptimizerState` for `slot` and `totals`."""

    def __init__(
        self,
        graph: Graph,
        arrays: dict[str, np.ndarray],
        rule: Rule,
        totals: np.ndarray,
        slot: int = 0,
    ) -> None:
        weights, first, second, counts = (arrays[name] for name in ("weights", "first", "second", "counts"))
        numbers = float(rule.epsilon), float(rule.max_norm), float(rule.weight_decay)
        self._graph, self._sparsities = graph, rule.sparsities
        narrow = _narrow_matrices(graph.layout) if rule.name == "muon" else {}
        self._matrices = {name: shape for name, shape in narrow.items() if name not in rule.sparsities}
        self.state = OptimizerState(RULES[rule.name], *numbers, weights, first, second, counts, slot, totals)
        self.ranges = {group: graph.layout.ranges(names) for group, names in graph.groups.items()}
        self.has_periods = False
        """Whether some group sits out some steps."""
        if self._matrices or self._sparsities:
            self.configure({})

    def configure(self, groups: Mapping[str, GroupOptions], target: TargetUpdate = NO_TARGET) -> None:
        """Give groups their own rates and periods, and a target network. Where groups overlap, the later one counts."""
        layout, options = self._graph.layout, dict.fromkeys(self._graph.layout.offsets, GroupOptions())
        for group, own in groups.items():
            if not (own.period >= 1 and own.period % 1 == 0 and own.lr_scale >= 0):
                raise ConfigError(
                    f"The group {group!r} needs a whole period from 1 and a rate from 0, not {own}."
                )
            options |= dict.fromkeys(self._graph.group(group), own)
        segments, scales, sparsities, matrices, scratch = [], [], [], [], 0
        for (own, sparsity, matrix), names in groupby(
            options, lambda n: (options[n], self._sparsities.get(n, 0.0), n if n in self._matrices else "")
        ):
            shape = self._matrices.get(matrix, (0, 0))
            for span in layout.ranges(names):
                segments.append((*span, own.period))
                scales.append(own.lr_scale)
                sparsities.append(sparsity)
                matrices.append((*shape, scratch))
            scratch += aligned(muon.scratch_size(*shape))
        self.has_periods = any(own.period > 1 for own in options.values())
        self.state = self.state._replace(
            segments=np.array(segments, np.int64).reshape(-1, 3),
            scales=np.array(scales, np.float64),
            sparsities=np.array(sparsities, np.float64),
            matrices=np.array(matrices, np.int64).reshape(-1, 3),
            scratch=zeros(scratch),
            muon=muon.muon.address if scratch else 0,
            target=target.weights,
            tau=float(target.tau),
        )

    def apply(self, gradient: np.ndarray, group: str, rate: float) -> None:
        apply_gradient.unchecked(self.state, gradient, self.ranges[group], rate)


def _narrow_matrices(layout: Layout) -> dict[str, tuple[int, int]]:
    """Return the rows and columns, as they are stored, of the parameters that Muon steps.

    They are the kernels of convolutions, and the matrices with few inputs and at least as many outputs. A first
    layer gains the most, because its inputs are correlated. A network's outputs are left to Adam.
    """
    found = {}
    for name, shape in layout.shapes.items():
        if len(shape) < 2 or not layout.count(name):
            continue
        outputs, inputs, order = shape[0], layout.count(name) // shape[0], layout.orders[name]
        if 1 < min(outputs, inputs) <= _NARROW and (len(shape) > 2 or inputs <= outputs):
            if order[0] == 0:
                found[name] = outputs, inputs
            elif order[-1] == 0:
                found[name] = inputs, outputs
    return found
