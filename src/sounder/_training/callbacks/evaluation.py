"""Evaluating the policies every `eval_every` steps, and at the end."""

import contextlib
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

from sounder._agent.policy import Policy
from sounder._training import saved_state
from sounder._training.saved_policies import read_saved
from sounder._training.scoring import columns_of, evaluator_for
from sounder._training.trainer import Callback, Trainer
from sounder.errors import CheckpointError


class Evaluation(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._every = trainer.plan.options.eval_every or 1
        self._evaluated_at = trainer.steps

    def prepare(self) -> None:
        self._evaluator = evaluator_for(self._trainer)

    def after_start(self) -> None:
        if not self._trainer.stop_reason:
            self._rescore_best()

    def on_update(self) -> None:
        if (
            self._trainer.steps // self._every != self._evaluated_at // self._every
            or self._trainer.limit_reached()
        ):
            self._evaluate()

    def on_last_update(self) -> None:
        self._evaluate()

    def _evaluate(self) -> None:
        trainer, started = self._trainer, time.perf_counter()
        if trainer.steps != self._evaluated_at:
            self._evaluated_at = trainer.steps
            self._rescore_best()
            trainer.scores = self._scores_of(trainer.policies.live())
            trainer.policies.metrics.totals["time_eval"] += time.perf_counter() - started

    def _rescore_best(self) -> None:
        """Evaluate the best checkpoint again if its environment has changed, so that it competes on equal terms."""
        log, folder, measure = self._trainer.log, self._plan.config.folder, self._plan.measure
        if not (log.env_changes.evaluation_changed and measure.needs_evaluation and folder):
            return
        log.env_changes.evaluation_changed = False
        if best := folder.best():
            score = None
            with contextlib.suppress(CheckpointError):  # One that is damaged loses to any other.
                saved = read_saved(folder.path, best["steps"])
                score = measure.in_view_of(*log.rows[-1:]).score(
                    self._scores_of(saved_state.earlier_policies(saved, self._trainer.policies))
                )
            log.best_score = score if score is not None and math.isfinite(score) else -sys.float_info.max
            folder.write_best(best["steps"], log.best_score)

    def _scores_of(self, policies: Sequence[Policy]) -> dict[str, Any]:
        return columns_of(self._evaluator.run(self._trainer.policies.players(policies)), self._trainer)
