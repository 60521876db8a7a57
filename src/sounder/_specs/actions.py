"""Any action as discrete choices followed by continuous numbers, and any mask as one flat row."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure
from sounder._specs.encodings import Conversion, OneHot, rounded, scaled
from sounder._specs.lists import ItemList
from sounder._specs.pick import Pick
from sounder._specs.structure import Malformed
from sounder._specs.values import as_array
from sounder.errors import ConfigError

MASK_KEY = "action_mask"
_LARGE, _HUGE = 1e9, 1e18
_FAR_OFF_CENTRE = 2.0**10
"""Where a range lies this many times its size from zero, float32 is too coarse to act in it."""
_WHOLE_IN_FLOAT32 = 2.0**24


def _ends(box: spaces.Box) -> tuple[np.ndarray, ...]:
    """Return the lows, the highs, and which of each are meant as bounds. The largest float32 means "none"."""
    low, high = box.low.ravel().astype(np.float64), box.high.ravel().astype(np.float64)
    dtype: Any = box.low.dtype
    limit = min(_HUGE, max(_LARGE, np.iinfo(dtype).max)) if dtype.kind in "iu" else _HUGE
    # Huge bounds on one side of zero, such as 1e20 to 2e20, are meant.
    return low, high, (low > -limit) | (low / _LARGE > high), (high < limit) | (high / _LARGE < low)


def _bounds(low: np.ndarray, high: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return rows of centre, half range, low and high: the policy's -1 to 1 spans a bounded action's range."""
    start = np.where(below, low, np.where(above, high - 2, -1))
    stop = np.where(above, high, start + 2)
    largest = np.finfo(np.float32).max
    return np.stack([(start + stop) / 2, (stop - start) / 2, low, high]).clip(-largest, largest)


def first_scales(layout: "ActionLayout") -> list[list[float]] | None:
    """Return the scales of the first agents, to which a bound beyond 1e9 meant "none", unless they act the same."""
    ends = [_ends(leaf)[:2] for leaf, _ in layout.leaves if isinstance(leaf, spaces.Box)]
    low, high = np.concatenate([np.zeros((2, 0)), *ends], axis=1)
    scales = _bounds(low, high, low > -_LARGE, high < _LARGE)[:2].astype(np.float32)
    return (
        None if layout.exact_bounds is None and np.array_equal(scales, layout.bounds[:2]) else scales.tolist()
    )


class ActionLayout:
    """`sizes` has the number of options of each discrete choice; `continuous` counts the rest.

    `scales` has rows of centre and half range, to use in float32 in place of those that the bounds give.
    A `Pick` of one of the observation's `lists` is among the `leaves` as a `Discrete` of that list's capacity.
    """

    def __init__(
        self, space: spaces.Space, scales: list[list[float]] | None = None, lists: Sequence[ItemList] = ()
    ) -> None:
        self.space = space
        self.leaves: list[tuple[Any, slice]] = []
        """Each leaf, with its columns among the choices or among the continuous numbers."""
        sizes: list[int] = []
        starts: list[int] = []
        self.continuous = 0
        self.picks: dict[int, int] = {}
        """The number of the list from which each `Pick` chooses, by its place in `sizes`."""
        self._lists = lists
        for _, leaf in structure.leaves(space):
            if isinstance(leaf, Pick):
                picked = _picked(leaf, lists)
                self.picks[len(sizes)], leaf = picked.number, spaces.Discrete(picked.capacity)
            if isinstance(leaf, spaces.Box):
                self.leaves.append((leaf, slice(self.continuous, self.continuous + leaf.low.size)))
                self.continuous += leaf.low.size
            else:
                options, first = structure.options(leaf)
                self.leaves.append((leaf, slice(len(sizes), len(sizes) + len(options))))
                sizes.extend(options)
                starts.extend(first)
        self.sizes, self.starts = np.array(sizes, np.int64), np.array(starts, np.int64)
        boxes = [_bounds(*_ends(leaf)) for leaf, _ in self.leaves if isinstance(leaf, spaces.Box)]
        exact = np.concatenate([np.zeros((4, 0)), *boxes], axis=1)
        if scales:
            exact[:2] = scales
        self.bounds = exact.astype(np.float32)
        reach = np.abs(exact[0]) + exact[1]
        far = (exact[1] > 0) & (reach > np.minimum(_FAR_OFF_CENTRE * exact[1], _WHOLE_IN_FLOAT32))
        self.exact_bounds = exact if far.any() and not scales else None
        """`bounds` in float64, if parts that are not float32 are to be scaled in that."""
        self._first_logits = self.sizes.cumsum() - self.sizes
        self.logits = int(self.sizes.sum())
        self.width = len(sizes) + self.continuous
        if self.width == 0:
            raise ConfigError(f"The action space {space} is empty.")
        self._offset = bool(self.starts.any())
        self._plain_choice = type(space) in (spaces.Discrete, Pick) and not self._offset
        self._plain_vector = type(space) is spaces.Box and space.dtype == np.float32 and space.low.ndim == 1

    @cached_property
    def one_hot(self) -> OneHot:
        """It takes choices that count from 0."""
        return OneHot(self.sizes)

    @cached_property
    def conversions(self) -> dict[int, Conversion]:
        """What gives the numbers of each Box that is not float32, by its first column.

        It takes the policy's own numbers if there are `exact_bounds`, and otherwise the `env_actions`.
        """
        plain = np.repeat([[0.0], [1.0]], self.continuous, axis=1)
        origin, scale = plain if self.exact_bounds is None else self.exact_bounds[:2]
        return {
            span.start: Conversion(
                scaled if leaf.low.dtype.kind == "f" else rounded,
                origin[span],
                (scale[span], leaf.low.ravel(), leaf.high.ravel()),
            )
            for leaf, span in self.leaves
            if isinstance(leaf, spaces.Box) and leaf.dtype != np.float32 and leaf.low.size
        }

    def _decode(self, leaf: Any, columns: slice, actions: np.ndarray, env_actions: np.ndarray) -> np.ndarray:
        shape = (len(actions), *leaf.shape)
        if not isinstance(leaf, spaces.Box):
            chosen = actions[:, columns]
            chosen = chosen.astype(np.int64) + self.starts[columns] if self._offset else chosen
            return chosen.astype(leaf.dtype).reshape(shape)
        if leaf.dtype == np.float32 or not leaf.low.size:
            return env_actions[:, columns].reshape(shape).astype(leaf.dtype)
        numbers = env_actions if self.exact_bounds is None else actions[:, len(self.sizes) :]
        return self.conversions[columns.start](numbers[:, columns]).astype(leaf.dtype).reshape(shape)

    def batched(self, actions: np.ndarray, env_actions: np.ndarray) -> Any:
        """New arrays as a vector environment takes them."""
        return structure.assemble(
            self.space, (self._decode(*leaf, actions, env_actions) for leaf in self.leaves)
        )

    def separate(self, actions: np.ndarray, env_actions: np.ndarray) -> np.ndarray | list[Any]:
        """A member of the space for each row."""
        if self._plain_choice:
            return actions[:, 0].astype(self.space.dtype)
        if self._plain_vector:
            return env_actions.copy()
        leaf, columns = self.leaves[0]
        if leaf is self.space and (leaf.shape or type(leaf) is spaces.Discrete):
            return self._decode(leaf, columns, actions, env_actions)
        parts = [self._decode(*leaf, actions, env_actions) for leaf in self.leaves]
        kinds = [isinstance(leaf, spaces.Box) for leaf, _ in self.leaves]
        return [
            structure.assemble(
                self.space, (p[n, ...] if box else p[n] for p, box in zip(parts, kinds, strict=True))
            )
            for n in range(len(actions))
        ]

    def env_actions(self, actions: Any) -> Any:
        """Return the continuous part of an array or a graph's tensor of actions, in the environment's units."""
        return scaled(actions[..., len(self.sizes) :], *self.bounds)

    def encode(self, action: Any, features: np.ndarray | None = None) -> np.ndarray:
        """A member of the space as a batch holds it, but in float64. It may be beyond a Box's bounds.

        Given the observation's row of `features`, a `Pick` must choose an item that is there.
        """
        sizes = self.options(features).clip(min=1) if self.picks and features is not None else self.sizes
        row, bounds = np.zeros(self.width), self.bounds if self.exact_bounds is None else self.exact_bounds
        choices, numbers = row[: len(self.sizes)], row[len(self.sizes) :]
        for (path, given), (leaf, columns) in zip(structure.leaves(self.space), self.leaves, strict=True):
            try:
                value = np.asarray(as_array(structure.at(action, path)), float)
                value = value.reshape(columns.stop - columns.start)
            except (LookupError, TypeError, ValueError):
                value = np.full(1, np.nan)
            if isinstance(leaf, spaces.Box):
                centre, half_range = bounds[:2, columns]
                numbers[columns] = (value - centre) / np.where(half_range > 0, half_range, 1)
                fits = np.isfinite(value).all()
            else:
                chosen = choices[columns] = value - self.starts[columns]
                fits = ((chosen >= 0) & (chosen < sizes[columns]) & (chosen % 1 == 0)).all()
            if not fits:
                allowed = (
                    f"{given}, which now goes up to {sizes[columns.start] - 1}"
                    if isinstance(given, Pick)
                    else leaf
                )
                raise Malformed(f"{structure.label('action', path)} of {action!r:.80} is not in {allowed}")
        return row

    def encode_all(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Return `[row, part]` actions as `encode` gives them, from a `[row, ...]` array that fits each leaf."""
        rows = np.zeros((len(parts[0]), self.width))
        bounds = self.bounds if self.exact_bounds is None else self.exact_bounds
        for part, (leaf, columns) in zip(parts, self.leaves, strict=True):
            values = part.reshape(len(rows), columns.stop - columns.start).astype(np.float64)
            if isinstance(leaf, spaces.Box):
                centre, half_range = bounds[:2, columns]
                unit = np.where(half_range > 0, half_range, 1)
                rows[:, len(self.sizes) :][:, columns] = (values - centre) / unit
            else:
                rows[:, columns] = values - self.starts[columns]
        return rows

    def sizes_given(self, length_of: Callable[[int], int]) -> list[int]:
        """Return the `sizes`, where each `Pick` has as many options as `length_of` says for its list's number."""
        sizes = enumerate(self.sizes.tolist())
        return [length_of(self.picks[place]) if place in self.picks else size for place, size in sizes]

    def options(self, features: np.ndarray) -> np.ndarray:
        """Return `[..., part]` sizes at these rows of features: a `Pick` has as many options as its list has items."""
        options = np.empty((*features.shape[:-1], len(self.sizes)), np.int64)
        options[...] = self.sizes
        for place, number in self.picks.items():
            options[..., place] = features[..., self._lists[number].count]
        return options

    def present(self, features: np.ndarray) -> np.ndarray:
        """Return the `[..., logit]` masks that rule out only absent items. An empty list keeps its first option."""
        if not self.picks:
            return np.ones((*features.shape[:-1], self.logits), bool)
        return self._ranks < np.maximum(self.options(features), 1).repeat(self.sizes, axis=-1)

    @cached_property
    def _ranks(self) -> np.ndarray:
        """Each logit's place within its part."""
        return np.arange(self.logits) - self._first_logits.repeat(self.sizes)

    def moved(self, rows: np.ndarray, to: "ActionLayout") -> np.ndarray:
        """Return `[..., logit]` rows as a layout with other capacities has them. Later columns are kept at the end."""
        new = np.zeros((*rows.shape[:-1], rows.shape[-1] + to.logits - self.logits), rows.dtype)
        for source, target, kept in zip(
            self._first_logits, to._first_logits, np.minimum(self.sizes, to.sizes), strict=True
        ):
            new[..., target : target + kept] = rows[..., source : source + kept]
        new[..., to.logits :] = rows[..., self.logits :]
        return new

    def unpadded(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return one row's flags or numbers for each logit, without those of absent items."""
        return logits[self._ranks < self.options(features).repeat(self.sizes)] if self.picks else logits

    def mask_of_member(self, batch: Any, n: int) -> Any:
        """Return the `n`th of a batch of masks. The masks of a `Pick` differ in length, so they may be in a tuple."""
        return _member(self.space, batch, n) if self.picks else structure.member(batch, n)

    def flat_mask(self, mask: Any, features: np.ndarray | None = None) -> np.ndarray:
        """A flag for each logit, from the layout of `space.sample(mask=...)` or from one already flat.

        With a `Pick` it needs the observation's row of `features`, since that part is as long as its list.
        """
        if self.picks:
            assert features is not None
            return self._padded_mask(mask, features)
        if type(mask) is not np.ndarray or mask.shape != (self.logits,) or mask.dtype.kind not in "biu":
            mask = self._flattened(mask, self.sizes)
        return self.with_idle_parts(mask) if len(self.sizes) > 1 else mask

    def _padded_mask(self, mask: Any, features: np.ndarray) -> np.ndarray:
        legal = np.zeros(self.logits, bool)
        if len(self.sizes) == 1:
            count = int(features[self._lists[self.picks[0]].count])
            plain = type(mask) is np.ndarray and mask.shape == (count,) and mask.dtype.kind in "biu"
            legal[:count] = (
                True if mask is None else mask if plain else self._flattened(mask, np.array([count]))
            )
            if not count:
                legal[0] = True
            return legal
        options = self.options(features)
        legal[self._ranks < options.repeat(self.sizes)] = self._flattened(mask, options)
        legal = self.with_idle_parts(legal)
        legal[self._first_logits[options == 0]] = True
        return legal

    def with_idle_parts(self, masks: np.ndarray) -> np.ndarray:
        """A part with no legal option takes its first, as in Gymnasium. A mask that allows nothing stays so."""
        legal = np.logical_or.reduceat(masks, self._first_logits, axis=-1)
        if legal.all():
            return masks
        masks = masks.astype(bool)
        masks[..., self._first_logits] |= ~legal & legal.any(-1, keepdims=True)
        return masks

    def _flattened(self, mask: Any, options: np.ndarray) -> np.ndarray:
        counts = [int(options[place]) for place in self.picks]
        with contextlib.suppress(LookupError, TypeError, ValueError):
            flat = _mask(self.space, mask, iter(counts))
            # A mask of 0 and -inf, to be added to logits, would mean its opposite.
            if flat.shape == (options.sum(),) and (flat >= 0).all():
                return flat != 0
        lengths = "".join(
            f". {self._lists[number].name} has {count} items now, and a Pick's mask is as long as its list"
            for number, count in zip(self.picks.values(), counts, strict=True)
        )
        raise Malformed(
            f"the action mask {mask!r:.200} does not fit {self.space}, which has {options.sum()} options, each "
            f"to be marked 1 if it is legal and 0 if not{lengths}"
        )


def _picked(pick: Pick, lists: Sequence[ItemList]) -> ItemList:
    """Return the list from which a `Pick` chooses."""
    offered = [each for each in lists if each.nodes is None and each.path != (MASK_KEY,)]
    wanted = tuple(map(str, pick.path))
    found = [each for each in offered if not wanted or tuple(map(str, each.path)) == wanted]
    if len(found) == 1:
        return found[0]
    if not offered:
        raise ConfigError(f"{pick} chooses from a Sequence or a Graph, but the observation space has none.")
    choices = " or ".join(repr(Pick(*each.path)) for each in offered)
    raise ConfigError(f"{pick} does not name one Sequence or Graph of the observation. Write {choices}.")


def _member(space: Any, batch: Any, n: int) -> Any:
    if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
        return {
            key: _member(space[key], part, n) for key, part in batch.items() if not str(key).startswith("_")
        }
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple) and len(batch) == len(space):
        return tuple(_member(*part, n) for part in zip(space, batch, strict=True))
    is_one_row = isinstance(space, Pick | spaces.Dict | spaces.Tuple)
    return None if batch is None else batch[n] if is_one_row else structure.member(batch, n)


def _concatenated(mask: Any) -> np.ndarray:
    if (array := as_array(mask)) is not None:
        return array.ravel()
    if not isinstance(mask, tuple | list | np.ndarray):
        raise TypeError
    return np.concatenate([_concatenated(part) for part in mask])


def _mask(space: Any, mask: Any, counts: Iterator[int]) -> np.ndarray:
    """`counts` has the length of the list of each `Pick` in turn."""
    if isinstance(space, spaces.Box):
        return np.zeros(0, bool)
    if isinstance(space, spaces.Dict) and (mask is None or isinstance(mask, Mapping)):
        if mask and not mask.keys() <= space.keys():
            raise KeyError
        return np.concatenate([_mask(part, (mask or {}).get(key), counts) for key, part in space.items()])
    if isinstance(space, spaces.Tuple) and (mask is None or isinstance(mask, tuple)):
        parts = zip(space, mask or [None] * len(space), strict=True)
        return np.concatenate([_mask(*part, counts) for part in parts])
    if isinstance(space, Pick):
        count = next(counts)
        return np.ones(count, bool) if mask is None else _concatenated(mask).reshape(count)
    if mask is None:
        return np.ones(structure.options(space)[0].sum(), bool)
    flat = _concatenated(mask)
    if isinstance(space, spaces.MultiBinary) and flat.size == np.prod(space.shape):
        return np.stack([flat != 1, flat != 0], axis=1).ravel()  # 0 and 1 force that value; 2 allows both.
    return flat
