"""Players that are no agent, to measure one against: the user's function, or chance."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._data.batch import Batch, batch_fields
from sounder._envs.actions import ActionLayout
from sounder._envs.base import Envs
from sounder._envs.structure import Malformed
from sounder._workers.block import Block
from sounder.errors import ConfigError


class BaselinePlayer(ABC):
    """Steps one environment, as a `Collector` would."""

    def __init__(self, envs: Envs) -> None:
        self._envs, interface = envs, envs.interface
        if interface.actions.logits and not interface.masks:  # In case a later step offers one.
            interface = dataclasses.replace(interface, masks="info", masks_optional=True)
        self._interface, self._layout = interface, interface.actions

    def blank_batch(self, steps: int) -> Batch:
        return Batch(self._interface, Block(batch_fields(self._interface, 0, 0, steps, 1)))

    def begin(self, batch: Batch) -> None:
        self._envs.begin(batch, batch.steps)
        batch.continue_from(batch)

    def advance(self, batch: Batch, t: int, stop: int) -> int:
        actions = self._choose(batch.masks[t, 0])[None]
        if self._envs.step(batch, t, actions, self._layout.commands(actions).astype(np.float32)):
            self._envs.reset(batch, t)
        return t + 1

    @abstractmethod
    def _choose(self, legal: np.ndarray) -> np.ndarray:
        """An action as a batch holds it."""


class Chance(BaselinePlayer):
    """Draws as the action space does, among the legal options."""

    def __init__(self, envs: Envs, seed: int) -> None:
        super().__init__(envs)
        self._rng = np.random.default_rng(seed)
        self._layout.space.seed(seed)

    def _choose(self, legal: np.ndarray) -> np.ndarray:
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
        owner = getattr(self._function, "__self__", self._function)
        if callable(reset := getattr(owner, "reset", None)) and not hasattr(owner, "action_space"):
            try:
                inspect.signature(reset).bind()
            except (TypeError, ValueError):  # It needs arguments, so it means something else.
                return
            reset()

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
        self._script = Script(function, bool(envs.interface.masks))

    def begin(self, batch: Batch) -> None:
        super().begin(batch)
        self._script.reset()

    def _choose(self, legal: np.ndarray) -> np.ndarray:
        return self._script.act(self._envs.latest_observation(0), legal, self._layout)


def _mask_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    try:
        return inspect.signature(function).parameters.get("mask")
    except ValueError:  # Some built-in functions have no signature.
        return None
