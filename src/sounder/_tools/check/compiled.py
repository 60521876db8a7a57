"""Whether a `CompiledEnv` or a `CompiledGame` does the same compiled as it does in Python."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from sounder._envs.compiled.refusal import Uncompilable
from sounder._health.findings import Finding
from sounder._tools.check.player import Player, Subject

if TYPE_CHECKING:
    from sounder._envs.compiled.instances import CompiledInstances


def differences(subject: Subject, steps: int, seed: int) -> Iterator[Finding]:
    """Yield what a twin finds in more steps than it plays at the start of a run."""
    from sounder._envs.compiled.twin import Differs  # Other checks need not import the compiler.

    subject = subject._replace(source=dataclasses.replace(subject.source, compiled=None))
    with contextlib.closing(Player(subject, seed)) as player:
        try:
            if player.envs.compiled:
                cast("CompiledInstances", player.envs).compare_at_random(steps, seed)
        except Differs as difference:
            yield Finding(
                "compiled_differs",
                f"Under random actions, {difference}.",
                "A run goes on in Python once it meets this, but it compares only a few of its steps.",
                "Train with compiled=False, or write that part with plain loops over numbers.",
            )
        except Uncompilable:
            pass  # Compiled code leaves those steps to Python, so they are right.
