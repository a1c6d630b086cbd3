"""The handle by which a plan's ops write fragments, and fetch them from all workers in the order of their sources."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future as Promise
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from math import inf
from typing import TypeAlias

import numpy as np

from locograd._base.errors import LocaleLostError
from locograd._ops.movement.shuffle import Batch, Fragments
from locograd._runtime.common.progress_counter import check_cancelled
from locograd._runtime.shuffle.store import Page, find_store

PageRequest: TypeAlias = tuple[str, int, int, int, int]  # the store, the shuffle, the target, the cursor, bytes

_POLL_SECONDS = 0.1
_SMALLEST_PAGE, _LARGEST_PAGE = 256 << 10, 8 << 20

# The workers in this process, by address, each with its way to ask another for a page.
LOCAL_WORKERS: dict[str, Callable[[str, PageRequest], "Promise[Page | None]"]] = {}


def local_page(name: str, shuffle: int, target: int, cursor: int, nbytes: int) -> Page:
    return find_store(name).file(shuffle).page(target, cursor, nbytes)


@dataclass(frozen=True)
class ClusterShuffles:
    """One computation's shuffles, on the workers at `addresses`; or, without any, in this process."""

    name: str
    addresses: tuple[str, ...]
    budget: int  # bytes, for the pages that one reader holds
    cached: int  # bytes of a file that need not leave the page cache
    spent: tuple[tuple[int, tuple[int, ...]], ...] = ()  # shuffles, each with those whose readers all precede its own

    def write(self, shuffle: int, source: int, batches: Iterable[Batch], reread: bool) -> None:
        store = find_store(self.name)
        store.make_room()
        store.file(shuffle).write(source, batches, inf if reread else self.cached)

    def read(self, shuffle: int, target: int, rows: int) -> Iterator[Fragments]:
        """Each worker's first page is asked for at once, and each later one while the last is in use."""
        find_store(self.name).note_spent(dict(self.spent).get(shuffle, ()))
        nbytes = min(max(self.budget // (2 * len(self.addresses) or 1), _SMALLEST_PAGE), _LARGEST_PAGE)

        def request(address: str | None, cursor: int) -> Callable[[], Page]:
            wanted = (self.name, shuffle, target, cursor, nbytes)
            if address is None:
                return partial(local_page, *wanted)
            ask = next(LOCAL_WORKERS[own] for own in self.addresses if own in LOCAL_WORKERS)
            return partial(_answer, self.name, address, ask(address, wanted))

        holders = dict.fromkeys(None if address in LOCAL_WORKERS else address for address in self.addresses) or [None]
        return _merged([_pages(partial(request, at), request(at, 0)) for at in holders], rows)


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


def _pages(request: Callable[[int], Callable[[], Page]], coming: Callable[[], Page] | None) -> Iterator[Fragments]:
    """Those of one process. If it has no fragments for this target, an empty one tells their dtypes."""
    while coming:
        page = coming()
        coming = None if page.rest is None else request(page.rest)
        formats = zip(page.columns, page.formats, strict=True)
        if columns := tuple(np.ndarray((sum(page.rows), *shape), dtype, raw) for raw, (dtype, shape) in formats):
            yield Fragments(page.sources or [0], page.rows or [0], columns)


def _merged(holders: Sequence[Iterator[Fragments]], rows: int) -> Iterator[Fragments]:
    """In the order of the sources. One of those may have been written on two workers, or on one that is gone."""
    if not rows:
        yield from islice(chain(*holders), 1)
        return
    heads: list[tuple[int, int, Fragments]] = []

    def advance(holder: int, rest: Fragments | None) -> None:
        if run := rest or next((page for page in holders[holder] if page.rows[0]), None):
            heapq.heappush(heads, (run.sources[0], holder, run))

    for holder in range(len(holders)):
        advance(holder, None)
    found, last, chosen = 0, -1, -1
    while heads:
        source, holder, run = heapq.heappop(heads)
        is_copy = source == last and holder != chosen
        before = source + 1 if is_copy else max(heads[0][0], source + 1) if heads else inf
        run, rest = _split(run, bisect_left(run.sources, before))
        if not is_copy:
            found, last, chosen = found + len(run.columns[0]), run.sources[-1], holder
            yield run
        advance(holder, rest)
    if found != rows:
        raise LocaleLostError(f"of the {rows} rows that a shuffle sent to a chunk, the workers have {found}")


def _split(run: Fragments, count: int) -> tuple[Fragments, Fragments | None]:
    if count == len(run.sources):
        return run, None
    rows = sum(run.rows[:count])
    return (
        Fragments(run.sources[:count], run.rows[:count], tuple(column[:rows] for column in run.columns)),
        Fragments(run.sources[count:], run.rows[count:], tuple(column[rows:] for column in run.columns)),
    )
