"""Logging what a player does in an environment."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sounder._agent.policy import Policy
from sounder._config import schema
from sounder._data import conversion, ragged
from sounder._data.batch import OBSERVED, Batch
from sounder._data.dataset import Dataset
from sounder._data.reading.loading import Loaded
from sounder._data.trajectories import Trajectories, joined
from sounder._envs.games import Games
from sounder._envs.source import resolve
from sounder._rollout.collector import Collector
from sounder._rollout.evaluation import VECTOR_WIDTH, Evaluator
from sounder._rollout.mapping import Players, as_player
from sounder._rollout.outcomes import MAX_STEPS
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._agent.agent import Agent

_OF_A_STEP = (*OBSERVED, "actions", "rewards", "terminated")


def record(
    player: "Agent | Callable[..., Any] | Literal['random']",
    env: Any,
    *,
    steps: int | float | str | None = None,
    episodes: int | None = None,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Dataset:
    """Return a `Dataset` of the episodes that `evaluate` would play, until the first of `steps` and `episodes`.

    `player` is an `Agent`, a function from an observation to an action, or "random". A log shows only what other
    actions would have earned if it holds some, so `deterministic=False` often gives a better one to learn from.
    """
    if (own := as_player(player)) is None:
        raise ConfigError(
            "record takes an Agent, such as run.agent or sounder.load(path), a function from an observation to an "
            f"action, or 'random'. It cannot take {player!r:.80}."
        )
    if steps is None and episodes is None:
        raise ConfigError("Say how much to record, with steps= or episodes=.")
    limits = {
        "steps": steps,
        "episodes": episodes,
        "max_steps": MAX_STEPS if max_steps is None else max_steps,
    }
    read = {name: schema.read(name, schema.integer(), x) for name, x in limits.items() if x is not None}
    most_steps, most_episodes = (read.get(name, 2**40) for name in ("steps", "episodes"))
    seed = schema.read("seed", schema.integer(0), seed or 0)
    atari, at_once = (own.atari, VECTOR_WIDTH) if isinstance(own, Policy) else (None, 1)
    source = resolve(env, env_kwargs, atari)
    if callable(own):  # A function was written for the observations as the environment gives them.
        source = dataclasses.replace(source, unnormalised=("rewards",))
    with contextlib.closing(_Recorder(source, min(most_steps, most_episodes), seed, at_once)) as recorder:
        return Dataset._of(recorder.record(own, deterministic, most_steps, read["max_steps"]))


class _Recorder(Evaluator):
    """An evaluator that keeps every step."""

    def record(self, player: Any, deterministic: bool, steps: int, max_steps: int) -> Loaded:
        if isinstance(envs := self._envs, Games):
            raise ConfigError(f"A Dataset holds the steps of one agent, and {envs.source.name} has several.")
        collector = self._seat(Players({None: player}, [None]), deterministic)
        runner = collector.runners[0]
        runner.encoded = runner.learning = runner.rollout.keeps_every_final = True
        played: list[Trajectories] = []
        interfaces: list[Interface] = []
        capped, restricted = 0, False
        with self._generators:
            for _ in self._rounds(collector):
                wanted = min(self._width, len(self._seeds) - len(played))
                for episode in self._episodes(collector, min(max_steps, steps))[:wanted]:
                    if steps:
                        played.append(episode.up_to(steps, runner.rollout.interface))
                        interfaces.append(runner.rollout.interface)
                        restricted |= episode.is_restricted(played[-1].steps, runner.rollout.interface)
                        capped += played[-1].steps == max_steps and not episode.has_ended
                        steps -= played[-1].steps
                if not steps:
                    break
        if capped:
            warnings.warn(
                f"{capped} of {len(played)} episodes were stopped at max_steps={max_steps:,}.", stacklevel=3
            )
        last, given = interfaces[-1], envs.interfaces[0]
        played[:] = [conversion.with_masks_for(*pair, last) for pair in zip(played, interfaces, strict=True)]
        whole = joined(played)
        always = given.masks and not given.masks_optional
        has_masks = whole.masks is not None and (always or restricted)
        if not has_masks:
            whole = dataclasses.replace(whole, masks=None, final_masks=None)
        seen = structure.describe(runner.rollout.interface.observations.space)
        if [*whole.observations] == [path for path, _ in structure.leaves(given.observations.space)]:
            seen = given.observation_space
        acted = runner.rollout.interface.action_space
        own = Interface(
            seen,
            acted,
            (given.masks or "info") if has_masks else None,
            next_masks=given.next_masks,
            stacks=True,
        )
        own = ragged.with_room_for(own, whole.observations, whole.finals)
        return Loaded(conversion.with_masks_for(whole, last, own), own)

    def _episodes(self, collector: Collector, max_steps: int) -> list["_Episode"]:
        """Play one episode in each environment, as an evaluation does."""
        batch = collector.runners[0].rollout
        episodes, taken = [_Episode() for _ in range(self._width)], 0
        playing = dict(enumerate(episodes))
        while playing:
            t, taken = taken % batch.steps, taken + 1
            if t == 0 and taken > 1:
                batch.continue_from(batch)
            outcome = collector.step(t)
            if outcome or taken == max_steps or t + 1 == batch.steps:
                for n, episode in list(playing.items()):
                    episode.has_ended = bool(batch.terminated[t, n] or batch.truncated[t, n])
                    if (is_over := episode.has_ended or taken == max_steps) or t + 1 == batch.steps:
                        if not np.isfinite(batch.rewards[: t + 1, n]).all():
                            raise self._envs.fault(n, "a reward of this episode is not finite.")
                        episode.keep(batch, t + 1, n, is_over)
                    if is_over:
                        collector.runners[0].require_finite(batch, t + 1)
                        del playing[n]
            if outcome:
                collector.restart(t)
        return episodes


class _Episode:
    """The rows of one episode as they come. Those of the observation after its last step are kept too."""

    def __init__(self) -> None:
        self.has_ended = False
        self._kept: list[tuple[Interface, dict[str, np.ndarray]]] = []

    def keep(self, batch: Batch, steps: int, n: int, is_over: bool) -> None:
        rows = {
            name: batch.block[name][: steps + (is_over and name in OBSERVED), n].copy() for name in _OF_A_STEP
        }
        self._kept.append((batch.interface, rows))

    def is_restricted(self, steps: int, interface: Interface) -> bool:
        """Return whether a mask forbade an action in its first steps."""
        rows = self._rows(interface)
        return (
            bool(interface.masks)
            and (rows["masks"] != interface.actions.present(rows["features"]))[:steps].any()
        )

    def _rows(self, interface: Interface) -> dict[str, np.ndarray]:
        """Return all of its rows, with the room that lists have come to have."""
        for then, rows in self._kept:
            if then is not interface:
                rows["features"] = then.observations.moved(rows["features"], interface.observations)
                if interface.actions.picks:
                    rows["masks"] = then.actions.moved(rows["masks"], interface.actions)
        whole = {name: np.concatenate([rows[name] for _, rows in self._kept]) for name in _OF_A_STEP}
        self._kept = [(interface, whole)]
        return whole

    def up_to(self, most: int, interface: Interface) -> Trajectories:
        rows = self._rows(interface)
        steps, layout = min(most, len(rows["rewards"])), interface.actions
        actions, masks = rows["actions"][:steps], rows["masks"] if interface.masks else None

        def observed(own: slice) -> dict[Any, np.ndarray]:
            nested = interface.observations.read(rows["features"][own], rows["pixels"][own])
            return ragged.leaves_of(interface.observations.space, nested)

        final, yes = slice(steps, steps + 1), np.ones(1, bool)
        return Trajectories(
            observations=observed(slice(steps)),
            actions=structure.flattened(layout.space, layout.batched(actions, layout.env_actions(actions))),
            rewards=rows["rewards"][:steps],
            masks=None if masks is None else masks[:steps],
            lengths=np.array([steps]),
            finals=observed(final),
            final_masks=None if masks is None else masks[final],
            final_known=yes,
            terminated=rows["terminated"][steps - 1 : steps],
            opens=yes,
            begins=yes,
            times=np.array([0]),
            spans=np.array([steps]),
        )
