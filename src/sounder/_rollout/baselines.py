"""Players that are no agent, to measure one against: the user's function, or chance."""

import copy
import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._data.batch import Batch, batch_fields
from sounder._envs.base import Envs
from sounder._envs.source import name_of
from sounder._specs.actions import ActionLayout
from sounder._specs.structure import Malformed
from sounder._workers.block import Block
from sounder.errors import ConfigError


class BaselinePlayer(ABC):
    """Steps environments, as a `Collector` would. There is one, unless a vector's size is fixed."""

    def __init__(self, envs: Envs) -> None:
        self._envs, interface = envs, envs.interface
        if interface.actions.logits and not interface.masks:  # In case a later step offers one.
            interface = dataclasses.replace(interface, masks="info", masks_optional=True)
        self._interface, self._layout = interface, interface.actions
        self._count = len(envs.placement.indices)

    def blank_batch(self, steps: int) -> Batch:
        return Batch(self._interface, Block(batch_fields(self._interface, 0, 0, steps, self._count)))

    def begin(self, batch: Batch) -> None:
        self._envs.begin(batch, batch.steps)
        batch.continue_from(batch)

    def advance(self, batch: Batch, t: int, stop: int) -> int:
        actions = np.array([self._choose(n, batch.masks[t, n]) for n in range(self._count)])
        if self._envs.step(batch, t, actions, self._layout.commands(actions).astype(np.float32)):
            self._envs.reset(batch, t)
        return t + 1

    @abstractmethod
    def _choose(self, n: int, legal: np.ndarray) -> np.ndarray:
        """An action as a batch holds it."""


class Chance(BaselinePlayer):
    """Draws as the action space does, among the legal options."""

    def __init__(self, envs: Envs, seed: int) -> None:
        super().__init__(envs)
        self._rng = np.random.default_rng(seed)
        self._layout.space.seed(seed)

    def _choose(self, n: int, legal: np.ndarray) -> np.ndarray:
        layout = self._layout
        action = layout.encode(layout.space.sample())
        if not legal.all():
            action[: len(layout.sizes)] = self._envs.draw_legal(layout, legal, self._rng)
        return action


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

    def act(self, observation: Any, legal: np.ndarray, layout: ActionLayout) -> np.ndarray:
        masked = self._always_masked or (self._takes_mask and not legal.all())
        action = self._function(observation, **{"mask": legal.copy()} if masked else {})
        try:
            return layout.encode(action)
        except Malformed as error:
            raise ConfigError(f"Your function did not give an action: {error}.") from None


class Scripted(BaselinePlayer):
    """The function gets the environment's own observation."""

    def __init__(self, envs: Envs, function: Callable[..., Any]) -> None:
        super().__init__(envs)
        script = Script(function, bool(envs.interface.masks))
        self._scripts = [script, *(script.twin() for _ in range(self._count - 1))]

    def begin(self, batch: Batch) -> None:
        super().begin(batch)
        for script in self._scripts:
            script.reset()

    def _choose(self, n: int, legal: np.ndarray) -> np.ndarray:
        return self._scripts[n].act(self._envs.latest_observation(n), legal, self._layout)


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
