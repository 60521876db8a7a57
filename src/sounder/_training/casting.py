"""From a first look at a game to its cast, and to what each of its policies will see."""

import dataclasses

from sounder._envs.probing import PolicyView, Probe
from sounder._rollout.mapping import map_policies
from sounder._training.request import Request
from sounder.errors import ConfigError


def require_one_agent(request: Request) -> None:
    given = {"policies": request.policies, "self_play": request.self_play}
    for name, value in (given | {"central_critic": request.algorithm.central_critic}).items():
        if value:
            raise ConfigError(
                f"{name} is for a PettingZoo environment, and {request.source.name} has one agent."
            )


def cast(request: Request, seen: Probe) -> tuple[Request, dict[str, PolicyView]]:
    """The request with its `cast`, and by each policy's name what a single agent's probe would have found."""
    name, algorithm = request.source.name, request.algorithm
    if request.teacher is not None or vars(algorithm).get("hindsight"):
        raise ConfigError(f"Imitation and hindsight are for one agent, and {name} has several.")
    found = map_policies(seen.agents, seen.interfaces, request.policies, request.self_play)
    probes = {policy: seen.for_policy(places) for policy, places in found.policies.items()}
    return dataclasses.replace(request, cast=found), probes
