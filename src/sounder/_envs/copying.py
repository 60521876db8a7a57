"""Giving each environment its own copy of what the user passed, with nothing lost on the way."""

import contextlib
import copy
import hashlib
import pickle
import random
from typing import Any

import numpy as np

from sounder._envs.generators import Generators
from sounder._envs.rebinding import rebind_functions
from sounder._envs.turns import is_game
from sounder._envs.views import Views
from sounder._specs.structure import for_sampling
from sounder.errors import ConfigError

_States = list[tuple[Any, dict[str, Any]]]

_COMPARED_STEPS = 100
_lent: set[int] = set()
"""The identities of the user's own instances that are in use."""


def close_quietly(env: Any) -> None:
    """An environment that cannot close must not hide an earlier error, or keep others open."""
    with contextlib.suppress(Exception):
        env.close()


def own_copy(value: Any) -> Any:
    """Return an argument for one environment. What is meant to be shared, or cannot be copied, is passed as it is."""
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if (
        callable(value)
        # Copies of a generator would all draw the same numbers.
        or isinstance(value, np.random.Generator | np.random.RandomState | random.Random | np.memmap)
        or (isinstance(value, np.ndarray) and not value.flags.writeable)
        or type(value).__module__.startswith("multiprocessing")
    ):
        return value
    try:
        copied, originals = _plain_copy(value)
        states, views = _lost(originals)
        return _whole_copy(value, states, views)[0] if states or views else copied
    except Exception:
        return value


class Instance:
    """Makes environments from the user's own: copies that keep its changes, or else itself, for one use at a time."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._states, self._views = _lost([])
        self.obstacle: str | None = None
        """Why it cannot be copied."""
        try:
            copied, originals = _plain_copy(env)
            close_quietly(copied)
            self._states, self._views = _lost(originals)
            if not all(_is_exact(*state) for state in self._states):
                self._compare()
        except Exception as error:
            self.obstacle = str(error)

    def __call__(self) -> Any:
        if self.obstacle is None:
            return _whole_copy(self._env, self._states, self._views)[0]
        if id(self._env) in _lent:
            raise ConfigError(
                f"The environment cannot be copied ({self.obstacle}), and more than one is needed. Pass its "
                "class or a function that makes it, or use it alone, with envs=1."
            )
        _lent.add(id(self._env))
        return self._env

    def release(self, env: Any) -> None:
        """The user's own instance stays open, for them to close."""
        if env is self._env:
            _lent.discard(id(env))
        else:
            close_quietly(env)

    def __getstate__(self) -> dict[str, Any]:
        if self.obstacle is not None:
            raise TypeError(f"the environment cannot be copied ({self.obstacle})")
        return vars(self)

    def _compare(self) -> None:
        """What a simulator holds outside Python can be compared only by playing. That leaves the original changed."""
        original = self._env, self._states, self._views
        self._env, self._states, self._views = _whole_copy(*original)
        played = _trace(_whole_copy(self._env, self._states, self._views)[1])
        if played != _trace(original[1]) and played == _trace(
            _whole_copy(self._env, self._states, self._views)[1]
        ):
            self._env, self._states, self._views = original
            raise ValueError("a copy plays differently, so it has lost a change")


class VectorInstance:
    """Lends the user's own vector, which is never copied or closed."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __call__(self, count: int) -> Any:
        return self._env

    def release(self, env: Any) -> None:
        """It stays open, for the user to close."""

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "a vector that is already made stays in its process; pass sounder.Vectorized(lambda n: ...)"
        )


def _plain_copy(value: Any) -> tuple[Any, list[Any]]:
    """Return a deep copy, and the parts of the original that were copied."""
    memo: dict[int, Any] = {}
    return copy.deepcopy(value, memo), memo.get(id(memo), [])


def _lost(originals: list[Any]) -> tuple[_States, Views]:
    """Return what plain copies of these lose: the attributes of parts that are made anew, and arrays' views.

    Gymnasium's `EzPickle` calls the constructor again for MuJoCo, Box2D and Atari, and so loses every change made
    since. Each such part, and any more inside it, comes with those of its attributes that can be copied.
    """
    states: _States = []
    for part in originals:
        if "_ezpickle_args" in getattr(part, "__dict__", ()) and not any(
            part is known for known, _ in states
        ):
            states.append((part, state := {}))
            for name, attribute in vars(part).items():
                with contextlib.suppress(Exception):
                    originals += _plain_copy(attribute)[1]
                    state[name] = attribute
    return states, Views(originals)


def _whole_copy(value: Any, states: _States, views: Views) -> tuple[Any, _States, Views]:
    memo = views.memo()
    value, states, views = copy.deepcopy((value, states, views), memo)
    rebind_functions(memo)
    for part, state in states:
        part.__dict__.update(state)
    return value, states, views


def _is_exact(part: Any, state: dict[str, Any]) -> bool:
    """Return whether no attribute is left out, and none views memory that its copy would not."""
    views = (isinstance(value, np.ndarray) and value.base is not None for value in state.values())
    return len(state) == len(vars(part)) and not any(views)


def _trace(states: _States) -> list[bytes]:
    """Return what these simulators do from one seed. Their wrappers, which may keep records, see nothing."""
    trace = []
    with Generators() as generators:
        for part in (part for part, _ in states if hasattr(part, "action_space") and not is_game(part)):
            generators.seed(part, 0)
            (actions := for_sampling(part.action_space)).seed(0)
            part.reset(seed=0)
            for _ in range(_COMPARED_STEPS):
                observation, reward, *ends, _ = part.step(actions.sample())
                trace.append(hashlib.sha1(pickle.dumps((observation, reward))).digest())
                if any(ends):
                    break
    return trace
