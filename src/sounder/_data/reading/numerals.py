"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable

_OTHER = {".": ",", ",": "."}
_DRESS = re.compile(r"[$€£¥₹]|(?<=\d)[ '’](?=\d{3}(?!\d))|\s+(?=%)")  # noqa: RUF001
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""Such a number may have a decimal mark or a thousands separator."""


def _form(mark: str) -> re.Pattern[str]:
    point, group = re.escape(mark), re.escape(_OTHER[mark])
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}|\d+)"
    return re.compile(rf"(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?")


_FORMS = {mark: _form(mark) for mark in _OTHER}


def _undressed(cell: str) -> tuple[str, float]:
    """Return the digits and marks of a number, and the factor that its sign or a percent sign stands for."""
    text = _DRESS.sub("", unicodedata.normalize("NFKC", cell)).strip().replace("−", "-").replace("–", "-")
    factor = 1.0
    if text.endswith("%"):
        text, factor = text[:-1], 0.01
    if text.startswith("(") and text.endswith(")"):
        return text[1:-1].strip(), -factor
    if text.startswith("-") or text.endswith("-"):
        return (text[1:] if text.startswith("-") else text[:-1]).strip(), -factor
    return text.removeprefix("+").strip(), factor


def parse(cell: str, mark: str) -> float | None:
    """Return the number that is written with this decimal mark, or None if the text is no such number."""
    text, factor = _undressed(cell)
    if text.casefold() in ("inf", "infinity"):
        return factor * float("inf")
    if not _FORMS[mark].fullmatch(text):
        return None
    value = float(text.replace(_OTHER[mark], "").replace(mark, "."))
    return value * factor if abs(factor) == 1 else value / round(1 / factor)


def is_ambiguous(cell: str) -> bool:
    """Return whether this is a number such as 1,234, whose comma could be read in two ways."""
    return "," in cell and bool(_EITHER.fullmatch(_undressed(cell)[0]))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that most of these numbers must have, or None if none of them tells."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        text = _undressed(cell)[0] if "." in cell or "," in cell else ""
        if len(fits := [mark for mark in votes if _FORMS[mark].fullmatch(text)]) == 1:
            votes[fits[0]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None
