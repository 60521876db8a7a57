"""Copies of an environment in mid-episode that do not inherit its chance, and so cannot tell its future."""

import copy
import gc
import logging
import random
import sys
from collections.abc import Iterator
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._envs.rebinding import rebind_functions
from sounder._envs.views import Views
from sounder._shared_values import SharedValue
from sounder._specs.actions import ActionLayout
from sounder.errors import ConfigError

_PLAIN_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_NOT_ENTERED = type, ModuleType, FrameType, logging.Logger, SharedValue, ActionLayout, *_PLAIN_SPACES
_NUMBERS = {int, float, bool, str, type(None)}


class Forks:
    """Makes copies of a value as it now stands. They draw from the global generators, wherever it has its own.

    Use them inside `with Generators()`, and seed those. A copy has no window, and shares what cannot change.
    """

    def __init__(self, value: Any, name: str) -> None:
        self._value, self._name, self._parts = value, name, list(_parts_of(value))
        self._fixed: dict[int, Any] = {}
        self._rebuilt = [part for part in self._parts if "_ezpickle_args" in getattr(part, "__dict__", ())]
        """The parts that `deepcopy` would make anew from their arguments, as at the start of an episode."""
        for part in self._parts:
            if isinstance(part, BuiltinMethodType) and (own := _global_for(part.__self__)):
                self._fixed[id(part)] = getattr(own, part.__name__)
            elif own := _global_for(part):
                self._fixed[id(part)] = own
            elif isinstance(part, _PLAIN_SPACES):
                self._fixed[id(part)] = twin = copy.copy(part)
                twin._np_random = global_generator()
            elif isinstance(part, SharedValue | ActionLayout) or (
                isinstance(part, np.ndarray) and not part.flags.writeable
            ):
                self._fixed[id(part)] = part
            elif type(part).__module__.startswith("pygame"):
                self._fixed[id(part)] = None
        self._views = Views(self._parts)
        self._has_functions = any(isinstance(part, FunctionType) for part in self._parts)
        self._methods = [part for part in self._parts if isinstance(part, MethodType)]
        known = {id(each) for each in (*self._parts, *self._fixed.values())}
        if any(_global_for(part) and id(part) not in known for part in _parts_of(self())):
            raise ConfigError(
                f"A copy of {name} has a copy of its generator, by which search would know the future. Let its "
                "__deepcopy__ pass `memo` on, or take that method out."
            )

    def __call__(self) -> Any:
        memo = self._fixed | {id(part): object.__new__(type(part)) for part in self._rebuilt}
        memo |= self._views.memo()
        try:
            value = copy.deepcopy(self._value, memo)
            for part in self._rebuilt:
                vars(memo[id(part)]).update(copy.deepcopy(vars(part), memo))
        except Exception as error:
            raise ConfigError(
                f"Search plays on copies, and {self._name} cannot be copied: {error}."
            ) from None
        if self._has_functions:
            for method in self._methods:  # A closure may hold one, which would step the original.
                if id(method.__self__) in memo:
                    memo.setdefault(id(method), MethodType(method.__func__, memo[id(method.__self__)]))
            rebind_functions(memo)
        return value


def global_bits() -> np.random.BitGenerator:
    """Return the stream of `np.random`."""
    return np.random.get_bit_generator()  # type: ignore[attr-defined]


class _GlobalGenerator(np.random.Generator):
    def spawn(self, n_children: int) -> list[np.random.Generator]:
        """Return children on the same stream, which has no seed sequence to spawn others from."""
        return [global_generator() for _ in range(n_children)]


def global_generator() -> np.random.Generator:
    return _GlobalGenerator(global_bits())


def _global_for(part: Any) -> Any:
    """Return the global generator that can stand in for this one, or None if it is no generator."""
    if isinstance(part, np.random.Generator):
        return global_generator()
    if isinstance(part, np.random.BitGenerator):
        return global_bits()
    if isinstance(part, np.random.RandomState):
        return np.random.random.__self__  # type: ignore[attr-defined]
    if isinstance(part, random.Random):
        return random.random.__self__  # type: ignore[attr-defined]
    torch = sys.modules.get("torch")
    return torch.default_generator if torch and isinstance(part, torch.Generator) else None


def _parts_of(value: Any) -> Iterator[Any]:
    """Yield each object that a value holds, however deep, and that is more than a number."""
    pending, seen = [value], {id(value)}
    while pending:
        yield (part := pending.pop())
        if isinstance(part, FunctionType):
            inside = [*(part.__closure__ or ()), part.__defaults__]
        elif isinstance(part, np.ndarray):
            inside = list(part.flat) if part.dtype == object else []
        else:
            inside = [] if isinstance(part, _NOT_ENTERED) or _global_for(part) else gc.get_referents(part)
        for each in inside:
            if type(each) not in _NUMBERS and id(each) not in seen:
                seen.add(id(each))
                pending.append(each)
