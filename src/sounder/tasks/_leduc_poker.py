"""Leduc hold'em (Southey et al. 2005), the smallest poker with two rounds of betting."""

import numpy as np
from gymnasium import spaces

from sounder._compiled_game import CompiledGame

_FOLD, _CALL, _RAISE = range(3)
_RANKS, _CARDS = 3, 6
_RAISES, _MOST_RAISES, _MOST_BETS = (2, 4), 2, 4


class LeducPoker(CompiledGame):
    """Two players put in 1 and get a card each, from two jacks, two queens and two kings.

    They bet, a public card is turned up, and they bet again. A pair with that card wins, or else the higher card. A
    raise is 2 in the first round and 4 in the second, and a round has at most two. `player_0` opens both rounds.

    - Observation: one-hot, the player's number, the rank of its card and that of the public card; then for each of
      four bets in each round, whether it was a call and whether it was a raise.
    - Action: fold, call or raise. A player may fold only when facing a raise.
    - Reward: the chips won or lost.

    A card's rank is `card // 2`. `public` is -1 in the first round, and `bets` has 0 where none has been made.
    """

    observation_space = spaces.Box(0, 1, (2 + 2 * _RANKS + 2 * 2 * _MOST_BETS,))
    action_space = spaces.Discrete(3)

    cards: np.ndarray = np.arange(2)
    public: int = -1
    stakes: np.ndarray = np.ones(2, np.int64)
    bets: np.ndarray = np.zeros((2, _MOST_BETS), np.int64)

    def start(self, rng: np.random.Generator) -> None:
        self.cards[0] = self.draw(-1, -1, rng)
        self.cards[1] = self.draw(self.cards[0], -1, rng)
        self.public = -1
        self.stakes[:] = 1
        self.bets[:] = 0

    def turn(self) -> int:
        return (self.count(_CALL) + self.count(_RAISE)) % 2

    def advance(self, action: int, rewards: np.ndarray, rng: np.random.Generator) -> bool:
        stage, made = int(self.public >= 0), self.count(_CALL) + self.count(_RAISE)
        mover = made % 2
        if action == _FOLD:
            self.pay(1 - mover, rewards)
            return True
        self.bets[stage, made] = action
        self.stakes[mover] = self.stakes[1 - mover] + (_RAISES[stage] if action == _RAISE else 0)
        if action == _RAISE or made == 0:
            return False
        if stage == 0:
            self.public = self.draw(self.cards[0], self.cards[1], rng)
            return False
        if self.strength(0) != self.strength(1):
            self.pay(int(self.strength(1) > self.strength(0)), rewards)
        return True

    def observe(self, player: int, out: np.ndarray) -> None:
        out[player] = out[2 + self.cards[player] // 2] = 1
        if self.public >= 0:
            out[2 + _RANKS + self.public // 2] = 1
        for place in range(2 * _MOST_BETS):
            bet = self.bets[place // _MOST_BETS, place % _MOST_BETS]
            if bet:
                out[2 + 2 * _RANKS + 2 * place + bet - _CALL] = 1

    def legal(self, player: int, out: np.ndarray) -> None:
        out[_FOLD] = self.stakes[player] < self.stakes[1 - player]
        out[_RAISE] = self.count(_RAISE) < _MOST_RAISES

    def redraw(self, player: int, rng: np.random.Generator) -> None:
        """Give the other player any card that this one cannot see."""
        self.cards[1 - player] = self.draw(self.cards[player], self.public, rng)

    def draw(self, one: int, other: int, rng: np.random.Generator) -> int:
        """Return any card but these two."""
        card = rng.integers(_CARDS)
        while card in (one, other):
            card = rng.integers(_CARDS)
        return int(card)

    def count(self, bet: int) -> int:
        """Return how often a bet has been made in this round."""
        count = 0
        for place in range(_MOST_BETS):
            count += int(self.bets[int(self.public >= 0), place] == bet)
        return count

    def strength(self, player: int) -> int:
        rank = self.cards[player] // 2
        return _RANKS if rank == self.public // 2 else rank

    def pay(self, winner: int, rewards: np.ndarray) -> None:
        rewards[winner], rewards[1 - winner] = self.stakes[1 - winner], -self.stakes[1 - winner]
