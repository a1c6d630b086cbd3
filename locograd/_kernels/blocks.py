"""The innermost steps of a matrix product, which keep a block of numbers in the processor's registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from locograd._kernels.vectors import VECTOR_BYTES, Typed, Vector, emit_multiply_add, emit_prefetch, intrinsic, widened

# Those that numba compiles for, which are part of its cache's key. Hosts that share a cache may have others.
FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
# The sums of a block of a product fill most of the registers.
BLOCK_ROWS, BLOCK_BYTES = (8, 128) if "+avx512f" in FEATURES else (6, 64)
SQUARE_BYTES = 16  # within so many, shuffles are cheap
_UNROLLED = 4
_ACROSS = range(BLOCK_BYTES // VECTOR_BYTES)
_WHOLE = ir.IntType(64)


@intrinsic
def multiply_strip(_: Any, rows: Any, steps: Any, panels: Any, targets: Any, adds: Any, hints: Any) -> Typed:
    """Multiplies `BLOCK_ROWS` rows by some panels, each of which gives a block of the result.

    `rows` and `targets` are each an address, and a pointer to the offsets from it of the rows and of the result's rows.
    `steps` is a pointer to the offsets of a row's numbers, and their count. `panels` is a pointer to the first, the
    bytes to the next, and their count. With `adds`, the result is added to what is there. Each of `hints` is an
    address, a pointer to offsets, and how many of those to fetch into the cache before each block.
    """
    signature = types.none(rows, steps, panels, targets, types.boolean, hints)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        # Inlined, it would share the registers with the loops around it.
        kind, name = ir.FunctionType(ir.VoidType(), [arg.type for arg in args]), builder.module.get_unique_name("strip")
        function = ir.Function(builder.module, kind, name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        _Strip(context, inner, Vector(panels[0].dtype)).emit(*function.args)
        inner.ret_void()
        builder.call(function, args)
        return context.get_dummy_value()

    return signature, emit


class _Strip:
    def __init__(self, context: Any, builder: Any, vector: Vector) -> None:
        self.context, self.builder, self.vector = context, builder, vector
        self.kind = context.get_value_type(vector)

    def emit(self, rows: Any, steps: Any, panels: Any, targets: Any, adds: Any, hints: Any) -> None:
        builder = self.builder
        first, apart, count = self.parts(panels)
        starts = [self.address(rows, _WHOLE(r)) for r in range(BLOCK_ROWS)]
        with cgutils.for_range(builder, count) as block:
            shift = builder.mul(block.index, _WHOLE(BLOCK_BYTES))

            def places() -> list[Any]:
                lines = (builder.gep(self.address(targets, _WHOLE(r)), [shift]) for r in range(BLOCK_ROWS))
                return [place for line in lines for place in self.vectors_at(line)]

            for place in places():
                emit_prefetch(builder, place)
            for listed in self.parts(hints):
                pace = self.parts(listed)[2]
                with cgutils.for_range(builder, pace) as hint:
                    emit_prefetch(
                        builder, self.address(listed, builder.add(builder.mul(block.index, pace), hint.index))
                    )
            panel = builder.gep(builder.bitcast(first, cgutils.voidptr_t), [builder.mul(block.index, apart)])
            sums = self.sums(starts, panel, *self.parts(steps))
            with builder.if_else(adds) as branches:
                for branch, adding in zip(branches, (True, False), strict=True):
                    with branch:
                        for place, total in zip(places(), sums, strict=True):
                            value = builder.fadd(total, builder.load(place, align=1)) if adding else total
                            builder.store(value, place, align=1)

    def sums(self, starts: list[Any], panel: Any, steps: Any, depth: Any) -> list[Any]:
        builder, scalar = self.builder, self.kind.element.as_pointer()
        sums = [[cgutils.alloca_once_value(builder, self.kind(None)) for _ in _ACROSS] for _ in starts]

        def add_terms(k: Any) -> None:
            step = builder.load(builder.gep(steps, [k]))
            line = builder.gep(panel, [builder.mul(k, _WHOLE(BLOCK_BYTES))])
            factors = [builder.load(place, align=1) for place in self.vectors_at(line)]
            for start, row in zip(starts, sums, strict=True):
                number = builder.load(builder.bitcast(builder.gep(start, [step]), scalar))
                number = widened(self.context, builder, number, self.vector.scalar, self.vector)
                for factor, total in zip(factors, row, strict=True):
                    builder.store(emit_multiply_add(builder, number, factor, builder.load(total)), total)

        turns = builder.udiv(depth, _WHOLE(_UNROLLED))
        with cgutils.for_range(builder, turns) as loop:
            for i in range(_UNROLLED):
                add_terms(builder.add(builder.mul(loop.index, _WHOLE(_UNROLLED)), _WHOLE(i)))
        with cgutils.for_range(builder, depth, builder.mul(turns, _WHOLE(_UNROLLED))) as loop:
            add_terms(loop.index)
        return [builder.load(total) for row in sums for total in row]

    def parts(self, group: Any) -> list[Any]:
        return [self.builder.extract_value(group, i) for i in range(len(group.type.elements))]

    def address(self, listed: Any, number: Any) -> Any:
        builder, (base, offsets, *_) = self.builder, self.parts(listed)
        return builder.gep(builder.inttoptr(base, cgutils.voidptr_t), [builder.load(builder.gep(offsets, [number]))])

    def vectors_at(self, start: Any) -> list[Any]:
        return [self.builder.gep(self.builder.bitcast(start, self.kind.as_pointer()), [_WHOLE(i)]) for i in _ACROSS]


@intrinsic
def turn_squares(_: Any, panel: Any, source: Any, row_step: Any) -> Typed:
    """Transposes two squares that lie one below the other at `source` into the start of some lines of `panel`."""
    side = SQUARE_BYTES * 8 // panel.dtype.bitwidth

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        panel, source, row_step = args
        index, number = row_step.type, panel.type.pointee

        def at(start: Any, offset: Any, lanes: int) -> Any:
            return builder.bitcast(builder.gep(start, [offset]), ir.VectorType(number, lanes).as_pointer())

        def shuffled(x: Any, y: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(x, y, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

        rows = [builder.load(at(source, builder.mul(row_step, index(r)), side), align=1) for r in range(2 * side)]
        pairs = [shuffled(rows[r], rows[side + r], list(range(2 * side))) for r in range(side)]
        half = side // 2
        zips = [
            [square + start + i + other for square in (0, side) for i in range(half) for other in (0, 2 * side)]
            for start in (0, half)
        ]
        for _ in range(side.bit_length() - 1):
            pairs = [shuffled(pairs[r], pairs[half + r], lanes) for r in range(half) for lanes in zips]
        for k, pair in enumerate(pairs):
            builder.store(pair, at(panel, index(k * side * BLOCK_BYTES // SQUARE_BYTES), 2 * side), align=1)
        return context.get_dummy_value()

    return types.none(panel, source, types.int64), emit
