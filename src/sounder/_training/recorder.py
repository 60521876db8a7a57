"""Everything that a run writes down or shows: rows of metrics, findings, evaluations and checkpoints."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._agent.policy import describe_model
from sounder._config.measure import ENV_CHANGES
from sounder._data.batch import Batch
from sounder._health.findings import Finding
from sounder._rollout.evaluation import Evaluator, Player, TimedEvaluator, open_evaluator
from sounder._runs.folder import RunFolder
from sounder._schemes.registry import scheme_of
from sounder._seeding import derive
from sounder._trackers.tracking import Tracking
from sounder._training import saved_state
from sounder._training.display import Status, open_display
from sounder._training.examiner import Examiner
from sounder._training.lineup import Lineup
from sounder._training.monitor import Monitor
from sounder._training.request import Request
from sounder._training.summary import summary
from sounder._workers.machine import usable_memory
from sounder.errors import CheckpointError, ConfigError


class Recorder:
    """What it opens is closed by `resources`."""

    def __init__(
        self,
        request: Request,
        lineup: Lineup,
        monitor: Monitor,
        folder: RunFolder | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._request, self._architecture, state = (
            request,
            lineup.jobs[0].network.architecture,
            lineup.states[0],
        )
        self._lineup, self._monitor, self._folder = lineup, monitor, folder
        self._resources, self._options = resources, request.options
        self.measure = request.measure
        self._best_score = -math.inf
        self.findings: list[Finding] = []
        if folder and state.steps:
            monitor.rows = [row for row in folder.metrics() if row.get("steps", 0) <= state.steps]
            self.findings = [finding for finding in folder.findings() if finding.steps <= state.steps]
        self._health = Examiner(request, lineup, self.findings)
        self._evaluator: Evaluator | TimedEvaluator | None = None
        self._restarts_left = self._options.max_restarts
        self._saved_at = time.monotonic()
        self._first = state.steps, monitor.seconds
        self._evaluated_at = state.steps
        self.display = resources.enter_context(contextlib.closing(open_display(request.progress)))
        if request.note:
            self.display.warn(request.note)
        names = self._options.track or ()
        tracking = Tracking(names, request.trackers, folder.path if folder else None, self.display.warn)
        self.tracking = resources.enter_context(contextlib.closing(tracking))

    def prepare(self) -> None:
        """All that can still fail before the run folder is touched."""
        request, options = self._request, self._options
        self.display.say(summary(request, self._lineup))
        if options.eval_every:
            source, seed = request.eval_source or request.source, derive(options.seed, "eval")
            evaluator = open_evaluator(
                source, options.eval_episodes, seed, options.step_timeout, self._may_replace_evaluator
            )
            self._evaluator = self._resources.enter_context(contextlib.closing(evaluator))
            other = evaluator.interfaces().get(None)
            if (other is None) != bool(request.cast):
                raise ConfigError("One of env and eval_env has several agents, and the other has one.")
            own, visible = self._architecture.interface, self._architecture.visible_space
            if other and (problem := own.for_acting_in(other, visible).mismatch(other)):
                raise ConfigError(f"The agent cannot play eval_env: {problem}.")

    def _may_replace_evaluator(self, problem: str) -> bool:
        self._restarts_left -= 1
        if self._restarts_left >= 0:
            self.report_loss(problem, "It was replaced.")
        return self._restarts_left >= 0

    def report_loss(self, problem: str, outcome: str) -> None:
        """Of a process. `problem` may end with the lines of a traceback."""
        self._lineup.metrics.totals["worker_restarts"] += 1
        self.display.warn(f"{problem}{'' if problem[-1].isspace() else '. '}{outcome}")

    def open(self) -> None:
        settings = self._request.config(*describe_model(self._architecture))
        if self._folder:
            if changed := self._monitor.changed:
                replays = scheme_of(self._request.algorithm).replays
                self.display.warn(
                    f"The environment has changed since the checkpoint ({', '.join(changed[:3])}), so earlier "
                    f"scores no longer count{', and the replay buffer starts empty' if replays else ''}. "
                    f"The run as it was is kept in {self._folder.keep_copy(self._lineup.steps)}."
                )
            self._folder.rewind(self._lineup.steps)
            if self._lineup.steps not in self._folder.checkpoint_steps():
                self.checkpoint()  # First, so that whatever has a config can be resumed with its own weights.
            self._folder.write_config(settings)
            self._best_score = (self._folder.best() or {}).get("score", -math.inf)
            self._rescore_best()
        self.tracking.open(settings, self._lineup.steps)

    def evaluate(self, final: bool = False) -> dict[str, Any]:
        """Scores for a row, if an evaluation is due."""
        every, steps = self._options.eval_every, self._lineup.steps
        if not (self._evaluator and every) or steps == self._evaluated_at:
            return {}
        if not final and steps // every == self._evaluated_at // every:
            return {}
        self._evaluated_at = steps
        started = time.perf_counter()
        self._rescore_best()
        scores = self._scores_of(self._lineup.player())
        self._lineup.metrics.totals["time_eval"] += time.perf_counter() - started
        return scores

    def _rescore_best(self) -> None:
        """Evaluate the best checkpoint again if its environment has changed, so that it competes on equal terms."""
        stages, folder = self._monitor.stages, self._folder
        if not (stages.evaluation_changed and self.measure.needs_evaluation and self._evaluator and folder):
            return
        stages.evaluation_changed = False
        if best := folder.best():
            score = None
            with contextlib.suppress(CheckpointError):  # One that is damaged loses to any other.
                saved = folder.read_checkpoint(best["steps"], usable_memory())
                player = self._lineup.player(saved_state.earlier_policies(saved, self._lineup))
                score = self.measure.score(self._scores_of(player))
            self._best_score = score if score is not None and math.isfinite(score) else -sys.float_info.max
            folder.rescore_best(best["steps"], self._best_score)

    def _scores_of(self, player: Player) -> dict[str, Any]:
        assert self._evaluator
        result = self._evaluator.run(player)
        scores = {"eval_return": result.mean, "eval_return_std": result.std, "eval_capped": result.capped}
        scores |= {f"eval_return/{name}": own.mean for name, own in result.by_agent.items()}
        return scores | self._monitor.infos.of_evaluation(result.infos, self._request.eval_source is None)

    def add_row(self, batches: Sequence[Batch], scores: dict[str, Any]) -> None:
        failures = self._lineup.metrics.failures
        if failures and not self._monitor.counters["env_restarts"]:
            self.display.warn(f"{failures[0]}. It was replaced; later ones are counted in env_restarts.")
        changes = self._monitor.rows[-1].get(ENV_CHANGES) if self._monitor.rows else None
        row = self._monitor.add_row(batches, scores)
        if self._folder:
            changed = row.get(ENV_CHANGES) != changes and not self.measure.needs_evaluation
            if changed or 0 < self.measure.last_rise(self._monitor.rows) == len(self._monitor.rows) - 1:
                self._best_score = -math.inf
                self._folder.forget_best()
            self._folder.add_metrics(row)
        self.tracking.log(row)
        if self._health.first.is_due(row):
            self.examine()

    def examine(self) -> None:
        if self._monitor.rows:
            self._report(self._health.examine(self._monitor.rows, self._monitor.first_returns))

    def examine_start(self, worker: int, seconds: float) -> None:
        if self._options.step_timeout is None and self._health.first.start_is_slow(seconds):
            self.display.warn(
                f"Worker {worker} is still starting after {seconds:,.0f} s. If its environment may be stuck, "
                "set step_timeout to see where."
            )

    def examine_silence(self, worker: int, seconds: float, usual: float) -> None:
        if self._options.step_timeout is None:
            self._report(self._health.first.examine_silence(worker, seconds, usual))

    def _report(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding := dataclasses.replace(finding, steps=self._lineup.steps))
            self.display.warn(str(finding))
            self.tracking.report(list(self.findings))
            if self._folder and self._folder.holds_run():
                self._folder.add_finding(finding)

    def checkpoint_is_due(self) -> bool:
        elapsed = time.monotonic() - self._saved_at
        return self._folder is not None and elapsed >= self._options.checkpoint_seconds

    def row_is_best(self) -> bool:
        """Whether the latest row calls for a checkpoint. Unless `best_by` asks, the training return does not."""
        score = self.measure.standing(self._monitor.rows, self._request.settings)
        if self._folder is None or score is None:
            return False
        if self.measure.needs_evaluation:
            return score >= self._best_score
        return self._options.best_by is not None and score > self._best_score

    def checkpoint(self) -> None:
        """The metrics must be up to date, so that a resumed run has no gap."""
        if self._folder and all(np.isfinite(state.policy.weights).all() for state in self._lineup.states):
            score = self.measure.standing(self._monitor.rows, self._request.settings)
            self._best_score = max(self._best_score, -math.inf if score is None else score)
            saved = saved_state.capture(self._lineup, self._monitor)
            self._folder.add_checkpoint(self._lineup.steps, saved, score, self._options.keep_checkpoints)
        self._saved_at = time.monotonic()

    def show(self) -> None:
        monitor, options, steps = self._monitor, self._options, self._lineup.steps
        seconds = monitor.seconds
        rate = (steps - self._first[0]) / max(seconds - self._first[1], 1e-9)
        limits = [(options.steps - steps) / rate] if options.steps and rate else []
        limits += [options.seconds - seconds] if options.seconds else []
        left = max(0.0, min(limits)) if limits else None
        column = "rating" if self._lineup.rivals else "return_mean"
        history = [row[column] for row in monitor.rows if row.get(column) is not None]
        score = self._lineup.rivals.rating if self._lineup.rivals else monitor.return_mean
        fraction = monitor.progress.fraction if options.steps or options.seconds else None
        self.display.show(
            Status(steps, seconds, score, history, rate, fraction, left, column.removesuffix("_mean"))
        )
