"""Atari games with standard preprocessing: on ale-py's vector environment, or the same in Python where that cannot."""

import collections
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from sounder.errors import _import_extra

_NOT_THE_SCREEN = ("obs_type", "sound_obs")
_USUAL_FRAMESKIP = 4
_STOCK_RANDOM_SKIP = (2, 5)


def can_preprocess(spec: Any, kwargs: Mapping[str, Any]) -> bool:
    """Return whether the user has left it open what the game's observations are."""
    arguments = {**spec.kwargs, **kwargs}
    return not (spec.additional_wrappers or any(arguments.get(name) for name in _NOT_THE_SCREEN))


def maker(spec: Any, kwargs: Mapping[str, Any], size: int, stack: int) -> Callable[..., Any]:
    """Return a function from a count to a vector environment that resets in the same step."""
    options = {name: value for name, value in spec.kwargs.items() if value is not None}
    if options.get("frameskip") in (1, _STOCK_RANDOM_SKIP):  # Such ids leave skipping to the preprocessing.
        del options["frameskip"]
    if spec.max_episode_steps:
        options["max_episode_steps"] = spec.max_episode_steps
    options |= {"img_height": size, "img_width": size, "stack_num": stack, **kwargs}
    native = inspect.signature(_import_extra("ale_py.vector_env", "atari").AtariVectorEnv).parameters
    if options.keys() <= native.keys() and isinstance(options.get("frameskip", 1), int):
        return functools.partial(_native, **options)
    return functools.partial(_in_python, **options)


def _native(count: int, **options: Any) -> Any:
    # Clipping and lives are applied later, so that the true score is still known.
    fixed = {"num_threads": 1, "reward_clipping": False, "episodic_life": False, "autoreset_mode": "SameStep"}
    return _import_extra("ale_py.vector_env", "atari").AtariVectorEnv(num_envs=count, **fixed | options)


def _in_python(count: int, max_episode_steps: int | None = None, **options: Any) -> Any:
    def make() -> gymnasium.Env:
        env = Preprocessed(**options)
        return gymnasium.wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env

    return gymnasium.vector.SyncVectorEnv([make] * count, autoreset_mode="SameStep")


def _averaging(before: int, after: int) -> np.ndarray:
    """Return, as `[after, before]`, the share of each old pixel in each new one."""
    edges = np.linspace(0, before, after + 1)
    overlap = np.minimum(edges[1:, None], np.arange(before) + 1) - np.maximum(
        edges[:-1, None], np.arange(before)
    )
    return (overlap.clip(0) * after / before).astype(np.float32)


class Preprocessed(gymnasium.Wrapper):
    """One game, with the settings of ale-py's vector environment and also those of its single one, such as `mode`."""

    def __init__(
        self,
        img_height: int,
        img_width: int,
        stack_num: int,
        grayscale: bool = True,
        frameskip: int | tuple[int, int] = _USUAL_FRAMESKIP,
        maxpool: bool = True,
        noop_max: int = 30,
        use_fire_reset: bool = True,
        **game: Any,
    ) -> None:
        kind = "grayscale" if grayscale else "rgb"
        self._game = _import_extra("ale_py.env", "atari").AtariEnv(**game | {"obs_type": kind}, frameskip=1)
        super().__init__(self._game)
        height, width, *colours = self._game.observation_space.shape
        self.observation_space = gymnasium.spaces.Box(
            0, 255, (stack_num, img_height, img_width, *colours), np.uint8
        )
        self._rows, self._columns = _averaging(height, img_height), _averaging(width, img_width).T
        self._frames: collections.deque[np.ndarray] = collections.deque(maxlen=stack_num)
        self._frameskip, self._pooled, self._noop_max = frameskip, 1 + maxpool, noop_max
        self._first_actions = [1] if use_fire_reset and "FIRE" in self._game.get_action_meanings() else []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        screen, info = self._game.reset(seed=seed, options=options)
        for action in [0] * self.np_random.integers(self._noop_max + 1) + self._first_actions:
            self._game.ale.act(self._game.ale.getLegalActionSet()[action])
        screen = self._game.ale.getScreenGrayscale() if screen.ndim == 2 else self._game.ale.getScreenRGB()
        first = self._shrunk(screen)
        self._frames.extend([np.zeros_like(first)] * (self._frames.maxlen or 0) + [first])
        return np.stack(self._frames), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        skip = (
            self._frameskip if isinstance(self._frameskip, int) else self.np_random.integers(*self._frameskip)
        )
        screens, total = [], 0.0
        for _ in range(skip):
            screen, reward, terminated, truncated, info = self._game.step(action)
            screens.append(screen)
            total += reward
            if terminated or truncated:
                break
        self._frames.append(self._shrunk(np.max(screens[-self._pooled :], axis=0)))
        return np.stack(self._frames), total, terminated, truncated, info

    def _shrunk(self, screen: np.ndarray) -> np.ndarray:
        planes = np.moveaxis(np.atleast_3d(screen), 2, 0)
        small = np.moveaxis(self._rows @ planes @ self._columns, 0, 2)
        return np.rint(small if screen.ndim == 3 else small[..., 0]).astype(np.uint8)
