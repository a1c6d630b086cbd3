"""Fused kernels give NumPy's complex results, at infinities and NaN too."""

from itertools import product

import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._base.dtypes import BOOL, COMPLEX64, COMPLEX128, real_dtype
from locograd._kernels import FusedKernel, can_compile
from locograd._kernels.fusion.fused_op import FusedOp
from locograd._ops.math.elementwise import _PAIRED_COSTS, Elementwise
from locograd._ops.reductions.reduce import Reduce
from tests.support import assert_same

SPECIAL = [0.0, -0.0, 1.0, -2.5, 89.0, 710.0, 1e-30, -1e30, np.inf, -np.inf, np.nan]
BINARY = {"add", "subtract", "multiply", "divide", "mul_no_nan", "mul_no_inf", "mul_or_zero", "equal", "not_equal"}
both_dtypes = pytest.mark.parametrize("dtype", [COMPLEX64, pytest.param(COMPLEX128, marks=pytest.mark.large)], ids=str)


def assert_parts_close(actual, expected, name, ulps=4):
    assert actual.dtype == expected.dtype
    if expected.dtype == BOOL:
        return np.testing.assert_array_equal(actual, expected, name)
    info = np.finfo(expected.dtype)
    for part in (np.real, np.imag):
        np.testing.assert_allclose(part(actual), part(expected), ulps * info.eps, info.tiny, err_msg=name)


@both_dtypes
def test_every_function_gives_what_its_forward_gives(dtype):
    values = np.array([complex(*parts) for parts in product(SPECIAL, repeat=2)], dtype)
    x, y, real = np.repeat(values, len(values)), np.tile(values, len(values)), real_dtype(dtype)
    inputs = [x, y, x.real.copy(), y.imag.copy(), np.arange(len(x)) % 3 == 0]
    results = dict.fromkeys(("real", "imag", "absolute"), real)
    results |= dict.fromkeys(("equal", "not_equal", "isnan", "isinf", "isfinite"), BOOL)
    operands = dict.fromkeys(BINARY, (0, 1)) | {"complex": (2, 3), "where": (4, 0, 1)}
    ops = [FusedOp(name, results.get(name, dtype), operands.get(name, (0,))) for name in _PAIRED_COSTS]
    ops += [FusedOp("cast", COMPLEX128, (0,)), FusedOp("cast", dtype, (2,)), FusedOp("cast", dtype, (4,))]
    found = FusedKernel(tuple(ops), tuple(range(5, 5 + len(ops))))(HOST, *inputs)
    for fused, result in zip(ops, found, strict=True):
        op, arrays = Elementwise(fused.function, fused.dtype), [inputs[i] for i in fused.operands]
        dtypes = [array.dtype for array in arrays]
        assert can_compile(op, dtypes) and not can_compile(op, dtypes, on_gpu=True)
        with np.errstate(all="ignore"):
            assert_parts_close(result, op.forward(HOST, *arrays), op.function)


@pytest.mark.parametrize("dtype", [COMPLEX64, COMPLEX128], ids=str)
def test_each_part_of_an_exponential_is_accurate_at_any_angle(dtype):
    random = np.random.default_rng(0)
    near_zeros = np.pi / 2 * np.round(np.geomspace(1, 1e7, 2000))
    angles = np.concatenate([near_zeros, np.geomspace(1e-8, 1e12, 5001)]) * random.choice([-1, 1], 7001)
    z = (random.uniform(-20, 20, 7001) + 1j * random.permutation(angles)).astype(dtype)
    result = FusedKernel((FusedOp("exp", dtype, (0,)),), (1,))(HOST, z)
    assert_parts_close(result, np.exp(z.astype(np.clongdouble)).astype(dtype), "exp")


def test_what_has_no_complex_kernel_is_left_to_numpy():
    for name in ("sqrt", "log", "tanh", "maximum", "rint"):
        assert not can_compile(Elementwise(name, COMPLEX64), [COMPLEX64])
    assert not can_compile(Elementwise("less", BOOL), [COMPLEX64] * 2)
    assert not can_compile(Reduce("maximum", (0,)), [COMPLEX64])
    assert not can_compile(Reduce("add", (0,)), [COMPLEX64], on_gpu=True)


def test_a_long_sum_of_single_precision_is_accurate():
    z = np.full((20000, 3), 0.1 + 0.7j, COMPLEX64)
    kernel = FusedKernel((FusedOp("add", COMPLEX64, (0,), (0,)), FusedOp("add", COMPLEX64, (0,), (0, 1))), (1, 2))
    for result, axes in zip(kernel(HOST, z), [0, (0, 1)], strict=True):
        assert_same(result, z.sum(axes, COMPLEX128, keepdims=True).astype(COMPLEX64), 1e-6)


def test_a_fused_program_and_its_gradients_equal_the_unfused(tune):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(6, 19)) + 1j * random.normal(size=(6, 19)), random.normal(size=19)]

    def results():
        z, k = (lg.tensor(array, requires_grad=True) for array in arrays)
        wave = lg.exp(1j * k) * lg.roll(z, 2, 0).conj() / z
        value = abs(wave - wave.sum(1, keepdims=True)).sum() + wave.imag.sum()
        value.backward()
        return value, z.grad, k.grad

    expected = lg.compute(*results())
    tune(compiled=True)
    assert "multiply+divide" in str(lg.explain(results()[0]))
    for found, wanted in zip(lg.compute(*results()), expected, strict=True):
        assert_same(found, wanted)
