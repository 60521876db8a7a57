"""Any nest of state tensors as one row for each environment."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sounder._compiler.torch_internals import pytree
from sounder.errors import ConfigError


class StatePacking:
    """`initial(n)` gives the state of `n` environments, in which the batch may be on any axis."""

    def __init__(self, initial: Callable[[int], Any]) -> None:
        two, self._nesting = pytree.tree_flatten(initial(2))
        self._axes = [_batch_axis(*pair) for pair in zip(two, pytree.tree_leaves(initial(3)), strict=True)]
        self._shapes = [
            None if axis is None else part.movedim(axis, 0).shape[1:]
            for part, axis in zip(two, self._axes, strict=True)
        ]
        self.size = sum(math.prod(shape) for shape in self._shapes if shape is not None)

    def pack(self, state: Any) -> Tensor:
        parts = zip(pytree.tree_leaves(state), self._axes, self._shapes, strict=True)
        return torch.cat(
            [p.movedim(a, 0).reshape(-1, math.prod(s)) for p, a, s in parts if s is not None], dim=1
        )

    def unpack(self, rows: Tensor) -> Any:
        columns = iter(rows.split([math.prod(shape) for shape in self._shapes if shape is not None], dim=1))
        parts = [
            None if shape is None else next(columns).reshape(-1, *shape).movedim(0, axis or 0)
            for axis, shape in zip(self._axes, self._shapes, strict=True)
        ]
        # Copies, which the user's code may change.
        parts = [None if x is None else x.clone(memory_format=torch.contiguous_format) for x in parts]
        return pytree.tree_unflatten(parts, self._nesting)


def _batch_axis(for_two: Any, for_three: Any) -> int | None:
    if for_two is None:
        return None
    if isinstance(for_two, Tensor):
        for axis, sizes in enumerate(zip(for_two.shape, for_three.shape, strict=True)):
            if sizes == (2, 3):
                return axis
    raise ConfigError(
        "initial_state(n) must return tensors, or tuples, lists or dicts of them, with an axis of n."
    )
