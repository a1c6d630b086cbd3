"""Sums in float32 are accurate at any length, along any axis and in any layout."""

import numpy as np
import pytest

import locograd as lg

REDUCTIONS = ["sum", "mean", "std", "var", "nansum", "nanmean", "nanstd", "nanvar"]


def temperatures(*shape):
    return 290 + np.random.default_rng(0).standard_normal(shape, "float32")


def assert_accurate(results, expected):
    for result, exact in zip(lg.compute(*results), expected, strict=True):
        assert result.dtype == "float32"
        np.testing.assert_allclose(result, exact, rtol=1e-5)


@pytest.mark.parametrize("rows", [400_000, pytest.param(4_000_000, marks=pytest.mark.large)])
def test_the_mean_and_spread_of_many_rows_in_one_chunk(rows, anywhere):
    array = temperatures(rows, 2)
    x = lg.tensor(array, chunks=-1)
    assert_accurate([x.mean(0), x.std(0)], [array.mean(0, float), array.std(0, float)])


@pytest.mark.parametrize(
    ("view", "axes"),
    [
        (lambda x: x.reshape(-1, 2), 0),
        (lambda x: x.reshape(-1, 2).T, 1),
        (lambda x: x.reshape(2, -1, 3), 1),
        (lambda x: x.reshape(-1, 3, 2), (0, 2)),
        (lambda x: x.reshape(-1, 3)[:, :2], None),
        (lambda x: x.reshape(2, -1)[:, ::-1], 1),
    ],
    ids=["rows", "transposed", "middle", "two axes", "with gaps", "reversed"],
)
def test_every_sum_in_every_layout(view, axes):
    array = temperatures(420_000)
    x, exact = view(lg.tensor(array)), view(array).astype(float)
    assert_accurate(
        [*(getattr(lg, name)(x, axes) for name in REDUCTIONS), lg.linalg.norm(x, axis=axes)],
        [*(getattr(np, name)(exact, axes) for name in REDUCTIONS), np.linalg.norm(exact, axis=axes)],
    )


def test_rows_of_over_a_million():
    array = temperatures(2, 1_100_000)
    assert_accurate([lg.tensor(array).sum(1), lg.tensor(array).sum()], [array.sum(1, float), array.sum(dtype=float)])


@pytest.mark.parametrize("chunks", [-1, 100_000])
def test_running_sums(chunks):
    array = temperatures(300_000, 2)
    x, exact = lg.tensor(array, chunks={0: chunks}, requires_grad=True), array.astype(float)
    x.cumsum(0).backward(array)
    assert_accurate([x.cumsum(0), x.T.cumsum(1).T, x.grad], [*[exact.cumsum(0)] * 2, exact[::-1].cumsum(0)[::-1]])


@pytest.mark.parametrize("chunks", [-1, 150_000])
def test_logsumexp_and_the_gradient_of_a_broadcast(chunks):
    array = np.full((300_000, 2), -12, "float32")
    array[::150_000] = -11
    x, bias = lg.tensor(array, chunks={0: chunks}), lg.zeros(2, "float32", requires_grad=True)
    ((x / 7) * bias).sum().backward()
    exact = array.astype(float)
    assert_accurate([lg.logsumexp(x, 0), bias.grad], [np.log(np.exp(exact).sum(0)), exact.sum(0) / 7])


def test_small_chunks_after_a_large_term():
    array = np.ones(400, "float32")
    array[0] = 2**24
    x, logs = lg.tensor(array, chunks=1), lg.tensor(np.log(array / 2**24 * 1.5), chunks=1)
    assert_accurate([x.sum(), x.cumsum()[-1], lg.logsumexp(logs)], [*[2**24 + 399] * 2, np.log(1.5 + 598.5 / 2**24)])


@pytest.mark.parametrize(("dtype", "first", "count"), [("float32", 2**24, 320), (lg.bfloat16, 256, 64)])
def test_the_gradients_of_many_uses_of_a_value(dtype, first, count):
    gradient = lg.grad(lambda w: sum(w * factor for factor in [1] * count + [first]))(lg.ones((), dtype))
    assert gradient.item() == pytest.approx(first + count, rel=1e-5)
