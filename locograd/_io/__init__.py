"""Files and stores: zarr, NPY, CSV, Parquet, images, checkpoints and weight files (`saving`), and Dask and xarray.

Each format has a picklable *reader*, whose ``read(region)`` the `Read` op calls on the locale that needs the chunk.
"""

from locograd._io.csv import from_csv
from locograd._io.images import from_images
from locograd._io.interop import dask_collection, pickling  # noqa: F401 (they give `Tensor` their methods)
from locograd._io.interop.dask_arrays import from_dask, to_dask
from locograd._io.interop.xarray_objects import from_xarray, to_xarray
from locograd._io.npy import from_npy
from locograd._io.parquet import from_parquet
from locograd._io.saving import load, save
from locograd._io.zarr.reading import from_zarr
from locograd._io.zarr.writing import to_zarr

__all__ = [
    "from_csv",
    "from_dask",
    "from_images",
    "from_npy",
    "from_parquet",
    "from_xarray",
    "from_zarr",
    "load",
    "save",
    "to_dask",
    "to_xarray",
    "to_zarr",
]
