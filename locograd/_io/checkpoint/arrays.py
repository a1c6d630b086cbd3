"""One array of a generation: uncompressed little-endian chunks on a regular grid, each ending in its checksum."""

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
    """The stored chunk for chunks of at most this shape, halved along its first axes until it is small enough."""
    grid = [max(1, length) for length in largest]
    for axis in range(len(grid)):
        while grid[axis] > 1 and prod(grid) * dtype.itemsize > _LARGEST_CHUNK:
            grid[axis] = -(-grid[axis] // 2)
    return tuple(grid)


@dataclass(frozen=True)
class StoredArray:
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
    def cells(self) -> list[ChunkIndex]:
        return list(chunk_indices(self.edges)) if prod(self.shape) else []

    @property
    def _on_disk(self) -> DType:
        return (np.dtype(np.uint16) if self.dtype == bfloat16 else self.dtype).newbyteorder("<")

    def _key(self, cell: ChunkIndex) -> str:
        return f"{self.generation}/{self.name}/{'.'.join(map(str, ('c', *cell)))}"

    def check_claims(self, tensor_chunks: Chunks = ()) -> None:
        """Refuse what a manifest says of it, if that would take memory for values that were never stored."""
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
            "data_type": self._on_disk.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.stored_chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": self._on_disk.type(0).item(),
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            "attributes": {DTYPE_ATTRIBUTE: "bfloat16"} if self.dtype == bfloat16 else {},
        }
        self.files.make(f"{self.generation}/{self.name}")
        self.files.write(f"{self.generation}/{self.name}/{DOCUMENT}", as_json(document))

    def write(self, region: Region, values: Array) -> None:
        """Write the chunks that make up `region`. The first to write a chunk wins, so a late twin changes nothing."""
        values = np.asarray(values).view(self._on_disk.newbyteorder("="))
        for cell in chunks_touching(self.edges, region):
            part = region_of(self.edges, cell)
            assert overlap(part, region) == part, "a task must hold whole stored chunks"
            chunk = values[region_slices(part, region)]
            if chunk.shape != self.stored_chunks:
                chunk = np.pad(chunk, [(0, a - b) for a, b in zip(self.stored_chunks, chunk.shape, strict=True)])
            content = np.ascontiguousarray(chunk, self._on_disk).reshape(-1).view(np.uint8).data
            trailer = checksum(content).to_bytes(_TRAILER, "little")
            with explain_save_errors(self.files):
                try:
                    self.files.write(self._key(cell), content, trailer, replace=False)
                except FileNotFoundError:
                    raise self._unseen() from None

    def written_checksum(self, cell: ChunkIndex) -> int:
        """Reading it back also shows that the worker wrote to the storage that the committer sees."""
        if (trailer := self.files.read(self._key(cell), last=_TRAILER)) is None:
            raise self._unseen()
        return int.from_bytes(trailer, "little")

    def _unseen(self) -> CheckpointError:
        return CheckpointError(
            f"{self.label} was not saved: a worker does not see {self.files} as the client does. "
            "Save to a shared file system or an object store"
        )

    def read(self, region: Region) -> Array:
        parts = {cell: region_of(self.edges, cell) for cell in chunks_touching(self.edges, region)}
        result = np.empty(region_shape(region), self._on_disk.newbyteorder("="))
        for cell, part in parts.items():
            shared = overlap(part, region)
            result[region_slices(shared, region)] = self._verified(cell)[region_slices(shared, part)]
        return result.view(self.dtype)

    def _verified(self, cell: ChunkIndex) -> Array:
        key, size = self._key(cell), prod(self.stored_chunks) * self.dtype.itemsize
        content = self.files.read(key)
        expected = self.checksums[np.ravel_multi_index(cell, [len(axis) - 1 for axis in self.edges]) if cell else 0]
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
            return np.frombuffer(content, self._on_disk, prod(self.stored_chunks)).reshape(self.stored_chunks)
        raise CheckpointError(f"{self.label} is damaged in the checkpoint {self.files}: chunk {key} {fault}")
