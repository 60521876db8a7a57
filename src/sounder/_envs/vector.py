"""Vector environments in all three autoreset modes: Gymnasium's, ale-py's, EnvPool's and Stable-Baselines3's."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from sounder._envs import base, costs, dialects, infos, masks, next_masks
from sounder._envs.base import AgentGroup, Envs, Placement, Raised
from sounder._envs.source import Source
from sounder._specs import structure
from sounder._specs.interface import MASK_KEY, Rollout
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError

_MODES = {mode.value.lower(): mode for mode in AutoresetMode}
_ONLY_ONCE = (
    "One vector was opened and closed before this, to read the spaces. If the simulator can be opened only once, "
    "make the vector yourself, and pass it as env."
)
_in_use: dict[int, Any] = {}
"""The innermost layer of each vector that is open in this process, by the identity of its `EnvVector`."""


def _forgets_resets(env: Any) -> bool:
    """Without shared memory, an AsyncVectorEnv still spends a step on an autoreset that `reset` has made needless."""
    inner = getattr(env, "unwrapped", env)
    return isinstance(inner, AsyncVectorEnv) and not inner.shared_memory


def _autoreset_mode(env: Any) -> AutoresetMode | None:
    """Return when a vector resets its members, or None if it does not say."""
    if dialects.is_sb3_vector(env):
        return AutoresetMode.SAME_STEP
    # The attribute comes first, because `metadata` is often one dict shared by a whole class.
    declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    declared = getattr(getattr(env, "unwrapped", env), "autoreset_mode", declared)
    if declared is None:
        return AutoresetMode.NEXT_STEP if dialects.is_envpool(env) else None
    mode = _MODES.get(str(getattr(declared, "value", declared)).lower().replace("_", "").replace("-", ""))
    if mode is None:
        raise ConfigError(f"The autoreset mode {declared!r} is not one of gymnasium.vector.AutoresetMode.")
    if (
        mode is AutoresetMode.NEXT_STEP
        and type(env) in (SyncVectorEnv, AsyncVectorEnv)
        and not _forgets_resets(env)
    ):
        return AutoresetMode.DISABLED  # These can reset some of their members, so no step is spent on it.
    return mode


class EnvVector(Envs):
    """Outside training it takes a vector of any size, and its `placement` then says how many there are."""

    env: Any = None

    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        self._asked_for = self._count = len(placement.indices)
        self._nobody = self._ended = np.zeros(self._count, bool)
        try:
            self._latest = observation, info = self._open()
            self._mode = _autoreset_mode(self.env)
            self._describe_one(
                getattr(self.env, "single_observation_space", self.env.observation_space),
                getattr(self.env, "single_action_space", self.env.action_space),
                {
                    "info": masks.in_infos(info, self._count) is not None,
                    "observation": masks.is_in(observation),
                    "method": self._mask_method is not None,
                },
            )
        except BaseException as error:
            self.close()
            if isinstance(error, Malformed):
                raise self._blame(None, error) from None
            raise

    def begin(self, groups: Sequence[AgentGroup]) -> None:
        self._costs = self._costs_of(groups[0])
        self._sums.clear()
        self._write_first(groups[0].rollout, -1)

    def step(self, groups: Sequence[AgentGroup], t: int) -> int:
        self.steps += 1
        rollout, env_actions = groups[0].rollout, groups[0].env_actions
        try:
            return self._step(rollout, t, rollout.interface.actions.batched(rollout.actions[t], env_actions))
        except (Raised, Malformed) as fault:
            self._discard(fault)
            rollout.valid[t], rollout.rewards[t] = False, 0.0
            return base.ENDED

    def reset(self, groups: Sequence[AgentGroup], t: int) -> None:
        rollout = groups[0].rollout
        if self.env is not None:
            try:
                self._start_episodes(rollout, t + 1)
            except (Raised, Malformed) as fault:
                self._discard(fault)
                rollout.valid[t] &= self._ended  # The others' episodes are lost with it.
        if self.env is None:
            self._latest = self._open()
            self._write_first(rollout, t + 1)
            rollout.starts[t + 1] = True

    def reseed(self, seed: int) -> None:
        if self._must_be_remade_for(seed):
            self.close()
            self._latest = self._open(seed)
            return
        try:
            self._latest = self._reset_all(seed)
        except Raised as fault:
            raise self._blame(None, fault) from None

    def latest_observation(self, n: int, agent: int) -> Any:
        space = self.interface.observations.space
        parts = (structure.at(self._latest[0], path)[n] for path, _ in structure.leaves(space))
        return structure.assemble(space, parts)

    def example(self, agent: int) -> Any:
        return base.plain_copy(self.interface, self._latest[0], (self._count,))

    def latest_info(self, n: int) -> Mapping[Any, Any]:
        own = infos.of_member(self._latest[1], n, self._count)
        return infos.as_mapping(own.get("final_info", own))

    def close(self) -> None:
        _in_use.pop(id(self), None)
        self._release(self.env, may_keep=not _forgets_resets(self.env))
        self.env = None

    def _must_be_remade_for(self, seed: int) -> bool:
        if not dialects.is_envpool(self.env):
            return _forgets_resets(self.env)
        # A pool that was made without our seed would only repeat its episodes, so it goes on until the seeds do.
        config = getattr(getattr(self.env, "unwrapped", self.env), "config", {})
        return seed <= self._seed or config.get("seed", self._seed) == self._seed

    def _open(self, seed: int | None = None) -> tuple[Any, Any]:
        while True:
            try:
                env, seed = self._make(0, self._asked_for, seed=seed)
                self._adopt(env)
                self._mask_method = self._call(masks.vector_method_of, self.env)
                first = self._reset_all(seed)
                self._next_masks = dict(self._call(next_masks.methods_in_vector, self.env, self._count))
                return first
            except Raised as fault:
                if self.env is None and self.placement.role == "train" and not self.steps:
                    fault.error.add_note(_ONLY_ONCE)
                self._discard(fault)
                seed = None

    def _adopt(self, env: Any) -> None:
        inner = getattr(env, "unwrapped", env)
        if any(inner is other for other in _in_use.values()):
            raise ConfigError(
                f"{self.source.name} is one vector, and two are needed at once. To evaluate during training, pass "
                "another as eval_env, or else evaluate afterwards."
            )
        _in_use[id(self)] = inner
        self.env, made, placement = env, dialects.vector_size(env), self.placement
        if not made or (made != len(placement.indices) and placement.role == "train"):
            raise ConfigError(
                f"Vectorized's make({self._asked_for}) must return a vector of {self._asked_for} environments, or "
                f"always of the same number, not {env!r:.80}."
            )
        if any(type(layer).__name__ == "SB3VecEnvWrapper" for layer in dialects.layers(env)):
            raise ConfigError(
                "SuperSuit's SB3VecEnvWrapper reports time limits as terminations, and cannot be seeded. Pass the "
                "PettingZoo environment itself, or use base_class='gymnasium'."
            )
        first = placement.indices[0]
        self.placement = dataclasses.replace(placement, indices=range(first, first + made))
        if made != self._count:
            self._count, self._ended, self._nobody = made, np.zeros(made, bool), np.zeros(made, bool)

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        self._seed = seed
        self._idle = self._nobody  # Their next step only resets them.
        self._finished = self._nobody
        self._lives = (
            np.zeros(self._count, int) if self.source.atari and self.source.atari.episodic_life else None
        )
        observation, info = self._reset(self.env, seed)
        return observation, info or dialects.reset_infos(self.env)

    def _discard(self, fault: Raised | Malformed) -> None:
        self._survive(None, fault)
        self.close()

    def _step(self, rollout: Rollout, t: int, actions: Any) -> int:
        result = self._call(self.env.step, actions)
        observation, rewards, terminated, truncated, info = dialects.vector_step(
            result, self.env, self._count
        )
        rollout.rewards[t], rollout.terminated[t], rollout.starts[t + 1] = rewards, terminated, self._idle
        self._latest = observation, info
        ended = self._ended = terminated | truncated
        if self._mode is None:
            self._infer_mode(rewards, info, old_api=len(result) == 4)
        if self._lives is not None:
            rollout.terminated[t] |= (info["lives"] < self._lives) & ~ended
            self._lives = np.where(ended, 0, info["lives"])
        self._note_numbers(rollout, t, info)
        same_step = self._mode is AutoresetMode.SAME_STEP
        self._write(rollout, t + 1, observation, info, self._nobody if same_step else ended)
        if not np.count_nonzero(ended):
            self._idle = ended
            return base.RUNNING
        cut = rollout.truncated[t] = ended & ~rollout.terminated[t]
        if info is not None and len(info) and not self.source.atari:
            self.infos += [infos.numbers_in(self.latest_info(n)) for n in np.flatnonzero(ended).tolist()]
        if same_step:
            for n in np.flatnonzero(ended if rollout.keeps_every_final else cut).tolist():
                own = infos.of_member(info, n, self._count)
                if cut[n] or any(own.get(key) is not None for key in infos.FINAL_KEYS):
                    self._write_final(rollout, t + 1, n, own)
        return base.TRUNCATED if np.count_nonzero(cut) else base.ENDED

    def _note_numbers(self, rollout: Rollout, t: int, info: Any) -> None:
        """Note a step's costs in training, and all of its numbers in evaluation."""
        for k, name in enumerate(self._costs):
            if (found := costs.costs_in_vector(info, name, self._count, rollout.interface)) is not None:
                rollout.costs[t, :, k] = found
            # The info of a member that has ended may be that of its reset, with the step's own inside it.
            for n in range(self._count) if found is None else np.flatnonzero(self._ended).tolist():
                rollout.costs[t, n, k] = costs.cost_in(self.latest_info(n), name, rollout.interface)
        if self.placement.role == "eval" and not self.source.atari:
            for n in np.flatnonzero(~self._finished).tolist():
                self._sums[n].update(infos.numbers_in(self.latest_info(n)))

    def _infer_mode(self, rewards: np.ndarray, info: Any, old_api: bool) -> None:
        """Until it shows otherwise, an environment that does not say resets in the next step, as is the default."""
        if self._ended.any():
            own = infos.of_member(info, int(self._ended.argmax()), self._count)
            if old_api or any(key in own for key in infos.FINAL_KEYS):
                self._mode = AutoresetMode.SAME_STEP
        if self._idle.any() and (rewards[self._idle].any() or self._ended[self._idle].any()):
            raise Malformed(
                "the step after an episode's end had a reward or ended an episode, so it seems not to be a mere "
                "reset. Say when this vector environment resets, in metadata['autoreset_mode']"
            )

    def _start_episodes(self, rollout: Rollout, row: int) -> None:
        ended = self._ended
        rollout.starts[row] |= ended
        if self.placement.one_episode:
            self._finished = self._finished | ended
            if self._finished.all():
                return
        if self._mode is AutoresetMode.SAME_STEP:
            self._write(rollout, row, *self._latest, self._nobody)
        elif self._mode is AutoresetMode.DISABLED:
            self._reset_members(rollout, row, ended)
        else:
            self._idle, rollout.valid[row] = ended, ~ended

    def _reset_members(self, rollout: Rollout, row: int, ended: np.ndarray) -> None:
        before = rollout.interface.observations
        features, pixels = rollout.features[row, ~ended], rollout.pixels[row, ~ended]
        observation, info = self._reset(self.env, options={"reset_mask": ended.copy()})
        rollout.write(observation, row)
        if (after := rollout.interface.observations) is not before:
            features = before.moved(features, after)
        rollout.features[row, ~ended], rollout.pixels[row, ~ended] = features, pixels
        if rollout.masks.size:
            layout, chosen = rollout.interface.actions, ended[:, None]
            present = layout.present(rollout.features[row])
            new = self._given(rollout, row, observation, info, ~ended)
            old = self._given(rollout, row, *self._latest, ended)
            given = [np.where(chosen, mask, present) for mask in new] + [
                np.where(chosen, present, mask) for mask in old
            ]
            offered = given + self._asked(rollout, row, self._nobody)
            rollout.masks[row] = masks.allowed_by_all(layout, offered, rollout.features[row])
            self._narrow_first_parts(rollout, row, self._nobody)

    def _write_first(self, rollout: Rollout, row: int) -> None:
        try:
            self._write(rollout, row, *self._latest, self._nobody)
        except (Raised, Malformed) as fault:
            raise self._blame(None, fault) from None

    def _write_final(self, rollout: Rollout, row: int, n: int, info: Mapping[Any, Any]) -> None:
        final = next((info[key] for key in infos.FINAL_KEYS if info.get(key) is not None), None)
        if final is None:
            raise Malformed("an episode was truncated, but info has no 'final_obs' to bootstrap from")
        rollout.write(final, row, n)
        if rollout.masks.size:
            layout, features = rollout.interface.actions, rollout.features[row, n]
            rollout.masks[row, n] = layout.present(features)
            with contextlib.suppress(Malformed):
                holders = [holder for holder in (info.get("final_info", {}), final) if masks.is_in(holder)]
                offered = [layout.flat_mask(holder[MASK_KEY], features) for holder in holders]
                if (legal := masks.allowed_by_all(layout, offered, features)).any():
                    rollout.masks[row, n] = legal

    def _write(self, rollout: Rollout, row: int, observation: Any, info: Any, ended: np.ndarray) -> None:
        """The members that have `ended` are at their final observation, and have no decision to make."""
        rollout.write(observation, row)
        layout = rollout.interface.actions
        if rollout.masks.size:
            offered, any_ended = self._given(rollout, row, observation, info, ended), ended.any()
            if not (any_ended and self._mode is AutoresetMode.DISABLED):  # Or it is asked after the reset.
                offered += self._asked(rollout, row, ended)
            rollout.masks[row] = masks.allowed_by_all(layout, offered, rollout.features[row])
            if any_ended:
                stuck = ended & ~rollout.masks[row].any(1)
                rollout.masks[row, stuck] = layout.present(rollout.features[row, stuck])
            self._narrow_first_parts(rollout, row, ended)
        elif (
            (type(info) is not dict or MASK_KEY in info)
            and layout.logits
            and not rollout.interface.ignores_masks
        ):
            for legal in self._given(rollout, row, None, info, ended):
                self._cannot_obey(legal[~ended])

    def _narrow_first_parts(self, rollout: Rollout, row: int, ended: np.ndarray) -> None:
        for n in self._next_masks:
            if not ended[n]:
                self._narrow_first_part(n, 0, rollout, row, n)

    def _given(
        self, rollout: Rollout, row: int, observation: Any, info: Any, unneeded: np.ndarray
    ) -> list[np.ndarray]:
        """Return the masks that came with a step or a reset, each `[env, logit]`."""
        batches = [
            masks.in_infos(info, self._count),
            observation[MASK_KEY] if masks.is_in(observation) else None,
        ]
        layout, features = rollout.interface.actions, rollout.features[row]
        return [masks.flat_batch(layout, batch, unneeded, features) for batch in batches if batch is not None]

    def _asked(self, rollout: Rollout, row: int, ended: np.ndarray) -> list[np.ndarray]:
        if self._mask_method is None:
            return []
        batch = self._call(self._mask_method, ended)
        return [masks.flat_batch(rollout.interface.actions, batch, ended, rollout.features[row])]
