"""The handle by which a plan's ops write fragments, and fetch them from all workers in the order of their sources."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future as Promise
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import TypeAlias

import numpy as np

from locograd._base.errors import LocaleLostError
from locograd._ops.movement.shuffle import Batch, Columns
from locograd._runtime.common.progress_counter import check_cancelled
from locograd._runtime.shuffle.store import Page, find_store

PageRequest: TypeAlias = tuple[str, int, int, int, int]  # the store, the shuffle, the target, fragments to skip, bytes
_Fragment: TypeAlias = tuple[int, int, Columns]  # its source, the process that has it, and its rows

_POLL_SECONDS = 0.1
_SMALLEST_PAGE, _LARGEST_PAGE = 256 << 10, 8 << 20

# The workers in this process, by address, each with its way to ask another for a page.
LOCAL_WORKERS: dict[str, Callable[[str, PageRequest], "Promise[Page | None]"]] = {}


def local_page(name: str, shuffle: int, target: int, skipped: int, nbytes: int) -> Page:
    return find_store(name).file(shuffle).page(target, skipped, nbytes)


@dataclass(frozen=True)
class ClusterShuffles:
    """One computation's shuffles, on the workers at `addresses`; or, without any, in this process."""

    name: str
    addresses: tuple[str, ...]
    budget: int  # bytes, for the pages that one reader holds

    def write(self, shuffle: int, source: int, batches: Iterable[Batch]) -> None:
        find_store(self.name).file(shuffle).write(source, batches)

    def read(self, shuffle: int, target: int, rows: int) -> Iterator[tuple[int, Columns]]:
        """Each worker's first page is asked for at once, and each later one while the last is in use."""
        nbytes = min(max(self.budget // (2 * len(self.addresses) or 1), _SMALLEST_PAGE), _LARGEST_PAGE)

        def request(address: str | None, skipped: int) -> Callable[[], Page]:
            wanted = (self.name, shuffle, target, skipped, nbytes)
            if address is None:
                return partial(local_page, *wanted)
            ask = next(LOCAL_WORKERS[own] for own in self.addresses if own in LOCAL_WORKERS)
            return partial(_answer, self.name, address, ask(address, wanted))

        holders = dict.fromkeys(None if address in LOCAL_WORKERS else address for address in self.addresses) or [None]
        streams = [_fragments(i, partial(request, at), request(at, 0)) for i, at in enumerate(holders)]
        return _once_each(heapq.merge(*streams, key=itemgetter(0)), rows)


def _answer(name: str, address: str, promise: "Promise[Page | None]") -> Page:
    """The client watches for workers that die or freeze, and then says so, or cancels the computation."""
    try:
        while not wait([promise], _POLL_SECONDS).done:
            check_cancelled()
            if address in find_store(name).lost:
                break
        if promise.done() and (page := promise.result()):
            return page
    except OSError as error:
        raise LocaleLostError(f"worker {address} did not give its fragments of a shuffle: {error}") from None
    finally:
        promise.cancel()
    raise LocaleLostError(f"worker {address} no longer has its fragments of a shuffle")


def _fragments(
    holder: int, request: Callable[[int], Callable[[], Page]], coming: Callable[[], Page] | None
) -> Iterator[_Fragment]:
    """Those of one process. If it has none for this target, an empty one tells their dtypes."""
    skipped = 0
    while coming:
        page = coming()
        skipped += len(page.sources)
        coming = None if page.is_last else request(skipped)
        columns = [
            np.ndarray((sum(page.rows), *shape), dtype, raw)
            for raw, (dtype, shape) in zip(page.columns, page.formats, strict=True)
        ]
        if columns and not skipped:
            yield -1, holder, tuple(columns)
        for source, (start, stop) in zip(page.sources, pairwise(accumulate(page.rows, initial=0)), strict=True):
            yield source, holder, tuple([column[start:stop] for column in columns])


def _once_each(fragments: Iterable[_Fragment], rows: int) -> Iterator[tuple[int, Columns]]:
    """A source may have been written on two workers, or on one that is gone."""
    found, last, chosen = 0, -1, -1
    for source, holder, columns in fragments:
        if not rows:
            yield 0, columns
            return
        if source != last:
            last, chosen = source, holder
        if holder == chosen:
            found += len(columns[0])
            yield source, columns
    if found != rows:
        raise LocaleLostError(f"of the {rows} rows that a shuffle sent to a chunk, the workers have {found}")
