"""Computed values, and where their cells are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import ref

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, Edges, chunk_indices, region_of, region_slices
from locograd._base.dtypes import DType
from locograd._base.errors import LocaleLostError
from locograd._graph import Spec
from locograd._graph.node import next_serial
from locograd._plan.key import Arrangement

if TYPE_CHECKING:
    from distributed import Future

    from locograd._runtime.client.session import Session

ResidentId: TypeAlias = tuple[int, int]

_NAMED = 3  # of the tensors that an error reports lost


class ArraysLost(LocaleLostError):
    dist_arrays: Sequence[DistributedArray] = ()
    what = ""  # the message without its advice

    def __reduce__(self) -> Any:
        """The holdings belong to this process and its client."""
        make, arguments, *state = super().__reduce__()
        return make, arguments, {name: value for name, value in dict(*state).items() if name != "dist_arrays"}


class Copies:
    """A value's cells on one cluster: in bundles that are Dask futures, or resident on given workers."""

    __slots__ = ("__weakref__", "_released", "futures", "resident", "spec")

    def __init__(self, session: Session, resident: dict[tuple[ChunkIndex, str], ResidentId], spec: Spec) -> None:
        self.spec = spec
        self.futures: dict[ChunkIndex, tuple[Future[Any], int]] = {}
        self.resident = resident
        self._released = session.released
        session.copies.add(self)

    def add(self, cell: ChunkIndex, address: str, name: ResidentId) -> None:
        if self.resident.setdefault((cell, address), name) != name:
            self._released.append((address, name))

    def __del__(self) -> None:
        for (_, address), name in self.resident.items():
            self._released.append((address, name))


class DistributedArray:
    """A computed value. The client holds it if `arrays` is set; otherwise the cluster of `session` does."""

    def __init__(self, spec: Spec, edges: tuple[Edges, ...], homes: Sequence[str] | None = None) -> None:
        self.spec = spec
        self.arrangement = Arrangement(edges, None if homes is None else tuple(homes))
        self.arrays: dict[ChunkIndex, Array] | None = None
        self.is_on_disk = False  # whether those are mapped from a file
        self.is_given = False  # whether it is the client's own array, rather than a run's result
        self.session: Session | None = None
        self.addresses: Mapping[ChunkIndex, str] = {}  # of the workers on which it is resident, if it was made there
        self.lineage = 0  # task graphs that Dask remembers behind it
        self.pending: Any = None  # the resident run that is still making it
        self.recipe: Any = None  # how to make it again
        self.moved = -1  # the serial number from which plans know its arrangement
        self._copies: dict[ref[Session], Copies] = {}  # a step makes hundreds, and a WeakKeyDictionary is slow

    @staticmethod
    def of_array(array: Array, spec: Spec) -> DistributedArray:
        """Takes `array` as its own: nobody may write to it afterwards."""
        dist_array = DistributedArray(spec, spec.edges)
        dist_array.move_to_client(array)
        dist_array.is_given = True
        return dist_array

    def reside(
        self, session: Session, addresses: Mapping[ChunkIndex, str], names: dict[tuple[ChunkIndex, str], ResidentId]
    ) -> None:
        """Say where a step is making its cells, and under which names."""
        self.session, self.addresses = session, addresses
        self._copies[ref(session)] = Copies(session, names, self.spec)

    def move_to_client(self, array: Array) -> None:
        edges = self.spec.edges
        self.arrays = {cell: array[region_slices(region_of(edges, cell))] for cell in chunk_indices(edges)}
        self.arrangement, self.session, self.addresses = Arrangement(edges, None), None, {}

    def become(self, equal: DistributedArray) -> None:
        """Take over the cells of the same value, computed again."""
        self.arrangement, self.arrays, self.session = equal.arrangement, equal.arrays, equal.session
        self.addresses, self.lineage, self._copies = equal.addresses, equal.lineage, equal._copies
        self.moved = next_serial()

    def copies_on(self, session: Session) -> Copies:
        key = ref(session)
        if (copies := self._copies.get(key)) is None:
            for other in list(self._copies):
                if other() is None:
                    del self._copies[other]
            copies = self._copies.setdefault(key, Copies(session, {}, self.spec))
        return copies

    def resident_copy(self, cell: ChunkIndex) -> tuple[str, ResidentId] | None:
        """A live worker on which the cell is resident, its home if that lives, and its name there."""
        assert self.session is not None
        names, live = self.copies_on(self.session).resident, self.session.addresses
        for address in (self.addresses.get(cell, ""), *(live if names else ())):
            if address in live and (name := names.get((cell, address))):
                return address, name
        return None

    def future_of(self, cell: ChunkIndex) -> tuple[Future[Any], int]:
        """The bundle that has a cell which is not resident, and its name there."""
        assert self.session is not None
        if not (found := self.copies_on(self.session).futures.get(cell)):
            self.check_alive()
            raise LocaleLostError("a worker was lost while the computation was being started")
        return found

    def is_alive(self) -> bool:
        return self._loss() is None

    def check_alive(self) -> None:
        check_alive([self])

    def can_be_rebuilt(self) -> bool:
        return bool(self.recipe and self.session and self.session.is_open and self.recipe.is_faithful())

    def _loss(self) -> str | None:
        session = self.session
        if session is None:
            return None
        if not session.is_open:
            return "the cluster that held it was closed. Compute or save what you need before closing a cluster"
        if self.pending and self.pending.failure:
            return "the step that was to compute it failed, or was interrupted"
        if self.addresses and not session.departures:
            return None
        copies = self.copies_on(session)
        if self.addresses:
            live, names = session.addresses, copies.resident
            missed = [cell for cell, at in self.addresses.items() if at not in live or (cell, at) not in names]
        else:
            missed = [cell for cell, (future, _) in copies.futures.items() if future.status != "finished"]
        if not (gone := [cell for cell in missed if not self.resident_copy(cell)]):
            return None
        homes = sorted({self.addresses[cell] for cell in gone if self.addresses})
        where = f"worker {', '.join(homes)}" if homes else "a worker"
        return f"{where}, which held the only copy of part of it, has died or stopped answering. " + (
            "Load the model and the optimizer from a saved state. To go on by itself after a death, train with "
            "lg.Trainer, which keeps a spare copy and checkpoints; in a loop of your own, call lg.save now and then"
            if self in session.state
            else "Compute it again. A tensor that is written with to_zarr and opened with from_zarr outlives any worker"
        )


def check_alive(dist_arrays: Iterable[DistributedArray]) -> None:
    if losses := [(dist_array, reason) for dist_array in dist_arrays if (reason := dist_array._loss())]:
        first, reason = min(losses, key=lambda loss: loss[0].can_be_rebuilt())
        is_state = first.session is not None and first in first.session.state
        others = [str(dist_array.spec) for dist_array, _ in losses if dist_array is not first]
        more = f" and {len(others) - _NAMED} more" * (len(others) > _NAMED)
        what = f"a {first.spec} tensor{' of a model or an optimizer' * is_state} is lost"
        what += f" (with {', '.join(others[:_NAMED])}{more})" * bool(others)
        error = ArraysLost(f"{what}: {reason}")
        error.what = f"{what}: {reason.partition('. ')[0]}"
        error.dist_arrays = [dist_array for dist_array, _ in losses]
        try:
            raise error
        finally:
            del error  # its traceback has this frame


def join_chunks(dtype: DType, edges: Sequence[Edges], pieces: Sequence[Array]) -> Array:
    """A new array, made of `pieces` in the C order of their cells."""
    result = np.empty([axis[-1] for axis in edges], dtype)
    for cell, piece in zip(chunk_indices(edges), pieces, strict=True):
        result[region_slices(region_of(edges, cell))] = piece
    return result
