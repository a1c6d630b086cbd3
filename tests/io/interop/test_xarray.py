"""xarray's operations on tensors give NumPy's values and labels, lazily and differentiably."""

import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import locograd as lg
from locograd._tensor import evaluation
from tests.support import assert_same


def field():
    values = np.random.default_rng(0).standard_normal((6, 4, 3))
    values[1, 2, 0] = values[4, 0, :] = np.nan
    time = np.datetime64("2020-01-30", "ns") + np.arange(6) * np.timedelta64(1, "D")
    coords = {"time": time, "lat": [-30.0, 0.0, 30.0, 60.0], "lon": [0, 120, 240], "zone": ("lat", [1, 0, 1, 2])}
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "sst", {"units": "K"})


@pytest.fixture
def runs(monkeypatch):
    started, start = [], evaluation.start
    monkeypatch.setattr(
        evaluation, "start", lambda *nodes, **options: started.append(nodes) or start(*nodes, **options)
    )
    return started


OPERATIONS = {
    "arithmetic": lambda a: (2 - a) * a.lat / 3 + abs(a) ** 1.5,
    "plain on the left": lambda a: field().mean("time") - a,
    "ufunc": lambda a: np.maximum(np.exp(a), field()),
    "broadcast": lambda a: a.isel(lat=1, drop=True) * a.isel(lon=1, drop=True).T,
    "broadcast_like": lambda a: a.isel(time=0, drop=True).broadcast_like(a),
    "align": lambda a: a[1:] + a[:-1],
    "mean": lambda a: a.mean("time"),
    "mean with gaps": lambda a: a.mean("time", skipna=False),
    "sum": lambda a: a.sum(["lat", "lon"]),
    "sum with min_count": lambda a: a.sum("lon", min_count=3),
    "total": lambda a: a.sum(),
    "std": lambda a: a.std("time", ddof=1),
    "NumPy's reductions": lambda a: np.mean(a, axis=0) + np.max(a),
    "var": lambda a: a.var(),
    "extremes": lambda a: a.max("lat") - a.min("time"),
    "prod": lambda a: a.prod("lon"),
    "cumsum": lambda a: a.cumsum("time"),
    "count": lambda a: a * a.count("time"),
    "sel": lambda a: a.sel(lat=slice(0, 40), time="2020-02-01"),
    "sel nearest": lambda a: a.sel(lat=[58, 2], method="nearest"),
    "isel": lambda a: a.isel(time=[3, 0, 3], lon=[2, 1], lat=slice(None, None, -2)),
    "points": lambda a: a.isel(lat=xr.DataArray([1, 3], dims="p"), lon=xr.DataArray([0, 2], dims="p")),
    "where": lambda a: a.where(a > 0),
    "where with other": lambda a: xr.where(a.lat > 0, a, 2 * a).where(a.notnull(), -1),
    "fillna and clip": lambda a: a.fillna(0).clip(-1, 1),
    "diff": lambda a: a.diff("time", 2),
    "shift": lambda a: a.shift(time=2, lat=-1),
    "roll": lambda a: a.roll(lon=1, roll_coords=True),
    "pad": lambda a: a.pad(lon=1, mode="wrap"),
    "weighted": lambda a: a.weighted(np.cos(np.deg2rad(a.lat))).mean(["lat", "lon"]),
    "dot": lambda a: xr.dot(a.fillna(0), a.fillna(1).isel(time=0, drop=True), dim="lat"),
    "concat": lambda a: xr.concat([a[3:], a[:2]], "time"),
    "stack": lambda a: a.stack(point=["lat", "lon"]).transpose(),
    "reindex": lambda a: a.reindex(lat=[0.0, 10.0, 60.0]),
    "groupby": lambda a: a.groupby("time.month") - a.groupby("time.month").mean(),
    "rolling": lambda a: a.rolling(time=3, min_periods=1).mean(),
    "coarsen": lambda a: a.coarsen(time=2).mean(),
    "outer join": lambda a: sum(xr.align(a, a[:2], join="outer", fill_value=0)),
    "copy": lambda a: a.copy() + xr.ones_like(a).astype("float32"),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_are_lazy_labelled_and_differentiable(name, runs):
    function, plain = OPERATIONS[name], field()
    leaf = lg.from_xarray(plain.chunk(time=4, lat=3), requires_grad=True)
    result, expected = function(leaf), function(plain)
    assert "Tensor" in repr(result)
    random = np.random.default_rng(1)
    cotangent, direction = random.standard_normal(expected.shape), random.standard_normal(plain.shape)
    (result.fillna(0) * cotangent).sum().data.backward()
    back = lg.to_xarray(result)
    assert not runs

    xr.testing.assert_allclose(back.compute(), expected, rtol=1e-12)
    slope = float(((function(plain + 1e-6 * direction) - function(plain - 1e-6 * direction)) * cotangent).sum()) / 2e-6
    gradient = leaf.data.grad.compute()
    assert (gradient * direction * plain.notnull().data).sum() == pytest.approx(slope, 1e-6)


@pytest.mark.parametrize(("limit", "kind"), [(1000, np.ndarray), (0, lg.Tensor)])
def test_xarray_computes_when_asked(limit, kind, monkeypatch):
    monkeypatch.setattr("locograd._io.interop.xarray_objects._LARGEST_LOADED", limit)
    source = field().chunk(lat=2)
    x = lg.from_xarray(source, requires_grad=True) * 2
    assert (type(x.zone.data), type(source.zone.data)) == (kind, da.Array)
    xr.testing.assert_identical(lg.to_xarray(x).compute(), field() * 2)
    xr.testing.assert_identical(x.compute(), field() * 2)
    assert_same(x.to_numpy(), field().data * 2)
    assert x.persist().data.requires_grad
    with pytest.raises(lg.LocogradError, match="to_xarray first"):
        xr.apply_ufunc(np.asarray, x, dask="parallelized")


def test_a_dataset_keeps_what_is_not_numbers_and_is_itself_left_alone(runs):
    plain = xr.Dataset({"sst": field(), "n": ("lat", np.arange(4)), "label": ("lon", list("xyz"))}, attrs={"a": 1})
    backed = lg.from_xarray(plain, requires_grad=True)
    assert [type(v.data) for v in backed.values()] == [lg.Tensor, lg.Tensor, np.ndarray]
    assert isinstance(plain.sst.data, np.ndarray)
    assert "Tensor" in repr(backed) and "Tensor" in backed._repr_html_() and "Tensor" in backed.sst._repr_html_()
    assert not runs
    (backed.sst * backed.n).sum().data.backward()
    assert_same(backed.sst.data.grad, (plain.sst.notnull() * plain.n).data.astype(float))
    xr.testing.assert_identical(lg.to_xarray(backed).compute(), plain)
    assert isinstance(backed.sst.data, lg.Tensor)


@pytest.mark.parametrize(("chunks", "anywhere"), [(None, "in process"), ({}, "on a cluster")], indirect=["anywhere"])
def test_from_zarr_through_training_and_back_to_zarr(chunks, tmp_path, anywhere):
    source, target = tmp_path / "in.zarr", tmp_path / "out.zarr"
    (0 * field()).chunk(time=2).to_zarr(source, consolidated=False)
    observed = lg.from_xarray(xr.open_zarr(source, chunks=chunks, consolidated=False)).sst
    field().chunk(time=2).to_zarr(source, mode="r+", consolidated=False)  # nothing has been read yet
    assert observed.data.chunks == ((2, 2, 2), (4,), (3,))

    fitted = lg.from_xarray(observed.copy(data=lg.zeros(observed.shape, chunks={0: 3})), requires_grad=True)
    optimizer = lg.optim.SGD([fitted.data], lr=0.5)
    ((fitted - observed) ** 2).sum().data.backward()
    optimizer.step()
    result = lg.to_xarray(fitted)
    assert isinstance(result.data, da.Array)
    result.to_zarr(target, consolidated=False)
    xr.testing.assert_identical(xr.open_zarr(target, consolidated=False).sst.compute(), field().fillna(0))


def test_a_result_is_not_written_with_the_packing_of_its_source(tmp_path):
    packing = {"sst": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -32768}}
    field().to_zarr(tmp_path / "in", encoding=packing, consolidated=False)
    x = lg.from_xarray(xr.open_zarr(tmp_path / "in", consolidated=False).sst)
    x.data.copy_(1000 * x.data)
    lg.to_xarray(x).to_zarr(tmp_path / "out", consolidated=False)
    assert_same(lg.from_zarr(tmp_path / "out", "sst"), 1000 * lg.from_zarr(tmp_path / "in", "sst").compute())


@pytest.mark.parametrize(
    ("obj", "cause"),
    [(np.ones(2), "DataArray or Dataset"), (xr.DataArray(["a"]), "not supported"), (xr.DataArray([1]), "gradient")],
)
def test_what_cannot_be_backed_is_named(obj, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        lg.from_xarray(obj, requires_grad=True)


def test_without_xarray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[xarray\]"'):
        lg.from_xarray(None)


def test_a_labelled_loss_can_be_given_where_a_tensor_is_wanted():
    labelled = lg.from_xarray(xr.DataArray([1.0, 2.0], dims="x"))
    assert lg.grad(lambda w: ((labelled * w) ** 2).sum())(2.0).item() == 20


@pytest.mark.parametrize("whole", [lambda a: a, lambda a: a.to_dataset()], ids=["array", "dataset"])
def test_chunk_splits_the_tensors_if_told_to_and_never_wraps_them_in_dask(whole):
    leaf = lg.from_xarray(field().fillna(0), requires_grad=True)
    with pytest.raises(TypeError, match="chunked_array_type='locograd'"):
        whole(leaf).chunk(time=4)
    chunked = whole(leaf).chunk(time=4, chunked_array_type="locograd")
    chunked = (chunked["sst"] if isinstance(chunked, xr.Dataset) else chunked).data
    assert chunked.chunks == ((4, 2), (4,), (3,))
    (3 * chunked).sum().backward()
    assert_same(leaf.data.grad, np.full((6, 4, 3), 3.0))


def test_a_tensor_of_a_persisted_labelled_array_has_all_its_chunks(anywhere):
    plain = field().drop_vars("zone")
    assert_same(lg.tensor(lg.from_xarray(plain.chunk(time=2)).persist()), plain.data)
