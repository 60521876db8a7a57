"""Warnings about a log that seems to have been recorded in other terms than the environment's."""

import math
import warnings

import numpy as np
from gymnasium import spaces

from sounder._data.batch import Batch
from sounder._data.dataset import Dataset
from sounder._data.episodes import within_bounds
from sounder._specs.interface import Interface
from sounder._specs.observations import ObservationLayout

_MANY_OBSERVATIONS, _MANY_ACTIONS, _SLACK = 0.1, 0.4, 1e-3
_STEPS_TO_LOOK_AT, _STEPS_TO_COMPARE = 100_000, 500
_RAW = "If they were recorded normalised or in other units, pass them as the environment gives them."


class Doubts:
    """Making one warns of what the spaces show. `examples` are observations from the environment, as rows."""

    def __init__(self, data: Dataset, interface: Interface, examples: np.ndarray) -> None:
        layout, every = interface.observations, math.ceil(len(data) / _STEPS_TO_LOOK_AT)
        seen, done, has_masks = [], [], False
        for episodes in data._encoded(interface):
            seen.append(episodes.features[::every, : layout.fixed_features].copy())
            done.append(episodes.actions[::every].copy())
            has_masks = episodes.masks is not None
        features, actions = np.concatenate(seen), np.concatenate(done)
        share, name = _outside(features, layout)
        is_outside = share > _MANY_OBSERVATIONS and not _outside(examples, layout)[0]
        if is_outside:
            _warn(f"In {share:.0%} of the logged steps, {name} is outside its space. {_RAW}")
        beyond = (np.abs(actions - within_bounds(actions, interface.actions)) > _SLACK).mean(0).max()
        if beyond > _MANY_ACTIONS:
            _warn(
                f"{beyond:.0%} of the logged actions are beyond {interface.actions.space}, and count as its "
                "bounds. If they were recorded in other units, pass them as the environment takes them."
            )
        if interface.offers_masks and not has_masks:
            _warn(
                "The environment has action masks and the log has none, so the agent cannot tell an "
                "action that was forbidden from one that was passed over. Give it `action_masks` or `infos`."
            )
        self._varying = np.flatnonzero(features.std(0) > 0)
        is_standard = len(self._varying) and _is_near_standard(features[:, self._varying], 0.2, 1.2)
        self._played: list[np.ndarray] | None = [] if is_standard and not is_outside else None
        """The agent's first observations, for as long as they are wanted."""

    def compare_with(self, batch: Batch) -> None:
        """Warn if the log looks standardised, and what the agent sees is far from that."""
        if self._played is None:
            return
        self._played.append(batch.features[:-1][batch.valid[:-1]][:, self._varying])
        if sum(map(len, self._played)) >= _STEPS_TO_COMPARE:
            if not _is_near_standard(np.concatenate(self._played), 2, 3):
                _warn(
                    f"The logged observations have mean 0 and deviation 1, unlike the environment's. {_RAW}"
                )
            self._played = None


def _is_near_standard(rows: np.ndarray, offset: float, factor: float) -> bool:
    deviation = rows.std(0)
    return bool(((np.abs(rows.mean(0)) < offset) & (deviation < factor) & (deviation * factor > 1)).all())


def _outside(rows: np.ndarray, layout: ObservationLayout) -> tuple[float, str]:
    """Return the largest share of rows in which one part is outside its bounds, and that part's name."""
    shares = [(0.0, "")]
    for leaf in layout.own:
        if isinstance(leaf.space, spaces.Box) and not leaf.in_pixels:
            values = rows[:, leaf.columns] + (0 if leaf.offset is None else leaf.offset)
            low, high = (
                np.transpose(bound, leaf.order or range(bound.ndim)).ravel()
                for bound in (leaf.space.low, leaf.space.high)
            )
            slack = _SLACK * np.abs(values)
            shares.append(
                (float(((values + slack < low) | (values - slack > high)).any(1).mean()), leaf.name)
            )
    return max(shares)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
