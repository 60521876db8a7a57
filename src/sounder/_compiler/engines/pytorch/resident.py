"""An optimizer whose state stays on a device through an update. No step waits for the device to answer."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.engines.optimizer import Optimizer
from sounder._kernels import descent


class ResidentOptimizer:
    """Goes on from `optimizer`, on `weights` that are on the device already, until `put_back`."""

    def __init__(self, optimizer: Optimizer, weights: Tensor, upload: Callable[[np.ndarray], Tensor]) -> None:
        self._settings, self._ranges, self._weights = optimizer.descent, optimizer.ranges, weights
        self._first, self._second = upload(self._settings.first), upload(self._settings.second)
        self.target = upload(self._settings.target)
        self._count = upload(self._settings.counts).sum().double()
        self._totals = upload(np.zeros(3))

    def apply(self, gradient: Tensor, group: str, rate: float) -> None:
        """As `descent.descend`. The gradient is zero outside the group."""
        settings, ranges, taken = self._settings, self._ranges[group].tolist(), self._count
        squares = (gradient[a:b].square().sum().where(taken % period == 0, 0) for a, b, period in ranges)
        norm = sum(squares, gradient.new_zeros(())).sqrt()
        finite = norm.isfinite()
        self._count = taken + finite
        self._totals += torch.stack([finite, norm.where(finite, 0), ~finite])
        gradient = gradient * (settings.max_norm / (norm + descent.NORM_EPSILON)).clamp(max=1)
        for begin, end, period in ranges:
            g, weights, first, second, target = (
                x[begin:end] for x in (gradient, self._weights, self._first, self._second, self.target)
            )
            due, count = finite & (taken % period == 0), taken // period + 1
            if settings.rule == descent.ADAM:
                first.copy_(first.lerp(g, 1 - descent.BETA_1).where(due, first))
                second.copy_(second.lerp(g * g, 1 - descent.BETA_2).where(due, second))
                deviation = (second / (1 - descent.BETA_2**count)).sqrt()
                g = first / (1 - descent.BETA_1**count) / (deviation + settings.epsilon)
            elif settings.rule == descent.RMSPROP:
                second.copy_(second.lerp(g * g, 1 - descent.RMSPROP_DECAY).where(due, second))
                g = g / (second + settings.epsilon).sqrt()
            weights.copy_(((1 - rate * settings.weight_decay) * weights - rate * g).where(due, weights))
            if len(target):
                target.copy_(target.lerp(weights, settings.tau).where(due, target))

    def put_back(self) -> None:
        settings, totals = self._settings, self._totals.cpu().numpy()
        settings.first[:], settings.second[:] = self._first.cpu().numpy(), self._second.cpu().numpy()
        settings.target[:] = self.target.cpu().numpy()
        settings.counts[settings.slot] += int(totals[0])
        settings.totals[:] += totals
