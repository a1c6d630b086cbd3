"""The kernels' own transcendental functions are within a few units in the last place, and right at the edges."""

import math

import numpy as np
import pytest

from locograd._backends.namespace import HOST
from locograd._kernels import FusedKernel
from locograd._kernels.cpu.compiler import call
from locograd._kernels.cpu.simd.functions import exp_flushed
from locograd._kernels.cpu.simd.intrinsics import lanes_of, load, store
from locograd._kernels.fusion.fused_op import FusedOp
from locograd._ops.math.elementwise import FUNCTIONS, Elementwise

# The oracle, which is given wider floats where the platform has them, and the error allowed in units in the last place.
ORACLES = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "erf": (lambda x: np.array([math.erf(v) for v in x.astype(float).tolist()]), 2.5),
}
both_floats = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, 1, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal, info.eps]
    return np.array([*sizes, *np.negative(sizes), -1 + info.eps], dtype)


@both_floats
def test_errors_and_special_values(dtype):
    random, reach = np.random.default_rng(0), 1.2 * np.log(np.finfo(dtype).max)
    any_bits = random.integers(0, 256, 20_000 * dtype.itemsize, "uint8").view(dtype)
    spans = [random.uniform(-size, size, 20_000).astype(dtype) for size in (1, 5, reach)]
    x = np.concatenate([edges(dtype), any_bits, *spans, edges(dtype)])  # the last few are not in a vector
    kernel = FusedKernel(tuple(FusedOp(name, dtype, (0,)) for name in ORACLES), tuple(range(1, 1 + len(ORACLES))))
    for (name, (oracle, allowed)), result in zip(ORACLES.items(), kernel(HOST, x), strict=True):
        with np.errstate(all="ignore"):
            exact = oracle(x.astype(np.longdouble))
            rounded = exact.astype(dtype)
            unit = np.spacing(np.minimum(np.abs(rounded), np.finfo(dtype).max / 2) * dtype.type(1))
            errors = np.abs(result - exact) / np.where(np.abs(rounded) > np.finfo(dtype).max / 2, 2 * unit, unit)
        special = ~np.isfinite(rounded) | (x == 0) | np.isinf(x)
        np.testing.assert_array_equal(result[special], rounded[special], name)
        assert (np.signbit(result) == np.signbit(rounded))[~np.isnan(rounded)].all(), name
        # The logistic function, as in PyTorch, gives zero where it would be subnormal.
        counted = ~special & ((name != "sigmoid") | (rounded >= np.finfo(dtype).smallest_normal))
        assert errors[counted].max() <= allowed + (np.finfo(np.longdouble).eps == np.finfo(dtype).eps), name


@both_floats
def test_the_composed_functions_give_what_their_forward_gives(dtype):
    values = np.concatenate([edges(dtype), np.linspace(-30, 30, 100, dtype=dtype)])
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    names = [name for name, row in FUNCTIONS.items() if row.approximation and name not in ORACLES]
    ops = tuple(FusedOp(name, dtype, (0, 1) if "{1}" in FUNCTIONS[name].approximation else (0,)) for name in names)
    eps = np.finfo(dtype).eps
    for op, result in zip(ops, FusedKernel(ops, tuple(range(2, 2 + len(ops))))(HOST, x, y), strict=True):
        with np.errstate(all="ignore"):
            plain = Elementwise(op.function, dtype).forward(HOST, *(x, y)[: len(op.operands)])
            wanted = np.logaddexp(x, y) if op.function == "logaddexp" else plain
        np.testing.assert_allclose(result, wanted, rtol=4 * eps, atol=4 * eps, err_msg=op.function, strict=True)


@both_floats
def test_the_cheaper_exp_of_the_hand_written_kernels(dtype):
    info = np.finfo(dtype)
    limit = -np.log(info.smallest_normal)
    x = np.concatenate([edges(dtype)[:16], np.linspace(-1.2 * limit, 1.2 * limit, 20_000, dtype=dtype)])
    call(apply_exp, x, result := np.empty_like(x))
    inside = np.abs(x) < limit
    exact = np.exp(x[inside].astype(np.longdouble))
    errors = np.abs(result[inside] - exact) / np.spacing(exact.astype(dtype))
    assert errors.max() <= 1.5 + (np.finfo(np.longdouble).eps == info.eps)
    np.testing.assert_array_equal(result[~inside], np.select([x < 0, x > 0], [0, np.inf], np.nan)[~inside])


def apply_exp(x, result):
    for i in range(0, len(x), lanes_of(x)):
        store(result, i, exp_flushed(load(x, i)))
