"""Which of a table's columns each number of an exported agent is, and which category each code."""

import json
import re
from typing import Any

import numpy as np

from sounder._specs import columns
from sounder._specs.interface import Interface

_IN_TURN = (
    "The mask has each discrete part's flags in turn, and no part depends on the flags of a later one.",
    "So act once for each part. Begin with ones, and before each call fill in what next_action_mask gives",
    "for the parts that are known. If there is a state, put it back as it was after each call but the last.",
)


def legend(interface: Interface) -> tuple[str, ...]:
    """Return lines on a table's columns and on `next_action_mask`, if it has them. Each is safe in any comment."""
    lines = list(_IN_TURN) if interface.next_masks and len(interface.parts) > 1 else []
    for role, space in (("observation", interface.observations.space), ("action", interface.actions.space)):
        for path, leaf, own in columns.places(space, named) if (named := interface.columns.get(role)) else ():
            part, first = role + "".join(f"[{_quoted(key)}]" for key in path), 0
            starts = np.broadcast_to(getattr(leaf, "start", 0), leaf.shape).ravel()
            for column in own:
                stop = first + column["width"]
                place = (
                    "" if not leaf.shape else f"[{first}]" if column["width"] == 1 else f"[{first}:{stop}]"
                )
                codes = enumerate(column["categories"] or (), int(starts[first]))
                meanings = ", ".join(f"{code} is {_quoted(category)}" for code, category in codes)
                lines.append(
                    f"{part}{place} is the column {_quoted(column['name'])}{meanings and ': '}{meanings}"
                )
                first = stop
    return tuple(lines)


def _quoted(text: Any) -> str:
    """Return JSON in ASCII, with nothing that could end a C comment, begin one or make a trigraph."""
    return re.sub(r"\*|\?(?=\?)", lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, default=str))
