"""Refusing a module whose results depend on how far its lists are padded.

A list is padded to fit the steps that it is computed with, which differ between acting, learning and deployment.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sounder._compiler import modes
from sounder._compiler.agreement import nudge, numbers_differ
from sounder._compiler.torch_internals import tensors_in
from sounder._compiler.tracing.unsupported import call_traced, definition_of, users_line
from sounder._models.modules.observations import example_lengths
from sounder._models.modules.own import OwnModule
from sounder._specs.lists import ItemList
from sounder.errors import ConfigError

_ROWS, _FEWEST_ITEMS = 8, 5
_GRADIENT_TOLERANCE, _NOISE = 0.1, 1e-4
"""Shares of a parameter's gradient, and of the largest one. Rounding can put a ReLU on its other side."""
_REARRANGES = {"view", "reshape", "flatten", "unflatten", "cat", "concat", "repeat", "__getitem__", "flip"}
_MASKING = (
    "Keep absent items out with `present`: a mean is `(x * present[..., None]).sum(1) / present.sum(1, keepdim=True)"
    ".clamp(min=1)`, a softmax or a maximum comes after `masked_fill(~present, -1e9)`, attention takes "
    "`key_padding_mask=~present`, and a message is multiplied by `edges.present`."
)
_ANY_SIZE = (
    "It must take any size: apply the same layers to each item, and then pool over the items. Each list has a size of "
    "its own, so put what belongs to one item in one Sequence of a Dict."
)
_FINITE = (
    "Divide by a count after `.clamp(min=1)`, mask with -1e9 rather than -inf, leave attention one key with "
    "`key_padding_mask=~present & present[:, :1]`, and add a small number under a root or to a divisor."
)


class _Outcome(NamedTuple):
    """The results at the places of items, and the gradient of a fixed mixture of them."""

    numbers: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]

    @property
    def is_finite(self) -> bool:
        """A logit of minus infinity is a mask of the user's."""
        numbers = (np.maximum(x, 0) if name == "outputs" else x for name, x in self.numbers.items())
        return all(np.isfinite(x).all() for x in (*numbers, *self.gradients.values()))

    def differs(self, other: "_Outcome") -> bool:
        if any(numbers_differ(other.numbers[name], x, 0) for name, x in self.numbers.items()):
            return True
        norms = {name: np.linalg.norm(x) for name, x in self.gradients.items()}
        floor = _NOISE * max(norms.values(), default=0)
        return any(
            np.linalg.norm(other.gradients[name] - x) > _GRADIENT_TOLERANCE * norms[name] + floor
            for name, x in self.gradients.items()
        )


def check_padding(own: OwnModule) -> dict[tuple[int, int], str]:
    """Raise a `ConfigError` if padding shows. Faults with no item or with one matter only where a list is that short.

    Return those, by the list's number and the count of items.
    """
    lists, faults = own.architecture.visible_lists, {}
    if not lists:
        return {}
    counts = {n: max(length, _FEWEST_ITEMS + n) for n, length in example_lengths(own.architecture).items()}
    with modes.default_modes(), modes.seeded(0), _nudged(own):
        plain = _unpadded(own, counts)
        if not plain.is_finite:  # It fails in any case, and the run will say so.
            return {}
        compares = not plain.differs(_outcome(own, counts, counts))  # It may draw random numbers.
        for each in lists:
            _require_no_leak(own, each, counts, plain if compares else None)
            # A few items seldom surround the zeros of the padding, as many do, so these show in a maximum.
            few = counts | {each.number: 2}
            for _ in range(2 * compares):
                _negate_vectors(own)
                with contextlib.suppress(RuntimeError, IndexError):  # It would say so itself.
                    if (short := _outcome(own, few, few)).is_finite:
                        _require_no_leak(own, each, few, short)
        for each, count in itertools.product(lists, (0, 1)):
            if fault := _fault_when_short(own, each, count, counts, compares):
                faults[each.number, count] = fault
    return faults


@contextlib.contextmanager
def _nudged(own: OwnModule) -> Iterator[None]:
    arrays = [x.detach().numpy() for x in own.parameters.values()]
    before = [x.copy() for x in arrays]
    try:
        for array in arrays:
            nudge(array)
        yield
    finally:
        for array, numbers in zip(arrays, before, strict=True):
            array[...] = numbers


def _negate_vectors(own: OwnModule) -> None:
    """A ReLU hides the padding behind a bias that is negative now, and may not stay so."""
    for x in own.parameters.values():
        if x.ndim == 1 and x.requires_grad:
            x.detach().neg_()


def _outcome(own: OwnModule, counts: dict[int, int], lengths: dict[int, int]) -> _Outcome:
    results = own.of_items(own.results(*own.examples(_ROWS, counts, lengths)), counts, lengths)
    learning = {name: x for name, x in own.parameters.items() if x.requires_grad}
    generator, gradients = torch.Generator().manual_seed(0), {}
    mixture: Any = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in results.values())
    if mixture.requires_grad and learning:
        found = torch.autograd.grad(mixture, list(learning.values()), materialize_grads=True)
        gradients = {name: x.to_dense().numpy() for name, x in zip(learning, found, strict=True)}
    return _Outcome({name: x.detach().numpy() for name, x in results.items()}, gradients)


def _unpadded(own: OwnModule, counts: dict[int, int]) -> _Outcome:
    try:
        return _outcome(own, counts, counts)
    except RuntimeError as error:
        sizes = " and ".join(f"{counts[x.number]} items in {x.name}" for x in own.architecture.visible_lists)
        raise ConfigError(f"Your {own.role} fails on {sizes}: {error!s:.200}. {_ANY_SIZE}") from error


def _require_no_leak(own: OwnModule, of: ItemList, counts: dict[int, int], plain: _Outcome | None) -> None:
    subject, longer = f"Your {own.role}", counts | {of.number: 2 * counts[of.number] + 3}
    try:
        padded = _outcome(own, counts, longer)
    except RuntimeError as error:
        raise ConfigError(
            f"{subject} takes {counts[of.number]} items in {of.name}, but fails when they are padded to "
            f"{longer[of.number]}: {error!s:.200}. {_ANY_SIZE}"
        ) from error
    if not padded.is_finite:
        raise ConfigError(
            f"{subject} makes a NaN or an infinity of the zeros that pad {of.name}, which reaches its results or "
            f"its gradient{_place(own, counts, longer, True)}. Masking it afterwards does not help. {_FINITE}"
        )
    if plain and plain.differs(padded):
        raise ConfigError(
            f"{subject} gives other results when {of.name} is padded further{_place(own, counts, longer, False)}. "
            f"Padding varies from call to call, so it would not act as it learnt to. {_MASKING}"
        )
    before, after = (own.gathered(own.examples(_ROWS, counts, lengths)) for lengths in (counts, longer))
    for name, numbers in before.items() if plain else ():
        if numbers_differ(after[name], numbers, 0):
            raise ConfigError(
                f"{subject}'s running statistic {name} would count the zeros that pad {of.name} as items. In place "
                "of a batch norm over items, use nn.LayerNorm, or normalize_observations=True."
            )


def _fault_when_short(
    own: OwnModule, of: ItemList, count: int, lengths: dict[int, int], compares: bool
) -> str | None:
    edges = [each.number for each in own.architecture.visible_lists if each.nodes == of.number and not count]
    counts, least = (lengths | dict.fromkeys([of.number, *edges], n) for n in (count, 1))
    try:
        outcomes = [_outcome(own, counts, each) for each in (lengths, least)]
        with torch.no_grad():  # Attention takes another path.
            outcomes.append(_outcome(own, counts, lengths))
    except (RuntimeError, IndexError, ConfigError):  # It would say so itself.
        return None
    start = (
        f"{of.name} {'has one item' if count else 'is empty'} at some steps, and your {own.role} then gives"
    )
    if not all(each.is_finite for each in outcomes):
        return f"{start} a NaN or an infinity, in its results or its gradient. {_FINITE}"
    if compares and outcomes[0].differs(outcomes[1]):
        return (
            f"{start} results that depend on the padding. A softmax in which all is masked weighs every place alike, "
            "so multiply its result by the mask too."
        )
    return None


class _Call(NamedTuple):
    name: str
    line: str | None
    inputs: list[Tensor]
    results: list[Tensor]


class _Calls(TorchFunctionMode):
    """It records the functions of PyTorch's that the module calls."""

    def __init__(self, own: OwnModule, rows: list[Tensor]) -> None:
        super().__init__()
        self.made: list[_Call] = []
        with self, torch.no_grad():
            call_traced(own.results, *rows)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        inputs = [x.clone() for x in tensors_in((arguments, named))]
        result = function(*arguments, **(named or {}))
        results = [x.clone() for x in tensors_in(result)]
        self.made.append(_Call(getattr(function, "__name__", ""), users_line(), inputs, results))
        return result


def _place(own: OwnModule, counts: dict[int, int], longer: dict[int, int], non_finite: bool) -> str:
    """Return words for the first call that makes a NaN, or else that makes other results of the same items."""
    runs = (_Calls(own, own.examples(_ROWS, counts, lengths)).made for lengths in (counts, longer))
    for plain, padded in zip(*runs, strict=False):
        if non_finite:
            is_cause = any(x.isnan().any() for x in padded.results)
        else:
            is_cause = _agree(plain.inputs, padded.inputs) and not _agree(plain.results, padded.results)
        if is_cause and padded.line and padded.name not in _REARRANGES:
            return f", first in {padded.name.strip('_')} ({padded.line})"
    return f" ({place})" if (place := definition_of(own.module)) else ""


def _agree(plain: list[Tensor], padded: list[Tensor]) -> bool:
    """Return whether each padded tensor begins with the plain one, along every axis."""
    for short, long in zip(plain, padded, strict=False):
        if short.ndim != long.ndim or (start := long[tuple(map(slice, short.shape))]).shape != short.shape:
            return False
        if numbers_differ(start.double().numpy(), short.double().numpy(), 0):
            return False
    return True
