"""Running PyTorch code on real tensors, while an array of codes follows each one that depends on an input."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sounder._compiler import torch_internals
from sounder._compiler.operations.elementwise import detach
from sounder._compiler.torch_internals import pytree, storage_of, tensors_in
from sounder._compiler.tracing.codes import Codebook, Codes, is_number
from sounder._compiler.tracing.precision import Precision
from sounder._compiler.tracing.ranges import Extent
from sounder._compiler.tracing.rules.movement import converted, rule_for
from sounder._compiler.tracing.unsupported import Unsupported, users_line
from sounder._compiler.values import Value

_READS_DATA = "reads a tensor's numbers in Python, as `if`, `.item()` and `.numpy()` do"
_ESCAPES = {
    *(
        "numpy",
        "tolist",
        "__array__",
        "__dlpack__",
        "__repr__",
        "__format__",
        "__reduce_ex__",
        "__deepcopy__",
    ),
    *("item", "__float__", "__int__", "__index__", "__bool__", "apply_", "map_"),
}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_DIVIDES = {"div", "floor_divide", "remainder", "fmod"}
_NEEDS_AUTOGRAD = {"register_hook", "backward", "grad", "retain_grad"}
WATCHED = {*_ESCAPES, *_FROM_LISTS, *_NEEDS_AUTOGRAD, "__set__", "one_hot"}
"""The functions that are looked at before they reach the dispatcher."""
_IGNORES_DATA = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "is_same_size"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class _Shadow(NamedTuple):
    """The codes of one storage. `owner` keeps its address from being used again."""

    codes: Tensor
    owner: Tensor


class Step(NamedTuple):
    """An operation that the user's `line` called for, when the codebook had so many `values`."""

    name: str
    line: str | None
    values: int


class Tracer:
    """Tensors that it was not told of are constants, and nothing may be drawn at random."""

    def __init__(self, count: int, observed: Mapping[Value, Extent], book: type[Codebook] = Codebook) -> None:
        self.book = book(count, observed)
        self._precision = Precision(self.book)
        self.path: list[Step] = []
        self.read: set[int] = set()
        """The storages that any operation took."""
        self._shadows: dict[int, _Shadow] = {}
        self._unknown: dict[int, tuple[str, Tensor]] = {}
        """By their storage, the further results of operations whose rules give codes for the first ones only."""
        self._inputs: set[int] = set()
        self._within = self._paused = False
        self._decomposing: list[Any] = []
        self._dispatch = _Dispatch(self)

    def bind(self, tensor: Tensor, codes: Codes, writable: bool = True) -> Tensor:
        """Say what an input is."""
        with self.paused():
            self._write(tensor, codes)
            self._inputs |= set() if writable else {storage_of(tensor)}
        return tensor

    def codes(self, tensor: Tensor) -> Codes:
        """What a tensor is now, as autograd would see it from here."""
        learns = self._within or (tensor.requires_grad and torch.is_grad_enabled())
        if unknown := self._unknown.get(storage_of(tensor)):
            raise Unsupported(f"uses a further result of {unknown[0]}, which has no kernel here")
        with self.paused():
            if (shadow := self._shadows.get(storage_of(tensor))) is None:
                return self.book.of_numbers(tensor.detach().to_dense().double().numpy())
            if shadow.owner.dtype != tensor.dtype:
                raise Unsupported(f"views {shadow.owner.dtype} as {tensor.dtype}")
            codes = _like(shadow.codes, tensor).numpy().copy()
        return codes if learns else self.book.detached(codes)

    def result(self, tensor: Tensor) -> Codes:
        """`codes`, of a tensor that gradients will start from."""
        for node in torch_internals.backward_nodes(tensor):
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                raise Unsupported(f"has a backward pass of its own, {type(node).__name__}")
        return self.codes(tensor)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch_internals.plain_operations(), _Functions(self), self._dispatch:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def on_function(self, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """What the dispatcher would not see, or would see too late."""
        name = getattr(function, "__name__", "")
        if not self._paused and name in _FROM_LISTS:
            lists = [x for x in (*arguments, *named.values()) if not isinstance(x, Tensor)]
            if any(map(self._is_followed, tensors_in(lists))):
                raise Unsupported(_READS_DATA)
        if not self._paused and any(map(self._is_followed, tensors_in(arguments[:1]))):
            if name in _ESCAPES:
                raise Unsupported(_READS_DATA)
            if name == "__set__" and isinstance(arguments[1], Tensor):  # As in `x.data = y`.
                is_input = storage_of(arguments[0]) in self._inputs
                raise Unsupported("changes a parameter" if is_input else "replaces a tensor's data")
            if name in _NEEDS_AUTOGRAD:
                raise Unsupported(f"uses autograd itself, through {name}")
            classes = named.get("num_classes", arguments[1] if len(arguments) > 1 else -1)
            if function is torch.nn.functional.one_hot and classes > 0:  # It would read its input's range.
                self.book.require_index(self.codes(arguments[0]), 0, classes)
                return (arguments[0].unsqueeze(-1) == torch.arange(classes)).long()
        return function(*arguments, **named)

    def on_operation(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._paused:
            return operation(*arguments, **named)
        name, tensors = operation.overloadpacket.__name__, tensors_in((arguments, named))
        if not (self._within or operation.is_view):
            self.path.append(Step(name, users_line(), len(self.book.values)))
        self.read.update(map(storage_of, tensors))
        if torch.Tag.nondeterministic_seeded in operation.tags:
            return self._draw(operation, arguments, named)
        if any(x.is_complex() for x in tensors):
            raise Unsupported("uses complex numbers")
        if name in _IGNORES_DATA or not self._any_followed((arguments, named)):
            return operation(*arguments, **named)
        if operation.is_view or torch.Tag.inplace_view in operation.tags or name in _UNMARKED_VIEWS:
            return self._view(operation, arguments, named)
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            raise Unsupported(_READS_DATA)
        if "out" in named:
            return self._into(named["out"], name, arguments, {k: x for k, x in named.items() if k != "out"})
        if torch_internals.writes_first_argument(operation):
            return self._in_place(name, arguments, named)
        return self._compute(operation, arguments, named)

    def _draw(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        raise Unsupported(f"draws random numbers, with {operation.overloadpacket.__name__}")

    def _is_followed(self, tensor: Tensor) -> bool:
        return (storage := storage_of(tensor)) in self._shadows or storage in self._unknown

    def _view(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Some operations that may give a view give a copy instead, as `to` and `reshape` do."""
        was_followed, result = self._is_followed(arguments[0]), operation(*arguments, **named)
        if was_followed and not all(self._is_followed(x) for x in tensors_in(result) if x.numel()):
            return self._decompose(operation, arguments, named)
        return result

    def _any_followed(self, nest: Any) -> bool:
        """Or stands in for a shared value."""
        leaves = pytree.tree_leaves(nest)
        if any(isinstance(x, Tensor) and self._is_followed(x) for x in leaves):
            return True
        return bool(self.book.stand_ins) and not all(
            is_number(self.codes(x) if isinstance(x, Tensor) else self.book.of_numbers(x)).all()
            for x in leaves
            if isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point())
        )

    def _write(self, tensor: Tensor, codes: Codes) -> None:
        if not (storage := storage_of(tensor)):
            return
        if storage not in self._shadows:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided([size], [1], 0)
            before = self.codes(whole) if size > tensor.numel() else np.zeros(size, np.int64)
            self._shadows[storage] = _Shadow(torch.from_numpy(before), tensor.detach())
        _like(self._shadows[storage].codes, tensor).numpy()[...] = codes

    def _in_place(self, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Tensor:
        target = arguments[0]
        if storage_of(target) in self._inputs:
            raise Unsupported("changes a parameter")
        if name == "copy_":
            result = arguments[1]
        elif hasattr(torch.ops.aten, name[:-1]):
            result = self._expand(getattr(torch.ops.aten, name[:-1]), arguments, named)
        else:
            raise Unsupported(f"uses {name}, which has no kernel here")
        codes = self.codes(result) if name == "copy_" else self._raw(result)
        codes = converted(self.book, codes, result.dtype, target.dtype)
        with self.paused():
            self._precision.copy(result, target)
        if target.requires_grad and not (torch.is_grad_enabled() or self._within):  # Autograd is not told.
            codes = self.book.each(lambda new, old: new + (old - detach(old)), codes, self._raw(target))
        with self.paused():
            return self._assign(target, result, codes)

    def _into(self, out: Tensor, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Tensor:
        result = self._expand(getattr(torch.ops.aten, name), arguments, named)
        if result.shape != out.shape:
            raise Unsupported(f"uses {name} with an out= of another shape")
        return self._in_place("copy_", (out, result), {})

    def _assign(self, target: Tensor, result: Tensor, codes: Codes) -> Tensor:
        self._write(target, codes)
        return target.copy_(result)

    def _raw(self, tensor: Tensor) -> Codes:
        """Return the codes of a tensor that autograd has not seen yet."""
        was, self._within = self._within, True
        try:
            return self.codes(tensor)
        finally:
            self._within = was

    def _expand(self, function: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Trace simpler operations. Autograd does not see them, so what it would detach is detached first."""

        def settled(x: Any) -> Any:
            if self._within or not (isinstance(x, Tensor) and self._is_followed(x)):
                return x
            with self.paused():
                twin = x.detach().clone()
            return self.bind(twin, self.codes(x))

        arguments, named = pytree.tree_map(settled, (arguments, named))
        was, self._within = self._within, True
        try:
            with self._dispatch:
                return function(*arguments, **named)
        finally:
            self._within = was

    def _decompose(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """PyTorch defines some operations by each other, in a circle."""
        simpler = torch_internals.decomposition_of(operation)
        if simpler is None or operation in self._decomposing:
            raise Unsupported(f"uses {self.path[-1].name}, which has no kernel here")
        self._decomposing.append(operation)
        result = self._expand(simpler, arguments, named)
        self._decomposing.pop()
        return result

    def _compute(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        rule = rule_for(operation, arguments, self._is_followed) if operation.namespace == "aten" else None
        if rule is None:
            return self._decompose(operation, arguments, named)
        result = operation(*arguments, **named)
        results = tensors_in(result)
        if results[0].numel():
            coded, coded_names = pytree.tree_map_only(Tensor, self.codes, (arguments, named))
            found = rule(self.book, *coded, **coded_names)
            found = found if isinstance(found, list | tuple) else [found]
            name = operation.overloadpacket.__name__
            with self.paused():
                self._precision.check(name, (arguments, named), (coded, coded_names), results[0], found[0])
            if name in _DIVIDES and isinstance(arguments[1], Tensor) and not results[0].is_floating_point():
                self.book.require_nonzero(coded[1])
            for tensor, codes in zip(results, found, strict=False):
                self.bind(tensor, codes)
            self._unknown |= {storage_of(x): (name, x) for x in results[len(found) :] if x.numel()}
        return result


def _like(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class _Dispatch(torch_internals.DispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return self._tracer.on_operation(operation, arguments, named or {})


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        return self._tracer.on_function(function, arguments, named or {})
