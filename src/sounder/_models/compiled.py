"""The built-in network on Numba kernels."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from sounder._data.batch import Batch
from sounder._data.normaliser import Scaling
from sounder._kernels import network as kernels
from sounder._kernels import records
from sounder._kernels.epoch import MEETING_SHAPE, train
from sounder._kernels.jit import direct
from sounder._kernels.layers import LSTM_BUFFERS
from sounder._models.architecture import Architecture
from sounder._models.convolutions import Convolution
from sounder._models.network import Network
from sounder._models.optimizer import Applies, Optimizer
from sounder._models.pair import Pair, Work
from sounder._networks.layout import aligned, zeros
from sounder._networks.loss import POLICY_TERMS, Loss

if TYPE_CHECKING:
    from sounder._models.autograd import AutogradNetwork

_KINDS = {"linear": records.LINEAR, "tanh": records.TANH, "relu": records.RELU, "lstm": records.LSTM}
_CHUNK = 64
"""Steps whose activations are held at once, few enough to stay in the first levels of cache."""
_IMAGE_CHUNK = 160
"""After convolutions the weights do not fit there anyway, and are best read as seldom as possible."""
_WORK_IN_A_CALL = 300_000_000
"""Steps times weights, because Ctrl-C is not noticed inside a kernel. Tiny networks count as `_FEWEST_WEIGHTS`."""
_FEWEST_WEIGHTS = 10_000
_SEQUENCES = 4
"""The fewest sequences that go through memory together: the height of a tile."""


_predict, _differentiate = direct(kernels.predict), direct(kernels.differentiate)


class CompiledNetwork(Network):
    def __init__(self, architecture: Architecture, weights: np.ndarray, scaling: Scaling) -> None:
        super().__init__(architecture, weights, scaling)
        self._program = self._plan(_CHUNK if architecture.separate else _IMAGE_CHUNK)
        self._loss, self._terms = Loss(), _terms(Loss())
        self._twin: AutogradNetwork | None = None

    def on_autograd(self) -> "AutogradNetwork":
        from sounder._models.autograd import AutogradNetwork

        self._twin = self._twin or AutogradNetwork(self.architecture, self.weights, self.scaling)
        return self._twin

    def _plan(self, capacity: int) -> records.Program:
        architecture, offsets = self.architecture, self.architecture.layout.offsets
        towers, inputs = architecture.towers(), len(self.scaling.mean)
        layers: list[records.Layer] = []
        work_at, state_at = aligned(capacity * max(inputs, 1)), 0
        for tower in towers:
            input_at = layers[-1].input_at if layers and not architecture.separate else 0
            for name, kind, width, outputs, window in tower:
                parameters = offsets[f"{name}.weight"], offsets.get(f"{name}.bias", 0)
                shares_input = name == "policy" and len(towers) == 2 and not architecture.separate
                sparse = bool(layers and layers[-1].kernel) and not window and name != "policy"
                places = input_at, work_at, state_at
                layer = records.Layer(
                    _KINDS[kind], width, outputs, *parameters, *places, shares_input, sparse
                )
                layers.append(layer := layer._replace(**_geometry(window)) if window else layer)
                input_at = work_at
                work_at += aligned(
                    capacity * layer.positions * outputs * (LSTM_BUFFERS if kind == "lstm" else 1)
                )
                state_at += 2 * outputs * (kind == "lstm")
        images = architecture.interface.observations.images
        return records.Program(
            layers=np.array(layers, records.LAYER),
            actor_layers=len(towers[0]),
            first_layer=0,
            last_layer=len(layers),
            critic_at=layers[len(towers[0])].weights_at if len(towers) == 2 else len(self.weights),
            capacity=capacity,
            log_std_at=offsets.get("log_std", 0),
            planes=next((leaf.image[0] for leaf in images if leaf.image and not leaf.channels_last), 1),
            weights=self.weights,
            work=zeros(work_at),
            back=zeros(work_at),
            scratch=zeros(
                max(
                    *(_scratch(layer, capacity) for layer in layers),
                    inputs,
                    capacity,
                    3 * architecture.outputs,
                )
            ),
            mean=self.scaling.mean,
            scale=self.scaling.scale,
            limit=self.scaling.limit,
        )

    def _program_for(self, length: int) -> records.Program:
        if length * _SEQUENCES > self._program.capacity:
            self._program = self._plan(length * _SEQUENCES)
            vars(self).pop("_halves", None)
        return self._program

    def _predict(
        self,
        batch: Batch,
        rows: np.ndarray,
        length: int,
        outputs: np.ndarray,
        values: np.ndarray,
        states: np.ndarray,
    ) -> None:
        _predict(self._program_for(length), batch.inputs, rows, length, outputs, values, states)

    def differentiate(self, batch: Batch, loss: Loss, rows: np.ndarray, length: int, sums: np.ndarray) -> int:
        if loss is not self._loss:
            self._loss, self._terms = loss, _terms(loss)
        return _differentiate(
            self._program_for(length),
            batch.inputs,
            batch.samples,
            self._terms,
            rows,
            length,
            self.gradient,
            sums,
        )

    def train(
        self,
        batch: Batch,
        loss: Loss,
        rows: np.ndarray,
        edges: np.ndarray,
        length: int,
        sums: np.ndarray,
        optimizer: Applies,
        rate: float,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            return super().train(batch, loss, rows, edges, length, sums, optimizer, rate)
        program, data, critic_sums = (
            self._program_for(length),
            (batch.inputs, batch.samples, _terms(loss)),
            np.zeros_like(sums),
        )

        def work(program: records.Program, cuts: np.ndarray, sums: np.ndarray) -> Work:
            return functools.partial(
                train, program, *data, rows, cuts, length, self.gradient, sums, optimizer.descent, rate
            )

        paired = self.cores > 1 and self.architecture.separate and loss.policy in ("likelihood", "ratio")
        whole = len(rows) * length * max(len(self.weights), _FEWEST_WEIGHTS)
        run = max(1, _WORK_IN_A_CALL * (len(edges) - 1) // max(1, whole))
        for first in range(0, len(edges) - 1, run):
            cuts = edges[first : first + run + 1]
            if paired and (steps := (cuts[-1] - cuts[0]) * length):
                actor, critic = self._halves
                self._pair.run(
                    work(program, cuts, sums), work(actor, cuts, sums), work(critic, cuts, critic_sums), steps
                )
            else:
                work(program, cuts, sums)(np.zeros(MEETING_SHAPE))
        sums += critic_sums

    @functools.cached_property
    def _pair(self) -> Pair:
        return Pair()

    @functools.cached_property
    def _halves(self) -> tuple[records.Program, records.Program]:
        whole, middle = self._program, self._program.actor_layers
        return whole._replace(last_layer=middle), self._plan(whole.capacity)._replace(first_layer=middle)


def _scratch(layer: records.Layer, capacity: int) -> int:
    """Floats that the layer's backward pass needs for its patches and transposes."""
    if layer.kernel:
        return layer.positions * (layer.inputs + layer.outputs) + 2 * layer.inputs * layer.outputs
    return layer.inputs * (capacity if layer.sparse else layer.outputs)


def _geometry(window: Convolution) -> dict[str, int]:
    frame, positions = window.channels * window.height * window.width, window.output[1] * window.output[2]
    return {
        "kernel": window.kernel,
        "stride": window.stride,
        "width": window.width,
        "frame": frame,
        "positions": positions,
    }


def _terms(loss: Loss) -> records.Terms:
    weights = float(loss.clip), float(loss.kl), float(loss.entropy), float(loss.value)
    return records.Terms(POLICY_TERMS.index(loss.policy), *weights)
