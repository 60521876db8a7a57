"""Finding the logs in what the user gave: one or many, in memory or in files."""

import dataclasses
import math
import os
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sounder._data.reading import cells, tables
from sounder._data.reading.options import Options
from sounder._data.reading.parts import NAMES, Log, Table, by_position, is_log, is_table
from sounder._data.reading.rows import Place
from sounder._specs import structure
from sounder._specs.columns import plain
from sounder._specs.lists import Collection
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError


class Found(NamedTuple):
    """A log, with the options by which to read it."""

    log: Log
    place: Place
    options: Options


def is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def existing(given: Any, options: Options) -> Path:
    if (path := Path(given).expanduser()).exists():
        return path
    if options.demonstrations:
        raise ConfigError(
            "teacher must be an Agent, a function from an observation to an action, or demonstrations, and there is "
            f"no file {path}."
        )
    raise ConfigError(f"There is no file or folder {path}.")


def entries(given: Any, options: Options) -> Iterator[tuple[Any, str]]:
    """Yield the one log, or each of a collection, before the words by which a message points to it."""
    if hasattr(given, "_loaded"):
        yield given, options.noun
        return
    if isinstance(given, bytes) or not (is_path(given) or is_log(given) or np.iterable(given)):
        wanted = "A Dataset is made of episodes, a dict of arrays, a data frame or a path"
        if options.demonstrations:
            wanted = (
                "teacher must be an Agent, a function from an observation to an action, or demonstrations"
            )
        raise ConfigError(f"{wanted}, not {given!r:.80}.")
    if isinstance(given, Iterator) and not is_log(given):
        given = list(given)  # It may give single steps, which are known only by looking at them all.
    is_object = not np.iterable(given) or any(
        hasattr(given, x) for x in options.parts.values() if type(x) is str
    )
    if is_path(given) or is_object or is_log(given := _as_columns(given, options)):
        yield given, options.noun
        return
    for number, each in enumerate(given):
        yield _as_columns(each, options), f"episode {number} of {options.noun}"


def opened(given: Any, name: str, options: Options) -> Found:
    """Return a log that is in memory, or in a table's file or an `.npz` file."""
    if is_path(given):
        path = existing(given, options)
        name, suffix = str(path), path.suffix.lower()
        if suffix in tables.TEXT_SUFFIXES:
            given, decimal = tables.read_csv(path, options)
            options = dataclasses.replace(options, decimal=decimal)
        elif suffix in tables.PARQUET_SUFFIXES:
            given = tables.read_parquet(path)
        elif suffix == ".npz":
            given = _arrays_in(path)
        else:
            raise ConfigError(
                f"{path} is not a CSV, Parquet or .npz file, a saved Dataset or a run folder. Open it yourself, such "
                "as with pandas.read_excel or h5py.File, and pass what that gives."
            )
    given, place = tables.tidied(given, name) if is_table(given) else (given, Place(name))
    return Found(Log(given, options.parts), place, options)


def _arrays_in(path: Path) -> Mapping[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(f"{path} cannot be read as plain arrays: {error}") from None


def _as_columns(given: Any, options: Options) -> Any:
    """Return a list that has a dict or a named tuple for each step as one log, and anything else as it is."""
    if not isinstance(given, list | tuple | deque) or not given:
        return given
    steps = [each._asdict() if hasattr(each, "_asdict") else each for each in given]
    if not all(isinstance(step, Mapping) for step in steps):
        return given
    sample = [Log(step, options.parts) for step in steps[:: max(1, len(steps) // 100)]]
    if not all(_is_one_step(step, options) for step in sample):
        return given
    keys = dict.fromkeys(key for step in steps for key in step)
    absent = {key: 0.0 if plain(key) in NAMES["rewards"] else None for key in keys}
    return {key: [step.get(key, absent[key]) for step in steps] for key in keys}


def _is_one_step(log: Log, options: Options) -> bool:
    try:
        observation, action, reward = (log.part(part) for part in ("observations", "actions", "rewards"))
        if observation is None or any(map(_is_one_cell, (observation, action))):
            return observation is not None
        if options.observation_space is not None and options.action_space is not None:
            return _fits(observation, options.observation_space) and (
                action is None or _fits(action, options.action_space, any_shape=True)
            )
        if _is_one_cell(reward):
            return True
        first = None if isinstance(observation, Mapping) else cells.as_numbers(observation)
    except (TypeError, ValueError, LookupError, Malformed):
        return False
    if (
        first is not None
        and first.ndim == 1
        and first.dtype.kind == "f"
        and options.observation_space is None
    ):
        raise ConfigError(
            f"It cannot be told whether each entry of {options.noun} is a step or an episode. Pass "
            "observation_space= and action_space=."
        )
    return False


def _is_one_cell(given: Any) -> bool:
    if isinstance(given, Table):
        return any(map(_is_one_cell, given.values()))
    return isinstance(given, str | int | float | np.generic) or getattr(given, "shape", None) == ()


def _fits(given: Any, space: Any, any_shape: bool = False) -> bool:
    """Return whether this is one member of the space, as opposed to a sequence of them."""
    for path, leaf in structure.leaves(space):
        if isinstance(value := structure.at(given, path), str):
            continue
        if structure.is_collection(leaf):
            try:
                Collection(path, leaf).contents_of(value)
            except Malformed:
                return False
            continue
        shape = np.shape(by_position(value))
        is_one = math.prod(shape) == math.prod(leaf.shape or ()) and (any_shape or math.prod(shape) == 1)
        if shape != leaf.shape and not is_one:
            return False
    return True
