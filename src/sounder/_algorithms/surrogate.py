"""TRPO's objective and constraint on one batch, with their derivatives by autograd."""

import numpy as np
import torch
from torch import Tensor

from sounder._algorithms.learner import Learner, sequences
from sounder._data.batch import Batch
from sounder._models.autograd import AutogradNetwork
from sounder._models.autograd_loss import Distribution, mean_loss
from sounder._networks.loss import Loss


class Surrogate:
    """`gradient` is that of the surrogate loss at the weights which collected the batch."""

    def __init__(self, learner: Learner, batch: Batch, entropy: float) -> None:
        self._network: AutogradNetwork = learner._network.on_autograd()
        self._learner, self._batch, self._loss = learner, batch, Loss("ratio", entropy=entropy, value=0.0)
        self._start = self._network.weights.copy()
        with torch.enable_grad():
            loss, kl, terms = self._measure()
            self._network.store_gradient(loss, retain_graph=True)
            trainable = self._network.trainable
            slopes = torch.autograd.grad(kl, list(trainable.values()), create_graph=True, allow_unused=True)
        self._kl_slopes = {
            name: slope for name, slope in zip(trainable, slopes, strict=True) if slope is not None
        }
        self._first_loss = float(loss.detach())
        # An extra loss may reach the critic, which has no curvature here and is trained separately.
        for name, view in batch.architecture.layout.views(self._network.gradient).items():
            view *= name in self._kl_slopes
        self.gradient = self._network.gradient.copy()
        learner.log("first_ratio_error", float(terms["ratio_error"].mean()))
        learner.log("entropy", float(terms["entropy"].detach().mean()))

    def fisher_product(self, vector: np.ndarray) -> np.ndarray:
        """The Hessian of the mean KL, times a vector."""
        parts, device = self._batch.architecture.layout.views(vector), self._network.device
        with torch.enable_grad():
            along = [
                (slope * torch.from_numpy(parts[n]).to(device)).sum() for n, slope in self._kl_slopes.items()
            ]
            self._network.store_gradient(torch.stack(along).sum(), retain_graph=True)
        return self._network.gradient.copy()

    def try_step(self, step: np.ndarray, max_kl: float) -> bool:
        """Keep the step if it lowers the loss and stays in the trust region; otherwise restore the weights."""
        accepted = False
        try:
            self._network.weights[:] = self._start + step
            with torch.no_grad():
                loss, kl, _ = self._measure()
            accepted = float(loss) < self._first_loss and float(kl) <= max_kl
        finally:
            if not accepted:
                self._network.weights[:] = self._start
        if accepted:
            self._learner.log("kl", float(kl))
            self._learner.log("policy_loss", float(loss))
        return accepted

    def _measure(self) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        batch, layout = self._batch, self._batch.architecture.interface.actions
        rows, steps = self._network.replay(batch, *sequences(batch, batch.steps))
        loss, terms = mean_loss(layout, self._loss, steps._replace(values=steps.values.detach()))
        old, new = (
            Distribution(layout, outputs, steps.masks) for outputs in (steps.old_outputs, steps.outputs)
        )
        return self._network.with_extra_loss(loss, batch, rows, steps), new.kl_from(old).mean(), terms
