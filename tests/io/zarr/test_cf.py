"""CF attributes are decoded as xarray decodes them."""

import numpy as np
import pytest
import xarray as xr
import zarr

import locograd as lg
from tests.support import assert_same

pytestmark = [pytest.mark.parametrize("zarr_format", [2, 3]), pytest.mark.filterwarnings("ignore:.*multiple fill")]

STORED = {
    "packed bytes": ("uint8", [0, 255, 199], {"scale_factor": 0.5, "_FillValue": 255}),
    "scale and offset": ("int16", [0, -1, 7], {"scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -1}),
    "offset alone": ("int16", [0, -1, 7], {"add_offset": 1.5}),
    "scale alone": ("int32", [0, -1, 7], {"scale_factor": 0.1}),
    "packed floats": ("float32", [0, -9, 7], {"scale_factor": 0.1, "_FillValue": -9.0}),
    "short gaps": ("int16", [0, -1, 7], {"_FillValue": -1}),
    "long gaps": ("int32", [0, -1, 7], {"_FillValue": -1}),
    "gaps at zero": ("uint8", [0, 1, 7], {"_FillValue": 0}),
    "float gaps": ("float32", [0, 1e20, 7], {"_FillValue": np.float32(1e20)}),
    "half gaps": ("float16", [0, -9, 7], {"_FillValue": -9.0}),
    "nan gaps": ("float32", [0, np.nan, 7], {"_FillValue": np.nan}),
    "missing value": ("float64", [0, -999, 7], {"missing_value": -999.0}),
    "missing values": ("int8", [0, -1, -2], {"missing_value": [-1, -2]}),
    "missing value out of range": ("uint8", [0, 25, 255], {"missing_value": -999}),
    "fractional missing value": ("int16", [0, 1, 2], {"missing_value": 1.5}),
    "unsigned": ("int8", [0, -1, -2], {"_Unsigned": "true", "_FillValue": -1}),
    "signed": ("uint8", [0, 255, 3], {"_Unsigned": "false"}),
    "plain": ("int16", [0, -1, 7], {}),
    "booleans": ("bool", [0, 1, 1], {}),
}


@pytest.mark.parametrize("name", STORED)
def test_as_xarray_does(name, zarr_format, tmp_path):
    dtype, values, attributes = STORED[name]
    dataset = xr.Dataset({"v": ("x", np.array(values, dtype), attributes)})
    dataset.to_zarr(tmp_path, zarr_format=zarr_format, consolidated=False)
    assert_same(lg.from_zarr(tmp_path, "v"), xr.open_zarr(tmp_path, consolidated=False).v.values)
    stored = zarr.open_array(tmp_path, path="v")[:]
    assert_same(lg.from_zarr(tmp_path, "v", decode=False), stored)


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (np.uint8([0, 255, 199]), {"scale_factor": 0.5, "_FillValue": 255}, [0, np.nan, 99.5]),
        # xarray fails on the next, and misses the marker of the last, which float32 has rounded.
        (np.int16([0, -1, 30000]), {"scale_factor": 2, "_FillValue": -1}, [0, np.nan, 60000]),
        (np.float32([0, 1e20]), {"_FillValue": 1e20}, np.float32([0, np.nan])),
    ],
)
def test_arrays_that_xarray_did_not_write(stored, attributes, expected, zarr_format, tmp_path):
    zarr.create_array(tmp_path, data=stored, attributes=attributes, zarr_format=zarr_format)
    assert_same(lg.from_zarr(tmp_path), expected)


def test_a_plain_array_keeps_its_zeros(zarr_format, tmp_path):
    zarr.create_array(tmp_path, data=np.uint8([0, 255, 199]), fill_value=0, zarr_format=zarr_format)
    assert_same(lg.from_zarr(tmp_path), np.uint8([0, 255, 199]))
