"""Sounder: fast parallel reinforcement learning.

The names in `__all__` are the public interface. Modules whose names begin with an underscore are private.
Each name is imported on first use, so `import sounder` costs next to nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sounder._version import __version__
from sounder.errors import CheckpointError, ConfigError, EnvError, SounderError, WorkerError

if TYPE_CHECKING:
    from sounder import learning, optim, returns, tasks
    from sounder._agent.agent import Agent
    from sounder._algorithms.a2c import A2C
    from sounder._algorithms.a3c import A3C
    from sounder._algorithms.appo import APPO
    from sounder._algorithms.dppo import DPPO
    from sounder._algorithms.dqn import DQN
    from sounder._algorithms.impala import IMPALA
    from sounder._algorithms.nstep_q import NStepQ
    from sounder._algorithms.ppo import PPO
    from sounder._algorithms.reinforce import REINFORCE
    from sounder._algorithms.sac import SAC
    from sounder._algorithms.td3 import TD3
    from sounder._algorithms.trpo import TRPO
    from sounder._api import evaluate, imitate, load, resume, train
    from sounder._compiled_env import CompiledEnv
    from sounder._config.schedules import Linear
    from sounder._config.self_play import SelfPlay
    from sounder._envs.source import Atari, Vectorized, env_context
    from sounder._learning.base import Algorithm
    from sounder._learning.learner import Learner
    from sounder._learning.loss import Loss
    from sounder._models.model import Model
    from sounder._rollout.outcomes import Evaluation
    from sounder._search.controller import Controller
    from sounder._search.driver import search
    from sounder._search.spaces import Permutation
    from sounder._shared_values import SharedValue
    from sounder._tools.check.driver import check
    from sounder._training.callbacks.hooks import Update
    from sounder._training.results import Run
    from sounder._training.saved_policies import Partial
    from sounder.optim import seed_worker

_SUBMODULES = ("learning", "optim", "returns", "tasks")
_HOMES = {
    "A2C": "_algorithms.a2c",
    "A3C": "_algorithms.a3c",
    "APPO": "_algorithms.appo",
    "DPPO": "_algorithms.dppo",
    "DQN": "_algorithms.dqn",
    "IMPALA": "_algorithms.impala",
    "PPO": "_algorithms.ppo",
    "REINFORCE": "_algorithms.reinforce",
    "SAC": "_algorithms.sac",
    "TD3": "_algorithms.td3",
    "TRPO": "_algorithms.trpo",
    "Agent": "_agent.agent",
    "Algorithm": "_learning.base",
    "Atari": "_envs.source",
    "CompiledEnv": "_compiled_env",
    "Controller": "_search.controller",
    "Evaluation": "_rollout.outcomes",
    "Learner": "_learning.learner",
    "Linear": "_config.schedules",
    "Loss": "_learning.loss",
    "Model": "_models.model",
    "NStepQ": "_algorithms.nstep_q",
    "Partial": "_training.saved_policies",
    "Permutation": "_search.spaces",
    "Run": "_training.results",
    "SelfPlay": "_config.self_play",
    "SharedValue": "_shared_values",
    "Update": "_training.callbacks.hooks",
    "Vectorized": "_envs.source",
    "check": "_tools.check.driver",
    "env_context": "_envs.source",
    "evaluate": "_api",
    "imitate": "_api",
    "load": "_api",
    "resume": "_api",
    "search": "_search.driver",
    "seed_worker": "optim",
    "train": "_api",
}

__all__ = [
    "A2C",
    "A3C",
    "APPO",
    "DPPO",
    "DQN",
    "IMPALA",
    "PPO",
    "REINFORCE",
    "SAC",
    "TD3",
    "TRPO",
    "Agent",
    "Algorithm",
    "Atari",
    "CheckpointError",
    "CompiledEnv",
    "ConfigError",
    "Controller",
    "EnvError",
    "Evaluation",
    "Learner",
    "Linear",
    "Loss",
    "Model",
    "NStepQ",
    "Partial",
    "Permutation",
    "Run",
    "SelfPlay",
    "SharedValue",
    "SounderError",
    "Update",
    "Vectorized",
    "WorkerError",
    "__version__",
    "check",
    "env_context",
    "evaluate",
    "imitate",
    "learning",
    "load",
    "optim",
    "resume",
    "returns",
    "search",
    "seed_worker",
    "tasks",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"sounder.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'sounder' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"sounder.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
