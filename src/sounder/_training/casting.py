"""From a first look at a game to its cast, and to what each of its policies will see."""

import dataclasses
from typing import Any

import numpy as np

from sounder._envs.games import GameProbe
from sounder._envs.opening import Probe, for_a_new_agent
from sounder._rollout.mapping import map_policies
from sounder._specs.structure import Malformed
from sounder._training.request import Request
from sounder.errors import ConfigError, EnvError


def require_one_agent(request: Request) -> None:
    given = {"policies": request.policies, "self_play": request.self_play}
    for name, value in (given | {"central_critic": request.algorithm.central_critic}).items():
        if value:
            raise ConfigError(
                f"{name} is for a PettingZoo environment, and {request.source.name} has one agent."
            )


def cast(request: Request, seen: GameProbe) -> tuple[Request, dict[str, Probe]]:
    """The request with its `cast`, and by each policy's name what a single agent's probe would have found."""
    name, algorithm = request.source.name, request.algorithm
    if request.teacher is not None or vars(algorithm).get("hindsight"):
        raise ConfigError(f"Imitation and hindsight are for one agent, and {name} has several.")
    found = map_policies(seen.agents, seen.interfaces, request.policies, request.self_play)
    probes = {policy: _probe_of(request, seen, places) for policy, places in found.policies.items()}
    return dataclasses.replace(request, cast=found), probes


def _probe_of(request: Request, seen: GameProbe, places: list[int]) -> Probe:
    sharing = [str(seen.agents[place]) for place in places] if len(places) > 1 else []
    place = max(places, key=lambda each: len(seen.observations[each]))
    examples: list[Any] = seen.observations[place]
    everyone = list(map(str, seen.agents)) if seen.state_space else []
    interface = dataclasses.replace(
        seen.interfaces[place], agents=sharing, state=seen.state_space, everyone=everyone
    )
    interface = for_a_new_agent(interface, request.source.reading, examples[0] if examples else None)
    layout = interface.observations
    # An agent that joins late has shown nothing yet.
    features = np.zeros((len(examples) or 1, layout.features), np.float32)
    pixels = np.zeros((len(features), layout.pixels), np.uint8)
    try:
        for n, observation in enumerate(examples):
            layout.write(observation, features[n], pixels[n])
            layout.write_state(seen.state, features[n], pixels[n])
    except Malformed as error:
        raise EnvError(f"In {request.source.name}, for {seen.agents[place]!r}, {error}.") from None
    rows = np.nan_to_num(np.concatenate([features, pixels], axis=1), posinf=0, neginf=0)
    return Probe(interface, rows, seen.step_seconds, False, None)
