"""The policies that a run trains: one, or in a game perhaps several."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sounder import _shared_values
from sounder._agent.agent import Agent
from sounder._agent.policy import Policy
from sounder._data.metrics import Metrics, PolicyMetrics
from sounder._learning.base import declared_fields
from sounder._learning.sources import RunContext
from sounder._models.network import Network
from sounder._planning.player import require_searchable, searching_policy
from sounder._rollout.mapping import Players
from sounder._schemes.job import Job, State
from sounder._schemes.opponents import OpponentPool
from sounder._seeding import derive
from sounder._specs.lists import Outgrown
from sounder._training.plan import Plan
from sounder.errors import ConfigError


class PolicySet:
    """Each policy has a job and a state. All the states have the same steps, and share the run's `metrics`."""

    def __init__(self, plan: Plan) -> None:
        config, algorithm = plan.config, plan.algorithm
        self._plan, self.metrics = plan, Metrics()
        self._exported = defaultdict[Any, dict[Path, int]](dict)
        self.jobs: list[Job] = []
        self.states: list[State] = []
        self.notes: list[str] = []
        for spec in plan.policies:
            policy, notes = spec.build(algorithm)
            if algorithm.search():
                require_searchable(policy.network)
            job = Job(
                source=plan.source,
                network=policy.network,
                algorithm=algorithm,
                options=plan.options,
                extra_loss=config.extra_loss,
                cores=plan.cores,
                learning_network=_for_learning(policy.network, plan),
                mapping=plan.mapping,
                teacher=searching_policy(config.teacher),
                name=spec.name,
                asks_teacher=config.teacher is not None and plan.data is None,
            )
            metrics = PolicyMetrics(self.metrics, spec.name) if len(plan.policies) > 1 else self.metrics
            self.jobs.append(job)
            self.states.append(State(policy, algorithm, config.shared, metrics))
            self.notes += notes
        live, seed = [state.policy for state in self.states], derive(plan.options.seed, "pool")
        self.opponents = OpponentPool(config.self_play, live, seed) if config.self_play else None

    @property
    def steps(self) -> int:
        return self.states[0].steps

    def open(self, saved: Sequence[dict[str, Any] | None], resources: contextlib.ExitStack) -> None:
        """Open what each policy's algorithm keeps between updates, from what a checkpoint has of that."""
        plan, options, teacher = self._plan, self._plan.options, self._plan.config.teacher
        for number, (spec, job, state) in enumerate(zip(plan.policies, self.jobs, self.states, strict=True)):
            place = f"replay/{number}" if plan.mapping.is_game else "replay"
            folder = plan.config.folder.path / place if plan.config.folder else None
            run = RunContext(
                state.policy,
                plan.source,
                spec.examples,
                teacher,
                plan.data,
                options.seed,
                job.clip_rewards,
                folder,
                options.keep_checkpoints,
                resources,
            )
            state.algorithm.open(run, saved[number])

    def make_room(self, outgrown: Outgrown) -> None:
        """Let a list grow in every policy that has it. No worker may be busy."""
        pool, sources = self.opponents and self.opponents.to_saved(), []
        for number, (job, state) in enumerate(zip(self.jobs, self.states, strict=True)):
            policy = state.policy
            if (grown := policy.resized(policy.architecture.interface.grown(outgrown).capacities)) is policy:
                continue
            old, new = (declared_fields(job.algorithm, each.architecture) for each in (policy, grown))
            options = grown.architecture.interface.actions.logits if job.algorithm.search() else None
            if any(width not in (old[name], options) for name, width in new.items()):
                raise ConfigError(
                    f"A field of {type(job.algorithm).__name__} is as wide as spaces.features or spaces.options, "
                    "which change with the room that lists need. Give it a fixed width."
                )
            vars(policy).update(vars(grown))  # Its source, its callbacks and the opponents hold this object.
            learning = _for_learning(policy.network, self._plan)
            self.jobs[number] = dataclasses.replace(job, network=policy.network, learning_network=learning)
            sources.append(state.algorithm.source)
        if self.opponents and pool:
            self.opponents.restore(pool)
        for source in filter(
            None, sources
        ):  # They come last, since one that is refused its memory can still be saved.
            source.follow_capacities()

    def live(self) -> list[Policy]:
        """Return the policies that are being trained, with the shared values as they now are."""
        for state in self.states:
            state.policy.shared = _shared_values.snapshots(state.shared)
        return [state.policy for state in self.states]

    def players(self, policies: Sequence[Policy]) -> Players:
        """Return who plays an evaluation: these policies in the places of the live ones, and the fixed players."""
        mapping, learners = self._plan.mapping, self._by_agent(policies)
        fixed = {mapping.agents[place]: player for place, player in mapping.fixed.items()}
        return Players(learners | fixed, list(learners))

    def agent(self, policies: Sequence[Policy] = ()) -> Agent:
        """Return a copy of the first agent that learns, with these `policies` in the places of the live ones."""
        return self._copy(*next(iter(self._by_agent(policies or self.live()).items())))

    def agents(self, policies: Sequence[Policy] = ()) -> dict[Any, Agent]:
        """Return a copy of each agent that learns and has a name, as those of a game do."""
        named = self._by_agent(policies or self.live()).items()
        return {name: self._copy(name, policy) for name, policy in named if name is not None}

    def _copy(self, name: Any, policy: Policy) -> Agent:
        return Agent(policy.seated(name), self._exported[name])

    def _by_agent(self, policies: Sequence[Policy]) -> dict[Any, Policy]:
        pairs = zip(self._plan.policies, policies, strict=True)
        found = {name: policy for spec, policy in pairs for name in spec.agents}
        return {name: found[name] for name in self._plan.mapping.agents if name in found}


def _for_learning(network: Network, plan: Plan) -> Network:
    """Return the network with `extra_loss` lowered into it, where that is of use."""
    options, extra_loss = plan.options, plan.config.extra_loss
    if options.device != "cpu" and options.compiled:
        raise ConfigError(
            f"compiled=True, but the model cannot be compiled: it is to run on {options.device}."
        )
    if extra_loss and options.compiled is not False and options.device == "cpu":
        from sounder._learning.lowered_loss import with_extra_loss

        network = with_extra_loss(network, extra_loss)
    if options.compiled and network.refusal:
        raise ConfigError(f"compiled=True, but the model cannot be compiled: {network.refusal}.")
    return network
