"""The user's module as one opaque operation, which only PyTorch can run."""

from typing import Any

from sounder._networks.values import Operation, Value


class CallModule(Operation):
    def shape(self, *arguments: Any) -> int:
        """The inputs, and then the result's width."""
        return arguments[-1]

    def is_per_step(self, *inputs: Value) -> bool:
        return True

    def reference(self, at: Any, *arguments: Any) -> Any:
        return at.call_module(*(x.expand(at.steps, -1) for x in arguments[:-1]))


call_module = CallModule("call_module")
