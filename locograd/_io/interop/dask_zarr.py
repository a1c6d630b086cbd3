"""Detects changes and lost chunks in the zarr arrays behind a Dask array, as `from_zarr` does for its own.

Dask's handle on such an array keeps the metadata that it was opened with, and reads a lost chunk as the fill value.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import zarr
from dask.task_spec import DataNode
from zarr.storage import FsspecStore, LocalStore

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape
from locograd._base.dtypes import DType
from locograd._base.errors import FormatError
from locograd._io.zarr.location import Location
from locograd._io.zarr.reading import ZarrReader, dtype_of
from locograd._ops.checksums import label_of
from locograd._ops.storage import Rewritable
from locograd._runtime.dask_arrays.reader import DaskReader

_CODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_MOST_CHECKED = 4  # of the stores behind an array, at each read


def dask_reader(array: Any, dtype: DType) -> DaskReader:
    handles = list(_zarr_arrays(array))
    return _WatchingReader(array, dtype, handles) if handles else DaskReader(array, dtype)


def _zarr_arrays(array: Any) -> Iterator[Any]:
    """The zarr arrays in a Dask graph: in a layer of their own, or as arguments of a blockwise one."""
    from dask.blockwise import Blockwise  # slow to import

    for name, layer in array.dask.layers.items():
        arguments = [value for value, index in (layer.indices if isinstance(layer, Blockwise) else ()) if index is None]
        for value in layer.values() if str(name).startswith("original-") else arguments:
            value = value({}) if isinstance(value, DataNode) else value
            while type(value).__module__.startswith("xarray."):  # its lazy wrappers
                value = getattr(value, "array", getattr(value, "_array", None))
            is_numbers = isinstance(value, zarr.Array) and value.dtype.kind in "biufc"
            if is_numbers and isinstance(getattr(value, "store", None), LocalStore | FsspecStore):
                yield value


class _WatchingReader(DaskReader, Rewritable):
    """A `DaskReader` that knows the zarr arrays in its graph, so that a computation can pin their versions."""

    version = None

    def __init__(self, array: Any, dtype: DType, handles: list[Any]) -> None:
        super().__init__(array, dtype)
        self._handles = handles
        self._first: dict[bool, Any] = {}  # the versions that were first read, by how thoroughly they were taken

    def pinned(self, *, thorough: bool = False) -> Any:
        stores = tuple(_pinned_reader(handle, thorough) for handle in self._handles)
        version = tuple(store.version for store in stores)
        if self._first.setdefault(thorough, version) != version and self._graphs[2]:
            raise FormatError(
                f"the zarr store behind the Dask array {self.array.name} has changed, and Dask keeps what its chunks "
                "share, such as a mean, from the old values; open it again"
            )
        for store in stores:
            store.check_whole()
        return _PinnedReader(self, stores, version, self.shape, self.dtype, self.stored_chunks)

    def check(self) -> None:
        """It is not pinned."""

    @property
    def is_local(self) -> bool:
        return all(isinstance(handle.store, LocalStore) for handle in self._handles)


@dataclass(frozen=True, eq=False)
class _PinnedReader(Rewritable):
    """A `_WatchingReader` whose reads refuse any other version of its `stores`."""

    reader: Any
    stores: tuple[ZarrReader, ...]
    version: Hashable
    shape: Shape
    dtype: DType
    stored_chunks: Shape

    @property
    def label(self) -> str:
        return label_of(self.reader)

    @property
    def is_local(self) -> bool:
        return all(store.is_local for store in self.stores)

    def pinned(self, *, thorough: bool = False) -> Self:
        return self

    def check(self) -> None:
        for store in self.stores:
            store.check()

    def spot_check(self, number: int) -> None:
        self.stores[number % len(self.stores)].spot_check(number // len(self.stores))

    def read(self, region: Region) -> Array:
        try:
            return self.reader.read(region)
        finally:  # a change is also the cause of a chunk that cannot be decoded
            for turn in range(min(len(self.stores), _MOST_CHECKED)):
                self.stores[(hash(region) + turn) % len(self.stores)].check()


def _pinned_reader(handle: Any, thorough: bool) -> ZarrReader:
    reader, now = ZarrReader.open(Location.of(handle, None, None))
    if _layout(now) != _layout(handle) or np.less(now.shape, handle.shape).any():  # it may have been appended to
        raise FormatError(
            f"{reader.location} has other metadata than Dask opened it with; open it again. "
            "If that does not help, its group's consolidated metadata is out of date"
        )
    return reader.pinned(thorough=thorough)


def _layout(array: Any) -> str:
    """What decides the values that its chunks stand for. As text, NaN equals NaN."""
    fields = array.metadata.to_dict()
    coding = [fields["attributes"].get(name) for name in _CODING]
    ignored = {"attributes", "shape", "dimension_names"}
    return repr(
        (array.ndim, dtype_of(array), coding, sorted(item for item in fields.items() if item[0] not in ignored))
    )
