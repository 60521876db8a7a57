"""What an environment looks like from outside, and the arrays into which its steps are written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from sounder._specs import structure
from sounder._specs.actions import MASK_KEY as MASK_KEY
from sounder._specs.actions import ActionLayout, first_scales
from sounder._specs.columns import Column
from sounder._specs.leaf import Leaf
from sounder._specs.lists import Outgrown
from sounder._specs.observations import ObservationLayout
from sounder._specs.parts import NEXT_MASK, Parts

MaskSource = Literal["info", "observation", "method", "next_action_mask"]
NO_PICK = "the built-in network does not see the order of items, so an action that chooses one must be a sounder.Pick"


@dataclass(frozen=True)
class Interface:
    """Two spaces as `structure.describe` gives them, where action masks come from, and how values are read.

    An agent is saved with its interface, and reads every environment by it. So a field's default must be
    what agents did before the field existed.
    """

    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    masks: MaskSource | None = None
    masks_optional: bool = False
    """Only some steps have a mask. At the others every action is legal."""
    ignores_masks: bool = field(default=False, kw_only=True)
    """The agent has no `masks`, and acts without them even where its environment has some."""
    next_masks: bool = field(default=False, kw_only=True)
    """The environment's `next_action_mask` narrows each part's mask, by the parts before it."""
    images: bool = True
    """Arrays that are shaped like images are images."""
    stacks: bool = False
    """So are stacks of frames, which have four axes."""
    either_layout: bool = field(default=False, kw_only=True)
    """An image of bytes may come with its channels first or last, whichever its space has."""
    offsets: dict[str, list[float]] = field(default_factory=dict)
    """They are as `ObservationLayout.offsets_for` gives them."""
    action_scales: list[list[float]] | None = None
    """The centre and the half range of each continuous action, if they are not those that its bounds give."""
    agents: list[str] = field(default_factory=list)
    """In a game, the agents that share this policy, if there are several."""
    state: dict[str, Any] | None = None
    """In a game, the space of what a central critic sees: a Dict of one key."""
    everyone: list[str] = field(default_factory=list, compare=False)
    """For a central critic, all the agents of the game, in order."""
    prenormalised: bool | None = field(default=None, compare=False)
    """Whether the agent learnt through a wrapper with frozen statistics of observations, if that is known."""
    columns: dict[str, list[Column]] = field(default_factory=dict, compare=False)
    """The columns that make an "observation" and an "action", if the agent learnt from a table."""
    limits: dict[str, float] = field(default_factory=dict, compare=False)
    """The most that an episode's sum of each of these costs may be, in the mean."""
    costs: list[str] = field(default_factory=list, compare=False)
    """The numbers in `info` that training reads at each step. Those with `limits` come first."""
    capacities: list[int] = field(default_factory=list, compare=False)
    """How many items a row has room for in each of the observation's lists. No weight depends on it."""
    duration: str | None = field(default=None, compare=False)
    """The one of the `costs` that says how long a step took, if steps are discounted by that."""

    def __post_init__(self) -> None:
        if self.next_masks and not self.masks:
            vars(self).update(masks=NEXT_MASK)
        # Absent items are always masked.
        if not self.masks and structure.has_kind(self.action_space, "Pick"):
            vars(self).update(masks="info", masks_optional=True)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Interface":
        """Undo `dataclasses.asdict`, and migrate what formats 1 and 2 wrote."""
        interface = cls(**{name: value for name, value in saved.items() if name != "revision"})
        if "action_scales" in saved or saved.get("revision"):
            return interface
        return replace(interface, action_scales=first_scales(interface.actions))

    @property
    def offers_masks(self) -> bool:
        """Whether the environment is known to give masks. With a `Pick`, a batch has them even if it does not."""
        return bool(self.masks) and not (self.masks_optional and self.actions.picks)

    @property
    def may_index_a_list(self) -> bool:
        """Whether a discrete action could be meant as the place of an item, which only a `Pick` can learn."""
        return bool(self.observations.lists and self.actions.logits and not self.actions.picks)

    @property
    def central_key(self) -> str | None:
        return self.state["parts"][0][0] if self.state else None

    @cached_property
    def observations(self) -> ObservationLayout:
        image_axes = 3 + self.stacks if self.images else 0
        space = structure.build(self.observation_space)
        state = structure.build(self.state) if self.state else None
        return ObservationLayout(
            space, image_axes, self.offsets, state, len(self.agents), self.capacities, self.either_layout
        )

    @cached_property
    def actions(self) -> ActionLayout:
        lists = self.observations.lists if structure.has_kind(self.action_space, "Pick") else ()
        return ActionLayout(structure.build(self.action_space), self.action_scales, lists)

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.actions)

    @cached_property
    def dependent_parts(self) -> bool:
        """Whether a network chooses each part of an action knowing the earlier ones. The continuous ones come last."""
        actions = self.actions
        return bool(self.next_masks or actions.picks) and len(actions.sizes) + bool(actions.continuous) > 1

    def resized(self, capacities: Sequence[int]) -> "Interface":
        """Return this interface with room for so many items in each list."""
        resized, space = replace(self, capacities=list(capacities)), self.observations.space
        if isinstance(space, spaces.Dict) and len(space) < len(self.observation_space["parts"]):
            vars(resized)["observations"] = resized.observations.narrowed_to(space)
        return resized

    def grown(self, outgrown: Outgrown) -> "Interface":
        """Return this interface with room for a list that has outgrown it. Its capacity at least doubles."""
        capacities = self.observations.capacities
        for each in self.observations.lists:
            if each.key == outgrown.key and each.capacity < outgrown.count:
                capacities[each.number] = max(
                    each.capacity_for(outgrown.count), min(2 * each.capacity, each.most)
                )
        return self.resized(capacities)

    def capacities_in(self, other: "Interface") -> list[int]:
        """Return the capacity that another interface has for each of this one's lists, or else this one's."""
        theirs = {each.key: each.capacity for each in other.observations.lists}
        return [theirs.get(each.key, each.capacity) for each in self.observations.lists]

    def with_room_of(self, other: "Interface") -> "Interface":
        """Return this interface with at least the capacities that the other states. It is itself if it has them."""
        if not other.capacities:
            return self
        own = self.observations.capacities
        wanted = list(map(max, own, self.capacities_in(other)))
        return self if wanted == own else self.resized(wanted)

    def timed_by(self, duration: str | None) -> "Interface":
        """Return this interface with that number in `info` as the duration of its steps."""
        is_new = duration is not None and duration not in self.costs
        return replace(self, duration=duration, costs=[*self.costs, str(duration)] if is_new else self.costs)

    def for_acting_in(self, other: "Interface", visible: spaces.Space) -> "Interface":
        """Return this interface without the keys that the other lacks, if they are not `visible` to the policy."""
        own, given = self.observations.space, other.observations.space
        if not (
            isinstance(own, spaces.Dict)
            and isinstance(given, spaces.Dict)
            and isinstance(visible, spaces.Dict)
        ):
            return self
        needed = {str(key) for key in (*visible.spaces, *given.spaces)}
        kept = [(key, part) for key, part in own.spaces.items() if str(key) in needed]
        if len(kept) == len(own.spaces):
            return self
        narrow = replace(self)
        vars(narrow)["observations"] = self.observations.narrowed_to(spaces.Dict(kept))
        return narrow

    def mismatch(self, other: "Interface") -> str | None:
        """Why an agent made for this interface cannot act in the other.

        Observation bounds may differ, and so may the order of a Dict's keys unless masks follow that order.
        """
        theirs = replace(
            self, observation_space=other.observation_space, offsets={}, capacities=[]
        ).observations
        if _observed(self.observations) != _observed(theirs):
            return f"it observes {self.observations.space}, but the environment gives {theirs.space}"
        own, others = (_acted(side.actions.space) for side in (self, other))
        if own != others or (self.masks and list(own) != list(others)):
            return f"it acts in {self.actions.space}, but the environment takes {other.actions.space}"
        if self.next_masks > other.next_masks or (other.next_masks and not self.masks):
            return f"it was trained {'with' if self.next_masks else 'without'} {NEXT_MASK}, unlike this environment"
        needs_no_match = self.ignores_masks or self.masks_optional or other.masks_optional
        if bool(self.masks) != bool(other.masks) and not needs_no_match:
            return (
                f"it was trained {'with' if self.masks else 'without'} action masks, unlike this environment"
            )
        return None


def _observed(layout: ObservationLayout) -> dict[tuple[str, ...], Any]:
    found = _encodings(layout.own)
    for collection in layout.collections:
        # Only with items that are tuples can a stacked list not be told from another by its value.
        found[tuple(map(str, collection.path))] = [
            (_encodings(each.leaves), isinstance(each.space, spaces.Tuple) and each.stacked)
            for each in collection.lists
        ]
    return found


def _encodings(leaves: Sequence[Leaf]) -> dict[tuple[str, ...], Any]:
    return {
        tuple(map(str, leaf.path)): (
            leaf.image if leaf.other_shape else leaf.space.shape,
            leaf.in_pixels,
            leaf.text,
            leaf.one_hot and np.array(leaf.options).tolist(),
        )
        for leaf in leaves
    }


def _acted(space: spaces.Space) -> dict[structure.Path, Any]:
    return {path: structure.describe(leaf, "action") for path, leaf in structure.leaves(space)}


class Rollout:
    """Time-major arrays. Step `t` starts from row `t` of those with `time + 1` rows and writes row `t + 1`."""

    interface: Interface
    """The agent's, by which environments write these rows and read its actions."""
    keeps_every_final = False
    """Whether the last observation of a terminated episode is wanted too."""
    on_outgrown: Callable[[Outgrown], None] | None = None
    """It is to `resize` the rollout when a list does not fit. Without it, `write` raises `Outgrown`."""
    features: np.ndarray
    """`[time + 1, env, feature]`: raw observations, then any feedback."""
    pixels: np.ndarray
    """`[time + 1, env, pixel]`."""
    masks: np.ndarray
    """`[time + 1, env, logit]`, with no columns if there are no masks."""
    starts: np.ndarray
    """`[time + 1, env]`: this observation is an episode's first."""
    valid: np.ndarray
    """`[time + 1, env]`: False for a step that only resets, or that raised. Nothing learns from those."""
    actions: np.ndarray
    """`[time, env, part]`: choices counted from 0, then continuous draws before scaling and clipping."""
    rewards: np.ndarray
    """`[time, env]`, as the environment gave them."""
    costs: np.ndarray
    """`[time, env, cost]`: the interface's `costs`, as the environment gave them. Only training reads them."""
    terminated: np.ndarray
    """`[time, env]`."""
    truncated: np.ndarray
    """`[time, env]`."""

    def write(self, observation: Any, row: int, envs: int | slice = slice(None)) -> None:
        """Store one environment's observation, or a batch of them all. It may replace `features` and `masks`."""
        while True:
            try:
                rows = self.features[row, envs], self.pixels[row, envs]
                return self.interface.observations.write(observation, *rows)
            except Outgrown as outgrown:
                if not self.on_outgrown:
                    raise
                self.on_outgrown(outgrown)

    def resize(self, interface: Interface) -> None:
        """Lay what it holds out for other capacities. Arrays whose width does not depend on those are kept."""
        before, self.interface = self.interface, interface
        self.features = before.observations.moved(self.features, interface.observations)
        if self.masks.size:
            self.masks = before.actions.moved(self.masks, interface.actions)
