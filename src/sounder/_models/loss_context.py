"""What `extra_loss` is given."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from sounder._data.batch import Batch
from sounder._data.experience import Experience
from sounder._models import encoders
from sounder._models.autograd_loss import Distribution, Steps


class LossContext:
    """One gradient step. Tensors have a row for each of its samples; `batch` is all that they were drawn from.

    `action_parameters`, `values`, `log_probs` and `entropy` are differentiable. `advantages` and `returns`
    are the targets. `index` picks the samples out of the batch, as in `batch.rewards[index]`.
    """

    def __init__(
        self,
        batch: Batch,
        rows: np.ndarray,
        steps: Steps,
        module: nn.Module,
        inputs: Callable[[], Iterable[Tensor]],
        log: Callable[[str, float], None],
    ) -> None:
        self._batch, self._steps, self._inputs, self._log = batch, steps, inputs, log
        self.index = np.divmod(rows, batch.envs)
        self.module: Any = getattr(module, "network", module)
        self.action_parameters, self.values = steps.outputs, steps.values
        self.advantages, self.returns = steps.advantages, steps.returns

    @cached_property
    def batch(self) -> Experience:
        return Experience(self._batch)

    @cached_property
    def observations(self) -> Any:
        """The samples' observations as an encoder gets them."""
        return encoders.users_observation(self._batch.architecture.interface.observations, *self._inputs())

    @cached_property
    def _policy(self) -> Distribution:
        return Distribution(
            self._batch.architecture.interface.actions, self._steps.outputs, self._steps.masks
        )

    @property
    def log_probs(self) -> Tensor:
        return self._policy.log_prob(self._steps.actions)

    @property
    def entropy(self) -> Tensor:
        return self._policy.entropy()

    def log(self, name: str, value: Any) -> None:
        """Add a number to the run's metrics, averaged over each row's interval."""
        self._log(str(name), float(value.detach() if isinstance(value, Tensor) else value))
