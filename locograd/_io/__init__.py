"""Reading and writing stored arrays."""

from locograd._io.zarr_read import from_zarr
from locograd._io.zarr_write import to_zarr

__all__ = ["from_zarr", "to_zarr"]
