"""Generates the CUDA source of a fused kernel.

A thread computes an element, unless ops read a reduction along a row. Then a block takes a row and passes over it once
for each round of reductions, and once more to write. Each pass computes anew what it needs, so rows of any length fit.
Partial results meet in a fixed tree: nothing depends on timing.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._kernels.cuda.compiler import EVERY_ELEMENT, THREADS, kernel_source
from locograd._kernels.cuda.expressions import Term, c_type, constant, function_source
from locograd._kernels.fusion.fused_op import FusedOp, identity_of


class KernelSpec(NamedTuple):
    """All that a kernel's source depends on.

    The parameters are the inputs, the outputs, the counts of elements or rows and of a row's elements, the length of
    each loop, and for each array its stride in each loop, in elements.
    """

    ops: tuple[FusedOp, ...]
    dtypes: tuple[DType, ...]  # of the inputs
    by_value: tuple[bool, ...]  # inputs that are numbers, not arrays
    outputs: tuple[int, ...]
    once_a_row: tuple[bool, ...]  # outputs that are the same along the row
    outer_loops: int
    row_loops: int
    is_long: bool  # whether a thread has so many of a row's terms that it adds float32 in float64


@lru_cache(maxsize=1024)
def source_of(spec: KernelSpec) -> str:
    return _Writer(spec).source()


class _Writer:
    """Writes one kernel. The value numbered ``i`` is the C++ variable ``v{i}``."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.inputs = spec, len(spec.dtypes)
        self.dtypes = [*spec.dtypes, *(op.dtype for op in spec.ops)]
        self.ops = dict(enumerate(spec.ops, self.inputs))
        self.loops = range(spec.outer_loops + spec.row_loops)

    def source(self) -> str:
        spec = self.spec
        given = list(enumerate(zip(spec.dtypes, spec.by_value, strict=True)))
        arrays = [*(f"in{i}" for i, (_, by_value) in given if not by_value), *(f"out{i}" for i in spec.outputs)]
        parameters = [
            *(f"const {c_type(dtype)}{'' if by_value else '*'} in{i}" for i, (dtype, by_value) in given),
            *(f"{c_type(self.dtypes[i])}* __restrict__ out{i}" for i in spec.outputs),
            *("long long count", "long long width"),
            *(f"long long n{loop}" for loop in self.loops),
            *(f"long long {array}_s{loop}" for array in arrays for loop in self.loops),
        ]
        if spec.row_loops:
            return kernel_source(parameters, self._by_rows())
        return kernel_source(parameters, [EVERY_ELEMENT, *_indices("at", self.loops), *self._stores(spec.outputs), "}"])

    def _by_rows(self) -> list[str]:
        spec = self.spec
        outer, row = self.loops[: spec.outer_loops], self.loops[spec.outer_loops :]
        along = ["for (long long j = threadIdx.x; j < width; j += blockDim.x) {", *_indices("j", row)]
        rounds = self._rounds()
        lines = [f"__shared__ {c_type(self.dtypes[i])} shared{i}[{THREADS}];" for group in rounds for i in group]
        lines += ["for (long long at = blockIdx.x; at < count; at += gridDim.x) {", *_indices("at", outer)]
        for group in rounds:
            kinds = {i: self._total_dtype(i) for i in group}
            for i, dtype in kinds.items():
                lines.append(
                    f"{c_type(dtype)} own{i} = {constant(identity_of(self.ops[i].function, dtype), dtype).code};"
                )
            lines += [*along, *self._values(self.ops[i].operands[0] for i in group)]
            lines += [*(self._fold(i, f"own{i}", f"v{self.ops[i].operands[0]}", kinds[i]) for i in group), "}"]
            lines += [*(f"shared{i}[threadIdx.x] = own{i};" for i in group), "__syncthreads();"]
            lines += ["for (unsigned gap = blockDim.x / 2; gap > 0; gap /= 2) {", "if (threadIdx.x < gap) {"]
            lines += [
                self._fold(i, f"shared{i}[threadIdx.x]", f"shared{i}[threadIdx.x + gap]", self.dtypes[i]) for i in group
            ]
            lines += ["}", "__syncthreads();", "}"]
            lines += [*(f"const {c_type(self.dtypes[i])} v{i} = shared{i}[0];" for i in group), "__syncthreads();"]
        once = [i for i, is_once in zip(spec.outputs, spec.once_a_row, strict=True) if is_once]
        lines += [*along, *self._stores([i for i in spec.outputs if i not in once]), "}"]
        lines += ["if (threadIdx.x == 0) {", *(f"const long long i{loop} = 0;" for loop in row), *self._stores(once)]
        return [*lines, "}", "}"]

    def _rounds(self) -> list[list[int]]:
        """The reductions that the outputs need, grouped by how many others lie behind them."""
        depth = [0] * self.inputs
        for op in self.spec.ops:
            depth.append(max(depth[i] for i in op.operands) + bool(op.axes))
        needed = [i for i in self._ancestors(self.spec.outputs, True) if i in self.ops and self.ops[i].axes]
        return [[i for i in needed if depth[i] == level] for level in sorted({depth[i] for i in needed})]

    def _ancestors(self, wanted: Iterable[int], through_reductions: bool) -> list[int]:
        needed = set(wanted)
        for i, op in reversed(self.ops.items()):
            if i in needed and (through_reductions or not op.axes):
                needed.update(op.operands)
        return sorted(needed)

    def _total_dtype(self, i: int) -> DType:
        widens = self.spec.is_long and self.ops[i].function == "add" and self.dtypes[i] == FLOAT32
        return FLOAT64 if widens else self.dtypes[i]

    def _fold(self, i: int, total: str, term: str, dtype: DType) -> str:
        return f"{total} = {function_source(self.ops[i].function, dtype, [Term(total, dtype), Term(term, dtype)])};"

    def _values(self, wanted: Iterable[int]) -> list[str]:
        lines = []
        for i in self._ancestors(wanted, False):
            if i < self.inputs:
                code = f"in{i}" if self.spec.by_value[i] else self._element(f"in{i}")
            elif (op := self.ops[i]).axes:
                continue
            else:
                code = function_source(op.function, op.dtype, [Term(f"v{j}", self.dtypes[j]) for j in op.operands])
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
