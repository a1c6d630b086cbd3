"""Reading and writing zarr."""

import numpy as np
import pytest
import xarray
import zarr

import locograd as lg
from tests.support import assert_same

GRID = np.arange(1, 65).reshape(8, 8)


@pytest.mark.parametrize(
    ("chunks", "anywhere"), [(2, "in process"), (((3, 0, 5), (1, 6, 1)), "on a cluster")], indirect=["anywhere"]
)
@pytest.mark.parametrize("layout", [{"chunks": (4, 4)}, {"chunks": (2, 2), "shards": (4, 4)}, None])
def test_any_chunks_go_into_any_store_exactly(chunks, layout, tmp_path, anywhere):
    store = tmp_path / "grid.zarr"
    target = zarr.create_array(store, shape=(8, 8), dtype="int64", **layout) if layout else store
    lg.tensor(GRID, chunks=chunks).to_zarr(target)
    assert_same(zarr.open_array(store)[:], GRID)
    assert_same(lg.from_zarr(store), GRID)


def test_overwriting_the_array_that_is_being_read(tmp_path, anywhere):
    lg.tensor([1, 2, 3, 4], chunks=2).to_zarr(tmp_path, "a")
    doubled = lg.from_zarr(tmp_path, "a") * 2
    with pytest.raises(FileExistsError, match="overwrite=True"):
        doubled.to_zarr(tmp_path, "a")
    assert_same(lg.from_zarr(tmp_path, "a"), [1, 2, 3, 4])
    doubled.to_zarr(tmp_path, "a", overwrite=True)
    assert_same(lg.from_zarr(tmp_path, "a"), [2, 4, 6, 8])
    assert_same(doubled, [4, 8, 12, 16])  # files are read when computed
    doubled.to_zarr(zarr.open_array(tmp_path, path="a"))
    assert_same(lg.from_zarr(tmp_path, "a"), [4, 8, 12, 16])


def test_a_failed_write_leaves_the_old_array_and_no_litter(tmp_path):
    lg.tensor([1, 2]).to_zarr(tmp_path, "a")
    with pytest.raises(IndexError):
        lg.take(lg.tensor([5, 6]), lg.tensor([0, 9], chunks=1)).to_zarr(tmp_path, "a", overwrite=True)
    assert_same(lg.from_zarr(tmp_path, "a"), [1, 2])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "zarr.json"]


def test_only_an_array_is_ever_replaced(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("years of work")
    lg.ones(2).to_zarr(tmp_path / "group.zarr", "inner/a")
    for store, path in [("notes", None), ("notes/thesis.txt", None), ("group.zarr", None), ("group.zarr", "inner")]:
        with pytest.raises(FileExistsError, match="left alone"):
            lg.ones(2).to_zarr(tmp_path / store, path, overwrite=True)
    assert (tmp_path / "notes" / "thesis.txt").read_text() == "years of work"


def test_a_missing_store_or_array_says_what_is_there(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no zarr store at .*nowhere"):
        lg.from_zarr(tmp_path / "nowhere", "x")
    assert not (tmp_path / "nowhere").exists()
    for name in ("images", "test/labels"):
        lg.ones(2).to_zarr(tmp_path, name)
    for path in ("imgs", None):
        with pytest.raises(lg.LocogradError, match="'images', 'test/labels'"):
            lg.from_zarr(tmp_path, path)


def test_an_array_that_changed_shape_or_is_damaged_is_reported(tmp_path):
    lg.ones(4).to_zarr(tmp_path, "a")
    stale = lg.from_zarr(tmp_path, "a")
    lg.ones(5).to_zarr(tmp_path, "a", overwrite=True)
    with pytest.raises(lg.FormatError, match="open it again"):
        stale.compute()
    (tmp_path / "a" / "c" / "0").write_bytes(b"not a chunk")
    with pytest.raises(lg.FormatError, match="damaged"):
        lg.from_zarr(tmp_path, "a").compute()


def test_format_2_in_big_endian_and_fortran_order(tmp_path):
    zarr.create_array(tmp_path, shape=(8, 8), chunks=(3, 5), dtype=">f4", order="F", zarr_format=2)[:] = GRID
    assert_same(lg.from_zarr(tmp_path, chunks={0: 4}) + 0, GRID.astype("float32"))


def test_a_relative_path_means_the_clients_folder(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    lg.tensor(GRID, chunks=4).to_zarr("here.zarr")
    assert lg.from_zarr("here.zarr").sum().item() == GRID.sum()


def test_a_zip_file_opens_from_the_home_folder(tmp_path, monkeypatch):
    with zarr.storage.ZipStore(tmp_path / "x.zip", mode="w") as store:
        zarr.create_array(store, data=np.arange(5))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same(lg.from_zarr("~/x.zip"), np.arange(5))


def test_a_store_in_memory_works_only_without_a_cluster(request):
    store = zarr.storage.MemoryStore()
    lg.tensor(GRID, chunks=4).to_zarr(store, "a")
    assert_same(lg.from_zarr(store, "a"), GRID)
    request.getfixturevalue("client")
    with pytest.raises(lg.LocogradError, match="client's memory"):
        lg.from_zarr(store, "a").compute()


@pytest.mark.parametrize("array", [np.float32(3), np.zeros((0, 3)), GRID > 9, GRID.astype(lg.bfloat16)])
def test_odd_shapes_and_dtypes_round_trip(array, tmp_path):
    lg.tensor(array).to_zarr(tmp_path, "a")
    assert_same(lg.from_zarr(tmp_path, "a"), array)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_opens_what_is_added_to_its_store(zarr_format, tmp_path):
    xarray.Dataset(coords={"y": np.arange(8)}).to_zarr(tmp_path / "s", zarr_format=zarr_format)
    lg.tensor(GRID - 1, chunks=3).to_zarr(tmp_path / "s", "grid", dims=("y", "x"))
    lg.ones(3).to_zarr(tmp_path / "s", "other")
    grid = xarray.open_zarr(tmp_path / "s").grid
    assert grid.dims == ("y", "x")
    assert_same(grid.values, GRID - 1)


def test_filling_an_array_casts_to_its_dtype_and_respects_packing_and_read_only(tmp_path):
    target = zarr.create_array(tmp_path, name="a", shape=(3,), dtype="float32")
    lg.tensor([1, 2, 3], lg.bfloat16).to_zarr(target)
    assert_same(target[:], np.float32([1, 2, 3]))
    with pytest.raises(ValueError, match="read-only"):
        lg.ones(3).to_zarr(zarr.storage.LocalStore(tmp_path, read_only=True), "a", overwrite=True)
    target.attrs["scale_factor"] = 0.01
    with pytest.raises(ValueError, match="scale_factor"):
        lg.ones(3).to_zarr(target)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_xarray_sees_an_array_that_was_replaced_by_its_own_folder(tmp_path):
    xarray.Dataset({"a": ("x", np.ones(4))}).to_zarr(tmp_path / "s")
    lg.arange(4).to_zarr(tmp_path / "s" / "a", dims=["x"], overwrite=True)
    assert_same(xarray.open_zarr(tmp_path / "s").a.values, np.arange(4))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_an_array_that_is_stored_anew_between_two_reads_is_read_as_it_now_is(zarr_format, tmp_path):
    def store(values, **options):
        zarr.create_array(tmp_path, data=values, zarr_format=zarr_format, overwrite=True, **options)

    store(np.arange(12.0), chunks=(4,))
    x = lg.from_zarr(tmp_path)
    np.testing.assert_array_equal(x.compute(), np.arange(12.0))
    store(-np.arange(12.0), chunks=(5,), compressors=None)
    np.testing.assert_array_equal(x.compute(), -np.arange(12.0))
    store(np.arange(13.0), chunks=(4,))
    with pytest.raises(lg.FormatError, match="open it again"):
        x.compute()


def test_an_array_of_format_2_whose_attributes_alone_have_changed_can_be_opened_again(tmp_path):
    zarr.create_group(tmp_path, zarr_format=2)
    for dtype in ("uint16", lg.bfloat16):
        lg.arange(4).astype(dtype).to_zarr(tmp_path, "x", overwrite=True)
        values = lg.from_zarr(tmp_path, "x").compute()
        assert (values.dtype, values.tolist()) == (dtype, [0, 1, 2, 3])
