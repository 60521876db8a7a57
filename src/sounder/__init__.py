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
    from sounder._algorithms.alphazero import AlphaZero as AlphaZero
    from sounder._algorithms.appo import APPO as APPO
    from sounder._algorithms.auto import Auto as Auto
    from sounder._algorithms.bc import BC as BC
    from sounder._algorithms.dppo import DPPO as DPPO
    from sounder._algorithms.dqn import DQN as DQN
    from sounder._algorithms.impala import IMPALA as IMPALA
    from sounder._algorithms.iql import IQL as IQL
    from sounder._algorithms.nstep_q import NStepQ as NStepQ
    from sounder._algorithms.ppo import PPO as PPO
    from sounder._algorithms.reinforce import REINFORCE as REINFORCE
    from sounder._algorithms.sac import SAC as SAC
    from sounder._algorithms.td3 import TD3 as TD3
    from sounder._algorithms.td3_bc import TD3BC as TD3BC
    from sounder._algorithms.trpo import TRPO as TRPO
    from sounder._api import evaluate as evaluate
    from sounder._api import imitate as imitate
    from sounder._api import load as load
    from sounder._api import resume as resume
    from sounder._api import train as train
    from sounder._compiled_env import CompiledEnv as CompiledEnv
    from sounder._compiled_game import CompiledGame as CompiledGame
    from sounder._config.schedules import Linear as Linear
    from sounder._config.self_play import SelfPlay as SelfPlay
    from sounder._data.dataset import Dataset as Dataset
    from sounder._envs.simulation import Simulation as Simulation
    from sounder._envs.source import Atari as Atari
    from sounder._envs.source import Vectorized as Vectorized
    from sounder._envs.source import env_context as env_context
    from sounder._learning.base import Algorithm as Algorithm
    from sounder._learning.learner import Learner as Learner
    from sounder._learning.loss import Loss as Loss
    from sounder._loops.function import CompiledFunction as CompiledFunction
    from sounder._loops.function import compile as compile
    from sounder._models.model import Model as Model
    from sounder._models.padded import PaddedGraph as PaddedGraph
    from sounder._models.padded import PaddedList as PaddedList
    from sounder._planning.planner import Planner as Planner
    from sounder._rollout.outcomes import Evaluation as Evaluation
    from sounder._search.controller import Controller as Controller
    from sounder._search.driver import search as search
    from sounder._search.spaces import Permutation as Permutation
    from sounder._shared_values import SharedValue as SharedValue
    from sounder._specs.pick import Pick as Pick
    from sounder._tools.check.driver import check as check
    from sounder._tools.compare.driver import compare as compare
    from sounder._tools.compare.table import Comparison as Comparison
    from sounder._tools.estimate.driver import Estimate as Estimate
    from sounder._tools.estimate.driver import estimate as estimate
    from sounder._tools.record import record as record
    from sounder._tools.report.page import report as report
    from sounder._tools.sb3.driver import from_sb3 as from_sb3
    from sounder._tools.seeds import train_seeds as train_seeds
    from sounder._tools.tune.driver import tune as tune
    from sounder._training.callbacks.hooks import Update as Update
    from sounder._training.results import Run as Run
    from sounder._training.saved_policies import Partial as Partial
    from sounder.optim import seed_worker as seed_worker

_SUBMODULES = ("learning", "optim", "returns", "tasks")
_HOMES = {
    "A2C": "_algorithms.a2c",
    "A3C": "_algorithms.a3c",
    "APPO": "_algorithms.appo",
    "Agent": "_agent.agent",
    "Algorithm": "_learning.base",
    "AlphaZero": "_algorithms.alphazero",
    "Atari": "_envs.source",
    "Auto": "_algorithms.auto",
    "BC": "_algorithms.bc",
    "Comparison": "_tools.compare.table",
    "CompiledEnv": "_compiled_env",
    "CompiledFunction": "_loops.function",
    "CompiledGame": "_compiled_game",
    "Controller": "_search.controller",
    "DPPO": "_algorithms.dppo",
    "DQN": "_algorithms.dqn",
    "Dataset": "_data.dataset",
    "Estimate": "_tools.estimate.driver",
    "Evaluation": "_rollout.outcomes",
    "IMPALA": "_algorithms.impala",
    "IQL": "_algorithms.iql",
    "Learner": "_learning.learner",
    "Linear": "_config.schedules",
    "Loss": "_learning.loss",
    "Model": "_models.model",
    "NStepQ": "_algorithms.nstep_q",
    "PPO": "_algorithms.ppo",
    "PaddedGraph": "_models.padded",
    "PaddedList": "_models.padded",
    "Partial": "_training.saved_policies",
    "Permutation": "_search.spaces",
    "Pick": "_specs.pick",
    "Planner": "_planning.planner",
    "REINFORCE": "_algorithms.reinforce",
    "Run": "_training.results",
    "SAC": "_algorithms.sac",
    "SelfPlay": "_config.self_play",
    "SharedValue": "_shared_values",
    "Simulation": "_envs.simulation",
    "TD3": "_algorithms.td3",
    "TD3BC": "_algorithms.td3_bc",
    "TRPO": "_algorithms.trpo",
    "Update": "_training.callbacks.hooks",
    "Vectorized": "_envs.source",
    "check": "_tools.check.driver",
    "compare": "_tools.compare.driver",
    "compile": "_loops.function",
    "env_context": "_envs.source",
    "estimate": "_tools.estimate.driver",
    "evaluate": "_api",
    "from_sb3": "_tools.sb3.driver",
    "imitate": "_api",
    "load": "_api",
    "record": "_tools.record",
    "report": "_tools.report.page",
    "resume": "_api",
    "search": "_search.driver",
    "seed_worker": "optim",
    "train": "_api",
    "train_seeds": "_tools.seeds",
    "tune": "_tools.tune.driver",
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
