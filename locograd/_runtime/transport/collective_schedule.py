"""Turns the routes of a bucket's values into one rank's messages and sums. It is done once for a plan."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, groupby
from typing import Any, NamedTuple

from locograd._base.chunks import Region, Shape, overlap, region_shape, region_slices
from locograd._base.dtypes import DType
from locograd._plan.data import Assembly, Operand, Part, Task
from locograd._runtime.common.assembly import corners_of
from locograd._runtime.transport.rounds import Receive
from locograd._runtime.transport.routing import Hop, Route, route


class ScheduledRound(NamedTuple):
    """Pieces to build, then messages to send, then messages to await. The pieces that it adds have negative numbers."""

    label: int
    builds: list[tuple[int, Assembly]]
    sends: list[tuple[tuple[int, ...], list[tuple[int, tuple[Any, ...]]]]]  # peers, and the slices of pieces they get
    receives: list[Receive]
    received: list[int]  # the pieces that those bring


class Result(NamedTuple):
    piece: int
    assembly: Assembly
    corners: list[Shape] | None  # its parts' first indices, if they are shards
    spare: int | None  # a received term that nothing else reads, so that the sum may take its place


class Schedule(NamedTuple):
    rounds: list[ScheduledRound]
    results: list[Result]


class _Term(NamedTuple):
    """A term of a block, or all of it. Terms are added in the order of the ranks that they came from."""

    rank: int
    piece: int
    region: Region  # that the piece holds


@dataclass
class _Draft:
    """A round, to which each operand adds. All that goes to one peer is one message."""

    builds: list[tuple[int, Assembly]] = field(default_factory=list)
    sends: dict[int, list[tuple[int, Region, Region]]] = field(default_factory=lambda: defaultdict(list))
    receives: dict[int, dict[int, tuple[Shape, DType]]] = field(default_factory=lambda: defaultdict(dict))

    def finish(self, label: int) -> ScheduledRound:
        peers = defaultdict(list)
        for peer, parts in self.sends.items():
            peers[tuple(parts)].append(peer)
        sends = [
            (tuple(some), [(piece, region_slices(region, held)) for piece, region, held in parts])
            for parts, some in peers.items()
        ]
        receives = [Receive(peer, label, tuple(specs.values())) for peer, specs in self.receives.items()]
        return ScheduledRound(label, self.builds, sends, receives, list(chain(*self.receives.values())))


def schedule_of(task: Task, hosts: Sequence[int], route_of: Callable[..., Route] = route) -> Schedule:
    """For one rank's share of a collective."""
    assert task.collective
    rank, takes, gives, numbers = task.locale, iter(task.takes), iter(task.gives), count(-1, -1)
    drafts: dict[int, _Draft] = defaultdict(_Draft)
    results = []
    for operand in task.collective.operands:
        blocks, hops = route_of(operand, rank, hosts)
        held = _Held(operand, rank, blocks, numbers)
        for region, locale in operand.before.shards(operand.shape):
            if locale == rank:
                held.put(held.blocks_in(region), _Term(rank, next(takes), region))
        for label, hop in enumerate(hops):
            if hop.outgoing or hop.incoming:
                held.follow(hop, drafts[label])
        for region, locale in operand.after.shards(operand.shape):
            if locale == rank:
                results.append((next(gives), held.assembly(region, held.blocks_in(region))))
    rounds = [drafts[label].finish(label) for label in sorted(drafts)]
    spares = _read_once(rounds, [assembly for _, assembly in results])
    return Schedule(rounds, [Result(piece, each, corners_of(each), _spare_in(each, spares)) for piece, each in results])


def _read_once(rounds: Sequence[ScheduledRound], results: Sequence[Assembly]) -> dict[int, Shape]:
    """The shapes of the received pieces that have only one reader."""
    assemblies = [*results, *(assembly for round in rounds for _, assembly in round.builds)]
    reads = Counter(part.piece for assembly in assemblies for part in assembly.parts)
    reads.update(piece for round in rounds for _, parts in round.sends for piece, _ in parts)
    specs = (spec for round in rounds for receive in round.receives for spec in receive.specs)
    pieces = (piece for round in rounds for piece in round.received)
    return {piece: shape for piece, (shape, _) in zip(pieces, specs, strict=True) if reads[piece] == 1}


def _spare_in(assembly: Assembly, spares: Mapping[int, Shape]) -> int | None:
    """One of the first two terms of a plain sum: a later one would be overwritten before it is read."""
    shape, _, parts = assembly
    if {part.combine for part in parts[1:]} != {"add"}:
        return None
    return next((part.piece for part in parts[:2] if spares.get(part.piece) == shape), None)


class _Held:
    """What a rank has of each block of an operand. Terms are added up only when their sum is to be sent or read."""

    def __init__(self, operand: Operand, rank: int, blocks: Sequence[Region], numbers: Iterator[int]) -> None:
        self._operand, self._rank, self._numbers = operand, rank, numbers
        self._terms: dict[Region, tuple[_Term, ...]] = dict.fromkeys(blocks, ())

    def blocks_in(self, region: Region) -> list[Region]:
        return [region] if region in self._terms else [each for each in self._terms if overlap(each, region) == each]

    def put(self, blocks: Sequence[Region], term: _Term, *, adds: bool = False) -> None:
        for block in blocks:
            self._terms[block] = (*self._terms[block], term) if adds else (term,)

    def follow(self, hop: Hop, draft: _Draft) -> None:
        for peer, blocks in hop.outgoing.items():
            for region, run in _runs(blocks):
                if len((assembly := self.assembly(region, run)).parts) > 1:
                    draft.builds.append((piece := next(self._numbers), assembly))
                    self.put(run, _Term(self._rank, piece, region))
                (term,) = self._terms[run[0]]
                draft.sends[peer].append((term.piece, region, term.region))
        for peer, blocks in hop.incoming.items():
            for region, run in _runs(blocks):
                piece = next(self._numbers)
                draft.receives[peer][piece] = (region_shape(region), self._operand.dtype)
                self.put(run, _Term(peer, piece, region), adds=hop.adds)

    def assembly(self, region: Region, blocks: Sequence[Region]) -> Assembly:
        parts = [
            Part(piece, region_slices(part, held), region_slices(part, region), self._operand.combine if i else None)
            for terms, alike in groupby(blocks, key=self._terms.__getitem__)
            for part, _ in _runs(list(alike))
            for i, (_, piece, held) in enumerate(sorted(terms))
        ]
        return Assembly(region_shape(region), self._operand.dtype, tuple(parts))


def _runs(blocks: Sequence[Region]) -> list[tuple[Region, list[Region]]]:
    """Joins each block to the one before if together they are a region, which then needs only one slice."""
    runs: list[tuple[Region, list[Region]]] = []
    for block in blocks:
        if runs:
            region, run = runs[-1]
            differing = [(a, b) for a, b in zip(region, block, strict=True) if a != b]
            if len(differing) == 1 and differing[0][0][1] == differing[0][1][0]:
                run.append(block)
                runs[-1] = (tuple((a[0], b[1]) for a, b in zip(region, block, strict=True)), run)
                continue
        runs.append((block, [block]))
    return runs
