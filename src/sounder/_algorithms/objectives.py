"""From an algorithm's `Loss`, and the user's `extra_loss`, to what an engine minimises."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sounder._agent.runner import Runner
from sounder._data.batch import Batch
from sounder._networks.loss import Loss
from sounder._networks.losses import COEFFICIENTS, Losses
from sounder._networks.objective import Objective


class Objectives:
    """`log` receives what `extra_loss` logs."""

    def __init__(
        self, runner: Runner, extra_loss: Callable[[Any], Any] | None, log: Callable[[str, float], None]
    ) -> None:
        self._runner, self._extra_loss, self._log = runner, extra_loss, log
        outputs = runner.network.graph.outputs
        self._losses = Losses(runner.network.architecture, outputs["outputs"], outputs["values"])
        self._made: dict[Any, Objective] = {}
        self._loss: Loss | None = None

    def of(self, loss: Loss, batch: Batch) -> Objective:
        """It holds until the next is asked for."""
        return self._find(loss, batch, self._losses.objective, loss.policy, bool(loss.kl), bool(loss.entropy))

    def surrogate(self, entropy: float, batch: Batch, group: str | None) -> Objective:
        return self._find(Loss("ratio", entropy=entropy), batch, self._losses.surrogate, group)

    def _find(self, loss: Loss, batch: Batch, make: Callable[..., Objective], *form: Any) -> Objective:
        if loss is not self._loss:
            self._loss, self._runner.coefficients[:] = loss, [vars(loss)[name] for name in COEFFICIENTS]
        if (objective := self._made.get(form)) is None:
            objective = self._made[form] = make(*form)
        if self._extra_loss is None:
            return objective
        from sounder._algorithms.loss_context import extra_term

        extra = extra_term(self._extra_loss, self._runner, self._losses, batch, self._log)
        return dataclasses.replace(objective, extra=extra)
