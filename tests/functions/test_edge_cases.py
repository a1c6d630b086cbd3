"""The composed functions at NaN, ties, empty arrays and other dtypes, and with options, against NumPy and SciPy."""

import warnings
from itertools import product

import numpy as np
import pytest
import scipy.ndimage
import scipy.special

import locograd as lg
from locograd._functions.numerics.quantiles import _BLENDING, _PICKING
from tests.support import assert_same, chunked_at_random

nan, inf = np.nan, np.inf
TIES = np.array([[3, 1, 3, 0, 7], [2, 2, 9, 2, 1], [3, 1, 3, 0, 7]])
GAPS = np.array([[1.5, nan, -2, 4], [nan, nan, nan, nan], [0, 3, 3, 1]])
ODD = np.array([-inf, -2.5, -0.0, 0.0, 1e-300, 1, 7.25, inf, nan])
SINGLE, NONE = (TIES / 7).astype("float32"), np.zeros(0)
TENTHS = (np.arange(1, 32) / 10).astype("float32")

# Each is run with `t` making NumPy's arrays, and making tensors. CI runs those of `COMMON`.
COMMON = [
    lambda t: np.interp(t([-1, 0, 0.5, 1, 2, 3, 4, nan]), t([0, 1, 1, 3]), t([5, 6, 8, nan]), -7, 9),
    lambda t: [f(t(GAPS), 1) for f in (np.median, np.nanmedian)],
    lambda t: np.quantile(t(SINGLE), 0.3, (1, 0), None, False, "hazen", True),
    lambda t: np.unique(t(GAPS), True, True, True),
    lambda t: np.histogram(t(ODD), [-3, 0, 1, 7.25]),
    lambda t: np.where(t(GAPS)),
    lambda t: [np.delete(t(TIES), (0, 2), 1), np.gradient(t(SINGLE[0]), np.uint8(200))],
    lambda t: [np.histogram(t(TENTHS), 30), np.histogram(t(TENTHS), 6, np.array([0.1, 0.7]))],
    lambda t: [np.median(t(NONE)), np.unique(t(NONE)), np.bincount(t(NONE.astype(int)), minlength=2)],
]
RARE = [
    lambda t: [np.histogram(t(TENTHS.astype(dtype)), n) for dtype in ("f2", "f4", "f8") for n in (3, 6, 10, 15)],
    lambda t: np.histogram2d(t(TENTHS), t(TENTHS), [6, 15], [[0.1, 0.7], None]),
    lambda t: [np.interp(t([-1, 1]), [-inf, 0, inf], [1, 2, 3]), np.quantile(t([-inf, 1]), 1.0)],
    lambda t: np.select([t(TIES) > 2, t(TIES) > 0], [t(TIES.astype("uint8")), t(SINGLE)], -1),
    lambda t: np.nanquantile(t(GAPS), 0.5, 1, method="inverted_cdf", weights=np.ones(GAPS.shape)),
    lambda t: np.interp(t(SINGLE * 9 - 3), t([3, 1, 8]), t([1, 2, 5]), period=4),
    lambda t: [
        np.interp(t([0, 1, 2]), [1], t([4])),
        np.interp(t(NONE), [1, 2], [3, 4]),
        np.interp(t(0.5), [0, 1], [1, 3]),
    ],
    lambda t: np.interp(t(np.arange(-1, 5, 0.5)), range(5), t([1, inf, inf, 2, -inf])),
    *(
        lambda t, m=method: [
            np.quantile(t(TIES), np.arange(21) / 20, 1, method=m),
            np.quantile(t(TIES[:2]), np.arange(21) / 20, method=m),
            np.nanpercentile(t(GAPS), [0, 25, 50, 90, 100], 1, method=m),
            np.quantile(t(GAPS), 0.4, 1, method=m),
        ]
        for method in _BLENDING | _PICKING
    ),
    lambda t: np.quantile(t(TIES), [0, 0.3, 1], 1, method="inverted_cdf", weights=t([1, 0, 2, 0, 5])),
    lambda t: [np.quantile(t(SINGLE), q) for q in (0.5, [0.5], np.float32(0.5), [[0.1], [0.2]])],
    lambda t: [np.median(t(x)) for x in (SINGLE, TIES, TIES > 2, ODD[:-1], [inf], 3, SINGLE.astype("float16"))],
    lambda t: [np.median(t(np.zeros((0, 2))), 0), np.nanmedian(t(GAPS), (0, 1), keepdims=True)],
    lambda t: [np.unique(t(TIES), True, True, True, axis) for axis in (0, 1, None)],
    lambda t: [np.unique(t(NONE), True, True, True), np.unique(t(3)), np.unique_all(t(GAPS)), np.unique(t(TIES > 2))],
    lambda t: [np.nonzero(t(np.zeros((2, 0)))), np.argwhere(t(1)), np.argwhere(t(GAPS * 0 > 1))],
    lambda t: [np.isin(t(GAPS), t(ODD)), np.isin(t(TIES), NONE, invert=True), np.union1d(t(GAPS), t(TIES))],
    lambda t: [np.intersect1d(t(TIES), t(GAPS), return_indices=True), np.setxor1d(t(TIES), t(GAPS))],
    lambda t: [np.histogram(t(x), 4) for x in (SINGLE, TIES, NONE, [2, 2])],
    lambda t: [np.histogram(t(TIES), 3, (1, 7), weights=t(w)) for w in (SINGLE, TIES)],
    lambda t: [np.histogram(t(TIES / 3), rule) for rule in ("auto", "fd", "scott", "sqrt", "rice", "sturges")],
    lambda t: [np.histogram2d(t(TIES[0]), t(TIES[1]), bins, density=True) for bins in (2, [0, 2, 9], [2, [1, 2, 5]])],
    lambda t: [np.digitize(t(ODD), t(b), right) for b in ([0, 1, 1, 8], [8, 1, 0], NONE) for right in (False, True)],
    lambda t: [np.gradient(t(TIES)), np.gradient(t(SINGLE), 0.5, 2, edge_order=2), np.gradient(t([1, 4]))],
    lambda t: [np.gradient(t([1, nan, 4, 8, 9]), *x) for x in ([], [np.arange(5)], [np.arange(5) ** 2])],
    lambda t: [np.trapezoid(t(SINGLE), dx=2, axis=0), np.trapezoid(t(TIES), t(TIES)), np.trapezoid(t(NONE))],
    lambda t: [np.average(t(TIES), 0, returned=True), np.average(t(SINGLE), (1, 0), t(SINGLE.T), True, keepdims=True)],
    lambda t: [np.cov(t(SINGLE), rowvar=False, bias=True), np.cov(t(TIES[0]), t(TIES[1]), fweights=[1, 2, 0, 1, 3])],
    lambda t: [np.cov(t(TIES[0])), np.corrcoef(t(GAPS)), np.corrcoef(t(TIES[0]))],
    lambda t: [
        f(t(TIES[0, :n]), t(TIES[1, :m]), mode)
        for f in (np.convolve, np.correlate)
        for mode in ("full", "same", "valid")
        for n, m in ((5, 2), (2, 5), (4, 4), (3, 4), (4, 1))
    ],
    lambda t: [np.convolve(t([1, nan, 2, 3, 4]), t([1, 2])), np.convolve(t(TIES[0] > 2), t([True, False]))],
    lambda t: [np.convolve(t([1, 2, 3, 4]), t([inf, 2, 1])), np.convolve(t(SINGLE[0]), t(SINGLE[1]), "same")],
    lambda t: [np.unwrap(t(TIES), period=4), np.unwrap(t(SINGLE * 9), axis=0), np.ediff1d(t(NONE), to_begin=1.0)],
    lambda t: [np.polyval(t(SINGLE[0]), t(SINGLE)), np.polyint(t([1, 2]), 2, [3, 4]), np.polyder(t([3, 1]), 3)],
    lambda t: np.polyfit(t([0, 1, 3, 4, 6]), t(TIES.T), 1, w=t([1, 2, 1, 3, 1])),
    lambda t: [f(t(ODD)) for f in (np.modf, np.frexp, np.spacing, np.sinc, np.fabs, np.angle, np.isposinf)],
    lambda t: [f(t(SINGLE), 2) for f in (np.heaviside, np.logaddexp2, np.float_power, np.ldexp, np.divmod)],
    lambda t: [np.heaviside(t(ODD), 0.5), np.logaddexp2(t(ODD), t(ODD)), np.lcm(t(TIES), 6), np.sinc(t(TIES))],
    lambda t: [np.insert(t(TIES), at, [7, 8, 9][:n], 1) for at, n in ((1, 3), ([1], 3), ([4, 0, 4], 1), (slice(2), 2))],
    lambda t: [np.delete(t(TIES), at, 1) for at in (-1, slice(0, 4, 2), [], TIES[0] > 2)],
    lambda t: [np.trim_zeros(t(x), trim) for x in ([0, 0], [0, 1, 0], [[0, 0], [0, 1]]) for trim in ("f", "b", "fb")],
    lambda t: [np.rot90(t(TIES), k, (1, 0)) for k in range(-1, 4)],
    lambda t: [np.select([t(TIES) > 2, t(TIES) > 0], [t(SINGLE), 1]), np.choose(t(TIES), [1, t(TIES)], mode="wrap")],
    lambda t: [np.compress([True, False], t(TIES), 1), np.resize(t(NONE), 2), np.kron(t([1, 2]), t(TIES))],
    lambda t: [np.packbits(t(TIES), 0, "little"), np.unpackbits(t(TIES.astype("uint8")), 1, -3)],
    lambda t: [np.geomspace(t(-1), -8, 4), np.logspace(t([0, 1]), 2, 3, base=t([2, 3]), axis=1)],
]


def assert_all_same(actual, expected):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_all_same(*pair)
    else:
        assert isinstance(actual, lg.Tensor)
        assert_same(actual, expected, {2: 1e-3, 4: 1e-5}.get(np.asarray(expected).itemsize, 1e-11))


@pytest.mark.parametrize("case", [*COMMON, *(pytest.param(case, marks=pytest.mark.large) for case in RARE)])
def test_numpy_gives_the_same_for_tensors(case):
    random = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore"):
        expected = case(np.asarray)
    assert_all_same(case(lambda x: chunked_at_random(random, np.asarray(x))), expected)


MODES = ["constant", "grid-constant", "nearest", "mirror", "reflect", "wrap", "grid-wrap"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [1, pytest.param(0, marks=pytest.mark.large)])
def test_map_coordinates_beyond_the_edges(mode, order):
    at = np.array(list(product(np.arange(-7, 8, 0.25), [-9.3, -0.3, 0, 1.6, 4, 4.2, 11.1]))).T
    expected = scipy.ndimage.map_coordinates(TIES / 1, at, order=order, mode=mode, cval=-2)
    assert_same(lg.map_coordinates(lg.tensor(TIES / 1, chunks=(2, 5)), at, order, mode, -2), expected)


def test_segment_max_tells_neighbouring_floats_apart_and_gives_the_first_the_gradient():
    above = np.nextafter(1, 2)
    x = lg.tensor([1, above, above, -3, -2, inf, -nan, -inf, 8], chunks=4, requires_grad=True)
    result = lg.segment_max(x, [0, 0, 0, 1, 1, 2, 2, 3, -1], 5)
    result.backward(np.ones(5))
    assert_same(result, [above, -2, nan, -inf, -inf], 0)
    assert_same(x.grad, [0.0, 1, 0, 0, 1, 0, 1, 1, 0])
    for dtype in ("int64", "uint64", "int8"):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = np.array([low, low + 1, high - 1, high], dtype)
        assert_same(lg.segment_max(values, [0, 0, 2, 2]), values[[1, 0, 3]])


@pytest.mark.parametrize("name", ["xlogy", "xlog1py"])
def test_a_zero_factor_cancels_any_logarithm_but_that_of_nan(name):
    x, y = np.array([[0.0], [2], [inf]]), np.array([-2, -1, 0, 1e-20, inf, nan])
    assert_same(getattr(lg.special, name)(x, y), getattr(scipy.special, name)(x, y))


@pytest.mark.parametrize("name", sorted({getattr(lg.special, n).__name__ for n in lg.special.__all__ if n[0] != "x"}))
def test_special_functions_over_their_whole_range(name):
    sizes = np.concatenate([np.geomspace(1e-300, 1e300, 61), np.linspace(0, 40, 801), 1 - np.geomspace(1e-16, 0.1, 30)])
    x = np.concatenate([sizes, -sizes[1:], [709, 1e-5]])
    x, function = np.append(x, [inf, -inf, nan]), getattr(scipy.special, name)
    absolute = 2e-14 if name in ("gammaln", "digamma") else 1e-300  # those two have roots, near which terms cancel
    with np.errstate(all="ignore"):
        expected = function(x)
        if name == "digamma":  # SciPy's loses digits beside the pole at -1, so take one step of the recurrence
            expected = np.where((x > -1) & (x < -0.8), function(x + 1) - 1 / x, expected)
    np.testing.assert_allclose(function(lg.tensor(x)).compute(), expected, rtol=1e-12, atol=absolute)
    assert getattr(lg.special, name)(lg.tensor(SINGLE)).dtype == "float32"


def test_gaps_that_the_loss_leaves_out_reach_no_gradient():
    for function, values, expected in [
        (lambda k: lg.convolve(lg.tensor([1, 2, nan, 3, 4, 5], chunks=2), k), [1.0, 2], [12.0, 13]),
        (lambda y: lg.interp([0.5, 1, 1.5, 3.5, 4], range(5), y), [1, 2, nan, 4, 5], [0.5, 1.5, 0, 0.5, 1.5]),
        (lambda x: lg.nanquantile(x, 0.3, 1), [[nan, nan], [1, nan], [1, 2]], [[0, 0], [1, 0], [0.7, 0.3]]),
    ]:
        lg.nansum(function(x := lg.tensor(values, requires_grad=True))).backward()
        assert_same(x.grad, expected)


def test_xlogy_at_zero():
    x, y = np.array(list(product([0, 2.0], ODD))).T
    assert_same(lg.special.xlogy(x, y), scipy.special.xlogy(x, y))
    assert lg.grad(lambda x: lg.special.xlogy(x, 3.0))(lg.tensor(0.0)).item() == pytest.approx(np.log(3))


def test_derivatives_where_a_formula_would_cancel_or_overflow():
    assert lg.grad(lg.grad(lg.sinc))(lg.tensor(0.0)).item() == pytest.approx(-(np.pi**2) / 3)
    x = lg.tensor([-50.0, 50.0])
    assert_same(lg.grad(lambda x: lg.special.log_ndtr(x).sum())(x), [50.01998403190564, 0], 1e-9)
    x = np.array([-3.3, -0.5, 0.01, 30])
    twice = lg.grad(lambda x: lg.grad(lambda x: lg.special.digamma(x).sum())(x).sum())
    assert_same(twice(lg.tensor(x)), scipy.special.polygamma(2, x))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-9)])
def test_derivatives_of_erfcx_do_not_cancel_in_its_tail(dtype, tolerance):
    x = np.array([-2, 0, 3, 6.875, 7.125, 1e3, 1e9])
    function = lg.special.erfcx
    for n in (1, 2):
        function = lg.grad(lambda x, f=function: f(x).sum())
        # Tricomi's function gives the repeated integrals of erfc, for positive x.
        expected = (-1) ** n * n * scipy.special.hyperu((n + 1) / 2, 0.5, x[5:] ** 2) / np.sqrt(np.pi)
        near = scipy.special.erfcx(x[:5])
        slope = 2 * x[:5] * near - 2 / np.sqrt(np.pi)
        expected = [*(slope if n == 1 else 2 * x[:5] * slope + 2 * near), *expected]
        np.testing.assert_allclose(function(lg.tensor(x, dtype)).compute(), expected, rtol=tolerance)


def test_a_quantile_has_a_slope_in_q_at_both_ends():
    assert_same(lg.grad(lambda q: lg.quantile([0.0, 1, 4], q).sum())(lg.tensor([0.0, 1])), [2.0, 6])


def test_fromiter_keeps_gradients():
    assert_same(lg.grad(lambda x: lg.fromiter((v * v for v in x), float, 2).sum())(lg.arange(3.0)), [0.0, 2, 0])


def test_small_integers_do_not_wrap():
    x = np.array([200, 100], "uint8")
    assert_same(lg.segment_sum(x, [0, 0], 1), x.sum(keepdims=True))
    for values, cval in ((x, -1), (x, 300), (x > 150, 0)):
        expected = scipy.ndimage.map_coordinates(values, [[-1, 0, 0.5]], order=1, cval=cval)
        assert_same(lg.map_coordinates(values, [[-1, 0, 0.5]], cval=cval), expected)


@pytest.mark.large
def test_a_users_ufunc_is_not_taken_for_its_namesake():
    @pytest.importorskip("numba").vectorize(["float64(float64)"])
    def sinc(x):
        return np.sin(x) / x

    with pytest.raises(lg.LocogradError, match="no differentiable"):
        sinc(lg.ones(2))


def test_questions_and_empty_tensors():
    x = lg.ones((2, 3), "float32")
    assert (lg.shape(x), lg.ndim([x, x]), lg.size(x, 1), lg.broadcast_shapes((2, 1), 3)) == ((2, 3), 3, 3, (2, 3))
    assert (lg.result_type(x, 1.0), lg.can_cast(x, "float16"), lg.asarray(x) is x) == ("float32", False, True)
    assert (lg.empty(2).shape, np.empty_like(x).dtype, lg.array(1, ndmin=2).shape) == ((2,), "float32", (1, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lg.quantile(x, 1.5), r"range \[0, 1\]"),
        (lambda x: lg.percentile(x, x * 100).compute(), r"range \[0, 100\]"),
        (lambda x: lg.quantile(x, 0.5, method="best"), "not 'best'"),
        (lambda x: lg.interp(x, x, x[1:]), "not 3 and 2"),
        (lambda x: lg.map_coordinates(x, [x], order=3), "order is 0 or 1"),
        (lambda x: lg.map_coordinates(x, [x, x]), "2 arrays of coordinates"),
        (lambda x: lg.segment_sum(x, [0, 1, 2], 2).compute(), "not below num_segments"),
        (lambda x: lg.segment_sum(x, x, 2), "needs integers"),
        (lambda x: lg.segment_mean(x, [0, 1], 2), "do not fit"),
        (lambda x: lg.interp(x, -x, x).compute(), "xp must rise"),
        (lambda x: lg.quantile(x, 0.5, method="inverted_cdf", weights=0 * x).compute(), "sum to zero"),
        (lambda x: lg.histogram(x + 1e17)[0].compute(), "cannot tell 10 bins apart"),
        (lambda x: lg.histogram(x, [0, nan, 1])[0].compute(), "must rise"),
        (lambda x: lg.delete(x, None), "not None"),
        (lambda x: lg.ediff1d([1, 2], to_begin=0.5), "floats cannot"),
        (lambda x: lg.fromiter(x, float, 4), "only 3"),
        (lambda x: lg.bincount([1, -2]), "one is -2"),
        (lambda x: lg.histogram(x / 0)[0].compute(), "must be finite"),
        (lambda x: lg.digitize(x, [0, 2, 1]).compute(), "rise or fall"),
        (lambda x: lg.average(x, weights=x - 1).compute(), "sum to zero"),
        (lambda x: lg.gradient(x[:2], edge_order=2), "at least 3"),
        (lambda x: lg.unravel_index([6], (2, 3))[0].compute(), r"range\(6\)"),
        (lambda x: lg.put(np.zeros(3), [0], x), "in place"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(lg.LocogradError, match=message):
        call(lg.arange(3.0))
