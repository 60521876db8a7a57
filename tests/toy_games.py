"""Tiny games whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import AECEnv, ParallelEnv


class Together(ParallelEnv):
    """Subclasses give `spaces`, a pair for each agent."""

    def __init__(self):
        self.metadata, self.possible_agents = {"name": type(self).__name__}, list(self.spaces)

    def observation_space(self, agent):
        return self.spaces[agent][0]

    def action_space(self, agent):
        return self.spaces[agent][1]


class Solo(Together):
    """A Gymnasium environment as a game of one."""

    def __init__(self, env, ghost=False):
        self.env, self.spaces = env, {"only": (env.observation_space, env.action_space)}
        self.spaces |= {"ghost": (Discrete(7), Discrete(7))} if ghost else {}
        super().__init__()

    def reset(self, seed=None, options=None):
        self.agents = ["only"]
        return tuple({"only": part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        result = self.env.step(actions["only"])
        self.agents = [] if result[2] or result[3] else ["only"]
        return tuple({"only": part} for part in result)


class Shifts(Together):
    """Each sees the time, and is paid for every step whatever it does.

    `early` gets 1 at times 0 and 1, and is terminated. `late` joins at time 1, gets 2 a step, and is cut short by a
    time limit after time 3, when the clock shows 1 again.
    """

    def __init__(self):
        self.spaces = dict.fromkeys(("early", "late"), (Discrete(4), Discrete(2)))
        super().__init__()

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early"]
        return {"early": 0}, {"early": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        self.agents = {1: ["early", "late"], 4: []}.get(self.t, ["late"])
        seen = dict.fromkeys([*actions, *self.agents], self.t if self.t < 4 else 1)
        rewards = {agent: {"early": 1, "late": 2}[agent] for agent in actions}
        return (
            seen,
            rewards,
            {"early": self.t == 2},
            {"late": self.t == 4},
            {agent: {"t": self.t} for agent in seen},
        )


class Signal(Together):
    """The speaker sees a secret and says a word. A step later the listener must name the secret, by a number's sign."""

    def __init__(self):
        self.spaces = {"speaker": (Discrete(2), Discrete(2)), "listener": (MultiBinary(2), Box(-1, 1, (1,)))}
        super().__init__()

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.secret, self.said, self.agents = int(self.rng.integers(2)), False, list(self.spaces)
        return {"speaker": self.secret, "listener": np.zeros(2, np.int8)}, {}

    def step(self, actions):
        over, self.said = self.said, True
        won = float(over and (actions["listener"][0] > 0) == self.secret)
        self.agents = [] if over else self.agents
        seen = {"speaker": self.secret, "listener": np.eye(2, dtype=np.int8)[actions["speaker"]]}
        return seen, *(dict.fromkeys(seen, each) for each in (won, over, False, {"won": won}))


class Roles(Together):
    """Three agents see nothing, and each is paid for its own number. A hidden coin, the state, adds 0 or 2."""

    def __init__(self, with_state=True):
        self.spaces = {f"worker-{n}": (Discrete(3), Discrete(3)) for n in range(3)}
        self.with_state = with_state
        super().__init__()

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.coin, self.agents = int(self.rng.integers(2)), list(self.spaces)
        return self.seen(), {}

    def seen(self):
        """Without a state, the last agent sees the coin."""
        return dict.fromkeys(self.spaces, 0) | ({} if self.with_state else {"worker-2": 1 + self.coin})

    def state(self):
        return np.float32([self.coin]) if self.with_state else super().state()

    def step(self, actions):
        self.agents = []
        rewards = {agent: (action == int(agent[-1])) + 2 * self.coin for agent, action in actions.items()}
        return self.seen(), rewards, dict.fromkeys(actions, True), {}, {}

    def render(self):
        return np.full((8, 8, 3), 255 * self.coin, np.uint8)


class Turns(AECEnv):
    """Two players take turns. Subclasses give `move`, which returns both rewards and whether it is over."""

    def __init__(self):
        self.metadata, self.possible_agents = {"name": type(self).__name__}, ["first", "second"]

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.agents, self.agent_selection, self.t = self.possible_agents[:], "first", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.start()

    def start(self): ...

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0
        *rewards, over = self.move(action)
        self.t += 1
        self.rewards = dict(zip(self.agents, rewards, strict=True))
        self.terminations = dict.fromkeys(self.agents, over)
        self.agent_selection = self.agents[self.t % 2]
        self._accumulate_rewards()


class Ledger(Turns):
    """Four moves, each of which pays both players, whatever is done. Each sees the time."""

    spaces = Discrete(5), Discrete(2)
    PAID = ((1, 8), (2, 1), (0, -1), (-3, 4))

    def observe(self, agent):
        return self.t

    def move(self, action):
        return *self.PAID[self.t], self.t == 3


class Nim(Turns):
    """Take one to three of a pile. Whoever takes the last wins, so leave a multiple of four."""

    spaces = Dict(pile=Discrete(12), action_mask=MultiBinary(3)), Discrete(3)

    def start(self):
        self.pile = int(self.rng.choice([9, 10, 11]))

    def observe(self, agent):
        return {"pile": self.pile, "action_mask": (np.arange(3) < self.pile).astype(np.int8)}

    def move(self, action):
        assert action < self.pile
        self.pile -= action + 1
        won = (self.pile == 0) * (1 - 2 * (self.t % 2))
        return won, -won, self.pile == 0

    def render(self):
        return np.full((8, 8, 3), 20 * self.pile, np.uint8)


class Secrets(Turns):
    """Each is shown a cue of its own at its first turn, and is paid for naming it at its third."""

    spaces = Box(-1, 1, (2,)), Discrete(2)

    def start(self):
        self.cues = self.rng.integers(2, size=2)

    def observe(self, agent):
        return np.float32([(2 * self.cues[self.t % 2] - 1) * (self.t < 2), self.t >= 4])

    def move(self, action):
        right = self.t >= 4 and action == self.cues[self.t % 2]
        return right * (self.t == 4), right * (self.t == 5), self.t == 5
