"""Print an agent in the language of a file's suffix, check the result, and only then write it."""

import contextlib
import itertools
import logging
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sounder._agent.exports import runtimes
from sounder._agent.exports.c_source import CPrinter
from sounder._agent.exports.check import Exportable, check
from sounder._agent.exports.lists import capacities_for
from sounder._agent.exports.numpy_module import NumpyPrinter
from sounder._agent.exports.printer import MARK, PRODUCER
from sounder._agent.exports.step import ActStep, step_of, traced
from sounder._agent.policy import Policy
from sounder._runs.files import write_atomic
from sounder.errors import CheckpointError, ConfigError, _import_extra

if TYPE_CHECKING:
    from onnx import ModelProto

_NEARLY_C = (".h", ".hpp", ".cc", ".cpp")
_ENOUGH_TO_TELL, _SECOND_FIELD = 200, 0x12


class Export(NamedTuple):
    """`runtime` is None if there was nothing to check the `files` with."""

    step: ActStep
    manual: list[str]
    files: dict[Path, bytes]
    runtime: runtimes.Runtime | None


def export(agent: Exportable, file: Path, capacity: Any = None) -> Export:
    """Any suffix but `.c` and `.py` means ONNX. `capacity` is as `Agent.export` takes it."""
    suffix = file.suffix.lower()
    if suffix in _NEARLY_C:
        raise ConfigError(
            f"Export to {file.with_suffix('.c')}. That writes the header too, which C++ can include."
        )
    if capacity is not None and suffix != ".c":
        raise ConfigError(
            "capacity is only for C. A NumPy module and an ONNX model take lists of any length."
        )
    try:
        _require_replaceable(file)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            policy = traced(agent._policy)
            if suffix == ".c":
                result = _as_c(policy, file, Path(folder), capacity)
            else:
                result = _as_numpy(policy, file) if suffix == ".py" else _as_onnx(policy, file)
            if result.runtime:
                check(agent, result.step, result.runtime)
        with _keeping_earlier(result.files, agent._exported):
            _write_all(result.files)
        agent._exported |= {path.resolve(): hash(contents) for path, contents in result.files.items()}
    except OSError as error:
        raise CheckpointError(f"Could not write {file}: {error}.") from error
    if not result.runtime:
        missing = "no working C compiler" if suffix == ".c" else "no onnxruntime"
        warnings.warn(f"{file} was not checked against the agent, as there is {missing}.", stacklevel=3)
    return result


def _as_onnx(policy: Policy, file: Path) -> Export:
    _import_extra("onnx", "onnx")
    from sounder._agent.exports.onnx_model import OPSET, OnnxPrinter

    def own() -> "ModelProto":
        from sounder._agent.exports.torch_onnx import own_model

        return own_model(policy, OPSET)

    if policy.architecture.visible_lists and not policy.network.graph.compiles:
        raise ConfigError(
            f"An agent that observes lists can be exported only if its network compiles, and {policy.network.refusal}."
        )
    step = step_of(policy, whole_state=True)
    model = (printer := OnnxPrinter(step, own)).model()
    return Export(step, printer.manual(), {file: model}, runtimes.on_onnxruntime(step, model))


def _as_numpy(policy: Policy, file: Path) -> Export:
    step = _step_for_code(policy, file)
    source = (printer := NumpyPrinter(step)).module(policy.architecture)
    return Export(step, printer.manual(), {file: source.encode()}, runtimes.on_numpy(step, source))


def _as_c(policy: Policy, file: Path, folder: Path, capacity: Any) -> Export:
    if not re.fullmatch(r"[\w .+()-]+", file.stem):
        raise ConfigError(f"C cannot include a header named {file.stem!r}. Keep to letters, digits, - and _.")
    step = _step_for_code(policy, file)
    for port in (*step.inputs, *step.outputs):
        origin = np.abs(port.conversion.origin).max() if port.conversion else 0
        if origin and not np.can_cast(port.dtype, np.float32):
            warnings.warn(
                f"{port.name} is {port.dtype} near {origin:g}, which C's floats round to steps of "
                f"{np.spacing(np.float32(origin)):g}. If that is too coarse, export to .py or .onnx.",
                stacklevel=4,
            )
    capacities = capacities_for(step.lists, capacity)
    source, header = (printer := CPrinter(step, capacities)).files(file.stem)
    files = {file: source.encode(), file.with_suffix(".h"): header.encode()}
    return Export(
        step, printer.manual(), files, runtimes.on_c(step, capacities, file.stem, source, header, folder)
    )


def _step_for_code(policy: Policy, file: Path) -> ActStep:
    if not policy.network.graph.compiles:
        cure = "" if policy.architecture.visible_lists else " ONNX may still take it."
        raise ConfigError(
            f"Only a network that compiles can be exported to {file.suffix}, and {policy.network.refusal}.{cure}"
        )
    return step_of(policy, whole_state=False)


def _require_replaceable(file: Path) -> None:
    """Only an earlier export of the same kind and name may be replaced."""
    suffix, header = file.suffix.lower(), file.with_suffix(".h")
    for each in (file, header) if suffix == ".c" else (file,):
        if each.is_file() and each.stat().st_size and not _is_export(each, is_code=suffix in (".c", ".py")):
            raise ConfigError(f"{each} exists and is not an export. Choose another name, or delete it.")
    if suffix == ".c" and header.exists():
        twin = file.with_suffix(file.suffix.swapcase())
        if twin.exists() and not (file.exists() and file.samefile(twin)):
            raise ConfigError(f"{header} is the header of {twin}. Choose another name, or delete both.")


def _is_export(file: Path, is_code: bool) -> bool:
    with file.open("rb") as opened:
        start = opened.read(_ENOUGH_TO_TELL)
    if is_code:
        return MARK.encode() in start.partition(b"\n")[0]
    return start[2:].startswith(bytes([_SECOND_FIELD, len(PRODUCER)]) + PRODUCER.encode())


def _contents(file: Path) -> bytes | None:
    return file.read_bytes() if file.exists() else None


@contextlib.contextmanager
def _keeping_earlier(files: dict[Path, bytes], own: dict[Path, int]) -> Iterator[None]:
    """Copy an export that is about to be replaced, unless it is the same, or is one of this agent's `own`."""
    earlier = {file: contents for file in files if (contents := _contents(file))}
    if all(old == files[file] or hash(old) == own.get(file.resolve()) for file, old in earlier.items()):
        yield
        return
    main = next(iter(files))
    folders = (main.with_name(f"{main.name}.earlier") / str(number) for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir(parents=True)
    try:
        for file, contents in earlier.items():
            write_atomic(folder / file.name, contents)
        yield
    except CheckpointError:
        shutil.rmtree(folder if len(list(folder.parent.iterdir())) > 1 else folder.parent)
        raise
    logging.getLogger("sounder").warning(
        "sounder: %s held another policy, which is kept in %s.", main, folder
    )


def _write_all(files: dict[Path, bytes]) -> None:
    """If the first cannot be written, its small companions are put back as they were."""
    main, *companions = files
    with contextlib.ExitStack() as undo:
        for file in companions:
            before = _contents(file)
            write_atomic(file, files[file])
            if before is None:
                undo.callback(file.unlink)
            else:
                undo.callback(write_atomic, file, before)
        write_atomic(main, files[main])
        undo.pop_all()
