"""Taking a nest of containers apart into its tensors, its numbers and a hashable structure, and back.

This runs on every call, so it does without PyTorch's pytrees, which take longer than a small step does.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from sounder._loops.numbers import LiveNumber

Structure = Any
"""`Tensor`, `np.ndarray`, `float` or `int` for a leaf, `Opaque` for any other object, and a tuple for a container."""
_ORIGIN = "_sounder_array"
_PLAIN = (type(None), bool, str, np.bool_)


class Opaque:
    """An object that is passed on as it is. Another is equal if it holds the same object, or equal text or truth."""

    def __init__(self, value: Any) -> None:
        self.value, self.is_plain = value, isinstance(value, _PLAIN)
        self._key = (type(value), value) if self.is_plain else id(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def flatten(nest: Any, tensors: list[Tensor], numbers: list[float]) -> Structure:
    """Append the leaves to the lists. An array is copied into a tensor, of float32 if it holds float64."""
    kind = type(nest)
    if kind is Tensor or kind is nn.Parameter:
        tensors.append(nest)
        return Tensor
    if kind is np.ndarray and nest.dtype.kind in "fiub":
        tensors.append(torch.from_numpy(nest.astype("f" if nest.dtype == float else nest.dtype, "C")))
        vars(tensors[-1])[_ORIGIN] = nest
        return np.ndarray
    if kind is tuple or kind is list or (isinstance(nest, tuple) and hasattr(kind, "_make")):
        return kind, None, *flatten_each(nest, tensors, numbers)
    if kind is float or kind is int or kind is LiveNumber:
        numbers.append(nest)
        return nest.__class__
    if isinstance(nest, np.floating | np.integer):
        return flatten(nest.item(), tensors, numbers)
    if kind is torch.Size or kind.__module__ == "torch.return_types":
        return kind, None, *flatten_each(nest, tensors, numbers)
    if (members := _members_of(nest)) is None:
        return Opaque(nest)
    return kind, tuple(members), *flatten_each(members.values(), tensors, numbers)


def _members_of(nest: Any) -> dict[Any, Any] | None:
    """Return the items of a dict or the fields of a record."""
    if isinstance(nest, dict) and not isinstance(nest, defaultdict):
        return nest
    is_dataclass = dataclasses.is_dataclass(type(nest)) and not isinstance(nest, nn.Module)
    if is_dataclass and not hasattr(nest, "__dict__"):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    if isinstance(nest, Distribution):  # None validates while it is traced.
        return {name: x for name, x in vars(nest).items() if name != "_validate_args"}
    return vars(nest) if is_dataclass or isinstance(nest, SimpleNamespace) else None


def write_back(tensors: Iterable[Tensor]) -> None:
    """Give each array that `flatten` copied the changes that were made to its copy."""
    for x in tensors:
        if (array := vars(x).get(_ORIGIN)) is not None:
            copy = x.numpy(force=True)
            if not np.array_equal(copy, array.astype(copy.dtype), equal_nan=True):
                array[...] = copy.reshape(array.shape)


def flatten_each(nests: Iterable[Any], tensors: list[Tensor], numbers: list[float]) -> list[Structure]:
    structures: list[Structure] = []
    for nest in nests:
        if type(nest) is Tensor:
            tensors.append(nest)
            structures.append(Tensor)
        else:
            structures.append(flatten(nest, tensors, numbers))
    return structures


def unflatten(structure: Structure, tensors: Iterator[Any], numbers: Iterator[Any]) -> Any:
    """Undo `flatten`, with other leaves. An array stays a tensor."""
    if structure is Tensor or structure is np.ndarray:
        return next(tensors)
    if type(structure) is not tuple:
        return structure.value if type(structure) is Opaque else next(numbers)
    kind, keys = structure[:2]
    members = [next(tensors) if x is Tensor else unflatten(x, tensors, numbers) for x in structure[2:]]
    if keys is None:
        return kind._make(members) if hasattr(kind, "_make") else kind(members)
    if issubclass(kind, dict):
        return kind(dict(zip(keys, members, strict=True)))
    record = kind.__new__(kind)
    for key, member in zip(keys, members, strict=True):
        object.__setattr__(record, key, member)
    return record


def containers_in(nest: Any) -> Iterator[Any]:
    """Yield all that `flatten` would take apart."""
    if type(flatten(nest, [], [])) is tuple:
        yield nest
        for member in nest if isinstance(nest, tuple | list) else (_members_of(nest) or {}).values():
            yield from containers_in(member)


def leaves_of(structure: Structure) -> Iterator[Structure]:
    if type(structure) is tuple:
        for member in structure[2:]:
            yield from leaves_of(member)
    else:
        yield structure


def is_data(value: Any) -> bool:
    """Return whether a value is made of tensors, numbers and plain constants alone."""
    structure = flatten(value, [], [])
    return not objects_in(structure) and np.ndarray not in leaves_of(structure)


def objects_in(structure: Structure) -> list[Any]:
    """Return the leaves that are not tensors, numbers, text, truths or None."""
    return [leaf.value for leaf in leaves_of(structure) if type(leaf) is Opaque and not leaf.is_plain]
