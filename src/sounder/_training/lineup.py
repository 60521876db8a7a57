"""The policies that a run trains: one, or in a game perhaps several."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sounder import _shared_values
from sounder._agent.agent import Agent
from sounder._agent.policy import Policy
from sounder._algorithms.state import Circumstances
from sounder._data.metrics import Metrics, PolicyMetrics
from sounder._rollout.mapping import Players
from sounder._schemes.job import Job, State
from sounder._schemes.opponents import OpponentPool
from sounder._seeding import derive
from sounder._training.request import Request


class Entrant(NamedTuple):
    """`examples` are an episode's first observations."""

    job: Job
    policy: Policy
    examples: np.ndarray


class Lineup:
    """All its states have the same steps, and share the run's `metrics`."""

    def __init__(self, request: Request, entrants: Sequence[Entrant]) -> None:
        self._request, self._entrants, self.cast = request, entrants, request.cast
        self._exported = defaultdict[Any, dict[Path, int]](dict)
        self.jobs, self.metrics = [entrant.job for entrant in entrants], Metrics()
        own = (
            [PolicyMetrics(self.metrics, job.name) for job in self.jobs]
            if len(entrants) > 1
            else [self.metrics]
        )
        self.states = [
            State(entrant.policy, request.algorithm, request.shared, metrics)
            for entrant, metrics in zip(entrants, own, strict=True)
        ]
        policies, seed = [state.policy for state in self.states], derive(request.options.seed, "pool")
        self.rivals = OpponentPool(request.self_play, policies, seed) if request.self_play else None

    @property
    def steps(self) -> int:
        return self.states[0].steps

    def circumstances(self, folder: Path | None, resources: contextlib.ExitStack) -> list[Circumstances]:
        request, options = self._request, self._request.options
        return [
            Circumstances(
                policy,
                request.source,
                examples,
                request.teacher,
                options.seed,
                job.clip_rewards,
                folder and folder.joinpath("replay", *[str(number)] * bool(self.cast)),
                options.keep_checkpoints,
                resources,
            )
            for number, (job, policy, examples) in enumerate(self._entrants)
        ]

    def policies(self) -> list[Policy]:
        """The live ones, with the shared values as they now are."""
        for state in self.states:
            state.policy.shared = _shared_values.snapshots(state.shared)
        return [state.policy for state in self.states]

    def played_by(self, job: Job) -> list[Any]:
        return [self.cast.agents[place] for place in self.cast.policies[job.name]] if self.cast else []

    def player(self, policies: Sequence[Policy] | None = None) -> Policy | Players:
        """Return what an evaluation plays: the live policies, or others in their places."""
        if not self.cast:
            return (policies or self.policies())[0]
        learners = self._by_agent(policies)
        fixed = {self.cast.agents[place]: player for place, player in self.cast.fixed.items()}
        return Players(learners | fixed, list(learners))

    def agents(self) -> dict[Any, Agent]:
        """Copies, for the agents of a game that learn."""
        return {
            name: Agent(policy.seated(name), self._exported[name])
            for name, policy in self._by_agent().items()
        }

    def agent(self) -> Agent:
        """A copy. In a game, of the first that learns."""
        name = next(iter(self._by_agent()), None)
        return Agent(self.policies()[0].seated(name), self._exported[name])

    def _by_agent(self, policies: Sequence[Policy] | None = None) -> dict[Any, Policy]:
        found = {
            n: policy
            for job, policy in zip(self.jobs, policies or self.policies(), strict=True)
            for n in self.played_by(job)
        }
        return {name: found[name] for name in self.cast.agents if name in found} if self.cast else {}
