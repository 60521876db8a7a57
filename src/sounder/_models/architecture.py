"""Which network an agent has: its spaces, and its `Model` or the user's own code."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from sounder._envs.source import name_of
from sounder._models.examples import sampled_rows
from sounder._models.heads import ActionCritics, Deterministic, Heads, MeanConversion, Squashed
from sounder._models.model import Model
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import Interface
from sounder._specs.leaf import Leaf
from sounder._specs.lists import ItemList
from sounder.errors import ConfigError, _unknown

MOST_COMBINATIONS = 1024
"""The largest number of combinations of discrete actions that each get a value of their own."""
ITEMS = "items/"
"""Among the results of the user's encoder, the prefix of its features of a list's items."""
IMPORTED = "sounder.from_sb3"
"""What an imported network is said to be made by. Nobody has its code."""
_STOCK_HEADS = Heads()


@dataclass(frozen=True)
class AbsentCode:
    """In place of the user's function, where only the graph that was made from it is at hand."""

    name: str
    role: str

    def __call__(self, *spaces: Any) -> NoReturn:
        if self.name == IMPORTED:
            raise ConfigError(
                "This agent's layers came from Stable-Baselines3, and are kept only as a graph. So it has no module, "
                "and cannot be given other spaces, heads or limits, or be shared in a game. Plain init= trains it on "
                "as it is, and sounder.imitate(env, agent) teaches a new agent that has none of these restrictions."
            )
        again = "model=..." if self.role == "network" else "model=sounder.Model(encoder=...)"
        raise ConfigError(
            f"This agent {'is' if self.role == 'network' else 'has'} your own {self.role}, made by {self.name!r}. "
            f"Name that again: {again}, or --model FILE.py:NAME."
        )


@dataclass(eq=False)
class OwnCode:
    """The user's encoder or whole network. Every copy of it is made under one `seed`, and gets the `buffers`.

    Those are its arrays that are not parameters. `examples` are rows of features and pixels to try it on.
    `state_keys` says which parameter or buffer each entry of its `state_dict` is. `refusal` says how its graph
    was seen to differ from it in play, so that it is not lowered again.
    """

    make: Callable[..., Any]
    role: str
    seed: int = 0
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    examples: np.ndarray | None = None
    state_keys: dict[str, str] = field(default_factory=dict)
    refusal: str | None = None

    @property
    def is_absent(self) -> bool:
        return isinstance(self.make, AbsentCode)

    @property
    def name(self) -> str:
        return self.make.name if isinstance(self.make, AbsentCode) else name_of(self.make)


@dataclass(frozen=True, eq=False)
class Architecture:
    """`model` has every setting filled in, or is None for the user's whole network.

    There is one of the `conversions` for each time that the policy moved to other bounds or another distribution.
    """

    interface: Interface
    model: Model | None
    own: OwnCode | None = None
    heads: Heads = _STOCK_HEADS
    conversions: tuple[MeanConversion, ...] = ()

    @property
    def q_values(self) -> bool:
        return self.heads.q_values

    @property
    def categorical(self) -> bool:
        """Whether its critics of actions give histograms."""
        critic = self.heads.critic
        return isinstance(critic, ActionCritics) and critic.categorical and not self.interface.actions.logits

    @property
    def head(self) -> int:
        """Logits and means."""
        return self.interface.actions.logits + self.interface.actions.continuous

    @property
    def outputs(self) -> int:
        """Logits, means and log deviations."""
        return self.head + self.interface.actions.continuous

    @property
    def values_parts(self) -> bool:
        """Whether the network values actions that have several discrete parts, all at once."""
        several = len(self.interface.actions.sizes) > 1 and not self.interface.dependent_parts
        return bool(self.q_values or self.heads.critics) and several

    @cached_property
    def combinations(self) -> int:
        """The number of combinations of those parts, if each has a value of its own, and otherwise 0."""
        count = math.prod(self.interface.actions.sizes.tolist())
        built_in = self.model is not None or not self.q_values
        joint = self.values_parts and self.heads.joint and self.heads.atoms == 1
        return count if joint and built_in and count <= MOST_COMBINATIONS else 0

    @cached_property
    def feedback(self) -> int:
        return self.head + 2 if self.model and self.model.feedback else 0

    @property
    def features(self) -> int:
        return self.interface.observations.features + self.feedback

    @property
    def distribution(self) -> str:
        if isinstance(self.heads.policy, Squashed | Deterministic):
            return "squashed" if isinstance(self.heads.policy, Squashed) else "gaussian"
        return self.model.distribution if self.model else "gaussian"

    @property
    def squashes(self) -> bool:
        """Whether the best continuous action is the tanh of its mean."""
        return isinstance(self.heads.policy, Deterministic) or self.distribution != "gaussian"

    @cached_property
    def visible_space(self) -> spaces.Space:
        """What the policy sees of an observation."""
        space, hidden = self.interface.observations.space, self.model.critic_only if self.model else ()
        if not (hidden and isinstance(space, spaces.Dict)):
            return space
        return spaces.Dict([(key, part) for key, part in space.items() if str(key) not in hidden])

    @cached_property
    def visible_paths(self) -> set[structure.Path]:
        return {path for path, _ in structure.leaves(self.visible_space)}

    @cached_property
    def visible(self) -> list[Leaf]:
        return [leaf for leaf in self.interface.observations.own if leaf.path in self.visible_paths]

    @cached_property
    def unseen(self) -> list[Leaf]:
        """What only a critic sees."""
        observations = self.interface.observations
        return [leaf for leaf in (*observations.own, *observations.state) if leaf not in self.visible]

    @cached_property
    def visible_lists(self) -> list[ItemList]:
        return [each for each in self.interface.observations.lists if each.path in self.visible_paths]

    @cached_property
    def unseen_lists(self) -> list[ItemList]:
        return [each for each in self.interface.observations.lists if each not in self.visible_lists]

    @property
    def hides_some(self) -> bool:
        """Whether a critic sees more than the policy does."""
        return bool(self.unseen or self.unseen_lists)

    @property
    def told(self) -> slice:
        """The features that a built-in network gets after its encoder: which agent it is, and the feedback."""
        return slice(self.interface.observations.features - len(self.interface.agents), self.features)

    def example_rows(self, count: int) -> np.ndarray:
        """Features and then pixels: of real observations if there are any, and otherwise of members of the space."""
        layout, examples = self.interface.observations, self.own.examples if self.own else None
        if examples is None:
            examples = sampled_rows(layout, structure.build(self.interface.observation_space), count)
        return examples[np.arange(count) % len(examples)]

    def resized(self, interface: Interface) -> "Architecture":
        """Return it for an interface whose lists have other capacities."""
        own, before, after = self.own, self.interface.observations, interface.observations
        if own and own.examples is not None:
            fits = (own.examples[:, [each.count for each in before.lists]] <= after.capacities).all(1)
            own = dataclasses.replace(
                own, examples=before.moved(own.examples[fits], after) if fits.any() else None
            )
        return dataclasses.replace(self, interface=interface, own=own)

    def without_code(self) -> "Architecture":
        """Return a copy for a process that is to import neither the user's module nor PyTorch."""
        if not self.own:
            return self
        absent = AbsentCode(self.own.name, self.own.role)
        model = self.model and dataclasses.replace(self.model, encoder=absent)
        return dataclasses.replace(self, model=model, own=OwnCode(absent, self.own.role))


def has_own_module(model: Any) -> bool:
    """Return whether what the user gave as `model` has any of their code."""
    return callable(model) or callable(getattr(model, "encoder", None))


def is_bounded(actions: ActionLayout) -> bool:
    """Whether every continuous action has two bounds."""
    centre, half_range, low, high = actions.bounds
    return np.allclose([centre - half_range, centre + half_range], [low, high], atol=1e-3)


def architecture_for(
    interface: Interface,
    model: Model | Callable[..., Any] | None,
    *,
    heads: Heads = _STOCK_HEADS,
) -> Architecture:
    """Return the architecture of what the user gave as `model`, with the heads that the algorithm declares."""
    is_module = hasattr(model, "state_dict") and not isinstance(model, type)
    if is_module or not (model is None or isinstance(model, Model) or callable(model)):
        raise ConfigError(
            "model must be a sounder.Model, or a function make(observation_space, action_space) that "
            f"returns an nn.Module, not a {type(model).__name__}."
        )
    if interface.state and heads.q_values:
        raise ConfigError("central_critic=True needs a built-in critic, and action values have none.")
    if interface.actions.picks and heads.critics:
        raise ConfigError(
            "Critics of actions, which sac, td3 and iql have, cannot value a Pick. Use ppo or dqn, or bc on a log."
        )
    if interface.dependent_parts and heads.critics:
        raise ConfigError(
            "Critics of actions, which sac and iql have, value every action that the policy might take, and "
            "next_action_mask is known only along the one that was taken. Use ppo or dqn, or bc on a log."
        )
    if interface.dependent_parts and heads.atoms > 1:
        raise ConfigError(
            "Where the parts of an action depend on each other, ActionValues must have atoms=1."
        )
    if callable(model):
        return Architecture(interface, None, OwnCode(model, "network"), heads)
    model = model or Model()
    own = OwnCode(model.encoder, "encoder") if callable(model.encoder) else None
    unfilled = Architecture(interface, model, own, heads)
    architecture = dataclasses.replace(unfilled, model=_with_defaults(model, unfilled))
    _check(architecture)
    return architecture


def _with_defaults(model: Model, architecture: Architecture) -> Model:
    images = any(leaf.image for leaf in architecture.visible) and not architecture.own
    if isinstance(model.encoder, str) and not architecture.interface.observations.images:
        space = architecture.interface.observations.space
        raise ConfigError(f"encoder={model.encoder!r} needs images, and {space} has none.")
    defaults: dict[str, Any] = (
        {"hidden": (512 if model.encoder == "nature" else 256,), "activation": "relu", "encoder": "small"}
        if images
        else {"hidden": (architecture.heads.width,) * 2, "activation": architecture.heads.activation}
    )
    defaults["memory_size"] = 128 if images else 64
    defaults["layer_norm"] = architecture.heads.layer_norm and model.hidden != ()
    chosen = {name: value for name, value in defaults.items() if getattr(model, name) is None}
    return dataclasses.replace(model, **chosen, images=model.images and architecture.interface.images)


def _check(architecture: Architecture) -> None:
    """Refuse a setting that could not apply."""
    model = architecture.model
    observed = architecture.interface.observations.space
    actions = architecture.interface.actions
    assert model is not None
    for key in model.critic_only:
        if not isinstance(observed, spaces.Dict):
            raise ConfigError(f"critic_only names keys of a Dict observation, and this one is {observed}.")
        if key not in (keys := [str(each) for each in observed]):
            raise _unknown("critic_only key", key, keys)
    if not (architecture.visible or architecture.visible_lists):
        raise ConfigError("critic_only leaves the policy nothing to see.")
    if any(each.number in actions.picks.values() for each in architecture.unseen_lists):
        raise ConfigError("critic_only hides the list from which the policy is to Pick.")
    if model.feedback and actions.picks:
        raise ConfigError(
            "feedback=True would input the place of the last item that was picked, which says nothing of the present "
            "list. Put what matters of that item in the observation."
        )
    if architecture.q_values and (model.critic_only or model.critic_hidden is not None):
        raise ConfigError(
            "critic_only and critic_hidden are for a critic, and a network of action values has none."
        )
    if architecture.heads.critics and model.distribution not in ("gaussian", architecture.distribution):
        raise ConfigError(
            f"distribution={model.distribution!r} cannot apply: {architecture.heads.policy} has its own."
        )
    if model.distribution != "gaussian" and not (actions.continuous and is_bounded(actions)):
        raise ConfigError(
            f"distribution={model.distribution!r} is for continuous actions with two bounds, not {actions.space}."
        )
    pairs = (
        pair for widths in (model.hidden, model.critic_hidden) for pair in itertools.pairwise(widths or ())
    )
    if model.residual and all(before != after for before, after in pairs):
        raise ConfigError(
            f"residual=True needs two hidden layers in a row of one width, not hidden={model.hidden}."
        )
    if model.layer_norm and not (model.hidden or model.critic_hidden):
        raise ConfigError("layer_norm=True normalises the hidden layers, and there are none.")
