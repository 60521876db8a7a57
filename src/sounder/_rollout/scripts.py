"""The user's function as a player."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._envs.source import name_of
from sounder._specs.actions import ActionLayout
from sounder._specs.parts import NextMask
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError


class Script:
    """The user's function of an observation. If it has a parameter `mask`, it also gets the legal options."""

    def __init__(self, function: Callable[..., Any], masked: bool) -> None:
        self._function, mask = function, _mask_parameter(function)
        self._takes_mask = mask is not None
        self._always_masked = bool(mask and (masked or mask.default is mask.empty))

    def reset(self) -> None:
        """Tell a controller that has a method `reset`, or whose method this is, that an episode begins."""
        if reset := _reset_method(self._function):
            reset()

    def twin(self) -> "Script":
        """Return a script for another episode at the same time, with its own copy of a controller that has `reset`."""
        twin = copy.copy(self)
        if _reset_method(self._function):
            try:
                twin._function = copy.deepcopy(self._function)
            except Exception as error:
                raise ConfigError(
                    f"{name_of(self._function)} has a method reset, so each environment needs a copy of it, and it "
                    f"cannot be copied ({error}). Give its class a __deepcopy__."
                ) from None
        return twin

    def ask(self, observation: Any, legal: np.ndarray | NextMask) -> Any:
        if isinstance(legal, NextMask):
            return self._function(observation, **{"mask": legal} if self._takes_mask else {})
        masked = self._always_masked or (self._takes_mask and not legal.all())
        return self._function(observation, **{"mask": legal.copy()} if masked else {})

    def act(
        self, observation: Any, legal: np.ndarray | NextMask, layout: ActionLayout, features: np.ndarray
    ) -> np.ndarray:
        """Return its action as a batch holds it. `legal` and `features` are the observation's rows there."""
        action = self.ask(
            observation, legal if isinstance(legal, NextMask) else layout.unpadded(legal, features)
        )
        try:
            return layout.encode(action, features)
        except Malformed as error:
            raise ConfigError(f"Your function did not give an action: {error}.") from None


def _reset_method(function: Callable[..., Any]) -> Callable[[], Any] | None:
    owner = getattr(function, "__self__", function)
    if not callable(reset := getattr(owner, "reset", None)) or hasattr(owner, "action_space"):
        return None
    try:
        inspect.signature(reset).bind()
    except (TypeError, ValueError):  # It needs arguments, so it means something else.
        return None
    return reset


def _mask_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    try:
        return inspect.signature(function).parameters.get("mask")
    except ValueError:  # Some built-in functions have no signature.
        return None
