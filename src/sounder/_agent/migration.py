"""Bringing the description of an agent that an earlier release saved up to today's form."""

from typing import Any

from sounder._models.heads import ActionCritics, ActionValues, Deterministic, Heads, Parameter, Squashed


def migrated(description: dict[str, Any]) -> dict[str, Any]:
    """Return the description with declared heads. Format 1 had one flag for them, and format 2 several."""
    flags = description.get("heads") or {"q_values": description["q_values"]}
    if "policy" in flags:
        return description
    declared: dict[str, Any] = {"joint": bool(flags.get("revision")), "width": flags.get("width", 64)}
    if flags.get("q_values"):
        declared["policy"] = ActionValues(bool(flags.get("dueling")), legal_mean=not declared["joint"])
    elif flags.get("critics"):
        declared["critic"] = ActionCritics(flags["critics"], bool(flags["normalize_critics"]))
        if flags["deterministic"]:
            declared["policy"] = Deterministic()
        else:
            declared |= {"policy": Squashed(), "extra": [Parameter("log_temperature", group="policy")]}
    return description | {"heads": Heads(**declared).to_saved(), "conversions": flags.get("conversions", ())}
