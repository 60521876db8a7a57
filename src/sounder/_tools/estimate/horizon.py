"""For how long episodes may last, as far as a log's own episodes show it."""

from typing import NamedTuple

import numpy as np

from sounder._data.dataset import Dataset
from sounder.errors import ConfigError

_MOST_STEPS = 5000
"""Values reach one step further with each iteration, so the time of a fit grows with the horizon."""
_HORIZONS_THAT_COUNT = 10
"""After so many times `1 / (1 - gamma)` steps, a reward counts for next to nothing."""
_NEARLY_ALL, _BEYOND, _ENOUGH_STEPS = 0.8, 4, 500


class Horizon(NamedTuple):
    limits: np.ndarray
    """An episode is cut short after so many steps. If the log has several such numbers, each is as likely."""
    is_known: bool = True
    """Otherwise no episode reached a limit, and `limits` is several times the longest."""
    clock: int | None = None
    """Nearly all episodes last just so many steps, so what happens may depend on the time, as a final reward does."""

    @property
    def longest(self) -> int:
        return int(self.limits.max())

    @property
    def is_the_clock(self) -> bool:
        return self.clock == self.longest


def horizon_of(data: Dataset, gamma: float, max_steps: int | None) -> Horizon:
    horizon = _shown_by(data) if max_steps is None else _given(data, max_steps)
    if gamma < 1 and (counted := int(_HORIZONS_THAT_COUNT / (1 - gamma))) < horizon.longest:
        horizon = Horizon(horizon.limits.clip(max=counted), clock=horizon.clock)
    if not horizon.is_known:
        horizon = horizon._replace(limits=horizon.limits.clip(max=max(_MOST_STEPS, data._steps.spans.max())))
    if horizon.longest > _MOST_STEPS:
        raise ConfigError(
            f"Episodes last up to {horizon.longest:,} steps, and estimate looks at most {_MOST_STEPS:,} ahead. Ask for "
            "the return of their first steps with max_steps=, or for a discounted one with gamma=0.99."
        )
    return horizon


def _given(data: Dataset, max_steps: int) -> Horizon:
    """Under a clock, later steps are left out if the earlier ones are enough, since they may obey other rules."""
    if (clock := _shown_by(data).clock) is None or max_steps <= clock:
        is_enough = clock and data.episodes * max_steps >= _ENOUGH_STEPS
        return Horizon(np.array([max_steps]), clock=max_steps if is_enough else clock)
    if data._steps.terminated[data._steps.spans == clock].any():
        return Horizon(np.array([clock]), clock=clock)
    return Horizon(np.array([max_steps]))


def _shown_by(data: Dataset) -> Horizon:
    steps, lengths = data._steps, data._steps.spans[data._steps.opens]
    longest, is_cut = int(lengths.max()), ~steps.terminated[np.append(steps.opens[1:], True)]
    is_longest, in_longest = (
        lengths == longest,
        steps.lengths[(steps.times >= 0) & (steps.spans == longest)].sum(),
    )
    is_a_limit = is_cut[is_longest].any()
    is_usual = in_longest > longest and in_longest >= _NEARLY_ALL * len(data)
    if is_usual and (is_a_limit or is_longest.mean() >= _NEARLY_ALL):
        return Horizon(np.array([longest]), clock=longest)
    if is_cut.mean() >= 0.5 and lengths[is_cut & is_longest].sum() < lengths[is_cut].sum() / 2:
        return Horizon(lengths[is_cut])
    return (
        Horizon(np.array([longest])) if is_a_limit else Horizon(np.array([_BEYOND * longest]), is_known=False)
    )
