"""Replays a repeated step as a CUDA graph, which costs the host one launch in place of the Python for each op.

A graph reads and writes fixed addresses, but a step must leave its inputs alone and give new arrays. So the state is
copied into the graph's own arrays before it, and out of them after it.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakSet, ref

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.cuda.capture import Capture, Variable
from locograd._backends.cuda.libraries import logger
from locograd._backends.namespace import Array
from locograd._kernels.cuda.copies import copy_all

Pieces = dict[int, Array]
_USES = count()
_REPLAYERS: WeakSet["Replayer"] = WeakSet()
_LOCK = threading.Lock()


class Step(NamedTuple):
    compute: Callable[[Pieces, Mapping[int, Any]], None]  # from the given pieces and the arguments; it adds its results
    fetched: Sequence[int]
    kept: Sequence[int]


class _Graph:
    def __init__(self, xp: CupyNamespace, step: Step, given: Pieces, arguments: Mapping[int, Any], nbytes: int) -> None:
        self._xp, self.capture, self._fetches = xp, Capture(), list(step.fetched)
        self._sources: dict[int, Callable[[], Array]] = {}  # what each input was last copied from
        self._arguments: dict[int, Any] = {
            slot: self.capture.stage(value) if isinstance(value, np.ndarray) else Variable(value)
            for slot, value in arguments.items()
        }

        def work() -> None:
            self._inputs = {piece: xp.empty(array.shape, array.dtype) for piece, array in given.items()}
            step.compute(pieces := dict(self._inputs), self._arguments)
            self._fetched = {piece: xp.contiguous(pieces[piece]) for piece in step.fetched}
            self._kept = {piece: xp.contiguous(pieces[piece]) for piece in step.kept}

        xp.thread.capture = self.capture
        try:
            self.capture.record(work, nbytes)
        finally:
            self._checks, xp.thread.pending_checks, xp.thread.capture = xp.thread.pending_checks, [], None
        self._places = {piece: (array.data.ptr, array.nbytes) for piece, array in self._inputs.items()}
        self._specs = [(array.shape, array.dtype) for array in self._kept.values()]
        self._results = [array.data.ptr for array in self._kept.values()]
        self._sizes = [array.nbytes for array in self._kept.values()]

    def takes(self, step: Step, arguments: Mapping[int, Any]) -> bool:
        """Does the step's work on the host, and returns whether the graph holds for these arguments."""
        if list(step.fetched) != self._fetches:  # a plan does not say which of its results are kept
            return False
        for slot, own in self._arguments.items():
            if type(own) is Variable:
                own.value = arguments[slot]
            else:
                own[...] = arguments[slot]
        try:
            return self.capture.refresh()
        except Exception:  # the plain way meets it again, and says which op it was
            return False
        finally:
            for own in self._arguments.values():
                if type(own) is Variable:
                    own.value = None  # a reader holds its loader's open chunks

    def replay(self, given: Pieces) -> tuple[Pieces, Pieces]:
        xp, sources = self._xp, self._sources
        if new := {piece: x for piece, x in given.items() if piece not in sources or sources[piece]() is not x}:
            for piece in new:  # first, in case of Ctrl-C
                sources.pop(piece, None)
            copy_all(xp, [x.data.ptr for x in new.values()], *zip(*map(self._places.get, new), strict=True))
        self.capture.launch()
        sources.update({piece: ref(array) for piece, array in new.items()})
        kept = [xp.empty(shape, dtype) for shape, dtype in self._specs]
        copy_all(xp, self._results, [array.data.ptr for array in kept], self._sizes)
        xp.thread.pending_checks += self._checks
        fetched = xp.fetch(self._fetched)
        xp.wait()
        return fetched, dict(zip(self._kept, kept, strict=True))


class Replayer:
    """Runs the steps of one plan: the first plainly, which compiles its kernels, and the others as a graph if it can.

    Both ways give the same bits. `nbytes` is about what a step needs, with its state; None if it cannot be a graph.
    """

    def __init__(self, xp: CupyNamespace, nbytes: int | None) -> None:
        self._xp, self._nbytes = xp, nbytes
        self._graph: _Graph | None = None
        self._steps, self._due, self._last_use = 0, 1.0, 0
        self._running = threading.Lock()
        with _LOCK:
            _REPLAYERS.add(self)

    def run(self, step: Step, given: Pieces, arguments: Mapping[int, Any]) -> tuple[Pieces, Pieces]:
        """The fetched pieces on the host, and the kept ones. Those, and the `given` ones, are contiguous."""
        xp = self._xp
        with self._running:
            self._last_use = next(_USES)
            if self._graph is None and self._steps >= self._due:
                self._capture(step, given, arguments)
            self._steps += 1
            if graph := self._graph:
                if graph.takes(step, arguments):
                    return graph.replay(given)
                self._drop()
            xp.thread.may_capture = True
            step.compute(given, arguments)
            if not xp.thread.may_capture:
                self._due = np.inf
            kept = {piece: xp.contiguous(given[piece]) for piece in step.kept}
            return xp.fetch({piece: given[piece] for piece in step.fetched}), kept

    def _capture(self, step: Step, given: Pieces, arguments: Mapping[int, Any]) -> None:
        room, self._due = self._xp.graph_bytes, np.inf
        if self._nbytes is None or self._nbytes > room:
            return
        if 4 * self._nbytes > self._xp.free_bytes():  # a graph cannot use what CuPy's pool holds idle
            self._xp.release_idle_memory()
        try:
            graph = _Graph(self._xp, step, given, arguments, self._nbytes)
        except Exception:  # nothing has run, and the plain way will meet a true error again
            logger.info("a step could not be captured as a CUDA graph", exc_info=True)
            self._due = 64 * self._steps
            return
        if graph.capture.nbytes <= room:
            drop_graphs(self._xp, room - graph.capture.nbytes)
            self._graph = graph

    def _drop(self) -> None:
        """A graph costs a few steps to make, so each is tried later than the one before."""
        self._graph, self._due = None, 4 * self._steps


def drop_graphs(xp: CupyNamespace, room: int = 0) -> bool:
    """Keeps the latest that fit in `room` bytes. Returns whether it dropped any."""
    with _LOCK:
        replayers = sorted(_REPLAYERS, key=lambda replayer: -replayer._last_use)
    dropped = False
    for replayer in replayers:
        if replayer._xp is xp and (graph := replayer._graph) and (room := room - graph.capture.nbytes) < 0:
            replayer._drop()
            dropped = True
    return dropped
