"""Everything that a run writes down or shows: rows of metrics, findings, evaluations and checkpoints."""

import contextlib
import dataclasses
import math
import time
from typing import Any

import numpy as np

from sounder import _shared_values
from sounder._agent.policy import Policy, describe_model
from sounder._algorithms import registry
from sounder._collect.evaluation import Evaluator, TimedEvaluator, info_means, open_evaluator
from sounder._config.measure import Measure
from sounder._data.batch import Batch
from sounder._envs.goals import has_goals
from sounder._health.findings import Finding
from sounder._health.health import Health
from sounder._health.history import Facts
from sounder._runs.folder import RunFolder
from sounder._schemes.job import Job, State
from sounder._schemes.registry import scheme_of
from sounder._seeding import derive
from sounder._training import saved_state
from sounder._training.display import Status, open_display
from sounder._training.monitor import Monitor
from sounder._training.request import Request
from sounder._training.tensorboard import TensorBoard
from sounder._workers.machine import usable_cores
from sounder.errors import ConfigError


class Recorder:
    """What it opens is closed by `resources`."""

    def __init__(
        self,
        request: Request,
        job: Job,
        state: State,
        monitor: Monitor,
        folder: RunFolder | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._request, self._job, self._architecture = request, job, job.network.architecture
        self._state, self._monitor, self._folder = state, monitor, folder
        self._resources, self._options = resources, request.options
        self.measure = Measure.of(vars(request.options))
        self._best_score = -math.inf
        self.findings: list[Finding] = []
        if folder and state.steps:
            monitor.rows = [row for row in folder.metrics() if row.get("steps", 0) <= state.steps]
            self.findings = [finding for finding in folder.findings() if finding.steps <= state.steps]
        self._health = Health(self._facts(), self.findings)
        self._versions = {name: 0 if state.steps else value.version for name, value in state.shared.items()}
        """Of the shared values when the run first began, as far as is known."""
        self._evaluator: Evaluator | TimedEvaluator | None = None
        self._restarts_left = self._options.max_restarts
        self._tensorboard: TensorBoard | None = None
        self._saved_at = time.monotonic()
        self._first = state.steps, monitor.seconds
        self._evaluated_at = state.steps
        self.display = resources.enter_context(contextlib.closing(open_display(request.progress)))
        if request.note:
            self.display.warn(request.note)

    def prepare(self) -> None:
        """All that can still fail before the run folder is touched."""
        request, options = self._request, self._options
        self.display.say(self._summary())
        if options.eval_every:
            source, seed = request.eval_source or request.source, derive(options.seed, "eval")
            evaluator = open_evaluator(
                source, options.eval_episodes, seed, options.step_timeout, self._may_replace_evaluator
            )
            self._evaluator = self._resources.enter_context(contextlib.closing(evaluator))
            if problem := self._architecture.interface.mismatch(evaluator.interface()):
                raise ConfigError(f"The agent cannot play eval_env: {problem}.")
        if options.tensorboard:
            if self._folder is None:
                raise ConfigError("tensorboard=True writes into the run folder, so it needs out.")
            writer = TensorBoard(self._folder.path / "tensorboard", self._state.steps)
            self._tensorboard = self._resources.enter_context(contextlib.closing(writer))

    def _may_replace_evaluator(self, problem: str) -> bool:
        self._restarts_left -= 1
        if self._restarts_left >= 0:
            self.report_loss(problem, "It was replaced.")
        return self._restarts_left >= 0

    def report_loss(self, problem: str, outcome: str) -> None:
        """Of a process. `problem` may end with the lines of a traceback."""
        self._state.metrics.totals["worker_restarts"] += 1
        self.display.warn(f"{problem}{'' if problem[-1].isspace() else '. '}{outcome}")

    def open_folder(self) -> None:
        if self._folder:
            self._folder.rewind(self._state.steps)
            if self._state.steps not in self._folder.checkpoint_steps():
                self.checkpoint()  # First, so that whatever has a config can be resumed with its own weights.
            self._folder.write_config(self._request.config(*describe_model(self._architecture)))
            self._best_score = (self._folder.best() or {}).get("score", -math.inf)

    def policy(self) -> Policy:
        """The live policy, with the shared values as they now are."""
        self._state.policy.shared = _shared_values.snapshots(self._state.shared)
        return self._state.policy

    def evaluate(self, final: bool = False) -> dict[str, Any]:
        """Scores for a row, if an evaluation is due."""
        every, steps = self._options.eval_every, self._state.steps
        if not (self._evaluator and every) or steps == self._evaluated_at:
            return {}
        if not final and steps // every == self._evaluated_at // every:
            return {}
        self._evaluated_at = steps
        started = time.perf_counter()
        result = self._evaluator.run(self.policy())
        self._state.metrics.totals["time_eval"] += time.perf_counter() - started
        scores = {"eval_return": result.mean, "eval_return_std": result.std, "eval_capped": result.capped}
        return scores | {f"eval_info/{name}": mean for name, mean in info_means(result).items()}

    def add_row(self, batch: Batch | None, scores: dict[str, Any]) -> None:
        failures = self._state.metrics.failures
        if failures and not self._monitor.counters["env_restarts"]:
            self.display.warn(f"{failures[0]}. It was replaced; later ones are counted in env_restarts.")
        row = self._monitor.add_row(batch, scores)
        if self._folder:
            self._folder.add_metrics(row)
        if self._tensorboard:
            self._tensorboard.write(row)
        if self._health.is_due(row):
            self.examine()

    def examine(self) -> None:
        if self._monitor.rows:
            steered = any(value.version > self._versions[name] for name, value in self._state.shared.items())
            self._report(self._health.examine(self._monitor.rows, self._monitor.first_returns, steered))

    def examine_start(self, worker: int, seconds: float) -> None:
        if self._options.step_timeout is None and self._health.start_is_slow(seconds):
            self.display.warn(
                f"Worker {worker} is still starting after {seconds:,.0f} s. If its environment may be stuck, "
                "set step_timeout to see where."
            )

    def examine_silence(self, worker: int, seconds: float, usual: float) -> None:
        if self._options.step_timeout is None:
            self._report(self._health.examine_silence(worker, seconds, usual))

    def _report(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding := dataclasses.replace(finding, steps=self._state.steps))
            self.display.warn(str(finding))
            if self._folder and self._folder.holds_run():
                self._folder.add_finding(finding)

    def checkpoint_is_due(self) -> bool:
        elapsed = time.monotonic() - self._saved_at
        return self._folder is not None and elapsed >= self._options.checkpoint_seconds

    def row_is_best(self) -> bool:
        """Whether the latest row calls for a checkpoint. Unless `best_by` asks, the training return does not."""
        score = self.measure.score(self._monitor.rows[-1])
        if self._folder is None or score is None:
            return False
        if self.measure.needs_evaluation:
            return score >= self._best_score
        return self._options.best_by is not None and score > self._best_score

    def checkpoint(self) -> None:
        """The metrics must be up to date, so that a resumed run has no gap."""
        if self._folder and np.isfinite(self._state.policy.weights).all():
            self.policy()
            score = self.measure.score(self._monitor.rows[-1] if self._monitor.rows else {})
            self._best_score = max(self._best_score, -math.inf if score is None else score)
            saved = saved_state.capture(self._state, self._monitor)
            self._folder.add_checkpoint(self._state.steps, saved, score, self._options.keep_checkpoints)
        self._saved_at = time.monotonic()

    def show(self) -> None:
        monitor, options, steps = self._monitor, self._options, self._state.steps
        seconds = monitor.seconds
        rate = (steps - self._first[0]) / max(seconds - self._first[1], 1e-9)
        limits = [(options.steps - steps) / rate] if options.steps and rate else []
        limits += [options.seconds - seconds] if options.seconds else []
        left = max(0.0, min(limits)) if limits else None
        history = [row["return_mean"] for row in monitor.rows if row["return_mean"] is not None]
        fraction = monitor.progress.fraction if options.steps or options.seconds else None
        self.display.show(Status(steps, seconds, monitor.return_mean, history, rate, fraction, left))

    def _summary(self) -> str:
        request, options, architecture = self._request, self._options, self._architecture
        workers = (
            f"{options.workers} {'Ray ' * (options.backend == 'ray')}worker{'s' * (options.workers != 1)}"
        )
        path = "compiled" if self._job.compiled else "autograd"
        job = f"{registry.name_of(request.algorithm)} on {request.source.name}"
        lines = [
            f"{job}: {options.envs} {'compiled ' * request.env_is_compiled}environments, {workers}, {path}"
        ]
        for leaf in architecture.interface.observations.images:
            channels, height, width = leaf.image or ()
            order = "channels last" if leaf.channels_last else "channels first"
            lines.append(
                f"{leaf.name} {leaf.space.shape} is an image: {height} × {width}, {channels} deep, {order}"
            )
        if architecture.interface.masks:
            lines.append(f"action masks come from the environment's {architecture.interface.masks}")
        for name, value in request.shared.items():
            start = np.array2string(value.get().ravel(), threshold=6)
            lines.append(f"the shared value {name!r} starts at {start}")
        if self._state.steps:
            lines.append(f"resuming at step {self._state.steps:,}; the environments start new episodes")
        return "\n".join(lines)

    def _facts(self) -> Facts:
        algorithm, architecture = self._request.algorithm, self._architecture
        interface = architecture.interface
        return Facts(
            options=vars(self._options),
            algorithm=vars(algorithm),
            in_step=scheme_of(algorithm).in_step,
            central=scheme_of(algorithm).central,
            cores=usable_cores(),
            goals=has_goals(interface.observations.space),
            pixels=bool(interface.observations.images),
            own_code=architecture.own is not None,
            own_network=architecture.model is None,
            memory=self._job.network.state > 0,
            uniform_entropy=float(np.log(interface.actions.sizes).sum()),
            continuous_actions=interface.actions.continuous,
            masked=bool(interface.masks),
            layers=self._job.network.mode_dependent_layers,
        )
