"""A product is out of range only if its exact value is, wherever it is chunked."""

import math
from fractions import Fraction
from itertools import accumulate
from operator import mul

import numpy as np
import pytest

import locograd as lg
from tests.functions.generators import pick
from tests.support import assert_same, chunked_at_random

NAN, INF = math.nan, math.inf


@pytest.mark.parametrize("chunks", [4, 2])
def test_a_zero_outlasts_factors_that_overflow(chunks, anywhere):
    x = lg.tensor([0, 1e200, 1e200, 1e200], chunks=chunks, requires_grad=True)
    assert_same(x.prod(), 0.0)
    assert_same(x.cumprod(), np.zeros(4))
    assert_same(x[::-1].prod(), 0.0)
    for function in (lg.prod, lambda x: x.cumprod().sum()):
        assert_same(lg.grad(function)(x), [INF, 0, 0, 0])


def rounded(exact, dtype):
    size = float(abs(exact)) if abs(exact) <= float(np.finfo(dtype).max) else INF
    return np.array(size if exact >= 0 else -size, dtype)


@pytest.mark.parametrize(("dtype", "large"), [("float64", 2.0**600), ("float32", 2.0**80)])
@pytest.mark.parametrize("rounds", [2, pytest.param(30, marks=pytest.mark.large)])
def test_products_are_those_of_exact_arithmetic(dtype, large, rounds, pretend):
    pretend(2)
    random = np.random.default_rng(0)
    for turn in range(rounds):
        values = [pick(random, [large, large, 1 / large, 1 / large, 3, 0.5] * 3 + [0]) for _ in range(9)]
        array, exact = np.array(values, dtype), list(map(Fraction, values))
        x = chunked_at_random(random, array) if turn % 2 else lg.tensor(array, chunks=1)
        running, others = list(accumulate(exact, mul)), [math.prod(exact[:i] + exact[i + 1 :]) for i in range(9)]
        results = lg.compute(x.cumprod(), x.prod()[None], lg.grad(lg.prod)(x))
        for result, numbers in zip(results, [running, running[-1:], others], strict=True):
            np.testing.assert_allclose(result, [rounded(number, dtype) for number in numbers], rtol=1e-6)
        chunked, whole = lg.compute(*map(lg.grad(lambda x: x.cumprod().sum()), [x, array]))
        np.testing.assert_allclose(chunked, whole, rtol=1e-6)


@pytest.mark.parametrize("chunks", [-1, 70_001])
def test_a_long_product_that_sinks_and_comes_back(chunks):
    x = lg.tensor(np.repeat([[0.5, -2.0], [2.0, 0.5]], 50_000, 0), chunks={0: chunks})
    assert_same(x.prod(0), [1.0, 1])
    assert_same(x.cumprod(0)[[2, 49_999, -2, -1]], [[0.125, -8], [0, INF], [0.5, 2], [1, 1]])


@pytest.mark.parametrize("chunks", [3, 1])
def test_the_gradient_of_a_product_with_factors_that_are_not_finite(chunks):
    def gradient(function, values):
        return lg.grad(lambda x: function(x).sum())(lg.tensor(values, float, chunks=chunks))

    assert_same(gradient(lg.prod, [2, -INF, 3]), [-INF, 6, -INF])
    assert_same(gradient(lg.prod, [2, NAN, 3]), [NAN, 6, NAN])
    assert_same(gradient(lg.prod, [0, INF, 3]), [INF, 0, NAN])
    assert_same(gradient(lg.cumprod, [2, -INF, 3]), [-INF, 8, -INF])
    assert_same(gradient(lg.cumprod, [2, NAN, -1]), [NAN, 0, NAN])
    assert_same(gradient(lambda x: x.cumprod()[:2], [2, 5, NAN]), [6.0, 2, 0])
    assert_same(lg.grad(lambda x: lg.grad(lg.prod)(x)[0])(lg.tensor([2, INF, 3], chunks=chunks))[1:], [3, INF])


@pytest.mark.parametrize("chunks", [2, 1])
def test_a_zero_keeps_its_sign_from_chunk_to_chunk(chunks):
    x = lg.tensor([-0.0, -0.0, -0.0, 0.0], chunks=chunks)
    assert_same(1 / x.cumsum(), [-INF, -INF, -INF, INF])
    assert_same(1 / x[1:].cumprod(), [-INF, INF, INF])
    assert_same(1 / (x + np.array([-0.0, 2, 3, 4])).cumprod(), [-INF] * 4)
