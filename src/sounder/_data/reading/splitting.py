"""Cutting a log's rows into unbroken runs of steps, each step with the reward and the observation that followed it."""

from typing import NamedTuple

import numpy as np

from sounder._data import ragged
from sounder._data.reading.options import Options
from sounder._data.reading.order import order_of
from sounder._data.reading.rows import Rows
from sounder._data.trajectories import (
    AT_ONCE,
    BadRow,
    Leaves,
    Trajectories,
    count,
    not_finite,
    rows_where,
    take,
)
from sounder._specs import structure
from sounder._specs.structure import Malformed

_UNLIKELY = 1e-4


class Split(NamedTuple):
    steps: Trajectories
    rows: np.ndarray | None
    """The row of the log that each step is from, unless each is from its own."""
    done: np.ndarray
    """`[piece]`: a flag says that the episode ended here, but not whether it terminated."""


def split(rows: Rows, options: Options) -> Split:
    """Flags that are not the log's own have an entry for each row, in the order of episodes and times."""
    steps, extra = rows.steps, count(rows.observations) - rows.steps
    ends = np.zeros(steps, bool)
    for flags in (rows.terminations, rows.truncations, rows.dones):
        ends |= False if flags is None else flags
    no_action = not_finite([*rows.actions.values()])
    starts_next = False if rows.starts is None else np.roll(rows.starts, -1)
    order, opens, breaks, missing = order_of(rows, ends | no_action | starts_next, options.max_gap)
    gaps = np.flatnonzero(breaks if missing is not None else [])
    ends, no_action = take(ends, order), take(no_action, order)
    # A row without an action that follows a flag holds that episode's last observation.
    opens[1:] |= (ends[:-1] & ~no_action[1:]) | (np.append(False, ends[:-2]) & no_action[:-1])[: steps - 1]
    opens |= False if rows.starts is None else take(rows.starts, order)
    is_shuffled = False
    if rows.next_observations and not extra:
        breaks = _jumps(rows.observations, rows.next_observations, order) & ~opens
        is_shuffled = bool(np.count_nonzero(breaks) > max(2, np.count_nonzero(~opens) / 2))
        opens |= breaks & (rows.episodes is None)
    elif rows.episodes is None and not ends.any() and np.count_nonzero(opens) == 1:
        opens |= breaks  # Nothing else marks episodes.

    rewards = take(rows.rewards, order)
    reward_first = _is_reward_first(rows, rewards, opens, no_action, options) and not extra
    no_step = _closing_rows(rewards, opens, no_action, reward_first) if not extra else np.zeros(steps, bool)
    unusable = (no_action & ~no_step) | (
        False if extra else take(not_finite([*rows.observations.values()]), order)
    )
    if rewards is not None:
        unusable |= ~np.isfinite(rewards) & ~(opens | breaks if reward_first else no_step)
    if unusable.any() and (extra or not options.skip_empty):
        raise _empty_cell(rows, int(take(np.arange(steps), order)[unusable].min()))

    firsts = np.flatnonzero(opens | breaks | unusable | np.roll(unusable, 1))
    lasts = np.append(firsts[1:], steps) - 1
    no_step[lasts] |= reward_first
    episodes = opens[firsts].cumsum()
    kept = ~unusable[firsts] & (lasts - no_step[lasts] >= firsts)
    if not kept.any():
        raise Malformed("no row has an observation, an action and a reward")
    firsts, lasts, episodes = firsts[kept], lasts[kept], episodes[kept]
    closed = no_step[lasts]
    acted = order
    if (no_step | unusable).any():
        acted = np.flatnonzero(~no_step & ~unusable)
        rewards = take(rewards, acted + reward_first)
        acted = acted if order is None else order[acted]
    last_rows, last_steps = (each if order is None else order[each] for each in (lasts, lasts - closed))

    def flagged(flags: np.ndarray | None) -> np.ndarray:
        return np.zeros(len(lasts), bool) if flags is None else flags[last_rows] | flags[last_steps]

    terminated, done = flagged(rows.terminations), flagged(rows.dones)
    if options.parts.get("terminations") is True:
        terminated = np.append(opens[1:], True)[lasts] & ~flagged(rows.truncations)
    elif rows.terminations is None and rows.truncations is not None:
        terminated = done & ~flagged(rows.truncations)
    if rows.terminations is not None or rows.truncations is not None or "terminations" in options.parts:
        done[:] = False

    seen, final_rows, known = _with_extra(rows, lasts) if extra else (acted, last_rows, closed)
    finals = take(rows.observations, final_rows)
    if rows.next_observations:
        successors = take(rows.next_observations, last_steps)
        given = ~not_finite([*successors.values()]) & ~known
        finals = {key: _either(given, successors[key], array) for key, array in finals.items()}
        known = known | given
    masks, final_masks = rows.masks, None
    if masks is not None:
        is_for_each_observation = len(masks) == count(rows.observations)
        final_masks = masks[final_rows if is_for_each_observation else last_rows]
        is_theirs = (known if extra and is_for_each_observation else closed) & final_masks.any(1)
        final_masks[~is_theirs] = True
        masks = take(masks, seen if is_for_each_observation else acted)
    is_ordered = not is_shuffled or (rows.episodes is not None and rows.clock is not None)
    times, spans = _times_and_spans(firsts, opens, no_step, gaps, missing)
    pieces = Trajectories(
        observations=take(rows.observations, seen),
        actions=take(rows.actions, acted),
        rewards=None if rewards is None else rewards.astype(np.float32, copy=False),
        masks=masks,
        lengths=lasts - closed - firsts + 1,
        finals=finals,
        final_masks=final_masks,
        final_known=known,
        terminated=terminated,
        opens=np.diff(episodes, prepend=0) > 0,
        begins=opens[firsts] & is_ordered,
        times=np.where(is_ordered, times, -1),
        spans=spans,
    )
    return Split(pieces, acted, done & (not options.demonstrations))


def _times_and_spans(
    firsts: np.ndarray, opens: np.ndarray, no_step: np.ndarray, gaps: np.ndarray, missing: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each piece's time in its episode, and that episode's steps. So many are `missing` before the `gaps`."""
    edges, lost = (
        np.append(np.flatnonzero(opens), len(opens)),
        np.cumsum([0, *(() if missing is None else missing)]),
    )
    episodes = np.searchsorted(edges, firsts, side="right") - 1
    opening, closing = edges[episodes], edges[episodes + 1] - 1
    start, first, last = (
        x + lost[np.searchsorted(gaps, x, side="right")] for x in (opening, firsts, closing)
    )
    return first - start, last - start + 1 - no_step[closing]


def terminated_among(steps: Trajectories, done: np.ndarray) -> np.ndarray:
    """Return which of the pieces that are flagged `done` had no future.

    A time limit ends the longest episodes, so the shorter ones terminated. If all are equally long and their last
    observations are unknown, they count as terminated too: their last rewards would otherwise teach nothing.
    """
    longest = steps.lengths.max()
    all_alike = (steps.lengths[done] == longest).all()
    return done & (
        (steps.begins & (steps.lengths < longest)) | (all_alike & ~steps.final_known) | (longest == 1)
    )


def _either(first: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.where(first.reshape(-1, *[1] * (one.ndim - 1)), one, other)


def _jumps(observations: Leaves, successors: Leaves, order: np.ndarray | None) -> np.ndarray:
    """Return for each row whether it does not begin with what the one before led to."""

    def differ(began: np.ndarray, led_to: np.ndarray) -> np.ndarray:
        if began.dtype == object:
            return np.fromiter(map(ragged.differ, began, led_to), bool, len(began))
        unequal = began != led_to
        if began.dtype.kind == "f" or led_to.dtype.kind == "f":
            one, other = began[unequal], led_to[unequal]
            unequal[unequal] = ~np.isclose(one, other) & np.isfinite(one) & np.isfinite(other)
        return unequal

    jumps = np.zeros(count(observations), bool)
    for first in range(1, len(jumps), AT_ONCE):
        stop = min(first + AT_ONCE, len(jumps))
        now, before = (
            x if order is None else order[x] for x in (slice(first, stop), slice(first - 1, stop - 1))
        )
        for key, array in observations.items():
            jumps[first:stop] |= rows_where(differ, array[now], successors[key][before])
    return jumps


def _is_reward_first(
    rows: Rows, rewards: np.ndarray | None, opens: np.ndarray, no_action: np.ndarray, options: Options
) -> bool:
    """Return whether each row has the reward that the action of the row before earned."""
    if rewards is None or options.reward_first is not None:
        return rewards is not None and bool(options.reward_first)
    first = rewards[opens]
    if opens.all() or np.nan_to_num(first).any():
        return False
    if np.isnan(first).all():
        return bool(np.isfinite(rewards[~opens]).any())
    if np.nan_to_num(rewards[no_action]).any():
        return True
    zeros = np.count_nonzero(rewards == 0) - np.count_nonzero(first == 0)
    share = (zeros + 1) / (len(rewards) - len(first) + 1)
    if rows.is_table and len(first) > 2 and share < 0.5 and share ** len(first) < _UNLIKELY:
        raise Malformed(
            f"{rows.reward_name} is 0 in the first row of every episode, and seldom elsewhere. If each row has what "
            "the action of the row before earned, pass reward_first=True. If it has what its own action earned, "
            "pass reward_first=False"
        )
    return False


def _closing_rows(
    rewards: np.ndarray | None, opens: np.ndarray, no_action: np.ndarray, reward_first: bool
) -> np.ndarray:
    """Return the rows that hold an episode's last observation and no step, as opposed to a cell left out by mistake."""
    closing = no_action & np.append(opens[1:], True)
    if rewards is None or reward_first:
        return closing
    is_usual = np.count_nonzero(closing) > np.count_nonzero(opens) / 2
    closing[closing] = np.isnan(rewards[closing]) | (is_usual & (rewards[closing] == 0))
    return closing


def _with_extra(rows: Rows, lasts: np.ndarray) -> tuple[np.ndarray | slice, np.ndarray, np.ndarray]:
    """Return the observations that were acted on, each piece's final one, and whether that is known.

    This is for a log that has one observation more than actions, or one more for each episode.
    """
    observations = count(rows.observations)
    if (extra := observations - rows.steps) not in (1, len(lasts)):
        raise Malformed(
            f"there are {observations} observations and {rows.steps} actions, in {len(lasts)} episode(s). Give an "
            "observation for each action, and if you like each episode's last"
        )
    for row in np.flatnonzero(not_finite([*rows.observations.values()])):
        raise _not_finite(rows.observations, "observation", int(row)) or Malformed()
    if extra == 1:
        known = lasts == rows.steps - 1
        return slice(rows.steps), lasts + known, known
    finals = lasts + 1 + np.arange(len(lasts))
    return np.delete(np.arange(observations), finals), finals, np.ones(len(lasts), bool)


def _empty_cell(rows: Rows, row: int) -> Malformed:
    found = _not_finite(rows.observations, "observation", row) or _not_finite(rows.actions, "action", row)
    if found is None:
        assert rows.rewards is not None
        found = _problem(row, rows.reward_name, rows.rewards[row], rows.is_table)
    return found


def _not_finite(leaves: Leaves, role: str, row: int) -> BadRow | None:
    for key, array in leaves.items():
        if array.dtype == object:  # Lists were checked as they were read.
            continue
        cell = np.ravel(array[row])
        for value in cell[~np.isfinite(cell)]:
            is_column = isinstance(key, str)
            return _problem(
                row, f"column {key!r}" if is_column else structure.label(role, key), value, is_column
            )
    return None


def _problem(row: int, name: str, value: float, in_table: bool) -> BadRow:
    state = "is empty" if in_table and np.isnan(value) else f"holds {value}"
    return BadRow(
        row, f"{name} {state}. Fill it in, or have Dataset leave such rows out with skip_empty=True"
    )
