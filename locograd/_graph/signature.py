"""The type of a value (`Spec`), and the labels on an op's axes that say how it runs on chunks (`Signature`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from locograd._base.chunks import Chunks, Shape, edges_of, single_chunk
from locograd._base.dtypes import DType
from locograd._base.ranges import pack_chunks, unpack_chunks

Label: TypeAlias = int | str


class Spec:
    """A value's shape, dtype and chunks, and the names of its locales if it is pinned; like JAX's `ShapedArray`.

    Specs are interned, so comparing them costs nothing however many chunks they have.
    """

    __slots__ = ("__weakref__", "chunks", "dtype", "edges", "is_chunked", "locales", "ndim", "shape", "size")

    def __init__(self, dtype: DType, chunks: Chunks, locales: tuple[str, ...] | None) -> None:
        self.dtype, self.chunks, self.locales = dtype, chunks, locales
        self.shape: Shape = tuple(map(sum, chunks))
        self.ndim = len(chunks)
        self.size = prod(self.shape)
        self.edges = tuple(map(edges_of, chunks if self.size else single_chunk(self.shape)))
        self.is_chunked = any(len(axis) > 2 for axis in self.edges)

    @staticmethod
    def of(shape: Shape, dtype: DType, chunks: Chunks | None = None, locales: tuple[str, ...] | None = None) -> "Spec":
        key = (dtype, single_chunk(shape) if chunks is None else chunks, locales)
        return _SPECS.get(key) or _SPECS.setdefault(key, Spec(*key))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def splits(self, axis: int) -> bool:
        return len(self.edges[axis]) > 2

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_spec, (self.shape, self.dtype, pack_chunks(self.chunks), self.locales)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_SPECS: WeakValueDictionary[tuple[object, ...], Spec] = WeakValueDictionary()


def _unpickle_spec(shape: Shape, dtype: DType, chunks: Any, locales: tuple[str, ...] | None) -> Spec:
    return Spec.of(shape, dtype, unpack_chunks(chunks), locales)


@dataclass(frozen=True)
class Window:
    """An input axis of which each position along `label` needs a range, as in a slice or a convolution.

    Position ``i`` needs the `extent` positions from ``i * step + offset``. With `inverse` the roles are swapped: that
    is the window of the adjoint op.
    """

    label: Label
    step: int = 1
    offset: int = 0
    extent: int = 1
    inverse: bool = False

    def reach(self, start: int, stop: int, length: int) -> tuple[int, int]:
        """The part of the input axis, of `length`, that positions `start` to `stop` need."""
        if self.inverse:
            low = -((self.offset + self.extent - 1 - start) // self.step)
            high = (stop - 1 - self.offset) // self.step + 1
        else:
            ends = (start * self.step + self.offset, (stop - 1) * self.step + self.offset)
            low, high = min(ends), max(ends) + self.extent
        low = min(max(low, 0), length)
        return low, min(max(high, low), length)

    def edge(self, input_edge: int) -> int:
        """Where to split the label so that its chunks line up with a chunk edge of the input."""
        middle = self.offset + (self.extent - 1) // 2
        if self.inverse:
            return input_edge * self.step + middle
        if self.step < 0:
            return (middle - input_edge) // -self.step + 1
        return -((middle - input_edge) // self.step)


Axis: TypeAlias = Label | Window | None


@dataclass(frozen=True)
class Signature:
    """Labels on the axes of an op's inputs and output, as in einsum. They are its rule for running on chunks.

    Axes with one label are chunked alike (in proportion, if their lengths differ, as in a reshape). An axis labelled
    None is never chunked: it is gathered if need be. An input without a label goes to every chunk along it. A label
    that the output lacks is chunked only if `combine` names the elementwise function that merges partial results.
    `chunks` fixes the chunks of some output axes. `locales` pins the result, or unpins it if empty; by default it is
    pinned like its largest pinned input.
    """

    inputs: tuple[tuple[Axis, ...], ...]
    output: tuple[Label | None, ...]
    shape: Shape
    dtype: DType
    combine: str | None = None
    chunks: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    locales: tuple[str, ...] | None = None

    @staticmethod
    def for_spec(spec: Spec, *inputs: tuple[Axis, ...]) -> "Signature":
        """The signature of an op whose result is exactly `spec`, its axes labelled by their numbers."""
        return Signature(
            inputs,
            tuple(range(spec.ndim)),
            spec.shape,
            spec.dtype,
            chunks=dict(enumerate(spec.chunks)),
            locales=spec.locales or (),
        )

    @staticmethod
    def reduction(x: Spec, axes: tuple[int, ...], combine: str | None, dtype: DType | None = None) -> "Signature":
        """The signature of an op that reduces `axes` to length one. Without `combine` they are gathered first."""
        output = tuple(None if axis in axes else axis for axis in range(x.ndim))
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        return Signature((tuple(range(x.ndim)),), output, shape, x.dtype if dtype is None else dtype, combine)
