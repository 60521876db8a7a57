"""Switching off other libraries' running normalisers, whose job Sounder does itself.

Their statistics differ in every environment, start again in every evaluation, and are saved with no agent. Wrappers
are known by what they hold, so that none of their libraries is imported.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from sounder._envs import dialects
from sounder.errors import ConfigError

Quantity = Literal["observations", "rewards"]

_STATISTICS: dict[Quantity, tuple[str, ...]] = {
    "observations": ("obs_rms", "ob_rms"),
    "rewards": ("return_rms", "ret_rms"),
}
_HOOKS: dict[Quantity, tuple[str, ...]] = {
    "observations": ("observation", "observations"),
    "rewards": ("reward", "rewards"),
}
"""The methods in which a wrapper changes only that quantity."""
_MEANS = ("mean", "means", "mu", "m", "sum")
_COUNTS = ("count", "counter", "n", "steps", "samples")
"""The last words in the names of a home-made normaliser's attributes."""
_STEPS = ("step", "step_wait", "reset")
_SWITCHES: dict[Quantity, str] = {"observations": "norm_obs", "rewards": "norm_reward"}
"""Those of Stable-Baselines3's `VecNormalize`."""
_SPACES = ("observation_space", "single_observation_space")
_LIBRARIES = ("gymnasium", "gym", "stable_baselines3")
_REARRANGING = tuple(
    f"{verb}Observation" for verb in ("Flatten", "Reshape", "Filter", "Dtype", "TimeAware", "Delay")
)
"""These mean the same, whatever the units of an observation."""
_CURE = (
    "Take it out. Sounder normalises by itself, and keeps the statistics in the agent: see normalize_observations "
    "and normalize_rewards."
)


class _Neutral:
    """Running statistics that change nothing, and stay so."""

    mean, var, count = 0.0, 1.0, 0.0

    def update(self, values: Any) -> None: ...


class SwitchedOff:
    """Makes the running normalisers in an environment pass values on as they are, until `restore`.

    `names` has the wrapper for each quantity. One whose job cannot be taken over is refused. Statistics of
    observations that were learnt and then frozen are a fixed part of the environment, and stay unless `frozen_too`.
    """

    def __init__(self, env: Any, quantities: tuple[Quantity, ...], frozen_too: bool) -> None:
        self.names: dict[Quantity, str] = {}
        self.frozen: str | None = None
        """The name of a normaliser of observations that stays."""
        self._undo: list[tuple[Any, str, Any]] = []
        try:
            for layer, outside in _layers(env, ()):
                for quantity in quantities:
                    always = frozen_too or quantity == "rewards"
                    _require_none_in_processes(layer, quantity, always)
                    if _normalises(layer, quantity, always):
                        self._switch_off(layer, outside, quantity)
                    elif _normalises(layer, quantity, frozen_too=True):
                        self.frozen = type(layer).__name__
        except BaseException:
            self.restore()
            raise

    def restore(self) -> None:
        """Leave the wrappers as they came, since they may be the user's own objects."""
        while self._undo:
            setattr(*self._undo.pop())

    def _set(self, holder: Any, name: str, value: Any) -> None:
        self._undo.append((holder, name, getattr(holder, name)))
        setattr(holder, name, value)

    def _switch_off(self, layer: Any, outside: tuple[Any, ...], quantity: Quantity) -> None:
        name = self.names[quantity] = type(layer).__name__
        problem = (
            f"{name} normalises {quantity} by running statistics, which no agent or evaluation would share"
        )
        if _has_own_code(layer, (*_STEPS, *_HOOKS[quantity])):
            raise ConfigError(f"{problem}. {_CURE}")
        for wrapper in outside:
            holder = getattr(wrapper, "wrapper", wrapper)  # Gymnasium's vector wrappers borrow a single one.
            if not _depends_on_units(wrapper, quantity):
                continue
            if _has_own_code(wrapper, (*_STEPS, *_HOOKS[quantity])) or not _only_clips(
                holder, layer, quantity
            ):
                raise ConfigError(f"{problem}, and {type(wrapper).__name__} may rely on that. {_CURE}")
            self._set(holder, "func", _unchanged)
        if hasattr(layer, "venv"):
            self._set(layer, _SWITCHES[quantity], False)
        else:
            self._set(layer, _STATISTICS[quantity][0], _Neutral())
            self._set(layer, "epsilon", 0.0)
        if quantity == "observations":
            self._restore_spaces(layer, outside)

    def _restore_spaces(self, layer: Any, outside: tuple[Any, ...]) -> None:
        """Give back the space that the normaliser replaced, also in the wrappers that took theirs from it."""
        for name in _SPACES:
            if (replaced := getattr(layer, name, None)) is not None:
                for wrapper in [each for each in (*outside, layer) if getattr(each, name, None) is replaced]:
                    self._set(wrapper, name, getattr(_inner(layer), name))


def _unchanged(value: Any) -> Any:
    return value


def _inner(layer: Any) -> Any:
    found = (getattr(layer, name, None) for name in ("venv", "env", "_env"))
    return next((each for each in found if hasattr(each, "action_space")), None)


def _layers(env: Any, outside: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield every layer, also of a vector's members, with the layers around it."""
    if any(env is layer for layer in outside):
        return
    yield env, outside
    members = [inner] if (inner := _inner(env)) is not None else getattr(env, "envs", ())
    for member in members if isinstance(members, list | tuple) else ():
        yield from _layers(member, (*outside, env))


def _own_statistics(layer: Any, quantity: Quantity) -> Any:
    """Return None for a wrapper that only forwards those of one inside it."""
    for name in _STATISTICS[quantity]:
        found = getattr(layer, name, None)
        parts = list(found.values()) if isinstance(found, dict) else [found]
        if parts and hasattr(parts[0], "update") and found is not getattr(_inner(layer), name, None):
            return parts[0]
    # One with a `reset` of its own may average over an episode, or only keep a record.
    is_named_so = any(
        word in type(layer).__name__.lower() for word in ("norm", "standardi", "whiten", "zfilter")
    )
    is_lasting = _has_own_code(layer, _HOOKS[quantity]) and not _has_own_code(layer, ("reset",))
    if quantity == "observations" and (is_lasting or (is_named_so and _has_own_code(layer, _STEPS))):
        return next((each for each in _holders(layer, 2) if _is_new_average(each, _inner(layer))), None)
    return None


def _holders(holder: Any, depth: int) -> Iterator[Any]:
    """Yield a wrapper and the plain objects that it holds."""
    yield holder
    for member in getattr(holder, "__dict__", {}).values() if depth else ():
        if hasattr(member, "__dict__") and not hasattr(member, "action_space"):
            yield from _holders(member, depth - 1)


def _is_new_average(holder: Any, inner: Any) -> bool:
    """Return whether it has a mean of observations and a count of them, and has counted none yet."""
    if not (shape := getattr(getattr(inner, "observation_space", None), "shape", None)):
        return False
    words = [(str(name).lower().rpartition("_")[2], x) for name, x in getattr(holder, "__dict__", {}).items()]
    has_mean = any(word in _MEANS and getattr(x, "shape", None) == shape for word, x in words)
    counts = (x for word, x in words if word in _COUNTS and isinstance(x, int | float | np.ndarray))
    return has_mean and any(np.all(count < 1) for count in counts)


def _normalises(layer: Any, quantity: Quantity, frozen_too: bool) -> bool:
    statistics = _own_statistics(layer, quantity)
    if (
        statistics is None
        or isinstance(statistics, _Neutral)
        or not getattr(layer, _SWITCHES[quantity], True)
    ):
        return False
    running = getattr(layer, "update_running_mean", getattr(layer, "training", True))
    return frozen_too or not _is_frozen(running, statistics)


def _is_frozen(running: bool, statistics: Any) -> bool:
    """Statistics that have seen nothing are only waiting for those of training to be copied in."""
    return not running and bool(np.all(getattr(statistics, "count", 1) >= 1))


def _has_own_code(layer: Any, methods: tuple[str, ...]) -> bool:
    modules = (getattr(getattr(type(layer), name, None), "__module__", None) for name in methods)
    return any(module and module.partition(".")[0] not in _LIBRARIES for module in modules)


def _depends_on_units(wrapper: Any, quantity: Quantity) -> bool:
    if _has_own_code(wrapper, (*_STEPS, *_HOOKS[quantity])):
        return True
    changes = any(hasattr(type(wrapper), name) for name in _HOOKS[quantity])
    return changes and type(wrapper).__name__ not in _REARRANGING and not _own_statistics(wrapper, quantity)


def _only_clips(holder: Any, normaliser: Any, quantity: Quantity) -> bool:
    """Return whether a transform's function keeps small values and caps large ones, as is usual after a normaliser."""
    shape = normaliser.observation_space.shape if quantity == "observations" else ()
    with contextlib.suppress(Exception):
        small, large = np.array([-0.9, -0.01, 0, 0.3, 0.9], np.float32), (-1e6, 1e6)
        return all(np.all(holder.func(np.full(shape, x)) == x) for x in small) and all(
            np.array_equal(holder.func(np.full(shape, x)), holder.func(np.full(shape, 2 * x))) for x in large
        )
    return False


def _require_none_in_processes(layer: Any, quantity: Quantity, frozen_too: bool) -> None:
    """Refuse a normaliser around the members of a vector that keeps them in processes of its own."""
    if _inner(layer) is not None or not hasattr(layer, "processes") or not hasattr(layer, "num_envs"):
        return
    name = _STATISTICS[quantity][0]

    def held(attribute: str) -> Any:
        if dialects.is_sb3_vector(layer):
            there = hasattr(layer, "has_attr") and layer.has_attr(attribute)
        else:
            there = hasattr(layer, "call") and all(layer.call("has_wrapper_attr", attribute))
        return layer.get_attr(attribute)[0] if there else None

    if (statistics := held(name)) is None:
        return
    if frozen_too or not _is_frozen(held("update_running_mean") is not False, statistics):
        wrapper = "NormalizeObservation" if quantity == "observations" else "NormalizeReward"
        raise ConfigError(
            f"Each member of {type(layer).__name__} has a {wrapper}, whose running statistics no agent or evaluation "
            f"would share. {_CURE}"
        )
