"""One array of a checkpoint: uncompressed little-endian chunks on a regular grid, each ending in its checksum."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import (
    ChunkIndex,
    Chunks,
    Edges,
    Region,
    Shape,
    chunk_indices,
    chunks_touching,
    overlap,
    region_of,
    region_shape,
    region_slices,
)
from locograd._base.dtypes import DType, bfloat16
from locograd._base.errors import CheckpointError
from locograd._io.checkpoint.documents import DOCUMENT, as_json, checksum
from locograd._io.checkpoint.files import Files
from locograd._io.common.atomic import explain_save_errors
from locograd._io.zarr.reading import DTYPE_ATTRIBUTE

_LARGEST_CHUNK = 32 << 20
_MOST_CHUNKS = 1 << 22
_MOST_AXES = 64  # as in NumPy
_LARGEST_TRUSTED = 1 << 30
_TRAILER = 4  # bytes of the checksum


def grid_for(largest: Shape, dtype: DType) -> Shape:
    """The shape of stored chunks: `largest`, halved along its first axes until it is small enough."""
    grid = [max(1, length) for length in largest]
    for axis in range(len(grid)):
        while grid[axis] > 1 and prod(grid) * dtype.itemsize > _LARGEST_CHUNK:
            grid[axis] = -(-grid[axis] // 2)
    return tuple(grid)


@dataclass(frozen=True)
class StoredArray:
    """Writes and reads the chunks of one array. It is sent to the workers, as the payload of `Write` or `Read`."""

    files: Files
    generation: str
    name: str
    label: str  # where it is in the state, for messages
    shape: Shape
    dtype: DType
    stored_chunks: Shape
    checksums: tuple[int, ...] = ()  # of the chunks in C order, once they are written

    @cached_property
    def edges(self) -> tuple[Edges, ...]:
        return tuple((*range(0, n, size), n) for n, size in zip(self.shape, self.stored_chunks, strict=True))

    @property
    def indices(self) -> list[ChunkIndex]:
        return list(chunk_indices(self.edges)) if prod(self.shape) else []

    @property
    def _disk_dtype(self) -> DType:
        return (np.dtype(np.uint16) if self.dtype == bfloat16 else self.dtype).newbyteorder("<")

    def _key(self, index: ChunkIndex) -> str:
        return f"{self.generation}/{self.name}/{'.'.join(map(str, ('c', *index)))}"

    def check_manifest(self, tensor_chunks: Chunks = ()) -> None:
        """Refuses a manifest's description of the array, if it would take memory for values that were never stored."""
        about = f"{self.label} in the checkpoint {self.files} claims {self.dtype} of shape {self.shape!s:.200}"
        if len(self.shape) > _MOST_AXES:
            raise CheckpointError(f"{about}, and the limit is {_MOST_AXES} axes")
        if (size := prod(self.stored_chunks) * self.dtype.itemsize) > _LARGEST_CHUNK:
            raise CheckpointError(f"{about} in chunks of {size:,} bytes, and the limit is {_LARGEST_CHUNK >> 20} MiB")
        counts = [-(-length // step) for length, step in zip(self.shape, self.stored_chunks, strict=True)]
        if (count := max(prod(filter(None, counts)), prod(map(len, tensor_chunks)))) > _MOST_CHUNKS:
            raise CheckpointError(f"{about} in {count:,} chunks, and the limit is {_MOST_CHUNKS:,}")
        if prod(counts) != len(self.checksums):
            raise CheckpointError(f"{about} in {prod(counts):,} chunks, but has {len(self.checksums):,} checksums")
        if prod(counts) * size > _LARGEST_TRUSTED:
            last = self._key(tuple(count - 1 for count in counts))
            if self.files.read(last, last=_TRAILER) is None:
                raise CheckpointError(f"{about}, which is more than it holds: chunk {last} is missing")

    def create(self) -> None:
        document: dict[str, Any] = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self._disk_dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.stored_chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": [0.0, 0.0] if self.dtype.kind == "c" else self._disk_dtype.type(0).item(),
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            "attributes": {DTYPE_ATTRIBUTE: "bfloat16"} if self.dtype == bfloat16 else {},
        }
        self.files.make(f"{self.generation}/{self.name}")
        self.files.write(f"{self.generation}/{self.name}/{DOCUMENT}", as_json(document))

    def write(self, region: Region, values: Array) -> None:
        """Writes the chunks of `region`. The first write of a chunk wins, so a task that runs twice is harmless."""
        values = np.asarray(values).view(self._disk_dtype.newbyteorder("="))
        for index in chunks_touching(self.edges, region):
            part = region_of(self.edges, index)
            assert overlap(part, region) == part, "a task must hold whole stored chunks"
            chunk = values[region_slices(part, region)]
            if chunk.shape != self.stored_chunks:
                chunk = np.pad(chunk, [(0, a - b) for a, b in zip(self.stored_chunks, chunk.shape, strict=True)])
            content = np.ascontiguousarray(chunk, self._disk_dtype).reshape(-1).view(np.uint8).data
            trailer = checksum(content).to_bytes(_TRAILER, "little")
            with explain_save_errors(self.files):
                try:
                    self.files.write(self._key(index), content, trailer, replace=False)
                except FileNotFoundError:
                    raise self._not_shared_error() from None

    def written_checksum(self, index: ChunkIndex) -> int:
        """Reads a chunk's checksum back, which also shows that the worker wrote where the client looks."""
        if (trailer := self.files.read(self._key(index), last=_TRAILER)) is None:
            raise self._not_shared_error()
        return int.from_bytes(trailer, "little")

    def _not_shared_error(self) -> CheckpointError:
        return CheckpointError(
            f"{self.label} was not saved: a worker does not see {self.files} as the client does. "
            "Save to a shared file system or an object store"
        )

    def read(self, region: Region) -> Array:
        parts = {index: region_of(self.edges, index) for index in chunks_touching(self.edges, region)}
        result = np.empty(region_shape(region), self._disk_dtype.newbyteorder("="))
        for index, part in parts.items():
            shared = overlap(part, region)
            result[region_slices(shared, region)] = self._read_chunk(index)[region_slices(shared, part)]
        return result.view(self.dtype)

    def _read_chunk(self, index: ChunkIndex) -> Array:
        key, size = self._key(index), prod(self.stored_chunks) * self.dtype.itemsize
        content = self.files.read(key)
        expected = self.checksums[np.ravel_multi_index(index, [len(axis) - 1 for axis in self.edges]) if index else 0]
        if content is None:
            if self.files.read(f"{self.generation}/{DOCUMENT}", last=1) is None:
                raise CheckpointError(
                    f"{self.label} cannot be read: {self.generation} of {self.files} is gone. If later saves replaced "
                    "it, load it again, or persist() what you load. On a cluster, every worker must see the path"
                )
            fault = "is missing"
        elif len(content) != size + _TRAILER:
            fault = f"has {len(content)} bytes instead of {size + _TRAILER}"
        elif not checksum(memoryview(content)[:size]) == int.from_bytes(content[size:], "little") == expected:
            fault = "does not match its checksum"
        else:
            return np.frombuffer(content, self._disk_dtype, prod(self.stored_chunks)).reshape(self.stored_chunks)
        raise CheckpointError(f"{self.label} is damaged in the checkpoint {self.files}: chunk {key} {fault}")
