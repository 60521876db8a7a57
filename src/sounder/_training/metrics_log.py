"""Turning what the schemes count into rows of metrics."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from sounder._config.measure import ENV_CHANGES
from sounder._config.schedules import Progress, value_at
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._health.setup import EARLY_ROWS
from sounder._kernels.cache import clock
from sounder._schemes.job import State
from sounder._schemes.opponents import OpponentPool
from sounder._training import diagnostics
from sounder._training.env_changes import EnvChanges
from sounder._training.info_columns import InfoColumns
from sounder._training.plan import Plan
from sounder._training.reward_rate import RewardRate
from sounder._training.spent import Spent

_FEWEST_STEPS, _SHARE_OF_STEPS, _LONGEST_SECONDS = 2000, 0.005, 30.0
"""Rows thin out as a run grows, so that a long run's metrics stay small."""
_FIRST_EPISODES = 20
COUNTERS = ("worker_restarts", "env_restarts", "skipped_updates", "dropped_gradients", "dropped_rollouts")


class MetricsLog:
    """A run's rows of metrics, its clock, and its window of the latest episodes."""

    def __init__(self, plan: Plan, states: Sequence[State], opponents: OpponentPool | None = None) -> None:
        self._plan, self._states, self._opponents = plan, states, opponents
        state = self._state = states[0]
        self._metrics = state.metrics.run
        self.rows: list[dict[str, Any]] = []
        self.returns: deque[float] = deque(maxlen=plan.options.target_window)
        self.lengths: deque[int] = deque(maxlen=plan.options.target_window)
        self.episodes = 0
        self.counters = dict.fromkeys(COUNTERS, 0)
        self.return_mean: float | None = None
        taught = plan.config.teacher is not None
        self.first_returns: list[float] | None = None if state.policy.moments.count or taught else []
        """The first episodes' returns, as a baseline; None if the run began with a trained agent, or has a teacher."""
        self.elsewhere = Spent()
        """What other trainers have spent of the same budget."""
        self._seconds = 0.0
        self._surplus = 0.0
        """Work beyond the last row's time. Workers report in lumps, and a gap between them is no wait."""
        self._started: float | None = None
        lowered = [each.policy.network.lowered for each in states]
        self.env_changes = EnvChanges(plan, [name for each in lowered if each for name in each.shared])
        self.infos = InfoColumns()
        self._rate = RewardRate(plan.options.target_window) if plan.options.duration else None
        self.logged_by_hooks: set[str] = set()
        self.best_score = -math.inf
        """The score that a row must reach to make the best checkpoint."""
        self._diagnostics = [diagnostics.Diagnostics(each.policy) for each in states]

    @property
    def seconds(self) -> float:
        return self._seconds + (0.0 if self._started is None else clock() - self._started)

    @property
    def progress(self) -> Progress:
        """The steps, and the share that is spent of all that this trainer can still come to have."""
        options, steps = self._plan.options, self._state.steps
        if options.steps:
            return Progress(steps, steps / max(options.steps - self.elsewhere.steps, steps, 1))
        if options.seconds and (seconds := self.seconds):
            return Progress(steps, seconds / max(options.seconds - self.elsewhere.seconds, seconds))
        return Progress(steps, 0)

    @property
    def spent(self) -> Spent:
        """All that is spent of the budget, here and elsewhere."""
        return self.elsewhere.plus(Spent(self._state.steps, self.seconds))

    @property
    def rate_columns(self) -> dict[str, Any]:
        """The columns on the reward for each unit of time, as they now stand. Without `duration` there are none."""
        return self._rate.columns() if self._rate else {}

    def start_clock(self) -> None:
        self._started = clock()

    def stop_clock(self) -> None:
        self._seconds, self._started = self.seconds, None

    def absorb(self, batches: Sequence[Batch]) -> None:
        """Take in the episodes that have ended, and look in the batches for what one in every row would miss."""
        for measurer, batch in zip(self._diagnostics, batches, strict=False):
            measurer.clocks.watch(batch)
        metrics = self._metrics
        if self._rate:
            self._rate.absorb(metrics)
        if metrics.returns:
            self._add_episodes(metrics.returns, metrics.lengths)
            if self.first_returns is not None:
                wanted = max(_FIRST_EPISODES, self._plan.options.envs or 0) - self.episodes
                self.first_returns += metrics.returns[: max(0, wanted)]
            self.episodes += len(metrics.returns)
            metrics.returns, metrics.lengths = [], []

    def reached(self, target: float) -> bool:
        return len(self.returns) == self.returns.maxlen and (self.return_mean or 0.0) >= target

    def row_is_due(self) -> bool:
        steps, seconds = self._since_last_row()
        return steps >= max(_FEWEST_STEPS, _SHARE_OF_STEPS * self._state.steps) or seconds >= _LONGEST_SECONDS

    def has_news(self) -> bool:
        return self._since_last_row()[0] > 0

    def row(self, batches: Sequence[Batch], scores: dict[str, Any]) -> dict[str, Any]:
        """The state of the run, with means over the time since the last row. `scores` are an evaluation's.

        `batches` has each policy's latest, or none if a worker may already be writing to them again.
        """
        state, metrics = self._state, self._metrics
        steps, seconds = self._since_last_row()
        row: dict[str, Any] = {
            "steps": state.steps,
            "seconds": seconds + (self.rows[-1]["seconds"] if self.rows else 0.0),
            "return_mean": self.return_mean,
            "return_std": self._return_std(),
            "length_mean": sum(self.lengths) / len(self.lengths) if self.lengths else None,
            **self.rate_columns,
            "episodes": self.episodes,
            "updates": state.updates,
            "steps_per_second": steps / max(seconds, 1e-9),
            "lr": value_at(self._plan.algorithm.lr, self.progress),
        }
        for each in self._states:
            row |= {each.metrics.column(name): value for name, value in _gradient_norm(each.metrics).items()}
        refused = sum(each.metrics.descent[2] for each in self._states)
        means = {name: total / weight for name, (total, weight) in metrics.means.items()}
        row["lr"] = means.pop("lr", row["lr"])
        paces = {int(name[5:]): means.pop(name) for name in list(means) if name.startswith("pace/")}
        counts = metrics.totals | {"skipped_updates": refused, "env_restarts": len(metrics.failures)}
        row |= {name: count + int(counts.get(name, 0)) for name, count in self.counters.items()}
        row |= self._time_shares(seconds) | diagnostics.pace(paces)
        row |= {name: mean for name, mean in means.items() if name not in row} | self.infos.of_training(
            metrics
        )
        if changes := self.env_changes.changes(state.steps):
            row[ENV_CHANGES] = changes
        for each, measurer, batch in itertools.zip_longest(self._states, self._diagnostics, batches):
            own = each.algorithm.columns() | measurer.measure(batch, len(self.rows) < EARLY_ROWS)
            row |= {each.metrics.column(name): value for name, value in own.items()}
        return _finite(row | ({"rating": self._opponents.rating} if self._opponents else {}) | scores)

    def add_row(self, batches: Sequence[Batch], scores: dict[str, Any]) -> dict[str, Any]:
        self.absorb(())
        row = self.row(batches, scores)
        for measurer in self._diagnostics:
            measurer.start_next_row()
        self.counters = {name: row[name] for name in COUNTERS}
        (_, seconds), work = self._since_last_row(), sum(self._busy_seconds().values())
        self._surplus = min(max(0.0, self._surplus + work - seconds), work)
        self._metrics.take_notes()
        for each in self._states:
            each.metrics.descent[:] = 0
        self.rows.append(row)
        return row

    def to_saved(self) -> dict[str, Any]:
        window = {
            "returns": list(self.returns),
            "lengths": list(self.lengths),
            "first_returns": self.first_returns,
            "rate": self._rate and self._rate.to_saved(),
        }
        known = {"flags": self.infos.to_saved(), "stages": self.env_changes.to_saved()}
        return (
            {"seconds": self.seconds, "episodes": self.episodes, "counters": self.counters} | window | known
        )

    def restore(self, saved: dict[str, Any]) -> None:
        """Returns from an environment that has since changed are left behind."""
        self._seconds, self.episodes = float(saved["seconds"]), int(saved["episodes"])
        self.counters = {name: int(saved["counters"].get(name, 0)) for name in COUNTERS}
        self.env_changes.restore(saved.get("stages"))
        changed = self.env_changes.since_checkpoint
        self.infos.restore(saved.get("flags", ({}, {})))
        if self._rate and saved.get("rate") and not changed:
            self._rate.restore(saved["rate"])
        first = None if changed else saved.get("first_returns")
        self.first_returns = None if first is None else [float(value) for value in first]
        if saved["returns"] and not changed:
            self._add_episodes(list(map(float, saved["returns"])), list(map(int, saved["lengths"])))

    def _add_episodes(self, returns: list[float], lengths: list[int]) -> None:
        self.returns.extend(returns)
        self.lengths.extend(lengths)
        self.return_mean = math.fsum(self.returns) / len(self.returns)

    def _return_std(self) -> float | None:
        if self.return_mean is None:
            return None
        if min(self.returns) == max(self.returns):  # The mean of equal numbers can be off by a rounding.
            return 0.0
        return math.dist(self.returns, [self.return_mean] * len(self.returns)) / math.sqrt(len(self.returns))

    def _since_last_row(self) -> tuple[int, float]:
        last: dict[str, Any] = self.rows[-1] if self.rows else {"steps": 0, "seconds": 0.0}
        return self._state.steps - last["steps"], self.seconds - last["seconds"]

    def _busy_seconds(self) -> dict[str, float]:
        """The mean worker's time since the last row, and a central learner's."""
        totals, workers = self._metrics.totals, self._plan.options.workers or 1
        busy = {name: totals.get(name, 0.0) / workers for name in ("time_env", "time_act", "time_learn")}
        busy["time_learn"] += totals.get("time_learner", 0.0)
        if self._plan.options.eval_every or self._plan.options.limits or "time_eval" in totals:
            busy["time_eval"] = totals.get("time_eval", 0.0)
        return busy

    def _time_shares(self, seconds: float) -> dict[str, float]:
        """Where workers and a central learner overlap, the shares are scaled to add up to 1."""
        busy = self._busy_seconds()
        total = sum(busy.values())
        working = min(1.0, (total + self._surplus) / max(seconds, 1e-9)) if total else 0.0
        shares = {name: working * part / (total or 1) for name, part in busy.items()}
        return shares | {"time_wait": 1 - working}


def _gradient_norm(metrics: Metrics) -> dict[str, float]:
    applied, norms, _ = metrics.descent.tolist()
    return {"gradient_norm": norms / applied} if applied else {}


def _finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
