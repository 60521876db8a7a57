"""Running what was printed. There is no runtime where this machine lacks the means."""

import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sounder._agent.exports.c_source import flat_inputs, prefix_for, room_for
from sounder._agent.exports.ports import Port
from sounder._agent.exports.step import ActStep
from sounder.errors import SounderError

_COMPILERS = ("cc", "gcc", "clang")  # Not $CC, which is often for another machine.
_MAIN = """\
#include <stdio.h>

int {prefix}_act(const float *observation, float *state, float *action);

int main(void)
{{
    static float row[{observation} + {state} + {action}];
    float *state = row + {observation};
    FILE *given = fopen("given", "rb"), *found = fopen("found", "wb");
    while (fread(row, sizeof *row, {observation} + {state}, given)) {{
        if ({prefix}_act(row, state, state + {state})) return 1;
        fwrite(state, sizeof *row, {state} + {action}, found);
    }}
    return fclose(found);
}}
"""


class Runtime(NamedTuple):
    """`run` takes a batch for each of a step's inputs, and gives one for each of its outputs.

    If it has `capacities`, by the numbers of the lists, it takes no longer ones.
    """

    name: str
    run: Callable[[dict[Port, np.ndarray]], Sequence[np.ndarray]]
    only_floats: bool = False
    capacities: Mapping[int, int] | None = None


def _rows(batch: np.ndarray) -> np.ndarray:
    return batch.reshape(len(batch), batch[0].size)


def on_onnxruntime(step: ActStep, model: bytes) -> Runtime | None:
    try:
        import onnxruntime
    except ImportError:
        return None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def refusing(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # Its errors have no base of their own.
            raise SounderError(
                f"onnxruntime cannot run the model, so nothing was written: {error!s:.400}"
            ) from error

    session = refusing(onnxruntime.InferenceSession, model, options, ["CPUExecutionProvider"])
    return Runtime(
        "onnxruntime", lambda inputs: refusing(session.run, None, {p.name: inputs[p] for p in step.inputs})
    )


def on_numpy(step: ActStep, source: str) -> Runtime:
    module: dict[str, Any] = {}
    exec(compile(source, "<export>", "exec"), module)

    def run(inputs: dict[Port, np.ndarray]) -> list[np.ndarray]:
        rows = zip(*(_rows(inputs[port]) for port in step.inputs), strict=True)
        results = zip(*(module["step"](*row) for row in rows), strict=True)
        return [np.reshape(x, (-1, *port.shape)) for port, x in zip(step.outputs, results, strict=True)]

    return Runtime("NumPy", run)


def on_c(
    step: ActStep, capacities: Mapping[int, int], stem: str, source: str, header: str, folder: Path
) -> Runtime | None:
    """It is built and run in the empty `folder`."""

    def call(*command: str | Path) -> str:
        """What went wrong, if anything did."""
        try:
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError as error:
            return str(error)
        return (
            f"exit code {done.returncode}. {done.stderr.decode(errors='replace'):.400}"
            if done.returncode
            else ""
        )

    def build(compiler: str, *texts: str) -> str:
        names = [f"part{n}.c" for n in range(len(texts))]
        for name, text in zip(names, texts, strict=True):
            (folder / name).write_text(text, "utf-8")
        return call(compiler, "-std=c99", "-O1", *names, "-lm", "-o", program)

    program, empty = folder / "check.exe", "#include <math.h>\nint main(void) { return 0; }\n"
    compiler = next(
        (c for c in _COMPILERS if shutil.which(c) and not (build(c, empty) or call(program))), None
    )
    if compiler is None:
        return None
    state = [step.state] if step.state else []
    sides = {"observation": flat_inputs(step), "state": state, "action": step.actions}
    sizes = {name: room_for(ports, capacities) for name, ports in sides.items()}
    (folder / f"{stem}.h").write_text(header, "utf-8")
    if failure := build(compiler, source, _MAIN.format(prefix=prefix_for(stem), **sizes)):
        raise SounderError(f"{compiler} could not compile the export, so nothing was written: {failure}")

    def run(inputs: dict[Port, np.ndarray]) -> list[np.ndarray]:
        given = []
        for port in (*flat_inputs(step), *state):
            rows = _rows(inputs[port]).astype(np.float32)
            spare = room_for([port], capacities) - rows.shape[1]
            given.append(np.pad(rows, ((0, 0), (0, spare)), constant_values=np.nan))
        np.concatenate(given, axis=1, dtype=np.float32).tofile(folder / "given")
        if failure := call(program):
            raise SounderError(f"The compiled export failed, so nothing was written: {failure}")
        rows = np.fromfile(folder / "found", np.float32).reshape(len(given[0]), -1)
        after, *parts = np.split(rows, np.cumsum([sizes["state"], *(p.value.width for p in step.actions)]), 1)
        return [
            x.reshape(-1, *port.shape) for port, x in zip(step.outputs, [*parts[:-1], after], strict=False)
        ]

    return Runtime(compiler, run, only_floats=True, capacities=capacities)
