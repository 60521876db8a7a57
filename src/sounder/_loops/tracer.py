"""Following one call of the user's function, in which every tensor from outside is an input of the graph."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import argument
from sounder._compiler.torch_internals import pytree, storage_of, tensors_in
from sounder._compiler.tracing.codes import Codes
from sounder._compiler.tracing.ranges import Extent
from sounder._compiler.tracing.rules.table import RULES
from sounder._compiler.tracing.tracer import WATCHED, Tracer
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value
from sounder._loops import kernels
from sounder._loops.draws import DRAWS, FILLS
from sounder._loops.numbers import Conditions, Formula, LiveNumber

KINDS = {
    torch.float32: kernels.FLOAT32,
    torch.float64: kernels.FLOAT64,
    torch.int64: kernels.INT64,
    torch.int32: kernels.INT32,
    torch.uint8: kernels.BYTE,
    torch.bool: kernels.BYTE,
}
BATCH = -1
"""In a shape, it stands for the size of the batch."""
WHOLE = -1
"""In place of the axis of a batch, it makes the whole tensor one sample's."""
_LEAST_BOUND, _MOST_BOUND = 1 << 12, 1 << 23
"""Whole numbers get a bound with room to grow, so that arithmetic on them can be shown to be exact in float32."""
_MOST_NUMBERS, _MOST_CONVERTED, _MOST_TRACED = 1 << 23, 1 << 17, 1 << 26
"""In one tensor; in one from outside that is converted on every call; and in all those of a pass."""
_TAKE_TENSORS = {
    *(form + name for form in ("", "r", "i") for name in ("add", "sub", "mul", "div", "truediv", "pow")),
    *("lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max", "lerp"),
    *("where", "masked_fill", "fill", "tensor", "as_tensor", "broadcast_tensors"),
}
"""These functions do the same with a tensor of no axes as with a number."""


class TooLarge(Unsupported):
    """Tracing at this size would take too long."""


class Input(NamedTuple):
    """A tensor whose memory is `[outer, batch, inner]` if its `value` is of each step, and else `[inner]`."""

    value: Value
    dtype: torch.dtype
    outer: int
    inner: int
    bound: int


class Draw(NamedTuple):
    """Noise that a tensor's `method` fills. It has this `shape` in memory, and its axes in this `order`."""

    method: str
    arguments: tuple[Any, ...]
    generator: torch.Generator | None
    shape: tuple[int, ...]
    order: tuple[int, ...]
    input: Input


class External(NamedTuple):
    """A tensor that the function reached by itself, such as a parameter."""

    name: str
    tensor: Tensor
    input: Input


def span_of(tensor: Tensor) -> int:
    """Return the elements of memory from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def require_plain(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise Unsupported(f"uses a tensor of {tensor.device}")
    if tensor.dtype not in KINDS:
        raise Unsupported(f"uses a tensor of {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise Unsupported(f"uses a tensor of {tensor.layout}")


def bound_of(tensor: Tensor, at_least: float = 0) -> int:
    """Return the most that a later tensor's whole numbers may be in size, or 0 if they need no watching."""
    if tensor.dtype not in (torch.int64, torch.int32) or not tensor.numel():
        return 0
    if (largest := max(-int(tensor.min()), int(tensor.max()), int(at_least))) > _MOST_BOUND:
        raise Unsupported(f"gets whole numbers beyond {_MOST_BOUND:,}")
    return min(max(_LEAST_BOUND, 4 << largest.bit_length()), _MOST_BOUND) if tensor.ndim else _MOST_BOUND


class CallTracer(Tracer):
    """A `count` of 1 takes the whole call for one sample, so that nothing in it is a batch.

    The function can reach the `reachable` tensors, of which some are `learning`. It cannot change them from here.
    """

    def __init__(
        self, count: int, reachable: Iterable[tuple[str, Tensor]], learning: Sequence[Tensor]
    ) -> None:
        self._extents: dict[Value, Extent] = {}
        super().__init__(count, self._extents)
        self._learning, self._count_of_inputs, self._traced = set(map(id, learning)), 0, 0
        self._outside: defaultdict[int, dict[int, tuple[str, Tensor]]] = defaultdict(dict)
        for name, tensor in (*(("a parameter", x) for x in learning), *reachable):
            self._outside[storage_of(tensor)][id(tensor)] = name, tensor
        self._met: dict[int, Tensor] = {0: torch.empty(0)}
        """By their storage, the tensors that are known. Holding them keeps its address from being used again."""
        self._kept: set[int] = set()
        self.written: set[int] = set()
        """The storages that were changed in place."""
        self.rebound: set[int] = set()
        """The `id`s of the tensors from outside whose `data` was replaced. That counts as a change in place too."""
        self.externals: list[External] = []
        self.draws: list[Draw] = []
        self.numbers: list[tuple[Formula, Input]] = []
        self.conditions: Conditions = []

    def admit(self, tensor: Tensor, axis: int | None, bound: int) -> Input:
        """Make an input of a tensor. With an `axis` for its samples it is contiguous, and with None all share it."""
        require_plain(tensor)
        name, self._count_of_inputs = f"input {self._count_of_inputs}", self._count_of_inputs + 1
        self._met[storage_of(tensor)] = tensor
        self._require_room(tensor.untyped_storage().nbytes() // tensor.element_size())
        if axis is None:
            outer, inner = 1, span_of(tensor)
            every = self.book.codes(value := argument(name, inner))
            codes = np.lib.stride_tricks.as_strided(every, tensor.shape, [8 * n for n in tensor.stride()])
        else:
            outer = math.prod(tensor.shape[: max(axis, 0)])
            inner = tensor.numel() // (outer * self.book.count)
            rows = self.book.rows(value := load(name, outer * inner))
            codes = rows.reshape(-1, outer, inner).swapaxes(0, 1).reshape(tensor.shape)
        if not tensor.is_floating_point():
            self._extents[value] = Extent(-bound, bound or (1 if tensor.dtype == torch.bool else 255))
        self._precision.admit(tensor)
        self.bind(tensor, codes)
        return Input(value, tensor.dtype, outer, inner, bound)

    def meet(self, tensors: Iterable[Tensor]) -> None:
        """Admit those that come from outside and are new, each with all that the function can reach of its memory."""
        for tensor in tensors:
            if tensor.layout != torch.strided or not tensor.is_cpu:
                require_plain(tensor)
            if (storage := storage_of(tensor)) not in self._met and storage not in self._shadows:
                views = self._outside.get(storage) or {0: ("a tensor", tensor)}
                with self.paused():
                    for name, view in sorted(views.values(), key=lambda each: id(each[1]) in self._learning):
                        self._admit_external(name, view)

    def final_codes(self, tensor: Tensor) -> Codes:
        """Return what a tensor holds now, whatever autograd knows of it."""
        return self._raw(tensor)

    def on_function(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._paused:
            return function(*arguments, **named)
        if getattr(function, "__self__", None) is Tensor.grad:
            raise Unsupported("uses a gradient")
        if getattr(function, "__self__", None) is Tensor.data and function.__name__ == "__set__":
            return self._rebind(*arguments)
        if any(type(x) is LiveNumber for x in pytree.tree_leaves((arguments, named))):
            return self._with_live_numbers(function, arguments, named)
        if getattr(function, "__name__", "") in WATCHED:
            self.meet(tensors_in((arguments, named)))
        return super().on_function(function, arguments, named)

    def on_operation(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._paused:
            return operation(*arguments, **named)
        name, given = operation.overloadpacket.__name__, tensors_in((arguments, named))
        if name == "lift_fresh":  # It was just made from a list or an array.
            self._met.setdefault(storage_of(given[0]), given[0])
        self.meet(given)
        if name == "_assert_async":
            return self.book.require_nonzero(self.codes(given[0]))
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), arguments, named)
        if name == "native_batch_norm" and arguments[5] and arguments[3] is not None:
            self._follow_batch(arguments[0], arguments[3], arguments[4], arguments[6])
            arguments = (*arguments[:3], None, None, *arguments[5:])
        if (
            torch.Tag.inplace_view in operation.tags
            and name != "detach_"
            and storage_of(given[0]) in self._kept
        ):
            raise Unsupported(f"changes the shape of a tensor from outside, with {name}")
        result = super().on_operation(operation, arguments, named)
        for tensor in tensors_in(result):
            if storage_of(tensor) not in self._met:
                self._met[storage_of(tensor)] = tensor
                self._require_room(tensor.numel())
        return result

    def keep(self, tensor: Tensor) -> None:
        """Leave a tensor's real numbers and its shape as they are."""
        self._kept.add(storage_of(tensor))

    def _require_room(self, numbers: int) -> None:
        self._traced += numbers
        if numbers > _MOST_NUMBERS or self._traced > _MOST_TRACED:
            raise TooLarge(
                f"works on over {_MOST_NUMBERS if numbers > _MOST_NUMBERS else _MOST_TRACED:,} numbers"
            )

    def _admit_external(self, name: str, tensor: Tensor) -> None:
        """Of several views of one memory, the one that learns comes last, so that its codes are the ones to stay."""
        if tensor.grad_fn is not None and self._learning:
            raise Unsupported(f"reads {name}, which carries a gradient from outside")
        if tensor.dtype != torch.float32 and span_of(tensor) > _MOST_CONVERTED:
            raise Unsupported(f"reads {name}, which has over {_MOST_CONVERTED:,} numbers of {tensor.dtype}")
        self.keep(tensor)
        self.externals.append(External(name, tensor, self.admit(tensor, None, bound_of(tensor))))
        if id(tensor) in self._learning:
            self.book.learn(self.externals[-1].input.value)

    def _assign(self, target: Tensor, result: Tensor, codes: Codes) -> Tensor:
        self.written.add(storage_of(target))
        self._write(target, codes)
        return target if storage_of(target) in self._kept else target.copy_(result)

    def _draw(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        if name in DRAWS and "out" not in named:
            result = self._expand(DRAWS[name], arguments, named)
            return self.bind(result, self.book.detached(self._raw(result)))
        if name not in FILLS or tensors_in(arguments[1:]):
            raise Unsupported(f"draws with {name}, which has no kernel here")
        target, *settings = arguments
        if not target.numel():
            return target
        order = sorted(range(target.ndim), key=lambda axis: -target.stride(axis))
        noise = getattr(target.new_empty([target.shape[axis] for axis in order]), name)(*settings)
        axis = WHOLE if self.book.count == 1 else _index_of(self.book.count, noise.shape)
        largest = max((abs(x) for x in settings if x is not None), default=0)
        given = self.admit(noise, axis, bound_of(noise, largest))
        shape = tuple(BATCH if n == axis else size for n, size in enumerate(noise.shape))
        back = tuple(np.argsort(order).tolist())
        self.draws.append(Draw(name, tuple(settings), named.get("generator"), shape, back, given))
        with self.paused():
            return self._assign(target, noise.permute(back), self._raw(noise).transpose(back))

    def _rebind(self, target: Tensor, source: Tensor) -> None:
        self.meet([target, source])
        views = [each.tensor for each in self.externals if storage_of(each.tensor) == storage_of(target)]
        is_alike = (source.shape, source.dtype) == (target.shape, target.dtype) and target.is_contiguous()
        if not is_alike or [*map(id, views)] != [id(target)] or storage_of(source) in self._kept:
            raise Unsupported("replaces a tensor's data with other memory that is in use, or of another form")
        self.rebound.add(id(target))
        with torch.no_grad():
            target.data.copy_(source)

    def _for_each(self, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if not hasattr(torch.ops.aten, name):
            raise Unsupported(f"uses _foreach_{name}, which has no kernel here")
        columns = [x if isinstance(x, list | tuple) else [x] * len(arguments[0]) for x in arguments]
        with self._dispatch:
            results = [getattr(torch.ops.aten, name)(*row, **named) for row in zip(*columns, strict=True)]
        return None if name.endswith("_") else results

    def _follow_batch(self, x: Tensor, mean: Tensor, variance: Tensor, momentum: float) -> None:
        """Move a batch norm's running statistics."""
        book, codes, axes = self.book, self.book.detached(self.codes(x)), [0, *range(2, x.ndim)]
        for running, name in ((mean, "mean"), (variance, "var")):
            new = RULES[name](book, codes, axes)
            moved = book.each(lambda old, new: (1 - momentum) * old + momentum * new, self._raw(running), new)
            with self.paused():
                self._assign(running, running, moved)

    def _with_live_numbers(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Call a function with a tensor for each live number that it can take one for, and pin the others."""
        name = getattr(function, "__name__", "").strip("_")
        with self.paused():
            has_floats = any(x.is_floating_point() for x in tensors_in((arguments, named)))
        clamps = name in ("clamp", "clip")

        def replace(x: Any, may_vary: bool) -> Any:
            if may_vary and type(x) is LiveNumber and (has_floats or isinstance(x, float)):
                return self._tensor_of(x)
            if may_vary and clamps and has_floats and type(x) in (int, float):
                return torch.tensor(float(x))  # Either both bounds are tensors, or none.
            return pytree.tree_map(lambda each: each.pinned() if type(each) is LiveNumber else each, x)

        replaced = tuple(replace(x, name in _TAKE_TENSORS) for x in arguments)
        return self.on_function(function, replaced, {key: replace(x, clamps) for key, x in named.items()})

    def _tensor_of(self, number: LiveNumber) -> Tensor:
        with self.paused():
            tensor = torch.tensor(float(number.value), dtype=torch.float32)
            self.numbers.append((number.formula, self.admit(tensor, None, 0)))
        return tensor


def _index_of(size: int, shape: Sequence[int]) -> int | None:
    return list(shape).index(size) if size in shape else None
