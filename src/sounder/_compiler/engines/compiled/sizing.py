"""Playing one tape on lists of any length.

Some words of such a tape's instructions are `Size`s. A task's steps are sorted by how many items they have, and cut
into chunks of nearly equal lengths. Before each chunk, those words are worked out anew for its longest lists.
"""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.engines.compiled.interpreter import CAPACITY, CUT, INSTRUCTIONS, PICKS, SIZING
from sounder._compiler.operations.lists import indices, item_count
from sounder._compiler.sizes import Size, evaluated, lists_in
from sounder._compiler.values import WHOLE_IN_FLOAT32, Cursor, Value
from sounder._kernels.jit import inner, kernel
from sounder._kernels.views import floats_at, integers_at
from sounder.errors import ConfigError

_SORTED = 512
"""Sequences that are sorted together."""
_ITEMS, _PADDING = 384, 24
"""A chunk has so many items at most, to stay in cache. A new chunk costs about as much as so many items of padding."""
_UNLIMITED = 1 << 40

(
    _WINDOW,
    _MOST_ITEMS,
    _MOST_PADDING,
    _LISTS,
    _READERS,
    _TERMS,
    _PATCHES,
    _LENGTHS,
    _VALUES,
    _ORDER,
    _HEADER,
) = range(11)
"""A task's sizing begins with three limits, the number of lists, and the place at which each of its sections begins.

- A reader is the task's field with a table's address, that table's width, a column, a list and its capacity.
- A term is a size's place among the values, a coefficient, and a power for each list.
- A patch is a word of the instructions, and a size's place.
- The rest is room to work: a length for each list, the value of each size, and the order of a window's sequences.
"""


def require_sizes_known(values: Sequence[Value], longest: Mapping[int, int]) -> None:
    """Refuse values that follow a list which none of them counts, or that number more than float32 can."""
    for value in values:
        if not all(lists_in(number) <= longest.keys() for number in (value.width, *value.settings)):
            raise ValueError(f"{value} depends on the length of a list that is not read")
        settings = (evaluated(number, longest) for number in value.settings)
        if value.operation is indices and indices.reach(*settings) > WHOLE_IN_FLOAT32:
            raise ConfigError(
                f"With room for lists of {max(longest.values()):,} items, this network would index more than "
                f"{WHOLE_IN_FLOAT32:,} numbers in one step. Use shorter lists, or a network that does not "
                "pair all items."
            )


def lay_out(
    words: Sequence[Any], values: Sequence[Value], arguments: Sequence[Value], sequences: int, is_whole: bool
) -> np.ndarray:
    """Return the sizing for instructions of these `words`, whose chunks have room for so many `sequences`."""
    counts = [value for value in values if value.operation is item_count]
    lists = sorted({count.settings[1] for count in counts})
    readers = [
        (interpreter.ARGUMENTS + arguments.index(table), table.width, column, lists.index(number), capacity)
        for (table,), (column, number, capacity) in ((count.inputs, count.settings) for count in counts)
    ]
    places: dict[Size, int] = {}
    patches = [
        (n, places.setdefault(word, len(places))) for n, word in enumerate(words) if isinstance(word, Size)
    ]
    terms = [
        (place, x, *map(factors.count, lists)) for size, place in places.items() for factors, x in size.terms
    ]
    window = max(_SORTED, sequences)
    tables: list[Any] = [readers, terms, patches]
    sections = [*(np.ravel(rows) for rows in tables), *map(np.zeros, (len(lists), len(places), window))]
    starts = _HEADER + np.cumsum([0, *map(len, sections[:-1])])
    limits = (_UNLIMITED, _UNLIMITED) if is_whole else (_ITEMS, _PADDING)
    return np.concatenate([(window, *limits, len(lists)), starts, *sections]).astype(np.int64)


@inner
def _measure(task: np.ndarray, sizing: np.ndarray, row: int, length: int, envs: int) -> int:
    """Raise the lengths to those of the sequence that begins at a row, and return how many items that has at a time."""
    items = 0
    for at in range(sizing[_READERS], sizing[_TERMS], 5):
        table, longest = floats_at(task[sizing[at]], 0), 1
        for t in range(length):
            count = table[np.uint64((row + t * envs) * sizing[at + 1] + sizing[at + 2])]
            if count > longest:
                longest = int(min(count, sizing[at + 4]))
        place = sizing[_LENGTHS] + sizing[at + 3]
        sizing[place], items = max(sizing[place], longest), items + longest
    return items


@inner
def _patch(task: np.ndarray, sizing: np.ndarray) -> None:
    words, lists, values = integers_at(task[INSTRUCTIONS], 0), sizing[_LISTS], sizing[_VALUES]
    for at in range(values, sizing[_ORDER]):
        sizing[at] = 0
    for at in range(sizing[_TERMS], sizing[_PATCHES], 2 + lists):
        term = sizing[at + 1]
        for k in range(lists):
            for _ in range(sizing[at + 2 + k]):
                term *= sizing[sizing[_LENGTHS] + k]
        sizing[values + sizing[at]] += term
    for at in range(sizing[_PATCHES], sizing[_LENGTHS], 2):
        words[np.uint64(sizing[at])] = sizing[np.uint64(values + sizing[at + 1])]


@kernel(CUT, calls=[Path(interpreter.__file__), Path(inspect.getfile(Cursor))], ahead=False)
def cut(task: np.ndarray, rows: np.ndarray, first: int, begin: int, end: int, length: int, envs: int) -> int:
    """Pick the next chunk of a task that has played `rows[first:begin]`, size the tape, and return its sequences."""
    sizing = integers_at(task[SIZING], 0)
    window, order = sizing[_WINDOW], integers_at(task[SIZING] + 8 * sizing[_ORDER], 0)
    done = (begin - first) % window
    start = begin - done
    stop = min(window, end - start)
    for s in range(0 if done else stop):  # An entry has a sequence's items and, as its remainder, its place.
        entry, place = _measure(task, sizing, rows[start + s], length, envs) * window + s, s
        while place and order[place - 1] > entry:
            order[place], place = order[place - 1], place - 1
        order[place] = entry

    count, real = 0, 0
    while done + count < stop and count < task[CAPACITY] // length:
        items = order[done + count] // window
        padded, real = (count + 1) * items, real + items
        if count and (padded > sizing[_MOST_ITEMS] or (padded - real) * length > sizing[_MOST_PADDING]):
            break
        count += 1

    picks = integers_at(task[PICKS], task[CAPACITY])
    for at in range(sizing[_LENGTHS], sizing[_VALUES]):
        sizing[at] = 1
    for s in range(count):
        row = rows[start + order[done + s] % window]
        _measure(task, sizing, row, length, envs)
        for t in range(length):
            picks[t * count + s] = row + t * envs
    _patch(task, sizing)
    return count
