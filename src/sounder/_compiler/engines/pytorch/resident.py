"""An optimizer whose state stays on a device through an update. No step waits for the device to answer."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.engines.optimizer import Optimizer
from sounder._kernels import muon
from sounder._kernels import optimizer as kernels


class ResidentOptimizer:
    """Goes on from `optimizer`, on `weights` that are on the device already, until `put_back`."""

    def __init__(self, optimizer: Optimizer, weights: Tensor, upload: Callable[[np.ndarray], Tensor]) -> None:
        self._optimizer, self._weights, self._upload = optimizer, weights, upload
        self._first, self._second = upload(optimizer.state.first), upload(optimizer.state.second)
        self._count = upload(optimizer.state.counts).sum().double()
        self._totals = upload(np.zeros(3))

    @functools.cached_property
    def target(self) -> Tensor:
        """The target network's weights. They go up when first needed, as an update may configure them first."""
        return self._upload(self._optimizer.state.target)

    def apply(self, gradient: Tensor, group: str, rate: float) -> None:
        """Take the step that `apply_gradient` would. The gradient is zero outside the group."""
        settings, taken = self._optimizer.state, self._count
        pieces = [
            (
                max(begin, first),
                first + rows * columns if rows else min(end, last),
                period,
                rate * scale,
                sparsity,
                rows,
            )
            for begin, end in self._optimizer.ranges[group].tolist()
            for (first, last, period), scale, sparsity, (rows, columns, _) in zip(
                *(
                    x.tolist()
                    for x in (settings.segments, settings.scales, settings.sparsities, settings.matrices)
                ),
                strict=True,
            )
            if first < end and begin < last
        ]
        squares = (gradient[a:b].square().sum().where(taken % period == 0, 0) for a, b, period, *_ in pieces)
        norm = sum(squares, gradient.new_zeros(())).sqrt()
        finite = norm.isfinite()
        self._count = taken + finite
        self._totals += torch.stack([finite, norm.where(finite, 0), ~finite])
        gradient = gradient * (settings.max_norm / (norm + kernels.NORM_EPSILON)).clamp(max=1)
        for begin, end, period, own_rate, sparsity, rows in pieces:
            g, weights, first, second, target = (
                x[begin:end] for x in (gradient, self._weights, self._first, self._second, self.target)
            )
            due, count = finite & (taken % period == 0), taken // period + 1
            if rows:
                first.copy_(first.lerp(g, 1 - muon.MOMENTUM).where(due, first))
                g = _orthogonalised(first.lerp(g, 1 - muon.MOMENTUM).view(rows, -1)).flatten()
            elif settings.rule == kernels.ADAM:
                first.copy_(first.lerp(g, 1 - kernels.BETA_1).where(due, first))
                second.copy_(second.lerp(g * g, 1 - kernels.BETA_2).where(due, second))
                deviation = (second / (1 - kernels.BETA_2**count)).sqrt()
                g = first / (1 - kernels.BETA_1**count) / (deviation + settings.epsilon)
            elif settings.rule == kernels.RMSPROP:
                second.copy_(second.lerp(g * g, 1 - kernels.RMSPROP_DECAY).where(due, second))
                g = g / (second + settings.epsilon).sqrt()
            moved = (1 - own_rate * settings.weight_decay) * weights - own_rate * g
            moved = torch.nn.functional.softshrink(moved, own_rate * sparsity) if sparsity else moved
            weights.copy_(moved.where(due, weights))
            if len(target):
                target.copy_(target.lerp(weights, settings.tau).where(due, target))

    def put_back(self) -> None:
        settings, totals = self._optimizer.state, self._totals.cpu().numpy()
        settings.first[:], settings.second[:] = self._first.cpu().numpy(), self._second.cpu().numpy()
        settings.target[:] = self.target.cpu().numpy()
        settings.counts[settings.slot] += int(totals[0])
        settings.totals[:] += totals


def _orthogonalised(x: Tensor) -> Tensor:
    """Return the step that `muon` makes of a momentum, at a rate of 1."""
    if len(x) > x.shape[1]:
        return _orthogonalised(x.T).T
    (a, b, c), x = muon.POLYNOMIAL, x / (x.norm() + muon.LEAST_NORM)
    for _ in range(muon.ITERATIONS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return muon.SIZE * x.shape[1] ** 0.5 * x
