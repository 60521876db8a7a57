"""PyTorch's random operations, as arithmetic on noise that depends on no data.

Each makes the draws that its own CPU kernel makes, in the same order. A compiled call has PyTorch fill the noise
anew, so it takes the same numbers from the generator as an eager call does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sounder._compiler.torch_internals import require
from sounder._compiler.tracing.unsupported import Unsupported

FILLS = {
    "normal_",
    "uniform_",
    "exponential_",
    "bernoulli_",
    "random_",
    "cauchy_",
    "log_normal_",
    "geometric_",
}
"""The methods that fill a tensor with noise."""


def _new(method: str, dtype: torch.dtype | None = None) -> Callable[..., Tensor]:
    def draw(*arguments: Any, generator: Any = None, **options: Any) -> Tensor:
        *bounds, size = arguments
        options["dtype"] = options.get("dtype") or dtype
        return getattr(torch.empty(size, **options), method)(*bounds, generator=generator)

    return draw


def _like(method: str) -> Callable[..., Tensor]:
    def draw(x: Tensor, *bounds: Any, generator: Any = None, **options: Any) -> Tensor:
        return getattr(torch.empty_like(x, **options), method)(*bounds, generator=generator)

    return draw


def _normal(mean: Any, deviation: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    if size is not None:
        return _new("normal_")(mean, deviation, size, **options)
    tensors = torch.broadcast_tensors(*(x for x in (mean, deviation) if isinstance(x, Tensor)))
    noise = tensors[0].new_empty(tensors[0].shape)
    if not isinstance(deviation, Tensor):
        return noise.normal_(0, deviation, **options) + mean
    require(deviation >= 0)
    return noise.normal_(0, 1, **options) * deviation + mean


def _bernoulli(x: Tensor, chance: float | None = None, **options: Any) -> Tensor:
    if chance is not None:
        return x.new_empty(x.shape).bernoulli_(chance, **options)
    require((x >= 0) & (x <= 1))
    return (x.new_empty(x.shape).uniform_(**options) < x).to(x.dtype)


def _multinomial(weights: Tensor, count: int, replacement: bool = False, **options: Any) -> Tensor:
    """The largest weights win, once each is divided by exponential noise."""
    if replacement and count > 1:
        raise Unsupported("draws several samples with replacement, in multinomial")
    total = weights.sum(-1)
    require((weights.amin(-1) >= 0) & (total > 0) & (total < math.inf))
    scores = weights / torch.empty_like(weights).exponential_(**options)
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


DRAWS: dict[str, Callable[..., Tensor]] = {
    "randn": _new("normal_"),
    "rand": _new("uniform_"),
    "randint": _new("random_", torch.int64),
    "randn_like": _like("normal_"),
    "rand_like": _like("uniform_"),
    "randint_like": _like("random_"),
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
