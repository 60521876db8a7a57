"""Whether a game hides something from a player, as far as random play shows."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._compiled_game import CompiledGame
from sounder._envs import infos
from sounder._envs.games import Games
from sounder._seeding import derive
from sounder.errors import EnvError

_EPISODES, _STEPS = 100, 6
"""The most episodes that are begun, and the steps that are taken in each."""


def hides_something(games: Games, groups: Sequence[Any]) -> bool:
    """Return whether agents move at once, or one that is to move cannot tell from its view what another sees.

    A `CompiledGame` says so by its `redraw`. The `groups` are a probe's, one for each agent. Continuous actions are
    left out, since their noise is there to explore and is no strategy.
    """
    if any(each.actions.continuous for each in games.interfaces):
        return False
    if isinstance(game := games.instance(0), CompiledGame) and game._can_redraw():
        return True
    rng = np.random.default_rng(0)
    known: dict[Any, Any] = {}
    with contextlib.suppress(EnvError):  # A worker will meet it too, and say more.
        for episode in range(_EPISODES):
            games.reseed(derive(0, "secrets", episode))
            games.begin(groups)
            for _ in range(_STEPS):
                due = [place for place, group in enumerate(groups) if group.rollout.valid[1, 0]]
                if len(due) > 1:
                    return True
                views = infos.contents(games.views(0))
                if known.setdefault((due[0], views[due[0]]), views) != views:
                    return True
                groups[due[0]].choose(rng)
                if games.step(groups, 0):
                    break
    return False
