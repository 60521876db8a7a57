"""Hindsight (Andrychowicz et al. 2017): a step is replayed as if its goal had been one that was reached later."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._data.minibatches import Drawn
from sounder._data.replay import STEP, Replay
from sounder._envs import structure
from sounder._envs.goals import ACHIEVED, DESIRED, GoalRules
from sounder._envs.observations import Leaf, ObservationLayout
from sounder._kernels.episodes import walk_ahead
from sounder.errors import ConfigError

_RELABELLED, _FARTHEST = 0.8, 1000
"""The share of steps that get a new goal, and from how many steps ahead it may come."""
_CHECKED = 64
_Tables = dict[str, np.ndarray]


def _table_of(leaf: Leaf) -> str:
    return "pixels" if leaf.in_pixels else "features"


class Hindsight:
    """`evidence` counts how real steps that met their goal ended, and is kept in checkpoints."""

    def __init__(self, layout: ObservationLayout, rules: GoalRules, evidence: dict[str, float]) -> None:
        self._space: Any = layout.space
        self._rules, self._evidence, self._checks_left = rules, evidence, _CHECKED
        self._leaves = {key: [x for x in layout.leaves if x.path[0] == key] for key in (ACHIEVED, DESIRED)}

    def relabel(self, replay: Replay, rng: np.random.Generator, drawn: Drawn, seen: _Tables) -> None:
        """`seen` has the first and the last observations of the paths."""
        steps, count = drawn.rewards.shape
        ahead = drawn.path[1].copy()
        walk_ahead(ahead, rng.random(count), replay.following, replay.columns["kind"], STEP, _FARTHEST)
        later = {name: np.empty((steps + 1, *x.shape[1:]), x.dtype) for name, x in seen.items()}
        replay.read(np.vstack([drawn.path[1:], ahead]), later)
        chosen = np.less(rng.random(count), _RELABELLED)

        achieved = self._goals(ACHIEVED, later, lambda rows: rows[:-1].reshape(steps * count, -1))
        old = self._goals(DESIRED, later, lambda rows: rows[:-1].reshape(steps * count, -1))
        new = self._goals(ACHIEVED, later, lambda rows: np.tile(rows[-1], (steps, 1)))
        if self._checks_left:
            self._checks_left -= 1
            self._require_same_rewards(self._rules.rewards(achieved, old, steps * count), drawn)
        rewards = self._rules.rewards(achieved, new, steps * count).reshape(steps, count)
        np.copyto(drawn.terminated, self._terminated(drawn, achieved, old, new, rewards), where=chosen)
        np.copyto(drawn.rewards, rewards, where=chosen)

        goal = {DESIRED: self._goals(ACHIEVED, later, lambda rows: rows[-1, chosen])}
        for leaf in self._leaves[DESIRED] if chosen.any() else ():
            rows = seen[_table_of(leaf)][0, chosen]
            leaf.write(goal, rows)
            seen[_table_of(leaf)][:, chosen, leaf.columns] = rows[:, leaf.columns]

    def _goals(self, key: str, tables: _Tables, pick: Callable[[np.ndarray], np.ndarray]) -> Any:
        parts = (leaf.read(pick(tables[_table_of(leaf)])) for leaf in self._leaves[key])
        return structure.assemble(self._space[key], parts)

    def _terminated(self, drawn: Drawn, achieved: Any, old: Any, new: Any, rewards: np.ndarray) -> np.ndarray:
        """An end that the old goal did not cause stays. Without a rule, meeting a goal does what it really did."""
        shape, count, rules = rewards.shape, rewards.size, self._rules
        if rules.says_when_it_ends:
            before, after = (rules.terminated(achieved, goal, count).reshape(shape) for goal in (old, new))
            return after | (drawn.terminated & ~before)
        met = drawn.is_step & (drawn.rewards >= rules.rewards(old, old, count).reshape(shape))
        for name, steps in (("goals_that_ended", met & drawn.terminated), ("goals_met", met)):
            self._evidence[name] = self._evidence.get(name, 0) + int(np.count_nonzero(steps))
        ends = 0 < self._evidence["goals_met"] == self._evidence["goals_that_ended"]
        return (ends & (rewards >= rules.rewards(new, new, count).reshape(shape))) | (drawn.terminated & ~met)

    def _require_same_rewards(self, computed: np.ndarray, drawn: Drawn) -> None:
        """Goals are kept in float32, so one at the very edge of a threshold may fall on its other side."""
        computed, given = computed.reshape(drawn.rewards.shape)[0], drawn.rewards[0]
        wrong = ~np.isclose(computed, given, rtol=1e-3, atol=1e-4)
        if len(np.unique(drawn.path[1, wrong])) > max(1, 0.02 * len(wrong)):
            raise ConfigError(
                f"hindsight=True needs step's reward to be compute_reward({ACHIEVED}, {DESIRED}, info). For one "
                f"step that is {computed[wrong][0]:g}, and step gave {given[wrong][0]:g}. Look for a wrapper that "
                "changes rewards or goals, or a term that depends on the action or on info."
            )
