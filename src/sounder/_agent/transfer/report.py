"""What to tell the user of a saved agent that could not be kept whole."""

from sounder._agent.transfer.alignment import Alignment
from sounder._agent.transfer.labels import IDENTITY, Labels, is_critic
from sounder._agent.transfer.units import Units
from sounder._models import dependence
from sounder._models.heads import COST_VALUES, Parameter

_HARMLESS = ("actor.joint.", "actor.corrections.", "deviation.", f"heads.{COST_VALUES}.")
"""Parameters that change no deterministic action when they are new."""


def sentences(
    old: Labels, new: Labels, alignment: Alignment, units: Units, left_out: list[str], fresh: list[str]
) -> list[str]:
    """`left_out` names the old parameters that were not used, and `fresh` the new ones that got nothing."""
    fresh = [name for name in fresh if not name.startswith(_HARMLESS)]
    if not old.architecture.interface.dependent_parts:  # What these layers add starts at zero.
        fresh = [name for name in fresh if not name.startswith(dependence.LAYERS)]
    left_out = [
        name for name in left_out if not name.startswith("heads.")
    ]  # They served the old algorithm alone.
    acting = [
        name for name in left_out + fresh if name.startswith(("actor.", "policy.", "encoder.", "network."))
    ]
    changes = _other_settings(old, new)
    if any(".images." not in name for name in acting):
        changes.append("weights")
    lists = {
        "Left out: {}.": _only_in(old, new) + _shortened(left_out, old, new),
        "New: {}.": _only_in(new, old) + _shortened(fresh, new, old),
        "The entries of {} have moved, and their weights with them.": alignment.moved,
        "The bounds of {} do not tell which entries are the old ones, so they are matched from the first on.": (
            alignment.guessed
        ),
        "The new bounds of {} clip its old actions.": units.narrowed,
        "An episode's first action may differ, because {} starts in the middle of the new bounds.": (
            ["feedback"] if new.architecture.feedback and units.shift.any() else []
        ),
        "It may not act as it did, because the model has other {}.": changes,
    }
    return [sentence.format(", ".join(names)) for sentence, names in lists.items() if names]


def _other_settings(old: Labels, new: Labels) -> list[str]:
    before, after = old.architecture.model, new.architecture.model
    words = {"activation": "activations", "residual": "residual connections"}
    return [
        word for name, word in words.items() if before and after and vars(before)[name] != vars(after)[name]
    ]


def _shortened(names: list[str], side: Labels, other: Labels) -> list[str]:
    """A critic of another kind is named as a whole."""
    free = [each.name for each in side.architecture.heads.extra if isinstance(each, Parameter)]
    names = [
        name
        for name in names
        if not (name.startswith(("deviation.", f"heads.{COST_VALUES}.")) or name in free)
    ]
    if side.role("value.") == other.role("value.") or not any(map(is_critic, names)):
        return names
    heads = side.architecture.heads
    return [name for name in names if not is_critic(name)] + [str(heads.critic or heads.policy)]


def _only_in(side: Labels, other: Labels) -> list[str]:
    known, counts = {*other.inputs, *other.logits, *other.numbers}, dict[str, list[int]]()
    for label in (*side.inputs, *side.logits, *side.numbers):
        count = counts.setdefault(label.part, [0, 0])
        count[0] += label not in known
        count[1] += 1
    return [
        part if absent == total else f"{absent} of the {total} entries of {part}"
        for part, (absent, total) in counts.items()
        if absent and part != IDENTITY
    ]
