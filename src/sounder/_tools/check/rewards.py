"""Whether a turn-based game keeps PettingZoo's rules for rewards."""

import math
from collections import Counter

from sounder._envs.games import Games
from sounder._health.findings import Finding


class RewardAudit:
    """What `last` has paid each agent must be what `rewards` held for it after each step."""

    def __init__(self, games: Games) -> None:
        self._games, self.findings = games, list[Finding]()
        self._earned: Counter[object] = Counter()
        env, step = games.games[0].env, games.games[0].env.step

        def counted(action: object) -> None:
            step(action)
            self._earned.update(env.rewards if action is not None else {})

        env.step = counted

    def compare(self) -> None:
        """Look at the agents that the last step concerned, and keep the first difference."""
        if self.findings:
            return
        turn, episode = self._games.turns[0], self._games.episodes[0]
        for place in (*turn.due, *turn.left):
            name, paid = self._games.agents[place], episode.returns[place]
            if not math.isclose(paid, self._earned[name], abs_tol=1e-4, rel_tol=1e-4):
                self.findings.append(
                    Finding(
                        "rewards_miscounted",
                        f"last() has paid {name!r} {paid:g} in this episode, and `rewards` held "
                        f"{self._earned[name]:g} for it.",
                        "Training goes by last(), so a reward is lost or counted twice.",
                        "In step, set the mover's _cumulative_rewards to 0, clear and set rewards, and then call "
                        "_accumulate_rewards().",
                    )
                )
                return
        if episode.over:
            self._earned.clear()
