"""Compiled games behind the interface that all games have."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sounder._compiled_env import EVERYONE, Position
from sounder._compiled_game import require_allowed
from sounder._compiled_observations import observation_in
from sounder._envs import base, infos
from sounder._envs.base import ENDED, RUNNING, TRUNCATED, AgentGroup
from sounder._envs.compiled import dealing, records
from sounder._envs.compiled.codec import codec_of, elements_of
from sounder._envs.compiled.dealing import FAILED, Seats, Table
from sounder._envs.compiled.instances import CompiledInstances
from sounder._envs.compiled.journal import MEMBER, STEPS
from sounder._envs.games import Episode, Games
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError


class CompiledGames(CompiledInstances, Games):
    """`CompiledGame`s, whose positions and episodes are in a `Table` for kernels to step and to deal from.

    Where Python has made a reset or a step, its position is put into the table, and dealt like the others.
    """

    def __init__(self, opened: Games) -> None:
        width = int(np.prod(opened.instance(0)._action_shape))
        super().__init__(opened, width, is_small=False)
        form, games = self._code.form, len(self.envs)
        rows = games * form.players
        self._outs = np.zeros((games, form.players), form.out)
        self._table = Table(
            entry=self._code.address,
            states=self.states,
            limit=self._limit,
            seats=np.zeros((0, 0), np.int64),
            paused=self.paused,
            fresh=np.zeros(games, bool),
            **{name: np.zeros(games, np.int64) for name in ("turns", "outcomes", "lengths")},
            outs=self._outs.reshape(-1).view(np.uint8).reshape(rows, -1),
            masks=np.ones((rows, form.options), bool),
            **{name: np.zeros(rows) for name in ("rewards", "returns", "owed")},
            moves=np.zeros(rows, np.int64),
            action=np.zeros(width, np.int64),
            journal=self._journal.actions,
            skipped=self._journal.skipped,
            progress=self._journal.progress,
            seconds=np.zeros(1),
        )
        self._play_games, self._deal_all = self._watched(dealing.play_games.unchecked), dealing.deal.unchecked
        self._groups: list[AgentGroup] = []
        self.logged = form.logged
        self.logged_places = self._code.places(form.logged)

    def clock(self) -> float:
        """A call from Python takes far longer than a step, and is no part of one in a compiled rollout."""
        return self._table.seconds.item()

    def begin(self, groups: Sequence[AgentGroup]) -> None:
        if list(groups) != self._groups:
            self._seat_groups(groups)
            self._groups, self._records = list(groups), list(map(self._seats_of, groups))
            self._table = self._table._replace(seats=records.stored(self._records, dealing.store_seats))
        for n, game in enumerate(self.games):
            self._store(n, game.position)
        self.deal(starting=True)

    def step(self, groups: Sequence[AgentGroup], t: int) -> int:
        with self._custody.lock:
            if not self.prepare(t):
                return self.step(groups, t)
            self.steps += 1
            for group, seats in zip(groups, self._records, strict=True):
                if not group.encoded:
                    self._require_legal(group)
                if group.rollout.actions.dtype != seats.actions.dtype:
                    seats.actions[:] = group.rollout.actions[0]
            try:
                self._play_games(self._table, False, 0)
            except Exception as error:
                failure = error
            else:
                return self.deal(starting=False)
            return self.finish_step(failure)

    def finish_step(self, error: Exception) -> int:
        """Go on with a `step` that an exception has broken off, and return what that returns."""

        def in_python(n: int) -> None:
            action = self._last_action(n)
            self._store(n, self._call(self.envs[n]._step_unchecked, action))
            self._stepped_in_python.add(n)

        from_on = functools.partial(self._play_games, self._table, False)
        self._table.outcomes[self._finish(error, from_on, in_python, starting=False)] = FAILED
        return self.deal(starting=False)

    def reset(self, groups: Sequence[AgentGroup], t: int) -> None:
        with self._custody.lock:
            self._restart_in_python(sorted(self._custody.at_home.intersection(self.ended)))
            try:
                self._play_games(self._table, True, 0)
            except Exception as error:
                failure = error
            else:
                self.deal(starting=True)
                return
            self.finish_reset(failure)

    def finish_reset(self, error: Exception) -> None:
        """Go on with a `reset` that an exception has broken off."""
        left: list[int] = []
        failed = self._finish(
            error, functools.partial(self._play_games, self._table, True), left.append, True
        )
        self._restart_in_python(left + failed)
        self.deal(starting=True)

    def deal(self, starting: bool) -> int:
        """Write the positions that are new into the rollouts, and return what `step` does."""
        try:
            dealt = self._deal_all(self._table, starting)
        except Malformed:
            raise self.malformed() from None
        if starting:
            return RUNNING
        self.moves += dealt
        self.ended[:] = self._table.outcomes.nonzero()[0].tolist()
        return base.ENDED if self.ended else RUNNING

    def malformed(self) -> Exception:
        """Return the error for the position that a kernel could not deal. Dealing it in Python finds the words."""
        n = self._journal.progress.item(MEMBER)
        try:
            self.games[n].take(self._position(n))
        except Malformed as error:
            return self._blame(n, error)
        for place, observation in enumerate(self.games[n].observations()):
            group, column = self._seat(n, place)
            try:
                group.rollout.interface.observations.write(
                    observation, group.rollout.features[1, column], group.rollout.pixels[1, column]
                )
            except Malformed as error:
                return self.fault(n, f"{error}.", agent=place)
        return self.fault(n, "its position cannot be read.")

    @contextlib.contextmanager
    def lent(self) -> Iterator[Table]:
        """Lend the games, after `prepare`, to a kernel that steps them by itself and counts in `progress`."""
        self._journal.progress[STEPS] = self.steps
        with self._custody.lock:
            try:
                yield self._table
            finally:
                self.steps = self._journal.progress.item(STEPS)

    def reseed(self, seed: int) -> None:
        self._custody.recall_all()
        super().reseed(seed)

    def episode(self, n: int) -> Episode:
        table, players = self._table, len(self.agents)
        own, over = slice(n * players, (n + 1) * players), table.outcomes.item(n) in (ENDED, TRUNCATED)
        episode, turn = Episode(length=table.lengths.item(n), over=over), table.turns.item(n)
        position = self._position(n) if over else None
        for place in range(players):
            total, moves = table.returns[own].item(place), table.moves[own].item(place)
            is_playing = moves or turn in (place, EVERYONE)
            if over or total or is_playing:
                episode.enter(place)
                episode.returns[place], episode.moves[place] = total, moves
            if position:
                episode.infos[place] = position.info_for(place)
                episode.totals[place].update(infos.numbers_in(position.info) if moves else {})
            elif is_playing:
                episode.owed[place] = table.owed[own].item(place)
        return episode

    def latest_observation(self, n: int, agent: int) -> Any:
        return observation_in(self._outs[n, agent, ...].copy(), self.interfaces[agent].observations.space)

    def views(self, n: int) -> list[Any]:
        return self._position(n).observations

    def _seats_of(self, group: AgentGroup) -> Seats:
        rollout, form = group.rollout, self._code.form
        if form.options and not rollout.interface.masks:
            raise ConfigError(
                f"The agent was trained without action masks, and {self.source.name} has `legal`."
            )
        codec = codec_of(form, rollout.interface)
        central = rollout.interface.observations.state if group.learning else []
        wide = rollout.features, rollout.pixels, rollout.masks
        features, pixels, masks = (array.reshape(2 * group.columns, array.shape[2]) for array in wide)
        return Seats(
            np.array(group.places, np.int64),
            int(group.encoded),
            int(group.learning),
            codec,
            codec._replace(**elements_of(form.out, [(leaf, int(leaf.path[2])) for leaf in central])),
            *(features, pixels, masks),
            *(rollout.starts.ravel(), rollout.valid.ravel()),
            *(rollout.rewards[0], rollout.terminated[0], rollout.truncated[0]),
            rollout.actions[0].astype(np.float32, copy=False),
            group.env_actions,
        )

    def _require_legal(self, group: AgentGroup) -> None:
        """A network keeps to its mask, and the user's function may not."""
        rollout, count = group.rollout, len(group.places)
        for column in np.flatnonzero(rollout.valid[0]).tolist() if self._code.form.options else ():
            chosen, mask = rollout.actions[0, column], rollout.masks[0, column]
            require_allowed(rollout.interface.actions, group.places[column % count], chosen, mask)

    def _restart_in_python(self, games: Sequence[int]) -> None:
        for n in games:
            self._restart(n)
            self._store(n, self.games[n].position)

    def _store(self, n: int, position: Position) -> None:
        table, players = self._table, len(self.agents)
        own = slice(n * players, (n + 1) * players)
        table.turns[n], table.masks[own], table.rewards[own] = position.turn, position.masks, position.rewards
        table.outcomes[n] = ENDED if position.terminated else TRUNCATED if position.truncated else RUNNING
        table.fresh[n] = True
        for player, observation in enumerate(position.observations):
            for key in self._outs.dtype.names or ():
                self._outs[key][n, player] = observation[key]
            if not self._outs.dtype.names:
                self._outs[n, player] = observation

    def _position(self, n: int) -> Position:
        table, players, info = self._table, len(self.agents), {}
        if self.logged and table.outcomes[n] != RUNNING:
            is_at_home = n in self._custody.at_home
            fields = self.envs[n]._logged_fields() if is_at_home else self._custody.states.numbers(n)
            info = {name: fields[name] for name in self.logged}
        own = slice(n * players, (n + 1) * players)
        observations = [self.latest_observation(n, player) for player in range(players)]
        truncated = table.outcomes.item(n) == TRUNCATED
        return Position(
            table.turns.item(n),
            observations,
            table.masks[own].copy(),
            table.rewards[own].copy(),
            truncated,
            info,
        )

    def _hand_over(self) -> None:
        self.episodes = [self.episode(n) for n in range(len(self.envs))]
        self.turns = [game.take(self._position(n)) for n, game in enumerate(self.games)]
