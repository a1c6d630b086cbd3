"""No write destroys what was there before the new array is whole, and none is lost."""

import os
import shutil
import stat
import subprocess
import sys
import uuid
import zipfile
from pathlib import Path

import dask.array as da
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import MemoryStore, ZipStore

import locograd as lg
from tests.io.stores import check_a_store_that_fails_at_any_moment, check_overwriting_at_a_url, failing_late, meanwhile
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
MEMORY = fsspec.filesystem("memory")


def new_url():
    return f"memory://{uuid.uuid4().hex}/d.zarr"


@pytest.fixture(autouse=True)
def _empty_memory():
    yield
    MEMORY.store.clear()


@pytest.fixture(params=["folder", "url"])
def store(request, tmp_path):
    return new_url() if request.param == "url" else str(tmp_path / "d.zarr")


def test_overwriting_the_source_or_failing_midway_at_a_url():
    check_overwriting_at_a_url(url := new_url())
    assert [key.split("d.zarr/")[1] for key in MEMORY.find(url)] == [
        *("x/.locograd", "x/c/0", "x/c/1", "x/zarr.json", "zarr.json")
    ]


def test_a_store_that_fails_at_some_moments_holds_the_old_array_or_the_new(monkeypatch):
    check_a_store_that_fails_at_any_moment(new_url, 3, (4,), monkeypatch, every=3)


@pytest.mark.large
@pytest.mark.parametrize(("zarr_format", "shape"), [(3, (4,)), (2, (4,)), (2, (4, 1))])
def test_a_store_that_fails_at_any_moment_holds_the_old_array_or_the_new(zarr_format, shape, monkeypatch):
    check_a_store_that_fails_at_any_moment(new_url, zarr_format, shape, monkeypatch)


def test_a_new_array_that_fails_is_not_there(store):
    with pytest.raises(IndexError):
        failing_late((4,)).to_zarr(store, "x")
    with pytest.raises(FileNotFoundError):
        lg.from_zarr(store, "x")
    lg.arange(4).to_zarr(store, "x")


@pytest.mark.parametrize("shapes", [[(), (4,), (2, 2), ()], [(4, 4), (2, 2), (0, 2)]])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_array_is_replaced_by_one_of_any_shape(shapes, zarr_format, store):
    zarr.create_group(store, zarr_format=zarr_format)
    for number, shape in enumerate(shapes):
        lg.full(shape, number, chunks=2).to_zarr(store, "x", overwrite=True)
        assert_same(lg.from_zarr(store, "x"), np.full(shape, number))


def test_a_store_that_dask_reads_is_written_back_reversed(tmp_path, anywhere):
    array = zarr.create_array(tmp_path / "a", data=np.arange(8), chunks=(2,))
    lg.from_dask(da.from_zarr(array)[::-1]).to_zarr(array)
    assert_same(array[:], np.arange(8)[::-1])


def test_filling_an_array_is_whole_or_not_at_all(store):
    array = zarr.create_array(store, data=np.arange(8), chunks=(1,), shards=(2,))
    with pytest.raises(IndexError):
        failing_late((8,)).to_zarr(array)
    assert_same(array[:], np.arange(8))
    lg.from_dask(da.from_zarr(array)[::-1]).to_zarr(array)
    assert_same(array[:], np.arange(8)[::-1])


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int16", [1, np.nan, 300]),
        ("uint8", [1, np.nan, 300]),
        ("uint8", [1, 2, 300]),
        ("uint64", [1, 2, -1]),
        ("int64", [1, 2, 2.0**63]),
        ("int16", [1, 2, 2.5]),
        ("bool", [0, 1, 2]),
        ("float16", [1, 2, 1e5]),
    ],
)
def test_values_that_an_array_cannot_hold_are_refused(dtype, values, tmp_path):
    array = zarr.create_array(tmp_path / "a", data=np.array([1, 0, 1], dtype), chunks=(1,))
    with pytest.raises(ValueError, match=f"{dtype} and cannot hold"):
        lg.tensor(np.array(values), chunks=1).to_zarr(array)
    assert array[:].tolist() == [1, 0, 1]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_nan_is_stored_as_the_arrays_own_fill_value(zarr_format, tmp_path, anywhere):
    dataset = xr.Dataset({"a": ("x", np.zeros(3, "int16"), {"_FillValue": -9})})
    dataset.to_zarr(tmp_path, zarr_format=zarr_format)
    lg.tensor([1, np.nan, 300], chunks=1).to_zarr(array := zarr.open_array(tmp_path, path="a"))
    assert array[:].tolist() == [1, -9, 300]
    assert_same(xr.open_zarr(tmp_path).a.values, np.float32([1, np.nan, 300]))


def test_filling_an_array_whose_axes_have_other_names_is_refused(tmp_path):
    array = zarr.create_array(tmp_path, shape=(2, 2), dtype="float64", dimension_names=["y", "x"])
    with pytest.raises(ValueError, match="transpose"):
        lg.ones((2, 2)).to_zarr(array, dims=["x", "y"])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_overwriting_keeps_names_and_attributes_but_not_packing(zarr_format, store):
    packing = {"a": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": 4}}
    dataset = xr.Dataset({"a": (("y", "x"), [[1.0, 3.0]], {"units": "K"})})
    dataset.to_zarr(store, zarr_format=zarr_format, encoding=packing)
    (lg.from_zarr(store, "a") + 1).to_zarr(store, "a", overwrite=True)
    xr.testing.assert_identical(xr.open_zarr(store).a.load(), dataset.a.copy(data=[[2.0, 4.0]]))


def test_overwriting_keeps_permissions_links_and_other_files(tmp_path):
    folder = tmp_path / "private"
    lg.ones(4, chunks=1).to_zarr(folder)
    (folder / "notes.txt").write_text("mine")
    (folder / "zarr.json").chmod(0o600)
    folder.chmod(0o700)
    (tmp_path / "group").mkdir()
    (tmp_path / "group" / "link").symlink_to(folder)
    lg.zeros(2).to_zarr(tmp_path / "group", "link", overwrite=True)
    assert_same(lg.from_zarr(folder), np.zeros(2))
    assert [stat.S_IMODE((folder / name).stat().st_mode) for name in (".", "c/0")] == [0o700, 0o600]
    assert (folder / "notes.txt").read_text() == "mine"
    assert os.listdir(folder / "c") == ["0"]


def test_a_folder_that_cannot_be_renamed_is_replaced_too(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == tmp_path)
    inode = tmp_path.stat().st_ino
    for shape in [(4,), (), (2, 2)]:
        lg.ones(shape, chunks=2).to_zarr(tmp_path, overwrite=True)
        assert_same(lg.from_zarr(tmp_path), np.ones(shape))
    assert tmp_path.stat().st_ino == inode


def test_xarray_sees_no_draft_at_any_moment(tmp_path, monkeypatch):
    """A copy of the store is what a writer leaves that is killed at that moment."""
    store, copies, rename = tmp_path / "store", [], Path.rename
    lg.arange(4).to_zarr(store, "a")

    def copy():
        copies.append(shutil.copytree(store, tmp_path / uuid.uuid4().hex))

    monkeypatch.setattr(Path, "rename", lambda *paths: (copy(), rename(*paths), copy()))
    meanwhile(-lg.arange(4), copy).to_zarr(store, "a", overwrite=True)
    monkeypatch.undo()
    for left in copies:
        assert set(xr.open_zarr(left, consolidated=False)) <= {"a"}
    assert [lg.from_zarr(left, "a")[1].item() for left in copies] == [1, 1, -1, -1, -1]


@pytest.mark.large
def test_the_draft_of_a_killed_writer_is_unseen_and_later_removed(tmp_path):
    lg.arange(4).to_zarr(tmp_path, "a")
    script = (
        "import os, locograd as lg; from tests.io.stores import meanwhile\n"
        f"meanwhile(lg.ones(4), lambda: os._exit(9)).to_zarr({str(tmp_path)!r}, 'a', overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3]).returncode == 9
    assert list(xr.open_zarr(tmp_path, consolidated=False)) == ["a"]
    lg.zeros(4).to_zarr(tmp_path, "a", overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["a", "zarr.json"]


def test_an_array_that_another_writer_made_meanwhile_is_not_replaced(store):
    with pytest.raises(OSError, match=r"someone else|another writer"):
        meanwhile(lg.ones(2), lambda: lg.zeros(2).to_zarr(store, "a")).to_zarr(store, "a")
    assert_same(lg.from_zarr(store, "a"), np.zeros(2))


def test_other_objects_at_a_url_are_left_alone():
    MEMORY.pipe(f"{(taken := new_url())}/notes.txt", b"mine")
    for overwrite in (False, True):
        with pytest.raises(FileExistsError, match="left alone"):
            lg.ones(2).to_zarr(taken, overwrite=overwrite)
    lg.ones(2).to_zarr(url := new_url())
    MEMORY.pipe(f"{url}/notes.txt", b"mine")
    lg.zeros(2).to_zarr(url, overwrite=True)
    assert MEMORY.cat(f"{taken}/notes.txt") == MEMORY.cat(f"{url}/notes.txt") == b"mine"


def test_nothing_is_written_inside_an_array(store):
    lg.ones(2).to_zarr(store, "a")
    for place in [(store, "a/b/c"), (f"{store}/a/b", None)]:
        with pytest.raises(FileExistsError, match="is an array"):
            lg.ones(2).to_zarr(*place)


@pytest.mark.parametrize("kind", [new_url, MemoryStore])
def test_a_cluster_writes_to_the_clients_memory(kind, client, monkeypatch):
    monkeypatch.setattr("locograd._io.zarr.writing._FETCHED_BYTES", 100)
    values = np.arange(15).reshape(5, 3)
    lg.tensor(values, chunks=2).to_zarr(store := kind(), "a")
    assert_same(zarr.open_array(store, path="a")[:], values)


def test_a_zip_store_is_written(tmp_path, anywhere):
    with ZipStore(path := tmp_path / "x.zip", mode="w") as store:
        filled = zarr.create_array(store, name="filled", shape=(4,), chunks=(2,), dtype="int64")
        lg.arange(4, chunks=2).to_zarr(filled)
        with pytest.raises(IndexError):
            failing_late((4,)).to_zarr(store, "a")
        lg.arange(4, chunks=1).to_zarr(store, "a")
        for place in [(filled, None), (store, "a")]:
            with pytest.raises(FileExistsError, match="zip file"):
                lg.ones(4).to_zarr(*place, overwrite=True)
    with pytest.raises(ValueError, match="closed"):
        lg.ones(4).to_zarr(store, "b")
    for name in ("a", "filled"):
        assert_same(lg.from_zarr(store, name), np.arange(4))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert len(set(archive.namelist())) == len(archive.namelist())


def test_workers_never_empty_a_zip_file_by_reading_it(tmp_path, client):
    with ZipStore(tmp_path / "x.zip", mode="w") as store:
        x = lg.from_zarr(zarr.create_array(store, data=np.arange(4)))
        with pytest.raises(lg.LocogradError, match="open for writing"):
            x.compute()
    assert_same(x, np.arange(4))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_sees_an_array_that_was_written_by_its_full_path(zarr_format, store):
    xr.Dataset({"a": ("x", np.ones(2))}).to_zarr(store, zarr_format=zarr_format)
    lg.arange(3).to_zarr(f"{store}/c")
    lg.arange(4).to_zarr(f"{store}/d")
    lg.arange(5).to_zarr(f"{store}/inner/e")
    assert_same(xr.open_zarr(store).c.values, np.arange(3))
    assert_same(xr.open_zarr(store, group="inner").e.values, np.arange(5))


def test_a_data_array_gives_its_dimension_names(tmp_path):
    lg.to_zarr(lg.from_xarray(xr.DataArray(np.ones((2, 3)), dims=("y", "x"))), tmp_path, "a")
    assert xr.open_zarr(tmp_path, consolidated=False).a.dims == ("y", "x")


def test_the_old_array_comes_back_if_the_new_cannot_be_renamed(tmp_path, monkeypatch):
    lg.arange(4).to_zarr(tmp_path, "a")
    rename = Path.rename
    monkeypatch.setattr(
        Path, "rename", lambda path, to: rename(tmp_path / "absent" / "x" if path.name == "new" else path, to)
    )
    with pytest.raises(FileNotFoundError):
        lg.ones(4).to_zarr(tmp_path, "a", overwrite=True)
    assert_same(zarr.open_array(tmp_path, path="a")[:], np.arange(4))
