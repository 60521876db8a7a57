"""The run that "auto" makes: its candidates take turns, and the one that promises most gets the most."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

from sounder._algorithms.auto import Auto
from sounder._auto import allocation, lending, lineup
from sounder._auto.budget import DEFAULT_SECONDS, Budget
from sounder._auto.candidate import Candidate, Relay
from sounder._auto.judge import Judge
from sounder._auto.record import Record
from sounder._auto.standings import Standings
from sounder._config.options import STOPS
from sounder._health.findings import Finding
from sounder._training import first_look
from sounder._training.callbacks.progress import clock
from sounder._training.config import Config
from sounder._training.display import Display
from sounder._training.results import VERDICT, Run
from sounder._training.signals import Signals
from sounder._training.spent import Spent
from sounder._workers import staying_connected
from sounder.errors import ConfigError, SounderError

_SHORTEST_TURN, _LONGEST_TURN, _TURN_FOR_A_SCORE = 0.03, 0.2, 7
"""A turn is a share of the budget between these two, and so many times what the candidate's last score cost."""
_PATIENCE = 0.01
"""The share of the budget that an episode which never ends may take."""


class Contest:
    """`launch` drives this as it does a `Trainer`. A step is one candidate's turn."""

    def __init__(self, config: Config, resources: contextlib.ExitStack) -> None:
        options = config.options
        if options.eval_every:
            raise ConfigError(
                "auto evaluates each candidate after each of its turns, so it takes no eval_every."
            )
        if all(vars(options)[stop] is None for stop in STOPS):
            options = dataclasses.replace(options, seconds=DEFAULT_SECONDS)
        self._config, self._options, self._resources = (
            dataclasses.replace(config, options=options),
            options,
            resources,
        )
        self.display, self.signals = Display(), Signals()
        self.stop_reason: str | None = None
        self._record = Record(self._config, resources)
        self._candidates: dict[str, Candidate] = {}
        self._turns: dict[str, float] = {}
        """The length of each candidate's next turn."""
        self._turn_ends, self._borrowers = 0.0, list[Candidate]()
        self._said: set[str] = set()
        self._is_open = self._save_wanted = False

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Each candidate sets the process up for its own turns."""
        yield

    def start(self) -> None:
        options, record = self._options, self._record
        cluster = staying_connected(
            options.backend, options.address, options.workers, options.cpus_per_worker
        )
        self._resources.enter_context(cluster)
        self._choose_lineup()
        self._open_candidates()
        first = next(iter(self._candidates.values())).trainer
        judge = Judge(first, _PATIENCE * self._budget().most_steps(self._step_seconds))
        self._standings = Standings(judge, self._candidates, self._budget)
        if record.best:
            self._standings.restore(record.state, record.best)
        elif self._config.init:  # So that the run gives no worse an agent than it was given.
            for candidate in self._candidates.values():
                self._standings.score(candidate)
        self.stop_reason = self._limit_reached()
        with self.signals.held():
            record.open(first.plan, self._spent().steps, self.display)
            self._is_open = True
            if not self.stop_reason:
                self._standings.evaluation = None
                self._save()
        if self.stop_reason and not self._standings.evaluation:
            self._conclude()

    def step(self) -> None:
        done = self._budget().share(self._spent())
        if self._reserves and allocation.in_doubt(self._standings.curves(), done):
            self._try_to_open(self._reserves.pop(0))
        candidate = self._candidates[allocation.next_turn(self._standings.curves(), done)]
        self._give_turn(candidate)
        self.stop_reason = candidate.trainer.stop_reason or self._limit_reached()
        if self.stop_reason:
            self._conclude()
            return
        with self.signals.held():
            self._record.add_row(self._row())
            self._show_findings()
            if self._save_wanted or self._record.save_is_due():
                self._save()

    def finish(self) -> None:
        """Save every candidate, and the best agent. A second call does nothing."""
        with self.signals.held():
            self._share_spending()
            for candidate in self._candidates.values():
                candidate.trainer.finish()
            if self._is_open:
                self._is_open, rows, row = False, self._record.rows, self._row()
                if not rows or (rows[-1]["steps"], rows[-1].get(VERDICT)) != (row["steps"], row.get(VERDICT)):
                    self._record.add_row(row)
                self._save()
                self._show_findings()
                self._show_progress()

    def result(self, reason: str | None = None) -> Run:
        if not self._candidates or "_standings" not in vars(self):
            raise KeyboardInterrupt  # It came before there was any agent.
        best, spent, folder = self._standings.best, self._spent(), self._config.folder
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
            verdict=evaluation and self._standings.verdict(),
        )
        if run.verdict:
            self.display.say(run.verdict)
        self._record.close(run)
        return run

    # Starting candidates.

    def _choose_lineup(self) -> None:
        """A resumed run keeps the candidates that it chose, whatever would be chosen now."""
        config, state, auto = self._config, self._record.state, self._config.algorithm
        assert isinstance(auto, Auto)
        if state:
            self._step_seconds = float(state["step_seconds"])
            entries = None if auto.candidates else lineup.from_saved(state["lineup"])
        else:
            timed = dataclasses.replace(config, options=dataclasses.replace(config.options, workers=None))
            probe = first_look.look_at(
                dataclasses.replace(config.source, compiled=config.options.compiled), timed
            )
            self._step_seconds = probe.step_seconds
            most_steps = self._budget().most_steps(probe.step_seconds)
            entries = None if auto.candidates else lineup.suited_to(config, probe, most_steps)
        self._lineup, self._is_ours = entries or lineup.chosen_by_user(auto), entries is not None
        begun = state.get("points", {})
        if missing := begun.keys() - {entry.name for entry in self._lineup}:
            raise ConfigError(
                f"This run has the candidates {', '.join(begun)}. Name {', '.join(missing)} again."
            )
        self._reserves = [entry for entry in self._lineup if entry.reserve and entry.name not in begun]

    def _open_candidates(self) -> None:
        """Of the candidates that auto chose itself, one that cannot apply is left out."""
        entries, begun = (
            [x for x in self._lineup if x not in self._reserves],
            self._record.state.get("points", ()),
        )
        refusals = []
        for entry in entries:
            if not self._is_ours or entry.name in begun:
                self._open(entry)
            elif refusal := self._try_to_open(entry):
                refusals.append(refusal)
        if not self._candidates:
            raise refusals[0]

    def _try_to_open(self, entry: lineup.Entry) -> ConfigError | None:
        try:
            self._open(entry)
        except ConfigError as refusal:
            if vars(entry.algorithm).get(
                "hindsight"
            ):  # The observation has goals, and the rest may be missing.
                return self._try_to_open(
                    self._replace(entry, entry._replace(algorithm=type(entry.algorithm)()))
                )
            self._replace(entry, None)
            if self._candidates:
                self.display.say(f"{entry.name} is left out. {refusal}")
            return refusal
        return None

    def _replace(self, old: lineup.Entry, new: Any) -> Any:
        self._lineup = [x for entry in self._lineup if (x := new if entry is old else entry)]
        return new

    def _open(self, entry: lineup.Entry) -> None:
        self._clear_the_way(None)
        with contextlib.ExitStack() as opened:
            candidate = Candidate(entry, self._config, opened, self._after_update)
            trainer = candidate.trainer
            trainer.signals, trainer.display = self.signals, Relay(entry.name, self.display, self._said)
            trainer.log.elsewhere = self._spent()
            trainer.start()
            self._candidates[entry.name] = candidate
            self._resources.enter_context(opened.pop_all())

    def _clear_the_way(self, candidate: Candidate | None) -> None:
        """Local workers sleep while others have their turn. Those on Ray must give their reservations back."""
        if self._options.backend == "ray":
            for other in self._candidates.values():
                if other is not candidate:
                    other.trainer.release_workers()

    # A turn.

    def _give_turn(self, candidate: Candidate) -> None:
        trainer, curves = candidate.trainer, self._standings.curves()
        self._clear_the_way(candidate)
        self._share_spending()
        self._turn_ends = curves[candidate.name].spent + self._turns.get(candidate.name, _SHORTEST_TURN)
        # Steps of a worse policy than its own would only dilute a buffer.
        level = curves[candidate.name].trend()[0]
        self._borrowers = [self._candidates[name] for name, x in curves.items() if x.trend()[0] < level]
        try:
            trainer.reclaim_workers()
            with trainer.turn():
                while self._turn_ends and not trainer.stop_reason:
                    trainer.step()
        except SounderError as error:
            if (
                type(error) is not SounderError or len(curves) == 1
            ):  # Its subclasses are no one candidate's fault.
                raise
            candidate.failed = True
            self.display.warn(f"{candidate.name} is dropped. {error}")

    def _after_update(self, candidate: Candidate) -> None:
        trainer, budget = candidate.trainer, self._budget()
        self._save_wanted |= self.signals.save_requested
        for borrower in self._borrowers:
            lending.lend(trainer, borrower.trainer, candidate.name)
        if self.display.is_due():
            self._show_progress()
        is_last = trainer.stop_reason or trainer.limit_reached()
        if is_last or self._save_wanted or budget.share(candidate.spent) >= self._turn_ends:
            started, self._turn_ends = time.perf_counter(), 0.0
            score = self._standings.score(candidate)
            trainer.scores = score.columns
            trainer.policies.metrics.totals["time_eval"] += time.perf_counter() - started
            turn = _TURN_FOR_A_SCORE * budget.share(score.cost)
            self._turns[candidate.name] = min(max(turn, _SHORTEST_TURN), _LONGEST_TURN)

    def _conclude(self) -> None:
        self._standings.conclude(self._budget().share(self._spent()), self._options.eval_episodes)

    # The budget.

    def _spent(self) -> Spent:
        return functools.reduce(Spent.plus, (each.spent for each in self._candidates.values()), Spent())

    def _budget(self) -> Budget:
        return Budget.of(self._options, self._spent())

    def _share_spending(self) -> None:
        spent = self._spent()
        for candidate in self._candidates.values():
            candidate.trainer.log.elsewhere = spent.minus(candidate.spent)

    def _limit_reached(self) -> str | None:
        self._share_spending()
        return next(filter(None, (each.trainer.limit_reached() for each in self._candidates.values())), None)

    # What the user sees.

    def _row(self) -> dict[str, Any]:
        """Return the run's totals, the best agent's scores, and each candidate's latest score by the measure."""
        standings = self._standings
        sign = standings.best.candidate.trainer.plan.measure.sign
        row = self._spent()._asdict() | {
            "return_mean": standings.best.candidate.trainer.log.return_mean,
            "episodes": sum(each.trainer.log.episodes for each in self._candidates.values()),
            **standings.best.columns,
            **{f"score/{name}": sign * x.points[-1][1] for name, x in self._candidates.items() if x.points},
        }
        return row | {VERDICT: standings.verdict()} if standings.evaluation else row

    def _findings(self) -> list[Finding]:
        """A candidate that lost was starved, so what it shows is no sign of a fault."""
        return self._standings.best.candidate.trainer.findings

    def _show_findings(self) -> None:
        for finding in self._findings():
            if finding.code not in self._said:
                self._said.add(finding.code)
                self.display.warn(f"[{self._standings.best.candidate.name}] {finding}")

    def _show_progress(self) -> None:
        spent, options = self._spent(), self._options
        done = min(1.0, self._budget().share(spent)) if options.steps or options.seconds else None
        scores = [f"{name[6:]} {x:,.4g}" for name, x in self._row().items() if name.startswith("score/")]
        steps = f"{spent.steps:,} steps" + ("" if done is None else f" ({done:.0%})")
        self.display.show(f"{steps} | {', '.join(scores) or 'no score yet'} | {clock(spent.seconds)}", done)

    def _save(self) -> None:
        self._save_wanted, standings = False, self._standings
        if self._config.folder:
            for candidate in self._candidates.values():
                candidate.trainer.save()
            chosen = lineup.to_saved(self._lineup) if self._is_ours else []
            state = standings.to_saved() | {"lineup": chosen, "step_seconds": self._step_seconds}
            self._record.save(self._spent().steps, standings.best.to_saved(), state, self._findings())
