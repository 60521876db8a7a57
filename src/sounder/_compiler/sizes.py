"""Widths that depend on how long some lists are, so that one graph serves every length.

A `Size` takes the place of an integer in a value's width and in an operation's settings. Arithmetic in which the
lengths cancel gives a plain integer again. A comparison must hold for all lengths of 1 or more, or else it raises.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

Term = tuple[tuple[int, ...], int]
"""The numbers of the lists whose lengths are multiplied, in order and with repeats, and a coefficient."""


class Size:
    """A polynomial with integer coefficients in the lengths to which lists are padded. Its highest term comes first."""

    __slots__ = ("terms",)

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms

    def __add__(self, other: Any) -> Any:
        return polynomial((*self.terms, *terms_of(other)))

    def __mul__(self, other: Any) -> Any:
        return polynomial(((*a, *b), x * y) for a, x in self.terms for b, y in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _exact_quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _exact_quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        """Return 0 if the division is exact for all lengths, and otherwise something that is not 0."""
        return _divide(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return _divide(other, self)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __lt__(self, other: Any) -> bool:
        return _sign(self - other) < 0

    def __le__(self, other: Any) -> bool:
        return _sign(self - other) <= 0

    def __gt__(self, other: Any) -> bool:
        return _sign(self - other) > 0

    def __ge__(self, other: Any) -> bool:
        return _sign(self - other) >= 0

    def __repr__(self) -> str:
        return " + ".join("*".join([str(x), *(f"n{k}" for k in lists)]) for lists, x in self.terms)


def size_of(number: int) -> Any:
    """Return the length to which a list is padded. It passes for an integer wherever a graph takes one."""
    return Size((((number,), 1),))


def terms_of(size: Any) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def polynomial(terms: Iterable[Term]) -> Any:
    """Return the sum of some terms: a `Size`, or an integer if no length is left in it."""
    sums: defaultdict[tuple[int, ...], int] = defaultdict(int)
    for lists, coefficient in terms:
        sums[tuple(sorted(lists))] += coefficient
    kept = sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    return Size(tuple(kept)) if kept and kept[0][0] else sums[()]


def lists_in(size: Any) -> set[int]:
    return {number for lists, _ in size.terms for number in lists} if isinstance(size, Size) else set()


def evaluated(size: Any, lengths: Mapping[int, Any]) -> Any:
    """Return a `Size` at these lengths of the lists, by their numbers. Anything else is returned as it is."""
    if not isinstance(size, Size):
        return size
    return sum(x * math.prod(lengths[number] for number in lists) for lists, x in size.terms)


def _divide(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """Return the quotient and the remainder of long division."""
    (lead, by), quotient = terms_of(divisor)[0], 0
    while dividend != 0:
        lists, coefficient = terms_of(dividend)[0]
        if coefficient % by or any(lists.count(number) < lead.count(number) for number in lead):
            break
        rest = list(lists)
        for number in lead:
            rest.remove(number)
        step = polynomial([(tuple(rest), coefficient // by)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient, dividend


def _exact_quotient(dividend: Any, divisor: Any) -> Any:
    quotient, remainder = _divide(dividend, divisor)
    if remainder != 0:
        raise ValueError(f"{dividend} is not a multiple of {divisor} for all lengths of the lists")
    return quotient


def _sign(size: Any) -> int:
    """Return the sign that it has wherever it is not zero. That shows in its expansion around lengths of 1."""
    around_one = polynomial(
        (some, x)
        for lists, x in terms_of(size)
        for n in range(len(lists) + 1)
        for some in combinations(lists, n)
    )
    signs = {(x > 0) - (x < 0) for _, x in terms_of(around_one)}
    if len(signs) > 1:
        raise ValueError(f"whether {size} is above 0 depends on the lengths of the lists")
    return signs.pop()
