"""Values of actions that have several discrete parts, with a column for each combination of their options.

A combination is worth the mean of its parts' values plus a term of its own. The mean lets what is learnt of one
combination carry over to others, and the term holds what the parts are worth only together.
"""

import functools
import operator

import numpy as np

from sounder._compiler.operations.elementwise import detach, exp, where
from sounder._compiler.operations.movement import columns, join, take
from sounder._compiler.operations.reductions import add_up, largest, spread
from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._models.distributions import IMPOSSIBLE, Categoricals
from sounder._specs.actions import ActionLayout


def option_columns(layout: ActionLayout) -> np.ndarray:
    """Return `[part, combination]` columns among the logits. The last part changes fastest."""
    sizes = layout.sizes
    return np.indices(sizes.tolist()).reshape(len(sizes), -1) + (sizes.cumsum() - sizes)[:, None]


def _by_part(layout: ActionLayout, options: Value) -> list[Value]:
    return [take(options, constant(places), 1) for places in option_columns(layout)]


def _product(layout: ActionLayout, options: Value) -> Value:
    return functools.reduce(operator.mul, _by_part(layout, options))


def combine(layout: ActionLayout, options: Value, together: Value) -> Value:
    """Return the value of each combination, from the values of the `options` and its own term."""
    return functools.reduce(operator.add, _by_part(layout, options)) / len(layout.sizes) + together


def best_completions(layout: ActionLayout, combinations: Value, masks: Value) -> Value:
    """Return, for each option, the value of the best legal action that has it and the best earlier parts.

    So choosing the largest in each part gives the best combination, even where two are equally good.
    """
    rest = where(_product(layout, masks), combinations, IMPOSSIBLE) if masks.width else combinations
    parts = []
    for size in layout.sizes.tolist():
        run = rest.width // size
        parts.append(best := largest(rest, run))
        ranks = where(best < spread(largest(best, size), size), 0, constant(np.arange(size, 0, -1)))
        rest = take(rest, detach(size - largest(ranks, size)), run)
    return join(*parts)


class Combinations:
    """Reads a value for each combination, as `Categoricals` reads one for each option."""

    def __init__(self, layout: ActionLayout, choices: Categoricals) -> None:
        self._layout, self._choices = layout, choices

    def q_value(self, actions: Value, values: Value) -> Value:
        sizes = self._layout.sizes
        strides = sizes.prod() // sizes.cumprod()
        return take(values, add_up(columns(actions, 0, len(sizes)) * constant(strides)), 1)

    def expected_value(self, values: Value) -> Value:
        return add_up(_product(self._layout, exp(self._choices.log_probs)) * values)

    def greedy_value(self, values: Value) -> Value:
        return add_up(_product(self._layout, self._choices.greedy) * values)


def valuation(architecture: Architecture, choices: Categoricals) -> Categoricals | Combinations:
    """Return what reads this network's action values under these choices."""
    return Combinations(architecture.interface.actions, choices) if architecture.combinations else choices
