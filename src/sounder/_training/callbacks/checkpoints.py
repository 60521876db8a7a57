"""Keeping the run folder: its config, metrics, findings and checkpoints."""

import math
import time
from typing import Any

import numpy as np

from sounder._health.findings import Finding
from sounder._schemes.registry import scheme_of
from sounder._training import saved_state
from sounder._training.config_table import config_table
from sounder._training.trainer import Callback, Trainer


class Checkpoints(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        assert trainer.plan.config.folder
        self._folder, self._measure = trainer.plan.config.folder, trainer.plan.measure
        self._saved_at = time.monotonic()

    def on_start(self) -> None:
        folder, steps = self._folder, self._trainer.steps
        if changed := self._log.env_changes.since_checkpoint:
            replays = scheme_of(self._plan.algorithm).replays
            self._trainer.display.warn(
                f"The environment has changed since the checkpoint ({', '.join(changed[:3])}), so earlier "
                f"scores no longer count{', and the replay buffer starts empty' if replays else ''}. "
                f"The run as it was is kept in {folder.keep_copy(steps)}."
            )
        folder.rewind(steps)
        if steps not in folder.checkpoint_steps():
            self.on_save()  # First, so that whatever has a config can be resumed with its own weights.
        folder.write_config(config_table(self._plan))
        self._log.best_score = (folder.best() or {}).get("score", -math.inf)

    def on_update(self) -> None:
        if time.monotonic() - self._saved_at >= self._plan.options.checkpoint_seconds:
            self._trainer.save_wanted = True

    def on_row(self, row: dict[str, Any]) -> None:
        if self._measure.starts_afresh(self._log.rows):
            self._log.best_score = -math.inf
            self._folder.forget_best()
        self._folder.add_metrics(row)
        if self._measure.has_switched(self._log.rows):  # The best is chosen again, by the metrics.
            self._folder.forget_best()
            self._log.best_score = (self._folder.best() or {}).get("score", -math.inf)
        self._trainer.save_wanted |= self._row_is_best()

    def on_finding(self, finding: Finding) -> None:
        if self._folder.holds_run():
            self._folder.add_finding(finding)

    def on_save(self) -> None:
        policies, log = self._trainer.policies, self._log
        if all(np.isfinite(state.policy.weights).all() for state in policies.states):
            score = self._measure.standing(log.rows, self._plan.settings)
            log.best_score = max(log.best_score, -math.inf if score is None else score)
            saved = saved_state.capture(self._plan, policies, log).to_file()
            self._folder.add_checkpoint(policies.steps, saved, score, self._plan.options.keep_checkpoints)
        self._saved_at = time.monotonic()

    def _row_is_best(self) -> bool:
        """Return whether the latest row calls for a checkpoint. Unless `best_by` asks, the training return does not."""
        score = self._measure.standing(self._log.rows, self._plan.settings)
        if score is None:
            return False
        if self._measure.needs_evaluation or self._measure.limits:
            return score >= self._log.best_score
        return self._plan.options.best_by is not None and score > self._log.best_score
