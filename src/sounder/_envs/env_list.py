"""Ordinary environments, stepped one after another with as little Python around them as possible."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._envs import base, costs, dialects, infos, masks, next_masks
from sounder._envs.base import AgentGroup, EnvInstances, Placement, Raised, SeveralAgents
from sounder._envs.simulation import Simulation
from sounder._envs.source import Source
from sounder._envs.turns import is_game
from sounder._specs.interface import MASK_KEY, Rollout
from sounder._specs.parts import NEXT_MASK, Chosen
from sounder._specs.structure import Malformed
from sounder._specs.values import one_number
from sounder.errors import ConfigError


def _fail(error: Exception, action: Any) -> None:
    raise error


class EnvList(EnvInstances):
    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        count = len(placement.indices)
        self._steps: list[Any] = [None] * count
        self._mask_methods: list[Any] = [None] * count
        self._with_fields: list[Any] = [None] * count
        self._ended: list[int] = []
        self._latest: list[Any] = []
        try:
            self._first = [self._restart(n) for n in range(count)]
            env, (observation, info) = self.envs[0], self._first[0]
            self._describe_one(
                env.observation_space,
                env.action_space,
                {
                    "info": MASK_KEY in infos.as_mapping(info),
                    "observation": masks.is_in(observation),
                    "method": self._mask_methods[0] is not None,
                },
            )
            self._allow_masks_at_some_steps(dialects.layers(env)[-1])
        except BaseException:
            self.close()
            raise

    def begin(self, groups: Sequence[AgentGroup]) -> None:
        rollout = groups[0].rollout
        interface, layout = rollout.interface, rollout.interface.observations
        plain = isinstance(layout.space, spaces.Box) and len(layout.space.shape) == 1 and not layout.extras
        self._plain_shape = layout.space.shape if plain and not interface.offsets else None
        self._masked = bool(interface.masks)
        self._columns = slice(0, layout.features)
        self._actions = interface.actions
        self._promised = None if interface.masks_optional or not interface.masks else self.interface.masks
        self._costs = self._costs_of(groups[0])
        self._counts = bool(self._costs) or self.placement.role == "eval"
        self._sums.clear()
        if self._with_fields[0] is not None:
            costs.require_unlogged(self._with_fields[0], self._costs)
        for n, first in enumerate(self._first):
            self._write_first(rollout, -1, n, first)
        self._latest, self._first = self._first if self.placement.one_episode else [], []

    def step(self, groups: Sequence[AgentGroup], t: int) -> int:
        self.steps += 1
        rollout = groups[0].rollout
        features = rollout.features[t + 1, :, self._columns]
        rewards: Any = rollout.rewards[t].data  # A memoryview takes one number sooner than an array does.
        plain_shape, outcome = None if self._masked else self._plain_shape, base.RUNNING
        separate, ndarray = self._actions.separate(rollout.actions[t], groups[0].env_actions), np.ndarray
        counts = self._counts
        for n, step in enumerate(self._steps):  # Iterating an array ends in an exception, which is slow.
            try:
                try:
                    result = step(separate[n])
                except Exception as error:
                    raise Raised(error) from None
                if counts and isinstance(result, tuple | list) and result:
                    self._count(rollout, t, n, result[-1])
                try:  # The usual step, at the least cost.
                    observation, reward, terminated, truncated, info = result
                    rewards[n] = reward if isinstance(reward, float) else one_number("the reward", reward)
                    if terminated or truncated:
                        ended = True
                    elif (
                        type(observation) is ndarray
                        and observation.shape == plain_shape
                        and (not info or (type(info) is dict and MASK_KEY not in info))
                    ):
                        features[n] = observation
                        continue
                    else:
                        ended = False
                except (TypeError, ValueError, RuntimeError):
                    observation, rewards[n], terminated, truncated, info = dialects.single_step(result)
                    ended = terminated or truncated
                if ended:
                    outcome = max(outcome, base.ENDED if terminated else base.TRUNCATED)
                    self._end(rollout, t, n, observation, info, bool(terminated))
                else:
                    self._write(rollout, t + 1, n, observation, info)
            except (Raised, Malformed) as fault:
                self._discard(n, fault)
                rewards[n], rollout.valid[t, n] = 0.0, False
                outcome = max(outcome, base.ENDED)
                self._ended.append(n)
        return outcome

    def reset(self, groups: Sequence[AgentGroup], t: int) -> None:
        rollout = groups[0].rollout
        for n in self._ended:
            if self.envs[n] is not None and not self.placement.one_episode:
                try:
                    self._write(rollout, t + 1, n, *self._reset(self.envs[n]))
                except (Raised, Malformed) as fault:
                    self._discard(n, fault)
            if self.envs[n] is None:
                self._write_first(rollout, t + 1, n, self._restart(n))
            rollout.starts[t + 1, n] = True
        self._ended.clear()

    def reseed(self, seed: int) -> None:
        self._first = [self._restart(n, seed + n) for n in range(len(self.envs))]

    def latest_observation(self, n: int, agent: int) -> Any:
        return self._latest[n][0]

    def latest_info(self, n: int) -> Mapping[Any, Any]:
        return infos.as_mapping(self._latest[n][-1])

    def legal_after(
        self, n: int, agent: int, rollout: Rollout, row: int, column: int, chosen: Chosen
    ) -> np.ndarray:
        """An environment that raises here fails at its next step, where it can be replaced."""
        try:
            return self._legal_after(n, agent, rollout, row, column, chosen)
        except (Raised, Malformed) as fault:
            if isinstance(fault, Malformed) or not self.placement.restart:
                raise self._blame(n, fault) from None
            self._steps[n] = functools.partial(_fail, fault.error)
            return rollout.masks[row, column, rollout.interface.parts.spans[len(chosen)]]

    def _start(self, n: int, seed: int | None) -> tuple[Any, Any]:
        first = self._reset(self.envs[n], seed)
        self._next_masks[n] = next_masks.method_of(self.envs[n])
        return first

    def _adopt(self, n: int, env: Any) -> None:
        if is_game(env):
            raise SeveralAgents(f"{self.source.name} has several agents, and only one is possible here.")
        if dialects.is_vector(env):
            raise ConfigError(
                f"{self.source.name} is a vector environment. Pass sounder.Vectorized(lambda n: ...)."
            )
        self._steps[n], self._mask_methods[n] = self._watched(env.step), masks.method_of(env)
        self._with_fields[n] = costs.compiled_env_in(env)
        if self.placement.one_episode:
            self._steps[n] = functools.partial(self._remember, n, self._steps[n])

    def _allow_masks_at_some_steps(self, bare: Any) -> None:
        """A `Simulation` has a mask only at the decisions that are given one."""
        has_room = self.interface.actions.logits and self.interface.masks in (None, "info", NEXT_MASK)
        if has_room and isinstance(bare, Simulation) and (self.interface.next_masks or bare.may_give_masks()):
            self.interface = dataclasses.replace(self.interface, masks="info", masks_optional=True)
            self.interfaces = [self.interface]

    def _remember(self, n: int, step: Any, action: Any) -> Any:
        self._latest[n] = result = step(action)
        return result

    def _count(self, rollout: Rollout, t: int, n: int, info: Any) -> None:
        """Note a step's costs in training, and all of its numbers in evaluation."""
        info = info if type(info) is dict else infos.as_mapping(info)
        if (env := self._with_fields[n]) is not None:
            info = {**costs.fields_of(env), **info}
        if not self._costs:
            self._sums[n].update(infos.numbers_in(info))
        for k, name in enumerate(self._costs):
            rollout.costs[t, n, k] = costs.cost_in(info, name, rollout.interface)

    def _write_first(self, rollout: Rollout, row: int, n: int, first: tuple[Any, Any]) -> None:
        try:
            self._write(rollout, row, n, *first)
        except (Raised, Malformed) as fault:
            raise self._blame(n, fault) from None

    def _end(self, rollout: Rollout, t: int, n: int, observation: Any, info: Any, terminated: bool) -> None:
        rollout.terminated[t, n], rollout.truncated[t, n] = terminated, not terminated
        info = info if type(info) is dict else infos.as_mapping(info)
        if observation is not None:
            self._write_observation(rollout, t + 1, n, observation, info)
        elif terminated:
            rollout.features[t + 1, n] = rollout.features[t, n]
            rollout.pixels[t + 1, n] = rollout.pixels[t, n]
        else:
            raise Malformed(
                "the observation is None at a truncation, where the future is valued from it. Return the "
                "observation, or terminated=True if there is no future"
            )
        if self._masked:
            legal = rollout.masks[t + 1, n]
            legal[:] = rollout.interface.actions.present(rollout.features[t + 1, n])
            if not terminated:  # Action values look ahead by this mask, if the environment still has one.
                with contextlib.suppress(Raised, Malformed):
                    if (offered := self._legal(rollout, t + 1, n, observation, info)).any():
                        legal[:] = offered
                    self._narrow_first_part(n, 0, rollout, t + 1, n)
        if info:
            self.infos.append(infos.numbers_in(info))
        self._ended.append(n)

    def _write(self, rollout: Rollout, row: int, n: int, observation: Any, info: Any) -> None:
        info = info if type(info) is dict else infos.as_mapping(info)
        self._write_observation(rollout, row, n, observation, info)
        if self._masked:
            rollout.masks[row, n] = self._legal(rollout, row, n, observation, info)
            self._narrow_first_part(n, 0, rollout, row, n)
        elif MASK_KEY in info and self._actions.logits and not rollout.interface.ignores_masks:
            self._cannot_obey(self._actions.flat_mask(info[MASK_KEY]))

    def _write_observation(
        self, rollout: Rollout, row: int, n: int, observation: Any, info: Mapping[Any, Any]
    ) -> None:
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            try:
                rollout.features[row, n, self._columns] = observation
                return
            except (TypeError, ValueError):  # The layout says what is wrong with it.
                pass
        rollout.write(observation, row, n)

    def _legal(
        self, rollout: Rollout, row: int, n: int, observation: Any, info: Mapping[Any, Any]
    ) -> np.ndarray:
        """Return what every mask on offer allows."""
        layout, features, offered = rollout.interface.actions, rollout.features[row, n], []
        if MASK_KEY in info:
            offered.append(layout.flat_mask(info[MASK_KEY], features))
        elif self._promised == "info":
            raise Malformed(f"the info has no {MASK_KEY!r}, although the first one had")
        if masks.is_in(observation):
            offered.append(layout.flat_mask(observation[MASK_KEY], features))
        elif self._promised == "observation":
            raise Malformed(f"the observation has no {MASK_KEY!r}, although the first one had")
        if self._mask_methods[n] is not None:
            offered.append(layout.flat_mask(self._call(self._mask_methods[n]), features))
        if not offered and layout.picks:
            return layout.flat_mask(None, features)
        return offered[0] if len(offered) == 1 else masks.allowed_by_all(layout, offered, features)
