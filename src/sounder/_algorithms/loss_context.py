"""What `extra_loss` is given."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._agent.runner import Runner
from sounder._compiler.engines.pytorch.engine import PyTorchEngine
from sounder._compiler.engines.pytorch.evaluation import TensorPass
from sounder._compiler.values import Value
from sounder._data.batch import Batch
from sounder._data.experience import Experience
from sounder._models.architecture import Architecture
from sounder._models.inputs import Inputs
from sounder._models.losses import Losses
from sounder._models.modules.observations import users_observation
from sounder.errors import ConfigError


class LossContext:
    """One gradient step. Tensors have a row for each of its samples; `batch` is all that they were drawn from.

    `action_parameters`, `values`, `log_probs` and `entropy` are differentiable. `advantages` and `returns`
    are the targets. `index` picks the samples out of the batch, as in `batch.rewards[index]`.
    """

    def __init__(
        self,
        architecture: Architecture,
        losses: Losses,
        tensor: Callable[[Value], Tensor],
        module: Any,
        batch: Batch,
        rows: np.ndarray,
        log: Callable[[str, Any], None],
    ) -> None:
        self._architecture, self._losses, self._tensor = architecture, losses, tensor
        self.module, self._batch, self._rows, self._log = module, batch, rows, log
        self.action_parameters = tensor(losses.outputs)
        self.values, self.advantages, self.returns = (
            tensor(value)[:, 0] for value in (losses.values, losses.advantages, losses.returns)
        )

    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self._rows, self._batch.envs)

    @cached_property
    def batch(self) -> Experience:
        return Experience(self._batch)

    @cached_property
    def observations(self) -> Any:
        """The samples' observations as an encoder gets them."""
        architecture = self._architecture
        inputs = Inputs(architecture.interface, architecture.features, 0)
        leaves = [self._tensor(inputs.read(leaf.columns, leaf.in_pixels)) for leaf in architecture.visible]
        return users_observation(architecture, leaves)

    @property
    def log_probs(self) -> Tensor:
        return self._tensor(self._losses.log_probs)[:, 0]

    @property
    def entropy(self) -> Tensor:
        return self._tensor(self._losses.entropy)[:, 0]

    def log(self, name: str, value: Any) -> None:
        """Add a number to the run's metrics, averaged over each row's interval."""
        self._log(str(name), value)


def one_number(extra: Any) -> Any:
    """What `extra_loss` returned, as a term of the loss."""
    if extra is None:
        return 0.0
    if not isinstance(extra, Tensor | float | int) or torch.as_tensor(extra).numel() != 1:
        raise ConfigError(f"extra_loss must return one number as a tensor, or None, not {extra!r:.80}.")
    return extra.reshape(()) if isinstance(extra, Tensor) else extra


def extra_term(
    extra_loss: Callable[[LossContext], Any],
    runner: Runner,
    losses: Losses,
    batch: Batch,
    log: Callable[[str, float], None],
) -> Callable[[TensorPass, np.ndarray], Any]:
    """As an `Objective` takes it. The user sees the valid steps only."""
    engine = runner.engine
    assert isinstance(engine, PyTorchEngine)

    def log_number(name: str, value: Any) -> None:
        log(name, float(value.detach() if isinstance(value, Tensor) else value))

    def term(evaluation: TensorPass, rows: np.ndarray) -> Any:
        valid = batch.valid.ravel()[rows]

        def tensor(value: Value) -> Tensor:
            (found,) = evaluation(value)
            return found if valid.all() else found[torch.from_numpy(valid)]

        architecture, module = runner.network.architecture, engine.module.public
        return one_number(
            extra_loss(LossContext(architecture, losses, tensor, module, batch, rows[valid], log_number))
        )

    return term
