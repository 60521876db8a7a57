"""Whether float32, in which a graph computes, can stand for the type that PyTorch computes an operation in."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.torch_internals import pytree, storage_of
from sounder._compiler.tracing.codes import Codebook, Codes
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import WHOLE_IN_FLOAT32

_ADDS = {"add", "sub", "rsub"}
_ACCUMULATES = {"scatter_add", "index_add", "scatter", "scatter_reduce"}
_GROWS = {
    *(_ADDS | _ACCUMULATES),
    *("mul", "pow", "div", "floor_divide", "neg", "sum", "cumsum", "prod"),
    *("mm", "bmm", "mv", "addmm", "baddbmm", "convolution", "avg_pool2d"),
}
_KEEPS_DIGITS = {
    *("mul", "div", "reciprocal", "sqrt", "rsqrt", "neg", "abs", "relu", "tanh", "sigmoid", "where"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "cat", "stack", "clone", "repeat", "index"),
}
"""Their results have about the relative error of their inputs."""


def _is_whole(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point


class Precision:
    """Follows one pass, and raises `Unsupported` where the graph would lose digits that PyTorch keeps."""

    def __init__(self, book: Codebook) -> None:
        self._book = book
        self._rounded: dict[int, Tensor] = {}
        """The float64 tensors whose last digits the graph has lost, by their storage."""

    def check(self, name: str, arguments: Any, coded: Any, result: Tensor, codes: Codes) -> None:
        """`coded` is the `arguments` with codes for tensors, and `codes` are the `result`'s."""
        leaves = pytree.tree_leaves(arguments)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        if result.dtype in (torch.float16, torch.bfloat16):
            raise Unsupported(f"rounds to {result.dtype}")
        if name in ("sum", "cumsum", "prod") and _is_whole(result.dtype) and tensors[0].is_floating_point():
            raise Unsupported(f"rounds to {result.dtype} inside {name}")
        if result.dtype == torch.float64 or any(x.dtype == torch.float64 for x in tensors):
            self._check_doubles(name, leaves, tensors, result)
        if _is_whole(result.dtype) and name in _GROWS:
            self._check_range(result.dtype, name, codes)
            for operand in pytree.tree_leaves(coded):
                if isinstance(operand, np.ndarray):
                    self._check_range(torch.int64, name, operand)
        if _is_whole(result.dtype) and (result.dtype != torch.bool or _is_whole(tensors[0].dtype)):
            _check_constants(leaves, whole=result.dtype != torch.bool and name in ("masked_fill", "fill"))

    def admit(self, tensor: Tensor) -> None:
        """Call it for an input, which the graph gets as float32."""
        if tensor.dtype == torch.float64:
            self._rounded[storage_of(tensor)] = tensor

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Call it when one tensor is written into another."""
        self.check("_to_copy", source, (), target, np.zeros(0, np.int64))

    def _check_range(self, dtype: torch.dtype, name: str, codes: Codes) -> None:
        if dtype == torch.bool and name not in _ACCUMULATES:
            return
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        low, high = self._book.range_of(codes)
        if low < max(least, -WHOLE_IN_FLOAT32) or high > min(most, WHOLE_IN_FLOAT32):
            limit = f"{WHOLE_IN_FLOAT32:,}" if most > WHOLE_IN_FLOAT32 else f"the range of {dtype}"
            raise Unsupported(f"computes with whole numbers that may go beyond {limit}, in {name}")

    def _check_doubles(self, name: str, leaves: list[Any], tensors: list[Tensor], result: Tensor) -> None:
        """A difference, a sum or a comparison can bring out the digits that rounding to float32 has lost."""
        rounded = any(storage_of(x) in self._rounded for x in tensors)
        if result.dtype == torch.float32:  # A conversion, or a float64 number beside a float32 tensor.
            return
        if name == "_to_copy" and not rounded:
            return
        adds_little = len(tensors) == 1 and all(abs(x) <= 1 for x in leaves if isinstance(x, int | float))
        is_safe = name in _KEEPS_DIGITS or name in ("pow", "_to_copy") or name in _ADDS
        is_floor = any(x in ("floor", "trunc") for x in leaves if isinstance(x, str))
        cancels = name in _ADDS and rounded and not adds_little
        if not is_safe or is_floor or cancels or result.dtype != torch.float64:
            raise Unsupported(f"needs the precision of float64, in {name}")
        self._rounded[storage_of(result)] = result


def _check_constants(leaves: list[Any], whole: bool) -> None:
    """Beside whole numbers, each must be one that float32 has. Where PyTorch would drop its fraction, `whole` too."""
    for x in leaves:
        if isinstance(x, Tensor) and _is_whole(x.dtype):
            x = x.long()
            if not torch.equal(x.float().long(), x):
                raise Unsupported(f"computes with whole numbers beyond {WHOLE_IN_FLOAT32:,}")
        elif isinstance(x, int) and int(np.float32(x)) != x:
            raise Unsupported(f"computes with whole numbers beyond {WHOLE_IN_FLOAT32:,}")
        elif whole and (isinstance(x, Tensor) or (isinstance(x, float) and math.modf(x)[0])):
            raise Unsupported("fills whole numbers with a fraction")
