"""Sounder: fast parallel reinforcement learning.

The names in `__all__` are the public interface. Modules whose names begin with an underscore are private.
Each name is imported on first use, so `import sounder` costs next to nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sounder._version import __version__ as __version__
from sounder.errors import CheckpointError as CheckpointError
from sounder.errors import ConfigError as ConfigError
from sounder.errors import EnvError as EnvError
from sounder.errors import SounderError as SounderError
from sounder.errors import WorkerError as WorkerError

if TYPE_CHECKING:
    from sounder import learning as learning
    from sounder import optim as optim
    from sounder import returns as returns
    from sounder import tasks as tasks
    from sounder._agent.agent import Agent as Agent
    from sounder._algorithms.a2c import A2C as A2C
    from sounder._algorithms.a3c import A3C as A3C
    from sounder._algorithms.appo import APPO as APPO
    from sounder._algorithms.auto import Auto as Auto
    from sounder._algorithms.dppo import DPPO as DPPO
    from sounder._algorithms.dqn import DQN as DQN
    from sounder._algorithms.impala import IMPALA as IMPALA
    from sounder._algorithms.nstep_q import NStepQ as NStepQ
    from sounder._algorithms.ppo import PPO as PPO
    from sounder._algorithms.reinforce import REINFORCE as REINFORCE
    from sounder._algorithms.sac import SAC as SAC
    from sounder._algorithms.td3 import TD3 as TD3
    from sounder._algorithms.trpo import TRPO as TRPO
    from sounder._api import evaluate as evaluate
    from sounder._api import imitate as imitate
    from sounder._api import load as load
    from sounder._api import resume as resume
    from sounder._api import train as train
    from sounder._compiled_env import CompiledEnv as CompiledEnv
    from sounder._config.schedules import Linear as Linear
    from sounder._config.self_play import SelfPlay as SelfPlay
    from sounder._envs.source import Atari as Atari
    from sounder._envs.source import Vectorized as Vectorized
    from sounder._envs.source import env_context as env_context
    from sounder._learning.base import Algorithm as Algorithm
    from sounder._learning.learner import Learner as Learner
    from sounder._learning.loss import Loss as Loss
    from sounder._loops.function import CompiledFunction as CompiledFunction
    from sounder._loops.function import compile as compile
    from sounder._models.model import Model as Model
    from sounder._rollout.outcomes import Evaluation as Evaluation
    from sounder._search.controller import Controller as Controller
    from sounder._search.driver import search as search
    from sounder._search.spaces import Permutation as Permutation
    from sounder._shared_values import SharedValue as SharedValue
    from sounder._tools.check.driver import check as check
    from sounder._training.callbacks.hooks import Update as Update
    from sounder._training.results import Run as Run
    from sounder._training.saved_policies import Partial as Partial
    from sounder.optim import seed_worker as seed_worker

_SUBMODULES = ("learning", "optim", "returns", "tasks")
_HOMES = {
    "A2C": "_algorithms.a2c",
    "A3C": "_algorithms.a3c",
    "APPO": "_algorithms.appo",
    "Auto": "_algorithms.auto",
    "DPPO": "_algorithms.dppo",
    "DQN": "_algorithms.dqn",
    "IMPALA": "_algorithms.impala",
    "PPO": "_algorithms.ppo",
    "REINFORCE": "_algorithms.reinforce",
    "SAC": "_algorithms.sac",
    "TD3": "_algorithms.td3",
    "TRPO": "_algorithms.trpo",
    "Agent": "_agent.agent",
    "BC": "_algorithms.bc",
    "IQL": "_algorithms.iql",
    "TD3BC": "_algorithms.td3_bc",
    "Dataset": "_data.dataset",
    "record": "_tools.record",
    "estimate": "_tools.estimate.driver",
    "Estimate": "_tools.estimate.driver",
    "compare": "_tools.compare.driver",
    "Comparison": "_tools.compare.table",
    "train_seeds": "_tools.seeds",
    "tune": "_tools.tune.driver",
    "report": "_tools.report.page",
    "Algorithm": "_learning.base",
    "Atari": "_envs.source",
    "CompiledEnv": "_compiled_env",
    "CompiledFunction": "_loops.function",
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
    "compile": "_loops.function",
    "env_context": "_envs.source",
    "evaluate": "_api",
    "imitate": "_api",
    "load": "_api",
    "resume": "_api",
    "search": "_search.driver",
    "seed_worker": "optim",
    "train": "_api",
}

_ERRORS = ("CheckpointError", "ConfigError", "EnvError", "SounderError", "WorkerError")
__all__ = sorted([*_HOMES, *_SUBMODULES, *_ERRORS, "__version__"])


def __getattr__(name: str) -> Any:
    if name in ("optim", "seed_worker", "compile", "CompiledFunction"):
        importlib.import_module("sounder.errors")._require_pytorch()
    if name in _SUBMODULES:
        return importlib.import_module(f"sounder.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'sounder' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"sounder.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
