"""The running statistics of the user's module: the numbers that its `forward` changes in training mode."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sounder._compiler import modes
from sounder._compiler.torch_internals import buffer_names, storage_of
from sounder._models.modules.copies import private_copy

_BOOKKEEPING = set(vars(nn.Module()))
_IN_PLACE = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_DEPTH = 3
"""How many plain objects and containers may lie between a layer and its statistics."""
_PROBES = ((5, 1, 0), (5, 0.5, 0.25), (5, 100, 100), (5, -100, -100), (3, 1, 0))
"""The size of a batch of examples, and what they are multiplied by and shifted by."""

Feed = Callable[[nn.Module, int, float, float], Any]
"""Calls a module on such a batch."""


def _numbers(x: Any) -> np.ndarray | None:
    """Return a copy, unless it is no number and no array of them."""
    if isinstance(x, Tensor) and x.layout == torch.strided and not nn.parameter.is_lazy(x):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    if isinstance(x, np.ndarray | np.generic | int | float) and np.asarray(x).dtype.kind in "biuf":
        return np.array(x)
    return None


def _like(model: Any, numbers: np.ndarray) -> Any:
    """Return the numbers with the type and the shape of the `model`."""
    numbers = np.broadcast_to(numbers, np.shape(model))
    if isinstance(model, Tensor):
        return torch.tensor(numbers, dtype=model.dtype, device=model.device)
    return numbers.astype(model.dtype) if isinstance(model, np.ndarray) else type(model)(numbers.item())


class _Slot(NamedTuple):
    """An attribute of a layer or of a plain object that a layer holds, or an item of such a dict."""

    owner: Any
    attribute: str

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner[self.attribute]
        return getattr(self.owner, self.attribute)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.attribute] = value
        else:
            setattr(self.owner, self.attribute, value)

    def write(self, numbers: np.ndarray) -> None:
        new = _like(old := self.get(), numbers)
        if isinstance(old, Tensor):
            old.data.copy_(new)
        else:
            self.set(new)


def _slots(module: nn.Module, prefix: str) -> dict[str, _Slot]:
    found = {}
    for path, layer in module.named_modules(prefix=prefix):
        frozen = (name for name, x in layer.named_parameters(recurse=False) if not x.requires_grad)
        plain = {name: x for name, x in vars(layer).items() if name not in _BOOKKEEPING}
        for name in (*buffer_names(layer), *frozen, *plain):
            found[f"{path}.{name}"] = _Slot(layer, name)
        for name, x in plain.items():
            found |= _slots_within(x, f"{path}.{name}", _DEPTH)
    return found


def _slots_within(x: Any, path: str, depth: int) -> dict[str, _Slot]:
    is_code = inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x)
    if not depth or is_code or isinstance(x, Tensor | nn.Module):
        return {}
    found = {}
    if isinstance(x, list | tuple):
        members = dict[Any, Any](enumerate(x))
    else:
        members = x if isinstance(x, dict) else getattr(x, "__dict__", {})
        found = {f"{path}.{name}": _Slot(x, name) for name in members if isinstance(name, str)}
    for name, member in members.items():
        found |= _slots_within(member, f"{path}.{name}", depth - 1)
    return found


def numbers_in(module: nn.Module, prefix: str) -> dict[str, np.ndarray]:
    """Return a copy of all that could be a statistic."""
    found = {name: _numbers(slot.get()) for name, slot in _slots(module, prefix).items()}
    return {name: numbers for name, numbers in found.items() if numbers is not None}


def _changed(before: Mapping[str, np.ndarray], after: Mapping[str, np.ndarray]) -> set[str]:
    return {
        name for name, x in after.items() if name not in before or not np.array_equal(x, before[name], True)
    }


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


class Statistics:
    """Those of one `module`, found by feeding copies of it in which the `layers` are in training mode.

    `unreachable` names any that start as None. `always` says that the module changes some in eval mode too.
    """

    def __init__(self, module: nn.Module, prefix: str, layers: set[str], feed: Feed) -> None:
        self._module, self._prefix, self._layers, self._feed = module, prefix, layers, feed
        self.slots: dict[str, _Slot] = {}
        self.unreachable: list[str] = []
        self.always = False
        self._find()

    def read(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(_numbers(slot.get())) for name, slot in self.slots.items()}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        for name in self.slots.keys() & values.keys():
            self.slots[name].write(values[name])

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Ignore the module's writes to them, so that an output never depends on the rest of its batch."""
        before, owners = self.read(), {id(slot.owner): slot.owner for slot in self.slots.values()}
        with contextlib.ExitStack() as undo:
            undo.callback(self.write, {n: x for n, x in before.items() if not self.is_tensor(n)})
            for owner in owners.values():
                if isinstance(owner, dict):
                    undo.callback(owner.update, dict(owner))
                    continue
                names = frozenset(slot.attribute for slot in self.slots.values() if slot.owner is owner)
                kind: Any = type(owner)
                undo.callback(object.__setattr__, owner, "__class__", kind)
                object.__setattr__(owner, "__class__", _ignoring(kind, names))
            with _IgnoredWrites([slot.get() for name, slot in self.slots.items() if self.is_tensor(name)]):
                yield

    def is_tensor(self, name: str) -> bool:
        return isinstance(self.slots[name].get(), Tensor)

    def _fed(self, probes: Sequence[tuple[int, float, float]], training: bool = True) -> nn.Module:
        twin = private_copy(self._module)
        if training:
            modes.set_to_gather(twin, self._layers)
        for probe in probes:
            with contextlib.suppress(Exception):  # Made-up numbers may not be valid indices.
                self._feed(twin, *probe)
        return twin

    def _find(self) -> None:
        prefix, slots = self._prefix, _slots(self._module, self._prefix)
        before, after = numbers_in(self._module, prefix), numbers_in(twin := self._fed(_PROBES), prefix)
        if not (changed := _changed(before, after)):
            return
        larger = numbers_in(self._fed([*_PROBES, _PROBES[0]]), prefix)
        changed = {name for name in changed if name in larger and larger[name].shape == after[name].shape}
        # What changes in eval mode too may be a count of calls, or a result that is left for others to look at.
        acting, otherwise = (
            numbers_in(self._fed([first, _PROBES[-1]], training=False), prefix) for first in _PROBES[:2]
        )
        remembering = set(map(_owner, _changed(acting, otherwise) & changed))
        self.always = bool(remembering)
        changed -= {name for name in _changed(before, acting) if _owner(name) not in remembering}
        self.unreachable = sorted(name for name in changed & slots.keys() if slots[name].get() is None)
        owners, learnt = set(map(_owner, changed & before.keys())), _slots(twin, prefix)
        for name, slot in slots.items():
            if name in before and _owner(name) in owners and not _is_derived(slot):
                is_buffer = isinstance(slot.owner, nn.Module) and slot.attribute not in vars(slot.owner)
                if name in changed or (is_buffer and before[name].dtype.kind == "f"):
                    _replace(slot, _like(learnt[name].get(), before[name]))
                    self.slots[name] = slot


def _is_derived(slot: _Slot) -> bool:
    """Whether it is a weight that `spectral_norm` computes again at each call."""
    return hasattr(slot.owner, f"{slot.attribute}_orig")


def _replace(slot: _Slot, value: Any) -> None:
    """Give a statistic the form that learning gives it. A frozen parameter becomes a buffer."""
    if isinstance(slot.get(), nn.Parameter):
        delattr(slot.owner, slot.attribute)
        slot.owner.register_buffer(slot.attribute, value)
    else:
        slot.set(value)


@functools.lru_cache(64)
def _ignoring(kind: Any, names: frozenset[str]) -> type:
    def set_others(self: Any, name: str, value: Any) -> None:
        if name not in names:
            kind.__setattr__(self, name, value)

    return type(kind.__name__, (kind,), {"__setattr__": set_others, "__slots__": ()})


class _IgnoredWrites(TorchFunctionMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._storages = set(map(storage_of, tensors))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        target = arguments[0] if writes and arguments else None
        if isinstance(target, Tensor) and storage_of(target) in self._storages:
            return None if name in ("__set__", "__setitem__") else target
        return function(*arguments, **(named or {}))
