"""What a dataset holds, in a few lines."""

import numpy as np
from gymnasium import spaces

from sounder._data.conversion import space_of
from sounder._data.trajectories import Trajectories
from sounder._specs import columns, structure
from sounder._specs.interface import Interface

_MOST_SHARES, _WIDTH = 12, 400


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def summary(steps: Trajectories, own: Interface, returns: np.ndarray, lengths: np.ndarray) -> str:
    lasts = np.append(steps.opens[1:], True)
    terminated = int(np.count_nonzero(steps.terminated[lasts]))
    lines = {
        "lengths": _spread(lengths),
        "returns": "unknown, as there are no rewards" if np.isnan(returns).all() else _spread(returns),
        "ends": f"{terminated:,} terminated, {len(lengths) - terminated:,} cut short",
        "observations": _space(own, "observation"),
        "actions": _space(own, "action") + (", with masks" if own.offers_masks else ""),
    }
    if gaps := len(steps.lengths) - len(lengths):
        lines["ends"] += f"; {counted(gaps, 'gap')} within episodes"
    if isinstance(space := own.actions.space, spaces.Discrete) and space.n <= _MOST_SHARES:
        options = range(space.start, space.start + space.n)
        names = (own.columns["action"][0]["categories"] if "action" in own.columns else None) or options
        shares = (np.count_nonzero(steps.actions[()] == option) / steps.steps for option in options)
        lines["chosen"] = ", ".join(
            f"{name} in {share:.0%}" for name, share in zip(names, shares, strict=True)
        )
    head = f"Dataset of {counted(steps.steps, 'step')} in {counted(len(lengths), 'episode')}"
    return "\n".join([head, *(f"  {name:<13} {text}" for name, text in lines.items())])


def _spread(values: np.ndarray) -> str:
    low, median, high = np.nanquantile(values, [0, 0.5, 1])
    if low == high:
        return f"all {rounded(low)}"
    return f"mean {rounded(np.nanmean(values))}, median {rounded(median)}, from {rounded(low)} to {rounded(high)}"


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _space(interface: Interface, role: str) -> str:
    space = space_of(interface, role)
    text = " ".join(str(space).split())
    if named := interface.columns.get(role):
        is_long = isinstance(space, spaces.Dict) and role == "observation"
        kind = f"Dict of {len(list(structure.leaves(space)))}" if is_long else text
        text = f"{kind}: {columns.legends(space, named)}"
    return text if len(text) <= _WIDTH else f"{text[:_WIDTH]}..."
