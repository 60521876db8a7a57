"""A run's policies: their networks, and their first weights. What needs the kernels is imported late."""

import dataclasses
from typing import TYPE_CHECKING

from sounder._config import schema
from sounder._envs.probing import PolicyView
from sounder._imports import without_collection
from sounder._models.architecture import MOST_COMBINATIONS, Architecture, architecture_for
from sounder._models.model import Model
from sounder._rollout.mapping import ONE_AGENT
from sounder._runs.checkpoints import Saved
from sounder._seeding import derive
from sounder._training import casting, inheriting, planning, resuming, saved_game, starts
from sounder._training.request import Request
from sounder._training.starts import Start
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._agent.policy import Policy
    from sounder._agent.transfer.carry import Transfer
    from sounder._models.network import Network
    from sounder._training.lineup import Entrant

_WIDTH_IN_A_GAME = 128


def _build(architecture: Architecture, request: Request) -> "Network":
    with without_collection():
        from sounder._agent.lowering import lowered_network
        from sounder._models.network import build_network

    return build_network(architecture) if request.options.compiled is False else lowered_network(architecture)


def _for_learning(network: "Network", request: Request) -> "Network":
    """With `extra_loss` lowered, where that is of use."""
    options = request.options
    if options.device != "cpu" and options.compiled:
        raise ConfigError(
            f"compiled=True, but the model cannot be compiled: it is to run on {options.device}."
        )
    if request.extra_loss and options.compiled is not False and options.device == "cpu":
        from sounder._algorithms.lowered_loss import with_extra_loss

        network = with_extra_loss(network, request.extra_loss)
    if options.compiled and network.refusal:
        raise ConfigError(f"compiled=True, but the model cannot be compiled: {network.refusal}.")
    return network


class Draft:
    """One policy of a run, on its way from a probe and perhaps a saved agent to an `Entrant`."""

    def __init__(
        self, request: Request, name: str, seen: PolicyView, start: Start, resumed: bool, partial: bool
    ) -> None:
        self._name, self._seen, self._notes = name, seen, [] if resumed else list(start.notes)
        place = list(request.cast.policies).index(name) if request.cast else 0
        self._seed = derive(request.options.seed, "weights", *[place] * bool(place))
        self.policy: Policy | None = None
        if start.saved and resumed and partial and isinstance(request.model, Model):
            # What the given model leaves unset came from init, and is now in the checkpoint.
            request = dataclasses.replace(request, model=inheriting.model_after(start.saved, request.model))
        if start.saved and (resumed or not partial):
            policy = inheriting.inherit(start.saved, request, seen.interface, resumed)
            if resumed or not inheriting.needs_transfer(
                policy, start, seen.interface, request.algorithm._heads()
            ):
                self.policy = policy
        self.architecture = (
            self.policy.architecture if self.policy else self._new_architecture(request, start.saved)
        )
        request.algorithm._check(self.architecture)
        self._transfer: Transfer | None = None
        if start.saved and not self.policy:
            self._transfer = inheriting.begin_transfer(start.saved, start.seats, self.architecture)
            self.architecture = self._transfer.architecture
        # Only the user's whole network must be built to learn whether it has memory.
        model = self.architecture.model
        self._network = (
            self.policy.network if self.policy else None if model else _build(self.architecture, request)
        )
        self.memory = bool(self._network.state if self._network else model and model.memory)

    def finish(self, request: Request, cores: int) -> "tuple[Entrant, str | None]":
        """Return the entrant, and a note of what could not be kept of the saved agent or cannot be learnt."""
        with without_collection():
            from sounder._schemes.job import Job
            from sounder._training.lineup import Entrant

        policy = self.policy or self._new_policy(request, self._network or _build(self.architecture, request))
        if self._transfer:
            self._notes += inheriting.finish_transfer(self._transfer, request, policy)
        policy = policy.seated(None) if request.cast else policy
        policy.atari, policy.compiled = request.source.atari_options, request.options.compiled is not False
        settings = request.algorithm, request.options, request.extra_loss, cores
        job = Job(
            request.source,
            policy.network,
            *settings,
            _for_learning(policy.network, request),
            request.cast or ONE_AGENT,
            self._name,
        )
        return Entrant(job, policy, self._seen.observations), self._note()

    def _note(self) -> str:
        whose = f"The policy {self._name!r} starts" if self._name else "Starting"
        lines = [" ".join([f"{whose} from what fits of init.", *self._notes])] if self._notes else []
        if self.architecture.values_parts and not self.architecture.combinations:
            lines.append(
                "An action is valued as the mean of its parts, which is wrong if their worth depends on each other. "
                f"Only a new built-in network values combinations, and at most {MOST_COMBINATIONS:,} of them. "
                "If the parts do depend on each other, use ppo."
            )
        return "\n".join(lines)

    def _new_architecture(self, request: Request, saved: Saved | None) -> Architecture:
        algorithm, interface = request.algorithm, self._seen.interface
        activation = (
            algorithm._continuous_activation if interface.actions.continuous else algorithm._activation
        )
        heads = algorithm._heads()
        if (
            request.cast and len(request.cast.agents) > 1
        ):  # What others do makes for a harder function than one agent's physics.
            heads, activation = dataclasses.replace(heads, width=max(heads.width, _WIDTH_IN_A_GAME)), "relu"
        model = inheriting.model_after(saved, request.model) if saved else request.model
        model = Model() if model is None else model
        if saved and isinstance(model, Model):
            model = inheriting.suited(model, interface, heads, request.model)
        if (
            isinstance(model, Model)
            and interface.actions.continuous
            and "log_std" not in schema.chosen(model)
        ):
            model = dataclasses.replace(model, log_std=algorithm._log_std)
        architecture = architecture_for(interface, model, heads=heads, activation=activation)
        if architecture.own:
            architecture.own.seed, architecture.own.examples = self._seed, self._seen.observations
        return architecture

    def _new_policy(self, request: Request, network: "Network") -> "Policy":
        from sounder._agent.policy import Policy

        policy = Policy.fresh(
            network, network.initial_weights(self._seed), request.algorithm.normalize_observations
        )
        policy.scaling.centre_on(self._seen.observations[0], self._seen.interface.observations.features)
        return policy


def draft_policies(
    request: Request, saved: Saved | None, init: Saved | None, partial: bool
) -> tuple[Request, list[Draft], float]:
    """And the cost of a step."""
    seen, start = planning.look_at(request), saved or init
    if not seen.is_game:
        casting.require_one_agent(request)
        if start and saved_game.is_game(start):
            raise ConfigError(
                f"The saved agents are a game's, and {request.source.name} has one agent. Pick one of them."
            )
        request = request.having_seen(seen, inherited=bool(saved or (init and not partial)))
        return (
            request,
            [Draft(request, "", seen.for_policy([0]), starts.for_one_agent(start), bool(saved), partial)],
            seen.step_seconds,
        )
    request, probes = casting.cast(request, seen)
    assert request.cast
    if init and (apart := starts.policies_kept_apart(saved or init, request.cast, request.policies)):
        request, probes = casting.cast(dataclasses.replace(request, policies=apart), seen)
    assert request.cast
    teams = [[seen.agents[place] for place in places] for places in request.cast.policies.values()]
    if saved:
        resuming.require_teams(saved, teams)
    drafts = [
        Draft(request, name, probe, own, bool(saved), partial)
        for (name, probe), own in zip(probes.items(), starts.for_teams(start, teams), strict=True)
    ]
    return request, drafts, seen.step_seconds
