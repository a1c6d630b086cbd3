"""Generates the CUDA source of a fused kernel.

A thread computes an element, unless the kernel reduces. Then the reduced axes form a *row*, which several threads of a
block share, each in its *lane*. They pass over it once for each round of reductions, and once more to write. Each pass
computes anew what it needs, so rows of any length fit. If no op reads the totals, one pass does it all, and a row may
be split among blocks, which each give a partial result. The lanes' results meet in a fixed tree, so nothing depends
on timing.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from locograd._base.dtypes import FLOAT32, FLOAT64, DType, accumulator
from locograd._kernels.cuda.compiler import THREADS, every_element, kernel_source
from locograd._kernels.cuda.expressions import Term, c_type, constant, function_source, loaded, stored, stored_type
from locograd._kernels.fusion.fused_op import FusedOp, identity_of

_SLOTS = 4  # reductions that meet in shared memory at once, so that a kernel's share of it is bounded
NUMBERS = ("count", "width", "lanes", "lane_step", "splits")


class KernelSpec(NamedTuple):
    """All that a kernel's source depends on.

    The parameters are the inputs, the outputs, `NUMBERS`, the length of each loop, and for each array its stride in
    each loop, in elements. A scalar input is a pointer, and the value to take if that is null. `count` is that of the
    elements or rows, and `width` a row's length. A row's lanes are `lane_step` threads apart.
    """

    ops: tuple[FusedOp, ...]
    dtypes: tuple[DType, ...]  # of the inputs
    scalars: tuple[bool, ...]  # the inputs that have one element
    outputs: tuple[int, ...]
    once_a_row: tuple[bool, ...]  # outputs that are the same along the row
    outer_loops: int
    row_loops: int
    is_long: bool  # whether a thread has so many of a row's terms that it adds float32 in float64
    is_large: bool  # whether positions need 64 bits, whose division is slow


@lru_cache(maxsize=1024)
def source_of(spec: KernelSpec) -> str:
    return _Writer(spec).source()


class _Writer:
    """Writes one kernel. The value numbered ``i`` is the C++ variable ``v{i}``, which for a half type is a float."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec, self.inputs = spec, len(spec.dtypes)
        self.dtypes = [*spec.dtypes, *(op.dtype for op in spec.ops)]
        self.ops = dict(enumerate(spec.ops, self.inputs))
        self.loops = range(spec.outer_loops + spec.row_loops)
        self.index = "long long" if spec.is_large else "int"

    def source(self) -> str:
        spec = self.spec
        parameters, arrays, lines = [], [], []
        for i, (dtype, is_scalar) in enumerate(zip(spec.dtypes, spec.scalars, strict=True)):
            parameters.append(f"const {stored_type(dtype)}* __restrict__ in{i}")
            if is_scalar:
                parameters.append(f"const {self._type(i)} value{i}")
                lines.append(f"const {self._type(i)} v{i} = in{i} ? {loaded(f'*in{i}', dtype)} : value{i};")
            else:
                arrays.append(f"in{i}")
        parameters += [f"{stored_type(self.dtypes[i])}* __restrict__ out{i}" for i in spec.outputs]
        arrays += [f"out{i}" for i in spec.outputs]
        numbers = [*NUMBERS, *(f"n{loop}" for loop in self.loops)]
        numbers += [f"{array}_s{loop}" for array in arrays for loop in self.loops]
        parameters += [f"{self.index} {name}" for name in numbers]
        if spec.row_loops:
            return kernel_source(parameters, lines + self._by_rows())
        lines += [every_element(self.index), *self._indices("at", self.loops), *self._stores(spec.outputs), "}"]
        return kernel_source(parameters, lines)

    def _by_rows(self) -> list[str]:
        spec, index = self.spec, self.index
        outer, row = self.loops[: spec.outer_loops], self.loops[spec.outer_loops :]
        along = [f"for ({index} j = split * lanes + lane; j < end; j += splits * lanes) {{", *self._indices("j", row)]
        once = [i for i, is_once in zip(spec.outputs, spec.once_a_row, strict=True) if is_once]
        others = [i for i in spec.outputs if i not in once]
        rounds = self._rounds()
        totals = {i for group in rounds for i in group}
        is_one_pass = not any(totals.intersection(op.operands) for op in spec.ops)
        lines = [
            f"__shared__ long long shared[{_SLOTS}][{THREADS}];",
            "const int me = threadIdx.x, lane = me / lane_step % lanes, rows = blockDim.x / lanes;",
            f"for ({index} part = blockIdx.x; part / splits * rows < count; part += gridDim.x) {{",
            f"const {index} split = part % splits;",
            f"const {index} at = part / splits * rows + me / (lane_step * lanes) * lane_step + me % lane_step;",
            f"const {index} end = at < count ? width : 0;",  # a thread without a row still comes to the barriers
            *self._indices("at", outer),
        ]
        for group in rounds:
            for i in group:
                start = constant(identity_of(self.ops[i].function, dtype := self._total_dtype(i)), dtype)
                lines.append(f"{c_type(dtype)} own{i} = {start.code};")
            terms = [self.ops[i].operands[0] for i in group]
            lines += [*along, *self._stores(others if is_one_pass else [], terms)]
            lines += [self._fold(i, f"own{i}", f"v{self.ops[i].operands[0]}", self._total_dtype(i)) for i in group]
            lines.append("}")
            for first in range(0, len(group), _SLOTS):
                lines += self._meet(group[first : first + _SLOTS])
        if others and not (is_one_pass and rounds):
            lines += [*along, *self._stores(others), "}"]
        lines += ["if (lane == 0 && at < count) {", *(f"const int i{loop} = 0;" for loop in row), *self._values(once)]
        lines += [self._store(i, " + split * count" * (i in totals)) for i in once]
        return [*lines, "}", "}"]

    def _meet(self, group: Sequence[int]) -> list[str]:
        """Gives each lane the totals of its row."""
        slots = {i: f"(({self._type(i)}*)shared[{slot}])" for slot, i in enumerate(group)}
        return [
            *(f"{slot}[me] = own{i};" for i, slot in slots.items()),
            *("__syncthreads();", "for (int gap = lanes / 2; gap > 0; gap /= 2) {", "if (lane < gap) {"),
            *(
                self._fold(i, f"{slot}[me]", f"{slot}[me + gap * lane_step]", self.dtypes[i])
                for i, slot in slots.items()
            ),
            *("}", "__syncthreads();", "}"),
            *(f"const {self._type(i)} v{i} = {slot}[me - lane * lane_step];" for i, slot in slots.items()),
            "__syncthreads();",
        ]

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

    def _type(self, i: int) -> str:
        return c_type(accumulator(self.dtypes[i]))

    def _total_dtype(self, i: int) -> DType:
        widens = self.spec.is_long and self.ops[i].function == "add" and self.dtypes[i] == FLOAT32
        return FLOAT64 if widens else self.dtypes[i]

    def _fold(self, i: int, total: str, term: str, dtype: DType) -> str:
        return f"{total} = {function_source(self.ops[i].function, dtype, [Term(total, dtype), Term(term, dtype)])};"

    def _values(self, wanted: Iterable[int]) -> list[str]:
        lines = []
        for i in self._ancestors(wanted, False):
            dtype = self.dtypes[i]
            if i < self.inputs and not self.spec.scalars[i]:
                code = loaded(f"in{i}[{self._offset(f'in{i}')}]", dtype)
            elif i >= self.inputs and not (op := self.ops[i]).axes:
                operands = [Term(f"v{j}", accumulator(self.dtypes[j])) for j in op.operands]
                # A half type is rounded after each op, as it would be if the ops were not fused.
                code = loaded(stored(function_source(op.function, accumulator(dtype), operands), dtype), dtype)
            else:
                continue
            lines.append(f"const {self._type(i)} v{i} = {code};")
        return lines

    def _stores(self, outputs: Sequence[int], also: Sequence[int] = ()) -> list[str]:
        return [*self._values([*outputs, *also]), *map(self._store, outputs)]

    def _store(self, i: int, further: str = "") -> str:
        return f"out{i}[{self._offset(f'out{i}')}{further}] = {stored(f'v{i}', self.dtypes[i])};"

    def _offset(self, array: str) -> str:
        return " + ".join(f"i{loop} * {array}_s{loop}" for loop in self.loops)

    def _indices(self, position: str, loops: range) -> list[str]:
        """The index in each of `loops` of a position that is counted over them all."""
        index, rest = self.index, f"rest_{position}"
        lines = [f"unsigned {index} {rest} = {position};"]
        for loop in reversed(loops[1:]):
            lines.append(f"const {index} i{loop} = {rest} % n{loop}; {rest} /= n{loop};")
        return [*lines, f"const {index} i{loops[0]} = {rest};"]
