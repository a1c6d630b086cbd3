"""Ops that read and write stored arrays on the locale that needs or has the chunk, and the protocols they use."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Edges, Region, chunks_touching, region_of, region_slices
from locograd._base.dtypes import INT64
from locograd._graph import Op, Place, Signature, Spec
from locograd._ops.checksums import note_read


class Reader(Protocol):
    """A picklable handle from which any region of a stored array can be read."""

    def read(self, region: Region) -> Array: ...


class Rewritable:
    """A reader of an array that may be overwritten. Each computation pins it to one version, so as not to mix two."""

    version: Hashable  # None until it is pinned

    def pinned(self, *, thorough: bool = False) -> Self:
        """A reader of the array as it is now, which refuses any other. A `thorough` one may list every chunk."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the array was written anew since this was pinned. It reads no values."""
        raise NotImplementedError

    def spot_check(self, number: int) -> None:
        """Like `check`, but it may look at the chunk with this `number` too. Any number will do."""
        self.check()

    @property
    def is_local(self) -> bool:
        """Whether a look at it costs next to nothing."""
        return True


def pinned(payload: Any, *, thorough: bool = False) -> Any:
    return payload.pinned(thorough=thorough) if isinstance(payload, Rewritable) else payload


class RowReader(Protocol):
    """Reads a `DataLoader` batch. It knows the batch's rows, and which locale reads which."""

    def read_share(self, start: int, stop: int) -> Array: ...

    def read_owned(self, part: int) -> Array: ...


class Writer(Protocol):
    def write(self, region: Region, values: Array) -> None: ...


@dataclass(frozen=True)
class Read(Op):
    spec: Spec
    positional = reads_storage = True
    array_inputs = 0

    def signature(self, reader: Spec) -> Signature:
        return Signature.for_spec(self.spec, ())

    def forward(self, xp: Namespace, place: Place, reader: Reader) -> Array:
        return xp.asarray(note_read(reader, place.output, reader.read(place.output)))


@dataclass(frozen=True)
class ReadJoined(Read):
    """Each chunk is joined from whole chunks of the `stored` edges. A replay then checks the same reads in any plan."""

    stored: tuple[Edges, ...]

    def forward(self, xp: Namespace, place: Place, reader: Reader) -> Array:
        result = xp.empty(place.shape, self.spec.dtype)
        for index in chunks_touching(self.stored, place.output):
            region = region_of(self.stored, index)
            result[region_slices(region, place.output)] = xp.asarray(note_read(reader, region, reader.read(region)))
        return result


@dataclass(frozen=True)
class ReadRows(Op):
    """A batch's rows of a stored array. Each chunk of the batch is read on the locale that needs it."""

    spec: Spec
    positional = reads_storage = True
    array_inputs = 0
    uses_all_locales = True  # a loader's open chunks stay spread over them

    def signature(self, reader: Spec) -> Signature:
        return Signature.for_spec(self.spec, ())

    def forward(self, xp: Namespace, place: Place, reader: RowReader) -> Array:
        return xp.asarray(note_read(reader, place.output, reader.read_share(*place.output[0])))


@dataclass(frozen=True)
class ReadOwnedRows(Op):
    """A batch's rows as a sum over locales: each gives the rows whose stored chunks it owns, and zeros elsewhere."""

    spec: Spec
    reads_storage = True
    array_inputs = 0

    def signature(self, reader: Spec, parts: Spec) -> Signature:
        return Signature(((), ("part",)), (None,) * self.spec.ndim, self.spec.shape, self.spec.dtype, "add")

    def forward(self, xp: Namespace, reader: RowReader, parts: Array) -> Array:
        return xp.asarray(note_read(reader, part := int(parts[0]), reader.read_owned(part)))


@dataclass(frozen=True)
class Write(Op):
    """Writes each chunk of its input to storage, and gives the number of elements written."""

    positional = writes_storage = copies = True

    def signature(self, x: Spec, writer: Spec) -> Signature:
        return Signature((tuple(range(x.ndim)), ()), (), (), INT64, "add")

    def forward(self, xp: Namespace, place: Place, x: Array, writer: Writer) -> Array:
        writer.write(place.inputs[0], xp.fetch({0: x})[0])
        return xp.asarray(x.size, INT64)
