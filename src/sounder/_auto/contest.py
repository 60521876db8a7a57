"""The run that "auto" makes: its candidates take turns, and the one that promises most gets the most."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from sounder._auto import allocation, lending
from sounder._auto.budget import DEFAULT_SECONDS
from sounder._auto.candidate import Candidate
from sounder._auto.field import Field
from sounder._auto.record import Record
from sounder._auto.standings import Standings
from sounder._config.measure import EVAL_RATE, RATE
from sounder._config.options import STOPS
from sounder._health.findings import Finding
from sounder._health.learning import time_limit_in_steps
from sounder._training.callbacks.progress import clock
from sounder._training.config import Config
from sounder._training.display import Display
from sounder._training.results import VERDICT, Run
from sounder._training.signals import Signals
from sounder._workers import staying_connected
from sounder.errors import ConfigError, SounderError

_SHORTEST_TURN, _LONGEST_TURN, _TURN_FOR_A_SCORE = 0.03, 0.4, 7
"""A turn is a share of the budget between these two, and so many times what the candidate's last score cost."""
_SCORE = "score/"


class Contest:
    """`launch` drives this as it does a `Trainer`. A step is one candidate's turn."""

    def __init__(self, config: Config, resources: contextlib.ExitStack) -> None:
        if config.options.eval_every:
            raise ConfigError(
                "auto evaluates each candidate after each of its turns, so it takes no eval_every."
            )
        if all(vars(config.options)[stop] is None for stop in STOPS):
            config = dataclasses.replace(
                config, options=dataclasses.replace(config.options, seconds=DEFAULT_SECONDS)
            )
        self.display, self.signals = Display(), Signals()
        self.stop_reason: str | None = None
        self._record, self._resources = Record(config, resources), resources
        self._config = self._record.config
        self._turns: dict[str, float] = {}
        """The length of each candidate's next turn."""
        self._turn_ends: float | None = None
        self._borrowers: list[Candidate] = []
        self._shown: set[str] = set()
        self._has_begun = self._is_open = self._save_wanted = False

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Each candidate sets the process up for its own turns."""
        yield

    def start(self) -> None:
        config, options, record = self._config, self._config.options, self._record
        cluster = staying_connected(
            options.backend, options.address, options.workers, options.cpus_per_worker
        )
        self._resources.enter_context(cluster)
        saved = record.state.get("field")
        field = self._field = Field(
            config, saved, self._resources, self._after_update, self.display, self.signals
        )
        self._standings = Standings(field)
        if record.best:
            self._standings.restore(record.state["standings"], record.best)
        elif config.init:  # So that the run gives no worse an agent than it was given.
            self._standings.score(field.running[0])
        self.stop_reason = self._limit_reached()
        if not self.stop_reason:
            self._standings.reopen()
        with self.signals.held():
            record.open([each.trainer for each in field.candidates.values()], field.spent.steps, self.display)
            field.keep_folders()
            self._has_begun = self._is_open = True
            if not self.stop_reason:
                self._save()
        if self.stop_reason:
            self._standings.conclude(options.eval_episodes)

    def step(self) -> None:
        field = self._field
        if allocation.in_doubt(field.curves(), field.done):
            field.call_up_a_reserve()
        candidate = field.candidates[allocation.next_turn(field.curves(), field.done)]
        self._give_turn(candidate)
        self.stop_reason = candidate.trainer.stop_reason or self._limit_reached()
        if self.stop_reason:
            self._standings.conclude(self._config.options.eval_episodes)
            self._warn_of_a_small_budget()
            return
        with self.signals.held():
            self._record.add_row(self._row())
            self._show_findings()
            if self._save_wanted or self._record.save_is_due():
                self._save()

    def finish(self) -> None:
        """Save every candidate, and the best agent. A second call does nothing."""
        if not self._is_open:
            return
        with self.signals.held():
            self._is_open = False
            self._field.share_spending()
            for candidate in self._field.candidates.values():
                candidate.trainer.finish()
            self._standings.settle_for_the_latest()
            rows, row = self._record.rows, self._row()
            if not rows or (rows[-1]["steps"], rows[-1].get(VERDICT)) != (row["steps"], row.get(VERDICT)):
                self._record.add_row(row)
            self._save()
            self._show_findings()
            self._show_progress()

    def result(self, reason: str | None = None) -> Run:
        if not self._has_begun:
            raise KeyboardInterrupt  # Only that asks for a result before there is any agent.
        best, spent, folder = self._standings.best, self._field.spent, self._config.folder
        policies, evaluation = best.candidate.trainer.policies, self._standings.evaluation
        run = Run(
            agent=policies.agent(best.policies),
            steps=spent.steps,
            seconds=spent.seconds,
            stop_reason=reason or self.stop_reason or "stopped",
            path=folder.path if folder else None,
            metrics=self._record.rows,
            findings=self._findings(),
            agents=policies.agents(best.policies),
            algo=best.candidate.entry.as_algo(),
            evaluation=evaluation,
            verdict=self._standings.verdict(),
        )
        self._record.close(run)
        return run

    # A turn.

    def _give_turn(self, candidate: Candidate) -> None:
        field, trainer, curves = self._field, candidate.trainer, self._field.curves()
        field.clear_the_way(candidate)
        field.share_spending()
        self._turn_ends = curves[candidate.name].spent + self._turns.get(candidate.name, _SHORTEST_TURN)
        # Steps of a worse policy than its own would only dilute a buffer.
        level = curves[candidate.name].trend()[0]
        behind = (field.candidates[name] for name, x in curves.items() if x.trend()[0] < level)
        self._borrowers = [each for each in behind if lending.can_lend(trainer, each.trainer)]
        try:
            trainer.reclaim_workers()
            with trainer.turn():
                while self._turn_ends is not None and not trainer.stop_reason:
                    trainer.step()
        except SounderError as error:
            if type(error) not in (SounderError, ConfigError):  # The others are no one candidate's fault.
                raise
            field.drop(candidate, error)

    def _after_update(self, candidate: Candidate) -> None:
        trainer, budget = candidate.trainer, self._field.budget
        self._save_wanted |= self.signals.save_requested
        self._standings.note_changes(candidate)
        for borrower in self._borrowers:
            lending.lend(trainer, borrower.trainer, candidate.name)
        if self.display.is_due():
            self._show_progress()
        is_over = candidate.has_learnt and budget.share(candidate.spent) >= (self._turn_ends or 0)
        if is_over or self._save_wanted or trainer.limit_reached():
            started, self._turn_ends = time.perf_counter(), None
            score = self._standings.score(candidate)
            trainer.scores = score.columns
            trainer.policies.metrics.totals["time_eval"] += time.perf_counter() - started
            turn = _TURN_FOR_A_SCORE * budget.share(score.cost)
            self._turns[candidate.name] = min(max(turn, _SHORTEST_TURN), _LONGEST_TURN)

    def _limit_reached(self) -> str | None:
        self._field.share_spending()
        return next(filter(None, (each.trainer.limit_reached() for each in self._field.running)), None)

    # What the user sees.

    def _row(self) -> dict[str, Any]:
        """Return the run's totals, the best agent's scores, and each candidate's latest score by the measure."""
        candidates, best = self._field.candidates, self._standings.best
        log, (column, sign, *_) = best.candidate.trainer.log, best.candidate.trainer.plan.measure
        row = self._field.spent._asdict() | {
            "return_mean": best.columns.get("eval_return"),
            "episodes": sum(each.trainer.log.episodes for each in candidates.values()),
            **{name: log.rows[-1].get(name) for name in log.logged_by_hooks if log.rows},
            **best.columns,
            **{_SCORE + name: sign * each.points[-1][1] for name, each in candidates.items() if each.points},
        }
        if self._standings.measure.column == EVAL_RATE:
            row[RATE] = best.columns.get(EVAL_RATE)
        if self._config.options.best_by:
            row[column] = self._standings.best_value
        return row | {VERDICT: verdict} if (verdict := self._standings.verdict()) else row

    def _findings(self) -> list[Finding]:
        """A candidate that lost was starved, so what it shows is no sign of a fault, unless it lost by being quick."""
        own = self._standings.best.candidate.trainer.findings
        every = (finding for each in self._field.candidates.values() for finding in each.trainer.findings)
        unfair = [finding for finding in every if finding.code == time_limit_in_steps.__name__]
        return own if any(finding in own for finding in unfair) else [*own, *unfair[:1]]

    def _show_findings(self) -> None:
        for finding in self._findings():
            if finding.code not in self._shown:
                self._shown.add(finding.code)
                self.display.warn(f"[{self._standings.best.candidate.name}] {finding}")

    def _warn_of_a_small_budget(self) -> None:
        if self.stop_reason in ("steps", "seconds") and not any(x.has_learnt for x in self._field.running):
            self.display.warn(
                f"The budget bought {self._field.spent.steps:,} steps, too few for any candidate to get past its "
                f"warm-up. Raise {self.stop_reason}."
            )

    def _show_progress(self) -> None:
        spent, options = self._field.spent, self._config.options
        done = min(1.0, self._field.done) if options.steps or options.seconds else None
        scores = [
            f"{name[len(_SCORE) :]} {x:,.4g}" for name, x in self._row().items() if name.startswith(_SCORE)
        ]
        steps = f"{spent.steps:,} steps" + ("" if done is None else f" ({done:.0%})")
        won = f" | {self._standings.best.candidate.name} won" if self._standings.evaluation else ""
        self.display.show(
            f"{steps} | {', '.join(scores) or 'no score yet'} | {clock(spent.seconds)}{won}", done
        )

    def _save(self) -> None:
        self._save_wanted, field, standings = False, self._field, self._standings
        if self._config.folder:
            for candidate in field.candidates.values():
                candidate.trainer.save()
            state = {"field": field.to_saved(), "standings": standings.to_saved()}
            self._record.save(field.spent.steps, standings.best.to_saved(), state, self._findings())
