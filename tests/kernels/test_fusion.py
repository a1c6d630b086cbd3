"""Reductions and shifts join the kernels around them, and change no result."""

from functools import partial

import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._kernels import FusedKernel
from locograd._kernels.fusion.fused_op import FusedOp
from locograd.nn import functional
from tests.support import assert_same, chunked_at_random

SINGLE = np.dtype("float32")


def laplacian(u):
    return lg.roll(u, 1, 0) + lg.roll(u, -1, 0) + lg.roll(u, 1, 1) + lg.roll(u, -1, 1) - 4 * u


PROGRAMS = {
    "layer norm": (lambda x, w: functional.layer_norm(x + 1, 11, w, w), (3, 4, 11), (11,)),
    "group norm": (lambda x, w: functional.layer_norm(x, (4, 5)) * w, (3, 4, 5), (4, 1)),
    "softmax": (lambda x, w: functional.softmax(x * w) + lg.logsumexp(x, -1, keepdims=True), (5, 19), (5, 1)),
    "two kinds of row": (
        lambda x, w: (x - x.max(2, keepdims=True)) / (x * x + w).sum((1, 2), keepdims=True),
        (3, 4, 5),
        (),
    ),
    "batch norm": (lambda x, w: functional.batch_norm(x.mT, None, None, w, w, True), (6, 9, 3), (3,)),
    "stencil": (lambda u, k: u + k * laplacian(u * u), (7, 10), ()),
    "corners": (lambda u, k: lg.pad(k * u[2:, 1:-1] - u[:-2, 2:], 1) * lg.roll(u, (2, -3), (0, 1)), (7, 10), ()),
    "rolled row": (lambda u, k: functional.softmax(lg.concatenate([u, lg.roll(u, 2, 0)], 1) * k), (7, 5), (10,)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_kernels_give_what_single_ops_give(name, pretend, tune):
    function, *shapes = PROGRAMS[name]
    random = np.random.default_rng(0)
    arrays = [random.uniform(0.5, 2, shape) for shape in shapes]

    def results(make):
        leaves = [make(array) for array in arrays]
        value = function(*leaves)
        value.backward(np.cos(np.arange(value.size)).reshape(value.shape))
        return lg.compute(value, *(leaf.grad for leaf in leaves))

    def by_rows(array):
        return lg.tensor(array, chunks={0: 2} if array is arrays[0] else None, requires_grad=True)

    expected = results(lambda array: lg.tensor(array, requires_grad=True))
    pretend(2)
    tune(compiled=True)
    make = partial(chunked_at_random, random, requires_grad=True) if name in ("corners", "softmax") else by_rows
    for result, wanted in zip(results(make), expected, strict=True):
        assert_same(result, wanted)


def kernels_of(*tensors):
    """The ops that touch whole arrays."""
    return [op for stage in lg.explain(*tensors).stages for op in stage.ops if "+" in op or op in ("sum", "roll")]


def test_a_normalisation_is_one_kernel_each_way():
    x, w, b = (lg.tensor(np.ones(shape, SINGLE), requires_grad=True) for shape in [(4096, 512), 512, 512])
    lg.square(functional.layer_norm(x, 512, w, b) @ np.ones((512, 2), SINGLE)).sum().backward()
    forward, backward = kernels_of(x.grad, w.grad, b.grad)
    assert (forward.count("sum"), backward.count("sum")) == (2, 4)


def test_a_stencil_step_is_one_kernel(pretend):
    pretend(2)
    u = lg.tensor(np.ones((2048, 1024), SINGLE), chunks=(1024, 1024))
    [kernel] = kernels_of(u + 0.1 * laplacian(u))
    assert kernel.count("roll") == 4


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("shape", [(1_000_003, 2), (2, 1_000_003)])
def test_long_sums_stay_accurate(shape, axes):
    x = np.full(shape, 0.1, SINGLE)
    total = FusedKernel((FusedOp("add", SINGLE, (0,), axes),), (1,))(HOST, x)
    np.testing.assert_allclose(total, x.sum(axes, float, keepdims=True), rtol=5e-7)
    assert total.dtype == SINGLE


@pytest.mark.parametrize("dtype", [SINGLE, np.dtype("int8"), np.dtype("uint64")], ids=str)
def test_reductions_of_any_layout_keep_nan_and_wrap_around(dtype):
    x = np.random.default_rng(0).integers(-120, 120, (5, 21, 4)).astype(dtype)
    if dtype == SINGLE:
        x[0, 3, 1] = x[4, 20, 2] = np.nan
        x[2] = -np.inf
    cases = [(name, axes) for name in ("add", "maximum", "minimum") for axes in [(1,), (0, 2)]]
    kernel = FusedKernel(tuple(FusedOp(name, dtype, (0,), axes) for name, axes in cases), tuple(range(1, 7)))
    for view in (x[::-1], np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2)):
        for (name, axes), result in zip(cases, kernel(HOST, view), strict=True):
            np.testing.assert_array_equal(
                result, getattr(np, name).reduce(view, axes, dtype, keepdims=True), strict=True
            )


def test_casts_between_all_dtypes_are_numpys():
    dtypes = [np.dtype(name) for name in ("bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "f4", "f8")]
    inputs = [np.resize([0, 1, 2.75, 100, 127 if d.kind == "f" else -3], 13).astype(d) for d in dtypes]
    pairs = [(i, dtype) for i in range(len(dtypes)) for dtype in dtypes]
    kernel = FusedKernel(tuple(FusedOp("cast", dtype, (i,)) for i, dtype in pairs), tuple(range(9, 9 + len(pairs))))
    for (i, dtype), result in zip(pairs, kernel(HOST, *inputs), strict=True):
        np.testing.assert_array_equal(result, inputs[i].astype(dtype), strict=True)


@pytest.mark.parametrize(("dtype", "channels"), [("float32", 16), ("float32", 43), ("float64", 3), ("complex64", 24)])
def test_short_rows_go_by_columns_whatever_their_number_and_strides(dtype, channels):
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    peak = "add" if dtype.kind == "c" else "maximum"
    ops = [FusedOp("multiply", dtype, (0, 1)), FusedOp("subtract", dtype, (3, 2))]
    ops += [FusedOp("add", dtype, (4,), (0, 1)), FusedOp(peak, dtype, (3,), (1,))]
    kernel = FusedKernel(tuple(ops), (4, 5, 6))
    for rows in (2, 16, 37):
        shapes = (3, 2 * rows, channels + 1), (channels,), (3, rows, 1)
        x, scale, shift = (
            (random.normal(size=shape) * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype) for shape in shapes
        )
        x = x[:, ::2, 1:]
        wide = x.astype(np.result_type(dtype, float)) * scale
        expected = wide - shift, (wide - shift).sum((0, 1), keepdims=True), getattr(np, peak).reduce(wide, 1)[:, None]
        for result, wanted in zip(kernel(HOST, x, scale, shift), expected, strict=True):
            assert_same(result, wanted.astype(dtype), 1e-11 if dtype == "f8" else 1e-5)
