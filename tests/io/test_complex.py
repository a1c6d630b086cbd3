"""Complex values go to files and to other libraries, and come back whole."""

import pickle

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr

import locograd as lg
from tests.support import assert_same

Z = np.array([[1 + 2j, -1j, complex(np.nan, 1)], [0, 0, 0], [0.5, 3 - 1j, complex(2, np.inf)]])
both_dtypes = pytest.mark.parametrize("dtype", ["complex64", "complex128"])


def assert_same_bits(actual, expected):
    actual = np.ascontiguousarray(actual)
    assert (actual.shape, actual.dtype, actual.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


@both_dtypes
@pytest.mark.parametrize("suffix", ["npz", "h5", "checkpoint", "safetensors", "dlp"])
def test_weights_come_back_or_the_format_is_refused(suffix, dtype, tmp_path):
    path, z = tmp_path / f"weights.{suffix}", Z.astype(dtype)
    state = {"z": lg.tensor(z, chunks=2).T, "one": lg.tensor(z[0, 0])}
    if suffix == "dlp" or (suffix, dtype) == ("safetensors", "complex128"):
        with pytest.raises(TypeError, match=f"'z' is {dtype}, which .* lacks"):
            lg.save(state, path)
        assert not list(tmp_path.iterdir())
        return
    lg.save(state, path)
    loaded = lg.load(path)
    assert_same_bits(loaded["z"], z.T)
    assert_same(loaded["one"], z[0, 0])
    if suffix == "npz":
        with np.load(path) as archive:
            assert_same_bits(archive["z"], z.T)


def test_a_real_model_does_not_load_complex_weights_nor_does_onnx_take_them(tmp_path):
    model = lg.nn.Linear(3, 2, dtype="complex64")
    model.save(tmp_path / "model.npz")
    with pytest.raises(TypeError, match="would drop the imaginary part"):
        lg.nn.Linear(3, 2).load(tmp_path / "model.npz")
    with pytest.raises(NotImplementedError, match="complex values"):
        lg.onnx.export(model, (Z.real,), tmp_path / "model.onnx")


def test_a_checkpoint_holds_complex_numbers_and_is_a_zarr_store(tmp_path):
    state = {"python": complex(1, np.inf), "numpy": np.complex64(2 - 1j), "z": lg.tensor(Z)}
    lg.save(state, tmp_path / "state")
    loaded = lg.load(tmp_path / "state")
    assert [repr(loaded[name]) for name in ("python", "numpy")] == [repr(state[name]) for name in ("python", "numpy")]
    (stored,) = tmp_path.glob("state/**/z/zarr.json")
    assert_same_bits(zarr.open_array(stored.parent)[...], Z)


@both_dtypes
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_and_xarray_read_what_is_written(zarr_format, dtype, tmp_path):
    z = Z.astype(dtype)
    zarr.create_group(tmp_path, zarr_format=zarr_format)
    lg.tensor(z, chunks={0: 1}).to_zarr(tmp_path, "z")
    assert_same_bits(lg.from_zarr(tmp_path, "z"), z)
    assert zarr.open_array(tmp_path / "z").nchunks_initialized == 3  # a chunk of zeros is not taken for lost
    assert_same_bits(xr.open_zarr(tmp_path, consolidated=False).z.values, z)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_gaps_that_xarray_marks_become_nan(zarr_format, tmp_path):
    z = np.array([1 + 2j, np.nan, 0, 5, -999])
    encoding = {"z": {"_FillValue": np.complex128(-999 + 5j)}}
    xr.Dataset({"z": ("x", z)}).to_zarr(tmp_path, zarr_format=zarr_format, encoding=encoding, consolidated=False)
    assert zarr.open_array(tmp_path / "z")[1] == -999 + 5j
    assert_same(lg.from_zarr(tmp_path, "z"), z)


def test_an_existing_array_is_filled_only_if_it_is_complex(tmp_path):
    narrow, real = (zarr.create_array(tmp_path / dtype, shape=Z.shape, dtype=dtype) for dtype in ("c8", "f8"))
    lg.tensor(Z).to_zarr(narrow)
    assert_same_bits(narrow[...], Z.astype("c8"))
    with pytest.raises(TypeError, match="would drop the imaginary part"):
        lg.tensor(Z).to_zarr(real)
    assert not real[...].any()


def test_dask_pickle_npy_and_xarray(tmp_path):
    z = lg.tensor(Z, chunks=2)
    assert_same_bits(z.to_dask().compute(), Z)
    assert_same_bits(lg.from_dask(dask.array.from_array(Z, 2)), Z)
    assert_same_bits(pickle.loads(pickle.dumps(z.conj())), Z.conj())
    np.save(tmp_path / "z.npy", Z.astype(">c16"))
    assert_same_bits(lg.from_npy(tmp_path / "z.npy"), Z)
    fields = lg.from_xarray(xr.Dataset({"z": ("x", Z[0, :2])}), requires_grad=True)
    (abs(fields.z) ** 2).sum().data.backward()
    assert_same(fields.z.data.grad, 2 * Z[0, :2])
