"""A plan's policies: their networks, and their first weights. What needs the kernels is imported late."""

import dataclasses
from typing import TYPE_CHECKING, Any

from sounder._config import schema
from sounder._envs.probing import PolicyView
from sounder._imports import without_collection
from sounder._learning.base import Algorithm
from sounder._models.architecture import MOST_COMBINATIONS, Architecture, architecture_for
from sounder._models.model import Model
from sounder._rollout.mapping import PolicyMapping
from sounder._runs.checkpoints import Saved
from sounder._seeding import derive
from sounder._specs.interface import Interface
from sounder._training import inheriting
from sounder._training.config import Config
from sounder._training.starts import Start

if TYPE_CHECKING:
    from sounder._agent.policy import Policy
    from sounder._agent.transfer.carry import Transfer
    from sounder._models.network import Network

_WIDTH_IN_A_GAME = 128


class PolicySpec:
    """One policy that a run will train, which plays these `agents`. `examples` are an episode's first observations."""

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        mapping: PolicyMapping,
        name: str,
        view: PolicyView,
        start: Start,
        resumed: bool,
    ) -> None:
        self.name, self.agents = name, [mapping.agents[place] for place in mapping.policies[name]]
        self.examples, self._config, self._self_play = view.observations, config, mapping.self_play
        self._kept_settings = [*inheriting.settings_of_critic(start.saved, algorithm)] if start.saved else []
        self._notes = [] if resumed else list(start.notes)
        number, seed = list(mapping.policies).index(name), config.options.seed
        self._seed = derive(seed, "weights", number) if number else derive(seed, "weights")
        self._inherited = inheriting.whole_policy(start, config, algorithm, view.interface, resumed)
        self._transfer: Transfer | None = None
        self._network: Network | None = None
        if self._inherited:
            self._inherited = self._with_room(self._inherited, view.interface, resumed)
            self.architecture, self._network = self._inherited.architecture, self._inherited.network
        else:
            self.architecture = self._new_architecture(
                algorithm, view.interface, start.saved, len(mapping.agents)
            )
        if start.saved and not self._inherited:
            self._transfer = inheriting.begin_transfer(start.saved, start.seats, self.architecture)
            self.architecture = self._transfer.architecture
        model = self.architecture.model
        # Only building the user's whole network shows whether it has memory.
        if not (self._network or model):
            self._network = self._new_network()
        self.memory = bool(self._network.state if self._network else model and model.memory)

    def build(self, algorithm: Algorithm) -> "tuple[Policy, list[str]]":
        """Return the policy, and notes on what could not be kept of the saved agent or cannot be learnt."""
        policy, losses = self._inherited or self._new_policy(algorithm), self._notes
        if self._transfer:
            losses = losses + inheriting.finish_transfer(
                self._transfer, self._config.model, algorithm, policy
            )
        if policy.architecture.interface.agents:
            policy = policy.seated(None)
        if self._self_play:
            policy.mixed = bool(self._self_play.hidden)
        policy.settings = {name: vars(algorithm)[name] for name in self._kept_settings}
        policy.imported = False
        policy.atari = self._config.source.atari_options
        policy.compiled = self._config.options.compiled is not False
        whose = f"The policy {self.name!r} starts" if self.name else "Starting"
        notes = [" ".join([f"{whose} from what fits of init.", *losses])] if losses else []
        if self.architecture.values_parts and not self.architecture.combinations:
            notes.append(
                "An action is valued as the mean of its parts, which is wrong if their worth depends on each other. "
                f"Only a new built-in network values combinations, and at most {MOST_COMBINATIONS:,} of them. "
                "If the parts do depend on each other, use ppo."
            )
        return policy, notes

    def _with_room(self, policy: "Policy", probed: Interface, resumed: bool) -> "Policy":
        """Return a saved policy with the capacities that this environment needs. A resumed run's never shrink."""
        saved = policy.architecture.interface
        if not resumed:
            return policy.resized(saved.capacities_in(probed))
        policy = policy.with_room_of(probed)
        roomy = probed.with_room_of(policy.architecture.interface)
        self.examples = probed.observations.moved(self.examples, roomy.observations)
        return policy

    def _new_architecture(
        self, algorithm: Algorithm, interface: Interface, saved: Saved | None, agents: int
    ) -> Architecture:
        continuous, heads = interface.actions.continuous, algorithm._heads(interface)
        if agents > 1:  # What others do makes for a harder function than one agent's physics.
            heads = dataclasses.replace(heads, width=max(heads.width, _WIDTH_IN_A_GAME), activation="relu")
        given = self._config.model
        model: Any = inheriting.model_after(saved, given) if saved else given
        model = Model() if model is None else model
        if saved and isinstance(model, Model):
            model = inheriting.suited(model, interface, heads, given)
        if isinstance(model, Model) and continuous and "log_std" not in schema.chosen(model):
            model = dataclasses.replace(model, log_std=heads.log_std)
        architecture = architecture_for(interface, model, heads=heads)
        if architecture.own:
            architecture.own.seed, architecture.own.examples = self._seed, self.examples
        return architecture

    def _new_network(self) -> "Network":
        with without_collection():
            from sounder._agent.lowering import lowered_network
            from sounder._models.network import build_network

        return (build_network if self._config.options.compiled is False else lowered_network)(
            self.architecture
        )

    def _new_policy(self, algorithm: Algorithm) -> "Policy":
        from sounder._agent.policy import Policy

        network = self._network or self._new_network()
        policy = Policy.fresh(network, network.initial_weights(self._seed), algorithm.normalize_observations)
        policy.scaling.centre_on(self.examples[0], self.architecture.interface.observations.features)
        return policy
