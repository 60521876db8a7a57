"""How an agent reads observations and gives actions, in kernels. It is the twin of the encodings in `_specs`."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numba import float64, int64

from sounder._compiled_observations import COUNT, ROWS, place_of
from sounder._envs.compiled import calls
from sounder._envs.compiled.calls import enter
from sounder._envs.compiled.machine_code import Form
from sounder._kernels.jit import DOUBLES, INDEX_ROWS, INDICES, inlined, inner, record_type
from sounder._kernels.views import address, bytes_at, doubles_at, floats_at, integers_at
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import Interface
from sounder._specs.leaf import Leaf
from sounder._specs.lists import ItemList, Outgrown
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError

SOURCES = [*calls.SOURCES, Path(__file__)]

IN_FEATURES, IN_PIXELS, BY_ELEMENT, AS_INT8 = range(4)
"""Where `observe` writes: straight into one of the rollout's rows, or into `out`, from which `elements` are taken.
Those of a board of `int8` or `bool` are the first features, in their order."""
UNSIGNED, SIGNED, FLOATING = range(3)
_KINDS = {"b": UNSIGNED, "u": UNSIGNED, "i": SIGNED, "f": FLOATING}
_COLUMNS = 11
"""Those of `Codec.elements`, and one for the shift."""


class Codec(NamedTuple):
    """`out` and `action` are room for one observation and one action, so a codec serves one thread.

    `elements` has rows of a number's offset in `out`, its kind and size, whether it is a pixel, its column, and its
    options if it is one-hot; its `shift` is subtracted first. For a number in a list's first item there follow the
    offset of the count, the bytes and the columns from one item to the next, and the capacity; otherwise zeros.
    `masked` is the number of flags that an entry writes, and `picked` the column that counts a `Pick`'s list, or -1.
    `bounds` has rows of centre, half range, low and high. The first two scale a continuous action if it is `exact`; it
    is rounded if it is `whole`.
    """

    target: int
    out: np.ndarray
    elements: np.ndarray
    shifts: np.ndarray
    masked: int
    picked: int
    action: np.ndarray
    firsts: np.ndarray
    sizes: np.ndarray
    bounds: np.ndarray
    exact: int
    whole: int


CODEC = record_type(
    Codec,
    int64,
    INDICES,
    INDEX_ROWS,
    DOUBLES,
    int64,
    int64,
    INDICES,
    INDICES,
    INDICES,
    float64[:, ::1],
    int64,
    int64,
)


@inlined
def _number_at(at: int, kind: int, size: int) -> float:
    if kind == FLOATING:
        return doubles_at(at, 1)[0] if size == 8 else float(floats_at(at, 1)[0])
    bits, spare = 0, 64 - 8 * size
    for n in range(size):
        bits |= int64(bytes_at(at, size)[n]) << (8 * n)
    return float(bits << spare >> spare) if kind == SIGNED else float(np.uint64(bits))


@inlined
def _store(features: np.ndarray, row: int, column: int, options: int, number: float) -> None:
    if not options:
        features[row, column] = number
    elif 0 <= number < options:
        for option in range(options):
            features[row, column + option] = option == int(number)
    else:
        raise Malformed


@inner
def take_elements(codec: Codec, out: int, features: np.ndarray, pixels: np.ndarray, row: int) -> None:
    """Write into a row the observation that is at the address `out`."""
    for n in range(len(codec.elements)):
        offset, kind, size, is_pixel, column, options, counter, stride, width, capacity = codec.elements[n]
        if capacity:
            count = integers_at(out + counter, 1)[0]
            for item in range(count):
                number = _number_at(out + offset + item * stride, kind, size) - codec.shifts[n]
                _store(features, row, column + item * width, options, number)
            for item in range(count, capacity):
                for option in range(max(options, 1)):
                    features[row, column + item * width + option] = 0
        elif is_pixel:
            pixels[row, column] = _number_at(out + offset, kind, size) - codec.shifts[n]
        else:
            _store(features, row, column, options, _number_at(out + offset, kind, size) - codec.shifts[n])


@inner
def settle_mask(sizes: np.ndarray, masks: np.ndarray, row: int, ended: bool) -> None:
    """A part with no legal option takes its first. A mask that allows nothing stays so, unless the episode ended."""
    allowed, begin = False, 0
    for option in range(masks.shape[1]):
        allowed |= masks[row, option]
    for size in sizes:
        idle = True
        for option in range(begin, begin + size):
            idle &= not masks[row, option]
            masks[row, option] |= ended and not allowed
        masks[row, begin] |= idle and allowed
        begin += size


@inlined
def clear_absent(codec: Codec, features: np.ndarray, masks: np.ndarray, row: int) -> None:
    """Rule out a `Pick` beyond the end of its list. An empty list keeps its first option."""
    if codec.picked >= 0:
        for option in range(max(1, int(features[row, codec.picked])), masks.shape[1]):
            masks[row, option] = False


@inlined
def show(
    entry: int,
    codec: Codec,
    calls: int,
    state: int,
    player: int,
    rewards: int,
    features: np.ndarray,
    pixels: np.ndarray,
    masks: np.ndarray,
    row: int,
) -> int:
    """Call an entry with `codec.action`, write what it shows to one player into a row, and return whose turn it is."""
    out = address(codec.out)
    if codec.target == IN_FEATURES:
        out = address(features) + 4 * row * features.shape[1]
    elif codec.target == IN_PIXELS:
        out = address(pixels) + row * pixels.shape[1]
    mask = address(masks) + row * masks.shape[1]
    turn = enter(entry, calls, state, player, address(codec.action), rewards, out, mask)
    if codec.target == BY_ELEMENT:
        take_elements(codec, out, features, pixels, row)
    elif codec.target == AS_INT8:
        board, own = bytes_at(out, len(codec.elements)), features[row]
        for column in range(len(board)):
            own[column] = np.int8(board[column])
    for option in range(
        codec.masked, masks.shape[1]
    ):  # The agent may have more room for a list than the class.
        masks[row, option] = not codec.masked
    return turn


@inlined
def decode(codec: Codec, actions: np.ndarray, row: int, env_actions: np.ndarray, n: int) -> None:
    """Put in `codec.action` the action in that `row`, whose continuous parts are the `n`th of `env_actions`."""
    for k in range(len(codec.firsts)):
        codec.action[k] = int(actions[row, k]) + codec.firsts[k]
    bounds = codec.bounds
    for k in range(env_actions.shape[1]):
        number = bounds[0, k] + bounds[1, k] * actions[row, k] if codec.exact else env_actions[n, k]
        number = min(max(np.rint(number) if codec.whole else number, bounds[2, k]), bounds[3, k])
        if codec.whole:
            codec.action[k] = number
        else:
            doubles_at(address(codec.action), 0)[k] = number


def codec_of(form: Form, interface: Interface) -> Codec:
    """Return the codec by which an agent of this interface plays a class of that form.

    It raises `Outgrown` if the agent has less room for a list than the class.
    """
    if form.options and interface.ignores_masks:
        raise ConfigError("The agent was trained without action masks, and this environment has `legal`.")
    lists, picks = interface.observations.lists, interface.actions.picks
    listed = [each for collection in interface.observations.collections for each in collection.lists]
    leaves, target = interface.observations.own, BY_ELEMENT
    if len(leaves) == 1 and not (form.out.names or leaves[0].one_hot or leaves[0].order):
        if leaves[0].in_pixels and form.out.base == np.uint8 and form.out.shape != leaves[0].other_shape:
            target = IN_PIXELS
        elif not leaves[0].in_pixels and leaves[0].offset is None:
            target = {"float32": IN_FEATURES, "int8": AS_INT8, "bool": AS_INT8}.get(
                form.out.base.name, target
            )
    return Codec(
        target=target,
        out=np.zeros(form.out.itemsize // 8 + 1, np.int64),
        **elements_of(form.out, [(leaf, 0) for leaf in leaves], listed),
        masked=form.options,
        picked=lists[picks[0]].count if picks else -1,
        **_acting(interface.actions),
    )


def elements_of(
    out: np.dtype, leaves: Sequence[tuple[Leaf, int]], lists: Sequence[ItemList] = ()
) -> dict[str, Any]:
    """Return a codec's `elements` and `shifts`. Each leaf comes with its observation's place among several."""
    parts: Any = out.fields
    tables = [np.zeros((0, _COLUMNS)), *(table for each in lists for table in _list_elements(each, out))]
    for leaf, place in leaves:
        dtype, offset = parts[leaf.path[-1]] if parts else (out, 0)
        tables.append(_elements(leaf, dtype, place * out.itemsize + offset))
    table = np.concatenate(tables)
    return {"elements": table[:, :-1].astype(np.int64, order="C"), "shifts": table[:, -1].copy()}


def _list_elements(items: ItemList, out: np.dtype) -> Iterator[np.ndarray]:
    """Yield the rows of `Codec.elements` for a list's count, and for each leaf of its first item."""
    counter = place_of(out, (*items.path, COUNT))[1]
    yield np.array([[counter, SIGNED, 8, False, items.count, *[0] * (_COLUMNS - 5)]])
    for leaf in items.leaves:
        rows, offset = place_of(out, (*items.path, ROWS, *leaf.path))
        if rows.shape[0] > items.capacity:
            raise Outgrown(items.key, rows.shape[0])
        item = np.dtype((rows.base, rows.shape[1:] or (1,)))
        first = dataclasses.replace(leaf, start=items.start + leaf.start)
        yield _elements(first, item, offset, (counter, item.itemsize, items.width, items.capacity))


def _elements(
    leaf: Leaf, dtype: np.dtype, offset: int, in_list: tuple[int, ...] = (0, 0, 0, 0)
) -> np.ndarray:
    """Return rows of `Codec.elements`, each with its shift."""
    size, places = dtype.base.itemsize, np.arange(dtype.itemsize // dtype.base.itemsize)
    columns, options = places, np.zeros_like(places)
    shifts = 0 if leaf.offset is None else leaf.offset
    if leaf.one_hot:
        options, shifts = leaf.options
        columns = np.cumsum(options) - options
    elif leaf.order:
        places = places.reshape(dtype.shape).transpose(leaf.order).ravel()
    elif dtype.shape == leaf.other_shape:
        places = leaf.flattened(places.reshape(dtype.shape), ())
    parts = offset + size * places, _KINDS[dtype.base.kind], size, leaf.in_pixels, leaf.start + columns
    return np.stack(np.broadcast_arrays(*parts, options, *in_list, shifts), axis=1)


def _acting(layout: ActionLayout) -> dict[str, Any]:
    """Return the fields by which kernels decode an action as `ActionLayout.separate` does."""
    space, bounds, exact = layout.space, np.zeros((4, 0)), False
    if isinstance(space, spaces.Box):
        exact = layout.exact_bounds is not None and space.dtype != np.float32
        scale = layout.bounds if layout.exact_bounds is None else layout.exact_bounds
        bounds = np.vstack([scale[:2], space.low.ravel(), space.high.ravel()]).astype(np.float64)
    return {
        "action": np.zeros(layout.width, np.int64),
        "firsts": layout.starts,
        "sizes": layout.sizes,
        "bounds": bounds,
        "exact": int(exact),
        "whole": int(not np.issubdtype(space.dtype, np.floating)),
    }
