"""From a saved agent to a new one that acts as it did."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._agent.policy import Policy, saved_offset
from sounder._agent.transfer import report
from sounder._agent.transfer.alignment import Alignment
from sounder._agent.transfer.labels import FEEDBACK, IDENTITY, Label, Labels, align_spaces, matches
from sounder._agent.transfer.units import Units
from sounder._agent.transfer.weights import Weights
from sounder._data.normaliser import Moments
from sounder._models.architecture import Architecture
from sounder._models.heads import VALUE_OF_A_NAT, ActionCritics
from sounder._models.network import own_module
from sounder._runs.checkpoints import Saved
from sounder._specs import structure
from sounder.errors import ConfigError

_KEPT_COUNT = 1024
"""Where there are new inputs, the old statistics weigh only this many steps, so that the new ones settle soon."""
_TYPICAL_OBSERVATIONS = 64
_GIVES_LOGITS = re.compile(
    r"(policy|actor\.pick0\.output|actor\.parts\.output\d+(\.output|\.query)?)\.(weight|bias)"
)


class Transfer:
    """Carries `saved`, which has the architecture `old`, into a new network.

    `seats` names the old agent that each agent of the new policy goes on from, if the old policy was shared.
    """

    def __init__(
        self, saved: Saved, old: Architecture, new: Architecture, seats: Sequence[str | None]
    ) -> None:
        self.old, new = old, _with_gains_of(old, new)
        self._saved, self._seat, self._alignment = saved, seats[0], align_spaces(old, new)
        if old.interface.observations.lists or new.interface.observations.lists:
            _require_same_inputs(old, new, seats, self._alignment)
            new = dataclasses.replace(
                new, interface=dataclasses.replace(new.interface, offsets=old.interface.offsets)
            )
        self._old, self._new = Labels(old, old.interface.agents, self._alignment), Labels(new, seats)
        self._units = Units(self._old, self._new)
        self.architecture = dataclasses.replace(new, conversions=self._units.conversions())
        """The one to build, whose continuous actions are converted from the old ones."""
        self._carry_buffers()

    def fill(self, policy: Policy) -> list[str]:
        """Fill a new policy with what fits, and return sentences on what did not."""
        source, target = self._saved.group("weights"), policy.network.graph.layout.views(policy.weights)
        left_out, fresh = Weights(self._old, self._new, self._units, self._seat).carry(source, target)
        if len(left_out) == len(source):
            raise ConfigError("None of the saved agent's weights fits this model.")
        if "log_std" in source and "log_std" in target:
            if "deviation.weight" in left_out and not self.old.own:
                target["log_std"][self._units.after] = _typical_log_std(self._saved)[self._units.before]
            target["log_std"] += np.log(self._units.scale)
        if self.architecture.q_values and not self.old.q_values:
            for name in filter(_GIVES_LOGITS.fullmatch, target):
                target[name] *= VALUE_OF_A_NAT
        if type(self.old.heads.critic) is type(policy.architecture.heads.critic):
            policy.value_offset = saved_offset(self._saved)
        if self.old.interface.observations.lists:
            self._keep_statistics(policy)
        else:
            self._carry_statistics(policy)
        return report.sentences(self._old, self._new, self._alignment, self._units, left_out, fresh)

    def _carry_buffers(self) -> None:
        """Carry the `state_dict` and running statistics of the user's module, before it is lowered."""
        if (module := own_module(self.architecture)) and (own := self.architecture.own):
            state = {*own.state_keys.values(), *module.statistics.slots} & own.buffers.keys()
            for name, array in self._saved.group("buffers").items():
                if name in state and own.buffers[name].shape == array.shape:
                    own.buffers[name] = array

    def _keep_statistics(self, policy: Policy) -> None:
        """Take them over whole, for inputs that differ only in the room that their lists have."""
        saved, layouts = self._saved, (side.interface.observations for side in (self.old, self.architecture))
        policy.scaling.restore(
            {name: saved.arrays[f"scaling/{name}"] for name in ("mean", "scale", "reward")}
        )
        moments = Moments(
            int(saved.state["agent"]["observed"]),
            saved.arrays["moments/mean"],
            saved.arrays["moments/squares"],
        )
        policy.moments = moments.moved(*layouts)

    def _carry_statistics(self, policy: Policy) -> None:
        saved, scaling, moments, inputs = self._saved, policy.scaling, policy.moments, self._new.inputs
        before, after = matches(self._old.inputs, inputs)
        count = int(saved.state["agent"]["observed"])
        unknown = any(inputs[place].part != IDENTITY for place in np.setdiff1d(range(len(inputs)), after))
        moments.count = min(count, _KEPT_COUNT) if unknown else count
        moments.mean[:-1] = scaling.mean
        shift = _offsets(self.old)[before] - _offsets(policy.architecture)[after]
        scaling.mean[after] = saved.arrays["scaling/mean"][before] + shift
        scaling.scale[after] = saved.arrays["scaling/scale"][before]
        scaling.reward[:] = saved.arrays["scaling/reward"]
        before, after = np.append(before, -1), np.append(after, -1)  # The discounted reward.
        moments.mean[after] = saved.arrays["moments/mean"][before] + np.append(shift, 0)
        moments.squares[after] = saved.arrays["moments/squares"][before] * moments.count / max(count, 1)

        actions, places = matches([Label(FEEDBACK, label) for label in self._new.numbers], inputs)
        scaling.mean[places] = self._units.shift[actions] + self._units.scale[actions] * scaling.mean[places]
        scaling.scale[places] /= self._units.scale[actions]


def _require_same_inputs(
    old: Architecture, new: Architecture, seats: Sequence[str | None], alignment: Alignment
) -> None:
    """With lists, weights are carried by their names and shapes, so they must mean the same in both networks."""

    def meaning(side: Architecture) -> tuple[Any, ...]:
        interface, layout = side.interface, side.interface.observations
        spaces = layout.space, side.visible_space, interface.actions.space
        paths = [[str(path) for path, _ in structure.leaves(space)] for space in spaces]
        items = [[str(leaf.path) for leaf in each.leaves] for each in layout.lists]
        return paths, items, interface.agents, interface.state, side.feedback, bool(layout.images)

    reseated = new.interface.agents and list(seats) != new.interface.agents
    if old.interface.mismatch(new.interface) or meaning(old) != meaning(new) or reseated or alignment.moved:
        raise ConfigError(
            "An agent with lists or graphs can be carried over to another algorithm or other layers, but not to other "
            "spaces, agents, critic_only or feedback. Keep those as they were, or have the old agent teach a new one "
            "with imitate."
        )


def _with_gains_of(old: Architecture, new: Architecture) -> Architecture:
    """Return the new architecture with critics in which the old ones' weights mean what they did."""
    before, after = old.heads.critic, new.heads.critic
    if not (isinstance(before, ActionCritics) and isinstance(after, ActionCritics)):
        return new
    critic = dataclasses.replace(
        before, count=after.count, layer_norm=after.layer_norm, categorical=old.categorical
    )
    return dataclasses.replace(new, heads=dataclasses.replace(new.heads, critic=critic))


def _offsets(architecture: Architecture) -> np.ndarray:
    offsets = np.zeros(architecture.features + architecture.interface.observations.pixels)
    for leaf in architecture.interface.observations.leaves:
        if leaf.offset is not None:
            offsets[leaf.columns] = leaf.offset
    return offsets


def _typical_log_std(saved: Saved) -> np.ndarray:
    """Return the mean of log deviations that depend on the observation, over some that fit the statistics."""
    policy = Policy.from_saved(saved, None)
    batch, moments = policy.network.blank_batch(1, _TYPICAL_OBSERVATIONS), policy.moments
    deviations = np.sqrt(moments.squares[:-1] / max(moments.count, 1))
    rows = np.random.default_rng(0).normal(moments.mean[:-1], deviations, (batch.envs, len(deviations)))
    features, layout = policy.architecture.features, policy.architecture.interface.observations
    for collection in layout.collections:  # Drawn counts and links would make no list.
        rows[:, collection.columns] = 0
    batch.features[0], batch.pixels[0] = rows[:, :features], rows[:, features:].clip(0, 255)
    policy.runner().think(batch, batch.rows[0])
    return batch.outputs[0, :, policy.architecture.head :].mean(0)
