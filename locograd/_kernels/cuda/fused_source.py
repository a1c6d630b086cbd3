"""The CUDA source of a chain.

Without a row, a thread computes an element. With one, a block takes a row and passes over it once for each round of
reductions, and once more to write. Each pass computes anew what it needs, so rows of any length fit. Partial results
meet in a fixed tree: nothing depends on timing.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._kernels.cuda.compiler import EVERY_ELEMENT, THREADS, kernel_source
from locograd._kernels.cuda.expressions import Term, applied, c_type, constant
from locograd._kernels.fusion.fused_op import FusedOp, identity_of


class Design(NamedTuple):
    """All that the source depends on.

    Its parameters are the inputs, the outputs, the counts of elements or rows and of a row's elements, the length of
    each loop, and for each array its stride in each loop, in elements.
    """

    links: tuple[FusedOp, ...]
    dtypes: tuple[DType, ...]  # of the inputs
    by_value: tuple[bool, ...]  # inputs that are numbers, not arrays
    outputs: tuple[int, ...]
    once_a_row: tuple[bool, ...]  # outputs that are the same along the row
    outer_loops: int
    row_loops: int
    is_long: bool  # whether a thread has so many of a row's terms that it adds float32 in float64


@lru_cache(maxsize=1024)
def source_of(design: Design) -> str:
    return _Writer(design).source()


class _Writer:
    def __init__(self, design: Design) -> None:
        self.design, self.inputs = design, len(design.dtypes)
        self.dtypes = [*design.dtypes, *(link.dtype for link in design.links)]
        self.links = dict(enumerate(design.links, self.inputs))
        self.loops = range(design.outer_loops + design.row_loops)

    def source(self) -> str:
        design = self.design
        given = list(enumerate(zip(design.dtypes, design.by_value, strict=True)))
        arrays = [*(f"in{i}" for i, (_, by_value) in given if not by_value), *(f"out{i}" for i in design.outputs)]
        parameters = [
            *(f"const {c_type(dtype)}{'' if by_value else '*'} in{i}" for i, (dtype, by_value) in given),
            *(f"{c_type(self.dtypes[i])}* __restrict__ out{i}" for i in design.outputs),
            *("long long count", "long long width"),
            *(f"long long n{loop}" for loop in self.loops),
            *(f"long long {array}_s{loop}" for array in arrays for loop in self.loops),
        ]
        if design.row_loops:
            return kernel_source(parameters, self._by_rows())
        return kernel_source(
            parameters, [EVERY_ELEMENT, *_indices("at", self.loops), *self._stores(design.outputs), "}"]
        )

    def _by_rows(self) -> list[str]:
        design = self.design
        outer, row = self.loops[: design.outer_loops], self.loops[design.outer_loops :]
        along = ["for (long long j = threadIdx.x; j < width; j += blockDim.x) {", *_indices("j", row)]
        rounds = self._rounds()
        lines = [f"__shared__ {c_type(self.dtypes[i])} shared{i}[{THREADS}];" for group in rounds for i in group]
        lines += ["for (long long at = blockIdx.x; at < count; at += gridDim.x) {", *_indices("at", outer)]
        for group in rounds:
            kinds = {i: self._total_dtype(i) for i in group}
            for i, dtype in kinds.items():
                lines.append(
                    f"{c_type(dtype)} own{i} = {constant(identity_of(self.links[i].function, dtype), dtype).code};"
                )
            lines += [*along, *self._values(self.links[i].operands[0] for i in group)]
            lines += [*(self._fold(i, f"own{i}", f"v{self.links[i].operands[0]}", kinds[i]) for i in group), "}"]
            lines += [*(f"shared{i}[threadIdx.x] = own{i};" for i in group), "__syncthreads();"]
            lines += ["for (unsigned gap = blockDim.x / 2; gap > 0; gap /= 2) {", "if (threadIdx.x < gap) {"]
            lines += [
                self._fold(i, f"shared{i}[threadIdx.x]", f"shared{i}[threadIdx.x + gap]", self.dtypes[i]) for i in group
            ]
            lines += ["}", "__syncthreads();", "}"]
            lines += [*(f"const {c_type(self.dtypes[i])} v{i} = shared{i}[0];" for i in group), "__syncthreads();"]
        once = [i for i, is_once in zip(design.outputs, design.once_a_row, strict=True) if is_once]
        lines += [*along, *self._stores([i for i in design.outputs if i not in once]), "}"]
        lines += ["if (threadIdx.x == 0) {", *(f"const long long i{loop} = 0;" for loop in row), *self._stores(once)]
        return [*lines, "}", "}"]

    def _rounds(self) -> list[list[int]]:
        """The reductions that the outputs need, grouped by how many others lie behind them."""
        depth = [0] * self.inputs
        for link in self.design.links:
            depth.append(max(depth[i] for i in link.operands) + bool(link.axes))
        needed = [i for i in self._behind(self.design.outputs, True) if i in self.links and self.links[i].axes]
        return [[i for i in needed if depth[i] == level] for level in sorted({depth[i] for i in needed})]

    def _behind(self, wanted: Iterable[int], through_reductions: bool) -> list[int]:
        needed = set(wanted)
        for i, link in reversed(self.links.items()):
            if i in needed and (through_reductions or not link.axes):
                needed.update(link.operands)
        return sorted(needed)

    def _total_dtype(self, i: int) -> DType:
        widens = self.design.is_long and self.links[i].function == "add" and self.dtypes[i] == FLOAT32
        return FLOAT64 if widens else self.dtypes[i]

    def _fold(self, i: int, total: str, term: str, dtype: DType) -> str:
        return f"{total} = {applied(self.links[i].function, dtype, [Term(total, dtype), Term(term, dtype)])};"

    def _values(self, wanted: Iterable[int]) -> list[str]:
        lines = []
        for i in self._behind(wanted, False):
            if i < self.inputs:
                code = f"in{i}" if self.design.by_value[i] else self._element(f"in{i}")
            elif (link := self.links[i]).axes:
                continue
            else:
                code = applied(link.function, link.dtype, [Term(f"v{j}", self.dtypes[j]) for j in link.operands])
            lines.append(f"const {c_type(self.dtypes[i])} v{i} = {code};")
        return lines

    def _stores(self, outputs: list[int] | tuple[int, ...]) -> list[str]:
        return [*self._values(outputs), *(f"{self._element(f'out{i}')} = v{i};" for i in outputs)]

    def _element(self, array: str) -> str:
        return f"{array}[{' + '.join(f'i{loop} * {array}_s{loop}' for loop in self.loops)}]"


def _indices(position: str, loops: range) -> list[str]:
    """The index in each of `loops` of a position that is counted over them all."""
    lines = [f"long long rest_{position} = {position};"]
    for loop in reversed(loops[1:]):
        lines.append(f"const long long i{loop} = rest_{position} % n{loop}; rest_{position} /= n{loop};")
    return [*lines, f"const long long i{loops[0]} = rest_{position};"]
