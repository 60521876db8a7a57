"""The built-in algorithms by name.

Each is a frozen dataclass of settings. Give `train` an instance such as `PPO(lr=3e-4)`, or a name for the defaults.
docs/algorithms.md says how to choose one.

A setting that has no default of its own gets one from the spaces and the model, never from the environment's name. A
run's `config.toml` records every value that it used.

`lr`, `entropy`, `saturation_penalty`, `clip` and `deviation_floor` take a number or a schedule. A schedule is a
`Linear`, or a function of the share of the run that is done, from 0 to 1. As a flag, it is `linear:3e-4:0` or
`FILE.py:FUNCTION`.
"""

from typing import Any

from sounder._algorithms.a2c import A2C
from sounder._algorithms.a3c import A3C
from sounder._algorithms.alphazero import AlphaZero
from sounder._algorithms.appo import APPO
from sounder._algorithms.auto import Auto
from sounder._algorithms.bc import BC
from sounder._algorithms.dppo import DPPO
from sounder._algorithms.dqn import DQN
from sounder._algorithms.impala import IMPALA
from sounder._algorithms.iql import IQL
from sounder._algorithms.nstep_q import NStepQ
from sounder._algorithms.ppo import PPO
from sounder._algorithms.reinforce import REINFORCE
from sounder._algorithms.sac import SAC
from sounder._algorithms.td3 import TD3
from sounder._algorithms.td3_bc import TD3BC
from sounder._algorithms.trpo import TRPO
from sounder.errors import ConfigError, _unknown
from sounder.learning import Algorithm

ALGORITHMS: dict[str, type[Algorithm]] = {
    "a3c": A3C,
    "nstep-q": NStepQ,
    "a2c": A2C,
    "ppo": PPO,
    "dppo": DPPO,
    "trpo": TRPO,
    "reinforce": REINFORCE,
    "impala": IMPALA,
    "appo": APPO,
    "sac": SAC,
    "td3": TD3,
    "dqn": DQN,
    "alphazero": AlphaZero,
}
"""Those that learn in an environment."""
OFFLINE: dict[str, type[Algorithm]] = {"iql": IQL, "td3+bc": TD3BC, "bc": BC}
NAMED: dict[str, type[Algorithm]] = {"auto": Auto, **ALGORITHMS, **OFFLINE}
"""All that `train` takes by name."""


def key_of(name: str) -> str:
    """Return a name as `NAMED` would spell it."""
    return str(name).strip().lower().replace("_", "-")


def find(name: str) -> type[Algorithm]:
    if (key := key_of(name)) not in NAMED:
        raise _unknown("algorithm", name, NAMED)
    return NAMED[key]


def name_of(algorithm: Algorithm) -> str:
    """Return the registered name or, for the user's own algorithm, that of its class."""
    return next((name for name, kind in NAMED.items() if type(algorithm) is kind), type(algorithm).__name__)


def resolve(algo: Any) -> Algorithm:
    kind = find(algo) if isinstance(algo, str) else algo
    algorithm = kind() if isinstance(kind, type) and issubclass(kind, Algorithm) else kind
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(
            f"algo must be a name such as 'ppo' or settings such as sounder.PPO(), not {algo!r}."
        )
    return algorithm
