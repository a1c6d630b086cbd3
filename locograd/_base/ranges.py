"""Long sequences of integers, stored as the ranges that they consist of."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers: TypeAlias = NDArray[np.int64]

FEWEST_PACKED = 32  # integers that are worth pickling as ranges
_MOST_UNCOMPRESSED = 64  # stretches


class Ranges(Collection[int]):
    """An immutable sequence of integers, whose size follows the number of its stretches of constant step.

    A table is stored row after row. Many stretches are compressed, since in a grid they repeat too.

    >>> numbers = Ranges([*range(100_000), *range(7, 0, -2)])
    >>> len(numbers), numbers.array()[-5:].tolist()
    (100004, [99999, 7, 5, 3, 1])
    """

    __slots__ = ("_compressed", "_dtype", "_length", "_runs")

    def __init__(self, values: ArrayLike) -> None:
        flat = np.asarray(values, np.int64).ravel()
        steps = flat.copy()
        steps[1:] -= flat[:-1]
        is_edge = np.ones(len(flat) + 1, bool)
        np.not_equal(steps[1:], steps[:-1], out=is_edge[1:-1])
        edges = is_edge.nonzero()[0]
        runs = np.concatenate([steps[edges[:-1]], edges[1:] - edges[:-1]], dtype=np.int64)
        self._length, self._dtype, self._compressed = len(flat), "i8", len(edges) > _MOST_UNCOMPRESSED
        if self._compressed and np.abs(runs).max() < 1 << 31:
            self._dtype = "i4"
        data = runs.astype(self._dtype, copy=False).tobytes()
        self._runs = zlib.compress(data, 1) if self._compressed else data

    def array(self) -> Integers:
        data = zlib.decompress(self._runs) if self._compressed else self._runs
        steps, counts = np.frombuffer(data, self._dtype).reshape(2, -1)
        values: Integers = steps.repeat(counts).cumsum(dtype=np.int64)
        return values

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        values: list[int] = self.array().tolist()
        return iter(values)

    def __contains__(self, value: object) -> bool:
        return value in self.array()


def pack(values: Sequence[int]) -> Collection[int]:
    """For pickling: `values`, as `Ranges` if they are many."""
    return Ranges(values) if len(values) >= FEWEST_PACKED else values


def pack_chunks(chunks: Any) -> Any:
    """The lengths of the chunks along one axis, or along each, for pickling: `Ranges` in place of long tuples."""
    if not isinstance(chunks, tuple) or not chunks:
        return chunks
    if isinstance(chunks[0], tuple):
        return tuple(map(pack_chunks, chunks))
    return pack(chunks)


def unpack_chunks(packed: Any) -> Any:
    if isinstance(packed, tuple):
        return tuple(map(unpack_chunks, packed))
    return tuple(packed) if isinstance(packed, Ranges) else packed
