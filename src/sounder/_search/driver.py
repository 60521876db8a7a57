"""`search`: a controller, workers that score its proposals, and a folder that keeps the scores."""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sounder._config import schema
from sounder._health.findings import Finding
from sounder._process.save_signal import SaveSignal
from sounder._search.controller import Controller
from sounder._search.evaluation import Evaluators, Scored
from sounder._search.folder import Folder, open_folder, saved_seed
from sounder._search.results import Failure, SearchResult, score_curve
from sounder._search.schedule import Schedule
from sounder._search.settings import ControllerSettings, SearchSettings
from sounder._training.display import Display, open_display
from sounder._workers import open_pool
from sounder.errors import ConfigError, WorkerError, _unknown

_WAIT_SECONDS = 0.2
_SAVE_SECONDS = 30.0


def search(
    function: Callable[[Any], Any],
    space: Any,
    *,
    budget: int,
    network: Any = "independent",
    inputs: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool | Literal["auto"] = False,
    progress: bool = True,
    **settings: Any,
) -> SearchResult:
    """Look for the choice to which `function` gives the best score, in at most `budget` evaluations.

    An evaluation that raises, hangs, kills its worker or returns NaN is recorded as failed, and the search
    goes on. Ctrl-C raises a `KeyboardInterrupt` whose `result` is the search so far. See docs/search.md.

    Args:
        function: takes a choice and returns a number.
        space: a list of sizes, a dict of name to options, or a `Permutation`.
        budget: the total, counting failed evaluations and those made before a resume.
        network, inputs: as for `Controller`.
        out: a folder in which each evaluation is logged as it ends.
        resume: go on with the search in `out`; with `"auto"`, only if there is one.
        progress: show progress and findings on stderr.

    Keyword Args:
        maximize, batch, lr, entropy, baseline, outputs, seed: as for `Controller`.
        target: stop at a score this good.
        seconds: start no evaluation after this long.
        workers: evaluations that run at once. With 1 and no `timeout`, they run in this process.
        backend: `"local"` or `"ray"`, which takes `address` and `cpus_per_worker`.
        timeout: seconds after which a call of `function` has failed.
        max_failures: raise `WorkerError` when this many evaluations in a row have failed.
        batched: `function` takes many choices, and returns a score for each.
        skip_repeats: `function` is deterministic, so evaluate no choice twice.
        synchronous: finish each batch before the next, so that the number of workers changes nothing.
    """
    own, controllers = schema.names(SearchSettings), schema.names(ControllerSettings)
    if unknown := [name for name in settings if name not in own + controllers]:
        raise _unknown(
            "search setting", unknown[0], [*own, *controllers, "network", "inputs", "out", "resume"]
        )
    if not callable(function):
        raise ConfigError(
            f"search takes the function first and then the space; {function!r:.100} cannot be called."
        )
    if resume != "auto":
        resume = schema.read("resume, unless it is 'auto',", schema.flag, resume)
    if resume and out is None:
        raise ConfigError("resume needs out, the folder of the search.")
    path = None if out is None else Path(out).expanduser()
    if resume and path and settings.get("seed") is None:
        settings["seed"] = saved_seed(path)
    budget = schema.read("budget", schema.integer(), budget)
    options = SearchSettings(**{name: settings.pop(name) for name in own if name in settings})
    controller = Controller(space, network=network, inputs=inputs, budget=budget, **settings)

    with contextlib.ExitStack() as stack:
        display = stack.enter_context(contextlib.closing(open_display(progress)))
        signal = stack.enter_context(SaveSignal())
        folder: Folder | None = None
        history: list[Scored] = []
        if path is not None:
            recorded = dataclasses.asdict(options)
            folder, history = stack.enter_context(open_folder(path, resume, controller, recorded))
        pool = open_pool(
            options.backend,
            options.workers,
            timeout=options.timeout,
            address=options.address,
            cpus_per_worker=options.cpus_per_worker,
            preload=[Evaluators.__module__],
        )
        evaluators = Evaluators(
            stack.enter_context(pool), options.workers, function, controller._space, options.batched
        )
        return _Search(controller, options, evaluators, history, folder, display).run(signal)


class _Search:
    def __init__(
        self,
        controller: Controller,
        options: SearchSettings,
        evaluators: Evaluators,
        history: list[Scored],
        folder: Folder | None,
        display: Display,
    ) -> None:
        self._controller, self._options, self._evaluators = controller, options, evaluators
        self._history, self._folder, self._display = history, folder, display
        self._reported: set[str] = set()
        self._schedule = Schedule(
            controller, history, skip_repeats=options.skip_repeats, synchronous=options.synchronous
        )
        self._budget = controller._settings.budget
        self._call_size = math.ceil(controller._settings.batch / options.workers) if options.batched else 1
        self._failures = [index for index, each in enumerate(history) if each.error]
        self._failures_in_a_row = 0
        self._started = self._saved = time.monotonic()

    def run(self, signal: SaveSignal) -> SearchResult:
        self._save(None)
        try:
            stop_reason = self._evaluate_until_stopped(signal)
        except KeyboardInterrupt as interrupt:
            # It may have come in the middle of an update, so the controller is left for the log to rebuild.
            if self._folder:
                self._folder.save_summary(self._findings(), "interrupted")
            interrupt.result = self._result("interrupted")  # type: ignore[attr-defined]
            raise
        if self._history and len(self._failures) == len(self._history):
            stop_reason = "failures"
        self._save(stop_reason)
        if stop_reason == "failures":
            raise self._failure_error()
        self._show()
        return self._result(stop_reason)

    def _evaluate_until_stopped(self, signal: SaveSignal) -> str:
        """Once there is a reason to stop it starts nothing, but still waits for what is running."""
        stop_reason = None
        while True:
            stop_reason = stop_reason or self._stop_reason()
            if not stop_reason:
                self._fill_workers()
            if self._evaluators.running:
                self._record(self._evaluators.collect(_WAIT_SECONDS))
            elif stop_reason:
                return stop_reason
            if self._display.is_due():
                self._show()
            if signal.save_requested or time.monotonic() - self._saved >= _SAVE_SECONDS:
                signal.save_requested = False
                self._save(None)

    def _stop_reason(self) -> str | None:
        options, controller = self._options, self._controller
        if options.target is not None and controller._reached(options.target):
            return "target"
        if self._failures_in_a_row >= options.max_failures:
            return "failures"
        if len(self._history) >= self._budget:
            return "budget"
        if options.seconds is not None and time.monotonic() - self._started >= options.seconds:
            return "seconds"
        return "exhausted" if self._schedule.exhausted else None

    def _fill_workers(self) -> None:
        while self._evaluators.idle:
            unspent = self._budget - len(self._history) - self._evaluators.running
            if not (proposals := self._schedule.take(min(self._call_size, unspent))):
                break
            self._evaluators.send(proposals)

    def _record(self, evaluations: list[Scored]) -> None:
        if self._folder and evaluations:
            self._folder.append(evaluations)
        for evaluation in evaluations:
            self._history.append(evaluation)
            self._schedule.finish(evaluation)
            if evaluation.error:
                self._failures.append(len(self._history) - 1)
                self._failures_in_a_row += 1
            elif self._failures_in_a_row < self._options.max_failures:  # Else the search is already stopping.
                self._failures_in_a_row = 0

    def _save(self, stop_reason: str | None) -> None:
        self._saved = time.monotonic()
        if self._folder:
            self._folder.save_summary(self._findings(), stop_reason)
            self._folder.save_controller(len(self._history))

    def _show(self) -> None:
        """Show where the search is, and the findings that have not been shown."""
        for finding in self._findings():
            if finding.code not in self._reported:
                self._reported.add(finding.code)
                self._display.say(str(finding))
        parts = [f"{len(self._history):,} of {self._budget:,} evaluations"]
        if (best := self._controller.best_score) is not None:
            parts.append(f"best {best:.6g}")
        latest = self._history[-self._controller._settings.batch :]
        if recent := [each.score for each in latest if not math.isnan(each.score)]:
            parts.append(f"mean {sum(recent) / len(recent):.6g}")
        if self._failures:
            parts.append(f"{len(self._failures):,} failed")
        self._display.show(", ".join(parts), min(1, len(self._history) / self._budget))

    def _findings(self) -> list[Finding]:
        findings = self._controller.findings
        if self._failures:
            first = self._failures[0]
            evidence = f"{len(self._failures):,} of {len(self._history):,} evaluations failed."
            cause = f"The first: {_gist(self._history[first].error or '')}"
            advice = "The controller learns to avoid them; every error is in result.failures and the log."
            findings.append(Finding("search_failures", evidence, cause, advice, first + 1))
        return findings

    def _failure_error(self) -> WorkerError:
        if len(self._failures) == len(self._history):
            count, summary = len(self._failures), f"All {len(self._failures):,} evaluations failed."
        else:
            count = self._failures_in_a_row
            summary = f"{count:,} evaluations in a row failed."
        if len(self._history) < self._budget:
            summary += " If that is to be expected, raise max_failures."
        first = self._history[self._failures[-count]]
        choice = self._controller._space.decode(first.row[None])[0]
        return WorkerError(f"{summary} The first, of the choice {choice}:\n\n{first.error}")

    def _result(self, stop_reason: str) -> SearchResult:
        controller, history = self._controller, self._history
        rows = np.array([each.row for each in history]).reshape(len(history), controller._space.length)
        choices, scores = list(controller._space.decode(rows)), [each.score for each in history]
        return SearchResult(
            best=controller.best,
            best_score=controller.best_score,
            mode=controller.mode,
            evaluations=len(history),
            stop_reason=stop_reason,
            repeats=self._schedule.repeats,
            seconds=time.monotonic() - self._started,
            path=self._folder.path if self._folder else None,
            findings=self._findings(),
            choices=choices,
            scores=np.array(scores),
            failures=[Failure(index, choices[index], history[index].error or "") for index in self._failures],
            curve=score_curve(scores, controller._settings.batch, controller._settings.maximize),
            controller=controller,
        )


def _gist(error: str) -> str:
    """One line of an error: the exception that ends a traceback, or else the first."""
    lines = error.strip().splitlines()
    return f"{lines[-1 if lines[0].startswith('Traceback') else 0].removesuffix(' at:').rstrip('.'):.300}."
