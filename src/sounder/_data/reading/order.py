"""Putting a log's rows in the order of their episodes and their times."""

from typing import NamedTuple

import numpy as np

from sounder._data.reading.clocks import DAY, Clock
from sounder._data.reading.rows import Rows
from sounder._data.trajectories import BadRow, count, take
from sounder._specs.structure import Malformed

_USUAL, _NEARLY = 0.6, 0.1
"""A clock is regular if this share of its intervals is so near to their median."""
_GAP_IF_REGULAR, _GAP = 1.5, 20.0
"""An interval of more than so many medians is a gap."""
_MOST_LOST = 10
"""A gap of more steps than this is taken for a pause of the plant, and a shorter one for rows that were lost."""


class Order(NamedTuple):
    """`rows` lists the log's rows in order, or is None if they are in order. The flags are in that order too."""

    rows: np.ndarray | None
    opens: np.ndarray
    """The episode's name or the clock shows that this row is an episode's first."""
    after_gap: np.ndarray
    missing: np.ndarray | None = None
    """For each gap, the steps that seem to have been lost in it."""


def order_of(rows: Rows, closes: np.ndarray, max_gap: float | None) -> Order:
    """`closes` marks the rows that are known to be the last of an episode."""
    order, opens = None, np.zeros(rows.steps, bool)
    is_fixed = count(rows.observations) > rows.steps  # The extra ones are known only by where they stand.
    if (names := rows.episodes) is not None:
        if not is_fixed and (names[1:] < names[:-1]).any():
            names = names[order := np.argsort(names, kind="stable")]
        opens[1:] = names[1:] != names[:-1]
        if is_fixed and np.count_nonzero(opens) >= len(np.unique(names)):
            raise Malformed(
                f"there are {count(rows.observations)} observations and {rows.steps} actions, in episodes that are "
                "interleaved. Give one observation for each action"
            )
    opens[0] = True
    by_name = Order(order, opens, np.zeros(rows.steps, bool))
    if rows.clock is None or is_fixed:
        return by_name
    return _by_time(rows, rows.clock, by_name, closes, max_gap) or by_name


def _by_time(
    rows: Rows, clock: Clock, by_name: Order, closes: np.ndarray, max_gap: float | None
) -> Order | None:
    """Return None if a column that only might have been the time turns out not to be."""
    order, opens, after_gap, _ = by_name
    times = take(clock.values, order)
    goes_on = ~opens[1:] & ~take(closes, order)[:-1]
    if clock.is_time_of_day:
        times = _past_midnight(times, goes_on)
    if (back := (times[1:] <= times[:-1]) & goes_on).any():
        is_seldom = np.count_nonzero(back) <= np.count_nonzero(opens)
        names = np.cumsum(opens)
        resorted = np.lexsort((times, names))
        intervals = np.diff(times[resorted])
        repeats, is_regular = (intervals == 0) & ~opens[1:], _is_regular(intervals[~opens[1:]])
        if rows.episodes is None and _starts_again(times, back, is_regular and not repeats.any()):
            if not clock.is_sure:
                return None
            opens = opens | np.append(False, back)
        elif not clock.is_sure and (repeats.any() or not is_regular):
            return None
        elif not clock.is_sure and is_seldom:  # It may have come round, as the hour does.
            return Order(order, opens, np.append(False, back))
        else:
            order, times = resorted if order is None else order[resorted], times[resorted]
            for n in np.flatnonzero(repeats):
                raise BadRow(order[n + 1], _repeated(clock, rows.place.row(int(order[n]))))
        goes_on = ~opens[1:] & ~take(closes, order)[:-1]
    intervals = np.diff(times)
    if max_gap is None and goes_on.any():
        usual = intervals[goes_on][:1_000_000]
        if not (is_regular := _is_regular(usual)) and not clock.is_sure:
            return None
        max_gap = float(np.median(usual)) * (_GAP_IF_REGULAR if is_regular else _GAP)
    if max_gap is None or not (is_gap := (intervals > max_gap) & goes_on).any():
        return Order(order, opens, after_gap)
    missing = np.rint(intervals[is_gap] / np.median(intervals[goes_on][:1_000_000])).astype(int) - 1
    return Order(order, opens, np.append(False, is_gap), np.where(missing > _MOST_LOST, 0, missing.clip(0)))


def _is_regular(intervals: np.ndarray) -> bool:
    usual = np.median(intervals)
    return bool(usual > 0 and np.mean(np.abs(intervals - usual) <= _NEARLY * usual) >= _USUAL)


def _starts_again(times: np.ndarray, back: np.ndarray, could_be_one_clock: bool) -> bool:
    """Return whether the clock goes back only to count from its start again, as at the beginning of an episode."""
    if could_be_one_clock or back.all():
        return False
    restarts, intervals = times[1:][back], np.diff(times)
    to_the_start = (
        restarts - times.min() <= np.median(intervals[intervals > 0]) if (intervals > 0).any() else [False]
    )
    return bool(np.all(to_the_start) and (intervals[back] < 0).all())


def _past_midnight(times: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """Return times of day that count on past midnight, if that puts them in order."""
    counted_on = times + DAY * np.append(0, np.cumsum(np.diff(times) < -DAY / 2))
    return counted_on if (np.diff(counted_on)[goes_on] > 0).all() else times


def _repeated(clock: Clock, other: str) -> str:
    return (
        f"column {clock.name!r} has the same time as at {other}. Remove the row if it is a copy. If the rows belong "
        "to different episodes, name the column that tells those apart with episodes=. If they are in order as they "
        "stand, pass time=False"
    )
