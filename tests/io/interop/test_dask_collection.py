"""Dask's own functions take tensors."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import locograd as lg
from tests.runtime.faults import kill

VALUES = np.arange(24.0).reshape(6, 4) / 10


def test_compute_gives_arrays_among_other_collections(anywhere):
    x = lg.tensor(VALUES, chunks=((4, 0, 2), 3), requires_grad=True)
    loss = (x**2).sum()
    loss.backward()
    nested, ones, shape = dask.compute({"all": [x, x, loss, x.grad, x[:0]]}, da.ones(2), dask.delayed(np.shape)(x))
    for found, wanted in zip(nested["all"], [VALUES, VALUES, (VALUES**2).sum(), 2 * VALUES, VALUES[:0]], strict=True):
        assert type(found) is np.ndarray and found.shape == wanted.shape
        assert_allclose(found, wanted)
    assert ones.tolist() == [1, 1] and shape == (6, 4)


def test_persist_gives_tensors_that_are_not_computed_again_and_pass_gradients_on(anywhere, tmp_path):
    lg.tensor(VALUES, chunks=2).to_zarr(tmp_path / "x.zarr")
    w = lg.tensor(VALUES, chunks=2, requires_grad=True)
    plain, tracked = dask.persist(lg.from_zarr(tmp_path / "x.zarr") + 1, lg.sin(w))
    assert_allclose(plain.compute(), VALUES + 1)
    (tmp_path / "x.zarr").rename(tmp_path / "gone")
    assert plain.chunks == w.chunks and not plain.requires_grad
    assert "sin" not in str(lg.explain(tracked * 2))
    (plain * tracked).sum().backward()
    assert_allclose(w.grad.compute(), (VALUES + 1) * np.cos(VALUES))


def test_a_client_computes_and_persists_trained_weights(client):
    w = lg.nn.Parameter(VALUES, dtype="float64")
    (w**2).sum().backward()
    lg.optim.SGD([w], lr=0.25).step()
    whole, total = client.compute([w, w.sum()])
    assert_allclose(whole.result(), VALUES / 2)
    assert_allclose(total.result(), VALUES.sum() / 2)
    assert_allclose(client.persist(w.detach() + 1).compute(), VALUES / 2 + 1)


@pytest.mark.slow
def test_a_persisted_tensor_with_a_gradient_outlasts_a_worker(three):
    w = lg.tensor(VALUES, chunks=2, requires_grad=True)
    with dask.config.set({"locograd.spare-every": None}):
        (squares,) = dask.persist(w * w)
        kill(three, lg.locales()[0])
        assert_allclose(squares.compute(), VALUES**2)
        (squares * squares).sum().backward()
        assert_allclose(w.grad.compute(), 4 * VALUES**3)


def test_a_future_that_is_still_held_does_not_stand_for_a_rewritten_array(client, tmp_path):
    lg.zeros(4, chunks=2).to_zarr(tmp_path / "x.zarr")
    x = lg.from_zarr(tmp_path / "x.zarr")
    first, kept = client.compute(x), client.persist(x)
    assert_array_equal([first.result(), kept.compute()], np.zeros((2, 4)))
    lg.ones(4, chunks=2).to_zarr(tmp_path / "x.zarr", overwrite=True)
    assert_array_equal([client.compute(x).result(), client.persist(x).compute()], np.ones((2, 4)))


def test_optimize_keeps_the_value():
    assert_allclose(dask.optimize(lg.tensor(VALUES, chunks=2) * 2)[0].compute(), 2 * VALUES)


def test_a_transform_refuses_to_lose_its_gradient_to_dask():
    with pytest.raises(lg.LocogradError, match="lose a gradient"):
        lg.grad(lambda x: x.sum() * dask.compute(x.sum())[0])(lg.ones(3))


def test_array_libraries_do_not_take_a_tensor_for_a_dask_array():
    x = lg.tensor(VALUES, chunks=2)
    assert dask.is_dask_collection(x) and not dask.is_dask_collection(xr.DataArray(x))
    with pytest.raises(lg.LocogradError, match="Dask cannot hold a tensor"):
        da.from_array(x)
