"""Recognising a model of Stable-Baselines3 without that library. Its file holds pickles, which are never read."""

import contextlib
import json
import zipfile
import zlib
from pathlib import Path

from sounder.errors import CheckpointError, ConfigError

_DESCRIPTION, _WEIGHTS = "data", "policy.pth"
_LONGEST_DESCRIPTION = 2**26
_ALGORITHMS = {
    "stable_baselines3.dqn.policies": "stable_baselines3.DQN",
    "stable_baselines3.sac.policies": "stable_baselines3.SAC",
    "stable_baselines3.td3.policies": "stable_baselines3.TD3",
    "sb3_contrib.qrdqn.policies": "sb3_contrib.QRDQN",
    "sb3_contrib.tqc.policies": "sb3_contrib.TQC",
    "sb3_contrib.common.maskable.policies": "sb3_contrib.MaskablePPO",
    "sb3_contrib.common.recurrent.policies": "sb3_contrib.RecurrentPPO",
}
"""The class that loads a model, by the module of its policy. PPO, A2C and TRPO share theirs."""


def is_a(given: object, name: str) -> bool:
    """Return whether this is an instance of the class of Stable-Baselines3 with that name."""
    return any(
        kind.__name__ == name and kind.__module__.startswith("stable_baselines3.")
        for kind in type(given).__mro__
    )


def refuse_loaded(given: object) -> None:
    """Say how to import a model or its policy, if that was given in place of an agent."""
    if is_a(given, "BaseAlgorithm") or is_a(given, "BasePolicy"):
        raise ConfigError(
            f"This {type(given).__name__} belongs to Stable-Baselines3. Give sounder.from_sb3(model) in its place, or "
            "sounder.from_sb3(model, normalizer) if it was trained behind a VecNormalize."
        )


def refuse(path: Path) -> None:
    """Say how to import the model at this path, if there is one. Its library adds the suffix `.zip` by itself."""
    file = path if path.exists() else Path(f"{path}.zip")
    try:
        with zipfile.ZipFile(file) as archive:
            if not {_DESCRIPTION, _WEIGHTS} <= set(archive.namelist()):
                return
            with archive.open(_DESCRIPTION) as opened:
                algorithm = _algorithm(opened.read(_LONGEST_DESCRIPTION))
    except (OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
        return
    raise CheckpointError(
        f"{file} is a model of Stable-Baselines3. Loading it runs the pickles in it, so that is left to you:\n\n"
        f"    import sounder, {algorithm.partition('.')[0]}\n"
        f"    sounder.from_sb3({algorithm}.load({str(file)!r})).save({str(file.with_suffix('.safetensors'))!r})\n\n"
        "Then use that file. If the model was trained behind a VecNormalize, give that to from_sb3 too."
    )


def _algorithm(description: bytes) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        saved = json.loads(description)
        usual = "stable_baselines3.PPO" if "clip_range" in saved else "stable_baselines3.A2C"
        usual = "sb3_contrib.TRPO" if "cg_damping" in saved else usual
        return _ALGORITHMS.get(saved["policy_class"]["__module__"], usual)
    return "stable_baselines3.PPO"
