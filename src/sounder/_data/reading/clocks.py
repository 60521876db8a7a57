"""The times of a log's rows."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from sounder._data.reading import cells
from sounder._data.reading.parts import Log, by_position, names_in
from sounder._data.trajectories import BadRow
from sounder._specs.columns import plain
from sounder._specs.structure import Malformed
from sounder.errors import _import_extra

DAY = 86_400
_SURE = (
    "step",
    "timestep",
    "time_step",
    "step_index",
    "frame_index",
    "timestamp",
    "datetime",
    "time",
    "date",
)
_LIKELY = ("t", "tick", "period", "second", "seconds", "minute", "minutes", "hour", "hours", "day", "week")
"""These may as well be a temperature, or come round again within an episode."""
_WITH_A_UNIT = re.compile(rf"({'|'.join(_SURE)}|t)(_?[(\[].*|_(s|sec|seconds|ms|min|h|utc|local|no|number))")
_DATE = re.compile(r"\s*(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b")
_TIME_OF_DAY = re.compile(r"(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([ap]m)?", re.IGNORECASE)


class Clock(NamedTuple):
    """`values` has a number for each row, which is in seconds if the column holds dates or times of day."""

    name: str
    values: np.ndarray
    is_sure: bool
    """The user has named it, or it can be nothing but the time."""
    is_time_of_day: bool = False


def clock_of(log: Log, steps: int, reader: cells.Cells, by_working_days: bool) -> Clock | None:
    """Return the clock that the user has named, or else one that the log seems to have."""
    choice = log.chosen.get("time")
    if choice is False:
        return None
    if choice is None:
        return _guessed(log, steps, reader, by_working_days)
    names = names_in(choice)
    given = {name: log.column(name) for name in names} if names else {"time": choice}
    clock = _read(given, reader, by_working_days)
    if clock.values.shape != (steps,):
        raise Malformed(f"`time` is not one time for each of the {steps} actions")
    return clock


def _guessed(log: Log, steps: int, reader: cells.Cells, by_working_days: bool) -> Clock | None:
    observed = {plain(name) for each in log.chosen.values() for name in names_in(each) or ()}
    dated = [x for x in log.labels if hasattr(log.given, "dtypes") and _is_dated(log.given[x])]
    named = [log.label(name) for name in _SURE if log.label(name) is not None]
    likely = [log.label(name) for name in _LIKELY if log.label(name) is not None]
    likely += [x for x in log.labels if x not in (*named, *dated) and _may_be_times(x, log.given[x])]
    for label in sorted([*named, *dated, *likely], key=lambda x: x in likely or plain(x) in observed):
        given = {str(label): log.given[label]}
        if np.shape(given[str(label)]) != (steps,):
            continue
        is_sure = label not in likely and plain(label) not in observed
        try:
            clock = _read(given, reader, by_working_days)
            if clock.is_time_of_day and (date := log.label("date")) is not None:
                clock = _read({str(date): log.given[date]} | given, reader, by_working_days)
        except BadRow as error:
            if is_sure:
                raise BadRow(error.row, f"{error}. If it does not order the rows, pass time=False") from None
        else:
            return clock._replace(is_sure=is_sure)
    return None


def _may_be_times(label: Any, column: Any) -> bool:
    """Return whether a column has a name such as "Time (s)", or begins with a date that is written as text."""
    first = column.iloc[0] if hasattr(column, "iloc") and column.ndim == 1 and len(column) else None
    return bool(_WITH_A_UNIT.fullmatch(plain(label)) or (isinstance(first, str) and _DATE.match(first)))


def _is_dated(column: Any) -> bool:
    return getattr(getattr(column, "dtype", None), "kind", None) in ("M", "m")


def _read(given: dict[str, Any], reader: cells.Cells, by_working_days: bool) -> Clock:
    """Several columns are added up, as a date and a time of day are."""
    parts = {name: _times(column, f"column {name!r}", reader) for name, column in given.items()}
    for name, (times, _) in parts.items():
        for row in np.flatnonzero(~np.isfinite(times)):
            raise BadRow(row, f"column {name!r} is empty, and it has the time of each row")
    kinds, values = [kind for _, kind in parts.values()], sum(times for times, _ in parts.values())
    assert isinstance(values, np.ndarray)
    if len(kinds) > 1 and sorted(kinds) != ["date", "time of day"]:
        raise Malformed("time= must name one column, or one of dates and one of times of day")
    if kinds == ["date"] and by_working_days and not (values % DAY).any():
        days = (values // DAY).astype("datetime64[D]")
        if np.is_busday(days).all():  # A weekend is then no gap.
            values = np.busday_count(days.min(), days) * DAY
    return Clock(" and ".join(given), values, True, kinds == ["time of day"])


def _times(column: Any, name: str, reader: cells.Cells) -> tuple[np.ndarray, str]:
    """Return a number for each cell, and whether the cells are of the kind "number", "date" or "time of day"."""
    if _is_dated(column):
        is_zoned = getattr(column.dtype, "tz", None) is not None
        moments = np.asarray(by_position(column.dt.tz_convert(None) if is_zoned else column))
        since = moments - np.datetime64(0, "s") if moments.dtype.kind == "M" else moments
        return since / np.timedelta64(1, "s"), "date" if moments.dtype.kind == "M" else "number"
    if (numbers := cells.as_numbers(column)) is not None:
        return numbers.astype(np.float64 if numbers.dtype.kind == "f" else np.int64, copy=False), "number"
    codes, values = cells.distinct(column)
    texts = [str(value).strip() for value in values]
    first = next(filter(None, texts), "")
    if _TIME_OF_DAY.fullmatch(first):
        kind, seconds = "time of day", np.array([_since_midnight(text) for text in texts])
    elif re.search(r"\w[-/. ]+\w+[-/., ]+\d|\d{4}-\d\d", first):
        kind, seconds = "date", _dates(texts, codes, name)
    else:
        return reader.numbers(column, name), "number"
    for row in np.flatnonzero((np.isnan(seconds) & np.array(texts, bool))[codes]):
        raise BadRow(row, f"{name} is {texts[codes[row]]!r:.80}, which is not a {kind} such as {first!r}")
    return seconds[codes], kind


def _since_midnight(text: str) -> float:
    if not (match := _TIME_OF_DAY.fullmatch(text)):
        return np.nan
    hours = int(match[1]) % 12 + 12 * (match[4].lower() == "pm") if match[4] else int(match[1])
    return 3600 * hours + 60 * int(match[2]) + float((match[3] or "0").replace(",", "."))


def _dates(texts: list[str], codes: np.ndarray, name: str) -> np.ndarray:
    """Return seconds, or NaN. Of day first and month first, the reading that fits more of the dates is taken."""
    pandas = _import_extra("pandas", "tables")
    first = next(filter(None, texts))

    def read(**how: Any) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # It warns if a date cannot be read in the order that is being tried.
            moments = pandas.to_datetime(texts, errors="coerce", utc=True, **how)
        return (moments.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")

    if re.match(r"\d{4}-", first):
        return read(format="ISO8601")
    if re.match(r"\d{4}|\d+\.", first):
        return read(dayfirst=not first[:4].isdigit())
    one, other = read(dayfirst=True), read(dayfirst=False)
    if np.isnan(one).sum() != np.isnan(other).sum():
        return min(one, other, key=lambda seconds: np.isnan(seconds).sum())
    if np.nanmax(one - other, initial=-np.inf) > np.nanmin(one - other, initial=np.inf):
        row = int((one != other)[codes].argmax())
        raise BadRow(
            row,
            f"{name} is {texts[codes[row]]!r}, which may have the day first or the month. Write the dates as "
            "2024-12-31, or convert the column with pandas.to_datetime",
        )
    return one
