"""`from_sb3`. Stable-Baselines3 and PyTorch are imported only once there is a model of theirs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sounder._runs import sb3_archive
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._agent.agent import Agent


def from_sb3(model: Any, normalizer: Any = None) -> "Agent":
    """Return an agent that acts as `model.predict(..., deterministic=True)` does behind a `VecNormalize`.

    `model` is a PPO, A2C, SAC, TD3, DDPG or DQN of Stable-Baselines3, or a MaskablePPO, RecurrentPPO, TRPO, TQC or
    QRDQN of sb3-contrib. `normalizer` is by default the one around the model's environment, if it has one. The agent
    takes observations that have not been normalised, and needs neither library. It is compared with the model before
    it is returned.

    See docs/migrating.md#import-a-trained-model.
    """
    if isinstance(model, str | os.PathLike):
        sb3_archive.refuse(Path(model).expanduser())
    if not sb3_archive.is_a(model, "BaseAlgorithm"):
        given = "its policy alone" if sb3_archive.is_a(model, "BasePolicy") else f"{model!r:.80}"
        raise ConfigError(
            f"from_sb3 takes a model of Stable-Baselines3, such as PPO.load(path) gives, not {given}."
        )
    if normalizer is not None and not sb3_archive.is_a(normalizer, "VecEnv"):
        raise ConfigError(
            f"normalizer must be a VecNormalize, such as VecNormalize.load(path, env) gives, not {normalizer!r:.80}."
        )
    from sounder._agent.agent import Agent
    from sounder._tools.sb3.agreement import require_agreement
    from sounder._tools.sb3.conversion import converted
    from sounder._tools.sb3.inputs import Inputs
    from sounder._tools.sb3.parts import parts_of

    parts, inputs = parts_of(model), Inputs(model, normalizer)
    policy = converted(model, parts, inputs)
    require_agreement(Agent(policy), model, inputs)
    return Agent(policy)
