"""Losses whose gradients PyTorch writes by hand, so that they stay finite where the formula's own would not."""

from sounder._compiler.operations.elementwise import log, log1p, maximum
from sounder._compiler.tracing.codes import Codebook, Codes
from sounder._compiler.tracing.rules.pointwise import multiply, with_slope
from sounder._compiler.tracing.rules.table import RULES, rule
from sounder._compiler.values import Value

_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12
_REDUCTIONS = {1: "mean", 2: "sum"}


def _cross_entropy(x: Value, target: Value) -> Value:
    yes, no = maximum(log(x), _LEAST_LOG), maximum(log1p(-x), _LEAST_LOG)
    slope = (x - target) / maximum((1 - x) * x, _LEAST_VARIANCE)
    return with_slope((target - 1) * no - target * yes, (x, slope), (target, log1p(-x) - log(x)))


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    book: Codebook, x: Codes, target: Codes, weight: Codes | None = None, reduction: int = 1
) -> Codes:
    each = book.each(_cross_entropy, x, target)
    each = each if weight is None else multiply(book, each, weight)
    return RULES[_REDUCTIONS[reduction]](book, each) if reduction else each
