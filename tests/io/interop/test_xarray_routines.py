"""Interpolation, fits, idxmax and apply_ufunc on tensors, against xarray on NumPy and finite differences."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.core import duck_array_ops

import locograd as lg
from tests.io.interop.test_xarray import runs  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def field(gaps=True):
    values = np.random.default_rng(0).standard_normal((9, 6, 4))
    if gaps:  # inside, at both ends, and series with one value or none
        values[2:5, 1, 0] = values[:2, 2, 1] = values[7:, 3, 2] = values[1:, 4, 3] = values[:, 5, 3] = np.nan
        values[[1, 3], 0, 0] = np.nan
    time = np.datetime64("2020-01-30", "ns") + np.array([0, 1, 2, 4, 5, 8, 9, 10, 13]) * np.timedelta64(1, "D")
    coords = {"time": time, "lat": [70.0, 60, 30, 5, 0, -30], "lon": [0, 100, 240, 300], "zone": ("lon", list("abcd"))}
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "sst", {"units": "K"})


def along(dim, values):
    return xr.DataArray(values, dims=dim)


LATS, LONS = [-40, -30, 2.5, 5, 17, 65, 70, 80], [-5, 0, 50, 170, 240, 290]
TRACK = {"lat": along("p", [-10.0, 33, 90, 60]), "lon": along("p", [10.0, 250, 100, 100])}
HEIGHTS = xr.DataArray(np.linspace(-35, 68, 8).reshape(4, 2), dims=("lon", "level"))
CORE = {"input_core_dims": [["time"]]}


def spread(v):
    return v.max() - v.min(), np.cumsum(v)


QUICK = {
    "interp": lambda a: a.interp(lat=LATS, time=["2020-02-01T12", "2020-02-09T00"]),
    "interpolate_na": lambda a: a.interpolate_na("time"),
    "polyfit": lambda a: a[:, :4].polyfit("time", 1, skipna=True).polyfit_coefficients * along("degree", [1e15, 1e-3]),
    "at idxmax": lambda a: a * a.idxmax("lat"),
    "apply_ufunc": lambda a: xr.apply_ufunc(np.mean, a, kwargs={"axis": -1}, dask="parallelized", **CORE),
}
WITH_GAPS = {
    "interp a number": lambda a: a.interp(lon=50),
    "interp a series": lambda a: a.isel(lat=1, lon=0).interp(time=a.time.data + np.timedelta64(1, "D")),
    "interp a track": lambda a: a.interp(TRACK),
    "interp a track, nearest": lambda a: a.interp(TRACK, method="nearest"),
    "interp a track, extrapolated": lambda a: a.interp(TRACK, kwargs={"fill_value": None}),
    "interp each column elsewhere": lambda a: a.interp(lat=HEIGHTS),
    "interp nearest": lambda a: a.interp(lat=LATS, lon=LONS, method="nearest"),
    "interp extrapolated": lambda a: a.interp(lat=LATS, kwargs={"fill_value": "extrapolate"}),
    "interp filled": lambda a: a.interp(lon=LONS, kwargs={"fill_value": (-1, 2)}),
    "interp at NaN": lambda a: a.interp(lon=along("p", [np.nan, 20])),
    "interp_like": lambda a: a.interp_like(xr.DataArray(LATS, {"lat": LATS})),
    "interp a dataset": lambda a: xr.Dataset({"a": a, "b": a.lat * 2}).interp(lat=LATS).a,
    "interpolate_na by position": lambda a: a.interpolate_na("lat", use_coordinate=False),
    "interpolate_na nearest": lambda a: a.interpolate_na("time", "nearest"),
    "interpolate_na zero": lambda a: a.interpolate_na("time", "zero"),
    "interpolate_na extrapolated": lambda a: a.interpolate_na("time", fill_value="extrapolate"),
    "interpolate_na filled": lambda a: a.interpolate_na("time", fill_value=(3, 4)),
    "interpolate_na limit": lambda a: a.interpolate_na("time", limit=1),
    "interpolate_na max_gap": lambda a: a.interpolate_na("time", max_gap="4D"),
    "ffill": lambda a: a.ffill("time"),
    "bfill": lambda a: a.bfill("time", limit=2),
    "quantile": lambda a: a.quantile([0.1, 0.5], "time"),
    "quantile of two axes": lambda a: a.quantile(0.3, ["lat", "time"], method="midpoint"),
    "quantile of all": lambda a: a.quantile(0.77),
    "quantile with gaps": lambda a: a.quantile(0.3, "lat", skipna=False),
    "quantile of groups": lambda a: a.groupby("time.month").quantile(0.4),
    "differentiate": lambda a: a.differentiate("lat", edge_order=2),
    "differentiate in time": lambda a: a.differentiate("time", datetime_unit="D"),
    "integrate": lambda a: a.cumulative_integrate("lat") + a.integrate("time", "D"),
    "polyfit, quadratic": lambda a: a.polyfit("lon", 2, skipna=True, w=[1, 2, 1, 3]).polyfit_coefficients,
    "polyfit residuals": lambda a: a.polyfit("lat", 2, skipna=True, full=True).polyfit_residuals,
    "polyfit covariance": lambda a: a.polyfit("lat", 1, skipna=True, cov=True).polyfit_covariance,
    "polyfit a series": lambda a: a[:, 1, 0].drop_vars("time").polyfit("time", 2, skipna=True).polyfit_coefficients,
    "detrend": lambda a: a - xr.polyval(a.lat, a.polyfit("lat", 1, skipna=True).polyfit_coefficients),
    "isin": lambda a: a.where(a.round().isin([0, 2])),
    "isin another": lambda a: a.where(a.round().isin(a[0, 0].round())),
    "at idxmin": lambda a: a * a.idxmin("lon", fill_value=7),
    "at argmax": lambda a: a.drop_vars("lat").isel(lat=a.fillna(0).argmax("lat")),
    "apply_ufunc of two": lambda a: xr.apply_ufunc(np.hypot, a, a.lat + 1),
    "apply_ufunc allowed": lambda a: xr.apply_ufunc(np.tanh, a, dask="allowed"),
    "apply_ufunc vectorized": lambda a: xr.apply_ufunc(
        lambda v, w, k: np.dot(v, v) * w + k, a, a.lat, 2, input_core_dims=[["time"], [], []], vectorize=True
    ),
    "apply_ufunc with two results": lambda a: sum(
        xr.apply_ufunc(spread, a, output_core_dims=[[], ["time"]], vectorize=True, dask="parallelized", **CORE)
    ),
}
WITHOUT_GAPS = {
    **{
        f"interp {method}": lambda a, method=method: a.interp(lat=LATS, method=method)
        for method in ("zero", "slinear", "quadratic", "cubic", "quintic")
    },
    "interp polynomial": lambda a: a.interp(lat=HEIGHTS, method="polynomial", kwargs={"order": 4}),
    "polyfit without gaps": lambda a: a.polyfit("lat", 3, skipna=False).polyfit_coefficients,
    "its residuals": lambda a: a.polyfit("lat", 3, skipna=False, full=True).polyfit_residuals,
}
OPERATIONS = QUICK | WITH_GAPS | WITHOUT_GAPS


@pytest.fixture
def _pandas_fills(monkeypatch):
    """On NumPy's arrays, xarray would need bottleneck for this."""
    lg.from_xarray(xr.DataArray(0.0))
    ours = duck_array_ops._push

    def push(array, n, axis):
        if isinstance(array, lg.Tensor):
            return ours(array, n, axis)
        return np.apply_along_axis(lambda series: pd.Series(series).ffill(limit=n).to_numpy(), axis, array)

    monkeypatch.setattr(duck_array_ops, "_push", push)


@pytest.mark.usefixtures("_pandas_fills")
@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(n, marks=pytest.mark.large) for n in WITH_GAPS | WITHOUT_GAPS)]
)
def test_a_routine_is_lazy_labelled_and_differentiable(name, runs):  # noqa: F811
    function, plain = OPERATIONS[name], field(gaps=name not in WITHOUT_GAPS)
    leaf = lg.from_xarray(plain.chunk(time=4, lat=4), requires_grad=True)
    result, expected = function(leaf), function(plain)
    random = np.random.default_rng(1)
    cotangent, direction = random.standard_normal(expected.shape), random.standard_normal(plain.shape)
    (result.fillna(0) * cotangent).sum().data.backward()
    assert not runs

    xr.testing.assert_allclose(result.compute(), expected, rtol=1e-9, atol=1e-11)
    assert (result.attrs, result.dtype) == (expected.attrs, expected.dtype)
    slope = float(((function(plain + 1e-6 * direction) - function(plain - 1e-6 * direction)) * cotangent).sum()) / 2e-6
    assert (leaf.data.grad.compute() * direction * plain.notnull().data).sum() == pytest.approx(slope, 1e-5)


@pytest.mark.large
def test_a_cubic_surface_is_interpolated_exactly():
    def cubic(x, y):
        return (x / 50) ** 3 * (y / 100) ** 2 - x * y / 1e3

    grid, track = field().coords, {dim: points[[0, 1, 3]] for dim, points in TRACK.items()}
    result = lg.from_xarray(cubic(grid["lat"], grid["lon"]).chunk(lat=4)).interp(track, method="cubic")
    np.testing.assert_allclose(result.to_numpy(), cubic(*track.values()))


@pytest.mark.large
@pytest.mark.parametrize("convert", [lg.from_xarray, lambda a: a], ids=["of tensors", "of NumPy's"])
def test_interp_has_a_gradient_in_the_new_coordinates(convert):
    plain, lats = field(gaps=False), np.array([-10.0, 33, 61])

    def total(a, lats):
        return (a.interp(lat=along("p", lats), lon=along("p", [10, 20, 250])) ** 2).sum(["time"])

    slopes = (total(plain, lats + 1e-5) - total(plain, lats - 1e-5)) / 2e-5
    np.testing.assert_allclose(lg.grad(lambda x: total(convert(plain), x).sum())(lats).compute(), slopes, rtol=1e-6)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
@pytest.mark.parametrize("name", ["interp", "interp nearest", "interpolate_na"])
def test_other_dtypes_give_what_xarray_gives(name, dtype):
    plain = (field(gaps=dtype != "int32") * (5 + 2j if dtype == "complex128" else 5)).astype(dtype)
    result, expected = OPERATIONS[name](lg.from_xarray(plain.chunk(time=4))).compute(), OPERATIONS[name](plain)
    xr.testing.assert_allclose(result, expected, atol=1e-6)
    assert result.dtype == expected.dtype


@pytest.mark.large
def test_an_infinite_value_fills_only_its_own_gap():
    series = lg.from_xarray(xr.DataArray([np.inf, np.nan, 1, np.nan, -np.inf, 2, np.nan], dims="x").chunk(x=3))
    assert series.ffill("x").data.tolist() == [np.inf, np.inf, 1, 1, -np.inf, 2, 2]


def test_polyfit_looks_for_gaps_by_fetching_one_value(runs):  # noqa: F811
    result = lg.from_xarray(field().chunk(lat=4), requires_grad=True).polyfit("lat", 1).polyfit_coefficients
    assert [node.shape for fetched, _ in runs for node in fetched] == [()] and result.data.requires_grad
    xr.testing.assert_allclose(result.compute(), field().polyfit("lat", 1).polyfit_coefficients)


def test_labels_that_a_tensor_cannot_hold_are_looked_up_at_once():
    plain = field()
    backed = lg.from_xarray(plain.chunk(time=4), requires_grad=True)
    xr.testing.assert_identical(backed.idxmax("time"), plain.idxmax("time"))
    xr.testing.assert_equal(backed.swap_dims(lon="zone").idxmin("zone"), plain.swap_dims(lon="zone").idxmin("zone"))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.interp(lat=LATS, method="pchip"),
        lambda a: a.interpolate_na("time", "cubic"),
        lambda a: a.interpolate_na("time", period=3),
        lambda a: xr.apply_ufunc(lambda v: np.asarray(v) ** 2, a, dask="parallelized"),
        lambda a: xr.apply_ufunc(lambda v: float(v.sum()), a, vectorize=True, **CORE),
    ],
)
def test_what_would_lose_a_gradient_or_load_the_data_raises(call, requires_grad):
    with pytest.raises(lg.LocogradError, match="to_xarray first"):
        call(lg.from_xarray(field(), requires_grad=requires_grad))


@pytest.mark.large
def test_the_first_call_on_a_tensor_of_ones_own_works():
    program = """
import locograd as lg, xarray as xr
t = lg.tensor([1.0, float("nan"), 3.0], chunks=2)
assert xr.DataArray(t, dims="x").interpolate_na("x").data.tolist() == [1, 2, 3]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.interpolate_na("t", use_coordinate="z"),
        lambda a: a.swap_dims(t="z"),
        lambda a: a.set_index(t="z"),
        lambda a: xr.DataArray(a.data, {"z": a.z.data}),
        lambda a: a.interp(t=xr.DataArray(a.z.data, dims="t")),
    ],
)
def test_a_coordinate_does_not_lose_its_gradient_by_becoming_an_index(call):
    def along(z):
        return xr.DataArray(lg.tensor([1, np.nan, 4]), {"t": [0.0, 1, 2], "z": ("t", z)}, dims="t")

    z = lg.tensor([0.0, 1, 2], requires_grad=True)
    with pytest.raises(lg.LocogradError, match="index of this tensor"):
        call(along(z))
    assert call(along(z.detach())).sum().compute() >= 4
