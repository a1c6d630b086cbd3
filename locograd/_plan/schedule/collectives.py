"""Finds the values that a whole group of locales exchanges, and packs them into the buckets of collectives.

As transfers, such an exchange would take a task for every pair of locales. This is where gradients and updated weights
come to cross between workers.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from locograd._base.chunks import (
    ChunkIndex,
    Edges,
    Region,
    Shape,
    chunk_indices,
    overlap,
    region_of,
    region_shape,
    region_size,
    region_slices,
    whole,
)
from locograd._plan.codegen.program import is_argument
from locograd._plan.data import Assembly, Collective, Operand, Part, Piece, Program, Sharding, Task
from locograd._plan.grid import Grid, dims_of, region_at
from locograd._plan.partition.stage import Fetched, Stage
from locograd._plan.schedule.ledger import value_of

_BUCKET_BYTES = 1 << 20  # close a bucket: enough to hide a message's latency, and little enough to start early
_SMALL_BYTES = 64 << 10
_INPUTS = (0, 0)  # the level and phase of the plan's inputs
_DEFERRED = (sys.maxsize, 0)  # those of results that can wait for each other
_ALL = (...,)


class _Request(NamedTuple):
    """An operand that is not yet in a bucket, with its pieces in the order of its shards."""

    value: Hashable
    operand: Operand
    takes: list[int]
    gives: list[int]


class Collectives:
    """The collectives of a plan that is being made. It adds what they deliver to the plan's `pieces`."""

    def __init__(self, pieces: list[Piece]) -> None:
        self._pieces = pieces
        self._requests: list[_Request] = []
        self._delivered: dict[tuple[Hashable, int], list[tuple[int, Region]]] = defaultdict(list)  # by value and locale
        # Values may share a bucket if they are ready after as many exchanges. Then comes their place in the programs.
        self._turns: dict[Hashable, tuple[tuple[int, int], tuple[int, int]]] = {}
        self._stages = 0

    def add(
        self,
        fetched: Fetched,
        edges: Sequence[Edges],
        pieces_of: Callable[[ChunkIndex], list[int]],
        grid: Grid,
        points: Mapping[int, Sequence[ChunkIndex]],
    ) -> None:
        """Has a collective deliver a value to the `points` on each locale, if their reading of it is of that kind."""
        node, shape = fetched.node, fetched.node.shape
        combine = node.form.signature.combine if fetched.export and node.form.is_partial else None
        chunked = [axis for axis, each in enumerate(edges) if len(each) > 2]
        dims = dims_of(fetched.view)
        if len(chunked) > (not combine) or len(dims) > 1 or any(extent.window for extent in fetched.view):
            return
        if dims and not combine:
            # With more chunks than locales, transfers let them stream.
            counts = [len(each) - 1 for each in (*edges, *grid.dims)]
            if max(counts) > len(points) or any(fetched.view[axis].dim is not None for axis in chunked):
                return
        own = {locale: some if dims else some[:1] for locale, some in points.items()}
        wanted = sorted({(region_at(fetched.view, grid.spot(p)), locale) for locale in own for p in own[locale]})
        if not node.spec.size or all(self.assembly(fetched, region, locale) for region, locale in wanted):
            return
        held = [
            (region_of(edges, index), self._pieces[piece].locale, piece)
            for index in chunk_indices(edges)
            for piece in pieces_of(index)
        ]
        before, after = _sharding([item[:2] for item in held], shape), _sharding(wanted, shape)
        if not before or not after or len(held) == len(wanted) == 1 or len({*before.locales, *after.locales}) < 2:
            return
        value, gives = value_of(fetched), []
        for region, locale in wanted:
            gives.append(len(self._pieces))
            nbytes = region_size(region) * node.dtype.itemsize
            self._pieces.append(Piece(locale, region_shape(region), node.dtype, nbytes))
            self._delivered[value, locale].append((gives[-1], region))
        if not combine:  # so that a weight's update reads its own shard, and the gathered weight can go before that
            for region, locale, piece in held:
                self._delivered[value, locale].append((piece, region))
        operand = Operand(shape, node.dtype, combine, before, after)
        self._requests.append(_Request(value, operand, [piece for _, _, piece in held], gives))

    def note_order(self, stage: Stage, program: Program, level: int) -> None:
        """Notes when a stage makes each of its exports, and when it first reads each input of the plan."""
        self._stages += 1
        written: dict[int, int] = {}
        read: dict[int, int] = {}
        for position, instruction in reversed(list(enumerate((*program.prologue, *program.body)))):
            written.update(dict.fromkeys(instruction.outputs, position))
            read.update(dict.fromkeys(instruction.inputs, position))
        for use, export in zip(stage.exports, program.exports, strict=True):
            ready = _DEFERRED if use in stage.deferred else (level, stage.phase)
            self._turns[stage, use] = (ready, (self._stages, written.get(export.register, 0)))
        for register, item in enumerate(item for item in stage.fetched if not is_argument(item)):
            if not item.export:
                self._turns.setdefault(value_of(item), (_INPUTS, (self._stages, read.get(register, 0))))

    def assembly(self, fetched: Fetched, region: Region, locale: int) -> Assembly | None:
        """How `locale` takes `region` of a value from what a collective delivers, if one does."""
        # The latest, because sums in different orders round differently, and all of a stage's locales must agree.
        for piece, held in reversed(self._delivered.get((value_of(fetched), locale), ())):
            if held == region:
                return Assembly(self._pieces[piece].shape, fetched.node.dtype, (Part(piece, _ALL, _ALL, None),))
            if overlap(held, region) == region:
                part = Part(piece, region_slices(region, held), _ALL, None)
                return Assembly(region_shape(region), fetched.node.dtype, (part,))
        return None

    def buckets(self) -> list[list[Task]]:
        """The shares of each collective, in the order in which their values are made or first used."""
        buckets: list[list[_Request]] = []
        requests = sorted(self._requests, key=lambda request: self._turns[request.value])
        for level, ready in groupby(requests, key=lambda request: self._turns[request.value][0]):
            nbytes, values = _BUCKET_BYTES, set[Hashable]()
            for request in ready:
                # A small input, such as a bias, is wanted with the weight before it, and does not hold that up.
                follows = bool(values) and level == _INPUTS and request.operand.nbytes < _SMALL_BYTES
                if nbytes >= (1 + follows) * _BUCKET_BYTES or request.value in values:  # a piece is taken once
                    buckets.append([])
                    nbytes, values = 0, set()
                buckets[-1].append(request)
                values.add(request.value)
                nbytes += min(request.operand.nbytes, _BUCKET_BYTES)
        return [self._shares(bucket) for bucket in buckets]

    def _shares(self, bucket: Sequence[_Request]) -> list[Task]:
        collective = Collective(tuple(request.operand for request in bucket))
        takes = self._by_locale(piece for request in bucket for piece in request.takes)
        gives = self._by_locale(piece for request in bucket for piece in request.gives)
        return [
            Task(locale, "collective", takes=dict.fromkeys(takes[locale]), gives=gives[locale], collective=collective)
            for locale in sorted({*takes, *gives})
        ]

    def _by_locale(self, pieces: Iterable[int]) -> dict[int, list[int]]:
        found = defaultdict(list)
        for piece in pieces:
            found[self._pieces[piece].locale].append(piece)
        return found


def _sharding(shards: Sequence[tuple[Region, int]], shape: Shape) -> Sharding | None:
    """Describes regions and their locales, if each locale has the whole once, or they tile one axis in this order."""
    locales = [locale for _, locale in shards]
    is_regular = bool(locales) and locales == list(range(locales[0], locales[-1] + 1))
    compact = range(locales[0], locales[-1] + 1) if is_regular else tuple(locales)
    everything = whole(shape)
    axes = {axis for region, _ in shards for axis, span in enumerate(region) if span != everything[axis]}
    if not axes:
        return Sharding(compact) if len(set(locales)) == len(locales) else None
    axis = axes.pop()
    spans = [(0, 0), *(region[axis] for region, _ in shards), (shape[axis], shape[axis])]
    if axes or any(a[1] != b[0] for a, b in pairwise(spans)):
        return None
    runs = groupby(stop - start for start, stop in spans[1:-1])
    return Sharding(compact, axis, tuple((size, len(list(run))) for size, run in runs))
