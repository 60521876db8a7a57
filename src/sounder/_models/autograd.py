"""Any network on PyTorch autograd."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._data.batch import Batch, flat
from sounder._data.normaliser import Scaling
from sounder._kernels.records import SAMPLE_COUNT, STATISTICS
from sounder._kernels.statistics import gather_normalised
from sounder._models import modules
from sounder._models.architecture import Architecture
from sounder._models.autograd_loss import Steps, mean_loss
from sounder._models.loss_context import LossContext
from sounder._models.network import Network
from sounder._networks.loss import Loss
from sounder.errors import ConfigError

_PREDICTED_AT_ONCE = 256


def check_device(device: str) -> None:
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ConfigError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"device={device!r}, but PyTorch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            "Use device='cpu', or a CUDA build of PyTorch on a machine with a GPU."
        )


class AutogradNetwork(Network):
    """On a GPU the flat vector stays in main memory: weights are copied up and gradients down at each pass."""

    def __init__(
        self,
        architecture: Architecture,
        weights: np.ndarray,
        scaling: Scaling,
        device: str = "cpu",
        extra_loss: Callable[[LossContext], Any] | None = None,
    ) -> None:
        super().__init__(architecture, weights, scaling)
        self.device, self._extra_loss = torch.device(device), extra_loss
        self.module = modules.bind(architecture, weights)
        self._at_home = [parameter.data for parameter in self.module.parameters()]
        self.module.to(self.device)
        self.trainable = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        self._gradients = {
            n: torch.from_numpy(view) for n, view in architecture.layout.views(self.gradient).items()
        }
        self._policy_parameters: list[str] | None = None

    def on_autograd(self) -> "AutogradNetwork":
        return self

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _inputs(self, batch: Batch, picks: np.ndarray) -> Iterator[Tensor]:
        features, scaling = self.architecture.features, self.scaling
        for store, columns in ((batch.features, slice(features)), (batch.pixels, slice(features, None))):
            inputs = torch.empty(len(picks), store.shape[2], dtype=torch.float32)
            mean, scale = scaling.mean[columns], scaling.scale[columns]
            gather_normalised(flat(store), picks, mean, scale, scaling.limit, inputs.numpy())
            yield inputs.to(self.device)

    def _forward(
        self, batch: Batch, rows: np.ndarray, length: int
    ) -> tuple[np.ndarray, Tensor, Tensor, Tensor]:
        """The row of each step, and the module's results for them."""
        if self.device.type != "cpu":
            for parameter, source in zip(self.module.parameters(), self._at_home, strict=True):
                parameter.data.copy_(source)
        picks = (rows + batch.envs * np.arange(length)[:, None]).ravel()
        state, starts = batch.inputs.states[rows], batch.inputs.starts[picks].reshape(length, -1)
        return picks, *self.module(*self._inputs(batch, picks), self._tensor(state), self._tensor(starts))

    def _predict(
        self,
        batch: Batch,
        rows: np.ndarray,
        length: int,
        outputs: np.ndarray,
        values: np.ndarray,
        states: np.ndarray,
    ) -> None:
        chunk = max(16, _PREDICTED_AT_ONCE // length)
        with torch.no_grad():
            for begin in range(0, len(rows), chunk):
                part = slice(begin, begin + chunk)
                picks, *results = self._forward(batch, rows[part], length)
                outputs[picks], values[picks], states[part] = (
                    result.detach().cpu().numpy() for result in results
                )

    def replay(self, batch: Batch, rows: np.ndarray, length: int) -> tuple[np.ndarray, Steps]:
        """The rows of the valid steps among these sequences, and a differentiable pass over them."""
        picks, outputs, values, _ = self._forward(batch, rows, length)
        if not (valid := batch.samples.valid[picks]).all():
            picks, outputs, values = picks[valid], outputs[self._tensor(valid)], values[self._tensor(valid)]
        recorded = batch.samples[1:-1]
        return picks, Steps(outputs, values, *(self._tensor(array[picks]) for array in recorded))

    def store_gradient(self, total: Tensor, **options: Any) -> None:
        """Set `gradient` to that of a scalar."""
        if not total.requires_grad:
            self.gradient[:] = 0
            return
        gradients = torch.autograd.grad(total, list(self.trainable.values()), allow_unused=True, **options)
        for name, gradient in zip(self.trainable, gradients, strict=True):
            if gradient is None:
                self._gradients[name].zero_()
            else:
                self._gradients[name].copy_(gradient.to_dense())

    def differentiate(self, batch: Batch, loss: Loss, rows: np.ndarray, length: int, sums: np.ndarray) -> int:
        with torch.enable_grad():
            picks, steps = self.replay(batch, rows, length)
            if not len(picks):
                self.gradient[:] = 0
                return 0
            total, terms = mean_loss(self._actions, loss, steps)
            total = self.with_extra_loss(total, batch, picks, steps)
            self.store_gradient(total)
        if loss.policy is None:
            self._protect_policy(batch, rows, length)
        sums[SAMPLE_COUNT] += len(picks)
        for name, term in terms.items():
            sums[STATISTICS.index(name)] += float(term.detach().sum())
        return len(picks)

    def with_extra_loss(self, total: Tensor, batch: Batch, picks: np.ndarray, steps: Steps) -> Tensor:
        if self._extra_loss is None:
            return total
        context = LossContext(batch, picks, steps, self.module, lambda: self._inputs(batch, picks), self.log)
        extra = self._extra_loss(context)
        if extra is None:
            return total
        if not isinstance(extra, Tensor | float | int) or torch.as_tensor(extra).numel() != 1:
            raise ConfigError(f"extra_loss must return one number as a tensor, or None, not {extra!r:.80}.")
        return (total + extra).reshape(())

    def _protect_policy(self, batch: Batch, rows: np.ndarray, length: int) -> None:
        """Training the critic alone must not move the layers that it shares with the policy."""
        if self._policy_parameters is None:
            with torch.enable_grad():
                outputs = self._forward(batch, rows[:1], length)[1]
                used = torch.autograd.grad(outputs.sum(), list(self.trainable.values()), allow_unused=True)
            names = zip(self.trainable, used, strict=True)
            self._policy_parameters = [name for name, use in names if use is not None]
        for name in self._policy_parameters:
            self._gradients[name].zero_()
