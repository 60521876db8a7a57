"""What a run shows of itself: a summary at its start, its progress, and its findings."""

from collections.abc import Iterator, Sequence

import numpy as np

from sounder._algorithms import registry
from sounder._health.findings import Finding
from sounder._specs.interface import NO_PICK, Interface
from sounder._training.config import NO_ENV
from sounder._training.trainer import Callback, Trainer

_BLOCKS = "▁▂▃▄▅▆▇█"
_TREND_POINTS = 16


class ProgressReport(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._display, self._first = trainer.display, (trainer.steps, trainer.log.seconds)
        if notes := [*trainer.plan.notes, *trainer.policies.notes]:
            self._display.warn("\n".join(notes))

    def prepare(self) -> None:
        self._display.say("\n".join(dict.fromkeys(self._summary())))
        refusals = (job.learning_network.refusal for job in self._trainer.policies.jobs)
        for refusal in dict.fromkeys(filter(None, refusals)):
            self._display.warn(f"Not compiled: {refusal}. It runs on PyTorch.")

    def on_wait(self, starting: bool) -> None:
        if not starting:
            self.after_step()

    def on_finding(self, finding: Finding) -> None:
        self._display.warn(str(finding))

    def after_step(self) -> None:
        if self._display.is_due() and not self._trainer.stop_reason:
            self._show()

    def on_finish(self) -> None:
        self._show()

    def _show(self) -> None:
        options, steps, seconds = self._plan.options, self._trainer.steps, self._log.seconds
        rate = (steps - self._first[0]) / max(seconds - self._first[1], 1e-9)
        limits = [(options.steps - steps) / rate] if options.steps and rate else []
        limits += [options.seconds - seconds] if options.seconds else []
        left = f", {clock(max(0.0, min(limits)))} left" if limits else ""
        fraction = self._log.progress.fraction if options.steps or options.seconds else None
        done = "" if fraction is None else f" ({fraction:.0%})"
        line = f"{steps:,} steps{done} | {self._score()} | {rate:,.0f}/s | {clock(seconds)}{left}"
        self._display.show(line, fraction)

    def _score(self) -> str:
        """Return the latest score, with its trend over the rows so far."""
        log, opponents = self._log, self._trainer.policies.opponents
        column, score = ("rating", opponents.rating) if opponents else ("return_mean", log.return_mean)
        if self._plan.config.source is NO_ENV and log.rows:
            scored = [row for row in log.rows if row.get("eval_return") is not None]
            column = "eval_return" if scored else "policy_loss"
            score = (scored or log.rows)[-1].get(column)
        if score is None:
            return "learning" if self._plan.config.source is NO_ENV else "no episode has ended"
        text = f"{column.removesuffix('_mean')} {score:,.{2 if abs(score) < 100 else 1}f}"
        if history := [row[column] for row in log.rows if row.get(column) is not None]:
            change = score - history[len(history) * 3 // 4]
            text += f" {_sparkline(history)}" if self._display.graphic else f" ({change:+,.1f})"
        return text

    def _summary(self) -> Iterator[str]:
        plan, options = self._plan, self._plan.options
        envs = "compiled environments" if plan.env_is_compiled else "environments"
        worker = "Ray worker" if options.backend == "ray" else "worker"
        workers = f"1 {worker}" if options.workers == 1 else f"{options.workers} {worker}s"
        path = "compiled" if all(job.compiled for job in self._trainer.policies.jobs) else "autograd"
        name = registry.name_of(plan.algorithm)
        if plan.config.source is NO_ENV:
            yield f"{name} with no environment, {path}"
        else:
            yield f"{name} on {plan.source.name}: {options.envs} {envs}, {workers}, {path}"
        if plan.data is not None:
            yield str(plan.data)
        for spec in plan.policies:
            if agents := [str(agent) for agent in spec.agents if agent is not None]:
                listed = ", ".join(agents) if len(agents) <= 6 else f"{agents[0]} and {len(agents) - 1} more"
                yield f"the policy {spec.name!r} plays {listed}"
            yield from _reading(spec.architecture.interface)
        for name, value in plan.config.shared.items():
            yield f"the shared value {name!r} starts at {np.array2string(value.get().ravel(), threshold=6)}"
        if steps := self._trainer.steps:
            episodes = "" if plan.config.source is NO_ENV else "; the environments start new episodes"
            yield f"resuming at step {steps:,}{episodes}"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}" if minutes >= 60 else f"{minutes}:{seconds:02d}"
    )


def _sparkline(history: Sequence[float]) -> str:
    count = min(_TREND_POINTS, len(history))
    points = [history[(n + 1) * len(history) // count - 1] for n in range(count)]
    low, span = min(points), max(points) - min(points)
    return "".join(_BLOCKS[round((point - low) / (span or 1) * (len(_BLOCKS) - 1))] for point in points)


def _reading(interface: Interface) -> Iterator[str]:
    for leaf in interface.observations.images:
        channels, height, width = leaf.image or ()
        order = "channels last" if leaf.channels_last else "channels first"
        yield f"{leaf.name} {leaf.space.shape} is an image: {height} × {width}, {channels} deep, {order}"
    for each in interface.observations.collections:
        yield f"{each.name} is a {'graph' if each.is_graph else 'list'} of any size"
    if interface.may_index_a_list:
        yield NO_PICK
    if interface.offers_masks:
        yield f"action masks come from the environment's {interface.masks}"
    if interface.dependent_parts:
        yield f"each part of an action is chosen knowing the earlier ones: {interface.parts.order()}"
    if interface.state:
        yield f"critics also see the game's {interface.central_key}"
