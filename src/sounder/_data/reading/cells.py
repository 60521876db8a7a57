"""The cells of a column as numbers, flags, names or categories."""

import ast
import contextlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sounder._data.reading import numerals
from sounder._data.reading.parts import by_position
from sounder._data.trajectories import BadRow
from sounder._specs import columns
from sounder._specs.columns import plain
from sounder._specs.structure import Malformed
from sounder._specs.values import as_array

SAMPLE = 2000
"""So many cells of a column tell how its numbers are written."""
_MOST_CATEGORIES, _MOST_WITH_UNITS = 256, 12
_EMPTY = {"", "nan", "null", "n/a", "#n/a", "<na>"}
_NO_NUMBER = _EMPTY | {"na", "none", "-", "--", "—", "–", "?"}
"""Among numbers these mean an empty cell too, but they could be a category."""
_TRUTHS = {"true": 1.0, "false": 0.0}
_FLAGS = _TRUTHS | dict.fromkeys(("yes", "y", "t", "x"), 1.0) | dict.fromkeys(("no", "n", "f"), 0.0)


def natural_order(name: Any) -> tuple[Any, ...]:
    """Return a key that sorts numbers by their size, and puts "run 2" before "run 10"."""
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(number := float(name)):
            return 0, number, str(name)
    return 1, [int(x) if n % 2 else x for n, x in enumerate(re.split(r"(\d+)", plain(name)))], str(name)


def distinct(column: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each cell's place among the column's distinct values, and those values. An empty cell holds ""."""
    if hasattr(column, "factorize"):
        codes, values = column.factorize()
        return np.where(codes < 0, len(values), codes), [
            *values.tolist(),
            *([""] if (codes < 0).any() else []),
        ]
    places: dict[Any, int] = {}
    cells = ("" if cell is None or cell != cell else cell for cell in np.ravel(by_position(column)).tolist())
    return np.fromiter((places.setdefault(cell, len(places)) for cell in cells), np.int64), list(places)


def as_numbers(column: Any) -> np.ndarray | None:
    """Return a column that holds numbers or arrays of them, or None if it holds anything else."""
    dtype = getattr(column, "dtype", None)
    if hasattr(dtype, "numpy_dtype") and dtype.kind in "biuf" and column.hasnans:  # type: ignore[union-attr]
        return column.to_numpy(np.float64, na_value=np.nan)
    if hasattr(column, "iloc") and len(column) and isinstance(column.iloc[0], str):
        return None
    return as_array(by_position(column))


def stacked(cells: Sequence[Any], name: str) -> np.ndarray:
    """Return an array from one for each row, which may have been printed. A row that is empty becomes NaN."""
    arrays = [None if _is_empty(cell) else as_array(parsed(cell)) for cell in cells]
    first = next((array for array in arrays if array is not None), np.zeros(()))
    for row, (cell, array) in enumerate(zip(cells, arrays, strict=True)):
        if array is None and not _is_empty(cell):
            raise BadRow(row, f"{name} is {cell!r:.80}, not numbers")
        if array is not None and array.shape != first.shape and (array.size, first.size) != (1, 1):
            is_list = (
                "observation" in name and array.ndim == first.ndim and array.shape[1:] == first.shape[1:]
            )
            cure = ". If it is a list, give an observation_space with a Sequence" if is_list else ""
            raise BadRow(row, f"{name} has shape {array.shape}, and earlier it had {first.shape}{cure}")
    return np.array([np.full(first.shape, np.nan) if x is None else x.reshape(first.shape) for x in arrays])


def parsed(cell: Any) -> Any:
    """Return the numbers of a list or an array that was written to a CSV file, and anything else as it is."""
    if isinstance(cell, str) and cell.startswith(("[", "(")):
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            spaced = re.sub(r"(?<=[\w.\]])\s+(?=[-\w\[])", ",", cell)  # NumPy prints no commas.
            return ast.literal_eval(spaced)
    return cell


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return plain(cell) in _EMPTY
    return cell is None or (isinstance(cell, float) and cell != cell) or type(cell).__name__ == "NAType"


def _holds_arrays(column: Any) -> bool:
    head = by_position(column.iloc[:SAMPLE] if hasattr(column, "iloc") else by_position(column)[:SAMPLE])
    first = next((cell for cell in head if not _is_empty(cell)), None)
    return np.iterable(first := parsed(first)) and not isinstance(first, str | bytes)


def _first_row(codes: np.ndarray, wanted: Sequence[bool]) -> int:
    return int(np.asarray(wanted)[codes].argmax())


class Cells:
    """A reader of columns, which numbers categories alike in all the logs that it reads.

    Until all are read, categories that the user has not put in order are numbered as they come.
    """

    def __init__(self, categories: Mapping[str, Sequence[Any]]) -> None:
        self.decimal: str | None = None
        """The decimal mark of the log that is being read, for a column that does not show its own."""
        self._ordered = {name: [np.asarray(x).item() for x in each] for name, each in categories.items()}
        self._unused = set(categories)
        self._spellings: dict[str, dict[str, Counter[str]]] = {}
        self._numeric: set[str] = set()

    def numbers(self, column: Any, name: str, words: Mapping[str, float] = _TRUTHS) -> np.ndarray:
        """Return numbers, with NaN for an empty cell."""
        if (array := as_numbers(column)) is not None:
            return array
        if isinstance(column, str | Mapping) or not np.iterable(column):
            raise Malformed(f"{name} is {column!r:.80}, not numbers")
        if _holds_arrays(column):
            return stacked(list(by_position(column)), name)
        codes, values = distinct(column)
        return self._numbers(codes, values, self._parsed(codes, values, name, words), name)

    def flags(self, column: Any, name: str) -> np.ndarray:
        """Return truths. An empty cell is false."""
        array = self.numbers(column, name, _FLAGS)
        return array if array.dtype == bool else (array != 0) & (array == array)

    def values(self, column: Any, name: str) -> np.ndarray:
        """Return numbers or, for a column of text, the number of each cell's category. An empty cell is NaN."""
        self._unused.discard(key := columns.find(name, self._ordered))
        if key is not None:
            self._ordered[name] = self._ordered.pop(key)
        elif getattr(getattr(column, "dtype", None), "ordered", False):
            self._ordered[name] = column.dtype.categories.tolist()
        if name in self._ordered:
            return self._categories(*distinct(column), name)
        if (array := as_numbers(column)) is None and _holds_arrays(column):
            array = stacked(list(by_position(column)), name)
        if array is None:
            codes, values = distinct(column)
            numbers = self._parsed(codes, values, name, _TRUTHS)
            if not any(number == number for number in numbers if number is not None) and None in numbers:
                return self._categories(codes, values, name)
            cure = f". If its cells are categories, list them in categories={{{name!r}: [...]}}"
            array = self._numbers(codes, values, numbers, f"column {name!r}", cure)
        self._numeric.add(name)
        return array

    def categories(self, name: str) -> tuple[list[Any], np.ndarray] | None:
        """Return a column's categories in their order, and the place there of each number that `values` gave."""
        if name in self._ordered:
            return self._ordered[name], np.arange(len(self._ordered[name]))
        if name not in self._spellings:
            return None
        if name in self._numeric:
            raise Malformed(f"column {name!r} holds numbers in one log and text in another")
        usual = [min(each, key=lambda x: (-each[x], x)) for each in self._spellings[name].values()]
        ordered = sorted(usual, key=natural_order)
        return ordered, np.array([ordered.index(category) for category in usual])

    def is_in_alphabetical_order(self, name: str) -> bool:
        """Return whether this is a column of categories whose order the user did not give."""
        return name in self._spellings

    def require_all_used(self) -> None:
        for name in self._unused:
            raise Malformed(
                f"categories= names {name!r}, which is no column of the observations or the actions"
            )

    def _parsed(
        self, codes: np.ndarray, values: list[Any], name: str, words: Mapping[str, float]
    ) -> list[float | None]:
        """Return each distinct value as a number, as NaN if it is empty, or else as None."""
        texts = [value for value in values if isinstance(value, str)]
        if not (
            mark := numerals.decimal_mark(texts[:SAMPLE]) or self.decimal or numerals.decimal_mark(texts)
        ):
            unclear = [isinstance(value, str) and numerals.is_ambiguous(value) for value in values]
            if any(unclear):
                row = _first_row(codes, unclear)
                raise BadRow(
                    row,
                    f"{name} is {values[codes[row]]!r}, whose comma may be a decimal mark or may separate "
                    'thousands. Pass decimal="," or decimal="."',
                )

        def number(value: Any) -> float | None:
            if not isinstance(value, str):
                array = as_array(value)
                return None if array is None else float(array)
            if (found := numerals.parse(value, mark or ".")) is not None:
                return found
            return np.nan if plain(value) in _NO_NUMBER else words.get(plain(value))

        return [number(value) for value in values]

    def _numbers(
        self, codes: np.ndarray, values: list[Any], numbers: list[float | None], name: str, cure: str = ""
    ) -> np.ndarray:
        if None in numbers:
            row = _first_row(codes, [number is None for number in numbers])
            raise BadRow(row, f"{name} is {values[codes[row]]!r:.80}, which is not a number{cure}")
        return np.array(numbers, np.float64)[codes]

    def _categories(self, codes: np.ndarray, values: list[Any], name: str) -> np.ndarray:
        if name in self._ordered:
            places = {plain(category): code for code, category in enumerate(self._ordered[name])}
            if len(places) < len(self._ordered[name]):
                raise Malformed(f"two categories of {name!r} differ in no more than case or spacing")
        else:
            places = self._gather(codes, values, name)
        unknown = [plain(value) not in places and not _is_empty(value) for value in values]
        if any(unknown):
            row, known = _first_row(codes, unknown), ", ".join(map(repr, self._ordered[name]))
            raise BadRow(row, f"column {name!r} is {values[codes[row]]!r:.80}, which is not among {known}")
        return np.array([places.get(plain(value), np.nan) for value in values], np.float32)[codes]

    def _gather(self, codes: np.ndarray, values: list[Any], name: str) -> dict[str, int]:
        spellings = self._spellings.setdefault(name, {})
        for value, times in zip(values, np.bincount(codes).tolist(), strict=True):
            if not _is_empty(value):
                spellings.setdefault(plain(value), Counter())[str(value).strip()] += times
        measured = sum(bool(re.match(r"[-+−]?[.,]?\d", text)) for text in spellings)
        if len(spellings) > _MOST_CATEGORIES or measured > _MOST_WITH_UNITS:
            row = _first_row(codes, [not _is_empty(value) for value in values])
            raise BadRow(
                row,
                f"column {name!r} is {values[codes[row]]!r:.80}, one of {len(spellings):,} different texts. Make "
                f"them plain numbers or, if they are categories, list them in categories={{{name!r}: [...]}}",
            )
        return {text: code for code, text in enumerate(spellings)}
