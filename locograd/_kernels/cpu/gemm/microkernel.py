"""The innermost steps of a matrix product, which keep a block of numbers in the processor's registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from locograd._kernels.cpu.simd.intrinsics import (
    VECTOR_BYTES,
    Typed,
    Vector,
    emit_multiply_add,
    emit_prefetch,
    intrinsic,
    widened,
)

# Those that numba compiles for, which are part of its cache's key. Hosts that share a cache may have others.
FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX512 = "+avx512f" in FEATURES
# The sums of a block of a product fill most of the registers.
BLOCK_ROWS, BLOCK_BYTES = (8, 192) if HAS_AVX512 else (6, 64)
SQUARE_BYTES = 16  # within so many, shuffles are cheap
_WHOLE = ir.IntType(64)


@intrinsic
def multiply_strip(_: Any, rows: Any, steps: Any, panels: Any, targets: Any, adds: Any, hints: Any) -> Typed:
    """Multiplies `BLOCK_ROWS` rows by some panels, each one vector wide, and as many at a time as fill a block.

    `rows` and `targets` are each an address, and a pointer to the offsets from it of the rows and of the result's rows.
    `steps` is a pointer to the offsets of a row's numbers, and their count. `panels` is a pointer to the first, the
    bytes to the next, and their count. With `adds`, the result is added to what is there. Each of `hints` is an
    address, a pointer to offsets, and how many of those to fetch into the cache for each panel.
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
        builder, done = self.builder, _WHOLE(0)
        start, apart, count = self.parts(panels)
        starts = [self.address(rows, _WHOLE(r)) for r in range(BLOCK_ROWS)]
        for width in range(BLOCK_BYTES // VECTOR_BYTES, 0, -1):  # narrower blocks take what is left
            stop = builder.sub(count, builder.urem(builder.sub(count, done), _WHOLE(width)))
            with cgutils.for_range_slice(builder, done, stop, _WHOLE(width)) as (first, _):
                numbers = [builder.add(first, _WHOLE(i)) for i in range(width)]
                for place in self.places(targets, numbers):
                    emit_prefetch(builder, place)
                for listed in self.parts(hints):
                    pace = self.parts(listed)[2]
                    with cgutils.for_range(builder, builder.mul(pace, _WHOLE(width))) as hint:
                        emit_prefetch(builder, self.address(listed, builder.add(builder.mul(first, pace), hint.index)))
                own = [builder.gep(builder.bitcast(start, cgutils.voidptr_t), [builder.mul(n, apart)]) for n in numbers]
                sums = self.sums(starts, own, *self.parts(steps))
                with builder.if_else(adds) as branches:
                    for branch, adding in zip(branches, (True, False), strict=True):
                        with branch:
                            for place, total in zip(self.places(targets, numbers), sums, strict=True):
                                value = builder.fadd(total, builder.load(place, align=1)) if adding else total
                                builder.store(value, place, align=1)
            done = stop

    def places(self, targets: Any, panels: list[Any]) -> list[Any]:
        lines = (self.address(targets, _WHOLE(r)) for r in range(BLOCK_ROWS))
        return [self.vector_at(line, number) for line in lines for number in panels]

    def sums(self, starts: list[Any], panels: list[Any], steps: Any, depth: Any) -> list[Any]:
        builder, scalar = self.builder, self.kind.element.as_pointer()
        sums = [[cgutils.alloca_once_value(builder, self.kind(None)) for _ in panels] for _ in starts]

        def add_terms(k: Any) -> None:
            step = builder.load(builder.gep(steps, [k]))
            factors = [builder.load(self.vector_at(panel, k), align=1) for panel in panels]
            for start, row in zip(starts, sums, strict=True):
                number = builder.load(builder.bitcast(builder.gep(start, [step]), scalar))
                number = widened(self.context, builder, number, self.vector.scalar, self.vector)
                for factor, total in zip(factors, row, strict=True):
                    builder.store(emit_multiply_add(builder, number, factor, builder.load(total)), total)

        unrolled = 4 if len(panels) < 3 else 2  # with more, the compiler would spill the widest block's sums
        turns = builder.udiv(depth, _WHOLE(unrolled))
        with cgutils.for_range(builder, turns) as loop:
            for i in range(unrolled):
                add_terms(builder.add(builder.mul(loop.index, _WHOLE(unrolled)), _WHOLE(i)))
        with cgutils.for_range(builder, depth, builder.mul(turns, _WHOLE(unrolled))) as loop:
            add_terms(loop.index)
        return [builder.load(total) for row in sums for total in row]

    def parts(self, group: Any) -> list[Any]:
        return [self.builder.extract_value(group, i) for i in range(len(group.type.elements))]

    def address(self, listed: Any, number: Any) -> Any:
        builder, (base, offsets, *_) = self.builder, self.parts(listed)
        return builder.gep(builder.inttoptr(base, cgutils.voidptr_t), [builder.load(builder.gep(offsets, [number]))])

    def vector_at(self, start: Any, number: Any) -> Any:
        return self.builder.gep(self.builder.bitcast(start, self.kind.as_pointer()), [number])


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
            builder.store(pair, at(panel, index(k * side * VECTOR_BYTES // SQUARE_BYTES), 2 * side), align=1)
        return context.get_dummy_value()

    return types.none(panel, source, types.int64), emit
