"""What `extra_loss` is given."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.engines.pytorch.engine import PyTorchEngine
from sounder._compiler.engines.pytorch.evaluation import TensorPass
from sounder._compiler.values import Value
from sounder._data.batch import Batch
from sounder._data.experience import Experience
from sounder._learning.steps import Steps
from sounder._models.inputs import Inputs
from sounder._models.modules.observations import observed_values, users_observation
from sounder.errors import ConfigError

_steps_of = lru_cache(4)(Steps)


class LossContext:
    """One gradient step. Tensors have a row for each of its samples; `batch` is all that they were drawn from.

    `action_parameters`, `values`, `log_probs` and `entropy` are differentiable. `advantages` and `returns`
    are the targets. `index` picks the samples out of the batch, as in `batch.rewards[index]`. Replayed steps have
    none of those four.
    """

    def __init__(
        self,
        runner: Runner,
        tensor: Callable[[Value], Tensor],
        module: Any,
        batch: Batch | None,
        rows: np.ndarray,
        log: Callable[[str, Any], None],
    ) -> None:
        self._architecture, self._steps, self._tensor = (
            runner.network.architecture,
            _steps_of(runner.network.architecture, runner.graph),
            tensor,
        )
        self.module, self._batch, self._rows, self._log = module, batch, rows, log
        self.action_parameters = tensor(self._steps.action_parameters.value)

    def _rollout(self, wanted: str) -> Batch:
        if self._batch is None:
            raise ConfigError(f"extra_loss reads a rollout's {wanted}, and replayed steps have none.")
        return self._batch

    def _column(self, name: str) -> Tensor:
        return self._tensor(getattr(self._steps, name).value)[:, 0]

    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(self._rows, self._rollout("index").envs)

    @cached_property
    def batch(self) -> Experience:
        return Experience(self._rollout("batch"))

    @cached_property
    def values(self) -> Tensor:
        return self._column("values")

    @cached_property
    def advantages(self) -> Tensor:
        self._rollout("advantages")
        return self._column("advantages")

    @cached_property
    def returns(self) -> Tensor:
        self._rollout("returns")
        return self._column("returns")

    @cached_property
    def observations(self) -> Any:
        """The samples' observations as an encoder gets them."""
        architecture = self._architecture
        inputs = Inputs(architecture.interface, architecture.features, 0)
        return users_observation(architecture, [*map(self._tensor, observed_values(architecture, inputs))])

    @property
    def log_probs(self) -> Tensor:
        return self._column("log_probs")

    @property
    def entropy(self) -> Tensor:
        return self._column("entropy")

    def log(self, name: str, value: Any) -> None:
        """Add a number to the run's metrics, averaged over each row's interval."""
        self._log(str(name), value)


def one_number(extra: Any) -> Any:
    """Return what `extra_loss` gave, as a term of the loss."""
    if extra is None:
        return 0.0
    if not isinstance(extra, Tensor | float | int) or torch.as_tensor(extra).numel() != 1:
        raise ConfigError(f"extra_loss must return one number as a tensor, or None, not {extra!r:.80}.")
    return extra.reshape(()) if isinstance(extra, Tensor) else extra


def extra_term(
    extra_loss: Callable[[LossContext], Any],
    runner: Runner,
    arguments: Arguments,
    batch: Batch | None,
    log: Callable[[str, float, int], None] | None,
) -> Callable[[TensorPass, np.ndarray], Any]:
    """Return the loss as an `Objective` takes it. The user sees the valid steps only."""
    engine = runner.engine
    assert isinstance(engine, PyTorchEngine)

    def term(evaluation: TensorPass, rows: np.ndarray) -> Any:
        valid = arguments.arrays["valid"][rows, 0]

        def tensor(value: Value) -> Tensor:
            (found,) = evaluation(value)
            return found if valid.all() else found[torch.from_numpy(valid)]

        def log_number(name: str, value: Any) -> None:
            if log:
                log(name, float(value.detach() if isinstance(value, Tensor) else value), int(valid.sum()))

        context = LossContext(runner, tensor, engine.module.public, batch, rows[valid], log_number)
        return one_number(extra_loss(context))

    return term
