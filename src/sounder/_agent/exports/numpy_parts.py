"""Functions whose source is copied into an exported NumPy module. They can use only what that module has."""

import base64
from typing import Any

import numpy as np

from sounder._specs.structure import at


def decoded(dtype: str, text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def checked(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{name} must be finite numbers, not {given!r:.80}.")
    if array.shape != shape and not array.size == np.prod(shape) == 1:
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}.")
    return array.ravel()


def require_options(name: str, x: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
    if ((x < first) | (x > last) | (x % 1 != 0)).any():
        raise ValueError(f"{name} must be whole numbers from {first} to {last}, not {x}.")


def require_pixels(name: str, x: np.ndarray) -> None:
    if x.dtype != np.uint8 and (x.min() < 0 or x.max() > 255 or (x.max() <= 1 and (x % 1).any())):
        raise ValueError(f"{name} must be whole numbers from 0 to 255, and has {x.min()} to {x.max()}.")


def observed(name: str, observation: Any, path: tuple[Any, ...]) -> Any:
    try:
        return at(observation, path)
    except (LookupError, TypeError):
        raise ValueError(f"{name} is missing.") from None


def legal_options(mask: Any, options: int, optional: bool) -> np.ndarray:
    if mask is None and not optional:
        raise ValueError("This policy was trained with action masks. Pass mask=...")
    flags = np.ones(options) if mask is None else checked("mask", mask, (options,))
    if flags.min() < 0 or not flags.any():
        raise ValueError(f"mask must be 1 for each legal option and 0 for the rest, not {mask!r:.80}.")
    return flags


def last_reward(reward: Any, state: np.ndarray) -> np.ndarray:
    if reward is None and state[0]:
        raise ValueError("This policy was trained with feedback. Pass reward=..., or reset() it first.")
    return checked("reward", 0 if reward is None else reward, ())


def put_runs(runs: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, runs.shape[1]), np.float32)
    np.add.at(sums, index, runs)
    return sums


def patches(frame: np.ndarray, height: int, width: int, down: int, across: int) -> np.ndarray:
    """A row for each position of a kernel on a frame that is `[y, x, channel]`."""
    kernel = height, width, frame.shape[2]
    return np.lib.stride_tricks.sliding_window_view(frame, kernel)[::down, ::across].reshape(
        -1, np.prod(kernel)
    )
