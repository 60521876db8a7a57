"""What can be chosen. Inside the package a choice is always a row of option indices, `[position]`."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._config import schema
from sounder._workers.machine import require_memory
from sounder.errors import ConfigError


@dataclass(frozen=True)
class Permutation:
    """A search space: the orders of `0 .. n-1`.

    `by` says what the default controller learns: which item follows which (`"successor"`, for tours and
    schedules), or which item goes where (`"position"`, for assignments).
    """

    n: int
    by: str = "successor"

    def __post_init__(self) -> None:
        by = schema.choice("Permutation by=", "successor", "position")
        object.__setattr__(self, "n", schema.read("A Permutation's n", schema.integer(1), self.n))
        object.__setattr__(self, "by", by(self.by))


class Space:
    """Position `i` takes one of `sizes[i]` options, and the user sees the indices as they are."""

    distinct = False
    """Whether an option can be taken only once."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = np.array(sizes)
        self.length, self.width = len(sizes), max(sizes)
        require_memory(64 * self.length * self.width, "This space", "Split its largest choice into several.")
        self.exists = np.arange(self.width) < self.sizes[:, None]
        """`[position, option]`: false in the padding of a position with fewer options than the widest."""

    def count(self) -> int:
        """How many choices there are."""
        return math.prod(self.sizes.tolist())

    def allowed(self, rows: np.ndarray) -> np.ndarray:
        """The options open at each position after those before it, as `[sample or 1, position, option]`."""
        return self.exists[None]

    def vary(self, row: np.ndarray, changes: int, generator: np.random.Generator) -> np.ndarray:
        """A copy of a choice, with up to this many positions drawn again."""
        row, positions = row.copy(), generator.permutation(self.length)[:changes]
        row[positions] = generator.integers(self.sizes[positions])
        return row

    def decode(self, rows: np.ndarray) -> Any:
        """The user's form of `[sample, position]` indices, which they are free to change."""
        return rows.copy()

    def encode(self, choices: Sequence[Any]) -> np.ndarray:
        """The inverse of `decode`, which refuses anything outside the space."""
        return self.check(choices)

    def check(self, indices: Sequence[Any]) -> np.ndarray:
        """These indices as a new `[sample, position]` array, if each row is in the space."""
        if not len(indices):
            return np.empty((0, self.length), np.int64)
        try:
            rows = np.array(indices)
        except ValueError:
            rows = np.empty(0)
        if rows.shape[1:] != (self.length,) or rows.dtype.kind not in "biuf":
            raise ConfigError(
                f"Expected a list of choices, each of {self.length} integers, not {indices!r:.200}."
            )
        valid = (
            (rows >= 0) & (rows < self.sizes) & (rows == np.trunc(rows) if rows.dtype.kind == "f" else True)
        )
        if self.distinct:
            valid &= np.sort(rows) == np.arange(self.length)
        if not valid.all():
            raise ConfigError(f"The choice {rows[valid.all(axis=1).argmin()].tolist()} is not in the space.")
        return rows.astype(np.int64)

    def describe(self) -> dict[str, Any]:
        """The space as JSON. Two spaces are the same if their descriptions are."""
        return {"sizes": self.sizes.tolist()}


class Orders(Space):
    distinct = True

    def __init__(self, permutation: Permutation) -> None:
        require_memory(64 * permutation.n**2, "This space", "Order fewer items.")
        super().__init__([permutation.n] * permutation.n)
        self.by = permutation.by

    def count(self) -> int:
        return math.factorial(self.length)

    def allowed(self, rows: np.ndarray) -> np.ndarray:
        return np.argsort(rows)[:, None, :] >= np.arange(self.length)[:, None]

    def vary(self, row: np.ndarray, changes: int, generator: np.random.Generator) -> np.ndarray:
        row, positions = row.copy(), generator.permutation(self.length)[: changes + 1]
        row[positions] = generator.permutation(row[positions])
        return row

    def describe(self) -> dict[str, Any]:
        return {"permutation": self.length, "by": self.by}


class Named(Space):
    """The user sees a dict of name to option, and an option can be any object."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {name: _read_options(name, values) for name, values in options.items()}
        self._labels = {name: list(map(label, values)) for name, values in self._options.items()}
        super().__init__([len(values) for values in self._options.values()])

    def decode(self, rows: np.ndarray) -> list[dict[str, Any]]:
        return [_select(self._options, row) for row in rows.tolist()]

    def encode(self, choices: Sequence[Any]) -> np.ndarray:
        for choice in choices:
            if not isinstance(choice, Mapping) or choice.keys() != self._options.keys():
                raise ConfigError(
                    f"A choice must be a dict of {', '.join(self._options)}, not {choice!r:.200}."
                )
        return self.check([[self._index(name, choice[name]) for name in self._options] for choice in choices])

    def describe(self) -> dict[str, Any]:
        plain = all(_is_plain(option) for values in self._options.values() for option in values)
        return {"names": list(self._labels), "options": list(self._labels.values()), "plain": plain}

    def labels(self, row: np.ndarray) -> dict[str, Any]:
        """A choice as JSON that a person can read."""
        return _select(self._labels, row.tolist())

    def _index(self, name: str, value: Any) -> int:
        options = self._options[name]
        # From strict to loose, so that 1 and True stay apart, yet a choice that went through JSON is found.
        for same in (lambda option: option is value, lambda option: _equal(option, value)):
            for index, option in enumerate(options):
                if same(option):
                    return index
        if (labels := self._labels[name]).count(label(value)) == 1:
            return labels.index(label(value))
        raise ConfigError(f"{value!r} is not an option of {name!r}, which has {options!r:.200}.")


def _select(options: Mapping[str, Sequence[Any]], row: Sequence[int]) -> dict[str, Any]:
    return {name: values[index] for (name, values), index in zip(options.items(), row, strict=True)}


def _read_options(name: Any, values: Any) -> list[Any]:
    if not isinstance(name, str):
        raise ConfigError(f"The names in a space must be text, not {name!r}.")
    # A set of strings has another order in each process, which would scramble a resumed search.
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Set | Mapping):
        raise ConfigError(f"The options of {name!r} must be a list, not {values!r}.")
    options = values.tolist() if isinstance(values, np.ndarray) and values.ndim == 1 else list(values)
    if not options:
        raise ConfigError(f"{name!r} has no options. Give it at least one.")
    if len({repr(option) if _is_plain(option) else id(option) for option in options}) < len(options):
        raise ConfigError(f"{name!r} lists an option twice: {options!r:.200}. List each once.")
    return options


def _equal(option: Any, value: Any) -> bool:
    try:
        return type(option) is type(value) and bool(option == value)
    except (ValueError, RuntimeError):  # Arrays and tensors compare element by element.
        return np.array_equal(option, value)


def _is_plain(option: Any) -> bool:
    """Whether JSON gives it back unchanged."""
    if type(option) is list:
        return all(map(_is_plain, option))
    return math.isfinite(option) if type(option) is float else type(option) in (str, int, bool, type(None))


def label(option: Any) -> Any:
    """An option as JSON, the same in every process."""
    if isinstance(option, np.generic | np.ndarray):
        option = option.tolist()
    if isinstance(option, list | tuple):
        return [label(item) for item in option]
    if _is_plain(option):
        return option
    return getattr(option, "__name__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(option))


def read_space(space: Any) -> Space:
    """The space that a user gave."""
    if isinstance(space, Permutation):
        return Orders(space)
    if isinstance(space, Mapping) and space:
        return Named(space)
    if isinstance(space, Sequence | np.ndarray) and not isinstance(space, str | bytes) and len(space):
        return Space([schema.read("Each size in a space", schema.integer(1), size) for size in space])
    raise ConfigError(
        "A space is a list of sizes such as [4, 4, 3], a dict of name to options, or "
        f"sounder.Permutation(n), not {space!r:.200}."
    )


def from_description(description: Mapping[str, Any]) -> Any:
    """What a user would give for the space that `describe` described."""
    if "permutation" in description:
        return Permutation(description["permutation"], description["by"])
    if "sizes" in description:
        return description["sizes"]
    if not description["plain"]:
        raise ConfigError("This space has options that a file cannot hold. Pass it again as space=.")
    return dict(zip(description["names"], description["options"], strict=True))


def require_same(what: str, saved: Any, given: Any, source: object) -> None:
    """Refuse to go on from saved work whose meaning would change."""
    if saved != given:
        raise ConfigError(
            f"{source} was made with {what}={json.dumps(saved):.300}, not {json.dumps(given):.300}. "
            "Pass the same, or start a new search."
        )
