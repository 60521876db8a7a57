"""OpenSpiel's searches on connect four: with random rollouts, as an opponent, and in Python on Sounder's network."""

import time
from typing import Any

import numpy as np
import pyspiel
from open_spiel.python.algorithms import mcts

import sounder
from sounder.tasks import ConnectFour

_GAME = pyspiel.load_game("connect_four")
_UCT, _MEGABYTES, _DRAWN_MOVES = 2.0, 1000, 10


def match(planner: sounder.Planner, games: int, rollouts: int, seed: int) -> dict[str, int]:
    """Return the planner's wins, draws and losses. Sides alternate, and the C++ MCTS has its solver on."""
    results = []
    for number in range(games):
        evaluator = pyspiel.RandomRolloutEvaluator(1, seed + number)
        bot = pyspiel.MCTSBot(_GAME, evaluator, _UCT, rollouts, _MEGABYTES, True, seed + number, False)
        state, game, side = _GAME.new_initial_state(), ConnectFour(), number % 2
        while not state.is_terminal():
            column = planner.act(game) if state.current_player() == side else bot.step(state)
            state.apply_action(column)
            game.step(column)
        results.append((state.returns()[side], tuple(state.history())))
    outcomes = [outcome for outcome, _ in results]
    counts = {"won": outcomes.count(1), "drawn": outcomes.count(0), "lost": outcomes.count(-1)}
    return counts | {"different": len(set(results))}


class _Network(mcts.Evaluator):
    """It runs the agent's compiled network once for each position, by the quickest way that there is."""

    def __init__(self, agent: sounder.Agent) -> None:
        policy = agent._policy
        self._runner, self._batch = policy.runner(), policy.network.blank_batch(1, 1)
        self._board = self._batch.features[0, 0, :84].reshape(6, 7, 2)
        self._row, self._known = np.zeros(1, np.int64), dict[str, tuple[np.ndarray, float]]()

    def _judge(self, state: Any) -> tuple[np.ndarray, float]:
        if (key := state.history_str()) not in self._known:
            planes, mover = (
                np.reshape(state.observation_tensor(0), (3, 6, 7))[:, ::-1],
                state.current_player(),
            )
            self._board[..., 0], self._board[..., 1] = planes[mover], planes[1 - mover]
            self._runner.assess(self._batch, self._row)
            value = self._batch.values.item(0) / self._runner.scaling.reward.item()
            self._known[key] = np.exp(self._batch.outputs[0, 0]), -value if mover else value
        return self._known[key]

    def evaluate(self, state: Any) -> np.ndarray:
        value = self._judge(state)[1]
        return np.array([value, -value])

    def prior(self, state: Any) -> list[tuple[int, float]]:
        weights = self._judge(state)[0][legal := state.legal_actions()]
        return list(zip(legal, (weights / weights.sum()).tolist(), strict=True))


def python_rate(agent: sounder.Agent, simulations: int, seconds: float) -> float:
    """Return the simulations a second of OpenSpiel's Python MCTS in self-play, with varied openings and a cache."""
    network, rng, made, started = _Network(agent), np.random.RandomState(0), 0, time.process_time()
    while time.process_time() - started < seconds:
        bot = mcts.MCTSBot(
            _GAME,
            _UCT,
            simulations,
            network,
            solve=False,
            random_state=rng,
            child_selection_fn=mcts.SearchNode.puct_value,
            dirichlet_noise=(0.25, 1.0),
        )
        state = _GAME.new_initial_state()
        while not state.is_terminal():
            root = bot.mcts_search(state)
            visits = np.array([child.explore_count for child in root.children])
            drawn = root.children[rng.choice(len(visits), p=visits / visits.sum())]
            state.apply_action((drawn if len(state.history()) < _DRAWN_MOVES else root.best_child()).action)
            made += simulations
    return made / (time.process_time() - started)
