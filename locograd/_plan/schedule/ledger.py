"""Keeps the pieces of a plan that is being made: which hold each chunk of a value, and the transfers that move them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, repeat
from math import prod
from typing import Any

import numpy as np

from locograd._base.chunks import (
    ChunkIndex,
    Edges,
    Region,
    Shape,
    chunk_indices,
    chunks_touching,
    overlap,
    region_of,
    region_shape,
    region_slices,
)
from locograd._base.dtypes import DType
from locograd._base.ranges import Integers
from locograd._graph import Node
from locograd._plan.data import Assembly, Part, Piece, Result, Task
from locograd._plan.key import Machine
from locograd._plan.partition.stage import Fetched, Stage, Use
from locograd._plan.schedule.geometry import as_arrays, bounds_of, counts_of, unravel
from locograd._plan.schedule.place import locales_of

_NOT_MADE = "a stage reads a chunk that no task makes"


@dataclass
class Exported:
    """The pieces of an exported value: in `pieces`, or in `ranges` if its stage has many points and it is not partial.

    A region has several pieces if they are partial results, or copies.
    """

    edges: tuple[Edges, ...]
    combine: str | None
    pieces: dict[Region, list[int]] = field(default_factory=lambda: defaultdict(list))
    ranges: list[tuple[Integers, range]] = field(default_factory=list)  # the chunks' numbers, and their pieces

    @cached_property
    def table(self) -> Integers:
        """Once its stage is complete: a row of the chunks' numbers, in order, and a row of their pieces."""
        numbers = np.concatenate([numbers for numbers, _ in self.ranges])
        pieces = np.concatenate([np.arange(pieces.start, pieces.stop) for _, pieces in self.ranges])
        return np.stack([numbers, pieces]).take(numbers.argsort(kind="stable"), 1)

    def pieces_at(self, index: ChunkIndex) -> list[int]:
        if not self.ranges:
            pieces = self.pieces[region_of(self.edges, index)]
            assert pieces, _NOT_MADE
            return pieces
        number = 0
        for axis, i in zip(self.edges, index, strict=True):
            number = number * (len(axis) - 1) + i
        at = self.table[0].searchsorted(number)
        assert self.table.item(0, at) == number, _NOT_MADE
        return [self.table.item(1, at)]

    def ranged_pieces(self, numbers: Integers) -> Integers:
        at = self.table[0].searchsorted(numbers)
        assert (self.table[0, at] == numbers).all(), _NOT_MADE
        pieces: Integers = self.table[1, at]
        return pieces

    def result(self) -> Result:
        if self.ranges:
            return Result(self.edges, tuple(self.table[1].tolist()))
        return Result(self.edges, tuple(self.pieces_at(index)[0] for index in chunk_indices(self.edges)))


@dataclass(slots=True)
class _Message:
    """A transfer that can take more, and its bytes so far."""

    task: Task
    nbytes: int = 0


class Ledger:
    """Numbers the pieces, finds those of a chunk, and adds a transfer wherever one is wanted on another locale."""

    def __init__(self, machine: Machine, message_limit: int) -> None:
        self.pieces: list[Piece] = []
        self.given: dict[int, tuple[int, ChunkIndex]] = {}
        self.made: dict[tuple[Stage | None, Use], Exported] = {}
        self.transfers: dict[Task | None, list[Task]] = defaultdict(list)  # by the task that they follow
        self._machine, self._message_limit = machine, message_limit
        self._producer: dict[int, Task] = {}
        self._given_pieces: dict[tuple[int, ChunkIndex, int], int] = {}
        self._homes: dict[int, dict[ChunkIndex, int]] = {}
        self._arrays: dict[Hashable, list[Integers]] = {}
        self._transferred: dict[int, dict[tuple[int, Region], int]] = defaultdict(dict)  # by destination
        self._open: dict[Hashable, _Message] = {}  # by route
        self._piece, self._describe = cache(_piece), cache(_describe)  # equal ones are one object

    def edges_of(self, fetched: Fetched) -> tuple[Edges, ...]:
        if fetched.export:
            return self.made[fetched.stage, fetched.export].edges
        edges: tuple[Edges, ...] = fetched.node.payload.arrangement.edges
        return edges

    def arrays_of(self, fetched: Fetched) -> list[Integers]:
        """`edges_of`, as arrays."""
        if (value := value_of(fetched)) not in self._arrays:
            self._arrays[value] = as_arrays(self.edges_of(fetched))
        return self._arrays[value]

    def combine_of(self, fetched: Fetched) -> str | None:
        return self.made[fetched.stage, fetched.export].combine if fetched.export else None

    def new_piece(self, locale: int, shape: Shape, dtype: DType, producer: Task) -> int:
        number = len(self.pieces)
        self.pieces.append(self._piece(locale, shape, dtype))
        self._producer[number] = producer
        producer.gives.append(number)
        return number

    def new_pieces(self, bounds: Integers, dtype: DType, producer: Task) -> range:
        numbers = self._extend(repeat(producer.locale), bounds, dtype)
        listed = list(numbers)
        self._producer.update(dict.fromkeys(listed, producer))
        producer.gives += listed
        return numbers

    def _extend(self, locales: Iterable[int], bounds: Integers, dtype: DType) -> range:
        first, shapes = len(self.pieces), zip(*(bounds[1::2] - bounds[::2]).tolist(), strict=True)
        self.pieces += map(self._piece, locales, shapes, repeat(dtype))
        return range(first, len(self.pieces))

    def pieces_at(self, fetched: Fetched, index: ChunkIndex, locale: int) -> list[int]:
        """The piece from which `locale` takes a chunk; or all of its partial results, in the order of addition."""
        if not fetched.export:
            return [self._given(fetched.node, index, locale)]
        made = self.made[fetched.stage, fetched.export]
        pieces = made.pieces_at(index)
        if not made.combine and len(pieces) > 1:  # copies, in the order of their locales
            at = bisect_left(pieces, locale, key=lambda piece: self.pieces[piece].locale)
            return pieces[at : at + 1] or pieces[:1]
        return pieces

    def pieces_at_each(self, fetched: Fetched, numbers: Integers, locale: int) -> tuple[Integers, Integers]:
        """`pieces_at` for the chunks with these distinct numbers: how many each has, and all of them in turn."""
        ones = np.ones_like(numbers)
        if fetched.export and (made := self.made[fetched.stage, fetched.export]).ranges:
            return ones, made.ranged_pieces(numbers)
        chunks = unravel(numbers, counts_of(self.edges_of(fetched)))
        if not fetched.export:
            return ones, self._each_given(fetched, chunks, locale)
        found = [self.pieces_at(fetched, index, locale) for index in zip(*chunks.tolist(), strict=True)]
        return np.fromiter(map(len, found), np.int64), np.fromiter(chain.from_iterable(found), np.int64)

    def _homes_of(self, node: Node) -> dict[ChunkIndex, int]:
        """Empty if any locale can be given any chunk."""
        slot, (edges, names) = node.payload
        if slot not in self._homes:
            homes = locales_of(self._machine, names or ())
            self._homes[slot] = dict(zip(chunk_indices(edges), homes, strict=False))
        return self._homes[slot]

    def _given(self, node: Node, index: ChunkIndex, locale: int) -> int:
        slot, (edges, _) = node.payload
        key = (slot, index, self._homes_of(node).get(index, locale))
        if key not in self._given_pieces:
            piece = self._given_pieces[key] = len(self.pieces)
            self.pieces.append(self._piece(key[2], region_shape(region_of(edges, index)), node.dtype))
            self.given[piece] = (slot, index)
        return self._given_pieces[key]

    def _each_given(self, fetched: Fetched, chunks: Integers, locale: int) -> Integers:
        node, indices = fetched.node, list(zip(*chunks.tolist(), strict=True))
        keys = list(zip(repeat(node.payload.position), indices, map(self._homes_of(node).get, indices, repeat(locale))))
        pieces = np.fromiter(map(self._given_pieces.get, keys, repeat(-1)), np.int64)
        columns = (pieces < 0).nonzero()[0]
        new, bounds = [keys[i] for i in columns.tolist()], bounds_of(self.arrays_of(fetched), chunks.take(columns, 1))
        pieces[columns] = numbers = list(self._extend([key[2] for key in new], bounds, node.dtype))
        self._given_pieces.update(zip(new, numbers, strict=True))
        self.given.update(zip(numbers, [key[:2] for key in new], strict=True))
        return pieces

    def assembly(self, fetched: Fetched, region: Region, locale: int) -> Assembly:
        """How `locale` builds `region` of a value from pieces, which are transferred if they are elsewhere."""
        edges, combine = self.edges_of(fetched), self.combine_of(fetched)
        parts = []
        for index in chunks_touching(edges, region):
            held = region_of(edges, index)
            shared = overlap(held, region)
            for i, piece in enumerate(self.pieces_at(fetched, index, locale)):
                within = held
                if self.pieces[piece].locale != locale:
                    part = tuple((a - start, b - start) for (a, b), (start, _) in zip(shared, held, strict=True))
                    [piece], within = self.transfer([piece], [part], locale), shared
                source, target = region_slices(shared, within), region_slices(shared, region)
                parts.append(Part(piece, source, target, combine if i else None))
        return Assembly(region_shape(region), fetched.node.dtype, tuple(parts))

    def transfer(self, pieces: Iterable[int], parts: Iterable[Region], destination: int) -> list[int]:
        """Sends a part of each piece, and returns the new ones. All that a task gives to a locale is one message."""
        table, producers, transferred, found = self.pieces, self._producer, self._transferred[destination], []
        for piece, (part, index, shape) in zip(pieces, map(self._describe, parts), strict=True):
            found.append(moved := transferred.setdefault((piece, part), len(table)))
            if moved < len(table):
                continue
            locale, _, dtype, _ = table[piece]
            table.append(arrival := self._piece(destination, shape, dtype))
            producer = producers.get(piece)
            message = self._open.get((producer, locale, destination))
            if message is None or message.nbytes + arrival.nbytes > self._message_limit:
                message = _Message(Task(locale, "send", destination=destination))
                self._open[producer, locale, destination] = message
                self.transfers[producer].append(message.task)
            message.nbytes += arrival.nbytes
            message.task.sends.append((piece, index, moved))
            message.task.takes[piece] = None
            message.task.gives.append(moved)
        return found


def value_of(fetched: Fetched) -> Hashable:
    """The same for every view of a value."""
    return (fetched.stage, fetched.export) if fetched.export else fetched.node.payload.position


def _piece(locale: int, shape: Shape, dtype: DType) -> Piece:
    return Piece(locale, shape, dtype, prod(shape) * dtype.itemsize)


def _describe(part: Region) -> tuple[Region, tuple[Any, ...], Shape]:
    return part, region_slices(part), region_shape(part)
