"""The compiled engine: it keeps a program for each thing that it is asked for, and runs it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._compiler.engines.compiled import programs
from sounder._compiler.engines.compiled.interpreter import play
from sounder._compiler.engines.compiled.program import Program, Tasks
from sounder._compiler.engines.compiled.threads import GATHER, PLAY, STEP, Threads
from sounder._compiler.engines.engine import Arguments, Engine, Outputs
from sounder._compiler.engines.optimizer import Optimizer
from sounder._compiler.graph import Graph
from sounder._compiler.layout import zeros
from sounder._compiler.objective import Objective
from sounder._compiler.values import Value
from sounder._kernels.optimizer import NO_OPTIMIZER

_COST_OF_A_CALL, _LEAST_COST_OF_A_STEP = 2_000_000_000, 30_000
"""Multiplications before a return to Python, because Ctrl-C is not noticed inside a kernel."""
_WORTH_WAKING = 20_000_000
"""Multiplications below which a call is over before a helper thread has done much."""
_ONLY_PLAY, _PLAY_AND_GATHER = np.array([PLAY]), np.array([PLAY, GATHER])
_TRAIN, _TRAIN_ON_SHARDS = np.array([PLAY | GATHER, STEP]), np.array([PLAY, GATHER, STEP])
_NO_SUMS = np.zeros(0)


class CompiledEngine(Engine):
    """How a minibatch is split, and so how its sums are rounded, depends on `cores` and never on a timing."""

    def __init__(self, graph: Graph, weights: np.ndarray, cores: int = 1) -> None:
        super().__init__(graph, weights)
        self._cores, self._threads = cores, Threads(cores)
        self._gradients = [zeros(len(weights))]
        """One for each shard. The first gets their sum."""
        self._programs: dict[Any, Program] = {}
        self._group: str | None = None
        """Outside which the gradient is zero."""

    @property
    def gradient(self) -> np.ndarray:
        return self._gradients[0]

    def forward(self, outputs: Outputs, arguments: Arguments, rows: np.ndarray, length: int = 1) -> None:
        key = self, outputs, length, len(rows)
        if (task := arguments.bound.get(key)) is None:
            if self._cores > 1:
                program = self._program(programs.forward_program, (outputs, length), _whole(rows))
                self._run(program, arguments, rows, _whole(rows), length, _NO_SUMS, shard_phases=_ONLY_PLAY)
                return
            task = arguments.bound[key] = self.task(outputs, arguments, length, len(rows))
        play.unchecked(task, rows, length, arguments.envs)

    def task(self, outputs: Outputs, arguments: Arguments, length: int = 1, sequences: int = 1) -> np.ndarray:
        """Return what `play` takes to do a `forward` on one thread. Only a reduction needs to know the `sequences`."""
        program = self._program(programs.forward_program, (outputs, length), np.array([0, sequences]))
        return self._tasks(program, (1,), arguments).rows[0]

    def differentiate(
        self, objective: Objective, arguments: Arguments, rows: np.ndarray, length: int, sums: np.ndarray
    ) -> int:
        edges = _whole(rows)
        program = self._program_of(objective, length, edges, sums)
        return self._run(program, arguments, rows, edges, length, sums)

    def curvature(
        self,
        divergence: Value,
        outputs: Value,
        group: str,
        arguments: Arguments,
        rows: np.ndarray,
        length: int,
    ) -> Callable[[np.ndarray], np.ndarray]:
        program = self._program(
            programs.curvature_program, (divergence, outputs, group, length), _whole(rows)
        )
        direction = zeros(len(self.weights))
        extended = Arguments({**arguments.arrays, programs.DIRECTION: direction}, arguments.envs)

        def product(vector: np.ndarray) -> np.ndarray:
            direction[:] = vector
            self._confine_gradient(group)
            self._run(program, extended, rows, _whole(rows), length, _NO_SUMS)
            return self.gradient.copy()

        return product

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
        if not isinstance(self.optimizer, Optimizer):
            return super().train(objective, arguments, rows, edges, length, sums, rate)
        program = self._program_of(objective, length, edges, sums)
        optimizer, count = self.optimizer, len(edges) - 1
        cost = len(rows) * length * max(program.cost, _LEAST_COST_OF_A_STEP)
        at_once = max(1, _COST_OF_A_CALL * count // max(1, cost))
        for first in range(0, count, at_once):
            cuts = edges[first : first + at_once + 1]
            self._run(program, arguments, rows, cuts, length, sums, _TRAIN, _TRAIN_ON_SHARDS, optimizer, rate)

    def _program(self, build: Callable[..., Program], key: tuple[Any, ...], edges: np.ndarray) -> Program:
        """Return the program for a `key` that ends with the sequences' length, with room for these minibatches."""
        program = self._programs.get(key)
        if program is None or program.most_steps is not None:
            steps = int(np.diff(edges).max(initial=0)) * key[-1]
            if program is None or steps > (program.most_steps or 0):
                program = self._programs[key] = build(self.graph, *key, steps)
        return program

    def _program_of(self, objective: Objective, length: int, edges: np.ndarray, sums: np.ndarray) -> Program:
        assert objective.extra is None and len(sums) == 2 + len(objective.reports)  # noqa: PT018
        program = self._program(programs.gradient_program, (objective, length), edges)
        self._confine_gradient(objective.group)
        return program

    def _confine_gradient(self, group: str | None) -> None:
        if group != self._group:
            self._group, self.gradient[:] = group, 0

    def _tasks(self, program: Program, shards: tuple[int, ...], arguments: Arguments) -> Tasks:
        if (tasks := arguments.bound.get((program, shards))) is None:
            self._gradients += [zeros(len(self.weights)) for _ in range(len(self._gradients), max(shards))]
            tasks = program.bind(shards, arguments.arrays, self.weights, self._gradients)
            arguments.bound[program, shards] = tasks
        return tasks

    def _run(
        self,
        program: Program,
        arguments: Arguments,
        rows: np.ndarray,
        edges: np.ndarray,
        length: int,
        sums: np.ndarray,
        phases: np.ndarray = _ONLY_PLAY,
        shard_phases: np.ndarray = _PLAY_AND_GATHER,
        optimizer: Optimizer | None = None,
        rate: float = 0.0,
    ) -> int:
        """`shard_phases` are for when some part is cut into shards."""
        sequences = int(edges[-1] - edges[0])
        state, uneven = (optimizer.state, optimizer.has_periods) if optimizer else (NO_OPTIMIZER, False)
        shards = program.shards(self._cores, sequences // (len(edges) - 1), length, uneven)
        tasks = self._tasks(program, shards, arguments)
        worth_waking = sequences * length * program.cost >= _WORTH_WAKING
        threads = min(self._threads.count, len(tasks.rows)) if worth_waking else 1
        phases = phases if len(tasks.rows) == len(shards) else shard_phases
        steps_taken = sum(state.counts.tolist())
        return self._threads.run(
            threads, steps_taken, *tasks, phases, rows, edges, length, arguments.envs, sums, state, rate
        )


def _whole(rows: np.ndarray) -> np.ndarray:
    return np.array([0, len(rows)])
