"""Stores as people save them open, and those beyond the limits are refused by name."""

import json
import shutil
import struct
import zipfile

import numpy as np
import pytest
import xarray as xr
import zarr

import locograd as lg
from tests.support import assert_same


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize(("name", "top"), [("s.zip", "d.zarr"), ("S.ZIP", "."), ("S.Zip", "d.zarr")])
def test_a_zipped_store_opens_with_or_without_its_top_folder(name, top, tmp_path, anywhere):
    zarr.create_array(folder := tmp_path / "d.zarr", name="x", data=np.arange(4), chunks=(2,))
    made = shutil.make_archive(tmp_path / "made", "zip", folder if top == "." else tmp_path, top)
    with zipfile.ZipFile(path := shutil.move(made, tmp_path / name), "a") as archive:
        archive.writestr("__MACOSX/d.zarr/._zarr.json", "what macOS adds")
    for inside in {"x", f"{top}/x".removeprefix("./")}:
        assert_same(lg.from_zarr(path, inside), np.arange(4))
    with pytest.raises(FileNotFoundError, match="holds: 'x'"):
        lg.from_zarr(path, "y")


def test_a_zipped_array_opens_and_a_truncated_one_is_named(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=np.arange(4), zarr_format=2)
    shutil.make_archive(tmp_path / "x", "zip", tmp_path, "x.zarr")
    assert_same(lg.from_zarr(path := tmp_path / "x.zip"), np.arange(4))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(lg.FormatError, match=r"x\.zip"):
        lg.from_zarr(path)


@pytest.mark.parametrize(
    ("marker", "expected"), [("NA", [1, -9]), ("", [1, -9]), (["NA", -9], [1, np.nan]), ("-9", [1, np.nan])]
)
def test_text_marks_no_number(marker, expected, tmp_path):
    zarr.create_array(tmp_path, data=np.int32([1, -9]), attributes={"missing_value": marker})
    np.testing.assert_array_equal(lg.from_zarr(tmp_path).compute(), expected)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_fill_value_that_no_float_holds(zarr_format, tmp_path):
    fill = -9223372036854775806  # netCDF's own
    dataset = xr.Dataset({"floats": ("x", [1, np.nan]), "integers": ("x", [1, fill], {"_FillValue": fill})})
    encoding = {"floats": {"dtype": "int64", "_FillValue": fill}}
    dataset.to_zarr(tmp_path, zarr_format=zarr_format, consolidated=False, encoding=encoding)
    for name in dataset:
        assert_same(lg.from_zarr(tmp_path, name), [1, np.nan])


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "times", [np.array(["2020-01-01", "NaT", "2020-01-03"], "M8[ns]"), np.array([0, "NaT", 2], "m8[D]")]
)
def test_a_missing_time_is_nan(times, zarr_format, tmp_path):
    dataset = xr.Dataset({"gaps": ("x", times), "whole": ("y", times[::2])})
    dataset.to_zarr(tmp_path, zarr_format=zarr_format, consolidated=False)
    assert_same(lg.from_zarr(tmp_path, "gaps"), [0, np.nan, 2])
    assert_same(whole := lg.from_zarr(tmp_path, "whole"), [0, 2])
    zarr.open_array(tmp_path, path="whole")[0] = np.iinfo("int64").min
    with pytest.raises(lg.FormatError, match="NaT"):
        whole.compute()


@pytest.mark.parametrize("name", ["scale_factor", "add_offset"])
@pytest.mark.parametrize("value", ["abc", [], [1, 2], {}, "NaN"])
def test_packing_that_is_no_number_is_refused(name, value, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=np.arange(2), attributes={name: value})
    with pytest.raises(lg.FormatError, match=rf"x\.zarr has the {name}"):
        lg.from_zarr(tmp_path / "x.zarr")
    assert_same(lg.from_zarr(tmp_path / "x.zarr", decode=False), np.arange(2))


@pytest.mark.parametrize("shape", [(10**12,), (10**6, 10**6)])
def test_too_many_chunks_are_refused(shape, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=(1,) * len(shape), dtype="uint8")
    with pytest.raises(lg.FormatError, match=r"x\.zarr has 1,000,000,000,000 chunks.*limit is 100,000,000"):
        lg.from_zarr(tmp_path / "x.zarr")


@pytest.mark.parametrize("depth", [500, 50_000])
@pytest.mark.parametrize("name", ["zarr.json", ".zattrs"])
def test_metadata_that_is_nested_too_deep_is_refused(name, depth, tmp_path):
    zarr.create_array(
        tmp_path, data=np.arange(2), zarr_format=3 if name == "zarr.json" else 2, attributes={"a": "here"}
    )
    (tmp_path / name).write_text((tmp_path / name).read_text().replace('"here"', "[" * depth + "]" * depth))
    with pytest.raises(lg.FormatError, match=f"{name}.*limit of 100"):
        lg.from_zarr(tmp_path)


@pytest.mark.parametrize(
    "change", [{"shape": "abc"}, {"shape": [-1]}, {"chunks": [0]}, {"dtype": None}, {"chunks": []}]
)
def test_metadata_that_makes_no_sense_is_refused_and_not_written_over(change, tmp_path):
    zarr.create_array(tmp_path, data=np.arange(2), zarr_format=2)
    (tmp_path / ".zarray").write_text(json.dumps(json.loads((tmp_path / ".zarray").read_text()) | change))
    for use in (lg.from_zarr, lambda path: lg.ones(2).to_zarr(path, overwrite=True)):
        with pytest.raises(lg.FormatError, match=r"\.zarray"):
            use(tmp_path)


@pytest.mark.parametrize("shape", ["(" * 4000 + ")" * 4000, "-" * 9000 + "1", "1" + "+1" * 4500, "[" * 50_000], ids=len)
def test_an_npy_header_that_is_nested_too_deep_is_refused(shape, tmp_path):
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    (tmp_path / "x.npy").write_bytes(b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header)
    with pytest.raises(lg.FormatError, match=r"x\.npy.*limit of 10,000 bytes") as refusal:
        lg.from_npy(tmp_path / "x.npy")
    assert len(str(refusal.value)) < 1000
