"""The `mask` that an agent is given, where it is or includes an environment's `next_action_mask`."""

from typing import Any

import numpy as np

from sounder._specs.interface import Interface, Rollout
from sounder._specs.parts import NEXT_MASK, Chosen, NextMask
from sounder.errors import ConfigError


class GivenMasks:
    """An `ordinary` mask, which holds whatever is chosen, and a function for each observation. Either may be missing.

    If the functions `are_complete`, they include every other mask.
    """

    def __init__(self, interface: Interface, mask: Any, count: int, needed: bool) -> None:
        self.ordinary, functions = _apart(mask)
        self._functions = [functions] if callable(functions) else list(functions)
        self.are_complete = bool(self._functions) and all(isinstance(x, NextMask) for x in self._functions)
        if self._functions and not interface.masks:
            raise ConfigError("This agent was trained without action masks, so it cannot take one.")
        if len(self._functions) not in (0, count):
            raise ConfigError(f"mask needs a function for each of the {count} observations, in a list.")
        if needed and interface.next_masks and not (self._functions or interface.masks_optional):
            raise ConfigError(f"This agent was trained with {NEXT_MASK}. Pass mask={advice(interface)}.")

    def __bool__(self) -> bool:
        return bool(self._functions)

    def __call__(self, rollout: Rollout, t: int, column: int, chosen: Chosen) -> np.ndarray:
        """Return the flags of the part after those `chosen`."""
        rows = rollout.masks[t, column], rollout.features[t, column]
        return rollout.interface.parts.legal(*rows, chosen, self._functions[column](chosen))

    def narrow_first_part(self, rollout: Rollout) -> None:
        for column in range(len(self._functions)):
            rollout.masks[0, column, rollout.interface.parts.spans[0]] = self(rollout, 0, column, ())


def advice(interface: Interface) -> str:
    """Return what to pass as `mask`, as code."""
    ordinary = {"info": "info['action_mask']", "method": "env.action_masks()"}.get(str(interface.masks))
    if not interface.next_masks:
        return str(ordinary)
    return f"({ordinary}, env.{NEXT_MASK})" if ordinary else f"env.{NEXT_MASK}"


def _apart(mask: Any) -> tuple[Any, Any]:
    if _are_functions(mask):
        return None, mask
    if isinstance(mask, tuple | list) and len(mask) == 2 and _are_functions(mask[1]):
        return mask[0], mask[1]
    return mask, ()


def _are_functions(given: Any) -> bool:
    if isinstance(given, tuple | list) or (isinstance(given, np.ndarray) and given.ndim):
        return bool(len(given)) and all(map(callable, given))
    return callable(given)
