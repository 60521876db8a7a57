"""Telling a model that Stable-Baselines3 saved from a damaged file. It holds pickles, which are never read."""

import contextlib
import json
import zipfile
import zlib
from pathlib import Path

from sounder.errors import CheckpointError

_DESCRIPTION, _WEIGHTS = "data", "policy.pth"
_LONGEST_DESCRIPTION = 2**26
_ALGORITHMS = {
    "stable_baselines3.dqn.policies": "stable_baselines3.DQN",
    "stable_baselines3.sac.policies": "stable_baselines3.SAC",
    "stable_baselines3.td3.policies": "stable_baselines3.TD3",
    "sb3_contrib.common.maskable.policies": "sb3_contrib.MaskablePPO",
    "sb3_contrib.common.recurrent.policies": "sb3_contrib.RecurrentPPO",
}
"""The class that loads a model, by the module of its policy. PPO and A2C share theirs."""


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
        return _ALGORITHMS.get(saved["policy_class"]["__module__"], usual)
    return "stable_baselines3.PPO"
