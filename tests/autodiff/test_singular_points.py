"""First and second derivatives where a formula meets 0 * inf, or a NaN that is left out."""

import math

import numpy as np
import pytest
import xarray as xr

import locograd as lg
from locograd.linalg import norm
from locograd.nn import functional
from tests.support import assert_same

NAN, INF = math.nan, math.inf
any_chunks = pytest.mark.parametrize("chunks", [-1, 1])


def gradients(function, values, chunks):
    """By `backward`, and as one that can be differentiated again."""
    x = lg.tensor(values, float, chunks=chunks, requires_grad=True)
    function(x).backward()
    return lg.compute(x.grad, lg.grad(function)(x))


def curvatures(function, values, chunks=-1):
    """The first row of the Hessian, in reverse and in forward mode."""
    x, first = lg.tensor(values, float, chunks=chunks), np.eye(len(values))[0]
    return lg.compute(lg.grad(lambda x: lg.grad(function)(x)[0])(x), lg.jvp(lg.grad(function), (x,), (first,))[1])


@any_chunks
def test_a_spread_or_a_length_of_zero_has_a_gradient_of_zero(chunks, anywhere):
    for function, values in [(lg.std, [2, 2, 2]), (lambda x: lg.sqrt(lg.sum(x**2)), [0, 0])]:
        for gradient in gradients(function, values, chunks):
            assert_same(gradient, np.zeros(len(values)))


@any_chunks
def test_so_has_every_way_to_write_it(chunks):
    for function in [
        lambda x: lg.nanstd(x + np.array([2, NAN])),
        lambda x: lg.sqrt(x.var()),
        lambda x: lg.sqrt((x * x).mean()),
        lambda x: lg.sqrt(x @ x),
        lambda x: (x**2).sum() ** 0.5,
        lambda x: (abs(x) ** 3).sum() ** (1 / 3),
        lambda x: lg.sqrt((lg.stack([x, x]) ** 2).sum(1)).sum(),
        lambda x: lg.sqrt(1 - lg.cos(x)).sum(),
        lambda x: norm(x + 1e-200) + (x + np.array([0, 1e-200])).std(),
    ]:
        for gradient in gradients(function, [0, 0], chunks):
            assert_same(gradient, np.zeros(2))


@any_chunks
def test_a_slope_that_is_infinite_or_unknown_is_not_made_zero(chunks):
    for function, values, expected in [
        (lambda x: lg.sqrt(x.sum()), [1, -1], [INF, INF]),
        (lambda x: lg.log(lg.exp(x).sum()), [-1000, -1000], [NAN, NAN]),
        (lambda x: lg.log(functional.sigmoid(x)).sum(), [-1000, 0], [NAN, 0.5]),
    ]:
        for gradient in gradients(function, values, chunks):
            assert_same(gradient, expected)


@any_chunks
def test_a_rolling_spread_of_one_value_has_a_finite_gradient(chunks, anywhere):
    x = lg.tensor([1.0, 3.0, 3.0, 2.0], chunks=chunks, requires_grad=True)
    xr.DataArray(x, dims="t").rolling(t=2, min_periods=1).std().sum().data.backward()
    assert_same(x.grad, [-0.5, 0.5, 0.5, -0.5])


@any_chunks
def test_a_nan_that_is_left_out_never_reaches_a_second_derivative(chunks, anywhere):
    data = lg.tensor([1, NAN, 2], chunks=chunks)
    assert lg.grad(lg.grad(lambda k: lg.nansum((k * data - 1) ** 2)))(1.0).item() == 10


@pytest.mark.parametrize(
    "function",
    [
        lambda k, data: lg.nanmean(lg.exp(k * data)) ** 2,
        lambda k, data: lg.nanstd(lg.sin(k * data)),
        lambda k, data: lg.nanmax(data / k) * lg.nanprod(k + data),
        lambda k, data: lg.nansum(lg.sqrt(k * data)) ** 3,
        lambda k, data: lg.cumprod(k * data)[1],
        lambda k, data: lg.nansum(abs(k - data) ** 2.5),
    ],
)
def test_it_is_as_if_the_nan_were_not_there(function):
    data = lg.tensor([1, 2, 4, NAN], chunks=3)
    for curvature in curvatures(lambda k: function(k[0], data), [0.7]):
        ahead, here, behind = (function(0.7 + h, data[:3]).item() for h in (1e-4, 0, -1e-4))
        assert_same(curvature, [(ahead - 2 * here + behind) / 1e-8], 1e-5)


SMOOTH_AT_ZERO = {
    "norm ** 2": (lambda x: norm(x) ** 2, 2),
    "norm * norm": (lambda x: norm(x) * norm(x), 2),
    "root": (lambda x: lg.sqrt((x * x).sum()) ** 2, 2),
    "root of a product": (lambda x: lg.sqrt(x @ x) ** 2, 2),
    "power": (lambda x: ((x * x).sum() ** 0.5) ** 2, 2),
    "gaussian": (lambda x: lg.exp(-((norm(x) / 2) ** 2)), -0.5),
    "cosh": (lambda x: lg.cosh(norm(x)), 1),
    "std": (lambda x: x.std() ** 2, 0.5),
    "hypot": (lambda x: lg.hypot(x[0], x[1]) ** 2, 2),
    "abs": (lambda x: lg.cosh(abs(x)).sum(), 1),
    "1-norm": (lambda x: norm(x[:1], 1) ** 2, 2),
    "3-norm": (lambda x: norm(x[:1], 3) ** 2, 2),
    "checkpoint": (lambda x: lg.checkpoint(norm)(x) ** 2, 2),
}


@pytest.mark.parametrize("chunks", [-1, pytest.param(1, marks=pytest.mark.large)])
@pytest.mark.parametrize("name", SMOOTH_AT_ZERO)
def test_a_second_derivative_through_a_kink_is_right_or_nan(name, chunks):
    function, exact = SMOOTH_AT_ZERO[name]
    for curvature in curvatures(function, [0, 0], chunks):
        assert curvature[0] == exact or math.isnan(curvature[0])
    for gradient in gradients(function, [0, 0], chunks):
        assert_same(gradient, np.zeros(2))


def test_a_kink_that_does_not_count_leaves_second_derivatives_alone():
    def distances(x):
        return lg.sqrt((x[:, None] - x) ** 2)

    apart = ~np.eye(2, dtype=bool)
    for function, values, expected in [
        (lambda x: (lg.where(apart, distances(x), 0) ** 2).sum(), [1, 3], [4.0, -4]),
        (lambda x: ((distances(x) * apart) ** 2).sum(), [1, 3], [4.0, -4]),
        (lambda x: (distances(x) ** 2)[0, 1], [1, 3], [2.0, -2]),
        (lambda x: (norm(x * np.array([[0, 0], [1, 1]]), axis=1) ** 2).sum(), [1, 3], [2.0, 0]),
        (lambda x: (abs(x) ** 2).sum(), [0, 0], [2.0, 0]),
        (lambda x: norm(x, 3), [0, 2], [0.0, 0]),
        (lambda x: lg.sqrt(x).sum(), [0, 1], [-INF, 0]),
        (lambda x: x[0] ** x[1], [4, 0], [0, 0.25]),
        (lambda x: (x ** np.arange(3)[:, None]).sum(), [0, 0], [2.0, 0]),
    ]:
        for curvature in curvatures(function, values):
            assert_same(curvature, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: lg.linalg.solve(a, a[..., :1] + 1),
        lambda a: lg.linalg.solve_triangular(a, a + 1),
        lg.linalg.inv,
        lambda a: lg.linalg.slogdet(a).logabsdet,
    ],
    ids=["solve", "solve_triangular", "inv", "slogdet"],
)
def test_a_matrix_of_nan_that_is_left_out_never_reaches_a_derivative(function):
    stack = lg.tensor([[[2, 1], [1, 3]], [[1, NAN], [NAN, 1]]], chunks={0: 1})
    losses = [lambda k, a=a: (function(a + k[0])[0] ** 2).sum() for a in (stack, stack[:1])]
    actual, expected = ([*gradients(loss, [0.5], -1), *curvatures(loss, [0.5])] for loss in losses)
    assert np.isfinite(expected).all()
    assert_same(np.array(actual), expected)
