"""What a run says of itself at its start."""

from collections.abc import Iterator

import numpy as np

from sounder._algorithms import registry
from sounder._specs.interface import Interface
from sounder._training.lineup import Lineup
from sounder._training.request import Request


def summary(request: Request, lineup: Lineup) -> str:
    options = request.options
    workers = f"{options.workers} {'Ray ' * (options.backend == 'ray')}worker{'s' * (options.workers != 1)}"
    path = "compiled" if all(job.compiled for job in lineup.jobs) else "autograd"
    task = f"{registry.name_of(request.algorithm)} on {request.source.name}"
    lines = [f"{task}: {options.envs} {'compiled ' * request.env_is_compiled}environments, {workers}, {path}"]
    for job in lineup.jobs:
        if agents := list(map(str, lineup.played_by(job))):
            listed = ", ".join(agents) if len(agents) <= 6 else f"{agents[0]} and {len(agents) - 1} more"
            lines.append(f"the policy {job.name!r} plays {listed}")
        lines += _reading(job.network.architecture.interface)
    for name, value in request.shared.items():
        lines.append(
            f"the shared value {name!r} starts at {np.array2string(value.get().ravel(), threshold=6)}"
        )
    if lineup.steps:
        lines.append(f"resuming at step {lineup.steps:,}; the environments start new episodes")
    return "\n".join(dict.fromkeys(lines))


def _reading(interface: Interface) -> Iterator[str]:
    for leaf in interface.observations.images:
        channels, height, width = leaf.image or ()
        order = "channels last" if leaf.channels_last else "channels first"
        yield f"{leaf.name} {leaf.space.shape} is an image: {height} × {width}, {channels} deep, {order}"
    if interface.masks:
        yield f"action masks come from the environment's {interface.masks}"
    if interface.state:
        yield f"critics also see the game's {interface.central_key}"
