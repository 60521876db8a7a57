"""Running statistics of observations and rewards, and the frozen scaling that networks apply."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from gymnasium import spaces

from sounder._data.batch import Batch, as_table
from sounder._kernels.statistics import add_moments
from sounder._specs.observations import ObservationLayout
from sounder._workers.block import Block

LIMIT = 10.0
"""Normalised inputs are clipped to this many deviations."""
_IMAGE_DEVIATIONS = 2  # Most pixels seldom change, so those that do are far out.
_STEP_COUNT_SCALE = 0.01
_SHARE_OF_THE_MEAN = 0.1
_LEAST_SPREAD = 1e-37  # Its inverse still fits in float32.
_ROUNDING = 1e-12
"""Items have not varied if their variance is this small a share of their mean square."""
_OUTWEIGHED = 50
"""Past rewards are forgotten when their spread is this many times that of a whole stretch of later ones."""
_FIRST_STRETCH, _EPISODES_IN_A_STRETCH, _PATIENCE = 4096, 8, 16
"""A stretch has these steps and episodes at least, or else so many times the steps."""


@dataclass
class Moments:
    """Count, mean and summed squared deviations of the features, the pixels, and the discounted reward.

    `recent` has the discounted reward alone, over the stretch that `forget_outliers` last began.
    """

    count: int
    mean: np.ndarray
    squares: np.ndarray
    episodes: int = 0
    recent: "Moments | None" = None
    shortest_stretch: int = _FIRST_STRETCH

    @classmethod
    def empty(cls, inputs: int) -> "Moments":
        return cls(0, np.zeros(inputs + 1), np.zeros(inputs + 1))

    def add(self, batch: Batch) -> None:
        valid, features = batch.valid[:-1].ravel(), batch.features.shape[2]
        add_moments(
            as_table(batch.features), valid, self.count, self.mean[:features], self.squares[:features]
        )
        if batch.pixels.size:
            add_moments(
                as_table(batch.pixels), valid, self.count, self.mean[features:-1], self.squares[features:-1]
            )
        discounted, episodes = as_table(batch.discounted), int(np.count_nonzero(batch.episode_lengths))
        for own in (self, self.recent) if self.recent else (self,):
            own.count = add_moments(discounted, valid, own.count, own.mean[-1:], own.squares[-1:])
            own.episodes += episodes

    def moved(self, before: ObservationLayout, after: ObservationLayout) -> "Moments":
        """Return them for other capacities. The slots that are dropped are added to the first, so no item is lost."""
        mean, squares = before.moved(self.mean, after), before.moved(self.squares, after)
        for old, new in zip(before.lists, after.lists, strict=True):
            if new.capacity < old.capacity:
                pooled = [0, *range(new.capacity, old.capacity)]
                means, total = old.slots(self.mean)[pooled], old.slots(self.squares)[pooled].sum(0)
                new.slots(mean)[0] = means.sum(0)
                new.slots(squares)[0] = total + self.count * ((means**2).sum(0) - means.sum(0) ** 2)
        return replace(self, mean=mean, squares=squares, recent=copy.deepcopy(self.recent))

    def merge(self, other: "Moments") -> None:
        if other.count:
            total, delta = self.count + other.count, other.mean - self.mean
            self.squares += other.squares + delta * delta * (self.count * other.count / total)
            self.mean += delta * (other.count / total)
            self.count, self.episodes = total, self.episodes + other.episodes
            if self.recent:
                self.recent.merge(Moments(other.count, other.mean[-1:], other.squares[-1:], other.episodes))

    @property
    def reward_spread(self) -> float:
        """The discounted sum's deviation. A tenth of its mean is added, for constant rewards."""
        return math.sqrt(self.squares[-1] / max(self.count, 1) + (_SHARE_OF_THE_MEAN * self.mean[-1]) ** 2)

    def set_reward_spread(self, spread: float, mean: float) -> None:
        """Make it so, for discounted sums whose mean is as near to this one as that spread allows."""
        self.mean[-1] = np.clip(mean, -spread / _SHARE_OF_THE_MEAN, spread / _SHARE_OF_THE_MEAN)
        self.squares[-1] = self.count * max(spread**2 - (_SHARE_OF_THE_MEAN * self.mean[-1]) ** 2, 0)

    def forget_outliers(self) -> None:
        """Keep one huge reward from dwarfing all others for the rest of the run.

        Each time that happens, stretches get longer, so that a huge reward which recurs is soon in them all.
        """
        if recent := self.recent:
            patience = _PATIENCE if recent.episodes < _EPISODES_IN_A_STRETCH else 1
            if recent.count < max(patience * self.shortest_stretch, self.count / 10):
                return
            if 0 < _OUTWEIGHED * recent.reward_spread < self.reward_spread:
                self.mean[-1] = recent.mean[0]
                self.squares[-1] = recent.squares[0] * self.count / recent.count
                self.shortest_stretch = 2 * recent.count
        self.recent = Moments.empty(0)


class Scaling:
    """Networks read `clip((x - mean) * scale)` of the features and pixels; rewards are multiplied by `reward`.

    All the slots of a list have the same mean and scale, which are those of the items that were present.
    """

    def __init__(
        self, observations: ObservationLayout, feedback: int, normalise: bool, statistics: int = 0
    ) -> None:
        """The scaling before any data: pixels to 0..1, and the rest nearly as it is.

        The block also has room for the running `statistics` of the user's module, if that has any.
        """
        self.normalise = normalise
        self.limit = np.array([LIMIT if normalise else math.inf], np.float32)
        features = observations.features + feedback
        inputs = ((features + observations.pixels,), np.float32)
        own = {"statistics": ((statistics,), np.float64)} if statistics else {}
        self.block = Block({"mean": inputs, "scale": inputs, "reward": ((1,), np.float32), **own})
        self.scale[:features], self.scale[features:], self.reward[:] = 1, 1 / 255, 1
        if feedback:
            self.scale[features - 1] = _STEP_COUNT_SCALE
        self._images: list[slice] = []
        self._fitted = np.zeros(len(self.mean), bool)  # One-hot and binary inputs are left alone.
        self._fitted[features - min(feedback, 2) : features] = True
        for leaf in observations.leaves:
            shift = features * leaf.in_pixels
            columns = slice(leaf.columns.start + shift, leaf.columns.stop + shift)
            self._fitted[columns] = isinstance(leaf.space, spaces.Box)
            if leaf.image:
                self._images.append(columns)
        self._observations = observations
        for each in observations.lists:
            for leaf in each.leaves:
                each.slots(self._fitted)[:, leaf.columns] = isinstance(leaf.space, spaces.Box)

    @property
    def mean(self) -> np.ndarray:
        return self.block.arrays["mean"]

    @property
    def scale(self) -> np.ndarray:
        return self.block.arrays["scale"]

    @property
    def reward(self) -> np.ndarray:
        return self.block.arrays["reward"]

    def to_saved(self) -> dict[str, np.ndarray]:
        """Return its arrays with one slot for each list, so that a scaling of any capacities can `restore` them."""
        _, columns = np.unique(self._observations.distinct_columns(len(self.mean)), return_index=True)
        return self.block.arrays | {"mean": self.mean[columns], "scale": self.scale[columns]}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take those of its arrays that are among these, which are as `to_saved` gives them."""
        places = self._observations.distinct_columns(len(self.mean))
        for name, array in self.block.arrays.items():
            if name in ("mean", "scale"):
                array[:] = arrays[name].reshape(places.max(initial=-1) + 1)[places]
            elif name in arrays:
                array[:] = arrays[name]

    def centre_on(self, features_then_pixels: np.ndarray, features: int) -> None:
        """Until there are statistics, one observation is a better centre than zero."""
        if self.normalise:
            feedback = np.zeros(len(self.mean) - len(features_then_pixels))
            centre = np.insert(features_then_pixels, features, feedback)
            for each in self._observations.lists:
                each.slots(centre)[:] = each.slots(centre).sum(0) / max(centre[each.count], 1)
            self.mean[:] = centre * self._fitted

    def fit_inputs(self, moments: Moments) -> None:
        if self.normalise and moments.count > 1:
            mean, variance = moments.mean[:-1].copy(), moments.squares[:-1] / moments.count
            for each in self._observations.lists:
                # Padding is zero, so the slots' sums are those of the items that were there.
                items, means, variances = mean[each.count] or 1, each.slots(mean), each.slots(variance)
                square = (variances + means**2).sum(0) / items
                means[:] = means.sum(0) / items
                spread = square - means[0] ** 2
                variances[:] = np.where(spread > _ROUNDING * square, spread, 0)
            for columns in self._images:
                # A pixel's own variance keeps a score or a flicker from drowning a small moving thing.
                # The image's keeps a pixel that has hardly changed from being magnified without limit.
                variance[columns] = (variance[columns] + variance[columns].mean()) * _IMAGE_DEVIATIONS**2
            np.copyto(self.mean, mean, where=self._fitted)
            # What has never varied keeps its scale, so that its first change is not taken for an outlier.
            varied = self._fitted & (variance > _LEAST_SPREAD**2)
            np.copyto(self.scale, 1 / np.sqrt(variance + _LEAST_SPREAD**2), where=varied)

    def fit_rewards(self, moments: Moments) -> None:
        moments.forget_outliers()
        spread = moments.reward_spread
        self.reward[0] = 1 / spread if spread > _LEAST_SPREAD else 1
