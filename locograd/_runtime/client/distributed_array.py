"""The client's handle on a computed array: where each of its chunks is, and whether any has been lost."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any
from weakref import ref

import numpy as np
from distributed import Future

from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, Edges, chunk_indices, chunk_slices
from locograd._base.dtypes import DType
from locograd._base.errors import LocaleLostError
from locograd._graph import Spec
from locograd._graph.node import next_serial
from locograd._plan.key import Arrangement
from locograd._runtime.client.session import Copies, ResidentNames, Session
from locograd._runtime.common.messages import ResidentId

_NAMED = 3  # of the tensors that an error reports lost


class ArraysLost(LocaleLostError):
    """Names the distributed arrays of which a chunk is on no live worker."""

    dist_arrays: Sequence["DistributedArray"] = ()

    def __reduce__(self) -> Any:
        """The arrays belong to this process and its client."""
        return type(self), self.args, {name: value for name, value in vars(self).items() if name != "dist_arrays"}


class StoreChange(str):
    """The gap of an array whose sources have changed, or may have. It is not computed afresh, for it could differ."""

    __slots__ = ()


class DistributedArray:
    """A computed array, in chunks. The client holds them if `arrays` is set; otherwise `session`'s cluster does.

    There a chunk is either part of a Dask future, or resident: held by a worker's service, out of Dask's sight.
    """

    gap = ""  # why it cannot be computed again, once it is lost and that has been tried

    def __init__(self, spec: Spec, edges: tuple[Edges, ...], homes: Sequence[str] | None = None) -> None:
        self.spec = spec
        self.arrangement = Arrangement(edges, None if homes is None else tuple(homes))
        self.arrays: dict[ChunkIndex, Array] | None = None
        self.is_on_disk = False  # whether those are mapped from a file
        self.is_given = False  # whether it is the client's own array, rather than a result
        self.session: Session | None = None
        self.addresses: Mapping[ChunkIndex, str] = {}  # of the workers on which it is resident, if it was made there
        self.graph_depth = 0  # task graphs that Dask remembers behind it
        self.pending: Any = None  # the `ResidentExecution` that is still computing it
        self.lineage: Any = None  # how to compute it again: an entry of the log, and its number there
        self.moved = -1  # the serial number from which plans know its arrangement
        self._copies: dict[ref[Session], Copies] = {}  # a step makes hundreds, and a WeakKeyDictionary is slow

    @staticmethod
    def of_array(array: Array, spec: Spec) -> "DistributedArray":
        """Takes `array` as its own: nobody may write to it afterwards."""
        dist_array = DistributedArray(spec, spec.edges)
        dist_array.move_to_client(array)
        dist_array.is_given = True
        return dist_array

    def mark_resident(self, session: Session, addresses: Mapping[ChunkIndex, str], names: ResidentNames) -> None:
        """Records where a step is making its chunks, and under which names."""
        self.session, self.addresses = session, addresses
        self._copies[ref(session)] = session.new_copies(self.spec, names)

    def move_to_client(self, array: Array) -> None:
        edges = self.spec.edges
        if self.spec.is_chunked:
            parts = zip(chunk_indices(edges), chunk_slices(edges), strict=True)
            self.arrays = {index: array[part] for index, part in parts}
        else:
            self.arrays = {(0,) * len(edges): array[...]}
        self.arrangement, self.session, self.addresses = Arrangement(edges, None), None, {}
        self.lineage = None

    def snapshot(self) -> "DistributedArray":
        """Another handle on the chunks that it has now, which keeps them but not their lineage."""
        equal = copy(self)
        equal.lineage = None
        return equal

    def without_copies(self) -> "DistributedArray":
        """For an array on the client: another handle, which does not keep what was sent to the workers."""
        equal = self.snapshot()
        equal._copies = {}
        return equal

    def become(self, equal: "DistributedArray") -> None:
        """Takes over the chunks of the same value, computed again."""
        self.arrangement, self.arrays, self.session = equal.arrangement, equal.arrays, equal.session
        self.addresses, self.graph_depth, self._copies = equal.addresses, equal.graph_depth, equal._copies
        self.moved = next_serial()

    def copies_on(self, session: Session) -> Copies:
        key = ref(session)
        if (copies := self._copies.get(key)) is None:
            for other in list(self._copies):
                if other() is None:
                    del self._copies[other]
            copies = self._copies.setdefault(key, session.new_copies(self.spec, {}))
        return copies

    def resident_copy(self, index: ChunkIndex) -> tuple[str, ResidentId] | None:
        """A live worker on which the chunk is resident, its home if that lives, and its name there."""
        assert self.session is not None
        names, live = self.copies_on(self.session).resident, self.session.addresses
        for address in (self.addresses.get(index, ""), *(live if names else ())):
            if address in live and (name := names.get((index, address))):
                return address, name
        return None

    def future_of(self, index: ChunkIndex) -> tuple["Future[Any]", int]:
        """The future that has a chunk which is not resident, and the chunk's key in its result."""
        assert self.session is not None
        if not (found := self.copies_on(self.session).futures.get(index)):
            check_alive([self])
            raise LocaleLostError("a worker was lost while the computation was being started")
        return found

    def is_alive(self) -> bool:
        return self._loss() is None

    def is_available(self) -> bool:
        """Whether it is alive, or a replay is yet to be tried."""
        return self._loss() is None or self.can_be_rebuilt()

    def stands_for_its_graph(self) -> bool:
        """If not, a node that has it cached is computed afresh."""
        return self.is_available() or isinstance(self.gap, StoreChange)

    def can_be_rebuilt(self) -> bool:
        return bool(self.lineage and not self.pending and self.session and self.session.is_open)

    def _loss(self) -> tuple[str, ...] | None:
        """None if it is alive; otherwise the cause, and then any advice."""
        session = self.session
        if session is None:
            return None
        if not session.is_open:
            return "the cluster that held it was closed", "Compute or save what you need before closing a cluster"
        if self.pending and self.pending.failure:
            return ("the step that was to compute it failed, or was interrupted",)
        if self.addresses and not session.departures:
            return None
        copies = self.copies_on(session)
        if self.addresses:
            live, names = session.addresses, copies.resident
            missed = [index for index, at in self.addresses.items() if at not in live or (index, at) not in names]
        else:
            missed = [index for index, (future, _) in copies.futures.items() if future.status != "finished"]
        if not (gone := [index for index in missed if not self.resident_copy(index)]):
            return None
        homes = sorted({self.addresses[index] for index in gone if self.addresses})
        where = f"worker {', '.join(homes)}" if homes else "a worker"
        cause = f"{where}, which held the only copy of part of it, has died or stopped answering"
        return f"{cause}. It cannot be computed again, because {self.gap}" if self.gap else cause, (
            "Load the model and the optimizer from a saved state. Call lg.save now and then; or train with "
            "lg.Trainer and checkpoint=, which outlasts the loss of any number of workers"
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
        error = ArraysLost(f"{what}: {'. '.join(reason)}")
        error.dist_arrays = [dist_array for dist_array, _ in losses]
        try:
            raise error
        finally:
            del error  # its traceback has this frame


def join_chunks(dtype: DType, edges: Sequence[Edges], pieces: Sequence[Array]) -> Array:
    """A new array, made of the chunks `pieces`, in C order."""
    result = np.empty([axis[-1] for axis in edges], dtype)
    for part, piece in zip(chunk_slices(edges), pieces, strict=True):
        result[part] = piece
    return result
