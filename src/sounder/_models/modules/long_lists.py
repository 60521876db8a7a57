"""Noticing a module that takes another branch for long lists, which a graph traced on short ones would not."""

import contextlib
import copy
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sounder._compiler import modes
from sounder._compiler.tracing.unsupported import Unsupported, call_traced, users_line
from sounder._models.modules.observations import example_lengths
from sounder._models.modules.own import OwnModule
from sounder._specs.lists import MOST_ITEMS


class _Path(TorchFunctionMode):
    """It records the line, the name and the float arguments of each function of PyTorch's that is called."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str | None, str, list[str]]] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        floats = [repr(x) for x in arguments if isinstance(x, float)]
        self.calls.append((users_line(), getattr(function, "__name__", ""), floats))
        return function(*arguments, **(named or {}))


def require_one_path(own: OwnModule) -> None:
    """Raise `Unsupported` if the module makes other calls on the longest lists than on short ones.

    It runs on tensors that have only shapes, so their size costs nothing. If it raises, the calls up to there count.
    """
    lengths = example_lengths(own.architecture)
    short, longer = (own.examples(2, {n: x + more for n, x in lengths.items()}) for more in (0, 1))
    paths = []
    for more in (0, MOST_ITEMS - min(lengths.values())):
        widths = (a.shape[1] + more * (b.shape[1] - a.shape[1]) for a, b in zip(short, longer, strict=True))
        rows, path = [torch.empty(2, width, device="meta") for width in widths], _Path()
        with contextlib.suppress(Exception), modes.default_modes(), torch.no_grad():
            module = copy.deepcopy(own.module).to("meta")
            with torch.device("meta"), path:
                call_traced(own.call, module, rows)
        paths.append(path.calls)
    for usual, other in zip(*paths, strict=False):
        if usual != other:
            raise Unsupported("takes another branch for long lists", other[0] or usual[0])
