"""A copy of one environment that plays in Python and compiled, side by side. It shares no state with the original."""

import contextlib
import copy
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder import _shared_values
from sounder._compiled_env import EVERYONE, OVER, Position
from sounder._compiled_observations import observation_in
from sounder._envs.compiled import interrupts, overlaps
from sounder._envs.compiled.calls import ADVANCE, SHOW, START, call_entry
from sounder._envs.compiled.constants import is_frozen
from sounder._envs.compiled.journal import Move
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.compiled.state import ELAPSED, LARGEST_SAVED, MAX_STEPS, Saved, States, of_same_kind
from sounder._specs.actions import ActionLayout

_TOLERANCE = 1e-4
"""Sums are added up in another order, and libraries round functions such as `sin` differently."""
_DOUBTS = 2
"""So many of the steps that are compared may be ones that compiled code leaves to Python."""
_STEPS_IN_PYTHON = 256
"""How many of a replay's last steps Python takes too, so that its fields get the types that NumPy gives them."""


class Differs(Uncompilable):
    """Compiled code did something else than Python, and did not raise."""


class _BothRaise(Exception):
    """The environment has a fault of its own, which is for the run to meet and report."""


class Twin:
    """`members` are the attributes of an instance of `kind`, and `saved` is the state to begin in. Close it.

    After every step Python gets the compiled numbers, so that rounding cannot grow into a difference.
    """

    def __init__(
        self, code: MachineCode, kind: type, members: dict[str, Any], saved: Saved, limit: int
    ) -> None:
        self._code, self._limit, self._has_ended, self._steps = code, limit, False, 0
        python: Any = object.__new__(kind)
        self.python = python
        vars(python).update(members, **saved.arrays)
        self._states, self._generator = States(code.fields, code.words, 1), copy.deepcopy(python.np_random)
        python._np_random = copy.deepcopy(self._generator)
        players = code.form.players
        self._out, self._masks = np.zeros(players, python._out), np.ones((players, python._options), bool)
        self._action = np.zeros(python._action_shape, python._action_dtype or np.int64)
        self._rewards, self._turn = np.zeros(players), 0
        self._addresses = [each.ctypes.data for each in (self._action, self._rewards, self._out, self._masks)]
        self._push()
        self._states.load(0, saved)
        self._give_to_python()

    def close(self) -> None:
        self._states.clear(0)

    def compare(self, moves: Iterable[Move], seconds: float = np.inf) -> None:
        """Play moves until the time is up. Raise `Uncompilable` unless compiled code can stand for Python."""
        deadline, doubts = time.perf_counter() + seconds, 0
        with self._quietly(), contextlib.suppress(_BothRaise):
            for move in self._with_starts(moves):
                if refusal := self._play_both(move):
                    doubts += 1
                    if isinstance(refusal, Differs) or doubts > _DOUBTS:
                        raise refusal
                if time.perf_counter() > deadline:
                    break

    def random_moves(self, layout: ActionLayout, count: int, seed: int) -> Iterator[Move]:
        """Yield moves for `compare`, each of which is legal at its turn."""
        rng, space = np.random.default_rng(seed), copy.deepcopy(layout.space)
        space.seed(seed)
        self._states.follow_shared_values()
        with self._quietly(), contextlib.suppress(Exception):
            other = self._copy_of_python()  # Its `observe` may draw numbers.
            other._np_random = copy.deepcopy(other.np_random)
            position = other._as_position()
            self._turn, self._masks[:] = position.turn, _compiled_masks(other, position)
        ends = layout.sizes.cumsum()
        for _ in range(count):
            actions = []
            for mask in self._masks if self._turn == EVERYONE else self._masks[[self._turn]]:
                if isinstance(space, spaces.Box):
                    actions.append(space.sample())
                elif not self.python._options:
                    actions.append(layout.starts + (rng.random(len(ends)) * layout.sizes).astype(int))
                elif mask.any():
                    scores = np.split(rng.random(ends[-1]) * mask, ends[:-1])
                    actions.append(layout.starts + [part.argmax() for part in scores])
                else:
                    return
            yield Move(np.array(actions, self._action.dtype).ravel().view(np.int64), self._states.shown)

    def replay(self, moves: Sequence[Move], starting: bool, failed: Saved) -> bool:
        """Bring `python` to just before the call in which compiled code raised, and left the state `failed`.

        That call took the last move, or was `starting` the episode after it. Return whether all went as before.
        """
        last = moves[-1]
        calls = self._with_starts(moves if starting else moves[:-1], no_start_after=last)
        with self._quietly():
            try:
                for move in calls:
                    if self._steps < len(moves) - _STEPS_IN_PYTHON:
                        self._play_compiled(move)
                        if self._steps == len(moves) - _STEPS_IN_PYTHON:
                            self._give_to_python()
                    elif self._play_both(move):
                        self._give_to_python()
            except Exception:
                return False
            last = last._replace(action=None) if starting else last
            try:
                self._play_compiled(last)
            except Exception as error:
                self._code.explain(error)
                return self._states.is_as(0, failed) and not self._writes_unsaved(last)
        return False

    def _writes_unsaved(self, move: Move) -> bool:
        """Return whether a move writes to an array that was too large to save, and so may have its writes already."""
        arrays = {name: getattr(self.python, name) for name in self._states.arrays(0)}
        large = {name: each.view() for name, each in arrays.items() if each.nbytes > LARGEST_SAVED}
        if not large:
            return False
        for view in large.values():
            view.flags.writeable = False
        trial = object.__new__(type(self.python))
        vars(trial).update(vars(self.python), **overlaps.copies(arrays, LARGEST_SAVED) | large)
        trial._np_random = copy.deepcopy(trial.np_random)
        try:
            self._play_python(trial, move)
        except Exception as error:
            return "read-only" in str(error)
        return False

    def _with_starts(self, moves: Iterable[Move], no_start_after: Move | None = None) -> Iterator[Move]:
        """Yield the moves, with one that has no action wherever an episode must start."""
        for move in moves:
            yield move
            if self._has_ended and move is not no_start_after:
                yield move._replace(action=None)

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """Keep Python's warnings from the user, and undo its writes to global arrays."""
        before = [
            (each, each.copy()) for each in self._code.arrays if each.flags.writeable and is_frozen(each)
        ]
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                yield
            if name := self._code.watched.changed():
                raise Differs(f"in Python it writes to `{name}` through a field. Give the field a copy")
        finally:
            for array, contents in before:
                array[...] = contents

    def _play_compiled(self, move: Move) -> None:
        row, starting = self._states.words[0], move.action is None
        if move.shared:
            with _shared_values.showing(move.shared):
                self._states.follow_shared_values()
        if starting:
            self._rewards[:] = 0
        else:
            self._action.reshape(-1).view(np.int64)[:] = move.action
            self._steps += 1
        calls = (START if starting else ADVANCE) | SHOW
        self._turn = call_entry(self._code.address, calls, row.ctypes.data, EVERYONE, *self._addresses)
        is_cut = row[ELAPSED] >= min(row[MAX_STEPS], self._limit)
        self._has_ended = not starting and (self._turn == OVER or is_cut)

    def _play_python(self, env: Any, move: Move) -> Position:
        with _shared_values.showing(move.shared):
            return env._step_unchecked(move.taken_by(env))

    def _play_both(self, move: Move) -> Uncompilable | None:
        """Return why the two do not agree, if they do not."""
        doubt = None
        try:
            self._play_compiled(move)
        except Exception as error:
            doubt = self._code.explain(error)
            if interrupts.take_interruption():
                raise
        try:
            position = self._play_python(self.python, move)
        except Exception as error:
            if doubt:
                raise _BothRaise from None
            return Differs(f"in Python it raises {error!r}, and compiled it does not")
        if doubt:
            self._has_ended = not position.due or self.python._elapsed >= self._limit
            self._turn, self._masks[:] = position.turn, _compiled_masks(self.python, position)
            try:
                self._push()
            except Uncompilable:
                raise doubt from None
            return doubt
        pairs = self._results_beside(position)
        differences = [*self._settle_fields(), *(f"{x}{y}" for x in pairs if (y := _difference(*pairs[x])))]
        if str(self.python.np_random.bit_generator.state) != str(self._generator.bit_generator.state):
            differences.append("`rng` has drawn other numbers in Python than compiled")
        return Differs(f"after step {self._steps}, {differences[0]}") if differences else None

    def _results_beside(self, position: Position) -> dict[str, Any]:
        """Return, by their names, pairs of what a step has given in Python and compiled."""
        pairs: dict[str, Any] = {}
        masks = _compiled_masks(self.python, position)
        for player, observation in enumerate(position.observations):
            own = "the" if len(self._out) == 1 else f"player {player}'s"
            pairs[f"{own} reward"] = position.rewards[player], self._rewards[player]
            pairs["`terminated`"] = position.terminated, self._turn == OVER
            pairs["the turn"] = position.turn, self._turn
            compiled = observation_in(self._out[player, ...], self.python.observation_space)
            pairs |= _arrays_beside(f"{own} observation", observation, compiled)
            pairs[f"{own} mask"] = masks[player], self._masks[player]
        return pairs

    def _settle_fields(self) -> Iterator[str]:
        """Yield the differences between the fields, and remove those that come from rounding."""
        for name, value in (self._states.numbers(0) | self._states.arrays(0)).items():
            own, is_array = getattr(self.python, name), isinstance(value, np.ndarray)
            if own is value or (np.array_equal(own, value) if is_array else np.all(own == value)):
                continue
            if difference := _difference(own, value):
                yield f"self.{name}{difference}"
            elif not is_array:
                setattr(self.python, name, of_same_kind(value, own))
            elif own.flags.writeable:
                own[...] = value

    def _copy_of_python(self) -> Any:
        other = object.__new__(type(self.python))
        arrays = {
            name: x for name in self._code.fields if isinstance(x := getattr(self.python, name), np.ndarray)
        }
        vars(other).update(vars(self.python), **overlaps.copies(arrays))
        return other

    def _push(self) -> None:
        """Give the compiled side a copy of Python's state."""
        other = self._copy_of_python()
        other._np_random = self._generator
        self._generator.bit_generator.state = self.python.np_random.bit_generator.state
        self._states.push(0, other)

    def _give_to_python(self) -> None:
        python, states = self.python, self._states
        numbers = {
            name: of_same_kind(x, getattr(python, name, None)) for name, x in states.numbers(0).items()
        }
        vars(python).update(
            numbers, **overlaps.copies(states.arrays(0)), _elapsed=int(states.words[0, ELAPSED])
        )
        python.np_random.bit_generator.state = self._generator.bit_generator.state


def _compiled_masks(env: Any, position: Position) -> np.ndarray:
    """Return the masks of an environment's latest position as an entry gives them, with a `Pick`'s padded."""
    if env._picked_list is None:
        return position.masks
    masks = np.arange(env._options)[None] < max(env._items_to_pick, 1)
    masks[:, : position.masks.size] = position.masks
    return masks


def _arrays_beside(name: str, python: Any, compiled: Any) -> dict[str, Any]:
    """Return, by their names, the pairs of arrays in two observations."""
    if not isinstance(python, dict | tuple):
        return {name: (np.ravel(python), np.ravel(compiled))}
    pairs = {f"the length of {name}": (len(python), len(compiled))}
    for key in python if isinstance(python, dict) else range(min(len(python), len(compiled))):
        pairs |= _arrays_beside(f"{name}[{key!r}]", python[key], compiled[key])
    return pairs


def _difference(python: Any, compiled: Any) -> str | None:
    python, compiled = np.asarray(python), np.asarray(compiled)
    if python.shape != compiled.shape:
        return f" has shape {python.shape} in Python, but {compiled.shape} compiled"
    if (alike := python == compiled).all():
        return None
    if "f" in (python.dtype.kind, compiled.dtype.kind) and python.dtype.kind in "biuf":
        alike = np.isclose(
            python.astype(float), compiled.astype(float), _TOLERANCE, _TOLERANCE, equal_nan=True
        )
    for index in map(tuple, np.argwhere(~alike)[:1].tolist()):
        return f"{list(index) or ''} is {python[index]} in Python, but {compiled[index]} compiled"
    return None
