"""Any graph on PyTorch, with autograd for its derivatives."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sounder._compiler.engines.engine import Arguments, Engine, Outputs
from sounder._compiler.engines.optimizer import Optimizer
from sounder._compiler.engines.pytorch.evaluation import TensorPass
from sounder._compiler.engines.pytorch.resident import ResidentOptimizer
from sounder._compiler.engines.pytorch.shortcut import Shortcut
from sounder._compiler.formulas import reduces_over_batch
from sounder._compiler.graph import Graph
from sounder._compiler.layout import zeros
from sounder._compiler.modes import default_modes
from sounder._compiler.objective import TARGET, Objective
from sounder._compiler.operations.batch import SHARE, valid_steps
from sounder._compiler.operations.elementwise import for_each_step
from sounder._compiler.torch_internals import gradient_hooks
from sounder._compiler.values import Value
from sounder.errors import ConfigError

_STEPS_AT_ONCE, _FEWEST_SEQUENCES = 256, 16


def check_device(device: str) -> None:
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ConfigError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.")
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise ConfigError(
            f"device={device!r}, but PyTorch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            "Use device='cpu', or a CUDA build of PyTorch on a machine with a GPU."
        )


class PyTorchEngine(Engine):
    """`bind` makes the module whose `named` parameters view a flat tensor, and whose `own` a graph may call.

    On a GPU the weights, the optimizer's state and the observations go up once in an update, and come down once.
    """

    def __init__(
        self, graph: Graph, weights: np.ndarray, bind: Callable[[Tensor], Any], device: str = "cpu"
    ) -> None:
        super().__init__(graph, weights)
        self._device = torch.device(device)
        with default_modes():
            self._flat, self._flat_gradient = self._upload(weights), self._upload(zeros(len(weights)))
            self.module = bind(self._flat)
        self._is_remote = self._flat.data_ptr() != weights.ctypes.data and len(weights) > 0
        self._gradients = graph.layout.views(self._flat_gradient)
        self._hooks = {name: gradient_hooks(x)[1] for name, x in self.module.named.items()}
        self._written: tuple[str, ...] = ()
        """The parameters outside which the gradient is zero."""
        self._constants: dict[bytes, Tensor] = {}
        self._calls_module = not graph.compiles
        self._shortcuts: dict[Any, Shortcut] = {}
        self._resident: ResidentOptimizer | None = None
        self._uploaded: dict[tuple[Any, str], Tensor] = {}

    @property
    def gradient(self) -> np.ndarray:
        return self._flat_gradient.cpu().numpy()

    def forward(self, outputs: Outputs, arguments: Arguments, rows: np.ndarray, length: int = 1) -> None:
        outputs = tuple((name, value) for name, value in outputs if value.width)
        chunk = max(_FEWEST_SEQUENCES, _STEPS_AT_ONCE // length)
        if len(rows) > chunk and reduces_over_batch(value for _, value in outputs):
            chunk = len(rows)
        with self._call(), torch.no_grad():
            for begin in range(0, len(rows), chunk):
                picks = _picks(rows[begin : begin + chunk], length, arguments)
                results = self._evaluation(arguments, self._upload(picks), length)(
                    *(value for _, value in outputs)
                )
                for (name, _), result in zip(outputs, results, strict=True):
                    arguments.arrays[name][picks] = result.detach().cpu().numpy()

    def differentiate(
        self, objective: Objective, arguments: Arguments, rows: np.ndarray, length: int, sums: np.ndarray
    ) -> int:
        picks = _picks(rows, length, arguments)
        with self._call():
            count, added = self._differentiate(objective, arguments, picks, self._upload(picks), length)
        sums += added.cpu().numpy()
        return count

    def train(
        self,
        objective: Objective,
        arguments: Arguments,
        rows: np.ndarray,
        edges: np.ndarray,
        length: int,
        sums: np.ndarray,
        rate: float,
    ) -> None:
        assert objective.group
        minibatches = [_picks(rows[begin:end], length, arguments) for begin, end in pairwise(edges)]
        if not minibatches:
            return
        uploaded = self._upload(np.concatenate(minibatches)).split([len(picks) for picks in minibatches])
        total: Any = 0
        with self._call():
            for picks, on_device in zip(minibatches, uploaded, strict=True):
                count, added = self._differentiate(objective, arguments, picks, on_device, length)
                total = total + added
                if count:
                    self.step(objective.group, rate)
        sums += total.cpu().numpy()

    def step(self, group: str, rate: float) -> None:
        if self._resident:
            self._resident.apply(self._flat_gradient, group, rate)
        else:
            super().step(group, rate)

    def curvature(
        self,
        divergence: Value,
        outputs: Value,
        group: str,
        arguments: Arguments,
        rows: np.ndarray,
        length: int,
    ) -> Callable[[np.ndarray], np.ndarray]:
        picks, names = self._upload(_picks(rows, length, arguments)), self.graph.groups[group]
        parameters = [self.module.named[name] for name in names]
        # The fused forms of attention and of recurrent layers have no second derivative.
        with (
            self._call(),
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.cudnn.flags(enabled=False),
        ):
            each, valid = self._evaluation(arguments, picks, length)(divergence, valid_steps())
            mean = each.where(valid != 0, 0).sum() / valid.sum()
            slopes = torch.autograd.grad(mean, parameters, create_graph=True, materialize_grads=True)

        def product(vector: np.ndarray) -> np.ndarray:
            directions = self.graph.layout.views(self._upload(vector.astype(np.float32)))
            with default_modes():
                along = sum(
                    (slope * directions[name]).sum() for name, slope in zip(names, slopes, strict=True)
                )
                self._backward({names: along}, names, [], retain_graph=True)
            return self.gradient.copy()

        return product

    def assign(self, weights: np.ndarray) -> None:
        super().assign(weights)
        self._flat.copy_(torch.from_numpy(self.weights))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        if not self._is_remote:
            yield
            return
        assert isinstance(self.optimizer, Optimizer)
        self._flat.copy_(self._upload(self.weights))
        self._resident = ResidentOptimizer(self.optimizer, self._flat, self._upload)
        try:
            yield
        finally:
            self.weights[:] = self._flat.cpu().numpy()
            self._resident.put_back()
            self._resident, self._uploaded = None, {}

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        """Surrounds one call from outside, through which no argument changes."""
        if self._is_remote and not self._resident:
            self._flat.copy_(self._upload(self.weights))
        try:
            with default_modes():
                yield
        finally:
            kept = self._uploaded.items() if self._resident else ()
            self._uploaded = {(owner, name): tensor for (owner, name), tensor in kept if name in owner.fixed}

    def _evaluation(self, arguments: Arguments, picks: Tensor, length: int) -> TensorPass:
        # On the CPU, a view lasts as its array does.
        tensors = self._uploaded if self._is_remote else arguments.bound

        def argument(name: str) -> Tensor:
            if name == SHARE:
                return 1 / argument("valid")[picks].sum(0, keepdim=True).clamp(min=1)
            if name == TARGET and self._resident:
                return self._resident.target[None]
            if (key := (arguments if self._is_remote else self, name)) not in tensors:
                array = arguments.arrays[name]
                tensors[key] = self._upload(array.reshape(1, -1) if array.ndim == 1 else array)
            return tensors[key]

        module, count = self.module, len(picks) // length
        module.refresh()
        return TensorPass(
            module.stored, argument, module.call_own, self._device, length, count, picks, self._constants
        )

    def _shortcut(self, objective: Objective) -> Shortcut | None:
        """Return one only beside the user's code. Without that, this engine is the reference, and does it all."""
        if (
            self._is_remote
            or objective.owners
            or objective.inputs
            or not (self._calls_module or objective.extra)
        ):
            return None
        if (key := (objective.terms, objective.group, objective.reports)) not in self._shortcuts:
            self._shortcuts[key] = Shortcut(self.graph, self.weights, objective)
        return self._shortcuts[key] if self._shortcuts[key].is_possible else None

    def _differentiate(
        self, objective: Objective, arguments: Arguments, picks: np.ndarray, on_device: Tensor, length: int
    ) -> tuple[int, Tensor]:
        """The valid steps, and what to add to the sums."""
        count = int(np.count_nonzero(arguments.arrays["valid"][picks]))
        added = np.zeros(2 + len(objective.reports))
        if not count:
            self._flat_gradient.zero_()
            return 0, self._upload(added)
        names = self.graph.group(objective.group)
        with torch.set_grad_enabled(bool(names or objective.inputs)):
            evaluation = self._evaluation(arguments, on_device, length)
            inputs = [x.requires_grad_() for x in evaluation(*objective.inputs.values())]
            extra = objective.extra(evaluation, picks) if objective.extra else 0.0
            if objective.extra:
                self.module.reattach()
            if shortcut := self._shortcut(objective):
                tensors = evaluation(*shortcut.values)
                seeds = shortcut.differentiate(arguments, picks, [x.detach().numpy() for x in tensors], added)
                loss = sum(
                    ((x * torch.from_numpy(seed)).sum() for x, seed in zip(tensors, seeds, strict=True)),
                    extra,
                )
                added[1] += count * (extra.item() if isinstance(extra, Tensor) else extra)
                sums = torch.from_numpy(added)
            else:
                valid, *terms = evaluation(valid_steps(), *map(for_each_step, objective.terms))
                loss = sum(terms[1:], terms[0])
                loss = (loss if count == len(picks) else loss.where(valid != 0, 0)).sum() / count + extra
                sums = _sums(objective, evaluation, valid, loss)
            losses = {names: loss}
            if objective.owners:
                losses = {names: extra}
                for place, term in enumerate(terms):
                    trained = objective.trained_by(place, self.graph)
                    trained = names if trained is None else trained
                    losses[trained] = losses.get(trained, 0.0) + term.where(valid != 0, 0).sum() / count
            slopes = self._backward(losses, names, inputs)
        for name, slope in zip(objective.inputs, slopes, strict=True):
            arguments.arrays[name][picks] = slope.cpu().numpy()
        return count, sums

    def _backward(
        self,
        losses: dict[tuple[str, ...], Any],
        names: tuple[str, ...],
        inputs: list[Tensor],
        retain_graph: bool = False,
    ) -> list[Tensor]:
        """Set the gradient of the named parameters, and return that of the inputs. Each loss trains its key."""
        if names is not self._written:
            self._written = names
            self._flat_gradient.zero_()
        wanted: dict[Any, Tensor] = {name: self.module.named[name] for name in names} | dict(
            enumerate(inputs)
        )
        found: dict[Any, Tensor] = {}
        for trained, loss in losses.items():
            keys = [*trained, *range(len(inputs))]
            if keys and isinstance(loss, Tensor) and loss.requires_grad:
                slopes = torch.autograd.grad(
                    loss,
                    [wanted[key] for key in keys],
                    retain_graph=retain_graph or len(losses) > 1,
                    allow_unused=True,
                )
                for key, slope in zip(keys, slopes, strict=True):
                    if slope is not None:
                        found[key] = found[key] + slope if key in found else slope
        found |= {key: torch.zeros_like(x) for key, x in wanted.items() if key not in found}
        for name in names:
            gradient = found[name]
            if hooks := self._hooks[name]:
                gradient = _after_hooks(wanted[name], gradient, hooks)
            self._gradients[name].copy_(gradient.to_dense() if gradient.is_sparse else gradient)
        return [found[place] for place in range(len(inputs))]


@torch.no_grad()
def _after_hooks(parameter: Tensor, gradient: Tensor, hooks: list[Any]) -> Tensor:
    """Call the hooks that wait for `parameter.grad`, which `autograd.grad` never sets."""
    parameter.grad = gradient.clone()
    for hook in hooks:
        hook(parameter)
    gradient, parameter.grad = parameter.grad, None
    return torch.zeros_like(parameter) if gradient is None else gradient


@torch.no_grad()
def _sums(objective: Objective, evaluation: TensorPass, valid: Tensor, loss: Tensor) -> Tensor:
    reported = {index: value for index, value in enumerate(objective.reports, 2) if value is not None}
    each = torch.cat([valid, loss * valid, *(x.expand_as(valid) for x in evaluation(*reported.values()))], 1)
    sums = valid.new_zeros(2 + len(objective.reports), dtype=torch.float64)
    sums[[0, 1, *reported]] = each.where(valid != 0, 0).sum(0).double()
    return sums


def _picks(rows: np.ndarray, length: int, arguments: Arguments) -> np.ndarray:
    return (rows + arguments.envs * np.arange(length)[:, None]).ravel()
