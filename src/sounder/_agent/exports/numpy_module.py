"""A step as a Python module that needs only NumPy, in which a value is a vector."""

import base64
import inspect
import json
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from sounder._agent.exports import numpy_parts
from sounder._agent.exports.lists import ListPorts
from sounder._agent.exports.plain import numbers
from sounder._agent.exports.ports import Port
from sounder._agent.exports.printer import INFIX, MARK, Printer
from sounder._agent.exports.step import ActStep
from sounder._compiler.operations.convolution import Window
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._specs import structure, text
from sounder._specs.lists import Collection
from sounder._version import __version__

_LINE = 100
_MODULE = '''\
"""{mark} {version}. It needs only NumPy."""

from __future__ import annotations

import base64

import numpy as np


class Policy:
    """Follows one episode at a time: call `reset` before each."""

{ports}

    def __init__(self):
        self.reset()

    def reset(self):
        self.state = np.zeros({state}, np.float32)

    def act(self, observation, *, mask=None, reward=None):
        """A member of the action space. `mask` has a flag for each option, and `reward` is the last one."""
{act}


{step}'''


def _key(key: Any) -> Any:
    """Return it as a saved agent has it, in types whose `ascii` is a literal."""
    return structure.build_key(json.loads(json.dumps(structure.describe_key(key))))


def _block(lines: list[str], depth: int) -> str:
    return "\n".join(" " * 4 * depth + line for line in lines)


class NumpyPrinter(Printer):
    PRIMITIVES: ClassVar = {
        **INFIX,
        **{
            name: f"np.{name}({{}})" for name in ("abs", "sqrt", "floor", "sin", "cos", "exp", "log", "log1p")
        },
        **{"tanh": "np.tanh({})", "atan": "np.arctan({})", "round": "np.rint({})", "pow": "np.power({}, {})"},
        **{"maximum": "np.maximum({}, {})", "minimum": "np.minimum({}, {})", "relu": "np.maximum({}, 0)"},
        **{"where": "np.where({1}, {0}, {2})", "clamp": "np.minimum(np.maximum({}, {}), {})"},
        "fmod": "np.fmod({}, {})",
    }

    def __init__(self, step: ActStep) -> None:
        super().__init__(step)
        self._lines: list[str] = []
        self._arrays: list[str] = []
        self._borrowed: dict[Any, None] = {}
        self._given = {port: self.fresh("x") for port in step.inputs}

    def module(self, architecture: Architecture) -> str:
        step, act = self.step, self._act(architecture)
        return _MODULE.format(
            mark=MARK,
            version=__version__,
            ports=_block([f"# {line}" for line in self.manual()], 1),
            state=step.state.value.width if step.state else 0,
            act=_block(act, 2),
            step=self.function(),
        )

    def manual(self) -> list[str]:
        return [
            f"{side:<7}{ascii(port.name)[1:-1]}: {port.dtype} [{ascii(port.axes)[1:-1]}]"
            for side, ports in (("input", self.step.inputs), ("output", self.step.actions))
            for port in ports
            if port is not self.step.state and port not in (each.count for each in self.step.lists)
        ] + [*self.step.legend]

    def function(self) -> str:
        """`step`, from the elements of each input to those of each output, and what it uses."""
        for each in self.step.lists:
            self._lines.append(f"n{each.layout.number} = max(int({self._given[each.count]}[0]), 1)")
        self.walk()
        results = [self._converted(self.of(port.value), port, port.dtype) for port in self.step.outputs]
        body = _block([*self._lines, f"return {', '.join(results)},"], 1)
        step = f'@np.errstate(all="ignore")\ndef step({", ".join(self._given.values())}):\n{body}\n'
        return "\n\n".join([step, *map(inspect.getsource, self._borrowed), *self._arrays])

    def _act(self, architecture: Architecture) -> list[str]:
        step, interface, given = self.step, architecture.interface, self._given
        self._borrowed |= dict.fromkeys((structure.at, numpy_parts.checked))
        lines = []
        if not step.mask_inputs:
            lines += ["if mask is not None:", '    raise ValueError("This policy takes no mask=.")']
        for port, leaf in zip(step.observations, architecture.visible, strict=True):
            x, name = given[port], ascii(port.name)
            lines.append(
                f"{x} = {self._call(numpy_parts.observed, name, 'observation', ascii(_key(leaf.path)))}"
            )
            if leaf.text:
                self._borrowed[text] = None
                lines.append(f"{x} = hashed_words({x}) if isinstance({x}, str) else {x}")
            lines.append(f"{x} = checked({name}, {x}, {port.shape})")
            lines += self._requirements(port)
        lists = {each.layout.number: each for each in step.lists}
        for collection in interface.observations.collections:
            if collection.lists[0].number in lists:
                lines += self._collection(collection, [lists[each.number] for each in collection.lists])
        if step.mask_parts:
            joined = f"np.concatenate([{', '.join(given[port] for port in step.mask_parts)}])"
            lines.append(self._call(numpy_parts.legal_options, joined, interface.actions.logits, False))
        if step.mask_inputs:
            widths = [
                f"{given[port.count]}[0]" if port.count else str(port.elements) for port in step.mask_inputs
            ]
            flags = self._call(
                numpy_parts.legal_options, "mask", " + ".join(widths), interface.masks_optional
            )
            if len(widths) > 1:
                flags = f"np.split({flags}, np.cumsum([{', '.join(widths[:-1])}]))"
            lines.append(f"{', '.join(given[port] for port in step.mask_inputs)} = {flags}")
        if step.state:
            lines.append(f"{given[step.state]} = self.state")
        if step.reward:
            lines.append(
                f"{given[step.reward]} = {self._call(numpy_parts.last_reward, 'reward', 'self.state')}"
            )
        lines.append(f"results = step({', '.join(given.values())})")
        if step.state:
            lines.append("self.state = results[-1]")
        parts = (
            f"results[{n}][0]" if isinstance(leaf, spaces.Discrete) else f"results[{n}].reshape({port.shape})"
            for n, (port, (leaf, _)) in enumerate(zip(step.actions, interface.actions.leaves, strict=True))
        )
        action = structure.assemble(
            interface.actions.space,
            parts,
            dicts=lambda pairs: "{" + ", ".join(f"{_key(key)!a}: {part}" for key, part in pairs) + "}",
            tuples=lambda parts: "(" + "".join(f"{part}, " for part in parts).rstrip() + ")",
        )
        return [*lines, f"return {action}"]

    def _requirements(self, port: Port) -> list[str]:
        """Return the lines that refuse finite numbers which are outside a port's space."""
        x, name = self._given[port], ascii(port.name)
        if port.options:
            ends = (self._array(end, "<i8") for end in port.options)
            return [self._call(numpy_parts.require_options, name, x, *ends)]
        if port.nodes:
            return [self._call(numpy_parts.require_options, name, x, 0, f"{self._given[port.nodes]}[0] - 1")]
        return [self._call(numpy_parts.require_pixels, name, x)] if port.is_pixels else []

    def _collection(self, collection: Collection, lists: list[ListPorts]) -> list[str]:
        """Return the lines that read a sequence or a graph into the inputs of its lists."""
        name = ascii(collection.name)
        whole = self._call(numpy_parts.observed, name, "observation", ascii(_key(collection.path)))
        if collection.is_graph:
            has_edge_space = collection.space.edge_space is not None
            lines = [
                f"items, edges, links = {self._call(numpy_parts.graph_parts, name, whole, has_edge_space)}"
            ]
        else:
            lines = [f"items = {whole}"]
        for each, source in zip(lists, ("items", "edges"), strict=False):
            count, layout = self._given[each.count], each.layout
            stacked = layout.stacked and isinstance(layout.space, spaces.Tuple)
            parts = [(source, leaf.path, leaf.text) for leaf in layout.leaves] + [("links", (), False)]
            for port, (given, path, is_text) in zip(each.arrays, parts, strict=False):
                x, name = self._given[port], ascii(port.name)
                lines.append(
                    f"{x} = {self._call(numpy_parts.of_each_item, name, given, ascii(_key(path)), stacked)}"
                )
                if is_text:
                    self._borrowed[text] = None
                    lines.append(f"{x} = [hashed_words(x) if isinstance(x, str) else x for x in {x}]")
                if port is each.arrays[0]:
                    lines.append(f"{count} = np.array([len({x})])")
                lines.append(
                    f"{x} = {self._call(numpy_parts.checked_items, name, x, f'{count}[0]', port.shape)}"
                )
                lines += self._requirements(port)
            if each.refused:
                problem = ascii(f"{layout.name} has too few items for this network.")
                lines += [f"if {count}[0] in {each.refused}:", f"    raise ValueError({problem})"]
        return lines

    def _call(self, function: Callable[..., Any], *arguments: Any) -> str:
        self._borrowed[function] = None
        return f"{function.__name__}({', '.join(map(str, arguments))})"

    def _let(self, expression: str) -> str:
        self._lines.append(f"{(name := self.fresh())} = {expression}")
        return name

    def _array(self, array: np.ndarray, dtype: str) -> str:
        data = base64.b64encode(array.astype(dtype).tobytes()).decode()
        lines = "\n".join(data[n : n + _LINE] for n in range(0, len(data), _LINE))
        call = self._call(numpy_parts.decoded, f'"{dtype}"', f'"""\n{lines}"""')
        self._arrays.append(f"{(name := self.fresh('C'))} = {call}\n")
        return name

    def _converted(self, x: str, port: Port, dtype: np.dtype) -> str:
        if port.conversion:
            formula, origin, others = port.conversion
            x = self.spell(formula, x, *(self._array(array, "<f8") for array in (origin, *others)))
        return self._let(f'{x}.astype("{dtype.name}")')

    def _indices(self, index: Value) -> str:
        return f"{self.of(index)}.astype(np.intp)" if index.per_step else self._array(numbers(index), "<i4")

    def primitive(self, name: str, *codes: str) -> str:
        return self._let(self.PRIMITIVES[name].format(*codes))

    def number(self, number: float) -> str:
        return f"np.float32({number if np.isfinite(number) else repr(str(number))})"

    def read(self, port: Port) -> str:
        if not port.count:
            return self._converted(self._given[port], port, np.dtype(np.float32))
        items = self._let(f"np.resize({self._given[port]}, ({port.size}, {port.elements}))")
        return self._let(f"{self._converted(items, port, np.dtype(np.float32))}.ravel()")

    def constant(self, x: Value) -> str:
        return self._array(numbers(x), "<f4")

    def for_each_step(self, y: Value, x: Value) -> str:
        return self.of(x)

    def indices(self, y: Value, *settings: Any) -> str:
        return self._let(self._call(numpy_parts.places, *settings))

    def columns(self, y: Value, x: Value, offset: int, width: int) -> str:
        return self._let(f"{self.of(x)}[{offset} : {offset + width}]")

    def join(self, y: Value, *parts: Value) -> str:
        return self._let(f"np.concatenate([{', '.join(map(self.of, parts))}])")

    def take(self, y: Value, x: Value, index: Value, run: int) -> str:
        return self._let(f"{self.of(x)}.reshape(-1, {run}).take({self._indices(index)}, 0).ravel()")

    def put(self, y: Value, x: Value, index: Value, run: int, width: int) -> str:
        runs = f"{self.of(x)}.reshape(-1, {run})"
        return self._let(
            f"{self._call(numpy_parts.put_runs, runs, self._indices(index), width // run)}.ravel()"
        )

    def transpose(self, y: Value, x: Value, height: int, width: int) -> str:
        return self._let(f"{self.of(x)}.reshape(-1, {height}, {width}).swapaxes(1, 2).ravel()")

    def add_up(self, y: Value, x: Value, size: int) -> str:
        return self._let(f"{self.of(x)}.reshape(-1, {size}).sum(1)")

    def largest(self, y: Value, x: Value, size: int) -> str:
        return self._let(f"{self.of(x)}.reshape(-1, {size}).max(1)")

    def spread(self, y: Value, x: Value, size: int) -> str:
        return self._let(f"{self.of(x)}.repeat({size})")

    def _affine(self, rows: str, w: Value, start: Value, width: int) -> str:
        plus = f" + {self.of(start)}.reshape(-1, {width})" if start.width else ""
        return self._let(f"({rows} @ {self.of(w)}.reshape(-1, {width}){plus}).ravel()")

    def linear(self, y: Value, x: Value, w: Value, start: Value, depth: int, width: int) -> str:
        return self._affine(f"{self.of(x)}.reshape(-1, {depth})", w, start, width)

    def matmul(self, y: Value, a: Value, b: Value, height: int, depth: int, width: int) -> str:
        left = f"{self.of(a)}.reshape(-1, {height}, {depth})"
        right = f"{self.of(b)}.reshape(-1, {depth}, {width})"
        return self._let(f"({left} @ {right}).ravel()")

    def convolution(self, y: Value, x: Value, w: Value, bias: Value, window: Window) -> str:
        frame = f"{self.of(x)}.reshape({window.height}, {window.width}, -1)"
        return self._affine(self._call(numpy_parts.patches, frame, *window[-4:]), w, bias, window.filters)
