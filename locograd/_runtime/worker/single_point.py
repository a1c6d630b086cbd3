"""Runs a work that has one point and no tiles, with all that is the same in every step worked out beforehand."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from locograd._backends.namespace import HOST, Array
from locograd._plan.data import Program, Work
from locograd._runtime.common.assembly import input_for
from locograd._runtime.common.binding import bound_to
from locograd._runtime.common.execute import argument_indices, copy_if_view, registers_for, run_instructions
from locograd._runtime.common.progress_counter import count_chunks
from locograd._runtime.common.segments import Segment


class SinglePoint:
    """Most works of a training step are such: they have no results to join or to add up."""

    def __init__(self, work: Work, program: Program, cut: Callable[[Program, int], list[Segment]]) -> None:
        [(self._spot, assemblies)] = work.points
        self._program, self._fetched = program, len(assemblies)
        self._arguments = argument_indices(program, self._spot)
        gives = defaultdict(list)
        for (number, _), piece in work.gives.items():
            gives[number].append((program.exports[number].register, piece))
        self._segments = [
            (
                [(i, assemblies[i]) for i in reads],
                bound_to(self._spot, instructions),
                [each for number in exports for each in gives[number]],
            )
            for reads, instructions, exports in cut(program, len(assemblies))
            if reads or instructions or exports
        ]

    @staticmethod
    def suits(work: Work, program: Program) -> bool:
        return len(work.points) == 1 and not (program.tiling or work.carried)

    def run(
        self, pieces: Mapping[int, Array], arguments: Mapping[int, Any], give: Callable[[int, Array], None]
    ) -> Iterator[int | None]:
        """Like `run_work`, on the host."""
        program = self._program
        registers = registers_for(program, self._fetched, self._arguments, arguments)
        for spot in count_chunks([self._spot]):
            for reads, instructions, gives in self._segments:
                for register, assembly in reads:
                    for part in assembly.parts:
                        if part.piece not in pieces:
                            yield part.piece
                    registers[register] = input_for(HOST, program, register, assembly, pieces)
                run_instructions(HOST, instructions, registers, spot)
                for register, piece in gives:
                    give(piece, copy_if_view(HOST, registers[register]))
                yield None
