"""What lies between an environment's observation and a model's extractor: transposing, normalising and scaling."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sounder._specs import structure
from sounder.errors import ConfigError

_FAR_OFF_CENTRE = 64
"""Where a mean is so many deviations from zero, its rounding to float32 would show in the actions."""
_FEW_OBSERVATIONS = 1000
"""A normaliser that has seen more may have been fitted first, and then frozen for training."""


class Input(NamedTuple):
    """One array of an observation, as the environment gives it. The model reads `clip((x - mean) * scale, ±limit)`.

    `key` is None unless the observation is a Dict. If it is `turned`, the model reads its last axis first.
    """

    key: str | None
    space: Any
    turned: bool
    mean: np.ndarray
    scale: np.ndarray
    limit: float
    normalised: bool

    @property
    def offset(self) -> np.ndarray:
        """What to subtract before the array becomes float32. It is a value of the array's own type."""
        is_far = np.abs(self.mean) * self.scale > _FAR_OFF_CENTRE
        return np.where(is_far, self.mean, 0).astype(self.space.dtype).astype(float)


class Inputs:
    """`arrays` are in the order of the `space`, which is the environment's. `normalizer` may be None."""

    def __init__(self, model: Any, given: Any) -> None:
        self.normalizer = _normalizer(model, given)
        self._policy, seen = model.policy, model.policy.observation_space
        self._wrapped = [each.observation_space for env in (model.get_env(), given) for each in _layers(env)]
        self._statistics = _statistics(self.normalizer, seen)
        _warn_if_new(self._statistics, model.num_timesteps)
        self.arrays = [self._input(key, part) for key, part in _parts(seen).items()]
        self.space = self.nested([each.space for each in self.arrays], spaces.Dict)

    @property
    def count(self) -> int:
        """The number of steps that the normaliser has seen."""
        return round(max(each.count for each in (self.normalizer.ret_rms, *self._statistics.values())))

    def nested(self, values: list[Any], mapping: Any = dict) -> Any:
        """Return one value for each array, as an observation holds them."""
        keys = [each.key for each in self.arrays]
        return values[0] if keys == [None] else mapping(list(zip(keys, values, strict=True)))

    def for_model(self, values: list[np.ndarray]) -> Any:
        """Return a batch of each array as the model's wrappers would hand it on."""
        turned = [
            np.moveaxis(x, -1, 1) if each.turned else x for each, x in zip(self.arrays, values, strict=True)
        ]
        return self.normalizer.normalize_obs(self.nested(turned)) if self.normalizer else self.nested(turned)

    def _input(self, key: str | None, seen: Any) -> Input:
        if isinstance(seen, spaces.Discrete | spaces.MultiDiscrete) and structure.options(seen)[1].any():
            raise ConfigError(
                f"The observation space {seen} has no counterpart: the model ignores its start."
            )
        space, mean, scale, limit = seen, np.zeros(seen.shape), np.ones(seen.shape), math.inf
        if statistics := self._statistics.get(key):
            space, limit = self._before_normalising(key), float(self.normalizer.clip_obs)
            mean, scale = statistics.mean, 1 / np.sqrt(statistics.var + self.normalizer.epsilon)
        elif self._policy.normalize_images and is_image_space(seen):
            scale = scale / 255
        if turned := is_image_space(space) and self._comes_channels_last(key, space.shape):
            mean, scale = (np.moveaxis(x, 0, -1) for x in (mean, scale))
            space = spaces.Box(0, 255, mean.shape, np.uint8)
        return Input(key, space, turned, np.ravel(mean), np.ravel(scale), limit, bool(statistics))

    def _before_normalising(self, key: str | None) -> spaces.Space:
        """A `VecNormalize` overwrites the space of an image, also in the environment that it wraps."""
        space, last = _parts(self.normalizer.observation_space)[key], vars(self.normalizer).get("old_obs")
        if len(space.shape) != 3:
            return space
        if last is None:
            was_image = space == spaces.Box(-self.normalizer.clip_obs, self.normalizer.clip_obs, space.shape)
        else:
            was_image = (last if key is None else last[key]).dtype == np.uint8 and space.dtype != np.uint8
        return spaces.Box(0, 255, space.shape, np.uint8) if was_image else space

    def _comes_channels_last(self, key: str | None, shape: tuple[int, ...]) -> bool:
        given = (getattr(_parts(space).get(key), "shape", None) for space in self._wrapped)
        return shape != (turned := (*shape[1:], shape[0])) and turned in given


def _parts(space: spaces.Space) -> dict[str | None, Any]:
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


def _layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        env = vars(env).get("venv")


def _normalizer(model: Any, given: Any) -> Any:
    found = [x for x in _layers(model.get_env() if given is None else given) if isinstance(x, VecNormalize)]
    if len(found) > 1:
        raise ConfigError("One VecNormalize around another has no counterpart in Sounder.")
    if given is not None and not found:
        raise ConfigError(f"normalizer must be a VecNormalize, not a {type(given).__name__} that has none.")
    if not found and _shows_normaliser(model):
        warnings.warn(
            "This model was trained behind a VecNormalize, which its file does not hold. Unless that normalised only "
            "rewards, the agent will act badly without it: call from_sb3(model, VecNormalize.load(path, env)).",
            stacklevel=4,
        )
    return found[0] if found else None


def _shows_normaliser(model: Any) -> bool:
    """Tell by the last observations of training. An off-policy model's do not always show one."""
    seen, plain = model._last_obs, model._last_original_obs
    if plain is None or isinstance(model, OnPolicyAlgorithm):
        return plain is not None  # An on-policy model keeps it only if there was a normaliser.
    return seen is not None and any(
        _was_normalised(space, *(x if key is None else x[key] for x in (plain, seen)))
        for key, space in _parts(model.observation_space).items()
        if isinstance(space, spaces.Box)
    )


def _was_normalised(space: spaces.Box, plain: np.ndarray, seen: np.ndarray) -> bool:
    """Without a normaliser, `plain` is the step before `seen`, so the two are of one type and in one space."""
    if plain.dtype != seen.dtype or plain.shape != seen.shape:
        return True
    plain_fits, seen_fits = (((space.low <= x) & (x <= space.high)).all() for x in (plain, seen))
    return bool(plain_fits and not seen_fits)


def _warn_if_new(statistics: dict[str | None, Any], steps: int) -> None:
    """Statistics that were set by hand have a mean and no count."""
    for each in statistics.values():
        if each.count < min(steps / 100, _FEW_OBSERVATIONS) and (each.count >= 1 or not each.mean.any()):
            warnings.warn(
                f"The model was trained for {steps:,} steps, and this VecNormalize has seen {each.count:.0f}. If it is "
                "a new one, the agent will act badly: call from_sb3(model, VecNormalize.load(path, env)).",
                stacklevel=4,
            )
            return


def _statistics(normalizer: Any, seen: spaces.Space) -> dict[str | None, Any]:
    """Return the running mean and variance of each array that is normalised."""
    if not (normalizer and normalizer.norm_obs):
        return {}
    running = normalizer.obs_rms
    found = (
        {key: running[key] for key in normalizer.norm_obs_keys}
        if isinstance(running, dict)
        else {None: running}
    )
    if any(getattr(_parts(seen).get(key), "shape", None) != x.mean.shape for key, x in found.items()):
        raise ConfigError(
            f"The VecNormalize gives {normalizer.observation_space}, and the model observes {seen}. It is either "
            "another model's, or lies inside a wrapper such as VecFrameStack, which has no counterpart there."
        )
    return found
