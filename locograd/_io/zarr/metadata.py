"""Reads the metadata of zarr arrays and groups, and the record that `to_zarr` leaves beside an array's."""

import json
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, Literal, NamedTuple

import zarr
from zarr.storage import MemoryStore, StorePath

from locograd._base.chunks import ChunkIndex, Shape
from locograd._base.errors import FormatError, MissingDataError
from locograd._io.common.nesting import parse_json
from locograd._io.zarr.location import Location

RECORD = ".locograd"  # no attribute, since xarray would copy that to arrays whose chunks it does not all write
METADATA = {3: ("zarr.json",), 2: (".zattrs", ".zarray")}  # the last makes it an array
_MOST_CHUNKS = 10**8
_MOST_CHUNKS_ALONG = 10**7
_LISTED = 30


class WriteRecord(NamedTuple):
    """The ``.locograd`` file. It says that every chunk of this shape was written, so an absent one was lost."""

    write: str  # differs for each write
    shape: Shape
    unit: Shape  # of a chunk, or of a shard
    in_draft: bool = False  # the array is whole only in the folder `draft`, from which it is being copied

    @property
    def draft(self) -> str:
        return f"{RECORD}-{self.write}"

    def to_bytes(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    def covers(self, array: Any, index: ChunkIndex) -> bool:
        """Whether that chunk is one of those written. The array may have grown since."""
        unit = key_shape(array)
        return self.unit == unit and all(i * size < n for i, size, n in zip(index, unit, self.shape, strict=True))


@dataclass(frozen=True)
class ArrayDocuments:
    """The bytes of an array's metadata and record, which change whenever `to_zarr` writes it."""

    zarr_format: Literal[2, 3]
    metadata: tuple[bytes | None, ...]
    record: bytes | None
    draft: str = ""  # the folder within the array's where the metadata was found

    @staticmethod
    def at(location: Location, zarr_format: Literal[2, 3] = 3) -> "ArrayDocuments | None":
        """Reads the documents of the array at `location`, if there is one. `zarr_format` is tried first."""
        formats: tuple[Literal[2, 3], ...] = (3, 2) if zarr_format == 3 else (2, 3)
        for tried in formats:
            names = METADATA[tried]
            content, *metadata = (
                location.read([RECORD, *names]) if location.takes_any_key else [None, *location.read(names)]
            )
            record, draft = _parse_record(content, str(location)), ""
            if record and record.in_draft:
                draft, metadata = record.draft, (location / record.draft).read(names)
            if metadata[-1] is not None:
                is_array = tried == 2 or _is_array(metadata[-1], f"{location}/zarr.json")
                return ArrayDocuments(tried, tuple(metadata), content, draft) if is_array else None
        return None

    def array(self, location: Location) -> "zarr.Array[Any]":
        return array_at(location / self.draft, _parse_metadata(self, str(location)))

    def write_record(self, location: Location) -> WriteRecord | None:
        return _parse_record(self.record, str(location))


def array_at(location: Location, metadata: Any) -> "zarr.Array[Any]":
    """A handle with this metadata, whatever the store holds. It writes even chunks that are all the fill value."""
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(location.store, location.path), config))


def key_shape(array: Any) -> Shape:
    """The shape of what one key holds: a shard, or else a chunk."""
    return tuple(array.shards or array.chunks)


def grid_of(array: Any) -> Shape:
    return tuple(
        -(-length // size) if length else 0 for length, size in zip(array.shape, key_shape(array), strict=True)
    )


def parse_document(content: bytes, name: str) -> dict[str, Any]:
    try:
        document = parse_json(content)
    except ValueError as error:
        raise FormatError(f"{name} is damaged: {error}") from None
    if not isinstance(document, dict):
        raise FormatError(f"{name} is damaged: it is no JSON object")
    return document


@lru_cache(maxsize=64)
def _is_array(content: bytes, name: str) -> bool:
    return parse_document(content, name).get("node_type") != "group"


@lru_cache(maxsize=64)
def _parse_record(content: bytes | None, where: str) -> WriteRecord | None:
    if content is None:
        return None
    fields = parse_document(content, f"{where}/{RECORD}")
    try:
        write, shape, unit = f"{int(fields['write'], 16):016x}", fields["shape"], fields["unit"]
        return WriteRecord(write, tuple(map(int, shape)), tuple(map(int, unit)), bool(fields["in_draft"]))
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{where}/{RECORD} is damaged ({error!r}); delete it to read the array unchecked") from None


@lru_cache(maxsize=64)
def _parse_metadata(documents: ArrayDocuments, where: str) -> Any:
    """zarr's metadata object. It is cached, since parsing takes as long as reading a small chunk."""
    names = METADATA[documents.zarr_format]
    *attributes, fields = (
        {} if content is None else parse_document(content, f"{where}/{name}")
        for name, content in zip(names, documents.metadata, strict=True)
    )
    try:
        array = array_at(Location(MemoryStore(), ""), fields | {"attributes": attributes[0]} if attributes else fields)
        counts = [-(-length // size) for length, size in zip(array.shape, array.chunks, strict=True) if length]
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise FormatError(f"{where}/{names[-1]} describes no array that zarr can open: {error!r}") from error
    if prod(counts) > _MOST_CHUNKS or max(counts, default=0) > _MOST_CHUNKS_ALONG:
        raise FormatError(
            f"{where} has {prod(counts):,} chunks (shape {array.shape} in chunks of {array.chunks}). The limit is "
            f"{_MOST_CHUNKS:,}, and {_MOST_CHUNKS_ALONG:,} along one axis; store it in larger chunks"
        )
    return array.metadata


class GroupInfo(NamedTuple):
    """What a writer must know of an existing group."""

    zarr_format: Literal[2, 3]
    is_consolidated: bool


def group_at(location: Location) -> GroupInfo | None:
    document, old_document, old_summary = location.read(["zarr.json", ".zgroup", ".zmetadata"])
    if document is None:
        return None if old_document is None else GroupInfo(2, old_summary is not None)
    fields = parse_document(document, f"{location}/zarr.json")
    return GroupInfo(3, fields.get("consolidated_metadata") is not None) if fields.get("node_type") == "group" else None


def no_array_at(location: Location) -> MissingDataError:
    """The error for a missing array, which says what is there instead."""
    if group_at(location):
        return MissingDataError(
            f"{location} is a group, not an array; pass one of its arrays as path: {_arrays_in(location)}"
        )
    parts = location.path.split("/")
    for depth in range(len(parts)) if location.path else ():
        root, path = Location(location.store, "/".join(parts[:depth])), "/".join(parts[depth:])
        if group_at(root):
            return MissingDataError(f"{root} has no array {path!r}; it holds: {_arrays_in(root)}")
        if ArrayDocuments.at(root):
            return MissingDataError(f"{root} is a single array and has no {path!r}; open it without a path")
    return MissingDataError(
        f"there is no zarr store at {Location(location.store, '')}. Check the path; "
        "on a cluster, every worker must see it too"
    )


def _arrays_in(location: Location) -> str:
    location.forget_listings()
    try:
        group = zarr.open_group(location.store, path=location.path, mode="r", use_consolidated=False)
        names = sorted(name for name, member in group.members(max_depth=2) if isinstance(member, zarr.Array))
    except (ValueError, TypeError, RecursionError):
        return "arrays that cannot be listed, because one is damaged"
    more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
    return ", ".join(map(repr, names[:_LISTED])) + more if names else "no arrays"
