"""A trained policy, ready to act."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sounder._agent import probabilities
from sounder._agent.given_masks import GivenMasks, advice
from sounder._agent.policy import Policy
from sounder._agent.runner import Runner
from sounder._data.batch import Batch, diagnose, empty_list_hint
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._runs import checkpoints
from sounder._specs import columns, feedback
from sounder._specs.interface import MASK_KEY
from sounder._specs.leaf import Leaf
from sounder._specs.lists import Collection, Outgrown
from sounder._specs.structure import Malformed
from sounder._specs.values import as_array
from sounder.errors import CheckpointError, ConfigError, SounderError, _require_pytorch

if TYPE_CHECKING:
    import gymnasium
    import torch


class Agent:
    """A trained policy, with its weights and its normalisation. Get one from `train` or `load`.

    An agent with memory or feedback follows one episode through `act`, so call `reset` before each episode.
    """

    def __init__(self, policy: Policy, exported: dict[Path, int] | None = None) -> None:
        self._exported = {} if exported is None else exported
        """A hash of each file that this agent has exported, or an earlier version of it in the same run."""
        self._policy, self._architecture = policy, policy.architecture
        self._interface = policy.architecture.interface
        self._batch = self._policy.network.blank_batch(1, 1)
        self._last_runner: Runner | None = None
        self._rng = np.random.default_rng()
        self._state = self.initial_state(1)
        self._given = GivenMasks(self._interface, None, 1, needed=False)
        """The masks of the observations in the batch."""

    @property
    def observation_space(self) -> "gymnasium.Space":
        """The space of the observations that the agent takes."""
        return self._interface.observations.space

    @property
    def action_space(self) -> "gymnasium.Space":
        """The space of the actions that the agent returns."""
        return self._interface.actions.space

    @property
    def columns(self) -> dict[str, dict[str, list[Any] | None]]:
        """The columns of the "observation" and the "action" in order, each with its categories if it has any.

        It is empty unless the agent learnt from a table.
        """
        return {
            role: {column["name"]: column["categories"] for column in copy.deepcopy(named)}
            for role, named in self._interface.columns.items()
        }

    @property
    def limits(self) -> dict[str, float]:
        """The limits that the agent was trained under."""
        return dict(self._interface.limits)

    @cached_property
    def module(self) -> "torch.nn.Module":
        """The network as an `nn.Module`, which shares this agent's weights and takes normalised inputs.

        If you gave a whole network, it is of your class.
        """
        _require_pytorch()
        from sounder._compiler.engines.pytorch.engine import PyTorchEngine
        from sounder._models.torch_module import module_on

        if self._architecture.own and not self._architecture.own.is_absent and self._policy.network.lowered:
            self._policy = self._policy.on_pytorch()  # So that the agent does whatever is done to the module.
            self._last_runner = None
        if isinstance(engine := self._runner.engine, PyTorchEngine):
            return engine.module.public
        return module_on(self._policy.network, self._policy.weights).public

    def state_dict(self) -> "dict[str, torch.Tensor]":
        """Return a copy of the module's weights."""
        _require_pytorch()
        import torch

        from sounder._models.torch_module import module_on

        policy, own = self._policy, self._architecture.own
        if own and own.is_absent:
            arrays = policy.network.graph.layout.views(policy.weights) | own.buffers
            prefix = "" if own.role == "network" else f"{own.role}."
            names = {prefix + key: name for key, name in own.state_keys.items()}
            names |= {name: name for name in arrays if prefix and not name.startswith(prefix)}
            return {key: torch.tensor(np.array(arrays[name], order="C")) for key, name in names.items()}
        module = vars(self).get("module") or module_on(policy.network, policy.weights).public
        return {name: tensor.clone().contiguous() for name, tensor in module.state_dict().items()}

    def reset(self, seed: int | None = None) -> None:
        """Forget memory and feedback, for a new episode. `seed` fixes the draws of `deterministic=False`."""
        self._state = self.initial_state(1)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def initial_state(self, n: int) -> np.ndarray:
        """Return the state for `act_batch` at the start of `n` episodes. It is all zeros."""
        return np.zeros((n, 1 + self._policy.network.state + self._architecture.feedback), np.float32)

    def act(
        self, observation: Any, *, deterministic: bool | None = None, mask: Any = None, reward: Any = None
    ) -> Any:
        """Return an action, which is a member of `action_space`.

        An agent that was trained with masks or with feedback raises a `ConfigError` if it is not given them.

        Args:
            observation: A member of `observation_space`. An agent that learnt from a table also takes a row of it, with
                its cells by name or in order.
            deterministic: Whether to take the likeliest action and not a draw. By default it is true, unless the agent
                learnt by self-play in a game that hides something (docs/games.md#games-that-hide-something).
            mask: The action mask, the environment's `next_action_mask`, or a pair of the two.
            reward: The last reward, for an agent with feedback. An episode's first step needs none.
        """
        batch = self._load_one(observation, mask, reward)
        env_actions, self._state = self._choose(batch, deterministic)
        return self._interface.actions.separate(batch.actions[0], env_actions)[0]

    def decide(
        self, row: Any, *, deterministic: bool | None = None, mask: Any = None, reward: Any = None
    ) -> dict[str, Any]:
        """Act on a row of the table that the agent learnt from, and return cells such as `{"valve": "open"}`."""
        if not (named := self._interface.columns.get("action")):
            raise ConfigError(
                "This agent did not learn from a table's named columns of actions. Call act instead."
            )
        action = self.act(row, deterministic=deterministic, mask=mask, reward=reward)
        return columns.row_of(action, self.action_space, named)

    def act_batch(
        self,
        observations: Any,
        state: np.ndarray | None = None,
        *,
        deterministic: bool | None = None,
        mask: Any = None,
        reward: Any = None,
    ) -> tuple[Any, np.ndarray]:
        """Return actions and the next state, for observations batched as a vector environment batches them.

        `state` has a row for each environment. Start from `initial_state(n)`, and set a row to zero when its episode
        ends. Where `act` takes one `next_action_mask`, this takes a list of them. An agent that learnt from a table
        also takes a data frame.
        """
        with _as_config_error():
            named = self._interface.columns.get("observation")
            if named and columns.is_table(observations, self.observation_space):
                observations = columns.members_of(observations, self.observation_space, named)
            count = next(filter(self._is_visible, self._interface.observations.parts)).count(observations)
            batch = self._batch_of(count)
            self._write(observations, batch, slice(None))
            mask, layout = (
                self._mask_for(observations, mask, needed=True, count=count),
                batch.interface.actions,
            )
            if self._interface.masks:
                batch.masks[0] = layout.present(batch.features[0])
            for n in range(count if mask is not None else 0):
                batch.masks[0, n] = layout.flat_mask(layout.mask_of_member(mask, n), batch.features[0, n])
            self._given.narrow_first_part(batch)
        self._load_state(batch, self.initial_state(count) if state is None else np.asarray(state), reward)
        env_actions, state = self._choose(batch, deterministic)
        return self._interface.actions.batched(batch.actions[0], env_actions), state

    def value(self, observation: Any, *, mask: Any = None, reward: Any = None, state: Any = None) -> float:
        """Return the expected discounted return, in the environment's units. Memory does not advance.

        For Atari, the units are those of the clipped rewards. A central critic needs the `state`, which is
        `env.state()` or, where there is none, a list of all agents' observations.
        """
        batch = self._load_one(observation, mask, reward, valuing=True)
        if key := self._interface.central_key:
            if state is None:
                raise ConfigError(f"This agent has a central critic. Pass the {key} of the game as state=.")
            with _as_config_error():
                batch.interface.observations.write_state(
                    {key: state}, batch.features[0, 0], batch.pixels[0, 0]
                )
        if not np.isfinite(value := self._runner.value(batch, 0)[0]):
            raise _cannot_act(batch, 0)
        return float(value / self._policy.scaling.reward[0]) + self._policy.value_offset

    def probabilities(self, observation: Any, *, mask: Any = None, reward: Any = None) -> Any:
        """Return what `act(deterministic=False)` draws from, nested as the action space is. Memory does not advance.

        A discrete part has an array whose last axis is its options, which for a `Pick` are its list's items. A
        continuous one has `(mean, deviation)` in the environment's units; a Gaussian's are from before it is clipped to
        the bounds. A part that depends on earlier ones is as it is after those that deterministic `act` takes.
        """
        batch = self._load_one(observation, mask, reward)
        self._choose(batch, deterministic=True)
        return probabilities.probabilities(self._runner, batch)

    def log_prob(self, observation: Any, action: Any, *, mask: Any = None, reward: Any = None) -> float:
        """Return an action's log probability, or its log density in the environment's units.

        It is `-inf` for an action that the agent cannot draw. Memory does not advance.
        """
        batch = self._load_one(observation, mask, reward)
        ordinary = batch.masks[0, 0].copy()
        self._choose(batch, deterministic=True)
        batch.masks[0, 0] = ordinary
        with _as_config_error():
            return probabilities.log_prob(self._runner, batch, action, self._given or None)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one safetensors file, which `sounder.load` reads."""
        file = file_at(path)
        checkpoints.write_file(file, self._policy.to_saved())
        return file

    def export(
        self, path: str | os.PathLike[str], *, capacity: int | Mapping[str, int] | None = None
    ) -> Path:
        """Write deterministic `act`, with normalisation, memory, masks and bounds inside.

        `policy.c` gives C and its header, `policy.py` a NumPy module, and `policy.onnx` an ONNX model. C has room for
        `capacity` items or nodes in each list, which may be a dict by the lists' keys. The others take any number.

        See docs/export.md.
        """
        from sounder._agent.exports.write import export

        file = file_at(path)
        export(self, file, capacity)
        if not self._policy.is_greedy(None):
            warnings.warn(
                f"{file} always takes the likeliest action. In this agent's game an opponent can exploit that, so "
                "play it with act, which draws its actions.",
                stacklevel=2,
            )
        return file

    @property
    def _runner(self) -> Runner:
        if self._last_runner is None:
            self._last_runner = self._policy.resized(self._batch.interface.observations.capacities).runner()
        self._last_runner.recheck()
        return self._last_runner

    def _batch_of(self, count: int) -> Batch:
        if self._batch.envs != count:
            grown, self._batch = self._batch.interface, self._policy.network.blank_batch(1, count)
            if grown is not self._batch.interface:
                self._batch.resize(grown)
        self._batch.valid[:] = True
        return self._batch

    def _mask_for(self, observation: Any, mask: Any, needed: bool, count: int = 1) -> Any:
        """Return the ordinary mask, and keep the functions that were given for the parts."""
        source, self._given = self._interface.masks, GivenMasks(self._interface, mask, count, needed)
        mask, needed = self._given.ordinary, needed and not self._given.are_complete
        if source is None and mask is not None:
            raise ConfigError("This agent was trained without action masks, so it cannot take one.")
        if mask is None and source == "observation":
            return observation[MASK_KEY]
        if mask is None and source in ("info", "method") and needed and not self._interface.masks_optional:
            raise ConfigError(
                f"This agent was trained with action masks. Pass mask={advice(self._interface)}."
            )
        return mask

    def _is_visible(self, part: Leaf | Collection) -> bool:
        return part.path in self._architecture.visible_paths

    def _write(self, observation: Any, batch: Batch, envs: int | slice, valuing: bool = False) -> None:
        """Acting needs nothing that only the critic sees. If it is given, the critic's memory follows it.

        A longer list than any so far makes the batch grow, and leaves the agent as it would be saved.
        """
        layout, features, pixels = (
            batch.interface.observations,
            batch.features[0, envs],
            batch.pixels[0, envs],
        )
        for leaf in layout.extras:
            (pixels if leaf.in_pixels else features)[..., leaf.columns] = 0
        try:
            for part in layout.parts:
                rows = pixels if part.in_pixels else features
                if valuing or self._is_visible(part) or part.path[0] in observation:
                    part.write(observation, rows)
                else:
                    rows[..., part.columns] = 0
        except Outgrown as outgrown:
            batch.resize(batch.interface.grown(outgrown))
            self._last_runner = None
            self._write(observation, batch, envs, valuing)

    def _load_one(self, observation: Any, mask: Any, reward: Any, valuing: bool = False) -> Batch:
        needs_mask = not valuing or self._architecture.q_values
        batch = self._batch_of(1)
        with _as_config_error():
            named = self._interface.columns.get("observation")
            if named and columns.is_row(observation, self.observation_space):
                observation = columns.member_of(observation, self.observation_space, named)
            self._write(observation, batch, 0, valuing)
            if self._interface.masks:
                batch.masks[0, 0] = batch.interface.actions.flat_mask(
                    self._mask_for(observation, mask, needs_mask), batch.features[0, 0]
                )
            else:
                self._mask_for(observation, mask, needs_mask)
            self._given.narrow_first_part(batch)
        self._load_state(batch, self._state, reward)
        return batch

    def _load_state(self, batch: Batch, state: np.ndarray, reward: Any) -> None:
        """A row of `state` is a flag that the episode is under way, then memory, then feedback."""
        memory, width = self._policy.network.state, self._architecture.feedback
        if state.shape != (batch.envs, 1 + memory + width):
            raise ConfigError(f"state must have shape {(batch.envs, 1 + memory + width)}, not {state.shape}.")
        starts = batch.starts[0] = state[:, 0] == 0
        batch.states[0] = state[:, 1 : 1 + memory]
        if width:
            if reward is None and not starts.all():
                raise ConfigError(
                    "This agent was trained with feedback. Pass reward=..., or reset() it first."
                )
            batch.features[0, :, -width:] = state[:, -width:]
            limit = 1 if self._policy.atari.get("clip_rewards") else np.inf  # As it was in training.
            rewards = as_array(0 if reward is None else reward)
            if rewards is None or rewards.size not in (1, batch.envs):
                raise ConfigError(f"reward must be one number for each observation, not {reward!r:.80}.")
            batch.features[0, :, feedback.REWARD] = np.where(starts, 0, rewards.ravel().clip(-limit, limit))
        if not np.isfinite(batch.features[0]).all():
            raise _cannot_act(batch, int(np.isfinite(batch.features[0]).all(1).argmin()))

    def _choose(self, batch: Batch, deterministic: bool | None) -> tuple[np.ndarray, np.ndarray]:
        layout, width = self._interface.actions, self._architecture.feedback
        greedy = self._policy.is_greedy(deterministic)
        streams = (
            np.zeros(batch.envs, np.uint64)
            if greedy
            else self._rng.integers(2**63, size=(batch.envs,), dtype=np.uint64)
        )
        env_actions = np.empty((batch.envs, layout.continuous), np.float32)
        with _as_config_error() if self._given else nullcontext():
            failed = self._runner.act(
                batch, 0, streams, GREEDY if greedy else SAMPLE, env_actions, self._given or None
            )
        if failed >= 0:
            raise _cannot_act(batch, failed)
        state = self.initial_state(batch.envs)
        state[:, 0], state[:, 1 : 1 + self._policy.network.state] = 1, batch.states[1]
        if width:
            feedback.advance(layout, batch.features[0, :, -width:], batch.actions[0], state[:, -width:])
        return env_actions, state

    def __reduce__(self) -> tuple[Any, ...]:
        return Agent, (self._policy,), {"_state": self._state}

    def __repr__(self) -> str:
        return f"Agent({self.observation_space} -> {self.action_space})"


def _cannot_act(batch: Batch, n: int) -> SounderError:
    problem = diagnose(batch, 0, n)
    return (
        ConfigError(f"Cannot act: {problem}.")
        if problem
        else SounderError("The network's output is not finite." + empty_list_hint(batch, 0, n))
    )


@contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise ConfigError(f"Cannot act: {error}.") from None


def file_at(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"Could not write {file}: {error.strerror}.") from error
    return file
