"""Computed values, and where their cells are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from locograd._backend import Array
from locograd._chunks import Cell, Edges, cells, index_of, region_of
from locograd._dtypes import DType
from locograd._errors import LocaleLostError
from locograd._graph import Spec
from locograd._plan.key import Arrangement

if TYPE_CHECKING:
    from distributed import Future

    from locograd._runtime.session import Session

ResidentId: TypeAlias = tuple[int, int]


class Copies:
    """A value's cells on one cluster: in bundles that are Dask futures, or resident on given workers."""

    def __init__(self, session: Session) -> None:
        self.futures: dict[Cell, tuple[Future[Any], int]] = {}
        self.resident: dict[tuple[Cell, str], ResidentId] = {}
        self._released = session.released

    def __del__(self) -> None:
        self._released.extend((address, name) for (_, address), name in self.resident.items())


class Holding:
    """A computed value. The client holds it if `arrays` is set; otherwise the cluster of `session` does."""

    def __init__(self, spec: Spec, edges: tuple[Edges, ...], homes: Sequence[str] | None = None) -> None:
        self.spec = spec
        self.arrangement = Arrangement(edges, None if homes is None else tuple(homes))
        self.arrays: dict[Cell, Array] | None = None
        self.session: Session | None = None
        self.addresses: dict[Cell, str] = {}  # of the workers on which it is resident, if it was made there
        self.lineage = 0  # task graphs that Dask remembers behind it
        self.pending: Any = None  # the resident run that is still making it
        self._copies: WeakKeyDictionary[Session, Copies] = WeakKeyDictionary()

    @staticmethod
    def of_array(array: Array, spec: Spec) -> Holding:
        """Takes `array` as its own: nobody may write to it afterwards."""
        holding = Holding(spec, spec.edges)
        holding.bring_home(array)
        return holding

    def bring_home(self, array: Array) -> None:
        edges = self.spec.edges
        self.arrays = {cell: array[index_of(region_of(edges, cell))] for cell in cells(edges)}
        self.arrangement, self.session, self.addresses = Arrangement(edges, None), None, {}

    def copies_on(self, session: Session) -> Copies:
        return self._copies.get(session) or self._copies.setdefault(session, Copies(session))

    def is_alive(self) -> bool:
        return self._loss() is None

    def check_alive(self) -> None:
        if reason := self._loss():
            raise LocaleLostError(f"a {self.spec} tensor is lost: {reason}")

    def _loss(self) -> str | None:
        session = self.session
        if session is None:
            return None
        if not session.is_open:
            return "the cluster that held it was closed. Compute or save what you need before closing a cluster"
        if self.pending and self.pending.failure:
            return "the step that was to compute it failed, or was interrupted"
        if self.addresses:
            names = self.copies_on(session).resident
            gone = {at for cell, at in self.addresses.items() if not session.still_holds(at, names[cell, at])}
            where = f"worker {', '.join(sorted(gone))}" if gone else None
        else:
            futures = self.copies_on(session).futures.values()
            where = None if all(future.status == "finished" for future, _ in futures) else "a worker"
        return where and (
            f"{where}, which held part of it, has died or left. "
            "Rebuild the tensor, or load the model and optimizer from a saved state"
        )


def joined(dtype: DType, edges: Sequence[Edges], pieces: Sequence[Array]) -> Array:
    """A new array, made of `pieces` in the C order of their cells."""
    result = np.empty([axis[-1] for axis in edges], dtype)
    for cell, piece in zip(cells(edges), pieces, strict=True):
        result[index_of(region_of(edges, cell))] = piece
    return result
