"""The mathematics, shared by every network: sampling from logits, advantages, the gradient and Adam."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sounder._search.spaces import Space

# Finite, so that probability × log-probability is 0 and not NaN. A network's own -inf ranks above an option
# that does not exist, so whatever it returns, a choice is in the space.
_UNLIKELY, _CLOSED = -1e20, -1e30
_BASELINE_DECAY = 0.8
_HUGE, _FEWEST_IN_EARNEST = 1e3, 2
_MOMENTUM, _SQUARE_DECAY, _EPSILON = 0.5, 0.99, 1e-8


def log_softmax(logits: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    logits = np.where(allowed, np.maximum(logits, _UNLIKELY), _CLOSED)
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def pick(logits: np.ndarray, allowed: np.ndarray, uniforms: np.ndarray | None) -> np.ndarray:
    """An option from `[..., option]` logits for each of `[...]` uniforms; the likeliest if there are none."""
    log_probabilities = log_softmax(logits, allowed)
    if uniforms is None:
        return log_probabilities.argmax(axis=-1)
    cumulative = np.exp(log_probabilities).cumsum(axis=-1)
    return (cumulative <= uniforms[..., None] * cumulative[..., -1:]).sum(axis=-1)


def pick_in_turn(
    space: Space, logits_at: Callable[[int, np.ndarray], np.ndarray], uniforms: np.ndarray | None
) -> np.ndarray:
    """`[sample, position]` choices, one position at a time.

    `logits_at(position, previous)` gives `[sample or 1, option]` logits after the options `[sample]`, which
    at the first position are `space.width`.
    """
    count = 1 if uniforms is None else len(uniforms)
    rows = np.empty((count, space.length), np.int64)
    unused = np.ones((count, space.width), bool)
    previous = np.full(count, space.width)
    for position in range(space.length):
        allowed = unused if space.distinct else space.exists[position]
        previous = pick(
            logits_at(position, previous), allowed, None if uniforms is None else uniforms[:, position]
        )
        rows[:, position] = previous
        unused[np.arange(count), previous] = False
    return rows


def pick_from_table(space: Space, logits: np.ndarray, uniforms: np.ndarray | None) -> np.ndarray:
    """`[sample, position]` choices from `[1, position, option]` logits that no earlier option changes."""
    if space.distinct:
        return pick_in_turn(space, lambda position, previous: logits[:, position], uniforms)
    return pick(logits, space.exists, uniforms)


def previous_options(space: Space, rows: np.ndarray) -> np.ndarray:
    """What `pick_in_turn` passed as `previous` at each position of these choices."""
    return np.column_stack([np.full(len(rows), space.width), rows[:, :-1]])


def logit_gradient(
    logits: np.ndarray, allowed: np.ndarray, rows: np.ndarray, advantages: np.ndarray, entropy_weight: float
) -> tuple[np.ndarray, float]:
    """The gradient of `mean(advantage × log π(choice) + entropy_weight × entropy)`, and the mean entropy.

    `logits` and the gradient are `[sample or 1, position, option]`, `rows` `[sample, position]` and
    `advantages` `[sample]`. A choice's entropy is the sum over its positions.
    """
    log_probabilities = log_softmax(logits, allowed)
    probabilities = np.exp(log_probabilities)
    entropies = -(probabilities * log_probabilities).sum(axis=-1, keepdims=True)
    taken = rows[..., None] == np.arange(logits.shape[-1])
    gradient = advantages[:, None, None] * (taken - probabilities)
    gradient -= entropy_weight * probabilities * (log_probabilities + entropies)
    if len(logits) == 1:
        gradient = gradient.sum(axis=0, keepdims=True)
    return gradient / len(rows), float(entropies.sum(axis=1).mean())


def _root_mean_square(values: np.ndarray) -> float:
    """Without squaring, which overflows or vanishes for scores of an extreme scale."""
    return float(np.hypot.reduce(values, initial=0.0) / np.sqrt(len(values)))


def _lowest_in_earnest(scores: np.ndarray) -> float:
    """Return the score below which there are only penalties so huge that they would drown all other differences."""
    ranked = np.unique(scores[~np.isnan(scores)])[::-1]
    for count in range(_FEWEST_IN_EARNEST, len(ranked)):
        highest, lowest = ranked[0], ranked[count - 1]
        if lowest / _HUGE - ranked[count] / _HUGE > max(abs(highest), abs(lowest)):
            return float(lowest)
    return -np.inf


@dataclass
class Baseline:
    """Turns scores into advantages that do not depend on their scale or offset."""

    moving: bool
    mean: float | None = None
    spread: float = 0.0

    def advantages(self, scores: np.ndarray) -> np.ndarray:
        """`[sample]` advantages for `[sample]` scores, higher being better and NaN a failed evaluation."""
        advantages = np.zeros(len(scores))
        failed = np.isnan(scores) | (scores < _lowest_in_earnest(scores))
        if not failed.all():
            advantages[~failed] = self._standardise(scores[~failed])
            # A failure counts as the worst of its batch, so that choices which cannot run die out.
            penalties = failed * min(advantages.min(), -1.0)
            advantages += penalties - penalties.mean()
        return advantages

    def _standardise(self, scores: np.ndarray) -> np.ndarray:
        # Measured from one of them, equal scores differ by exactly 0 and not by a rounding error.
        offsets = scores - scores[0]
        mean = float(scores[0] + offsets.mean())
        if self.mean is None:
            # A score less the mean of the others is n / (n - 1) times the score less the mean of all.
            excess = (offsets - offsets.mean()) * len(scores) / max(len(scores) - 1, 1)
            spread = _root_mean_square(excess)
        else:
            excess = scores - self.mean
            spread = self.spread + (1 - _BASELINE_DECAY) * (_root_mean_square(excess) - self.spread)
            mean = self.mean + (1 - _BASELINE_DECAY) * (mean - self.mean)
        if self.moving:
            self.mean, self.spread = mean, spread
        return excess / spread if spread else excess


class Adam:
    """Adam on one flat vector, with short memories: a search has tens of updates, not millions."""

    def __init__(self, size: int) -> None:
        self.moments = np.zeros((2, size))

    def direction(self, gradient: np.ndarray, step: int) -> np.ndarray:
        """The change for a learning rate of 1. The first `step` is 1."""
        mean, square = self.moments
        mean += (1 - _MOMENTUM) * (gradient - mean)
        square += (1 - _SQUARE_DECAY) * (gradient**2 - square)
        return mean / (1 - _MOMENTUM**step) / (np.sqrt(square / (1 - _SQUARE_DECAY**step)) + _EPSILON)
