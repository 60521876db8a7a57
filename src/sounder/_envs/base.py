"""What a list of environments and a vector environment have in common."""

import contextlib
import inspect
import numbers
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._envs import structure
from sounder._envs.interface import MASK_KEY, Interface, MaskSource, Rollout
from sounder._envs.source import EnvContext, Role, Source, making
from sounder._envs.structure import Malformed
from sounder._seeding import derive
from sounder._workers.watch import watch
from sounder.errors import ConfigError, EnvError

RUNNING, ENDED, TRUNCATED = range(3)
"""What `Envs.step` returns: no episode ended, some did, or some of those were cut short."""

_FAILURES_IN_A_ROW = 10


@dataclass(frozen=True)
class Placement:
    """Which of a run's environments these are, and how they are looked after. `seed` is that of index 0."""

    indices: range
    seed: int
    role: Role = "train"
    worker: int | None = None
    restart: bool = False
    watched: bool = False


class Envs(ABC):
    """Several environments that write their steps into a rollout. Making them also resets them."""

    interface: Interface

    def __init__(self, source: Source, placement: Placement) -> None:
        self.source, self.placement = source, placement
        self.steps = 0
        self.infos: list[dict[str, float]] = []
        """The numbers in `info` at each episode's end, until the reader clears the list."""
        self.failures: list[str] = []
        """Why environments were replaced, until the reader clears the list."""
        self._replacements = 0
        self._last_failure: dict[int, tuple[int, int]] = {}

    @abstractmethod
    def begin(self, rollout: Rollout, row: int) -> None:
        """Write the first observations."""

    @abstractmethod
    def step(self, rollout: Rollout, t: int, actions: np.ndarray, commands: np.ndarray) -> int:
        """Take step `t`. Where an episode ends, row `t + 1` holds its final observation until `reset`."""

    @abstractmethod
    def reset(self, rollout: Rollout, t: int) -> None:
        """Start new episodes where step `t` ended one."""

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Reset them all, from `seed` upwards, ready for `begin`."""

    @abstractmethod
    def close(self) -> None: ...

    def fault(self, n: int | None, problem: str, step: int | None = None) -> EnvError:
        """An error about the `n`th of these environments, or about all of them."""
        indices, worker = self.placement.indices, self.placement.worker
        which = (
            f"{indices[n or 0]}" if n is not None or len(indices) == 1 else f"{indices[0]} to {indices[-1]}"
        )
        place = "" if worker is None else f"worker {worker}, "
        at = self.steps if step is None else step
        return EnvError(f"Environment {which} of {self.source.name} ({place}step {at}): {problem}")

    def _blame(self, n: int | None, error: Exception) -> Exception:
        if isinstance(error, EnvError | ConfigError):
            return error
        if isinstance(error, Malformed):
            return self.fault(n, f"{error}.")
        return self.fault(n, f"it raised.\n\n{''.join(traceback.format_exception(error)).rstrip()}")

    def _survive(self, n: int | None, error: Exception) -> None:
        """Raise, unless the environment is to be replaced and has not been failing without a pause."""
        step, streak = self._last_failure.get(n or 0, (-2, 0))
        streak = streak + 1 if self.steps <= step + 1 else 1
        self._last_failure[n or 0] = (self.steps, streak)
        if (
            not self.placement.restart
            or isinstance(error, Malformed | ConfigError)
            or streak > _FAILURES_IN_A_ROW
        ):
            raise self._blame(n, error) from None
        self._replacements += 1
        self.failures.append(str(self.fault(n, f"{type(error).__name__}: {error}")))

    def _make(self, n: int, *arguments: int) -> tuple[Any, int]:
        """A new environment, and the seed for its first reset."""
        index, seed = self.placement.indices[n], self.placement.seed
        seed = index + (
            derive(seed, "replacement", index, self._replacements) if n in self._last_failure else seed
        )
        with making(EnvContext(index, seed, self.placement.role)):
            env = self.source.make(*arguments)
        if not all(hasattr(env, name) for name in ("step", "reset", "observation_space", "action_space")):
            raise ConfigError(
                f"{self.source.name} gave {env!r:.80}, which is not an environment: it needs step, reset, "
                "observation_space and action_space."
            )
        return env, seed

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any, **named: Any) -> Any:
            with watch:
                return method(*arguments, **named)

        return watched if self.placement.watched else method

    def _reset(self, env: Any, seed: int | None = None, **named: Any) -> tuple[Any, Any]:
        """Reset under the current API or the old one, which had no `seed` and returned no info."""
        if seed is not None:
            parameters = inspect.signature(env.reset).parameters.values()
            if any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
                named["seed"] = seed
            elif callable(getattr(env, "seed", None)):
                env.seed(seed)
        result = self._watched(env.reset)(**named)
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            return result
        return result, {}


def describe(
    observation_space: Any, action_space: Any, observation: Any, info: Any, method: bool
) -> Interface:
    """An environment's interface, from its spaces and the result of its first reset."""
    spaces = structure.describe(observation_space), structure.describe(action_space, "action")
    source: MaskSource | None = "method" if method else None
    if isinstance(observation, Mapping) and MASK_KEY in observation:
        source = "observation"
    if MASK_KEY in info:
        source = "info"
    return Interface(*spaces, source if Interface(*spaces).actions.logits else None)


def from_old_api(result: Any) -> tuple[Any, ...]:
    if len(result) != 4:
        raise Malformed(
            f"step returned {len(result)} values, not observation, reward, terminated, truncated, info"
        )
    observation, reward, done, info = result
    truncated = bool(done) and bool(info.get("TimeLimit.truncated", False))
    return observation, reward, bool(done) and not truncated, truncated, info


def numbers_in(info: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in info.items()
        if isinstance(value, numbers.Real | np.bool_) and not str(key).startswith("_")
    }


def close_quietly(env: Any) -> None:
    """An environment that cannot close must not hide an earlier error, or keep others open."""
    with contextlib.suppress(Exception):
        env.close()
