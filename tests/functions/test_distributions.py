"""The distributions beyond the uniform and the normal one, and their gradients, against SciPy."""

import numpy as np
import pytest
from scipy import linalg, special, stats

import locograd as lg
from tests.support import assert_same, random_chunks

COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
sizes = pytest.mark.parametrize("size", [10_000, pytest.param(2_000_000, marks=pytest.mark.large)])
CASES = [
    ("exponential", (2.5,), stats.expon(0, 2.5)),
    *(("gamma", (a, 3.0), stats.gamma(a, 0, 3.0)) for a in (0.05, 1.0, 2.5, 1e9)),
    *(("beta", ab, stats.beta(*ab)) for ab in [(0.5, 0.5), (0.02, 3.0), (40.0, 2.0)]),
    *(("poisson", (mean,), stats.poisson(mean)) for mean in (0.3, 9.9, 10.0, 47.5, 1e9)),
    *(("binomial", case, stats.binom(*case)) for case in [(1, 0.3), (30, 0.9), (20, 0.5), (500, 0.8), (10**12, 2e-11)]),
]


@sizes
@pytest.mark.parametrize(("name", "parameters", "expected"), CASES, ids=[f"{name}{rest}" for name, rest, _ in CASES])
def test_values_follow_the_distribution(name, parameters, expected, size):
    values = getattr(lg.random, name)(*parameters, size).compute()
    levels = expected.cdf(values)
    if name in ("poisson", "binomial"):  # spread over its step of the distribution function, a count is uniform too
        assert values.dtype == np.int64
        levels -= np.random.default_rng(0).random(size) * (levels - expected.cdf(values - 1))
    assert stats.kstest(levels, "uniform").pvalue > 1e-3
    assert stats.chisquare(np.histogram(levels, size // 100, (0, 1))[0]).pvalue > 1e-3
    assert abs(np.corrcoef(levels[1:], levels[:-1])[0, 1]) < 4 / size**0.5


def test_the_largest_counts_keep_their_spread():
    for values, variance in [(lg.random.poisson(4e15, 10_000), 4e15), (lg.random.binomial(4e15, 0.5, 10_000), 1e15)]:
        assert stats.kstest((values - values.mean()).compute() / variance**0.5, "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, **options: lg.random.gamma(x, 2.0, (6, 4), **options),
        lambda x, **options: lg.random.beta(x, 0.7, (6, 4), **options),
        lambda x, **options: lg.random.exponential(x, (6, 4), **options),
        lambda x, **options: lg.random.poisson(x, (6, 4), **options),
        lambda x, **options: lg.random.binomial(60, x / 50, (6, 4), **options),
        lambda x, **options: lg.random.multivariate_normal(x, lg.diag(x) + 1, 6, **options),
    ],
    ids=["gamma", "beta", "exponential", "poisson", "binomial", "multivariate_normal"],
)
def test_values_depend_on_neither_chunks_nor_jit(draw, pretend):
    def seeded(function, *arguments, **options):
        lg.random.seed(3)
        return function(*arguments, **options)

    x, random = np.array([0.3, 4.0, 12.0, 45.0]), np.random.default_rng(0)
    expected = seeded(draw, lg.tensor(x)).compute()
    assert_same(seeded(lg.jit(draw), lg.tensor(x)), expected)
    pretend(3)
    chunked = seeded(draw, lg.tensor(x, chunks=3), chunks=(chunks := random_chunks(random, (6, 4))))
    assert chunked.chunks == chunks
    assert_same(chunked, expected)
    assert lg.vmap(draw)(np.stack([x, x])).shape == (2, 6, 4)


def test_the_ends_of_the_ranges():
    assert lg.random.gamma([0.0, np.inf]).tolist() == [0, np.inf] and np.isnan(lg.random.gamma(np.nan).item())
    assert lg.random.poisson(0).item() == 0 and lg.random.poisson(3.0, (0, 2)).compute().shape == (0, 2)
    assert lg.random.binomial([0, 7, 7], [0.5, 0, 1]).tolist() == [0, 0, 7]
    assert lg.random.beta(1e-4, 3e-4, 4000, dtype="float32").mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gamma", (-1,)),
        ("exponential", (-1,)),
        ("beta", (1, 0)),
        ("poisson", (np.nan,)),
        ("binomial", (2.5, 0.5)),
        ("binomial", (2, 1.5)),
    ],
)
def test_bad_parameters_are_refused_at_once_or_when_computed(name, parameters):
    with pytest.raises(ValueError, match=f"{name}: .* must"):
        getattr(lg.random, name)(*parameters)
    lazy = getattr(lg.random, name)(*map(lg.tensor, parameters))
    with pytest.raises(ValueError, match=f"{name}: .* must"):
        lazy.compute()


def test_a_gamma_value_keeps_its_quantile_to_second_order():
    shapes = lg.tensor(np.geomspace(0.05, 1e4, 300), requires_grad=True)
    slope = lg.grad(lambda a: lg.random.seed(1) or lg.log(lg.random.gamma(a)).sum())
    first, second = slope(shapes), lg.grad(lambda a: slope(a).sum())(shapes)
    lg.random.seed(1)
    a, levels = shapes.compute(), special.gammainc(shapes.compute(), lg.random.gamma(shapes).compute())
    below, middle, above = (np.log(special.gammaincinv(a * (1 + h), levels)) for h in (-3e-4, 0, 3e-4))
    np.testing.assert_allclose(first.compute(), (above - below) / (6e-4 * a), rtol=1e-6)
    np.testing.assert_allclose(second.compute(), (above - 2 * middle + below) / (3e-4 * a) ** 2, rtol=1e-4)


def test_gradients_are_those_of_the_expectation():
    a, b = (lg.tensor(value, requires_grad=True) for value in (0.8, 2.5))
    lg.random.beta(a, b, 10_000).mean().backward()
    assert [a.grad.item(), b.grad.item()] == pytest.approx([2.5 / 3.3**2, -0.8 / 3.3**2], rel=0.04)
    assert lg.grad(lambda scale: lg.random.exponential(scale, 10_000).mean())(3.0).item() == pytest.approx(1, rel=0.04)


@pytest.mark.parametrize("method", ["svd", "cholesky"])
def test_vectors_have_the_mean_and_the_covariance(method):
    values = lg.random.multivariate_normal([1, -2, 0], COV, (100, 100), method=method).compute().reshape(-1, 3)
    white = np.linalg.solve(np.linalg.cholesky(COV), (values - [1, -2, 0]).T)
    assert stats.kstest((white**2).sum(0), stats.chi2(3).cdf).pvalue > 1e-3
    np.testing.assert_allclose(np.cov(white), np.eye(3), atol=0.05)


def test_a_covariance_may_be_singular_but_not_indefinite():
    x, y = lg.random.multivariate_normal([0, 0], [[1, 2], [2, 4]], 5).compute().T
    assert_same(y, 2 * x)
    for cov in ([[1, 2], [2, 1]], [[1, 0.5], [0, 1]]):
        with pytest.raises(ValueError, match="not symmetric and positive semi-definite"):
            lg.random.multivariate_normal([0, 0], cov).compute()


def test_a_small_variance_survives_beside_a_large_one():
    def draw(cov):
        lg.random.seed(0)
        return lg.random.multivariate_normal(np.zeros(3), cov, 5).compute()

    units = np.array([1e6, 1e-9, 1.0])
    assert_same(draw(COV * np.outer(units, units)) / units, draw(COV))
    assert_same(draw(np.diag([1e12, 1e-18, 0])) / units, draw(np.diag([1.0, 1, 0])))
    # Two variances are only rounding, and make a correlation of 1e20.
    noisy = np.array([[1, 0, 0], [0, 1e-36, 1e-16], [0, 1e-16, 1e-36]])
    assert_same(draw(noisy)[:, 0], draw(np.eye(3))[:, 0])


def test_the_gradient_in_a_covariance_with_equal_eigenvalues():
    def draw(t):
        lg.random.seed(0)
        return lg.random.multivariate_normal(np.zeros(3), 2 * np.eye(3) + t * COV).sum()

    def root(cov):
        deviations = np.sqrt(cov.diagonal())
        return linalg.sqrtm(cov / np.outer(deviations, deviations)) * deviations

    noise = lg.random.normal(size=3).compute()
    below, middle, above = ((noise @ root(2 * np.eye(3) + t * COV)).sum() for t in (-1e-3, 0, 1e-3))
    assert lg.grad(draw)(0.0).item() == pytest.approx((above - below) / 2e-3, rel=1e-5)
    assert lg.grad(lg.grad(draw))(0.0).item() == pytest.approx((above - 2 * middle + below) / 1e-6, rel=1e-5)
