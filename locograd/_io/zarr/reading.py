"""`from_zarr`: lazy tensors from zarr arrays."""

import zipfile
import zlib
from dataclasses import dataclass, replace
from itertools import islice, product
from math import inf, prod
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from zarr.storage import FsspecStore, LocalStore, ZipStore

from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, Region, Shape, as_chunks, overlap, region_size, region_slices, whole
from locograd._base.dtypes import DType, as_dtype, bfloat16
from locograd._base.errors import FormatError
from locograd._io.common.stamps import Stamp, Stamps, changed_while_read, file_stamp
from locograd._io.common.tensors import stored_tensor
from locograd._io.zarr.cf import NOT_A_TIME, CfEncoding
from locograd._io.zarr.folders import finish_swap
from locograd._io.zarr.location import Location
from locograd._io.zarr.metadata import METADATA, RECORD, ArrayDocuments, grid_of, key_shape, no_array_at
from locograd._ops.storage import Rewritable
from locograd._tensor.tensor import Tensor

DTYPE_ATTRIBUTE = "locograd_dtype"  # marks bfloat16, which zarr lacks and so holds as uint16
_SAMPLED = 16
_MOST_STAMPED = 256  # chunks of a local array that any computation looks at first, however few of them it reads
_MOST_TIMES_SEARCHED = 1 << 22


class Version(NamedTuple):
    """Identifies the contents that an array had when a computation began."""

    documents: ArrayDocuments
    stamps: Stamps
    samples: tuple[str, ...]  # the keys of a few chunks from all over the array; none if the stamps omit the chunks


@dataclass(frozen=True)
class ZarrReader(Rewritable):
    """Reads regions of a zarr array. Once pinned to a `Version`, every read checks that the array still has it."""

    location: Location
    shape: Shape
    dtype: DType
    stored_chunks: Shape
    zarr_format: Literal[2, 3]
    coding: CfEncoding | None = None  # by which the tensor decodes these values
    version: Version | None = None

    @staticmethod
    def open(location: Location) -> tuple["ZarrReader", Any]:
        """The reader, and zarr's handle on the array as it is now."""
        documents = _documents_at(location)
        array = documents.array(location)
        return ZarrReader(location, array.shape, dtype_of(array), array.chunks, documents.zarr_format), array

    def pinned(self, *, thorough: bool = False) -> Self:
        return self if self.version else self._pin_now(inf if thorough else _MOST_STAMPED if self.is_local else -1)

    def _pin_now(self, most_stamped: float) -> Self:
        location = self.location.for_reading()
        documents, array = self._reopen(location)
        stamps = self._metadata_stamps(location, documents)
        samples: tuple[str, ...] = ()
        if 0 < (count := prod(grid := grid_of(array))) <= most_stamped:
            listed, name = location.all_stamps(), METADATA[documents.zarr_format][-1]
            if listed.get(name) is not None and listed[name] == location.stamps([name])[name]:
                indices = (
                    np.unravel_index(n, grid) for n in np.linspace(0, count - 1, min(count, _SAMPLED), dtype=int)
                )
                stamps, samples = listed | stamps, tuple(map(array.metadata.encode_chunk_key, indices))
        return replace(self, location=location, version=Version(documents, Stamps.of(stamps), samples))

    def check(self) -> None:
        if self.version is None:
            return
        documents, stamps, _ = self.version
        if ArrayDocuments.at(self.location, documents.zarr_format) != documents or stamps.differ(
            self._metadata_stamps(self.location, documents)
        ):
            self._reopen(self.location.for_reading())  # which may name a plainer cause
            raise changed_while_read(self.location)

    def spot_check(self, number: int) -> None:
        if self.version is None or not self.version.samples:
            return self.check()
        documents, stamps, samples = self.version
        if stamps.differ(self.location.stamps([*METADATA[documents.zarr_format], samples[number % len(samples)]])):
            self.check()  # which may name a plainer cause
            raise changed_while_read(self.location)

    def check_whole(self) -> None:
        """For a pinned array whose chunks others will read: raise if one that `to_zarr` wrote is missing."""
        assert self.version is not None
        documents = self.version.documents
        if record := documents.write_record(self.location):
            array, present = documents.array(self.location), self.location.all_stamps()
            written = (index for index in np.ndindex(grid_of(array)) if record.covers(array, index))
            unlisted = (key for key in map(array.metadata.encode_chunk_key, written) if key not in present)
            if lost := self.location.absent(list(islice(unlisted, 1))):  # a web server may list nothing
                raise _lost_chunk_error(self.location, lost[0])

    @property
    def label(self) -> str:
        has_stable_name = isinstance(self.location.store, LocalStore | FsspecStore)
        return str(self.location) if has_stable_name else self.location.path

    @property
    def is_local(self) -> bool:
        return self.location.folder is not None

    def read(self, region: Region) -> Array:
        reader = self if self.version else self._pin_now(-1)
        assert reader.version is not None
        location, (documents, stamps, samples) = reader.location, reader.version
        array = documents.array(location)
        keys = {index: array.metadata.encode_chunk_key(index) for index in _chunks_touching(array, region)}
        try:
            values = np.asarray(array[region_slices(region)], as_dtype(array.dtype))
        except (RuntimeError, ValueError, EOFError, zlib.error, zipfile.BadZipFile) as error:
            reader.check()
            raise FormatError(f"{location} has a damaged chunk in {list(region)}: {error}") from error
        record = documents.write_record(location)
        blank = [keys[c] for c in keys if record and record.covers(array, c) and _is_blank(array, c, values, region)]
        lost = (location / documents.draft).absent(blank) if blank else []
        reader.check()
        if lost:
            raise _lost_chunk_error(location, lost[0])
        if samples and stamps.differ(location.stamps(list(keys.values()))):
            raise changed_while_read(location)
        if self.coding and self.coding.holds_times and not self.coding.missing and (values == NOT_A_TIME).any():
            raise FormatError(f"{location} had no missing times (NaT) when opened, and has now; open it again")
        return values.view(self.dtype)

    def _reopen(self, location: Location) -> tuple[ArrayDocuments, Any]:
        """Opens the array again. Its chunks and codecs may have changed, but not its shape, dtype or packing."""
        documents = _documents_at(location, self.zarr_format)
        array = documents.array(location)
        if array.shape != self.shape or dtype_of(array) != self.dtype:
            raise FormatError(
                f"{location} was {self.dtype} of shape {self.shape} when opened, and is now "
                f"{dtype_of(array)} of shape {array.shape}; open it again"
            )
        if self.coding and self.coding not in (
            now := CfEncoding.of(array, self.dtype, location),
            now.with_missing_times(),
        ):
            raise FormatError(
                f"{location} has changed since it was opened: its scale_factor, add_offset or marks of missing "
                "values differ; open it again"
            )
        return documents, array

    @staticmethod
    def _metadata_stamps(location: Location, documents: ArrayDocuments) -> dict[str, Stamp | None]:
        """Stamps that reveal a new array with identical metadata. Empty at a URL, where they cost a request."""
        if isinstance(store := location.store, ZipStore) and store.read_only:
            return {"": file_stamp(store.path)}
        return location.stamps(METADATA[documents.zarr_format][-1:]) if location.folder else {}


def _documents_at(location: Location, zarr_format: Literal[2, 3] = 3) -> ArrayDocuments:
    documents = ArrayDocuments.at(location, zarr_format)
    if documents is None and location.folder:
        finish_swap(location.folder)
        documents = ArrayDocuments.at(location, zarr_format)
    if documents is None:
        raise no_array_at(location)
    return documents


def _lost_chunk_error(location: Location, key: str) -> FormatError:
    return FormatError(
        f"{location} is damaged: its chunk {key} was written and is missing. Restore it, or write the array again. "
        f"If you set all of it to the fill value since, zarr deleted it; then delete {location}/{RECORD}, and it is "
        "read as that value"
    )


def _chunks_touching(array: Any, region: Region) -> list[ChunkIndex]:
    spans = (
        range(start // size, -(-stop // size)) for (start, stop), size in zip(region, key_shape(array), strict=True)
    )
    return list(product(*spans)) if region_size(region) else []


def _is_blank(array: Any, index: ChunkIndex, values: Array, region: Region) -> bool:
    """Whether `values` are all the fill value in this chunk, which is how zarr reads one that is not there."""
    chunk = tuple((i * size, (i + 1) * size) for i, size in zip(index, key_shape(array), strict=True))
    part, fill = values[region_slices(overlap(chunk, region), region)], array.fill_value or 0
    return all(((some != some) if fill != fill else (some == fill)).all() for some in (part.flat[:1], part))


def dtype_of(array: Any) -> DType:
    is_marked = array.metadata.attributes.get(DTYPE_ATTRIBUTE) == "bfloat16"
    return bfloat16 if is_marked and as_dtype(array.dtype) == np.uint16 else as_dtype(array.dtype)


def from_zarr(
    store: Any,
    path: str | None = None,
    *,
    chunks: Any = None,
    decode: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> Tensor:
    """Open a zarr array as a lazy tensor.

    Each locale reads the chunks that it needs, each time it needs them, so the array may be larger than memory.

    Parameters
    ----------
    store : path, URL, or zarr store, group or array
        Format 2 or 3, sharded or not. Every worker must be able to open it.
    path : str, optional
        Of the array within the store.
    chunks : optional
        By default those of the store.
    decode : bool
        Apply CF attributes as xarray does: missing values become NaN, then scale and offset.
    storage_options : dict, optional
        For fsspec, with a URL.

    Examples
    --------
    >>> lg.arange(5, chunks=2).to_zarr("data.zarr", "x")
    >>> lg.from_zarr("data.zarr", "x").chunks
    ((2, 2, 1),)
    """
    location = Location.of(store, path, storage_options).for_reading()
    reader, array = ZarrReader.open(location)
    shape, dtype = reader.shape, reader.dtype
    coding = CfEncoding.of(array, dtype, location) if decode else None
    if coding and coding.holds_times and not coding.missing:
        # No attribute tells of NaT, and times without one stay integers, since float64 would round nanoseconds.
        is_whole = prod(shape) <= _MOST_TIMES_SEARCHED and not (reader.read(whole(shape)) == NOT_A_TIME).any()
        coding = coding if is_whole else coding.with_missing_times()
    stored = as_chunks(array.chunks, shape, dtype)
    raw = stored_tensor(replace(reader, coding=coding), as_chunks(chunks, shape, dtype, stored))
    return coding.decode(raw) if coding else raw
