"""`CompiledEnv` as plain Python, and what it shares with `CompiledGame`. `_envs/compiled` compiles their methods."""

import copy
import dis
import inspect
import numbers
import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from sounder._compiled_observations import (
    ARRAYS,
    capacities_of,
    count_in,
    for_observe,
    observation_in,
    out_dtype,
    picked_path,
)
from sounder._config import schema
from sounder._shared_values import SharedValue
from sounder._specs.pick import Pick
from sounder.errors import ConfigError, _unknown

OVER, EVERYONE = -1, -2
"""Whose turn it is after termination, and in a game whose players all move at once."""


def redraw_of(env: Any) -> Callable[..., Any] | None:
    """Return the method that draws anew what is hidden. One with no `rng` is for something else, like a screen."""
    code = getattr(method := getattr(env, "redraw", None), "__code__", None)
    return method if code is not None and "rng" in code.co_varnames[: code.co_argcount] else None


class Position(NamedTuple):
    """What a reset or a step has led to. `observations`, `masks` and `rewards` have an entry for each player.

    A mask is all ones for a player whose turn it is not. `info` has the fields in `logged`, once the episode has ended.
    """

    turn: int
    observations: list[Any]
    masks: np.ndarray
    rewards: np.ndarray
    truncated: bool
    info: dict[str, Any]

    @property
    def terminated(self) -> bool:
        return self.turn == OVER

    @property
    def due(self) -> list[int]:
        """The players who are to move. There are none once the episode has ended."""
        if self.terminated or self.truncated:
            return []
        return list(range(len(self.rewards))) if self.turn == EVERYONE else [self.turn]

    def info_for(self, player: int) -> dict[str, Any]:
        """Return `info` with a player's mask, if there are masks."""
        return self.info | ({"action_mask": self.masks[player].astype(np.int8)} if self.masks.size else {})


class Compilable:
    """A class whose annotated fields are its settings and its state, and whose methods can be compiled."""

    max_steps: int | None = None
    """An episode is truncated after this many steps."""
    logged: ClassVar[tuple[str, ...]] = ()
    """The fields that go into an episode's last info."""

    observation_space: Any
    action_space: Any
    np_random: np.random.Generator
    start: Callable[..., None]
    observe: Callable[..., Any]
    legal: Callable[..., Any]

    _FILLED: ClassVar[dict[str, int]] = {}
    """The methods that fill an array, each with the place of that parameter."""
    _elapsed, _player_count, _simultaneous = 0, 1, False
    _has_ended = False
    """Whether a call of `step` has ended the episode."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in annotations_of(cls):
            if callable(getattr(root_of(cls), name, None)):
                raise ConfigError(f"The field {name!r} of {cls.__name__} would hide a method. Rename it.")
        for name, place in cls._FILLED.items():
            if array := _discarded(getattr(cls, name), place):
                raise ConfigError(
                    f"{cls.__name__}.{name} replaces the array that it should fill. Write `{array}[:] = ...`."
                )

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        """Fields get their defaults here, so that an `__init__` of the user's need not call this one's."""
        self = super().__new__(cls)
        for name, annotation in annotations_of(cls).items():
            if hasattr(cls, name):
                if _is_mutable(default := getattr(cls, name)):
                    setattr(self, name, copy.deepcopy(default))
            elif kind := number_kind(annotation):
                setattr(self, name, kind())
        return self

    def __init__(self, render_mode: str | None = None, **settings: Any) -> None:
        self.render_mode = render_mode
        annotations = {"max_steps": "int | None"} | annotations_of(type(self))
        for name, value in settings.items():
            if name not in annotations:
                raise _unknown(f"field of {type(self).__name__}", name, annotations)
            setattr(self, name, _setting(name, annotations[name], getattr(self, name, None), value))

    def _step_unchecked(self, action: Any) -> Position:
        """Take a step without checking that it is legal or, with None, start an episode."""
        raise NotImplementedError

    def _as_position(self) -> Position:
        """Return the position as the fields stand."""
        raise NotImplementedError

    def _checked_turn(self) -> int:
        return 0

    def _compiled_methods(self) -> tuple[str, ...]:
        """Return the names of the methods that compiled code calls."""
        return "start", "advance", "observe", "legal", *(["redraw"] if self._can_redraw() else [])

    def _can_redraw(self) -> bool:
        return redraw_of(type(self)) is not None

    def _call_start(self) -> None:
        self._read_spaces()
        self._elapsed, self._has_ended = 0, False
        self.start(self.np_random)
        for name in self.logged:
            if not hasattr(self, name):
                raise _unknown("field in logged", name, annotations_of(type(self)))

    def _widened(self, action: Any) -> Any:
        """Return an action as `advance` gets it."""
        dtype = self._action_dtype
        return (
            int(np.asarray(action).item())
            if dtype is None
            else np.array(action, dtype).reshape(self._action_shape)
        )

    def _is_out_of_time(self) -> bool:
        return self.max_steps is not None and bool(self._elapsed >= self.max_steps)

    def _read_spaces(self) -> None:
        """Actions are given in 64 bits, in which Python and compiled code do the same arithmetic."""
        name, space = type(self).__name__, self.action_space
        if not isinstance(space, ARRAYS | Pick):
            raise ConfigError(
                f"The action space of {name} must be a Box, Discrete, MultiDiscrete, MultiBinary or Pick, not {space}. "
                "Put the parts side by side in one."
            )
        wide = np.float64 if np.issubdtype(space.dtype, np.floating) else np.int64
        self._action_dtype: Any = None if isinstance(space, spaces.Discrete | Pick) else wide
        self._action_shape: tuple[int, ...] = space.shape or (1,)
        self._list_capacities = capacities_of(name, self.observation_space, getattr(self, "max_items", None))
        self._out = out_dtype(self.observation_space, self._list_capacities)
        self._options, self._has_legal = 0, type(self).legal is not root_of(type(self)).legal
        self._picked_list = picked_path(space, self._list_capacities) if isinstance(space, Pick) else None
        if self._picked_list is not None:
            self._options = self._list_capacities[self._picked_list]
        elif self._has_legal:
            if isinstance(space, spaces.Box):
                raise ConfigError(f"{name}.legal masks discrete actions, but the action space is {space}.")
            self._options = spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)
        if isinstance(self.logged, str):
            raise ConfigError(f"{name}.logged must be a tuple of names, such as ({self.logged!r},).")

    def _observation(self, *player: int) -> Any:
        out = np.zeros((), self._out)
        given = for_observe(out)
        _require_filled("observe", self.observe(*player, given), given)
        if self._picked_list is not None:
            self._items_to_pick = count_in(out, self._picked_list)
        return observation_in(out, self.observation_space)

    def _all_flags(self) -> np.ndarray:
        """Return a mask that allows everything. That of a `Pick` is for the list in the last observation."""
        return np.ones(self._options if self._picked_list is None else self._items_to_pick, bool)

    def _flags_of_legal(self, *player: int) -> np.ndarray:
        out = self._all_flags()
        if self._has_legal and len(out):
            _require_filled("legal", self.legal(*player, out), out)
        return out

    def _logged_fields(self) -> dict[str, Any]:
        return {name: copy.copy(getattr(self, name)) for name in self.logged}


def root_of(cls: type) -> Any:
    """Return `CompiledEnv` or `CompiledGame`, whichever the class comes from."""
    return next(each for each in cls.__mro__ if Compilable in each.__bases__)


def annotations_of(cls: type) -> dict[str, str]:
    """The fields of a subclass, each with its annotation as text."""
    found: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        if owner not in root_of(cls).__mro__:
            found |= {name: inspect.formatannotation(x) for name, x in inspect.get_annotations(owner).items()}
    return {name: text.strip("'") for name, text in found.items() if "ClassVar" not in text}


def number_kind(annotation: str) -> type | None:
    """`float`, `int` or `bool`, if the annotation is that or one of NumPy's versions of it."""
    name = annotation.removeprefix("np.").removeprefix("numpy.").rstrip("0123456789_")
    return {"float": float, "int": int, "uint": int, "bool": bool}.get(name)


def is_of_kind(value: Any, kind: type) -> bool:
    """Whether it is a number that `float`, `int` or `bool` holds without loss."""
    number: Any = value
    if not isinstance(value, numbers.Real | np.bool_):
        return False
    return kind is float or (number in (0, 1) if kind is bool else abs(number) < 2**63 and number % 1 == 0)


def _is_mutable(default: Any) -> bool:
    return (
        default.flags.writeable if isinstance(default, np.ndarray) else isinstance(default, list | dict | set)
    )


def _setting(name: str, annotation: str, default: Any, value: Any) -> Any:
    """A keyword argument as its field holds it."""
    if name == "max_steps":
        return None if value is None else schema.read(name, schema.integer(), value)
    if kind := number_kind(annotation):
        if not is_of_kind(value, kind):
            cure = " Annotate the field as a SharedValue." * isinstance(value, SharedValue)
            raise ConfigError(f"{name} must be of type {kind.__name__}, not {value!r:.80}.{cure}")
        return kind(value)
    if "SharedValue" in annotation and not isinstance(value, SharedValue | None):
        raise ConfigError(f"{name} must be a sounder.SharedValue, not {value!r:.80}.")
    if isinstance(default, np.ndarray):
        return _array_like(name, default, value)
    if "ndarray" in annotation.lower() and value is not None:
        return np.asarray(value)
    return tuple(value) if isinstance(default, tuple) and isinstance(value, list) else value


def _array_like(name: str, default: np.ndarray, value: Any) -> np.ndarray:
    """A read-only array of the right dtype is not copied, so that environments can share a large table."""
    given = np.asarray(value)
    if given.shape == default.shape and given.dtype.kind in "biuf":
        array = given.astype(default.dtype, copy=given.flags.writeable)
        if default.dtype.kind == "f" or np.array_equal(array, given):
            return array
    raise ConfigError(
        f"{name} must be an array of {default.dtype} and shape {default.shape}, not {value!r:.80}."
    )


def _require_filled(method: str, returned: Any, out: np.ndarray) -> None:
    if returned is not None and returned is not out:
        raise TypeError(f"{method} must write into its argument, as in `out[:] = ...`, and return nothing.")


def _discarded(method: Any, place: int) -> str | None:
    """Return the name of a method's parameter, if the first thing that it does with that is `out = ...`."""
    code = getattr(method, "__code__", None)
    if code is None or code.co_argcount <= place:
        return None
    for each in dis.get_instructions(code):
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        # From Python 3.13, one instruction may do the work of two, as STORE_FAST_LOAD_FAST does.
        for use, name in zip(re.findall(r"(LOAD|STORE)_FAST", each.opname), names, strict=False):
            if name == code.co_varnames[place]:
                return name if use == "STORE" else None
    return None


class CompiledEnv(Compilable, gymnasium.Env[Any, Any]):
    """An environment that `train` and `evaluate` compile, and that is an ordinary one everywhere else.

    Set the two spaces, annotate the fields that hold the state, and write `start`, `advance` and `observe`.
    Any field can be given as a keyword argument. With lists, set `max_items`.
    docs/compiled-environments.md has the rest.
    """

    _FILLED: ClassVar[dict[str, int]] = {"observe": 1, "legal": 1}

    def start(self, rng: np.random.Generator) -> None:
        """Set the fields for a new episode. Those that it leaves alone keep their values."""
        raise NotImplementedError(f"{type(self).__name__} needs a method start(self, rng).")

    def advance(self, action: Any, rng: np.random.Generator) -> tuple[float, bool]:
        """Take one step, and return the reward and whether the episode has terminated."""
        raise NotImplementedError(f"{type(self).__name__} needs a method advance(self, action, rng).")

    def observe(self, out: Any) -> None:
        """Write the observation into `out`, which starts as zeros. For a list, fill its `rows(count)`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method observe(self, out).")

    def legal(self, out: np.ndarray) -> None:
        """Optional: clear the flags of the actions that are not allowed now."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._call_start()
        return self._observation(), self._info(terminated=False, ended=False)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not hasattr(self, "_out"):  # It was given its fields, and never reset.
            self._read_spaces()
        result = self.advance(self._widened(action), self.np_random)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"advance must return the reward and `terminated`, not {result!r:.80}.")
        reward, terminated = result[0], bool(result[1])
        self._elapsed += 1
        truncated = self._is_out_of_time()
        self._has_ended = terminated or truncated
        return (
            self._observation(),
            float(reward.item() if isinstance(reward, np.ndarray) else reward),
            terminated,
            truncated,
            self._info(terminated, terminated or truncated),
        )

    def _step_unchecked(self, action: Any) -> Position:
        if action is None:
            observation, info = self.reset()
            return _alone(observation, 0.0, False, False, info)
        return _alone(*self.step(action))

    def _as_position(self) -> Position:
        self._read_spaces()
        return _alone(self._observation(), 0.0, False, False, self._info(terminated=False, ended=False))

    def _info(self, terminated: bool, ended: bool) -> dict[str, Any]:
        info = self._logged_fields() if ended else {}
        if self._has_legal:
            info["action_mask"] = (self._all_flags() if terminated else self._flags_of_legal()).astype(
                np.int8
            )
        return info


def _alone(
    observation: Any, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]
) -> Position:
    """Return what a Gymnasium environment's step gives as the position of one player."""
    masks = np.array([info.pop("action_mask", ())], bool)
    return Position(OVER if terminated else 0, [observation], masks, np.array([reward]), truncated, info)
