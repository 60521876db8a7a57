"""A sentence as a fixed row of flags. Saved agents depend on every detail of this."""

import functools
import itertools
import re
import zlib

import numpy as np

COLUMNS = 256
_WORD = re.compile(r"\w+|[^\w\s]")


@functools.lru_cache(maxsize=4096)
def hashed_words(sentence: str) -> np.ndarray:
    """A flag for each word and each pair of neighbours. Pairs keep the order, and part words that collide."""
    words = _WORD.findall(sentence)
    pairs = map(" ".join, itertools.pairwise(["", *words, ""]))
    flags = np.zeros(COLUMNS, np.int8)
    flags[[zlib.crc32(term.encode(errors="replace")) % COLUMNS for term in (*words, *pairs)]] = 1
    flags.flags.writeable = False
    return flags
