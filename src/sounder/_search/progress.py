"""Progress on stderr: a live bar in a terminal or notebook, and a line now and then in a log."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from sounder._health.findings import Finding
from sounder._search.controller import Controller
from sounder._search.evaluation import Scored

_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 10.0


class SearchDisplay:
    def __init__(self, controller: Controller, history: Sequence[Scored]) -> None:
        """It reads `history` as that grows."""
        self._controller, self._history = controller, history
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._print = functools.partial(console.print, soft_wrap=True)
        self._live = console.is_terminal or console.is_jupyter
        columns = (BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._counted = self._failed = 0
        self._task = self._bar.add_task("", total=controller._settings.budget, completed=len(history))
        self._shown = time.monotonic()
        self._reported: set[str] = set()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()
        self._print(self._status())

    @property
    def due(self) -> bool:
        return time.monotonic() - self._shown >= (_REDRAW_SECONDS if self._live else _LINE_SECONDS)

    def show(self) -> None:
        self._shown = time.monotonic()
        if self._live:
            self._bar.update(self._task, completed=len(self._history), description=self._status())
        else:
            self._print(self._status())

    def report(self, findings: Sequence[Finding]) -> None:
        """Print those that have not been printed."""
        for finding in findings:
            if finding.code not in self._reported:
                self._reported.add(finding.code)
                self._print(str(finding))

    def _status(self) -> str:
        settings, best = self._controller._settings, self._controller.best_score
        parts = [f"{len(self._history):,} of {settings.budget:,} evaluations"]
        if best is not None:
            parts.append(f"best {best:.6g}")
        if recent := [each.score for each in self._history[-settings.batch :] if not math.isnan(each.score)]:
            parts.append(f"mean {sum(recent) / len(recent):.6g}")
        self._failed += sum(each.error is not None for each in self._history[self._counted :])
        self._counted = len(self._history)
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        return ", ".join(parts)
