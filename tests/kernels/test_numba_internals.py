"""What Sounder needs of Numba's private names. Those that emit code are at work in every test of an engine."""

import re
from pathlib import Path

import numba
import numpy as np
from numba import float64, int64
from numba.extending import intrinsic

import sounder
from sounder._kernels import numba_internals
from sounder._kernels.jit import inner


def compiled(function, *signature):
    dispatcher = numba.njit(pipeline_class=numba_internals.KernelCompiler)(function)
    dispatcher.compile(signature)
    return dispatcher


def test_no_other_module_uses_them():
    private = r"numba\.(core|np|cpython|misc|_[a-z])|\.overloads\b|\.targetctx\b"
    sources = Path(sounder.__file__).parent.rglob("*.py")
    users = {file.name for file in sources if re.search(private, file.read_text("utf-8"))}
    assert users == {"numba_internals.py"}


def test_machine_code_runs_in_a_dispatcher_that_never_compiled():
    @inner
    def square(x):
        return x * x

    def hypotenuse(a, b):
        return np.sqrt(square(a) + square(b))

    code = numba_internals.machine_code(compiled(hypotenuse, float64, float64))
    loaded = numba.njit(lambda a, b: -1.0)
    numba_internals.install(loaded, code)
    loaded.disable_compile()
    assert loaded(3.0, 4.0) == 5
    assert numba_internals.entry_point(loaded)(5.0, 12.0) == 13


def test_one_kernel_calls_another_by_its_address():
    @intrinsic
    def call(typing, address, a, b):
        def generate(context, builder, signature, arguments):
            return numba_internals.call_address(
                context, builder, arguments[0], int64(int64, int64), arguments[1:]
            )

        return int64(int64, int64, int64), generate

    callee = compiled(lambda a, b: 10 * a + b, int64, int64)
    caller = compiled(lambda address: call(address, 4, 2), int64)
    assert caller(numba_internals.address_of(callee)) == 42


def test_kernels_ask_for_whole_registers():
    assert '"prefer-vector-width"="512"' in compiled(lambda x: x + 1, int64).inspect_llvm((int64,))
