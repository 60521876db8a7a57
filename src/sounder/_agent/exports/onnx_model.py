"""A step as an ONNX model, in which a value is `[batch, width]` and a constant is `[1, width]`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from sounder._agent.exports.plain import numbers
from sounder._agent.exports.ports import Port
from sounder._agent.exports.printer import PRODUCER, Printer
from sounder._agent.exports.step import ActStep
from sounder._compiler.operations.convolution import Window
from sounder._compiler.sizes import Size, size_of, terms_of
from sounder._compiler.values import WHOLE_IN_FLOAT32, Value
from sounder._version import __version__

OPSET = 18


def _axes(port: Port) -> list[str | int]:
    """Return a port's shape. Its lists may be padded to any length, which has a name."""
    padded = [port.count.name.replace("count", "length", 1)] if port.count else []
    return ["batch", *padded, *port.shape]


def _declared(port: Port) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(port.dtype)
    return helper.make_tensor_value_info(port.name, kind, _axes(port))


class OnnxPrinter(Printer):
    """`own` gives the model of the user's module, and is called only if the graph has that untraced."""

    PRIMITIVES: ClassVar = {
        **{"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "negate": "Neg", "where": "Where"},
        **{"<": "Less", "<=": "LessOrEqual", ">": "Greater", "==": "Equal", "!=": "Not"},
        **{"maximum": "Max", "minimum": "Min", "clamp": "Min", "fmod": "Mod"},
        **{name: name.title() for name in ("abs", "sqrt", "floor", "round", "sin", "cos", "pow", "exp")},
        **{name: name.title() for name in ("log", "atan", "erf", "relu", "tanh", "sigmoid")},
    }

    def __init__(self, step: ActStep, own: Callable[[], onnx.ModelProto]) -> None:
        super().__init__(step)
        self._own = own
        graph = helper.make_graph(
            [], "policy", [*map(_declared, step.inputs)], [*map(_declared, step.outputs)]
        )
        self._model = helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name=PRODUCER,
            producer_version=__version__,
        )
        if step.legend:
            self._model.doc_string = "\n".join(step.legend)
        self._graph = self._model.graph
        self._far: list[str] = []
        """A flag for each array of indices, which is set if float32 cannot hold them."""
        self._sizes: dict[Any, str] = {
            each.size: self._node("Max", self._length(each.arrays[0]), self._array([1]))
            for each in step.lists
        }

    def model(self) -> bytes:
        self.walk()
        guards = [self._guard(*fault) for fault in self._faults()]
        for port in self.step.outputs:
            x = self._node("Sum", self.of(port.value), *guards) if guards else self.of(port.value)
            x = self._converted(x, np.dtype(np.float32), port, port.dtype)
            self._graph.node.append(helper.make_node("Identity", [self._shaped(x, *port.shape)], [port.name]))
        return self._model.SerializeToString()

    def manual(self) -> list[str]:
        return [
            f"{side:<7}{port.name}: {port.dtype} [{', '.join(map(str, _axes(port)))}]"
            for side, ports in (("input", self.step.inputs), ("output", self.step.outputs))
            for port in ports
        ] + [*self.step.legend]

    def _faults(self) -> Iterator[tuple[str, str]]:
        """Yield what `Agent.act` refuses, each with an array that is all zeros unless it has happened."""
        step = self.step
        read = {
            port: self.printed.get(port.value) or self.read(port) for port in step.inputs if port.is_checked
        }

        def of_items(port: Port, x: str) -> str:
            """Return `[batch, item, element]` with zeros for absent items, if the port is a list's."""
            if not port.count:
                return x
            present = self._node("Less", self._cast(self._range(port.size), np.float32), read[port.count])
            return self._node("Where", self._shaped(present, port.size, 1), x, self.number(0))

        def outside(x: str, first: str, last: str) -> str:
            return self._node("Sub", x, self.primitive("clamp", x, first, last))

        rows = {
            port: self._shaped(x, port.size, port.elements) if port.count else x for port, x in read.items()
        }
        for port, x in rows.items():
            if port.count:
                length = self._cast(self._length(port), np.float32)
                problem = f"{port.count.name} is negative or exceeds the length of {port.name}"
                yield problem, outside(read[port.count], self.number(0), length)
            if port.options:
                origin = port.conversion.origin if port.conversion else 0
                first, last = (self._array(end - origin, np.float32) for end in port.options)
                yield f"{port.name} is outside its space", of_items(port, outside(x, first, last))
            elif port.nodes:
                last = self._shaped(self._node("Sub", read[port.nodes], self.number(1)), 1, 1)
                yield f"{port.name} names no node", of_items(port, outside(x, self.number(0), last))
            elif port.dtype.kind == "f":
                if port is step.reward and step.state:
                    begun = self._node("Slice", read[step.state], *(self._array([n]) for n in (0, 1, 1)))
                    x = self._node("Where", self._cast(begun, bool), x, self.number(0))
                yield f"{port.name} is not finite", of_items(port, self._node("Sub", x, x))
        for each in step.lists:
            for items in each.refused:
                is_that = self._node("Equal", read[each.count], self.number(items))
                yield (
                    f"the network cannot take a {each.count.name} of {items}",
                    self._cast(is_that, np.float32),
                )
        if step.masks:
            flags = [self._shaped(of_items(port, rows[port]), port.value.width) for port in step.masks]
            most = self._node("ReduceMax", self._node("Concat", *flags, axis=1), self._array([1]))
            fault = self._cast(self._node("LessOrEqual", most, self.number(0)), np.float32)
            if len(counts := [read[port.count] for port in step.masks if port.count]) == len(step.masks):
                fault = self._node("Mul", fault, self._node("Sum", *counts))  # Empty lists leave no choice.
            yield "the mask allows no action", fault
        if self._far:
            yield (
                "the lists are too long for this network",
                self._cast(self._combined("Or", self._far), np.float32),
            )

    def _guard(self, problem: str, fault: str) -> str:
        """Return a zero. ONNX has no assertion, but an index out of range is an error that names its node."""
        index = self._cast(self._cast(self._node("ReduceL1", fault, keepdims=0), bool), np.int64)
        return self._node("Gather", self._array([0], np.float32), index, name=f"Cannot act: {problem}")

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self._graph.node.append(helper.make_node(kind, inputs, [name := self.fresh()], **attributes))
        return name

    def _array(self, array: Any, dtype: Any = np.int64) -> str:
        self._graph.initializer.append(
            numpy_helper.from_array(np.asarray(array, dtype), name := self.fresh())
        )
        return name

    def _length(self, port: Port) -> str:
        """Return the length to which the user has padded a list."""
        return self._node("Shape", port.name, start=1, end=2)

    def _integers(self, *sizes: Any) -> str:
        """Return a vector of integers and `Size`s."""
        if not any(isinstance(size, Size) for size in sizes):
            return self._array(sizes)
        if len(sizes) > 1:
            return self._node("Concat", *map(self._integers, sizes), axis=0)
        if sizes[0] not in self._sizes:
            terms = (
                self._combined("Mul", [self._array([factor]), *(self._sizes[size_of(n)] for n in lists)])
                for lists, factor in terms_of(sizes[0])
            )
            self._sizes[sizes[0]] = self._combined("Add", list(terms))
        return self._sizes[sizes[0]]

    def _combined(self, kind: str, operands: list[str]) -> str:
        return functools.reduce(functools.partial(self._node, kind), operands)

    def _range(self, size: Any) -> str:
        stop = self._node("Squeeze", self._integers(size))
        return self._node("Range", self._array(0), stop, self._array(1))

    def _shaped(self, x: str, *shape: Any) -> str:
        return self._node("Reshape", x, self._integers(-1, *shape))

    def _cast(self, x: str, dtype: Any) -> str:
        return self._node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _converted(self, x: str, dtype: np.dtype, port: Port, wanted: np.dtype) -> str:
        if port.conversion:
            formula, origin, others = port.conversion
            arrays = (self._array(array, np.float64) for array in (origin, *others))
            return self._cast(self.spell(formula, self._cast(x, np.float64), *arrays), wanted)
        return x if dtype == wanted else self._cast(x, wanted)

    def _repeated(self, x: str, *shape: int) -> str:
        """Broadcast against `[batch, *shape]`."""
        batch = self._node("Shape", self.step.inputs[0].name, end=1)
        return self._node("Expand", x, self._node("Concat", batch, self._integers(*shape), axis=0))

    def _each_of_a_run(self, index: Value, run: int) -> str:
        return self._repeated(self._shaped(self._cast(self.of(index), np.int64), index.width, 1), 1, run)

    def primitive(self, name: str, *codes: str) -> str:
        if name == "where":
            codes = codes[1], codes[0], codes[2]
        elif name == "!=":
            codes = (self._node("Equal", *codes),)
        elif name == "clamp":
            codes = self._node("Max", *codes[:2]), codes[2]
        elif name == "fmod":
            return self._node(self.PRIMITIVES[name], *codes, fmod=1)
        return self._node(self.PRIMITIVES[name], *codes)

    def number(self, number: float) -> str:
        return self._array(number, np.float32)

    def read(self, port: Port) -> str:
        if not port.count:
            x = port.name if len(port.shape) == 1 else self._shaped(port.name, port.value.width)
            return self._converted(x, port.dtype, port, np.dtype(np.float32))
        dtype = np.dtype(np.float64 if port.conversion else np.float32)
        missing = self._node("Sub", self._integers(port.size), self._length(port))
        pads = self._node("Concat", self._array([0]), missing, axis=0)
        x = self._node("Pad", self._cast(port.name, dtype), pads, "", self._array([1]))
        x = self._converted(self._shaped(x, port.elements), dtype, port, np.dtype(np.float32))
        return self._shaped(x, port.value.width)

    def constant(self, x: Value) -> str:
        return self._array(numbers(x)[None], np.float32)

    def for_each_step(self, y: Value, x: Value) -> str:
        return self._repeated(self.of(x), 1)

    def indices(self, y: Value, offset: Any, *axes: Any) -> str:
        places = self._integers(offset)
        for count, stride in zip(axes[::2], axes[1::2], strict=True):
            if count != 1:
                steps = self._node("Mul", self._range(count), self._integers(stride))
                places = self._node("Add", self._shaped(places, 1), steps)
        places = self._cast(self._shaped(places, y.width), np.float32)
        farthest = self._node("ReduceMax", self._node("Abs", places))
        self._far.append(self._node("GreaterOrEqual", farthest, self.number(WHOLE_IN_FLOAT32)))
        return self._repeated(places, 1)

    def columns(self, y: Value, x: Value, offset: int, width: int) -> str:
        return self._node("Slice", self.of(x), *map(self._integers, (offset, offset + width, 1)))

    def join(self, y: Value, *parts: Value) -> str:
        return self._node("Concat", *map(self.of, parts), axis=1)

    def take(self, y: Value, x: Value, index: Value, run: int) -> str:
        if not x.per_step:
            table = self._array(numbers(x).reshape(-1, run), np.float32)
            return self._shaped(self._node("Gather", table, self._cast(self.of(index), np.int64)), y.width)
        runs = self._shaped(self.of(x), x.width // run, run)
        if index.per_step:
            return self._shaped(
                self._node("GatherElements", runs, self._each_of_a_run(index, run), axis=1), y.width
            )
        return self._shaped(
            self._node("Gather", runs, self._array(numbers(index), np.int32), axis=1), y.width
        )

    def put(self, y: Value, x: Value, index: Value, run: int, width: int) -> str:
        zeros = self._repeated(self.number(0), width // run, run)
        runs = self._shaped(self.of(x), index.width, run)
        places = self._each_of_a_run(index, run)
        return self._shaped(
            self._node("ScatterElements", zeros, places, runs, axis=1, reduction="add"), width
        )

    def transpose(self, y: Value, x: Value, height: int, width: int) -> str:
        matrices = self._shaped(self.of(x), height, width)
        return self._shaped(self._node("Transpose", matrices, perm=[0, 2, 1]), y.width)

    def _reduced(self, kind: str, y: Value, x: Value, size: int) -> str:
        return self._node(kind, self._shaped(self.of(x), y.width, size), self._array([2]), keepdims=0)

    def add_up(self, y: Value, x: Value, size: int) -> str:
        return self._reduced("ReduceSum", y, x, size)

    def largest(self, y: Value, x: Value, size: int) -> str:
        return self._reduced("ReduceMax", y, x, size)

    def spread(self, y: Value, x: Value, size: int) -> str:
        return self._shaped(
            self._node("Expand", self._shaped(self.of(x), 1), self._integers(1, size)), y.width
        )

    def linear(self, y: Value, x: Value, w: Value, start: Value, depth: int, width: int) -> str:
        def rows(value: Value, size: int) -> str:
            return self.of(value) if value.width == size else self._shaped(self.of(value), size)

        weights = self._array(numbers(w).reshape(depth, width), np.float32)
        product = self._node("Gemm", rows(x, depth), weights, *[rows(start, width)] if start.width else [])
        return product if y.width == width else self._shaped(product, y.width)

    def matmul(self, y: Value, a: Value, b: Value, height: int, depth: int, width: int) -> str:
        left, right = self._shaped(self.of(a), height, depth), self._shaped(self.of(b), depth, width)
        return self._shaped(self._node("MatMul", left, right), y.width)

    def convolution(self, y: Value, x: Value, w: Value, bias: Value, window: Window) -> str:
        frames = self._node("Transpose", self._shaped(self.of(x), *window[:3]), perm=[0, 3, 1, 2])
        filters = numbers(w).reshape(window.kernel_height, window.kernel_width, window.channels, -1)
        arrays = [filters.transpose(3, 2, 0, 1), *([numbers(bias)] if bias.width else [])]
        planes = self._node(
            "Conv", frames, *(self._array(a, np.float32) for a in arrays), strides=window[-2:]
        )
        return self._shaped(self._node("Transpose", planes, perm=[0, 2, 3, 1]), y.width)

    def call_module(self, y: Value, *arguments: Any) -> str:
        own = compose.add_prefix(self._own(), "own/")
        for x, given in zip(y.inputs, own.graph.input, strict=True):
            self._graph.node.append(helper.make_node("Identity", [self.of(x)], [given.name]))
        self._graph.node.extend(own.graph.node)
        self._graph.initializer.extend(own.graph.initializer)
        self._model.functions.extend(own.functions)
        self._model.opset_import.extend(opset for opset in own.opset_import if opset.domain)
        self._model.ir_version = own.ir_version
        return own.graph.output[0].name
