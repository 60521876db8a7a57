"""Hindsight (Andrychowicz et al. 2017): a step is replayed as if its goal had been one that was reached later."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sounder._data.replay import Drawn, Replay
from sounder._data.replay_kernels import walk_ahead
from sounder._envs.goals import ACHIEVED, DESIRED, GoalRules
from sounder._specs import structure
from sounder._specs.leaf import Leaf
from sounder._specs.observations import ObservationLayout
from sounder.errors import ConfigError

_RELABELLED, _FARTHEST = 0.8, 1000
"""The share of steps that get a new goal, and from how many steps ahead it may come."""
EVIDENCE = ("goals_that_ended", "goals_met")
"""The names of the counts that say whether meeting a goal ends an episode."""
_CHECKED = 64
_GOALS_TO_JUDGE = 16
"""If this many steps that met their goal all got another reward than `compute_reward` gives, that is no accident."""
_Tables = dict[str, np.ndarray]


class _Outcome(NamedTuple):
    """What the environment says of `[step, sample]` steps under some goals. `met` is None where it is not needed."""

    rewards: np.ndarray
    terminated: np.ndarray | None
    met: np.ndarray | None


def _table_of(leaf: Leaf) -> str:
    return "pixels" if leaf.in_pixels else "features"


class Hindsight:
    """Gives steps new goals. `evidence` counts how real steps that met theirs ended, and is kept in checkpoints.

    The buffer keeps no `info`, so a step keeps the part of its reward that its goals do not explain, such as a toll.
    """

    def __init__(self, layout: ObservationLayout, rules: GoalRules, evidence: dict[str, float]) -> None:
        self._space: Any = layout.space
        self._rules, self._evidence, self._checks_left = rules, evidence, _CHECKED
        self._odd_goals: set[int] | None = set()
        """The steps that met their goal and got an unexplained reward, until one has met it and got none."""
        self._leaves = {key: [x for x in layout.leaves if x.path[0] == key] for key in (ACHIEVED, DESIRED)}

    def relabel(self, replay: Replay, rng: np.random.Generator, drawn: Drawn, seen: _Tables) -> None:
        """`seen` has the first and the last observations of the paths."""
        steps, count = drawn.rewards.shape
        ahead = drawn.path[1].copy()
        walk_ahead(ahead, rng.random(count), replay.following, replay.columns["kind"], _FARTHEST)
        later = {name: np.empty((steps + 1, *x.shape[1:]), x.dtype) for name, x in seen.items()}
        replay.read(np.vstack([drawn.path[1:], ahead]), later)
        chosen = np.less(rng.random(count), _RELABELLED)

        achieved = self._goals(ACHIEVED, later, lambda rows: rows[:-1].reshape(steps * count, -1))
        old = self._goals(DESIRED, later, lambda rows: rows[:-1].reshape(steps * count, -1))
        new = self._goals(ACHIEVED, later, lambda rows: np.tile(rows[-1], (steps, 1)))
        before, after = (self._outcome(achieved, goal, drawn) for goal in (old, new))
        unexplained = ~np.isclose(before.rewards, drawn.rewards, rtol=1e-3, atol=1e-4)
        self._require_same_rewards(drawn, before, unexplained[0])
        np.copyto(drawn.terminated, self._terminated(drawn, before, after, unexplained), where=chosen)
        np.copyto(drawn.rewards, after.rewards + unexplained * (drawn.rewards - before.rewards), where=chosen)

        goal = {DESIRED: self._goals(ACHIEVED, later, lambda rows: rows[-1, chosen])}
        for leaf in self._leaves[DESIRED] if chosen.any() else ():
            rows = seen[_table_of(leaf)][0, chosen]
            leaf.write(goal, rows)
            seen[_table_of(leaf)][:, chosen, leaf.columns] = rows[:, leaf.columns]

    def _goals(self, key: str, tables: _Tables, pick: Callable[[np.ndarray], np.ndarray]) -> Any:
        parts = (leaf.read(pick(tables[_table_of(leaf)])) for leaf in self._leaves[key])
        return structure.assemble(self._space[key], parts)

    def _outcome(self, achieved: Any, goal: Any, drawn: Drawn) -> _Outcome:
        shape, count, rules = drawn.rewards.shape, drawn.rewards.size, self._rules
        rewards, ends, met = (
            rules.rewards(achieved, goal, count),
            rules.terminated(achieved, goal, count),
            None,
        )
        if ends is None or self._odd_goals is not None:
            met = (rewards >= rules.rewards(goal, goal, count)).reshape(shape)
        return _Outcome(rewards.reshape(shape), None if ends is None else ends.reshape(shape), met)

    def _terminated(self, drawn: Drawn, old: _Outcome, new: _Outcome, unexplained: np.ndarray) -> np.ndarray:
        """An end that the old goal did not cause stays. Without a rule, meeting a goal does what it really did."""
        if old.terminated is not None and new.terminated is not None:
            return new.terminated | (drawn.terminated & ~old.terminated)
        assert old.met is not None
        assert new.met is not None
        met = drawn.is_step & old.met & ~unexplained
        for name, steps in zip(EVIDENCE, (met & drawn.terminated, met), strict=True):
            self._evidence[name] = self._evidence.get(name, 0) + int(np.count_nonzero(steps))
        ends = 0 < self._evidence["goals_met"] == self._evidence["goals_that_ended"]
        return (ends & new.met) | (drawn.terminated & ~old.met)

    def _require_same_rewards(self, drawn: Drawn, computed: _Outcome, unexplained: np.ndarray) -> None:
        """Refuse rewards that differ often, or whenever a goal is met, since that difference depends on the goal."""
        positions, wrong = drawn.path[1], np.zeros_like(unexplained)
        if self._checks_left:
            self._checks_left -= 1
            if len(np.unique(positions[unexplained])) > max(1, 0.02 * len(positions)):
                wrong = unexplained
        if self._odd_goals is not None and computed.met is not None:
            self._odd_goals.update(positions[computed.met[0] & unexplained].tolist())
            if (computed.met[0] & ~unexplained).any():
                self._odd_goals = None
            elif len(self._odd_goals) >= _GOALS_TO_JUDGE:
                wrong = computed.met[0]
        if wrong.any():
            raise ConfigError(
                f"hindsight=True needs step's reward to be compute_reward({ACHIEVED}, {DESIRED}, info). For one "
                f"step that is {computed.rewards[0, wrong][0]:g}, and step gave {drawn.rewards[0, wrong][0]:g}. Look "
                "for a wrapper that changes rewards or goals, or a term that depends on the action or on info."
            )
