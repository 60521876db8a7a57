"""What the programs of one recording have in common, whatever their size of batch."""

import torch

from sounder._compiler.derivatives import gradients
from sounder._compiler.engines.compiled.program import Part, Program
from sounder._compiler.engines.compiled.tape import Tape
from sounder._compiler.layout import Layout, aligned, zeros
from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Value
from sounder._loops.descent import Descent
from sounder._loops.recording import Output, Recording
from sounder._loops.stepper import Stepper
from sounder._loops.tracer import BATCH


class Layouts:
    """The `gradient`, and then each of the `outputs` that has an offset, lie in the vector `shared`.

    The other outputs have a row for each sample, and a table each. They are the results, the writes and the faults.
    """

    def __init__(self, recording: Recording, descent: Descent | None) -> None:
        self.recording, traced = recording, recording.traced
        faults = Output(traced.faults, (traced.faults.width,), torch.float32)
        self.outputs = [*traced.results, *traced.writes.values(), faults]
        parameters = [traced.externals[n].value for n in traced.trained]
        self._placed: dict[int, Value] = {}
        self._size = 0
        slopes = [
            *map(self._place, gradients([(traced.loss, constant(1))], parameters) if traced.loss else [])
        ]
        end = self._size
        self.offsets = [None if BATCH in each.shape else self._place(each.value) for each in self.outputs]
        self.shared = zeros(self._size + 1)
        self.gradient = self.shared[:end]
        trained = [(recording.externals[n].tensor, at) for n, at in zip(traced.trained, slopes, strict=True)]
        self.stepper = Stepper(descent, self.gradient, trained) if descent else None
        self._tapes: dict[int, tuple[Tape, Program]] = {}

    def tape_for(self, size: int) -> tuple[Tape, Program]:
        """Return a tape, and the program that has its working memory. There is one for each power of four."""
        if (room := 4 ** (((size - 1).bit_length() + 1) // 2)) not in self._tapes:
            stored = tuple((f"output {n}", x.value) for n, x in enumerate(self.outputs) if BATCH in x.shape)
            tape = Tape(Layout(), 1, room, stored, self._placed, is_limit=True)
            self._tapes[room] = tape, Program([Part(tape, Layout().ranges(()))], counts_valid=True)
        return self._tapes[room]

    def _place(self, value: Value) -> int:
        offset, self._size = self._size, self._size + aligned(value.width)
        self._placed |= {offset: value} if value.width else {}
        return offset
