"""A log's steps as tables of numbers, beside what the player would have done in them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._agent.agent import Agent
from sounder._data.dataset import Dataset
from sounder._data.episodes import Episodes
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import Interface
from sounder._tools.estimate import players
from sounder._tools.estimate.players import Answers, Seen
from sounder.errors import ConfigError

_MOST_STEPS, _MOST_NUMBERS, _WIDEST = 500_000, 2**25, 2048
"""A longer log is sampled, since a fit would see few of its steps twice anyway."""
_LEAST_BLOCKS, _LIMIT = 50, 8


@dataclass(frozen=True)
class Transitions:
    """Each piece of the log has a row for each step, and one more for what the last led to."""

    observations: np.ndarray
    """`[row, n]`, standardised. They are all that the log has, of which the player may see only some."""
    context: np.ndarray
    """`[row, n]`, standardised: the player's memory, and the time where that matters."""
    layout: ActionLayout
    taken: np.ndarray
    """`[row, part]`: the log's actions."""
    chosen: np.ndarray
    """`[row, part]`: the player's."""
    rewards: np.ndarray
    """`[row]`, and 0 where there is no step."""
    goes_on: np.ndarray
    """`[row]`: the step has a future."""
    ends: np.ndarray
    """`[row]`: the last row of its piece, or that at which the clock runs out."""
    steps: np.ndarray
    """The rows whose reward is known, and what followed too."""
    starts: np.ndarray
    """The rows at which episodes begin."""

    @property
    def blocks(self) -> np.ndarray:
        """A number for each of the `steps`, which those of one episode share unless the log has only a few."""
        place = np.arange(len(self.steps)) * _LEAST_BLOCKS // len(self.steps)
        return np.unique(self.ends[self.steps] * _LEAST_BLOCKS + place, return_inverse=True)[1]

    def nearest(self, rng: np.random.Generator) -> np.ndarray:
        """Return places among the `steps` at which the log chose as the player would, the nearest in numbers first."""
        choices, places = len(self.layout.sizes), rng.permutation(len(self.steps))
        taken, chosen = self.taken[self.steps[places]], self.chosen[self.steps[places]]
        is_same = (taken == chosen)[:, :choices].all(1)
        apart = (_standardised(taken, taken) - _standardised(chosen, taken))[is_same, choices:]
        return places[is_same][np.argsort(np.square(apart).sum(1), kind="stable")]

    def own_return(self, gamma: float, steps: int) -> float:
        """Return the mean of what the log itself earned in so many `steps` from a start."""
        discounts, counts = gamma ** np.arange(steps), np.minimum(self.ends[self.starts] - self.starts, steps)
        episodes = zip(self.starts.tolist(), counts.tolist(), strict=True)
        return float(np.mean([self.rewards[first : first + n] @ discounts[:n] for first, n in episodes]))

    def with_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return what a critic reads, for the log's actions or for the player's."""
        choices = len(self.layout.sizes)
        numbers = _standardised(actions[:, choices:], self.taken[self.steps, choices:])
        options = self.layout.one_hot(actions[:, :choices].astype(int)) if choices else actions[:, :0]
        return np.concatenate([self.observations, self.context, options, numbers], 1, dtype=np.float32)


def transitions_of(
    player: Any, data: Dataset, clock: int | None, deterministic: bool, rng: np.random.Generator
) -> Transitions:
    own = data._interface
    if (width := own.observations.features + own.observations.pixels) > _WIDEST:
        raise ConfigError(
            f"estimate reads observations of up to {_WIDEST:,} numbers, and these have {width:,}. Values that are "
            "fitted to large images cannot be trusted."
        )
    pieces = _sampled(data, min(_MOST_STEPS, _MOST_NUMBERS // width), clock, rng)
    interface = player._interface if isinstance(player, Agent) else own
    logged = _seen(data, own, pieces)
    seen = logged if interface is own else _seen(data, interface, pieces)
    answers = _ask(player, data, seen, deterministic, rng)

    own_pieces = {
        name: vars(data._steps)[name][pieces] for name in ("terminated", "final_known", "begins", "times")
    }
    finals, rows = seen.firsts + seen.lengths, np.arange(len(seen.rewards))
    times = rows + (own_pieces["times"] - seen.firsts).repeat(seen.lengths + 1)
    left = (clock or len(data) + times.max() + 1) - times
    goes_on, is_step = left != 1, np.isfinite(seen.rewards) & (left > 0)
    goes_on[finals - 1] &= ~own_pieces["terminated"]
    is_step[finals - 1] &= own_pieces["final_known"] | ~goes_on[finals - 1]
    if not len(steps := np.flatnonzero(is_step)):
        raise ConfigError("The log has no step whose reward and next observation are both known.")
    observations = np.concatenate([logged.features, logged.pixels], 1, dtype=np.float32)
    context = np.column_stack([answers.memory, times]) if clock else answers.memory
    return Transitions(
        observations=_standardised(observations, observations[steps]),
        context=_standardised(context, context[steps]),
        layout=interface.actions,
        taken=seen.actions,
        chosen=answers.actions,
        rewards=np.nan_to_num(seen.rewards),
        goes_on=goes_on,
        ends=np.minimum(finals.repeat(seen.lengths + 1), rows + left.clip(1)),
        steps=steps,
        starts=seen.firsts[own_pieces["begins"]],
    )


def _ask(player: Any, data: Dataset, seen: Seen, deterministic: bool, rng: np.random.Generator) -> Answers:
    if isinstance(player, Agent):
        return players.ask_agent(player, seen, deterministic, rng)
    if callable(player):
        return players.ask_function(player, data._interface, seen, not data._loaded.bounds_are_inferred)
    return players.ask_chance(data._interface, seen, rng)


def _sampled(data: Dataset, most: int, clock: int | None, rng: np.random.Generator) -> np.ndarray:
    """Return which pieces are used. Under a clock, those are of no use whose times are unknown."""
    steps = data._steps
    if not steps.begins.any():
        raise ConfigError(
            "The log does not show where any episode begins, as its steps are shuffled. Give it in order, or with "
            "columns for the episode and the time."
        )
    order = rng.permutation(np.flatnonzero((steps.times >= 0) | (clock is None)))
    order = np.roll(order, -steps.begins[order].argmax())
    pieces = np.zeros(len(steps.lengths), bool)
    pieces[order[steps.lengths[order].cumsum() - steps.lengths[order] < most]] = True
    return pieces


def _seen(data: Dataset, interface: Interface, pieces: np.ndarray) -> Seen:
    parts, first = [], 0
    for chunk in data._encoded(interface):
        parts.append(_rows(chunk, pieces[first : (first := first + len(chunk.lengths))]))
    columns: Any = [None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True)]
    lengths = data._steps.lengths[pieces]
    return Seen._make([*columns, (lengths + 1).cumsum() - lengths - 1, lengths])


def _rows(chunk: Episodes, pieces: np.ndarray) -> list[np.ndarray | None]:
    steps, stops = pieces.repeat(chunk.lengths), chunk.lengths[pieces].cumsum()

    def with_finals(array: np.ndarray, finals: Any) -> np.ndarray:
        return np.insert(array[steps], stops, finals if np.isscalar(finals) else finals[pieces], axis=0)

    return [
        with_finals(chunk.features, chunk.final_features),
        with_finals(chunk.pixels, chunk.final_pixels),
        None if chunk.masks is None else with_finals(chunk.masks, chunk.final_masks),
        with_finals(chunk.actions, 0),
        with_finals(chunk.rewards, np.nan),
    ]


def _standardised(table: np.ndarray, like: np.ndarray) -> np.ndarray:
    mean, deviation = like.mean(0, np.float64), like.std(0, np.float64)
    return ((table - mean) / np.where(deviation > 0, deviation, 1)).clip(-_LIMIT, _LIMIT).astype(np.float32)
