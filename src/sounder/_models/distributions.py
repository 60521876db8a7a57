"""Distributions of actions, as graphs. `_kernels/sampling.py` draws from them, and says how a row is laid out."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from functools import cached_property
from typing import Self

import numpy as np

from sounder._compiler.operations.elementwise import (
    absolute,
    detach,
    equal,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    sqrt,
    tanh,
    where,
)
from sounder._compiler.operations.movement import columns, join, take
from sounder._compiler.operations.reductions import add_up, largest, spread
from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._models.inputs import masks as masks_of
from sounder._specs.actions import ActionLayout

IMPOSSIBLE = -1e30
"""The logit of a masked action: finite, so that 0 × log 0 is 0."""
_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_QUADRATURE_POINTS = 16


def _sum(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


class Categoricals:
    """The discrete parts of an action. Neighbours with equally many options are worked on together."""

    def __init__(self, layout: ActionLayout, outputs: Value, masks: Value) -> None:
        self._sizes = layout.sizes
        logits = maximum(columns(outputs, 0, layout.logits), IMPOSSIBLE)
        self._logits = where(masks, logits, IMPOSSIBLE) if masks.width else logits

    def _runs(self) -> Iterable[tuple[Value, int]]:
        offset = 0
        for size, run in itertools.groupby(self._sizes.tolist()):
            yield (logits := columns(self._logits, offset, size * len(list(run)))), size
            offset += logits.width

    def _chosen(self, options: Value, actions: Value) -> Value:
        choices = columns(actions, 0, len(self._sizes))
        first = self._sizes.cumsum() - self._sizes
        return add_up(take(options, choices + constant(first) if first.any() else choices, 1))

    @cached_property
    def log_probs(self) -> Value:
        parts = []
        for logits, size in self._runs():
            shifted = logits - spread(detach(largest(logits, size)), size)
            parts.append(shifted - spread(log(add_up(exp(shifted), size)), size))
        return join(*parts)

    def log_prob(self, actions: Value) -> Value:
        return self._chosen(self.log_probs, actions)

    def entropy(self) -> Value:
        return -add_up(exp(self.log_probs) * self.log_probs)

    def kl_from(self, old: Self) -> Value:
        return add_up(exp(old.log_probs) * (old.log_probs - self.log_probs))

    def q_value(self, actions: Value, options: Value | None = None) -> Value:
        """By the values of the `options`, or else by the logits. An action of several parts is worth their mean."""
        return self._chosen(options or self._logits, actions) / len(self._sizes)

    def expected_value(self, options: Value) -> Value:
        return add_up(exp(self.log_probs) * options) / len(self._sizes)

    @cached_property
    def greedy(self) -> Value:
        """The chance of each option, if each part takes its largest legal logit. Equals share it."""
        parts = []
        for logits, size in self._runs():
            best = equal(logits, spread(largest(logits, size), size))
            parts.append(best / spread(add_up(best, size), size))
        return join(*parts)

    def greedy_value(self, options: Value) -> Value:
        return add_up(self.greedy * options) / len(self._sizes)

    def mean_log_prob(self) -> Value:
        """Over the legal options."""
        legal = self._logits > IMPOSSIBLE
        return add_up(where(legal, self.log_probs, 0)) / maximum(add_up(legal), 1)

    def uniform_entropy(self) -> Value:
        """The most that the mask allows."""
        counts = (add_up(logits > IMPOSSIBLE, size) for logits, size in self._runs())
        return add_up(log(maximum(join(*counts), 1)))

    def best_value(self) -> Value:
        """The largest legal `q_value`. A part with no legal option is worth nothing."""
        best = join(*(largest(logits, size) for logits, size in self._runs()))
        return add_up(best * (best > IMPOSSIBLE)) / len(self._sizes)


class Gaussians:
    """The continuous parts of an action, on the scale where -1 to 1 spans their bounds."""

    def __init__(self, layout: ActionLayout, outputs: Value) -> None:
        self._first, count = len(layout.sizes), layout.continuous
        self._mean, self._log_std = (columns(outputs, layout.logits + k * count, count) for k in range(2))

    def log_prob(self, actions: Value) -> Value:
        return add_up(self._log_density(columns(actions, self._first, self._mean.width)))

    def _log_density(self, x: Value) -> Value:
        z = (x - self._mean) * exp(-self._log_std)
        return -0.5 * z * z - (self._log_std + _LOG_ROOT_TWO_PI)

    def entropy(self) -> Value:
        return add_up(self._log_std + (0.5 + _LOG_ROOT_TWO_PI))

    def kl_from(self, old: Self) -> Value:
        narrowing, shift = old._log_std - self._log_std, (self._mean - old._mean) * exp(-self._log_std)
        return add_up(0.5 * (exp(2 * narrowing) + shift * shift - 1) - narrowing)

    def moments(self) -> tuple[Value, Value]:
        """The means and the deviations."""
        return self._mean, exp(self._log_std)


def _log_slope(x: Value) -> Value:
    """log(1 - tanh² x), in a form that does not overflow."""
    distance = absolute(x)
    return 2 * (math.log(2) - distance - log1p(exp(-2 * distance)))


class Squashed(Gaussians):
    """The tanh of a Gaussian. Its entropy and moments have no closed form, and come from Gauss-Hermite quadrature."""

    def _log_density(self, x: Value) -> Value:
        above, below = log1p(x), log1p(-x)
        return super()._log_density(0.5 * (above - below)) - (above + below)

    def entropy(self) -> Value:
        return super().entropy() + add_up(self._expectation(_log_slope(self._points)))

    def draw(self, noise: Value) -> tuple[Value, Value]:
        """An action that is differentiable in the outputs, from standard normal noise; and its log density."""
        point = self._mean + exp(self._log_std) * noise
        return tanh(point), -add_up(
            0.5 * noise * noise + self._log_std + _LOG_ROOT_TWO_PI + _log_slope(point)
        )

    def moments(self) -> tuple[Value, Value]:
        mean = self._expectation(tanh(self._points))
        error = tanh(self._points) - spread(mean, _QUADRATURE_POINTS)
        return mean, sqrt(self._expectation(error * error))

    @cached_property
    def _quadrature(self) -> list[Value]:
        points, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_POINTS)
        return [constant(np.tile(each, self._mean.width)) for each in (points, weights / weights.sum())]

    @property
    def _points(self) -> Value:
        mean, deviation = (spread(each, _QUADRATURE_POINTS) for each in super().moments())
        return mean + deviation * self._quadrature[0]

    def _expectation(self, at_points: Value) -> Value:
        return add_up(at_points * self._quadrature[1], _QUADRATURE_POINTS)


def _log_gamma(x: Value) -> Value:
    """Stirling's series at `x + 3`, for an `x` of at least 1."""
    z = x + 3
    series = (1 / 12 - (1 / 360 - 1 / 1260 / (z * z)) / (z * z)) / z
    return (z - 0.5) * log(z) - z + _LOG_ROOT_TWO_PI + series - log(x * (x + 1)) - log(x + 2)


def _digamma(x: Value) -> Value:
    """The derivative of `_log_gamma`."""
    z = x + 3
    series = (1 / 12 - (1 / 120 - 1 / 252 / (z * z)) / (z * z)) / (z * z)
    return log(z) - 0.5 / z - series - 1 / x - 1 / (x + 1) - 1 / (x + 2)


class Betas(Gaussians):
    """Its mode is the tanh of the network's mean, and `α + β - 2` is one over the network's variance."""

    def __init__(self, layout: ActionLayout, outputs: Value) -> None:
        super().__init__(layout, outputs)
        half, lean = 0.5 * exp(-2 * self._log_std), 1 - 2 / (1 + exp(2 * minimum(self._mean, 10)))
        self._alpha, self._beta = 1 + half * (1 + lean), 1 + half * (1 - lean)
        self._log_normaliser = (
            _log_gamma(self._alpha) + _log_gamma(self._beta) - _log_gamma(self._alpha + self._beta)
        )

    def _log_kernel(self, log_above: Value, log_below: Value) -> Value:
        """The log density, given the logarithms of the shares of the range on either side of a point."""
        return (
            (self._alpha - 1) * log_above + (self._beta - 1) * log_below - self._log_normaliser - math.log(2)
        )

    def _log_density(self, x: Value) -> Value:
        return self._log_kernel(log1p(x) - math.log(2), log1p(-x) - math.log(2))

    def _cross_entropy(self, old: Self) -> Value:
        whole = _digamma(old._alpha + old._beta)
        return -add_up(self._log_kernel(_digamma(old._alpha) - whole, _digamma(old._beta) - whole))

    def entropy(self) -> Value:
        return self._cross_entropy(self)

    def kl_from(self, old: Self) -> Value:
        return self._cross_entropy(old) - old.entropy()

    def moments(self) -> tuple[Value, Value]:
        whole = self._alpha + self._beta
        return (self._alpha - self._beta) / whole, 2 * sqrt(self._alpha * self._beta / (whole + 1)) / whole


_CONTINUOUS = {"gaussian": Gaussians, "squashed": Squashed, "beta": Betas}


class Distribution:
    """Independent `discrete` and `continuous` parts, either of which may be None. Each method gives one column."""

    def __init__(self, layout: ActionLayout, kind: str, outputs: Value, masks: Value) -> None:
        self.discrete = Categoricals(layout, outputs, masks) if layout.logits else None
        self.continuous = _CONTINUOUS[kind](layout, outputs) if layout.continuous else None
        self._parts: list = [part for part in (self.discrete, self.continuous) if part]

    def log_prob(self, actions: Value) -> Value:
        return _sum(part.log_prob(actions) for part in self._parts)

    def entropy(self) -> Value:
        return _sum(part.entropy() for part in self._parts)

    def kl_from(self, old: "Distribution") -> Value:
        """KL(old ‖ self)."""
        return _sum(now.kl_from(was) for now, was in zip(self._parts, old._parts, strict=True))


def policy_of(architecture: Architecture, outputs: Value) -> Distribution:
    interface = architecture.interface
    return Distribution(interface.actions, architecture.distribution, outputs, masks_of(interface))
