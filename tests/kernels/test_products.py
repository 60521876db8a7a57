"""Matrix products against NumPy's, also with the tile sizes of processors other than this one."""

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
from llvmlite import binding

from sounder._kernels import linear, numba_internals, simd

SCRIPT = """
import numba
import numpy as np
from sounder._kernels import linear, numba_internals, simd, sparse

@numba.njit(pipeline_class=numba_internals.KernelCompiler)
def products(a, b, bias, fresh, affine, outer, flipped):
    linear.affine(affine, a, b, bias)
    linear.outer(outer, a, affine, fresh)
    linear.transpose(flipped, b)

@numba.njit(pipeline_class=numba_internals.KernelCompiler)
def sparse_products(a, b, bias, affine, sampled):
    sparse.sparse_affine(affine, a, b, bias)
    sparse.product_where(sampled, affine, b, a)

@numba.njit(pipeline_class=numba_internals.KernelCompiler)
def dots(c, a, b, start):
    linear.dots(c, a, b, start)

def guarded(rows, columns):
    whole = np.ones((rows + 1, columns), "f")
    return whole[:-1], whole[-1]

rng = np.random.default_rng(0)
for n, (rows, depth, columns) in enumerate(rng.integers(1, 45, (400, 3))):
    a, b, bias = (rng.standard_normal(size, "f") for size in ((rows, depth), (depth, columns), (1, columns)))
    results, beyond = zip(guarded(rows, columns), guarded(depth, columns), guarded(columns, depth))
    products(a, b, bias, n % 2 == 0, *results)
    for found, expected in zip(results, (a @ b + bias, n % 2 + a.T @ (a @ b + bias), b.T)):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert all((row == 1).all() for row in beyond)
    start = rng.standard_normal(([0, 1, rows][n % 3], columns), "f")
    dots(results[0], a, b.T.copy(), start)
    np.testing.assert_allclose(results[0], a @ b + (start if len(start) else 0), atol=1e-3)
    assert (beyond[0] == 1).all()
for rows, depth, columns in rng.integers(1, [6, 200, 400], (200, 3)):
    a, b, bias = (rng.standard_normal(size, "f") for size in ((rows, depth), (depth, columns), (1, columns)))
    a *= rng.random(a.shape) < rng.choice([0, 0.05, 0.5, 1])
    results, beyond = zip(guarded(rows, columns), guarded(rows, depth))
    sparse_products(a, b, bias, *results)
    for found, expected in zip(results, (a @ b + bias, (a @ b + bias) @ b.T * (a != 0))):
        np.testing.assert_allclose(found, expected, atol=1e-2)
    assert all((row == 1).all() for row in beyond)
a[0, -1] = np.nan
sparse_products(a, b, bias, *results)
assert np.isnan(results[0][0]).all(), "a NaN was skipped as if it were zero"
print(simd.LANES, simd.WIDE)
"""


def has_avx2():
    return platform.machine() in ("x86_64", "AMD64") and binding.get_host_cpu_features().get("avx2")


@pytest.mark.parametrize(
    ("name", "features", "lanes"), [("generic", "", 4), ("haswell", "+avx,+avx2,+fma", 8)]
)
@pytest.mark.slow
def test_narrower_registers_give_the_same_products(name, features, lanes):
    if features and not has_avx2():
        pytest.skip("this processor has no AVX2")
    variables = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True)
    assert result.stdout.split() == [str(lanes), "16"], result.stderr


@pytest.mark.slow
def test_this_processors_registers_give_the_same_products():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout.split() == [str(simd.LANES), str(simd.WIDE)], result.stderr


@pytest.mark.slow
def test_a_single_column_adds_to_no_start_to_a_row_or_to_a_matrix():
    @numba.njit(pipeline_class=numba_internals.KernelCompiler)
    def affine(c, a, b, start):
        linear.affine(c, a, b, start)

    rng = np.random.default_rng(0)
    for rows, depth in rng.integers(1, 200, (30, 2)):
        a, b, start = (rng.standard_normal(size, "f") for size in ((rows, depth), (depth, 1), (rows, 1)))
        for given, added in ((start[:0], 0), (start[:1], start[0]), (start, start)):
            c = np.full((rows, 1), np.nan, "f")
            affine(c, a, b, given)
            np.testing.assert_allclose(c, a @ b + added, atol=1e-4)
