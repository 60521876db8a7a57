"""Evidence, from a run's own episodes, that a short horizon would give up a later payoff.

A choice that pays late leaves a trace in the observation until it does: a stock, a level, a contract. So each observed
number is compared between episodes at the same step. If more of it clearly goes with more reward from there on, and the
short horizon rates it lower all the same because of what it cost, then that horizon misleads. So it does the other way
round, with a gain that is paid for later.
"""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sounder._learning.commitments import Commitments

if TYPE_CHECKING:
    from sounder._data.batch import Batch

_STEPS_BETWEEN_LOOKS, _LONGEST_EPISODE = 100, 2000
"""An episode that is longer counts as several."""
_FEWEST_EPISODES, _MOST_EPISODES, _SHARE_THAT_IS_NEW = 12, 100, 0.1
_STANDARD_ERRORS = 4.5
"""Many numbers are tested, many times, and a run that passes the test once stays changed."""
_STANDARD_ERRORS_OF_A_GAIN = 2.0
"""A reward that only comes later, and is no larger for it, is no payoff."""
_MOST_KINDS_OF_LUCK, _STANDARD_ERRORS_OF_LUCK = 3, 3.0


class _Episode(NamedTuple):
    """The reward of each step, and the features that were `seen` at the start and after each hundred steps."""

    rewards: list[float]
    seen: list[np.ndarray]


class _Look(NamedTuple):
    """What an episode showed at its `start` and at one later step, and the sum of the rewards `after` it.

    `near` and `far` are the returns under the short horizon and under gamma, from one short horizon before that step.
    """

    start: np.ndarray
    traces: np.ndarray
    after: float
    near: float
    far: float


class LatePayoffs:
    """Watches whether the returns under a `short` horizon, in steps, and under `gamma` disagree on what is good.

    It also notes in the algorithm's `state` an input that leaves this in doubt.
    """

    def __init__(self, short: float, gamma: float, state: dict[str, float]) -> None:
        self._lead, self._commitments = round(short), Commitments(short / _STEPS_BETWEEN_LOOKS, state)
        self._weights = np.power.outer([1 - 1 / short, gamma], np.arange(_LONGEST_EPISODE))
        self._open: dict[int, _Episode] = {}
        self._looks: list[deque[_Look]] = [
            deque(maxlen=_MOST_EPISODES) for _ in range(_LONGEST_EPISODE // _STEPS_BETWEEN_LOOKS)
        ]
        self._untested = [0] * len(self._looks)

    def shown_by(self, batch: Batch) -> bool:
        """Take in a batch, and return whether the episodes that it ends complete the evidence."""
        found, tables = False, (batch.valid[:-1], batch.starts[:-1], batch.rewards, batch.episode_lengths)
        columns = zip(batch.indices[0].tolist(), *(table.T.tolist() for table in tables), strict=True)
        for env, (index, *column) in enumerate(columns):
            for time, (valid, starts, reward, ended) in enumerate(zip(*column, strict=True)):
                if not valid:
                    continue
                if starts or index not in self._open:
                    self._open[index] = _Episode([], [])
                rewards, seen = self._open[index]
                if len(rewards) % _STEPS_BETWEEN_LOOKS == 0:
                    seen.append(batch.interface.observations.summary(batch.features[time, env]).copy())
                rewards.append(reward)
                if ended or len(rewards) == _LONGEST_EPISODE:
                    found |= self._add(self._open.pop(index))
        return found

    def _add(self, episode: _Episode) -> bool:
        rewards, found = np.array(episode.rewards), False
        self._commitments.add(episode.seen)
        for number, features in enumerate(episode.seen[1:]):
            step = (number + 1) * _STEPS_BETWEEN_LOOKS
            first = max(0, step - self._lead)
            near, far = self._weights[:, : len(rewards) - first] @ rewards[first:]
            # What was paid is a trace too, and the only one where the observation is an image or hides the stock.
            traces = np.append(features, np.float32(rewards[first:step].sum()))
            looks = self._looks[number]
            looks.append(_Look(episode.seen[0], traces, rewards[step:].sum(), near, far))
            self._untested[number] += 1
            if len(looks) >= _FEWEST_EPISODES and self._untested[number] >= _SHARE_THAT_IS_NEW * len(looks):
                self._untested[number] = 0
                found |= _disagreement(looks) > _STANDARD_ERRORS
        return found


def _disagreement(looks: deque[_Look]) -> float:
    """Return, in standard errors, how clearly some trace both foretells later rewards and divides the horizons.

    Each episode is compared with the one before, so that what the agent learns meanwhile neither hides a link nor
    feigns one.
    """
    start, *measured = (np.diff(np.array(each, np.float64), axis=0) for each in zip(*looks, strict=True))
    table = _without_luck(np.column_stack(measured), start)
    traces, (after, near, far) = table[:, :-3], table[:, -3:].T
    link = _links(traces, after)
    by_near, by_far = (np.sign(link) * _links(traces, each) for each in (near, far))
    misjudged = (by_near < 0) & (by_far > _STANDARD_ERRORS_OF_A_GAIN)
    return float(np.minimum(np.abs(link), by_far - by_near).max(where=misjudged, initial=0))


def _without_luck(table: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Return the table less what the episodes' `start` clearly explains of later rewards, which no action caused."""
    for _ in range(_MOST_KINDS_OF_LUCK):
        links = np.abs(_links(start, table[:, -3]))
        if links.max(initial=0) < _STANDARD_ERRORS_OF_LUCK:
            break
        luck = start[:, links.argmax()] / np.linalg.norm(start[:, links.argmax()])
        # Rounding makes zeros of what is wholly explained, whose last digits would otherwise be ranked.
        table, start = (np.round(each - np.outer(luck, luck @ each), 9) for each in (table, start))
    return table


def _links(columns: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the rank correlation of each of the `[difference, column]` with `other`, in standard errors.

    Neighbouring differences share an episode, which makes a correlation vary 1.5 times as much.
    """
    table = np.column_stack([columns, other])
    ranks = np.zeros(table.shape)
    for row in table:  # These ranks are centred, and equal values share one.
        ranks += np.sign(table - row)
    ranks /= np.maximum(np.linalg.norm(ranks, axis=0), 1)
    return np.arctanh((ranks[:, -1] @ ranks[:, :-1]).clip(-0.999, 0.999)) * math.sqrt((len(other) - 3) / 1.5)
