"""One candidate: a trainer whose scores are kept, and which tells its contest of each update."""

import bisect
import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from sounder._auto import lineup
from sounder._auto.budget import Budget
from sounder._auto.curve import Curve, Points
from sounder._health.findings import Finding
from sounder._learning.base import OffPolicy
from sounder._runs.folder import CANDIDATES, RunFolder
from sounder._training.callbacks.evaluation import Evaluation
from sounder._training.callbacks.progress import ProgressReport
from sounder._training.callbacks.standard import callbacks_for
from sounder._training.config import Config
from sounder._training.display import Display
from sounder._training.launch import open_trainer
from sounder._training.plan import Plan
from sounder._training.spent import Spent
from sounder._training.trainer import Callback, CallbackFactory, Trainer

_PAST_A_WARMUP = 1.25


class Candidate:
    """Making one builds its trainer, or restores it from its folder. `on_update` is called before the user's hooks."""

    def __init__(
        self,
        entry: lineup.Entry,
        run: Config,
        resources: contextlib.ExitStack,
        on_update: Callable[["Candidate"], None],
    ) -> None:
        self.name, self._on_update = entry.name, on_update
        self.entry = entry._replace(algorithm=lineup.with_common_settings(entry.algorithm, run.algorithm))
        config = dataclasses.replace(
            run,
            algorithm=self.entry.algorithm,
            model=run.model if entry.model is None else entry.model,
            options=dataclasses.replace(run.options, track=None),
            trackers=(),
            folder=run.folder and RunFolder(run.folder.path / CANDIDATES / entry.name),
        )
        self.trainer = resources.enter_context(open_trainer(config, self._callbacks))
        self.points: list[tuple[Spent, float]] = []
        """Each score, after what this candidate had spent by then."""
        self.episode_cost: tuple[float, float] | None = None
        """The steps and seconds of one of its episodes in the last evaluation."""
        self.failed = False

    @property
    def spent(self) -> Spent:
        return Spent(self.trainer.steps, self.trainer.log.seconds)

    @property
    def has_learnt(self) -> bool:
        """Whether it is far enough past any warm-up for a score to say something."""
        algorithm = self.trainer.plan.algorithm
        return self.trainer.steps > (
            _PAST_A_WARMUP * algorithm.warmup if isinstance(algorithm, OffPolicy) else 0
        )

    def curve(self, budget: Budget) -> Curve:
        points, mean = (
            [(budget.share(spent), score) for spent, score in self.points],
            self.trainer.log.return_mean,
        )
        latest = -math.inf if mean is None else mean
        return Curve(budget.share(self.spent), points, latest, self._training_returns(budget))

    def to_saved(self) -> dict[str, Any]:
        points = [[*spent, score] for spent, score in self.points]
        return {"points": points, "episode_cost": self.episode_cost, "failed": self.failed}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.points = [(Spent(steps, seconds), score) for steps, seconds, score in saved["points"]]
        self.episode_cost, self.failed = saved["episode_cost"], saved["failed"]

    def _training_returns(self, budget: Budget) -> Points:
        """Return the mean return of the episodes that ended in each turn, if any did."""
        ends = [spent.steps for spent, _ in self.points]
        turns: list[list[float]] = [[] for _ in range(len(ends) + 1)]
        for row in self.trainer.log.rows:
            if (mean := row.get("undiscounted_return")) is not None:
                turns[bisect.bisect_left(ends, row["steps"])].append(mean)
        ended = zip(self.points, turns[:-1], strict=True)
        return [(budget.share(spent), statistics.fmean(means)) for (spent, _), means in ended if means]

    def _callbacks(self, plan: Plan) -> list[CallbackFactory]:
        """The contest evaluates, and shows only the findings that bear on the best agent."""
        kept = [kind for kind in callbacks_for(plan) if kind not in (Evaluation, ProgressReport)]
        return [functools.partial(_Turns, functools.partial(self._on_update, self)), *kept, _Notes]


class Relay(Display):
    """Shows a candidate's lines under its name, and none of its progress. `said` is shared, so that none repeats."""

    def __init__(self, name: str, display: Display, said: set[str]) -> None:
        super().__init__()
        self._name, self._display, self._said = name, display, said

    def say(self, message: str) -> None:
        first, *rest = message.split("\n")
        news = [line for line in rest if line not in self._said]
        self._said.update(news)
        self._display.say("\n".join([f"[{self._name}] {first}", *news]))

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._display.warn(f"[{self._name}] {message}")


class _Notes(ProgressReport):
    def on_finding(self, finding: Finding) -> None:
        if finding.code == "worker_silent":  # The turn will not end, so this cannot wait.
            super().on_finding(finding)


class _Turns(Callback):
    def __init__(self, on_update: Callable[[], None], trainer: Trainer) -> None:
        super().__init__(trainer)
        self.on_update = on_update  # type: ignore[method-assign]
