"""Cuts a program where it first reads an input and where it finishes an export, so that both can travel meanwhile."""

from typing import NamedTuple

from locograd._plan.data import Instruction, Program


class Segment(NamedTuple):
    reads: tuple[int, ...]  # fetched registers that no earlier segment has read
    instructions: tuple[Instruction, ...]
    exports: tuple[int, ...]  # that are finished after it


def uncut(program: Program, fetched: int) -> list[Segment]:
    """The prologue and the body, of a program whose first `fetched` registers are built from pieces."""
    exports = tuple(range(len(program.exports)))
    return [Segment(tuple(range(fetched)), program.prologue, ()), Segment((), program.body, exports)]


def segments_of(program: Program, fetched: int) -> list[Segment]:
    """Like `uncut`, with the body in as many parts as it takes."""
    unread = set(range(fetched))

    def first_reads(registers: set[int]) -> tuple[int, ...]:
        found = unread & registers
        unread.difference_update(found)
        return tuple(sorted(found))

    early = {register for item in program.prologue for register in item.inputs}
    early.update(register for register, _ in (program.tiling.sliced if program.tiling else ()))
    segments = [Segment(first_reads(early), program.prologue, ())]

    written = {register: at for at, item in enumerate(program.body, 1) for register in item.outputs}
    finished: dict[int, tuple[int, ...]] = {}
    for number, export in enumerate(program.exports):
        at = written.get(export.register, len(program.body))
        finished[at] = (*finished.get(at, ()), number)
    reads = {at: found for at, item in enumerate(program.body) if (found := first_reads(set(item.inputs)))}
    start = 0
    for stop in sorted({*reads, *finished, len(program.body)} - {0}) or [0]:
        segments.append(Segment(reads.get(start, ()), program.body[start:stop], finished.get(stop, ())))
        start = stop
    return segments
