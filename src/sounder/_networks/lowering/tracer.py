"""Running PyTorch code on real tensors, while an array of codes follows each one that depends on an input."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sounder._networks import torch_internals
from sounder._networks.lowering.codes import Codebook, Codes, is_number
from sounder._networks.lowering.rules import RULES
from sounder._networks.lowering.rules.pointwise import truncate, truth
from sounder._networks.lowering.unsupported import Unsupported, users_line
from sounder._networks.operations.elementwise import copy, detach, where
from sounder._networks.torch_internals import pytree

_READS_DATA = "reads a tensor's numbers in Python, as `if`, `.item()` and `.numpy()` do"
_ESCAPES = {
    "numpy",
    "__array__",
    "tolist",
    "__repr__",
    "__format__",
    "__dlpack__",
    "__reduce_ex__",
    "data_ptr",
}
_NEEDS_AUTOGRAD = {"register_hook", "backward", "grad", "retain_grad"}
_IGNORES_DATA = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "is_same_size"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
_MOVES = {
    *("cat", "clone", "stack", "repeat", "flip", "roll", "tril", "triu", "diag_embed", "block_diag"),
    *("select_scatter", "slice_scatter", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("index", "_unsafe_index", "index_select", "gather", "index_copy", "take", "masked_select"),
}
"""They only rearrange their first argument, or put zeros beside it, so PyTorch can do them to codes."""
_MOVES_FLOATS = {
    *("constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
    *("im2col", "upsample_nearest1d", "upsample_nearest2d", "_upsample_nearest_exact2d"),
}
_BITWISE = {f"bitwise_{kind}": f"logical_{kind}" for kind in ("and", "or", "xor", "not")}
_EXACT = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


class _Shadow(NamedTuple):
    """The codes of one storage. `owner` keeps its address from being used again."""

    codes: Tensor
    owner: Tensor


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else 0


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]


class Step(NamedTuple):
    """An operation that the user's `line` called for, when the codebook had so many `values`."""

    name: str
    line: str | None
    values: int


class Tracer:
    def __init__(self, count: int) -> None:
        self.book = Codebook(count)
        self.path: list[Step] = []
        self.read: set[int] = set()
        """The storages that any operation took."""
        self._shadows: dict[int, _Shadow] = {}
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
        with self.paused():
            if (shadow := self._shadows.get(storage_of(tensor))) is None:
                return self.book.of_numbers(tensor.detach().to_dense().double().numpy())
            if shadow.owner.dtype != tensor.dtype:
                raise Unsupported(f"views {shadow.owner.dtype} as {tensor.dtype}")
            codes = _like(shadow.codes, tensor).numpy().copy()
        return codes if learns else self.book.detached(codes)

    def result(self, tensor: Tensor) -> Codes:
        """`codes`, of a tensor that gradients will start from."""
        if self.book.complaint:
            raise self.book.complaint
        seen, waiting = set(), [tensor.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    raise Unsupported(f"has a backward pass of its own, {node.name()}")
                seen.add(node)
                waiting += [following for following, _ in node.next_functions]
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
        if not self._paused and any(map(self._is_followed, _tensors(arguments[:1]))):
            if name in _ESCAPES or (
                function in (torch.tensor, torch.as_tensor) and not isinstance(arguments[0], Tensor)
            ):
                raise Unsupported(_READS_DATA)
            if name in _NEEDS_AUTOGRAD:
                raise Unsupported(f"uses autograd itself, through {name}")
            classes = named.get("num_classes", arguments[1] if len(arguments) > 1 else -1)
            if function is torch.nn.functional.one_hot and classes > 0:  # It would check its input's range.
                return (arguments[0].unsqueeze(-1) == torch.arange(classes)).long()
        return function(*arguments, **named)

    def on_operation(self, operation: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._paused:
            return operation(*arguments, **named)
        name, tensors = operation.overloadpacket.__name__, _tensors((arguments, named))
        if not (self._within or operation.is_view):
            self.path.append(Step(name, users_line(), len(self.book.values)))
        self.read.update(map(storage_of, tensors))
        if torch.Tag.nondeterministic_seeded in operation.tags:
            raise Unsupported(f"draws random numbers, with {name}")
        if any(x.is_complex() for x in tensors):
            raise Unsupported("uses complex numbers")
        if name in _IGNORES_DATA or not self._any_followed((arguments, named)):
            return operation(*arguments, **named)
        if (
            operation.is_view
            or torch.Tag.inplace_view in operation.tags
            or name.startswith(("_unsafe_view", "unsafe_split"))
        ):
            return operation(*arguments, **named)
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            raise Unsupported(_READS_DATA)
        if "out" in named:
            raise Unsupported(f"uses {name} with out=")
        if torch_internals.writes_first_argument(operation):
            return self._in_place(name, arguments, named)
        return self._compute(operation, name, arguments, named)

    def _is_followed(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._shadows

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
            before = (
                self.codes(tensor.detach().as_strided([size], [1], 0))
                if size > tensor.numel()
                else np.zeros(size, np.int64)
            )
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
        codes = self._converted(
            self.codes(result) if name == "copy_" else self._raw(result), result.dtype, target.dtype
        )
        if target.requires_grad and not (torch.is_grad_enabled() or self._within):  # Autograd is not told.
            codes = self.book.each(lambda new, old: new + (old - detach(old)), codes, self._raw(target))
        with self.paused():
            self._write(target, codes)
            return target.copy_(result)

    def _raw(self, tensor: Tensor) -> Codes:
        """Of a tensor that autograd has not seen yet."""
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

    def _compute(self, operation: Any, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        rule = self._rule(operation, name, arguments) if operation.namespace == "aten" else None
        if rule is None:
            return self._decompose(operation, arguments, named)
        result = operation(*arguments, **named)
        results = _tensors(result)
        if results[0].numel():
            coded, coded_names = pytree.tree_map_only(Tensor, self.codes, (arguments, named))
            found = rule(self.book, *coded, **coded_names)
            for tensor, codes in zip(
                results, [found] if isinstance(found, np.ndarray) else found, strict=False
            ):
                is_truth = tensor.dtype == torch.bool and name in ("add", "sum")
                self.bind(tensor, self.book.each(truth, codes) if is_truth else codes)
        return result

    def _rule(self, operation: Any, name: str, arguments: tuple[Any, ...]) -> Callable[..., Any] | None:
        """Those that need more than codes are made here."""
        first, indices = arguments[0], [x for x in _tensors(arguments[1:]) if not x.is_floating_point()]
        is_fixed = not any(map(self._is_followed, indices))
        if name in _MOVES_FLOATS or (name in _MOVES and is_fixed):
            return lambda book, *_, **named: self._move(operation, name, arguments, named)
        if name == "_to_copy":
            return lambda book, x, dtype=None, **_: self._converted(x, first.dtype, dtype or first.dtype)
        if name == "fill":
            return lambda book, x, filling: book.each(copy, filling)
        if name == "index_put":
            return lambda book, *_: self._put(*arguments)
        if name in _BITWISE:
            return RULES[_BITWISE[name]] if all(x.dtype == torch.bool for x in _tensors(arguments)) else None
        if name in ("index", "masked_select") and any(x.dtype == torch.bool for x in indices):
            raise Unsupported("picks elements by a mask, so that a shape depends on the data")
        return RULES.get(name)

    def _move(self, operation: Any, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Codes:
        """The operation moves each element's place in a list of codes. Place 0 holds the number that it pads with."""
        filling = arguments[2] if name == "constant_pad_nd" and len(arguments) > 2 else 0
        listed = [self.book.of_numbers([filling])]

        def places(x: Tensor) -> Tensor:
            first = sum(map(len, listed))
            listed.append(self.codes(x).ravel())
            return torch.arange(first, first + x.numel(), dtype=torch.float64).reshape(x.shape)

        rest = [places(x) if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments[1:]]
        moved = operation(
            pytree.tree_map(places, arguments[0]), *rest[: 1 if name == "constant_pad_nd" else None], **named
        )
        return np.asarray(np.concatenate(listed)[moved.long().numpy()])

    def _put(self, x: Tensor, indices: list[Tensor | None], new: Tensor, accumulate: bool = False) -> Codes:
        """At fixed places, or one number wherever a mask says."""
        given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
        if not accumulate and not any(self._is_followed(index) for _, index in given):
            moved = torch.ops.aten.index_put(
                torch.from_numpy(self.codes(x)), indices, torch.as_tensor(self.codes(new))
            )
            return moved.numpy()
        (axis, mask), *others = given
        if accumulate or others or mask.dtype != torch.bool or new.numel() > 1:
            raise Unsupported("assigns to places that depend on the data")
        chosen = self.codes(mask).reshape(*mask.shape, *[1] * (x.ndim - axis - mask.ndim))
        return self.book.each(where, chosen, self.codes(new), self.codes(x))

    def _converted(self, codes: Codes, source: torch.dtype, target: torch.dtype) -> Codes:
        if source in (target, torch.bool) or not codes.size:
            return codes
        if target not in _EXACT:
            raise Unsupported(f"rounds to {target}")
        if target == torch.bool:
            return self.book.each(truth, codes)
        return (
            self.book.each(truncate, codes) if source.is_floating_point > target.is_floating_point else codes
        )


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
