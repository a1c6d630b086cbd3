"""Ops that read and write stored arrays on the locale that needs or has the chunk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from locograd._backend import Array, Namespace
from locograd._chunks import Region
from locograd._dtypes import INT64
from locograd._graph import Op, Place, Signature, Spec


class Reader(Protocol):
    """A picklable description of a stored array."""

    def read(self, region: Region) -> Array: ...


class RowReader(Protocol):
    def read_rows(self, rows: Array, trailing: Sequence[tuple[int, int]]) -> Array: ...


class Writer(Protocol):
    def write(self, region: Region, values: Array) -> None: ...


@dataclass(frozen=True)
class Read(Op):
    spec: Spec
    positional = True
    loads = True

    def signature(self, reader: Spec) -> Signature:
        return Signature.giving(self.spec, ())

    def forward(self, xp: Namespace, place: Place, reader: Reader) -> Array:
        return xp.asarray(reader.read(place.output))


@dataclass(frozen=True)
class ReadRows(Op):
    """Some rows of a stored array, in the order of its second input."""

    spec: Spec
    positional = True
    loads = True

    def signature(self, reader: Spec, rows: Spec) -> Signature:
        return Signature.giving(self.spec, (), (0,))

    def forward(self, xp: Namespace, place: Place, reader: RowReader, rows: Array) -> Array:
        return xp.asarray(reader.read_rows(rows, place.output[1:]))


@dataclass(frozen=True)
class Write(Op):
    """Writes each chunk of its input, and gives the number of elements written."""

    positional = True
    stores = True

    def signature(self, x: Spec, writer: Spec) -> Signature:
        return Signature((tuple(range(x.ndim)), ()), (), (), INT64, "add")

    def forward(self, xp: Namespace, place: Place, x: Array, writer: Writer) -> Array:
        writer.write(place.inputs[0], x)
        return xp.asarray(x.size, INT64)
