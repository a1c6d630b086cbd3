"""What is read is of one version of its source, and never made up for a chunk that was lost."""

import shutil
import uuid

import dask.array as da
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

import locograd as lg
from tests.io.stores import meanwhile, once
from tests.support import assert_same

VALUES = np.arange(1.0, 9.0)


@pytest.fixture(params=["folder", "url"])
def store(request, tmp_path):
    return f"memory://{uuid.uuid4().hex}/d.zarr" if request.param == "url" else str(tmp_path / "d.zarr")


@pytest.mark.parametrize("after", [{"scale_factor": 2}, {}, {"scale_factor": 0.5, "_FillValue": 1}])
def test_an_array_that_was_packed_anew_is_refused(after, tmp_path):
    zarr.create_array(tmp_path, data=np.int16([2, 4]), attributes={"scale_factor": 0.5})
    decoded, raw = lg.from_zarr(tmp_path), lg.from_zarr(tmp_path, decode=False)
    zarr.create_array(tmp_path, data=np.int16([1, 2]), attributes=after, overwrite=True)
    with pytest.raises(lg.FormatError, match="open it again"):
        decoded.compute()
    assert_same(raw, np.int16([1, 2]))


def check_two_passes_are_refused(x, rewrite):
    """The mean is of the old values, and the rows that are then read are new."""
    with pytest.raises(lg.FormatError, match="changed while"):
        (x - meanwhile(x.mean(), rewrite)).compute()


@pytest.fixture
def little_memory(pretend):
    """So that a source is read again for a second pass."""
    pretend(1, budget=1 << 20)


LONG = np.arange(2.0**18)


@pytest.mark.usefixtures("little_memory")
def test_a_computation_never_mixes_two_writes(store):
    lg.tensor(LONG, chunks=2**14).to_zarr(store)
    x = lg.from_zarr(store)
    check_two_passes_are_refused(x, lambda: lg.tensor(-LONG, chunks=2**14).to_zarr(store, overwrite=True))
    assert_same(x, -LONG)


@pytest.mark.usefixtures("little_memory")
def test_a_computation_notices_that_zarr_or_numpy_wrote_meanwhile(tmp_path):
    array = zarr.create_array(tmp_path / "x", data=LONG, chunks=(2**14,))
    check_two_passes_are_refused(lg.from_zarr(array), lambda: array.set_basic_selection(..., -LONG))
    np.save(path := tmp_path / "x.npy", LONG)
    check_two_passes_are_refused(lg.from_npy(path, chunks=2**14), lambda: np.save(path, -LONG))


def test_a_zip_file_that_was_replaced_gives_its_new_values(tmp_path):
    def zipped(values):
        zarr.create_array(tmp_path / "x", data=values, overwrite=True)
        shutil.move(shutil.make_archive(tmp_path / "new", "zip", tmp_path / "x"), tmp_path / "x.zip")

    zipped(VALUES)
    assert_same(x := lg.from_zarr(tmp_path / "x.zip"), VALUES)
    zipped(-VALUES)
    assert_same(x, -VALUES)


@pytest.mark.parametrize(
    ("dtype", "anywhere"),
    [("float32", "on a cluster"), *((dtype, "in process") for dtype in ("uint8", "bool", lg.bfloat16))],
    indirect=["anywhere"],
)
def test_a_chunk_that_was_deleted_is_refused(dtype, tmp_path, anywhere):
    lg.tensor([0, 0, 1, 1], chunks=2).astype(dtype).to_zarr(tmp_path, "a")
    (tmp_path / "a" / "c" / "1").unlink()
    x = lg.from_zarr(tmp_path, "a")
    assert x[:2].compute().tolist() == [0, 0]
    with pytest.raises(lg.FormatError, match=r"chunk c/1 .* missing"):
        x.compute()


@pytest.mark.parametrize("kind", ["format 2", "shards", "scalar"])
def test_a_lost_chunk_is_found_in_any_layout(kind, store):
    group = zarr.create_group(store, zarr_format=2 if kind == "format 2" else 3)
    if kind == "shards":
        lg.tensor(VALUES).to_zarr(group.create_array("a", shape=(8,), chunks=(2,), shards=(4,), dtype="float64"))
    else:
        lg.tensor(VALUES[0] if kind == "scalar" else VALUES, chunks=4).to_zarr(store, "a")
    filesystem, path = fsspec.url_to_fs(store)
    filesystem.rm(f"{path}/a/{ {'format 2': '1', 'shards': 'c/1', 'scalar': 'c'}[kind] }")
    with pytest.raises(lg.FormatError, match="missing"):
        lg.from_zarr(store, "a").compute()


def test_chunks_that_others_leave_out_are_the_fill_value(tmp_path):
    lg.tensor([np.nan, np.nan, 3, 4], chunks=2).to_zarr(tmp_path / "ours", "a")
    xr.open_zarr(tmp_path / "ours", consolidated=False).to_zarr(tmp_path / "theirs", consolidated=False)
    assert not (tmp_path / "theirs" / "a" / "c" / "0").exists()
    assert_same(lg.from_zarr(tmp_path / "theirs", "a"), [np.nan, np.nan, 3, 4])
    array = zarr.open_array(tmp_path / "ours", path="a")
    array[2:] = 0
    array.resize((6,))
    assert_same(lg.from_zarr(array), array[:])


def opened_by_dask(store):
    return lg.from_dask(da.from_zarr(store, "a", inline_array=True))


def opened_by_xarray(store):
    return lg.from_xarray(xr.open_zarr(store, consolidated=False).a).data


@pytest.mark.parametrize("opened", [opened_by_xarray, opened_by_dask])
def test_a_store_behind_a_dask_array_is_watched_too(opened, tmp_path, anywhere):
    lg.tensor(VALUES, chunks=4).to_zarr(tmp_path, "a")
    x = opened(tmp_path)
    (-x).to_zarr(tmp_path, "a", overwrite=True)
    assert_same(x, -VALUES)
    (tmp_path / "a" / "c" / "1").unlink()
    with pytest.raises(lg.FormatError, match="missing"):
        x.compute()
    zarr.open_array(tmp_path, path="a").attrs["scale_factor"] = 2.0
    with pytest.raises(lg.FormatError, match="open it again"):
        x.compute()


def test_a_mean_that_dask_keeps_is_never_taken_from_new_values(tmp_path):
    stored = zarr.create_array(tmp_path, data=VALUES, chunks=(1,))
    x = lg.from_dask((array := da.from_zarr(stored)) - array.mean())
    assert_same(x, VALUES - VALUES.mean())
    stored[:] = VALUES + 100
    with pytest.raises(lg.FormatError, match="open it again"):
        x.compute()


def test_a_mask_never_selects_by_old_values_from_new_ones(tmp_path, anywhere):
    np.save(path := tmp_path / "x.npy", [1, -2, 3])
    x = lg.from_npy(path)
    assert_same(positive := x[x > 0], [1, 3])
    np.save(path, [-1, 2, -3])
    with pytest.raises(lg.FormatError, match="index it again"):
        positive.compute()
    assert_same(x[x > 0], [2])


def test_the_blocks_of_a_long_scan_read_one_version(tmp_path, pretend):
    pretend(1, budget=1 << 20)
    np.save(path := tmp_path / "x.npy", rows := LONG.reshape(256, -1))

    def step(total, row):
        return rewriting(total + row), None

    rewriting = once(lambda: np.save(path, -rows))
    with pytest.raises(lg.FormatError, match="changed while"):
        lg.scan(step, lg.zeros(rows.shape[1]), lg.from_npy(path, chunks={0: 16}))[0].compute()


def test_a_store_that_was_deleted_is_refused_and_not_made_again(tmp_path, anywhere):
    zarr.create_array(folder := tmp_path / "x", data=VALUES)
    x = lg.from_zarr(folder)
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="no zarr store"):
        x.compute()
    assert not folder.exists()


def test_a_dask_array_never_reads_what_dask_put_in_place_of_its_source(tmp_path, anywhere):
    lg.tensor(VALUES, chunks=2).to_zarr(path := tmp_path / "x")
    x = lg.from_zarr(path)
    (x * 2).to_dask().to_zarr(zarr.open_array(path))  # each chunk is read before it is written
    assert_same(x, 2 * VALUES)
    with pytest.raises(lg.FormatError, match="changed while"):
        (x * 2).to_dask().to_zarr(str(path), overwrite=True)
