"""The user's module as ONNX by PyTorch's exporter, for one that did not compile."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from sounder._agent.policy import Policy
from sounder._models.modules.own import OwnModule
from sounder._models.torch_module import module_on
from sounder.errors import SounderError, _import_extra

_TRACED_BATCH = 5  # The tracer takes a size of 0 or 1 to be fixed.


class _OnRows(torch.nn.Module):
    def __init__(self, own: OwnModule) -> None:
        super().__init__()
        self._own, self.module = own, own.module
        for parameter in self.parameters():  # The exporter wants each to own its memory.
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def forward(self, rows: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return self._own(*rows)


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


def own_model(policy: Policy, opset: int) -> Any:
    """A model with the inputs and the result of `call_module`."""
    _import_extra("onnxscript", "onnx")
    own = module_on(policy.network, policy.weights).own
    assert own is not None
    rows, batch = own.examples(_TRACED_BATCH), torch.export.Dim.DYNAMIC
    try:
        with _quietly():
            program = torch.onnx.export(
                _OnRows(own).eval(),
                (tuple(rows),),
                dynamic_shapes=(tuple({0: batch} for _ in rows),),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SounderError(
            f"The agent could not be turned into ONNX: {cause:.400}\nIn your own module, keep to PyTorch's "
            "operations, do not branch on the value of a tensor, and write x.shape[0] rather than len(x)."
        ) from error
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    return model
