"""Every op gives on a GPU what it gives on the CPU, and refuses the same."""

import dask.config
import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._base.dtypes import bfloat16
from locograd._kernels import FusedKernel
from locograd._kernels.cuda import namespace_for
from locograd._kernels.fusion.fused_op import FusedOp
from locograd._ops.math.elementwise import FUNCTIONS, call
from locograd._ops.random import philox
from locograd.nn import functional
from tests.ops.composed_table import COMPOSED
from tests.ops.table import ROWS
from tests.ops.test_table import check, check_every_op, generator, in_two_chunks
from tests.support import assert_same, chunked_at_random

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC to compile the kernels of all

SPECIAL = [0.0, -0.0, 1.0, -2.5, 0.3, 1e30, np.inf, -np.inf, np.nan]
SINGLE = np.dtype("float32")


def normal(*shape, dtype=float, **options):
    return lg.tensor(np.random.default_rng(shape).standard_normal(shape).astype(dtype), **options)


def run_on_both(kernel, *inputs):
    xp = namespace_for("cuda:0")
    xp.activate()
    there = xp.run(kernel, [xp.asarray(x) for x in inputs])
    return zip(xp.fetch(dict(enumerate(there))).values(), kernel(HOST, *inputs), strict=True)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_the_table_chunked_at_random_over_two_locales(row, on_gpu, pretend):
    pretend(2)
    check(row, generator(row), chunked_at_random)


def test_the_special_functions(on_gpu):
    """They are one op, but each has its own `forward`."""
    for row in COMPOSED:
        if row.name in lg.special.__all__:
            check(row, generator(row), in_two_chunks)


def test_every_op_fused_and_in_tiles(on_gpu, pretend, tune):
    pretend(1)
    tune(compiled=True, tiled=True)
    check_every_op([in_two_chunks])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8", "bool"])
def test_every_function_of_a_kernel_at_special_values(dtype, cuda):
    values = np.array(SPECIAL if dtype.startswith("float") else [0, 1, 2, 100, -3, -(1 << 31)]).astype(dtype)
    inputs, ops = [np.repeat(values, len(values)), np.tile(values, len(values))], []
    for name, function in FUNCTIONS.items():
        if function.expression and name not in ("cast", "where"):
            arity = 1 + ("{1}" in function.expression)
            try:
                node = call(name, *(lg.tensor(array)._node for array in inputs[:arity]))
            except TypeError:
                continue  # NumPy lacks it for this dtype too
            if all(source.dtype == dtype for source in node.inputs):
                ops.append(FusedOp(name, node.dtype, (0, 1)[:arity]))
    assert len(ops) > 10
    kernel = FusedKernel(tuple(ops), tuple(range(2, 2 + len(ops))))
    for op, (actual, expected) in zip(ops, run_on_both(kernel, *inputs), strict=True):
        if FUNCTIONS[op.function].source:
            np.testing.assert_array_equal(actual, expected, op.function, strict=True)
        else:
            assert_same(actual, expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("width", [1, 33, 1500])
def test_rows_and_totals_in_one_kernel(width, cuda):
    """A softmax times a weight, with its peaks, and its sums across the rows."""
    x = np.random.default_rng(0).standard_normal((2, 3, width)).astype(SINGLE)
    x[1, 2, -1] = np.nan
    steps = [("maximum", (0,), (2,)), ("subtract", (0, 2), ()), ("exp", (3,), ()), ("add", (4,), (2,))]
    steps += [("divide", (4, 5), ()), ("multiply", (6, 1), ()), ("add", (7,), (1,))]
    kernel = FusedKernel(tuple(FusedOp(name, SINGLE, *rest) for name, *rest in steps), (2, 7, 8))
    for actual, expected in run_on_both(kernel, x, x[0, 0]):
        assert_same(actual, expected, 1e-6)


@pytest.mark.parametrize(
    ("shape", "axes", "order"),
    [
        ((5000, 3), (0,), (0, 1)),
        ((2, 30000), (1,), (0, 1)),
        ((9, 40, 5, 7), (0, 2, 3), (0, 2, 3, 1)),
        ((70, 9), (0, 1), (1, 0)),
    ],
)
def test_totals_of_any_layout_beside_what_they_add_up(shape, axes, order, cuda):
    x = np.random.default_rng(0).standard_normal([shape[axis] for axis in order], SINGLE).transpose(np.argsort(order))
    steps = [("square", (0,), ()), ("add", (1,), axes), ("maximum", (0,), axes), ("add", (0,), (0,))]
    ops, xp = tuple(FusedOp(name, SINGLE, *rest) for name, *rest in steps), namespace_for("cuda:0")
    xp.activate()
    there = xp.asarray(x.transpose(order)).transpose(np.argsort(order).tolist())
    results = xp.run(FusedKernel(ops, (1, 2, 3, 4)), [there])
    assert results[0].strides == there.strides
    expected = [
        x * x,
        (x * x).sum(axes, float, keepdims=True),
        x.max(axes, keepdims=True),
        x.sum(0, float, keepdims=True),
    ]
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual.get(), wanted.astype(SINGLE), 2e-5)


def test_a_kernel_with_more_reductions_than_shared_memory_would_hold(on_gpu, tune):
    tune(compiled=True)
    x = np.random.default_rng(0).random((3, 5))
    y = leaf = lg.tensor(x, requires_grad=True)
    for _ in range(26):
        y = y / y.sum(-1, keepdims=True)
    (y * np.arange(5.0)).sum().backward()
    actual = lg.compute(y, leaf.grad)
    total = x.sum(-1, keepdims=True)
    assert_same(actual[0], x / total)
    assert_same(actual[1], (np.arange(5.0) - (x / total) @ np.arange(5.0)[:, None]) / total)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), bfloat16], ids=str)
@np.errstate(all="ignore")
def test_a_kernel_rounds_a_half_type_after_each_op_as_numpy_does(dtype, cuda):
    every = np.arange(1 << 16, dtype="uint16").view(dtype)
    x = every[~((abs(every) < 1e-18) & (every != 0))]  # a GPU flushes the denormals of float32
    ops = (FusedOp("multiply", dtype, (0, 1)), FusedOp("add", dtype, (2, 0)), FusedOp("cast", SINGLE, (3,)))
    xp, factor = namespace_for("cuda:0"), np.array(1.37, dtype)
    xp.activate()
    actual = xp.run(FusedKernel(ops, (4,)), [x, factor]).get()
    np.testing.assert_array_equal(actual, (x * factor + x).astype(SINGLE), strict=True)


def test_random_bits_are_the_cpus(cuda):
    xp, indices = namespace_for("cuda:0"), np.array([0, 1, 1 << 32, (1 << 64) - 1], "uint64")
    xp.activate()
    for seed, draw in [(0, 0), ((1 << 64) - 1, 0x123456789ABCDEF0)]:
        assert_same(
            xp.philox(xp.asarray(indices), xp.asarray([seed, draw], "uint64")).get(), philox(HOST, indices, seed, draw)
        )


def test_random_values(like_the_cpu):
    options = {"size": (9, 4), "chunks": (4, 3)}
    draw = lg.random
    like_the_cpu(
        lambda: [draw.normal(**options), draw.uniform(**options), draw.integers(0, 9, **options), draw.permutation(9)]
    )


@pytest.mark.parametrize("dtype", [np.dtype("float16"), bfloat16], ids=str)
def test_halves(dtype, like_the_cpu):
    def results():
        x = normal(12, 16, dtype=dtype, chunks=5, requires_grad=True)
        y = lg.where(x > 0, lg.tanh(x) * 2, x)[[3, 3, 1]] @ x.T
        y.sum().backward()
        return y, x.grad, lg.sort(x, axis=1), lg.cumsum(x, axis=1), x.max(0)

    like_the_cpu(results, 2e-2)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int64", "uint64"])
def test_functions_that_cupy_defines_otherwise_are_numpys(dtype, on_gpu):
    is_float = dtype.startswith("float")
    values = [*SPECIAL, 0.1, 3, 1e10, -7.5] if is_float else [0, 1, 2, 7, 8, 63, 64, -1, -3, (1 << 60) + 1, -(1 << 63)]
    x = np.array(values).astype(dtype)[:, None]
    names = ["remainder", "floor_divide", "fmod", *["left_shift", "right_shift"] * (not is_float)]
    for name in names:
        with np.errstate(all="ignore"):
            actual, expected = getattr(lg, name)(lg.tensor(x), x.T).compute(), getattr(np, name)(x, x.T)
        np.testing.assert_array_equal(actual, expected, name, strict=True)
        assert_same(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


def test_the_first_nan_is_the_extreme(on_gpu):
    x = np.array([[1, np.nan, 5, np.nan], [3, 9, 9, -2]])
    assert_same(lg.argmax(lg.tensor(x), 1), [1, 1])
    assert_same(lg.argmin(lg.tensor(x), 1), [1, 3])


def test_a_negative_zero_keeps_its_sign(on_gpu):
    assert_same(lg.arctan2(-0.0, lg.tensor([-1.0, -2.0, -3.0])), np.full(3, -np.pi))


def test_arrays_without_elements(like_the_cpu):
    def results():
        rows, stack = lg.tensor(np.ones((0, 4)), requires_grad=True), normal(2, 3, 3, requires_grad=True)
        found = [lg.cumsum(rows, 1), lg.cumprod(rows, 1), lg.sort(rows, 1), lg.topk(rows, 2)[0], rows.max(1)]
        found += [rows.T @ rows, rows.sum(0), rows[:, [1, 1]], lg.linalg.solve(stack, np.ones((2, 3, 0)))]
        sum(value.sum() for value in found).backward()
        return [*found, rows.grad, stack.grad]

    like_the_cpu(results)


def test_bad_values_are_refused_with_the_line_and_nothing_is_written(on_gpu, tmp_path):
    x, indices = normal(4, 3), lg.tensor(np.array([1, 7, 9], "uint8"))
    with pytest.raises(IndexError, match=r"index 7 is out of bounds.*test_ops\.py"):
        x[indices].compute()
    with pytest.raises(IndexError, match="label 7 is out of range"):
        functional.cross_entropy(x[:3], indices).item()
    with pytest.raises(IndexError, match="index 7"):
        x[indices].to_zarr(tmp_path / "bad.zarr")
    assert not list(tmp_path.rglob("c/*"))
    with pytest.raises(lg.linalg.LinAlgError, match="singular"):
        lg.linalg.inv(lg.zeros((3, 3))).compute()
    with pytest.raises(ValueError, match="negative integer powers"):
        (lg.arange(3) ** lg.tensor([1, -1, 2])).compute()
    assert_same(x[indices % 4], x.compute()[[1, 3, 1]])


def test_a_tensor_is_made_of_a_device_array(on_gpu):
    assert [locale.device for locale in lg.locales()] == ["cuda:0"]
    there = namespace_for("cuda:0").arange(6.0)
    x = lg.tensor(there, chunks=4)
    there += 1
    with dask.config.set({"locograd.device": "cpu"}):
        assert_same(x * 2, 2 * np.arange(6.0))
