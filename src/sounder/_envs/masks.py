"""Finding the action masks that an environment offers, alone or as a vector."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from sounder._envs import dialects, infos
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import MASK_KEY
from sounder._specs.structure import Malformed
from sounder._specs.values import as_array

_METHOD = "action_masks"


def is_in(holder: Any) -> bool:
    """Return whether an observation, or one environment's info, has a mask."""
    kind = type(holder)
    return kind is not np.ndarray and (kind is dict or isinstance(holder, Mapping)) and MASK_KEY in holder


def method_of(env: Any) -> Callable[[], Any] | None:
    """Return the `action_masks` of the outermost layer that has one. It speaks for the actions that layer takes."""
    for layer in dialects.layers(env):
        if callable(method := getattr(layer, _METHOD, None)):
            return method
    return None


def vector_method_of(env: Any) -> Callable[[np.ndarray], Any] | None:
    """Return a function from which members have ended to a batch of masks. Where it can, it spares those members."""
    if whole := method_of(env):
        return lambda ended: whole()
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, SyncVectorEnv):
        methods = [method_of(one) for one in inner.envs]
        if any(methods):
            return lambda ended: [
                ask() if ask and not over else None for ask, over in zip(methods, ended, strict=True)
            ]
    elif isinstance(inner, AsyncVectorEnv):
        if all(inner.call("has_wrapper_attr", _METHOD)):
            return lambda ended: list(inner.call(_METHOD))
    elif dialects.is_sb3_vector(env) and hasattr(env, "has_attr"):
        with contextlib.suppress(NotImplementedError):  # Not every adapter can be asked.
            if env.has_attr(_METHOD):
                return lambda ended: env.env_method(_METHOD)
    return None


def in_infos(info: Any, count: int) -> Any:
    """Return the batch of masks in a vector's infos, with None for a member that gave none; None if none did."""
    if isinstance(info, Mapping):
        if MASK_KEY not in info:
            return None
        if np.all(info.get(f"_{MASK_KEY}", True)):
            return info[MASK_KEY]
        info = {key: info[key] for key in (MASK_KEY, f"_{MASK_KEY}")}
    members = [infos.of_member(info, n, count) for n in range(count)]
    return [own.get(MASK_KEY) for own in members] if any(MASK_KEY in own for own in members) else None


def flat_batch(layout: ActionLayout, batch: Any, ended: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return `[env, logit]` flags for these rows of features. The mask of a member that has `ended` may be wrong."""
    array = as_array(batch) if not isinstance(batch, tuple | Mapping) else None
    is_flat = array is not None and array.shape == (len(ended), layout.logits) and array.dtype.kind in "biu"
    if array is not None and is_flat and not layout.picks:
        return layout.with_idle_parts(array) if len(layout.sizes) > 1 else array
    rows = layout.present(features)
    for n, over in enumerate(ended):
        try:
            rows[n] = layout.flat_mask(_mask_of(layout, batch if array is None else array, n), features[n])
        except Malformed:
            if not over:
                raise
    return rows


def _mask_of(layout: ActionLayout, batch: Any, n: int) -> Any:
    try:
        return layout.mask_of_member(batch, n)
    except (LookupError, TypeError):
        raise Malformed(f"the action masks {batch!r:.200} are not one for each environment") from None


def allowed_by_all(layout: ActionLayout, flat_masks: list[np.ndarray], features: np.ndarray) -> np.ndarray:
    """Return what every one of these masks allows at a row of features, or at a batch of them."""
    if len(flat_masks) <= 1:
        return flat_masks[0] if flat_masks else layout.present(features)
    return layout.with_idle_parts(functools.reduce(np.logical_and, flat_masks))
