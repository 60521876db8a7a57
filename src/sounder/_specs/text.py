"""A sentence as a fixed row of flags. Saved agents depend on every detail of this."""

import contextlib
import functools
import itertools
import re
import zlib
from collections.abc import Iterator

import numpy as np

COLUMNS = 256
_WORD = re.compile(r"\w+|[^\w\s]")
_listeners: list[list[str]] = []


@contextlib.contextmanager
def overhearing() -> Iterator[list[str]]:
    """Give a list that gains each sentence that is hashed meanwhile, since flags cannot be read back."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def hashed_words(sentence: str) -> np.ndarray:
    """A flag for each word and each pair of neighbours. Pairs keep the order, and part words that collide."""
    if _listeners:
        _listeners[-1].append(sentence)
    return _flags(sentence)


@functools.lru_cache(maxsize=4096)
def _flags(sentence: str) -> np.ndarray:
    words = _WORD.findall(sentence)
    pairs = map(" ".join, itertools.pairwise(["", *words, ""]))
    flags = np.zeros(COLUMNS, np.int8)
    flags[[zlib.crc32(term.encode(errors="replace")) % COLUMNS for term in (*words, *pairs)]] = 1
    flags.flags.writeable = False
    return flags
