"""Returns and advantages, as pure functions of time-major arrays.

Every argument is `[time, ...]`, all of one shape. `next_values[t]` is the value of the observation that step
`t` led to: at a time limit that is the episode's final observation, not the first of the next one. A
`terminated` step has no future; a `truncated` step, like the last of the array, bootstraps from
`next_values`. Nothing flows across either. Results are float32 if `rewards` is, and otherwise float64.
`gamma` is one number, or each step's own discount.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sounder._kernels.traces import trace
from sounder.errors import ConfigError

__all__ = ["VTrace", "gae", "n_step", "vtrace"]


class VTrace(NamedTuple):
    """The critic's `targets`, and the importance-weighted `advantages` for the policy gradient."""

    targets: np.ndarray
    advantages: np.ndarray


def _columns(rewards: ArrayLike, **others: ArrayLike) -> list[np.ndarray]:
    """Each argument as a contiguous `[time, n]` array of the kernel's types."""
    rewards = np.asarray(rewards)
    if rewards.ndim == 0 or len(rewards) == 0:
        raise ConfigError(
            f"rewards must be [time, ...] with at least one step, not of shape {rewards.shape}."
        )
    real = np.float32 if rewards.dtype == np.float32 else np.float64
    arrays = []
    for name, value in {"rewards": rewards, **others}.items():
        array = np.asarray(value, bool if name in ("terminated", "truncated") else real, order="C")
        if array.shape != rewards.shape:
            raise ConfigError(f"{name} has shape {array.shape}, but rewards has shape {rewards.shape}.")
        arrays.append((array if array.flags.writeable else array.copy()).reshape(len(array), -1))
    return arrays


def _discounts(gamma: ArrayLike, rewards: ArrayLike) -> np.ndarray:
    """Return each step's discount as a `[time, n]` array."""
    if np.shape(gamma) not in ((), shape := np.shape(rewards)):
        raise ConfigError(
            f"gamma has shape {np.shape(gamma)}. It must be one number, or {shape} as rewards is."
        )
    return np.full(shape, gamma, np.float64).reshape(shape[0], -1)


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    gae_lambda: float,
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al. 2016). Add `values` for the critic's targets."""
    r, v, v_next, ended, cut = _columns(
        rewards, values=values, next_values=next_values, terminated=terminated, truncated=truncated
    )
    advantages, unweighted = np.empty_like(r), r[:0]
    trace(
        r, v, v_next, ended, cut, _discounts(gamma, rewards), gae_lambda, unweighted, unweighted, advantages
    )
    return advantages.reshape(np.shape(rewards))


def n_step(
    rewards: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
) -> np.ndarray:
    """Discounted rewards from each step to the end of its episode or of the array, then a bootstrap."""
    r, v_next, ended, cut = _columns(
        rewards, next_values=next_values, terminated=terminated, truncated=truncated
    )
    bootstraps = np.where(cut, v_next, 0)
    bootstraps[-1] = v_next[-1]
    returns = gae(
        r, np.zeros_like(r), bootstraps, ended, cut, gamma=_discounts(gamma, rewards), gae_lambda=1.0
    )
    return returns.reshape(np.shape(rewards))


def vtrace(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    log_ratios: ArrayLike,
    *,
    gamma: ArrayLike,
    gae_lambda: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
) -> VTrace:
    """V-trace (Espeholt et al. 2018). `log_ratios` is the learner's log-probability minus the actor's.

    With `gae_lambda` below 1, both results decay as in GAE, to which they reduce when the ratios are 1.
    """
    r, v, v_next, ended, cut, log_ratio = _columns(
        rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        log_ratios=log_ratios,
    )
    ratios = np.exp(np.minimum(log_ratio, 80))
    rhos, cs = np.minimum(ratios, float(rho_max)), np.minimum(ratios, float(c_max))
    corrections, discounts = np.empty_like(r), _discounts(gamma, rewards)
    trace(r, v, v_next, ended, cut, discounts, gae_lambda, rhos, cs, corrections)
    next_targets = np.where(ended, 0, v_next)
    next_targets[:-1] += np.where(ended[:-1] | cut[:-1], 0, gae_lambda * corrections[1:])
    shape = np.shape(rewards)
    advantages = rhos * (r + discounts.astype(r.dtype) * next_targets - v)
    return VTrace((v + corrections).reshape(shape), advantages.reshape(shape))
