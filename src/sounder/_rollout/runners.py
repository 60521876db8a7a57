"""Acting for a group of agents: a selector, with the memory and the feedback that it sees."""

import numpy as np

from sounder._data.batch import OBSERVED, Batch, diagnose, empty_list_hint
from sounder._envs.base import AgentGroup, Envs
from sounder._envs.games import Games
from sounder._rollout.selectors import Selector
from sounder._specs import feedback
from sounder._specs.lists import Outgrown
from sounder.errors import SounderError

DECISION = (*OBSERVED, "states", "starts")
"""The fields of a batch on which an action is chosen."""


class PolicyRunner(AgentGroup):
    """A runner for an agent that acts at every step, so that each step of the environments has a row."""

    rollout: Batch

    def __init__(self, envs: Envs, selector: Selector, steps: int = 1) -> None:
        super().__init__(envs, selector.places, selector.interface)
        self.envs, self.selector, self.encoded = envs, selector, selector.reads_features
        self.rollout = selector.blank_batch(steps, self.columns)
        if not self.learning:  # A learner's batches are shared, so the whole run makes room.
            self.rollout.on_outgrown = self._make_room
        self._feedback = selector.feedback
        self._clip = bool(envs.source.atari and envs.source.atari.clip_rewards)

    def begin(self) -> None:
        """Take up the first observations, which are in the last row."""
        batch = self.rollout
        batch.starts[-1] = batch.valid[-1] = True
        if self._feedback:
            batch.features[-1, :, -self._feedback :] = 0
        batch.continue_from(batch)
        self.selector.begin_episodes(range(self.columns))

    def act(self, t: int) -> None:
        if (failed := self.selector.choose(self.rollout, t, self.env_actions)) >= 0:
            raise self.cannot_act(self.rollout, t, failed)

    def observe(self, t: int, outcome: int) -> None:
        """Take up the results of step `t`, before any reset."""
        if width := self._feedback:
            batch = self.rollout
            after = batch.features[t + 1, :, -width:]
            feedback.advance(batch.interface.actions, batch.features[t, :, -width:], batch.actions[t], after)
            after[:, feedback.REWARD] = batch.rewards[t].clip(-1, 1) if self._clip else batch.rewards[t]
            after[batch.starts[t + 1]] = 0  # Some vectors spend a step on a reset.
        if outcome:
            self._end_episodes(t, outcome)

    def restart(self, t: int) -> None:
        """Take up the episodes that began after step `t`."""
        if self._feedback:
            self.rollout.features[t + 1, self.rollout.starts[t + 1], -self._feedback :] = 0

    def require_finite(self, batch: Batch, t: int) -> None:
        finite = np.isfinite(batch.features[t])
        if np.count_nonzero(finite) < finite.size:
            raise self.cannot_act(batch, t, int(finite.all(1).argmin()))

    def cannot_act(self, batch: Batch, t: int, column: int) -> SounderError:
        if problem := diagnose(batch, t, column):
            n, k = divmod(column, len(self.places))
            return self.envs.fault(n, f"{problem}.", agent=self.places[k])
        return SounderError(
            "The network's output is not finite, although its input is. Lower lr, or look for a division by "
            "zero, the log of zero or an index out of range in your module."
            + empty_list_hint(batch, t, column)
        )

    def _make_room(self, outgrown: Outgrown) -> None:
        """Let a list grow in the middle of a step, so that no episode is skipped or played again."""
        self.selector.resize(self.rollout.interface.grown(outgrown))
        self.rollout.resize(self.selector.interface)

    def _end_episodes(self, t: int, outcome: int) -> None:
        if self.encoded:
            self.require_finite(self.rollout, t + 1)


class TurnRunner(PolicyRunner):
    """A runner for agents that act at their own pace. Row 0 has each one's last decision, and row 1 its next."""

    envs: Games
    overruling: Selector | None = None
    """If there is one, it replaces the selector's actions. The selector still sees every step."""

    def __init__(self, games: Games, selector: Selector) -> None:
        super().__init__(games, selector)
        self.rollout.masks[:] = True
        self.due = np.zeros(self.columns, bool)
        self.chosen = np.zeros_like(self.rollout.actions[0])
        self._decision = [name for name in DECISION if self.rollout.block[name].size]

    def begin(self) -> None:
        self.due[:] = False
        self.selector.begin_episodes(range(len(self.envs.games)))
        self.observe(0, 0)

    def act(self, t: int) -> None:
        now = self.rollout
        np.greater(self.due, self.envs.paused.repeat(len(self.places)), out=now.valid[0])
        if len(columns := now.valid[0].nonzero()[0]):
            for array in map(now.block.arrays.__getitem__, self._decision):
                array[0, columns] = array[1, columns]
            for selector in filter(None, (self.selector, self.overruling)):
                if (failed := selector.choose_few(now, columns, self.env_actions)) >= 0:
                    raise self.cannot_act(now, 0, failed)
            self.chosen[columns], self.due[columns] = now.actions[0, columns], False

    def observe(self, t: int, outcome: int) -> None:
        now = self.rollout
        self.due |= now.valid[1]
        if width := self._feedback:
            shown = np.flatnonzero(now.valid[1] | now.truncated[0])
            told = now.features[0, shown, -width:]
            feedback.advance(now.interface.actions, told, self.chosen[shown], told)
            told[:, feedback.REWARD] = now.rewards[0, shown]
            told[now.starts[1, shown]] = 0
            now.features[1, shown, -width:] = told

    def restart(self, t: int) -> None:
        self.selector.begin_episodes(self.envs.ended)
        self.observe(0, 0)


def runner_for(envs: Envs, selector: Selector, steps: int = 1) -> PolicyRunner:
    """Return a runner that keeps no trajectories. Where every step has a row, it has room for so many."""
    return TurnRunner(envs, selector) if isinstance(envs, Games) else PolicyRunner(envs, selector, steps)
