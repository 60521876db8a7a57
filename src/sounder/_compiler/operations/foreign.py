"""The user's module as one opaque operation, which only PyTorch can run."""

from typing import Any

from sounder._compiler.values import Operation, Value


class CallModule(Operation):
    def shape(self, *arguments: Any) -> int:
        """The inputs, and then the result's width."""
        return arguments[-1]

    def is_per_step(self, *inputs: Value) -> bool:
        return True

    def reference(self, at: Any, *arguments: Any) -> Any:
        return at.call_module(*(x.expand(at.steps, -1) for x in arguments[:-1]))


class CallTargetModule(CallModule):
    """Its first input is the flat vector that the module is to take its parameters from."""

    def reference(self, at: Any, *arguments: Any) -> Any:
        return at.call_module(*(x.expand(at.steps, -1) for x in arguments[1:-1]), weights=arguments[0])


call_module, call_target_module = CallModule("call_module"), CallTargetModule("call_target_module")
