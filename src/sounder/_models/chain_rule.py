"""Entropy, divergence and values of actions whose parts depend on each other.

A step shows each part only after the choices that were made in it, so these are sums along that one path.
"""

import functools
import operator
from collections.abc import Sequence

from gymnasium import spaces

from sounder._compiler.operations.elementwise import detach, exp, minimum
from sounder._compiler.operations.movement import columns
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._models.dependence import by_part, choice
from sounder._models.distributions import Categoricals, policy_of
from sounder._models.inputs import masks
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import Interface

_MAX_LOG_WEIGHT = 20


def _each_part(interface: Interface, outputs: Value) -> list[Categoricals]:
    pairs = zip(by_part(interface, outputs), by_part(interface, masks(interface)), strict=False)
    return [Categoricals(ActionLayout(spaces.Discrete(x.width)), x, legal) for x, legal in pairs]


class Chain:
    """A policy on the paths that another drew, whose outputs are `drawn_by`.

    A part's term is weighted by how much likelier this policy is to reach it. That makes a sum unbiased, and its
    gradient too: even where the weight is 1, it brings in how an earlier choice decides what is left to choose.
    """

    def __init__(self, architecture: Architecture, outputs: Value, drawn_by: Value) -> None:
        self._interface = interface = architecture.interface
        self._choices, self._drawn = _each_part(interface, outputs), _each_part(interface, drawn_by)
        numbers = policy_of(architecture, outputs).continuous
        self._parts: list = [*self._choices, numbers] if numbers else self._choices

    def entropy(self) -> Value:
        return self._expected([part.entropy() for part in self._parts])

    def kl_from(self, old: "Chain") -> Value:
        """Return KL(old ‖ self)."""
        return old._expected([now.kl_from(was) for now, was in zip(self._parts, old._parts, strict=True)])

    def _expected(self, terms: Sequence[Value]) -> Value:
        total, ratios = terms[0], list[Value]()
        for part, term in enumerate(terms[1:]):
            chosen = choice(self._interface.actions, part)
            ratio = self._choices[part].log_prob(chosen) - detach(self._drawn[part].log_prob(chosen))
            ratios.append(ratios[-1] + ratio if ratios else ratio)
            total = total + exp(minimum(ratios[-1], _MAX_LOG_WEIGHT)) * term
        return total


class ValuesInTurn:
    """Reads action values in which an option is worth its best legal completion (Metz et al. 2017).

    So the last part values the whole action, and the first the observation. Neither needs a mask off the path taken.
    """

    def __init__(self, interface: Interface, outputs: Value) -> None:
        self._interface, self._outputs, self._parts = interface, outputs, _each_part(interface, outputs)

    def q_value(self, actions: Value, values: Value) -> Value:
        last = len(self._parts) - 1
        return self._parts[last].q_value(columns(actions, last, 1), by_part(self._interface, values)[last])

    def expected_value(self, values: Value) -> Value:
        return self._parts[0].expected_value(by_part(self._interface, values)[0])

    def greedy_value(self, values: Value) -> Value:
        return self._parts[0].greedy_value(by_part(self._interface, values)[0])

    def best_value(self) -> Value:
        return self._parts[0].best_value()

    def inconsistency(self) -> Value:
        """Return the loss that teaches every part but the last: its squared error from the best of the next."""
        values = by_part(self._interface, self._outputs)
        errors = (
            self._parts[k].q_value(choice(self._interface.actions, k), values[k]) - detach(later.best_value())
            for k, later in enumerate(self._parts[1:])
        )
        return functools.reduce(operator.add, (error * error for error in errors))
