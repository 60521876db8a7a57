"""A graph's values behind the methods of PyTorch's tensors, so that a loss reads as it would in PyTorch.

Nothing here computes, or imports PyTorch. A view only rearranges a list of columns, and adds nothing to the graph
until arithmetic needs those columns in order.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from sounder._compiler import formulas
from sounder._compiler.operations import elementwise as ops
from sounder._compiler.operations.batch import batch_max, batch_mean, share
from sounder._compiler.operations.movement import join, take
from sounder._compiler.operations.reductions import add_up, largest
from sounder._compiler.operations.sources import NOTHING, constant
from sounder._compiler.selection import select
from sounder._compiler.values import Value
from sounder.errors import ConfigError

Axes = int | Sequence[int] | None
Number = float


class _Batch(int):
    def __repr__(self) -> str:
        return "batch"

    def _refuse(self, other: Any) -> NoReturn:
        raise ConfigError(
            "The size of the batch is not a number in a loss. Use x.mean() for x.sum() / len(x)."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


BATCH = _Batch(-1)
"""The length of the batch's axis in a shape. One graph serves every size of minibatch."""


class Extreme(NamedTuple):
    """What `max` and `min` give along an axis."""

    values: "Tensor"
    indices: "Tensor"


class NoSuchMethod(ConfigError, AttributeError):
    """A loss asked for something that a graph's tensors do not have."""


def _method(formula: Callable[..., Value]) -> Callable[..., "Tensor"]:
    return lambda *operands: _each(formula, *operands)


def _reflected(formula: Callable[..., Value]) -> Callable[..., "Tensor"]:
    return lambda tensor, other: _each(formula, other, tensor)


class Tensor:
    """A tensor of a loss, which has the common methods of PyTorch's.

    If it has a row for each step, the batch's axis is first. Every element is a float32, and a truth is 1 or 0.

    - The operators are `+ - * / **`, the comparisons, and `& | ~`. Numbers and NumPy arrays are constants.
    - An index is made of numbers, slices, lists, `...` and `None`, on every axis but the batch's.
    - `sum`, `mean`, `var`, `std`, `amax`, `amin`, `logsumexp`, `softmax` and `log_softmax` also work over the batch,
      with axis 0 or with none. So do `max()` and `min()`. They count only valid steps.
    - `torch.exp(x)` and the like work too, as do the functions `cat`, `stack` and `where`.
    - The size of the batch is not a number, so write `x.mean()` for `x.sum() / len(x)`.
    """

    __array_ufunc__ = None  # So that NumPy leaves `array * tensor` to this class.

    def __init__(self, value: Value, dims: Sequence[int] | None = None) -> None:
        """Fold the columns of a graph's `value` into the axes `dims`."""
        self._source, self._batched = value, value.per_step
        dims = [value.width] if dims is None else dims
        self._columns = np.arange(value.width).reshape([1, *dims] if self._batched else dims)
        """Which column of the source each element is. Here the batch's axis has length 1."""

    @property
    def value(self) -> Value:
        """The graph's value that has these elements, in row-major order."""
        return select(self._source, self._columns.ravel()) if self._columns.size else NOTHING

    @property
    def shape(self) -> tuple[int, ...]:
        return (BATCH, *self._columns.shape[1:]) if self._batched else self._columns.shape

    @property
    def ndim(self) -> int:
        return self._columns.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def map(self, function: Callable[[Value], Value]) -> "Tensor":
        """Return a tensor of this shape, whose value is a function of this one's."""
        return _shaped(function(self.value), self._columns.shape, self._batched)

    def __repr__(self) -> str:
        return f"Tensor{list(self.shape)}"

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "A loss is built once, before its numbers are known, so Python cannot branch on a tensor or read it. "
            "Use x.where(condition, y)."
        )

    def __float__(self) -> NoReturn:
        self.__bool__()

    def __len__(self) -> int:
        return 0 + self.shape[0]  # The batch's length refuses arithmetic.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        """Let `torch.minimum(a, b)` mean `a.minimum(b)`, and likewise for every other method."""
        if whole := {"cat": cat, "stack": stack, "where": where}.get(function.__name__):
            return whole(*arguments, **named or {})  # type: ignore[operator]
        return getattr(as_tensor(arguments[0]), function.__name__)(*arguments[1:], **named or {})

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(sorted(each for each in vars(Tensor) if not each.startswith("_")))
        raise NoSuchMethod(f"The tensors of a loss have no {name!r}. They have: {known}.")

    # Element by element.

    __add__, __radd__ = _method(ops.add), _reflected(ops.add)
    __sub__, __rsub__ = _method(ops.subtract), _reflected(ops.subtract)
    __mul__, __rmul__ = _method(ops.multiply), _reflected(ops.multiply)
    __truediv__, __rtruediv__ = _method(ops.divide), _reflected(ops.divide)
    __neg__, __abs__, __rpow__ = _method(ops.negate), _method(ops.absolute), _reflected(ops.power)
    __lt__, __gt__ = _method(ops.less), _reflected(ops.less)
    __le__ = _method(lambda a, b: ops.within(a, -math.inf, b))
    __ge__ = _method(lambda a, b: ops.within(a, b, math.inf))
    __eq__, __ne__ = _method(ops.equal), _method(lambda a, b: 1 - ops.equal(a, b))  # type: ignore[assignment]
    __hash__ = object.__hash__
    __and__ = __rand__ = _method(ops.multiply)
    __or__ = __ror__ = _method(ops.maximum)
    __invert__ = _method(lambda x: 1 - x)
    abs, sqrt, square = _method(ops.absolute), _method(ops.sqrt), _method(lambda x: x * x)
    exp, log, log1p = _method(ops.exp), _method(ops.log), _method(ops.log1p)
    tanh, sigmoid, relu = _method(ops.tanh), _method(ops.sigmoid), _method(ops.relu)
    sin, cos, sign = _method(ops.sin), _method(ops.cos), _method(lambda x: (x > 0) - (x < 0))
    floor, ceil, long = _method(ops.floor), _method(lambda x: -ops.floor(-x)), _method(formulas.truncate)
    minimum, maximum, detach = _method(ops.minimum), _method(ops.maximum), _method(ops.detach)
    add, sub, mul, div, neg = __add__, __sub__, __mul__, __truediv__, __neg__
    eq, ne, lt, le, gt, ge = __eq__, __ne__, __lt__, __le__, __gt__, __ge__
    reciprocal, rsqrt = _method(lambda x: 1 / x), _method(lambda x: 1 / ops.sqrt(x))

    def pow(self, exponent: Any) -> "Tensor":
        if isinstance(exponent, int | Number) and exponent in (0.5, 1, 2):
            return self if exponent == 1 else self.square() if exponent == 2 else self.sqrt()
        return _each(ops.power, self, exponent)

    __pow__ = pow

    def clamp(self, min: Any = None, max: Any = None) -> "Tensor":
        return _each(ops.clamp, self, -math.inf if min is None else min, math.inf if max is None else max)

    clip = clamp_min = clamp

    def clamp_max(self, max: Any) -> "Tensor":
        return self.clamp(max=max)

    def softplus(self) -> "Tensor":
        return (-self.abs()).exp().log1p() + self.maximum(0)

    def where(self, condition: Any, other: Any) -> "Tensor":
        return where(condition, self, other)

    def masked_fill(self, mask: Any, value: Any) -> "Tensor":
        return where(mask, value, self)

    def float(self) -> "Tensor":
        return self

    clone = float

    # Views.

    def __getitem__(self, key: Any) -> "Tensor":
        keys = list(key) if isinstance(key, tuple) else [key]
        if any(isinstance(each, Tensor) for each in keys):
            raise ConfigError("A tensor cannot be an index in a loss. Use gather, or where.")
        named = sum(each is not None and each is not ... for each in keys)
        dots = next((place for place, each in enumerate(keys) if each is ...), len(keys))
        keys[dots : dots + 1] = [slice(None)] * (self.ndim - named)
        self._require_batch_first(bool(keys) and isinstance(keys[0], slice) and keys[0] == slice(None))
        columns, axis = self._columns, 0
        for each in keys:
            before = columns.ndim
            columns = np.asarray(columns[(*[slice(None)] * axis, each)])
            axis += 1 + columns.ndim - before - (each is None)
        return self._view(columns)

    def reshape(self, *shape: Any) -> "Tensor":
        sizes = _listed(shape)
        if not self._batched:
            return self._view(self._columns.reshape(sizes))
        self._require_batch_first(sizes[:1] == [-1])
        self._require_batch_first(-1 in sizes[1:] or math.prod(sizes[1:]) == self._columns.size)
        return self._view(self._columns.reshape(1, *sizes[1:]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Tensor":
        start, end, shape = self._axis(start_dim), self._axis(end_dim) + 1, self._columns.shape
        self._require_batch_first(start > 0 or math.prod(shape[:end]) == 1)
        return self._view(self._columns.reshape(*shape[:start], -1, *shape[end:]))

    def unsqueeze(self, dim: int) -> "Tensor":
        self._require_batch_first(dim % (self.ndim + 1) > 0)
        return self._view(np.expand_dims(self._columns, dim))

    def squeeze(self, dim: Axes = None) -> "Tensor":
        return self._view(self._columns.squeeze(tuple(a for a in self._axes(dim) if self.shape[a] == 1)))

    def permute(self, *dims: Any) -> "Tensor":
        axes = [self._axis(dim) for dim in _listed(dims)]
        self._require_batch_first(axes[:1] == [0])
        return self._view(self._columns.transpose(axes))

    def transpose(self, dim0: int, dim1: int) -> "Tensor":
        axes = list(range(self.ndim))
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
        return self.permute(axes)

    def expand(self, *shape: Any) -> "Tensor":
        sizes = _listed(shape)
        self._require_batch_first(len(sizes) == self.ndim and sizes[:1] == [-1])
        own = (1,) * (len(sizes) - self.ndim) + self._columns.shape
        columns = np.broadcast_to(
            self._columns, [o if n == -1 else n for o, n in zip(own, sizes, strict=True)]
        )
        if sizes and sizes[0] is BATCH and not self._batched:
            return _shaped(ops.for_each_step(self._view(columns).value), columns.shape, batched=True)
        return self._view(columns)

    def expand_as(self, other: "Tensor") -> "Tensor":
        return self.expand(other.shape)

    def unbind(self, dim: int) -> tuple["Tensor", ...]:
        axis = self._axis(dim)
        self._require_batch_first(axis > 0)
        return tuple(self._view(self._columns.take(k, axis)) for k in range(self.shape[axis]))

    def gather(self, dim: int, index: Any) -> "Tensor":
        """Pick along an axis as `index` says. The other axes broadcast, as in `take_along_dim`."""
        index, axis = as_tensor(index), self._axis(dim)
        self._require_batch_first(axis > 0)
        if index.ndim != self.ndim or (index._batched and axis == 0):
            raise ConfigError(f"{index} cannot pick along axis {dim} of {self}. They need the same axes.")
        first = (*[slice(None)] * axis, slice(1))
        shape, batched = _broadcast([self._view(self._columns[first]), index])
        before, options, after = shape[:axis], self.shape[axis], shape[axis + 1 :]
        source = self._view(np.broadcast_to(self._columns, (*before, options, *after))).value
        picks = np.broadcast_to(index._columns, shape).reshape(math.prod(before), shape[axis], -1)
        run = picks.shape[2] if (picks == picks[..., :1]).all() else 1  # Neighbours that go together.
        picks = picks[..., ::run]
        places, runs = index._view(picks).value, picks.shape[2]
        if runs > 1:
            places = places * runs
        offsets = np.arange(len(picks))[:, None, None] * options * runs + np.arange(runs)
        if offsets.any():
            places = places + constant(np.broadcast_to(offsets, picks.shape).ravel())
        return _shaped(take(source, places, run), shape, batched)

    def take_along_dim(self, indices: Any, dim: int) -> "Tensor":
        return self.gather(dim, indices)

    # Reductions. With no `dim` they are over every axis, the batch's included.

    def sum(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return self._reduce(add_up, lambda x: batch_mean(x) / share(), dim, keepdim)

    def mean(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return self._reduce(lambda x, size: add_up(x, size) / size, batch_mean, dim, keepdim)

    def cumsum(self, dim: int) -> "Tensor":
        return stack(list(itertools.accumulate(self.unbind(dim))), dim)

    def amax(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return self._reduce(largest, batch_max, dim, keepdim)

    def amin(self, dim: Axes = None, keepdim: bool = False) -> "Tensor":
        return -(-self).amax(dim, keepdim)

    def argmax(self, dim: int, keepdim: bool = False) -> "Tensor":
        self._require_batch_first(self._axis(dim) > 0)
        if self.shape[dim] == 1:
            return (self < self).sum(dim, keepdim)
        return self._reduce(formulas.first_largest, batch_max, dim, keepdim)

    def argmin(self, dim: int, keepdim: bool = False) -> "Tensor":
        return (-self).argmax(dim, keepdim)

    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        return self.amax() if dim is None else self._extreme(self.argmax(dim, True), dim, keepdim)

    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return self.minimum(dim)
        return self.amin() if dim is None else self._extreme(self.argmin(dim, True), dim, keepdim)

    def var(
        self, dim: Axes = None, unbiased: bool = True, keepdim: bool = False, correction: Number | None = None
    ) -> "Tensor":
        axes, correction = self._axes(dim), int(unbiased) if correction is None else correction
        count: Any = math.prod(self._columns.shape[axis] for axis in axes)
        if self._batched and 0 in axes:
            count = count / Tensor(share(), ())
        return (self - self.mean(dim, True)).square().sum(dim, keepdim) / (count - correction)

    def std(self, *arguments: Any, **named: Any) -> "Tensor":
        return self.var(*arguments, **named).map(formulas.root)

    def logsumexp(self, dim: Axes, keepdim: bool = False) -> "Tensor":
        shift = self._shift(dim)
        result = (self - shift).exp().sum(dim, True).log() + shift
        return result if keepdim else result.squeeze(dim)

    def softmax(self, dim: int) -> "Tensor":
        weights = (self - self._shift(dim)).exp()
        return weights * (1 / weights.sum(dim, True))

    def log_softmax(self, dim: int) -> "Tensor":
        shifted = self - self._shift(dim)
        return shifted - shifted.exp().sum(dim, True).log()

    def _shift(self, dim: Axes) -> "Tensor":
        return self.amax(dim, True).map(formulas.shift_for_exp)

    def _extreme(self, indices: "Tensor", dim: int, keepdim: bool) -> Extreme:
        return Extreme(*(x if keepdim else x.squeeze(dim) for x in (self.gather(dim, indices), indices)))

    def _reduce(
        self,
        within: Callable[[Value, int], Value],
        across: Callable[[Value], Value],
        dim: Axes,
        keepdim: bool,
    ) -> "Tensor":
        """Reduce `within` each step's vectors of a given size, and then `across` the steps if that is asked for."""
        axes, shape = self._axes(dim), self._columns.shape
        value = self._view(np.moveaxis(self._columns, axes, range(-len(axes), 0))).value
        if (size := math.prod(shape[axis] for axis in axes)) > 1:
            value = within(value, size)
        over_batch = self._batched and 0 in axes
        left = [1 if axis in axes else n for axis, n in enumerate(shape) if keepdim or axis not in axes]
        return _shaped(across(value) if over_batch else value, left, self._batched and not over_batch)

    def _view(self, columns: Any) -> "Tensor":
        view = Tensor(self._source)
        view._columns = np.asarray(columns)
        return view

    def _axis(self, dim: int) -> int:
        if not -self.ndim <= dim < self.ndim:
            raise ConfigError(f"{self} has no axis {dim}.")
        return dim % self.ndim

    def _axes(self, dim: Axes) -> list[int]:
        return list(range(self.ndim)) if dim is None else sorted(map(self._axis, _listed((dim,))))

    def _require_batch_first(self, holds: bool) -> None:
        if self._batched and not holds:
            raise ConfigError(f"The batch's axis of {self} must stay whole and first, as in x[:, 0].")


def as_tensor(x: Any) -> Tensor:
    """Return a tensor as it is, a value with one axis of columns, and an array or a number as a constant."""
    if isinstance(x, Tensor | Value):
        return Tensor(x) if isinstance(x, Value) else x
    if x is BATCH:
        BATCH._refuse(x)
    if (numbers := np.asarray(x)).dtype.kind not in "biuf":
        raise ConfigError(
            f"A loss computes with its own tensors, arrays and numbers, and not with {x!r:.80}."
        )
    return Tensor(constant(numbers), numbers.shape)


def where(condition: Any, chosen: Any, other: Any) -> Tensor:
    """Return `chosen` where the condition holds, and `other` elsewhere."""
    return _each(ops.where, condition, chosen, other)


def cat(tensors: Sequence[Any], dim: int) -> Tensor:
    """Join tensors along an axis other than the batch's."""
    parts = list(map(as_tensor, tensors))
    axis, batched = parts[0]._axis(dim), any(part._batched for part in parts)
    if (batched and axis == 0) or len({(*x.shape[:axis], *x.shape[axis + 1 :], x.ndim) for x in parts}) > 1:
        raise ConfigError(f"{parts} cannot be joined along axis {dim}.")
    starts = np.cumsum([0, *(part._columns.size for part in parts)])
    blocks = [
        start + np.arange(part._columns.size).reshape(part._columns.shape)
        for start, part in zip(starts, parts, strict=False)
    ]
    return Tensor(join(*(part.value for part in parts)))._view(np.concatenate(blocks, axis))


def stack(tensors: Sequence[Any], dim: int) -> Tensor:
    """Join tensors along a new axis other than the batch's."""
    return cat([as_tensor(x).unsqueeze(dim) for x in tensors], dim)


def _listed(arguments: tuple[Any, ...]) -> list[int]:
    """Return sizes or axes that were given one by one, or as one sequence."""
    return list(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments)


def _shaped(value: Value, shape: Sequence[int], batched: bool) -> Tensor:
    """Return a tensor whose `shape` counts the batch's axis, if it has one, as of length 1."""
    return Tensor(ops.for_each_step(value), shape[1:]) if batched else Tensor(value, shape)


def _broadcast(tensors: Sequence[Tensor]) -> tuple[tuple[int, ...], bool]:
    """Return the common shape as `_shaped` takes it, and whether it has the batch's axis."""
    batched = [x for x in tensors if x._batched]
    try:
        shape = np.broadcast_shapes(*(x._columns.shape for x in tensors))
        if all(x.ndim == len(shape) and shape[0] == 1 for x in batched):
            return shape, bool(batched)
    except ValueError:
        pass
    raise ConfigError(
        f"{' and '.join(map(repr, tensors))} do not broadcast. Shapes are matched from the right, and the batch's "
        "axis must meet itself or an axis of length 1. Use unsqueeze or squeeze."
    )


def _each(formula: Callable[..., Value], *operands: Any) -> Tensor:
    tensors = list(map(as_tensor, operands))
    shape, batched = _broadcast(tensors)
    # An operation spreads a single column by itself.
    full = (x if x._columns.size == 1 else x._view(np.broadcast_to(x._columns, shape)) for x in tensors)
    return _shaped(formula(*(x.value for x in full)), shape, batched)
