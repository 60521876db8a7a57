"""An agent as an ONNX file."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sounder._agent import export_check
from sounder._agent.portable import Portable
from sounder._runs import files
from sounder._version import __version__
from sounder.errors import SounderError, _import_extra

if TYPE_CHECKING:
    from sounder._agent.agent import Agent

_OPSET = 18
_TRACED_BATCH = 5  # The tracer takes a size of 0 or 1 to be fixed.


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs and warns about its own insides. What matters to the user is raised."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def _convert(graph: Portable, example: dict[str, np.ndarray]) -> Any:
    batch = torch.export.Dim("batch")
    program = torch.onnx.export(
        graph.eval(),
        tuple(torch.from_numpy(array) for array in example.values()),
        input_names=graph.input_names,
        output_names=graph.output_names,
        dynamic_shapes=(tuple({0: batch} for _ in example),),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    model.producer_name, model.producer_version = "sounder", __version__
    return model


def export(agent: "Agent", file: Path) -> None:
    """The file is written only once onnxruntime has been seen to act as the agent does."""
    _import_extra("onnxscript", "onnx")
    runtime = _import_extra("onnxruntime", "onnx")
    graph = Portable(agent._policy)
    example = export_check.sample_inputs(agent, graph, _TRACED_BATCH, 1.0, np.random.default_rng(0))
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        with _quietly():
            data = _convert(graph, example).SerializeToString()
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        export_check.check(agent, graph, session)
    except SounderError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SounderError(
            f"The agent could not be turned into ONNX: {cause:.400}\nIn your own module, keep to PyTorch's "
            "operations, do not branch on the value of a tensor, and write x.shape[0] rather than len(x)."
        ) from error
    files.write_atomic(file, data)
