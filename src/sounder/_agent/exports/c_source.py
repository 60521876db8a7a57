"""A step as a C99 function, in which a value is a stretch of an array of floats."""

import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sounder._agent.exports.plain import numbers, operands
from sounder._agent.exports.ports import Port
from sounder._agent.exports.printer import INFIX, MARK, Printer
from sounder._agent.exports.step import ActStep
from sounder._compiler.operations.convolution import Window
from sounder._compiler.operations.elementwise import Elementwise, add, for_each_step, maximum
from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import columns
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.sizes import Size, evaluated
from sounder._compiler.values import WHOLE_IN_FLOAT32, Value
from sounder._version import __version__
from sounder.errors import ConfigError

_MOST_ON_THE_STACK = 16_384  # Floats.
_NUMBERS_A_LINE = 8
_COMPARISONS = ("<", "<=", ">", "==", "!=")
_SPECIAL = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}

_HEADER = """\
/* {mark} {version}. */
#ifndef {MACRO}_H_INCLUDED
#define {MACRO}_H_INCLUDED

/* Where each part begins, and its shape, whose last axis runs fastest:
{layout}
 */
#define {MACRO}_OBSERVATION_SIZE {observation}
#define {MACRO}_STATE_SIZE {state}
#define {MACRO}_ACTION_SIZE {action}
{capacities}
#ifdef __cplusplus
extern "C" {{
#endif

/* {memory}
 * {storage}
 * It returns 0. If an input is not finite or is outside its space, or the mask allows no action, it returns 1 and
 * leaves `state` and `action` as they were. */
int {prefix}_act(const float *observation, float *state, float *action);

#ifdef __cplusplus
}}
#endif

#endif
"""
_CAPACITIES = """
/* A list has room for so many items. Those beyond its count are not used, and take no time. A count above the
 * capacity, or a link to a node beyond the count, is outside its space. */
"""
_SOURCE = """\
/* {mark} {version}. */
#include <math.h>
#include <stdint.h>

#include "{header}"

#ifndef {MACRO}_STORAGE
#define {MACRO}_STORAGE{storage}
#endif

{definitions}
int {prefix}_act(const float *observation, float *state, float *action)
{{
    {MACRO}_STORAGE float work[{work}];
    (void)observation, (void)state, (void)work;
{body}
    return 0;
}}
"""
_PRODUCT = """\
/* y += x w. The loop over whole fours is apart, so that compilers vectorise it at -O2. */
static void add_product(float *restrict y, const float *x, const float *w, long depth, long width)
{
    const long deep = depth & ~3L, wide = width & ~3L;
    for (long k = 0; k < deep; k += 4) {
        const float a = x[k], b = x[k + 1], c = x[k + 2], d = x[k + 3];
        const float *p = w + k * width, *q = p + width, *r = q + width, *s = r + width;
        for (long j = 0; j < wide; j++) y[j] += (a * p[j] + b * q[j]) + (c * r[j] + d * s[j]);
        for (long j = wide; j < width; j++) y[j] += (a * p[j] + b * q[j]) + (c * r[j] + d * s[j]);
    }
    for (long k = deep; k < depth; k++)
        for (long j = 0; j < width; j++) y[j] += x[k] * w[k * width + j];
}
"""
_CHECKS = {
    "are_finite": """\
/* By the exponent's bits, since -ffast-math removes isfinite. */
static int are_finite(const float *x, long count)
{
    int finite = 1;
    for (long i = 0; i < count; i++) {
        const union { float number; uint32_t bits; } each = {x[i]};
        finite &= (each.bits & 0x7f800000) != 0x7f800000;
    }
    return finite;
}
""",
    "are_options": """\
static int are_options(const float *x, long count, const float *first, const float *last)
{
    for (long i = 0; i < count; i++)
        if (!(x[i] >= first[i] && x[i] <= last[i] && x[i] == floorf(x[i]))) return 0;
    return 1;
}
""",
    "are_below": """\
/* Whole numbers from 0 up to, but not including, `stop`. */
static int are_below(const float *x, long count, long stop)
{
    for (long i = 0; i < count; i++)
        if (!(x[i] >= 0 && x[i] < (float)stop && x[i] == floorf(x[i]))) return 0;
    return 1;
}
""",
    "are_pixels": """\
/* From 0 to 255, and not fractions from 0 to 1. */
static int are_pixels(const float *x, long count)
{
    int inside = 1, bright = 0, fractions = 0;
    for (long i = 0; i < count; i++) {
        inside &= (x[i] >= 0) & (x[i] <= 255);
        bright |= x[i] > 1;
        fractions |= (x[i] > 0) & (x[i] < 1);
    }
    return inside && (bright || !fractions);
}
""",
}


class Stretch(NamedTuple):
    array: str
    offset: int = 0

    def at(self, index: str = "") -> str:
        return (
            f"{self.array}[{self.offset} + {index}]"
            if self.offset and index
            else f"{self.array}[{index or self.offset}]"
        )

    def pointer(self, index: str = "") -> str:
        return f"&{self.at(index)}"


def prefix_for(stem: str) -> str:
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    return name if name[0].isalpha() else f"policy_{name.strip('_')}".rstrip("_")


def flat_inputs(step: ActStep) -> list[Port]:
    """The parts of C's `observation`."""
    return [port for port in step.inputs if port is not step.state]


def room_for(ports: Sequence[Port], capacities: Mapping[int, int]) -> int:
    """Return the floats that these ports take side by side."""
    return sum(evaluated(port.value.width, capacities) for port in ports)


def _times(name: str, size: Any) -> str:
    """Return the C for a product with an integer or a `Size`."""
    return f"{name} * ({size})" if isinstance(size, Size) else f"{name} * {size}"


def _element(run: str, length: Any) -> str:
    """Return the C for the place of element `i` in the run with that number."""
    return f"{_times(run, length)} + i"


def _side_by_side(array: str, ports: Sequence[Port], capacities: Mapping[int, int]) -> dict[Port, Stretch]:
    offsets = itertools.accumulate((room_for([port], capacities) for port in ports), initial=0)
    return {port: Stretch(array, offset) for port, offset in zip(ports, offsets, strict=False)}


def _literal(digits: str, kind: str) -> str:
    return _SPECIAL.get(digits) or (f"{digits}f" if kind == "float" else digits)


def _owner(x: Value) -> Value:
    """The value in whose memory this one lies."""
    while x.operation in (columns, for_each_step):
        x = x.inputs[0]
    return x


class CPrinter(Printer):
    """It has no `tanh`: the engine's formula is several times as quick as the library's function.

    Memory is laid out for the `capacities` of the lists. Loops run to their sizes, which are named as a `Size` prints.
    """

    PRIMITIVES: ClassVar = {
        **INFIX,
        **{
            name: f"{name}f({{}})"
            for name in ("sqrt", "floor", "sin", "cos", "exp", "log", "log1p", "atan", "erf")
        },
        **{"abs": "fabsf({})", "pow": "powf({}, {})", "round": "rint({})", "where": "{1} ? {0} : {2}"},
        "fmod": "fmodf({}, {})",
    }

    def __init__(self, step: ActStep, capacities: Mapping[int, int]) -> None:
        super().__init__(step)
        self._capacities = capacities
        self._counts = {each.count: f"count{each.layout.number}" for each in step.lists}
        self._body: list[str] = []
        self._definitions: list[str] = []
        self._functions: dict[Callable[..., Any], str] = {}
        self._kind, self._statements = "float", list[str]()
        """These belong to the function that is being printed."""
        self._places = _side_by_side("observation", flat_inputs(step), capacities)
        self._places |= _side_by_side("action", step.actions, capacities)
        self._places |= {port: Stretch("state") for port in (step.state, step.next_state) if port}
        self._times = {y: time for time, y in enumerate(self.order)}
        self._last_read = {_owner(x): time for y, time in self._times.items() for x in operands(y)}
        self._last_read |= {_owner(port.value): len(self.order) for port in step.outputs}
        self._taken: list[tuple[int, int, int]] = []
        """The beginning, the end and the last reading of each value in `work`."""
        self._work = 1

    def files(self, stem: str) -> tuple[str, str]:
        """The source and its header."""
        self._read_counts()
        self._refuse_bad_input()
        self.walk()
        for port in self.step.outputs:
            self._convert(self._places[port], self.of(port.value), port)
        step, prefix, is_static = self.step, prefix_for(stem), self._work > _MOST_ON_THE_STACK
        names = {"mark": MARK, "version": __version__, "prefix": prefix, "MACRO": prefix.upper()}
        source = _SOURCE.format(
            **names,
            header=f"{stem}.h",
            storage=" static" if is_static else "",
            definitions="\n".join(self._definitions),
            work=self._work,
            body=textwrap.indent("\n".join(self._body), "    "),
        )
        where = "static memory, so calls must not overlap" if is_static else "stack"
        header = _HEADER.format(
            **names,
            layout="\n".join(f" *   {line}" for line in self.manual()),
            observation=room_for(flat_inputs(step), self._capacities),
            capacities=self._capacity_macros(prefix.upper()),
            state=step.state.value.width if step.state else 1,
            action=sum(port.value.width for port in step.actions),
            memory="Zero `state` at the start of each episode." if step.state else "`state` may be null.",
            storage=f"It works in {4 * self._work:,} bytes of {where}.",
        )
        return source, header

    def manual(self) -> list[str]:
        return [
            f"{self._places[port].at():<20}{self._described(port)}"
            for port in (*flat_inputs(self.step), *self.step.actions)
        ] + [*self.step.legend]

    def _described(self, port: Port) -> str:
        capacities = {each.count: self._capacities[each.layout.number] for each in self.step.lists}
        name = re.sub(r"[^-.A-Za-z0-9]", "_", port.name)
        if port in capacities:
            return f"{name}, from 0 to {capacities[port]}"
        return f"{name} {[capacities[port.count], *port.shape] if port.count else list(port.shape)}"

    def _capacity_macros(self, macro: str) -> str:
        names = ["_".join(re.findall(r"[A-Z0-9]+", each.key.upper())) for each in self.step.lists]
        lines = []
        for name, each in zip(names, self.step.lists, strict=True):
            number = each.layout.number
            words = macro, name, "CAPACITY", str(number) if names.count(name) > 1 else ""
            lines.append(f"#define {'_'.join(filter(None, words))} {self._capacities[number]}\n")
        return _CAPACITIES + "".join(lines) if lines else ""

    def _refusal(self, check: str, *arguments: Any, when: str = "") -> str:
        if (definition := _CHECKS[check]) not in self._definitions:
            self._definitions.append(definition)
        return f"if ({when}!{check}({', '.join(map(str, arguments))})) return 1;"

    def _read_counts(self) -> None:
        for each in self.step.lists:
            place, count = self._places[each.count], self._counts[each.count]
            size = f"n{each.layout.number}"
            self._body += [
                self._refusal("are_finite", place.pointer(), 1),
                self._refusal("are_below", place.pointer(), 1, self._capacities[each.layout.number] + 1),
                f"const long {count} = (long){place.at()}, {size} = {count} > 0 ? {count} : 1;",
                f"(void){size};",
                *(
                    f"if ({count} == {items}) return 1; /* The network cannot take so few. */"
                    for items in each.refused
                ),
            ]

    def _used(self, port: Port) -> Any:
        """Return how many of an input's numbers mean something."""
        return f"{self._counts[port.count]} * {port.elements}" if port.count else port.elements

    def _refuse_bad_input(self) -> None:
        """Print the checks of `Agent.act`, which come before anything is written."""
        step = self.step
        for port in (port for port in step.inputs if port.is_checked and port not in self._counts):
            place, used = self._places[port], self._used(port)
            if port.options:
                ends = [self._array("float", end.astype(np.float32)).pointer() for end in port.options]
                item = place.pointer(f"n * {port.elements}" if port.count else "")
                items = {"n": self._counts[port.count]} if port.count else {}
                self._loop(self._refusal("are_options", item, port.elements, *ends), **items)
            elif port.is_pixels:
                self._body.append(self._refusal("are_pixels", place.pointer(), used))
            else:
                when = "state[0] != 0 && " if port is step.reward else ""
                self._body.append(self._refusal("are_finite", place.pointer(), used, when=when))
            if port.nodes:
                self._body.append(self._refusal("are_below", place.pointer(), used, self._counts[port.nodes]))
        if step.masks:
            options = " + ".join(str(self._used(port)) for port in step.masks)
            self._body.append(f"int legal = {options} == 0;" if step.masks[0].count else "int legal = 0;")
            for port in step.masks:
                flag = self._places[port].at("i")
                self._loop(f"{{ if ({flag} < 0) return 1; legal |= {flag} > 0; }}", i=self._used(port))
            self._body.append("if (!legal) return 1;")

    def _new(self, y: Value) -> Stretch:
        """The first gap in `work` that is wide enough."""
        width = evaluated(y.width, self._capacities)
        self._taken = sorted(each for each in self._taken if each[2] >= self._times[y])
        offset = 0
        for begin, end, _ in self._taken:
            if offset + width <= begin:
                break
            offset = end
        self._taken.append((offset, offset + width, self._last_read[y]))
        self._work = max(self._work, offset + width)
        return Stretch("work", offset)

    def _loop(self, statement: str, **counts: Any) -> None:
        loops = (f"for (long {name} = 0; {name} < {count}; {name}++)" for name, count in counts.items())
        self._body.append("\n".join("    " * depth + line for depth, line in enumerate([*loops, statement])))

    def _array(self, kind: str, array: np.ndarray) -> Stretch:
        items = [_literal(digits, kind) for digits in array.astype(str).tolist()]
        lines = (", ".join(items[n : n + _NUMBERS_A_LINE]) for n in range(0, len(items), _NUMBERS_A_LINE))
        name, rows = self.fresh("table"), ",\n    ".join(lines)
        self._definitions.append(f"static const {kind} {name}[{len(items)}] = {{\n    {rows}\n}};\n")
        return Stretch(name)

    def _function(self, name: str, formula: Callable[..., Any], kind: str) -> str:
        if formula not in self._functions:
            parameters = list(inspect.signature(formula).parameters)
            self._kind, self._statements, self._functions[formula] = kind, [], f"{name}_of"
            result = self.spell(formula, *parameters)
            body = "".join(f"    {line}\n" for line in (*self._statements, f"return {result};"))
            declared = ", ".join(f"{kind} {parameter}" for parameter in parameters)
            self._definitions.append(f"static inline {kind} {name}_of({declared})\n{{\n{body}}}\n")
        return self._functions[formula]

    def _convert(self, target: Stretch, x: Stretch, port: Port) -> Stretch:
        element = x.at("i")
        if port.conversion:
            formula, origin, others = port.conversion
            place = f"i % {port.elements}" if port.count else "i"
            arrays = (self._array("double", array.astype(float)).at(place) for array in (origin, *others))
            function = self._function(formula.__name__.strip("_"), formula, "double")
            element = f"(float){function}((double){element}, {', '.join(arrays)})"
        self._loop(f"{target.at('i')} = {element};", i=port.value.width)
        return target

    def _index(self, index: Value) -> str:
        if index.per_step:
            return f"(long){self.of(index).at('n')}"
        kind = "unsigned short" if numbers(index).max() < 2**16 else "long"
        return f"(long){self._array(kind, numbers(index).astype(int)).at('n')}"

    def _repeated(self, y: Value, start: Value) -> Stretch:
        """A new value that is `start` over and over, or zeros if that has no columns."""
        out = self._new(y)
        if start.width:
            statement = f"{out.at(_element('n', start.width))} = {self.of(start).at('i')};"
            self._loop(statement, n=y.width // start.width, i=start.width)
        else:
            self._loop(f"{out.at('i')} = 0;", i=y.width)
        return out

    def _add_product(self, y: str, x: str, w: str, depth: int, width: int, **counts: int) -> None:
        if _PRODUCT not in self._definitions:
            self._definitions.append(_PRODUCT)
        self._loop(f"add_product({y}, {x}, {w}, {depth}, {width});", **counts)

    def primitive(self, name: str, *codes: str) -> str:
        kind, result = "int" if name in _COMPARISONS else self._kind, f"t{len(self._statements)}"
        self._statements.append(f"const {kind} {result} = {self.PRIMITIVES[name].format(*codes)};")
        return result

    def number(self, number: float) -> str:
        return _literal(str(np.float32(number)), "float")

    def read(self, port: Port) -> Stretch:
        given = self._places[port]
        return self._convert(self._new(port.value), given, port) if port.conversion else given

    def constant(self, x: Value) -> Stretch:
        return self._array("float", numbers(x))

    def elementwise(self, y: Value, operation: Elementwise) -> Stretch:
        elements = [
            self.of(x).at("i") if x.per_step or x.width > 1 else self.number(numbers(x)[0]) for x in y.inputs
        ]
        function, out = self._function(operation.name, operation.formula, "float"), self._new(y)
        self._loop(f"{out.at('i')} = {function}({', '.join(elements)});", i=y.width)
        return out

    def for_each_step(self, y: Value, x: Value) -> Stretch:
        return self.of(x)

    def indices(self, y: Value, offset: Any, *axes: Any) -> Stretch:
        if indices.reach(*(evaluated(each, self._capacities) for each in y.settings)) > WHOLE_IN_FLOAT32:
            raise ConfigError(
                f"With a capacity of {max(self._capacities.values()):,}, this network would index more than "
                f"{WHOLE_IN_FLOAT32:,} numbers in one step. Give a smaller capacity."
            )
        out, (planes, rows, width), strides = self._new(y), axes[::2], axes[1::2]
        place = _element(f"({_times('n', rows)} + j)", width)
        number = " + ".join([str(offset), *map(_times, "nji", strides)])
        self._loop(f"{out.at(place)} = (float)({number});", n=planes, j=rows, i=width)
        return out

    def columns(self, y: Value, x: Value, offset: int, width: int) -> Stretch:
        return Stretch(self.of(x).array, self.of(x).offset + offset)

    def join(self, y: Value, *parts: Value) -> Stretch:
        out = rest = self._new(y)
        for part in parts:
            self._loop(f"{rest.at('i')} = {self.of(part).at('i')};", i=part.width)
            rest = Stretch(rest.array, rest.offset + part.width)
        return out

    def take(self, y: Value, x: Value, index: Value, run: int) -> Stretch:
        out, source = self._new(y), self.of(x).at(_element(self._index(index), run))
        self._loop(f"{out.at(_element('n', run))} = {source};", n=index.width, i=run)
        return out

    def put(self, y: Value, x: Value, index: Value, run: int, width: int) -> Stretch:
        out = self._repeated(y, NOTHING)
        target = out.at(_element(self._index(index), run))
        self._loop(f"{target} += {self.of(x).at(_element('n', run))};", n=index.width, i=run)
        return out

    def transpose(self, y: Value, x: Value, height: int, width: int) -> Stretch:
        out, size = self._new(y), height * width
        target = out.at(f"{_times('n', size)} + {_times('j', height)} + i")
        source = self.of(x).at(f"{_times('n', size)} + {_times('i', width)} + j")
        self._loop(f"{target} = {source};", n=y.width // size, i=height, j=width)
        return out

    def _reduced(self, y: Value, x: Value, size: int, by: Elementwise) -> Stretch:
        out, function = self._new(y), self._function(by.name, by.formula, "float")
        self._loop(f"{out.at('n')} = {self.of(x).at(_times('n', size))};", n=y.width)
        following = self.of(x).at(f"{_element('n', size)} + 1")
        self._loop(f"{out.at('n')} = {function}({out.at('n')}, {following});", n=y.width, i=size - 1)
        return out

    def add_up(self, y: Value, x: Value, size: int) -> Stretch:
        return self._reduced(y, x, size, add)

    def largest(self, y: Value, x: Value, size: int) -> Stretch:
        return self._reduced(y, x, size, maximum)

    def spread(self, y: Value, x: Value, size: int) -> Stretch:
        out = self._new(y)
        self._loop(f"{out.at(_element('n', size))} = {self.of(x).at('n')};", n=x.width, i=size)
        return out

    def linear(self, y: Value, x: Value, w: Value, start: Value, depth: int, width: int) -> Stretch:
        out = self._repeated(y, start)
        pointers = out.pointer(f"n * {width}"), self.of(x).pointer(f"n * {depth}"), self.of(w).pointer()
        self._add_product(*pointers, depth, width, n=y.width // width)
        return out

    def matmul(self, y: Value, a: Value, b: Value, height: int, depth: int, width: int) -> Stretch:
        out, right = self._repeated(y, NOTHING), self.of(b).pointer(_times(f"n / ({height})", depth * width))
        pointers = out.pointer(_times("n", width)), self.of(a).pointer(_times("n", depth)), right
        self._add_product(*pointers, depth, width, n=y.width // width)
        return out

    def convolution(self, y: Value, x: Value, w: Value, bias: Value, window: Window) -> Stretch:
        """Each row `k` of the kernel is one product, as the pixels under it lie side by side."""
        out, channels, filters = self._repeated(y, bias), window.channels, window.filters
        run, line = window.kernel_width * channels, window.width * channels
        pointers = (
            out.pointer(f"(i * {window.across} + j) * {filters}"),
            self.of(x).pointer(
                f"(i * {window.stride_down} + k) * {line} + j * {window.stride_across * channels}"
            ),
            self.of(w).pointer(f"k * {run * filters}"),
        )
        self._add_product(*pointers, run, filters, i=window.down, j=window.across, k=window.kernel_height)
        return out
