"""Ties, zeros, NaN, infinities, large offsets and narrow dtypes."""

import math

import numpy as np
import pytest

import locograd as lg
from locograd._autodiff.reverse import gradients
from locograd.nn import functional
from tests.functions.generators import CALLS, some_call
from tests.support import assert_same, chunked_at_random

NAN, INF = math.nan, math.inf


def gradient(function, values, chunks=2):
    x = lg.tensor(values, "float64", chunks=chunks, requires_grad=True)
    function(x).sum().backward()
    return x.grad


def test_tied_maxima_share_the_gradient_across_chunks(anywhere):
    assert_same(gradient(lg.max, [5, 5, 1, 5]), [1 / 3, 1 / 3, 0, 1 / 3])
    assert_same(gradient(lg.nanmax, [5, NAN, 1, 5]), [0.5, 0, 0, 0.5])


def test_a_repeated_index_adds_up_its_gradients(anywhere):
    assert_same(gradient(lambda x: x[[0, 0, 2, 0]], [1, 2, 3]), [3.0, 0, 1])


def test_a_nan_that_is_left_out_never_reaches_a_gradient(anywhere):
    data = lg.tensor([1, 2, NAN], chunks=2)
    assert gradient(lambda s: lg.nansum(s * data), 1).item() == 3
    assert gradient(lambda s: lg.nanmean(s * data), 1).item() == 1.5
    assert gradient(lambda s: lg.nanvar(s * data), 1).item() == 0.5
    assert gradient(lambda s: lg.cumprod(s * data)[:2], 1).item() == 5


def test_a_chunk_of_minus_infinity_does_not_spoil_a_softmax(anywhere):
    x = lg.tensor([-INF, -INF, 0, 0], chunks=2)
    assert_same(functional.softmax(x, 0), [0, 0, 0.5, 0.5])
    assert_same(lg.logsumexp(x), math.log(2))


@pytest.mark.parametrize("convert", [np.asarray, lg.tensor])
@pytest.mark.parametrize("before, shape", [((), (0,)), ((), (0, 4)), ((), (3, 0)), ((slice(1, 3),), (0,))])
def test_an_empty_mask_fits_any_axis(before, shape, convert):
    values, mask = np.arange(12.0).reshape(3, 4), np.zeros(shape, bool)
    x, key = lg.tensor(values, chunks=2), (*before, convert(mask))
    assert_same(x[key], values[(*before, mask)])
    assert_same(lg.grad(lambda x: x[key].sum())(x), np.zeros((3, 4)))
    x[key] = 7
    assert_same(x, values)


@pytest.mark.parametrize("k", [2**63 - 1, 2**70, -(2**70)])
def test_a_diagonal_may_lie_any_distance_outside(k):
    assert_same(lg.eye(3, 2, k), np.zeros((3, 2)))
    assert_same(lg.tril(lg.ones((3, 2)), k), np.full((3, 2), float(k > 0)))
    assert_same(lg.triu(lg.ones((3, 2)), k), np.full((3, 2), float(k < 0)))


def test_a_mask_may_empty_a_chunk(anywhere):
    x = lg.tensor([[1, 10], [2, 20], [3, 30], [4, 40]], chunks=(2, -1))
    assert x[x[:, 0] > 2].max(1).tolist() == [30, 40]
    assert x[x[:, 0] > 9].compute().shape == (0, 2)


def test_a_pad_longer_than_the_axis_wraps_more_than_once(anywhere):
    assert lg.pad(lg.tensor([1, 2], chunks=1), (0, 3), "wrap").tolist() == [1, 2, 1, 2, 1]
    assert_same(gradient(lambda x: lg.pad(x, (0, 3), "wrap"), [1, 2], 1), [3.0, 2])


def test_a_large_offset_does_not_spoil_a_variance(anywhere):
    x = lg.tensor([1e9, 1e9 + 1, 1e9 + 2], chunks=2)
    assert_same(x.var(), 2 / 3)
    assert_same(lg.nanvar(x), 2 / 3)


def test_the_mean_of_nothing_but_nan_is_nan_with_a_zero_gradient():
    assert math.isnan(lg.nanmean(lg.full(3, NAN, chunks=2)).item())
    for function in (lg.nanmean, lg.nanvar, lg.nanstd, lg.nanmax):
        assert_same(gradient(function, [NAN] * 3), np.zeros(3))
    assert_same(gradient(lambda x: lg.nanmean(x, 1), [[NAN, NAN], [1, NAN]], 1), [[0.0, 0], [1, 0]])


@pytest.mark.parametrize("values", [[2, 3, 5, 7], [2, 0, 5, 7], [2, 0, 5, 0], [0, 0, 0, 7]])
@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_products_have_the_right_first_and_second_derivatives_at_zeros(name, values):
    def exact(*axes, at=np.array(values, float)):  # noqa: B008
        """A product is linear in each factor, so a difference of one is its derivative."""
        if not axes:
            return getattr(np, name)(at).sum()
        return exact(*axes[1:], at=at + np.eye(4)[axes[0]]) - exact(*axes[1:], at=at)

    x, one = lg.tensor(values, float, chunks=2, requires_grad=True), lg.tensor(1.0)._node
    first = lg.Tensor(*gradients(getattr(lg, name)(x).sum()._node, one, [x._node]))
    assert_same(first, [exact(i) for i in range(4)])
    for i in range(4):
        assert_same(lg.Tensor(*gradients(first[i]._node, one, [x._node])), [exact(i, j) for j in range(4)])


def test_an_element_on_a_bound_of_clip_keeps_its_gradient():
    assert_same(gradient(lambda x: x.clip(0, 1), [-1, 0, 0.5, 1, 2]), [0.0, 1, 1, 1, 0])
    assert_same(lg.clip(np.uint8([0, 200]), -5, 999), np.uint8([0, 200]))
    assert_same(lg.clip([1.0, NAN, 3.0], [NAN, 0, 0], 2), [NAN, NAN, 2])


def test_the_gradient_of_a_distance_is_zero_at_the_origin():
    assert_same(gradient(lambda x: lg.hypot(x, 0) + lg.arctan2(x, 0), [0]), [0.0])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 5e-16), ("float32", 3e-7)])
def test_erf_is_accurate_to_rounding(dtype, tolerance):
    x = np.concatenate([np.linspace(-7, 7, 20_001), np.logspace(-30, 0, 500), [INF, -INF, NAN]]).astype(dtype)
    result = lg.erf(x).compute()
    assert result.dtype == dtype
    np.testing.assert_allclose(result, [math.erf(value) for value in x], rtol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint64", "bool"])
def test_compiled_functions_agree_with_numpy_at_special_values(dtype, tune):
    tune(compiled=True)
    with np.errstate(all="ignore"):
        x = np.array([NAN, INF, -INF, 0.0, -0.0, 0.5, 1.5, 2.5, -2.5, -100, 2.0**62 + 1024]).astype(dtype)
    unary, binary = ["floor", "ceil", "trunc", "rint", "isinf", "signbit"], ["fmax", "fmin", "copysign", "logical_xor"]

    def results(m):
        pairs = np.repeat(x, len(x)), np.tile(x, len(x))
        return [getattr(m, name)(x) for name in unary] + [getattr(m, name)(*pairs) for name in binary]

    for actual, expected in zip(lg.compute(*results(lg)), results(np), strict=True):
        assert_same(actual, expected, 0)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), lg.bfloat16], ids=str)
class TestHalfTypes:
    def test_sums_are_formed_in_float32(self, dtype):
        ones = lg.ones(4096, dtype, chunks=3000)
        totals = [ones.sum(), lg.nansum(ones), ones.cumsum()[-1], ones @ ones, lg.einsum("i->", ones)]
        totals += [lg.scatter_add(lg.zeros(1, dtype), np.zeros(4096, int), ones)[0], lg.nanmean(ones) * 4096]
        x = lg.ones(1, dtype, requires_grad=True)
        x[np.zeros(4096, int)].sum().backward()
        for total in lg.compute(*totals, x.grad[0]):
            assert_same(total, dtype.type(4096), 0)

    def test_functions_and_gradients_keep_the_type(self, dtype):
        random = np.random.default_rng(0)
        for number in range(CALLS):
            array = random.uniform(-1, 1, (3, 4)).astype(dtype)
            _, call = some_call(random, array.shape, number)
            x = chunked_at_random(random, array, requires_grad=True)
            result = call(lg, x)
            result.sum().backward()
            value, grad = lg.compute(result, x.grad)
            assert_same(value, call(np, array.astype("float32")).astype(dtype), 2e-2)
            assert grad.dtype == dtype

    def test_nan_sorts_last(self, dtype):
        x = lg.tensor([2, NAN, -1, 0], dtype, chunks=3)
        assert_same(lg.sort(x), np.array([-1, 0, 2, NAN], dtype))
        assert (x.argmax().item(), lg.nanargmax(x).item(), lg.nanmin(x).item()) == (1, 0, -1)
