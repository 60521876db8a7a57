"""Finding out whether an environment hides anything from a player who is to move.

A field that is not observed proves nothing: it may follow from those that are. So the test is of causes. A random
episode is played again with one random number changed, or one move, and all later numbers and moves as they were. If a
player then has to move with no sign of the change, and it makes a difference afterwards, the state held something that
the player did not know. That finds a deck that was shuffled, a future that was drawn ahead, and a secret move.

Copies draw from the global generators. These are Mersenne Twisters, whose state is a table of their next numbers.
"""

import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sounder._compiled_env import Compilable
from sounder._envs.forking import global_bits
from sounder._envs.generators import Generators
from sounder._planning.simulators import Simulator, Solo
from sounder._planning.trees import GOING, OVER
from sounder._seeding import seed_globals
from sounder._specs.interface import Interface
from sounder._specs.lists import Outgrown
from sounder.errors import ConfigError

_WORDS, _SEED = 624, 1_234_567
"""The numbers in a Mersenne Twister's table, and the seed of the first reset."""
_EPISODES, _LONGEST, _STEPS, _COST_OF_A_COPY = 24, 200, 6000, 5
"""The most episodes, the most steps in one, and about how many steps it takes in all."""
_COPIED_EPISODES, _CHANGED_MOVES, _AFTERMATH, _EVIDENCE_OF_NOISE = 4, 3, 3, 6
_DEPTH, _HASHED = 6, 2**20
"""How deep in containers settings are looked for, and the most entries of an array that are read."""
_SLIGHT = 1e-4
"""A change in the last bits of a number may show only later. It is smaller than this share of what it changes."""


class Nature(NamedTuple):
    """Whether two players' rewards cancel, whether a simulation meets chance, and whether `redraw` draws."""

    zero_sum: bool
    has_chance: bool
    hidden: bool


class _Step(NamedTuple):
    """What a reset or a move led to. `view` is the next mover's, and `drawn` counts the random numbers that it took."""

    action: int
    turn: int
    status: int
    rewards: np.ndarray
    view: np.ndarray
    legal: np.ndarray
    drawn: int

    def is_like(self, other: "_Step") -> bool:
        return self[1:3] == other[1:3] and all(map(np.array_equal, self[3:6], other[3:6]))


@dataclass
class _Effect:
    """What one of a step's random numbers does: the fractions in the view that it changes, and whether that lasts."""

    entries: set[int] = field(default_factory=set)
    passing: int = 0
    lasts: bool = False


class _Unrepeatable(Exception):
    """Two episodes differ, although they have the same tables."""


class _BorrowedSeed(int):
    """A seed that is also the global bit generator, so `default_rng(seed)` and `RandomState(seed)` draw from that."""

    def __getattr__(self, name: str) -> Any:
        return getattr(global_bits(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BorrowedSeed, (int(self),)


_STARTS: tuple[Callable[[Simulator, int], None], ...] = (
    lambda simulator, seed: simulator.start(None),
    lambda simulator, seed: simulator.start(_BorrowedSeed(seed)),
    lambda simulator, seed: None,
)
"""The ways to start an episode that draws from the tables. The last serves where a seeded reset draws nothing."""


def nature_of(simulator: Simulator, interface: Interface, known: dict[Any, Any]) -> Nature:
    """Raise a `ConfigError` if search would know more than the player, who reads observations by this interface.

    What is found is `known` from then on, for environments of the same classes and settings. Settings are the
    attributes after a reset, but for those that play itself changes, such as a count of steps.
    """
    with Generators(), simulator.blamed():
        attributes = _attributes_after_reset(simulator)
        restless, natures = known.setdefault(tuple(map(type, simulator.layers())), (set(), {}))

        def settings() -> frozenset[Any]:
            return frozenset(item for item in attributes.items() if item[0] not in restless)

        while settings() not in natures:
            try:
                nature, played = _examine(simulator, interface)
            except Outgrown as outgrown:
                interface = interface.grown(outgrown)
            else:
                restless.update(
                    name for name, _ in attributes.items() ^ _attributes_after_reset(played).items()
                )
                natures[settings()] = nature
        return natures[settings()]


def _attributes_after_reset(simulator: Simulator) -> dict[tuple[int, str], int]:
    """Return a digest of each attribute of each layer of a copy."""
    seed_globals(_SEED)
    (fresh := simulator.forks()()).start(_SEED)
    layers = enumerate(getattr(layer, "__dict__", {}) for layer in fresh.layers())
    return {(n, name): _digest(value) for n, members in layers for name, value in members.items()}


def _digest(value: Any, depth: int = _DEPTH) -> int:
    """Return a hash of the numbers, the texts and the arrays in a value, and in the containers that it holds."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hash(value.flat[:: 1 + value.size // _HASHED].tobytes())
    if isinstance(value, dict | list | tuple) and depth:
        items = value.values() if isinstance(value, dict) else value
        return hash(tuple(_digest(item, depth - 1) for item in items))
    if isinstance(value, Compilable):
        return hash((type(value), _digest(vars(value), depth - 1)))
    return hash(repr(value)) if np.isscalar(value) else 0


def _examine(simulator: Simulator, interface: Interface) -> tuple[Nature, Simulator]:
    """Return what the examination finds, and a copy that has played an episode."""
    for start in _STARTS:
        with contextlib.suppress(_Unrepeatable):
            examination = _Examination(simulator, interface, start)
            return examination.run(), examination.played
    raise _refusal(
        simulator,
        "draws from a generator that search cannot follow, or keeps something from one episode to the next, such as a "
        "deck or a normaliser's statistics. So there is no telling whether it hides anything",
        "Start each episode afresh from `self.np_random`, or give",
    )


def _refusal(simulator: Simulator, problem: str, lead: str = "Give") -> ConfigError:
    method = "redraw(self, rng)" if isinstance(simulator, Solo) else "redraw(self, player, rng)"
    return ConfigError(
        f"{simulator.name} {problem}. {lead} it a method `{method}` that draws anew all that the player cannot see. "
        "If nothing is hidden, that method need do nothing."
    )


def _forks_after_reset(simulator: Simulator, seed: int) -> Callable[[], Simulator]:
    seed_globals(_SEED)
    simulator.start(seed)
    return simulator.forks()


class _Examination:
    def __init__(
        self, simulator: Simulator, interface: Interface, start: Callable[[Simulator, int], None]
    ) -> None:
        self._original, self._interface, self._start = simulator, interface, start
        self._rng, self._spent, self._hidden = np.random.default_rng(0), 0, False
        self._effects: defaultdict[tuple[bool, int], _Effect] = defaultdict(_Effect)
        self._fork = _forks_after_reset(simulator.forks()(), _SEED)
        self._veteran = simulator.forks()()
        """The copy that has played all earlier episodes, one after another."""

    def run(self) -> Nature:
        steps: list[_Step] = []
        for number in range(_EPISODES):
            if number > 1 and self._spent > _STEPS:
                break
            self._tables = self._rng.integers(2**32, size=(_LONGEST, _WORDS), dtype=np.uint32)
            self._episode = list(self._play(lambda t, last: self._rng.choice(np.flatnonzero(last.legal))))
            steps += self._episode[1:]
            self.played = self._playing
            if not self._original.can_redraw:
                self._require_repeatable(number)
                self._try_changes(self._spent + _STEPS // (4 if number < 2 else _EPISODES // 2))
        self._require_no_noise()
        rewards = np.array([step.rewards for step in steps])
        sizes = np.abs(rewards).sum(1)
        cancel = rewards.shape[1] == 2 and sizes.any() and (np.abs(rewards.sum(1)) <= 1e-6 * sizes).all()
        return Nature(bool(cancel), self._hidden or any(step.drawn for step in steps), self._hidden)

    def _play(
        self, choose: Callable[[int, _Step], int], seed: int = _SEED, copied_at: int = 0
    ) -> Iterator[_Step]:
        """Yield the steps of an episode, of which the `t`th draws from the `t`th table.

        With a `seed` of its own, the veteran plays. From the step `copied_at` a copy goes on, after its original has
        taken that step too.
        """
        if seed == _SEED:
            simulator = self._fork()
        else:
            simulator = self._veteran = _forks_after_reset(self._veteran, seed)()
        self._playing, layout = simulator, self._interface.actions
        self._spent += _COST_OF_A_COPY
        _load(self._tables[0])
        try:
            self._start(simulator, seed)
        except Exception as error:  # A seeded reset has worked, so it is this way that does not.
            raise _Unrepeatable from error
        yield (step := self._step(simulator, 0, -1, np.zeros(len(simulator.agents))))
        for t in range(1, _LONGEST):
            if step.status != GOING or not step.legal.any():
                return
            action = choose(t, step)
            if t == copied_at:
                original, simulator = simulator, simulator.forks()()
                original.move(layout.starts[0] + action)
            if simulator.can_redraw:
                _load(self._tables[t])
                simulator.redraw()
                self._hidden |= _drawn(self._tables[t]) > 0
            _load(self._tables[t])
            rewards = np.array(simulator.move(layout.starts[0] + action), float)
            yield (step := self._step(simulator, t, action, rewards))

    def _step(self, simulator: Simulator, t: int, action: int, rewards: np.ndarray) -> _Step:
        self._spent += 1
        interface = self._interface
        features = np.zeros(interface.observations.features, np.float32)
        pixels, legal = (
            np.zeros(interface.observations.pixels, np.uint8),
            np.ones(interface.actions.logits, bool),
        )
        if simulator.status != OVER:
            simulator.write(simulator.turn, interface, features, pixels, legal)
        view = np.nan_to_num(np.concatenate([features, pixels]))
        return _Step(action, simulator.turn, simulator.status, rewards, view, legal, _drawn(self._tables[t]))

    def _again(
        self, changed: dict[int, int], seed: int = _SEED, copied_at: int = 0
    ) -> Iterator[tuple[_Step, _Step]]:
        """Yield each step of the episode beside that of a replay, in which some moves may be `changed`."""
        replay = self._play(lambda t, last: changed.get(t, self._episode[t].action), seed, copied_at)
        return zip(self._episode, replay, strict=False)

    def _require_repeatable(self, number: int) -> None:
        """Raise unless the tables alone decide the episode, whatever the seed and the past, and copies are true."""
        for seed in self._rng.integers(_SEED, size=len(self._original.agents)).tolist():
            first = next(pairs := self._again({}, seed))
            if first[0].turn == first[1].turn:  # Players may begin by turns, which hides nothing.
                if not all(one.is_like(other) for one, other in itertools.chain([first], pairs)):
                    raise _Unrepeatable
                break
        if number < _COPIED_EPISODES or len(self._episode) < _COST_OF_A_COPY:
            pairs = self._again({}, copied_at=int(self._rng.integers(1, max(2, len(self._episode)))))
            if not all(one.is_like(other) for one, other in pairs):
                raise ConfigError(
                    f"A copy of {self._original.name} does not play as the original does, so it cannot be searched. "
                    "Keep all of its state in attributes that copy.deepcopy copies, not in the class or in globals."
                )

    def _try_changes(self, limit: int) -> None:
        episode, rng = self._episode, self._rng
        if len(self._original.agents) > 1:
            for t in (1 + rng.permutation(len(episode) - 1)[:_CHANGED_MOVES]).tolist():
                if others := [x for x in np.flatnonzero(episode[t - 1].legal) if x != episode[t].action]:
                    self._compare(t, {t: rng.choice(others)}, f"a move of {self._name(episode[t - 1].turn)}")
        later = [(t, word) for t in range(1, len(episode)) for word in range(episode[t].drawn)]
        first = [(0, word) for word in range(episode[0].drawn)]
        for pair in itertools.zip_longest(self._in_turn(first), self._in_turn(later)):
            for t, word in filter(None, pair):
                if self._spent > limit:
                    return
                kept = self._tables[t, word]
                self._tables[t, word] = rng.integers(2**32)
                self._compare(t, {}, f"what it draws {'in a step' if t else 'at the start'}", word)
                self._tables[t, word] = kept

    def _in_turn(self, draws: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Yield by turns the earliest draw, the latest, and any, as a long table may be used only in part."""
        for n in range(len(draws)):
            yield draws.pop((0, -1, self._rng.integers(len(draws)))[n % 3])

    def _compare(self, first: int, changed: dict[int, int], what: str, word: int | None = None) -> None:
        """Raise if a player moves in ignorance of a change at step `first`, which then makes a difference."""
        episode, players = self._episode, len(self._original.agents)
        unaware = set(range(players)) - ({episode[first - 1].turn} if changed else set())
        blind: int | None = None
        pairs = itertools.islice(self._again(changed), first, None)
        for t, (one, other) in enumerate(pairs, first):
            if not one.is_like(other):
                if blind is not None:
                    if self._is_clear(one, other):
                        raise _refusal(
                            self._original, f"hides {what} from {self._name(blind)}, and search would see it"
                        )
                    return
                if one[1:3] != other[1:3] or not np.array_equal(one.legal, other.legal):
                    return
                unaware -= set(np.flatnonzero(one.rewards != other.rewards).tolist())
                if not np.array_equal(one.view, other.view):
                    unaware.discard(one.turn)
                    if players == 1 and word is not None:
                        self._note_effect(self._effects[t > 0, word], one, other, pairs)
            if not unaware:
                return
            if one.turn in unaware and blind is None:
                blind = one.turn

    def _is_clear(self, one: _Step, other: _Step) -> bool:
        """Return whether two steps differ by more than rounding."""
        if one[1:3] != other[1:3] or not np.array_equal(one.legal, other.legal):
            return True
        largest = max(np.abs(step.rewards).max() for step in self._episode)
        return bool(
            self._changed(one, other).any() or np.abs(one.rewards - other.rewards).max() > _SLIGHT * largest
        )

    def _changed(self, one: _Step, other: _Step) -> np.ndarray:
        changed = one.view != other.view
        largest = np.abs([step.view[changed] for step in self._episode]).max(0)
        changed[changed] = np.abs(one.view[changed] - other.view[changed]) > _SLIGHT * largest
        return changed

    def _note_effect(
        self, effect: _Effect, one: _Step, other: _Step, pairs: Iterator[tuple[_Step, _Step]]
    ) -> None:
        if one.status == GOING and (fractions := self._changed(one, other) & (one.view % 1 != 0)).any():
            effect.entries.update(np.flatnonzero(fractions).tolist())
            effect.lasts = (
                effect.lasts
                or not np.array_equal(one.rewards, other.rewards)
                or not all(a.is_like(b) for a, b in itertools.islice(pairs, _AFTERMATH))
            )
            effect.passing += not effect.lasts

    def _require_no_noise(self) -> None:
        """Raise if a number that matters is shown with an error: a draw that changes it, and never anything else."""
        lasting = {entry for effect in self._effects.values() if effect.lasts for entry in effect.entries}
        for effect in self._effects.values():
            if not effect.lasts and effect.passing >= _EVIDENCE_OF_NOISE and effect.entries & lasting:
                raise _refusal(
                    self._original, "adds noise to its observation, and search would see the truth"
                )

    def _name(self, player: int) -> str:
        return str(self._original.agents[player] or "the player")


def _load(table: np.ndarray) -> None:
    np.random.set_state(("MT19937", table, 0, 0, 0.0))
    random.setstate((3, (*table.tolist(), 0), None))


def _drawn(table: np.ndarray) -> int:
    """Return how many of the table's numbers either generator has used."""
    of_numpy: Any = np.random.get_state()
    of_python = random.getstate()[1]
    return max(of_numpy[2], of_python[-1]) if of_numpy[1][0] == of_python[0] == table[0] else _WORDS
