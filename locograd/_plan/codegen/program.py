"""Compiles a stage into a `Program`: chooses its tiles and kernels, and frees each register after its last use."""

from collections.abc import Collection, Sequence
from functools import cached_property
from math import gcd

from locograd._base.chunks import region_shape, region_size, sizes_of
from locograd._kernels import MOST_THREADS, FusedKernel, ShiftedKernel, handwritten_kernel, reads_shards, to_fused_op
from locograd._ops.layout import Rechunk
from locograd._plan.codegen.kernels import Kernel, calls_for
from locograd._plan.codegen.ordering import order_for_overlap
from locograd._plan.data import Demand, Export, Instruction, Program, Tiling
from locograd._plan.grid import Spot, dims_of, region_at
from locograd._plan.key import PlanKey
from locograd._plan.partition.stage import Fetched, Stage, Use

_TILE_BYTES = 2 << 20  # of a tile's largest value: stays in cache, yet dwarfs the cost of a Python call
_GPU_TILE_BYTES = 256 << 20  # there tiles only bound memory
_UNTILED_IN_BUDGET = 64  # chunks, if tiles are to be done without
_SMALLEST_KERNEL = 1 << 12  # elements a call
_SMALLEST_ONE_OFF = 1 << 21  # elements in all; below this, compiling takes longer than NumPy would
_SHORTEST_SMALL_KERNEL = 3  # ops; one call of a kernel costs about as much as two of NumPy's on small arrays
_LARGE_STEP = 1 << 15  # elements of some result


def is_argument(fetched: Fetched) -> bool:
    return fetched.export is None and fetched.node.payload.arrangement is None


def program_for(stage: Stage, key: PlanKey) -> Program:
    return _Compiler(stage, key).program()


class _Compiler:
    def __init__(self, stage: Stage, key: PlanKey) -> None:
        self.stage, self.repeated, self.on_gpus = stage, key.repeated, key.machine.only_gpus
        self.threads = _threads_per_call(stage, key)
        self.budget = key.machine.budget
        self.overlaps = key.repeated and len(key.machine.names) > 1
        self.values: list[Use | Fetched] = [*sorted(stage.fetched, key=is_argument), *stage.operands]
        self.register = {value: i for i, value in enumerate(self.values)}
        self.chunk: Spot = tuple((0, max(sizes_of(dim)), dim[-1]) for dim in stage.grid.dims)  # the largest
        self.tile = self.chunk
        self._kernels: dict[object, FusedKernel | ShiftedKernel] = {}  # like layers or steps share what they work out

    def program(self) -> Program:
        stage = self.stage
        tiling = self._tiling()
        early = {use for use in stage.operands if tiling and self._precedes_tiles(use, tiling.dim)}
        prologue = self._instructions([use for use in stage.operands if use in early])
        body = self._instructions([use for use in stage.operands if use not in early])
        exports = tuple(
            Export(
                self.register[use],
                use.view,
                use.node.dtype,
                use.node.form.signature.combine if use.node.form.is_partial else None,
            )
            for use in stage.exports
        )
        lasting = {export.register for export in exports}
        body = with_frees(body, lasting)
        prologue = with_frees(prologue, lasting | {register for item in body for register in item.inputs})
        arguments = tuple((item.node.payload.position, item.view) for item in stage.fetched if is_argument(item))
        working = self._peak(prologue, self.chunk) + self._peak(body, self.tile)
        results = sum(self._nbytes(use, self.chunk) for use in stage.exports)
        needs = sum(self._nbytes(item, self.chunk) for item in stage.fetched)
        needs += working + results if tiling else max(working, results)
        patched = frozenset() if tiling else self._patched_registers(body)
        in_shards = self._in_shards((*prologue, *body), tiling)
        return Program(
            len(self.values),
            arguments,
            prologue,
            body,
            exports,
            tiling,
            working,
            self._demand(needs),
            patched,
            in_shards,
        )

    def _patched_registers(self, body: Sequence[Instruction]) -> frozenset[int]:
        halos = {self.register[item] for item in self.stage.fetched if any(extent.window for extent in item.view)}
        return frozenset(halos.difference(*(item.inputs for item in body if not isinstance(item.call, ShiftedKernel))))

    def _in_shards(self, instructions: Sequence[Instruction], tiling: Tiling | None) -> frozenset[int]:
        others = [item.inputs for item in instructions if not reads_shards(item.call)]
        others += [(register,) for register, _ in (tiling.sliced if tiling else ())]
        return frozenset(range(len(self.stage.fetched))).difference(*others)

    def _demand(self, nbytes: int) -> Demand:
        """Blames the largest chunk, and by preference an op that gathers it."""
        _, _, _, use, value, axes = max(
            (
                (self._nbytes(value, self.chunk), use.gathers, not use.node.op.cheap, use, value, axes)
                for use, operands in self.stage.operands.items()
                for signature in [use.node.form.signature]
                for value, axes in zip([*operands, use], [*signature.inputs, signature.output], strict=True)
            ),
            key=lambda candidate: candidate[:3],
        )
        chunk = region_shape(region_at(value.view, self.chunk))
        return Demand(nbytes, use.node.op.name, _position(use), chunk, tuple(map(use.can_split, axes)))

    def _nbytes(self, value: Use | Fetched, spot: Spot) -> int:
        return region_size(region_at(value.view, spot)) * value.node.dtype.itemsize

    @staticmethod
    def _precedes_tiles(value: Use | Fetched, dim: int) -> bool:
        return isinstance(value, Fetched) or value.node.op.reads_storage or value.labels[dim] is None

    def _tiling(self) -> Tiling | None:
        uses = self.stage.operands
        if not self.chunk or any(use.node.op.writes_storage or use.node.op.fixed_chunks for use in uses):
            return None
        largest = max(self.values, key=lambda value: self._nbytes(value, self.chunk))
        dim = largest.view[0].dim if largest.view else None
        if dim is None or sum(not self._precedes_tiles(use, dim) and not use.node.op.cheap for use in uses) < 2:
            return None
        is_small = self._nbytes(largest, self.chunk) <= self.budget // _UNTILED_IN_BUDGET
        if is_small and any(use.node.op.reads_lines for use in uses):
            return None  # joining its input's shards and its result's tiles would cost more than the cache saves
        # Weights are read, and their gradients added to, once a tile: tiles must be large beside them.
        untiled = sum(self._nbytes(value, self.chunk) for value in self.values if dim not in dims_of(value.view))
        tiles = self._nbytes(largest, self.chunk) // max(_GPU_TILE_BYTES if self.on_gpus else _TILE_BYTES, untiled)
        units = gcd(*(use.node.form.lengths[label] for use in uses if (label := use.labels[dim]) is not None))
        _, width, parts = self.chunk[dim]
        width *= units // parts
        if min(tiles, width) < 2:
            return None
        # One kernel passes over its arrays once anyway, and its tiles would have to be joined.
        calls = self._calls([use for use in uses if not self._precedes_tiles(use, dim)])
        if sum(isinstance(item, Kernel) or not item.node.op.cheap for item in calls) < 2:
            return None
        if self.repeated and self._mostly_exports(calls, dim):
            return None
        step = -(-width // tiles)
        self.tile = (*self.chunk[:dim], (0, step, units), *self.chunk[dim + 1 :])
        sliced = tuple(
            (self.register[value], value.view)
            for value in self.values
            if self._precedes_tiles(value, dim) and dim in dims_of(value.view)
        )
        return Tiling(dim, units, step, sliced)

    def _mostly_exports(self, calls: Sequence[Use | Kernel], dim: int) -> bool:
        """Whether half of what they write is kept anyway. Joining its tiles would cost more than the cache saves."""
        written = [use for call in calls for use in (call.outputs if isinstance(call, Kernel) else [call])]
        sizes = {use: self._nbytes(use, self.chunk) for use in written if dim in dims_of(use.view)}
        kept = sum(sizes.get(use, 0) for use in self.stage.exports)
        return 2 * kept >= sum(size for use, size in sizes.items() if not use.node.op.cheap)

    def _worth_compiling(self, use: Use) -> bool:
        largest = max([use, *self.stage.operands[use]], key=lambda value: value.node.spec.size)
        return region_size(region_at(largest.view, self.tile)) >= _SMALLEST_KERNEL and (
            self.repeated or largest.node.spec.size >= _SMALLEST_ONE_OFF
        )

    def _pays(self, group: Sequence[Use]) -> bool:
        if self.on_gpus and self.repeated and any(use.node.spec.size > 2 for use in group):
            return True  # each op would be a launch, however small; scalars and keys stay on the host
        is_lone_reduction = len(group) == 1 and group[0].node.op.reduces
        if len(group) >= _SHORTEST_SMALL_KERNEL and group[-1].node.spec.size > 1 and self._follows_large_step:
            return True
        return (self.repeated or not is_lone_reduction) and any(map(self._worth_compiling, group))

    @cached_property
    def _follows_large_step(self) -> bool:
        """Then the compiler is loaded anyway, and a bias is updated by the kernel that updates the weights."""
        stages = {self.stage, *(item.stage for item in self.stage.fetched if item.stage)}
        return self.repeated and any(use.node.spec.size >= _LARGE_STEP for stage in stages for use in stage.exports)

    def _calls(self, uses: Sequence[Use]) -> list[Use | Kernel]:
        operands, own = self.stage.operands, set(uses)
        later = [value for use in operands if use not in own for value in operands[use] if isinstance(value, Use)]
        return calls_for(uses, operands, {*self.stage.exports, *later}, self._pays, self.on_gpus)

    def _instructions(self, uses: Sequence[Use]) -> tuple[Instruction, ...]:
        calls = self._calls(uses)
        if self.overlaps:
            calls = order_for_overlap(calls, self.stage)
        instructions, own = [], set(uses)
        for item in calls:
            if isinstance(item, Kernel):
                instructions.append(self._fused(item))
            elif self._only_renames(item, own):
                self.register[item] = self.register[self.stage.operands[item][0]]
            else:
                instructions.append(self._single(item))
        return tuple(instructions)

    def _only_renames(self, use: Use, among: Collection[Use]) -> bool:
        """Whether it can share the register of its operand: an alias, or a rechunk that would only join shards."""
        operands = self.stage.operands[use]
        if isinstance(use.node.op, Rechunk) and self.tile is self.chunk and use not in self.stage.exports:
            readers = (reader for reader, read in self.stage.operands.items() if use in read)
            return operands[0].view == use.view and all(reader.node.op.reads_lines for reader in readers)
        return use.node.op.alias and operands[0] in among and operands[0].view == use.view

    def _single(self, use: Use) -> Instruction:
        node, operands = use.node, self.stage.operands[use]
        kernel = handwritten_kernel(node.op, [source.dtype for source in node.inputs])
        if kernel and self.threads > 1:
            kernel = kernel.shared(node, self.threads)
        pays = self._worth_compiling(use) and (self.repeated or not node.op.calls_blas)  # BLAS needs no compiler
        return Instruction(
            node.op.name,
            kernel if kernel and (pays or node.op.always_compiled) else node.op.forward,
            tuple(self.register[operand] for operand in operands),
            (self.register[use],),
            (use.view, *(operand.view for operand in operands)) if node.op.positional else None,
            _position(use),
        )

    def _fused(self, kernel: Kernel) -> Instruction:
        operands, given = self.stage.operands, [*kernel.inputs, *kernel.shifts]
        ops = set(kernel.ops)
        read = list(dict.fromkeys(value for use in kernel.ops for value in operands[use] if value not in ops))
        number = {value: i for i, value in enumerate([*read, *kernel.ops])}
        fused = FusedKernel(
            tuple(
                to_fused_op(use.node.op, use.node.dtype, tuple(number[x] for x in operands[use])) for use in kernel.ops
            ),
            tuple(number[use] for use in kernel.outputs),
            self.threads,
        )
        shifts = tuple((use.node.op, tuple(map(given.index, operands[use]))) for use in kernel.shifts)
        call = ShiftedKernel(shifts, fused, tuple(map(given.index, read))) if shifts else fused
        return Instruction(
            "+".join(use.node.op.name for use in (*kernel.shifts, *kernel.ops)),
            self._kernels.setdefault((call, *(value.node.spec for value in given)), call),
            tuple(self.register[value] for value in (kernel.inputs if shifts else read)),
            tuple(self.register[use] for use in kernel.outputs),
            ((), *(value.view for value in given)) if shifts else None,
            _position(kernel.first),
        )

    def _peak(self, instructions: Sequence[Instruction], spot: Spot) -> int:
        live: dict[int, int] = {}
        total = peak = 0
        for instruction in instructions:
            for register in instruction.outputs:
                value = self.values[register]
                live[register] = 0 if value.node.op.cheap else self._nbytes(value, spot)
                total += live[register]
            peak = max(peak, total)
            total -= sum(live.pop(register, 0) for register in instruction.frees)
        return peak


def _threads_per_call(stage: Stage, key: PlanKey) -> int:
    """A locale's threads share each kernel, unless each has chunks of its own. A resident step runs one at a time."""
    machine = key.machine
    is_resident = key.collectives and not machine.in_process
    has_few_chunks = stage.grid.points < machine.threads * len(machine.names)
    return min(machine.threads, MOST_THREADS) if is_resident or has_few_chunks else 1


def _position(use: Use) -> int:
    assert isinstance(use.node.origin, int)
    return use.node.origin


def with_frees(instructions: Sequence[Instruction], lasting: set[int]) -> tuple[Instruction, ...]:
    """Each register is dropped after its last use, so that its buffer is reused while still in cache."""
    seen = set(lasting)
    result = []
    for instruction in reversed(instructions):
        result.append(instruction._replace(frees=tuple(set(instruction.inputs) - seen)))
        seen.update(instruction.inputs)
    return tuple(reversed(result))
