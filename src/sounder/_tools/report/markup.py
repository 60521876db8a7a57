"""HTML in which every string is text, unless it was made here."""

import html
from collections.abc import Iterable
from typing import Any


class Markup(str):
    __slots__ = ()


def _joined(content: Any) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str) or not isinstance(content, Iterable):
        return "" if content is None else html.escape(str(content))
    return "".join(map(_joined, content))


def tag(element: str, *content: Any, **attributes: str) -> Markup:
    """`content` may be nested in lists. The attribute `kind` is the class."""
    named = "".join(
        f' {"class" if name == "kind" else name}="{html.escape(value)}"' for name, value in attributes.items()
    )
    closing = "" if element in ("img", "meta") else f"{_joined(content)}</{element}>"
    return Markup(f"<{element}{named}>{closing}")


def table(header: Iterable[Any], rows: Iterable[Iterable[Any]], kind: str = "") -> Markup:
    head = tag("tr", [tag("th", cell) for cell in header])
    body = [tag("tr", [tag("td", cell) for cell in row]) for row in rows]
    return tag("div", tag("table", tag("thead", head), tag("tbody", body), kind=kind), kind="card scroll")
