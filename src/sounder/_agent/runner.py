"""A network at work on batches: acting, valuing and scoring, on whichever engine can run it."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sounder import _shared_values
from sounder._agent.part_by_part import LegalAfter, PartByPart, with_last_actions
from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.engines.engine import Arguments, Engine
from sounder._compiler.graph import SHARED, STATISTICS
from sounder._compiler.operations.rows import load
from sounder._compiler.values import Value
from sounder._data.batch import Batch, as_table, field_shape
from sounder._data.normaliser import Scaling
from sounder._kernels.sampling import DISTRIBUTIONS, Choices, choose
from sounder._models.assembly import HEAD
from sounder._models.distributions import policy_of
from sounder._models.network import Network

COEFFICIENTS = tuple(f"coefficient {n}" for n in range(16))
"""The arguments that hold a loss's numbers, so that a schedule needs no new graph."""


class _Views(NamedTuple):
    """Views of one batch. `rows` has the rows of each time, and `steps` those of all but the last."""

    arguments: Arguments
    choices: Choices
    rows: list[np.ndarray]
    steps: np.ndarray


class Runner:
    """Reads `weights` and `scaling` in place, so that writing to those arrays changes what it does.

    PyTorch is imported only if the graph is not `compiled`, or cannot be. `cores` is how many an engine may use.
    """

    def __init__(
        self,
        network: Network,
        weights: np.ndarray,
        scaling: Scaling,
        compiled: bool = True,
        device: str = "cpu",
        cores: int = 1,
    ) -> None:
        self.network, self.scaling, self.device, self._compiled = network, scaling, device, compiled
        architecture = network.architecture
        graph = network.compiled_graph() if compiled and device == "cpu" else None
        self.engine: Engine = CompiledEngine(graph or network.graph, weights, cores)
        self.scorer = self.engine  # Distributions hold none of the user's code, and are quicker compiled.
        self._lowered = network.lowered if graph or network.graph.compiles else None
        shared = self._lowered.shared if self._lowered else {}
        self._shared = [
            (n, x, np.zeros(_shared_values.newest(x).size, np.float32)) for n, x in shared.items()
        ]
        self._statistics = network.flat_statistics().astype(np.float32)
        self._follow(self.engine if graph else self._on_pytorch())
        self.coefficients = np.zeros(len(COEFFICIENTS), np.float32)
        self._views: weakref.WeakKeyDictionary[Batch, _Views] = weakref.WeakKeyDictionary()
        self.in_parts = architecture.interface.dependent_parts
        """Whether its later outputs depend on the earlier choices, so that one pass cannot act."""
        self._distribution = DISTRIBUTIONS.index(architecture.distribution)

        def log_prob(outputs: str) -> Value:
            actions = load("actions", architecture.interface.actions.width)
            return policy_of(architecture, load(outputs, architecture.outputs)).log_prob(actions)

        self._scoring, self._rescoring = (
            ((f"{kind}log_probs", log_prob(f"{kind}outputs")),) for kind in ("", "predicted_")
        )

    @property
    def is_compiled(self) -> bool:
        return self.engine is self.scorer

    def resized(self, capacities: Sequence[int]) -> "Runner":
        """Return a runner on the same weights and a copy of the scaling, with room for so many items in each list."""
        network = self.network.resized(self.network.architecture.interface.resized(capacities))
        scaling = network.new_scaling(self.scaling.normalise)
        scaling.restore(self.scaling.to_saved())
        return Runner(network, self.scorer.weights, scaling, self._compiled, self.device)

    def recheck(self) -> None:
        """Go over to PyTorch if the user's code no longer does what its graph does."""
        if self._lowered and self._lowered.check() and self.is_compiled:
            engine = self._on_pytorch()
            engine.optimizer = self.engine.optimizer
            self._follow(engine)

    def _on_pytorch(self) -> Engine:
        from sounder._compiler.engines.pytorch.engine import PyTorchEngine
        from sounder._models.torch_module import NetworkModule

        bind = functools.partial(NetworkModule, self.network, scaling=self.scaling)
        return PyTorchEngine(self.network.graph, self.scorer.weights, bind, self.device)

    def _follow(self, engine: Engine) -> None:
        self.engine, self.graph = engine, engine.graph
        outputs, values, states = (self.graph.outputs[name] for name in ("outputs", "values", "states"))
        self._part_by_part: PartByPart | None = None
        self._valuing = (("values", values),)
        self._acting = ("outputs", outputs), *self._valuing, ("next_states", states)
        self._thinking = ("outputs", outputs), ("next_states", states)
        self._predicting = (
            ("predicted_outputs", outputs),
            ("predicted_values", values),
            ("predicted_states", states),
        )

    def shared_arguments(self) -> dict[str, np.ndarray]:
        """Those that are the same for every step. Each call brings the shared values in them up to date."""
        self._read_shared_values()
        shared = {"mean": self.scaling.mean, "scale": self.scaling.scale, "limit": self.scaling.limit}
        shared |= dict(zip(COEFFICIENTS, self.coefficients[:, None], strict=True))
        if self._statistics.size:
            shared[STATISTICS] = self._statistics
        return shared | {SHARED + name: numbers for name, _, numbers in self._shared}

    def arguments(self, batch: Batch) -> Arguments:
        return self._of(batch).arguments

    def choices(self, batch: Batch) -> Choices:
        return self._of(batch).choices

    def task(self, batch: Batch, acting: bool) -> np.ndarray:
        """For a kernel to play the forward pass of `act`, or else of `value`. Only while it `is_compiled`."""
        assert isinstance(self.engine, CompiledEngine)
        return self.engine.task(self._acting if acting else self._valuing, self.arguments(batch))

    def thinking_task(self, batch: Batch) -> np.ndarray:
        """Return what a kernel plays to `think`. Only while it `is_compiled`."""
        assert isinstance(self.engine, CompiledEngine)
        return self.engine.task(self._thinking, self.arguments(batch))

    def act(
        self,
        batch: Batch,
        t: int,
        streams: np.ndarray,
        epsilon: float,
        env_actions: np.ndarray,
        legal_after: LegalAfter | None = None,
    ) -> int:
        """Fill step `t`'s outputs, values, actions and next memory. Returns a row that cannot act, or -1.

        `legal_after` narrows the mask of each later part of an action, once the earlier ones are chosen.
        """
        if legal_after or self.in_parts:
            return self.act_in_parts(batch, t, None, streams, epsilon, env_actions, legal_after)
        arguments, choices, rows, _ = self._of(batch)
        self.engine.forward(self._acting, arguments, rows[t])
        return choose.unchecked(choices, t, streams, epsilon, env_actions)

    def act_in_parts(
        self,
        batch: Batch,
        t: int,
        columns: np.ndarray | None,
        streams: np.ndarray,
        epsilon: float,
        env_actions: np.ndarray,
        legal_after: LegalAfter | None,
    ) -> int:
        """Do as `act` does, a part at a time: for all columns or, without their values, for some."""
        if self._part_by_part is None:
            self._part_by_part = PartByPart(self.network.architecture.interface, self.engine, self.scorer)
        return self._part_by_part.act(
            batch, self._of(batch)[:2], t, columns, (streams, epsilon), env_actions, legal_after
        )

    def think(self, batch: Batch, rows: np.ndarray) -> None:
        """Fill the outputs and the next memory of some rows only."""
        self.engine.forward(self._thinking, self.arguments(batch), rows)

    def assess(self, batch: Batch, rows: np.ndarray) -> None:
        """Fill the outputs, the values and the next memory of some rows only."""
        self.engine.forward(self._acting, self.arguments(batch), rows)

    def value(self, batch: Batch, t: int) -> np.ndarray:
        """Fill and return row `t` of the batch's values, without advancing memory."""
        views = self._of(batch)
        self.engine.forward(self._valuing, views.arguments, views.rows[t])
        return batch.values[t]

    def score(self, batch: Batch) -> None:
        """Fill the log-probabilities of the batch's actions, under its outputs."""
        views = self._of(batch)
        self.scorer.forward(self._scoring, views.arguments, views.steps)

    def predict(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The log-probabilities and values that the present weights give."""
        arguments, _, _, steps = self._of(batch)
        whole = with_last_actions(arguments) if self.in_parts else arguments
        self.engine.forward(self._predicting, whole, *self._all_rows(batch))
        self.scorer.forward(self._rescoring, arguments, steps)
        log_probs, values = (arguments.arrays[f"predicted_{name}"] for name in ("log_probs", "values"))
        return log_probs.reshape(-1, batch.envs).copy(), values.reshape(-1, batch.envs).copy()

    def head(self, batch: Batch, name: str, t: int | None = None) -> np.ndarray:
        """Return what a further head gives: for row `t`, or else for all of them in turn."""
        (arguments, _, rows, _), value = self._of(batch), self.graph.outputs[HEAD + name]
        assert isinstance(arguments.arrays, dict)
        table = arguments.arrays.setdefault(HEAD + name, np.empty((batch.rows.size, value.width), np.float32))
        found, outputs = table.reshape(field_shape(batch.rows.shape, value.width)), ((HEAD + name, value),)
        if t is not None:
            self.engine.forward(outputs, arguments, rows[t])
            return found[t]
        self.engine.forward((*outputs, self._predicting[-1]), arguments, *self._all_rows(batch))
        return found.copy()

    def _all_rows(self, batch: Batch) -> tuple[np.ndarray, int]:
        return (batch.rows[0], batch.steps + 1) if self.network.state else (batch.rows.ravel(), 1)

    def _read_shared_values(self) -> None:
        for _, value, numbers in self._shared:
            numbers[:] = value.get().ravel()
        if self._statistics.size:
            self._statistics[:] = self.scaling.block[STATISTICS]

    def _of(self, batch: Batch) -> _Views:
        if self._shared or self.network.statistics:
            self._read_shared_values()
        if (views := self._views.get(batch)) is None:
            layout = batch.interface.actions
            tables = {name: as_table(array) for name, array in batch.block.arrays.items()}
            tables |= {
                f"predicted_{name}": np.empty_like(tables[name])
                for name in ("outputs", "values", "log_probs", "states")
            }
            tables["next_states"] = tables["states"][batch.envs :]
            shared = self.shared_arguments()
            arrays = (tables[name] for name in ("features", "masks", "outputs", "actions"))
            choices = Choices(layout.sizes, layout.bounds, self._distribution, *arrays, batch.valid.ravel())  # type: ignore[call-arg]
            views = _Views(
                Arguments(tables | shared, batch.envs), choices, list(batch.rows), batch.rows[:-1].ravel()
            )
            self._views[batch] = views
        return views
