"""Whether a `CompiledEnv` does the same compiled as it does in Python."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sounder._envs import dialects
from sounder._envs.interface import Interface
from sounder._envs.source import Source
from sounder._health.findings import Finding
from sounder._tools.check.player import Player

if TYPE_CHECKING:
    from sounder._envs.compiled.envs import CompiledEnvs

_TOLERANCE = 1e-4
"""Compiled code may work in float64 where NumPy stays in float32."""


def differences(source: Source, interface: Interface, steps: int, seed: int) -> Iterator[Finding]:
    """Both begin each step from the same fields, so that rounding cannot grow into a difference."""
    with contextlib.ExitStack() as opened:
        python, compiled = (
            opened.enter_context(
                contextlib.closing(Player(dataclasses.replace(source, compiled=each), interface, seed))
            )
            for each in (False, True)
        )
        envs = cast("CompiledEnvs", compiled.envs)
        env = dialects.layers(cast("CompiledEnvs", python.envs).envs[0])[-1]
        for step in range(1, steps + 1):
            expected, found = _outcome(python), _outcome(compiled)
            fields = envs.fields(0)
            own = {name: getattr(env, name) for name in fields}
            pairs = {f"self.{name}": (own[name], fields[name]) for name in fields}
            for name, pair in (pairs | {name: (expected[name], found[name]) for name in found}).items():
                if difference := _difference(*pair):
                    yield Finding(
                        "compiled_differs",
                        f"After step {step}, {name}{difference}.",
                        "Compiled integers have 64 bits, a global keeps its first value, and `self.a = self.b` "
                        "may copy an array where Python gives it a second name.",
                        "Keep all that changes in fields, use wide dtypes, and .copy() arrays that must stay apart.",
                    )
                    return
            envs.set_fields(0, copy.deepcopy(own))


def _outcome(player: Player) -> dict[str, Any]:
    step = player.step()
    return {
        "the reward": step.reward,
        "terminated": step.terminated,
        "truncated": step.truncated,
        "the observation": np.concatenate([step.features, step.pixels]),
        "the mask": player.mask,
    }


def _difference(python: Any, compiled: Any) -> str | None:
    python, compiled = np.asarray(python), np.asarray(compiled)
    if python.shape != compiled.shape:
        return f" has shape {python.shape} in Python, but {compiled.shape} compiled"
    tolerance = _TOLERANCE if "f" in (python.dtype.kind, compiled.dtype.kind) else 0
    alike = np.isclose(python.astype(float), compiled.astype(float), tolerance, tolerance, equal_nan=True)
    for index in map(tuple, np.argwhere(~alike)[:1].tolist()):
        return f"{list(index) or ''} is {python[index]} in Python, but {compiled[index]} compiled"
    return None
